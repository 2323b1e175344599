"""How long a process that has just started takes to get the model out of a `torch.save` training checkpoint."""

import sys
from functools import partial

import torch

from benchmarks import disk, workload
from benchmarks.groups.memory import MIB, watch_peak
from benchmarks.measure import back_free_memory, in_new_process, interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from torchkeep import load_weights

OURS = "load_weights"
TORCH = "torch.load + load_state_dict"


def with_torch_load(model, path):
    model.load_state_dict(torch.load(path, weights_only=True)["model"])


def write_source(size, path):
    state = workload.trained(size)
    torch.save({**workload.state_dicts(state), "step": 1}, path)
    disk.sync(path)
    state["optimizer"].state.clear()
    return workload.digest(state)


def measure_load(size, load, path):
    state = workload.fresh(size)
    disk.warm(path.parent)
    back_free_memory(4 * sum(parameter.nbytes for parameter in state["model"].parameters()))
    rise = watch_peak() if sys.platform == "linux" else lambda: None
    elapsed = stopwatch()
    load(state["model"], path)
    return elapsed(), rise(), workload.digest(state)


def run(setup):
    path = setup.directory / "source" / "state.pt"
    path.parent.mkdir()
    saved = in_new_process(write_source, setup.size, path)
    disk.evict(setup.directory)

    def contender(label, load, directory):
        milliseconds, extra, loaded = in_new_process(measure_load, setup.size, load, path)
        if loaded != saved:
            raise RuntimeError(f"{label} did not load the weights that were saved.")
        return {("time", label): milliseconds} | ({} if extra is None else {("extra", label): extra / MIB})

    samples = interleave(setup, [partial(contender, OURS, load_weights), partial(contender, TORCH, with_torch_load)])
    speed = Target("Weights: torch.load / load_weights", ratio(samples["time"], TORCH, OURS), at_least=3)
    tables = [Table("Weights from a torch.save file, warm cache", "ms", samples["time"], [speed])]
    if "extra" in samples:
        memory = Target(f"Memory, worst: {OURS}", max(samples["extra"][OURS]), at_most=256, unit="MiB")
        tables.append(Table("Weights from a torch.save file, extra peak memory", "MiB", samples["extra"], [memory]))
    return tables
