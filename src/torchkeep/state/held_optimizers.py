"""Optimizers that another object holds, and keeping references into an optimizer good across a load."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from torchkeep.state.wrappers import innermost, local_optimizer
from torchkeep.tree import child, dotted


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
