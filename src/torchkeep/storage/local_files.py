"""Reads, writes and syncs local files, with as few copies as the system allows."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from torchkeep.errors import NotFoundError, StorageError, TorchkeepError
from torchkeep.storage import pages
from torchkeep.storage.open_files import BINARY, LARGEST_CALL, KeptOpen
from torchkeep.storage.store import Location, cut_short

if sys.platform != "win32":
    import fcntl

NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EPERM, errno.EXDEV}
"""The error numbers with which a file system says that it lacks an operation."""

_DIRECT = getattr(os, "O_DIRECT", 0)
_SMALLEST_DIRECT_WRITE = 1 << 20
_BUFFER_SIZE = 16 << 20
_SHORTEST_TO_OPEN_AGAIN = 8 << 20

_NEXT_STEPS = {
    errno.ENOSPC: "Free some space, or save elsewhere.",
    errno.EDQUOT: "Free some space, or save elsewhere.",
    errno.EFBIG: "Raise the limit on file size, or save elsewhere.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its permissions.",
    errno.EMFILE: "Close some files, or raise the limit with `ulimit -n`.",
    errno.EROFS: "Use a directory that can be written.",
    errno.ENOTDIR: "Part of the path is a file; give a directory.",
    errno.EEXIST: "Something else has that name; move it, or choose another path.",
}


def explain(action: str, path: Location, error: OSError) -> StorageError:
    """Turn an error of the system into a `StorageError` that gives the path, the fact and the next step."""
    advice = _NEXT_STEPS.get(error.errno or 0, "Check the disk or mount, then try again.")
    failure = StorageError(f"Cannot {action} {path}: {error.strerror or error}. {advice}")
    failure.errno = error.errno
    return failure


@contextmanager
def explained(action: str, path: Location) -> Iterator[None]:
    """Raise any `OSError` from the block as a `StorageError`; see `explain`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, TorchkeepError):
            raise
        raise explain(action, path, error) from error


def explained_for_copy(location: Location) -> AbstractContextManager[None]:
    return explained("keep a temporary copy (in TMPDIR) of", location)


def sync(descriptor: int) -> None:
    """Make an open file durable.

    A failure is never retried: the system may have dropped the pages, and would then report success.
    """
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
    os.fsync(descriptor)


def start_writing_back(descriptor: int) -> None:
    """Have the system begin to put what has been written on the disk, so that a later `sync` has little left to do."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # it is only advice
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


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
    for folder in reversed((path, *path.parents[:-1])):
        is_new = not folder.is_dir()
        if is_new:
            folder.mkdir(exist_ok=True)
        if is_new or sync_existing or (sync_own_name and folder == path):
            sync_folder(folder.parent)


@contextmanager
def create_file(path: Path) -> Iterator["LocalWriter"]:
    """Write a new file and sync it. Closing it can fail too: NFS may report a full disk only then."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | BINARY, 0o666)
    try:
        writer = LocalWriter(descriptor)
        yield writer
        writer.finish()
    finally:
        os.close(descriptor)


class LocalReader:
    """An open local file.

    It is read and not mapped, because touching a mapped file that has shrunk kills the process.
    """

    def __init__(self, path: Path) -> None:
        self.location: Location = path
        with explained("read", path):
            try:
                self._file = KeptOpen(path)
            except (FileNotFoundError, NotADirectoryError):
                raise NotFoundError(f"{path} does not exist. Check the path.") from None
        self.size = self._file.size

    def read_into(self, start: int, buffer: memoryview) -> None:
        try:
            is_filled = self._file.descriptor().read_into(start, buffer)
        except OSError as error:
            # The frames of its traceback would keep the file open for as long as anyone keeps the error.
            error.__traceback__ = None
            if isinstance(error, FileNotFoundError | NotADirectoryError):
                raise NotFoundError(
                    f"{self.location} was deleted or changed while it was being read. Try again."
                ) from None
            raise explain("read", self.location, error) from error
        if not is_filled:
            raise cut_short(self, start + len(buffer))

    @contextmanager
    def in_order(self, start: int, stop: int, *, is_last_time: bool) -> Iterator["LocalReader"]:
        """Open the file once more for a long stretch.

        The system decides for each descriptor how far to read ahead, and threads that share one confuse it.
        """
        if stop - start < _SHORTEST_TO_OPEN_AGAIN:
            yield self
            return
        with self._file.descriptor_for_this_thread():
            yield self


class LocalWriter:
    """Writes a file with direct I/O where it can, which spares the CPU and leaves the dataset in the page cache.

    Direct I/O needs aligned memory. Data that is aligned goes to the disk as it is; anything else is gathered in an
    aligned buffer first.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_direct = False
        self._can_use_direct = bool(_DIRECT)
        self._buffer = pages.allocate(_BUFFER_SIZE)
        self._buffered = 0

    def write(self, data: memoryview) -> None:
        if not self._buffered and len(data) >= _SMALLEST_DIRECT_WRITE and pages.is_aligned(data):
            aligned_size = len(data) - len(data) % pages.ALIGNMENT
            self._write(data[:aligned_size], direct=True)
            data = data[aligned_size:]
        while data:
            part = data[: _BUFFER_SIZE - self._buffered]
            self._buffer[self._buffered : self._buffered + len(part)] = part
            self._buffered += len(part)
            data = data[len(part) :]
            if self._buffered == _BUFFER_SIZE:
                self._write(self._buffer, direct=True)
                self._buffered = 0

    def finish(self) -> None:
        """Write what is left in the buffer, and sync the file."""
        aligned_size = 0
        if self._buffered >= _SMALLEST_DIRECT_WRITE:
            aligned_size = self._buffered - self._buffered % pages.ALIGNMENT
        self._write(self._buffer[:aligned_size], direct=True)
        self._write(self._buffer[aligned_size : self._buffered], direct=False)
        sync(self._descriptor)

    def _write(self, data: memoryview, *, direct: bool) -> None:
        while data:
            use_direct = direct and self._can_use_direct
            try:
                self._set_direct(use_direct)
                written = os.write(self._descriptor, data[:LARGEST_CALL])
                data = data[written:]
            except OSError as error:
                # Some file systems refuse direct I/O when it is switched on, and others only at a write.
                if not use_direct or error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
                self._can_use_direct = False

    def _set_direct(self, direct: bool) -> None:
        if direct == self._is_direct:
            return
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        if direct:
            flags |= _DIRECT
        else:
            flags &= ~_DIRECT
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
        self._is_direct = direct
