"""Tensors that are still in a file, and reading many of them at once."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from math import prod

import torch

from torchkeep.storage.parallel import cores, run_all
from torchkeep.tensors import raw
from torchkeep.tensors.boxes import Box, Shape

Read = tuple[int, Callable[[], None]]
"""A step of reading, and how many bytes it moves."""

_BATCH = 8 << 20
_SMALL = 32 << 10
_threads_own = threading.local()


class LazyTensor(ABC):
    """One object stands for all the names of a tied tensor."""

    dtype: torch.dtype
    shape: Shape
    device: str = "cpu"
    """The type of device that it was saved from."""
    order: Shape | None = None
    """Its dimensions from the slowest to the fastest in memory, if not row-major."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def reads(self, box: Box, into: torch.Tensor | None) -> Iterable[Read]:
        """The steps that verify this part of the tensor, and copy it to `into` if that is given."""

    def empty(self, device: torch.device = raw.CPU) -> torch.Tensor:
        if self.order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def load(self) -> torch.Tensor:
        with raw.untracked():
            tensor = self.empty()
        run_reads(self.reads(Box.whole(self.shape), tensor))
        return tensor


def run_reads(reads: Iterable[Read]) -> None:
    # More threads than cores, so that some hash while others wait for the disk.
    run_all([_as_job(batch) for batch in _batches(reads)], threads=min(2 * cores(), 12))
    vars(_threads_own).clear()


def scratch(size: int, into: torch.Tensor | None = None) -> memoryview:
    """Memory for this thread's current read. For a CUDA tensor it is pinned, so the threads' make up a small ring."""
    if into is not None and into.is_cuda:
        if len(getattr(_threads_own, "pinned", b"")) < size:
            _threads_own.pinned = torch.empty(size, dtype=torch.uint8, device=raw.CPU, pin_memory=True).numpy().data
        return _threads_own.pinned[:size]
    if len(getattr(_threads_own, "scratch", b"")) < size:
        _threads_own.scratch = memoryview(bytearray(size))
    return _threads_own.scratch[:size]


def _batches(reads: Iterable[Read]) -> Iterator[list[Callable[[], None]]]:
    # Small reads are mostly Python, and would only fight over the GIL: one thread takes them all.
    small, large = [], []
    for read in reads:
        if read[0] < _SMALL:
            small.append(read[1])
        else:
            large.append(read)
    if small:
        yield small
    batch, total = [], 0
    for size, step in large:
        batch.append(step)
        total += size
        if total >= _BATCH:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _as_job(batch: list[Callable[[], None]]) -> Callable[[], None]:
    def job() -> None:
        with raw.untracked():
            for step in batch:
                step()

    return job
