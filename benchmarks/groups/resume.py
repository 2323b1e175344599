"""How long a process that has just started takes to get its state back, with the files in the page cache."""

from functools import partial

import torch

from benchmarks import disk, workload
from benchmarks.measure import back_free_memory, in_new_process, interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from torchkeep import Checkpointer

OURS = "torchkeep, verified"
TORCH = "torch.load + load_state_dict"


def with_torchkeep(state, source):
    with Checkpointer(source, state) as ckpt:
        ckpt.resume()


def with_torch_load(state, source):
    for name, saved in torch.load(source / "state.pt", weights_only=True).items():
        state[name].load_state_dict(saved)


def write_sources(size, ours, theirs):
    state = workload.trained(size)
    with Checkpointer(ours, state) as ckpt:
        ckpt.save(1)
    theirs.mkdir()
    torch.save(workload.state_dicts(state), theirs / "state.pt")
    disk.sync(theirs / "state.pt")
    return workload.digest(state)


def time_restore(size, restore, source):
    state = workload.fresh(size)
    disk.warm(source)
    back_free_memory(4 * sum(parameter.nbytes for parameter in state["model"].parameters()))
    elapsed = stopwatch()
    restore(state, source)
    return elapsed(), workload.digest(state)


def run(setup):
    ours, theirs = setup.directory / "ours", setup.directory / "theirs"
    saved = in_new_process(write_sources, setup.size, ours, theirs)
    disk.evict(setup.directory)

    def contender(label, restore, source, directory):
        milliseconds, restored = in_new_process(time_restore, setup.size, restore, source)
        if restored != saved:
            raise RuntimeError(f"{label} did not restore the state that was saved.")
        return {("resume", label): milliseconds}

    contenders = [partial(contender, OURS, with_torchkeep, ours), partial(contender, TORCH, with_torch_load, theirs)]
    samples = interleave(setup, contenders)["resume"]
    target = Target("Resume: torch.load / torchkeep", ratio(samples, TORCH, OURS), at_least=1.5)
    return [Table("Resume, warm cache", "ms", samples, [target])]
