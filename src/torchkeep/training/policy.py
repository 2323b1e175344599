"""Whether a save is due."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from torchkeep.catalog.retention import Every, Rule
from torchkeep.training.metrics import BestTracker
from torchkeep.training.signals import SignalRequests


@dataclass(frozen=True)
class FrameworkLoop:
    """Says that a framework runs the loop, so the script has no place in which to call `save` itself.

    A save is then also due wherever an `Every` rule wants one and, if `every` is not given, after some epochs.
    """

    every_n_epochs: int = 1
    checked_metrics: tuple[str, ...] = ()
    """The metrics whose spelling the framework checks, so that a long wait for one is no reason to warn."""
    before_save: Callable[[], None] | None = None
    """Called on every rank as a save begins. All of them have returned from it before any state is read."""


class SavePolicy:
    """The three reasons to save. They are asked separately because the ranks learn of each in another way.

    - The count of steps or epochs is the same on every rank.
    - The clock and the signals are each rank's own, so the ranks have to vote.
    - Whether metrics are among the best is for rank 0 to say.
    """

    def __init__(
        self,
        every: int | timedelta | None,
        rules: Sequence[Rule] | None,
        framework: FrameworkLoop | None,
        signals: SignalRequests,
        best: BestTracker,
    ) -> None:
        self._signals, self._best = signals, best
        self._seconds = every.total_seconds() if isinstance(every, timedelta) else None
        self._step_periods = [every] if isinstance(every, int) else []
        self._epoch_period = None
        if framework is not None:
            self._step_periods += [rule.steps for rule in rules or () if isinstance(rule, Every)]
            if every is None:
                self._epoch_period = framework.every_n_epochs
        self.count_from(0)

    def count_from(self, step: int) -> None:
        """Count steps and time from here: from a save, or from where the run resumed."""
        self.counted_from, self._timed_from = step, time.monotonic()

    def is_due_at_step(self, step: int) -> bool:
        """Whether a multiple of a period has been reached. A script need not report every step."""
        for period in self._step_periods:  # noqa: SIM110  It runs at every step, and `any` takes several times longer.
            if step // period > self.counted_from // period:
                return True
        return False

    def is_due_after_epoch(self, step: int, epochs_completed: int) -> bool:
        if self._epoch_period is not None and epochs_completed % self._epoch_period == 0:
            return True
        return self.is_due_at_step(step)

    def is_due_on_this_rank(self) -> bool:
        """Whether a signal has come, or the time is up."""
        if self._signals.received:
            return True
        return self._seconds is not None and time.monotonic() - self._timed_from >= self._seconds

    def is_due_for(self, metrics: dict[str, float], step: int) -> bool:
        """Whether a `Best` rule would keep a checkpoint with these metrics."""
        return self._best.would_keep(metrics, step)
