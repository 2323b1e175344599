"""State that looks replicated and is not."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchkeep as tk
from tests.ranks import on_ranks
from tests.runs import contents
from tests.sameness import assert_same


def tables():
    torch.manual_seed(0)
    model = nn.ModuleDict({"table": nn.Embedding(1000, 16), "expert": nn.Linear(2, 2)})
    notes = {"t": torch.full((3,), float(dist.get_rank() > 0))}
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "notes": notes}


def save_and_resume_local_updates(run):
    rank, state = dist.get_rank(), tables()
    loss = state["model"]["table"](torch.tensor([5 + rank])).sum()
    (loss + state["model"]["expert"].bias.sum() if rank == 0 else loss).backward()
    state["optimizer"].step()
    declared = {**state, "notes": tk.per_rank(state["notes"])} if rank == 0 else state
    with pytest.warns(tk.TorchkeepWarning, match="differ between the ranks"), tk.Checkpointer(run, declared) as ckpt:
        ckpt.save(1)
    fresh = tables()
    fresh["notes"].clear()
    with tk.Checkpointer(run, fresh) as ckpt:
        ckpt.resume()
    assert_same(contents(fresh), contents(state))
    return len(fresh["optimizer"].state)


def test_each_rank_gets_back_its_own_rows_and_no_other_rank_s_optimizer_state(run):
    assert on_ranks(3, save_and_resume_local_updates, run) == [2, 1, 1]


def leave_while_a_vote_is_open(run, sign):
    try:
        with tk.Checkpointer(run, {"notes": {}}) as ckpt:
            ckpt.resume()
            if dist.get_rank() == 0:
                ckpt.maybe_save(1)
                raise KeyError
            while not sign.exists():
                time.sleep(0.01)
    except KeyError:
        sign.touch()
    return sign.exists()


def test_an_exception_leaves_without_waiting_for_the_others(run, tmp_path):
    assert on_ranks(2, leave_while_a_vote_is_open, run, tmp_path / "left", limit=30) == [True, True]


class Backwards(nn.Module):
    """Its layers are declared in another order than they run in, and fill several buckets."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(33, 33) for _ in range(6))

    def forward(self, x):
        for index in (3, 0, 5, 1, 4, 2):
            x = self.layers[index](x).tanh()
        return x


def train_in_ddp(run, stop, as_view):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Backwards(), bucket_cap_mb=0.01, gradient_as_bucket_view=as_view)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(dist.get_rank())
    with tk.Checkpointer(run, {"model": model, "optimizer": optimizer}, every=1) as ckpt:
        for step in range(ckpt.resume().step + 1, stop + 1):
            optimizer.zero_grad()
            model(torch.randn(8, 33)).square().mean().backward()
            optimizer.step()
            ckpt.maybe_save(step)
    return contents(optimizer)


def broken_and_unbroken(folder, as_view):
    for stop in (2, 3):
        train_in_ddp(folder / "broken", stop, as_view)
    assert_same(train_in_ddp(folder / "broken", 5, as_view), train_in_ddp(folder / "unbroken", 5, as_view))


@pytest.mark.parametrize("as_view", [False, True])
def test_ddp_sums_in_the_same_order_after_a_resume_on_more_than_two_ranks(tmp_path, as_view):
    on_ranks(3, broken_and_unbroken, tmp_path, as_view)


def largest_allocation_of_a_first_save(run):
    model = nn.parallel.DistributedDataParallel(nn.Linear(512, 512))
    for _ in range(2):  # DDP regroups its buckets at the second
        model(torch.ones(1, 512)).sum().backward()
    with tk.Checkpointer(run, {"model": model}) as ckpt, torch.profiler.profile(profile_memory=True) as profile:
        ckpt.save(1)
    return max(event.cpu_memory_usage for event in profile.events())


def test_learning_the_order_of_ddps_buckets_takes_no_copy_of_the_gradients(run):
    assert max(on_ranks(3, largest_allocation_of_a_first_save, run)) < 512 * 512 * 4 // 10
