"""What the readers of all formats share: their result, their errors, and ways to read from a `Reader`."""

import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from torchkeep.errors import DamagedError, TorchkeepError
from torchkeep.storage.store import Location, Reader, read_bytes

_BUFFER_BYTES = 64 << 10


@dataclass(frozen=True)
class Parsed:
    """The structure of another tool's checkpoint. Its tensors have not been read yet."""

    format: str
    """The format's name for people, such as "safetensors" or "torch.save (zip)"."""
    tree: Any
    """A saved tree (see `torchkeep.tree`), nested as the writer nested it. It has no cycle, and may hold `Record`s."""
    checksums: bool = False
    """Whether reading its tensors verifies them."""
    classes: frozenset[str] = field(default_factory=frozenset)
    """Every class and function that its pickles name."""
    why_not_whole: str | None = None
    """For one rank's file, the message with which it is refused as a source of weights. It can still be looked at."""


def combined(format: str, tree: Any, parts: Collection[Parsed]) -> Parsed:
    """Describe a tree that was put together from several parts. It has checksums only if all of them do."""
    classes = frozenset(name for part in parts for name in part.classes)
    why_not_whole = next((part.why_not_whole for part in parts if part.why_not_whole), None)
    return Parsed(format, tree, all(part.checksums for part in parts), classes, why_not_whole)


def damaged(location: Location, fact: str) -> DamagedError:
    return DamagedError(f"{location} is damaged: {fact}. Get another copy of it.")


def ends_early(location: Location) -> DamagedError:
    return damaged(location, "it is cut short, perhaps only half downloaded")


@contextmanager
def reporting_damage(location: Location, advice: str) -> Iterator[None]:
    """Metadata that does not add up fails with one of Python's own errors, which names no file."""
    try:
        yield
    except TorchkeepError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DamagedError(
            f"{location} is damaged: it does not describe a checkpoint ({error!s:.200}). {advice}"
        ) from None


def first_bytes(reader: Reader, size: int) -> bytes:
    """Read the first `size` bytes of a file, or all of a shorter one."""
    return bytes(read_bytes(reader, 0, min(reader.size, size)))


class MemoryReader:
    """A `Reader` of bytes that have already been read from the file at `location`."""

    def __init__(self, location: Location, data: bytes | bytearray) -> None:
        self.location = location
        self.size = len(data)
        self._data = memoryview(data)

    def read_into(self, start: int, buffer: memoryview) -> None:
        if start < 0 or start + len(buffer) > self.size:
            raise ends_early(self.location)
        buffer[:] = self._data[start : start + len(buffer)]


def as_file(reader: Reader) -> BinaryIO:
    """Wrap a `Reader` for the libraries that want a file object."""
    return _BufferedFile(reader)


class _BufferedFile(io.BufferedReader):
    def __init__(self, reader: Reader) -> None:
        super().__init__(_RawFile(reader), _BUFFER_BYTES)
        self._size = reader.size

    def read(self, size: int | None = -1, /) -> bytes:
        # The size may be the file's own claim, and that much would be allocated before anything is read.
        if size is None or size < 0 or size > self._size:
            size = self._size
        return super().read(size)


class _RawFile(io.RawIOBase):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._reader.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        count = max(0, min(len(buffer), self._reader.size - self._position))
        if count:
            self._reader.read_into(self._position, memoryview(buffer)[:count])
        self._position += count
        return count
