"""Turns a pickle's graph into a tree that is safe to walk: it has no cycle, and limited depth and repetition."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchkeep.errors import TorchkeepError, UnsupportedError
from torchkeep.foreign import pickle_tensors, pickle_values
from torchkeep.foreign.parsing import Parsed, as_file, damaged
from torchkeep.foreign.pickle_machine import DICT, Call, Deferred, Name, PickleGraph, read_graph
from torchkeep.foreign.pickle_values import Builder, Recipe, as_record
from torchkeep.record import Record
from torchkeep.storage.store import Reader

MAX_DEPTH = 200
FREE_VALUES = 1_000_000
VALUES_PER_BYTE = 4
"""Past `FREE_VALUES`, a tree may hold this many values for each byte of its pickle.

A container that is shared counts wherever it appears, since every walk of the tree goes through it each time.
"""

_VALUE_BUILDERS = pickle_values.BUILDERS | pickle_tensors.BUILDERS
_PLAIN_TYPES = {str, int, float, bool, type(None), bytes, bytearray}


def parse_pickle(reader: Reader, extra_builders: Mapping[str, Builder] | None = None) -> Parsed:
    """Read a file that is one pickle, with no data outside it."""
    graph = read_graph(as_file(reader), reader)
    return Parsed("pickle", to_tree(graph, reader, extra_builders), classes=graph.names)


def to_tree(graph: PickleGraph, reader: Reader, extra_builders: Mapping[str, Builder] | None = None) -> Any:
    """Build the values of a graph. `extra_builders` are for further names that stand for tensors."""
    converter = _GraphConverter(reader, graph.size, extra_builders or {})
    try:
        return converter.convert(graph.root, 0)
    except RecursionError:
        raise converter.too_deep() from None
    except TorchkeepError:
        raise
    except (TypeError, ValueError):
        raise damaged(reader.location, "its pickle has a dict that no program could have made") from None


class _GraphConverter:
    """Converts each node once, and counts the values and the depth of the tree that results.

    A level of nesting takes at most three calls, so that `MAX_DEPTH` levels fit within Python's recursion limit.
    """

    def __init__(self, reader: Reader, pickle_size: int, extra_builders: Mapping[str, Builder]) -> None:
        self._location = reader.location
        self._tensor_builders = {**pickle_tensors.TensorBuilders(reader).by_name(), **extra_builders}
        self._limit = FREE_VALUES + VALUES_PER_BYTE * pickle_size
        self._count = 0
        """How many values the tree has so far."""
        self._count_in_records = 0
        """How many of those lie inside records. A record is visited once however often it appears."""
        self._deepest = 0
        """The greatest depth reached inside the node that is being converted."""
        self._in_progress: set[int] = set()
        self._converted: dict[int, tuple[Any, int, int]] = {}
        """By a node's id: its value, how many values each repeat of it adds, and how many levels it has."""

    def convert(self, node: Any, depth: int) -> Any:
        kind = type(node)
        if kind in _PLAIN_TYPES:
            return node
        if kind is Name:
            if node.text in pickle_tensors.CONSTANTS:
                return pickle_tensors.CONSTANTS[node.text]
            return Record(node.text)
        key = id(node)
        if key in self._in_progress:  # The node lies inside itself. An empty record breaks the cycle.
            return Record(_class_name(node))
        if key in self._converted:
            value, repeat_count, levels = self._converted[key]
            self._add(repeat_count, depth + levels)
            return value

        count_before = self._count
        in_records_before = self._count_in_records
        deepest_before = self._deepest
        self._deepest = 0
        self._in_progress.add(key)
        if kind is Deferred:
            self._add(1, depth)
            value = node.make_value()
        elif kind is Call:
            value = self._convert_call(node, depth)
        else:  # a list or a tuple
            value = kind(self._convert_each(node, depth))
        self._in_progress.remove(key)

        added = self._count - count_before
        if type(value) is Record:
            self._count_in_records = in_records_before + added
        added_in_records = self._count_in_records - in_records_before
        self._converted[key] = value, added - added_in_records, self._deepest - depth
        self._deepest = max(deepest_before, self._deepest)
        return value

    def too_deep(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self._location} nests values more than {MAX_DEPTH} deep, which is past the limit. "
            "Save it again with state dicts in place of objects."
        )

    def _convert_each(self, nodes: Any, depth: int) -> list[Any]:
        self._add(len(nodes), depth)
        values = []
        for node in nodes:  # A comprehension would take one more frame for each level.
            if type(node) in _PLAIN_TYPES:
                values.append(node)
            else:
                values.append(self.convert(node, depth + 1))
        return values

    def _convert_call(self, call: Call, depth: int) -> Any:
        pairs = []
        if call.pairs:
            keys_and_values = self._convert_each(call.pairs, depth)
            pairs = list(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))
        if call.maker is DICT:
            self._add(1, depth)
            return dict(pairs)

        argument_nodes = call.args
        if type(call.maker) is not Name:  # What another call returned is called. That call leads the arguments.
            argument_nodes = (call.maker, *call.args)
        args = tuple(self._convert_each(argument_nodes, depth))
        state = self.convert(call.state, depth + 1)
        items = []
        if call.items:
            items = self._convert_each(call.items, depth)
        recipe = Recipe(_class_name(call), args, state, items, pairs)
        if type(call.maker) is not Name:
            return as_record(recipe)
        return self._build(recipe, depth)

    def _build(self, recipe: Recipe, depth: int) -> Any:
        """Make the value for a recipe. Without a builder that accepts it, anything but a tensor becomes a record."""
        build = self._tensor_builders.get(recipe.name) or _VALUE_BUILDERS.get(recipe.name)
        if build is None:
            return as_record(recipe)
        # Many small calls could each copy one long string, so copied bytes count as values too.
        self._add(_bytes_copied(recipe) // 2, depth)
        try:
            return build(recipe)
        except (TorchkeepError, RecursionError, MemoryError):
            raise
        except Exception:  # Whatever NumPy, torch or the standard library raise for arguments that do not fit.
            if recipe.name in self._tensor_builders:
                raise damaged(self._location, "one of its tensors is described in a way that makes no sense") from None
            return as_record(recipe)

    def _add(self, count: int, depth: int) -> None:
        """Count values that lie at this depth, and refuse a tree that passes either limit."""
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


def _bytes_copied(recipe: Recipe) -> int:
    """Count the bytes that building a value from this recipe may copy."""
    parts = recipe.args
    if type(recipe.state) is tuple:
        parts += recipe.state
    total = 0
    for part in parts:
        if isinstance(part, str | bytes | bytearray):
            total += len(part)
        elif type(part) is np.ndarray:
            total += part.nbytes
    return total


def _class_name(node: Any) -> str:
    if type(node) is not Call:
        return f"builtins.{type(node).__name__}"
    if type(node.maker) is Name:
        return node.maker.text
    return "operator.call"
