"""When `maybe_save` is due."""

import time
from datetime import timedelta
from numbers import Integral

from torchkeep.errors import UsageError


class Cadence:
    def __init__(self, every: int | timedelta | None) -> None:
        self.steps, self.seconds = 0, 0.0
        if isinstance(every, timedelta) and every > timedelta(0):
            self.seconds = every.total_seconds()
        elif isinstance(every, Integral) and not isinstance(every, bool) and int(every) > 0:
            self.steps = int(every)
        elif every is not None:
            raise UsageError(
                f"every= is a whole number of steps or a timedelta, above zero, as in timedelta(minutes=10); "
                f"not {every!r:.40}."
            )
        self.restart(0)

    def restart(self, step: int) -> None:
        self.step, self._time = step, time.monotonic()

    def steps_are_up(self, step: int) -> bool:
        return self.steps > 0 and step // self.steps > self.step // self.steps

    def time_is_up(self) -> bool:
        return self.seconds > 0 and time.monotonic() - self._time >= self.seconds
