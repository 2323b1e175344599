"""Seeing through what wraps a module or an optimizer, so that wrappers leave no trace in what is stored.

A module's wrapper is known by its class, so a real child that is called "module" keeps its name.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.tensors import shards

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
        package = base.__module__.partition(".")[0]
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
    """

    def __init__(self, root: nn.Module) -> None:
        self.parameters: dict[str, nn.Parameter] = {}
        self.buffers: dict[str, BufferSlot] = {}
        """All buffers, also those that `state_dict` leaves out."""
        self.modules: dict[str, nn.Module] = {}
        """By the prefix of their names, which is empty or ends in a dot."""
        self._root = root
        self._state: dict[str, Any] = {}
        self._versions: dict[str, Any] = {}
        self._has_save_code = False
        self._traits: dict[type, _ClassTraits] = {}
        self._visit(root, "")

    def state_and_versions(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what `state_dict` gives, and the versions of the modules that are past their first."""
        if not self._has_save_code:
            return self._state, self._versions
        clean = name_cleaner(self._root)
        state_dict = self._root.state_dict()
        versions = torch_private.versions_of(state_dict) or {}
        return (
            {clean(name): item for name, item in state_dict.items()},
            {clean(name): dict(version) for name, version in versions.items() if version != FIRST_VERSION},
        )

    def _visit(self, module: nn.Module, prefix: str) -> None:
        traits = self._traits.get(type(module)) or self._learn_traits(type(module))
        if traits.is_fsdp:
            shards.reshard_module(module)
        if traits.overrides_saving or torch_private.saves_in_its_own_way(module):
            self._has_save_code = True
        self.modules[prefix] = module  # a wrapper is replaced by what it wraps, which is visited next
        version = torch_private.module_version(module)
        if version != 1:
            self._versions[prefix[:-1]] = {"version": version}
        for name, parameter in torch_private.own_parameters(module).items():
            if parameter is not None:
                self.parameters[prefix + name] = self._state[prefix + name] = parameter
        for name, buffer in torch_private.own_buffers(module).items():
            is_persistent = name not in torch_private.non_persistent_buffer_names(module)
            self.buffers[prefix + name] = BufferSlot(module, name, is_persistent)
            if buffer is not None and is_persistent:
                self._state[prefix + name] = buffer
        for name, child in torch_private.own_children(module).items():
            if child is None:
                continue
            if name == traits.wrapped_child:
                self._visit(child, prefix)
            else:
                self._visit(child, f"{prefix}{name}.")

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
