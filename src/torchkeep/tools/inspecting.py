"""What `torchkeep inspect` shows: each value of a checkpoint, and their names as a tree.

In the tree, numbered siblings that look alike, such as a model's layers, are folded into one line.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from torchkeep import torch_private
from torchkeep.progress import bar
from torchkeep.tools import computed, leaves
from torchkeep.tools.leaves import FlatCheckpoint, Leaf

_MAX_DEPTH = 32
_MAX_PLAIN_SIBLINGS = 12
_MAX_DIGITS = 18


@dataclass(frozen=True)
class TensorStats:
    """`min` and `max` are taken over the finite elements, and over the magnitudes of complex ones."""

    min: float | None
    max: float | None
    nan: int
    inf: int


@dataclass(frozen=True)
class InspectedValue:
    """A tensor or another value of a checkpoint. The fields are those of the command's JSON."""

    name: str
    entry: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    size: int = 0
    tied_to: str | None = None
    """The earlier name of the same tensor."""
    value: str | None = None
    """A short description of a value that is no tensor."""
    stats: TensorStats | None = None

    @property
    def is_tensor(self) -> bool:
        return self.shape is not None

    @property
    def own_size(self) -> int:
        """The bytes that it adds to the checkpoint. A tied tensor counts only under its first name."""
        if self.tied_to is not None:
            return 0
        return self.size


def inspect_values(checkpoint: FlatCheckpoint, *, stats: bool = False) -> list[InspectedValue]:
    """Describe each value of a checkpoint. Tensor data is read only for `stats`."""
    described: list[tuple[InspectedValue, Any]] = []
    first_name_of: dict[int, str] = {}
    for name, leaf in _leaves_to_show(checkpoint):
        value = leaf.value
        if leaves.has_shape(value):
            shape = tuple(value.shape)
            item = InspectedValue(
                name,
                leaf.entry,
                dtype=computed.dtype_name(value.dtype),
                shape=shape,
                size=prod(shape) * value.dtype.itemsize,
                tied_to=first_name_of.get(id(value)),
            )
            first_name_of.setdefault(id(value), name)
        else:
            item = InspectedValue(name, leaf.entry, size=leaves.stored_size(value), value=leaves.describe(value))
        described.append((item, value))
    if not stats:
        return [item for item, _ in described]

    stats_by_id: dict[int, TensorStats | None] = {}
    with bar("Reading", sum(item.own_size for item, _ in described)) as advance:
        for item, value in described:
            if id(value) not in stats_by_id:
                stats_by_id[id(value)] = _stats_of(leaves.load(value))
                advance(item.size)
    return [replace(item, stats=stats_by_id[id(value)]) for item, value in described]


def _leaves_to_show(checkpoint: FlatCheckpoint) -> Iterator[tuple[str, Leaf]]:
    """All the leaves of rank 0, and then the names and tensors that only a later rank has, labelled with that rank."""
    rank_0 = checkpoint.ranks[0]
    tensors_shown: set[int] = set()
    for rank, leaves_of_rank in enumerate(checkpoint.ranks):
        for name, leaf in leaves_of_rank.items():
            if leaf.is_metadata:
                continue
            is_new_tensor = leaves.has_shape(leaf.value) and id(leaf.value) not in tensors_shown
            if is_new_tensor:
                tensors_shown.add(id(leaf.value))
            if rank == 0:
                yield name, leaf
            elif is_new_tensor or name not in rank_0:
                yield f"{name} (rank {rank})", leaf


def _stats_of(tensor: Any) -> TensorStats | None:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        return None
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = torch_private.stored_values(tensor)
    parts = []
    for elements in computed.flat_slices(tensor):
        numbers = computed.as_doubles(elements)
        if numbers is None:
            return None
        parts.append(_stats_of_slice(numbers))
    return _combine_stats(parts)


def _stats_of_slice(numbers: torch.Tensor) -> TensorStats:
    if numbers.is_complex():
        numbers = numbers.abs()
    is_finite = numbers.isfinite()
    finite = numbers if is_finite.all() else numbers[is_finite]  # indexing makes a copy
    nan = int(numbers.isnan().sum())
    inf = len(numbers) - len(finite) - nan
    if len(finite) == 0:
        return TensorStats(None, None, nan, inf)
    low, high = finite.aminmax()
    return TensorStats(float(low), float(high), nan, inf)


def _combine_stats(parts: Sequence[TensorStats]) -> TensorStats:
    return TensorStats(
        min=min((part.min for part in parts if part.min is not None), default=None),
        max=max((part.max for part in parts if part.max is not None), default=None),
        nan=sum(part.nan for part in parts),
        inf=sum(part.inf for part in parts),
    )


def fold_random_state(items: list[InspectedValue]) -> list[InspectedValue]:
    """Replace the values of a torchkeep checkpoint's "rng" entry, which tell a reader nothing, by one at the end."""
    generators = [item for item in items if item.entry == "rng"]
    if not generators:
        return items
    others = [item for item in items if item.entry != "rng"]
    size = sum(item.own_size for item in generators)
    return [*others, InspectedValue("rng", "rng", size=size, value="random state")]


class TreeLine(NamedTuple):
    depth: int
    label: str
    items: list[InspectedValue]
    """All the values that the line stands for."""
    is_leaf: bool
    """Whether the label names those values themselves, and not a group that they are in."""

    @property
    def stats(self) -> TensorStats | None:
        parts = [item.stats for item in self.items if item.stats]
        if not self.is_leaf or not parts:
            return None
        return _combine_stats(parts)


@dataclass
class _NameNode:
    """One segment of a dotted name."""

    item: InspectedValue | None = None
    children: dict[str, "_NameNode"] = field(default_factory=dict)

    @cached_property
    def all_items(self) -> list[InspectedValue]:
        items = []
        if self.item:
            items.append(self.item)
        for child in self.children.values():
            items += child.all_items
        return items

    @cached_property
    def appearance(self) -> Hashable:
        """A value that is equal for nodes that may be folded into one line."""
        item = self.item
        own: list[Hashable] = []
        if item:
            own = [item.dtype, item.shape, item.value, item.tied_to]
            if item.stats:  # folding must not hide which layer has a NaN
                own += [item.stats.nan > 0, item.stats.inf > 0]
        return tuple(own), tuple((key, child.appearance) for key, child in self.children.items())


class _FoldedNodes(NamedTuple):
    """One or more nodes that look alike and share a line."""

    label: str
    nodes: list[_NameNode]


def tree_lines(items: Iterable[InspectedValue], *, fold: bool = True) -> Iterator[TreeLine]:
    """Arrange the values by their dotted names, as the lines of an indented tree."""
    root = _NameNode()
    for item in items:
        node = root
        for key in item.name.split(".", _MAX_DEPTH):
            node = node.children.setdefault(key, _NameNode())
        node.item = item
    return _lines_under([root], 0, fold)


def _lines_under(parents: list[_NameNode], depth: int, fold: bool) -> Iterator[TreeLine]:
    """The lines for everything below nodes that look alike. Of many siblings with no tensor, only a few are shown."""
    plain_siblings = 0
    hidden_values = 0
    for group in _fold_children(parents, fold):
        label, nodes = _join_only_children(group, fold)
        items = [item for node in nodes for item in node.all_items]
        if fold and not any(item.is_tensor for item in items):
            plain_siblings += 1
            if plain_siblings > _MAX_PLAIN_SIBLINGS:
                hidden_values += len(items)
                continue
        own_items = [node.item for node in nodes if node.item]
        yield TreeLine(depth, label, own_items or items, is_leaf=bool(own_items))
        yield from _lines_under(nodes, depth + 1, fold)
    if hidden_values:
        yield TreeLine(depth, f"and {hidden_values:,} more", [], is_leaf=False)


def _join_only_children(group: _FoldedNodes, fold: bool) -> _FoldedNodes:
    """Put a chain of segments that does not branch on one line, as in "encoder.embedding.weight"."""
    while not group.nodes[0].item:
        children = _fold_children(group.nodes, fold)
        if len(children) != 1:
            break
        child = children[0]
        group = _FoldedNodes(f"{group.label}.{child.label}", child.nodes)
    return group


def _fold_children(parents: list[_NameNode], fold: bool) -> list[_FoldedNodes]:
    """Group the children of nodes that look alike. Consecutive numbers that look alike get a label such as {0..11}."""
    children = parents[0].children
    keys = list(children)
    if all(map(_is_number, keys)):
        keys.sort(key=int)

    def continues(previous: str, key: str) -> bool:
        is_next_number = _is_number(previous) and _is_number(key) and int(key) == int(previous) + 1
        return is_next_number and children[key].appearance == children[previous].appearance

    ranges: list[list[str]] = []
    for key in keys:
        if fold and ranges and continues(ranges[-1][-1], key):
            ranges[-1].append(key)
        else:
            ranges.append([key])

    groups = []
    for keys_in_range in ranges:
        label = keys_in_range[0]
        if len(keys_in_range) > 1:
            label = f"{{{keys_in_range[0]}..{keys_in_range[-1]}}}"
        groups.append(_FoldedNodes(label, [parent.children[key] for parent in parents for key in keys_in_range]))
    return groups


def _is_number(key: str) -> bool:
    return key.isdecimal() and len(key) <= _MAX_DIGITS
