"""Keeping a second copy of a run up to date, on a thread that only `finish` waits for."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from torchkeep import progress
from torchkeep.catalog import commit, metrics_log, pruning, rewind_records
from torchkeep.catalog.copying import Copier, copy_into_run, plain_copier, refuse_other_run
from torchkeep.catalog.listing import Listing, StoredCheckpoint, joined, scan
from torchkeep.catalog.reports import Reports, copy_reports, list_reports
from torchkeep.catalog.retention import LAST_FINITE, Best, Every, Rule
from torchkeep.errors import DamagedError, NotFoundError, StorageError, TorchkeepError
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage import threads
from torchkeep.storage.open_files import most_kept_open
from torchkeep.storage.store import Store

SECONDS_AFTER_STOP = 10.0
"""How long the mirror gets after a signal to stop. Schedulers kill a job 30 s after they have signalled it."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 15.0
_SECONDS_BETWEEN_PLANS = 10.0

log = logging.getLogger("torchkeep")


class _Goal(NamedTuple):
    """What the mirror is to catch up with."""

    line: list[StoredCheckpoint]
    reports: Reports
    rewind_records: list[Manifest]
    directory: Store


class Mirror:
    """Uploads a run's checkpoints, trying again for as long as the store is out of reach.

    The `keep` rules apply to the mirror too. An old checkpoint is deleted there only after a newer one has arrived.
    Reports go both ways, since an evaluator may be able to reach only the mirror.

    Args:
        damaged: The paths of checkpoints that failed verification, here or there. It is shared with the run.
        warn: Issues a warning from the mirror's thread.
        timeout: How many seconds `finish` waits.
        every: The steps or the time between uploads. With `None`, all that the rules keep is uploaded.

    Attributes:
        copier: Uploads a checkpoint's files. A job on several machines puts in one that shares the work out.
    """

    def __init__(
        self,
        store: Store,
        rules: Sequence[Rule] | None,
        damaged: set[str],
        warn: Callable[[str], None],
        timeout: float,
        every: int | timedelta | None = None,
    ) -> None:
        self._store, self._rules, self._damaged, self._warn, self._timeout = store, rules, damaged, warn, timeout
        self._every = every
        self.copier: Copier = plain_copier
        self._news = threading.Event()
        self._goal: _Goal | None = None
        self._goal_lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._finishing = threading.Event()
        self._stopped = False
        self._hurry_until = math.inf
        self._trouble: Exception | None = None
        # Only the mirror's thread changes the rest.
        self._listing = Listing()
        self._reports = Reports()
        """Those of the run and of the mirror together."""
        self._sweeper = commit.LeftoverSweeper(store)
        self._arrived: set[StoredCheckpoint] = set()
        """Its checkpoints that are known to be whole and durable."""
        self._sent_newest_last = self._is_holding_back = False
        self._uploading: StoredCheckpoint | None = None
        self._must_prune = False
        self._undeletable: set[str] = set()
        self._bytes_sent = self._bytes_in_all = 0

    def follow(self, run: Listing, directory: Store) -> None:
        """Say what the run holds now. Whatever it no longer holds need not be sent."""
        self._pursue(_Goal(run.line, run.reports, [record.manifest for record in run.rewinds.values()], directory))

    def follow_reports(self, look: Callable[[], Reports]) -> None:
        """Send any reports that have come since `follow` was last called."""
        goal = self._goal
        if goal is not None:
            reports = look()
            if reports.files.keys() - goal.reports.files.keys() - self._reports.files.keys():
                self._pursue(goal._replace(reports=reports))

    def _pursue(self, goal: _Goal) -> None:
        with self._goal_lock:
            self._goal = goal
            self._news.set()
            if not goal.line or not self._idle.is_set():
                return
            self._idle.clear()
        try:
            threads.start_daemon(
                threading.Thread(target=self._run, name="torchkeep-mirror", daemon=True), self._at_exit
            )
        except RuntimeError as error:
            self._trouble = error
            self._idle.set()

    def needs_kept(self) -> list[StoredCheckpoint]:
        """The checkpoint being uploaded, if pruning it would end the upload.

        Open files outlive their deletion, so that is only one with more files than can be kept open, or one that other
        machines have yet to open. A mirror that is slower than the saves would otherwise never finish any.
        """
        checkpoint = self._uploading
        if checkpoint is None:
            return []
        is_open = self.copier is plain_copier and len(checkpoint.manifest.files) < most_kept_open() // 2
        return [] if is_open else [checkpoint]

    def is_idle(self) -> bool:
        return self._idle.is_set()

    def begin_finishing(self) -> None:
        """The job is ending, so its newest checkpoint is uploaded whether it is due or not."""
        self._finishing.set()
        self._news.set()

    def hurry(self) -> None:
        """The job has been told to stop, so from now `finish` waits only briefly."""
        self._hurry_until = min(self._hurry_until, time.monotonic() + SECONDS_AFTER_STOP)

    def finish(self, is_told_to_stop: Callable[[], bool] = lambda: False) -> None:
        """Wait for the mirror to catch up, and raise if it does not. A job that is stopping only logs that."""
        try:
            self.begin_finishing()
            self._wait_until(time.monotonic() + self._timeout, is_told_to_stop)
            is_behind = not self._idle.is_set() or self._trouble is not None
        finally:
            self.stop()
        if not is_behind or self._goal is None:
            return
        is_stopping = self._hurry_until < math.inf
        why = f"{self._timeout:g} s were not enough; timeout= allows more."
        if is_stopping:
            why = f"After a signal to stop it gets {min(SECONDS_AFTER_STOP, self._timeout):g} s."
        source, destination = str(self._goal.directory.location()), str(self._store.location())
        way_on = f"The checkpoints are safe in {source}; copy them with torchkeep.sync({source!r}, {destination!r})."
        if self._goal.line and _newest(self._goal.line).is_part():
            way_on = (
                f"The checkpoints are in {source} on the job's machines, and a job that resumes there uploads them."
            )
        error = StorageError(f"The mirror at {destination} has not caught up. {self._trouble or why} {way_on}")
        if not is_stopping:
            raise error
        log.error("%s", error)  # raising would change the exit status, by which a scheduler knows to requeue

    def stop(self) -> None:
        """Give up what is left, without waiting."""
        self._stopped = True
        self.begin_finishing()

    def _wait_until(self, deadline: float, is_told_to_stop: Callable[[], bool]) -> None:
        def seconds_left() -> float:
            if is_told_to_stop():
                self.hurry()
            return min(deadline, self._hurry_until) - time.monotonic()

        allowed = seconds_left()
        if self._idle.wait(min(1, max(allowed, 0))):
            return
        log.warning("Waiting up to %.0f s for the mirror at %s. Ctrl-C gives up.", allowed, self._store.location())
        shown = self._bytes_sent
        with progress.bar("Mirroring", (self._bytes_in_all - shown) or None) as advance:
            while not self._idle.wait(0.1) and seconds_left() > 0:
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
            self._news.clear()
            goal = self._goal
            try:
                is_done = self._send_next(goal)
                self._trouble, pause = None, _SHORTEST_PAUSE
                if is_done and self._is_holding_back:
                    self._news.wait()  # the thread stays, so that a process which exits unclosed still waits for it
                    continue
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
        """Upload checkpoints that the mirror lacks, until it is time to plan again. Returns whether it lacked none."""
        leftovers_seen_before = self._listing.leftovers
        self._listing = scan(self._store, self._listing)
        line = self._line_here(goal)
        head = _newest(line)
        refuse_other_run(head, self._store, self._listing)
        self._exchange_reports(goal)
        missing = self._missing(line, head)
        if self._every is not None:
            missing = self._due(missing, head, self._every)
        if self._must_prune:
            self._prune(head, leftovers_seen_before & self._listing.leftovers)
        if not missing:
            rewind_records.add(self._store, self._listing, goal.rewind_records)  # after what they go back to
            metrics_log.copy(goal.directory, self._store)
            return True

        self._bytes_in_all = self._bytes_sent + sum(decision.checkpoint.manifest.size for decision in missing)
        first = self._choose(missing)
        rest = [decision.checkpoint for decision in reversed(missing) if decision.checkpoint is not first]
        copies_there = self._listing.by_save()
        # Planning takes time in proportion to the whole run, so a long backlog does not get a new plan for each upload.
        plan_again_at = time.monotonic() + _SECONDS_BETWEEN_PLANS
        for checkpoint in [first, *rest]:
            self._upload(checkpoint, copies_there.get(checkpoint.save_id, []))
            if self._goal is not goal or self._stopped or time.monotonic() > plan_again_at:
                break
        return False

    def _exchange_reports(self, goal: _Goal) -> None:
        """A damaged report is not copied. The checkpoint that it is about stays, and listing the run warns of it."""
        here, there = goal.reports, self._listing.reports
        self._reports = here | there
        if here.listing_error is None:
            copy_reports(here, self._store, there)
        if there.files.keys() - here.files.keys():
            try:
                copy_reports(there, goal.directory, list_reports(goal.directory))
            except StorageError as error:  # a full directory must not hold up the uploads
                log.info("The mirror's reports are not copied: %s", error)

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
            for decision in pruning.apply_rules(both, self._rules, self._reports)
            if decision.reasons and decision.checkpoint in here and decision.checkpoint.identity not in identities_there
        ]

    def _due(
        self, missing: list[pruning.Decision], head: StoredCheckpoint, every: int | timedelta
    ) -> list[pruning.Decision]:
        """Of the missing checkpoints, the newest if its time has come, and with it those that are kept for long."""
        last_sent = max(self._arrived, key=lambda checkpoint: checkpoint.order, default=None)
        newer = [decision for decision in missing if last_sent is None or decision.checkpoint.order > last_sent.order]
        worth_sending = [decision for decision in missing if decision in newer[-1:] or _is_lasting(decision)]
        its_head = self._listing.head
        # Until it gets a checkpoint, such a mirror would resume a line that the run has left.
        is_astray = its_head is not None and not head.manifest.descends_from(its_head.manifest)
        due = worth_sending
        if not (is_astray or self._finishing.is_set() or _has_passed(every, last_sent, head)):
            step_sent = last_sent.manifest.step if last_sent else -1
            due = [decision for decision in worth_sending if decision.checkpoint.manifest.step < step_sent]
        self._is_holding_back = len(due) < len(worth_sending)
        return due

    def _choose(self, missing: list[pruning.Decision]) -> StoredCheckpoint:
        """The newest goes first. If saves outrun the store it always would, so it takes turns with those that last."""
        chosen = newest = missing[-1]
        if self._sent_newest_last and not self._finishing.is_set():  # a job that is ending may have time for only one
            chosen = next(filter(_is_lasting, missing), newest)
        self._sent_newest_last = chosen is newest
        return chosen.checkpoint

    def _upload(self, checkpoint: StoredCheckpoint, copies_there: list[StoredCheckpoint]) -> None:
        self._uploading = checkpoint
        try:
            copy = copy_into_run(checkpoint, self._store, self._listing, copies_there, self._count_bytes, self.copier)
        except NotFoundError as error:
            if checkpoint.exists():  # otherwise it was pruned meanwhile, and the next plan leaves it out
                raise StorageError(f"{error} It was deleted on arrival.") from None
            self._damaged.add(str(checkpoint.path))
            return
        except DamagedError as error:
            if checkpoint.exists() and _is_sound(checkpoint):
                raise StorageError(f"{error} It was damaged on arrival.") from None
            self._damaged.add(str(checkpoint.path))
            if checkpoint.exists():  # otherwise it was only pruned meanwhile
                self._warn(f"{error} That checkpoint is not mirrored. Check the disk, with `torchkeep verify`.")
            return
        finally:
            self._uploading = None
        log.info("Mirrored %s", copy.path)
        self._arrived.add(copy)
        self._must_prune = True

    def _prune(self, head: StoredCheckpoint, leftovers: set[str]) -> None:
        """Apply the rules to what the mirror itself holds, so that its own newest good checkpoint always stays."""
        line = self._line_there(head)
        resumable = [checkpoint for checkpoint in line if checkpoint.manifest.complete and checkpoint in self._arrived]
        if resumable:
            rewind_records.delete_spent(self._store, self._listing, resumable[-1])
        # A record that is left is of a rewind that this job has not heard of. The next resume goes back there.
        rewound_to = [self._listing.rewound_to(record.manifest) for record in self._listing.rewinds.values()]
        protected = [*resumable[-1:], *filter(None, rewound_to)]
        # Thinning there would mean a download. The directory's thinned copy is uploaded, and replaces the whole one.
        decisions = pruning.plan(line, self._rules, self._reports, protected=protected, may_thin=False)
        failures = pruning.carry_out(decisions, {self._store: self._listing}, durable=set(self._arrived))
        if resumable:
            self._sweeper.sweep(leftovers, resumable[-1].manifest.step)
        if failures:
            self._store.names()  # if this fails too, the store is out of reach, and all of it is tried again
        for decision, error in failures:
            if decision.checkpoint.folder not in self._undeletable:
                self._undeletable.add(decision.checkpoint.folder)
                self._warn(pruning.describe_failure(decision, error))
        self._must_prune = False

    def _line_here(self, goal: _Goal) -> list[StoredCheckpoint]:
        """If another job has gone on from the newest checkpoint and pruned it, that job's work stands in for it."""
        newest = _newest(goal.line)
        if str(newest.path) not in self._damaged:
            return goal.line
        now = joined([scan(store) for store in dict.fromkeys([goal.directory, newest.store])])
        return goal.line + [
            checkpoint
            for checkpoint in now.line
            if checkpoint.save_id != newest.save_id and checkpoint.manifest.descends_from(newest.manifest)
        ]

    def _line_there(self, head: StoredCheckpoint) -> list[StoredCheckpoint]:
        line = self._listing.line_to(head.manifest)
        return [checkpoint for checkpoint in line if str(checkpoint.path) not in self._damaged]

    def _count_bytes(self, count: int) -> None:
        self._bytes_sent += count
        if self._stopped:
            raise StorageError("The upload was given up.")


def _newest(line: list[StoredCheckpoint]) -> StoredCheckpoint:
    return max(line, key=lambda checkpoint: checkpoint.manifest.sequence)


def _is_lasting(decision: pruning.Decision) -> bool:
    return any(isinstance(reason, Best | Every) or reason == LAST_FINITE for reason in decision.reasons)


def _has_passed(every: int | timedelta, last_sent: StoredCheckpoint | None, newest: StoredCheckpoint) -> bool:
    """It goes by what the mirror holds, so that a job which is restarted often still uploads."""
    if isinstance(every, int):
        return newest.manifest.step // every > (last_sent.manifest.step // every if last_sent else 0)
    if last_sent is None:
        return True
    then, now = (datetime.fromisoformat(checkpoint.manifest.created) for checkpoint in (last_sent, newest))
    return abs(now - then) >= every  # the clock of an earlier machine may have been ahead


def _is_sound(checkpoint: StoredCheckpoint) -> bool:
    try:
        checkpoint.verify()
    except TorchkeepError:
        return False
    return True
