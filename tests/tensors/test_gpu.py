"""The pinned, non-blocking path. It is skipped, and says so, where there is no CUDA device."""

import pytest
import torch

import torchkeep as tk
from tests.runs import contents, network, save_once
from tests.sameness import assert_same

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def on_gpu():
    model = network().cuda()
    odd = {"large": torch.randn(3000, 3001, device="cuda").t(), "half": torch.randn(5, device="cuda").bfloat16()}
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True), "odd": odd}


def train(state):
    state["model"](torch.randn(8, 4, device="cuda")).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


@pytest.mark.parametrize("background", [True, False])
def test_a_run_on_a_gpu_continues_exactly(run, background):
    state = on_gpu()
    train(state)
    save_once(run, state, background=background)
    train(state)
    resumed = on_gpu()
    with tk.Checkpointer(run, resumed) as ckpt:
        ckpt.resume()
    train(resumed)
    assert_same(contents(resumed), contents(state))


def test_the_snapshot_has_what_was_queued_before_the_save_and_nothing_after(run):
    state = {"tensors": [torch.zeros(1 << 26, device="cuda")]}
    with tk.Checkpointer(run, state) as ckpt:
        for step in (1, 2):
            for _ in range(100):
                state["tensors"][0] += 1
            ckpt.save(step)
            state["tensors"].append(torch.ones(1 << 26, device="cuda"))  # the buffer is pinned anew
        state["tensors"][0].zero_()
    for step in (1, 2):
        assert tk.read(tk.find(run, step))["tensors"][0].eq(100 * step).all()
