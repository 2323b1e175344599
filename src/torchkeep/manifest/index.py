"""Reads and writes an entry's index, which holds its values and says where each of its tensors lies.

Each rank describes its own shards, and its own value of a per-rank entry, in an index of its own. The entry's index
then says only which rank has which box, and holds the hash of each rank's index.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError, UnsupportedError
from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.manifest import Entry, JsonLimits, expect
from torchkeep.storage.store import Location, Store, join, read_bytes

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


TensorRow = tuple[str, tuple[int, ...], Sequence[tuple[int, int, tuple[int, ...], tuple[int, ...], str]]]
"""A `TensorRecord` in plain tuples, or in lists if it comes from JSON.

Python's garbage collector forgets plain tuples. Named ones for each of many tensors would make it stop training to
walk the whole heap.
"""


class IndexFile(NamedTuple):
    name: str
    hash: str


class Shard(NamedTuple):
    """A box of a tensor, and the rank whose index has its chunk."""

    rank: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]


class Split(NamedTuple):
    """One way in which the ranks have divided a shape. A model has many tensors, but only a few splits."""

    shape: tuple[int, ...]
    shards: list[Shard]


class ShardedRecord(NamedTuple):
    dtype: str
    split: int
    """A position in the index's splits."""


@dataclass(frozen=True)
class Index:
    value: Any
    """Tagged JSON that refers to the tensors by name."""
    headers: list[Header]
    tensors: dict[str, TensorRow]
    block: int = BLOCK
    ranks: list[IndexFile | None] = field(default_factory=list)
    """For each rank, its own index if it has one. The fields below are stored only if this is not empty."""
    per_rank: bool = False
    """Whether each rank's index holds all of that rank's entry, and this one nothing."""
    splits: list[Split] = field(default_factory=list)
    sharded: dict[str, ShardedRecord] = field(default_factory=dict)
    """The tensors whose chunks are in the ranks' indexes."""

    def record(self, name: str) -> TensorRecord:
        """Return what the index says of a tensor. It has not been checked, so this belongs in `reporting_damage`."""
        dtype, shape, rows = self.tensors[name]
        chunks = [Chunk(file, start, tuple(offset), tuple(size), hashes) for file, start, offset, size, hashes in rows]
        return TensorRecord(dtype, tuple(shape), chunks)

    def to_bytes(self, name: str) -> bytes:
        fields = {"block": self.block, "headers": self.headers, "value": self.value, "tensors": self.tensors}
        if self.ranks:
            fields |= {"ranks": self.ranks, "per_rank": self.per_rank, "splits": self.splits, "sharded": self.sharded}
        text = json.dumps(fields, separators=(",", ":"), allow_nan=False, check_circular=False)
        data = filenames.signature(name) + text.removeprefix("{").encode()  # the signature opens the object
        if excess := _LIMITS.excess(data):
            raise UnsupportedError(f"{name} would have {excess}. Split that entry, or keep long lists as tensors.")
        return data


def read_index(store: Store, folder: str, entry: Entry, of_rank: IndexFile | None = None) -> Index:
    """Read an entry's index, or one of those that it lists in `ranks`, and check it against its hash."""
    name, expected_hash = of_rank or (entry.index, entry.hash)
    with reporting_damage(store.location(join(folder, name))):
        reader = store.open(join(folder, name))
        if reader.size > _LIMITS.size:
            raise DamagedError(f"{reader.location} is damaged: it is far too large.")
        data = read_bytes(reader)
        if digest(data) != expected_hash:
            raise DamagedError(f"{reader.location} is damaged: it does not match its hash.")
        if excess := _LIMITS.excess(data):
            raise DamagedError(f"{reader.location} is damaged: it has {excess}, which is the limit.")
        return _parse_index(json.loads(data), entry)


@contextmanager
def reporting_damage(index: Location) -> Iterator[None]:
    """An index that torchkeep did not write fails with one of Python's own errors, which names no file."""
    try:
        yield
    except NotFoundError:
        raise DamagedError(f"{index} is damaged: it is missing.") from None
    except TorchkeepError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise DamagedError(f"{index} is damaged: it is not a valid index ({error!r:.100}).") from error


def _parse_index(fields: dict[str, Any], entry: Entry) -> Index:
    headers = [Header(file, expect(size, int), hashed) for file, size, hashed in fields["headers"]]
    if not all(header.file in entry.files for header in headers):
        raise ValueError("it names a file that the manifest does not")
    block = expect(fields["block"], int)
    if not 0 < block <= _LARGEST_BLOCK or block % 16 != 0:
        raise ValueError("its block size is out of range")
    tensors = expect(fields["tensors"], dict)
    if "ranks" not in fields:
        return Index(fields["value"], headers, tensors, block)

    ranks = [None if file is None else IndexFile(*file) for file in fields["ranks"]]
    names = [file.name for file in ranks if file is not None]
    if not names or len(set(names)) < len(names) or not all(name in entry.files for name in names):
        raise ValueError("its ranks' indexes are not those in the manifest")
    splits = [_parse_split(shape, shards, ranks) for shape, shards in fields["splits"]]
    sharded = {name: ShardedRecord(dtype, expect(split, int)) for name, (dtype, split) in fields["sharded"].items()}
    return Index(fields["value"], headers, tensors, block, ranks, expect(fields["per_rank"], bool), splits, sharded)


def _parse_split(shape: list[int], rows: list[Any], ranks: list[IndexFile | None]) -> Split:
    shards = [Shard(rank, tuple(offset), tuple(size)) for rank, offset, size in rows]
    if any(ranks[shard.rank] is None for shard in shards):
        raise ValueError("a shard belongs to a rank that has no index")
    return Split(tuple(shape), shards)
