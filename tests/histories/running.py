"""Plays many histories, in processes that are set up for nothing else."""

import faulthandler
import gc
import logging
import mmap
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

import torch

from tests.histories import places, simulation
from tests.histories.history import History


@dataclass
class Outcome:
    seed: int
    counts: Counter
    failure: simulation.Failure | None
    """The first promise that was broken, and how."""
    trace: list[str]
    """Every call and operation in order. It is kept only after a failure, or on request."""
    cpu_seconds: float

    def __str__(self):
        kind, detail = self.failure
        return f"{kind}: {detail}\n    To see it happen: python -m tests.torture --replay {self.seed}"


def play_all(seeds, processes=1, keep_traces=False, sabotage=None):
    """Yield each history's `Outcome`. `sabotage` is a function that breaks torchkeep, to show that this is noticed."""
    context = multiprocessing.get_context("spawn")
    # The order of a set of names must follow from the seed too.
    with mock.patch.dict(os.environ, PYTHONHASHSEED="0"):
        pool = ProcessPoolExecutor(processes, context, initializer=_set_up, initargs=(sabotage,))
        outcomes = pool.map(_play, seeds, [keep_traces] * len(seeds), chunksize=10)
    try:
        yield from outcomes
    finally:
        pool.shutdown(cancel_futures=True)


def _set_up(sabotage):
    simulation.install()
    places.install()
    if sabotage:
        sabotage()
    logging.disable()
    torch.set_num_threads(1)
    # The rest is for speed. Clearing a huge page for each tiny file would cost more than writing it.
    mmap.MADV_HUGEPAGE = mmap.MADV_NORMAL
    if os.access("/dev/shm", os.W_OK):
        tempfile.tempdir = "/dev/shm"
    gc.freeze()


def _play(seed, keep_trace):
    # A thread that waits on something that is not imitated would hold up all the others for ever.
    faulthandler.dump_traceback_later(120, exit=True)
    started = time.process_time()
    with tempfile.TemporaryDirectory(prefix="torchkeep-history-") as root:
        history = History(seed, os.path.realpath(root))
        history.play()
    faulthandler.cancel_dump_traceback_later()
    world = history.world
    history.counts["operations on storage"] = world.operations
    failure = world.failures[0] if world.failures else None
    trace = [line.replace(root, "") for line in world.trace] if failure or keep_trace else []
    return Outcome(seed, history.counts, failure, trace, time.process_time() - started)
