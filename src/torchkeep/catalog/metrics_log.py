"""The log of every report of metrics, one JSON object a line. It is for people and plots: nothing depends on it."""

import json
import logging
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from torchkeep.catalog.listing import Listing
from torchkeep.errors import TorchkeepError
from torchkeep.manifest.manifest import number_to_json
from torchkeep.storage import logs
from torchkeep.storage.store import UNPUBLISHED, Store

NAME = "metrics.jsonl"
_SECONDS_BETWEEN_FLUSHES = 30

log = logging.getLogger("torchkeep")


def read(store: Store) -> dict[int, dict[str, float]]:
    """The metrics by step. Where the log goes back, as it does after a restart or a rewind, the later lines count."""
    reports: dict[int, dict[str, float]] = {}
    for line in logs.read_log(store, NAME).splitlines():
        # A kill may have cut a line short.
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            report = json.loads(line)
            step = int(report["step"])
            metrics = {name: float(value) for name, value in report["metrics"].items()}
            while reports and next(reversed(reports)) > step:
                reports.popitem()
            reports.setdefault(step, {}).update(metrics)
    return reports


def read_with_checkpoints(store: Store, listing: Listing) -> dict[int, dict[str, float]]:
    """All that is known of the metrics of the run's line, in the order of steps. The log alone may lack some."""
    by_step = read(store)
    record = listing.rewind_record
    if record is not None:
        by_step = {step: metrics for step, metrics in by_step.items() if step <= record.step}
    line = listing.line
    for checkpoint in line:
        by_step.setdefault(checkpoint.manifest.step, {}).update(checkpoint.manifest.metrics)
    if line:
        for report in listing.reports.up_to(line[-1].manifest):
            by_step.setdefault(report.step, {}).update(report.metrics)
    return dict(sorted(by_step.items()))


def copy(source: Store, destination: Store) -> None:
    """Bring the destination's log up to date."""
    logs.copy_log(source, destination, NAME)


def is_its_file(name: str) -> bool:
    """Whether a file in a run's directory is the log, or a part of it."""
    return logs.start_of_part(NAME, name.removesuffix(UNPUBLISHED)) is not None


class _Report(NamedTuple):
    step: int
    epoch: int | None
    time: float
    metrics: dict[str, float]

    def as_line(self) -> str:
        metrics = {name: number_to_json(value) for name, value in self.metrics.items()}
        fields = {"step": self.step, "epoch": self.epoch, "time": round(self.time, 3), "metrics": metrics}
        return json.dumps(fields) + "\n"


class MetricsLog:
    """Holds reports in memory, so that training never waits for storage. Another thread may flush them."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: deque[_Report] = deque()
        self._flushed_at = time.monotonic()

    def add(self, step: int, epoch: int | None, metrics: dict[str, float]) -> None:
        self._waiting.append(_Report(step, epoch, time.time(), metrics))

    def discard(self) -> None:
        self._waiting.clear()

    def is_due(self) -> bool:
        return time.monotonic() - self._flushed_at > _SECONDS_BETWEEN_FLUSHES

    def flush(self) -> bool:
        """Append the waiting reports to the file. Returns whether there were any."""
        self._flushed_at = time.monotonic()
        lines = [self._waiting.popleft().as_line() for _ in range(len(self._waiting))]
        if not lines:
            return False
        try:
            logs.append_to_log(self._store.impatient(), NAME, "".join(lines).encode())
        except TorchkeepError as error:
            log.info("The log of metrics lacks %d lines: %s", len(lines), error)
        return True
