"""Save the state that parts keep in plain attributes: counts of passes, positions, and lists shuffled in place.

Only what has changed since the loader was wrapped is saved. The rest is configuration, which the resumed script may
set as it likes. A change is not always state, though: `self.is_open = True` must not come back without the file that
it speaks of. So a part that may hold a cache gives up only its counters, its rates and the order of its lists.
"""

import inspect
import itertools
import json
import operator
import re
from collections import deque
from collections.abc import Container, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchkeep.errors import warn_inexact
from torchkeep.loader.datasets_private import is_hub_stream
from torchkeep.loader.part_states import GENERATOR_TYPES, held_values
from torchkeep.state.libraries import package_name
from torchkeep.torch_private import batches_given

Changes = dict[str, dict[str, Any]]
"""By the path of a part and the name of an attribute: a scalar, {"json": bytes} or {"order": bytes}."""

_COUNTER_NAME = re.compile("epoch|pass|iter|count|calls|round|cycle|seed")
_SETTINGS = {"batch_size", "drop_last", "num_workers", "prefetch_factor", "persistent_workers", "rank", "num_replicas"}
_DATASET_NAMES = {"dataset", "data_source"}
_ITERATOR_PACKAGES = {"builtins", "itertools", "torch", "torchdata", "torchkeep"}  # Others may have plain attributes.
_SCALARS = {int, float, bool, str, type(None)}
_PLAIN_DTYPES = (torch.int64, torch.int32, torch.bool, torch.float32, torch.float64)
_MOST_VALUES = 20_000_000  # In one attribute of a sampler.
_MOST_VALUES_OF_DATASET = 200_000  # More than this is the data itself.
_COST_OF_FLOAT = 10  # A large array of floats is more often data than state.
_ABSENT = object()


class ChangedAttributes:
    """Watches the attributes of some parts, from the moment that it first sees each."""

    def __init__(self, *, counters_only: bool = False) -> None:
        self._watches: dict[str, _PartWatch] = {}
        self._by_id: dict[int, _PartWatch] = {}
        self._of_wrappers: dict[str, _PartWatch] = {}
        self._counters_only = counters_only  # Then no list is copied, which a worker would pay for in memory.

    def watch(self, parts: Mapping[str, Any]) -> None:
        """Watch these parts, by path, from now on. A part that is watched already keeps its starting point."""
        self._watches = {
            path: self._by_id.get(id(part)) or _PartWatch(part, path, counters_only=self._counters_only)
            for path, part in parts.items()
        }
        self._by_id = {id(watch.part): watch for watch in self._watches.values()}
        self._of_wrappers = {path: watch for path, watch in self._watches.items() if is_wrapper(path)}

    def is_watched(self, part: Any) -> bool:
        return id(part) in self._by_id

    def changes(self) -> Changes:
        """Return every attribute that has changed and can safely be set again."""
        changes = {path: watch.changes() for path, watch in self._watches.items()}
        return {path: changed for path, changed in changes.items() if changed}

    def counters(self, *, of_wrappers: bool) -> Changes:
        """Return the changed counters of the wrappers, or the counters and rates of the parts called for each sample.

        These are what a resume cannot work out from the start of the pass. Unlike `changes`, this is quick.
        """
        counters: Changes
        if of_wrappers:
            counters = {path: watch.changed_integers() for path, watch in self._of_wrappers.items()}
        else:
            called = {path: watch for path, watch in self._watches.items() if not watch.is_iterated}
            counters = only_counters({path: watch.changed_integers() for path, watch in called.items()})
            counters = {path: changed | called[path].changed_rates() for path, changed in counters.items()}
        return {path: changed for path, changed in counters.items() if changed}

    def undo_changes(self, *, but: Mapping[str, Mapping[str, Any]], saved_generators: Container[str]) -> None:
        """Make the attributes as they were at first, apart from those that `but` names and the saved generators."""
        for path, watch in self._watches.items():
            watch.undo_changes(but=but.get(path, {}))
            for name in watch.new_generators():
                if f"{path}.{name}" not in saved_generators:
                    watch.forget(name)

    def update(self, changes: Mapping[str, Mapping[str, Any]]) -> None:
        """Set the attributes that `changes` names."""
        for path, watch in self._watches.items():
            for name, saved in changes.get(path, {}).items():
                watch.set(name, saved)

    def iterators(self) -> dict[str, Iterator[Any]]:
        """Return, by name, each iterator that cannot be saved and that a part holds, or a helper object of a part."""
        return {
            f"{type(watch.part).__name__}.{name}": value
            for watch in self._watches.values()
            if watch.is_iterated
            for name, value in self._values_near(watch.part)
            if _is_unsaved_iterator(name, value)
        }

    def lists_of_batches(self, latest: Any, count: int) -> list[list[str]]:
        """Return the path and the name of each list in which a wrapper seems to keep all `count` batches so far."""
        return [
            [path, name]
            for path, watch in self._of_wrappers.items()
            for name, value in list(vars(watch.part).items())
            if type(value) is list and len(value) == count and value[-1] is latest
        ]

    def _values_near(self, part: Any) -> Iterator[tuple[str, Any]]:
        for name, value in held_values(part):
            yield name, value
            # A dataset, a loader or a stream is a part itself, and an iterator's insides are its own.
            is_helper = not issubclass(type(value), Dataset | DataLoader | Iterator | ModuleType | type)
            if is_helper and not self.is_watched(value):
                yield from ((f"{name}.{inner_name}", inner) for inner_name, inner in held_values(value))


class KeptIterators:
    """Finds the iterators that a part keeps from one pass to the next. The place of those cannot be restored."""

    def __init__(self, attributes: ChangedAttributes) -> None:
        self._attributes = attributes
        self._at_start: dict[str, Iterator[Any]] = {}
        self._had_items: set[str] = set()
        self._kept: set[str] = set()
        self._renewed: set[str] = set()
        self._unfinished: set[str] = set()

    def names(self) -> list[str]:
        return sorted(self._kept | self._unfinished)

    def have_outlasted_a_start(self) -> bool:
        """Return whether an iterator from before a pass was still there once that pass had begun."""
        return bool(self._kept or self._still_there())

    def _still_there(self) -> set[str]:
        now = self._attributes.iterators()
        return {name for name, before in self._at_start.items() if now.get(name) is before}

    def pass_began(self) -> None:
        self._at_start = self._attributes.iterators()
        self._had_items = {name for name, iterator in self._at_start.items() if _has_items_left(iterator)}

    def first_batch_given(self) -> None:
        """By now a part that makes an iterator for each pass has done so."""
        self._kept |= self._still_there()
        # One that was used up would have been replaced in any case.
        self._renewed |= self._had_items - self._kept
        self._at_start, self._unfinished = {}, set()

    def pass_ran_out(self) -> None:
        """Until a second pass shows what becomes of it, an iterator that has items left is taken to be kept."""
        iterators = self._attributes.iterators()
        self._unfinished = {name for name in iterators.keys() - self._renewed if _has_items_left(iterators[name])}


def _is_unsaved_iterator(name: str, value: Any) -> bool:
    if not issubclass(type(value), Iterator) or package_name(type(value).__module__) not in _ITERATOR_PACKAGES:
        return False
    if inspect.isgenerator(value) and value.gi_running:
        return False  # It is taking batches from this pass, as `forever()` does.
    # torch keeps persistent workers in "_iterator", and the state of our `EndlessIterator` is saved.
    is_torchs_own = name == "_iterator" and type(value).__module__.startswith(("torch.", "torchdata."))
    return not is_torchs_own and type(value).__name__ != "EndlessIterator"


def _has_items_left(iterator: Iterator[Any]) -> bool:
    if inspect.isgenerator(iterator):
        return inspect.getgeneratorstate(iterator) != inspect.GEN_CLOSED
    given = batches_given(iterator)
    if given is not None:
        return given < operator.length_hint(iterator, given)
    if hasattr(iterator, "__length_hint__"):
        return iterator.__length_hint__() > 0
    return isinstance(iterator, itertools.cycle)


def only_counters(changes: Mapping[str, Mapping[str, Any]]) -> Changes:
    """Return the changes that still make sense when the data is divided in another way."""
    return {
        path: {name: value for name, value in changed.items() if _is_counter(name, value)}
        for path, changed in changes.items()
    }


class _PartWatch:
    """One part, and its attributes as they were at first."""

    def __init__(self, part: Any, path: str, *, counters_only: bool) -> None:
        self.part = part
        is_indexed = isinstance(part, Dataset) and not isinstance(part, IterableDataset)
        iterates = isinstance(part, IterableDataset) or hasattr(part, "run") or hasattr(part, "__iter__")
        self.is_iterated = is_wrapper(path) or (iterates and not is_indexed)
        """Whether its attributes follow from those that it had when the pass began."""
        self._most_values = _MOST_VALUES
        if not self.is_iterated:
            self._most_values = 1
        elif isinstance(part, IterableDataset):
            self._most_values = _MOST_VALUES_OF_DATASET
        self._first_generators = self._generator_names()
        attributes = self._attributes()
        self._first_rates = {name: value for name, value in attributes.items() if type(value) is float}
        if counters_only:
            attributes = {name: value for name, value in attributes.items() if type(value) is int}
        self._first_outlines = {name: self._outline(value) for name, value in attributes.items()}
        self._first_items = {name: _copy_of_items(value) for name, value in attributes.items()}

    def changes(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        orders: dict[str, Any] = {}
        may_hold_cache = not self.is_iterated
        for name, value in self._attributes().items():
            outline = self._outline(value)
            if isinstance(outline, _Opaque) or may_hold_cache:
                order = _order_of(value, self._first_items.get(name))
                if order is not None:
                    orders[name] = {"order": order}
                    continue
            if outline == self._first_outlines.get(name, _ABSENT):
                continue
            if isinstance(outline, _Opaque):
                may_hold_cache = True
            else:
                values[name] = outline
        if may_hold_cache:
            values = {name: value for name, value in values.items() if self._is_safe_beside_cache(name, value)}
        return {name: _stored(outline) for name, outline in values.items()} | orders

    def changed_integers(self) -> dict[str, int]:
        if is_hub_stream(self.part):
            return {name: value for name, value in self._attributes().items() if value != self._first_outlines[name]}
        return {
            name: value
            for name, value in list(vars(self.part).items())
            if type(value) is int and name not in _SETTINGS and value != self._first_outlines.get(name)
        }

    def changed_rates(self) -> dict[str, float]:
        """A rate is a float that the part was built with, such as the probability of masking a token."""
        now = vars(self.part)
        return {
            name: now[name]
            for name, first in self._first_rates.items()
            if type(now.get(name)) is float and now[name] != first
        }

    def undo_changes(self, *, but: Mapping[str, Any]) -> None:
        for name, change in self.changes().items():
            if name in but:
                continue
            if name not in self._first_outlines:
                del vars(self.part)[name]
            elif isinstance(change, Mapping) and "order" in change:
                self._reorder(name, np.arange(len(self._first_items[name])))
            elif not isinstance(self._first_outlines[name], _Opaque):
                self.set(name, _stored(self._first_outlines[name]))

    def new_generators(self) -> list[str]:
        return [name for name in self._generator_names() if name not in self._first_generators]

    def forget(self, name: str) -> None:
        """Take away a generator that the part has made, so that it makes it again."""
        del vars(self.part)[name]
        if name in self._first_outlines:
            vars(self.part)[name] = None

    def set(self, name: str, saved: Any) -> None:
        if is_hub_stream(self.part):
            self.part.set_epoch(saved)
        elif not isinstance(saved, Mapping):
            vars(self.part)[name] = saved
        elif "order" in saved:
            self._reorder(name, np.frombuffer(saved["order"], "<i8"))
        else:
            vars(self.part)[name] = _refill(vars(self.part).get(name), _unpack(json.loads(saved["json"])))

    def _reorder(self, name: str, order: np.ndarray[Any, Any]) -> None:
        first: Any = self._first_items.get(name)
        if first is None or len(first) != len(order):
            warn_inexact(
                f"{type(self.part).__name__}.{name} had been shuffled and had {len(order)} items when it was saved. It "
                "is not such a list now, so its order is not restored. Resume with the same data for an exact run."
            )
            return
        items = [first[index] for index in order.tolist()] if isinstance(first, list) else first[order.copy()]
        vars(self.part)[name] = _refill(vars(self.part).get(name), items)

    def _is_safe_beside_cache(self, name: str, outline: Any) -> bool:
        """Return whether the attribute is a counter, or a rate or a collection that the part was built with."""
        is_rate = name in self._first_rates and type(outline) is float
        was_collection = isinstance(self._first_outlines.get(name), list | dict)
        return _is_counter(name, outline) or is_rate or (self.is_iterated and was_collection)

    def _generator_names(self) -> list[str]:
        return [name for name, value in vars(self.part).items() if isinstance(value, GENERATOR_TYPES)]

    def _attributes(self) -> dict[str, Any]:
        if is_hub_stream(self.part):
            return {"epoch": self.part.epoch}
        return {
            name: value
            for name, value in vars(self.part).items()
            if name not in _SETTINGS and name not in _DATASET_NAMES and not isinstance(value, GENERATOR_TYPES)
        }

    def _outline(self, value: Any) -> Any:
        """Return a copy of a plain value that JSON can hold, or else what little tells that the value has changed."""
        try:
            return _pack(value, [self._most_values])
        except (_NotPlainError, RecursionError):
            size = len(value) if isinstance(value, list | dict | set | deque) else None
            return _Opaque((id(value), size))


class _Opaque(tuple[int, int | None]):
    """The identity and the length of a value that cannot be saved."""


class _NotPlainError(Exception):
    """The value is too large, or holds more than numbers and text."""


def is_wrapper(path: str) -> bool:
    return path.startswith(("wrapper", "loader")) and "." not in path


def _is_counter(name: str, value: Any) -> bool:
    return type(value) is int and _COUNTER_NAME.search(name.lower()) is not None


def _stored(outline: Any) -> Any:
    """Return the outline as a checkpoint holds it. One block of bytes is far quicker to save than a long list."""
    if type(outline) in _SCALARS:
        return outline
    return {"json": json.dumps(outline).encode()}


def _pack(value: Any, budget: list[int]) -> Any:
    """Return a copy of the value that JSON can hold, and take its size from the one number in `budget`."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, np.integer | np.floating):
        return value.item()
    if kind is torch.Tensor and value.is_cpu and value.dtype in _PLAIN_DTYPES and _is_plain_data(value):
        return {"tensor": _pack(value.numpy(), budget)}
    if kind is np.ndarray and value.dtype.kind == "f":
        _spend(budget, value.size * _COST_OF_FLOAT)
        return {"floats": value.tobytes().hex(), "dtype": value.dtype.str, "shape": list(value.shape)}
    if kind is np.ndarray and value.dtype.kind in "biuU":
        _spend(budget, value.size)
        return {"array": value.tolist(), "dtype": value.dtype.str}
    if not isinstance(value, dict) and kind not in (list, tuple, deque, set):
        raise _NotPlainError
    _spend(budget, len(value) + 1)
    if isinstance(value, dict):
        return {"dict": [[_pack(key, budget), _pack(item, budget)] for key, item in value.items()]}
    items = list(value)
    if not set(map(type, items)) <= _SCALARS:
        items = [_pack(item, budget) for item in items]
    if kind is list:
        return items
    return {kind.__name__: items}


def _is_plain_data(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_nested or tensor.is_neg())


def _spend(budget: list[int], size: int) -> None:
    budget[0] -= size
    if budget[0] < 0:
        raise _NotPlainError


def _unpack(packed: Any) -> Any:
    if isinstance(packed, list):
        return [_unpack(item) for item in packed]
    if not isinstance(packed, dict):
        return packed
    if "tensor" in packed:
        return torch.from_numpy(_unpack(packed["tensor"]))
    if "array" in packed:
        return np.array(packed["array"], packed["dtype"])
    if "floats" in packed:
        return np.frombuffer(bytearray.fromhex(packed["floats"]), packed["dtype"]).reshape(packed["shape"])
    if "set" in packed:
        return set(_unpack(packed["set"]))
    if "dict" in packed:
        return {_unpack(key): _unpack(item) for key, item in packed["dict"]}
    if "tuple" in packed:
        return tuple(_unpack(packed["tuple"]))
    return deque(_unpack(packed["deque"]))


def _refill(live: Any, value: Any) -> Any:
    """Return `value`, in the live collection if there is one, because other objects may share that."""
    if isinstance(live, list | deque) and isinstance(value, list | deque):
        live.clear()
        live.extend(value)
    elif isinstance(live, dict | set) and type(value) in (dict, set) and isinstance(live, type(value)):
        live.clear()
        live.update(value)
    elif isinstance(live, np.ndarray) and live.flags.writeable and live.shape == getattr(value, "shape", None):
        live[...] = value
    else:
        return value
    return live


def _copy_of_items(value: Any) -> Any:
    """Return a shallow copy of a list, or of a row of indices or names. Anything else has no order to save."""
    if type(value) is list:
        return list(value)
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iuU" and value.size <= _MOST_VALUES:
        return value.copy()
    if type(value) is torch.Tensor and value.ndim == 1 and value.dtype is torch.int64 and len(value) <= _MOST_VALUES:
        return value.clone()
    return None


def _order_of(value: Any, first: Any) -> bytes | None:
    """Return where each item was at first, if `value` holds the same items in another order."""
    if first is None or type(value) is not type(first) or len(value) != len(first) or _are_same(value, first):
        return None
    if isinstance(first, list):
        now, before = np.array(list(map(_identity, value))), np.array(list(map(_identity, first)))
    else:
        now, before = np.asarray(value.tolist()), np.asarray(first.tolist())
    sorting_now, sorting_before = now.argsort(kind="stable"), before.argsort(kind="stable")
    if not np.array_equal(now[sorting_now], before[sorting_before]):
        return None
    order = np.empty(len(first), "<i8")
    order[sorting_now] = sorting_before
    return order.tobytes()


def _identity(item: Any) -> int:
    """Return what tells the items of a list apart. An index is its value, because lists of indices are made anew."""
    if type(item) is int:
        return hash(item)
    return id(item)


def _are_same(value: Any, first: Any) -> bool:
    if not isinstance(first, list):
        return value.shape == first.shape and bool((value == first).all())
    try:
        return value == first
    except (ValueError, RuntimeError, TypeError):  # Two items are different objects, and arrays have no truth value.
        return False
