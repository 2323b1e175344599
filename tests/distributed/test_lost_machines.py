"""A model test of runs on each machine's own disk: seeded histories of jobs, crashes, and disks that are lost.

A crash is imitated by making every change to a disk fail from some operation on, so that nothing is tidied up. Run more
histories with `python -m tests.distributed.test_lost_machines FIRST LAST`.
"""

import errno
import os
import random
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import torchkeep as tk
from tests.ranks import on_ranks
from tests.runs import collected_warnings, flip_bit
from tests.storage.operations import watch

RANKS, JOBS = 4, 7
KEEP = [tk.Last(1), tk.Best("loss", mode="min", entries=["weights"])]


class Crash:
    """Freezes this rank's disk, or all disks, once one rank has made a number of changes to its own."""

    def __init__(self, root):
        self._sign, self._left, self._is_affected = root / "crashed", None, False
        watch(root, self._before_change)

    def arm(self, rank, after, is_affected):
        self._left = after if rank == dist.get_rank() else None
        self._is_affected = is_affected

    def has_happened(self):
        return self._sign.is_symlink()

    def end(self):
        self._left, self._is_affected = None, False
        dist.barrier()
        self._sign.unlink(missing_ok=True)
        dist.barrier()

    def _before_change(self, kind, target):
        if self._left is not None:
            self._left -= 1
            if self._left == 0:
                os.symlink("crashed", self._sign)
        if self._is_affected and self.has_happened():
            raise OSError(errno.EIO, "The machine has crashed")


class History:
    """Every rank draws the same numbers, and so knows what all the others do."""

    def __init__(self, root, seed, mesh, crash):
        self.root, self.random, self.mesh, self.crash = root, random.Random(seed), mesh, crash
        self.disks = ["a", "b", "c"]
        self.harmed = None
        """The disk whose loss or damage has not been made up for. No other may be harmed until it is."""
        self.is_emptied = False
        self.scores, self.acknowledged, self.attempted = {}, [], 0

    def state(self):
        sharded = {name: distribute_tensor(torch.zeros(8, 3), self.mesh, [Shard(0)]) for name in ("weights", "moments")}
        return {**sharded, "common": torch.zeros(5)}

    def harm(self):
        disk = self.harmed or self.random.choice(self.disks)
        how, pick = self.random.choice(["empty", "empty", "replace", "flip", "delete", "none"]), self.random.random()
        if how == "none":
            return
        if dist.get_rank() == 0:
            files = sorted(path for path in (self.root / disk).glob("step-*/[a-z]*") if path.stat().st_size)
            if how in ("empty", "replace"):
                shutil.rmtree(self.root / disk, ignore_errors=True)
            for path in files[int(pick * 3) :: 3] if how in ("flip", "delete") else ():
                flip_bit(path, -2) if how == "flip" else path.unlink()
        self.harmed, self.is_emptied = disk, how in ("empty", "replace")
        if how == "replace":
            self.harmed = self.disks[self.disks.index(disk)] = disk + "x"
        dist.barrier()

    def job(self):
        disks = [*self.disks, self.random.choice(self.disks)]
        self.random.shuffle(disks)
        own, state = disks[dist.get_rank()], self.state()
        crashing_rank, after = self.random.randrange(RANKS), self.random.randrange(1, 160)
        is_affected = self.random.random() < 0.5 or own == disks[crashing_rank]
        waits_for_mending, saves = self.random.random() < 0.7, self.random.randrange(4)
        with collected_warnings() as messages:
            ckpt = tk.Checkpointer(self.root / own, state, replicas=1, keep=KEEP)
            step = ckpt.resume().step
            assert max(self.acknowledged, default=0) <= step <= self.attempted
            assert marks_in(state) == {step}
            if step not in self.acknowledged and step:
                self.acknowledged.append(step)
            if waits_for_mending:
                ckpt.wait()
                if self.is_emptied:
                    self.harmed, self.is_emptied = None, False
        self.check_warnings(messages)
        with collected_warnings():  # a disk that has crashed gives cause for many
            self.crash.arm(crashing_rank, after, is_affected)
            steps = range(self.attempted + 1, self.attempted + 1 + saves)
            self.scores |= {step: self.random.random() for step in steps}
            with suppress(tk.StorageError), ckpt:
                for step in steps:
                    self.attempted = step
                    for tensor in state.values():
                        tensor.fill_(step)
                    ckpt.save(step, metrics={"loss": self.scores[step]})
                    ckpt.wait()
                    self.acknowledged.append(step)
        self.crash.end()

    def check_best_and_retention(self):
        own, state = self.disks[dist.get_rank() % 3], self.state()
        with collected_warnings() as messages, tk.Checkpointer(self.root / own, state, replicas=1, keep=KEEP) as ckpt:
            if self.acknowledged:
                best = ckpt.resume("best", without=["moments", "common", "rng"]).step
                assert self.scores[best] <= min(self.scores[step] for step in self.acknowledged)
                assert marks_in({"weights": state["weights"]}) == {best}
            ckpt.resume()
            ckpt.save(self.attempted + 1, metrics={"loss": 2})
        dist.barrier()
        with collected_warnings() as more:
            assert len(tk.checkpoints(self.root / own)) <= 2
        self.check_warnings(messages + more)

    def check_warnings(self, messages):
        """A save that was cut short may have its manifest on one machine alone, and that may be damaged later."""
        for message in messages:
            damaged = re.search(r"step-(\d+)-\w+/manifest.json is damaged", message)
            assert damaged and int(damaged[1]) not in self.acknowledged, message


def marks_in(state):
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in state.values())
    return {int(value) for tensor in local for value in tensor.flatten()}


def play(root, seeds):
    mesh, crash = init_device_mesh("cpu", (RANKS,)), Crash(root)
    for seed in seeds:
        history = History(root / str(seed), seed, mesh, crash)
        try:
            for _ in range(JOBS):
                history.job()
                history.harm()
            history.check_best_and_retention()
        except Exception as error:
            raise AssertionError(f"in history {seed}: {error!r}") from error


@pytest.mark.slow
def test_no_acknowledged_checkpoint_and_no_best_one_is_lost_with_one_machine_at_a_time(tmp_path):
    on_ranks(RANKS, play, tmp_path, [0, 5], limit=400)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(RANKS, play, Path(folder), range(int(sys.argv[1]), int(sys.argv[2]) + 1), limit=7200)
    print("No history broke a promise.")
