"""Implements `Store` for a local or mounted file system, which may lack renames, locks or directory syncs."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchkeep.errors import ConcurrentJobError, StorageError
from torchkeep.storage import file_locks
from torchkeep.storage.atomic import DRAFT_PREFIX, put_in_place
from torchkeep.storage.local_files import LocalReader, LocalWriter, create_file, explained, make_folders, sync_folder
from torchkeep.storage.store import UNPUBLISHED, Reader


class LocalStore:
    """A directory on this machine. `Store` says what each method guarantees."""

    checks_its_own_bytes = False
    has_real_folders = True
    can_append = True

    def __init__(self, root: Path) -> None:
        self._root = self.local_path = root
        self._has_synced_parents = False

    def location(self, path: str = "") -> Path:
        return self._root / path

    def at(self, path: str) -> "LocalStore":
        if path == "..":
            return LocalStore(self._root.parent)
        return LocalStore(self._root / path)

    def impatient(self) -> "LocalStore":
        return self

    def probe(self) -> None:
        with explained("write to", self._root):
            nearest_existing = next(path for path in (self._root, *self._root.parents) if os.path.lexists(path))
            is_plainly_writable = (
                nearest_existing == self._root and self._root.is_dir() and os.access(self._root, os.W_OK | os.X_OK)
            )
            if not is_plainly_writable:  # trying it gives the real error, if there is one
                os.rmdir(tempfile.mkdtemp(prefix=DRAFT_PREFIX, dir=nearest_existing))
            usage = shutil.disk_usage(nearest_existing)
            if usage.total and not usage.free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def names(self, folder: str = "") -> list[str]:
        with explained("list", self._root / folder):
            try:
                return os.listdir(self._root / folder)
            except FileNotFoundError:
                self._refuse_broken_link()
                return []

    def sizes(self, folder: str = "") -> dict[str, int]:
        sizes = {}
        with (
            explained("list", self._root / folder),
            suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self._root / folder) as entries,
        ):
            for entry in entries:
                with suppress(FileNotFoundError):  # deleted since it was listed
                    if entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
        return sizes

    def is_file(self, path: str = "") -> bool:
        with explained("read", self._root / path):
            return (self._root / path).is_file()

    def is_link(self, path: str) -> bool:
        return os.path.islink(self._root / path)

    def open(self, path: str) -> Reader:
        return LocalReader(self._root / path)

    @contextmanager
    def create(self, path: str, size: int | None = None) -> Iterator[LocalWriter]:
        with explained("write", self._root / path), create_file(self._root / path) as writer:
            yield writer

    def touch(self, path: str) -> None:
        with explained("write", self._root / path), suppress(FileExistsError):
            os.close(os.open(self._root / path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))

    def publish(self, path: str, data: bytes) -> None:
        with self.create(path + UNPUBLISHED) as writer:
            writer.write(memoryview(data))
        draft, final = self._root / (path + UNPUBLISHED), self._root / path
        with explained("write", final):
            try:
                put_in_place(draft, final, replace=True)
            except FileExistsError:  # without a rename, the old file has to go first
                self.delete(path)
                put_in_place(draft, final, replace=True)

    def append_lines(self, path: str, lines: bytes) -> None:
        with explained("write", self._root / path), open(self._root / path, "a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            last_byte = file.read(1)
            if last_byte not in (b"", b"\n"):  # a kill has cut the last line short
                lines = b"\n" + lines
            file.write(lines)

    def make_folder(self, folder: str = "") -> None:
        path = self._root / folder
        with explained("create", path):
            make_folders(path, sync_existing=not self._has_synced_parents, sync_own_name=bool(folder))
        self._has_synced_parents = True

    def sync_folder(self, folder: str) -> None:
        with explained("sync", self._root / folder):
            sync_folder(self._root / folder)

    def delete(self, path: str) -> None:
        with explained("delete", self._root / path), suppress(FileNotFoundError):
            os.unlink(self._root / path)

    def delete_folder(self, folder: str) -> None:
        with suppress(OSError):  # a folder that stays behind harms nothing
            os.rmdir(self._root / folder)

    @contextmanager
    def lock(self, path: str = ".lock") -> Iterator[bool]:
        try:
            file = file_locks.lock(self._root / path)
        except BlockingIOError:
            raise ConcurrentJobError(
                f"Another job is writing to {self._root}. Stop one of the two, or give each its own directory. "
                "A job has its run until its Checkpointer is closed, even in an idle notebook. "
                "To add metrics to a live run, use torchkeep.report."
            ) from None
        try:
            yield file is not None  # where the file system has no locks, the job goes on without one
        finally:
            del file  # a traceback may keep this frame

    def _refuse_broken_link(self) -> None:
        """Raise if the root is behind a link to a disk that is not mounted, which must not look like a new run."""
        for path in (self._root, *self._root.parents):
            if path.is_symlink() and not path.exists():
                error = StorageError(
                    f"{path} is a link to {os.readlink(path)}, which does not exist. Mount or create it first."
                )
                error.errno = errno.ENOENT
                raise error
