"""Tensors, from the calls that would have rebuilt them. A storage is a flat `StridedTensor`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from torchkeep.errors import UnsupportedError
from torchkeep.foreign.pickles.values import Builder, Recipe, expect, fields_of
from torchkeep.foreign.spans import InMemory, Span, damaged
from torchkeep.foreign.strided import FREE_EXPANSION, StridedTensor, are_counts, is_shape
from torchkeep.record import Record
from torchkeep.storage.store import Reader
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.special import put_together
from torchkeep.tree import Assembled

MAX_FILE_EXPANSION = 1024
"""How many times larger than the file all its tensors may be together. Views of one storage add up."""

ELEMENTS = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
    "Untyped": torch.uint8,
    "QInt8": torch.int8,
    "QUInt8": torch.uint8,
    "QInt32": torch.int32,
}
"""By the word in "FloatStorage" or "FloatTensor". Quantised storages are read as their integers."""

CONSTANTS: dict[str, Any] = {
    f"torch.{name}": value
    for name, value in vars(torch).items()
    if type(value) in (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)
}
_QUANTISED = {value for name, value in CONSTANTS.items() if name.startswith(("torch.qint", "torch.quint"))}

BUILDERS: dict[str, Builder] = {
    "torch.Size": lambda recipe: torch.Size([expect(size, int) for size in expect(recipe.args[0], tuple)]),
    "torch.device": lambda recipe: torch.device(expect(recipe.args[0], str), *recipe.args[1:]),
    "torch.serialization._get_layout": lambda recipe: CONSTANTS[recipe.args[0]],
}


class Tensors:
    """The tensors of one file."""

    def __init__(self, reader: Reader) -> None:
        self._location = reader.location
        self._room = 4 * FREE_EXPANSION + MAX_FILE_EXPANSION * reader.size
        self._made: dict[Any, StridedTensor] = {}
        rebuilders: dict[str, Callable[..., Any]] = {
            "tensor": self._view,
            "tensor_v2": self._version_2,
            "tensor_v3": self._version_3,
            "parameter": _inner,
            "parameter_with_state": _inner,
            "device_tensor_from_cpu_tensor": _inner,
            "device_tensor_from_numpy": self._from_numpy,
            "meta_tensor_no_storage": self._meta,
            "sparse_tensor": self._sparse,
            "sparse_csr_tensor": self._sparse,
            "qtensor": self._quantised,
        }
        self.builders: dict[str, Builder] = {
            **{f"torch._utils._rebuild_{name}": partial(_apply, build) for name, build in rebuilders.items()},
            **{f"torch.{place}{word}Tensor": self._old_tensor for place in ("", "cuda.") for word in ELEMENTS},
            **{
                f"torch.{module}._rebuild_from_type{version}": self._subclass
                for module in ("_tensor", "tensor")
                for version in ("", "_v2")
            },
            "torch.nn.parameter.Parameter": _variable,
            "torch.autograd.variable.Variable": _variable,
        }

    def _view(self, storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None) -> StridedTensor:
        storage = expect(storage, StridedTensor)
        dtype = storage.dtype if dtype is None else self._dtype(dtype)
        if not are_counts([offset]):
            raise ValueError
        offset += storage.offset * storage.dtype.itemsize // dtype.itemsize
        # Before scalars existed, a tensor without dimensions was an empty one.
        if shape == () and not storage.span.size:
            shape, strides = (0,), None
        tensor = StridedTensor(storage.span, dtype, shape, strides, offset, swap_bytes=storage.swap_bytes)
        tensor.device = storage.device
        tied = self._made.setdefault((tensor.span, dtype, offset, tensor.shape, tensor.strides), tensor)
        self._room -= tensor.nbytes if tied is tensor else 0
        if self._room < 0:
            raise UnsupportedError(
                f"{self._location} expands to more than {MAX_FILE_EXPANSION} times its size, which is past the "
                "limit. Save it again with fewer views of the same memory."
            )
        return tied

    def _version_2(self, *args: Any) -> Any:
        return self._with_flags(self._view(*args[:4]), *args[6:])

    def _version_3(self, *args: Any) -> Any:
        return self._with_flags(self._view(*args[:4], args[6]), *args[7:])  # type: ignore[call-arg]

    def _with_flags(self, tensor: Any, flags: Any = None) -> Any:
        """A conjugated or negated view is stored as the values that it was taken from."""
        for flag, apply in (("conj", torch.conj_physical), ("neg", torch.neg)):
            if flags and expect(flags, dict).get(flag):
                tensor = self._assembled(apply, [tensor])
        return tensor

    def _old_tensor(self, recipe: Recipe) -> Any:
        storage, offset, shape, strides = recipe.state
        return torch.empty(0) if storage is None else self._view(storage, offset, shape, strides)

    def _subclass(self, recipe: Recipe) -> Any:
        function, kind, args, state = recipe.args
        name = expect(function, Record).class_name
        if name.startswith("torch._utils.") and name in self.builders:
            return self.builders[name](Recipe(name, expect(args, tuple), None, [], []))
        # A wrapper, such as DTensor, has no values of its own: they are among its fields.
        return Record(expect(kind, Record).class_name, fields_of(state), expect(args, tuple))

    def _from_numpy(self, array: Any, dtype: Any, *_: Any) -> Any:
        array = expect(array, np.ndarray)
        stored = self._dtype(CONSTANTS[f"torch.{array.dtype.name}"])
        data = InMemory(self._location, array.tobytes())
        tensor = StridedTensor(Span(data, 0, data.size), stored, array.shape, swap_bytes=not array.dtype.isnative)
        if self._dtype(dtype) == stored:
            return tensor
        return self._assembled(partial(torch.Tensor.to, dtype=dtype), [tensor])

    def _meta(self, dtype: Any, shape: Any, strides: Any, *_: Any) -> Assembled:
        if not (is_shape(shape) and are_counts(strides, len(shape))):
            raise ValueError
        return self._assembled(
            partial(torch.empty_strided, shape, strides, dtype=self._dtype(dtype), device="meta"), []
        )

    def _sparse(self, layout: Any, data: Any) -> Assembled:
        count = 2 if expect(layout, torch.layout) is torch.sparse_coo else 3
        parts, shape = [expect(part, LazyTensor) for part in data[:count]], data[count]  # type: ignore[type-abstract]
        if not is_shape(shape):
            raise ValueError
        coalesced = len(data) > count + 1 and data[count + 1] is True
        return self._assembled(partial(put_together, str(layout).removeprefix("torch."), list(shape), coalesced), parts)

    def _quantised(self, storage: Any, offset: Any, shape: Any, strides: Any, quantiser: Any, *_: Any) -> Assembled:
        integers = self._view(storage, offset, shape, strides)
        if quantiser[0] is torch.per_tensor_affine:
            _, scale, zero = quantiser
            return self._assembled(partial(put_together, "per_tensor"), [integers, float(scale), expect(zero, int)])
        _, scales, zeros, axis = quantiser
        channels = (integers.shape[expect(axis, int)],)
        if type(scales) is list:
            scales, zeros = torch.tensor(scales, dtype=torch.float64), torch.tensor(expect(zeros, list))
        if axis < 0 or scales.shape != channels or zeros.shape != channels:
            raise ValueError
        return self._assembled(partial(put_together, "per_channel"), [integers, scales, zeros, axis])

    def _dtype(self, dtype: Any) -> torch.dtype:
        if isinstance(dtype, Record):
            raise UnsupportedError(
                f"{self._location} has a tensor of {dtype.class_name}, which this torch lacks. Upgrade torch."
            )
        if expect(dtype, torch.dtype) in _QUANTISED:
            raise ValueError
        return expect(dtype, torch.dtype)

    def _assembled(self, build: Callable[..., Any], parts: list[Any]) -> Assembled:
        location = self._location

        def checked(*values: Any) -> Any:
            try:
                return build(*values)
            except (RuntimeError, ValueError, TypeError, IndexError, OverflowError) as error:
                raise damaged(location, "the parts of one of its tensors do not fit together") from error

        return Assembled(checked, parts)


def _apply(build: Callable[..., Any], recipe: Recipe) -> Any:
    return build(*recipe.args)


def _inner(tensor: Any, *_: Any) -> Any:
    if not isinstance(tensor, LazyTensor | Assembled | Record | torch.Tensor):
        raise TypeError
    return tensor


def _variable(recipe: Recipe) -> Any:
    return _inner(*(recipe.state if type(recipe.state) is tuple and len(recipe.state) == 5 else recipe.args))
