"""What a loader's output depends on: the global generators, and the state its parts keep to themselves."""

import copy
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchkeep.state.randomness import from_bytes, host_state, pack_arrays, set_host_state, to_bytes, unpack_arrays

Snapshot = dict[str, Any]
"""States by name: "python", "numpy", "torch", and paths such as "sampler.generator"."""

_GLOBAL = ("python", "numpy", "torch")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LINKS = ("sampler", "batch_sampler", "samplers", "dataset", "datasets", "transform", "transforms")
_COUNTERS = ("epoch", "iteration")


def parts(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each root and the samplers, datasets and transforms inside it, once, under its path."""
    seen: set[int] = set()
    queue = list(roots.items())
    for path, part in queue:
        if not hasattr(part, "__dict__") or id(part) in seen:
            continue
        seen.add(id(part))
        yield path, part
        for link in _LINKS:
            inner = vars(part).get(link)
            if link.endswith("s") and isinstance(inner, list | tuple):
                queue.extend((f"{path}.{link}.{i}", item) for i, item in enumerate(inner))
            elif inner is not None:
                queue.append((f"{path}.{link}", inner))


def has_state(part: Any) -> bool:
    # A module's state is weights, which belong in the run's state and not in every batch.
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict") and not isinstance(part, torch.nn.Module)


class Sources:
    """The global generators, and the `state_dict`s, generators and epoch counters found from `roots`.

    Of `holders`, only the attributes count: a loader's `state_dict` describes an iterator that is not used here.
    """

    def __init__(self, roots: Mapping[str, Any], holders: Mapping[str, Any] | None = None) -> None:
        self._stateful: dict[str, Any] = {}
        self._generators: dict[str, Any] = {}
        self._counters: dict[str, Any] = {}
        for path, holder in (holders or {}).items():
            self._scan(path, holder)
        for path, part in parts(roots):
            if has_state(part):
                self._stateful[path] = part
            self._scan(path, part)

    def _scan(self, path: str, part: Any) -> None:
        for name, value in getattr(part, "__dict__", {}).items():
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
                self._generators[f"{path}.{name}"] = value
            elif name in _COUNTERS and type(value) is int:
                self._counters[f"{path}.{name}"] = part

    def generators(self) -> Snapshot:
        """The generators alone, global ones included. These states compare with `==`."""
        return host_state() | self._own_generators()

    def own(self) -> Snapshot:
        """Everything but the global generators."""
        counters = {path: getattr(part, path.rpartition(".")[2]) for path, part in self._counters.items()}
        states = {path: copy.deepcopy(part.state_dict()) for path, part in self._stateful.items()}
        return states | counters | self._own_generators()

    def snapshot(self) -> Snapshot:
        return host_state() | self.own()

    def restore(self, snapshot: Mapping[str, Any], *, only_changed: bool = False) -> None:
        """Set whatever `snapshot` names.

        Some objects keep a loaded state for their next `__iter__`. `only_changed` spares those that are already right.
        """
        for path, part in _named(self._stateful, snapshot):
            if not (only_changed and _same(part.state_dict(), snapshot[path])):
                part.load_state_dict(copy.deepcopy(snapshot[path]))
        for path, part in _named(self._counters, snapshot):
            setattr(part, path.rpartition(".")[2], snapshot[path])
        for path, generator in _named(self._generators, snapshot):
            _set_state(generator, snapshot[path])
        if wanted := {name: snapshot[name] for name in _GLOBAL if name in snapshot}:
            set_host_state(host_state() | wanted)

    def _own_generators(self) -> Snapshot:
        return {path: _state_of(generator) for path, generator in self._generators.items()}


def _named(found: Mapping[str, Any], snapshot: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    return ((path, part) for path, part in found.items() if path in snapshot)


def _same(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # Arrays inside have no truth value.
        return pickle.dumps(one) == pickle.dumps(other)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state())
    if isinstance(generator, np.random.Generator):
        return pack_arrays(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pack_arrays(generator.get_state(legacy=False))
    version, words, gauss = generator.getstate()
    return {"version": version, "words": np.array(words, dtype="<u4").tobytes(), "gauss": gauss}


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(from_bytes(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = unpack_arrays(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(unpack_arrays(state))
    else:
        words = tuple(np.frombuffer(state["words"], dtype="<u4").tolist())
        generator.setstate((state["version"], words, state["gauss"]))
