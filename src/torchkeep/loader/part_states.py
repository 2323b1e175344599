"""Save and restore what a loader's batches depend on: the global generators, and the state of the loader's parts.

A part is a sampler, a dataset, a transform or a `collate_fn`. Its path, such as "order.sampler", is stored.
"""

import copy
import gc
import inspect
import logging
import operator
import os
import pickle
import random
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from torchkeep.loader.datasets_private import SeekableStream, functions_of, is_hub_stream
from torchkeep.loader.quick_states import global_states, quick_host_state
from torchkeep.state.generators import GLOBAL_GENERATORS, new_generator_for, packed_state, set_packed_state
from torchkeep.state.randomness import GlobalGenerators

Snapshot = dict[str, Any]
"""States by name: "python", "numpy", "torch", and paths such as "order.sampler.generator"."""

_GLOBAL_NAMES = ("python", "numpy", "torch", "accelerator")
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_INNER_PART_NAMES = ("sampler", "batch_sampler", "samplers", "dataset", "datasets", "transform", "transforms")
_WRAPPED_COLLATOR = "data_collator"  # Hugging Face's Trainer may put one of its own around the user's.
_THIS_PROCESS = "this process"
"""Stands for the process id that a part keeps beside a generator, so as to make that again in another process."""
_COUNTER_NAMES = ("epoch", "iteration", "initial_seed")  # The last is new in each process unless the script seeds.
_MOST_ITEMS = 64  # A longer list is data.
_MOST_DEPTH = 4
_MOST_HELPERS = 256  # At one depth.
_NO_HELPERS = (str, bytes, int, float, type, ModuleType, Iterator, logging.Logger, torch.Tensor, np.ndarray, DataLoader)


def walk_parts(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each root and the samplers, datasets and transforms inside it, once each, with its path.

    Parts under the usual names come first, so that the paths which checkpoints hold do not depend on the others.
    """
    seen: set[int] = set()
    usual = deque(roots.items())
    others: deque[tuple[str, Any]] = deque()
    while usual or others:
        path, part = (usual or others).popleft()
        if not hasattr(part, "__dict__") or id(part) in seen:
            continue
        seen.add(id(part))
        yield path, part
        for name in (*_INNER_PART_NAMES, _WRAPPED_COLLATOR):
            inner = vars(part).get(name)
            is_plural = name.endswith("s")
            if is_plural and isinstance(inner, list | tuple):
                usual.extend((f"{path}.{name}.{index}", item) for index, item in enumerate(inner))
            elif inner is not None:
                usual.append((f"{path}.{name}", inner))
        others.extend((f"{path}.{name}", inner) for name, inner in _other_parts(part))


def _other_parts(part: Any) -> Iterator[tuple[str, Any]]:
    """Yield the samplers, streams and loaders in any attribute, and the stages of a pipeline such as webdataset's."""
    for name, value in vars(part).items():
        if _is_iterated_part(value):
            yield name, value
        elif type(value) in (list, tuple) and value and (name == "pipeline" or _is_iterated_part(value[0])):
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value))
        elif type(value) is dict and _is_iterated_part(next(iter(value.values()), None)):
            yield from ((f"{name}.{key}", item) for key, item in value.items())


def _is_iterated_part(value: Any) -> bool:
    return isinstance(value, Sampler | IterableDataset | DataLoader)


def has_state(part: Any) -> bool:
    """Return whether the part has a `state_dict` that belongs with the place in the data."""
    if isinstance(part, torch.nn.Module):
        return False  # A module's state is weights, which belong in the run's state and not in every batch.
    if isinstance(part, DataLoader) or is_hub_stream(part):
        return False  # A loader's describes an iterator that is not used here, and `SeekableStream` has a stream's.
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict") and not _needs_arguments(part.state_dict)


def _needs_arguments(method: Callable[..., Any]) -> bool:
    """The `state_dict` of some streams, such as litdata's, has to be told its place by a loader of their own."""
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    except ValueError:  # It is written in C, and has no signature.
        pass
    return False


def is_trusted(part: Any, *, replays: bool) -> bool:
    """Return whether the part's `state_dict` is used. When an epoch is replayed, that of a stream is not."""
    return has_state(part) and not (replays and isinstance(part, IterableDataset))


class PartStates:
    """Reads and sets the global generators, and the `state_dict`s, generators and epoch counters found from `roots`.

    Of `holders`, only the attributes count: a loader's `state_dict` describes an iterator that is not used here.
    """

    def __init__(
        self, roots: Mapping[str, Any], holders: Mapping[str, Any] | None = None, *, replays: bool = False
    ) -> None:
        self._parts = dict(holders or {})
        self._stateful_parts: dict[str, Any] = {}
        self._generators: dict[str, Any] = {}
        self._counters: dict[str, tuple[Any, str]] = {}  # The part, and the name of its attribute.
        for path, part in walk_parts(roots):
            self._parts[path] = part
            if is_trusted(part, replays=replays):
                self._stateful_parts[path] = part
        for path, part in self._parts.items():
            for name in _COUNTER_NAMES:
                if type(getattr(part, "__dict__", {}).get(name)) is int:
                    self._counters[f"{path}.{name}"] = (part, name)
        self._process_ids: dict[str, tuple[Any, str]] = {}  # The same, for the attributes that hold a process id.
        self._nested_generators: dict[str, Any] = {}
        self._values_seen: list[Any] = []
        self.find_generators()

    def has_new_attributes(self) -> bool:
        """Return whether any part has had an attribute set since the last call. This is quick even for many parts."""
        before = self._values_seen
        self._values_seen = []
        for part in self._parts.values():
            self._values_seen += getattr(part, "__dict__", {}).values()
        return len(before) != len(self._values_seen) or any(map(operator.is_not, before, self._values_seen))

    def find_generators(self, *, nested: bool = True) -> dict[str, Any]:
        """Look for the generators again, since a part may make one when it is first used. Return them by path.

        Without `nested`, only the parts' own attributes are looked at again, which is quick.
        """
        direct = {
            f"{path}.{name}": value
            for path, part in self._parts.items()
            for name, value in list(getattr(part, "__dict__", {}).items())
            if _is_generator(value)
        }
        owners = {path.rpartition(".")[0] for path in direct}
        self._process_ids = {
            f"{path}.{name}": (self._parts[path], name)
            for path in owners & self._parts.keys()
            for name in list(vars(self._parts[path]))
            if name.endswith("pid")
        }
        if nested:
            self._nested_generators = _nested_generators(self._parts, known=direct.values())
        self._generators = self._nested_generators | direct
        return self._generators

    def generators(self) -> Snapshot:
        """Return the states of the generators alone, global ones included. These states compare with `==`."""
        return global_states() | self.own_generators()

    def own(self) -> Snapshot:
        """Return every state but those of the global generators."""
        states = {path: copy.deepcopy(part.state_dict()) for path, part in self._stateful_parts.items()}
        made_here = [path for path, (part, name) in self._process_ids.items() if getattr(part, name) == os.getpid()]
        return states | self.counters() | self.own_generators() | dict.fromkeys(made_here, _THIS_PROCESS)

    def counters(self) -> Snapshot:
        return {path: getattr(part, name) for path, (part, name) in self._counters.items()}

    def own_generators(self, is_wanted: Callable[[str], bool] = bool) -> Snapshot:
        return {path: packed_state(each) for path, each in self._generators.items() if is_wanted(path)}

    def snapshot(self) -> Snapshot:
        """Return every state."""
        return global_states() | self.own()

    def restore(self, snapshot: Mapping[str, Any], *, only_changed: bool = False) -> None:
        """Set whatever `snapshot` names, and make the generators that the parts have not made yet.

        Some objects keep a loaded state for their next `__iter__`. `only_changed` spares those that are already right.
        """
        for path, part in self._stateful_parts.items():
            if path not in snapshot:
                continue
            if only_changed and _are_equal(part.state_dict(), snapshot[path]):
                continue
            part.load_state_dict(copy.deepcopy(snapshot[path]))
        for path, (part, name) in self._counters.items():
            if path in snapshot:
                setattr(part, name, snapshot[path])
        for path in snapshot.keys() - self._generators.keys():
            self._add_generator(path, snapshot[path])
        for path, state in snapshot.items():
            part_path, _, name = path.rpartition(".")
            if isinstance(state, str) and state == _THIS_PROCESS and part_path in self._parts:
                vars(self._parts[part_path])[name] = os.getpid()
        for path, generator in self._generators.items():
            if path in snapshot:
                set_packed_state(generator, snapshot[path])
        saved_globals = {name: snapshot[name] for name in _GLOBAL_NAMES if name in snapshot}
        if saved_globals:
            GlobalGenerators().load_state_dict(quick_host_state() | saved_globals)

    def _add_generator(self, path: str, state: Any) -> None:
        part_path, _, name = path.rpartition(".")
        part = self._parts.get(part_path)
        # torch's own classes make none later. If one of them lacks its generator, the script has taken that away.
        if part is None or type(part).__module__.startswith("torch.") or path in self._parts:
            return
        generator = new_generator_for(state)
        if generator is None:
            return
        if getattr(part, name, None) is None:
            vars(part)[name] = generator
        if isinstance(vars(part).get(name), type(generator)):
            self._generators = {**self._generators, path: vars(part)[name]}


def held_values(holder: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object's attributes by name, with the items of a short list or dict in place of that."""
    try:
        attributes = object.__getattribute__(holder, "__dict__")  # A proxy's `__getattr__` may do anything.
    except AttributeError:
        return
    for name, value in list(attributes.items()):
        if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value))
        elif issubclass(type(value), dict) and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}.{key}", item) for key, item in list(value.items()) if isinstance(key, str | int))
        else:
            yield name, value


def holds_generator(holder: Any) -> bool:
    return bool(_nested_generators({"holder": holder}, known=()))


def _nested_generators(parts: Mapping[str, Any], *, known: Iterable[Any]) -> dict[str, Any]:
    """Return the generators that the parts hold in lists, helper objects and closures, by path."""
    seen = {id(each) for each in (*parts.values(), *known, *GLOBAL_GENERATORS)}
    generators = {}
    level = dict(parts)
    for _ in range(_MOST_DEPTH):
        inside = [(f"{path}.{name}", value) for path, each in level.items() for name, value in _values_in(each)]
        level = {}
        for path, value in inside:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if _is_generator(value):
                generators[path] = value
            elif len(level) < _MOST_HELPERS and not issubclass(type(value), _NO_HELPERS + weakref.ProxyTypes):
                level[path] = value
    # One on a device is the model's, and a forked worker must not touch it.
    return {path: each for path, each in generators.items() if str(getattr(each, "device", "cpu")) == "cpu"}


def _values_in(holder: Any) -> Iterable[tuple[str, Any]]:
    if is_hub_stream(holder):
        # Its own generators are seeds, of which each pass uses a copy.
        return [(f"function {number}", each) for number, each in enumerate(functions_of(holder))]
    if isinstance(holder, SeekableStream):
        return _values_in(holder.stream)
    if isinstance(holder, MethodType | BuiltinMethodType):
        return [("__self__", holder.__self__)]
    if isinstance(holder, FunctionType):
        cells = zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True)
        return [(name, value) for name, cell in cells for value in gc.get_referents(cell)]  # A cell may be empty.
    if isinstance(holder, partial):
        arguments = {str(index): value for index, value in enumerate(holder.args)} | holder.keywords
        return [("func", holder.func), *arguments.items()]
    # A sampler's "data_source" is the dataset, whose generators are saved with that.
    return [(name, value) for name, value in held_values(holder) if name != "data_source"]


def _is_generator(value: Any) -> bool:
    return issubclass(type(value), GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # Arrays inside have no truth value.
        return pickle.dumps(one) == pickle.dumps(other)
