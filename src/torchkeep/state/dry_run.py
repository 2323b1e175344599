"""Asking a module's own load code what it would accept, without changing the module.

Hooks rename old keys, supply absent ones and resize buffers, so names and shapes alone cannot tell what fits.

A hook can reach the real module through a closure, a `partial` or a bound method, so a copy of the module would not
protect it. The load therefore runs on the real one, with two guards. `_UndoLog` puts back every attribute and container
afterwards, and `_StandIns` keeps every torch operation away from the real tensors.
"""

import re
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchkeep import torch_private
from torchkeep.state.libraries import package_name
from torchkeep.tensors import raw, shards
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Flattened

# Objects of these packages, such as queues, loggers and a Checkpointer, may be in use by other threads.
_NOT_UNDONE = {*sys.stdlib_module_names, "torchkeep"} - {"argparse", "types", "collections", "__main__"}


class DryRunResult(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]


def dry_run(module: nn.Module, saved: Mapping[str, Any], versions: Mapping[str, Any]) -> DryRunResult | None:
    """Load tensors that have shapes but no values, and undo it. Return `None` if the load code cannot run on those."""
    misshapen: list[str] = []
    # An error about shapes hides the missing and unexpected names, so a second load leaves those tensors out.
    for _ in range(2):
        state = {name: _without_values(value) for name, value in saved.items() if name not in misshapen}
        with _guarded(module):
            try:
                missing, unexpected = module.load_state_dict(with_versions(state, versions), strict=False)
                return DryRunResult([name for name in missing if name not in misshapen], list(unexpected), misshapen)
            except Exception as error:
                misshapen = re.findall(r"size mismatch for (.+?): copying", str(error))
        if not misshapen:
            break
    return None


def with_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state as `state_dict` would: with each module's version, which its load code may consult."""
    state_dict = OrderedDict(state)
    torch_private.set_versions(state_dict, {name: dict(version) for name, version in versions.items()})
    return state_dict


@contextmanager
def _guarded(root: nn.Module) -> Iterator[None]:
    """Give the model tensors without values, and at the end make it exactly what it was."""
    undo_log = _UndoLog(root)
    stand_ins = _StandIns(undo_log.tensors)
    try:
        for module in list(root.modules()):
            parameters = torch_private.own_parameters(module)
            buffers = torch_private.own_buffers(module)
            torch_private.replace_own_tensors(module, stand_ins.emptied(parameters), stand_ins.emptied(buffers))
            vars(module)["set_extra_state"] = lambda state: None  # the saved state has not been read yet
            post_hooks = torch_private.load_post_hooks(module)
            for key, hook in list(post_hooks.items()):
                post_hooks[key] = partial(_try_post_hook, hook)
        with warnings.catch_warnings(), torch.random.fork_rng([]), stand_ins:
            warnings.simplefilter("ignore")
            yield
    finally:
        undo_log.undo()


def _try_post_hook(hook: Callable[..., Any], *args: Any) -> None:
    """Run a post-hook for the names that it may excuse. If it needs real values, the names still stand."""
    # FSDP's hooks excuse no name, and would take a stand-in for the parameter that they are to shard.
    if not str(getattr(hook, "__module__", "")).startswith("torch.distributed."):
        with suppress(Exception):
            hook(*args)


def _without_values(value: Any) -> Any:
    if nn.parameter.is_lazy(value):
        lazy_class: Any = type(value)
        return lazy_class(device="meta")
    if not isinstance(value, torch.Tensor | LazyTensor | Flattened):
        return value
    tensor = torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, nn.Parameter):
        return nn.Parameter(tensor, requires_grad=False)
    return tensor


class _StandIns(TorchFunctionMode):
    """Replaces a real tensor, or a view of one, in every torch operation of this thread.

    A parameter or buffer is replaced by a tensor without values, and any other tensor by a copy made on first use.
    """

    def __init__(self, real_tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._real = {id(tensor): tensor for tensor in real_tensors}
        self._real_addresses = set(map(_storage_address, real_tensors)) - {0}
        self._stand_ins: dict[int, torch.Tensor] = {}

    def emptied(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Return stand-ins without values for a module's parameters or buffers. Tied ones stay tied."""
        return {
            name: self._stand_ins.setdefault(id(tensor), _without_values(tensor)) for name, tensor in tensors.items()
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: self._replaced(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._replaced, args), **keywords)

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._stand_ins:
            if id(value) not in self._real and _storage_address(value) not in self._real_addresses:
                return value
            self._real[id(value)] = value  # keeps its id from being reused
            if isinstance(value, nn.Parameter) or nn.parameter.is_lazy(value):
                self._stand_ins[id(value)] = _without_values(value)
            else:
                self._stand_ins[id(value)] = value.detach().clone()
        return self._stand_ins[id(value)]


def _storage_address(tensor: torch.Tensor) -> int:
    """Return where the tensor's memory begins, or 0 if it has no plain memory."""
    if not raw.can_fill(tensor):
        return 0
    return shards.local(tensor).untyped_storage().data_ptr()


class _UndoLog:
    """Remembers what a model and its load hooks hold, so that changes to it can be undone.

    It covers modules, containers and arrays at any depth, and the attributes of an object that a module or a hook
    refers to. It does not go on to the objects that such an object holds, which could be the whole program.
    """

    def __init__(self, root: nn.Module) -> None:
        self.tensors: list[torch.Tensor] = []
        """The tensors that it came across. It cannot undo a change to their values."""
        self._steps: list[Callable[[], None]] = []
        self._seen: dict[int, object] = {}
        # The values to look at: those that modules and hooks refer to, and then those that other objects hold.
        self._near: list[Any] = [root]
        self._far: list[Any] = []
        while self._near or self._far:
            if self._near:
                self._remember(self._near.pop(), self._near)
            else:
                self._remember(self._far.pop(), self._far)

    def undo(self) -> None:
        for step in self._steps:
            step()

    def _remember(self, value: Any, waiting: list[Any]) -> None:
        """Log one value, and queue what it holds. `waiting` is the list that it came from."""
        value_class = type(value)  # not `isinstance`, which would make a proxy fetch its object
        if value_class in (int, float, str, bool) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if issubclass(value_class, torch.Tensor):
            self.tensors.append(value)
        elif issubclass(value_class, nn.Module):
            self._steps.append(partial(_undo_class, value, value_class))
            self._near.append(vars(value))
            for hook in (*torch_private.load_pre_hooks(value), *torch_private.load_post_hooks(value).values()):
                self._near += _held_by_hook(hook)
        elif issubclass(value_class, dict):
            self._steps.append(partial(_undo_dict, value, list(value.items())))
            waiting += value.values()
        elif issubclass(value_class, list | set | deque):
            self._steps.append(partial(_undo_collection, value, list(value)))
            waiting += value
        elif issubclass(value_class, tuple):
            waiting += value
        elif value_class is np.ndarray and value.flags.writeable:
            self._steps.append(partial(np.copyto, value, value.copy()))
        elif value_class is CellType:
            with suppress(ValueError):  # the variable has no value yet
                self._steps.append(partial(setattr, value, "cell_contents", value.cell_contents))
                waiting.append(value.cell_contents)
        elif waiting is self._near and _is_undone(value_class):
            self._far.append(getattr(value, "__dict__", None))


def _is_undone(value_class: type) -> bool:
    package = package_name(value_class.__module__)
    return package not in _NOT_UNDONE and not issubclass(value_class, type | type(sys))


def _held_by_hook(hook: Any) -> list[Any]:
    """Return the objects that a hook has in hand, other than its arguments."""
    if isinstance(hook, partial):
        return [hook.args, hook.keywords, *_held_by_hook(hook.func)]
    if isinstance(hook, MethodType):
        return [hook.__self__, *_held_by_hook(hook.__func__)]
    if isinstance(hook, FunctionType):
        used_globals = [hook.__globals__[name] for name in hook.__code__.co_names if name in hook.__globals__]
        return [hook.__closure__, hook.__defaults__, hook.__kwdefaults__, *used_globals]
    return [hook]


def _undo_class(module: nn.Module, module_class: type) -> None:
    if type(module) is not module_class:
        object.__setattr__(module, "__class__", module_class)


def _undo_dict(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    has_same_keys = _are_same_objects(mapping, [key for key, _ in items])
    if has_same_keys and _are_same_objects(mapping.values(), [item for _, item in items]):
        return
    if not has_same_keys:
        mapping.clear()
    for key, item in items:
        mapping[key] = item


def _undo_collection(collection: Any, items: list[Any]) -> None:
    if _are_same_objects(collection, items):
        return
    collection.clear()
    if isinstance(collection, set):
        collection.update(items)
    else:
        collection.extend(items)


def _are_same_objects(current: Iterable[Any], earlier: list[Any]) -> bool:
    return list(map(id, current)) == list(map(id, earlier))
