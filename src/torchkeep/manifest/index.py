"""Reads and writes an entry's index, which holds its values and says where each of its tensors lies."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchkeep.errors import DamagedError, UnsupportedError
from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.manifest import Entry, JsonLimits, expect
from torchkeep.storage.store import Store, join, read_bytes

BLOCK = 4 << 20
"""How many bytes of a tensor each hash covers."""
_LARGEST_BLOCK = 8 << 20
# A chunk takes three lists, and a tensor four more.
_LIMITS = JsonLimits(size=1 << 30, containers=50_000_000)


class Header(NamedTuple):
    """The bytes of a data file that come before its first tensor."""

    file: str
    size: int
    hash: str


class Chunk(NamedTuple):
    """A box of a tensor, stored in row-major order."""

    file: int
    """A position in the index's headers."""
    start: int
    """Its first byte in that file."""
    offset: tuple[int, ...]
    """Where its first element lies in the whole tensor."""
    shape: tuple[int, ...]
    hashes: str
    """The hashes of its blocks, one after another."""


class TensorRecord(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]


@dataclass(frozen=True)
class Index:
    value: Any
    """Tagged JSON that refers to the tensors by name."""
    headers: list[Header]
    tensors: dict[str, TensorRecord]
    block: int = BLOCK

    def to_bytes(self, name: str) -> bytes:
        fields = {"block": self.block, "headers": self.headers, "value": self.value, "tensors": self.tensors}
        text = json.dumps(fields, separators=(",", ":"), allow_nan=False, check_circular=False)
        data = filenames.signature(name) + text.removeprefix("{").encode()  # the signature opens the object
        if excess := _LIMITS.excess(data):
            raise UnsupportedError(f"{name} would have {excess}. Split that entry, or keep long lists as tensors.")
        return data


def read_index(store: Store, folder: str, entry: Entry) -> Index:
    """Read an entry's index, and check it against the hash in the manifest."""
    reader = store.open(join(folder, entry.index))
    if reader.size > _LIMITS.size:
        raise DamagedError(f"{reader.location} is damaged: it is far too large.")
    data = read_bytes(reader)
    if digest(data) != entry.hash:
        raise DamagedError(f"{reader.location} is damaged: it does not match its hash.")
    if excess := _LIMITS.excess(data):
        raise DamagedError(f"{reader.location} is damaged: it has {excess}, which is the limit.")
    try:
        return _parse_index(json.loads(data), entry)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{reader.location} is damaged: it is not a valid index ({error!r:.100}).") from error


def _parse_index(fields: dict[str, Any], entry: Entry) -> Index:
    headers = [Header(file, expect(size, int), hashed) for file, size, hashed in fields["headers"]]
    if not all(header.file in entry.files for header in headers):
        raise ValueError("it names a file that the manifest does not")
    block = expect(fields["block"], int)
    if not 0 < block <= _LARGEST_BLOCK or block % 16 != 0:
        raise ValueError("its block size is out of range")
    tensors = {}
    for name, (dtype, shape, rows) in fields["tensors"].items():
        chunks = [Chunk(file, start, tuple(offset), tuple(size), hashes) for file, start, offset, size, hashes in rows]
        tensors[name] = TensorRecord(dtype, tuple(shape), chunks)
    return Index(fields["value"], headers, tensors, block)
