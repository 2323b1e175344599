"""FSDP2 on two imitated machines with `replicas=1`, against a shared directory and an S3 server.

Both machines' directories are on one disk, which therefore takes twice the bytes. A time is the slower rank's.
"""

import secrets
import shutil
from functools import partial

import torch.distributed as dist

from benchmarks import disk
from benchmarks.groups.sharded import digest, fresh, new_ranks, slowest, start_together, trained
from benchmarks.measure import back_free_memory, interleave
from benchmarks.report import Table, Target, ratio
from tests.s3 import serving
from torchkeep import Checkpointer

SHARED, REPLICAS = "a shared directory", "replicas=1"
OWN_DISK, PEER, BUCKET = "each from its own disk", "rank 0 from a peer", "both from the S3 server"


def checkpointer(directory, state, label, **options):
    if label == SHARED:
        return Checkpointer(directory, state, **options)
    return Checkpointer(directory / f"machine{dist.get_rank()}", state, replicas=1, **options)


def save(setup, label, directory):
    with checkpointer(directory, trained(setup.size), label) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        setup.settle()

        elapsed = start_together()
        ckpt.save(2)
        blocked = elapsed()
        ckpt.wait()
        return {("blocked", label): blocked, ("durable", label): elapsed()}


def write_source(size, directory, mirror):
    with checkpointer(directory, trained(size), REPLICAS, **mirror) as ckpt:
        ckpt.save(1)
    return digest(trained(size))


def resume(size, label, directory, mirror):
    state = fresh(size)
    back_free_memory(4 * sum(parameter.to_local().nbytes for parameter in state["model"].parameters()))
    elapsed = start_together()
    with checkpointer(directory, state, label, **mirror) as ckpt:
        ckpt.resume()
        times = {("resume", label): elapsed()}
        ckpt.wait()
        if label == PEER:
            times["resume", f"{label}, until its disk is filled again"] = elapsed()
    return times, digest(state)


def run(setup):
    source = setup.directory / "source"
    (setup.directory / "server").mkdir()
    with serving(setup.directory / "server") as server:
        mirror = {"mirror": server.url(secrets.token_hex(4)), "storage_options": server.options}
        with new_ranks() as on_ranks:
            saved = on_ranks(write_source, setup.size, source, mirror)

            def saving(label, directory):
                return slowest(on_ranks(save, setup, label, directory))

            samples = interleave(setup, [partial(saving, label) for label in (SHARED, REPLICAS)])

        def resuming(label, empty_directory):
            if label == PEER:
                shutil.rmtree(source / "machine0")
            disk.warm(source)
            place = (empty_directory, mirror) if label == BUCKET else (source, {})
            with new_ranks() as on_ranks:
                times, restored = zip(*on_ranks(resume, setup.size, label, *place), strict=True)
            if list(restored) != saved:
                raise RuntimeError(f"A resume, {label}, did not restore the state that was saved.")
            return slowest(times)

        samples |= interleave(setup, [partial(resuming, label) for label in (OWN_DISK, PEER, BUCKET)])
    blocked = samples["blocked"]
    target = Target(f"Blocked: {REPLICAS} / {SHARED}", ratio(blocked, REPLICAS, SHARED), at_most=1.1)
    return [
        Table("Two machines: time blocked", "ms", blocked, [target]),
        Table("Two machines: time until durable", "ms", samples["durable"], []),
        Table(f"Two machines: resume, warm cache, beside {server.name}", "ms", samples["resume"], []),
    ]
