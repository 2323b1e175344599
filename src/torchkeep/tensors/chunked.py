"""Reading a tensor from its chunks, checking each block against its hash."""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

import torch

from torchkeep.errors import DamagedError, NotFoundError, UnsupportedError
from torchkeep.manifest.hashing import DIGITS, digest
from torchkeep.manifest.index import Chunk, Header, TensorRecord
from torchkeep.storage.store import Reader, Store, join, read_bytes
from torchkeep.tensors import dtypes, raw
from torchkeep.tensors.boxes import Box, Shape, boxes_of_range, split
from torchkeep.tensors.lazy import LazyTensor, Read, scratch

_MAX_DIMENSIONS = 64


class ChunkFile:
    """A data file, opened and its header verified when it is first needed.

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


class ChunkedTensor(LazyTensor):
    def __init__(self, name: str, record: TensorRecord, files: Sequence[ChunkFile], block: int) -> None:
        """Raises `ValueError` if the record's claims do not add up."""
        dtype = dtypes.BY_NAME.get(record.dtype)
        if dtype is None or dtype in dtypes.QUANTISED:
            raise UnsupportedError(f"{name} has the dtype {record.dtype}, which this torch lacks. Upgrade torch.")
        self.dtype, self.shape = dtype, record.shape
        self._name, self._chunks, self._files, self._block = name, record.chunks, files, block
        self._check_claims()

    def empty(self, device: torch.device = raw.CPU) -> torch.Tensor:
        # Until they are opened, the sizes of its files are only the manifest's claim.
        for file in {chunk.file for chunk in self._chunks}:
            self._files[file].open()
        return super().empty(device)

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterator[Read]:
        item = self.dtype.itemsize
        plain = into is not None and into.dtype == self.dtype and raw.is_plain_memory(into)
        for chunk in self._chunks:
            held = Box(chunk.offset, chunk.shape)
            size = prod(chunk.shape) * item
            shared = held.overlap(box)
            if shared is None and self.nbytes:
                continue
            reader = self._files[chunk.file].open()
            # Whole rows lie in the file as they do in memory, and so are read straight into place.
            memory, shift = None, 0
            if plain and into is not None and held.shape[1:] == box.shape[1:] and held.offset[1:] == box.offset[1:]:
                memory = raw.bytes_of(into)
                shift = (held.offset[0] - box.offset[0]) * prod(box.shape[1:]) * item if box.shape else 0
            for start in range(0, size, self._block):
                stop = min(size, start + self._block)
                if memory is not None and 0 <= start + shift and stop + shift <= len(memory):  # noqa: SIM300
                    yield stop - start, partial(self._read, reader, chunk, start, memory[start + shift : stop + shift])
                elif shared == held or any(
                    part.moved(chunk.offset).overlap(box)
                    for part in boxes_of_range(chunk.shape, start // item, stop // item)
                ):
                    yield stop - start, partial(self._read_and_copy, reader, chunk, start, stop, box, into)

    def _read(self, reader: Reader, chunk: Chunk, start: int, buffer: memoryview) -> None:
        reader.read_into(chunk.start + start, buffer)
        at = start // self._block * DIGITS
        if digest(buffer) != chunk.hashes[at : at + DIGITS]:
            raise DamagedError(f"{reader.location} is damaged: {self._name} does not match its hash.")

    def _read_and_copy(
        self, reader: Reader, chunk: Chunk, start: int, stop: int, box: Box, into: torch.Tensor | None
    ) -> None:
        buffer = scratch(stop - start, into)
        self._read(reader, chunk, start, buffer)
        if into is None:
            return
        for part, values in split(raw.tensor_of(buffer, self.dtype), chunk.shape, start // self.dtype.itemsize):
            part = part.moved(chunk.offset)
            if shared := part.overlap(box):
                shared.of(into, box.offset).copy_(shared.of(values, part.offset))

    def _check_claims(self) -> None:
        if len(self.shape) > _MAX_DIMENSIONS:
            raise ValueError(f"{self._name} has over {_MAX_DIMENSIONS} dimensions")
        covered = 0
        for file, start, offset, shape, hashes in self._chunks:
            for first, size, limit in zip(offset, shape, self.shape, strict=True):
                if not (type(first) is type(size) is type(limit) is int and 0 <= first <= first + size <= limit):
                    raise ValueError(f"a chunk lies outside {self._name}")
            size = prod(shape) * self.dtype.itemsize
            if type(start) is not int or not 0 <= start <= self._files[file].size - size or type(hashes) is not str:
                raise ValueError(f"{self._name} lies outside its file")
            covered += size
        if not self._chunks or covered != self.nbytes or not _are_apart(self._chunks, self.shape):
            raise ValueError(f"the chunks of {self._name} do not cover it")
        # An empty tensor takes no memory, but its strides are still products of its sizes.
        if not covered and prod(size or 1 for size in self.shape) >= 1 << 59:
            raise ValueError(f"{self._name} has an impossible shape")


def _are_apart(chunks: Sequence[Chunk], shape: Shape) -> bool:
    """Whether chunks that have the tensor's volume between them do not overlap, which would leave a part unread."""
    if len(chunks) == 1 or not shape:
        return True
    row, rest = 0, shape[1:]
    for chunk in chunks:
        if chunk.shape[0] and (chunk.offset[0] != row or chunk.shape[1:] != rest):
            break
        row += chunk.shape[0]
    else:
        return True
    # With every edge moved to a random place, the volumes still add up only if the chunks fit together.
    moved: dict[tuple[int, int], int] = defaultdict(partial(secrets.randbits, 62))

    def volume(offset: Shape, sizes: Shape) -> int:
        return prod(moved[d, at + size] - moved[d, at] for d, (at, size) in enumerate(zip(offset, sizes, strict=True)))

    return sum(volume(chunk.offset, chunk.shape) for chunk in chunks) == volume(*Box.whole(shape))
