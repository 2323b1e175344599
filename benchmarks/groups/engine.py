"""A DeepSpeed engine in bf16 on two ranks, against its own checkpoints. A time is the slower rank's."""

import os
import sys
import time
from functools import cache, partial

import torch
import xxhash
from torch import nn

from benchmarks import disk, workload
from benchmarks.groups.sharded import RANKS, new_ranks, slowest, start_together
from benchmarks.measure import interleave
from benchmarks.peers import OURS, OVERLAP, Floor
from benchmarks.report import Table, Target, ratio
from tests.deepspeed_runs.starting import IS_INSTALLED, engine_config, start_deepspeed
from torchkeep import Checkpointer

STAGES = (2, 3)
SECONDS_BEFORE_FIRST_SAVE = 3  # in place of the first steps, during which the buffer is faulted in
VERIFIED, COPY = "torchkeep, verified", "floor: one copy of the rank's state"
SAVE, LOAD = "engine.save_checkpoint (no sync)", "engine.load_checkpoint"


class Weights(nn.Module):
    """A transformer whose forward pass only gives each weight a random gradient, which is quick in bf16 on any CPU."""

    def __init__(self, size):
        super().__init__()
        self.layers = nn.ModuleList(Weight(weight) for weight in workload.Transformer(size).parameters())

    def forward(self):
        return sum(layer() for layer in self.layers)


class Weight(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self):
        return (self.weight * torch.rand_like(self.weight)).float().mean()


@cache
def trained(size, stage):
    """Built once in each rank, and used by every contender."""
    os.environ["LOCAL_RANK"] = str(torch.distributed.get_rank())
    model = Weights(size)
    config = engine_config(stage, "bf16", reduce_bucket_size=50_000_000)
    engine, *_ = start_deepspeed().initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    engine.backward(engine())
    engine.step()
    return engine


def state_of(engine):
    return {"model": engine, "optimizer": engine.optimizer}


def own_state(engine):
    """This rank's masters and moments."""
    return [
        tensor.detach()
        for master, state in engine.optimizer.state.items()
        for tensor in (master, state["exp_avg"], state["exp_avg_sq"])
    ]


def digest(engine):
    hasher = xxhash.xxh3_64()
    for tensor in own_state(engine):
        hasher.update(tensor.clone().numpy())  # a tensor that NumPy has seen cannot be copied late
    return hasher.hexdigest()


def write_sources(size, stage, ours, theirs):
    """Also spares the timed saves whatever a process pays only at its first."""
    engine = trained(size, stage)
    with Checkpointer(ours, state_of(engine)) as ckpt:
        ckpt.save(1)
    engine.save_checkpoint(theirs)


def save_with_torchkeep(label, setup, stage, directory):
    """With overlap the copy is made after the call, and on a CPU it competes with the next step, which is not timed."""
    with Checkpointer(directory, state_of(trained(setup.size, stage)), overlap=label == OVERLAP) as ckpt:
        if setup.size != workload.TINY:
            time.sleep(SECONDS_BEFORE_FIRST_SAVE)
        times = {}
        for step, row in enumerate((f"{label}, first save", label), start=1):
            setup.settle()
            elapsed = start_together()
            ckpt.save(step)
            times["blocked", row] = elapsed()
            ckpt.wait()
        return times | {("durable", label): elapsed()}


def copy_alone(setup, stage, directory):
    floor = Floor(own_state(trained(setup.size, stage)))
    elapsed = start_together()
    floor.copy()
    return {("blocked", COPY): elapsed()}


def save_with_deepspeed(setup, stage, directory):
    engine = trained(setup.size, stage)
    elapsed = start_together()
    engine.save_checkpoint(directory)
    return {("blocked", SAVE): elapsed()}


def load_with_torchkeep(engine, source):
    with Checkpointer(source, state_of(engine)) as ckpt:
        ckpt.resume()


def load_with_deepspeed(engine, source):
    engine.load_checkpoint(source)


def time_load(label, load, source, setup, stage, directory):
    engine = trained(setup.size, stage)
    saved = digest(engine)
    for tensor in own_state(engine):
        tensor.zero_()
    disk.warm(source)
    elapsed = start_together()
    load(engine, source)
    times = {("load", label): elapsed()}
    if digest(engine) != saved:
        raise RuntimeError(f"{load.__name__} did not restore the state that was saved.")
    return times


def measure(setup, stage):
    ours, theirs = setup.directory / f"ours-{stage}", setup.directory / f"theirs-{stage}"
    with new_ranks() as on_ranks:
        on_ranks(write_sources, setup.size, stage, ours, theirs)

        def timing(contender, directory):
            return slowest(on_ranks(contender, setup, stage, directory))

        contenders = [
            partial(save_with_torchkeep, OURS),
            partial(save_with_torchkeep, OVERLAP),
            copy_alone,
            save_with_deepspeed,
            partial(time_load, VERIFIED, load_with_torchkeep, ours),
            partial(time_load, LOAD, load_with_deepspeed, theirs),
        ]
        samples = interleave(setup, [partial(timing, contender) for contender in contenders])
    disk.evict(setup.directory)
    blocked, title = samples["blocked"], f"ZeRO-{stage} on {RANKS} ranks"
    targets = [
        Target(f"ZeRO-{stage}, blocked: {SAVE} / {label}", ratio(blocked, SAVE, label), at_least=5)
        for label in (OURS, OVERLAP)
    ]
    return [
        Table(f"{title}: time blocked", "ms", blocked, targets),
        Table(f"{title}: time until durable", "ms", samples["durable"], []),
        Table(f"{title}: load into a running engine, warm cache", "ms", samples["load"], []),
    ]


def run(setup):
    if not IS_INSTALLED:
        print("  skipped: DeepSpeed is not installed; `make deepspeed` tries to install it", file=sys.stderr)
        return []
    stages = STAGES[-1:] if setup.size == workload.TINY else STAGES
    return [table for stage in stages for table in measure(setup, stage)]
