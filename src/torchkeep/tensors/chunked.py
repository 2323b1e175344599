"""Reads a tensor from its stored chunks, and checks each block against its hash."""

import secrets
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from math import prod

import torch

from torchkeep.errors import DamagedError, NotFoundError, UnsupportedError
from torchkeep.manifest.hashing import DIGITS, digest
from torchkeep.manifest.index import Chunk, Header, Shard, TensorRecord
from torchkeep.storage.store import Reader, Store, join, read_bytes
from torchkeep.tensors import dtypes, raw
from torchkeep.tensors.boxes import Box, Shape, boxes_of_range, split
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.read_steps import RangeStep, Read, scratch

_MAX_DIMENSIONS = 64


class ChunkFile:
    """A data file. It is opened, and its header checked, when it is first needed.

    It then stays open, so that pruning by a live run cannot take it away in the middle of a load.
    """

    def __init__(self, store: Store, folder: str, header: Header, size: int) -> None:
        self._store, self._path, self._header = store, join(folder, header.file), header
        self._reader: Reader | None = None
        self.size = size

    def open(self) -> Reader:
        if self._reader is None:
            try:
                reader = self._store.open(self._path)
            except NotFoundError:
                raise DamagedError(f"{self._store.location(self._path)} is damaged: it is missing.") from None
            if reader.size != self.size:
                raise DamagedError(
                    f"{reader.location} is damaged: it has {reader.size:,} bytes instead of {self.size:,}."
                )
            if digest(read_bytes(reader, 0, self._header.size)) != self._header.hash:
                raise DamagedError(f"{reader.location} is damaged: its header does not match its hash.")
            self._reader = reader
        return self._reader


class StoredTensor(LazyTensor):
    """A tensor in one of torchkeep's own checkpoints. Its chunks may lie in several files."""

    def __init__(self, name: str, dtype_name: str, shape: Shape, block: int) -> None:
        dtype = dtypes.BY_NAME.get(dtype_name)
        if dtype is None or dtype in dtypes.QUANTISED:
            raise UnsupportedError(f"{name} has the dtype {dtype_name}, which this torch lacks. Upgrade torch.")
        self.dtype, self.shape = dtype, shape
        self._name, self._block = name, block

    def chunks_in(self, box: Box) -> list[tuple[ChunkFile, Chunk]]:
        """Return the chunks that overlap the box, each with its file."""
        raise NotImplementedError

    def empty(self, device: torch.device = raw.CPU) -> torch.Tensor:
        # Opening the files checks their sizes, so that no memory is given to a size that the manifest only claims.
        for file, _ in self.chunks_in(Box.whole(self.shape)):
            file.open()
        return super().empty(device)

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterable[Read]:
        memory = None
        if into is not None and into.dtype == self.dtype and raw.is_plain_memory(into):
            memory = raw.bytes_of(into)
        size, chunks = self.nbytes, self.chunks_in(box)
        is_one_block = len(chunks) == 1 and 0 < size <= self._block
        if not is_one_block or box.shape != self.shape:
            return self._reads_of_blocks(chunks, box, into, memory)
        # Most tensors are small and wanted whole. Working out which blocks they need would take longer than the read.
        file, chunk = chunks[0]
        if memory is not None:
            return [self._step_into_place(file.open(), chunk, 0, memory)]
        return [self._step_through_scratch(file.open(), chunk, 0, size, box, into)]

    def _reads_of_blocks(
        self, chunks: list[tuple[ChunkFile, Chunk]], box: Box, into: torch.Tensor | None, memory: memoryview | None
    ) -> Iterator[Read]:
        """`memory` is that of `into`, if blocks can be read straight into it."""
        itemsize = self.dtype.itemsize
        for file, chunk in chunks:
            stored = Box(chunk.offset, chunk.shape)
            shared = stored.overlap(box)
            reader = file.open()
            # A chunk of whole rows lies in the file as it does in memory, and so can be read straight into place.
            has_whole_rows = chunk.shape[1:] == box.shape[1:] and chunk.offset[1:] == box.offset[1:]
            chunk_in_memory = 0  # negative if the chunk begins before the box
            if has_whole_rows and box.shape:
                chunk_in_memory = (chunk.offset[0] - box.offset[0]) * prod(box.shape[1:]) * itemsize
            size = prod(chunk.shape) * itemsize
            for start in range(0, size, self._block):
                stop = min(size, start + self._block)
                first, last = chunk_in_memory + start, chunk_in_memory + stop
                if memory is not None and has_whole_rows and first >= 0 and last <= len(memory):
                    yield self._step_into_place(reader, chunk, start, memory[first:last])
                elif shared == stored or _elements_overlap(chunk, start // itemsize, stop // itemsize, box):
                    yield self._step_through_scratch(reader, chunk, start, stop, box, into)

    def _step_into_place(self, reader: Reader, chunk: Chunk, start: int, place: memoryview) -> Read:
        in_file = chunk.start + start
        read_from = partial(self._read, chunk, start, place)
        return len(place), RangeStep(reader, in_file, in_file + len(place), is_last_time=True, read_from=read_from)

    def _step_through_scratch(
        self, reader: Reader, chunk: Chunk, start: int, stop: int, box: Box, into: torch.Tensor | None
    ) -> Read:
        read_from = partial(self._read_and_copy, chunk, start, stop, box, into)
        is_last_time = into is not None  # what is only checked now is read again to be loaded
        return stop - start, RangeStep(reader, chunk.start + start, chunk.start + stop, is_last_time, read_from)

    def _read(self, chunk: Chunk, start: int, buffer: memoryview, reader: Reader) -> None:
        """Read the block that begins at byte `start` of the chunk into the buffer, and check its hash."""
        reader.read_into(chunk.start + start, buffer)
        first_digit = start // self._block * DIGITS
        if digest(buffer) != chunk.hashes[first_digit : first_digit + DIGITS]:
            raise DamagedError(f"{reader.location} is damaged: {self._name} does not match its hash.")

    def _read_and_copy(
        self, chunk: Chunk, start: int, stop: int, box: Box, into: torch.Tensor | None, reader: Reader
    ) -> None:
        """Read and check one block in scratch memory, then copy what lies in the box to `into`, if that is given."""
        buffer = scratch(stop - start, into)
        self._read(chunk, start, buffer, reader)
        if into is None:
            return
        for part, values in split(raw.tensor_of(buffer, self.dtype), chunk.shape, start // self.dtype.itemsize):
            part = part.moved(chunk.offset)
            shared = part.overlap(box)
            if shared is not None:
                shared.of(into, box.offset).copy_(shared.of(values, part.offset))

    def _check_is_in_file(self, chunk: Chunk, file: ChunkFile) -> None:
        nbytes = prod(chunk.shape) * self.dtype.itemsize
        is_in_file = type(chunk.start) is int and 0 <= chunk.start <= file.size - nbytes
        if not is_in_file or type(chunk.hashes) is not str:
            raise ValueError(f"{self._name} lies outside its file")


class ChunkedTensor(StoredTensor):
    """A tensor whose chunks are all listed in one index."""

    def __init__(self, name: str, record: TensorRecord, files: Sequence[ChunkFile], block: int) -> None:
        """Raise `ValueError` if the record is not consistent with itself or with its files."""
        super().__init__(name, record.dtype, record.shape, block)
        check_cover(name, record.shape, record.chunks)
        self._chunks = [(files[chunk.file], chunk) for chunk in record.chunks]
        for file, chunk in self._chunks:
            self._check_is_in_file(chunk, file)

    def stored_hashes(self) -> Hashable:
        chunks = frozenset((tuple(chunk.offset), tuple(chunk.shape), chunk.hashes) for _, chunk in self._chunks)
        return self.dtype, tuple(self.shape), self._block, chunks

    def chunks_in(self, box: Box) -> list[tuple[ChunkFile, Chunk]]:
        if box.shape == self.shape:
            return self._chunks
        return [(file, chunk) for file, chunk in self._chunks if Box(chunk.offset, chunk.shape).overlap(box)]


def check_cover(name: str, shape: Shape, parts: Sequence[Chunk | Shard]) -> None:
    """Raise `ValueError` unless the parts cover a tensor of this shape exactly once."""
    if len(shape) > _MAX_DIMENSIONS:
        raise ValueError(f"{name} has over {_MAX_DIMENSIONS} dimensions")
    covered = 0
    for part in parts:
        for first, size, limit in zip(part.offset, part.shape, shape, strict=True):
            are_integers = type(first) is type(size) is type(limit) is int
            if not (are_integers and 0 <= first <= first + size <= limit):
                raise ValueError(f"a chunk lies outside {name}")
        covered += prod(part.shape)
    if not parts or covered != prod(shape) or not _are_disjoint(parts, shape):
        raise ValueError(f"the chunks of {name} do not cover it")
    # An empty tensor takes no memory, but its strides are still products of its sizes.
    if not covered and prod(size or 1 for size in shape) >= 1 << 59:
        raise ValueError(f"{name} has an impossible shape")


def _elements_overlap(chunk: Chunk, start: int, stop: int, box: Box) -> bool:
    """Return whether any of the chunk's elements from `start` to `stop` lies in the box."""
    return any(part.moved(chunk.offset).overlap(box) for part in boxes_of_range(chunk.shape, start, stop))


def _are_disjoint(chunks: Sequence[Chunk | Shard], shape: Shape) -> bool:
    """Given chunks whose volumes add up to the tensor's, return whether none overlap, which would leave a hole."""
    if len(chunks) == 1 or not shape or _are_consecutive_rows(chunks, shape):
        return True
    # Comparing every pair would be slow. Instead each coordinate of each dimension is replaced by a random number:
    # the volumes then still add up only if the chunks fit together.
    coordinates: dict[tuple[int, int], int] = defaultdict(partial(secrets.randbits, 62))

    def random_volume(offset: Shape, sizes: Shape) -> int:
        volume = 1
        for dimension, (start, size) in enumerate(zip(offset, sizes, strict=True)):
            volume *= coordinates[dimension, start + size] - coordinates[dimension, start]
        return volume

    whole = Box.whole(shape)
    return sum(random_volume(chunk.offset, chunk.shape) for chunk in chunks) == random_volume(whole.offset, shape)


def _are_consecutive_rows(chunks: Sequence[Chunk | Shard], shape: Shape) -> bool:
    """Return whether the chunks follow one another along the first dimension, as FSDP's shards do."""
    next_row, row_shape = 0, shape[1:]
    for chunk in chunks:
        rows = chunk.shape[0]
        if rows and (chunk.offset[0] != next_row or chunk.shape[1:] != row_shape):
            return False
        next_row += rows
    return True
