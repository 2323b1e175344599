"""One local file, read or written with as few copies as the system allows."""

import errno
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchkeep.errors import NotFoundError, StorageError, TorchkeepError
from torchkeep.storage import pages
from torchkeep.storage.store import Location, cut_short

if sys.platform != "win32":
    import fcntl
    import resource

NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EPERM, errno.EXDEV}
"""The ways in which a file system says that it lacks an operation."""

_BINARY = getattr(os, "O_BINARY", 0)
_DIRECT = getattr(os, "O_DIRECT", 0)
_WORTH_DIRECT = 1 << 20
_BOUNCE = 16 << 20
_LARGEST_CALL = 1 << 30

_NEXT_STEPS = {
    errno.ENOSPC: "Free some space, or save elsewhere.",
    errno.EDQUOT: "Free some space, or save elsewhere.",
    errno.EFBIG: "Raise the limit on file size, or save elsewhere.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
    errno.EROFS: "Use a directory that can be written.",
    errno.ENOTDIR: "Part of the path is a file; give a directory.",
    errno.EEXIST: "Something else has that name; move it, or choose another path.",
}


def explain(action: str, path: Location, error: OSError) -> StorageError:
    advice = _NEXT_STEPS.get(error.errno or 0, "Check the disk or mount, then try again.")
    failure = StorageError(f"Cannot {action} {path}: {error.strerror or error}. {advice}")
    failure.errno = error.errno
    return failure


@contextmanager
def explained(action: str, path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, TorchkeepError):
            raise
        raise explain(action, path, error) from error


def sync(descriptor: int) -> None:
    """A failure here is never retried: the system may have dropped the pages, and would then report success."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    """Make the creations and deletions in a folder durable, where the file system can."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # Windows, or a parent that may be entered but not read
        return
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in (*NOT_OFFERED, errno.EROFS):
            raise
    finally:
        os.close(descriptor)


def make_folders(path: Path, *, sync_existing: bool, sync_own_name: bool = False) -> None:
    """Make a folder and its parents, durably.

    One that exists may have been made by a process that died before it could sync. `sync_existing` makes up for that
    along the whole path, and `sync_own_name` for the last folder alone.
    """
    for step in reversed((path, *path.parents[:-1])):
        is_new = not step.is_dir()
        if is_new:
            step.mkdir(exist_ok=True)
        if is_new or sync_existing or (sync_own_name and step == path):
            sync_folder(step.parent)


@contextmanager
def create_file(path: Path) -> Iterator["LocalWriter"]:
    """Write a new file and sync it. Closing it can fail too: NFS may report a full disk only then."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o666)
    try:
        writer = LocalWriter(descriptor)
        yield writer
        writer.finish()
    finally:
        os.close(descriptor)


def _open_to_read(path: Path) -> int:
    try:
        return os.open(path, os.O_RDONLY | _BINARY)
    except OSError as error:
        if error.errno != errno.EMFILE or sys.platform == "win32":
            raise
        # A checkpoint of many ranks has more files than the usual soft limit allows.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard))
        return os.open(path, os.O_RDONLY | _BINARY)


class LocalReader:
    """Reads rather than maps, because touching a mapped file that has shrunk kills the process."""

    def __init__(self, path: Path) -> None:
        self.location: Location = path
        self._descriptor = -1
        self._seeking = threading.Lock()
        with explained("read", path):
            try:
                self._descriptor = _open_to_read(path)
            except (FileNotFoundError, NotADirectoryError):
                raise NotFoundError(f"{path} does not exist. Check the path.") from None
            self.size = os.fstat(self._descriptor).st_size

    def read_into(self, start: int, buffer: memoryview) -> None:
        done = 0
        while done < len(buffer):
            try:
                count = self._read(start + done, buffer[done : done + _LARGEST_CALL])
            except OSError as error:
                raise explain("read", self.location, error) from error
            if count == 0:
                raise cut_short(self, start + len(buffer))
            done += count

    def _read(self, start: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [buffer], start)
        with self._seeking, open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            file.seek(start)
            return file.readinto(buffer)

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        if self._descriptor >= 0:
            close(self._descriptor)


class LocalWriter:
    """Writes past the page cache where it can, which spares the CPU and leaves the dataset cached.

    Aligned memory goes to the disk as it is; anything else is gathered in an aligned buffer first.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._direct = False
        self._may_go_direct = bool(_DIRECT)
        self._bounce = pages.allocate(_BOUNCE)
        self._held = 0

    def write(self, data: memoryview) -> None:
        if not self._held and len(data) >= _WORTH_DIRECT and pages.is_aligned(data):
            whole = len(data) - len(data) % pages.ALIGNMENT
            self._write(data[:whole], direct=True)
            data = data[whole:]
        while data:
            part = data[: _BOUNCE - self._held]
            self._bounce[self._held : self._held + len(part)] = part
            self._held += len(part)
            data = data[len(part) :]
            if self._held == _BOUNCE:
                self._write(self._bounce, direct=True)
                self._held = 0

    def finish(self) -> None:
        whole = self._held - self._held % pages.ALIGNMENT if self._held >= _WORTH_DIRECT else 0
        self._write(self._bounce[:whole], direct=True)
        self._write(self._bounce[whole : self._held], direct=False)
        sync(self._descriptor)

    def _write(self, data: memoryview, *, direct: bool) -> None:
        while data:
            try:
                self._go_direct(direct and self._may_go_direct)
                data = data[os.write(self._descriptor, data[:_LARGEST_CALL]) :]
            except OSError as error:
                # File systems refuse direct I/O when it is switched on, or only at a write.
                if not (direct and self._may_go_direct and error.errno in (errno.EINVAL, errno.ENOTSUP)):
                    raise
                self._may_go_direct = False

    def _go_direct(self, direct: bool) -> None:
        if direct != self._direct:
            flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | _DIRECT if direct else flags & ~_DIRECT)
            self._direct = direct
