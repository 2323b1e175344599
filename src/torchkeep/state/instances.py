"""Taking apart and rebuilding values of the user's own classes, such as dataclasses and enums.

No module is imported, and no constructor that a file names is run.
"""

import argparse
import dataclasses
import enum
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from torchkeep.state.stored_names import class_name
from torchkeep.tree import Instance

_IS_KIND: dict[str, Callable[[type], bool]] = {
    "enum": lambda cls: issubclass(cls, enum.Enum),
    "omegaconf": lambda cls: cls.__module__.startswith("omegaconf.") and hasattr(cls, "merge_with"),
    "namedtuple": lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"),
    "mapping": lambda cls: issubclass(cls, Mapping),
    "dataclass": dataclasses.is_dataclass,
    "namespace": lambda cls: issubclass(cls, argparse.Namespace | SimpleNamespace),
}


class Unbuildable(Exception):
    """The class is not imported, or no longer fits what was saved."""


def kind_of(value: object) -> str | None:
    """Return the kind under which the value is stored, or `None` if its class is of none of them."""
    for kind, fits in _IS_KIND.items():
        if fits(type(value)):
            return kind
    return None


def has_fields(value: object) -> bool:
    """Tell whether `set_fields` can restore the value in place."""
    return kind_of(value) in ("dataclass", "namespace")


def contents(value: Any) -> Any:
    """Return the plain data from which `build` can make the value again."""
    kind = kind_of(value)
    if kind == "enum":
        if isinstance(value, enum.Flag):  # a combination of flags has no name
            return value.value
        return value.name
    if kind == "omegaconf":
        omegaconf = sys.modules["omegaconf"]
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException:
            return omegaconf.OmegaConf.to_container(value, resolve=False)
    if kind == "namedtuple":
        return dict(zip(value._fields, value, strict=True))
    if kind == "mapping":
        return dict(value.items())
    fields = {}
    if kind == "dataclass":  # with slots, its fields are not in `__dict__`
        names = [field.name for field in dataclasses.fields(value)]
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return {**fields, **getattr(value, "__dict__", {})}


def is_possible(saved: Instance) -> bool:
    """Tell whether `contents` could have given what a file claims that it did."""
    if saved.kind == "enum":
        return type(saved.contents) in (str, int)
    if saved.kind == "omegaconf":
        return type(saved.contents) in (dict, list, str, type(None))
    return saved.kind in _IS_KIND and type(saved.contents) is dict


def build(saved: Instance, data: Any, live: object) -> Any:
    """Make a value of the saved class from its restored `data`. `live` is the value that it is to replace."""
    if saved.kind == "omegaconf":
        if "omegaconf" not in sys.modules:
            return data
        return sys.modules["omegaconf"].OmegaConf.create(data)
    value_class = _find_class(saved, live)
    if saved.kind == "mapping":
        return _build_mapping(value_class, data, live)
    if value_class is None:
        raise Unbuildable(f"its class {saved.class_name} has not been imported")
    if issubclass(value_class, enum.Enum):
        return _build_enum(value_class, data)
    if issubclass(value_class, tuple):
        return _build_named_tuple(value_class, data)
    return _build_with_fields(value_class, data, live)


def set_fields(value: object, fields: dict[str, Any]) -> None:
    """Set attributes without the class's `__setattr__`, which a frozen dataclass uses to forbid that."""
    for name, item in fields.items():
        has_descriptor = hasattr(getattr(type(value), name, None), "__set__")
        if hasattr(value, "__dict__") and not has_descriptor:
            vars(value)[name] = item
        elif not name.startswith("__"):
            object.__setattr__(value, name, item)


def _build_enum(enum_class: type[enum.Enum], data: Any) -> enum.Enum:
    with suppress(KeyError, ValueError):
        if issubclass(enum_class, enum.Flag):
            return enum_class(data)
        return enum_class.__members__[data]
    raise Unbuildable(f"{enum_class.__name__} has no member {data!r}")


def _build_named_tuple(tuple_class: Any, data: dict[str, Any]) -> Any:
    fields = {**getattr(tuple_class, "_field_defaults", {}), **data}
    if fields.keys() != set(tuple_class._fields):
        raise Unbuildable(f"{tuple_class.__name__} was saved with the fields {', '.join(data)}")
    return tuple.__new__(tuple_class, [fields[name] for name in tuple_class._fields])


def _build_with_fields(value_class: type, data: dict[str, Any], live: object) -> Any:
    value: object
    if issubclass(value_class, SimpleNamespace):
        value = SimpleNamespace.__new__(value_class)
    else:
        value = object.__new__(value_class)
    try:
        set_fields(value, {**_added_fields(value_class, data, live), **data})
    except (AttributeError, TypeError) as error:
        raise Unbuildable(str(error)) from None
    return value


def _added_fields(value_class: type, data: dict[str, Any], live: object) -> dict[str, Any]:
    """Return the fields that a dataclass has gained since the save, with their live value or else their default."""
    if not dataclasses.is_dataclass(value_class):
        return {}
    added = {}
    for field in dataclasses.fields(value_class):
        if field.name in data:
            continue
        if isinstance(live, value_class) and hasattr(live, field.name):
            added[field.name] = getattr(live, field.name)
        elif field.default is not dataclasses.MISSING:
            added[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            added[field.name] = field.default_factory()
        elif field.init:
            raise Unbuildable(f"{value_class.__name__} was saved without its field {field.name}")
    return added


def _build_mapping(mapping_class: Any, items: dict[Any, Any], live: object) -> Any:
    """Make a mapping of the saved class where that is possible, and otherwise a plain dict."""
    if mapping_class is None:
        return items
    # The constructor may run only if it is that of the live value, since then the script chose it and not the file.
    if isinstance(live, Mapping) and mapping_class is type(live):
        construct: Any = mapping_class
        with suppress(TypeError, ValueError):
            value = construct(items)
            if value.keys() == items.keys():
                return value
    if issubclass(mapping_class, dict):
        return _build_dict_subclass(mapping_class, items)
    if issubclass(mapping_class, UserDict):
        value = object.__new__(mapping_class)
        value.data = items
        return value
    return items


def _build_dict_subclass(dict_class: type, items: dict[Any, Any]) -> Any:
    base: Any = dict
    if issubclass(dict_class, OrderedDict):
        base = OrderedDict
    value = base.__new__(dict_class)
    for key, item in items.items():
        base.__setitem__(value, key, item)
    # A class such as EasyDict offers its items as attributes too. They must not hide its methods.
    if hasattr(value, "__dict__") and not hasattr(dict_class, "__getattr__"):
        vars(value).update({key: item for key, item in items.items() if str(key).isidentifier()})
        for name in dir(dict_class):
            vars(value).pop(name, None)
    return value


def _find_class(saved: Instance, live: object) -> type | None:
    candidates = _classes_called(saved.class_name, live)
    return next(filter(_IS_KIND[saved.kind], candidates), None)


def _classes_called(name: str, live: object) -> Iterator[type]:
    """Yield the imported classes that a stored name may stand for, the likeliest first."""
    module, _, qualname = name.partition(":")
    if type(live).__qualname__ == qualname:
        yield type(live)
    # Through `__dict__`, since asking a lazy module for an attribute would import something.
    member: object = sys.modules.get(module)
    for segment in qualname.split("."):
        member = getattr(member, "__dict__", {}).get(segment)
    if isinstance(member, type):
        yield member
    # The class may be defined inside a function, or in a script that is imported this time rather than run.
    for candidate in reversed(_all_classes()):
        if candidate.__qualname__ != qualname:
            continue
        if class_name(candidate) == name or "__main__" in (module, candidate.__module__):
            yield candidate


def _all_classes() -> list[type]:
    classes: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        for subclass in subclasses:
            if id(subclass) not in classes:
                classes[id(subclass)] = subclass
                waiting.append(subclass)
    return list(classes.values())
