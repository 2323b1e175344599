"""One remote file, read by ranges."""

import io
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from torchkeep.errors import NotFoundError, StorageError
from torchkeep.storage.local_files import explained
from torchkeep.storage.parallel import run_all
from torchkeep.storage.store import Location, cut_short

_PAGE = 256 << 10
_PAGES_A_REQUEST = 32
_REQUESTS_AT_ONCE = 4
_ABSENT, _COMING, _HERE = range(3)


class RemoteReader:
    """What is fetched stays in a nameless local file, so that a second read costs nothing and sees the same bytes."""

    def __init__(self, location: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.location: Location = location
        self.size = size
        self._fetch = fetch
        self._pages = bytearray(-(-size // _PAGE))
        self._changed = threading.Condition()
        self._seeking = threading.Lock()
        self._spool: io.BytesIO | io.BufferedRandom = io.BytesIO()
        if size > _PAGE:
            with self._spooling():
                self._spool = tempfile.TemporaryFile(prefix="torchkeep-")  # noqa: SIM115
            weakref.finalize(self, self._spool.raw.close).atexit = False
        elif size:  # now, so that a manifest that is being pruned is either whole or not found
            self._download(range(1))

    def read_into(self, start: int, buffer: memoryview) -> None:
        if not len(buffer):
            return
        if start + len(buffer) > self.size:
            raise cut_short(self, start + len(buffer))
        wanted = range(start // _PAGE, -(-(start + len(buffer)) // _PAGE))
        while runs := self._claim(wanted):
            try:
                run_all([partial(self._download, run) for run in runs], _REQUESTS_AT_ONCE)
            except NotFoundError:
                raise StorageError(f"{self.location} was deleted while it was being read. Try again.") from None
            finally:
                self._release(runs)
        with self._seeking, self._spooling():
            self._spool.seek(start)
            self._spool.readinto(buffer)

    def _claim(self, wanted: range) -> list[range]:
        """The runs of pages that this thread is to fetch; none once all are here."""
        with self._changed:
            while _ABSENT not in (states := self._pages[wanted.start : wanted.stop]) and _COMING in states:
                self._changed.wait()
            runs: list[range] = []
            for page in wanted:
                if self._pages[page] == _ABSENT:
                    self._pages[page] = _COMING
                    joins = runs and runs[-1].stop == page and len(runs[-1]) < _PAGES_A_REQUEST
                    runs.append(range(runs.pop().start if joins else page, page + 1))
            return runs

    def _release(self, runs: list[range]) -> None:
        with self._changed:
            for run in runs:
                if self._pages[run.start] == _COMING:
                    self._pages[run.start : run.stop] = [_ABSENT] * len(run)
            self._changed.notify_all()

    def _download(self, run: range) -> None:
        start, stop = run.start * _PAGE, min(run.stop * _PAGE, self.size)
        data = self._fetch(start, stop)
        if len(data) != stop - start:
            raise StorageError(
                f"Cannot read {self.location}: the store sent {len(data):,} bytes instead of {stop - start:,}. "
                "If the file is being replaced, try again."
            )
        with self._seeking, self._spooling():
            self._spool.seek(start)
            self._spool.write(data)
            self._spool.flush()
        with self._changed:
            self._pages[run.start : run.stop] = [_HERE] * len(run)
            self._changed.notify_all()

    def _spooling(self) -> AbstractContextManager[None]:
        return explained("keep a temporary copy (in TMPDIR) of", self.location)
