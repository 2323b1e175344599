"""An ordinary zip or tar file, seen as the folder that it would unpack to. Nothing is written under a member's name."""

import bz2
import gzip
import io
import lzma
import tarfile
import tempfile
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from torchkeep.errors import NotFoundError, TorchkeepError, UnsupportedError
from torchkeep.foreign import archives, single_file
from torchkeep.foreign.parsing import as_file, damaged, ends_early, first_bytes
from torchkeep.foreign.spans import BLOCK, FREE_EXPANSION, Span
from torchkeep.storage.local_files import explained
from torchkeep.storage.store import Location, Reader, Store, join, read_bytes
from torchkeep.tensors.read_steps import run_reads

MAX_UNPACKING = 32
"""How many times larger than a compressed archive its files may be, once they are past `FREE_EXPANSION`."""

_MAX_DEPTH = 64
_CACHED_BLOCKS = 16
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], io.BufferedIOBase]] = {
    b"\x1f\x8b\x08": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\x00": lzma.LZMAFile,
}
_DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_TORCH_TAR_MEMBERS = {"sys_info", "pickle", "storages", "tensors"}
_EXPORTED_PROGRAM_MARK = "archive_format"


def open_archive(file: Store) -> "ArchiveStore | None":
    """Return the contents of the file at the store's root, or `None` if that is no ordinary archive.

    `torch.save` and NumPy write zips and tars too, and those are not ordinary. If all that an archive holds is one
    folder, that folder is its contents.
    """
    members = _members_of(file.open(""))
    if members is None:
        return None
    store = ArchiveStore(_Archive(file, members), "")
    while len(store.names()) == 1 and not store.sizes():
        store = ArchiveStore(store.archive, join(store.root, store.names()[0]))
    if store.is_file(_EXPORTED_PROGRAM_MARK):
        return None
    return store


class ArchiveStore:
    """A `Store` that can only be read. Its locations go on from the archive's, as in `model.zip/policy.pth`."""

    checks_its_own_bytes = False
    has_real_folders = False
    can_append = False

    def __init__(self, archive: "_Archive", root: str) -> None:
        self.archive = archive
        self.root = root

    @property
    def local_path(self) -> Path | None:
        """That of the archive, which is what must not be overwritten."""
        return self.archive.file.local_path

    def location(self, path: str = "") -> Location:
        return self.archive.file.location(self._inside(path))

    def at(self, path: str) -> Store:
        if path != "..":
            return ArchiveStore(self.archive, self._inside(path))
        if not self.root:
            return self.archive.file.at("..")
        return ArchiveStore(self.archive, self.root.rpartition("/")[0])

    def impatient(self) -> Store:
        return self

    def names(self, folder: str = "") -> list[str]:
        return sorted(self.archive.folders.get(self._inside(folder), ()))

    def sizes(self, folder: str = "") -> dict[str, int]:
        paths = {name: join(self._inside(folder), name) for name in self.names(folder)}
        return {name: self.archive.members[path].size for name, path in paths.items() if path in self.archive.members}

    def is_file(self, path: str = "") -> bool:
        return self._inside(path) in self.archive.members

    def is_link(self, path: str) -> bool:
        return False

    def open(self, path: str) -> Reader:
        if not self.is_file(path):
            raise NotFoundError(f"There is no file {self.location(path)}. Check the path.")
        return self.archive.open(self._inside(path))

    def _inside(self, path: str) -> str:
        return join(self.root, path).strip("/")

    def _refuse_to_write(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"{self.location()} is inside an archive, and cannot be written to. Unpack it first.")

    probe = create = touch = publish = append_lines = _refuse_to_write
    make_folder = sync_folder = delete = delete_folder = lock = _refuse_to_write


class _Archive:
    """What all the stores inside one archive share."""

    def __init__(self, file: Store, members: Mapping[str, Span]) -> None:
        self.file = file
        self.members: dict[str, Span] = {}
        self.folders: dict[str, set[str]] = defaultdict(set)
        self._opened: set[Span] = set()
        self._read_block = lru_cache(_CACHED_BLOCKS)(_read_block)
        for name, span in members.items():
            segments = [segment for segment in name.replace("\\", "/").split("/") if segment not in ("", ".")]
            if ".." in segments or not 0 < len(segments) <= _MAX_DEPTH:
                raise damaged(file.location(), f"it holds {name!r:.120}, which is not a path inside it")
            is_added_by_macos = segments[0] == "__MACOSX" or segments[-1].startswith(("._", ".DS_Store"))
            if is_added_by_macos:
                continue
            self.members["/".join(segments)] = span
            for depth, segment in enumerate(segments):
                self.folders["/".join(segments[:depth])].add(segment)

    def open(self, path: str) -> Reader:
        span, location = self.members[path], self.file.location(path)
        if span.crc is None:
            return _Member(location, span.size, span.read_into)
        self._opened.add(span)
        return _Member(location, span.size, lambda start, buffer: self._read_by_blocks(span, start, buffer))

    def check_opened_members(self) -> bool:
        """Check the CRC of each member that has been opened, and return whether there were any CRCs."""
        run_reads(step for span in self._opened for step in span.remaining_checks(read_anyway=()))
        return bool(self._opened)

    def _read_by_blocks(self, span: Span, start: int, buffer: memoryview) -> None:
        """A compressed member can only be entered at the start of a block, so small reads share their blocks."""
        while buffer:
            within = start % BLOCK
            data = self._read_block(span, start - within)[within : within + len(buffer)]
            buffer[: len(data)] = data
            start, buffer = start + len(data), buffer[len(data) :]


def _read_block(span: Span, start: int) -> memoryview:
    return memoryview(read_bytes(span, start, min(BLOCK, span.size - start)))


class _Member:
    """A `Reader` of one file in an archive."""

    def __init__(self, location: Location, size: int, read: Callable[[int, memoryview], None]) -> None:
        self.location = location
        self.size = size
        self._read = read

    def read_into(self, start: int, buffer: memoryview) -> None:
        if start < 0 or start + len(buffer) > self.size:
            raise ends_early(self.location)
        self._read(start, buffer)


def _members_of(reader: Reader) -> dict[str, Span] | None:
    head = first_bytes(reader, tarfile.BLOCKSIZE)
    if head.startswith(archives.ZIP_MAGIC):
        if single_file.recognises(reader):
            return None
        members = archives.zip_members(reader)
        _check_unpacked_size(reader, sum(span.size for span in members.values()))
        return members
    if _is_tar_header(head):
        if not _TORCH_TAR_MEMBERS.isdisjoint(archives.tar_members(reader)):
            return None
        return archives.tar_members(reader, ordinary=True)
    for magic, decompressor in _DECOMPRESSORS.items():
        if head.startswith(magic) and _starts_as_a_tar(decompressor(as_file(reader))):
            return archives.tar_members(_UnpackedTar(reader, decompressor), ordinary=True)
    return None


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _starts_as_a_tar(stream: io.BufferedIOBase) -> bool:
    try:
        return _is_tar_header(stream.read(tarfile.BLOCKSIZE))
    except TorchkeepError:
        raise
    except _DECOMPRESSION_ERRORS:
        return False


def _check_unpacked_size(archive: Reader, size: int) -> None:
    if size > max(FREE_EXPANSION, MAX_UNPACKING * archive.size):
        raise UnsupportedError(
            f"{archive.location} unpacks to over {MAX_UNPACKING} times its size, which is past the limit. "
            "Unpack it, and give the checkpoint inside."
        )


class _UnpackedTar:
    """A `Reader` of a compressed tar. That can only be read from its start, so it is unpacked into a nameless file."""

    def __init__(self, compressed: Reader, decompressor: Callable[[BinaryIO], io.BufferedIOBase]) -> None:
        self.location = compressed.location
        self.size = 0
        self._lock = threading.Lock()
        stream = decompressor(as_file(compressed))
        with explained("write to", Path(tempfile.gettempdir())):
            self._file = tempfile.TemporaryFile(prefix="torchkeep-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            while data := self._next_block(stream):
                self.size += len(data)
                _check_unpacked_size(compressed, self.size)
                self._file.write(data)
            self._file.flush()

    def read_into(self, start: int, buffer: memoryview) -> None:
        with self._lock, explained("read", Path(tempfile.gettempdir())):
            self._file.seek(start)
            if self._file.readinto(buffer) != len(buffer):
                raise ends_early(self.location)

    def _next_block(self, stream: io.BufferedIOBase) -> bytes:
        try:
            return stream.read(BLOCK)
        except TorchkeepError:
            raise
        except EOFError:
            raise ends_early(self.location) from None
        except _DECOMPRESSION_ERRORS as error:
            raise damaged(self.location, f"it cannot be decompressed ({error})") from None
