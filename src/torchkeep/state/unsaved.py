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
from torchkeep.errors import InexactWarning, warn_inexact
from torchkeep.names import listed, matches
from torchkeep.state import live
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.handlers import handler_for
from torchkeep.state.handlers.engine import engine_of
from torchkeep.state.instances import attributes_of
from torchkeep.state.libraries import package_name
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.selections import Attributes
from torchkeep.state.stored_names import is_lightnings_loops
from torchkeep.state.unsaved_code import AttributeUse, SavingCode, first_use_by_holder, names_used_by
from torchkeep.state.unsaved_copies import layers_of_idle_copies
from torchkeep.state.unsaved_libraries import is_a_noise_schedule, is_named_as_a_cache
from torchkeep.state.unsaved_marks import PLAIN, is_indirect, is_iterator, way_to
from torchkeep.state.unsaved_objects import Change, Link, Place, ReachedObjects, WatchedObject
from torchkeep.state.wrappers import optimized_parameters
from torchkeep.tensors import raw, shards
from torchkeep.tree import Captured

_SOURCES_OF_A_WEIGHT = ("_orig", "_g")
"""Pruning and the older weight and spectral norms work out `weight` before each call, from a parameter named so."""
_SET_BY_CUSTOM_FWD = ("_dtype", "_fwd_used_autocast")
"""`torch.amp.custom_fwd` writes these at each call, on what it takes for the context of an autograd function."""
_MOST_SPELT_OUT = 3
_ADVICE_FOR_AN_ITERATOR = "An iterator cannot be stored: work its values out from a count, and save that."
_ADVICE_FOR_A_NEW_LAYER = "Which class a layer has cannot be stored: have the script replace it again when it resumes."
_ONLY_FOR_MESSAGES = re.compile(r"(^|_)warned($|_)")

_open_watches: "weakref.WeakValueDictionary[int, UnsavedWatch]" = weakref.WeakValueDictionary()
"""A script may have several Checkpointers, and one may save what another's objects hold."""


class Loss(NamedTuple):
    """One attribute of an object that would not come back or, if `name` is `None`, the whole object."""

    place: Place
    owner_class: type
    name: str | None
    route: list[Link]
    advice: str | None = None
    """What to do, if no entry could save it."""

    @property
    def path(self) -> str:
        if self.name is None:
            return self.place.path
        return f"{self.place.path}.{self.name}"

    @property
    def topic(self) -> object:
        """Losses of one topic share a warning: the same attribute in layers of one class, or the mode of any layer."""
        if self.name == "training":
            return self.place.entry, self.name
        return self.place.entry, self.owner_class, self.name


class LossWarning(NamedTuple):
    """A warning that has been given."""

    message: str
    owner_class: str
    """The name of the class whose attribute, or whose object, is lost."""


class UnsavedWatch:
    """Watches the objects that a state reaches. Make it before training, and call `warn_of_losses` at each save."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.warnings: list[LossWarning] = []
        """What it has said so far."""
        self._reported: set[tuple[str, str | None]] = set()
        self._changed_before_resume: list[tuple[int, str]] = []
        self._gradients = GradientWatch()
        self.start_afresh(entries)
        _open_watches[id(self)] = self

    def start_afresh(self, entries: Mapping[str, Any]) -> None:
        """Take the objects as they are now for what a restart would give. That holds just after a resume."""
        self.entries = entries
        self._reached = ReachedObjects(entries)
        self._held_optimizers = self._reached.held_optimizers()
        for held in self._held_optimizers:
            self._gradients.watch(held.value)
        self._loaders = {path: value for path, value in live.walk(entries) if _saves_its_own_place(value)}
        for owner_id, name in self._changed_before_resume:
            self._reached.take_as_changed(owner_id, name)

    def note_changes_before_going_back(self) -> None:
        """Keep for the next save what has changed since the last, which a resume in a running job may not undo."""
        changes = self._changes_that_matter()
        for change in changes:
            change.owner.take_as_changed(change.name)
        self._changed_before_resume = [(id(change.owner.value), change.name) for change in changes]

    def warn_of_losses(self, entries: Mapping[str, Any], captured: Mapping[str, Captured]) -> None:
        """Warn, once, of each attribute that has changed and that a resume from `captured` would not bring back."""
        earlier, self.entries = self.entries, entries
        self._changed_before_resume = []
        stored = _Stored(entries, captured)
        losses: dict[object, list[Loss]] = {}
        for change in self._changes_that_matter():
            loss = _loss_in(change, stored)
            # Of an attribute that is saved in part, another part may change later.
            if loss is not None or not _may_be_saved_in_part(change, stored):
                change.owner.ignore(change.name)
            if loss is not None and (loss.place.path, loss.name) not in self._reported:
                self._reported.add((loss.place.path, loss.name))
                losses.setdefault(loss.topic, []).append(loss)
        if _identities(entries) != _identities(earlier):
            self.start_afresh(entries)

        warnings = [
            LossWarning(_message(group, stored.is_under_lightning), group[0].owner_class.__name__)
            for group in losses.values()
        ]
        warnings += self._new_warnings_of_loaders() + self._new_warnings_of_gradients(stored)
        self.warnings += warnings
        raised = []
        for warning in warnings:
            try:
                warn_inexact(warning.message)
            except InexactWarning as error:  # the script has made them errors, and should still learn of them all
                raised.append(str(error))
        if raised:
            raise InexactWarning("\n".join(raised))

    def close(self) -> None:
        _open_watches.pop(id(self), None)
        self._gradients.close()

    def _changes_that_matter(self) -> list[Change]:
        changes = [change for change in self._reached.changes() if not _is_harmless(change)]
        if self._loaders:  # each gets one warning, for all that it holds
            loader_ids = set(map(id, self._loaders.values()))
            changes = [change for change in changes if id(change.route()[0].holder.value) not in loader_ids]
        if any(change.name == "training" for change in changes):
            idle = layers_of_idle_copies(self.entries)
            changes = [change for change in changes if change.name != "training" or id(change.owner.value) not in idle]
        return changes

    def _new_warnings_of_gradients(self, stored: "_Stored") -> list[LossWarning]:
        """A wrapper that is no `Optimizer` may pass on its optimizer's `state_dict`, but that has no gradients."""
        warnings = []
        for held in self._held_optimizers:
            _, path, code = held.place
            if (path, None) in self._reported:
                continue
            if not stored.has_gradients_of(held.value) and self._gradients.pending(held.value):
                self._reported.add((path, None))
                message = (
                    f"{path} has accumulated gradients for its next step, which are not saved, so a resume would be "
                    f'inexact. Add this to the state: "{path}": {code}'
                )
                warnings.append(LossWarning(message, type(held.value).__name__))
        return warnings

    def _new_warnings_of_loaders(self) -> list[LossWarning]:
        warnings = []
        for path, loader in self._loaders.items():
            if (path, None) not in self._reported:
                self._reported.add((path, None))
                message = (
                    f"{path} ({type(loader).__name__}) is a loader that is saved by its own state_dict. That leaves "
                    "out the seed that its iterator draws and its workers' random state, so a resume in the middle of "
                    f"an epoch may be inexact. {live.ADVICE_FOR_A_LOADER}"
                )
                warnings.append(LossWarning(message, type(loader).__name__))
        return warnings


def _saves_its_own_place(value: Any) -> bool:
    """Tell whether an object with state is a loader that neither `resumable` nor `continue_as_entry` looks after."""
    if not live.is_loader(value):
        return False
    return package_name(getattr(type(value).__iter__, "__module__", "")) not in ("torchkeep", "torchdata")


def _identities(entries: Mapping[str, Any]) -> dict[str, int]:
    """Return the ids of the script's entries. That of the global generators is made anew at each call."""
    return {name: id(value) for name, value in entries.items() if not isinstance(value, GlobalGenerators)}


class _Stored:
    """What this save stores, and what the script's other states list. It is looked up only if something has changed."""

    def __init__(self, entries: Mapping[str, Any], captured: Mapping[str, Captured]) -> None:
        self.is_under_lightning = any(map(is_lightnings_loops, entries.values()))
        """Whether Lightning's Trainer runs the loop. Nothing else calls a module's `on_save_checkpoint`."""
        self._captured = captured
        self._names: dict[str, set[str]] = {}

    def has_value(self, value: object) -> bool:
        """Tell whether this very object is stored whole, or this tensor's memory is."""
        if isinstance(value, torch.Tensor) and raw.can_fill(value):
            return torch_private.storage_id(shards.local(value)) in self._storages or id(value) in self._listed
        return id(value) in self._listed

    def has_attribute(self, owner: WatchedObject, name: str) -> bool:
        """Tell whether the attribute is looked after by `attributes()`, or by the handler of its owner."""
        if self.has_attribute_of(owner.value, name):
            return True
        handler = handler_for(owner.value)
        return owner.is_saved and handler is not None and name in handler.also_restores(owner.value)

    def has_attribute_of(self, owner: object, name: str) -> bool:
        """Tell whether `attributes()` takes the attribute, or skips it, by which the script has chosen to lose it."""
        for selection in self._selections.get(id(owner), ()):
            takes_any = selection.takes_all and not isinstance(owner, nn.Module)  # not a module's mode or hooks
            if takes_any or name in selection.names or matches(name, selection.skip):
                return True
        return False

    def has_gradients_of(self, optimizer: Optimizer) -> bool:
        """Tell whether its parameters belong to optimizers that are entries, or to a DeepSpeed engine."""
        saved = [value for value in self._listed.values() if isinstance(value, Optimizer)]
        parameters = {id(parameter) for each in saved for parameter in optimized_parameters(each)}
        return parameters.issuperset(map(id, optimized_parameters(optimizer))) or engine_of(optimizer) is not None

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
    owner, name, parts = change.owner.value, change.name, list(change.parts.values())
    if change.is_a_new_layer or change.owner.link_name(name) is None:
        return False
    if name == "training" and isinstance(owner, nn.Module):
        return _is_mode_harmless(change.owner)
    if _is_known_to_be_harmless(change):
        return True
    if change.is_in_place or not parts:
        return False

    use = AttributeUse(owner, name, is_hook=change.owner.via in torch_private.HOOKS_OF_A_STEP)
    by_holders = _uses_by_holders(change)
    if "read" in by_holders:
        return False
    if is_named_as_a_cache(owner, name) and not isinstance(change.value, list | deque):
        return _is_used_as_a_cache(parts, use) or "set" in by_holders
    if all(isinstance(part, torch.Tensor) for part in parts):
        if all(part.grad_fn is not None for part in parts):
            return _belongs_to_one_step(use) or "set" in by_holders
        if use.is_a_table_built_on_demand():
            return True
    return _is_only_recorded(parts, use)


def _is_known_to_be_harmless(change: Change) -> bool:
    owner, name = change.owner.value, change.name
    if _ONLY_FOR_MESSAGES.search(name) or _belongs_to_a_held_optimizer(change.value, owner):
        return True
    if name in _SET_BY_CUSTOM_FWD and hasattr(owner, "_fwd_used_autocast"):
        return True
    if isinstance(owner, nn.Module):
        return any(name + suffix in torch_private.own_parameters(owner) for suffix in _SOURCES_OF_A_WEIGHT)
    if isinstance(owner, Optimizer) and name == "defaults":
        return change.keys <= {"differentiable"}  # `load_state_dict` adds it
    if isinstance(owner, dict):
        return name in owner  # it offers its items as attributes too
    return is_a_noise_schedule(owner) and name not in names_used_by(owner, "add_noise", "scale_noise", "get_velocity")


def _is_mode_harmless(layer: WatchedObject) -> bool:
    """A frozen layer is, if it works alike in both modes, or if its model freezes it again at each start."""
    if "training" not in names_used_by(layer.value, "forward"):
        return True
    at_each_start = ("train", "setup", "on_fit_start", "on_train_start")
    return any("eval" in names_used_by(module, *at_each_start) for module in (layer.value, *layer.parents()))


def _uses_by_holders(change: Change) -> set[str | None]:
    """Return what the forward pass of each module above the attribute's owner does with it first."""
    uses, held = set(), change.owner
    while held.holder is not None:
        uses.add(first_use_by_holder(held.holder.value, held.name_in_holder, change.name))
        held = held.holder
    return uses


def _is_used_as_a_cache(parts: list[Any], use: AttributeUse) -> bool:
    """A cache is filled by its owner, only when it lacks the answer, and never from what it held or from a batch."""
    if any(usage.accumulates or (usage.reads_earlier and usage.replaces_in_training) for usage in use.anywhere):
        return False
    if any(usage.reads_earlier for usage in use.in_forward) and use.keeps_data():
        return False
    return any(usage.writes for usage in use.anywhere) or not any(isinstance(it, torch.Tensor | float) for it in parts)


def _belongs_to_one_step(use: AttributeUse) -> bool:
    """A tensor that is still in a step's graph does, unless the next step takes it up as a hidden state."""
    if any(usage.carries_on for usage in use.anywhere):
        return False
    return any(usage.writes for usage in use.anywhere) or not any(usage.reads_earlier for usage in use.in_forward)


def _is_only_recorded(parts: list[Any], use: AttributeUse) -> bool:
    """Tell whether a forward pass writes it, and nothing of the owner's looks at the value of an earlier pass."""
    if any(usage.reads_earlier or usage.tests_earlier or usage.appends for usage in use.anywhere):
        return False
    if any(usage.always_replaces for usage in use.in_forward):
        return True
    # A flag or a count that is set only now and then is more likely meant for the script to act on.
    return all(map(_is_a_measurement, parts)) and any(usage.writes for usage in use.in_forward)


def _is_a_measurement(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_a_measurement, value.values()))
    return isinstance(value, torch.Tensor | float)


def _belongs_to_a_held_optimizer(value: object, owner: object) -> bool:
    """A wrapper often offers its optimizer's groups as its own. They are judged as the optimizer's."""
    optimizers = [each for each in attributes_of(owner).values() if issubclass(type(each), Optimizer)]
    return any(value is each.param_groups or value is each.state for each in optimizers)


def _loss_in(change: Change, stored: _Stored) -> Loss | None:
    """Return what would be lost of a changed attribute, if anything."""
    if change.is_a_new_layer:
        return Loss(change.owner.place, type(change.owner.value), change.name, change.route(), _ADVICE_FOR_A_NEW_LAYER)
    if stored.has_value(change.value) or (change.parts and all(map(stored.has_value, change.parts.values()))):
        return None
    route = change.route()
    for link in route:
        if link.name is not None and stored.has_attribute(link.holder, link.name):
            return None
        if link.holder.holder is not None and not link.holder.is_saved and stored.has_value(link.holder.value):
            return None

    broken_at = _first_link_not_saved(change, stored)
    if broken_at is None:
        return None
    for link in route[broken_at + 1 :]:
        if live.kind_of(link.holder.value):  # one entry for it would save all that it holds
            return Loss(link.holder.place, type(link.holder.value), None, route)
    if route[-1].name is None:
        return None  # the script chose some attributes of a model or optimizer, and left the rest to something else

    place, owner, name = change.owner.place, change.owner.value, change.name
    if any(map(is_iterator, change.parts.values())):
        return Loss(place, type(owner), name, route, _ADVICE_FOR_AN_ITERATOR)
    for keys, part in change.parts.items():
        if is_indirect(keys):  # the attribute itself is code, which `attributes()` would not take
            return Loss(place.extended(f".{name}{way_to(keys)}"), type(part), None, route)
    if "." in name and isinstance(owner, nn.Module):
        parameter, _, name = name.partition(".")
        if stored.has_attribute_of(getattr(owner, parameter), name):
            return None
        return Loss(place.extended(f".{parameter}"), nn.Parameter, name, route)
    return Loss(place, type(owner), name, route)


def _may_be_saved_in_part(change: Change, stored: _Stored) -> bool:
    if stored.has_value(change.value):
        return False
    if change.parts and all(map(stored.has_value, change.parts.values())):
        return change.has_unchanged_parts
    return bool(change.keys) and _saving_code(change.route(), stored).only_keys_saved(change.name) is not None


def _saving_code(route: list[Link], stored: _Stored) -> SavingCode:
    objects = [link.holder.value for link in route]
    return SavingCode(objects, stored.names_in(route[0].holder.place.entry), stored.is_under_lightning)


def _first_link_not_saved(change: Change, stored: _Stored) -> int | None:
    """Return the position of the first attribute on the route that the objects' own code does not save and load."""
    route = change.route()
    if not route[0].holder.is_saved:  # `attributes()` lists it, so its own code is never called
        return next((index for index, link in enumerate(route) if link.name is not None), None)
    code = _saving_code(route, stored)
    saved_keys = code.only_keys_saved(change.name)
    if saved_keys is not None and not change.keys <= saved_keys | code.keys_worked_out(change.name):
        return len(route) - 1
    for index, (holder, name) in enumerate(route):
        if name is None:
            continue
        own_name = name.rpartition(".")[2]
        if code.restores_whole(holder.value, own_name):
            return None
        if not code.saves_and_loads(holder.value, own_name):
            return index
    return None


def _message(losses: list[Loss], is_under_lightning: bool) -> str:
    paths = listed([loss.path for loss in losses])
    return (
        f"Training has changed {paths} (of {listed(_class_names(losses))}), which is not saved, so a resume would be "
        f"inexact. {losses[0].advice or _how_to_save(losses, is_under_lightning)}"
    )


def _class_names(losses: list[Loss]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(loss.owner_class.__name__ for loss in losses))


def _how_to_save(losses: list[Loss], is_under_lightning: bool) -> str:
    entry_class = type(losses[0].route[0].holder.value)
    methods = "state_dict and load_state_dict methods that carry it"
    has_lightnings_hooks = is_under_lightning and hasattr(entry_class, "on_save_checkpoint")
    if has_lightnings_hooks and issubclass(entry_class, nn.Module):
        return "Store it in the module's on_save_checkpoint, and put it back in on_load_checkpoint."
    if has_lightnings_hooks or hasattr(entry_class, "on_train_begin"):  # the latter is Hugging Face's
        return f"Give the callback, or a subclass of it, {methods}."
    if is_under_lightning:  # `KeepCheckpoint` makes the state, so the script can add no entry
        return f"Give {entry_class.__name__}, or a subclass of it, {methods}."
    return f'Add this to the state: "{losses[0].path}": {_code_to_save(losses)}'


def _code_to_save(losses: list[Loss]) -> str:
    """Return an expression for an entry that saves what would be lost."""
    _, owner_class, name, route, _ = losses[0]
    root = route[0].holder
    are_layers = all(loss.route[0].holder is root and not any(link.name for link in loss.route[:-1]) for loss in losses)
    if name is not None and are_layers and owner_class is not nn.Parameter and len(losses) > _MOST_SPELT_OUT:
        is_wanted = f'== "{owner_class.__name__}"'
        if len(_class_names(losses)) > 1:
            is_wanted = f"in {_class_names(losses)}"
        layers = f"{root.place.code}.modules() if type(layer).__name__ {is_wanted}"
        return f'[torchkeep.attributes(layer, "{name}") for layer in {layers} and hasattr(layer, "{name}")]'
    values = [loss.place.code for loss in losses]
    if name is not None:
        values = [f'torchkeep.attributes({code}, "{name}")' for code in values]
    if len(values) == 1:
        return values[0]
    return f"[{', '.join(values)}]"
