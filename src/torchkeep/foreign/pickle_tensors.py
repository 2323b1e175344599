"""Builds unread tensors from the calls with which a pickle would have rebuilt them.

Wherever torch would have a storage, there is a `StridedTensor` of one dimension.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchkeep.errors import UnsupportedError
from torchkeep.foreign.parsing import MemoryReader, damaged
from torchkeep.foreign.pickle_machine import Name
from torchkeep.foreign.pickle_values import Builder, Recipe, expect, fields_of
from torchkeep.foreign.spans import FREE_EXPANSION, Span, StridedTensor, are_counts, is_count, is_shape
from torchkeep.record import Record
from torchkeep.storage.store import Reader
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.special import put_together
from torchkeep.tree import Assembled, children

MAX_FILE_EXPANSION = 1024
"""How many times larger than the file all its tensors may be together. Views of one storage add up."""
_MAX_KEY_LENGTH = 200
_MAX_DEVICE_LENGTH = 32

_DTYPE_OF_PREFIX = {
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
"""The dtype for a class such as "FloatStorage" or "FloatTensor". Quantised storages are read as their integers."""

CONSTANTS: dict[str, Any] = {
    f"torch.{name}": value
    for name, value in vars(torch).items()
    if type(value) in (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)
}
"""The value for each name, such as "torch.float32", that a pickle may use without calling it."""
_QUANTISED_DTYPES = {value for name, value in CONSTANTS.items() if name.startswith(("torch.qint", "torch.quint"))}

BUILDERS: dict[str, Builder] = {
    "torch.Size": lambda recipe: torch.Size([expect(size, int) for size in expect(recipe.args[0], tuple)]),
    "torch.device": lambda recipe: torch.device(expect(recipe.args[0], str), *recipe.args[1:]),
    "torch.serialization._get_layout": lambda recipe: CONSTANTS[recipe.args[0]],
}
"""The builders of torch's values other than tensors."""


class StorageReference(NamedTuple):
    """How one of torch's pickles refers to a storage, whose bytes lie outside the pickle."""

    key: str
    dtype: torch.dtype
    device: str
    length: int
    """The number of its elements."""

    @staticmethod
    def from_nodes(reader: Reader, kind: Any, key: Any, device: Any, length: Any) -> "StorageReference":
        """Check the nodes that describe a storage. Raises `TypeError` or `ValueError` if they are something else."""
        class_name = expect(kind, Name).text
        prefix = class_name.split(".")[-1].lstrip("_").removesuffix("Storage")
        if prefix not in _DTYPE_OF_PREFIX:
            raise UnsupportedError(
                f"{reader.location} keeps a tensor in a {class_name}, which cannot be read. Save it in another dtype."
            )
        if not is_count(length):
            raise ValueError
        device_type, _, _ = expect(device, str)[:_MAX_DEVICE_LENGTH].partition(":")
        return StorageReference(storage_key(key), _DTYPE_OF_PREFIX[prefix], device_type, length)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def with_length(self, length: Any) -> "StorageReference":
        """Describe a view of a part of this storage. The length is checked by `as_tensor`."""
        return StorageReference(self.key, self.dtype, self.device, length)

    def as_tensor(self, span: Span, offset: int = 0, *, swap_bytes: bool = False) -> StridedTensor:
        """Return the storage as a tensor of one dimension, given the span that holds its bytes."""
        tensor = StridedTensor(span, self.dtype, (self.length,), None, offset, swap_bytes=swap_bytes)
        tensor.device = self.device
        return tensor


def storage_key(node: Any) -> str:
    """Return the key of a storage as text. Raises `ValueError` if the node cannot be one."""
    if type(node) not in (str, int):
        raise ValueError
    key = str(node)
    if len(key) > _MAX_KEY_LENGTH:
        raise ValueError
    return key


class TensorBuilders:
    """Builds the tensors of one pickle. It keeps tied tensors tied, and limits the size of all of them together.

    Most methods stand for one of torch's `_rebuild_*` functions, and take the same arguments.
    """

    def __init__(self, reader: Reader) -> None:
        self._location = reader.location
        self._bytes_left = 4 * FREE_EXPANSION + MAX_FILE_EXPANSION * reader.size
        self._views: dict[Any, StridedTensor] = {}

    def by_name(self) -> dict[str, Builder]:
        """Return the builders. Were they an attribute, the cycle would keep the file open."""
        rebuilders: dict[str, Callable[..., Any]] = {
            "tensor": self._view,
            "tensor_v2": self._tensor_v2,
            "tensor_v3": self._tensor_v3,
            "parameter": _wrapped_tensor,
            "parameter_with_state": _parameter_with_state,
            "device_tensor_from_cpu_tensor": _wrapped_tensor,
            "device_tensor_from_numpy": self._from_numpy,
            "meta_tensor_no_storage": self._meta,
            "sparse_tensor": self._sparse,
            "sparse_csr_tensor": self._sparse,
            "qtensor": self._quantised,
        }
        builders: dict[str, Builder] = {
            "torch.nn.parameter.Parameter": _variable,
            "torch.autograd.variable.Variable": _variable,
        }
        for name, rebuild in rebuilders.items():
            builders[f"torch._utils._rebuild_{name}"] = partial(_call_with_args, rebuild)
        for prefix in _DTYPE_OF_PREFIX:
            builders[f"torch.{prefix}Tensor"] = self._old_tensor
            builders[f"torch.cuda.{prefix}Tensor"] = self._old_tensor
        for module in ("torch._tensor", "torch.tensor"):
            builders[f"{module}._rebuild_from_type"] = self._subclass
            builders[f"{module}._rebuild_from_type_v2"] = self._subclass
        return builders

    def _view(self, storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None) -> StridedTensor:
        """Return a view of a storage. The same view is always the same object, which is what ties two weights."""
        storage = expect(storage, StridedTensor)
        dtype = storage.dtype if dtype is None else self._checked_dtype(dtype)
        if not is_count(offset):
            raise ValueError
        offset += storage.offset * storage.dtype.itemsize // dtype.itemsize
        # Before scalars existed, a tensor without dimensions was an empty one.
        if shape == () and not storage.span.size:
            shape, strides = (0,), None
        tensor = StridedTensor(storage.span, dtype, shape, strides, offset, swap_bytes=storage.swap_bytes)
        tensor.device = storage.device

        first_made = self._views.setdefault((tensor.span, dtype, offset, tensor.shape, tensor.strides), tensor)
        if first_made is tensor:
            self._bytes_left -= tensor.nbytes
        if self._bytes_left < 0:
            raise UnsupportedError(
                f"{self._location} expands to more than {MAX_FILE_EXPANSION} times its size, which is past the "
                "limit. Save it again with fewer views of the same memory."
            )
        return first_made

    def _tensor_v2(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        _requires_grad: Any = None,
        _hooks: Any = None,
        flags: Any = None,
    ) -> Any:
        return self._with_flags(self._view(storage, offset, shape, strides), flags)

    def _tensor_v3(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        _requires_grad: Any,
        _hooks: Any,
        dtype: Any,
        flags: Any = None,
    ) -> Any:
        return self._with_flags(self._view(storage, offset, shape, strides, dtype), flags)

    def _with_flags(self, tensor: Any, flags: Any) -> Any:
        """Apply the flags of a conjugated or negated view, which is stored as the values that it was taken from."""
        if not flags:
            return tensor
        if expect(flags, dict).get("conj"):
            tensor = self._assembled(torch.conj_physical, [tensor])
        if flags.get("neg"):
            tensor = self._assembled(torch.neg, [tensor])
        return tensor

    def _old_tensor(self, recipe: Recipe) -> Any:
        """Build a tensor that an early release pickled as an instance of a class such as `FloatTensor`."""
        storage, offset, shape, strides = recipe.state
        if storage is None:
            return torch.empty(0)
        return self._view(storage, offset, shape, strides)

    def _subclass(self, recipe: Recipe) -> Any:
        """Build an instance of a tensor subclass as a plain tensor, or as a record if it only wraps others."""
        function, kind, args, state = recipe.args
        name = expect(function, Record).class_name
        builders = self.by_name()
        if name.startswith("torch._utils.") and name in builders:
            return builders[name](Recipe(name, expect(args, tuple), state=None, items=[], pairs=[]))
        # A wrapper, such as DTensor, has no values of its own: they are among its fields.
        wrapper = Record(expect(kind, Record).class_name, fields_of(state), expect(args, tuple))
        if _is_whole_dtensor(wrapper):
            return wrapper.fields["_local_tensor"]
        return wrapper

    def _from_numpy(self, array: Any, dtype: Any, *_: Any) -> Any:
        array = expect(array, np.ndarray)
        stored_dtype = self._checked_dtype(CONSTANTS[f"torch.{array.dtype.name}"])
        data = MemoryReader(self._location, array.tobytes())
        tensor = StridedTensor(Span(data, 0, data.size), stored_dtype, array.shape, swap_bytes=not array.dtype.isnative)
        if self._checked_dtype(dtype) == stored_dtype:
            return tensor
        return self._assembled(partial(torch.Tensor.to, dtype=dtype), [tensor])

    def _meta(self, dtype: Any, shape: Any, strides: Any, *_: Any) -> Assembled:
        if not (is_shape(shape) and are_counts(strides, len(shape))):
            raise ValueError
        build = partial(torch.empty_strided, shape, strides, dtype=self._checked_dtype(dtype), device="meta")
        return self._assembled(build, [])

    def _sparse(self, layout: Any, data: Any) -> Assembled:
        if expect(layout, torch.layout) is torch.sparse_coo:
            indices, values, shape, *rest = data[:4]
            parts = [indices, values]
        else:
            compressed_indices, plain_indices, values, shape, *rest = data[:5]
            parts = [compressed_indices, plain_indices, values]
        if not all(isinstance(part, LazyTensor) for part in parts) or not is_shape(shape):
            raise ValueError
        is_coalesced = bool(rest) and rest[0] is True
        layout_name = str(layout).removeprefix("torch.")
        return self._assembled(partial(put_together, layout_name, list(shape), is_coalesced), parts)

    def _quantised(self, storage: Any, offset: Any, shape: Any, strides: Any, quantiser: Any, *_: Any) -> Assembled:
        integers = self._view(storage, offset, shape, strides)
        scheme = quantiser[0]
        if scheme is torch.per_tensor_affine:
            _scheme, scale, zero = quantiser
            return self._assembled(partial(put_together, "per_tensor"), [integers, float(scale), expect(zero, int)])
        _scheme, scales, zeros, axis = quantiser
        one_per_channel = (integers.shape[expect(axis, int)],)
        if type(scales) is list:
            scales = torch.tensor(scales, dtype=torch.float64)
            zeros = torch.tensor(expect(zeros, list))
        if axis < 0 or scales.shape != one_per_channel or zeros.shape != one_per_channel:
            raise ValueError
        return self._assembled(partial(put_together, "per_channel"), [integers, scales, zeros, axis])

    def _checked_dtype(self, dtype: Any) -> torch.dtype:
        if isinstance(dtype, Record):
            raise UnsupportedError(
                f"{self._location} has a tensor of {dtype.class_name}, which this torch lacks. Upgrade torch."
            )
        if expect(dtype, torch.dtype) in _QUANTISED_DTYPES:
            raise ValueError
        return dtype

    def _assembled(self, build: Callable[..., Any], parts: list[Any]) -> Assembled:
        """Return a value that `build` makes once its parts are read. If they do not fit, the file is damaged."""
        location = self._location

        def build_or_refuse(*values: Any) -> Any:
            try:
                return build(*values)
            except (RuntimeError, ValueError, TypeError, IndexError, OverflowError) as error:
                raise damaged(location, "the parts of one of its tensors do not fit together") from error

        return Assembled(build_or_refuse, parts)


def _call_with_args(function: Callable[..., Any], recipe: Recipe) -> Any:
    return function(*recipe.args)


def _wrapped_tensor(tensor: Any, *_: Any) -> Any:
    """Return the tensor inside a wrapper, such as a parameter, that adds nothing to its values."""
    if not isinstance(tensor, LazyTensor | Assembled | Record | torch.Tensor):
        raise TypeError
    return tensor


def _parameter_with_state(tensor: Any, _requires_grad: Any, _hooks: Any, state: Any) -> Any:
    """bitsandbytes' parameters are pickled as plain ones, but their bytes mean nothing without their attributes."""
    tensor, fields = _wrapped_tensor(tensor), fields_of(state)
    if fields.get("quant_state") is not None:
        return Record("bitsandbytes.nn.Params4bit", {"data": tensor, "quant_state": fields["quant_state"]})
    if "SCB" in fields and getattr(tensor, "dtype", None) is torch.int8:
        return Record("bitsandbytes.nn.Int8Params", {"data": tensor, "SCB": fields["SCB"]})
    return tensor


def _is_whole_dtensor(wrapper: Record) -> bool:
    """Tell whether this is a DTensor of which the rank that saved it had everything, and no shard or summand."""
    if not wrapper.class_name.startswith("torch.distributed.") or "_local_tensor" not in wrapper.fields:
        return False
    placements = children(wrapper.fields.get("_spec")).get("placements")
    kinds = {getattr(placement, "class_name", "").rpartition(".")[2] for placement in children(placements).values()}
    if not kinds or not kinds <= {"Replicate", "Shard", "_StridedShard"}:
        return False
    return _shape_of(wrapper.fields["_local_tensor"]) == _shape_of(wrapper)


def _shape_of(tensor: Any) -> tuple[int, ...]:
    if isinstance(tensor, Record):
        _kind, _dtype, shape, *_ = tensor.args
        return tuple(shape)
    return tuple(tensor.shape) if isinstance(tensor, LazyTensor) else (-1,)


def _variable(recipe: Recipe) -> Any:
    # Early releases put the tensor first in a state of five items, and later ones first in the arguments.
    if type(recipe.state) is tuple and len(recipe.state) == 5:
        return _wrapped_tensor(*recipe.state)
    return _wrapped_tensor(*recipe.args)
