"""Turns a script's config, of whatever library or class, into dicts, lists, numbers and text."""

import argparse
import dataclasses
import enum
import inspect
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from torchkeep.errors import UsageError

_DEEPEST = 50
_CONFIG_CLASS_NAME = re.compile(r"(Config|Configuration|Cfg|CFG|Settings|Options|Args|Arguments|Params)$")
# An object with more in it than this is taken for a part of the program, and not for a group of settings.
_MOST_SETTINGS = 10_000
_DEEPEST_SETTINGS = 10


def unmasked(config: object) -> dict[Any, Any]:
    """Return the whole config in plain values. An object in it that is no group of settings is described in text."""
    contents = _unwrapped(config)
    if not isinstance(contents, Mapping) and not callable(config) and not isinstance(config, os.PathLike):
        contents = _settings_of(config)
    if not isinstance(contents, Mapping):
        raise UsageError(
            "config= takes a mapping, or an object that has to_dict() or keeps its settings in attributes, "
            f"not a {type(config).__name__}."
        )
    return _plain(contents, 0)


def _plain(value: Any, depth: int) -> Any:
    if depth > _DEEPEST:
        raise UsageError(f"The config contains itself, or is nested over {_DEEPEST} deep. Pass a flatter form of it.")
    value = _unwrapped(value)
    if _looks_like_settings(value) and _is_small(value):
        value = _settings_of(value) or value
    if isinstance(value, Mapping):
        return {_plain_key(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(item, depth + 1) for item in value), key=repr)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    if hasattr(value, "__qualname__"):  # a class or a function
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    # An address differs in every process, and would look like a change.
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _plain_key(key: Any, depth: int) -> Any:
    if key is None or type(key) in (str, int, float, bool):
        return key
    return str(_plain(key, depth))


def _unwrapped(value: Any) -> Any:
    """Return the mapping, list or value inside a container of a known kind, an enum member or an array."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        return _resolved(omegaconf, value)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        return _contents_of_dataclass(value)
    if hasattr(type(value), "tolist"):
        return value.tolist()
    return value


def _contents_of_dataclass(value: Any) -> Mapping[Any, Any]:
    own = _own_dict(value) or {}
    if "model_type" in own:  # a transformers config, whose `to_dict` is what its config.json holds
        return own
    # The fields come last, since a `to_dict` such as that of `TrainingArguments` drops or disguises some.
    return {**own, **{field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}}


def _resolved(omegaconf: Any, config: Any) -> Any:
    """Return an OmegaConf container's items. One that cannot be resolved stays as it is written."""
    try:
        return omegaconf.OmegaConf.to_container(config, resolve=True)
    except omegaconf.errors.OmegaConfBaseException:
        items = omegaconf.OmegaConf.to_container(config, resolve=False)
    for key in list(items) if isinstance(items, dict) else range(len(items)):
        try:
            items[key] = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            continue
    return items


def _settings_of(value: object) -> Mapping[Any, Any] | None:
    """Return what an object says that it holds, or else its attributes. With neither, return `None`."""
    own = _own_dict(value)
    if own is not None:
        return own
    return _attributes_of(value) or None


def _own_dict(value: Any) -> Mapping[Any, Any] | None:
    for name in ("to_dict", "model_dump", "_asdict"):  # the second is pydantic's, the third a named tuple's
        if callable(getattr(type(value), name, None)) and _needs_no_arguments(getattr(value, name)):
            contents = getattr(value, name)()
            if isinstance(contents, Mapping):
                return contents
    return None


def _needs_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _attributes_of(value: object) -> dict[str, Any]:
    """Return an object's data, with the defaults that its class holds. No property is run."""
    attributes = _class_attributes_of(type(value), value)
    for name, item in getattr(value, "__dict__", {}).items():
        if not str(name).startswith("__") and not isinstance(item, ModuleType):
            attributes[name] = item
    return attributes


def _class_attributes_of(kind: type, instance: object = None) -> dict[str, Any]:
    attributes = {}
    for base in reversed(kind.__mro__):
        if base.__module__ == "builtins":
            continue
        for name, item in vars(base).items():
            if name.startswith("_"):
                continue
            if isinstance(item, MemberDescriptorType):  # a slot
                attributes[name] = getattr(instance, name, None)
            elif isinstance(item, type) and item.__qualname__ == f"{base.__qualname__}.{name}":
                attributes[name] = _class_attributes_of(item)  # a class that is written inside it, as a section
            elif not hasattr(type(item), "__get__"):  # which methods and properties have
                attributes[name] = item
    return attributes


def _looks_like_settings(value: object) -> bool:
    """Tell an object in a config that groups settings from a model, a dataset or a value with a text of its own."""
    kind = type(value)
    if kind.__module__ == "builtins" or callable(value) or isinstance(value, Mapping | list | tuple | os.PathLike):
        return False
    if any(_CONFIG_CLASS_NAME.search(base.__name__) for base in kind.__mro__) or hasattr(kind, "model_dump"):
        return True
    if hasattr(kind, "__len__") or isinstance(value, Iterable):  # a dataset's `to_dict` would read all of it
        return False
    has_no_text = kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__
    return has_no_text or hasattr(kind, "to_dict")


def _is_small(settings: object) -> bool:
    """Return whether an object holds few values in all. One that leads back to itself does not."""
    waiting, count = [(settings, 0)], 0
    while waiting:
        value, depth = waiting.pop()
        if hasattr(type(value), "tolist"):  # an array, which is counted without being read
            count += math.prod(getattr(value, "shape", ()))
            items: Any = ()
        else:
            items = _items_in(value)
        count += len(items)
        if count > _MOST_SETTINGS or depth > _DEEPEST_SETTINGS:
            return False
        waiting += [(item, depth + 1) for item in items]
    return True


def _items_in(value: Any) -> Any:
    value = _unwrapped(value)
    if _looks_like_settings(value):
        value = _settings_of(value)
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    return ()
