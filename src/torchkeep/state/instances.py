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
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from torch import nn

from torchkeep.state.libraries import is_imported, package_name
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

PLAIN = "plain"
"""The kind of an object of any other Python class. `state.following` decides where those are stored."""

# The attributes of these packages' objects, such as queues and threads, are their workings and not data.
_NOT_PLAIN = {*sys.stdlib_module_names, "torchkeep"} - {"__main__"}


class Unbuildable(Exception):
    """The class is not imported, or no longer fits what was saved."""


def data_kind(value: object) -> str | None:
    """Return the kind under which the value is stored, or `None` if its class is of none of them."""
    for kind, fits in _IS_KIND.items():
        if fits(type(value)):
            return kind
    return None


def has_fields(value: object) -> bool:
    """Tell whether `set_fields` can restore the value in place."""
    return data_kind(value) in ("dataclass", "namespace")


def is_frozen(value: object) -> bool:
    return bool(getattr(getattr(value, "__dataclass_params__", None), "frozen", False))


def is_plain_class(value_class: type) -> bool:
    """Tell whether an object of this class has all its data in its attributes."""
    if package_name(value_class.__module__) in _NOT_PLAIN:
        return False
    # A class that is written in C has a `__new__` of its own, or cannot be instantiated at all.
    has_c_base = any(isinstance(vars(base).get("__new__"), BuiltinFunctionType) for base in value_class.__mro__[:-1])
    return not has_c_base and (value_class.__dictoffset__ != 0 or hasattr(value_class, "__slots__"))


def is_rebuildable_class(value_class: type) -> bool:
    """Tell whether an object may be made from a file's data. One with `__del__` would act on that data unasked."""
    return is_plain_class(value_class) and not hasattr(value_class, "__del__")


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's own attributes, those in slots included, without running any property.

    To be quick, this may return the object's own dict.
    """
    found = getattr(value, "__dict__", {})
    if issubclass(type(value), nn.Module) or not hasattr(type(value), "__slots__"):
        return found
    found = dict(found)
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                with suppress(AttributeError):  # the slot is empty
                    found[name] = member.__get__(value)
    return found


def fields_of(value: object) -> dict[str, Any]:
    """Return a copy of the attributes that are an object's data."""
    fields = dict(attributes_of(value))
    fields.pop("__orig_class__", None)  # `typing` leaves it on an object of a generic class
    return fields


def new_plain_object(name: str, live: object) -> Any:
    """Return an object of the named class that has no attributes yet."""
    value_class = find_class(name, live, is_rebuildable_class)
    if value_class is None:
        raise Unbuildable(f"its class {name} has not been imported, or is one that the script has to build")
    try:
        return object.__new__(value_class)
    except TypeError as error:
        raise Unbuildable(str(error)) from None


def contents(value: Any) -> Any:
    """Return the plain data from which `build` can make the value again."""
    kind = data_kind(value)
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
    if saved.kind == PLAIN:
        return type(saved.contents) is dict and all(type(name) is str for name in saved.contents)
    return saved.kind in _IS_KIND and type(saved.contents) is dict


def build(saved: Instance, data: Any, live: object) -> Any:
    """Make a value of the saved class from its restored `data`. `live` is the value that it is to replace."""
    if saved.kind == "omegaconf":
        if not is_imported("omegaconf"):
            return data
        return sys.modules["omegaconf"].OmegaConf.create(data)
    value_class = find_class(saved.class_name, live, _IS_KIND[saved.kind])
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


def find_class(name: str, live: object, is_acceptable: Callable[[type], bool]) -> type | None:
    """Return the imported class that a stored name stands for. `live` is the value that is to be replaced."""
    return next(filter(is_acceptable, _classes_called(name, live)), None)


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
