"""Values of the user's own classes. No module is imported and no constructor that a file names is run."""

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
    "enum": lambda kind: issubclass(kind, enum.Enum),
    "omegaconf": lambda kind: kind.__module__.startswith("omegaconf.") and hasattr(kind, "merge_with"),
    "namedtuple": lambda kind: issubclass(kind, tuple) and hasattr(kind, "_fields"),
    "mapping": lambda kind: issubclass(kind, Mapping),
    "dataclass": dataclasses.is_dataclass,
    "namespace": lambda kind: issubclass(kind, argparse.Namespace | SimpleNamespace),
}


class Unbuildable(Exception):
    """The class is not imported, or no longer fits what was saved."""


def kind_of(value: object) -> str | None:
    return next((kind for kind, fits in _IS_KIND.items() if fits(type(value))), None)


def contents(value: Any) -> Any:
    kind = kind_of(value)
    if kind == "enum":
        return value.value if isinstance(value, enum.Flag) else value.name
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
    declared = [field.name for field in dataclasses.fields(value)] if kind == "dataclass" else []
    return {
        **{name: getattr(value, name) for name in declared if hasattr(value, name)},
        **getattr(value, "__dict__", {}),
    }


def is_possible(saved: Instance) -> bool:
    """Whether `contents` could have given this."""
    if saved.kind == "enum":
        return type(saved.contents) in (str, int)
    if saved.kind == "omegaconf":
        return type(saved.contents) in (dict, list, str, type(None))
    return saved.kind in _IS_KIND and type(saved.contents) is dict


def build(saved: Instance, content: Any, live: object) -> Any:
    if saved.kind == "omegaconf":
        return sys.modules["omegaconf"].OmegaConf.create(content) if "omegaconf" in sys.modules else content
    kind = _find_class(saved, live)
    if saved.kind == "mapping":
        return _mapping(kind, content, live)
    if kind is None:
        raise Unbuildable(f"its class {saved.class_name} has not been imported")
    if issubclass(kind, enum.Enum):
        with suppress(KeyError, ValueError):
            return kind(content) if issubclass(kind, enum.Flag) else kind.__members__[content]
        raise Unbuildable(f"{kind.__name__} has no member {content!r}")
    if issubclass(kind, tuple):
        fields = {**getattr(kind, "_field_defaults", {}), **content}
        if fields.keys() != set(kind._fields):  # type: ignore[attr-defined]
            raise Unbuildable(f"{kind.__name__} was saved with the fields {', '.join(content)}")
        return tuple.__new__(kind, [fields[name] for name in kind._fields])  # type: ignore[attr-defined]
    value = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)
    try:
        set_fields(value, {**_added_fields(kind, content, live), **content})
    except (AttributeError, TypeError) as error:
        raise Unbuildable(str(error)) from None
    return value


def set_fields(value: object, fields: dict[str, Any]) -> None:
    for name, item in fields.items():
        if hasattr(value, "__dict__") and not hasattr(getattr(type(value), name, None), "__set__"):
            vars(value)[name] = item
        elif not name.startswith("__"):
            object.__setattr__(value, name, item)


def _added_fields(kind: type, content: dict[str, Any], live: object) -> dict[str, Any]:
    """Fields that a dataclass has gained since the save keep their live value, or take their default."""
    added = {}
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name in content:
            continue
        if isinstance(live, kind) and hasattr(live, field.name):
            added[field.name] = getattr(live, field.name)
        elif field.default is not dataclasses.MISSING:
            added[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            added[field.name] = field.default_factory()
        elif field.init:
            raise Unbuildable(f"{kind.__name__} was saved without its field {field.name}")
    return added


def _mapping(kind: Any, items: dict[Any, Any], live: object) -> Any:
    if isinstance(live, Mapping) and kind is type(live):
        make: Any = kind
        with suppress(TypeError, ValueError):
            if (value := make(items)).keys() == items.keys():
                return value
    if kind is not None and issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        value = base.__new__(kind)
        for key, item in items.items():
            base.__setitem__(value, key, item)
        if hasattr(value, "__dict__") and not hasattr(kind, "__getattr__"):  # as EasyDict offers its items
            vars(value).update({key: item for key, item in items.items() if str(key).isidentifier()})
            for name in dir(kind):
                vars(value).pop(name, None)
        return value
    if kind is not None and issubclass(kind, UserDict):
        value = object.__new__(kind)
        value.data = items
        return value
    return items


def _find_class(saved: Instance, live: object) -> type | None:
    fits = _IS_KIND[saved.kind]
    return next((kind for kind in _classes_called(saved.class_name, live) if fits(kind)), None)


def _classes_called(name: str, live: object) -> Iterator[type]:
    module, _, qualname = name.partition(":")
    if type(live).__qualname__ == qualname:
        yield type(live)
    # Through `vars`, since an attribute of a lazy module would import something.
    found: object = sys.modules.get(module)
    for segment in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(segment)
    if isinstance(found, type):
        yield found
    # Defined inside a function, or in a script that is now imported rather than run.
    waiting: list[type] = [object]
    named: list[type] = []
    seen: set[int] = set()
    while waiting:
        subclasses: list[type] = type.__subclasses__(waiting.pop())
        new = [kind for kind in subclasses if id(kind) not in seen]
        seen.update(map(id, new))
        waiting += new
        named += [kind for kind in new if kind.__qualname__ == qualname]
    yield from (kind for kind in reversed(named) if class_name(kind) == name or "__main__" in (module, kind.__module__))
