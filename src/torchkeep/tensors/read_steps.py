"""Runs the steps of reading tensors: on several threads, and through each file in long stretches.

A stretch is a run of steps whose ranges follow one another in a file. A disk reads ahead in it, and a bucket sends it
in answer to one request.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from torchkeep.manifest.index import BLOCK
from torchkeep.storage import pages
from torchkeep.storage.store import Reader, reading_in_order
from torchkeep.storage.threads import cores, run_all
from torchkeep.tensors import devices, raw

Read = tuple[int, Callable[[], None]]
"""One step of reading: the number of bytes that it moves, and the function that does it.

Only a step whose function is a `RangeStep` can be part of a stretch.
"""

_SMALLEST_BATCH, _LARGEST_BATCH = 8 << 20, 64 << 20
_FEWEST_BATCHES = 24
_SMALL_READ = 32 << 10
_thread_buffers = threading.local()


@dataclass(slots=True)
class RangeStep:
    """The function of a step that reads one range of a file."""

    reader: Reader
    start: int
    stop: int
    is_last_time: bool
    """Whether nobody is expected to read these bytes again, so that a download need not keep them."""
    read_from: Callable[[Reader], None]
    """Does the step, with `reader` or with one that stands in for it."""

    def __call__(self) -> None:
        self.read_from(self.reader)


class _Task(NamedTuple):
    """A stretch, or a step that is part of none."""

    size: int
    step_count: int
    run: Callable[[], None]


def run_reads(reads: Iterable[Read], target_devices: Iterable[torch.device] = ()) -> None:
    """Run the steps of reading, on several threads if the devices allow, and return once all are done."""
    threads = 1
    if devices.allow_several_threads(target_devices):
        threads = min(2 * cores(), 12)  # more than cores, so that some hash while others wait for the disk
    reads = list(reads)
    # Long batches make long stretches, but every thread should get some.
    batch_size = min(max(sum(size for size, _ in reads) // _FEWEST_BATCHES, _SMALLEST_BATCH), _LARGEST_BATCH)
    batches = _batches(_tasks(reads, batch_size), batch_size)
    run_all([partial(_run_batch, batch) for batch in batches], threads)
    vars(_thread_buffers).clear()  # the other threads' buffers went with them


def scratch(size: int, into: torch.Tensor | None = None) -> memoryview:
    """Return this thread's reusable buffer, which is valid until the thread asks for it again.

    If the data is bound for a CUDA tensor the buffer is pinned, so that one thread copies while the others read.
    """
    if into is not None and into.is_cuda:
        if len(getattr(_thread_buffers, "pinned", b"")) < size:
            _thread_buffers.pinned = torch.empty(size, dtype=torch.uint8, device=raw.CPU, pin_memory=True).numpy().data
        return _thread_buffers.pinned[:size]
    if len(getattr(_thread_buffers, "scratch", b"")) < size:
        _thread_buffers.scratch = pages.allocate(max(size, BLOCK))
    return _thread_buffers.scratch[:size]


def _tasks(reads: list[Read], longest: int) -> Iterator[_Task]:
    by_file: dict[tuple[int, bool], list[RangeStep]] = defaultdict(list)
    for size, step in reads:
        if isinstance(step, RangeStep):
            by_file[id(step.reader), step.is_last_time].append(step)
        else:
            yield _Task(size, 1, step)
    for steps in by_file.values():
        for stretch in _stretches(steps, longest):
            yield _Task(stretch[-1].stop - stretch[0].start, len(stretch), partial(_run_stretch, stretch))


def _stretches(steps: list[RangeStep], longest: int) -> Iterator[list[RangeStep]]:
    """Divide the steps of one file wherever there is a gap, or a stretch has reached `longest` bytes."""
    first, *others = sorted(steps, key=lambda step: step.start)
    stretch = [first]
    for step in others:
        if step.start != stretch[-1].stop or step.start - stretch[0].start >= longest:
            yield stretch
            stretch = []
        stretch.append(step)
    yield stretch


def _run_stretch(steps: list[RangeStep]) -> None:
    first, last = steps[0], steps[-1]
    with reading_in_order(first.reader, first.start, last.stop, is_last_time=first.is_last_time) as reader:
        for step in steps:
            step.read_from(reader)


def _batches(tasks: Iterable[_Task], batch_size: int) -> Iterator[list[_Task]]:
    # Small reads are mostly Python, and on several threads would only compete for the GIL. So they are one batch.
    small, large = [], []
    for task in tasks:
        if task.size < _SMALL_READ * task.step_count:
            small.append(task)
        else:
            large.append(task)
    if small:
        yield small
    batch: list[_Task] = []
    total = 0
    for task in large:
        if batch and total + task.size > batch_size:
            yield batch
            batch, total = [], 0
        batch.append(task)
        total += task.size
    if batch:
        yield batch


def _run_batch(batch: list[_Task]) -> None:
    with raw.untracked():
        for task in batch:
            task.run()
