"""Every report of a run, one JSON object a line. It is for people and plots: nothing depends on it."""

import json
import logging
import time
from collections import deque
from contextlib import suppress

from torchkeep.errors import TorchkeepError
from torchkeep.manifest.manifest import spelled
from torchkeep.storage.store import UNPUBLISHED, Store, read_bytes

NAME = "metrics.jsonl"
_SECONDS_HELD = 30

log = logging.getLogger("torchkeep")


def read(store: Store) -> dict[int, dict[str, float]]:
    """By step. Where the log goes back, as it does after a restart or a rewind, the later lines count."""
    reports: dict[int, dict[str, float]] = {}
    for line in read_bytes(store.open(NAME)).splitlines() if store.is_file(NAME) else ():
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            report = json.loads(line)
            step, metrics = int(report["step"]), {name: float(value) for name, value in report["metrics"].items()}
            while reports and next(reversed(reports)) > step:
                reports.popitem()
            reports.setdefault(step, {}).update(metrics)
    return reports


def copy(source: Store, destination: Store) -> None:
    """A log only grows, so the longer of two is the later."""
    sizes = [store.open(NAME).size if store.is_file(NAME) else 0 for store in (source, destination)]
    if sizes[0] > sizes[1]:
        destination.make_folder()
        destination.delete(NAME + UNPUBLISHED)
        destination.publish(NAME, bytes(read_bytes(source.open(NAME))))


class MetricsLog:
    """Training adds; the thread that writes checkpoints flushes."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._held: deque[tuple[int, int | None, float, dict[str, float]]] = deque()
        self._flushed = time.monotonic()

    def add(self, step: int, epoch: int | None, metrics: dict[str, float]) -> None:
        self._held.append((step, epoch, time.time(), metrics))

    def is_due(self) -> bool:
        return time.monotonic() - self._flushed > _SECONDS_HELD

    def flush(self) -> bool:
        """Returns whether there was anything to write."""
        self._flushed = time.monotonic()
        lines = []
        for step, epoch, when, metrics in [self._held.popleft() for _ in range(len(self._held))]:
            values = {name: spelled(value) for name, value in metrics.items()}
            lines.append(json.dumps({"step": step, "epoch": epoch, "time": round(when, 3), "metrics": values}) + "\n")
        try:
            if lines:
                self._store.make_folder()
                self._store.append_lines(NAME, "".join(lines).encode())
        except TorchkeepError as error:
            log.info("The log of metrics lacks %d lines: %s", len(lines), error)
        return bool(lines)
