"""Marks: small records of an attribute's value, which tell later whether it has changed.

A mark keeps no tensor alive, and taking one changes nothing and talks to no other rank. Of a large tensor or container
only a sample is marked, so that a look stays cheap.
"""

import enum
import itertools
import marshal
import operator
import random
from collections import deque
from collections.abc import Container, Hashable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from torchkeep import torch_private
from torchkeep.state.capture import capture
from torchkeep.state.handlers.generator import GeneratorHandler
from torchkeep.state.unsaved_libraries import is_watched
from torchkeep.tensors import fingerprints, raw, shards

PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
"""A value of one of these classes is its own mark."""

_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_IMMUTABLE = (Number, str, enum.Enum, PurePath, date, timedelta, range)
_SEQUENCE_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_GLOBAL_GENERATORS = [
    torch.default_generator,
    *(getattr(each.random, "__self__", None) for each in (random, np.random)),
]
_DEEPEST = 5
_ITEMS_AT_EACH_END = 32
_LONGEST_PLAIN_CONTAINER = 4096
_LARGEST_HASHED_WHOLE = 1 << 18
_ARRAY_SAMPLES = 4096

Keys = tuple[Hashable, ...]
"""The way from an attribute's value, through containers, to one thing inside it."""


class TensorMark(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Hashable


class ObjectMark(NamedTuple):
    """The mark of an object that is watched by itself, so that only its replacement shows here."""

    identity: int


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's own attributes, without running any property."""
    found = getattr(value, "__dict__", {})
    if issubclass(type(value), torch.nn.Module) or not hasattr(type(value), "__slots__"):
        return found
    found = dict(found)
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                with suppress(AttributeError):  # the slot is empty
                    found[name] = member.__get__(value)
    return found


def marked_parts(value: Any, saved_ids: Container[int]) -> Iterator[tuple[Keys, Any, Any]]:
    """Yield the keys, the value and the mark of each thing in `value` that may be state.

    Functions, handles and `None` are left out, so an attribute that holds only those is like one that is absent.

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
        elif not issubclass(type(part), _CONTAINERS):  # `isinstance` would wake lazy proxies
            mark = _mark_of(part)
            if mark is not None:
                yield keys, part, mark
        elif _is_short_and_plain(part):
            if part:
                yield keys, part, _copy_of(part)
        elif len(keys) < _DEEPEST:
            if len(part) > 2 * _ITEMS_AT_EACH_END:
                yield keys, part, len(part)
            waiting += [((*keys, key), item) for key, item in reversed(_items_at_the_ends(part))]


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
    if issubclass(value_class, (*_IMMUTABLE, FunctionType, type, torch.dtype, torch.device)):
        return True
    if issubclass(value_class, (*_CONTAINERS, torch.nn.Module, torch.Tensor, np.ndarray)):
        return False
    return is_watched(value_class) and not GeneratorHandler().handles(value)


def is_same(old: Any, new: Any) -> bool:
    """Tell whether two marks stand for the same value."""
    if isinstance(old, TensorMark) and isinstance(new, TensorMark) and old.dtype != new.dtype:
        # A constant that `to()` does not reach is often cast to the input's precision at its first use.
        return old.shape == new.shape and old.dtype.is_floating_point and new.dtype.is_floating_point
    if type(old) is not type(new) and not (type(old) in PLAIN and type(new) in PLAIN):
        return False
    return old is new or old == new or (old != old and new != new)


def _mark_of(value: Any) -> Any:
    value_class: Any = type(value)
    if issubclass(value_class, torch.Tensor):
        return _mark_of_tensor(value)
    if issubclass(value_class, np.ndarray | np.generic):
        return _mark_of_array(np.asarray(value))
    if issubclass(value_class, _IMMUTABLE):
        return value
    if value_class is itertools.count:
        return repr(value)
    if value_class in _SEQUENCE_ITERATORS:
        return operator.length_hint(value)
    if GeneratorHandler().handles(value):
        return _mark_of_generator(value)
    if is_watched(value_class):
        return ObjectMark(id(value))
    return None


def _mark_of_generator(generator: object) -> Any:
    """The global generators are always saved, and the system's has no state."""
    if isinstance(generator, random.SystemRandom) or any(generator is each for each in _GLOBAL_GENERATORS):
        return None
    captured = capture({"generator": generator})["generator"]
    return captured.value, fingerprints.of_whole(list(captured.tensors.values()))


def _mark_of_tensor(tensor: torch.Tensor) -> TensorMark | None:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return None
    local = shards.local(tensor)
    is_readable = raw.is_ordinary(local) and local.layout is torch.strided and not (local.is_quantized or local.is_meta)
    values: Hashable = None
    if is_readable and local.untyped_storage().size() > 0:  # a sharded model frees its tensors between uses
        local = local.detach().as_subclass(torch.Tensor)
        if local.nbytes <= _LARGEST_HASHED_WHOLE:
            return TensorMark(tuple(tensor.shape), tensor.dtype, fingerprints.of_whole(local))
        if local.is_contiguous():
            values = fingerprints.of_samples([local.resolve_conj()])[0]
    if not tensor.is_inference():  # this sees a write that falls between the samples
        values = values, torch_private.change_count(tensor)
    return TensorMark(tuple(tensor.shape), tensor.dtype, values)


def _mark_of_array(array: np.ndarray[Any, Any]) -> Hashable:
    if array.dtype.hasobject:
        return array.shape
    sample = array
    if array.nbytes > _LARGEST_HASHED_WHOLE:
        sample = array.flat[:: (array.size // _ARRAY_SAMPLES) | 1]
    return array.shape, xxhash.xxh3_64_intdigest(sample.tobytes())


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
