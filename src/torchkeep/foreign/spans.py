"""Byte ranges of files, and their CRCs."""

import io
import threading
import zlib
from collections.abc import Container, Iterator
from functools import lru_cache, partial
from typing import Any, BinaryIO

from torchkeep.errors import DamagedError
from torchkeep.storage.store import Location, Reader, read_bytes
from torchkeep.tensors.lazy import Read, scratch

BLOCK = 2 << 20


class Span:
    """A byte range of a file, and itself a `Reader`. Its CRC is worked out once, by blocks, in any order."""

    def __init__(self, reader: Reader, start: int, size: int, crc: int | None = None, *, name: str = "") -> None:
        if type(start) is not int or type(size) is not int or start < 0 or size < 0:
            raise damaged(reader.location, f"{name or 'a part of it'} has an impossible position or size")
        if start + size > reader.size:
            raise ends_early(reader.location)
        self.location, self.size, self.crc, self.name = reader.location, size, crc, name
        self._reader, self._start = reader, start
        self._blocks = range(0, size, BLOCK)
        self._found: dict[int, int] = {}
        self._sound = crc is None
        self._lock = threading.Lock()

    def read_into(self, start: int, buffer: memoryview) -> None:
        if start < 0 or start + len(buffer) > self.size:
            raise ends_early(self.location)
        self._reader.read_into(self._start + start, buffer)
        if not self._sound and self.is_block(start, len(buffer)):
            self._note(start, zlib.crc32(buffer))

    def is_block(self, start: int, size: int) -> bool:
        """Whether reading these bytes counts towards the CRC."""
        return start in self._blocks and size == min(BLOCK, self.size - start)

    def checks(self, besides: Container[int] = ()) -> Iterator[Read]:
        """The steps that complete the CRC, given that the blocks which start at `besides` are read anyway."""
        if self._sound:
            return
        for start in self._blocks:
            if start not in besides and start not in self._found:
                yield min(BLOCK, self.size - start), partial(self._check, start)

    def contents(self) -> bytearray:
        """All its bytes, verified."""
        data = read_bytes(self)
        if self.crc is not None and zlib.crc32(data) != self.crc:
            raise self._mismatch()
        return data

    def _check(self, start: int) -> None:
        if not self._sound and start not in self._found:
            self.read_into(start, scratch(min(BLOCK, self.size - start)))

    def _note(self, start: int, crc: int) -> None:
        with self._lock:
            self._found[start] = crc
            if len(self._found) < len(self._blocks):
                return
            total = self._found[0]
            for at in self._blocks[1:]:
                total = _multiply(total, _shift(min(BLOCK, self.size - at))) ^ self._found[at]
            if total != self.crc:
                # So that the next reader finds the damage too.
                self._found.clear()
                raise self._mismatch()
            self._sound = True

    def _mismatch(self) -> DamagedError:
        return damaged(self.location, f"{self.name or 'a part of it'} does not match its CRC")


class InMemory:
    """Bytes that came out of a file, as a `Reader`."""

    def __init__(self, location: Location, data: bytes | bytearray) -> None:
        self.location, self.size, self._data = location, len(data), memoryview(data)

    def read_into(self, start: int, buffer: memoryview) -> None:
        if start < 0 or start + len(buffer) > self.size:
            raise ends_early(self.location)
        buffer[:] = self._data[start : start + len(buffer)]


def as_file(reader: Reader) -> BinaryIO:
    """For libraries that want a file object."""
    return _File(reader)


def damaged(location: Location, fact: str) -> DamagedError:
    return DamagedError(f"{location} is damaged: {fact}. Get another copy of it.")


def ends_early(location: Location) -> DamagedError:
    return damaged(location, "it is cut short, perhaps only half downloaded")


class _File(io.BufferedReader):
    def __init__(self, reader: Reader) -> None:
        super().__init__(_RawFile(reader), 64 << 10)
        self._size = reader.size

    def read(self, size: int | None = -1, /) -> bytes:
        # The size may be the file's own claim, and that much would be allocated before anything is read.
        return super().read(self._size if size is None or size < 0 else min(size, self._size))


class _RawFile(io.RawIOBase):
    def __init__(self, reader: Reader) -> None:
        self._reader, self._at = reader, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._at = max(0, offset + (0, self._at, self._reader.size)[whence])
        return self._at

    def readinto(self, buffer: Any, /) -> int:
        count = max(0, min(len(buffer), self._reader.size - self._at))
        if count:
            self._reader.read_into(self._at, memoryview(buffer)[:count])
        self._at += count
        return count


def _multiply(a: int, b: int) -> int:
    """The product of two polynomials modulo that of CRC-32, with the constant term in the highest bit."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (0xEDB88320 if b & 1 else 0)
    return product


@lru_cache(maxsize=256)
def _shift(size: int) -> int:
    """What a CRC is multiplied by when this many bytes follow: x to the power of their bits."""
    if size == 1:
        return 1 << 23
    half = _shift(size // 2)
    square = _multiply(half, half)
    return _multiply(square, 1 << 23) if size % 2 else square
