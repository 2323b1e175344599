"""Compare a run that is stopped and built again, within this process, with one that never stops."""

import itertools

import torch

import torchkeep as tk
from tests.runs import collected_warnings
from tests.sameness import assert_same


def run_until(directory, build, end):
    """Resume and train. `build` returns the state and a function of the step, whose results are returned."""
    torch.manual_seed(0)
    state, take_step = build()
    with tk.Checkpointer(directory, state, background=False) as ckpt:
        results = [take_step(step) for step in range(ckpt.resume().step, end)]
        ckpt.save(end)
    return results


def assert_exact(folder, build, stops=(3, 5), end=8):
    """It is restarted twice, since a restored value has to be stored again by the run that got it."""
    with collected_warnings() as messages:
        unbroken = run_until(folder / "unbroken", build, end)
        pieces = [run_until(folder / "broken", build, stop) for stop in (*stops, end)]
    assert_same(list(itertools.chain(*pieces)), unbroken)
    assert messages == []


def update(model, optimizer, width=4, dtype=torch.float32):
    """Take one step, and return the outputs of the model after it."""
    inputs = torch.randn(4, width, dtype=dtype)

    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - 1).square().mean()
        loss.backward()
        return loss

    if isinstance(optimizer, torch.optim.LBFGS):
        optimizer.step(closure)
    else:
        closure()
        optimizer.step()
    with torch.no_grad():
        return model(inputs)
