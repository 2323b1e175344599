"""The private parts of torch that saving and restoring state relies on."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def replace_own_tensors(module: nn.Module, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    """Give the module other parameters and buffers, without running its `__setattr__` or any registration hook."""
    vars(module).update(_parameters=parameters, _buffers=buffers)


def module_version(module: nn.Module) -> int:
    return module._version


def versions_of(state_dict: object) -> Any:
    """Return the versions of the modules that a `state_dict` came from, or `None` if it has none."""
    return getattr(state_dict, "_metadata", None)


def set_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def saves_in_its_own_way(module: nn.Module) -> bool:
    """Tell whether this one module has hooks for `state_dict`, or has had a method for it replaced."""
    attributes = module.__dict__
    if attributes["_state_dict_hooks"] or attributes.get("_state_dict_pre_hooks"):
        return True
    return "state_dict" in attributes or "_save_to_state_dict" in attributes


def overrides_saving(module_class: type) -> bool:
    return _overrides(module_class, ("state_dict", "_save_to_state_dict", "get_extra_state"))


def loads_in_its_own_way(module: nn.Module) -> bool:
    """Tell whether loading this one module is anything more than a copy into each of its tensors."""
    if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks or module._state_dict_hooks:
        return True
    methods = ("load_state_dict", "_load_from_state_dict", "state_dict", "_save_to_state_dict", "set_extra_state")
    return _overrides(type(module), methods)


def _overrides(module_class: type, methods: tuple[str, ...]) -> bool:
    return any(getattr(module_class, name) is not getattr(nn.Module, name) for name in methods)


def load_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks as they were registered, without the wrapper that torch puts around them."""
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


def load_post_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the module's own table of hooks, so that a change to it takes effect."""
    return module._load_state_dict_post_hooks


def change_count(tensor: torch.Tensor) -> int:
    """Return how many times the tensor has been changed in place."""
    return tensor._version


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Tell whether a hook can be registered. It cannot on a subclass that skips `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def ddp_has_communication_hooks(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)


def ddp_has_rebuilt_buckets(ddp: Any) -> bool:
    return ddp._has_rebuilt_buckets


def ddp_rebuild_buckets(ddp: Any) -> None:
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()


def ddp_parameters_in_bucket_order(ddp: Any) -> list[torch.Tensor]:
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [parameter for bucket in buckets for parameter in bucket.parameters()]
