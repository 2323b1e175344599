"""Reads NumPy's files: one array (.npy), or a zip of them (.npz)."""

import ast
import re
import warnings
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from torchkeep.errors import UnsupportedError
from torchkeep.foreign import archives
from torchkeep.foreign.parsing import MemoryReader, Parsed, damaged, first_bytes
from torchkeep.foreign.pickle_tree import parse_pickle
from torchkeep.foreign.spans import Span, StridedTensor, nonzero_product
from torchkeep.storage.store import Reader, read_bytes
from torchkeep.tensors import dtypes
from torchkeep.tree import Array

MAGIC = b"\x93NUMPY"
_PREAMBLE_BYTES = len(MAGIC) + 2
"""The magic number is followed by a major and a minor version."""
_MAX_HEADER = 65_536
_MAX_DIMENSIONS = 31
_BYTE_LIMIT = 1 << 62
_NUMERIC_KINDS = "biufc"
_PYTHON_2_LONG = re.compile(r"(?<=\d)L(?=[,)])")


class _ArrayHeader(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    data_start: int

    def strides(self) -> tuple[int, ...]:
        """Return the array's strides, counted in items."""
        axes = range(len(self.shape))
        if self.fortran_order:
            return tuple(prod(self.shape[:axis]) for axis in axes)
        return tuple(prod(self.shape[axis + 1 :]) for axis in axes)


def recognises(reader: Reader) -> bool:
    head = first_bytes(reader, 1024)
    if head.startswith(archives.ZIP_MAGIC):
        return archives.first_zip_name(head).endswith(b".npy")
    return head.startswith(MAGIC)


def parse(reader: Reader) -> Parsed:
    if read_bytes(reader, 0, len(MAGIC)) == MAGIC:
        return _parse_array(Span(reader, 0, reader.size), "its array", reader)
    arrays = {}
    for name, member in archives.zip_members(reader).items():
        if name.endswith(".npy"):
            arrays[name.removesuffix(".npy")] = _parse_array(member, name, reader)
        else:
            # This may be an array whose name is damaged. Any read of a member checks its name.
            first_bytes(member, 1)
    classes = frozenset(name for array in arrays.values() for name in array.classes)
    return Parsed("npz", {name: array.tree for name, array in arrays.items()}, checksums=True, classes=classes)


def _parse_array(span: Span, name: str, whole_file: Reader) -> Parsed:
    header = _read_header(span, name)
    dtype, shape, start = header.dtype, header.shape, header.data_start
    if dtype.hasobject:
        archives.check_inflation(whole_file, span.size)
        pickled = parse_pickle(MemoryReader(span.location, span.contents()[start:]))
        return Parsed("npy", pickled.tree, classes=pickled.classes)
    if start + prod(shape) * dtype.itemsize > span.size:
        raise damaged(span.location, f"it is cut short, within {name}")

    torch_dtype = None
    if dtype.kind in _NUMERIC_KINDS:
        torch_dtype = dtypes.BY_NAME.get(dtype.name)
    # NumPy pads its header, so that the data start at a whole number of items.
    if torch_dtype is not None and start % dtype.itemsize == 0:
        offset = start // dtype.itemsize
        swap_bytes = not dtype.isnative
        data = StridedTensor(span, torch_dtype, shape, header.strides(), offset, name=name, swap_bytes=swap_bytes)
        return Parsed("npy", Array(dtype.newbyteorder("="), shape, data))
    # Any other array is read as bytes, with one more axis for the bytes of each item.
    byte_strides = [stride * dtype.itemsize for stride in header.strides()]
    data = StridedTensor(span, torch.uint8, (*shape, dtype.itemsize), (*byte_strides, 1), start, name=name)
    return Parsed("npy", Array(dtype, shape, data))


def _read_header(reader: Reader, name: str) -> _ArrayHeader:
    invalid = damaged(reader.location, f"the header of {name} is not valid")
    preamble = read_bytes(reader, 0, _PREAMBLE_BYTES)
    if not preamble.startswith(MAGIC):
        raise invalid
    version = preamble[len(MAGIC)]
    length_bytes = 2 if version == 1 else 4
    text_size = int.from_bytes(read_bytes(reader, _PREAMBLE_BYTES, length_bytes), "little")
    if version not in (1, 2, 3) or text_size > _MAX_HEADER:
        raise UnsupportedError(
            f"{reader.location} holds {name} in npy version {version}, with a header of {text_size:,} bytes. "
            f"Versions 1 to 3 can be read, with up to {_MAX_HEADER:,}."
        )
    text_start = _PREAMBLE_BYTES + length_bytes
    text = read_bytes(reader, text_start, text_size)
    encoding = "utf-8" if version == 3 else "latin-1"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd escapes and old names of dtypes
            fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text.decode(encoding)))
            dtype = np.lib.format.descr_to_dtype(fields["descr"])
        header = _ArrayHeader(dtype, tuple(fields["shape"]), fields["fortran_order"], text_start + text_size)
    except (ValueError, TypeError, SyntaxError, LookupError, OverflowError, RecursionError, MemoryError):
        raise invalid from None
    if not _is_possible(header):
        raise invalid
    return header


def _is_possible(header: _ArrayHeader) -> bool:
    return (
        type(header.fortran_order) is bool
        and len(header.shape) <= _MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in header.shape)
        and 0 < nonzero_product(header.shape) * header.dtype.itemsize < _BYTE_LIMIT
        and header.dtype.subdtype is None
    )
