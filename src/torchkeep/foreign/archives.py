"""The members of zip and tar files, as spans. Only the directory is read until a member is."""

import struct
import tarfile
import threading
import zipfile
import zlib
from functools import cached_property
from typing import Any

from torchkeep.errors import TorchkeepError, UnsupportedError
from torchkeep.foreign.spans import BLOCK, Span, as_file, damaged, ends_early
from torchkeep.storage.store import Reader, read_bytes

ZIP_MAGIC = b"PK\x03\x04"
MAX_INFLATION = 32
"""How many times larger than the archive its pickle and code may be, past `FREE_INFLATION`."""
FREE_INFLATION = 1 << 20
_END_MAGIC = b"PK\x05\x06"
_END = struct.Struct("<10xH10x")
_UTF_8 = 0x800
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_BEST_DEFLATE_RATIO = 1032
_INPUT = 64 << 10


def zip_members(reader: Reader) -> dict[str, Span]:
    try:
        with zipfile.ZipFile(as_file(reader)) as archive:
            entries = archive.infolist()
    except TorchkeepError:
        raise
    except (zipfile.BadZipFile, ValueError, OverflowError, NotImplementedError, struct.error) as error:
        # zipfile takes a failed read for a file that is not a zip.
        if isinstance(error.__context__, TorchkeepError):
            raise error.__context__ from None
        fact = "its zip directory is missing or broken, so it is probably cut short or only half downloaded"
        if "zip64" in str(error).lower():  # newer releases of zipfile stop here for what is told apart below
            fact = "its zip directory is broken, or it is several zip files joined, as a .distcp file is"
        raise damaged(reader.location, fact) from None
    # zipfile reads the last directory, and takes whatever precedes that archive for a preamble.
    if entries and min(entry.header_offset for entry in entries) > 0:
        raise UnsupportedError(
            f"{reader.location} is several zip files joined together, as a part of a torch.distributed.checkpoint "
            "is. If it is one, give the folder that holds it; otherwise get another copy of it."
        )
    # The directory has no checksum. With a wrong length in it, one entry swallows the next.
    if not entries or len(entries) < _promised_entries(reader):
        raise damaged(reader.location, "its zip directory is broken")
    entries = [entry for entry in entries if entry.file_size or not entry.filename.endswith("/")]
    if sum(entry.compress_size for entry in entries) > reader.size:
        raise damaged(reader.location, "its members claim more bytes than it has")
    if len({entry.header_offset for entry in entries}) < len(entries):
        raise damaged(reader.location, "two of its members lie in one place")
    return {entry.filename: _member(reader, entry) for entry in entries}


def check_inflation(reader: Reader, size: int) -> None:
    """For members that are parsed, which takes far more time and memory than their bytes."""
    if size > FREE_INFLATION + MAX_INFLATION * reader.size:
        raise UnsupportedError(
            f"{reader.location} has a pickle that inflates to {size:,} bytes, which is past the limit for its "
            "size. Zip it again without compression."
        )


def tar_members(reader: Reader) -> dict[str, Span]:
    members = {}
    try:
        with tarfile.open(fileobj=as_file(reader), mode="r:") as archive:
            last = -1
            for entry in archive:
                # A negative size would lead back to an earlier header, for ever.
                if entry.size < 0 or entry.offset <= last:
                    raise tarfile.ReadError
                last = entry.offset
                if entry.isfile():
                    members[entry.name] = Span(reader, entry.offset_data, entry.size, name=entry.name)
    except TorchkeepError:
        raise
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError):
        fact = "its tar headers are broken, so it is probably cut short or only half downloaded"
        raise damaged(reader.location, fact) from None
    return members


def _promised_entries(reader: Reader) -> int:
    """As a zip's last record counts them, or 0 where it leaves that to a zip64 record."""
    size = min(reader.size, _END.size + 0xFFFF)
    tail = read_bytes(reader, reader.size - _END.size, _END.size)
    if not tail.startswith(_END_MAGIC):  # a comment follows it
        tail = read_bytes(reader, reader.size - size, size)
        tail = tail[tail.rfind(_END_MAGIC) :]
    return _END.unpack_from(tail)[0] % 0xFFFF if len(tail) >= _END.size else 0


def _member(reader: Reader, entry: zipfile.ZipInfo) -> Span:
    name, deflated = entry.filename, entry.compress_type == zipfile.ZIP_DEFLATED
    if entry.flag_bits & 1 or not (deflated or entry.compress_type == zipfile.ZIP_STORED):
        raise UnsupportedError(
            f"{reader.location} has {name} encrypted, or compressed by another method than deflate. "
            "Unzip it and zip it again with the default settings."
        )
    if entry.file_size > entry.compress_size * (_BEST_DEFLATE_RATIO if deflated else 1):
        raise damaged(reader.location, f"{name} claims more bytes than are stored for it")
    stored = _Stored(reader, entry)
    # With its CRCs switched off, torch writes zeros in their place.
    crc = entry.CRC or None
    return Span(_Inflated(stored, entry) if deflated else stored, 0, entry.file_size, crc, name=name)


class _Stored:
    """A member's bytes as they are in the archive. Where they start is looked up at the first read."""

    def __init__(self, reader: Reader, entry: zipfile.ZipInfo) -> None:
        self.location, self.size = reader.location, entry.compress_size
        self._reader, self._entry = reader, entry

    def read_into(self, start: int, buffer: memoryview) -> None:
        self._data.read_into(start, buffer)

    @cached_property
    def _data(self) -> Span:
        header = Span(self._reader, self._entry.header_offset, _LOCAL_HEADER.size)
        magic, name, extra = _LOCAL_HEADER.unpack(header.contents())
        # No CRC covers a name, but each is stored twice.
        listed = self._entry.orig_filename.encode("utf-8" if self._entry.flag_bits & _UTF_8 else "cp437")
        if magic != ZIP_MAGIC or read_bytes(self._reader, self._entry.header_offset + header.size, name) != listed:
            raise damaged(self.location, f"{self._entry.filename} is not where its zip directory says")
        return Span(self._reader, self._entry.header_offset + header.size + name + extra, self.size)


class _Inflated:
    """A deflated member. The decompressor's state is kept at the start of each block, so reads can begin there."""

    def __init__(self, stored: Reader, entry: zipfile.ZipInfo) -> None:
        self.location, self.size = stored.location, entry.file_size
        self._stored, self._name = stored, entry.filename
        self._marks: list[tuple[Any, int]] = [(None, 0)]
        self._lock = threading.Lock()

    def read_into(self, start: int, buffer: memoryview) -> None:
        stop = start + len(buffer)
        with self._lock:
            block = min(start // BLOCK, len(self._marks) - 1)
            mark, used = self._marks[block]
            state, at = mark.copy() if mark else zlib.decompressobj(-zlib.MAX_WBITS), block * BLOCK
            while at < stop:
                source = read_bytes(self._stored, used, min(_INPUT, self._stored.size - used))
                try:
                    data = state.decompress(source, min(stop - at, BLOCK - at % BLOCK))
                except zlib.error:
                    raise damaged(self.location, f"{self._name} cannot be decompressed") from None
                if not data and (state.eof or not source):
                    raise ends_early(self.location)
                used += len(source) - len(state.unconsumed_tail)
                if (skip := max(0, start - at)) < len(data):
                    buffer[at + skip - start : at + len(data) - start] = memoryview(data)[skip:]
                at += len(data)
                if at == len(self._marks) * BLOCK:
                    self._marks.append((state.copy(), used))
