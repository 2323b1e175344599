"""Asking a module's own load code what it would accept, without changing the module."""

import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import _WrappedHook

from torchkeep.tensors.lazy import LazyTensor


class Verdict(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]


def has_load_code(root: nn.Module) -> bool:
    """Whether loading is anything more than a copy into each tensor."""
    return any(
        module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
        or module._state_dict_hooks
        or any(getattr(type(module), method) is not getattr(nn.Module, method) for method in _LOAD_METHODS)
        for module in root.modules()
    )


_LOAD_METHODS = ("load_state_dict", "_load_from_state_dict", "state_dict", "_save_to_state_dict", "set_extra_state")


def rehearse(module: nn.Module, saved: Mapping[str, Any], versions: Mapping[str, Any]) -> Verdict | None:
    """Hooks rename old keys, supply absent ones and resize buffers, so names and shapes alone cannot tell what fits.

    This loads empty tensors into an empty twin. `None` if the load code cannot run on those.
    """
    given = {name: _empty(value) for name, value in saved.items()}
    misshapen: list[str] = []
    for _ in range(2):
        state = with_versions({name: value for name, value in given.items() if name not in misshapen}, versions)
        try:
            with warnings.catch_warnings(), torch.random.fork_rng([]):
                warnings.simplefilter("ignore")
                missing, unexpected = _twin(module).load_state_dict(state, strict=False)
            return Verdict([name for name in missing if name not in misshapen], list(unexpected), misshapen)
        except Exception as error:
            misshapen = re.findall(r"size mismatch for (.+?): copying", str(error))
    return None


def with_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    """As `state_dict` returns it: with each module's version, which its load code may consult."""
    tagged = OrderedDict(state)
    tagged._metadata = {name: dict(version) for name, version in versions.items()}  # type: ignore[attr-defined]
    return tagged


def _twin(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(
        {name: value.copy() if isinstance(value, dict | list | set) else value for name, value in vars(module).items()}
    )
    twin._parameters = {name: _empty(value) for name, value in module._parameters.items()}
    twin._buffers = {name: _empty(value) for name, value in module._buffers.items()}
    twin._modules = {name: None if child is None else _twin(child) for name, child in module._modules.items()}
    vars(twin)["set_extra_state"] = lambda state: None
    for key, hook in module._load_state_dict_pre_hooks.items():
        code: Any = getattr(hook, "hook", hook)
        if getattr(code, "__self__", None) is module:
            code = code.__func__.__get__(twin)
        if isinstance(hook, _WrappedHook):
            code = _WrappedHook(code, twin if hook.with_module else None)
        twin._load_state_dict_pre_hooks[key] = code
    return twin


def _empty(value: Any) -> Any:
    if nn.parameter.is_lazy(value):
        lazy: Any = type(value)
        return lazy(device="meta")
    if not isinstance(value, torch.Tensor | LazyTensor):
        return value
    tensor = torch.empty(value.shape, dtype=value.dtype, device="meta")
    return nn.Parameter(tensor, requires_grad=False) if isinstance(value, nn.Parameter) else tensor
