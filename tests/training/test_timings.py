import gc
import threading

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.runs import marked


@pytest.mark.parametrize("background", [True, False])
def test_each_save_has_its_timings(run, background):
    with tk.Checkpointer(run, marked(), background=background) as ckpt:
        ckpt.save(1)
        ckpt.save(5)
    assert [timing.step for timing in ckpt.timings] == [1, 5]
    for timing in ckpt.timings:
        files = [path for path in tk.find(run, timing.step).path.iterdir() if path.name != "manifest.json"]
        assert timing.size == sum(path.stat().st_size for path in files)
        assert min(timing.blocked, timing.durable) > 0
    assert gc.isenabled()


def test_a_save_while_the_buffer_is_being_prepared_is_whole(run):
    model = nn.Linear(4096, 4096)
    model.register_buffer("odd", torch.randn(3000, 3001).t())
    with tk.Checkpointer(run, {"model": model, "optimizer": torch.optim.Adam(model.parameters())}) as ckpt:
        ckpt.save(1)
    assert "torchkeep-buffer" not in [thread.name for thread in threading.enumerate()]
    saved = tk.read(run)["model"]
    assert all(torch.equal(saved[name], value) for name, value in model.state_dict().items())
