"""Allocates page-aligned memory, which direct I/O needs."""

import contextlib
import ctypes
import mmap
import sys

ALIGNMENT = 4096
_MADV_WIPEONFORK = 18  # Python has no name for it


def allocate(size: int) -> memoryview:
    """Return zeroed memory that costs nothing until it is touched, and that forked loader workers do not copy.

    Copy-on-write after a fork would make the next save fault on every page, and is unsafe under direct I/O.
    """
    size = max(size, ALIGNMENT)
    if sys.platform == "linux":
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        with contextlib.suppress(OSError):
            pages.madvise(_MADV_WIPEONFORK)
            return memoryview(pages)
    # A shared mapping is not copied on a fork either.
    return memoryview(mmap.mmap(-1, size))


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return (size + multiple - 1) // multiple * multiple


def is_aligned(data: memoryview) -> bool:
    """Return whether the data starts on a page boundary. Read-only data never does: ctypes cannot get its address."""
    return not data.readonly and ctypes.addressof(ctypes.c_char.from_buffer(data)) % ALIGNMENT == 0
