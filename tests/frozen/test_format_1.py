"""Checkpoints that earlier releases wrote. They must open, whole, in every later one: never write them again.

"single" and "sharded" are the first release's. "rank-indexes" holds the same state, and has that requirement.
"parts" holds it as the disks of three machines do, with replicas=1.
"""

import argparse
import datetime
import random
import shutil
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import torchkeep as tk
from tests.ranks import on_ranks
from tests.runs import collected_warnings
from tests.sameness import assert_same

SAMPLES = Path(__file__).parent / "format-1"
CONFIG = {"lr": 0.1, "clip": float("inf"), "labels": {0: "cat"}}


def ramp(like, start):
    """Values that need no arithmetic, and so are the same on every machine."""
    return torch.arange(start, start + like.numel(), dtype=torch.float32).view(like.shape)


def values():
    return {
        "numbers": (1, 2**70, 0.5, float("inf"), 1j),
        "containers": {3: {"a"}, "counter": Counter("aab"), "deque": deque([1], 4), "$": b"\0\xff"},
        "others": [Path("a/b"), datetime.date(2020, 2, 29), argparse.Namespace(lr=0.1), None],
        "arrays": [np.arange(300, dtype=np.int16), np.float32(2), torch.arange(6).bfloat16().view(2, 3).t()],
        "sparse": torch.eye(3).to_sparse(),
    }


def build(ranks=1):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    sampler = DistributedSampler(range(12), ranks, dist.get_rank() if ranks > 1 else 0, shuffle=False)
    if ranks > 1:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 7),
        "data": tk.resumable(DataLoader(range(12), batch_size=2, sampler=sampler)),
        "values": {},
        "own": tk.per_rank({}),
    }


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def resume(run, ranks, **options):
    state, rank = build(ranks), dist.get_rank() if ranks > 1 else 0
    taken = 2 if ranks == 3 else 4  # each of three ranks has only two batches
    with tk.Checkpointer(run, state, **options) as ckpt:
        resumed = ckpt.resume()
        assert (resumed.step, resumed.metrics, ckpt.best("loss", mode="min").step) == (2, {"loss": 0.5}, 1)
        assert random.random() == random.Random(rank).random()
        assert torch.equal(torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(rank)))
        assert next(state["data"].forever()).tolist() == list(range(12))[rank::ranks][taken : taken + 2]
        ckpt.save(3)
    for index, parameter in enumerate(state["model"].parameters()):
        assert torch.equal(whole(parameter), ramp(parameter, 100 * index))
        assert torch.equal(whole(state["optimizer"].state[parameter]["exp_avg"]), ramp(parameter, -100 * index))
    assert state["model"][1].running_mean.eq(rank + 1).all()
    assert (state["scheduler"].last_epoch, state["own"].value) == (2, {"rank": rank})
    assert_same(state["values"], values())


@pytest.fixture(params=[("single", 1), ("sharded", 2), ("rank-indexes", 2)], ids=lambda sample: sample[0])
def sample(request, tmp_path):
    name, ranks = request.param
    return shutil.copytree(SAMPLES / name, tmp_path / name), ranks


def test_a_run_resumes_and_goes_on(sample):
    run, ranks = sample
    on_ranks(ranks, resume, run, ranks)
    assert tk.find(run).step == 3


def resume_from_own_disk(disks):
    resume(disks / str(dist.get_rank()), 3, replicas=1)


@pytest.mark.slow
def test_a_run_in_parts_resumes_after_a_disk_is_lost(tmp_path):
    disks = shutil.copytree(SAMPLES / "parts", tmp_path / "parts")
    shutil.rmtree(disks / "0")
    on_ranks(3, resume_from_own_disk, disks)
    assert tk.find(disks / "0").step == 3


def test_it_is_listed_and_read_in_one_process(sample):
    run, _ = sample
    assert [(info.step, info.complete, info.config) for info in tk.checkpoints(run)] == [
        (1, False, CONFIG),
        (2, True, CONFIG),
    ]
    assert_same(tk.read(run)["values"], values())
    model = build()["model"]
    with collected_warnings():
        tk.load_weights(model, tk.find(run, "best"))
    assert torch.equal(model[2].weight, ramp(model[2].weight, 0))
