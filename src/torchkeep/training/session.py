"""One process's work on one run: a resume, and then its saves. `Checkpointer` and the frameworks all go through it."""

import gc
import logging
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, TypeVar

from torchkeep.catalog.lineage import Lineage
from torchkeep.catalog.listing import Source
from torchkeep.catalog.retention import whole_number
from torchkeep.checkpoint.restoring import Prepared, Request
from torchkeep.checkpoint.writing import Layouts, RankContents, is_sharded, wait_for_devices
from torchkeep.distributed.communicator import Communicator, ranks_of
from torchkeep.distributed.ranks import Ranks, Vote
from torchkeep.distributed.replicas import Replicas, find_machines
from torchkeep.errors import Preempted, StorageError, UsageError, warn
from torchkeep.loader.resumable import watch_until_first_batch
from torchkeep.manifest.manifest import Extreme, Manifest
from torchkeep.masking import masked_config
from torchkeep.names import as_names
from torchkeep.state import live
from torchkeep.state.capture import capture
from torchkeep.state.gradients import impose_bucket_order
from torchkeep.state.restored_state import RestoredState
from torchkeep.state.selections import Attributes
from torchkeep.state.unsaved import UnsavedWatch
from torchkeep.storage.store import Store
from torchkeep.tensors.late_copy import settle_those_of_this_thread
from torchkeep.tensors.snapshot import SnapshotBuffer
from torchkeep.training import earlier_work, loader_workers, provenance, resuming
from torchkeep.training.entries import Entries
from torchkeep.training.metrics import BestTracker, as_numbers, reported_extremes
from torchkeep.training.not_finite import warn_if_not_finite
from torchkeep.training.policy import FrameworkLoop, SavePolicy
from torchkeep.training.resuming import Initial, Resumed
from torchkeep.training.settings import Settings
from torchkeep.training.signals import SignalRequests
from torchkeep.training.writer import BackgroundWriter, Timing, WriteJob
from torchkeep.tree import Captured

log = logging.getLogger("torchkeep")

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _one_call_at_a_time(
    method: Callable[Concatenate["Session", _Arguments], _Result],
) -> Callable[Concatenate["Session", _Arguments], _Result]:
    """Make threads take turns at a method of `Session`."""

    @wraps(method)
    def in_turn(session: "Session", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with session.lock():
            return method(session, *args, **kwargs)

    return in_turn


class Session:
    """Resumes and saves one state. `Checkpointer` documents the methods that it passes on.

    Every rank makes the same calls. Where a step is inside `together`, an error on any rank is raised on all.

    Args:
        watched: Made by `attributes()`, for objects of which a framework saves some attributes in an entry of its own.
            A change to any other attribute of theirs is reported.
    """

    def __init__(
        self,
        settings: Settings,
        state: Mapping[str, Any],
        framework: FrameworkLoop | None = None,
        watched: Mapping[str, Attributes] | None = None,
    ) -> None:
        self._settings = settings
        self._script_has_the_loop = framework is None
        self._before_save = framework.before_save if framework else None
        self._watched = watched or {}
        self._locations = settings.locations()
        self._entries = Entries(state, settings.rules)
        self._environment = provenance.environment()
        self._ranks = Ranks(settings.collective, settings.group, settings.timeout)
        self._replicas: Replicas | None = None
        self._has_found_machines = False
        self._lineage = Lineage()
        self._best = BestTracker(settings.rules, framework.checked_metrics if framework else ())
        self._buffer = SnapshotBuffer() if settings.background else None
        self._layouts: Layouts = {}
        self._writer = BackgroundWriter(self._locations, settings.timeout, settings.mirror_every)
        weakref.finalize(self, self._writer.release_when_idle).atexit = False  # a notebook may never close it
        self.timings: deque[Timing] = deque(maxlen=1000)
        self._has_begun = False
        """Whether it has resumed or saved, and so has settled what to do about the directory's checkpoints."""
        self._half_loaded_from: object = None
        self._restored: RestoredState | None = None
        """It is held from a resume until training is known to have begun."""
        self._closed = self._is_forked_rank = False
        self._process, self._lock = os.getpid(), threading.RLock()

        with _garbage_collection_paused():
            self._unsaved = UnsavedWatch(self._with_watched(self._entries.now()))
        if settings.observer is not None:
            settings.observer.opened(state)
        _warn_if_unwritable(store for store in self._locations.writable if store.local_path is not None)
        self._prepare_buffer()
        # Last, so that a refusal above leaves the signal handlers alone.
        will_poll = settings.every is not None or framework is not None
        self._signals = SignalRequests(settings.signals, self._writer.is_busy, script_polls=will_poll)
        self.policy = SavePolicy(settings.every, settings.rules, framework, self._signals, self._best)

    @_one_call_at_a_time
    def resume(
        self,
        source: Source | None = None,
        *,
        initial: Initial | None = None,
        without: Iterable[str] = (),
        parts: Mapping[str, str] | None = None,
        strict: bool = True,
        step: int | None = None,
        epoch: int | None = None,
    ) -> Resumed:
        """One resume, from top to bottom."""
        self._refuse_if_closed()
        communicator = self._connect()

        # 1. Let any write finish, and say what is to be restored.
        with communicator.together("resuming"):
            self.wait()
            self._writer.wait_for_other_sessions()
            self._entries.note_set_up()
            if self._has_begun:
                self._unsaved.note_changes_before_going_back()
            if resuming.names_own_run(source, self._locations):
                source = "last"
            if not isinstance(parts, Mapping | None):
                raise UsageError(f'parts= maps entries to the file\'s, as in {{"model": "ema"}}; got {parts!r:.80}.')
            request = Request(
                self._entries.now(),
                as_names("without=", without),
                parts or {},
                strict,
                self._entries.gradients,
                communicator,
                self._ranks.rank,
            )
        if self._buffer is not None:
            self._buffer.stop_preparing()  # reading needs the cores

        with self._reading():
            # 2. Find the newest good checkpoint, match it to the live objects and verify it. Nothing live changes yet.
            with _garbage_collection_paused():
                chosen = self._choose(source, initial, request, step=step, epoch=epoch)
            # 3. Copy it in.
            if chosen is not None:
                self._load(chosen)
        if chosen is None:
            self._continue_from(None, step=0)
            return Resumed()

        # 4. Make it the parent of the next checkpoint.
        self._continue_from(chosen.manifest, chosen.step, is_rewind=source not in (None, "last"))
        if self._script_has_the_loop and chosen.manifest is not None:
            self._restored = watch_until_first_batch(partial(self._entries.now_without, request.without))
        if communicator.is_rank_0:
            log.info("Resumed step %d from %s", chosen.step, chosen.path)
        epoch = chosen.epoch
        if epoch is None:
            epoch = self._entries.epoch() or 0
        metrics: dict[str, float] = {}
        if chosen.manifest is not None:
            reported = communicator.broadcast(self._locations.reports().metrics_for(chosen.manifest))
            metrics = chosen.manifest.metrics | reported
        return Resumed(chosen.step, epoch, metrics, chosen.plan.report, chosen.path)

    @_one_call_at_a_time
    def has_checkpoints(self) -> bool:
        """Whether any of the run's places holds one, sound or not."""

        def look() -> bool:
            self._locations.look()
            self._locations.look_at_mirror()
            return self._locations.listing_with_mirror.has_checkpoints

        communicator = self._connect()
        self._writer.wait_for_other_sessions()
        with self._reading():
            return communicator.ask_rank_0("resuming", look)

    @_one_call_at_a_time
    def restore_only(self, names: Collection[str], source: Source | None, strict: bool) -> Prepared:
        """Restore some entries from the checkpoint that `resume(source)` would try first. The run stays where it is."""
        communicator = self._connect()
        with communicator.together("resuming"):
            self.wait()
            entries = self._entries.now()
            others = [name for name in entries if name not in names]
            request = Request(entries, others, {}, strict, self._entries.gradients, communicator, self._ranks.rank)
        which = "last" if source is None else source
        with self._reading():
            chosen = self._choose(which, None, request)
            assert chosen is not None  # only a resume without a source may start afresh
            with communicator.together("loading a checkpoint"):
                chosen.plan.apply()
        return chosen

    @_one_call_at_a_time
    def start_at(self, step: int) -> None:
        """Begin a run that `has_checkpoints` found empty, for a caller who has loaded the state from elsewhere."""
        self._continue_from(None, step)

    @_one_call_at_a_time
    def continue_without_loading(self) -> None:
        """Go on from the newest checkpoint, for a caller whose state is known to be that checkpoint's."""
        self._connect()
        with self._reading():
            newest = self._locations.look().candidates("last")[0]
        self._continue_from(newest.manifest, newest.manifest.step)

    @_one_call_at_a_time
    def save(self, step: int, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        self._refuse_if_closed()
        numbers = self._connect().ask_rank_0("reporting metrics", lambda: as_numbers(metrics))
        self._save(step, epoch, numbers)

    @_one_call_at_a_time
    def maybe_save(self, step: int, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> bool:
        """Runs at every step, so it does little unless a save is due or metrics are given."""
        self._refuse_if_closed()
        self._signals.script_polls = True
        communicator = self._connect()
        self._take_write_result()
        if self._has_begun and self._writer.keeps_directory:
            self._writer.keep_others_out()

        # DeepSpeed's gradients cannot be stored, so a save that is due waits for its next step.
        may_save, vote = not self._entries.is_accumulating(), Vote()
        if may_save:
            vote = self._ranks.vote(
                write_failed=self._writer.failure is not None, wants_to_save=self.policy.is_due_on_this_rank()
            )
        if vote.write_failed:
            with communicator.together("waiting for a write"):
                self.wait()
        if type(step) is not int or step < 0:
            step = whole_number("step", step, least=0)
        if step != self.policy.counted_from:
            self._restored = None
        if step < self.policy.counted_from:
            self.wait()
            self._refuse_going_back(step)
            self.policy.counted_from = max(step - 1, 0)  # the script counts afresh, after starting from another run

        numbers: dict[str, float] = {}
        is_among_the_best = False
        if metrics is not None:
            numbers, is_among_the_best = communicator.ask_rank_0(
                "reporting metrics", lambda: self._weigh(metrics, step)
            )
        is_wanted = vote.wants_to_save or is_among_the_best
        if is_wanted or (may_save and (self.policy.is_due_at_step(step) or self._is_asked(step, epoch))):
            self._save(step, epoch, numbers)
            return True
        if numbers:
            self._report(step, self._epoch_to_record(epoch), numbers)
            self._best.warn_of_absent_metrics(closing=False)
            if self._writer.keeps_directory and self._has_begun:
                self._writer.flush_metrics_if_due()
        return False

    def _save(self, step: int, epoch: int | None, metrics: dict[str, float]) -> None:
        """One save, from top to bottom, for as long as training waits. `BackgroundWriter` does the rest."""
        started, communicator = time.perf_counter(), self._ranks.communicator
        with self._signals.saving(), _garbage_collection_paused():
            # 1. Let the previous write finish, and turn the live objects into JSON and named tensors.
            self._ranks.drop_open_vote()
            if self._before_save is not None:
                with communicator.together("preparing a save"):
                    self._before_save()
            with communicator.together("saving"):
                self.wait()
                self._writer.wait_for_other_sessions()
                settle_those_of_this_thread()
                step, epoch = whole_number("step", step, least=0), self._epoch_to_record(epoch)
                entries = self._entries.now()
                self._check_may_save(step, entries)
                captured = capture(entries, self._entries.gradients, self._entries.per_rank())
                wait_for_devices(captured)
                self._unsaved.warn_of_losses(self._with_watched(entries), captured)
                self._entries.warn_of_recurrent_dropout()
            self._has_begun, self._restored = True, None

            # 2. Agree with the other ranks on the step, on any signals, and on who writes which tensor.
            signals = self._ranks.agree_on_save(step, self._signals.received)
            kept_equal = live.kept_equal(entries) if communicator.size > 1 else ()
            share = self._ranks.sharing.share_of(captured, kept_equal)

            # 3. Copy this rank's tensors. After that, training may change them.
            with communicator.together("copying the state"):
                if communicator.size > 1:
                    live.refuse_mixed_masters(entries)
                contents = RankContents(share, self._layouts, self._ranks.writer_communicator)
                is_copied = self._copy(contents, share)
            del captured, share  # freeing tensors lets go of the GIL, and would have to win it back from the writer

            # 4. Describe the checkpoint, and hand it to the writer. With no copy, training waits for the write.
            if metrics:
                self._report(step, epoch, metrics)
            manifest = self._next_manifest(step, epoch, metrics)
            self._best.note_saving(manifest)
            timing = Timing(step, blocked=time.perf_counter() - started if is_copied else None)
            self.timings.append(timing)
            self._writer.start(
                WriteJob(contents, manifest, self._lineage.parent, self._ranks.writer_communicator, started, timing)
            )
            if not is_copied:
                self._writer.wait_through_ctrl_c()
            timing.blocked = time.perf_counter() - started
            self.policy.count_from(step)

        # 5. Stop, if a signal asked for that.
        if signals:
            self._answer_signals(set(signals))
        self._best.warn_of_absent_metrics(closing=False)
        if self._settings.observer is not None:
            self.wait()
            self._settings.observer.saved(step, epoch, self._unsaved.warnings, communicator)

    @_one_call_at_a_time
    def best(self, metric: str, mode: str) -> Extreme | None:
        extremes = self._best.extremes
        if not self._has_begun:
            head = self._locations.look().head
            if head is not None:
                extremes = extremes or head.manifest.extremes
                self._best.note_reported_later(reported_extremes(self._locations.reports(), head.manifest))
        elif self._ranks.communicator.size == 1 or self._closed:
            # Ranks that each looked for themselves could disagree, so while training they go by what `wait` took in.
            self._look_at_reports()
        return self._best.best(metric, mode, extremes)

    @_one_call_at_a_time
    def wait(self) -> None:
        self._writer.wait()
        self._take_write_result()
        self._best.note_reported_later(self._writer.reported)
        self._writer.raise_failure()

    @_one_call_at_a_time
    def close(self, leaving_by: BaseException | None = None) -> None:
        """`leaving_by` is an exception that is on its way out, and that a failure here must not hide."""
        was_open, self._closed = not self._closed, True
        self._entries.gradients.close()
        self._unsaved.close()
        try:
            if was_open:
                if not self._has_begun:  # the directory may be another run's, so its log is left alone
                    self._writer.metrics_log.discard()
                self._writer.close(leaving_by, self._signals.asks_to_stop)
            signals = set(self._signals.received)
            if self._signals.stop_signal_among(signals) and loader_workers.caused(leaving_by):
                warn(
                    "The signal killed the loader's workers in the middle of a step, which is not saved "
                    f"({leaving_by}). The run resumes from its last checkpoint. To avoid this, make the Checkpointer "
                    "before the loader's workers start."
                )
                leaving_by = None
            if leaving_by is None:
                if signals:
                    self._answer_signals(signals)
                if was_open and self._signals.has_saved and self._best.awaits_metrics:
                    self._look_at_reports()
                    self._best.warn_of_absent_metrics(closing=True)
        finally:
            if self._buffer is not None:
                self._buffer.release()
            self._signals.close()
            if not self._writer.abandoned and not self._is_forked_rank:
                self._ranks.close(failing=leaving_by is not None)

    def lock(self) -> AbstractContextManager[bool]:
        """The lock that each call holds. The first call in a forked process also makes the session its own."""
        if os.getpid() != self._process:
            self._take_over_after_fork()
        return self._lock

    def __enter__(self) -> "Session":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        is_a_clean_exit = isinstance(error, SystemExit) and not error.code
        self.close(None if is_a_clean_exit else error)

    def _connect(self) -> Communicator:
        """Call this first in each collective call. The first time, it finds out which ranks share a machine."""
        communicator = self._ranks.connect()
        if not self._has_found_machines:
            machines, self._replicas = find_machines(self._locations, self._settings.replicas, self._ranks)
            self._writer.connect(communicator, machines, self._replicas)
            self._has_found_machines = True
        return communicator

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """In this block, the checkpoints of all machines are listed in the directory, and can be read."""
        if self._replicas is None:
            yield
            return
        self._writer.wait()
        communicator = self._ranks.communicator
        with self._replicas.reading():
            with communicator.together("resuming"):
                if self._writer.keeps_directory and not communicator.is_rank_0:
                    earlier_work.warn_of_work_on_this_machine(self._locations)
            yield

    def _choose(
        self, source: Source | None, initial: Initial | None, request: Request, **corrections: int | None
    ) -> Prepared | None:
        options = self._settings.storage_options
        return resuming.choose(
            self._locations, source, initial, request, options, replicas=self._replicas, **corrections
        )

    def _load(self, chosen: Prepared) -> None:
        """If this fails halfway, nothing may be saved until a resume succeeds."""
        communicator = self._ranks.communicator
        if chosen.manifest is not None:
            provenance.warn_of_config_changes(chosen.manifest.config, self._settings.config, chosen.path)
            warn_if_not_finite(chosen.manifest, chosen.path, self._locations, communicator)
        for ddp, order in chosen.plan.bucket_orders:
            if ddp.process_group.size() <= communicator.size:
                impose_bucket_order(ddp, order)
        self._half_loaded_from = chosen.path
        with communicator.together("loading a checkpoint"), _garbage_collection_paused():
            chosen.plan.apply()
        self._half_loaded_from = None

    def _copy(self, contents: RankContents, share: Mapping[str, Captured]) -> bool:
        """Give the contents a snapshot, and return whether there is one."""
        if self._buffer is None:
            return False
        steady = self._entries.changed_by_steps_alone(share) if self._settings.overlap else ()
        is_copied = self._buffer.take(contents.files, steady)
        contents.late_copy = self._buffer.late_copy
        return is_copied

    def _with_watched(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        return {**entries, **self._watched}

    def _take_over_after_fork(self) -> None:
        """The parent's threads do not exist here, so nothing may wait for them."""
        self._process, self._lock = os.getpid(), threading.RLock()
        if self._buffer is not None:  # a fork leaves its memory blank
            self._buffer = SnapshotBuffer()
        self._take_write_result()
        self._writer = BackgroundWriter(self._locations, self._settings.timeout, self._settings.mirror_every)
        self._signals.received.clear()
        if self._ranks.communicator.size > 1:  # the connections are the parent's
            self._closed = self._is_forked_rank = True
        self._has_found_machines = False

    def _continue_from(self, manifest: Manifest | None, step: int, *, is_rewind: bool = False) -> None:
        """Start a new lineage. Only rank 0 has looked at the directory, so it says which run that holds."""
        communicator = self._ranks.communicator
        run, known = communicator.broadcast(self._locations.run_and_known_commits())
        record = self._locations.listing_with_mirror.rewind_record
        self._lineage = Lineage(run, known, resumed_from=manifest, is_rewind=is_rewind, rewind_record=record)
        parent = self._lineage.parent
        with communicator.together("catching up with the mirror"):
            if communicator.is_rank_0:
                _warn_if_unwritable(store for store in self._locations.writable if store.local_path is None)
                if not is_rewind:
                    self._locations.warn_of_void_rewinds()
                self._locations.fetch_best(parent)
                self._writer.update_mirror()
        self._writer.share_reports(parent, communicator)
        self._best.continue_from(parent, self._locations.scores_to_beat(parent))
        self._best.note_reported_later(self._writer.reported)
        self.policy.count_from(step)
        with _garbage_collection_paused():
            self._unsaved.start_afresh(self._with_watched(self._entries.now()))
        self._entries.note_bases()
        self._has_begun = True
        self._prepare_buffer()
        if parent is not None:
            self._writer.start_mending(parent, self._signals.asks_to_stop)

    def _next_manifest(self, step: int, epoch: int | None, metrics: dict[str, float]) -> Manifest:
        parent, config = self._lineage.parent, self._settings.config
        if parent is not None and config is None:
            config = masked_config(parent.config)  # an earlier release found fewer secrets
        if parent is not None and parent.step == step:  # it replaces that checkpoint, and keeps what that recorded
            metrics = {**parent.metrics, **metrics}
            if epoch is None:
                epoch = parent.epoch
        return self._lineage.next_manifest(
            self._settings.rules,
            step=step,
            epoch=epoch,
            metrics=metrics,
            extremes=self._best.extremes,
            config=config,
            environment=self._environment,
        )

    def _take_write_result(self) -> None:
        result = self._writer.take_result()
        if result is None:
            return
        if self._buffer is not None:
            self._buffer.settle()
        if result.committed is not None:
            self._lineage.note_committed(result.committed)
        self._best.best_checkpoints = result.best_checkpoints

    def _look_at_reports(self) -> None:
        self._take_write_result()
        self._best.note_reported_later(reported_extremes(self._locations.reports(look=True), self._lineage.parent))

    def _answer_signals(self, signals: set[int]) -> None:
        """After a save: run the script's own handlers, and raise `Preempted` for a signal to stop."""
        if self._signals.need_a_durable_save(signals):
            self.wait()
        may_put_off = not self._closed and self._ranks.communicator.size == 1
        if may_put_off and self._signals.put_off_for_other_sessions(signals):
            return
        stop_signal = self._signals.answer(signals)
        if stop_signal is not None:
            parent = self._lineage.parent
            self._writer.hurry_mirror()
            log.info("Stopping for %s", signal.Signals(stop_signal).name)
            raise Preempted(128 + stop_signal, parent.step if parent else None)

    def _is_asked(self, step: int, epoch: int | None) -> bool:
        observer = self._settings.observer
        return observer is not None and observer.wants_save(step, epoch, self._ranks.communicator)

    def _weigh(self, metrics: Mapping[str, Any], step: int) -> tuple[dict[str, float], bool]:
        """The metrics as numbers, and whether they call for a save."""
        numbers = as_numbers(metrics)
        return numbers, self.policy.is_due_for(numbers, step)

    def _report(self, step: int, epoch: int | None, metrics: dict[str, float]) -> None:
        self._best.report(metrics, step, epoch)
        if self._writer.keeps_directory:
            self._writer.metrics_log.add(step, epoch, metrics)

    def _epoch_to_record(self, given: int | None) -> int | None:
        if given is None:
            return self._entries.epoch()
        return whole_number("epoch", given, least=0)

    def _prepare_buffer(self) -> None:
        if self._buffer is not None:
            self._buffer.prepare(live.expected_share(self._entries.now(), self._ranks.communicator.size))

    def _check_may_save(self, step: int, entries: Mapping[str, Any]) -> None:
        communicator, directory = self._ranks.communicator, self._locations.directory.location()
        if self._half_loaded_from is not None:
            raise UsageError(
                f"Cannot save to {directory}: the state is partly loaded, since resuming from "
                f"{self._half_loaded_from} failed. Call resume() again, until it succeeds."
            )
        saves_alone_among_several = communicator.size == 1 and len(ranks_of()) > 1
        if saves_alone_among_several and is_sharded(entries):
            raise UsageError("The state is sharded, so one rank cannot save it. Leave collective=False out.")
        if self._writer.keeps_directory and not self._has_begun:
            if self._locations.look().has_checkpoints:
                raise UsageError(
                    f"{directory} already holds checkpoints. Call resume() to continue that run, "
                    "or give this run a new directory."
                )
            earlier_work.warn_of_lost_manifests(self._locations)
        self._refuse_going_back(step)

    def _refuse_going_back(self, step: int) -> None:
        parent = self._lineage.parent
        if parent is not None and step < parent.step:
            raise UsageError(
                f"Cannot save step {step} to {self._locations.directory.location()}, "
                f"which is already at step {parent.step}. Count on from resume().step, or go back with resume(step)."
            )

    def _refuse_if_closed(self) -> None:
        if self._is_forked_rank:
            raise UsageError("This process was forked from a rank, and is no rank itself. Save and resume in the rank.")
        if self._closed or self._writer.abandoned:
            raise UsageError(f"The Checkpointer of {self._locations.directory.location()} is closed. Make a new one.")


def _warn_if_unwritable(stores: Iterable[Store]) -> None:
    """Say now what the first save would find hours from now. A remote store is asked only by rank 0, at a resume."""
    for store in stores:
        try:
            store.probe()
        except StorageError as error:
            warn(f"{error} Saving to {store.location()} will fail until that is mended.")


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """With many tensors, Python's collector would walk the whole heap again and again, and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
