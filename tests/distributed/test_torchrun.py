"""Runs that lose a rank in the middle of a write, and that torchrun starts again. This file is also their script."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import torchkeep as tk
from tests.ranks import LOOPBACK, on_ranks
from tests.runs import steps_in
from tests.sameness import assert_same
from tests.storage.operations import watch

EPOCHS = 3
# For each attempt: the rank that is killed, the step whose write it is in, and the operation that it does not reach.
KILLS = [(1, 9, "sync"), (0, 15, "rename")]


def build(layout):
    torch.manual_seed(0)
    data = torch.randn(56, 5)
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 1))
    if layout == "ddp":
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30),
        "data": DataLoader(data, batch_size=4, sampler=DistributedSampler(data)),
    }


def train_step(state, batch):
    state["model"](batch + torch.randn_like(batch)).square().mean().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def ending(state):
    moments = [
        value for entry in state["optimizer"].state_dict()["state"].values() for _, value in sorted(entry.items())
    ]
    tensors = [*state["model"].state_dict().values(), *moments, torch.get_rng_state()]
    return [(tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().clone() for tensor in tensors]


def unbroken(layout):
    state = build(layout)
    for epoch in range(EPOCHS):
        state["data"].sampler.set_epoch(epoch)
        for batch in state["data"]:
            train_step(state, batch)
    return ending(state)


def die_in_the_write(run, step, operation):
    begun = []

    def observer(kind, target):
        if kind == "create" and f"step-{step:08d}" in target:
            begun.append(target)
        if begun and kind == operation and (kind != "rename" or target.endswith("manifest.json")):
            os.kill(os.getpid(), signal.SIGKILL)

    watch(run, observer)


def main(layout, folder):
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # A store for each attempt: that of torchrun can hand out the addresses of ranks that have died.
    dist.init_process_group("gloo", init_method=(folder / f"store{attempt}").as_uri(), rank=rank, world_size=2)
    if attempt < len(KILLS) and KILLS[attempt][0] == rank:
        die_in_the_write(folder / "run", *KILLS[attempt][1:])
    state = build(layout)
    loader = state["data"] = tk.resumable(state["data"])
    with tk.Checkpointer(folder / "run", state, every=3, keep=tk.Last(1)) as ckpt:
        step = ckpt.resume().step
        with open(folder / f"starts{rank}", "a") as starts:
            print(step, file=starts)
        for _ in range(loader.epoch, EPOCHS):
            for batch in loader:
                train_step(state, batch)
                step += 1
                ckpt.maybe_save(step)
    torch.save(ending(state), folder / f"ending{rank}.pt")
    dist.destroy_process_group()


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    command += [f"--max-restarts={len(KILLS)}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", "-m", __name__, *map(str, arguments)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) as launcher:
        try:
            return launcher.wait(240)
        finally:
            launcher.terminate()  # it then ends its ranks, which a SIGKILL would leave running


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_run_that_loses_ranks_during_writes_ends_as_the_unbroken_one(tmp_path, layout):
    expected = on_ranks(2, unbroken, layout)
    assert torchrun(layout, tmp_path) == 0
    for rank in range(2):
        assert (tmp_path / f"starts{rank}").read_text().split() == ["0", "6", "12"]
        assert_same(torch.load(tmp_path / f"ending{rank}.pt"), expected[rank], f"rank {rank}")
    assert steps_in(tmp_path / "run") == [21]
    assert len(list((tmp_path / "run").glob("step-*"))) == 1


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
