"""Seeing through what wraps a module or an optimizer, so that wrappers leave no trace in what is stored.

A module's wrapper is known by its class, so a real child that is called "module" keeps its name. An optimizer may hold
others that have state of their own, and references into any of them are kept good across a load.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.state.libraries import package_name
from torchkeep.tensors import shards
from torchkeep.tree import child, dotted

WRAPPERS = frozenset({"module", "_orig_mod", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""The segments that wrappers add to names. This is for files, in which a wrapper's class cannot be seen."""

FIRST_VERSION = {"version": 1}
"""The version of a module for which none is stored."""

# The classes are named rather than imported: some belong to other packages, and the rest are slow to import.
_WRAPPED_CHILD = {
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
    ("torch", "ActivationWrapper"): "_checkpoint_wrapped_module",
    ("lightning", "_FabricModule"): "_forward_module",
    ("lightning_fabric", "_FabricModule"): "_forward_module",
    ("deepspeed", "DeepSpeedEngine"): "module",
}


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside any wrappers at the top."""
    while child_name := _wrapped_child(module):
        inner = _child(module, child_name)
        if inner is None:
            break
        module = inner
    return module


def name_cleaner(root: nn.Module) -> Callable[[str], str]:
    """Return a function from the name of anything under `root` to that name without wrappers."""
    if not any(_wrapped_child(module) for module in root.modules()):
        return lambda name: name

    def clean(name: str) -> str:
        kept = []
        module: nn.Module | None = root
        for segment in name.split("."):
            # Some wrappers leave their segment out of `state_dict` themselves.
            child_name = _wrapped_child(module)
            while child_name is not None and child_name != segment:
                module = _child(module, child_name)
                child_name = _wrapped_child(module)
            if child_name is None:
                kept.append(segment)
            module = _child(module, segment)
        return ".".join(kept)

    return clean


def name_restorer(root: nn.Module) -> Callable[[str], str]:
    """Return a function from a name without wrappers to the name that `root.load_state_dict` expects."""

    def restore(name: str) -> str:
        segments = []
        module: nn.Module | None = root
        for segment in name.split("."):
            child_name = _wrapped_child(module)
            while module is not None and child_name is not None:
                if not torch_private.load_pre_hooks(module):  # with a hook, the wrapper puts its segment back itself
                    segments.append(child_name)
                module = _child(module, child_name)
                child_name = _wrapped_child(module)
            segments.append(segment)
            module = _child(module, segment)
        return ".".join(segments)

    return restore


def _child(module: nn.Module | None, name: str) -> nn.Module | None:
    if module is None:
        return None
    return torch_private.own_children(module).get(name)


def _wrapped_child(module: nn.Module | None) -> str | None:
    """Return the name of the child that the module wraps, or `None` if it is no wrapper."""
    module_class: type = type(module)
    return _wrapped_child_of_class(module_class)


@lru_cache(maxsize=64)  # bounded, as a parametrised module has a class of its own, which keeps the module alive
def _wrapped_child_of_class(module_class: type) -> str | None:
    for base in module_class.__mro__:
        package = package_name(base.__module__)
        if (package, base.__name__) in _WRAPPED_CHILD:
            return _WRAPPED_CHILD[package, base.__name__]
    return None


class _ClassTraits(NamedTuple):
    wrapped_child: str | None
    overrides_saving: bool
    is_fsdp: bool


class BufferSlot(NamedTuple):
    """The place of a buffer in the module that owns it. It may hold `None`."""

    owner: nn.Module
    name: str
    is_persistent: bool

    def get(self) -> torch.Tensor | None:
        return getattr(self.owner, self.name, None)

    def set(self, value: torch.Tensor | None) -> None:
        if hasattr(self.owner, self.name):
            setattr(self.owner, self.name, value)
        else:
            self.owner.register_buffer(self.name, value, persistent=self.is_persistent)


class ModuleContents:
    """A model's parameters and state, under names without wrappers. A tied parameter has each of its names.

    They are collected in one pass over the model, where torch's own methods would make several for each save.

    Args:
        with_state: Whether the state will be asked for. Without it the pass is quicker, and `state_dict` stands in.
    """

    def __init__(self, root: nn.Module, *, with_state: bool = True) -> None:
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, BufferSlot] = {}
        """All buffers, also those that `state_dict` leaves out."""
        self.modules: dict[str, nn.Module] = {}
        """By the prefix of their names, which is empty or ends in a dot."""
        self._root = root
        self._state: dict[str, Any] = {}
        self._versions: dict[str, Any] = {}
        self._has_wrappers = False
        self._needs_state_dict = not with_state
        self._traits: dict[type, _ClassTraits] = {}
        self._visit(root, "")

    def slot_for(self, name: str, is_persistent: bool) -> BufferSlot | None:
        """Return the place of a buffer, also of one that its module registers only when it first needs it."""
        if name in self.buffers:
            return self.buffers[name]
        prefix, dot, own_name = name.rpartition(".")
        owner = self.modules.get(prefix + dot)
        if owner is None or hasattr(owner, own_name):
            return None
        return BufferSlot(owner, own_name, is_persistent)

    def state_and_versions(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what `state_dict` gives, and the versions of the modules that are past their first."""
        if not self._needs_state_dict:
            return self._state, self._versions
        clean = self.name_cleaner()
        state_dict = self._root.state_dict()
        versions = torch_private.versions_of(state_dict) or {}
        return (
            {clean(name): item for name, item in state_dict.items()},
            {clean(name): dict(version) for name, version in versions.items() if version != FIRST_VERSION},
        )

    def name_cleaner(self) -> Callable[[str], str]:
        """Return `name_cleaner(root)`, without another pass over a model that has no wrappers."""
        if self._has_wrappers:
            return name_cleaner(self._root)
        return lambda name: name

    def plain_state(self) -> dict[str, torch.Tensor] | None:
        """Return the tensors themselves if `state_dict` would only detach them, which takes longer than this."""
        if self._needs_state_dict or not set(map(type, self._state.values())).issubset(shards.PLAIN_CLASSES):
            return None
        return dict(self._state)

    def _visit(self, module: nn.Module, prefix: str) -> None:
        traits = self._traits.get(type(module)) or self._learn_traits(type(module))
        if traits.is_fsdp:
            shards.reshard_module(module)
        self.modules[prefix] = module  # a wrapper is replaced by what it wraps, which is visited next
        if not self._needs_state_dict:
            self._needs_state_dict = traits.overrides_saving or torch_private.saves_in_its_own_way(module)
            version = torch_private.module_version(module)
            if version != 1:
                self._versions[prefix[:-1]] = {"version": version}
        for name, parameter in torch_private.own_parameters(module).items():
            if parameter is not None:
                path = prefix + name
                self.parameters[path] = self._state[path] = parameter
        for name, buffer in torch_private.own_buffers(module).items():
            is_persistent = name not in torch_private.non_persistent_buffer_names(module)
            self.buffers[prefix + name] = BufferSlot(module, name, is_persistent)
            if buffer is not None and is_persistent:
                self._state[prefix + name] = buffer
        for name, layer in torch_private.own_children(module).items():
            if layer is None:
                continue
            if name == traits.wrapped_child:
                self._has_wrappers = True
                self._visit(layer, prefix)
            else:
                self._visit(layer, f"{prefix}{name}.")

    def _learn_traits(self, module_class: type) -> _ClassTraits:
        self._traits[module_class] = _ClassTraits(
            wrapped_child=_wrapped_child_of_class(module_class),
            overrides_saving=torch_private.overrides_saving(module_class),
            is_fsdp=any(base.__module__.startswith("torch.distributed.fsdp") for base in module_class.__mro__),
        )
        return self._traits[module_class]


def innermost(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that does the work. Accelerate, Lightning and Lookahead-like optimizers wrap it."""
    while True:
        inner = getattr(optimizer, "optimizer", None)
        if not isinstance(inner, Optimizer) or inner is optimizer:
            return optimizer
        optimizer = inner


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that holds this rank's state.

    That is the innermost one, except for a `ZeroRedundancyOptimizer`, which keeps a plain optimizer on each rank.
    """
    inner: Any = innermost(optimizer)
    if hasattr(inner, "consolidate_state_dict") and hasattr(inner, "optim"):
        return inner.optim
    return inner


def held_elsewhere(optimizer: Optimizer) -> set[torch.Tensor]:
    """Return the parameters whose state a `ZeroRedundancyOptimizer` keeps on other ranks."""
    inner, local = innermost(optimizer), local_optimizer(optimizer)
    if local is inner:
        return set()
    return set(optimized_parameters(inner)) - set(optimized_parameters(local))


def optimized_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizers_in(holder: object) -> dict[str, Optimizer]:
    """Return the optimizers that an object has as attributes, or in a list or dict that is one, by their paths."""
    found: dict[str, Optimizer] = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        members = {name: value}
        if type(value) in (list, tuple):
            members = {child(name, index): item for index, item in enumerate(value) if isinstance(item, Optimizer)}
        elif type(value) is dict:
            members = {child(name, key): item for key, item in value.items() if isinstance(key, str | int)}
        found |= {path: item for path, item in members.items() if isinstance(item, Optimizer)}
    return found


def with_own_state(optimizer: Optimizer) -> dict[str, Optimizer]:
    """Return the optimizers inside this one whose state is not this one's, as that of SAM's base optimizer is not.

    A wrapper, such as Accelerate's, has the state of what it wraps. The search goes on through it.
    """
    found = {}
    seen = {id(optimizer)}
    if local_optimizer(optimizer) is not innermost(optimizer):  # ZeRO's local optimizer is stored in its place
        seen.add(id(local_optimizer(optimizer)))
    waiting = [("", optimizer)]
    while waiting:
        prefix, holder = waiting.pop()
        for name, inner in optimizers_in(holder).items():
            if id(inner) in seen:
                continue
            seen.add(id(inner))
            if getattr(inner, "state", None) is getattr(optimizer, "state", None):
                waiting.append((dotted(prefix, name), inner))
            else:
                found[dotted(prefix, name)] = inner
    return found


@contextmanager
def references_kept(holder: object) -> Iterator[None]:
    """Make a load of an optimizer, or of what holds one, leave its values in the objects that were there before.

    `load_state_dict` makes a new list of groups, new groups, new tensors for their settings and a new dict of state.
    A script or a wrapper that has kept one of the old ones would go on setting a rate that nothing reads.
    """
    family = _family_of(holder)
    before = [_Containers(member) for member in family if {"param_groups", "state"} & vars(member).keys()]
    yield
    old_of_new: dict[int, Any] = {}
    for containers in before:
        containers.refill(old_of_new)
    for member in family:
        attributes = vars(member)
        attributes.update(
            {name: old_of_new[id(value)] for name, value in attributes.items() if id(value) in old_of_new}
        )


def _family_of(holder: object) -> list[Any]:
    """Return the object and all optimizers under it, or nothing if there is no optimizer among them."""
    family = [holder]
    for member in family:
        for inner in optimizers_in(member).values():
            if not any(inner is known for known in family):
                family.append(inner)
    if len(family) == 1 and not isinstance(holder, Optimizer):
        return []
    return family


class _Containers:
    """The containers that one optimizer has before a load."""

    def __init__(self, optimizer: Any) -> None:
        self._attributes = vars(optimizer)
        self._state = self._attributes.get("state")
        self._group_list: Any = self._attributes.get("param_groups")
        self._groups: list[dict[str, Any]] = []
        if isinstance(self._group_list, list) and all(type(group) is dict for group in self._group_list):
            self._groups = list(self._group_list)

    def refill(self, old_of_new: dict[int, Any]) -> None:
        """Move what was loaded into the old containers, and note the old one for the id of each new one."""
        state = self._attributes.get("state")
        if isinstance(state, dict) and isinstance(self._state, dict) and state is not self._state:
            self._state.clear()
            self._state.update(state)
            old_of_new[id(state)] = self._state

        groups = self._attributes.get("param_groups")
        if not isinstance(groups, list) or not self._groups or len(groups) != len(self._groups):
            return
        if all(new is old for new, old in zip(groups, self._groups, strict=True)):
            return  # the load did not replace them
        refilled: set[int] = set()
        for old, new in zip(self._groups, groups, strict=True):
            settings = {key: _in_old_tensors(value, old.get(key), refilled) for key, value in new.items()}
            old.clear()
            old.update(settings)
        self._group_list[:] = self._groups
        old_of_new[id(groups)] = self._group_list


def _in_old_tensors(new: Any, old: Any, refilled: set[int]) -> Any:
    """Return a setting's new value, in the old tensor if that fits. `refilled` has the ids of those that are taken."""
    if type(new) is tuple and type(old) is tuple and len(new) == len(old):  # betas
        return tuple(_in_old_tensors(item, old_item, refilled) for item, old_item in zip(new, old, strict=True))
    if not (isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor)):
        return new
    if (new.shape, new.dtype) != (old.shape, old.dtype) or old.grad_fn is not None:
        return new
    if id(old) in refilled and not torch.equal(old, new.to(old.device)):  # groups that shared it no longer do
        return new
    refilled.add(id(old))
    return old.copy_(new)
