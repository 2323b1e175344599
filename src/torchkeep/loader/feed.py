"""One epoch of a `DataLoader`: it yields what the loader's own iterator would, and can say where it is."""

import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import repeat
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchkeep.loader.fetcher import Batches, Report
from torchkeep.loader.sources import Sources, has_state
from torchkeep.loader.tape import SamplerRecording
from torchkeep.loader.workers import Workers

_FAILED = Report(-1, has_batch=False)


def order_of(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def must_reread(loader: DataLoader[Any]) -> bool:
    """Whether the only way to a place in the dataset is to read up to it."""
    return isinstance(loader.dataset, IterableDataset) and not has_state(loader.dataset)


class Feed:
    """A task is handed out, then delivered by `__next__`, then consumed by training. The state is that of the last.

    Workers keep handing out ahead of delivering, and a prefetching wrapper keeps delivering ahead of consuming.
    """

    def __init__(self, loader: DataLoader[Any], workers: Workers, *, wrapped: bool, reloaded: bool) -> None:
        self._loader, self._workers, self._reloaded = loader, workers, reloaded
        self._streams = isinstance(loader.dataset, IterableDataset)
        self._rereads = must_reread(loader)
        self._lock = threading.RLock()  # A wrapper may read from a thread.
        self._initial: list[Any] = []
        self._consumed = 0
        self._consumed_reports: dict[int, Report] = {}
        self._delivered: deque[Report] = deque()
        self._refetched: deque[Any] = deque()
        self._ended_workers: set[int] = set()
        self._ended = False
        self._tape: SamplerRecording | None = None
        fetcher = workers.fetcher
        if not self._streams:
            order = order_of(loader)
            self._tape = SamplerRecording(order, Sources({"order": order}), indices=True, reloaded=reloaded)
        elif self._rereads and not workers.count:
            self._tape = SamplerRecording(Batches(fetcher), fetcher.sources(), indices=False)
            fetcher.passes_through = True
        fetcher.reports_before = wrapped and not workers.count

    def begin(self) -> None:
        workers, tape = self._workers, self._tape
        self._initial = workers.states()
        if not self._streams and tape is not None:
            workers.start(tape, tape.open)
            return
        workers.start(tape or repeat(None), None)
        if tape is not None:
            tape.open()
        elif not workers.count:
            workers.fetcher.open(reloaded=self._reloaded)

    def resume(self, saved: Mapping[str, Any], position: int) -> None:
        """Come to where `saved` was. The caller puts the generators back afterwards."""
        workers, tape = self._workers, self._tape
        self._initial = list(saved["workers"])
        if self._rereads and tape is None:
            workers.start(repeat(None), None)
            with suppress(StopIteration):
                for _ in range(position):
                    next(self)
                    self.consume()
            return
        self._consumed = saved["consumed"]
        unused = [] if tape is None else tape.replay(saved["tape"], self._consumed)
        past_the_end = tape is not None and tape.ended and not unused
        if tape is None and not workers.count and saved["main"] is not None:
            workers.fetcher.restore(saved["main"])
        self._ended_workers = {i for i, state in enumerate(self._initial) if state and state["stream"] == "ended"}
        # Empty tasks bring the turn round to the worker that had it.
        turn = self._consumed % workers.count if workers.count and self._loader.in_order else 0
        workers.start(tape or repeat(None), None, turn=turn, first=unused)
        for _ in range(turn):
            workers.fetch()
        self._refetch(saved["ahead"])
        self._ended |= saved["ended"] or past_the_end

    def _refetch(self, ahead: list[Mapping[str, Any] | None]) -> None:
        """Read again what a wrapper held when the state was taken, with the generators as they were then."""
        for before in ahead:
            if before is not None:
                self._workers.fetcher.sources().restore(before["sources"], only_changed=True)
            with suppress(StopIteration):
                self._refetched.append(self._deliver())

    @property
    def spent(self) -> bool:
        return self._ended and not self._refetched

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        with self._lock:
            return self._refetched.popleft() if self._refetched else self._deliver()

    def _deliver(self) -> Any:
        while not self._ended and len(self._ended_workers) < max(self._workers.count, 1):
            try:
                batch, report = self._workers.fetch()
            except StopIteration:
                break
            except Exception:
                # The loop may catch this and go on, and the task is used up.
                self._delivered.append(_FAILED)
                raise
            self._delivered.append(report)
            if report.ended:
                self._ended_workers.add(report.worker)
            if report.has_batch:
                return batch
        self._ended = True
        raise StopIteration

    def consume(self) -> bool:
        """Note that training has taken the oldest batch delivered. False if there is none."""
        while self._delivered:
            report = self._delivered.popleft()
            self._consumed += 1
            self._consumed_reports[report.worker] = report
            if report.has_batch:
                return True
        return False

    def state(self) -> dict[str, Any]:
        with self._lock:
            workers = self._workers
            ahead = [None if workers.count else report.state() for report in self._delivered if report.has_batch]
            main = None
            if self._tape is None and not workers.count:
                main = ahead[0] if ahead else workers.fetcher.state()
            return {
                "consumed": self._consumed,
                "ahead": ahead,
                "ended": self._ended,
                "tape": None if self._tape is None else self._tape.state(),
                "main": main,
                "seed": workers.seed if workers.count else None,
                "workers": [self._worker_state(worker) for worker in range(workers.count)],
            }

    def _worker_state(self, worker: int) -> Any:
        if worker in self._consumed_reports and not self._rereads:
            return self._consumed_reports[worker].state()
        return self._initial[worker] if worker < len(self._initial) else None
