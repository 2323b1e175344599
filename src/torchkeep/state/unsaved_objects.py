"""Finding the objects that a state reaches, and the attributes of theirs that have changed since they were marked.

A model may have tens of thousands of layers, and nearly all of them never change. So a layer costs one small record
and one comparison, and its path is worked out only for a message.
"""

import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.state import live
from torchkeep.state.instances import attributes_of
from torchkeep.state.selections import Attributes, Subset
from torchkeep.state.unsaved_libraries import (
    harmless_names,
    is_watched,
    may_be_state_of_a_parameter,
    names_known_to_be_saved,
)
from torchkeep.state.unsaved_marks import (
    PLAIN,
    Keys,
    ObjectMark,
    TensorMark,
    is_indirect,
    is_inert,
    is_plain_data,
    is_same,
    marked_parts,
    packed,
    way_to,
)
from torchkeep.state.wrappers import innermost, local_optimizer, unwrap

_MOST_ATTRIBUTES_DEEP = 6
_MOST_HELD_OBJECTS = 2000
"""A script's own objects may lead to its whole heap, so only so many are watched beside the layers of its models."""


class Place(NamedTuple):
    """Where an object is in the state."""

    entry: str
    path: str
    """For messages. Like stored names, it has no trace of wrappers."""
    code: str
    """An expression for the object, if a variable is named as the entry is."""

    def extended(self, way: str) -> "Place":
        return Place(self.entry, self.path + way, self.code + way)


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
    parts: dict[Keys, Any] = field(default_factory=dict)
    """The things in the value that are new or differ. It is empty if some are only gone."""
    keys: set[object] = field(default_factory=set)
    """If the value is a dict, the keys under which something is new, differs or is gone."""
    has_unchanged_parts: bool = False
    is_in_place: bool = False
    """Whether a tensor has been written to, rather than replaced."""
    is_a_new_layer: bool = False
    """Whether a layer has been replaced by one of another class."""

    def route(self) -> list[Link]:
        """Return the links from an entry's object down to the attribute."""
        links = [Link(self.owner, self.owner.link_name(self.name))]
        while (held := links[0].holder).holder is not None:
            links.insert(0, Link(held.holder, held.via))
        return links


class WatchedObject:
    """The marks of one object's attributes.

    Args:
        holder: What it was reached from, or `None` if the state lists it.
        via: The name of the link from the holder.
        way: Its place or, for a layer, only its name in its parent.
        is_saved: Whether its `state_dict` is known to be stored, so that what is always in that need not be watched.
    """

    def __init__(
        self, value: object, holder: "WatchedObject | None", via: str | None, way: Place | str, is_saved: bool
    ) -> None:
        self.holder, self.via, self._way, self.is_saved = holder, via, way, is_saved
        self.depth: int = 0
        if holder is not None:
            self.depth = holder.depth + (via is not None)
        self._held: object = None
        self._weakly_held: weakref.ref[nn.Module] | None = None
        self._has_been_training = False
        self._layer_classes: dict[str, type] = {}
        if isinstance(value, nn.Module):
            self._layer_classes = _classes_of(torch_private.own_children(value))
            self._weakly_held = weakref.ref(value)  # a layer that the script drops must give its memory back
            self._has_been_training = value.training
        else:
            self._held = value
        value_class: type = type(value)
        self._ignored = _ignored_names(value_class, is_saved)
        self._marks: dict[str, Any] = {}
        """For each attribute, its value if that is plain, or else a dict with the mark of each part."""

        # These sort the attributes by the quickest way to see that they are as marked.
        self._attribute_count = 0
        self._plain_names: tuple[str, ...] = ()
        self._packed: bytes | None = None
        self._inert: dict[str, object] = {}
        self._other_names: tuple[str, ...] = ()

    @property
    def value(self) -> Any:
        if self._weakly_held is not None:
            return self._weakly_held()
        return self._held

    @property
    def place(self) -> Place:
        if isinstance(self._way, Place):
            return self._way
        assert self.holder is not None
        entry, path, code = self.holder.place
        return Place(entry, f"{path}.{self._way}", _code_for_layer(code, self.holder.value, self._way))

    def link_name(self, name: str) -> str | None:
        if name in _always_in_state_dict(type(self.value)):
            return None
        return name

    def ignore(self, name: str) -> None:
        self._ignored |= {name}
        self._marks.pop(name, None)
        self._attribute_count = -1  # so that the next look sorts the attributes anew

    def take_as_changed(self, name: str) -> None:
        """Have the next look report the attribute, whatever its value is then."""
        if name == "training":
            self._has_been_training = True
        elif name not in self._ignored:
            self._marks[name] = {("an earlier value",): None}
            self._attribute_count = -1

    def parents(self) -> Iterator[nn.Module]:
        """Yield the modules that this one is a layer of, the nearest first."""
        layer = self
        while layer.holder is not None and layer.via is None and isinstance(layer.holder.value, nn.Module):
            layer = layer.holder
            yield layer.value

    @property
    def name_in_holder(self) -> str:
        return self.via or str(self._way)

    def mark(self, saved_ids: Mapping[int, object]) -> list[tuple[str, Keys, object]]:
        """Mark each attribute, and return the objects in them, which have attributes of their own to watch."""
        return self._mark(self._attributes(), saved_ids)

    def mark_as_it_was(self, attributes: dict[str, Any], has_been_training: bool) -> None:
        """Mark the constants that a layer had earlier, for the next look to compare with."""
        self._mark(attributes, {})
        self._has_been_training = has_been_training

    def _mark(self, attributes: dict[str, Any], saved_ids: Mapping[int, object]) -> list[tuple[str, Keys, object]]:
        values = list(attributes.values())
        if PLAIN.issuperset(map(type, values)):
            self._marks, self._plain_names, self._packed = attributes, tuple(attributes), packed(values)
            return []
        held = []
        for name, value in attributes.items():
            if type(value) in PLAIN:
                self._marks[name] = value
                continue
            self._marks[name] = {}
            for keys, part, mark in marked_parts(value, saved_ids):
                self._marks[name][keys] = mark
                if isinstance(mark, ObjectMark):
                    held.append((name, keys, part))
        self._sort(attributes, saved_ids)
        return held

    def changes(self, saved_ids: Mapping[int, object]) -> Iterable[Change]:
        """Return the attributes that differ from their marks, and mark them anew."""
        value = self.value
        if value is None:
            return ()
        changes = []
        attributes = self._all_attributes(value)
        if not self._is_same_at_a_glance(attributes):
            # A deleted attribute is like one that is `None`.
            attributes = dict.fromkeys(self._marks) | self._attributes()
            self._sort(attributes, saved_ids)
            changes = self._compare(attributes, saved_ids)
        elif self._other_names:
            changes = self._compare({name: attributes.get(name) for name in self._other_names}, saved_ids)
        if self._layer_classes:
            changes += self._replaced_layers(torch_private.own_children(value))
        # Scripts switch whole models to and fro. Only a layer that has stopped while its model goes on is frozen.
        if self._weakly_held is not None and value.training:
            self._has_been_training = True
        elif self._has_been_training and any(parent.training for parent in self.parents()):
            self._has_been_training = False
            changes.append(Change(self, "training", False))
        return changes

    def _replaced_layers(self, layers: Mapping[str, nn.Module | None]) -> list[Change]:
        before, self._layer_classes = self._layer_classes, _classes_of(layers)
        if before == self._layer_classes:
            return []
        return [
            Change(self, name, layer, is_a_new_layer=True)
            for name, layer in layers.items()
            if layer is not None and name in before and not _descends_from(layer, before[name])
        ]

    def _is_same_at_a_glance(self, attributes: dict[str, Any]) -> bool:
        """Tell whether the plain data and the inert values are as they were. That is all that most layers have."""
        if len(attributes) != self._attribute_count:
            return False
        for name, value in self._inert.items():
            if attributes.get(name) is not value:
                return False
        return packed(list(map(attributes.get, self._plain_names))) == self._packed

    def _sort(self, attributes: dict[str, Any], saved_ids: Mapping[int, object]) -> None:
        plain, self._inert, self._other_names = {}, {}, ()
        for name, value in attributes.items():
            if type(value) in PLAIN or is_plain_data(value):
                plain[name] = value
            elif is_inert(value) or id(value) in saved_ids:
                self._inert[name] = value
            else:
                self._other_names += (name,)
        self._plain_names, self._packed = tuple(plain), packed(list(plain.values()))

    def _compare(self, attributes: dict[str, Any], saved_ids: Mapping[int, object]) -> list[Change]:
        changes = []
        for name, value in attributes.items():
            if value is self._marks.get(name):
                continue
            old = self._marks_of_parts(name)
            parts = list(marked_parts(value, saved_ids))
            new = {keys: mark for keys, _, mark in parts}
            self._marks[name] = new
            if type(value) in PLAIN:
                self._marks[name] = value
            differing = {keys: part for keys, part, mark in parts if _differs(keys, mark, old)}
            gone = [keys for keys in old if keys not in new and not is_indirect(keys)]
            if differing or gone:
                change = Change(self, name, value, differing, has_unchanged_parts=len(parts) > len(differing))
                change.is_in_place = any(_is_marked_in(old.get(keys), part) for keys, part in differing.items())
                if isinstance(value, dict):
                    before, after = _by_first_key(old), _by_first_key(new)
                    change.keys = {key for key in before | after if before.get(key) != after.get(key)}
                changes.append(change)
        return changes

    def _all_attributes(self, value: Any) -> dict[str, Any]:
        if self._weakly_held is None:
            return attributes_of(value)
        return _attributes_of_layer(value)

    def _attributes(self) -> dict[str, Any]:
        """Return the attributes that are watched, and note how many there are in all."""
        # A copy is gone through, since another thread may add an attribute meanwhile.
        attributes, ignored = self._all_attributes(self.value).copy(), self._ignored
        self._attribute_count = len(attributes)
        return {name: attributes[name] for name in attributes if name not in ignored}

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


class _LayerForm(NamedTuple):
    """What the layers of one class that have the same attributes share."""

    attribute_count: int
    watched: tuple[str, ...]
    tables: Callable[[dict[str, Any]], tuple[object, ...]]
    """Takes the tables of hooks and of layers out of the attributes."""


class _PlainLayer:
    """Stands in for the `WatchedObject` of a saved layer that has only constants, and no hooks or layers of its own.

    Most layers are such, and this takes a fraction of the time to make and to compare.
    """

    __slots__ = ("_form", "_has_been_training", "_holder", "_layer", "_name", "_values")

    def __init__(
        self, layer: nn.Module, holder: WatchedObject, name: str, form: _LayerForm, values: tuple[object, ...]
    ) -> None:
        self._layer, self._has_been_training = weakref.ref(layer), layer.training
        self._holder, self._name, self._form, self._values = holder, name, form, values

    def is_unchanged(self) -> bool:
        layer = self._layer()
        if layer is None:
            return True
        attributes, form = _attributes_of_layer(layer), self._form
        if len(attributes) != form.attribute_count or any(
            map(operator.is_not, map(attributes.get, form.watched), self._values)
        ):
            return False
        if layer.training:
            self._has_been_training = True
            return True
        if not self._has_been_training:
            return True
        return not any(parent is None or parent.training for parent in (self._holder.value, *self._holder.parents()))

    def in_full(self) -> WatchedObject:
        watched = WatchedObject(self._layer(), self._holder, None, self._name, is_saved=True)
        watched.mark_as_it_was(dict(zip(self._form.watched, self._values, strict=True)), self._has_been_training)
        return watched


@lru_cache(maxsize=256)
def _form_of(layer_class: type, names: tuple[str, ...]) -> _LayerForm | None:
    """Return `None` if such a layer is not watched, or lacks what `nn.Module` gives each."""
    tables = [name for name in (*torch_private.HOOKS_OF_A_STEP, "_modules") if name in names]
    if not is_watched(layer_class, is_entry=True) or "_modules" not in tables or len(tables) < 2:
        return None
    ignored = _ignored_names(layer_class, True)
    return _LayerForm(len(names), tuple(name for name in names if name not in ignored), operator.itemgetter(*tables))


def _as_plain_layer(layer: nn.Module, holder: WatchedObject, name: str) -> _PlainLayer | None:
    attributes = _attributes_of_layer(layer)
    layer_class: type = type(layer)
    form = _form_of(layer_class, tuple(attributes))
    if form is None or any(form.tables(attributes)):
        return None
    values = tuple(map(attributes.get, form.watched))
    for value in values:
        if type(value) not in PLAIN and not (type(value) is tuple and PLAIN.issuperset(map(type, value))):
            return None
    return _PlainLayer(layer, holder, name, form, values)


def _attributes_of_layer(layer: nn.Module) -> dict[str, Any]:
    """Those of its parameters count as its own, as in "weight.average"."""
    attributes = layer.__dict__
    for name, parameter in torch_private.own_parameters(layer).items():
        if type(parameter) is nn.Parameter and parameter.__dict__:
            for own_name, own in parameter.__dict__.items():
                if may_be_state_of_a_parameter(own_name, own):
                    attributes = attributes | {f"{name}.{own_name}": own}
    return attributes


def _classes_of(layers: Mapping[str, nn.Module | None]) -> dict[str, type]:
    return dict(zip(layers, map(type, layers.values()), strict=True))


def _descends_from(layer: nn.Module, old_class: type) -> bool:
    """Tell whether a layer of the old class becomes this one by being initialised, parametrised, sharded or wrapped."""
    candidates = [layer]
    if unwrap(layer) is not layer:
        candidates = list(layer.modules())
    classes = (old_class, getattr(old_class, "cls_to_become", None) or old_class)
    return any(isinstance(each, classes) or type(each) in old_class.__bases__ for each in candidates)


def _differs(keys: Keys, mark: Any, old: dict[Keys, Any]) -> bool:
    # A function that is replaced is set-up, and so is what the new one is bound to.
    if is_indirect(keys) and (keys not in old or type(mark) in PLAIN or isinstance(mark, ObjectMark)):
        return False
    return keys not in old or not is_same(old[keys], mark)


def _is_marked_in(mark: object, tensor: object) -> bool:
    return isinstance(mark, TensorMark) and mark.tensor is not None and mark.tensor() is tensor


def _by_first_key(marks: dict[Keys, Any]) -> dict[object, Any]:
    """Sort the marks of a dict's parts by its keys. A dict of plain values has a single mark, which is a copy."""
    if type(marks.get(())) is dict:
        return {key: {(): value} for key, value in marks[()].items()}
    by_key: dict[object, Any] = {}
    for keys, mark in marks.items():
        if keys:
            by_key.setdefault(keys[0], {})[keys[1:]] = mark
    return by_key


def _always_in_state_dict(value_class: type) -> frozenset[str]:
    if issubclass(value_class, nn.Module):
        return frozenset({"_parameters", "_buffers"})
    if issubclass(value_class, Optimizer):
        return frozenset({"state", "param_groups"})
    return frozenset()


@lru_cache(maxsize=256)
def _ignored_names(value_class: type, is_saved: bool) -> frozenset[str]:
    if is_saved:
        return harmless_names(value_class) | _always_in_state_dict(value_class) | names_known_to_be_saved(value_class)
    return harmless_names(value_class) - _always_in_state_dict(value_class)


class ReachedObjects:
    """All the objects that some entries reach, marked as they are when this is made."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.saved: dict[int, object] = {id(value): value for value in entries.values()}
        """By id, the objects that the state lists. They are held, so that their ids are not reused."""
        self._watched: dict[int, WatchedObject | _PlainLayer] = {}
        self._unmarked: deque[WatchedObject] = deque()
        self._behind_code: deque[tuple[object, WatchedObject, str, Place]] = deque()
        """What hooks and bound methods lead to. It waits, since a direct way to it says better what saves it."""
        self._held_count = 0

        found = [(name, *each) for name in entries for each in live.walk({name: entries[name]})]
        # What `attributes()` names comes last, since another entry that reaches the same object may save more of it.
        for is_attributes in (False, True):
            for name, path, value in found:
                if isinstance(value, Attributes) == is_attributes:
                    self._add_listed(value, Place(name, path, path))
            self._mark_all()
        for name, value in entries.items():
            if isinstance(value, dict):  # of a subclass, only the items are saved
                self._add(value, None, None, Place(name, name, name), is_saved=True)
        self._mark_all()
        while self._behind_code:
            self._add_held(*self._behind_code.popleft())
            self._mark_all()

    def take_as_changed(self, owner_id: int, name: str) -> None:
        if owner_id in self._watched:
            self._in_full(owner_id).take_as_changed(name)

    def changes(self) -> Iterator[Change]:
        for key, watched in self._watched.items():
            if type(watched) is not _PlainLayer or not watched.is_unchanged():
                yield from self._in_full(key).changes(self.saved)

    def held_optimizers(self) -> list[WatchedObject]:
        """Return the optimizers that the state does not list, but reaches through an object that holds them."""
        held = [each for each in self._watched.values() if type(each) is WatchedObject and not each.is_saved]
        return [each for each in held if isinstance(each.value, Optimizer)]

    def _in_full(self, key: int) -> WatchedObject:
        watched = self._watched[key]
        if isinstance(watched, _PlainLayer):
            self._watched[key] = watched = watched.in_full()
        return watched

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
            if isinstance(each, nn.Module):  # DeepSpeed's engine is not watched, and its model is
                each_class = type(unwrap(each))
            if is_watched(each_class, is_entry=True):
                self._add(each, None, None, place, is_saved)

    def _add(
        self, value: object, holder: WatchedObject | None, via: str | None, way: Place | str, is_saved: bool
    ) -> None:
        """Add an object. A model's layers are added with it, so that each is known by its place in the model."""
        if isinstance(value, nn.Module) and (inner := unwrap(value)) is not value:
            wrapper = WatchedObject(value, holder, via, way, is_saved)
            self._note_communication_hooks(wrapper)
            place = wrapper.place
            inner_name = next(name for name, module in value.named_modules() if module is inner)
            value, way = inner, place._replace(code=f"{place.code}.{inner_name}")
        value_class: type = type(value)
        if id(value) in self._watched or not is_watched(value_class, is_entry=True):
            return
        self._watched[id(value)] = watched = WatchedObject(value, holder, via, way, is_saved)
        self._unmarked.append(watched)
        if isinstance(value, nn.Module):
            self._add_layers(watched, torch_private.own_children(value))

    def _add_layers(self, parent: WatchedObject, layers: Mapping[str, nn.Module | None]) -> None:
        for name, layer in layers.items():
            if layer is None or id(layer) in self._watched:
                continue
            if parent.is_saved and (plain := _as_plain_layer(layer, parent, name)):
                self._watched[id(layer)] = plain
            else:
                self._add(layer, parent, None, name, parent.is_saved)

    def _add_held(self, held: object, holder: WatchedObject, name: str, place: Place) -> None:
        if (
            holder.depth < _MOST_ATTRIBUTES_DEEP
            and self._held_count < _MOST_HELD_OBJECTS
            and id(held) not in self._watched
        ):
            self._held_count += 1
            self._add(held, holder, holder.link_name(name), place, is_saved=False)

    def _mark_all(self) -> None:
        while self._unmarked:
            watched = self._unmarked.popleft()
            for name, keys, held in watched.mark(self.saved):
                place = watched.place.extended(f".{name}{way_to(keys)}")
                if is_indirect(keys):
                    self._behind_code.append((held, watched, name, place))
                else:
                    self._add_held(held, watched, name, place)
            attributes = getattr(watched.value, "__dict__", {})
            if any(map(attributes.get, torch_private.HOOKS_OF_A_STEP)):
                self._note_hooks(watched, attributes)

    def _note_hooks(self, watched: WatchedObject, attributes: dict[str, Any]) -> None:
        """Hooks may come and go, so only the objects behind them are watched."""
        for name in torch_private.HOOKS_OF_A_STEP:
            # A hook's key in the table differs from one start to the next, and its position does not.
            for keys, held, mark in marked_parts(list(attributes.get(name, {}).values()), self.saved):
                if isinstance(mark, ObjectMark):
                    entry, path, code = watched.place
                    place = Place(entry, f"{path}.{name}", f"list({code}.{name}.values())").extended(way_to(keys))
                    self._behind_code.append((held, watched, name, place))

    def _note_communication_hooks(self, wrapper: WatchedObject) -> None:
        ddp, place = torch_private.uncompiled(wrapper.value), wrapper.place
        if isinstance(ddp, nn.parallel.DistributedDataParallel):
            for way, state in torch_private.ddp_communication_states(ddp).items():
                if id(state) not in self.saved:
                    self._behind_code.append((state, wrapper, way, place.extended(f".{way}")))


def _code_for_layer(code: str, parent: nn.Module | None, name: str) -> str:
    if name.isidentifier():
        return f"{code}.{name}"
    if isinstance(parent, nn.Sequential | nn.ModuleList) and name in torch_private.own_children(parent):
        return f"{code}[{list(torch_private.own_children(parent)).index(name)}]"
    return f'{code}.get_submodule("{name}")'
