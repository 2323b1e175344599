"""Reading one entry of a torchkeep checkpoint. Of the ranks' own indexes, only those that are needed are read."""

import json
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.manifest.index import Chunk, Index, IndexFile, Shard, Split, read_index, reporting_damage
from torchkeep.manifest.manifest import Entry
from torchkeep.state.decode import decode
from torchkeep.storage.store import Location, join
from torchkeep.tensors.boxes import Box
from torchkeep.tensors.chunked import ChunkedTensor, ChunkFile, StoredTensor, check_cover

_BOXES_REMEMBERED = 64


class _OpenIndex(NamedTuple):
    path: Location
    contents: Index
    files: list[ChunkFile]
    """One for each of its headers."""

    def listed_tensors(self) -> dict[str, StoredTensor]:
        index = self.contents
        return {name: ChunkedTensor(name, index.record(name), self.files, index.block) for name in index.tensors}


class _Indexes:
    """The indexes of one entry. The entry's own is read at once, and a rank's when it is first asked for."""

    def __init__(self, checkpoint: StoredCheckpoint, entry: Entry) -> None:
        self._store, self._folder, self._entry = checkpoint.store, checkpoint.folder, entry
        self._files: dict[str, ChunkFile] = {}  # two indexes may name one file, which is to be opened once
        self._by_rank: dict[int, _OpenIndex] = {}
        self.main = self._open(None)

    def of_rank(self, rank: int) -> _OpenIndex:
        if rank not in self._by_rank:
            self._by_rank[rank] = self._open(self.main.contents.ranks[rank])
        return self._by_rank[rank]

    def _open(self, of_rank: IndexFile | None) -> _OpenIndex:
        store, folder, entry = self._store, self._folder, self._entry
        index = read_index(store, folder, entry, of_rank)
        files = []
        for header in index.headers:
            files.append(
                self._files.setdefault(header.file, ChunkFile(store, folder, header, entry.files[header.file]))
            )
        name = entry.index if of_rank is None else of_rank.name
        return _OpenIndex(store.location(join(folder, name)), index, files)


class _ShardFinder:
    """Finds the shards of a split that overlap a box. It remembers, since a rank asks the same for many tensors."""

    def __init__(self, split: Split) -> None:
        check_cover("a sharded tensor", split.shape, split.shards)
        self.shape = split.shape
        self.overlapping = lru_cache(_BOXES_REMEMBERED)(partial(_overlapping, split.shards))


def _overlapping(shards: list[Shard], box: Box) -> list[Shard]:
    return [shard for shard in shards if Box(shard.offset, shard.shape).overlap(box)]


class _TensorOfShards(StoredTensor):
    """A tensor whose chunks are listed in the indexes of the ranks that wrote them."""

    def __init__(self, name: str, dtype_name: str, finder: _ShardFinder, indexes: _Indexes) -> None:
        super().__init__(name, dtype_name, finder.shape, indexes.main.contents.block)
        self._dtype_name, self._finder, self._indexes = dtype_name, finder, indexes

    def chunks_in(self, box: Box) -> list[tuple[ChunkFile, Chunk]]:
        shards = self._finder.overlapping(Box(tuple(box.offset), tuple(box.shape)))
        return [self._chunk_of(shard) for shard in shards]

    def _chunk_of(self, shard: Shard) -> tuple[ChunkFile, Chunk]:
        path, index, files = self._indexes.of_rank(shard.rank)
        with reporting_damage(path):
            record = index.record(self._name)
            if (record.dtype, record.shape, index.block) == (self._dtype_name, self.shape, self._block):
                for chunk in record.chunks:
                    if chunk.offset == shard.offset and chunk.shape == shard.shape:
                        # The shard's numbers have been checked. The chunk's could be floats that equal them.
                        chunk = Chunk(chunk.file, chunk.start, shard.offset, shard.shape, chunk.hashes)
                        self._check_is_in_file(chunk, files[chunk.file])
                        return files[chunk.file], chunk
            raise ValueError(f"it lacks its shard of {self._name}")


class EntryReader:
    """Reads one entry. Its index is verified at once, and the ranks' indexes and the tensors as they are read."""

    def __init__(self, checkpoint: StoredCheckpoint, name: str) -> None:
        entry = checkpoint.manifest.entries[name]
        self._world_size = checkpoint.manifest.world_size
        self._size = sum(entry.files.values())
        self._indexes = _Indexes(checkpoint, entry)
        self._path, self._index, _ = self._indexes.main
        with reporting_damage(self._path):
            self._tensors = self._indexes.main.listed_tensors()
            finders = [_ShardFinder(split) for split in self._index.splits]
            for key, (dtype_name, split) in self._index.sharded.items():
                self._tensors[key] = _TensorOfShards(key, dtype_name, finders[split], self._indexes)
            self._check_size(self._tensors)

    def tree(self, rank: int | None = None) -> Any:
        """Return the entry as `rank` saved it, or by default as the first rank that had a value did.

        The trees of all ranks share their tensors, so that what the ranks have in common is read once.
        """
        if not self._index.per_rank:
            with reporting_damage(self._path):
                return decode(self._index.value, self._tensors, rank)
        rank_count = len(self._index.ranks)
        if rank is not None:
            return self._own_tree(rank % rank_count)
        return next((tree for tree in map(self._own_tree, range(rank_count)) if tree is not None), None)

    def differs_by_rank(self) -> bool:
        if self._index.per_rank:
            return True
        with reporting_damage(self._path):
            return self._world_size > 1 and '"$": "per_rank"' in json.dumps(self._index.value)

    def _own_tree(self, rank: int) -> Any:
        if self._index.ranks[rank] is None:
            return None
        own = self._indexes.of_rank(rank)
        with reporting_damage(own.path):
            tensors = own.listed_tensors()
            self._check_size(tensors)
            return decode(own.contents.value, tensors)

    def _check_size(self, tensors: dict[str, StoredTensor]) -> None:
        if sum(tensor.nbytes for tensor in tensors.values()) > self._size:
            raise ValueError("its tensors are larger than its files")
