"""Reads a remote file by ranges, and keeps what may be read again."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial

from torchkeep.errors import NotFoundError
from torchkeep.storage.local_files import explained_for_copy
from torchkeep.storage.open_files import SpooledCopy
from torchkeep.storage.store import Location, Reader, cut_short
from torchkeep.storage.threads import run_all

Fetch = Callable[[int, int], Generator[bytes, None, None]]
"""Given a start and a stop, yields exactly those bytes of a file, in pieces."""

_PAGE = 256 << 10
_PAGES_PER_REQUEST = 64
_REQUESTS_AT_ONCE = 4
_FEWEST_PAGES_NOT_KEPT = 8  # the pages at its ends may be downloaded again, for its neighbours
# The states of a page.
_ABSENT, _DOWNLOADING, _PRESENT = range(3)


class RemoteReader:
    """An open remote file, which is downloaded page by page as it is read.

    The pages are kept in a nameless local file, so that a second read costs nothing and sees the same bytes.
    """

    def __init__(self, location: str, size: int, fetch: Fetch) -> None:
        self.location: Location = location
        self.size = size
        self._fetch = fetch
        self._page_states = bytearray(_pages_for(size))
        self._changed = threading.Condition()
        self._local_copy: SpooledCopy | None = None
        self._small_file = b""
        if 0 < size <= _PAGE:
            # A small file is fetched at once, so that a manifest that is being pruned is either whole or not found.
            self._small_file = b"".join(fetch(0, size))

    def read_into(self, start: int, buffer: memoryview) -> None:
        if not len(buffer):
            return
        if start + len(buffer) > self.size:
            raise cut_short(self, start + len(buffer))
        if self._small_file:
            buffer[:] = self._small_file[start : start + len(buffer)]
            return
        copy = self._copy_with(start, start + len(buffer))
        with explained_for_copy(self.location):
            copy.read_into(start, buffer)

    @contextmanager
    def in_order(self, start: int, stop: int, *, is_last_time: bool) -> Iterator[Reader]:
        """Download the stretch in few requests. One that need not be kept goes straight to whoever reads it."""
        whole_pages = self._page_states[_pages_for(start) : stop // _PAGE]
        is_mostly_absent = 2 * whole_pages.count(_ABSENT) > len(whole_pages)
        if self._small_file or stop > self.size:
            yield self
        elif is_last_time and is_mostly_absent and len(whole_pages) >= _FEWEST_PAGES_NOT_KEPT:
            with closing(self._pieces(start, stop)) as pieces:
                yield _Stream(self, start, pieces)
        else:
            self._copy_with(start, stop)
            yield self

    def _copy_with(self, start: int, stop: int) -> SpooledCopy:
        """Return the local copy, once these bytes are in it."""
        with self._changed, explained_for_copy(self.location):
            if self._local_copy is None:  # a reader that is only held takes no room
                self._local_copy = SpooledCopy(self.size)
            copy = self._local_copy
        wanted = range(start // _PAGE, _pages_for(stop))
        while runs := self._claim(wanted):
            try:
                run_all([partial(self._download, run, copy) for run in runs], _REQUESTS_AT_ONCE)
            finally:
                self._release(runs)
        return copy

    def _claim(self, wanted: range) -> list[range]:
        """Mark the absent pages among `wanted` as this thread's to download, and return them as runs, one per request.

        If other threads are downloading all that is missing, this waits for them. No runs means that all are present.
        """
        with self._changed:
            while self._is_left_to_others(wanted):
                self._changed.wait()
            runs: list[range] = []
            for page in wanted:
                if self._page_states[page] != _ABSENT:
                    continue
                self._page_states[page] = _DOWNLOADING
                if runs and runs[-1].stop == page and len(runs[-1]) < _PAGES_PER_REQUEST:
                    runs[-1] = range(runs[-1].start, page + 1)
                else:
                    runs.append(range(page, page + 1))
            return runs

    def _is_left_to_others(self, wanted: range) -> bool:
        states = self._page_states[wanted.start : wanted.stop]
        return _DOWNLOADING in states and _ABSENT not in states

    def _release(self, runs: list[range]) -> None:
        """Mark the runs that failed to download as absent again, so that no other thread waits for them."""
        with self._changed:
            for run in runs:
                if self._page_states[run.start] == _DOWNLOADING:
                    self._page_states[run.start : run.stop] = [_ABSENT] * len(run)
            self._changed.notify_all()

    def _download(self, run: range, copy: SpooledCopy) -> None:
        start = run.start * _PAGE
        with closing(self._pieces(start, min(run.stop * _PAGE, self.size))) as pieces:
            for piece in pieces:
                with explained_for_copy(self.location):
                    copy.write(start, piece)
                start += len(piece)
        with self._changed:
            self._page_states[run.start : run.stop] = [_PRESENT] * len(run)
            self._changed.notify_all()

    def _pieces(self, start: int, stop: int) -> Generator[bytes, None, None]:
        try:
            yield from self._fetch(start, stop)
        except NotFoundError:
            raise NotFoundError(f"{self.location} was deleted while it was being read. Try again.") from None


class _Stream:
    """A `Reader` for a download that is under way. Each read must begin where the last one ended."""

    def __init__(self, whole: Reader, start: int, pieces: Iterator[bytes]) -> None:
        self.location, self.size = whole.location, whole.size
        self._position, self._pieces = start, pieces
        self._left_over = memoryview(b"")

    def read_into(self, start: int, buffer: memoryview) -> None:
        assert start == self._position
        self._position += len(buffer)
        while buffer:
            piece = self._left_over or memoryview(next(self._pieces))
            count = min(len(piece), len(buffer))
            buffer[:count] = piece[:count]
            buffer, self._left_over = buffer[count:], piece[count:]


def _pages_for(size: int) -> int:
    return (size + _PAGE - 1) // _PAGE
