"""Keeping a second copy of a run up to date, on a thread that nothing but `finish` waits for."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from torchkeep import progress
from torchkeep.catalog import commit, metrics_log, pruning
from torchkeep.catalog.copying import copy_into
from torchkeep.catalog.listing import Listing, StoredCheckpoint, scan
from torchkeep.catalog.retention import Last, Rule
from torchkeep.catalog.syncing import refuse_other_run
from torchkeep.errors import DamagedError, StorageError, TorchkeepError
from torchkeep.storage import exiting
from torchkeep.storage.store import Store

_PAUSES = (0.2, 15.0)

log = logging.getLogger("torchkeep")


class Mirror:
    """`damaged` has the paths of checkpoints that failed verification, here or there, and is shared with the run."""

    def __init__(
        self, store: Store, rules: Sequence[Rule] | None, damaged: set[str], warn: Callable[[str], None], limit: float
    ) -> None:
        self._store, self._rules, self._damaged, self._warn, self._limit = store, rules, damaged, warn, limit
        self._there = Listing({}, {}, set())
        self._sound: set[StoredCheckpoint] = set()
        self._lock = threading.Lock()
        self._hurry, self._idle = threading.Event(), threading.Event()
        self._idle.set()
        self._goal: tuple[list[StoredCheckpoint], Store] | None = None
        self._trouble: Exception | None = None
        self._stopped = self._newest_went_last = self._must_prune = False
        self._bytes_sent = self._bytes_in_all = 0

    def follow(self, line: list[StoredCheckpoint], directory: Store) -> None:
        """Say what the run holds now. Whatever it no longer holds need not be sent."""
        with self._lock:
            self._goal = line, directory
            if not line or not self._idle.is_set():
                return
            self._idle.clear()
        try:
            exiting.start(threading.Thread(target=self._run, name="torchkeep-mirror", daemon=True), self._at_exit)
        except RuntimeError as error:
            self._trouble = error
            self._idle.set()

    def finish(self) -> None:
        deadline = time.monotonic() + self._limit
        try:
            self._hurry.set()
            if not self._idle.wait(min(1, self._limit)):
                log.warning(
                    "Waiting up to %g s for the mirror at %s. Ctrl-C gives up.", self._limit, self._store.location()
                )
                shown = self._bytes_sent
                with progress.bar("Mirroring", self._bytes_in_all - shown or None) as advance:
                    while not self._idle.wait(0.1) and time.monotonic() < deadline:
                        advance(-shown + (shown := self._bytes_sent))
            behind = not self._idle.is_set() or self._trouble is not None
        finally:
            self.stop()
        if behind and self._goal:
            source, destination = str(self._goal[1].location()), str(self._store.location())
            why = self._trouble or f"{self._limit:g} s were not enough; timeout= allows more."
            raise StorageError(
                f"The mirror at {destination} has not caught up. {why} "
                f"The checkpoints are safe in {source}; copy them with torchkeep.sync({source!r}, {destination!r})."
            )

    def stop(self) -> None:
        self._stopped = True
        self._hurry.set()

    def _at_exit(self) -> None:
        try:
            if not self._stopped:
                self.finish()
        except StorageError as error:
            log.error("%s", error)

    def _run(self) -> None:
        pause = _PAUSES[0]
        while not self._stopped and (goal := self._goal):
            try:
                is_done = self._send_one(*goal)
                self._trouble, pause = None, _PAUSES[0]
            except Exception as error:
                is_done = not isinstance(error, StorageError)  # trying again would not help
                if self._trouble is None and not self._stopped:
                    going_on = "Training goes on" + ("." if is_done else ", and the mirror will catch up when it can.")
                    self._warn(f"The mirror at {self._store.location()} is behind. {error} {going_on}")
                self._trouble = error
                if not is_done:
                    closing = self._hurry.wait(pause)
                    time.sleep(_PAUSES[0] if closing else 0)
                    pause = min(2 * pause, _PAUSES[1])
            with self._lock:
                if is_done and self._goal is goal:
                    self._idle.set()
                    return

    def _send_one(self, line: list[StoredCheckpoint], directory: Store) -> bool:
        """Returns whether there was nothing left to send."""
        stale, self._there = self._there.leftovers, scan(self._store, self._there)
        head = max(line, key=lambda found: found.manifest.sequence)
        refuse_other_run(head, self._store, self._there)
        for folder in stale & self._there.leftovers:
            commit.clear_leftovers(self._store, folder)
        missing = self._missing(line, head)
        if self._must_prune:
            self._prune(head)
        self._bytes_in_all = self._bytes_sent + sum(verdict.found.manifest.size for verdict in missing)
        if not missing:
            metrics_log.copy(directory, self._store)
            return True
        # If saves outrun the store, the newest would always go first, so every other turn is for those that stay.
        lasting = [v for v in missing if any(not isinstance(reason, Last | str) for reason in v.reasons)]
        found = (lasting[0] if lasting and self._newest_went_last else missing[-1]).found
        self._newest_went_last = found is missing[-1].found
        try:
            copy = copy_into(found, self._store, self._there, self._advance)
            log.info("Mirrored %s", copy.path)
            self._sound.add(copy)
            self._must_prune = True
        except DamagedError as error:
            if found.exists() and _is_sound(found):
                raise StorageError(f"{error} It was damaged on arrival.") from None
            self._damaged.add(str(found.path))
            if found.exists():
                self._warn(f"{error} That checkpoint is not mirrored.")
        return False

    def _missing(self, line: list[StoredCheckpoint], head: StoredCheckpoint) -> list[pruning.Verdict]:
        """Retention is judged over both places, since the mirror may hold older ones that this machine never had."""
        here = {found for found in line if str(found.path) not in self._damaged}
        there = self._line_there(head)
        self._sound &= set(there)
        for found in there:
            if found not in self._sound and found.has_its_files():
                self._store.sync_folder(found.folder)  # its upload may have failed at the very last sync
                self._sound.add(found)
        arrived = {found.identity for found in self._sound}
        both = sorted([*self._sound, *here], key=lambda found: found.order)
        wanted = [verdict for verdict in pruning.judge(both, self._rules) if verdict.reasons]
        return [verdict for verdict in wanted if verdict.found in here and verdict.found.identity not in arrived]

    def _prune(self, head: StoredCheckpoint) -> None:
        """By what the mirror itself holds, so that its own newest good checkpoint always stays."""
        line = self._line_there(head)
        resumable = [found for found in line if found.manifest.complete and found in self._sound][-1:]
        for verdict in pruning.judge_sound(line, self._rules):
            if not verdict.entries and verdict.found not in resumable:
                del self._there.committed[verdict.found.folder]
                commit.delete(self._store, verdict.found.folder, verdict.found.manifest)
        self._must_prune = False

    def _line_there(self, head: StoredCheckpoint) -> list[StoredCheckpoint]:
        held = [found for found in self._there.by_age if str(found.path) not in self._damaged]
        return [found for found in held if head.manifest.descends_from(found.manifest)]

    def _advance(self, count: int) -> None:
        self._bytes_sent += count
        if self._stopped:
            raise StorageError("The upload was given up.")


def _is_sound(found: StoredCheckpoint) -> bool:
    try:
        found.verify()
    except TorchkeepError:
        return False
    return True
