"""How long a save blocks training, and how long until it would survive a power cut."""

import warnings
from functools import partial
from statistics import median

import torch
import torch.distributed.checkpoint as dcp

from benchmarks import disk, workload
from benchmarks.measure import interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from torchkeep import Checkpointer

COPY = "copy into a reused buffer"
RAW = "copy + raw write + fsync"
DCP = "dcp.async_save"


class Floor:
    """The least that any background save does: one copy into memory it already has, then one write."""

    def __init__(self, state):
        self.tensors = workload.tensors(state)
        # Each tensor starts on a cache line, where copying is quickest.
        lengths = [-(-tensor.nbytes // 64) * 64 for tensor in self.tensors]
        self.buffer = disk.aligned_buffer(sum(lengths))
        slots = torch.frombuffer(self.buffer, dtype=torch.uint8)[: sum(lengths)].zero_().split(lengths)
        self.copies = [
            slot[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for slot, tensor in zip(slots, self.tensors, strict=True)
        ]

    def copy(self, directory):
        elapsed = stopwatch()
        for copy, tensor in zip(self.copies, self.tensors, strict=True):
            copy.copy_(tensor)
        return {("blocked", COPY): elapsed()}

    def copy_and_write(self, directory, *, direct, threads):
        elapsed = stopwatch()
        self.copy(directory)
        disk.write(directory / "raw", self.buffer, direct=direct, threads=threads)
        return {("durable", f"{RAW} ({'direct' if direct else 'buffered'}, {threads} at a time)"): elapsed()}


def with_torchkeep(setup, state, directory):
    # The first save is charged for the constructor too, so that no cost can hide there.
    elapsed = stopwatch()
    with Checkpointer(directory, state) as ckpt:
        ckpt.save(1)
        first = elapsed()
        ckpt.wait()
        setup.settle()

        elapsed = stopwatch()
        ckpt.save(2)
        blocked = elapsed()
        ckpt.wait()
        return {
            ("durable", "torchkeep"): elapsed(),
            ("blocked", "torchkeep"): blocked,
            ("blocked", "torchkeep, opening and first save"): first,
        }


def with_torch_save(state, directory):
    elapsed = stopwatch()
    torch.save(workload.state_dicts(state), directory / "state.pt")
    blocked = elapsed()
    disk.sync(directory / "state.pt")
    return {("blocked", "torch.save"): blocked, ("durable", "torch.save + fsync"): elapsed()}


def with_dcp(state, directory):
    elapsed = stopwatch()
    written = dcp.async_save(workload.state_dicts(state), checkpoint_id=directory)
    blocked = elapsed()
    written.result()
    return {("blocked", DCP): blocked, ("durable", DCP): elapsed()}


def run(setup):
    warnings.filterwarnings("ignore", message="torch.distributed is")
    state = workload.trained(setup.size)
    floor = Floor(state)
    # Which raw write is quickest depends on the disk, so each way competes and the best median is the floor.
    ways = [(False, 1), (True, 1), (True, 4)] if disk.takes_direct_io(setup.directory) else [(False, 1), (False, 4)]
    samples = interleave(
        setup,
        [
            partial(with_torchkeep, setup, state),
            partial(with_torch_save, state),
            partial(with_dcp, state),
            floor.copy,
            *(partial(floor.copy_and_write, direct=direct, threads=threads) for direct, threads in ways),
        ],
    )
    blocked, durable = samples["blocked"], samples["durable"]
    best_raw = min((name for name in durable if name.startswith(RAW)), key=lambda name: median(durable[name]))
    blocked_targets = [
        Target("Blocked: torchkeep / copy", ratio(blocked, "torchkeep", COPY), at_most=1.3),
        Target("Blocked: torch.save / torchkeep", ratio(blocked, "torch.save", "torchkeep"), at_least=7),
        Target(f"Blocked: {DCP} / torchkeep", ratio(blocked, DCP, "torchkeep"), at_least=4),
    ]
    durable_target = Target(f"Durable: torchkeep / best {RAW}", ratio(durable, "torchkeep", best_raw), at_most=1.2)
    return [
        Table("Time blocked", "ms", blocked, blocked_targets),
        Table("Time until durable", "ms", durable, [durable_target]),
    ]
