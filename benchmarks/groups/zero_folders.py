"""Turning the folder that two DeepSpeed ranks saved into one file of fp32 weights, each sample in a new process.

Imports are not timed. `convert` syncs what it writes, so DeepSpeed's script is timed both without and with an fsync.
"""

import contextlib
import io
import sys
import warnings
from functools import partial

import torch
import xxhash

from benchmarks import disk, workload
from benchmarks.groups.memory import MIB, watch_peak
from benchmarks.measure import back_free_memory, in_new_process, interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from tests.deepspeed_runs import starting
from torchkeep import convert

OURS = "convert"
THEIRS = "zero_to_fp32"
THEIRS_SYNCED = "zero_to_fp32 + fsync"
STAGES = (2, 3)
LARGEST_TENSORS_HELD = 3


def write_sources(size, directory):
    import deepspeed

    warnings.simplefilter("ignore")
    for stage in STAGES:
        model = workload.trained(size)["model"]
        config = starting.engine_config(stage, reduce_bucket_size=5_000_000)
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
        engine.backward(engine(torch.arange(4)).square().mean())
        engine.step()
        engine.save_checkpoint(directory / f"stage-{stage}")
        engine.destroy()


def digest_of(path):
    hasher = xxhash.xxh3_64()
    for name, tensor in sorted(torch.load(path, mmap=True).items()):
        hasher.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        hasher.update(tensor.reshape(-1).numpy())
    return hasher.hexdigest()


def measure_conversion(size, label, source, directory):
    """Return the milliseconds by label, the rise in memory, and a digest of the result."""
    path = directory / "pytorch_model.bin"
    if label == OURS:
        write = partial(convert, source, path)
    else:
        starting.import_deepspeed()
        from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_state_dict

        write = partial(convert_zero_checkpoint_to_state_dict, source, directory)
    disk.warm(source)
    back_free_memory(workload.state_bytes(size))
    rise = watch_peak()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        elapsed = stopwatch()
        write()
    times = {label: elapsed()}
    if label == THEIRS:
        disk.sync(path)
        times[THEIRS_SYNCED] = elapsed()
    return times, rise(), digest_of(path)


def run(setup):
    if not starting.IS_INSTALLED or sys.platform != "linux":
        print("  skipped: it needs DeepSpeed, and Linux's /proc", file=sys.stderr)
        return []
    sources = setup.directory / "sources"
    starting.with_deepspeed(2, write_sources, setup.size, sources, limit=900)
    digests = {stage: set() for stage in STAGES}

    def contender(stage, label, directory):
        source = sources / f"stage-{stage}"
        times, extra, digest = in_new_process(measure_conversion, setup.size, label, source, directory)
        digests[stage].add(digest)
        if len(digests[stage]) > 1:
            raise RuntimeError(f"{OURS} and {THEIRS} wrote different weights at stage {stage}.")
        return {((stage, "time"), name): time for name, time in times.items()} | {
            ((stage, "extra"), label): extra / MIB
        }

    samples = interleave(setup, [partial(contender, stage, label) for stage in STAGES for label in (OURS, THEIRS)])
    largest_mib = setup.size.vocabulary * setup.size.width * 4 / MIB
    tables = []
    for stage in STAGES:
        times, extra = samples[stage, "time"], samples[stage, "extra"]
        speed = Target(f"ZeRO-{stage}: {THEIRS_SYNCED} / {OURS}", ratio(times, THEIRS_SYNCED, OURS), at_least=1)
        limit = round(256 + LARGEST_TENSORS_HELD * largest_mib)
        memory = Target(f"Memory, worst: {OURS} of ZeRO-{stage}", max(extra[OURS]), at_most=limit, unit="MiB")
        tables.append(Table(f"A ZeRO-{stage} folder to one file, warm cache", "ms", times, [speed]))
        tables.append(Table(f"A ZeRO-{stage} folder to one file, extra peak memory", "MiB", extra, [memory]))
    return tables
