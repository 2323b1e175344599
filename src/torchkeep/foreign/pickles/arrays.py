"""NumPy's dtypes, scalars and arrays. Their own `__setstate__` trusts its input, so it is never used."""

import re
from functools import partial
from math import prod
from typing import Any

import numpy as np

from torchkeep.foreign.pickles.values import Builder, Recipe, as_bytes, expect
from torchkeep.foreign.strided import is_shape
from torchkeep.tree import Assembled

_CODE = re.compile(r"[biufcSUVOMm]\d{1,9}")
_UNIT = re.compile(r"[A-Za-z]{1,7}")


def _dtype(recipe: Recipe) -> Any:
    code = recipe.args[0]
    _, order, subarray, names, fields, size, *rest = recipe.state
    if not _CODE.fullmatch(code) or order not in ("<", ">", "|", "="):
        raise ValueError
    if code[0] == "O":
        return np.dtype(object)
    if code[0] in "Mm":
        unit, count = as_bytes(rest[2][1][0]).decode(), expect(rest[2][1][1], int)
        if not _UNIT.fullmatch(unit) or count < 1:
            raise ValueError
        return np.dtype(order + code + ("" if unit == "generic" else f"[{count}{unit}]"))
    if subarray is not None:
        dtype = np.dtype((expect(subarray[0], np.dtype), expect(subarray[1], tuple)))
    elif names is not None:
        formats = [expect(fields[name][0], np.dtype) for name in expect(names, tuple)]
        offsets = [fields[name][1] for name in names]
        dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    else:
        dtype = np.dtype(order + code)
    if dtype.hasobject:
        raise ValueError("bytes from a file must not be taken for pointers")
    return dtype


def _from_bytes(data: Any, dtype: Any, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    if not is_shape(shape):
        raise ValueError
    flat = np.frombuffer(bytearray(as_bytes(data)), expect(dtype, np.dtype))
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(expect(axes, tuple))


def _scalar(recipe: Recipe) -> Any:
    dtype, data = recipe.args
    if expect(dtype, np.dtype).kind in "SU" and not dtype.itemsize:
        return dtype.type()
    return data if dtype.hasobject else _from_bytes(data, dtype, ())[()]


def _array(recipe: Recipe) -> Any:
    shape, dtype, fortran, data = expect(recipe.state, tuple)[-4:]
    if not expect(dtype, np.dtype).hasobject:
        return _from_bytes(data, dtype, shape, "F" if fortran else "C")
    if not is_shape(shape) or prod(shape) != len(expect(data, list)):
        raise ValueError
    array = _of_objects(shape, *data)
    if all(item is None or isinstance(item, str | bytes | int | float | np.generic | np.ndarray) for item in data):
        return array
    # Its items may hold tensors that are yet to be read.
    return Assembled(partial(_of_objects, shape), data)


def _of_objects(shape: tuple[int, ...], *items: Any) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


BUILDERS: dict[str, Builder] = {"numpy.dtype": _dtype}
for _core in ("numpy.core", "numpy._core"):
    BUILDERS[f"{_core}.multiarray.scalar"] = _scalar
    BUILDERS[f"{_core}.multiarray._reconstruct"] = _array
    BUILDERS[f"{_core}.numeric._frombuffer"] = lambda recipe: _from_bytes(*recipe.args)
