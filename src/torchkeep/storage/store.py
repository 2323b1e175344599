"""Defines the interface that every kind of storage offers: `Store`, with its `Reader` and `Writer`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

from torchkeep.errors import DamagedError

Location = Path | str

UNPUBLISHED = ".tmp"
"""The suffix that a file has while `publish` is still writing it."""


class Reader(Protocol):
    """An open file. Several threads may read it at once, and a program may hold any number of readers.

    What it holds is released as soon as nothing refers to it.
    """

    location: Location
    size: int

    def read_into(self, start: int, buffer: memoryview) -> None:
        """Fill the whole buffer. A file that ends too soon is a `DamagedError`.

        A file that was deleted since it was opened is either read as it was, or a `NotFoundError`.
        """


class Writer(Protocol):
    """A new file, written from start to end."""

    def write(self, data: memoryview) -> None: ...


class Store(Protocol):
    """A directory tree. Paths are relative to its root and use "/"; "" is the root.

    A file that is absent raises `NotFoundError` and every other failure `StorageError`, so that
    "could not look" is never taken for "nothing there".
    """

    @property
    def local_path(self) -> Path | None:
        """The root as a path on this machine; `None` for a store that is reached over a network protocol."""

    @property
    def checks_its_own_bytes(self) -> bool:
        """Whether the store itself notices bytes that have rotted, as object stores do."""

    @property
    def has_real_folders(self) -> bool:
        """Whether folders exist on their own. If not, a deleted checkpoint's may still be listed for a while."""

    @property
    def can_append(self) -> bool:
        """Whether a file can grow. If not, `append_lines` writes all of it again."""

    def location(self, path: str = "") -> Location:
        """Return the path in the form in which users see it."""

    def at(self, path: str) -> "Store":
        """Return the store whose root is that file or folder; ".." is the folder above."""

    def impatient(self) -> "Store":
        """Return the same place with few retries, for a caller that would rather get a transient error than wait."""

    def probe(self) -> None:
        """Raise if the place cannot be written. The test leaves nothing behind."""

    def names(self, folder: str = "") -> list[str]:
        """Return the names in a folder, or none if it does not exist."""

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Return the size of each file in a folder, or none if there is no such folder."""

    def is_file(self, path: str = "") -> bool: ...

    def is_link(self, path: str) -> bool: ...

    def open(self, path: str) -> Reader: ...

    def create(self, path: str, size: int | None = None) -> AbstractContextManager[Writer]:
        """Write a new file. Its bytes are durable once the block has ended without an error.

        `size` is what it will come to, if that is known. A bucket chooses the size of its parts by it.
        """

    def touch(self, path: str) -> None:
        """Make an empty file, unless there is one. It is durable once its folder is synced."""

    def publish(self, path: str, data: bytes) -> None:
        """Write a small file so that it appears whole or not at all. Its bytes and its name are then durable."""

    def append_lines(self, path: str, lines: bytes) -> None:
        """Add lines to a log. They are not synced, so a power cut may lose them."""

    def make_folder(self, folder: str = "") -> None:
        """Make a folder and its parents, durably."""

    def sync_folder(self, folder: str) -> None:
        """Make the creations and deletions in a folder durable."""

    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

    def delete_folder(self, folder: str) -> None:
        """Delete a folder, if it is empty."""

    def lock(self, path: str = ".lock") -> AbstractContextManager[bool]:
        """Lock a file against other processes, and say whether the storage can. A dead process holds no lock.

        A process may lock a file several times over, and has it until the last of those blocks has ended.
        """


def join(folder: str, name: str) -> str:
    if not folder:
        return name
    return f"{folder}/{name}"


def read_bytes(reader: Reader, start: int = 0, size: int | None = None) -> bytearray:
    """Read `size` bytes from `start`, or all the rest of the file."""
    if size is None:
        size = reader.size - start
    # A size may come from the file itself, so it is checked before any memory is given to it.
    if start < 0 or size < 0 or start + size > reader.size:
        raise cut_short(reader, start + size)
    data = bytearray(size)
    reader.read_into(start, memoryview(data))
    return data


def reading_in_order(reader: Reader, start: int, stop: int, *, is_last_time: bool) -> AbstractContextManager[Reader]:
    """Give one thread a reader with which to read every byte from `start` to `stop`, once and in order.

    A reader that has a quicker way to do that offers it as `in_order`. With `is_last_time`, nobody is expected to read
    these bytes again, so a download need not keep them.
    """
    if hasattr(reader, "in_order"):
        return reader.in_order(start, stop, is_last_time=is_last_time)
    return nullcontext(reader)


def cut_short(reader: Reader, needed: int) -> DamagedError:
    """Return the error for a file that has fewer than `needed` bytes."""
    return DamagedError(f"{reader.location} is damaged: it is cut short, and has no byte {needed:,}.")
