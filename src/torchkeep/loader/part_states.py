"""Save and restore what a loader's batches depend on: the global generators, and the state of the loader's parts.

A part is a sampler, a dataset, a transform or a `collate_fn`. Its path, such as "order.sampler", is stored.
"""

import copy
import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler

from torchkeep.loader.datasets_private import is_hub_stream
from torchkeep.state.randomness import from_bytes, host_state, pack_arrays, set_host_state, to_bytes, unpack_arrays

Snapshot = dict[str, Any]
"""States by name: "python", "numpy", "torch", and paths such as "order.sampler.generator"."""

_GLOBAL_GENERATORS = ("python", "numpy", "torch")
GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_INNER_PART_NAMES = ("sampler", "batch_sampler", "samplers", "dataset", "datasets", "transform", "transforms")
_COUNTER_NAMES = ("epoch", "iteration")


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
        for name in _INNER_PART_NAMES:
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
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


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
        self._stateful_parts: dict[str, Any] = {}
        self._generators: dict[str, Any] = {}
        self._counters: dict[str, tuple[Any, str]] = {}  # The part, and the name of its attribute.
        if holders is not None:
            for path, holder in holders.items():
                self._find_attributes(path, holder)
        for path, part in walk_parts(roots):
            if is_trusted(part, replays=replays):
                self._stateful_parts[path] = part
            self._find_attributes(path, part)

    def generators(self) -> Snapshot:
        """Return the states of the generators alone, global ones included. These states compare with `==`."""
        return host_state() | self.own_generators()

    def own(self) -> Snapshot:
        """Return every state but those of the global generators."""
        states = {path: copy.deepcopy(part.state_dict()) for path, part in self._stateful_parts.items()}
        return states | self.counters() | self.own_generators()

    def counters(self) -> Snapshot:
        return {path: getattr(part, name) for path, (part, name) in self._counters.items()}

    def own_generators(self) -> Snapshot:
        return {path: _generator_state(generator) for path, generator in self._generators.items()}

    def snapshot(self) -> Snapshot:
        """Return every state."""
        return host_state() | self.own()

    def restore(self, snapshot: Mapping[str, Any], *, only_changed: bool = False) -> None:
        """Set whatever `snapshot` names.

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
        for path, generator in self._generators.items():
            if path in snapshot:
                _set_generator_state(generator, snapshot[path])
        global_states = {name: snapshot[name] for name in _GLOBAL_GENERATORS if name in snapshot}
        if global_states:
            set_host_state(host_state() | global_states)

    def _find_attributes(self, path: str, part: Any) -> None:
        for name, value in getattr(part, "__dict__", {}).items():
            if isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom):
                self._generators[f"{path}.{name}"] = value
            elif name in _COUNTER_NAMES and type(value) is int:
                self._counters[f"{path}.{name}"] = (part, name)


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # Arrays inside have no truth value.
        return pickle.dumps(one) == pickle.dumps(other)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return pack_arrays(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pack_arrays(generator.get_state(legacy=False))
    version, words, gauss = generator.getstate()
    return {"version": version, "words": np.array(words, dtype="<u4").tobytes(), "gauss": gauss}


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(from_bytes(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = unpack_arrays(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(unpack_arrays(state))
    else:
        words = tuple(np.frombuffer(state["words"], dtype="<u4").tolist())
        generator.setstate((state["version"], words, state["gauss"]))
