"""Joins the flat partitions in which ZeRO's ranks keep the optimizer's state and the masters.

The masters are the optimizer's own copy of the weights, in fp32. ZeRO lays each group of parameters out flat.

- Stages 1 and 2 put a group's parameters end to end, perhaps with gaps, and cut that into one partition for each rank.
- Stage 3 cuts each parameter into equal ranges, padding the last. A rank's partition has its range of each parameter.

What does not add up raises `ValueError`, `TypeError`, `LookupError` or `AttributeError`.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, Protocol

from torchkeep.foreign.joined_tensors import JoinedRanges
from torchkeep.foreign.spans import StridedTensor, are_counts, is_shape
from torchkeep.tensors.boxes import Shape
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Trainable

_ALIGNMENT_PER_RANK = 2
"""Stages 1 and 2 pad a group to a multiple of this many elements for each rank."""


class NamedState(NamedTuple):
    """What DeepSpeed's optimizer holds, under the parameters' names."""

    masters: dict[str, LazyTensor]
    optimizer: dict[str, Any] | None
    """A `state_dict` with names in place of positions, or `None` if the state cannot be told apart by parameter."""


class GroupLayout(Protocol):
    """Where the parameters of one group lie in the ranks' partitions."""

    shapes: dict[str, Shape]

    def fits(self, partitions: Sequence[StridedTensor]) -> bool: ...

    def ranges(self, name: str, partitions: Sequence[StridedTensor]) -> Iterator[StridedTensor]: ...


class EndToEnd:
    """The layout of stages 1 and 2. `gaps` has the number of unused elements after each parameter."""

    def __init__(self, shapes: Mapping[str, Shape], gaps: Sequence[int] | None = None) -> None:
        self.shapes = checked_shapes(shapes)
        if gaps is None:
            gaps = [0] * len(shapes)
        if not all(are_counts([gap]) for gap in gaps):
            raise ValueError("a gap between parameters is not a whole number")
        lengths = [prod(shape) + gap for shape, gap in zip(self.shapes.values(), gaps, strict=True)]
        self._starts = dict(zip(self.shapes, accumulate(lengths, initial=0), strict=False))
        self._length = sum(lengths)

    def fits(self, partitions: Sequence[StridedTensor]) -> bool:
        """The padding at the end is stored for some tensors and not for others."""
        alignment = _ALIGNMENT_PER_RANK * len(partitions)
        padded_size = _ALIGNMENT_PER_RANK * _divide_up(self._length, alignment)
        for rank, partition in enumerate(partitions):
            used_size = min(padded_size, self._length - rank * padded_size)
            if not used_size <= partition.shape[0] <= padded_size:
                return False
        return True

    def ranges(self, name: str, partitions: Sequence[StridedTensor]) -> Iterator[StridedTensor]:
        start, remaining = self._starts[name], prod(self.shapes[name])
        for partition in partitions:
            count = min(remaining, partition.shape[0] - start)
            if count > 0:
                yield partition.view_of_range(start, (count,))
                remaining -= count
            start = max(0, start - partition.shape[0])


class Interleaved:
    """The layout of stage 3."""

    def __init__(self, shapes: Mapping[str, Shape], rank_count: int) -> None:
        self.shapes = checked_shapes(shapes)
        self._range_sizes = {name: _divide_up(prod(shape), rank_count) for name, shape in self.shapes.items()}
        self._starts = dict(zip(self.shapes, accumulate(self._range_sizes.values(), initial=0), strict=False))
        self._length = sum(self._range_sizes.values())

    def fits(self, partitions: Sequence[StridedTensor]) -> bool:
        return all(partition.shape[0] == self._length for partition in partitions)

    def ranges(self, name: str, partitions: Sequence[StridedTensor]) -> Iterator[StridedTensor]:
        remaining = prod(self.shapes[name])
        for partition in partitions:
            count = min(remaining, self._range_sizes[name])
            yield partition.view_of_range(self._starts[name], (count,))
            remaining -= count


def join_ranks(ranks: Sequence[Mapping[str, Any]], shapes_by_group: Sequence[Mapping[str, Shape]]) -> NamedState:
    """Join the `state_dict`s of all ranks' ZeRO optimizers. The shapes are in the order of the partitions."""
    layouts: list[GroupLayout]
    if "fp32_flat_groups" in ranks[0]:
        masters_key, optimizer_key = "fp32_flat_groups", "optimizer_state_dict"
        layouts = [Interleaved(shapes, len(ranks)) for shapes in shapes_by_group]
    else:
        masters_key, optimizer_key = "single_partition_of_fp32_groups", "base_optimizer_state"
        gaps_by_group = ranks[0].get("param_alignment_paddings") or [None] * len(shapes_by_group)
        layouts = [EndToEnd(shapes, gaps) for shapes, gaps in zip(shapes_by_group, gaps_by_group, strict=True)]
    return named_state(layouts, [rank[masters_key] for rank in ranks], [rank.get(optimizer_key) for rank in ranks])


def named_state(
    layouts: Sequence[GroupLayout], masters_by_rank: Sequence[Any], optimizers: Sequence[Any]
) -> NamedState:
    """Cut flat groups into parameters. Each rank has a list of masters and a `state_dict`, with one item per layout."""
    masters: dict[str, LazyTensor] = {}
    for layout, *partitions in zip(layouts, *masters_by_rank, strict=True):
        tensors = by_parameter(layout, partitions)
        if tensors is None or not masters.keys().isdisjoint(tensors):
            raise ValueError("the ranks' partitions are not of the size that its parameters need")
        masters |= tensors
    if None in optimizers:  # Some scripts strip it, to save space.
        return NamedState(masters, None)
    return NamedState(masters, _named_optimizer(layouts, [_in_torchs_form(optimizer) for optimizer in optimizers]))


def by_parameter(layout: GroupLayout, values: Sequence[Any]) -> dict[str, LazyTensor] | None:
    """Given one flat tensor from each rank, return each parameter's part, or `None` if they are not laid out so."""
    partitions = [stored_tensor(value) for value in values]
    if not all(map(_is_flat, partitions)) or len({partition.dtype for partition in partitions}) > 1:
        return None
    if not layout.fits(partitions):
        return None
    dtype = partitions[0].dtype
    return {
        name: JoinedRanges(dtype, shape, partial(layout.ranges, name, partitions))
        for name, shape in layout.shapes.items()
    }


def stored_tensor(value: Any) -> Any:
    """Return the tensor itself, if it was saved as one that requires a gradient."""
    if isinstance(value, Trainable):
        return value.tensor
    return value


def checked_shapes(shapes: Mapping[str, Any]) -> dict[str, Shape]:
    if not all(type(name) is str and is_shape(shape) for name, shape in shapes.items()):
        raise ValueError("a parameter has an impossible name or shape")
    return {name: tuple(shape) for name, shape in shapes.items()}


def with_names(groups: Sequence[Mapping[str, Any]], names_at: Mapping[int, Sequence[str]]) -> list[dict[str, Any]]:
    """Return an optimizer's `param_groups` with the names that each position stands for."""
    named_groups = []
    for group in groups:
        settings = {key: value for key, value in group.items() if key != "param_names"}
        named_groups.append(
            settings | {"params": [name for position in group["params"] for name in names_at[position]]}
        )
    return named_groups


def _in_torchs_form(optimizer: Any) -> Any:
    """With `elastic_checkpoint`, ZeRO saves a list of the groups' states, and none of their settings."""
    if not isinstance(optimizer, list):
        return optimizer
    groups = [{"params": [position]} for position in range(len(optimizer))]
    return {"state": dict(enumerate(optimizer)), "param_groups": groups}


def _named_optimizer(layouts: Sequence[GroupLayout], optimizers: Sequence[Any]) -> dict[str, Any] | None:
    """The optimizers see each flat group as one parameter, at the position that its layout has."""
    groups = optimizers[0]["param_groups"]
    if [position for group in groups for position in group["params"]] != list(range(len(layouts))):
        return None
    state: dict[str, dict[str, Any]] = {}
    for position, layout in enumerate(layouts):
        states = [optimizer["state"].get(position, {}) for optimizer in optimizers]
        if len({_step_in(its_state) for its_state in states}) > 1:
            raise ValueError("its ranks' files were saved at different steps")
        for key, value in states[0].items():
            if key == "step" or not getattr(stored_tensor(value), "shape", ()):
                # One object under several names would be a tied tensor, and then be counted up once for each name.
                parts = {name: copy.copy(stored_tensor(value)) for name in layout.shapes}
            else:
                found = by_parameter(layout, [its_state[key] for its_state in states])
                if found is None:
                    return None
                parts = found
            for name, part in parts.items():
                state.setdefault(name, {})[key] = part
    names_at = {position: list(layout.shapes) for position, layout in enumerate(layouts)}
    return {"state": state, "param_groups": with_names(groups, names_at)}


def steps_taken(optimizer: Mapping[str, Any] | None) -> int | None:
    """Return the highest count of steps in the `state_dict` of a `NamedState`, if it has any."""
    if optimizer is None:
        return None
    counts = []
    for group in optimizer["param_groups"]:  # FusedAdam may count there
        counts += [_step_in(group), *(_step_in(optimizer["state"].get(name, {})) for name in group["params"][:1])]
    return max((int(count) for count in counts if type(count) in (int, float)), default=None)


def _step_in(state: Mapping[str, Any]) -> Any:
    step = state.get("step")
    if isinstance(step, LazyTensor) and prod(step.shape) == 1:
        return step.load().item()
    return step


def _is_flat(value: Any) -> bool:
    return isinstance(value, StridedTensor) and len(value.shape) == 1 and value.is_contiguous


def _divide_up(number: int, divisor: int) -> int:
    return -(-number // divisor)
