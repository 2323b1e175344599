"""Finding the objects that a state reaches, and the attributes of theirs that have changed since they were marked."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.state import live
from torchkeep.state.selections import Attributes, Subset
from torchkeep.state.unsaved_libraries import harmless_names, is_watched
from torchkeep.state.unsaved_marks import PLAIN, Keys, ObjectMark, attributes_of, is_same, marked_parts
from torchkeep.state.wrappers import innermost, local_optimizer, unwrap

_MOST_ATTRIBUTES_DEEP = 6
_MOST_HELD_OBJECTS = 2000
"""A script's own objects may lead to its whole heap, so only so many are watched beside the layers of its models."""

_MODULES_STATE = frozenset({"_parameters", "_buffers"})
_OPTIMIZERS_STATE = frozenset({"state", "param_groups"})


class Place(NamedTuple):
    """Where an object is in the state."""

    entry: str
    path: str
    """For messages. Like stored names, it has no trace of wrappers."""
    code: str
    """An expression for the object, if a variable is named as the entry is."""


class Link(NamedTuple):
    """The attribute of one object that leads to another object, or to a value."""

    holder: "WatchedObject"
    name: str | None
    """It is `None` for what the holder's `state_dict` is known to have: its layers, weights or moments."""


@dataclass
class Change:
    """One attribute that is not what it was."""

    owner: "WatchedObject"
    name: str
    value: Any
    parts: list[Any]
    """The things in the value that are new or differ. It is empty if some are only gone."""

    def route(self) -> list[Link]:
        """Return the links from an entry's object down to the attribute."""
        links = [self.owner.link_to(self.name)]
        while links[0].holder.link is not None:
            links.insert(0, links[0].holder.link)
        return links


class WatchedObject:
    """The marks of one object's attributes.

    Args:
        link: How it was reached, or `None` if the state lists it.
        is_saved: Whether its `state_dict` is known to be stored, so that what is always in that need not be watched.
    """

    def __init__(self, value: object, place: Place, link: Link | None, is_saved: bool) -> None:
        self.place, self.link, self.is_saved = place, link, is_saved
        self.depth: int = 0
        if link is not None:
            self.depth = link.holder.depth + (link.name is not None)
        self._held: object = None
        self._weakly_held: weakref.ref[nn.Module] | None = None
        self._in_its_state_dict: frozenset[str] = frozenset()
        if isinstance(value, nn.Module):
            self._weakly_held = weakref.ref(value)  # a layer that the script drops must give its memory back
            self._in_its_state_dict = _MODULES_STATE
        else:
            self._held = value
        if isinstance(value, Optimizer):
            self._in_its_state_dict = _OPTIMIZERS_STATE
        value_class: type = type(value)
        self._ignored = harmless_names(value_class) - self._in_its_state_dict
        if is_saved:
            self._ignored |= self._in_its_state_dict
        self._attribute_count = 0
        self._marks: dict[str, Any] = {}
        """For each attribute, its value if that is plain, or else a dict with the mark of each part."""

    @property
    def value(self) -> Any:
        if self._weakly_held is not None:
            return self._weakly_held()
        return self._held

    def link_to(self, name: str) -> Link:
        if name in self._in_its_state_dict:
            return Link(self, None)
        return Link(self, name)

    def ignore(self, name: str) -> None:
        self._ignored |= {name}
        self._marks.pop(name, None)

    def mark(self, saved_ids: Mapping[int, object]) -> Iterator[tuple[str, Keys, object]]:
        """Mark each attribute, and yield the objects in them, which have attributes of their own to watch."""
        for name, value in self._attributes().items():
            if type(value) in PLAIN:
                self._marks[name] = value
                continue
            self._marks[name] = {}
            for keys, part, mark in marked_parts(value, saved_ids):
                self._marks[name][keys] = mark
                if isinstance(mark, ObjectMark):
                    yield name, keys, part

    def changes(self, saved_ids: Mapping[int, object]) -> Iterator[Change]:
        """Yield the attributes that differ from their marks, and mark them anew."""
        attributes, marks = self._attributes(), self._marks
        if not marks.keys() <= attributes.keys() and self.value is not None:
            attributes = dict.fromkeys(marks) | attributes  # a deleted attribute is like one that is `None`
        for name, value in attributes.items():
            if value is marks.get(name):
                continue
            old = self._marks_of_parts(name)
            parts = list(marked_parts(value, saved_ids))
            new = {keys: mark for keys, _, mark in parts}
            differing = [part for keys, part, mark in parts if keys not in old or not is_same(old[keys], mark)]
            marks[name] = new
            if type(value) in PLAIN:
                marks[name] = value
            if differing or not old.keys() <= new.keys():
                yield Change(self, name, value, differing)

    def is_plainly_unchanged(self) -> bool:
        """Tell whether it has the very same plain values and objects. This is all that most layers cost a save."""
        attributes = attributes_of(self.value)
        if len(attributes) != self._attribute_count:
            return False
        for name, mark in self._marks.items():
            value = attributes.get(name)
            if value is mark:
                continue
            if type(mark) is not dict or type(mark.get(())) is not ObjectMark or mark[()].identity != id(value):
                return False
        return True

    def _attributes(self) -> dict[str, Any]:
        """Return the attributes that are watched, and note how many there are in all."""
        # A copy is gone through, since another thread may add an attribute meanwhile.
        attributes = attributes_of(self.value).copy()
        self._attribute_count = len(attributes)
        return {name: value for name, value in attributes.items() if name not in self._ignored}

    def _marks_of_parts(self, name: str) -> dict[Keys, Any]:
        if name in self._marks:
            mark = self._marks[name]
            if isinstance(mark, dict):
                return mark
        else:  # until the object had the attribute, its class's stood in
            mark = getattr(type(self.value), name, None)
        if mark is None or type(mark) not in PLAIN:
            return {}
        return {(): mark}


class ReachedObjects:
    """All the objects that some entries reach, marked as they are when this is made."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.saved: dict[int, object] = {id(value): value for value in entries.values()}
        """By id, the objects that the state lists. They are held, so that their ids are not reused."""
        self._watched: dict[int, WatchedObject] = {}
        self._unmarked: deque[WatchedObject] = deque()
        self._held_count = 0

        found = [(name, *each) for name in entries for each in live.walk({name: entries[name]})]
        # What `attributes()` names comes last, since another entry that reaches the same object may save more of it.
        for is_attributes in (False, True):
            for name, path, value in found:
                if isinstance(value, Attributes) == is_attributes:
                    self._add_listed(value, Place(name, path, path))
            while self._unmarked:
                self._mark(self._unmarked.popleft())

    def changes(self) -> Iterator[Change]:
        for watched in self._watched.values():
            if not watched.is_plainly_unchanged():
                yield from watched.changes(self.saved)

    def _add_listed(self, value: Any, place: Place) -> None:
        if live.kind_of(value) in (None, "generator"):
            self.saved[id(value)] = value
            return
        is_saved = not isinstance(value, Attributes)
        objects = [value]
        if isinstance(value, Attributes):
            if value.takes_all and not isinstance(value.owner, nn.Module):
                return
            objects = [value.owner]
        elif isinstance(value, Subset):
            objects = [value.wrapped]
        elif isinstance(value, Optimizer):
            objects = [value, innermost(value), local_optimizer(value)]
        elif hasattr(value, "state_dict"):  # a wrapper may hand out another object's method as its own
            objects = [value, getattr(value.state_dict, "__self__", value)]
        for each in objects:
            if is_saved:
                self.saved[id(each)] = each
            each_class: type = type(each)
            if is_watched(each_class, is_entry=True):
                self._add(each, place, None, is_saved)

    def _add(self, value: object, place: Place, link: Link | None, is_saved: bool) -> None:
        """Add an object. A model's layers are added with it, so that each is known by its place in the model."""
        if isinstance(value, nn.Module):
            inner = unwrap(value)
            if inner is not value:
                inner_name = next(name for name, module in value.named_modules() if module is inner)
                value, place = inner, place._replace(code=f"{place.code}.{inner_name}")
        value_class: type = type(value)
        if id(value) in self._watched or not is_watched(value_class, is_entry=True):
            return
        self._watched[id(value)] = watched = WatchedObject(value, place, link, is_saved)
        self._unmarked.append(watched)
        if isinstance(value, nn.Module):
            for name, layer in torch_private.own_children(value).items():
                if layer is not None:
                    layer_place = Place(place.entry, f"{place.path}.{name}", _code_for_layer(place.code, value, name))
                    self._add(layer, layer_place, Link(watched, None), is_saved)

    def _mark(self, watched: WatchedObject) -> None:
        for name, keys, held in watched.mark(self.saved):
            if watched.depth >= _MOST_ATTRIBUTES_DEEP or self._held_count >= _MOST_HELD_OBJECTS:
                continue
            if id(held) not in self._watched:
                self._held_count += 1
                way = f".{name}" + "".join(f"[{key!r}]" for key in keys)
                place = Place(watched.place.entry, watched.place.path + way, watched.place.code + way)
                self._add(held, place, watched.link_to(name), is_saved=False)


def _code_for_layer(code: str, parent: nn.Module, name: str) -> str:
    if name.isidentifier():
        return f"{code}.{name}"
    if isinstance(parent, nn.Sequential | nn.ModuleList):
        return f"{code}[{list(torch_private.own_children(parent)).index(name)}]"
    return f'{code}.get_submodule("{name}")'
