"""Finds the names of the masters that DeepSpeed keeps when it trains in 16 bits without ZeRO, which it calls stage 0.

Such a file lists the masters and the optimizer's state by position alone. But each weight is its master, rounded. So a
master belongs to a weight that starts with the same values. Where several weights do, the model's order decides, but
only if it leaves one way to assign them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch

from torchkeep.foreign import zero_partitions
from torchkeep.foreign.spans import StridedTensor
from torchkeep.foreign.zero_partitions import EndToEnd, NamedState, stored_tensor
from torchkeep.storage.store import read_bytes
from torchkeep.tensors import raw
from torchkeep.tensors.boxes import Shape

_COMPARED_ELEMENTS = 256


def has_masters(optimizer: Any) -> bool:
    return isinstance(optimizer, dict) and ("fp32_groups" in optimizer or "fp32_groups_flat" in optimizer)


def named_state(optimizer: Mapping[str, Any], weights: Mapping[str, StridedTensor]) -> NamedState | None:
    """Name what the optimizer holds after these weights, or return `None` if that cannot be done for certain."""
    matcher = _Matcher(weights)
    try:
        if "fp32_groups_flat" in optimizer:
            return _name_flat_groups(optimizer["fp32_groups_flat"], optimizer["optimizer_state_dict"], matcher)
        return _name_separate_masters(optimizer["fp32_groups"], optimizer["optimizer_state_dict"], matcher)
    except _Uncertain:
        return None


def _name_flat_groups(groups: Sequence[Any], state_dict: Any, matcher: "_Matcher") -> NamedState:
    """With a fused optimizer, each group is one flat tensor."""
    layouts = []
    for flat in map(stored_tensor, groups):
        shapes: dict[str, Shape] = {}
        start = 0
        while start < flat.shape[0]:
            name = matcher.take(_first_elements(flat.view_of_range(start, (flat.shape[0] - start,))))
            shapes[name] = matcher.weights[name].shape
            start += prod(shapes[name])
        if start != flat.shape[0]:
            raise _Uncertain
        matcher.end_group()
        layouts.append(EndToEnd(shapes))
    return zero_partitions.named_state(layouts, [groups], [state_dict])


def _name_separate_masters(groups: Sequence[Any], state_dict: Any, matcher: "_Matcher") -> NamedState:
    masters = {}
    for group in groups:
        for master in map(stored_tensor, group):
            masters[matcher.take(_first_elements(master), master.shape)] = master
        matcher.end_group()
    positions = [position for group in state_dict["param_groups"] for position in group["params"]]
    name_at = dict(zip(positions, masters, strict=True))
    state = {name_at[position]: values for position, values in state_dict["state"].items()}
    named_groups = zero_partitions.with_names(state_dict["param_groups"], {at: [name] for at, name in name_at.items()})
    return NamedState(masters, {"state": state, "param_groups": named_groups})


class _Uncertain(Exception):
    """A master has no weight, or could belong to several."""


class _Matcher:
    """Gives out the names of the weights to the masters of one group after another."""

    def __init__(self, weights: Mapping[str, StridedTensor]) -> None:
        self.weights = weights
        self._order = {name: position for position, name in enumerate(weights)}
        self._names: dict[tuple[torch.dtype, int], dict[bytes, list[str]]] = defaultdict(lambda: defaultdict(list))
        """By a weight's dtype, how many of its elements are compared, and their bytes."""
        for name, weight in weights.items():
            if weight.nbytes and weight.dtype.is_floating_point:
                start = _first_elements(weight)
                self._names[start.dtype, len(start)][_as_bytes(start)].append(name)
        self._taken: set[str] = set()
        self._group: list[str] = []
        self._lookalikes: set[str] = set()

    def take(self, start: torch.Tensor, shape: Shape | None = None) -> str:
        """Return the first free name of a weight that starts as this master does."""
        names = [
            name
            for (dtype, count), by_bytes in self._names.items()
            for name in by_bytes.get(_as_bytes(start[:count].to(dtype)), ())
            if shape in (None, self.weights[name].shape)
        ]
        free_names = sorted(set(names) - self._taken, key=self._order.__getitem__)
        if not free_names:
            raise _Uncertain
        if len(names) > 1:
            self._lookalikes.update(names)
        self._taken.add(free_names[0])
        self._group.append(free_names[0])
        return free_names[0]

    def end_group(self) -> None:
        """Weights that look alike were given out in order. That holds if all are in this group, and it is in order."""
        is_in_order = self._group == sorted(self._group, key=self._order.__getitem__)
        if self._lookalikes and not (is_in_order and self._lookalikes <= set(self._group)):
            raise _Uncertain
        self._group, self._lookalikes = [], set()


def _as_bytes(flat: torch.Tensor) -> bytes:
    return bytes(raw.bytes_of(flat))


def _first_elements(tensor: StridedTensor) -> torch.Tensor:
    """Read a tensor's first elements. `load` would go on to read all that the same CRC covers."""
    count = min(prod(tensor.shape), _COMPARED_ELEMENTS)
    if not count:
        raise _Uncertain
    if not tensor.is_contiguous or tensor.swap_bytes:
        return tensor.load().flatten()[:count].clone()
    itemsize = tensor.dtype.itemsize
    return raw.tensor_of(memoryview(read_bytes(tensor.span, tensor.offset * itemsize, count * itemsize)), tensor.dtype)
