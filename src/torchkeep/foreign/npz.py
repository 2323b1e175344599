"""NumPy's files: one array (.npy), or a zip of them (.npz)."""

import ast
import re
import warnings
from math import prod
from typing import Any

import numpy as np
import torch

from torchkeep.errors import DamagedError, UnsupportedError
from torchkeep.foreign import archives, pickles
from torchkeep.foreign.parsed import Parsed
from torchkeep.foreign.spans import InMemory
from torchkeep.foreign.strided import Span, StridedTensor
from torchkeep.storage.store import Reader, read_bytes
from torchkeep.tensors import dtypes
from torchkeep.tree import Array

_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 65_536
_MAX_DIMENSIONS = 31
_ZIP_HEADER = 30
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=[,)])")


def recognises(reader: Reader) -> bool:
    head = read_bytes(reader, 0, min(reader.size, 1024))
    first_member = head[_ZIP_HEADER : _ZIP_HEADER + int.from_bytes(head[26:28], "little")]
    return head.startswith(_MAGIC) or (head.startswith(b"PK\3\4") and first_member.endswith(b".npy"))


def parse(reader: Reader) -> Parsed:
    if read_bytes(reader, 0, len(_MAGIC)) == _MAGIC:
        return _array(Span(reader, 0, reader.size), "its array", reader)
    arrays = {}
    for name, member in archives.zip_members(reader).items():
        if name.endswith(".npy"):
            arrays[name.removesuffix(".npy")] = _array(member, name, reader)
        else:  # reading checks its name, which may be an array's, damaged
            read_bytes(member, 0, min(member.size, 1))
    classes = frozenset(name for array in arrays.values() for name in array.classes)
    return Parsed("npz", {name: array.tree for name, array in arrays.items()}, checksums=True, classes=classes)


def _array(span: Span, name: str, file: Reader) -> Parsed:
    dtype, shape, fortran, start = _header(span, name)
    if dtype.hasobject:
        archives.check_inflation(file, span.size)
        pickled = pickles.parse(InMemory(span.location, span.contents()[start:]))
        return Parsed("npy", pickled.tree, classes=pickled.classes)
    if start + prod(shape) * dtype.itemsize > span.size:
        raise DamagedError(f"{span.location} is damaged: it is cut short, within {name}. Get it again.")

    strides = tuple(prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape)))
    own = dtypes.BY_NAME.get(dtype.name) if dtype.kind in "biufc" else None
    # NumPy pads its header, so that the data start at a whole number of items.
    if own is not None and start % dtype.itemsize == 0:
        offset = start // dtype.itemsize
        data = StridedTensor(span, own, shape, strides, offset, name=name, swap_bytes=not dtype.isnative)
        return Parsed("npy", Array(dtype.newbyteorder("="), shape, data))
    strides = (*(stride * dtype.itemsize for stride in strides), 1)
    data = StridedTensor(span, torch.uint8, (*shape, dtype.itemsize), strides, start, name=name)
    return Parsed("npy", Array(dtype, shape, data))


def _header(reader: Reader, name: str) -> tuple[np.dtype[Any], tuple[int, ...], bool, int]:
    """The dtype, the shape, whether the order is Fortran's, and where the data start."""
    damaged = DamagedError(f"{reader.location} is damaged: the header of {name} is not valid. Get it again.")
    head = read_bytes(reader, 0, 8)
    version = head[6]
    if not head.startswith(_MAGIC):
        raise damaged
    width = 2 if version == 1 else 4
    size = int.from_bytes(read_bytes(reader, 8, width), "little")
    if version not in (1, 2, 3) or size > _MAX_HEADER:
        raise UnsupportedError(
            f"{reader.location} holds {name} in npy version {version}, with a header of {size:,} bytes. "
            f"Versions 1 to 3 can be read, with up to {_MAX_HEADER:,}."
        )
    text = read_bytes(reader, 8 + width, size)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd escapes and old names of dtypes
            fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text.decode("utf-8" if version == 3 else "latin-1")))
            dtype, shape = np.lib.format.descr_to_dtype(fields["descr"]), tuple(fields["shape"])
        fortran = fields["fortran_order"]
    except (ValueError, TypeError, SyntaxError, LookupError, OverflowError, RecursionError, MemoryError):
        raise damaged from None
    if not (
        type(fortran) is bool
        and len(shape) <= _MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
        and 0 < prod(size or 1 for size in shape) * dtype.itemsize < 1 << 62
        and dtype.subdtype is None
    ):
        raise damaged
    return dtype, shape, fortran, 8 + width + size
