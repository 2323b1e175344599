"""The watch for state that a resume would lose: an attribute that has changed, and that no entry stores.

An attribute that never changes is configuration, which the script sets up again. One that has changed is judged once:
either something brings it back, or it has no bearing on later steps, or it is reported. Nothing is ever restored on a
guess. All the work is done at a save, so no step pays for it.
"""

import re
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.errors import warn_inexact
from torchkeep.names import listed, matches
from torchkeep.state import live
from torchkeep.state.handlers import handler_for
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.selections import Attributes
from torchkeep.state.unsaved_code import AttributeUse, SavingCode
from torchkeep.state.unsaved_libraries import is_named_as_a_cache
from torchkeep.state.unsaved_marks import PLAIN, attributes_of
from torchkeep.state.unsaved_objects import Change, Link, Place, ReachedObjects, WatchedObject
from torchkeep.tensors import raw, shards
from torchkeep.tree import Captured

_SOURCES_OF_A_WEIGHT = ("_orig", "_g")
"""Pruning and the older weight and spectral norms work out `weight` before each call, from a parameter named so."""
_MOST_SPELT_OUT = 3
_ONLY_FOR_MESSAGES = re.compile(r"(^|_)warned($|_)")

_open_watches: "weakref.WeakValueDictionary[int, UnsavedWatch]" = weakref.WeakValueDictionary()
"""A script may have several Checkpointers, and one may save what another's objects hold."""


class Loss(NamedTuple):
    """One attribute of an object that would not come back or, if `name` is `None`, the whole object."""

    place: Place
    owner_class: type
    name: str | None
    route: list[Link]


class UnsavedWatch:
    """Watches the objects that a state reaches. Make it before training, and call `warn_of_losses` at each save."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.warnings: list[str] = []
        """What it has said so far."""
        self._reported: set[tuple[str, str | None]] = set()
        self.start_afresh(entries)
        _open_watches[id(self)] = self

    def start_afresh(self, entries: Mapping[str, Any]) -> None:
        """Take the objects as they are now for what a restart would give. That holds just after a resume."""
        self.entries = entries
        self._reached = ReachedObjects(entries)

    def warn_of_losses(self, entries: Mapping[str, Any], captured: Mapping[str, Captured]) -> None:
        """Warn, once, of each attribute that has changed and that a resume from `captured` would not bring back."""
        earlier, self.entries = self.entries, entries
        stored = _Stored(captured)
        losses: dict[object, list[Loss]] = {}
        for change in self._reached.changes():
            if _is_harmless(change):
                continue
            change.owner.ignore(change.name)
            loss = _loss_in(change, stored)
            if loss is not None and (loss.place.path, loss.name) not in self._reported:
                self._reported.add((loss.place.path, loss.name))
                # The same attribute in each of a model's layers gets one warning.
                losses.setdefault((loss.place.entry, loss.owner_class, loss.name), []).append(loss)
        if _identities(entries) != _identities(earlier):
            self.start_afresh(entries)

        messages = [_message(group) for group in losses.values()]
        self.warnings += messages
        for message in messages:
            warn_inexact(message)

    def close(self) -> None:
        _open_watches.pop(id(self), None)


def _identities(entries: Mapping[str, Any]) -> dict[str, int]:
    """Return the ids of the script's entries. That of the global generators is made anew at each call."""
    return {name: id(value) for name, value in entries.items() if not isinstance(value, GlobalGenerators)}


class _Stored:
    """What this save stores, and what the script's other states list. It is looked up only if something has changed."""

    def __init__(self, captured: Mapping[str, Captured]) -> None:
        self._captured = captured
        self._names: dict[str, set[str]] = {}

    def has_value(self, value: object) -> bool:
        """Tell whether this very object is stored whole, or this tensor's memory is."""
        if isinstance(value, torch.Tensor) and raw.can_fill(value):
            return torch_private.storage_id(shards.local(value)) in self._storages or id(value) in self._listed
        return id(value) in self._listed

    def has_attribute(self, owner: WatchedObject, name: str) -> bool:
        """Tell whether the attribute is looked after by `attributes()`, or by the handler of its owner."""
        for selection in self._selections.get(id(owner.value), ()):
            # What the script skips, it has chosen to lose.
            if selection.takes_all or name in selection.names or matches(name, selection.skip):
                return True
        handler = handler_for(owner.value)
        return owner.is_saved and handler is not None and name in handler.also_restores(owner.value)

    def names_in(self, entry: str) -> set[str]:
        if entry not in self._names:
            self._names[entry] = set()
            if entry in self._captured:
                self._names[entry].update(_keys_in(self._captured[entry].value))
        return self._names[entry]

    @cached_property
    def _storages(self) -> set[int]:
        tensors = [tensor for each in self._captured.values() for tensor in each.tensors.values()]
        return {torch_private.storage_id(tensor) for tensor in tensors}

    @cached_property
    def _listed(self) -> dict[int, object]:
        watches = [reference() for reference in _open_watches.valuerefs()]
        waiting = [value for watch in watches if watch is not None for value in watch.entries.values()]
        found: dict[int, object] = {}
        while waiting:
            value = waiting.pop()
            if type(value) in PLAIN or id(value) in found:
                continue
            found[id(value)] = value
            handler = handler_for(value)
            if handler is not None and handler.kind != "module":  # an Accelerator saves the scaler that it holds
                waiting += [getattr(value, name, None) for name in handler.also_restores(value)]
            if isinstance(value, Optimizer):  # a wrapper often shares these with the optimizer inside
                waiting += [value.param_groups]
                found[id(value.state)] = value.state
            elif isinstance(value, Attributes) or not (handler or isinstance(value, torch.Tensor)):
                waiting += live.items_of(value).values()
        return found

    @cached_property
    def _selections(self) -> dict[int, list[Attributes]]:
        """The entries made by `attributes()`, by the id of their object."""
        selections: dict[int, list[Attributes]] = {}
        for value in self._listed.values():
            if isinstance(value, Attributes):
                selections.setdefault(id(value.owner), []).append(value)
        return selections


def _keys_in(encoded: Any) -> Iterator[str]:
    """Yield the keys of the dicts in tagged JSON, split at their dots as a module's names are."""
    if isinstance(encoded, dict):
        pairs = list(encoded.items())
        if "$" in encoded:
            pairs = [(None, value) for value in encoded.values()]
        if encoded.get("$") in ("dict", "ordered_dict", "default_dict"):
            pairs = encoded["items"]
        for key, value in pairs:
            if isinstance(key, str):
                yield from key.split(".")
            yield from _keys_in(value)
    elif isinstance(encoded, list):
        for item in encoded:
            yield from _keys_in(item)


def _is_harmless(change: Change) -> bool:
    """Tell whether the new value is a cache or a result, which the next step does not need to find there."""
    owner, name = change.owner.value, change.name
    if change.owner.link_name(name) is None:
        return False
    if _ONLY_FOR_MESSAGES.search(name) or _belongs_to_a_held_optimizer(change.value, owner):
        return True
    if isinstance(owner, nn.Module):
        parameters = torch_private.own_parameters(owner)
        if any(name + suffix in parameters for suffix in _SOURCES_OF_A_WEIGHT):
            return True
    if is_named_as_a_cache(owner, name) and not isinstance(change.value, list | deque):
        return not AttributeUse(owner, name).is_carried_on_at_every_call()
    if not change.parts or not all(isinstance(part, torch.Tensor) for part in change.parts):
        return False
    if all(part.grad_fn is not None for part in change.parts):  # it belongs to the graph of one step
        return not AttributeUse(owner, name).is_carried_on()
    return isinstance(owner, nn.Module) and AttributeUse(owner, name).is_only_an_output()


def _belongs_to_a_held_optimizer(value: object, owner: object) -> bool:
    """A wrapper often offers its optimizer's groups as its own. They are judged as the optimizer's."""
    optimizers = [each for each in attributes_of(owner).values() if issubclass(type(each), Optimizer)]
    return any(value is each.param_groups or value is each.state for each in optimizers)


def _loss_in(change: Change, stored: _Stored) -> Loss | None:
    """Return what would be lost of a changed attribute, if anything."""
    if stored.has_value(change.value) or (change.parts and all(map(stored.has_value, change.parts))):
        return None
    route = change.route()
    objects = [link.holder.value for link in route]
    for link, holder in zip(route, objects, strict=True):
        if link.name is not None and stored.has_attribute(link.holder, link.name):
            return None
        if link.holder.holder is not None and not link.holder.is_saved and stored.has_value(holder):
            return None

    broken_at = _first_link_not_saved(route, objects, stored)
    if broken_at is None:
        return None
    for link in route[broken_at + 1 :]:
        if live.kind_of(link.holder.value):  # one entry for it would save all that it holds
            return Loss(link.holder.place, type(link.holder.value), None, route)
    if route[-1].name is None:
        return None  # the script chose some attributes of a model or optimizer, and left the rest to something else
    return Loss(change.owner.place, type(change.owner.value), change.name, route)


def _first_link_not_saved(route: list[Link], objects: list[object], stored: _Stored) -> int | None:
    """Return the position of the first attribute on the route that the objects' own code does not save and load."""
    first = route[0].holder
    if not first.is_saved:  # `attributes()` lists it, so its own code is never called
        return next((index for index, link in enumerate(route) if link.name is not None), None)
    code = SavingCode(objects, stored.names_in(first.place.entry))
    for index, link in enumerate(route):
        if link.name is None:
            continue
        if code.restores_whole(link.name):
            return None
        if not code.saves_and_loads(link.name):
            return index
    return None


def _message(losses: list[Loss]) -> str:
    place, owner_class, name, route = losses[0]
    suffix = ""
    if name is not None:
        suffix = f".{name}"
    paths = listed([loss.place.path + suffix for loss in losses])
    fact = (
        f"Training has changed {paths} (of {owner_class.__name__}), which is not saved, so a resume would be inexact."
    )
    if hasattr(type(route[0].holder.value), "on_save_checkpoint"):  # Lightning's callback makes the state itself
        return f"{fact} Store it in the module's on_save_checkpoint, and put it back in on_load_checkpoint."

    return f'{fact} Add this to the state: "{place.path}{suffix}": {_code_to_save(losses)}'


def _code_to_save(losses: list[Loss]) -> str:
    """Return an expression for an entry that saves what would be lost."""
    _, owner_class, name, route = losses[0]
    root = route[0].holder
    are_layers = all(loss.route[0].holder is root and not any(link.name for link in loss.route[:-1]) for loss in losses)
    if name is not None and are_layers and len(losses) > _MOST_SPELT_OUT:
        layers = f'{root.place.code}.modules() if type(layer).__name__ == "{owner_class.__name__}"'
        return f'[torchkeep.attributes(layer, "{name}") for layer in {layers} and hasattr(layer, "{name}")]'
    values = [loss.place.code for loss in losses]
    if name is not None:
        values = [f'torchkeep.attributes({code}, "{name}")' for code in values]
    if len(values) == 1:
        return values[0]
    return f"[{', '.join(values)}]"
