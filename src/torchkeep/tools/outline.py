"""Names as a tree, in which numbered siblings that look alike are folded into one."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

_DEEPEST = 32
_MOST_VALUES = 12


@dataclass(frozen=True)
class Stats:
    min: float | None
    """Like `max`, among the finite elements; for complex ones, of their magnitudes."""
    max: float | None
    nan: int
    inf: int

    @staticmethod
    def joined(parts: Sequence["Stats"]) -> "Stats":
        return Stats(
            min((part.min for part in parts if part.min is not None), default=None),
            max((part.max for part in parts if part.max is not None), default=None),
            sum(part.nan for part in parts),
            sum(part.inf for part in parts),
        )


@dataclass(frozen=True)
class Item:
    """A tensor, which has a shape, or another value."""

    name: str
    entry: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    size: int = 0
    tied_to: str | None = None
    value: str | None = None
    stats: Stats | None = None

    @property
    def own_size(self) -> int:
        return 0 if self.tied_to is not None else self.size


class Line(NamedTuple):
    depth: int
    label: str
    items: list[Item]
    """All that it stands for."""
    is_leaf: bool


@dataclass
class _Node:
    item: Item | None = None
    children: dict[str, "_Node"] = field(default_factory=dict)

    @cached_property
    def items(self) -> list[Item]:
        return [*([self.item] if self.item else []), *(item for node in self.children.values() for item in node.items)]

    @cached_property
    def look(self) -> Hashable:
        """Folding must not hide which layer has a NaN."""
        item = self.item
        troubled = item and item.stats and (item.stats.nan > 0, item.stats.inf > 0)
        own = item and (item.dtype, item.shape, item.value, item.tied_to, troubled)
        return own, tuple((key, node.look) for key, node in self.children.items())


def outline(items: Iterable[Item], *, fold: bool = True) -> Iterator[Line]:
    root = _Node()
    for item in items:
        node = root
        for key in item.name.split(".", _DEEPEST):
            node = node.children.setdefault(key, _Node())
        node.item = item
    return _lines([root], 0, fold)


def _lines(alike: list[_Node], depth: int, fold: bool) -> Iterator[Line]:
    shown = hidden = 0
    for label, nodes in _groups(alike, fold):
        while not nodes[0].item and len(inner := _groups(nodes, fold)) == 1:
            label, nodes = f"{label}.{inner[0][0]}", inner[0][1]
        items = [item for node in nodes for item in node.items]
        if fold and all(item.shape is None for item in items) and (shown := shown + 1) > _MOST_VALUES:
            hidden += len(items)
            continue
        own = [node.item for node in nodes if node.item]
        yield Line(depth, label, own or items, bool(own))
        yield from _lines(nodes, depth + 1, fold)
    if hidden:
        yield Line(depth, f"and {hidden:,} more", [], False)


def _groups(alike: list[_Node], fold: bool) -> list[tuple[str, list[_Node]]]:
    """The children of nodes that look alike, with a label for each run of numbered ones that do too."""
    children = alike[0].children
    numbers = {key: int(key) for key in children if key.isdecimal() and len(key) < 19}
    keys = sorted(children, key=numbers.__getitem__) if len(numbers) == len(children) else list(children)

    def run_of(placed: tuple[int, str]) -> Hashable:
        at, key = placed
        return (numbers[key] - at, children[key].look) if fold and key in numbers else key

    runs = [[key for _, key in run] for _, run in groupby(enumerate(keys), run_of)]
    return [
        (run[0] if len(run) == 1 else f"{{{run[0]}..{run[-1]}}}", [node.children[key] for node in alike for key in run])
        for run in runs
    ]
