"""Represents tensors that are still in a file, and reads many of them at once."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from math import prod

import torch

from torchkeep.storage.parallel import cores, run_all
from torchkeep.tensors import raw
from torchkeep.tensors.boxes import Box, Shape

Read = tuple[int, Callable[[], None]]
"""One step of reading: the number of bytes that it moves, and the function that does it."""

_BATCH_SIZE = 8 << 20
_SMALL_READ = 32 << 10
_thread_buffers = threading.local()


class LazyTensor(ABC):
    """A tensor that has not been read yet. One object stands for all the names of a tied tensor."""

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
        """Return the steps that verify this part of the tensor, and copy it to `into` if that is given."""

    def empty(self, device: torch.device = raw.CPU) -> torch.Tensor:
        """Allocate a tensor of the same shape, dtype and memory order, without filling it."""
        if self.order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def load(self) -> torch.Tensor:
        """Read and verify the whole tensor, into new memory on the CPU."""
        with raw.untracked():
            tensor = self.empty()
        run_reads(self.reads(Box.whole(self.shape), tensor))
        return tensor


def run_reads(reads: Iterable[Read]) -> None:
    """Run the steps of reading on several threads, and return once all are done."""
    # More threads than cores, so that some hash while others wait for the disk.
    run_all([_as_job(batch) for batch in _batches(reads)], threads=min(2 * cores(), 12))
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
        _thread_buffers.scratch = memoryview(bytearray(size))
    return _thread_buffers.scratch[:size]


def _batches(reads: Iterable[Read]) -> Iterator[list[Callable[[], None]]]:
    # Small reads are mostly Python, and on several threads would only compete for the GIL. So they are one batch.
    small, large = [], []
    for size, step in reads:
        if size < _SMALL_READ:
            small.append(step)
        else:
            large.append((size, step))
    if small:
        yield small
    batch, total = [], 0
    for size, step in large:
        batch.append(step)
        total += size
        if total >= _BATCH_SIZE:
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
