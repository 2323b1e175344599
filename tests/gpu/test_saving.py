"""Saving and resuming a state that is on a GPU."""

import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.gpu.devices import imitation_only, on_gpu, record, train
from tests.processes import in_new_process
from tests.runs import contents, save_once
from tests.sameness import assert_same
from torchkeep.tensors import devices


def with_odd_tensors(**options):
    odd = {"large": torch.randn(700, 701, device="cuda").t(), "half": torch.randn(5, device="cuda").bfloat16()}
    return on_gpu(**options) | {"odd": odd}


@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True}])
def test_a_run_on_a_gpu_continues_exactly(run, options):
    state = with_odd_tensors(fused=True)
    train(state)
    save_once(run, state, **options)
    train(state)
    resumed = with_odd_tensors(fused=True)
    with tk.Checkpointer(run, resumed) as ckpt:
        ckpt.resume()
    train(resumed)
    assert_same(contents(resumed), contents(state))


def test_the_snapshot_has_what_was_queued_before_the_save_and_nothing_after(run):
    size = 1 << 20 if record else 1 << 26
    state = {"tensors": [torch.zeros(size, device="cuda")]}
    with tk.Checkpointer(run, state) as ckpt:
        for step in (1, 2):
            for _ in range(100):
                state["tensors"][0] += 1
            ckpt.save(step)
            state["tensors"].append(torch.ones(size, device="cuda"))  # the buffer is pinned anew
        state["tensors"][0].zero_()
    for step in (1, 2):
        assert tk.read(tk.find(run, step))["tensors"][0].eq(100 * step).all()


@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True}])
def test_a_save_waits_for_an_update_on_another_stream(run, options):
    model, side = nn.Linear(1024, 1024, device="cuda"), torch.cuda.Stream()
    with tk.Checkpointer(run, {"model": model}, **options) as ckpt:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), torch.no_grad():
            for value in range(20):
                model.weight.fill_(value)
        ckpt.save(1)
    assert tk.read(run)["model"]["weight"].eq(19).all()


def test_a_save_allocates_next_to_nothing_on_the_gpu(run):
    model = nn.Sequential(*(nn.Linear(1024, 1024, device="cuda") for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1024, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with tk.Checkpointer(run, {"model": model, "optimizer": optimizer}) as ckpt:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ckpt.save(1)
    assert torch.cuda.max_memory_allocated() - before < 100_000


@imitation_only
def test_a_refused_pin_is_warned_of_once_and_loses_nothing(run, monkeypatch):
    monkeypatch.setattr(record, "refuses_to_pin", 1)
    state = on_gpu()
    with tk.Checkpointer(run, state) as ckpt:
        with pytest.warns(tk.TorchkeepWarning, match="refused to pin"):
            ckpt.save(1)
        ckpt.save(2)
    assert_same(dict(tk.read(run)["model"]), {name: each.cpu() for name, each in state["model"].state_dict().items()})


def test_the_dropout_inside_a_recurrent_layer_is_warned_of_once(run):
    model = nn.ModuleDict({"plain": nn.GRU(4, 4, 2), "dropping": nn.LSTM(4, 4, 2, dropout=0.5)}).cuda()
    with tk.Checkpointer(run, {"model": model}) as ckpt:
        with pytest.warns(tk.InexactWarning, match="The dropout in model.dropping is cuDNN's"):
            ckpt.save(1)
        ckpt.save(2)
    with torch.backends.cudnn.flags(enabled=False):
        save_once(run.with_name("without-cudnn"), {"model": model})


@imitation_only
def test_one_thread_copies_to_and_from_a_device_that_is_not_known_to_bear_more(run, monkeypatch):
    """CUDA stands for MPS here."""
    monkeypatch.setattr(devices, "_SAFE_FOR_THREADS", {"cpu"})
    state = {f"tensor{number}": torch.ones(1 << 21, device="cuda") for number in range(8)}
    with tk.Checkpointer(run, state, background=False) as ckpt:
        for call in (partial(ckpt.save, 1), ckpt.resume):
            record.threads_that_copied = 0
            call()
            assert record.threads_that_copied == 1


def _with_noise(numbers):
    return [number + random.random() for number in numbers]


def with_a_loader_on_the_default_device(shuffle, workers):
    torch.set_default_device("cuda")
    generator = torch.Generator("cuda").manual_seed(3) if shuffle else None
    loader = DataLoader(range(10), 2, shuffle, num_workers=workers, collate_fn=_with_noise, generator=generator)
    return on_gpu() | {"data": tk.resumable(loader)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_loader_resumes_exactly_when_the_gpu_is_the_default_device(run, shuffle, workers):
    in_new_process(_stop_and_resume, run, shuffle, workers)


def _stop_and_resume(run, shuffle, workers):
    def steps(stop_at):
        state, seen = with_a_loader_on_the_default_device(shuffle, workers), []
        with tk.Checkpointer(run, state) as ckpt:
            resumed = ckpt.resume()
            for _ in range(resumed.epoch, 3):
                for batch in state["data"]:
                    seen.append((batch, train(state)))
                    if len(seen) == stop_at:
                        ckpt.save(stop_at)
        return seen

    unbroken = steps(stop_at=7)
    assert steps(stop_at=None) == unbroken[7:]
