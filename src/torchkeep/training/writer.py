"""The half of a save that goes on behind training: write, commit, prune, mirror."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import timedelta

from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.metrics_log import MetricsLog
from torchkeep.catalog.mirror import Mirror
from torchkeep.checkpoint.writing import RankContents
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import ConcurrentJobError, StorageError, TorchkeepError, TorchkeepWarning, warn
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage import threads
from torchkeep.storage.store import Store

log = logging.getLogger("torchkeep")

_writers_by_directory: "weakref.WeakValueDictionary[str, BackgroundWriter]" = weakref.WeakValueDictionary()
"""The writer of this process that last began a write in each directory. File locks do not keep those apart."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers_by_directory.clear)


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

    Every rank writes its own data. Rank 0 alone commits, prunes and mirrors, and tells the others how that went. The
    training thread learns the outcome from `take_result` and `raise_failure`.

    Attributes:
        failure: What a write hit, until `raise_failure` has raised it.
        abandoned: Whether a second Ctrl-C has given up the write in flight.
    """

    def __init__(self, locations: RunLocations, mirror_timeout: timedelta) -> None:
        self._locations = locations
        local_path = locations.directory.local_path
        self._directory = os.path.realpath(local_path) if local_path else str(locations.directory.location())
        self.metrics_log = MetricsLog(locations.directory)
        self._mirror = None
        if locations.mirror is not None:
            seconds = mirror_timeout.total_seconds()
            self._mirror = Mirror(locations.mirror.impatient(), locations.rules, locations.damaged, self._warn, seconds)
        self.failure: BaseException | None = None
        self.abandoned = False
        self._results: deque[WriteResult] = deque()
        # An event, because an interrupted `Thread.join` leaves the thread marked as finished.
        self._idle = threading.Event()
        self._idle.set()
        self._last_was_finite = True

    def start(self, job: WriteJob) -> None:
        _writers_by_directory[self._directory] = self
        self._run_on_thread(lambda: self._write(job), f"Saving step {job.manifest.step}")

    def flush_metrics_if_due(self) -> None:
        if self.metrics_log.is_due() and not self.is_busy():
            self._run_on_thread(self.metrics_log.flush, "Logging metrics")

    def update_mirror(self) -> None:
        if self._mirror is not None:
            self._mirror.follow(self._locations.listing.line, self._locations.directory)

    def is_busy(self) -> bool:
        return not self._idle.is_set()

    def wait(self) -> None:
        self._idle.wait()

    def wait_for_other_sessions(self) -> None:
        """Wait for a write that another session of this process has under way here, such as a notebook's last."""
        other = _writers_by_directory.get(self._directory)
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
            if self.metrics_log.flush():
                self.update_mirror()
            if self._mirror is not None:
                self._mirror.finish(is_told_to_stop)
            self.raise_failure()
        except StorageError as error:
            if failure or leaving_by:
                log.error("%s", error)
            failure = failure or error
        finally:
            if self._mirror is not None:
                self._mirror.stop()
            threads.note_reported(self)
        if failure and leaving_by is None:
            raise failure

    def _write(self, job: WriteJob) -> None:
        """Write to the directory or, if that fails, to the spare."""
        if job.contents.late_copy is not None:  # first, since training's next step waits for it
            job.contents.late_copy.finish()
        result, spare = WriteResult(), self._locations.spare
        try:
            self._write_to(self._locations.directory, job, result)
        except StorageError as error:
            if spare is None or result.committed or isinstance(error, ConcurrentJobError) or self.abandoned:
                raise
            try:
                # The first attempt may have left a manifest that is not durable, and this one must replace it.
                self._write_to(spare, replace(job, manifest=replace(job.manifest, revision=1)), result)
            except StorageError as second:
                raise StorageError(f"{error} The spare failed too. {second}") from second
            self._warn(f"{error} Step {job.manifest.step} went to the spare, {spare.location()}.")
        finally:
            best = self._locations.best_checkpoints(result.committed or job.parent)
            result.best_checkpoints = [checkpoint.manifest for checkpoint in best]
            self._results.append(result)

    def _write_to(self, store: Store, job: WriteJob, result: WriteResult) -> None:
        communicator, timing = job.communicator, job.timing
        with ExitStack() as until_pruned:

            def lock_and_make_folder() -> str:
                return until_pruned.enter_context(self._locations.adding(store, job.manifest))

            folder = communicator.ask_rank_0("starting a write", lock_and_make_folder)
            manifest = job.contents.write(store, folder, job.manifest)
            timing.size = communicator.ask_rank_0("committing", lambda: self._commit(store, folder, manifest))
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
            communicator.ask_rank_0("pruning", lambda: self._prune_and_mirror(store, folder, manifest))

    def _commit(self, store: Store, folder: str, manifest: Manifest) -> int:
        """Returns the checkpoint's size, which only rank 0 knows."""
        if self.abandoned:  # it may have been written from live tensors, which have changed since
            raise StorageError("It was abandoned.")
        self._locations.commit(store, folder, manifest)
        return manifest.size

    def _prune_and_mirror(self, store: Store, folder: str, manifest: Manifest) -> None:
        self._locations.refuse_other_jobs(manifest)  # without locks, another job may have committed at the same moment
        self.metrics_log.flush()
        try:
            being_uploaded = self._mirror.needs_kept() if self._mirror else []
            for message in self._locations.prune(store, manifest, being_uploaded):
                self._warn(message)
        finally:
            self.update_mirror()
        if self._last_was_finite and not manifest.finite:
            self._warn(
                f"{store.location(folder)} has parameters that are NaN or infinite. The last finite "
                "checkpoint, if there is one, stays whatever the rules say: go back to it with resume(step)."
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
                log.error("%s failed: %s", description, error)
            finally:
                idle.set()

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
