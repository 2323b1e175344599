"""A tensor's memory as bytes, and bytes as a tensor."""

import ctypes
import mmap
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeGuard

import torch

from torchkeep.storage.pages import ALIGNMENT, round_up
from torchkeep.tensors import shards

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the bytes at the tensor's address are its values in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def overlaps_itself(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and any(
        stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
    )


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Not of a subclass that keeps its values elsewhere."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def can_fill(tensor: object, shape: tuple[int, ...] | None = None) -> TypeGuard[torch.Tensor]:
    """Whether it is an ordinary dense tensor, of this shape, that a copy can overwrite. Shards count."""
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch.Tensor) and shards.is_sharded(tensor):
        return shape in (None, tensor.shape) and can_fill(shards.local(tensor))
    return (
        isinstance(tensor, torch.Tensor)
        and is_ordinary(tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_inference())
        and shape in (None, tensor.shape)
        and (tensor.is_contiguous() or not overlaps_itself(tensor))
    )


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The caller keeps the tensor alive. `Tensor.numpy()` would forbid resizing its storage from then on."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def tensor_of(data: memoryview, dtype: torch.dtype) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=dtype, device=CPU)
    return torch.frombuffer(data, dtype=dtype)


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are tied: the same elements of the same memory."""
    if (part := shards.local(tensor)) is not tensor:  # an empty shard has no address, and is tied all the same
        return part.untyped_storage()._cdata, part.storage_offset(), tensor.dtype, tensor.shape
    address = tensor.data_ptr()
    if not address:
        return id(tensor)
    return address, tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.is_conj(), tensor.is_neg()


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Faulting in new memory 4 KiB at a time costs several times more than filling it."""
    if _libc and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        start = round_up(tensor.data_ptr())
        size = (tensor.data_ptr() + tensor.nbytes - start) // ALIGNMENT * ALIGNMENT
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def accelerator() -> torch.device:
    """This process's accelerator, or the CPU."""
    return (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or CPU


def synchronize(devices: Iterable[torch.device]) -> None:
    """Streams belong to threads, so work on a device must be over before another thread touches its memory."""
    for device in set(devices) - {CPU}:
        if device.type == accelerator().type:
            torch.accelerator.synchronize(device)


@contextmanager
def untracked() -> Iterator[None]:
    """No autograd, and no inference mode either: a tensor made in that mode could not be trained or reused."""
    with torch.inference_mode(False), torch.no_grad():
        yield
