"""Turning tagged JSON into a saved tree. No tensor is read, and nothing is built that a file names.

The spellings of simple values are here in both directions, so that `capture` writes only what this file can read.
"""

import base64
import datetime
import decimal
import fractions
import pathlib
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from torchkeep.manifest.manifest import expect
from torchkeep.state import instances
from torchkeep.state.handlers import BY_KIND
from torchkeep.tensors import dtypes, raw, special
from torchkeep.tensors.boxes import Box
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import PLAIN_SHARD, Array, Assembled, Flattened, Instance, Live, Reference, Saved, Trainable

_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "slice": lambda items: slice(*items),
}
_DICTS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FIELD_TYPES = {"items": list, "parts": list, "shape": list, "text": str, "bytes": str}
_DEEPEST = 420
"""The limit on nesting in JSON. A state is at most 100 deep, each level takes up to three, and a few surround them."""


class Spelling(NamedTuple):
    """How a value that has nothing inside it, and that JSON has no form for, becomes a tag and a piece of text."""

    tag: str
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def _integers(text: str) -> list[int]:
    return [int(word) for word in text.split()]


def _read_path(pure_class: type[pathlib.PurePath], text: str) -> pathlib.PurePath:
    if isinstance(pathlib.Path(), pure_class):
        return pathlib.Path(text)
    return pure_class(text)  # a path from the other family of systems can only be a pure one here


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


SPELLINGS: dict[type, Spelling] = {
    int: Spelling("int", hex, lambda text: int(text, 16)),
    float: Spelling("float", repr, float),
    complex: Spelling("complex", repr, complex),
    bytes: Spelling("bytes", _base64, base64.b64decode),
    bytearray: Spelling("bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    range: Spelling("range", lambda r: f"{r.start} {r.stop} {r.step}", lambda text: range(*_integers(text))),
    pathlib.PosixPath: Spelling("posix_path", str, partial(_read_path, pathlib.PurePosixPath)),
    pathlib.WindowsPath: Spelling("windows_path", str, partial(_read_path, pathlib.PureWindowsPath)),
    pathlib.PurePosixPath: Spelling("pure_posix_path", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Spelling("pure_windows_path", str, pathlib.PureWindowsPath),
    decimal.Decimal: Spelling("decimal", str, decimal.Decimal),
    fractions.Fraction: Spelling(
        "fraction", lambda f: f"{f.numerator} {f.denominator}", lambda text: fractions.Fraction(*_integers(text))
    ),
    uuid.UUID: Spelling("uuid", str, uuid.UUID),
    datetime.datetime: Spelling("datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: Spelling("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: Spelling("time", datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: Spelling(
        "timedelta",
        lambda span: f"{span.days} {span.seconds} {span.microseconds}",
        lambda text: datetime.timedelta(*_integers(text)),
    ),
    torch.Size: Spelling("size", lambda size: " ".join(map(str, size)), lambda text: torch.Size(_integers(text))),
    torch.dtype: Spelling("dtype", dtypes.NAMES.__getitem__, dtypes.BY_NAME.__getitem__),
    torch.device: Spelling("device", str, torch.device),
}
_SPELLING_OF_TAG = {spelling.tag: spelling for spelling in SPELLINGS.values()}

DEFAULT_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, tuple, int, float, bool, str)}
"""What a `defaultdict` may make its missing values with."""


def decode(value: Any, tensors: Mapping[str, LazyTensor], rank: int | None = None) -> Any:
    """Return the tree as `rank` saved it, or by default as the first rank that had a value did.

    JSON that torchkeep did not write raises one of Python's own errors.
    """
    return _decode_node(value, tensors, rank, 1)


def _decode_node(node: Any, tensors: Mapping[str, LazyTensor], rank: int | None, depth: int) -> Any:
    if type(node) not in (list, dict):
        return node
    if depth > _DEEPEST:
        raise ValueError(f"it is nested over {_DEEPEST} deep")
    if isinstance(node, list):
        return [_decode_node(item, tensors, rank, depth + 1) for item in node]
    tag = node.get("$")
    if tag is None:
        return {key: _decode_node(item, tensors, rank, depth + 1) for key, item in node.items()}
    if tag == "tensor":
        return _with_device_and_order(tensors[node["name"]], node)
    if tag == "per_rank":
        return _decode_node(_value_of_rank(node["values"], rank), tensors, rank, depth + 1)
    return _tagged(tag, {key: _decode_node(item, tensors, rank, depth + 1) for key, item in node.items() if key != "$"})


def _value_of_rank(values: list[Any], rank: int | None) -> Any:
    if rank is None:
        return next((value for value in values if value is not None), None)
    return values[rank % len(values)]


def _with_device_and_order(tensor: LazyTensor, node: dict[str, Any]) -> LazyTensor:
    if "device" in node:
        tensor.device = expect(node["device"], str)
    if "order" in node:
        if sorted(node["order"]) != list(range(len(tensor.shape))):
            raise ValueError("bad order of dimensions")
        tensor.order = tuple(node["order"])
    return tensor


def _tagged(tag: str, node: dict[str, Any]) -> Any:
    """Build the value of a tagged node whose fields have been decoded."""
    for field, item in node.items():
        if field in _FIELD_TYPES:  # a range in place of a list would be spelled out, however long
            expect(item, _FIELD_TYPES[field])
    if tag in _SPELLING_OF_TAG:
        return _SPELLING_OF_TAG[tag].read(node["text"])
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](node["items"])
    if tag in _DICTS:
        return _DICTS[tag](dict(node["items"]))
    if tag in BY_KIND:
        return Saved(tag, expect(node["class"], str), node["state"], expect(node.get("details", {}), dict))
    match tag:
        case "deque":
            return deque(node["items"], node["maxlen"])
        case "default_dict":
            if "factory" in node:
                return defaultdict(DEFAULT_FACTORIES[node["factory"]], node["items"])
            return defaultdict(None, node["items"])
        case "instance":
            instance = Instance(expect(node["kind"], str), expect(node["class"], str), node["contents"])
            if not instances.is_possible(instance):
                raise ValueError("an instance does not fit its kind")
            return instance
        case "trainable":
            return Trainable(node["tensor"], node["parameter"], node["requires_grad"], node.get("changed", False))
        case "tensor_subclass":
            return _flattened(node)
        case "reference":
            return Reference(expect(node["place"], str), expect(node["target"], str))
        case "special_tensor":
            return Assembled(partial(special.put_together, node["kind"]), node["parts"])
        case "long_bytes":
            return Assembled(lambda data: raw.bytes_of(data.contiguous()).tobytes(), [node["data"]])
        case "numpy_dtype":
            return _dtype(node["dtype"])
        case "array":
            return _array(node)
        case "numpy_scalar":
            array = _array(node)
            if isinstance(array, np.ndarray):
                return array[()]
            return Assembled(lambda filled: filled[()], [array])
        case "live":
            return Live(expect(node.get("was", ""), str))
    raise ValueError(f"unknown tag {tag!r}")


def _flattened(node: dict[str, Any]) -> Flattened:
    parts = expect(node["tensors"], dict)
    if not all(isinstance(part, LazyTensor | Flattened) for part in parts.values()):
        raise ValueError("a part of a tensor is no tensor")
    if node["class"] == PLAIN_SHARD and list(parts) != ["values"]:
        raise ValueError("a shard has no values")
    shard = None
    if "shard" in node:
        shard = Box(*map(_sizes, expect(node["shard"], list)))
    dtype, shape, stride = dtypes.BY_NAME[node["dtype"]], _sizes(node["shape"]), _sizes(node["stride"])
    return Flattened(expect(node["class"], str), dtype, shape, stride, parts, node["context"], shard)


def _sizes(sizes: Any) -> tuple[int, ...]:
    if not all(type(size) is int and size >= 0 for size in expect(sizes, list)):
        raise ValueError("a tensor or array has an impossible shape")
    return tuple(sizes)


def _array(node: dict[str, Any]) -> Any:
    shape = _sizes(node["shape"])
    if "items" in node:
        return Assembled(lambda *items: np.fromiter(items, object, len(items)).reshape(shape), node["items"])
    dtype = _dtype(node["dtype"])
    if "bytes" in node:
        array = np.ndarray(shape, dtype, bytearray(base64.b64decode(node["bytes"])))
        if not dtype.itemsize:  # items of no size would be copied one by one all the same
            return array
        return array.copy()
    if not isinstance(node["data"], LazyTensor) or node["data"].nbytes != prod(shape) * dtype.itemsize:
        raise ValueError("an array does not fit its data")
    np.broadcast_to(np.empty((), "u1"), shape)  # refuses a shape that NumPy cannot have, and allocates nothing
    return Array(dtype, shape, node["data"])


def _dtype(description: Any) -> np.dtype[Any]:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise ValueError("an array of objects cannot be made from bytes")
    return dtype
