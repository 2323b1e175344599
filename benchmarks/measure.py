"""Take samples so that no contender gains from its place in the order, or pays for another's work."""

import gc
import mmap
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workload import TINY, Size

# The server has imported torch and has never held a tensor: a new process starts quickly, with a cold allocator.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo"])


@dataclass(frozen=True)
class Setup:
    size: Size
    rounds: int
    directory: Path

    def settle(self):
        """Let write-back and deletes finish."""
        if self.size != TINY:
            gc.collect()
            os.sync()
            # A drive, or the host of a virtual one, is still busy for a moment after it has answered.
            time.sleep(0.2)


def interleave(setup, contenders):
    """Run each contender once a round, in shuffled order, and return the samples as `[measure][label]`.

    A contender takes a new, empty directory and returns `{(measure, label): value}`.
    """
    samples = defaultdict(lambda: defaultdict(list))
    for number in range(1, setup.rounds + 1):
        print(f"  round {number} of {setup.rounds}", file=sys.stderr)
        for contender in random.sample(contenders, len(contenders)):
            directory = Path(tempfile.mkdtemp(dir=setup.directory))
            setup.settle()
            for (measure, label), value in contender(directory).items():
                samples[measure][label].append(value)
            shutil.rmtree(directory)
    return {measure: dict(by_label) for measure, by_label in samples.items()}


def back_free_memory(size):
    """Touch and free memory, so that the next allocation does not wait for a virtual machine's host.

    A host may take back pages that have been free for seconds, and then costs whichever contender next touches them
    more than the whole load.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as pages, mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as huge:
        with suppress(AttributeError, OSError):
            huge.madvise(mmap.MADV_HUGEPAGE)
        for memory in (pages, huge):
            memory[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def stopwatch():
    """Return a function that gives the milliseconds since this call."""
    start = time.perf_counter()
    return lambda: (time.perf_counter() - start) * 1000


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(function, *args).result()
