"""Locks on local files, which keep other processes out and never the holder's own.

These are `lockf` locks, because the orphaned loader workers of a killed job would keep an `flock`. The system drops a
process's `lockf` lock as soon as it closes any descriptor of that file. So all who lock one file share one descriptor,
which is closed when the last of them lets go.
"""

import errno
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


class LockFile:
    """An open file. Any lock on it lasts until nothing refers to this."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, _close, self.descriptor)
        self.close.atexit = False  # the last write may come later than that


open_lock_files: "weakref.WeakValueDictionary[tuple[int, int], LockFile]" = weakref.WeakValueDictionary()
"""By device and inode, so that a file which was deleted and made again is another."""


def lock(path: Path) -> LockFile | None:
    """Lock a file, which is made if need be. Raises `BlockingIOError` if another process has it.

    Returns `None` where the file system has no locks, or the file cannot be made.
    """
    if sys.platform == "win32":
        return None
    try:
        file = _shared_file(path)
    except OSError:
        return None
    try:
        # Also if this process has it already: something else in it may have closed the file, as a backup does.
        fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        del file  # a traceback would keep it open
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise BlockingIOError from None
        return None
    return file


def _shared_file(path: Path) -> LockFile:
    with suppress(FileNotFoundError, KeyError):
        status = os.stat(path)
        return open_lock_files[status.st_dev, status.st_ino]
    file = LockFile(path)
    status = os.fstat(file.descriptor)
    open_lock_files[status.st_dev, status.st_ino] = file
    return file


def _close(descriptor: int) -> None:
    with suppress(OSError):
        os.close(descriptor)


def _close_all_after_fork() -> None:
    """The child holds none of the locks. If it closed these later, it would lose those that it had taken by then."""
    for file in list(open_lock_files.values()):
        file.close()
    open_lock_files.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all_after_fork)
