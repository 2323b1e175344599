"""One run's checkpoints, from the training loop's side."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any

from torchkeep.catalog.history import History
from torchkeep.catalog.listing import CheckpointInfo, Source
from torchkeep.catalog.retention import Rule, as_rules, whole_number
from torchkeep.checkpoint.restoring import RNG, Request
from torchkeep.checkpoint.writing import Contents, Layouts
from torchkeep.errors import TorchkeepError, UsageError
from torchkeep.manifest.manifest import Extremes, Manifest
from torchkeep.names.patterns import as_names
from torchkeep.state import live
from torchkeep.state.capture import capture
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.loader import ResumableLoader
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.tensors.snapshot import SnapshotBuffer
from torchkeep.training import resuming
from torchkeep.training.background import Background
from torchkeep.training.metrics import as_numbers, with_report
from torchkeep.training.resuming import Resumed

log = logging.getLogger("torchkeep")


class Checkpointer:
    """Saves and resumes one run. Use it as a context manager, or call `close`.

    Args:
        directory: Where the run's checkpoints are.
        state: Names for the things to save, which `resume` restores in place. The mapping is consulted at each call.
            The global random generators are always saved too, as the entry "rng".
        keep: Retention rules. A checkpoint stays if any of them wants it. `None` keeps all.
        every: The number of steps between the saves of `maybe_save`.
        background: Whether `save` copies the state and writes behind training. Otherwise, and whenever memory is too
            short for the copy, it writes from the live tensors and returns when they are durable.
    """

    def __init__(
        self,
        directory: PathLike,
        state: Mapping[str, Any],
        *,
        keep: Rule | Iterable[Rule] | None = None,
        every: int | None = None,
        background: bool = True,
    ) -> None:
        self._history = History(store_at(directory), as_rules(keep))
        self._state = state
        self._every = None if every is None else whole_number("every=", every, least=1)
        self._buffer = SnapshotBuffer() if background else None
        self._layouts: Layouts = {}
        self._background = Background()
        self._gradients = GradientWatch()
        self._extremes: Extremes = {}
        self._last_step = 0
        self._joined = False
        self._refusal: str | None = None
        self._closed = False
        for _, value in live.walk(self._entries()):
            if live.kind_of(value) == "optimizer":
                self._gradients.watch(value)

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
            source: "last", a step or a path. It must exist, and the run rewinds to it every time.
            initial: A checkpoint to start from while the run has none of its own. With it, `without` and `parts`
                apply to that checkpoint alone.
            without: Entries to leave alone.
            parts: For an entry, the name that it has in the file.
            strict: Whether anything that does not fit is an error. Otherwise what fits is restored, with a warning.
        """
        self._refuse_if_closed()
        self.wait()
        if not isinstance(parts, Mapping | None):
            raise UsageError(f'parts= maps entries to those of the file, as in {{"model": "ema"}}; got {parts!r:.80}.')
        without = as_names("without=", without)
        entries = self._entries()
        chosen = resuming.choose(
            self._history, source, initial, Request(entries, without, parts or {}, strict, self._gradients)
        )
        if chosen is None:
            self._continue_from(None, 0)
            return Resumed()
        self._refusal = f"the state is partly loaded, since resuming from {chosen.path} failed"
        chosen.restore.apply()
        self._refusal = None
        self._continue_from(chosen.manifest, chosen.step)
        log.info("Resumed step %d from %s", chosen.step, chosen.path)
        epoch = chosen.epoch if chosen.epoch is not None else _epoch_of_loader(entries) or 0
        metrics = dict(chosen.manifest.metrics) if chosen.manifest else {}
        return Resumed(chosen.step, epoch, metrics, chosen.restore.report, chosen.path)

    def save(self, step: int, *, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> None:
        """Return once the state is copied; the write goes on behind. A second save at a step replaces the first."""
        self._refuse_if_closed()
        step = whole_number("step", step, least=0)
        epoch = None if epoch is None else whole_number("epoch", epoch, least=0)
        numbers = as_numbers(metrics)
        started = time.perf_counter()
        self.wait()
        self._check_may_save(step)

        entries = self._entries()
        contents = Contents(capture(entries, self._gradients), self._layouts)
        copied = self._buffer is not None and self._buffer.take(contents.files)
        manifest = self._next_manifest(step, _epoch_of_loader(entries) if epoch is None else epoch, numbers)
        self._last_step = step
        if copied:
            blocked = time.perf_counter() - started
            self._background.start(lambda: self._write(contents, manifest, started, blocked), f"Saving step {step}")
        else:
            self._write(contents, manifest, started, None)

    def maybe_save(self, step: int, *, epoch: int | None = None, metrics: Mapping[str, Any] | None = None) -> bool:
        """Save if a multiple of `every` has been crossed since the last save, and say whether it did."""
        self._refuse_if_closed()
        self._background.raise_failure()
        if type(step) is not int or step < 0:
            step = whole_number("step", step, least=0)
        if step < self._last_step:
            self._refuse_going_back(step)
            self._last_step = max(step - 1, 0)  # the script counts afresh, after starting from another run
        if self._every is not None and step // self._every > self._last_step // self._every:
            self.save(step, epoch=epoch, metrics=metrics)
            return True
        if metrics:
            self._extremes = with_report(self._extremes, as_numbers(metrics), step, epoch)
        return False

    def wait(self) -> None:
        """Return when everything saved is durable. Raises what the write in the background hit."""
        self._background.wait()

    def close(self) -> None:
        """`wait`, and give back the memory of the snapshot. Nothing more is saved."""
        self._closed = True
        self._gradients.close()
        try:
            self.wait()
        finally:
            self._buffer = None

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # A failed write has been logged, and must not hide the error that is on its way out.
        leaving_cleanly = error is None or (isinstance(error, SystemExit) and not error.code)
        with suppress(*(() if leaving_cleanly else (TorchkeepError,))):
            self.close()

    def _write(self, contents: Contents, manifest: Manifest, started: float, blocked: float | None) -> None:
        history = self._history
        with history.adding(manifest.step) as folder:
            manifest = contents.write(history.store, folder, manifest)
            found = history.commit(folder, manifest)
            durable = time.perf_counter() - started
            log.info(
                "Saved %s (%.1f MB, blocked %.3f s, durable after %.3f s)",
                *(found.path, sum(manifest.files.values()) / 1e6, durable if blocked is None else blocked, durable),
            )
            history.prune()

    def _entries(self) -> dict[str, Any]:
        entries = live.entries_of(self._state)
        if RNG in entries:
            raise UsageError(f'The entry "{RNG}" is taken by the global random generators. Give yours another name.')
        for name, value in entries.items():
            live.refuse_unless_mutable(name, value)
        return {**entries, RNG: GlobalGenerators()}

    def _continue_from(self, manifest: Manifest | None, step: int) -> None:
        self._history.continue_from(manifest)
        self._extremes = self._history.parent.extremes if self._history.parent else {}
        self._last_step = step
        self._joined = True

    def _next_manifest(self, step: int, epoch: int | None, metrics: dict[str, float]) -> Manifest:
        self._extremes = with_report(self._extremes, metrics, step, epoch)
        earlier = self._history.parent
        if earlier is not None and earlier.step == step:
            metrics, epoch = {**earlier.metrics, **metrics}, earlier.epoch if epoch is None else epoch
        return self._history.next_manifest(step=step, epoch=epoch, metrics=metrics, extremes=self._extremes)

    def _check_may_save(self, step: int) -> None:
        directory = self._history.store.location()
        if self._refusal:
            raise UsageError(f"Cannot save to {directory}: {self._refusal}. Call resume() again, until it succeeds.")
        if not self._joined:
            listing = self._history.look()
            if listing.committed or listing.unreadable:
                raise UsageError(
                    f"{directory} already holds checkpoints. Call resume() to continue that run, "
                    "or give this run a new directory."
                )
            self._joined = True
        self._refuse_going_back(step)

    def _refuse_going_back(self, step: int) -> None:
        self.wait()
        earlier = self._history.parent
        if earlier is not None and step < earlier.step:
            raise UsageError(
                f"Cannot save step {step} to {self._history.store.location()}, "
                f"which is already at step {earlier.step}. Count on from resume().step, or go back with resume(step)."
            )

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise UsageError(f"The Checkpointer of {self._history.store.location()} is closed. Make a new one.")


def _epoch_of_loader(entries: Mapping[str, Any]) -> int | None:
    return next((value._completed() for value in entries.values() if isinstance(value, ResumableLoader)), None)
