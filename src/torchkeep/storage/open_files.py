"""Keeps the number of files that readers hold open within a bound, however many readers there are.

No lock is taken to close a file, because a reader may be collected at any moment and on any thread. Instead, a
descriptor is closed when the last reference to it goes, which is never in the middle of a read.
"""

import errno
import itertools
import os
import sys
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import resource

BINARY = getattr(os, "O_BINARY", 0)
LARGEST_CALL = 1 << 30

_MOST_KEPT_OPEN = 256
_UNSHARED_SPOOLS = 8


class _Descriptor:
    """An open file that several threads may use at once. It is closed when nothing refers to it."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._seek_lock = threading.Lock()
        weakref.finalize(self, os.close, number).atexit = False

    def read_into(self, start: int, buffer: memoryview) -> bool:
        """Fill the buffer, and return whether the file was long enough for that."""
        while buffer:
            count = self._read(start, buffer[:LARGEST_CALL])
            if count == 0:
                return False
            start, buffer = start + count, buffer[count:]
        return True

    def write(self, start: int, data: memoryview) -> None:
        while data:
            count = self._write(start, data)
            start, data = start + count, data[count:]

    def _read(self, start: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.number, [buffer], start)
        with self._seek_lock, open(self.number, "rb", buffering=0, closefd=False) as file:
            file.seek(start)
            return file.readinto(buffer)

    def _write(self, start: int, data: memoryview) -> int:
        if hasattr(os, "pwrite"):
            return os.pwrite(self.number, data, start)
        with self._seek_lock:
            os.lseek(self.number, start, os.SEEK_SET)
            return os.write(self.number, data)


# The descriptor of each `KeptOpen` that has one, from the least to the most recently used.
_kept_open: OrderedDict[int, _Descriptor] = OrderedDict()
_numbers = itertools.count()


class KeptOpen:
    """A file to read that stays open for as long as it is among the most recently used."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._number = next(_numbers)
        weakref.finalize(self, _kept_open.pop, self._number, None).atexit = False
        descriptor = _open_to_read(path)
        status = os.fstat(descriptor.number)
        self.size = status.st_size
        self._version = _version_of(status)
        self._keep(descriptor)
        self._by_thread: dict[int, _Descriptor] = {}

    @contextmanager
    def descriptor_for_this_thread(self) -> Iterator[None]:
        """In this block the thread has a descriptor of its own, unless they are scarce or the file is gone."""
        with suppress(OSError):
            self._open_for_this_thread()
        try:
            yield
        finally:
            self._by_thread.pop(threading.get_ident(), None)

    def descriptor(self) -> _Descriptor:
        """Open the file again if it had to be closed. One that is gone or changed raises `FileNotFoundError`."""
        if own := self._by_thread.get(threading.get_ident()):
            return own
        try:
            _kept_open.move_to_end(self._number)
            return _kept_open[self._number]
        except KeyError:
            return self._open_again()

    def _open_for_this_thread(self) -> None:
        # `_open_to_read` would close other readers' files to make room, and a deleted one cannot be opened again.
        own = _Descriptor(os.open(self._path, os.O_RDONLY | BINARY))
        are_plentiful = own.number < 3 * most_kept_open()  # the system gives out the lowest number that is free
        if are_plentiful and _version_of(os.fstat(own.number)) == self._version:
            self._by_thread[threading.get_ident()] = own

    def _open_again(self) -> _Descriptor:
        descriptor = _open_to_read(self._path)
        if _version_of(os.fstat(descriptor.number)) != self._version:
            raise FileNotFoundError
        self._keep(descriptor)
        return descriptor

    def _keep(self, descriptor: _Descriptor) -> None:
        _kept_open[self._number] = descriptor
        _close_all_but(most_kept_open())


def _version_of(status: os.stat_result) -> tuple[int, ...]:
    """Return what tells a file from its replacement, which may be given the same inode and modification time."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _open_to_read(path: Path) -> _Descriptor:
    while True:
        try:
            return _Descriptor(os.open(path, os.O_RDONLY | BINARY))
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE) or not _kept_open:
                raise
        # The rest of the program has taken nearly all descriptors, so the readers make do with fewer.
        _close_all_but(len(_kept_open) // 2)


def _close_all_but(count: int) -> None:
    with suppress(KeyError):  # another thread has closed the last one
        while len(_kept_open) > count:
            _kept_open.popitem(last=False)


def most_kept_open() -> int:
    """Return the bound, which leaves three quarters of the process's descriptors to the rest of the program."""
    if sys.platform != "win32":
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit != resource.RLIM_INFINITY:
            return min(limit // 4, _MOST_KEPT_OPEN)
    return _MOST_KEPT_OPEN


class _Spool:
    """A nameless temporary file that holds the local copies of some remote files, one after the other."""

    def __init__(self, places: int) -> None:
        with tempfile.TemporaryFile(prefix="torchkeep-") as file:
            self.descriptor = _Descriptor(os.dup(file.fileno()))
        self.places = places
        """How many more copies it takes."""
        self.end = 0


class _Spools:
    """The spools of one process that are still in use."""

    def __init__(self) -> None:
        self._in_use: weakref.WeakValueDictionary[int, _Spool] = weakref.WeakValueDictionary()
        self._newest = 0
        self._lock = threading.Lock()

    def reserve(self, size: int) -> tuple[_Spool, int]:
        """Return a spool, and the start of `size` bytes in it that are the caller's alone."""
        with self._lock:
            spool = self._in_use.get(self._newest)
            if spool is None or spool.places == 0:
                # A spool's disk space is freed only when all its copies are gone, so the first few are not shared.
                # Each further one takes twice as many as the last, so that a million copies need under 30 descriptors.
                spool = _Spool(places=2 ** max(len(self._in_use) - _UNSHARED_SPOOLS, 0))
                self._newest += 1
                self._in_use[self._newest] = spool
            start = spool.end
            spool.places -= 1
            spool.end += size
            return spool, start


# By process id, since a forked child and its parent would give out the same bytes of a spool.
_spools: dict[int, _Spools] = {}


class SpooledCopy:
    """Room in TMPDIR for the local copy of a remote file.

    A file with no name leaves nothing behind after a kill, but cannot be opened again. So copies share such files.
    """

    def __init__(self, size: int) -> None:
        self._spool, self._start = _spools.setdefault(os.getpid(), _Spools()).reserve(size)

    def write(self, start: int, data: bytes) -> None:
        self._spool.descriptor.write(self._start + start, memoryview(data))

    def read_into(self, start: int, buffer: memoryview) -> None:
        if not self._spool.descriptor.read_into(self._start + start, buffer):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
