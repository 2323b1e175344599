"""Lists the members of zip and tar files as spans. Only an archive's directory is read until a member is needed."""

import posixpath
import struct
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from torchkeep.errors import TorchkeepError, UnsupportedError
from torchkeep.foreign.parsing import as_file, damaged, ends_early
from torchkeep.foreign.spans import BLOCK, Span
from torchkeep.storage.store import Reader, read_bytes

ZIP_MAGIC = b"PK\x03\x04"
MAX_INFLATION = 32
"""How many times larger than the archive its pickle and code may be, past `FREE_INFLATION`."""
FREE_INFLATION = 1 << 20

_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""What precedes each member: the magic number, the length of its name, and the length of its extra fields."""
_NAME_LENGTH_BYTES = slice(26, 28)
_END_MAGIC = b"PK\x05\x06"
_END_RECORD = struct.Struct("<10xH10x")
"""The last record of a zip, of which only the number of entries is needed."""
_MAX_COMMENT_BYTES = 0xFFFF
_COUNT_IS_IN_ZIP64 = 0xFFFF
_ENCRYPTED_FLAG = 0x1
_UTF_8_FLAG = 0x800
_BEST_DEFLATE_RATIO = 1032
_COMPRESSED_BYTES_AT_ONCE = 64 << 10


def first_zip_name(head: bytes) -> bytes:
    """Return the name of a zip's first member from the file's first bytes, so that a cut file has one too."""
    length = int.from_bytes(head[_NAME_LENGTH_BYTES], "little")
    return head[_LOCAL_HEADER.size : _LOCAL_HEADER.size + length]


def zip_members(reader: Reader) -> dict[str, Span]:
    """Return the files in a zip by name, after checking that its directory is consistent."""
    entries = _read_zip_directory(reader)
    # zipfile reads the last directory, and takes whatever precedes that archive for a preamble.
    if entries and min(entry.header_offset for entry in entries) > 0:
        raise UnsupportedError(
            f"{reader.location} is several zip files joined together, as a part of a torch.distributed.checkpoint "
            "is. If it is one, give the folder that holds it; otherwise get another copy of it."
        )
    # The directory has no checksum. With a wrong length in it, one entry swallows the next.
    if not entries or len(entries) < _promised_entry_count(reader):
        raise damaged(reader.location, "its zip directory is broken")
    files = [entry for entry in entries if entry.file_size or not entry.filename.endswith("/")]
    if sum(entry.compress_size for entry in files) > reader.size:
        raise damaged(reader.location, "its members claim more bytes than it has")
    if len({entry.header_offset for entry in files}) < len(files):
        raise damaged(reader.location, "two of its members lie in one place")
    return {entry.filename: _zip_member(reader, entry) for entry in files}


def check_inflation(archive: Reader, size: int) -> None:
    """Refuse to parse `size` bytes out of a far smaller archive, since parsing takes much more time and memory."""
    if size > FREE_INFLATION + MAX_INFLATION * archive.size:
        raise UnsupportedError(
            f"{archive.location} has a pickle that inflates to {size:,} bytes, which is past the limit for its "
            "size. Zip it again without compression."
        )


def tar_members(reader: Reader, *, ordinary: bool = False) -> dict[str, Span]:
    """Return the files in an uncompressed tar by name.

    Nothing says which files an `ordinary` tar should have, so it must end properly, and its links are followed.
    """
    members = {}
    link_targets = {}
    try:
        with tarfile.open(fileobj=as_file(reader), mode="r:") as archive:
            previous_offset = -1
            for entry in archive:
                # A negative size would lead back to an earlier header, for ever.
                if entry.size < 0 or entry.offset <= previous_offset:
                    raise tarfile.ReadError
                previous_offset = entry.offset
                if entry.issparse():
                    raise UnsupportedError(f"{reader.location} holds {entry.name} as a sparse file. Unpack it first.")
                if entry.isfile():
                    members[entry.name] = Span(reader, entry.offset_data, entry.size, name=entry.name)
                elif entry.islnk():
                    link_targets[entry.name] = entry.linkname
                elif entry.issym():
                    link_targets[entry.name] = posixpath.join(posixpath.dirname(entry.name), entry.linkname)
            # tarfile takes a header that is missing or broken for the end, which should be a block of zeros.
            if ordinary and any(Span(reader, archive.offset, tarfile.BLOCKSIZE).contents()):
                raise tarfile.ReadError
    except TorchkeepError:
        raise
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError):
        fact = "its tar headers are broken, so it is probably cut short or only half downloaded"
        raise damaged(reader.location, fact) from None
    if ordinary:
        members |= _linked_members(members, link_targets)
    return members


def _linked_members(members: Mapping[str, Span], link_targets: Mapping[str, str]) -> dict[str, Span]:
    """Return the links that lead to a file in the same tar. No other link is followed."""
    by_path = {posixpath.normpath(name): span for name, span in members.items()}
    paths = {name: posixpath.normpath(target) for name, target in link_targets.items()}
    return {name: by_path[path] for name, path in paths.items() if path in by_path}


def _read_zip_directory(reader: Reader) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(as_file(reader)) as archive:
            return archive.infolist()
    except TorchkeepError:
        raise
    except (zipfile.BadZipFile, ValueError, OverflowError, NotImplementedError, struct.error) as error:
        # zipfile takes a failed read for a file that is not a zip.
        if isinstance(error.__context__, TorchkeepError):
            raise error.__context__ from None
        fact = "its zip directory is missing or broken, so it is probably cut short or only half downloaded"
        if "zip64" in str(error).lower():  # Newer releases of zipfile refuse joined zips before we can tell them apart.
            fact = "its zip directory is broken, or it is several zip files joined, as a .distcp file is"
        raise damaged(reader.location, fact) from None


def _promised_entry_count(reader: Reader) -> int:
    """Return how many entries a zip's last record counts, or 0 if it does not say."""
    record = read_bytes(reader, reader.size - _END_RECORD.size, _END_RECORD.size)
    if not record.startswith(_END_MAGIC):  # A comment follows the record.
        tail_size = min(reader.size, _END_RECORD.size + _MAX_COMMENT_BYTES)
        tail = read_bytes(reader, reader.size - tail_size, tail_size)
        record = tail[tail.rfind(_END_MAGIC) :]
    if len(record) < _END_RECORD.size:
        return 0
    (count,) = _END_RECORD.unpack_from(record)
    if count == _COUNT_IS_IN_ZIP64:
        return 0
    return count


def _zip_member(reader: Reader, entry: zipfile.ZipInfo) -> Span:
    name = entry.filename
    if entry.flag_bits & _ENCRYPTED_FLAG or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UnsupportedError(
            f"{reader.location} has {name} encrypted, or compressed by another method than deflate. "
            "Unzip it and zip it again with the default settings."
        )
    contents: Reader = _RawMember(reader, entry)
    largest_possible = entry.compress_size
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        contents = _InflatedMember(contents, entry)
        largest_possible *= _BEST_DEFLATE_RATIO
    if entry.file_size > largest_possible:
        raise damaged(reader.location, f"{name} claims more bytes than are stored for it")
    # With its CRCs switched off, torch writes zeros in their place.
    crc = entry.CRC or None
    return Span(contents, 0, entry.file_size, crc, name=name)


class _RawMember:
    """A `Reader` of a member's bytes as they are in the zip. Where they start is looked up at the first read."""

    def __init__(self, archive: Reader, entry: zipfile.ZipInfo) -> None:
        self.location = archive.location
        self.size = entry.compress_size
        self._archive = archive
        self._entry = entry

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._data.read_into(start, buffer)

    @cached_property
    def _data(self) -> Span:
        header = Span(self._archive, self._entry.header_offset, _LOCAL_HEADER.size)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header.contents())
        name_start = self._entry.header_offset + header.size
        # No CRC covers a name, but each is stored twice: here, and in the directory.
        listed_name = self._name_in_directory()
        if magic != ZIP_MAGIC or read_bytes(self._archive, name_start, name_length) != listed_name:
            raise damaged(self.location, f"{self._entry.filename} is not where its zip directory says")
        return Span(self._archive, name_start + name_length + extra_length, self.size)

    def _name_in_directory(self) -> bytes:
        if self._entry.flag_bits & _UTF_8_FLAG:
            return self._entry.orig_filename.encode("utf-8")
        return self._entry.orig_filename.encode("cp437")


class _RestartPoint(NamedTuple):
    """How far decompression had got at the start of a block."""

    decompressor: Any
    """`None` for the first block."""
    consumed: int
    """How many compressed bytes lie before the block."""


class _InflatedMember:
    """A `Reader` of a deflated member. The decompressor's state is kept for each block, so reads can begin there."""

    def __init__(self, compressed: Reader, entry: zipfile.ZipInfo) -> None:
        self.location = compressed.location
        self.size = entry.file_size
        self._compressed = compressed
        self._name = entry.filename
        self._restart_points = [_RestartPoint(None, 0)]
        self._lock = threading.Lock()

    def read_into(self, start: int, buffer: memoryview) -> None:
        stop = start + len(buffer)
        with self._lock:
            block = min(start // BLOCK, len(self._restart_points) - 1)
            kept_decompressor, consumed = self._restart_points[block]
            if kept_decompressor is None:
                decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
            else:
                decompressor = kept_decompressor.copy()

            position = block * BLOCK
            while position < stop:
                source_size = min(_COMPRESSED_BYTES_AT_ONCE, self._compressed.size - consumed)
                source = read_bytes(self._compressed, consumed, source_size)
                left_in_block = BLOCK - position % BLOCK
                try:
                    data = decompressor.decompress(source, min(stop - position, left_in_block))
                except zlib.error:
                    raise damaged(self.location, f"{self._name} cannot be decompressed") from None
                if not data and (decompressor.eof or not source):
                    raise ends_early(self.location)
                consumed += len(source) - len(decompressor.unconsumed_tail)

                unwanted = max(0, start - position)  # the bytes between the restart point and `start`
                if unwanted < len(data):
                    buffer[position + unwanted - start : position + len(data) - start] = memoryview(data)[unwanted:]
                position += len(data)
                if position == len(self._restart_points) * BLOCK:
                    self._restart_points.append(_RestartPoint(decompressor.copy(), consumed))
