"""Reads a checkpoint's files from end to end and checks every byte, without torch."""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from torchkeep.errors import DamagedError, NotFoundError
from torchkeep.manifest.filenames import DATA, rank_of
from torchkeep.manifest.hashing import DIGITS, digest
from torchkeep.manifest.index import Header, Index, read_index, reporting_damage
from torchkeep.manifest.manifest import Entry
from torchkeep.storage import pages
from torchkeep.storage.store import Reader, Store, join

_WINDOW = 32 << 20


class Piece(NamedTuple):
    """A run of bytes that has one hash."""

    size: int
    hash: str
    label: str
    """What a message calls it: the name of a tensor, "its header", or "it" for a whole file."""


class _StoredChunk(NamedTuple):
    start: int
    hashes: str
    tensor_name: str


def pieces_of(store: Store, folder: str, entry: Entry, names: Container[str] | None = None) -> dict[str, list[Piece]]:
    """Return, for each of an entry's files or of those among `names`, the pieces that it is made of, in order.

    Only the indexes that describe those files are read.
    """
    wanted = {name: size for name, size in entry.files.items() if names is None or name in names}
    files = {entry.index: [Piece(entry.files[entry.index], entry.hash, "it")]}
    if names is not None and wanted.keys() <= files.keys():
        return {name: files[name] for name in wanted}

    path = store.location(join(folder, entry.index))
    index = read_index(store, folder, entry)
    ranks_with_data = {rank_of(name) for name in wanted if name.endswith(DATA)}
    headers: dict[str, Header] = {}
    chunks_by_file: dict[str, list[_StoredChunk]] = defaultdict(list)
    with reporting_damage(path):
        _add_chunks(index, headers, chunks_by_file)
        for of_rank in filter(None, index.ranks):
            files[of_rank.name] = [Piece(entry.files[of_rank.name], of_rank.hash, "it")]
            if names is None or rank_of(of_rank.name) in ranks_with_data:
                _add_chunks(read_index(store, folder, entry, of_rank), headers, chunks_by_file)
        for name, header in headers.items():
            if name in wanted:
                files[name] = _data_pieces(header, chunks_by_file.pop(name, []), entry.files[name], index.block)
    files = {name: pieces for name, pieces in files.items() if name in wanted}
    sizes = {name: sum(piece.size for piece in pieces) for name, pieces in files.items()}
    if sizes != wanted or any(piece.size <= 0 for pieces in files.values() for piece in pieces):
        raise DamagedError(f"{path} is damaged: its chunks do not cover its files.")
    return files


def verified(store: Store, path: str, pieces: list[Piece], opened: Reader | None = None) -> Iterator[memoryview]:
    """Yield a file's bytes a window at a time, each checked against its hashes.

    The windows share one buffer, so each is valid only until the next is asked for.
    """
    try:
        reader = opened or store.open(path)
    except NotFoundError:
        raise DamagedError(f"{store.location(path)} is damaged: it is missing.") from None
    size = sum(piece.size for piece in pieces)
    if reader.size != size:
        raise DamagedError(f"{reader.location} is damaged: it has {reader.size:,} bytes instead of {size:,}.")
    largest_piece = max((piece.size for piece in pieces), default=0)
    buffer = pages.allocate(max(min(size, _WINDOW), largest_piece))
    start = 0
    for group in _windows(pieces, len(buffer)):
        window = buffer[: sum(piece.size for piece in group)]
        reader.read_into(start, window)
        position = 0
        for piece in group:
            if digest(window[position : position + piece.size]) != piece.hash:
                raise DamagedError(f"{reader.location} is damaged: {piece.label} does not match its hash.")
            position += piece.size
        yield window
        start += position


def _add_chunks(index: Index, headers: dict[str, Header], chunks_by_file: dict[str, list[_StoredChunk]]) -> None:
    """Add what one index says of the data files. A rank's file may be described by its own and by the entry's."""
    headers.update((header.file, header) for header in index.headers)
    for name in index.tensors:
        for chunk in index.record(name).chunks:
            if chunk.hashes:
                chunks_by_file[index.headers[chunk.file].file].append(_StoredChunk(chunk.start, chunk.hashes, name))


def _data_pieces(header: Header, chunks: list[_StoredChunk], file_size: int, block: int) -> list[Piece]:
    chunks = sorted(chunks)
    # A data file has no holes, so a chunk ends where the next begins.
    ends = [chunk.start for chunk in chunks[1:]] + [file_size]
    pieces = [Piece(header.size, header.hash, "its header")]
    for (start, hashes, name), end in zip(chunks, ends, strict=False):
        for first_digit in range(0, len(hashes), DIGITS):
            pieces.append(Piece(min(block, end - start), hashes[first_digit : first_digit + DIGITS], name))
            start += block
    return pieces


def _windows(pieces: list[Piece], size: int) -> Iterator[list[Piece]]:
    """Group consecutive pieces so that each group has at most `size` bytes."""
    group: list[Piece] = []
    used = 0
    for piece in pieces:
        if used + piece.size > size:
            yield group
            group, used = [], 0
        group.append(piece)
        used += piece.size
    yield group
