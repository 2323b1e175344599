"""The half of a save that goes on behind training: write, commit, prune, mirror."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import timedelta

from torchkeep.catalog import recorded_places
from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.metrics_log import MetricsLog
from torchkeep.catalog.mirror import Mirror
from torchkeep.catalog.pruning import Decision
from torchkeep.checkpoint.writing import RankContents
from torchkeep.distributed.communicator import Communicator
from torchkeep.distributed.machines import Machines
from torchkeep.distributed.replicas import Replicas
from torchkeep.distributed.uploaders import Uploaders
from torchkeep.errors import ConcurrentJobError, StorageError, TorchkeepError, TorchkeepWarning, is_first_to_say, warn
from torchkeep.manifest.manifest import Extreme, Extremes, Manifest
from torchkeep.storage import threads
from torchkeep.storage.locate import place_of
from torchkeep.storage.store import Store
from torchkeep.training.metrics import reported_extremes
from torchkeep.training.writes_in_flight import writers_by_place

log = logging.getLogger("torchkeep")


@dataclass
class Timing:
    """How long one save took, in seconds from the call.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.save(1)
        >>> timing = ckpt.timings[-1]
        >>> timing.step, timing.blocked > 0, timing.durable > 0
        (1, True, True)
    """

    step: int
    blocked: float | None = None
    """Until training went on."""
    durable: float | None = None
    """Until the checkpoint would survive a power cut. `None` while the write is in flight, or if it failed."""
    size: int | None = None
    """In bytes."""


@dataclass(frozen=True)
class WriteJob:
    """One checkpoint to write."""

    contents: RankContents
    manifest: Manifest
    parent: Manifest | None
    communicator: Communicator
    started: float
    """When the save was called, by `time.perf_counter`."""
    timing: Timing
    """The writer fills in `durable` and `size`."""


@dataclass
class WriteResult:
    """What the training thread needs to know of a write that has ended, well or not."""

    committed: Manifest | None = None
    best_checkpoints: list[Manifest] = field(default_factory=list)


class BackgroundWriter:
    """Writes one checkpoint at a time, on a thread. It has the use of `locations` for as long as it is busy.

    Every rank writes its own data. Rank 0 alone commits, prunes and mirrors, and tells the others how that went. With
    replicas, the first rank of each machine commits and prunes in its own directory, as rank 0 decides. The training
    thread learns the outcome from `take_result` and `raise_failure`.

    Attributes:
        keeps_directory: Whether this rank is the one that locks its directory, and commits and prunes there.
        failure: What a write hit, until `raise_failure` has raised it.
        step: That of the latest save.
        reported: The extremes of the run's reports as of the last write or resume. All ranks have the same.
        abandoned: Whether a second Ctrl-C has given up the write in flight.
    """

    def __init__(
        self, locations: RunLocations, mirror_timeout: timedelta, mirror_every: int | timedelta | None
    ) -> None:
        self._locations, self._timeout = locations, mirror_timeout
        self.keeps_directory = self._is_rank_0 = True
        self._replicas: Replicas | None = None
        self._uploaders: Uploaders | None = None
        self._directory = place_of(locations.directory)
        self._has_tried_lock = self._is_ownerless = False
        self.step: int | None = None
        self.reported: Extremes = {}
        self.metrics_log = MetricsLog(locations.directory)
        self._mirror = None
        if locations.mirror is not None:
            store, seconds = locations.mirror.impatient(), mirror_timeout.total_seconds()
            self._mirror = Mirror(store, locations.rules, locations.damaged, self._warn, seconds, mirror_every)
        self.failure: BaseException | None = None
        self.abandoned = False
        self._results: deque[WriteResult] = deque()
        # An event, because an interrupted `Thread.join` leaves the thread marked as finished.
        self._idle = threading.Event()
        self._idle.set()
        self._last_was_finite = True

    def connect(self, communicator: Communicator, machines: Machines | None, replicas: Replicas | None) -> None:
        """Take this rank's place among the others. All ranks call it, before anything is written."""
        self._replicas, self._is_rank_0 = replicas, communicator.is_rank_0
        self.keeps_directory = replicas.is_keeper if replicas else communicator.is_rank_0
        if self._mirror is not None and machines is not None and machines.is_first_rank:
            self._uploaders = Uploaders(self._locations, self._mirror, machines, communicator, self._timeout)

    def start_mending(self, end: Manifest, is_told_to_stop: Callable[[], bool]) -> None:
        """After a resume, make up for the copies that the machines have lost. All ranks call it."""
        replicas = self._replicas
        if replicas is not None:
            writers_by_place[self._directory] = self
            self._run_on_thread(
                lambda: replicas.mend_after_resume(end, self._warn, is_told_to_stop),
                "Copying checkpoints between machines",
            )

    def start(self, job: WriteJob) -> None:
        self.step, self._has_tried_lock = job.manifest.step, True
        writers_by_place[self._directory] = self
        if self.keeps_directory:  # the write takes it too, but training may call `rewind` before that
            self._locations.locks[self._locations.directory].take_if_free()
        self._run_on_thread(lambda: self._write(job), f"Saving step {job.manifest.step}")

    def keep_others_out(self) -> None:
        """Take the run for this job ahead of its first save. If another job has it, that save says so."""
        if not self._has_tried_lock:
            self._has_tried_lock = True
            self._locations.locks[self._locations.directory].take_if_free()

    def flush_metrics_if_due(self) -> None:
        if self.metrics_log.is_due() and not self.is_busy():
            self._run_on_thread(self._flush_metrics, "Logging metrics")

    def update_mirror(self) -> None:
        if self._mirror is not None:
            self._mirror.follow(self._locations.listing, self._locations.directory)

    def share_reports(self, end: Manifest | None, communicator: Communicator) -> None:
        """Set `reported` on every rank, from the reports up to `end` that rank 0 found at its last look."""
        shared = communicator.ask_rank_0("reading reports", lambda: reported_extremes(self._locations.reports(), end))
        # On the way to other ranks, a tuple becomes a list.
        self.reported = {name: {mode: Extreme(*shared[name][mode]) for mode in shared[name]} for name in shared}

    def is_busy(self) -> bool:
        return not self._idle.is_set()

    def wait(self) -> None:
        self._idle.wait()

    def wait_for_other_sessions(self) -> None:
        """Wait for a write that another session of this process has under way here, such as a notebook's last."""
        other = writers_by_place.get(self._directory)
        if other is not None:
            other.wait()

    def hurry_mirror(self) -> None:
        if self._mirror is not None:
            self._mirror.hurry()

    def wait_through_ctrl_c(self, *, pressed_already: bool = False) -> None:
        """One Ctrl-C is raised after the write. A second abandons the write, which the commit protocol makes safe."""
        try:
            if pressed_already and self.is_busy():
                log.warning("Finishing the checkpoint in flight. Press Ctrl-C again to abandon it.")
            self._idle.wait()
        except KeyboardInterrupt:
            if pressed_already:
                self.abandoned = True
                self._idle.set()
            else:
                self.wait_through_ctrl_c(pressed_already=True)
            raise
        self.raise_failure()

    def take_result(self) -> WriteResult | None:
        """The result of a write that has ended, once."""
        return self._results.popleft() if self._results else None

    def raise_failure(self) -> None:
        if self.failure is not None:
            failure, self.failure = self.failure, None
            threads.note_reported(self)
            raise failure

    def close(self, leaving_by: BaseException | None, is_told_to_stop: Callable[[], bool]) -> None:
        """Wait for the write, the log and the mirror. A failure is only logged if it would hide `leaving_by`."""
        failure = None
        try:
            try:
                self.wait_through_ctrl_c(pressed_already=isinstance(leaving_by, KeyboardInterrupt))
            except TorchkeepError as error:  # it was logged when it happened, and the mirror is still worth waiting for
                failure = error
            if self._flush_metrics() and self._is_rank_0:
                self.update_mirror()
            self._release_locks()  # the next job need not wait for this one's uploads
            if self._mirror is not None:
                self._mirror.follow_reports(lambda: self._locations.reports(look=True))
                # Rank 0 can upload all of a shared directory, so a rank that has failed need not hold its error back.
                is_needed = self._replicas is not None or not isinstance(leaving_by, Exception)
                if self._uploaders is not None and not self._is_rank_0 and is_needed:
                    self._uploaders.finish(is_told_to_stop)
                self._mirror.finish(is_told_to_stop)
            self.raise_failure()
        except StorageError as error:
            if failure or leaving_by:
                log.error("%s", error)
            failure = failure or error
        finally:
            self._release_locks()
            if self._mirror is not None:
                self._mirror.stop()
            if self._uploaders is not None:
                self._uploaders.stop()
            threads.note_reported(self)
        if failure and leaving_by is None:
            raise failure

    def release_when_idle(self) -> None:
        """Let other jobs have the run, now or after the write in flight. For a session that was dropped unclosed."""
        self._is_ownerless = True
        if not self.is_busy():
            self._let_go()

    def _let_go(self) -> None:
        self._release_locks()
        if self._uploaders is not None:
            self._uploaders.end_when_idle()

    def _release_locks(self) -> None:
        for lock in self._locations.locks.values():
            lock.release()

    def _flush_metrics(self) -> bool:
        """A job that another has kept out leaves that one's log alone."""
        lock = self._locations.locks[self._locations.directory]
        if lock.is_refused:
            lock.take_if_free()  # that may have been the job before this one, on its way out
        if lock.is_refused:
            self.metrics_log.discard()
        return self.metrics_log.flush()

    def _write(self, job: WriteJob) -> None:
        """Write to the directory or, if that fails, to the spare."""
        if job.contents.late_copy is not None:  # first, since training's next step waits for it
            job.contents.late_copy.finish()
        result, spare = WriteResult(), self._locations.spare
        places = recorded_places.to_record(self._locations.directory, spare, self._locations.mirror)
        job = replace(job, manifest=replace(job.manifest, places=places))
        try:
            self._write_to(self._locations.directory, job, result)
        except ConcurrentJobError:
            self.metrics_log.discard()
            self._release_locks()  # or this job, which cannot go on, would stop the one that can
            raise
        except StorageError as error:
            if spare is None or result.committed or self.abandoned:
                raise
            try:
                # The first attempt may have left a manifest that is not durable, and this one must replace it.
                self._write_to(spare, replace(job, manifest=replace(job.manifest, revision=1)), result)
            except StorageError as second:
                raise StorageError(f"{error} The spare failed too. {second}") from second
            self._warn(f"{error} Step {job.manifest.step} went to the spare, {spare.location()}.")
        finally:
            result.best_checkpoints = self._locations.scores_to_beat(result.committed or job.parent)
            self._results.append(result)

    def _write_to(self, store: Store, job: WriteJob, result: WriteResult) -> None:
        communicator, timing, replicas = job.communicator, job.timing, self._replicas
        with ExitStack() as until_pruned:

            def lock_and_make_folder(name: str | None = None) -> str:
                return until_pruned.enter_context(self._locations.adding(store, job.manifest, name))

            folder = communicator.ask_rank_0("starting a write", lock_and_make_folder)
            if replicas is None:
                manifest = job.contents.write(store, folder, job.manifest)
            else:
                with communicator.together("starting a write"):
                    if self.keeps_directory and not communicator.is_rank_0:
                        lock_and_make_folder(folder)
                manifest = job.contents.write(store, folder, job.manifest, is_shared=False)
                manifest = replicas.send_copies(folder, manifest)
            with communicator.together("committing"):
                if self.keeps_directory:
                    self._commit(store, folder, manifest)
            timing.size = communicator.broadcast(manifest.size)  # only rank 0 need know the files
            timing.durable = time.perf_counter() - job.started
            result.committed = manifest
            if communicator.is_rank_0:
                log.info(
                    "Saved %s (%.1f MB, blocked %.3f s, durable after %.3f s)",
                    store.location(folder),
                    manifest.size / 1e6,
                    timing.blocked or timing.durable,
                    timing.durable,
                )
            self._prune_and_mirror(store, folder, manifest, communicator)
        self.share_reports(manifest, communicator)

    def _commit(self, store: Store, folder: str, manifest: Manifest) -> None:
        if self.abandoned:  # it may have been written from live tensors, which have changed since
            raise StorageError(
                f"{store.location(folder)} was abandoned at a second Ctrl-C. Earlier checkpoints are safe."
            )
        self._locations.commit(store, folder, manifest)

    def _prune_and_mirror(self, store: Store, folder: str, manifest: Manifest, communicator: Communicator) -> None:
        replicas, decisions = self._replicas, []
        with communicator.together("pruning"):
            if self.keeps_directory:
                # Without locks, another job may have committed at the same moment.
                self._locations.refuse_other_jobs(manifest)
                self.metrics_log.flush()
        protected = replicas.keep_level(manifest, self._warn) if replicas else []
        with communicator.together("pruning"):
            if communicator.is_rank_0:
                try:
                    protected += self._mirror.needs_kept() if self._mirror else []
                    decisions = self._locations.plan_pruning(manifest, protected)
                    self._prune(store, manifest, decisions)
                finally:
                    self.update_mirror()
                self._warn_if_no_longer_finite(store, folder, manifest)
        if replicas is not None:
            decisions = replicas.decided_by_rank_0(decisions)
            with communicator.together("pruning"):
                if self.keeps_directory and not communicator.is_rank_0:
                    self._prune(store, manifest, decisions)

    def _prune(self, store: Store, newest: Manifest, decisions: list[Decision]) -> None:
        for message in self._locations.prune(store, newest, decisions):
            self._warn(message)

    def _warn_if_no_longer_finite(self, store: Store, folder: str, manifest: Manifest) -> None:
        if self._last_was_finite and not manifest.finite:
            self._warn(
                f"{store.location(folder)} has parameters that are NaN or infinite. The last finite "
                "checkpoint, if there is one, stays whatever the rules say: stop the job, and go back to it "
                "with `torchkeep rewind`."
            )
        self._last_was_finite = manifest.finite

    def _run_on_thread(self, work: Callable[[], object], description: str) -> None:
        idle = threading.Event()

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.failure = error
                if not self.abandoned:
                    threads.unreported_failures.add(self)
                message = f"{description} failed: {error}"
                log.log(logging.ERROR if is_first_to_say(message) else logging.INFO, "%s", message)
            finally:
                idle.set()
                if self._is_ownerless:
                    self._let_go()

        def keep_process_alive() -> None:
            # Until the very end: a daemon that frees a tensor while the interpreter shuts down aborts the process.
            if not self.abandoned:
                thread.join()

        thread = threading.Thread(target=run, name="torchkeep-save", daemon=True)
        try:
            self._idle = idle
            threads.start_daemon(thread, keep_process_alive)
        except RuntimeError:  # no new threads at exit, nor past a process limit
            run()

    def _warn(self, message: str) -> None:
        """If the script has made warnings errors, the write goes on and a later call raises."""
        try:
            warn(message)
        except TorchkeepWarning as error:
            self.failure = error
