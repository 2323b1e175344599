"""Builds the values of the standard library and of NumPy from the arguments and state that a pickle gives for them.

NumPy's own `__setstate__` trusts its input, so it is never used.
"""

import datetime
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from math import prod
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torchkeep.foreign.spans import is_shape
from torchkeep.record import Record
from torchkeep.torch_private import set_versions
from torchkeep.tree import Assembled, Instance

T = TypeVar("T")


class Recipe(NamedTuple):
    """How a pickle says to make one object. It is a `pickle_machine.Call` whose parts have become values."""

    name: str
    args: tuple[Any, ...]
    state: Any
    items: list[Any]
    pairs: list[tuple[Any, Any]]


Builder = Callable[[Recipe], Any]
"""Makes the value for a recipe. It raises an exception, of any kind, if the recipe is not what it expects."""

_DEFAULT_FACTORIES: dict[str, type] = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (list, dict, set, tuple, int, float, bool, str, OrderedDict, Counter, deque)
}
_DEFAULT_FACTORIES |= {"builtins.long": int, "builtins.unicode": str}  # Protocol 2 uses Python 2's names.

_DTYPE_CODE = re.compile(r"[biufcSUVOMm]\d{1,9}")
_TIME_UNIT = re.compile(r"[A-Za-z]{1,7}")


def as_record(recipe: Recipe) -> Record:
    """Keep the contents of an object that no builder makes."""
    fields = dict(recipe.pairs) | fields_of(recipe.state)
    if recipe.items:
        fields["items"] = recipe.items
    return Record(recipe.name, fields, recipe.args)


def fields_of(state: Any) -> dict[Any, Any]:
    """Return an object's attributes from its pickled state. A state of a class's own design becomes one field."""
    if state is None:
        return {}
    if isinstance(state, dict):
        return dict(state)
    if type(state) is tuple and len(state) == 2:  # This is the state of an object with `__slots__`.
        attributes, slots = state
        if isinstance(attributes, dict | None) and isinstance(slots, dict):
            return {**(attributes or {}), **slots}
    return {"state": state}


def expect(value: Any, kind: type[T]) -> T:
    """Return a value from a file, or raise `TypeError` if it is not of this type."""
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind.__name__}")
    return value


def as_bytes(value: Any) -> bytes | bytearray:
    """Return a value that should be bytes. Those of Python 2 were read as text, and are turned back."""
    if isinstance(value, bytes | bytearray):
        return value
    return expect(value, str).encode("utf-8", "surrogateescape")


def _list(recipe: Recipe) -> list[Any]:
    if not recipe.args:
        return list(recipe.items)
    # Only items that are spelled out are taken: a range could be of any length.
    given = recipe.args[0]
    if type(given) is not tuple:
        expect(given, list)
    return [*given, *recipe.items]


def _dict(recipe: Recipe) -> dict[Any, Any]:
    if not recipe.args:
        return dict(recipe.pairs)
    given = recipe.args[0]
    if isinstance(given, dict):
        return dict([*given.items(), *recipe.pairs])
    given_pairs = [(key, value) for key, value in _list(recipe)]
    return dict([*given_pairs, *recipe.pairs])


def _ordered_dict(recipe: Recipe) -> OrderedDict[Any, Any]:
    result = OrderedDict(_dict(recipe))
    # No other attribute is kept: one called "items" would replace the method.
    metadata = fields_of(recipe.state).get("_metadata")
    if isinstance(metadata, dict):
        set_versions(result, metadata)
    return result


def _defaultdict(recipe: Recipe) -> Any:
    factory = None
    if recipe.args and isinstance(recipe.args[0], Record):
        factory = _DEFAULT_FACTORIES.get(recipe.args[0].class_name)
    return defaultdict(factory, recipe.pairs)


def _bytes(recipe: Recipe) -> bytes:
    match recipe.args:
        case ():
            return b""
        case (str(text), "latin1" | "latin-1"):
            return text.encode("latin-1")
        case (list(numbers),):
            return bytes(numbers)
    return bytes(as_bytes(*recipe.args))


def _from_arguments(kind: Callable[..., Any], *allowed: type) -> Builder:
    """Return a builder that calls `kind`, but only with arguments of the `allowed` types."""

    def build(recipe: Recipe) -> Any:
        if not all(isinstance(argument, allowed) for argument in recipe.args):
            raise TypeError
        return kind(*recipe.args)

    return build


def _date_or_time(kind: Any, recipe: Recipe) -> Any:
    packed, *time_zone = recipe.args
    # The constructor takes the packed form on trust; replace() checks each field.
    return kind(bytes(as_bytes(packed)), *time_zone).replace()


def _namespace(recipe: Recipe) -> Instance:
    fields = {expect(name, str): value for name, value in fields_of(recipe.state).items()}
    return Instance("namespace", recipe.name.replace(".", ":"), fields)


def _numpy_dtype(recipe: Recipe) -> Any:
    code = recipe.args[0]
    _version, byte_order, subarray, names, fields, itemsize, *rest = recipe.state
    if not _DTYPE_CODE.fullmatch(code) or byte_order not in ("<", ">", "|", "="):
        raise ValueError
    if code.startswith("O"):
        return np.dtype(object)
    if code.startswith(("M", "m")):
        _alignment, _flags, metadata = rest[:3]
        return np.dtype(byte_order + code + _time_unit(metadata))
    if subarray is not None:
        base, shape = subarray[:2]
        dtype = np.dtype((expect(base, np.dtype), expect(shape, tuple)))
    elif names is not None:
        formats, offsets = [], []
        for name in expect(names, tuple):
            field_dtype, offset = fields[name][:2]
            formats.append(expect(field_dtype, np.dtype))
            offsets.append(offset)
        dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
    else:
        dtype = np.dtype(byte_order + code)
    if dtype.hasobject:
        raise ValueError("bytes from a file must not be taken for pointers")
    return dtype


def _time_unit(metadata: Any) -> str:
    """Return the "[10ms]" that ends the code of a datetime or timedelta dtype."""
    _user_metadata, resolution = metadata[:2]
    encoded_unit, count = resolution[:2]
    unit = as_bytes(encoded_unit).decode()
    if not _TIME_UNIT.fullmatch(unit) or expect(count, int) < 1:
        raise ValueError
    if unit == "generic":
        return ""
    return f"[{count}{unit}]"


def _array_from_bytes(data: Any, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    if not is_shape(shape):
        raise ValueError
    flat = np.frombuffer(bytearray(as_bytes(data)), expect(dtype, np.dtype))
    if axes is None:
        return flat.reshape(shape, order=order)
    return flat.reshape(shape).transpose(expect(axes, tuple))


def _numpy_scalar(recipe: Recipe) -> Any:
    dtype, data = recipe.args
    is_empty_string = expect(dtype, np.dtype).kind in "SU" and not dtype.itemsize
    if is_empty_string:
        return dtype.type()
    if dtype.hasobject:
        return data
    return _array_from_bytes(data, dtype, shape=())[()]


def _numpy_array(recipe: Recipe) -> Any:
    shape, dtype, fortran_order, data = expect(recipe.state, tuple)[-4:]
    if not expect(dtype, np.dtype).hasobject:
        return _array_from_bytes(data, dtype, shape, "F" if fortran_order else "C")
    if not is_shape(shape) or prod(shape) != len(expect(data, list)):
        raise ValueError
    array = _array_of_objects(shape, *data)
    if all(item is None or isinstance(item, str | bytes | int | float | np.generic | np.ndarray) for item in data):
        return array
    # Its items may hold tensors that are yet to be read.
    return Assembled(partial(_array_of_objects, shape), data)


def _array_of_objects(shape: tuple[int, ...], *items: Any) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


_PATH_CLASSES = {
    "Path": Path,
    "PosixPath": Path,
    "PurePosixPath": PurePosixPath,
    "WindowsPath": PureWindowsPath,
    "PureWindowsPath": PureWindowsPath,
}

BUILDERS: dict[str, Builder] = {
    "builtins.dict": _dict,
    "builtins.list": _list,
    "builtins.set": lambda recipe: set(_list(recipe)),
    "builtins.frozenset": lambda recipe: frozenset(_list(recipe)),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda recipe: bytearray(_bytes(recipe)),
    "_codecs.encode": _bytes,
    "builtins.complex": _from_arguments(complex, int, float),
    "builtins.range": _from_arguments(range, int),
    "builtins.xrange": _from_arguments(range, int),
    "builtins.slice": _from_arguments(slice, int, float, str, type(None)),
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": _defaultdict,
    "collections.Counter": lambda recipe: Counter(_dict(recipe)),
    "collections.deque": lambda recipe: deque(_list(recipe), *recipe.args[1:]),
    "datetime.datetime": partial(_date_or_time, datetime.datetime),
    "datetime.date": partial(_date_or_time, datetime.date),
    "datetime.time": partial(_date_or_time, datetime.time),
    "datetime.timedelta": _from_arguments(datetime.timedelta, int),
    "datetime.timezone": _from_arguments(datetime.timezone, datetime.timedelta, str),
    "decimal.Decimal": _from_arguments(Decimal, str),
    "argparse.Namespace": _namespace,
    "types.SimpleNamespace": _namespace,
    "numpy.dtype": _numpy_dtype,
}
"""The builder for each name that a pickle may call."""

# These modules have different names in different releases of Python and of NumPy.
for _module in ("pathlib", "pathlib._local"):
    for _name, _kind in _PATH_CLASSES.items():
        BUILDERS[f"{_module}.{_name}"] = _from_arguments(_kind, str)
for _module in ("numpy.core", "numpy._core"):
    BUILDERS[f"{_module}.multiarray.scalar"] = _numpy_scalar
    BUILDERS[f"{_module}.multiarray._reconstruct"] = _numpy_array
    BUILDERS[f"{_module}.numeric._frombuffer"] = lambda recipe: _array_from_bytes(*recipe.args)
