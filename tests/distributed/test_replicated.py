"""Data parallel runs: what the ranks have in common is stored once, and each gets its own back."""

import contextlib
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import torchkeep as tk
from tests.ranks import on_ranks
from tests.runs import collected_warnings, contents
from tests.sameness import assert_same, by_key
from tests.storage.operations import watch


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))


def wide_network():
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(6)))


def replicated(build=network, **options):
    model = DistributedDataParallel(build(), **options)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train_step(state, batch):
    state["model"](batch).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def trained(state):
    """Weights, buffers, optimizer state and the next random numbers."""
    return contents(state["model"]), contents(state["optimizer"]), draws()


# Stored once


def save_wide(run):
    state, created = replicated(wide_network), []
    train_step(state, torch.randn(2, 512))
    watch(run, lambda kind, path: created.append(Path(path).name) if kind == "create" else None)
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.save(1)
    return created, by_key(contents(state["model"].module))


def test_replicated_state_is_stored_once_and_every_rank_writes_a_share(run):
    results = on_ranks(3, save_wide, run)
    weights, folder = results[0][1], Path(tk.find(run).path)
    needed = 3 * sum(tensor.nbytes for tensor in weights.values())
    sizes = {path.name: path.stat().st_size for path in folder.iterdir()}
    assert needed < sum(sizes.values()) < 1.02 * needed
    for created, _ in results:
        assert 0.25 < sum(sizes.get(name, 0) for name in set(created)) / needed < 0.42

    assert_same(by_key(tk.read(folder)["model"]), weights)
    by_library = [item for path in folder.glob("model*.safetensors") for item in load_file(path).items()]
    assert sorted(name for name, _ in by_library) == sorted(weights)
    tk.load_weights(plain := wide_network(), run)
    assert_same(by_key(contents(plain)), weights)


def save_and_resume_near_copies(run):
    def build():
        table = torch.zeros(300_000)
        return {"table": table, "model": nn.BatchNorm1d(100_000), "notes": {"same": 1, "seen": None}}

    state, rank = build(), dist.get_rank()
    state["table"][123_457] = state["model"].running_mean[54_321] = rank == 2
    state["notes"] = {"same": 2, "seen": [rank] * rank, "zero": torch.tensor(-0.0 if rank else 0.0), f"only{rank}": 1}
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.save(1)
    with tk.Checkpointer(run, fresh := build()) as ckpt:
        ckpt.resume()
    return contents(fresh), contents(state)


def test_the_smallest_difference_between_ranks_is_kept(run):
    for restored, saved in on_ranks(3, save_and_resume_near_copies, run):
        assert_same(restored, saved)


def drift_apart(run):
    """Equal at the first save and not at the second, which has the same structure."""
    state = {"model": nn.BatchNorm1d(4), "counts": torch.zeros(4), "notes": {"seen": 0}}
    saved = {}
    with tk.Checkpointer(run, state) as ckpt:
        for step, value in enumerate([0, dist.get_rank() + 1, 7], 1):
            state["model"].running_mean.fill_(value)
            state["counts"].fill_(value)
            state["notes"]["seen"] = value
            ckpt.save(step)
            saved[step] = contents(state)
        for step in (3, 2, 1):
            ckpt.resume(step)
            assert_same(contents(state), saved[step])
    return saved[2]["notes"]["seen"]


def test_what_ranks_have_in_common_is_decided_anew_at_each_save(run):
    assert on_ranks(2, drift_apart, run) == [1, 2]


# Exact on every rank


class Noisy(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return index, torch.randn(4) + index / 30 + random.random() + np.random.random()


def sampled(workers):
    dataset = Noisy()
    return DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset, seed=5), num_workers=workers)


def plain_epochs(workers, broadcast):
    seed(dist.get_rank())
    state, loader, seen = replicated(broadcast_buffers=broadcast), sampled(workers), []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for indices, batch in loader:
            train_step(state, batch)
            seen.append(indices.tolist())
    return seen, trained(state)


def kept_epochs(run, workers, broadcast, first, stop):
    if first:
        seed(dist.get_rank())
    state, loader, seen = replicated(broadcast_buffers=broadcast), tk.resumable(sampled(workers)), []
    with tk.Checkpointer(run, {**state, "data": loader}, every=1, keep=tk.Last(1)) as ckpt:
        step = ckpt.resume().step
        for _ in range(loader.epoch, 3):
            for indices, batch in loader:
                train_step(state, batch)
                seen.append(indices.tolist())
                step += 1
                ckpt.maybe_save(step)
                if step == stop:
                    return seen, None
    return seen, trained(state)


@pytest.mark.parametrize(
    ("workers", "broadcast"), [(0, False), (0, True), pytest.param(2, False, marks=pytest.mark.slow)]
)
def test_a_run_stopped_within_and_at_the_end_of_epochs_equals_the_plain_one(run, workers, broadcast):
    expected = on_ranks(2, plain_epochs, workers, broadcast)
    legs = [on_ranks(2, kept_epochs, run, workers, broadcast, stop == 4, stop) for stop in (4, 6, None)]
    for rank, (seen, state) in enumerate(expected):
        assert [batch for leg in legs for batch in leg[rank][0]] == seen
        assert_same(legs[-1][rank][1], state, f"rank {rank}")
    means = [state[0]["module.1.running_mean"] for _, state in expected]
    assert not torch.equal(*means)
    assert expected[0][0][:4] != expected[0][0][4:8]


def read_at_own_pace(run, first):
    loader = tk.resumable(DataLoader(range(10 + 3 * dist.get_rank()), batch_size=2, shuffle=True))
    with tk.Checkpointer(run, {"data": loader}) as ckpt:
        ckpt.resume()
        batches = loader.forever()
        if first:
            for _ in range(2 + 8 * dist.get_rank()):
                next(batches)
            ckpt.save(1)
        return (loader.epoch, loader.position), [next(batches).tolist() for _ in range(9)], draws()


def test_each_rank_gets_its_own_position_and_random_streams_back(run):
    expected = on_ranks(2, read_at_own_pace, run, True)
    assert [place for place, _, _ in expected] == [(0, 2), (1, 3)]
    assert on_ranks(2, read_at_own_pace, run, False) == expected


def accumulate(run, first, stop, **options):
    if first:
        seed(dist.get_rank())
    state = replicated(broadcast_buffers=False, **options)
    with tk.Checkpointer(run, state) as ckpt:
        for micro in range(ckpt.resume().step + 1, 13):
            with state["model"].no_sync() if micro % 4 else contextlib.nullcontext():
                state["model"](torch.randn(4, 4)).square().mean().backward()
            if micro % 4 == 0:
                state["optimizer"].step()
                state["optimizer"].zero_grad()
            if micro == stop:
                return ckpt.save(micro)
    return trained(state)


@pytest.mark.parametrize("views", [False, True])
def test_gradients_accumulated_under_no_sync_return_to_their_own_rank(run, tmp_path, views):
    expected = on_ranks(2, accumulate, tmp_path / "unbroken", True, None, gradient_as_bucket_view=views)
    for stop in (2, 7, None):
        results = on_ranks(2, accumulate, run, stop == 2, stop, gradient_as_bucket_view=views)
    assert_same(results, expected)


# per_rank


def own_entries(run, first):
    rank = dist.get_rank()
    head = nn.Linear(2 + rank, 2)
    own = {
        "head": head,
        "optimizer": torch.optim.Adam(head.parameters()),
        "generator": torch.Generator(),
        "replay": {},
        "first_only": torch.zeros(3) if rank == 0 else None,
        "last_only": nn.Linear(2, 2) if rank == 2 else None,
        "nowhere": None,
    }
    state = {name: tk.per_rank(value) for name, value in own.items()}
    own["middle_only"] = {} if rank == 1 else None
    state["middle_only"] = tk.per_rank(own["middle_only"]) if rank == 1 else None
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.resume()
        if first:
            train_step({"model": head, "optimizer": own["optimizer"]}, torch.randn(3, 2 + rank))
            own["generator"].manual_seed(rank)
            own["replay"].update({rank: torch.randn(rank, 3), "name": f"rank {rank}"})
            if rank == 0:
                own["first_only"].normal_()
            if rank == 1:
                own["middle_only"]["count"] = 5
            ckpt.save(1)
    return contents(own)


def test_entries_of_each_rank_may_differ_in_shape_or_be_absent(run):
    saved = on_ranks(3, own_entries, run, True)
    assert_same(on_ranks(3, own_entries, run, False), saved)
    stored = tk.read(tk.find(run).path)
    assert_same(by_key(stored["head"]), saved[0]["head"])
    assert_same(stored["replay"], saved[0]["replay"])


def keep_experts(run, first):
    expert = nn.Embedding(50_000, 8)
    if first:
        nn.init.zeros_(expert.weight).data[12_345, 3] = dist.get_rank()
    with tk.Checkpointer(run, {"expert": tk.per_rank(expert)}) as ckpt:
        if not ckpt.resume().step:
            ckpt.save(1)
    return expert.weight.sum().item()


def test_parameters_marked_per_rank_are_never_taken_for_copies(run):
    assert on_ranks(2, keep_experts, run, True) == on_ranks(2, keep_experts, run, False) == [0, 1]


def test_per_rank_changes_nothing_in_a_single_process(run):
    with tk.Checkpointer(run, {"own": tk.per_rank(own := torch.ones(3)), "none": tk.per_rank(None)}) as ckpt:
        ckpt.save(1)
        own.zero_()
        ckpt.resume()
    assert own.eq(1).all()


def resume_at_any_size(run):
    state, loader = replicated(), tk.resumable(sampled(0))
    with collected_warnings() as messages, tk.Checkpointer(run, {**state, "data": loader}) as ckpt:
        if not ckpt.resume().step:
            batches = loader.forever()
            for _ in range(3):
                train_step(state, next(batches)[1])
            ckpt.save(3)
    return messages, contents(list(state["model"].parameters())), contents(state["optimizer"]), draws()


def test_more_ranks_get_the_same_weights_warnings_and_different_random_streams(run):
    saved = on_ranks(2, resume_at_any_size, run)
    resumed = on_ranks(3, resume_at_any_size, run)
    for messages, *state, _ in resumed:
        assert [("ranks was 2" in said, "loader" in said) for said in messages] == [(True, False), (False, True)]
        assert_same(tuple(state), saved[0][1:3])
    assert len({result[-1] for result in resumed}) == 3


# Accelerate


def accelerated(run, first, stop):
    from accelerate import Accelerator

    if first:
        seed(dist.get_rank())
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    assert accelerator.num_processes == 2
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    loader = DataLoader(Noisy(), batch_size=4, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    assert isinstance(model, DistributedDataParallel)
    loader = tk.resumable(loader) if run else loader
    state, seen = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}, []
    with tk.Checkpointer(run, state) if run else contextlib.nullcontext() as ckpt:
        step = ckpt.resume().step if run else 0
        for _ in range(loader.epoch if run else 0, 3):
            for indices, batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                seen.append(indices.tolist())
                step += 1
                if step == stop:
                    ckpt.save(step)
                    return seen, None
    return seen, trained(state)


@pytest.mark.slow
def test_objects_prepared_by_accelerate_continue_exactly(run):
    pytest.importorskip("accelerate")
    expected = on_ranks(2, accelerated, None, True, None)
    legs = [on_ranks(2, accelerated, run, stop == 4, stop) for stop in (4, 6, None)]
    for rank, (seen, state) in enumerate(expected):
        assert [batch for leg in legs for batch in leg[rank][0]] == seen
        assert_same(legs[-1][rank][1], state, f"rank {rank}")
    assert set(tk.read(tk.find(run).path)["model"]) == set(network().state_dict())
