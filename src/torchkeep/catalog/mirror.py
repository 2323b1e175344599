"""Keeping a second copy of a run up to date, on a thread that only `finish` waits for."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchkeep import progress
from torchkeep.catalog import commit, metrics_log, pruning
from torchkeep.catalog.copying import copy_into_run, refuse_other_run
from torchkeep.catalog.listing import Listing, StoredCheckpoint, scan
from torchkeep.catalog.retention import Best, Every, Rule
from torchkeep.errors import DamagedError, StorageError, TorchkeepError
from torchkeep.storage import threads
from torchkeep.storage.store import Store

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 15.0

log = logging.getLogger("torchkeep")


class _Goal(NamedTuple):
    """What the mirror is to catch up with."""

    line: list[StoredCheckpoint]
    directory: Store


class Mirror:
    """Uploads a run's checkpoints, trying again for as long as the store is out of reach.

    The `keep` rules apply to the mirror too. An old checkpoint is deleted there only after a newer one has arrived.

    Args:
        damaged: The paths of checkpoints that failed verification, here or there. It is shared with the run.
        warn: Issues a warning from the mirror's thread.
        timeout: How many seconds `finish` waits.
    """

    def __init__(
        self, store: Store, rules: Sequence[Rule] | None, damaged: set[str], warn: Callable[[str], None], timeout: float
    ) -> None:
        self._store, self._rules, self._damaged, self._warn, self._timeout = store, rules, damaged, warn, timeout
        self._goal: _Goal | None = None
        self._goal_lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._finishing = threading.Event()
        self._stopped = False
        self._trouble: Exception | None = None
        # Only the mirror's thread changes the rest.
        self._listing = Listing()
        self._arrived: set[StoredCheckpoint] = set()
        """Its checkpoints that are known to be whole and durable."""
        self._sent_newest_last = False
        self._must_prune = False
        self._bytes_sent = self._bytes_in_all = 0

    def follow(self, line: list[StoredCheckpoint], directory: Store) -> None:
        """Say what the run holds now. Whatever it no longer holds need not be sent."""
        with self._goal_lock:
            self._goal = _Goal(line, directory)
            if not line or not self._idle.is_set():
                return
            self._idle.clear()
        try:
            threads.start_daemon(
                threading.Thread(target=self._run, name="torchkeep-mirror", daemon=True), self._at_exit
            )
        except RuntimeError as error:
            self._trouble = error
            self._idle.set()

    def finish(self) -> None:
        """Wait for the mirror to catch up, and raise if it does not."""
        try:
            self._finishing.set()
            self._wait_until(time.monotonic() + self._timeout)
            is_behind = not self._idle.is_set() or self._trouble is not None
        finally:
            self.stop()
        if is_behind and self._goal:
            source, destination = str(self._goal.directory.location()), str(self._store.location())
            why = self._trouble or f"{self._timeout:g} s were not enough; timeout= allows more."
            raise StorageError(
                f"The mirror at {destination} has not caught up. {why} "
                f"The checkpoints are safe in {source}; copy them with torchkeep.sync({source!r}, {destination!r})."
            )

    def stop(self) -> None:
        """Give up what is left, without waiting."""
        self._stopped = True
        self._finishing.set()

    def _wait_until(self, deadline: float) -> None:
        if self._idle.wait(min(1, self._timeout)):
            return
        log.warning("Waiting up to %g s for the mirror at %s. Ctrl-C gives up.", self._timeout, self._store.location())
        shown = self._bytes_sent
        with progress.bar("Mirroring", (self._bytes_in_all - shown) or None) as advance:
            while not self._idle.wait(0.1) and time.monotonic() < deadline:
                sent = self._bytes_sent
                advance(sent - shown)
                shown = sent

    def _at_exit(self) -> None:
        try:
            if not self._stopped:
                self.finish()
        except StorageError as error:
            log.error("%s", error)

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._stopped and self._goal is not None:
            goal = self._goal
            try:
                is_done = self._send_next(goal)
                self._trouble, pause = None, _SHORTEST_PAUSE
            except StorageError as error:
                self._note_trouble(error, "Training goes on, and the mirror will catch up when it can.")
                is_done = False
                if self._finishing.wait(pause):  # someone is waiting now, so try often
                    time.sleep(_SHORTEST_PAUSE)
                pause = min(2 * pause, _LONGEST_PAUSE)
            except Exception as error:
                self._note_trouble(error, "Training goes on.")
                is_done = True  # trying again would not help
            with self._goal_lock:
                if is_done and self._goal is goal:
                    self._idle.set()
                    return

    def _note_trouble(self, error: Exception, outlook: str) -> None:
        """Warn once for each spell of trouble."""
        if self._trouble is None and not self._stopped:
            self._warn(f"The mirror at {self._store.location()} is behind. {error} {outlook}")
        self._trouble = error

    def _send_next(self, goal: _Goal) -> bool:
        """Upload one checkpoint that the mirror lacks. Returns whether there was none left."""
        leftovers_seen_before = self._listing.leftovers
        self._listing = scan(self._store, self._listing)
        head = max(goal.line, key=lambda checkpoint: checkpoint.manifest.sequence)
        refuse_other_run(head, self._store, self._listing)
        for folder in leftovers_seen_before & self._listing.leftovers:
            commit.clear_leftovers(self._store, folder)

        missing = self._missing(goal.line, head)
        if self._must_prune:
            self._prune(head)
        self._bytes_in_all = self._bytes_sent + sum(decision.checkpoint.manifest.size for decision in missing)
        if not missing:
            metrics_log.copy(goal.directory, self._store)
            return True
        self._upload(self._choose(missing))
        return False

    def _missing(self, line: list[StoredCheckpoint], head: StoredCheckpoint) -> list[pruning.Decision]:
        """The checkpoints that the rules want and the mirror lacks, oldest first.

        The rules are applied to both places together, since the mirror may hold older ones that this machine never had.
        """
        here = {checkpoint for checkpoint in line if str(checkpoint.path) not in self._damaged}
        there = self._line_there(head)
        self._arrived &= set(there)
        for checkpoint in there:
            if checkpoint not in self._arrived and checkpoint.has_its_files():
                self._store.sync_folder(checkpoint.folder)  # its upload may have failed at the very last sync
                self._arrived.add(checkpoint)
        identities_there = {checkpoint.identity for checkpoint in self._arrived}
        both = sorted([*self._arrived, *here], key=lambda checkpoint: checkpoint.order)
        return [
            decision
            for decision in pruning.apply_rules(both, self._rules)
            if decision.reasons and decision.checkpoint in here and decision.checkpoint.identity not in identities_there
        ]

    def _choose(self, missing: list[pruning.Decision]) -> StoredCheckpoint:
        """The newest goes first. If saves outrun the store it always would, so it takes turns with those that last."""
        chosen = newest = missing[-1]
        if self._sent_newest_last:
            lasting = (each for each in missing if any(isinstance(reason, Best | Every) for reason in each.reasons))
            chosen = next(lasting, newest)
        self._sent_newest_last = chosen is newest
        return chosen.checkpoint

    def _upload(self, checkpoint: StoredCheckpoint) -> None:
        try:
            copy = copy_into_run(checkpoint, self._store, self._listing, self._count_bytes)
        except DamagedError as error:
            if checkpoint.exists() and _is_sound(checkpoint):
                raise StorageError(f"{error} It was damaged on arrival.") from None
            self._damaged.add(str(checkpoint.path))
            if checkpoint.exists():  # otherwise it was only pruned meanwhile
                self._warn(f"{error} That checkpoint is not mirrored.")
            return
        log.info("Mirrored %s", copy.path)
        self._arrived.add(copy)
        self._must_prune = True

    def _prune(self, head: StoredCheckpoint) -> None:
        """Apply the rules to what the mirror itself holds, so that its own newest good checkpoint always stays."""
        line = self._line_there(head)
        resumable = [checkpoint for checkpoint in line if checkpoint.manifest.complete and checkpoint in self._arrived]
        # Thinning there would mean a download. The directory's thinned copy is uploaded, and replaces the whole one.
        decisions = pruning.plan(line, self._rules, protected=resumable[-1:], may_thin=False)
        failures = pruning.carry_out(decisions, {self._store: self._listing}, durable=set(self._arrived))
        if failures:
            raise failures[0].error
        self._must_prune = False

    def _line_there(self, head: StoredCheckpoint) -> list[StoredCheckpoint]:
        line = self._listing.line_to(head.manifest)
        return [checkpoint for checkpoint in line if str(checkpoint.path) not in self._damaged]

    def _count_bytes(self, count: int) -> None:
        self._bytes_sent += count
        if self._stopped:
            raise StorageError("The upload was given up.")


def _is_sound(checkpoint: StoredCheckpoint) -> bool:
    try:
        checkpoint.verify()
    except TorchkeepError:
        return False
    return True
