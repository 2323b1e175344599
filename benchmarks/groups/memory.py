"""Peak resident memory beyond the state itself, each sample in a new process. Linux only."""

import ctypes
import gc
import re
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import peers, workload
from benchmarks.measure import in_new_process, interleave
from benchmarks.report import Table, Target
from torchkeep import Checkpointer

MIB = 1 << 20
BACKGROUND, STREAMING, RESUME = "background save", "save with background=False", "resume"


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def watch_peak():
    """Return a function that gives how far resident memory has risen, at its highest, since this call."""
    gc.collect()
    # Freed memory that the allocator still holds would be reused without showing as a rise.
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status_bytes("VmRSS")
    return lambda: status_bytes("VmHWM") - before


def extra_to_save(size, directory, background, saves):
    state = workload.trained(size)
    rise = watch_peak()
    with Checkpointer(directory, state, background=background) as ckpt:
        for step in range(1, saves + 1):
            ckpt.save(step)
    return rise()


def extra_to_resume(size, directory):
    state = workload.fresh(size)
    before = workload.held_bytes(state)
    rise = watch_peak()
    with Checkpointer(directory, state, background=False) as ckpt:  # the buffer for saves is counted apart
        ckpt.resume("last")
    # The optimizer's moments come into being here, and are part of the state.
    return rise() - (workload.held_bytes(state) - before)


def extra_for_peer(size, label, directory):
    warnings.simplefilter("ignore")
    state = workload.trained(size)
    rise = watch_peak()
    with peers.SAVERS[label](state, directory) as save:
        save(1)()
    return rise()


def save_with_peer(size, label, directory):
    return {("extra", label): in_new_process(extra_for_peer, size, label, directory) / MIB}


def save_in_background(size, directory):
    # Two saves back to back, since a second buffer would show only then.
    return {("extra", BACKGROUND): in_new_process(extra_to_save, size, directory, True, 2) / MIB}


def stream_then_resume(size, directory):
    return {
        ("extra", STREAMING): in_new_process(extra_to_save, size, directory, False, 1) / MIB,
        ("extra", RESUME): in_new_process(extra_to_resume, size, directory) / MIB,
    }


def run(setup):
    if sys.platform != "linux":
        print("  skipped: peak memory is read from Linux's /proc", file=sys.stderr)
        return []
    # Memory varies far less than time does, and each sample has to build the state again.
    setup = replace(setup, rounds=1 + setup.rounds // 4)
    contenders = [partial(save_in_background, setup.size), partial(stream_then_resume, setup.size)]
    contenders += [partial(save_with_peer, setup.size, label) for label in ("torch.save + fsync", "dcp.async_save")]
    samples = interleave(setup, contenders)["extra"]
    state_mib = workload.state_bytes(setup.size) / MIB
    targets = [
        Target(f"Memory, worst: {BACKGROUND} / state", max(samples[BACKGROUND]) / state_mib, at_most=1.05),
        Target(f"Memory, worst: {STREAMING}", max(samples[STREAMING]), at_most=256, unit="MiB"),
        Target(f"Memory, worst: {RESUME}", max(samples[RESUME]), at_most=256, unit="MiB"),
    ]
    return [Table("Extra peak memory", "MiB", samples, targets)]
