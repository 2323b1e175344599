"""Tagged JSON to a saved tree. No tensor is read, and nothing is built that a file names."""

import base64
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from torchkeep.manifest.manifest import expect
from torchkeep.state import instances, scalars
from torchkeep.tensors import raw, special
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Array, Assembled, Instance, Live, Saved, Trainable

_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "slice": lambda items: slice(*items),
}
_DICTS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FIELDS = {"items": list, "parts": list, "shape": list, "text": str, "bytes": str}
_DEEPEST = 420
"""In JSON. A state is at most 100 deep, and each of its levels takes up to three, with a few more around them."""


def decode(value: Any, tensors: Mapping[str, LazyTensor], rank: int | None = None) -> Any:
    """The tree as `rank` saved it, or else the first rank that had a value.

    JSON that torchkeep did not write raises one of Python's own errors.
    """

    def inner(node: Any, depth: int) -> Any:
        if type(node) not in (list, dict):
            return node
        if (depth := depth + 1) > _DEEPEST:
            raise ValueError(f"it is nested over {_DEEPEST} deep")
        if isinstance(node, list):
            return [inner(item, depth) for item in node]
        tag = node.get("$")
        if tag is None:
            return {key: inner(item, depth) for key, item in node.items()}
        if tag == "tensor":
            return _described(tensors[node["name"]], node)
        if tag == "per_rank":
            values = node["values"]
            return inner(
                next((v for v in values if v is not None), None) if rank is None else values[rank % len(values)], depth
            )
        return _tagged(tag, {key: inner(item, depth) for key, item in node.items() if key != "$"})

    return inner(value, 0)


def _described(tensor: LazyTensor, node: dict[str, Any]) -> LazyTensor:
    if "device" in node:
        tensor.device = expect(node["device"], str)
    if "order" in node:
        if sorted(node["order"]) != list(range(len(tensor.shape))):
            raise ValueError("bad order of dimensions")
        tensor.order = tuple(node["order"])
    return tensor


def _tagged(tag: str, node: dict[str, Any]) -> Any:
    for field, item in node.items():
        if field in _FIELDS:  # a range in place of a list would be spelled out, however long
            expect(item, _FIELDS[field])
    if tag in scalars.BY_TAG:
        return scalars.BY_TAG[tag].read(node["text"])
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](node["items"])
    if tag in _DICTS:
        return _DICTS[tag](dict(node["items"]))
    match tag:
        case "deque":
            return deque(node["items"], node["maxlen"])
        case "default_dict":
            return defaultdict(scalars.FACTORIES[node["factory"]] if "factory" in node else None, node["items"])
        case "module" | "optimizer" | "generator" | "object":
            return Saved(tag, expect(node["class"], str), node["state"], expect(node.get("details", {}), dict))
        case "instance":
            instance = Instance(expect(node["kind"], str), expect(node["class"], str), node["contents"])
            if not instances.is_possible(instance):
                raise ValueError("an instance does not fit its kind")
            return instance
        case "trainable":
            return Trainable(node["tensor"], node["parameter"], node["requires_grad"])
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
            return array[()] if isinstance(array, np.ndarray) else Assembled(lambda filled: filled[()], [array])
        case "live":
            return Live()
    raise ValueError(f"unknown tag {tag!r}")


def _array(node: dict[str, Any]) -> Any:
    shape = tuple(node["shape"])
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("an array has an impossible shape")
    if "items" in node:
        return Assembled(lambda *items: np.fromiter(items, object, len(items)).reshape(shape), node["items"])
    dtype = _dtype(node["dtype"])
    if "bytes" in node:
        array = np.ndarray(shape, dtype, bytearray(base64.b64decode(node["bytes"])))
        return array.copy() if dtype.itemsize else array  # items of no size are copied one by one all the same
    if not isinstance(node["data"], LazyTensor) or node["data"].nbytes != prod(shape) * dtype.itemsize:
        raise ValueError("an array does not fit its data")
    np.broadcast_to(np.empty((), "u1"), shape)  # refuses a shape that NumPy cannot have, and allocates nothing
    return Array(dtype, shape, node["data"])


def _dtype(description: Any) -> np.dtype[Any]:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise ValueError("an array of objects cannot be made from bytes")
    return dtype
