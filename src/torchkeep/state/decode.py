"""Tagged JSON to a saved tree. No tensor is read, and nothing is built that a file names."""

import base64
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from torchkeep.manifest.manifest import expect
from torchkeep.state import scalars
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


def decode(value: Any, tensors: Mapping[str, LazyTensor], rank: int | None = None) -> Any:
    """The tree as `rank` saved it, or else the first rank that had a value.

    JSON that torchkeep did not write raises one of Python's own errors.
    """

    def inner(node: Any) -> Any:
        if type(node) is list:
            return [inner(item) for item in node]
        if type(node) is not dict:
            return node
        tag = node.get("$")
        if tag is None:
            return {key: inner(item) for key, item in node.items()}
        if tag == "tensor":
            return _described(tensors[node["name"]], node)
        if tag == "per_rank":
            values = node["values"]
            return inner(
                next((v for v in values if v is not None), None) if rank is None else values[rank % len(values)]
            )
        return _tagged(tag, {key: inner(item) for key, item in node.items() if key != "$"})

    return inner(value)


def _described(tensor: LazyTensor, node: dict[str, Any]) -> LazyTensor:
    if "device" in node:
        tensor.device = expect(node["device"], str)
    if "order" in node:
        if sorted(node["order"]) != list(range(len(tensor.shape))):
            raise ValueError("bad order of dimensions")
        tensor.order = tuple(node["order"])
    return tensor


def _tagged(tag: str, node: dict[str, Any]) -> Any:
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
            return Instance(expect(node["kind"], str), expect(node["class"], str), node["contents"])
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
    if "items" in node:
        return Assembled(lambda *items: np.fromiter(items, object, len(items)).reshape(shape), node["items"])
    dtype = _dtype(node["dtype"])
    if "bytes" in node:
        return np.ndarray(shape, dtype, bytearray(base64.b64decode(node["bytes"]))).copy()
    if node["data"].nbytes != prod(shape) * dtype.itemsize:
        raise ValueError("an array does not fit its data")
    return Array(dtype, shape, node["data"])


def _dtype(description: Any) -> np.dtype[Any]:
    dtype = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise ValueError("an array of objects cannot be made from bytes")
    return dtype
