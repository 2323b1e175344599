"""Marks: small records of an attribute's value, which tell later whether it has changed.

A mark keeps no tensor alive, and taking one changes nothing and talks to no other rank. Of a large tensor or container
only a sample is marked, so that a look stays cheap.
"""

import array
import enum
import gc
import itertools
import marshal
import operator
import random
import weakref
from collections import deque
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import BuiltinMethodType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from torchkeep import torch_private
from torchkeep.state.capture import capture
from torchkeep.state.generators import GLOBAL_GENERATORS
from torchkeep.state.handlers.generator import GeneratorHandler
from torchkeep.state.unsaved_libraries import is_watched
from torchkeep.tensors import fingerprints, raw, shards

PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
"""A value of one of these classes is its own mark."""

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_IMMUTABLE = (Number, str, enum.Enum, PurePath, date, timedelta, range, torch.device, torch.dtype)
_DEEPEST = 5
_ITEMS_AT_EACH_END = 32
_LONGEST_PLAIN_CONTAINER = 4096
_LARGEST_HASHED_WHOLE = 1 << 18
_ARRAY_SAMPLES = 4096

Keys = tuple[Hashable, ...]
"""The way from an attribute's value, through containers, to one thing inside it."""


class Dotted(str):
    """A key that is the name of an attribute, such as the `__self__` of a bound method."""


ITSELF = Dotted("")
"""Leads to a container as an object with attributes, and not to one of its items."""


@dataclass
class TensorMark:
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Hashable
    writes: int | None
    """Of a tensor that is only sampled, torch's count of writes. It sees one that falls between the samples."""
    tensor: "weakref.ref[torch.Tensor] | None" = field(compare=False)
    """It tells a write in place from a replacement."""


class ObjectMark(NamedTuple):
    """The mark of an object that is watched by itself, so that only its replacement shows here."""

    identity: int


def marked_parts(value: Any, saved_ids: Container[int]) -> Iterator[tuple[Keys, Any, Any]]:
    """Yield the keys, the value and the mark of each thing in `value` that may be state.

    Functions, handles and `None` are left out, so an attribute that holds only those is like one that is absent. The
    objects that a method or a partial function is bound to are not.

    Args:
        saved_ids: The ids of objects that are saved by another way, and are not looked at.
    """
    waiting: list[tuple[Keys, Any]] = [((), value)]
    while waiting:
        keys, part = waiting.pop()
        if type(part) in PLAIN:
            if part is not None:
                yield keys, part, part
        elif id(part) in saved_ids:
            continue
        elif type(part) in (MethodType, BuiltinMethodType):
            waiting.append(((*keys, Dotted("__self__")), part.__self__))
        elif type(part) is partial:
            waiting += [((*keys, Dotted(name)), getattr(part, name)) for name in ("keywords", "args", "func")]
        elif not issubclass(type(part), _CONTAINERS):  # `isinstance` would wake lazy proxies
            mark = _mark_of(part, saved_ids)
            if mark is not None:
                yield keys, part, mark
        else:
            if _has_attributes_beside_items(part):
                yield (*keys, ITSELF), part, ObjectMark(id(part))
            if _is_short_and_plain(part):
                if part:
                    yield keys, part, _copy_of(part)
            elif len(keys) < _DEEPEST:
                if len(part) > 2 * _ITEMS_AT_EACH_END:
                    yield keys, part, len(part)
                waiting += [((*keys, key), item) for key, item in reversed(_items_at_the_ends(part))]


def _has_attributes_beside_items(container: Any) -> bool:
    container_class: Any = type(container)
    has_own_dict = container_class.__dictoffset__ != 0 and vars(container) is not container
    return has_own_dict and is_watched(container_class) and not issubclass(container_class, tuple)


def is_iterator(value: object) -> bool:
    """Tell whether it is one of Python's own iterators, whose position no attribute holds."""
    return type(value).__module__ in ("builtins", "itertools") and hasattr(type(value), "__next__")


def is_plain_data(value: Any, depth: int = 0) -> bool:
    """Tell whether the value is made of nothing but plain values and short built-in containers."""
    if type(value) in PLAIN:
        return True
    if type(value) not in (dict, list, tuple, set, frozenset) or depth == _DEEPEST:
        return False
    if _is_short_and_plain(value):
        return True
    if len(value) > 2 * _ITEMS_AT_EACH_END:
        return False
    items = list(value)
    if type(value) is dict:
        items += value.values()
    return all(is_plain_data(item, depth + 1) for item in items)


def packed(values: list[Any]) -> bytes | None:
    """Return plain data as bytes, which are far quicker to compare than marks, or `None` if it is not plain."""
    try:
        return marshal.dumps(values, 2)  # later versions also record which values are one object
    except ValueError:
        return None


def is_inert(value: object) -> bool:
    """Tell whether only the value's replacement could show in its mark, and holding it keeps no more memory alive."""
    value_class: Any = type(value)
    if issubclass(value_class, (*_IMMUTABLE, FunctionType, type)):
        return True
    if issubclass(value_class, (*_CONTAINERS, torch.nn.Module, torch.Tensor, np.ndarray)):
        return False
    return is_watched(value_class) and not GeneratorHandler().handles(value)


def way_to(keys: Keys) -> str:
    """Return the keys as they are written after an attribute's name."""
    way = ""
    for key in keys:
        if not isinstance(key, Dotted):
            way += f"[{key!r}]"
        elif key is not ITSELF:
            way += f".{key}"
    return way


def is_indirect(keys: Keys) -> bool:
    """Tell whether they lead through anything but the items of containers."""
    return any(isinstance(key, Dotted) for key in keys)


def is_same(old: Any, new: Any) -> bool:
    """Tell whether two marks stand for the same value."""
    if isinstance(old, TensorMark) and isinstance(new, TensorMark) and old.dtype != new.dtype:
        # A constant that `to()` does not reach is often cast to the input's precision at its first use.
        return old.shape == new.shape and old.dtype.is_floating_point and new.dtype.is_floating_point
    if type(old) is not type(new) and not (type(old) in PLAIN and type(new) in PLAIN):
        return False
    return old is new or old == new or (old != old and new != new)


def _mark_of(value: Any, saved_ids: Container[int]) -> Any:
    value_class: Any = type(value)
    if issubclass(value_class, torch.Tensor):
        return _mark_of_tensor(value)
    if issubclass(value_class, np.ndarray | np.generic):
        return _mark_of_array(np.asarray(value))
    if issubclass(value_class, _IMMUTABLE):
        return value
    if value_class in (array.array, bytearray):
        return len(value), xxhash.xxh3_64_intdigest(value[:_LARGEST_HASHED_WHOLE])
    if is_iterator(value):
        return _mark_of_iterator(value, saved_ids)
    if GeneratorHandler().handles(value):
        return _mark_of_generator(value)
    if is_watched(value_class):
        return ObjectMark(id(value))
    return None


def _mark_of_iterator(iterator: Any, saved_ids: Container[int], depth: int = 0) -> Hashable:
    """Return what shows of its position, or `None` if it goes through something that is saved, such as a loader."""
    if type(iterator) is itertools.count:
        return repr(iterator)
    position: list[Hashable] = [operator.length_hint(iterator)]
    if type(iterator) is GeneratorType and iterator.gi_frame is not None:
        if iterator.gi_frame.f_globals.get("__name__", "").startswith("torchkeep."):
            return None
        position.append(iterator.gi_frame.f_lasti)
    held = gc.get_referents(iterator)  # a generator's variables, and the iterators that this one draws from
    held += [each for frame in held if type(frame) is FrameType for each in gc.get_referents(frame)]
    for each in held:
        if type(each).__module__.startswith("torchkeep.") or (id(each) in saved_ids and hasattr(each, "__iter__")):
            return None
        if type(each) in (int, float):
            position.append(each)
        elif is_iterator(each) and depth < _DEEPEST:
            position.append(_mark_of_iterator(each, saved_ids, depth + 1))
    if None in position:
        return None
    return tuple(position)


def _mark_of_generator(generator: object) -> Any:
    """The global generators are always saved, and the system's has no state."""
    if isinstance(generator, random.SystemRandom) or any(generator is each for each in GLOBAL_GENERATORS):
        return None
    captured = capture({"generator": generator})["generator"]
    return captured.value, fingerprints.of_whole(list(captured.tensors.values()))


def _mark_of_tensor(tensor: torch.Tensor) -> TensorMark | None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    local = shards.local(tensor)
    is_readable = raw.is_ordinary(local) and local.layout is torch.strided and not (local.is_quantized or local.is_meta)
    values: Hashable = None
    reference = None
    if not isinstance(tensor, torch.nn.Parameter):  # `Module.to` may swap one, which a weak reference would prevent
        reference = weakref.ref(tensor)
    if is_readable and local.untyped_storage().size() > 0:  # a sharded model frees its tensors between uses
        local = local.detach().as_subclass(torch.Tensor)
        if local.nbytes <= _LARGEST_HASHED_WHOLE:
            return TensorMark(tuple(tensor.shape), tensor.dtype, fingerprints.of_whole(local), None, reference)
        if local.is_contiguous():
            values = fingerprints.of_samples([local.resolve_conj()])[0]
    writes = None if tensor.is_inference() else torch_private.change_count(tensor)
    return TensorMark(tuple(tensor.shape), tensor.dtype, values, writes, reference)


def _mark_of_array(values: np.ndarray[Any, Any]) -> Hashable:
    if values.dtype.hasobject:
        return values.shape
    sample = values
    if values.nbytes > _LARGEST_HASHED_WHOLE:
        sample = values.flat[:: (values.size // _ARRAY_SAMPLES) | 1]
    return values.shape, xxhash.xxh3_64_intdigest(sample.tobytes())


def _is_short_and_plain(container: Any) -> bool:
    if len(container) > _LONGEST_PLAIN_CONTAINER:
        return False
    if isinstance(container, dict):
        return PLAIN.issuperset(map(type, container)) and PLAIN.issuperset(map(type, dict.values(container)))
    return PLAIN.issuperset(map(type, container))


def _copy_of(container: Any) -> Any:
    if isinstance(container, dict):
        return dict.copy(container)
    if isinstance(container, set | frozenset):
        return set(container)
    return list(container)


def _items_at_the_ends(container: Any) -> list[tuple[Hashable, Any]]:
    """Return the first and the last items, each under its key if that is plain and otherwise under its position."""
    if isinstance(container, set | frozenset):  # its members have no places
        return [("size", len(container))]
    if isinstance(container, dict):
        return [
            (key if type(key) in PLAIN else position, item)
            for position, (key, item) in _ends_of(dict.items(container)).items()
        ]
    return list(_ends_of(container).items())


def _ends_of(items: Any) -> dict[int, Any]:
    ends = dict(zip(range(_ITEMS_AT_EACH_END), items, strict=False))
    last_positions = range(len(items) - 1, _ITEMS_AT_EACH_END - 1, -1)[:_ITEMS_AT_EACH_END]
    ends.update(zip(last_positions, reversed(items), strict=False))
    return ends
