"""An FSDP2 model on two ranks, against `torch.distributed.checkpoint` (DCP). A time is the slower rank's."""

import os
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache, partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from benchmarks import disk, workload
from benchmarks.measure import _CONTEXT, back_free_memory, interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from torchkeep import Checkpointer

RANKS = 2
OURS, VERIFIED = "torchkeep", "torchkeep, verified"
ASYNC_SAVE, SAVE, LOAD = "dcp.async_save", "dcp.save", "get_state_dict + dcp.load + set_state_dict"


def join_group(rank, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    torch.set_num_threads(max(torch.get_num_threads() // RANKS, 1))
    torch.manual_seed(rank)
    store = dist.FileStore(os.path.join(meeting, "store"), -1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=2))


@contextmanager
def new_ranks():
    """Give a function that calls another on every rank, and returns what each returned."""
    with tempfile.TemporaryDirectory() as meeting, ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, _CONTEXT)) for _ in range(RANKS)]
        for joined in [process.submit(join_group, rank, meeting) for rank, process in enumerate(processes)]:
            joined.result()

        def on_ranks(function, *args):
            return [answer.result() for answer in [process.submit(function, *args) for process in processes]]

        yield on_ranks
        on_ranks(leave_group)


def leave_group():
    dist.barrier()
    dist.destroy_process_group()


def slowest(times):
    return {key: max(each[key] for each in times) for key in times[0]}


def start_together():
    dist.barrier()
    return stopwatch()


def fresh(size):
    with torch.device("meta"):
        model = workload.Transformer(size)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    for parameter in model.to_empty(device="cpu").parameters():
        nn.init.ones_(parameter)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


@cache
def trained(size):
    """Built once in each rank, and saved by every contender."""
    state = fresh(size)
    for parameter in state["model"].parameters():
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.to_local().uniform_()
        parameter.detach().add_(parameter.grad)
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def digest(state):
    hasher = xxhash.xxh3_64()
    for tensor in workload.tensors(state):
        hasher.update((tensor.to_local() if isinstance(tensor, DTensor) else tensor).reshape(-1).numpy())
    return hasher.hexdigest()


def dcp_state(state):
    return dict(zip(("model", "optimizer"), get_state_dict(state["model"], state["optimizer"]), strict=True))


def write_sources(size, ours, theirs):
    """Also spares the timed saves whatever a process pays only at its first."""
    state = trained(size)
    with Checkpointer(ours, state) as ckpt:
        ckpt.save(1)
    dcp.async_save(dcp_state(state), checkpoint_id=theirs).result()
    return digest(state)


def save_with_torchkeep(setup, directory):
    state = trained(setup.size)
    elapsed = start_together()
    with Checkpointer(directory, state) as ckpt:
        ckpt.save(1)
        first = elapsed()
        ckpt.wait()
        setup.settle()

        elapsed = start_together()
        ckpt.save(2)
        blocked = elapsed()
        ckpt.wait()
        return {
            ("durable", OURS): elapsed(),
            ("blocked", OURS): blocked,
            ("blocked", f"{OURS}, opening and first save"): first,
        }


def save_with_dcp_async(setup, directory):
    state = trained(setup.size)
    elapsed = start_together()
    written = dcp.async_save(dcp_state(state), checkpoint_id=directory)
    blocked = elapsed()
    written.result()
    return {("blocked", ASYNC_SAVE): blocked, ("durable", ASYNC_SAVE): elapsed()}


def save_with_dcp(setup, directory):
    state = trained(setup.size)
    elapsed = start_together()
    dcp.save(dcp_state(state), checkpoint_id=directory)  # It syncs its files by default.
    return {("durable", SAVE): elapsed()}


def load_with_torchkeep(state, source):
    elapsed = start_together()
    with Checkpointer(source, state) as ckpt:
        ckpt.resume()
    return {("load", VERIFIED): elapsed()}


def load_with_dcp(state, source):
    elapsed = start_together()
    # DCP fills only tensors that exist, so this makes the optimizer's moments. torchkeep's time includes that too.
    into = dcp_state(state)
    loading = stopwatch()
    dcp.load(into, checkpoint_id=source)
    alone = loading()
    set_state_dict(
        state["model"], state["optimizer"], model_state_dict=into["model"], optim_state_dict=into["optimizer"]
    )
    return {("load", LOAD): elapsed(), ("load", "of which dcp.load"): alone}


def time_load(size, load, source):
    state = fresh(size)
    disk.warm(source)
    back_free_memory(4 * sum(parameter.to_local().nbytes for parameter in state["model"].parameters()))
    return load(state, source), digest(state)


def run(setup):
    ours, theirs = setup.directory / "ours", setup.directory / "theirs"
    with new_ranks() as on_ranks:
        saved = on_ranks(write_sources, setup.size, ours, theirs)

        def saving(save, directory):
            return slowest(on_ranks(save, setup, directory))

        savers = (save_with_torchkeep, save_with_dcp_async, save_with_dcp)
        samples = interleave(setup, [partial(saving, save) for save in savers])
    disk.evict(setup.directory)

    def loading(load, source, directory):
        with new_ranks() as on_ranks:
            times, restored = zip(*on_ranks(time_load, setup.size, load, source), strict=True)
        if list(restored) != saved:
            raise RuntimeError(f"{load.__name__} did not restore the state that was saved.")
        return slowest(times)

    samples |= interleave(setup, [partial(loading, load_with_torchkeep, ours), partial(loading, load_with_dcp, theirs)])
    blocked, durable, load = samples["blocked"], samples["durable"], samples["load"]
    targets = [
        Target(f"FSDP2, blocked: {ASYNC_SAVE} / torchkeep", ratio(blocked, ASYNC_SAVE, OURS), at_least=4),
        Target(f"FSDP2, durable: torchkeep / {SAVE}", ratio(durable, OURS, SAVE), at_most=1),
        Target("FSDP2, load: torchkeep / DCP", ratio(load, VERIFIED, LOAD), at_most=1),
    ]
    return [
        Table(f"FSDP2 on {RANKS} ranks: time blocked", "ms", blocked, targets[:1]),
        Table(f"FSDP2 on {RANKS} ranks: time until durable", "ms", durable, targets[1:2]),
        Table(f"FSDP2 on {RANKS} ranks: load, warm cache", "ms", load, targets[2:]),
    ]
