"""A pickle's graph as a tree that is safe to walk: no cycles, bounded depth, bounded repetition."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchkeep.errors import TorchkeepError, UnsupportedError
from torchkeep.foreign.pickles import arrays, tensors, values
from torchkeep.foreign.pickles.machine import DICT, Call, Graph, Name
from torchkeep.foreign.pickles.values import Builder, Recipe
from torchkeep.foreign.spans import damaged
from torchkeep.record import Record
from torchkeep.storage.store import Reader

MAX_DEPTH = 200
FREE_VALUES = 1_000_000
VALUES_PER_BYTE = 4
"""With each shared container counted wherever it appears, a tree may hold this many values past the free ones."""

_VALUES = values.BUILDERS | arrays.BUILDERS | tensors.BUILDERS
_PLAIN = {str, int, float, bool, type(None), bytes, bytearray}


@dataclass(eq=False, repr=False)
class Later:
    """A node whose value is not known until the whole pickle has been read."""

    value: Callable[[], Any]


def to_tree(graph: Graph, reader: Reader, builders: Mapping[str, Builder] | None = None) -> Any:
    """`builders` are for further names that stand for tensors."""
    walk = _Walk(reader, graph.size, builders or {})
    try:
        return walk.value(graph.root, 0)
    except RecursionError:
        raise walk.too_deep() from None
    except TorchkeepError:
        raise
    except (TypeError, ValueError):
        raise damaged(reader.location, "its pickle has a dict that no program could have made") from None


class _Walk:
    def __init__(self, reader: Reader, size: int, builders: Mapping[str, Builder]) -> None:
        self._location = reader.location
        self._tensors = {**tensors.Tensors(reader).builders, **builders}
        self._limit = FREE_VALUES + VALUES_PER_BYTE * size
        self._count = 0
        # A record is visited once however often it appears, so what it holds adds nothing to its containers' weight.
        self._in_records = 0
        self._deepest = 0
        self._open: set[int] = set()
        self._done: dict[int, tuple[Any, int, int]] = {}
        """Each node's value, how many values that holds, and how deep they go."""

    def value(self, node: Any, depth: int) -> Any:
        kind, key = type(node), id(node)
        if kind in _PLAIN:
            return node
        if kind is Name:
            return tensors.CONSTANTS[node.text] if node.text in tensors.CONSTANTS else Record(node.text)
        if key in self._open:
            return Record(_class_name(node))
        if key in self._done:
            value, weight, height = self._done[key]
            self._spend(weight, depth + height)
            return value
        count, in_records, deepest = self._count, self._in_records, self._deepest
        self._deepest = 0
        self._open.add(key)
        if kind is Later:
            self._spend(1, depth)
            value = node.value()
        elif kind is Call:
            value = self._object(node, depth)
        else:
            value = kind(self._values(node, depth))
        self._open.remove(key)
        if type(value) is Record:
            self._in_records = in_records + self._count - count
        self._done[key] = value, self._count - count - (self._in_records - in_records), self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def too_deep(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self._location} nests values more than {MAX_DEPTH} deep, which is past the limit. "
            "Save it again with state dicts in place of objects."
        )

    def _values(self, nodes: Any, depth: int) -> list[Any]:
        self._spend(len(nodes), depth)
        found = []
        for node in nodes:  # A comprehension would take one more frame for each level.
            found.append(node if type(node) in _PLAIN else self.value(node, depth + 1))  # noqa: PERF401, RUF100
        return found

    def _object(self, call: Call, depth: int) -> Any:
        flat = self._values(call.pairs, depth) if call.pairs else []
        pairs = list(zip(flat[::2], flat[1::2], strict=True))
        if call.maker is DICT:
            self._spend(1, depth)
            return dict(pairs)
        name = _class_name(call)
        # What a call returns may be called in turn; that inner call then leads the arguments.
        args = tuple(self._values(call.args if type(call.maker) is Name else (call.maker, *call.args), depth))
        state = self.value(call.state, depth + 1)
        recipe = Recipe(name, args, state, self._values(call.items, depth) if call.items else [], pairs)
        build = (self._tensors.get(name) or _VALUES.get(name)) if type(call.maker) is Name else None
        if build is None:
            return values.record(recipe)
        self._spend(_copied((*args, *state) if type(state) is tuple else args) // 2, depth)
        try:
            return build(recipe)
        except (TorchkeepError, RecursionError, MemoryError):
            raise
        except Exception:  # Whatever NumPy, torch or the standard library raise for arguments that do not fit.
            if name in self._tensors:
                raise damaged(self._location, "one of its tensors is described in a way that makes no sense") from None
            return values.record(recipe)

    def _spend(self, count: int, depth: int) -> None:
        self._count += count
        if depth > self._deepest:
            self._deepest = depth
            if depth > MAX_DEPTH:
                raise self.too_deep()
        if self._count > self._limit:
            raise UnsupportedError(
                f"{self._location} repeats its contents until they are more than {self._limit:,} values, which is "
                "past the limit for its size. Save it again with tensors in place of nested lists."
            )


def _copied(parts: tuple[Any, ...]) -> int:
    """How many bytes building a value from these may copy."""
    texts = sum(len(part) for part in parts if isinstance(part, str | bytes | bytearray))
    return texts + sum(part.nbytes for part in parts if type(part) is np.ndarray)


def _class_name(node: Any) -> str:
    if type(node) is not Call:
        return f"builtins.{type(node).__name__}"
    return node.maker.text if type(node.maker) is Name else "operator.call"
