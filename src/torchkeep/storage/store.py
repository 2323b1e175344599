"""What torchkeep asks of a place that holds bytes."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from torchkeep.errors import DamagedError

Location = Path | str

UNPUBLISHED = ".tmp"
"""The suffix of a file that `publish` has yet to give its name."""


class Reader(Protocol):
    """An open file. Several threads may read it at once."""

    location: Location
    size: int

    def read_into(self, start: int, buffer: memoryview) -> None:
        """Fill the whole buffer. A file that ends too soon is a `DamagedError`."""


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
        """If not, the folder of a deleted checkpoint may go on being listed for a while."""

    def location(self, path: str = "") -> Location:
        """The path as users see it."""

    def at(self, path: str) -> "Store":
        """The store whose root is that file or folder; ".." is the folder above."""

    def impatient(self) -> "Store":
        """The same place, for a caller that would rather hear of a passing error than wait for retries."""

    def probe(self) -> None:
        """Raise if the place cannot be written. It leaves nothing behind."""

    def names(self, folder: str = "") -> list[str]:
        """What a folder holds; nothing if it does not exist."""

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The size of each file in a folder; nothing if there is no such folder."""

    def is_file(self, path: str = "") -> bool: ...

    def is_link(self, path: str) -> bool: ...

    def open(self, path: str) -> Reader: ...

    def create(self, path: str) -> AbstractContextManager[Writer]:
        """Write a new file. Its bytes are durable once the block has ended without an error."""

    def publish(self, path: str, data: bytes) -> None:
        """Make a small file appear whole, and durably, name included."""

    def append_lines(self, path: str, lines: bytes) -> None:
        """Add to a log, with no promise that it lasts."""

    def make_folder(self, folder: str = "") -> None:
        """Make a folder and its parents, durably."""

    def sync_folder(self, folder: str) -> None:
        """Make the creations and deletions in a folder durable."""

    def delete(self, path: str) -> None:
        """Delete a file, if it is there."""

    def delete_folder(self, folder: str) -> None:
        """Delete a folder, if it is empty."""

    def lock(self) -> AbstractContextManager[None]:
        """Keep other processes' writers out, where the storage can. A dead process holds no lock."""


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def read_bytes(reader: Reader, start: int = 0, size: int | None = None) -> bytearray:
    size = reader.size - start if size is None else size
    # A size may come from the file itself, so it is checked before any memory is given to it.
    if start < 0 or size < 0 or start + size > reader.size:
        raise cut_short(reader, start + size)
    data = bytearray(size)
    reader.read_into(start, memoryview(data))
    return data


def cut_short(reader: Reader, needed: int) -> DamagedError:
    return DamagedError(f"{reader.location} is damaged: it is cut short, and has no byte {needed:,}.")
