"""One run's checkpoints, from the training loop's side."""

import logging
import signal
import time
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING, Any

from torchkeep.catalog.history import History
from torchkeep.catalog.listing import CheckpointInfo, Source
from torchkeep.catalog.retention import Rule, as_rules, check_mode, whole_number
from torchkeep.checkpoint.restoring import Request
from torchkeep.checkpoint.writing import Layouts, RankContents, is_sharded
from torchkeep.distributed.communicator import TIMEOUT, Communicator, ranks_of
from torchkeep.errors import Preempted, UsageError, warn
from torchkeep.manifest.manifest import Extreme, Manifest
from torchkeep.names import as_names
from torchkeep.state import buckets, live
from torchkeep.state.capture import capture
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.tensors.snapshot import SnapshotBuffer
from torchkeep.training import collector, environment, loader_workers, resuming, trial
from torchkeep.training.background import Background
from torchkeep.training.cadence import Cadence
from torchkeep.training.config import as_plain, warn_of_changes
from torchkeep.training.crew import Crew
from torchkeep.training.entries import Entries
from torchkeep.training.metrics import Scoreboard, as_numbers
from torchkeep.training.persisting import Persister, Timing
from torchkeep.training.resuming import Resumed
from torchkeep.training.signals import DEFAULT, Listener, Signals

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

log = logging.getLogger("torchkeep")


class Checkpointer:
    """Saves and resumes one run. Use it as a context manager, or call `close`.

    Args:
        directory: Where the run's checkpoints are.
        state: Names for the things to save, which `resume` restores in place. The mapping is consulted at each call.
            The global random generators are always saved too, as the entry "rng".
        keep: Retention rules. A checkpoint stays if any of them wants it. `None` keeps all.
        every: The number of steps, or the time, between the saves of `maybe_save`.
        background: Whether `save` copies the state and writes behind training. Otherwise, and whenever memory is too
            short for the copy, it writes from the live tensors and returns when they are durable.
        spare: A second directory, for the saves that `directory` cannot take.
        mirror: A place, such as a bucket, to which checkpoints are uploaded behind training.
        storage_options: For fsspec, wherever a place is a URL.
        config: A mapping, `Namespace`, dataclass or OmegaConf to store with each checkpoint.
        collective: Whether all ranks make each call together. `False` is for a script that saves on one rank alone.
        group: The ranks that share the run, if not all.
        timeout: How long a rank waits for the others, and `close` for the mirror.
        signals: For each signal, whether it asks `maybe_save` to "save", or to save and "stop". `None` for none.
    """

    def __init__(
        self,
        directory: PathLike,
        state: Mapping[str, Any],
        *,
        keep: Rule | Iterable[Rule] | None = None,
        every: int | timedelta | None = None,
        background: bool = True,
        spare: PathLike | None = None,
        mirror: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        config: object = None,
        collective: bool = True,
        group: "ProcessGroup | None" = None,
        timeout: timedelta | float = TIMEOUT,
        signals: Signals = DEFAULT,
    ) -> None:
        others = [None if place is None else store_at(place, storage_options) for place in (spare, mirror)]
        self._history = History(store_at(directory, storage_options), as_rules(keep), *others)
        self._storage_options = storage_options
        self._entries = Entries(state, self._history.rules)
        self._cadence = Cadence(every)
        self._trial = trial.begin(self._history, state, every)
        if self._trial:
            self._history, self._cadence = self._trial.history, self._trial.cadence
        self._config, self._environment = as_plain(config), environment.describe()
        self._buffer = SnapshotBuffer() if background else None
        self._layouts: Layouts = {}
        self._background = Background()
        self._scores = Scoreboard(self._history.rules)
        self._crew = Crew(collective, group, timeout)
        self._persister = Persister(self._history, self._background, self._crew.timeout)
        self._timings: deque[Timing] = deque(maxlen=1000)
        self._joined = False
        self._refusal: str | None = None
        self._closed = False
        self._persister.warn_if_unwritable(local=True)
        self._prepare_buffer()
        self._listener = Listener(signals, self._background.is_busy, polls=every is not None)

    def resume(
        self,
        source: Source | None = None,
        *,
        initial: PathLike | CheckpointInfo | None = None,
        without: Iterable[str] = (),
        parts: Mapping[str, str] | None = None,
        strict: bool = True,
    ) -> Resumed:
        """Restore the newest good checkpoint; if the run has none, `initial`; otherwise start afresh.

        Args:
            source: "last", "best", a step or a path. It must exist, and the run rewinds to it every time.
            initial: A checkpoint to start from while the run has none of its own. With it, `without` and `parts`
                apply to that checkpoint alone.
            without: Entries to leave alone.
            parts: For an entry, the name that it has in the file.
            strict: Whether anything that does not fit is an error. Otherwise what fits is restored, with a warning.
        """
        self._refuse_if_closed()
        team = self._crew.gather_round()
        with team.together("resuming"):
            self.wait()
            if not isinstance(parts, Mapping | None):
                raise UsageError(f'parts= maps entries to the file\'s, as in {{"model": "ema"}}; got {parts!r:.80}.')
            entries, without = self._entries.now(), as_names("without=", without)
        request = Request(entries, without, parts or {}, strict, self._entries.gradients, team, self._crew.rank)
        if self._buffer is not None:
            self._buffer.rest()
        with collector.paused():
            chosen = resuming.choose(self._history, source, initial, request, self._storage_options)
        if chosen is None:
            self._continue_from(team, None, 0)
            return Resumed()
        warn_of_changes(chosen.manifest and chosen.manifest.config, self._config, chosen.path)
        for ddp, order in chosen.restore.bucket_orders:
            if ddp.process_group.size() <= team.size:
                buckets.impose(ddp, order)
        self._refusal = f"the state is partly loaded, since resuming from {chosen.path} failed"
        with team.together("loading a checkpoint"), collector.paused():
            chosen.restore.apply()
        self._refusal = None
        self._continue_from(team, chosen.manifest, chosen.step)
        if team.leads:
            log.info("Resumed step %d from %s", chosen.step, chosen.path)
        epoch = chosen.epoch if chosen.epoch is not None else self._entries.epoch() or 0
        metrics = dict(chosen.manifest.metrics) if chosen.manifest else {}
        return Resumed(chosen.step, epoch, metrics, chosen.restore.report, chosen.path)

    def save(self, step: int, *, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Return once the state is copied; the write goes on behind. A second save at a step replaces the first."""
        self._refuse_if_closed()
        team = self._crew.gather_round()
        self._save(team, step, epoch, team.ask_leader("reporting metrics", lambda: as_numbers(metrics)))

    def maybe_save(self, step: int, *, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> bool:
        """Save if `every` is due, a `Best` rule would keep it, or a signal asks, and say whether it did.

        After a signal to stop, it raises `Preempted` once the checkpoint is durable.
        """
        self._refuse_if_closed()
        self._listener.polls = True
        team = self._crew.gather_round()
        asked = self._crew.poll(self._background, self._cadence.time_is_up() or bool(self._listener.received))
        if type(step) is not int or step < 0:
            step = whole_number("step", step, least=0)
        if step < self._cadence.step:
            self.wait()
            self._refuse_going_back(step)
            self._cadence.step = max(step - 1, 0)  # the script counts afresh, after starting from another run
        numbers: dict[str, float] = {}
        is_best = False
        if metrics is not None:
            numbers, is_best = team.ask_leader("reporting metrics", lambda: self._scores.weigh(metrics, step))
        if asked or is_best or self._cadence.steps_are_up(step):
            self._save(team, step, epoch, numbers)
            return True
        if numbers:
            self._report(team, step, self._entries.epoch() if epoch is None else _checked_epoch(epoch), numbers)
            self._scores.warn_of_absent(closing=False)
            if team.leads and self._joined and self._persister.log.is_due() and not self._background.is_busy():
                self._background.start(self._persister.log.flush, "Logging metrics")
        return False

    def best(self, metric: str, *, mode: str) -> Extreme | None:
        """The best `value` ever reported for a metric, with its `step` and `epoch`; `None` if there is none."""
        check_mode(mode)
        extremes = self._scores.extremes
        if not self._joined and not extremes and (head := self._history.look().head):
            extremes = head.manifest.extremes
        return extremes.get(metric, {}).get(mode)

    @property
    def timings(self) -> list[Timing]:
        """For each of this process's last thousand saves: `step`, seconds `blocked` and until `durable`, and `size`."""
        return list(self._timings)

    def wait(self) -> None:
        """Return when everything saved is durable. Raises what the write in the background hit."""
        self._background.wait()

    def close(self) -> None:
        """`wait`, also for the mirror; restore the signal handlers, and free the snapshot. Nothing more is saved."""
        self._close(None)

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close(None if isinstance(error, SystemExit) and not error.code else error)

    def _join(self) -> None:
        """Go on from the newest checkpoint without loading it, for a caller whose state is known to be that."""
        newest = next(iter(self._history.look().candidates(None)))
        self._continue_from(self._crew.gather_round(), newest.manifest, newest.manifest.step)

    def _save(self, team: Communicator, step: int, epoch: int | None, metrics: dict[str, float]) -> None:
        started = time.perf_counter()
        with self._listener.saving(), collector.paused():
            self._crew.votes.cancel()
            with team.together("saving"):
                self.wait()
                step, epoch = whole_number("step", step, least=0), _checked_epoch(epoch)
                entries = self._entries.now()
                self._check_may_save(team, step, entries)
                captured = capture(entries, self._entries.gradients, self._entries.per_rank())
            self._joined = True
            received = self._crew.agree_on(step, self._listener.received)
            share = self._crew.sharing.share_of(captured, live.kept_equal(entries) if team.size > 1 else ())
            with team.together("copying the state"):
                contents = RankContents(share, self._layouts, self._crew.writers)
                copied = self._buffer is not None and self._buffer.take(contents.files)
            manifest = self._next_manifest(team, step, self._entries.epoch() if epoch is None else epoch, metrics)
            del captured, share  # freeing tensors lets go of the GIL, and would have to win it back from the writer
            timing = Timing(step, time.perf_counter() - started if copied else None)
            self._timings.append(timing)
            self._background.start(lambda: self._write(contents, manifest, started, timing), f"Saving step {step}")
            if not copied:
                self._background.finish()
            timing.blocked = time.perf_counter() - started
            self._cadence.restart(step)
        if received := received if team.size > 1 else set(self._listener.received):
            self._answer(received)
        self._scores.warn_of_absent(closing=False)
        if self._trial:
            self._trial.after_save(step, self.wait)

    def _write(self, contents: RankContents, manifest: Manifest, started: float, timing: Timing) -> None:
        try:
            self._persister.persist(self._crew.writers, contents, manifest, started, timing)
        finally:
            self._scores.leaders = [leader.manifest for leader in self._history.leaders()]

    def _answer(self, received: set[int]) -> None:
        if self._listener.must_wait_for(received):
            self.wait()
        if not self._closed and self._crew.team.size == 1 and self._listener.lets_others_save(received):
            return
        if stop := self._listener.answered(received):
            parent = self._history.parent
            log.info("Stopping for %s", signal.Signals(stop).name)
            raise Preempted(128 + stop, parent.step if parent else None)

    def _close(self, error: BaseException | None) -> None:
        was_open, self._closed = not self._closed, True
        self._entries.gradients.close()
        try:
            if was_open:
                self._persister.finish(error, has_reports=self._joined)
            received = set(self._listener.received)
            if self._listener.stop_signal(received) and loader_workers.caused(error):
                warn(f"The signal killed the loader's workers in the middle of a step, which is not saved ({error}).")
                error = None
            if received and error is None:
                self._answer(received)
            if was_open and self._listener.has_saved and error is None:
                self._scores.warn_of_absent(closing=True)
        finally:
            if self._buffer is not None:
                self._buffer.release()
            self._listener.close()
            if not self._background.abandoned:
                self._crew.close(failing=error is not None)

    def _continue_from(self, team: Communicator, manifest: Manifest | None, step: int) -> None:
        self._history.continue_from(manifest)
        self._history.parent = manifest if team.broadcast(self._history.parent is not None) else None
        with team.together("catching up with the mirror"):
            if team.leads:
                self._persister.warn_if_unwritable(local=False)
                self._history.fetch_best()
                self._persister.update_mirror()
        self._scores.continue_from(self._history.parent, [leader.manifest for leader in self._history.leaders()])
        self._cadence.restart(step)
        self._joined = True
        self._prepare_buffer()

    def _prepare_buffer(self) -> None:
        if self._buffer is not None:
            entries, ranks = self._entries.now(), self._crew.team.size
            size = live.expected_size(entries)
            self._buffer.prepare(size // ranks if ranks > 1 and live.kept_equal(entries) else size)

    def _next_manifest(self, team: Communicator, step: int, epoch: int | None, metrics: dict[str, float]) -> Manifest:
        if metrics:
            self._report(team, step, epoch, metrics)
        earlier = self._history.parent
        if earlier is not None and earlier.step == step:
            metrics, epoch = {**earlier.metrics, **metrics}, earlier.epoch if epoch is None else epoch
        config = earlier.config if self._config is None and earlier else self._config
        manifest = self._history.next_manifest(
            step=step,
            epoch=epoch,
            metrics=metrics,
            extremes=self._scores.extremes,
            config=config,
            environment=self._environment,
        )
        self._scores.saving(manifest)
        return manifest

    def _report(self, team: Communicator, step: int, epoch: int | None, metrics: dict[str, float]) -> None:
        self._scores.report(metrics, step, epoch)
        if team.leads:
            self._persister.log.add(step, epoch, metrics)

    def _check_may_save(self, team: Communicator, step: int, entries: Mapping[str, Any]) -> None:
        directory = self._history.store.location()
        if self._refusal:
            raise UsageError(f"Cannot save to {directory}: {self._refusal}. Call resume() again, until it succeeds.")
        if team.size == 1 < len(ranks_of()) and is_sharded(entries):
            raise UsageError("The state is sharded, so one rank cannot save it. Leave collective=False out.")
        if team.leads and not self._joined:
            listing = self._history.look()
            if listing.committed or listing.unreadable:
                raise UsageError(
                    f"{directory} already holds checkpoints. Call resume() to continue that run, "
                    "or give this run a new directory."
                )
        self._refuse_going_back(step)

    def _refuse_going_back(self, step: int) -> None:
        earlier = self._history.parent
        if earlier is not None and step < earlier.step:
            raise UsageError(
                f"Cannot save step {step} to {self._history.store.location()}, "
                f"which is already at step {earlier.step}. Count on from resume().step, or go back with resume(step)."
            )

    def _refuse_if_closed(self) -> None:
        if self._closed or self._background.abandoned:
            raise UsageError(f"The Checkpointer of {self._history.store.location()} is closed. Make a new one.")


def _checked_epoch(epoch: int | None) -> int | None:
    return None if epoch is None else whole_number("epoch", epoch, least=0)
