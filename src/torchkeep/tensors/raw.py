"""Views a tensor's memory as bytes and bytes as a tensor, and answers questions about that memory."""

import ctypes
import mmap
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

import torch

from torchkeep import torch_private
from torchkeep.storage.pages import ALIGNMENT, round_up
from torchkeep.storage.threads import Job, cores, run_all
from torchkeep.tensors import shards

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # Python has no name for it
_LARGEST_MEMMOVE = 64 << 20
_MOST_COPY_THREADS = 8
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Return whether the bytes at the tensor's address are its values in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Return whether the tensor repeats its elements along a dimension, as the result of `expand` does."""
    if tensor.layout != torch.strided:
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Return False for a subclass that keeps its values somewhere other than its own memory."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def can_fill(tensor: object, shape: tuple[int, ...] | None = None) -> TypeGuard[torch.Tensor]:
    """Return whether this is an ordinary dense tensor, of this shape, that a copy can overwrite. It may be sharded."""
    if not isinstance(tensor, torch.Tensor):
        return False
    if type(tensor) not in shards.PLAIN_CLASSES:
        if shards.is_sharded(tensor):
            return shape in (None, tensor.shape) and can_fill(shards.local(tensor))
        if not is_ordinary(tensor) or torch.nn.parameter.is_lazy(tensor):
            return False
    return (
        tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())
        and (shape is None or shape == tensor.shape)
        and (tensor.is_contiguous() or not overlaps_itself(tensor))
    )


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a view of a tensor that is plain memory. The caller must keep the tensor alive.

    `Tensor.numpy()` is not used, because it would forbid resizing the tensor's storage from then on.
    """
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def tensor_of(data: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """Return a flat tensor that shares its memory with `data`."""
    if not data:
        return torch.empty(0, dtype=dtype, device=CPU)
    return torch.frombuffer(data, dtype=dtype)


def identity(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for tensors that are tied: the same elements of the same memory."""
    if type(tensor) is shards.FlatShard:
        return id(tensor.owner)
    shard = shards.local(tensor)
    if shard is not tensor:  # an empty shard has no address, but may be tied all the same
        return torch_private.storage_id(shard), shard.storage_offset(), tensor.dtype, tensor.shape
    address = tensor.data_ptr()
    if not address:
        return id(tensor)
    return address, tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_conj(), tensor.is_neg()


def prefer_huge_pages(tensors: Iterable[torch.Tensor]) -> None:
    """Ask Linux to back new tensors with huge pages.

    Faulting in new memory 4 KiB at a time costs several times more than filling it.
    """
    if _libc is None:
        return
    ranges = [(each.data_ptr(), each.nbytes) for each in tensors if each.is_cpu and each.nbytes >= _HUGE_PAGE]
    for start, size in ranges:
        _advise(mmap.MADV_HUGEPAGE, start, size, page=ALIGNMENT)
    # The allocator has written just before each tensor, which would keep the 2 MiB around that place in small pages.
    # They can be joined only now, when the neighbours in them have had the same advice.
    for start, _ in ranges:
        _advise(_MADV_COLLAPSE, start, size=1, page=_HUGE_PAGE)


def _advise(advice: int, start: int, size: int, page: int) -> None:
    """Give advice on every page of this size that the range touches. Linux is free to refuse it."""
    assert _libc is not None
    first = start // page * page
    _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(round_up(start + size, page) - first), advice)


def memmove_jobs(targets_and_sources: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[Job]:
    """Copy plain memory with the C library, which writes large blocks past the CPU's cache. Torch's kernel does not."""
    jobs: list[Job] = []
    for target, source in targets_and_sources:
        for start in range(0, target.nbytes, _LARGEST_MEMMOVE):
            count = min(_LARGEST_MEMMOVE, target.nbytes - start)
            jobs.append(partial(ctypes.memmove, target.data_ptr() + start, source.data_ptr() + start, count))
    return jobs


def run_memmoves(jobs: list[Job], *, beside_training: bool = False) -> None:
    threads = min(torch.get_num_threads(), _MOST_COPY_THREADS)
    if beside_training:  # leave a core for the training thread
        threads = max(min(threads, cores() - 1), 1)
    run_all(jobs, threads)


@contextmanager
def untracked() -> Iterator[None]:
    """Switch off autograd, and inference mode too: a tensor made in that mode could not be trained or reused."""
    with torch.inference_mode(False), torch.no_grad():
        yield
