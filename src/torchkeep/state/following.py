"""Following an object into the *plain objects* that it holds: those of Python classes with no `state_dict`.

It is done only where that was asked for, as by `attributes()`, or where nothing else could store the value, as in an
optimizer's state. Anywhere else such an object is refused.
"""

import enum
import functools
import logging
import re
import threading
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchkeep.names import matches
from torchkeep.state import instances

CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, type)
_WITHOUT_DATA = (*CODE, np.ufunc, types.ModuleType, logging.Logger, type(threading.Lock()), type(threading.RLock()))
_IMMUTABLE = (tuple, frozenset, slice, enum.Enum, np.generic, np.dtype)


class Following:
    """The state of one walk through an object's data.

    Args:
        root: The path at which it starts.
        skip: Attributes to leave out, by their name at any depth or by their path from the root.
        has_live_objects: Whether the script builds these objects again. If not, they are made from the file alone.
    """

    def __init__(self, root: str, skip: Sequence[str] = (), *, has_live_objects: bool) -> None:
        self.root = root
        self.has_live_objects = has_live_objects
        self.depth = 0
        """How many followed objects the walk is inside."""
        self._skip = skip
        self._first_paths: dict[int, tuple[object, str]] = {}  # holds the values too, so that their ids are not reused

    @property
    def takes_all(self) -> bool:
        """Whether the walk is inside an object of which all data was asked for."""
        return self.has_live_objects and self.depth > 0

    def relative(self, path: str) -> str:
        return path[len(self.root) :]

    def enters(self, value: object) -> bool:
        """Tell whether a value that has no handler is a plain object to be followed."""
        if not instances.is_plain_class(type(value)):
            return False
        if not self.has_live_objects:
            return instances.data_kind(value) is None and instances.is_rebuildable_class(type(value))
        if not self.takes_all:
            return instances.data_kind(value) is None
        # A mapping or a dataclass may have data beside its items or fields, and others may refer to it.
        return instances.data_kind(value) in (None, "mapping", "dataclass") and not instances.is_frozen(value)

    def data_of(self, value: object, path: str) -> dict[str, Any]:
        """Return the attributes of a plain object that are not skipped."""
        return {name: item for name, item in instances.fields_of(value).items() if not self.skips(path, name)}

    def skips(self, path: str, name: str) -> bool:
        if not self._skip:
            return False
        from_root = f"{self.relative(path)}.{name}".removeprefix(".")
        return matches(name, self._skip) or matches(from_root, self._skip)

    def attribute_at(self, path: str) -> str:
        """Return what to put in `skip` in order to leave out the value at this path."""
        return re.sub(r"(\[[^.]*\])+$", "", self.relative(path).removeprefix("."))

    def first_path(self, value: object) -> str | None:
        """Return where the walk has met this very object before, if it has."""
        if id(value) not in self._first_paths:
            return None
        _, path = self._first_paths[id(value)]
        return path

    def note(self, value: object, path: str) -> None:
        """Remember a value that could be changed through two references, which must then stay one object."""
        if not isinstance(value, _IMMUTABLE):
            self._first_paths[id(value)] = value, path


def is_set_up(value: object) -> bool:
    """Tell whether a value that has no handler holds no data: it is code, a lock, a logger or torchkeep's own."""
    if isinstance(value, _WITHOUT_DATA):
        return True
    return type(value).__module__.startswith("torchkeep.") and instances.data_kind(value) is None


def describe_set_up(value: object) -> str:
    """Say what is in a place that is not stored, in words that differ if the script puts other code there."""
    if value is None:
        return "nothing"
    if isinstance(value, functools.partial):
        value = value.func
    if isinstance(value, CODE):
        return str(getattr(value, "__name__", "an object"))
    return "an object"
