"""Computing on a checkpoint's tensors in little memory.

A result is computed only when a writer gets to it, and arithmetic goes over a large tensor one slice at a time.
"""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torchkeep.errors import UsageError, warn
from torchkeep.state.restore import plain_values
from torchkeep.tensors import dtypes, raw
from torchkeep.tensors.computed_tensors import ComputedTensor, as_lazy
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.weights import accounting

_DTYPE_ALIASES = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "half": "float16"}
_SLICE_ELEMENTS = 1 << 19
_MIN_BYTES_TO_TRIM = 128 << 10

_malloc_trim = None
if sys.platform == "linux":
    _malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def load_next(tensor: LazyTensor) -> torch.Tensor:
    """Load one of a long series of tensors, after returning the memory of the earlier ones to the system.

    glibc often fails to reuse their aligned blocks, so without this the process would keep growing.
    """
    if _malloc_trim and tensor.nbytes >= _MIN_BYTES_TO_TRIM:
        _malloc_trim(0)
    return tensor.load()


def as_writable(value: Any, label: str) -> Any:
    """Put a node of a saved tree in the form that writers take: a dense tensor lazy, and anything else in memory."""
    if not isinstance(value, LazyTensor):
        value = plain_values(value, label)
    if isinstance(value, torch.Tensor) and raw.can_fill(value):
        return as_lazy(value)
    return value


def is_float_tensor(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.is_floating_point


def dtype_name(dtype: object) -> str:
    """The short name of a torch or NumPy dtype, such as "float32"."""
    return str(dtype).removeprefix("torch.")


def parse_float_dtype(given: torch.dtype | str | None) -> torch.dtype | None:
    """Check a `dtype=` argument, which may be a name such as "bfloat16" or "bf16"."""
    if given is None:
        return None
    if isinstance(given, str):
        dtype = dtypes.BY_NAME.get(_DTYPE_ALIASES.get(given, given).removeprefix("torch."))
    else:
        dtype = given
    if dtype is None or dtype not in dtypes.SAFETENSORS or not dtype.is_floating_point:
        raise UsageError(f"The dtype must be a float's, such as float32, float16 or bfloat16, not {given!r:.40}.")
    return dtype


def cast_floats(weights: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """The same weights with each float tensor cast when it is loaded. Ties stay, and so does what is quantised."""
    if dtype is None:
        return weights
    packed = set(accounting.packed_names(weights))
    floats = {name: value for name, value in weights.items() if is_float_tensor(value) and name not in packed}
    cast_by_id = {id(value): _cast(name, value, dtype) for name, value in floats.items() if value.dtype != dtype}
    return {name: cast_by_id.get(id(value), value) for name, value in weights.items()}


def _cast(name: str, tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    return ComputedTensor(dtype, tensor.shape, lambda: narrowed(name, tensor.load(), dtype), [tensor])


def narrowed(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast a tensor, and warn if it has finite values that are too large for the dtype."""
    if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
        limit = torch.finfo(dtype).max
        if limit < torch.finfo(tensor.dtype).max and not _is_within(tensor, limit):
            warn(f"{name} has values beyond {limit:.5g}, which {dtype_name(dtype)} cannot hold. Take a wider --dtype.")
    return tensor.to(dtype)


def _is_within(tensor: torch.Tensor, limit: float) -> bool:
    lowest, highest = torch.aminmax(tensor)
    if -limit <= lowest.item() and highest.item() <= limit:
        return True
    return all(part.nan_to_num(0, 0, 0).abs().max().item() <= limit for part in flat_slices(tensor))


def flat_slices(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensor's elements in row-major order, as slices that are small enough to compute on."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    for start in range(0, len(flat), _SLICE_ELEMENTS):
        yield flat[start : start + _SLICE_ELEMENTS]


def element_bytes(elements: torch.Tensor) -> torch.Tensor:
    """The bytes of one of those slices, with a row for each element."""
    # A slice of one element counts as contiguous with any stride, and viewing it as bytes needs a stride of 1.
    return elements.as_strided(elements.shape, (1,)).view(torch.uint8).view(len(elements), -1)


def double_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to do arithmetic on values of this one."""
    return torch.complex128 if dtype.is_complex else torch.float64


def as_doubles(elements: torch.Tensor) -> torch.Tensor | None:
    """The elements in double precision, or `None` for a packed dtype, which has no arithmetic."""
    try:
        return elements.to(double_dtype(elements.dtype))
    except RuntimeError:
        return None
