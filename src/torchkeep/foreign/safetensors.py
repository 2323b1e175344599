"""Reads the safetensors format: a length, a JSON header of that length, then the tensors' bytes."""

from math import prod
from typing import Any, NamedTuple

import torch

from torchkeep.errors import DamagedError, UnsupportedError
from torchkeep.foreign.documents import parse_json
from torchkeep.foreign.parsing import Parsed, damaged, first_bytes
from torchkeep.foreign.spans import MAX_DIMENSIONS, Span, StridedTensor, nonzero_product
from torchkeep.storage.store import Reader, read_bytes
from torchkeep.tensors import dtypes

_LENGTH_BYTES = 8
_ELEMENT_LIMIT = 1 << 59
_DTYPES = {code: dtype for dtype, code in dtypes.NEWEST_SAFETENSORS.items()}


class SafetensorsTensor(StridedTensor):
    """A tensor of such a file. Writers sort them, so its place among the others says nothing about the model."""


class _HeaderEntry(NamedTuple):
    """What the header says of one tensor. `start` and `stop` count bytes from the end of the header."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    stop: int


def recognises(reader: Reader) -> bool:
    return has_signature(first_bytes(reader, _LENGTH_BYTES + 1))


def has_signature(head: bytes) -> bool:
    """Whether a file starts with a 64-bit length under 4 GiB, followed by a JSON object."""
    return head[4:9] == b"\0\0\0\0{"


def parse(reader: Reader) -> Parsed:
    header, data_start = read_header(reader)
    header.pop("__metadata__", None)
    entries = {name: _header_entry(reader, name, fields) for name, fields in header.items()}

    data_size = 0
    for start, stop in sorted((entry.start, entry.stop) for entry in entries.values()):
        if start != data_size:
            raise damaged(reader.location, "its tensors overlap or leave a gap")
        data_size = stop
    expected_size = data_start + data_size
    if reader.size < expected_size:
        raise _cut_short(reader, expected_size)
    if reader.size > expected_size:
        raise damaged(reader.location, f"{reader.size - expected_size:,} bytes follow its last tensor")

    tree = {}
    for name, entry in entries.items():
        span = Span(reader, data_start + entry.start, entry.stop - entry.start)
        tree[name] = SafetensorsTensor(span, entry.dtype, entry.shape, name=name)
    return Parsed("safetensors", tree)


def read_header(reader: Reader) -> tuple[dict[str, Any], int]:
    """Return the header, and where the tensors' bytes begin."""
    header_size = int.from_bytes(read_bytes(reader, 0, _LENGTH_BYTES), "little")
    data_start = _LENGTH_BYTES + header_size
    if data_start > reader.size:
        raise _cut_short(reader, data_start)
    return parse_json(reader, _LENGTH_BYTES, header_size), data_start


def _header_entry(reader: Reader, name: str, fields: Any) -> _HeaderEntry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]}:
            is_valid = _are_possible(shape, start, stop)
        case _:
            is_valid = False
    if not is_valid:
        raise damaged(reader.location, f"its header does not describe {name:.200}")
    dtype = _DTYPES.get(code)
    if dtype is None:
        raise UnsupportedError(
            f"{reader.location} holds {name:.200} as {code:.20}, a dtype that this torch lacks. Upgrade torch."
        )
    if code == "F4":  # The file counts 4-bit values, and torch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise UnsupportedError(
                f"{reader.location} holds {name:.200} in rows of 4-bit values that torch cannot pair."
            )
        shape[-1] //= 2
    if stop - start != prod(shape) * dtype.itemsize:
        raise damaged(reader.location, f"the shape of {name:.200} does not fit its bytes")
    return _HeaderEntry(dtype, tuple(shape), start, stop)


def _are_possible(shape: list[Any], start: Any, stop: Any) -> bool:
    return (
        len(shape) <= MAX_DIMENSIONS
        and all(type(number) is int and number >= 0 for number in (*shape, start, stop))
        and nonzero_product(shape) < _ELEMENT_LIMIT
    )


def _cut_short(reader: Reader, needed: int) -> DamagedError:
    return damaged(reader.location, f"it is cut short, at {reader.size:,} of at least {needed:,} bytes")
