"""Following a run's checkpoints as they appear."""

import math
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from numbers import Real
from typing import Any

from torchkeep.catalog.identify import Kind, identify, run_at
from torchkeep.catalog.listing import CheckpointInfo, Listing, SaveId, StoredCheckpoint, looks_whole, scan
from torchkeep.errors import UsageError, warn
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage.locate import PathLike, place_of, store_at
from torchkeep.storage.store import Store

_SHORTEST_PAUSE = 0.05
_LONGEST_PAUSE = 5.0
_SHARE_OF_THE_WAIT = 0.1
"""A pause is this share of the time since the last checkpoint, so that a run that saves rarely is rarely listed."""

_under_way: list["_Watch"] = []


def watch(
    directory: PathLike, *, timeout: float | timedelta | None = None, storage_options: Mapping[str, Any] | None = None
) -> Iterator[CheckpointInfo]:
    """Yield the run's checkpoints, oldest first, and then each new one. The run need not have started yet.

    A checkpoint that is pruned or abandoned before its turn is passed over, and so is a damaged one, with a warning.
    A step that is saved again, as after a rewind, comes again.

    Args:
        timeout: It ends after waiting this many seconds for the next checkpoint. With `None` it never ends.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.save(10)
        ...     ckpt.save(20)
        >>> [checkpoint.step for checkpoint in tk.watch("run", timeout=0)]
        [10, 20]
    """
    seconds, store = _as_seconds(timeout), store_at(directory, storage_options)
    if store.is_file() or identify(store).kind is Kind.CHECKPOINT:
        raise UsageError(f"{store.location()} is a file or a single checkpoint. Give watch a run's directory.")
    return _Watch(store).checkpoints(seconds)


def last_yielded(run: Store, step: int) -> Manifest | None:
    """The checkpoint at this step that a watch of this process, which has not ended, gave to the program."""
    place = place_of(run)
    for each in reversed(list(_under_way)):
        if (place, step) in each.yielded:
            return each.yielded[place, step]
    return None


class _Watch:
    def __init__(self, directory: Store) -> None:
        self._directory = self._run = directory
        self._listing = Listing()
        self._seen: set[SaveId] = set()
        self._damaged: set[str] = set()
        self.yielded: dict[tuple[str, int], Manifest] = {}
        """By the run's place and the step."""

    def checkpoints(self, timeout: float) -> Iterator[CheckpointInfo]:
        _under_way.append(self)
        try:
            while checkpoint := self._wait_for_next(timeout):
                self._seen.add(checkpoint.save_id)
                self.yielded[place_of(self._run), checkpoint.manifest.step] = checkpoint.manifest
                yield checkpoint.info(reports=self._listing.reports)
        finally:
            _under_way.remove(self)

    def _wait_for_next(self, timeout: float) -> StoredCheckpoint | None:
        started = time.monotonic()
        while True:
            waited = time.monotonic() - started
            checkpoint = self._oldest_unseen()
            if checkpoint is not None or waited >= timeout:
                return checkpoint
            pause = min(max(waited * _SHARE_OF_THE_WAIT, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            time.sleep(min(pause, timeout - waited))

    def _oldest_unseen(self) -> StoredCheckpoint | None:
        """The run is listed anew for each checkpoint, since the program may have taken hours over the last."""
        while True:
            self._look()
            last_at_step = {checkpoint.manifest.step: checkpoint for checkpoint in self._listing.line}
            unseen = (each for each in last_at_step.values() if each.save_id not in self._seen)
            checkpoint = next((each for each in unseen if each.folder not in self._damaged), None)
            if checkpoint is None or looks_whole(checkpoint):
                return checkpoint
            self._damaged.add(checkpoint.folder)  # or just pruned

    def _look(self) -> None:
        if not self._listing.committed:  # a workspace can be told only once its run has a checkpoint
            self._run = run_at(self._directory)
        self._listing = scan(self._run, self._listing)
        for folder in sorted(self._listing.unreadable.keys() - self._damaged):
            self._damaged.add(folder)
            warn(f"{self._listing.unreadable[folder]} That checkpoint is skipped, and left in place.")


def _as_seconds(timeout: object) -> float:
    if timeout is None:
        return math.inf
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, Real) or isinstance(seconds, bool) or not float(seconds) >= 0:
        raise UsageError(f"timeout= is a timedelta, a number of seconds from 0 up, or None; not {timeout!r:.40}.")
    return float(seconds)
