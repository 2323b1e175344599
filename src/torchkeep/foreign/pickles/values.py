"""The standard library's values, from the arguments and state that a pickle gives for them."""

import datetime
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeVar

from torchkeep.record import Record
from torchkeep.tree import Instance

T = TypeVar("T")


class Recipe(NamedTuple):
    """A `machine.Call` whose parts are values already."""

    name: str
    args: tuple[Any, ...]
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]


Builder = Callable[[Recipe], Any]
"""It raises an exception if the recipe is not what it expects."""

_FACTORIES: dict[str, type] = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (list, dict, set, tuple, int, float, bool, str, OrderedDict, Counter, deque)
}
_FACTORIES |= {"builtins.long": int, "builtins.unicode": str}  # Protocol 2 uses Python 2's names.


def record(recipe: Recipe) -> Record:
    fields = dict(recipe.pairs) | fields_of(recipe.state)
    if recipe.items:
        fields["items"] = recipe.items
    return Record(recipe.name, fields, recipe.args)


def fields_of(state: Any) -> dict[Any, Any]:
    if state is None or isinstance(state, dict):
        return dict(state or {})
    has_slots = type(state) is tuple and len(state) == 2 and isinstance(state[1], dict)
    if has_slots and (state[0] is None or isinstance(state[0], dict)):
        return {**(state[0] or {}), **state[1]}
    return {"state": state}


def expect(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}")
    return value


def as_bytes(value: Any) -> bytes | bytearray:
    if isinstance(value, bytes | bytearray):
        return value
    return expect(value, str).encode("utf-8", "surrogateescape")  # From Python 2.


def _items(recipe: Recipe) -> list[Any]:
    # Only what is spelled out: a range could be of any length.
    given = recipe.args[0] if recipe.args else ()
    return [*(given if type(given) is tuple else expect(given, list)), *recipe.items]


def _pairs(recipe: Recipe) -> dict[Any, Any]:
    given = recipe.args[0] if recipe.args else {}
    pairs = given.items() if isinstance(given, dict) else [(key, value) for key, value in _items(recipe)]
    return dict([*pairs, *recipe.pairs])


def _ordered_dict(recipe: Recipe) -> Any:
    result: Any = OrderedDict(_pairs(recipe))
    # No other attribute is kept: one called "items" would replace the method.
    if isinstance(metadata := fields_of(recipe.state).get("_metadata"), dict):
        result._metadata = metadata
    return result


def _defaultdict(recipe: Recipe) -> Any:
    factory = recipe.args[0] if recipe.args else None
    return defaultdict(_FACTORIES.get(factory.class_name) if isinstance(factory, Record) else None, recipe.pairs)


def _bytes(recipe: Recipe) -> bytes:
    match recipe.args:
        case (str(text), "latin1" | "latin-1"):
            return text.encode("latin-1")
        case (list(numbers),):
            return bytes(numbers)
    return bytes(as_bytes(*recipe.args)) if recipe.args else b""


def _from_arguments(kind: Callable[..., Any], *allowed: type) -> Builder:
    def build(recipe: Recipe) -> Any:
        if not all(isinstance(argument, allowed) for argument in recipe.args):
            raise TypeError
        return kind(*recipe.args)

    return build


def _moment(kind: Any, recipe: Recipe) -> Any:
    # The packed form is taken on trust by the constructor; replace() checks each field.
    return kind(bytes(as_bytes(recipe.args[0])), *recipe.args[1:]).replace()


def _namespace(recipe: Recipe) -> Instance:
    fields = {expect(name, str): value for name, value in fields_of(recipe.state).items()}
    return Instance("namespace", recipe.name.replace(".", ":"), fields)


_PATHS = {"Path": Path, "PosixPath": Path, "PurePosixPath": PurePosixPath}
_PATHS |= {"WindowsPath": PureWindowsPath, "PureWindowsPath": PureWindowsPath}

BUILDERS: dict[str, Builder] = {
    "builtins.dict": _pairs,
    "builtins.list": _items,
    "builtins.set": lambda recipe: set(_items(recipe)),
    "builtins.frozenset": lambda recipe: frozenset(_items(recipe)),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda recipe: bytearray(_bytes(recipe)),
    "_codecs.encode": _bytes,
    "builtins.complex": _from_arguments(complex, int, float),
    "builtins.range": _from_arguments(range, int),
    "builtins.xrange": _from_arguments(range, int),
    "builtins.slice": _from_arguments(slice, int, float, str, type(None)),
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": _defaultdict,
    "collections.Counter": lambda recipe: Counter(_pairs(recipe)),
    "collections.deque": lambda recipe: deque(_items(recipe), *recipe.args[1:]),
    "datetime.datetime": partial(_moment, datetime.datetime),
    "datetime.date": partial(_moment, datetime.date),
    "datetime.time": partial(_moment, datetime.time),
    "datetime.timedelta": _from_arguments(datetime.timedelta, int),
    "datetime.timezone": _from_arguments(datetime.timezone, datetime.timedelta, str),
    "decimal.Decimal": _from_arguments(Decimal, str),
    "argparse.Namespace": _namespace,
    "types.SimpleNamespace": _namespace,
    **{
        f"{module}.{name}": _from_arguments(kind, str)
        for module in ("pathlib", "pathlib._local")
        for name, kind in _PATHS.items()
    },
}
