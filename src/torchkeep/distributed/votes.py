"""Agreeing on what only one rank knows, such as a signal or its clock, without making any step wait."""

import time
from collections.abc import Callable

from torchkeep.distributed.communicator import Communicator

_SECONDS_APART = 0.5
_MOST_CALLS_APART = 32


class Votes:
    """Ranks count their calls, so they vote at the same ones. A vote is read when the next is cast."""

    def __init__(self, team: Communicator) -> None:
        self._team = team
        self._apart = self._left = 1
        self._cast = time.monotonic()
        self._open: Callable[[], list[int]] | None = None

    def poll(self, wishes: list[bool]) -> list[int] | None:
        """Each wish that any rank has, if this is a call at which there is one."""
        self._left -= 1
        if self._left > 0:
            return None
        now = time.monotonic()
        fitting = int(self._apart * _SECONDS_APART / max(now - self._cast, 1e-9))
        proposal = max(1, min(fitting, 2 * self._apart, _MOST_CALLS_APART))
        if self._open is not None:
            result, self._open = self._open, None
            shortest, *granted = result()
            self._apart = -shortest
            if any(granted):
                return granted
        self._open = self._team.start_maximum("calling maybe_save", [-proposal, *map(int, wishes)])
        self._left, self._cast = self._apart, now
        return None

    def abandon(self) -> None:
        """Leave without waiting for the open vote."""
        if self._open is not None:
            self._team.leak(self._open)

    def cancel(self) -> None:
        """A save answers the wishes of the open vote."""
        result, self._open = self._open, None
        if result is not None:
            result()
