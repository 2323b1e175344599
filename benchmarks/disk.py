"""Raw file operations: the floor under any durable write, and control of the page cache."""

import errno
import mmap
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

PIECE = 32 << 20


def aligned_buffer(size):
    """Whole pages, as direct I/O needs, and huge ones where the kernel has them."""
    buffer = mmap.mmap(-1, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def write(path, buffer, *, direct, threads):
    """Write a new file and sync it."""
    view = memoryview(buffer)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | (os.O_DIRECT if direct else 0))

    def write_piece(start):
        end = min(start + PIECE, len(view))
        while start < end:
            start += os.pwrite(descriptor, view[start:end], start)

    try:
        # Writes that extend a file take turns; into allocated space they overlap.
        with suppress(AttributeError, OSError):
            os.posix_fallocate(descriptor, 0, len(view))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(write_piece, range(0, len(view), PIECE)))
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def takes_direct_io(directory):
    if not hasattr(os, "O_DIRECT"):
        return False
    probe = directory / f"probe-{uuid.uuid4().hex}"
    try:
        write(probe, aligned_buffer(1), direct=True, threads=1)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
        return False
    finally:
        probe.unlink(missing_ok=True)
    return True


def sync(path):
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def evict(directory):
    """Drop synced files from the page cache, so that how they were written has no say in how they are cached."""
    if hasattr(os, "posix_fadvise"):
        for path in _files(directory):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(directory):
    """Read every file into the page cache."""
    piece = bytearray(1 << 20)
    for path in _files(directory):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(piece):
                pass


def read_piece(path, start):
    """Into memory that stays in the cache, so that only the read is timed."""
    piece = bytearray(1 << 20)
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        for _ in range(PIECE // len(piece)):
            file.readinto(piece)


def size_of(directory):
    return sum(path.stat().st_size for path in _files(directory))


def _files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]
