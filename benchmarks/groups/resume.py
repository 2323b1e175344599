"""How long a process that has just started takes to get its state back, with a warm page cache and a cold one."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from benchmarks import disk, peers, workload
from benchmarks.measure import back_free_memory, in_new_process, interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from torchkeep import Checkpointer

OURS = "torchkeep, verified"
TORCH = "torch.load + load_state_dict"
RAW = "floor: raw read"
INTO_MEMORY = "floor: read into new memory"


def with_torchkeep(state, source):
    with Checkpointer(source, state) as ckpt:
        ckpt.resume()


def with_torch_load(state, source, *, mmap=False):
    for name, saved in torch.load(source / "1", weights_only=True, mmap=mmap).items():
        state[name].load_state_dict(saved)
    if mmap:  # the optimizer's state is still in the file, and its first step would read and copy it
        for tensor in workload.tensors(state):
            tensor.add_(0)


def with_safetensors(state, source):
    saved = safetensors.torch.load_file(source / "1")
    for name, parameter in state["model"].named_parameters():
        parameter.detach().copy_(saved[name])
        state["optimizer"].state[parameter] = {key: saved[f"{name}/{key}"].clone() for key in workload.MOMENTS}


def with_dcp(state, source):
    warnings.simplefilter("ignore")
    for parameter in state["model"].parameters():
        moments = {key: torch.empty_like(parameter) for key in workload.MOMENTS}
        state["optimizer"].state[parameter] = moments | {"step": torch.empty(())}
    dcp.load(workload.state_dicts(state), checkpoint_id=source / "1")


def with_raw_read(state, source):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(disk.read_piece, source / "1"), range(0, (source / "1").stat().st_size, disk.PIECE)))


def with_read_into_memory(state, source):
    """The weights go to memory that is there already, as in any resume, and the optimizer's state to new memory."""
    weights = [memoryview(parameter.detach().view(-1).numpy()).cast("B") for parameter in state["model"].parameters()]
    new = memoryview(disk.aligned_buffer(2 * sum(map(len, weights))))
    pieces = [whole[at : at + disk.PIECE] for whole in [*weights, new] for at in range(0, len(whole), disk.PIECE)]
    with open(source / "1", "rb", buffering=0) as file, ThreadPoolExecutor(4) as pool:
        starts = accumulate(map(len, pieces), initial=0)
        list(pool.map(lambda piece, start: os.preadv(file.fileno(), [piece], start), pieces, starts))
    return new  # freeing it is no part of the read


LOADERS = {
    OURS: (peers.OURS, with_torchkeep),
    TORCH: ("torch.save + fsync", with_torch_load),
    "torch.load with mmap": ("torch.save + fsync", partial(with_torch_load, mmap=True)),
    "safetensors": ("safetensors + fsync", with_safetensors),
    "dcp.load": ("dcp.save", with_dcp),
    RAW: ("torch.save + fsync", with_raw_read),
    INTO_MEMORY: ("torch.save + fsync", with_read_into_memory),
}


def write_sources(size, directory):
    warnings.simplefilter("ignore")
    state = workload.trained(size)
    for saver in {saver for saver, _ in LOADERS.values()}:
        (directory / saver).mkdir()
        with peers.SAVERS[saver](state, directory / saver) as save:
            save(1)()
    return workload.digest(state)


def time_restore(size, label, source):
    state = workload.fresh(size)
    back_free_memory(4 * workload.held_bytes(state))
    elapsed = stopwatch()
    _kept = LOADERS[label][1](state, source)
    return elapsed(), workload.digest(state)


def run(setup):
    saved = in_new_process(write_sources, setup.size, setup.directory)

    def contender(label, directory):
        source, found = setup.directory / LOADERS[label][0], {}
        disk.evict(setup.directory)
        for cache in ("cold", "warm"):
            if cache == "warm":
                disk.warm(source)
            found[cache, label], restored = in_new_process(time_restore, setup.size, label, source)
            if restored != saved and label not in (RAW, INTO_MEMORY):
                raise RuntimeError(f"{label} did not restore the state that was saved.")
        return found

    samples = interleave(setup, [partial(contender, label) for label in LOADERS])
    warm, cold = samples["warm"], samples["cold"]
    warm_targets = [
        Target("Warm resume: torch.load / torchkeep", ratio(warm, TORCH, OURS), at_least=2),
        Target("Warm resume: safetensors / torchkeep", ratio(warm, "safetensors", OURS), at_least=1.5),
    ]
    cold_target = Target("Cold resume: torchkeep / read into memory", ratio(cold, OURS, INTO_MEMORY), at_most=1.15)
    return [
        Table("Resume, warm cache", "ms", warm, warm_targets),
        Table("Resume, cold cache", "ms", cold, [cold_target]),
    ]
