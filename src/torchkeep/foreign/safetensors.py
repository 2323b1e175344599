"""The safetensors format: a length, a JSON header of that length, then the tensors' bytes."""

from math import prod
from typing import Any

import torch

from torchkeep.errors import DamagedError, UnsupportedError
from torchkeep.foreign.documents import parse_json
from torchkeep.foreign.parsed import Parsed
from torchkeep.foreign.strided import Span, StridedTensor
from torchkeep.storage.store import Reader, read_bytes
from torchkeep.tensors import dtypes

_MAX_DIMENSIONS = 64
_NEWER = {
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}
_DTYPES = {code: dtype for dtype, code in dtypes.SAFETENSORS.items()} | {
    code: dtypes.BY_NAME[name] for code, name in _NEWER.items() if name in dtypes.BY_NAME
}


def recognises(reader: Reader) -> bool:
    return reader.size > 8 and read_bytes(reader, 4, 5) == b"\0\0\0\0{"


def parse(reader: Reader) -> Parsed:
    start = 8 + int.from_bytes(read_bytes(reader, 0, 8), "little")
    if start > reader.size:
        raise _cut_short(reader, start)
    header = parse_json(reader, 8, start - 8)
    header.pop("__metadata__", None)
    entries = {name: _entry(reader, name, entry) for name, entry in header.items()}

    end = 0
    for first, last in sorted(entry[2:] for entry in entries.values()):
        if first != end:
            raise _damaged(reader, "its tensors overlap or leave a gap")
        end = last
    if start + end > reader.size:
        raise _cut_short(reader, start + end)
    if start + end < reader.size:
        raise _damaged(reader, f"{reader.size - start - end:,} bytes follow its last tensor")

    tree = {
        name: StridedTensor(Span(reader, start + first, last - first), dtype, shape, name=name)
        for name, (dtype, shape, first, last) in entries.items()
    }
    return Parsed("safetensors", tree)


def _entry(reader: Reader, name: str, entry: Any) -> tuple[torch.dtype, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [first, last]} if (
            len(shape) <= _MAX_DIMENSIONS
            and all(type(number) is int and number >= 0 for number in (*shape, first, last))
            and prod(size or 1 for size in shape) < 1 << 59
        ):
            pass
        case _:
            raise _damaged(reader, f"its header does not describe {name:.200}")
    dtype = _DTYPES.get(code)
    if dtype is None:
        raise UnsupportedError(
            f"{reader.location} holds {name:.200} as {code:.20}, a dtype that this torch lacks. Upgrade torch."
        )
    if code == "F4":  # The file counts values, and torch pairs of them.
        if not shape or shape[-1] % 2:
            raise UnsupportedError(
                f"{reader.location} holds {name:.200} in rows of 4-bit values that torch cannot pair."
            )
        shape[-1] //= 2
    if last - first != prod(shape) * dtype.itemsize:
        raise _damaged(reader, f"the shape of {name:.200} does not fit its bytes")
    return dtype, tuple(shape), first, last


def _cut_short(reader: Reader, needed: int) -> DamagedError:
    return _damaged(reader, f"it is cut short, at {reader.size:,} of at least {needed:,} bytes")


def _damaged(reader: Reader, fact: str) -> DamagedError:
    return DamagedError(f"{reader.location} is damaged: {fact}. Download or copy it again.")
