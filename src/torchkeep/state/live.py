"""Finding one's way among the user's live objects."""

import argparse
import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchkeep.errors import UnsupportedError, UsageError
from torchkeep.state import generators, instances
from torchkeep.state.outline import Outline
from torchkeep.state.selections import Attributes, PerRank, Subset
from torchkeep.state.wrappers import unwrap
from torchkeep.tensors import raw, shards
from torchkeep.tree import child

_NEVER_STATEFUL = frozenset({int, float, str, bool, bytes, type(None), list, tuple, dict, torch.Tensor, np.ndarray})


def kind_of(value: object) -> str | None:
    """How it is saved, if it is one of the things that hold state."""
    if type(value) in _NEVER_STATEFUL or isinstance(value, type):
        return None
    if isinstance(value, nn.Module | Subset):
        return "module"
    if isinstance(value, Optimizer):
        return "optimizer"
    if isinstance(value, generators.Generator):
        return "generator"
    # Some config mappings invent any attribute that is asked of them.
    owner = type(value) if isinstance(value, Mapping) else value
    if callable(getattr(owner, "state_dict", None)) and callable(getattr(owner, "load_state_dict", None)):
        return "object"
    return None


def children(value: Any) -> dict[Any, Any]:
    """What a container holds, under the keys that it is saved with."""
    if isinstance(value, Attributes):
        return value.present()
    if isinstance(value, dict):
        return value
    if instances.kind_of(value) not in (None, "enum"):
        value = instances.contents(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple | deque) else value if type(value) is dict else {}


def entries_of(state: object) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise UsageError(
            f'The state maps names to objects, as in {{"model": model}}; got a {type(state).__name__} instead.'
        )
    for name in state:
        if not isinstance(name, str) or not name:
            raise UsageError(f"The names of the state's entries must be text, and {name!r:.40} is not.")
    bare = {name: value.value if isinstance(value, PerRank) else value for name, value in state.items()}
    entries = {name: value for name, value in bare.items() if value is not None}
    if not entries:
        raise UnsupportedError("The state is empty, so there is nothing to save. Give it the model, at least.")
    return entries


def per_rank_names(state: Any) -> set[str]:
    return {name for name, value in state.items() if isinstance(value, PerRank)}


def refuse_unless_mutable(name: str, value: object) -> None:
    mutable = (dict, list, set, deque, torch.Tensor, np.ndarray, argparse.Namespace, SimpleNamespace)
    if not (kind_of(value) or isinstance(value, mutable) or dataclasses.is_dataclass(type(value))):
        raise UnsupportedError(
            f"The entry {name!r}, of type {type(value).__name__}, cannot be restored in place. Keep a plain value in a "
            f"dict, as in progress = {{{name!r}: ...}}, and list the dict; for an object, use torchkeep.attributes()."
        )


def walk(entries: Mapping[str, Any], *, into_objects: bool = False) -> Iterator[tuple[str, Any]]:
    """The stateful objects and the tensors in the state, with their paths, in an order that only names decide."""
    seen: dict[int, object] = {}

    def visit(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = kind_of(value)
        if kind or isinstance(value, torch.Tensor):
            yield path, value
        if id(value) in seen or (
            kind and not isinstance(value, Attributes) and not (into_objects and kind == "object")
        ):
            return
        seen[id(value)] = value
        inside = children(value.state_dict() if kind and not isinstance(value, Attributes) else value)
        for key, item in inside.items():
            if not isinstance(item, int | float | str | bytes | np.ndarray | None):
                yield from visit(child(path, key), item)

    for name in sorted(entries):
        yield from visit(name, entries[name])


def holds_state(value: object) -> bool:
    """Whether it is, or contains, something that the script builds and a checkpoint only fills."""
    return not isinstance(value, int | float | str | np.ndarray | None) and any(
        isinstance(found, nn.Parameter) or kind_of(found) in ("module", "optimizer", "object")
        for _, found in walk({"": value})
    )


def expected_size(entries: Mapping[str, Any]) -> int:
    """About how many bytes this rank holds of the state, once its optimizers have taken a step."""
    sizes: dict[object, int] = {}
    for _, value in walk(entries):
        kind = kind_of(value)
        if kind == "optimizer":
            for group in value.param_groups:
                moments = 2 if "betas" in group else int(bool(group.get("momentum"))) + ("alpha" in group)
                sizes |= {(id(value), id(p)): moments * _size(p) for p in group["params"] if p.requires_grad}
        elif isinstance(value, Subset):
            sizes |= {id(p): _size(p) for name, p in Outline(value.module).parameters.items() if name in value.names}
        elif kind in ("module", None):
            sizes |= {id(t): _size(t) for t in ((*value.parameters(), *value.buffers()) if kind else (value,))}
    return sum(sizes.values())


def _size(tensor: torch.Tensor) -> int:
    return shards.local(tensor).nbytes if raw.can_fill(tensor) else 0


def kept_equal(entries: Mapping[str, Any]) -> set[int]:
    """The addresses of the tensors that DDP keeps the same on all ranks: parameters, and their optimizers' state."""
    held = [value for _, value in walk(entries)]
    modules = [inner for value in held if isinstance(value, nn.Module) for inner in value.modules()]
    parameters = {
        parameter
        for ddp in modules
        if isinstance(ddp, nn.parallel.DistributedDataParallel)
        for name, parameter in ddp.module.named_parameters()
        if name not in ddp.parameters_to_ignore
    }
    states = [s for value in held if isinstance(value, Optimizer) for p, s in value.state.items() if p in parameters]
    tensors = [*parameters, *(item for state in states for item in children(state).values())]
    return {tensor.data_ptr() for tensor in tensors if raw.can_fill(tensor)}


class ParameterNames:
    """What the state calls each parameter, which is how an optimizer's state finds its way back."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries
        self._outlines: dict[int, Outline] = {}

    def outline(self, value: nn.Module | Subset) -> Outline:
        module = module_of(value)
        if id(module) not in self._outlines:
            self._outlines[id(module)] = Outline(module)
        return self._outlines[id(module)]

    def of(self, parameter: torch.Tensor) -> list[str]:
        """All its names, the one to save it under first. None, if only the optimizer holds it."""
        if names := self._by_object.get(id(parameter)):
            return names
        return [] if nn.parameter.is_lazy(parameter) else self._by_memory.get(raw.identity(parameter), [])

    @cached_property
    def _by_object(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for name, tensor in self._named(into_objects=False):
            names.setdefault(id(tensor), []).append(name)
        return names

    @cached_property
    def _by_memory(self) -> dict[object, list[str]]:
        """An object that is no module shows its parameters only as the detached tensors of its `state_dict`."""
        names: dict[object, list[str]] = {}
        for name, tensor in self._named(into_objects=True):
            if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
                names.setdefault(raw.identity(tensor), []).append(name)
        return names

    def _named(self, *, into_objects: bool) -> Iterator[tuple[str, torch.Tensor]]:
        for path, value in walk(self._entries, into_objects=into_objects):
            if isinstance(value, torch.Tensor):
                yield path, value
            elif kind_of(value) == "module":
                for name, parameter in self.outline(value).parameters.items():
                    yield f"{path}.{name}", parameter


def module_of(value: nn.Module | Subset) -> nn.Module:
    return value.module if isinstance(value, Subset) else unwrap(value)
