"""Tensor subclasses that keep their values in inner tensors, as torchao's quantised ones do.

torch's flatten protocol takes such a tensor apart into named *parts* and a *context* of plain values.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from torchkeep.tensors import raw, shards
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.read_steps import Read

_LOOKUP_TABLES = ("qmap", "nf4")
"""The parts of torchao's tensors that every shard has whole."""


def is_flattenable_class(kind: type) -> bool:
    if not (issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__")):
        return False
    # These stand for something other than their parts: a shard, a pending collective or a symbolic size.
    return not kind.__module__.startswith(("torch.distributed.", "torch.nested."))


def can_flatten(tensor: Any) -> bool:
    return is_flattenable_class(type(tensor)) and not raw.is_ordinary(tensor)


def flatten(tensor: Any) -> tuple[dict[str, Any], Any]:
    """Return the tensor's parts by name, and its context."""
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def takes_plain_values(tensor: torch.Tensor) -> bool:
    """Tell whether a plain tensor can be copied into this one. Few classes quantise it, so it is tried on a copy."""
    try:
        with raw.untracked(), torch.random.fork_rng([]):
            copy.deepcopy(tensor).copy_(torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device))
    except Exception:
        return False
    return True


def grows_with_rows(name: str, shape: Shape) -> bool:
    """Tell whether a part of a whole tensor is the parts of its row-wise shards, one after another."""
    return len(shape) > 0 and name not in _LOOKUP_TABLES


def is_evenly_split_by_rows(sharded: Any) -> bool:
    """Tell whether all ranks hold equally many whole rows. Every rank gives the same answer."""
    count = 1
    for placement, ranks in zip(sharded.placements, sharded.device_mesh.shape, strict=True):
        if placement.is_replicate():
            continue
        if type(placement).__name__ != "Shard" or not placement.is_shard(0):
            return False
        count *= ranks
    return sharded.dim() > 0 and sharded.shape[0] > 0 and sharded.shape[0] % count == 0


def with_shape(context: Any, old: Shape, new: Shape) -> Any:
    """Return a context in which the tensor's own shape, which some classes repeat there, is another."""
    if type(context) in (list, tuple, torch.Size) and all(type(size) is int for size in context):
        if tuple(context) == tuple(old):
            return type(context)(new)
    elif type(context) in (list, tuple):
        return type(context)(with_shape(item, old, new) for item in context)
    elif type(context) is dict:
        return {key: with_shape(item, old, new) for key, item in context.items()}
    return context


class StoredRows(LazyTensor):
    """Some consecutive rows of a stored tensor."""

    def __init__(self, whole: LazyTensor, first: int, count: int) -> None:
        self.dtype, self.device = whole.dtype, whole.device
        self.shape = (count, *whole.shape[1:])
        self._whole = whole
        self._offset = (first, *(0 for _ in whole.shape[1:]))

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterable[Read]:
        return self._whole.reads(box.moved(self._offset), into)


def as_shard_of(local: torch.Tensor, like: Any) -> torch.Tensor:
    """Return a `DTensor` of which this rank holds `local`, and that is sharded as `like` is."""
    sharded = shards.dtensor_class().from_local(
        local, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=like.stride()
    )
    return sharded.to(like.device)  # `from_local` moves an offloaded shard to the mesh's device
