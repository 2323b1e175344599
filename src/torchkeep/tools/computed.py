"""Tensors that are worked out only when a writer gets to them."""

import ctypes
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchkeep.errors import UsageError
from torchkeep.state.restore import plain_values
from torchkeep.tensors import dtypes, raw
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.lazy import LazyTensor, Read

_SHORT = {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "half": "float16"}
_LARGE = 128 << 10
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class Computed(LazyTensor):
    def __init__(self, dtype: torch.dtype, shape: Shape, compute: Callable[[], torch.Tensor]) -> None:
        self.dtype, self.shape, self._compute = dtype, shape, compute

    def load(self) -> torch.Tensor:
        with raw.untracked():
            return self._compute()

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterable[Read]:
        def step() -> None:
            tensor = self.load()
            if into is not None:
                into.copy_(box.of(tensor))

        return [(self.nbytes, step)]


def load_next(tensor: LazyTensor) -> torch.Tensor:
    """One of a long series. glibc often fails to reuse the aligned memory of those before, so that is given back."""
    if _trim and tensor.nbytes >= _LARGE:
        _trim(0)
    return tensor.load()


def settled(value: Any, label: str) -> Any:
    """A dense tensor as a lazy one, and anything else as its value."""
    if not isinstance(value, LazyTensor):
        value = plain_values(value, label)
    if isinstance(value, torch.Tensor) and raw.can_fill(value):
        return Computed(value.dtype, tuple(value.shape), value.detach)
    return value


def is_float(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.is_floating_point


def float_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    found = dtypes.BY_NAME.get(_SHORT.get(dtype, dtype).removeprefix("torch.")) if isinstance(dtype, str) else dtype
    if dtype is not None and not (found in dtypes.SAFETENSORS and found is not None and found.is_floating_point):
        raise UsageError(f"The dtype must be a float's, such as float32, float16 or bfloat16, not {dtype!r:.40}.")
    return found


def cast(values: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """Only floats are cast. Tied tensors stay tied."""
    if dtype is None:
        return values

    def one(tensor: LazyTensor) -> Computed:
        return Computed(dtype, tensor.shape, lambda: tensor.load().to(dtype))

    done = {id(value): one(value) for value in values.values() if is_float(value)}
    return {name: done.get(id(value), value) for name, value in values.items()}
