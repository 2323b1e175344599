"""A Checkpointer's place among the ranks."""

import signal
from datetime import timedelta
from numbers import Real
from typing import Any

import torch

from torchkeep.distributed.communicator import Communicator, is_distributed, ranks_of
from torchkeep.distributed.sharing import Sharing
from torchkeep.distributed.votes import Votes
from torchkeep.errors import UsageError
from torchkeep.training.background import Background


class Crew:
    """The training thread and the writer talk at the same time, so each has a team of its own."""

    def __init__(self, collective: bool, group: Any, timeout: timedelta | float) -> None:
        if isinstance(timeout, Real) and not isinstance(timeout, bool) and 0 < float(timeout) < 1e9:
            timeout = timedelta(seconds=float(timeout))
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise UsageError(f"timeout= is a timedelta or a number of seconds, above zero; not {timeout!r:.40}.")
        self._collective, self._group, self.timeout = collective, group, timeout
        self._settled = False
        self._form()

    def gather_round(self) -> Communicator:
        """Call it first in each collective call. The process group may have been made after the Checkpointer."""
        if not self._settled:
            if self.team.size == 1:
                self._form()
            self.team.connect()
            self.writers.connect()
            self._settled = True
        return self.team

    def poll(self, background: Background, wants_to_save: bool) -> bool:
        """Whether any rank wants to save. Raises what the write in the background hit, on all at the same step."""
        if self.team.size == 1:
            background.raise_failure()
            return wants_to_save
        granted = self.votes.poll([background.failure is not None, wants_to_save])
        if granted and granted[0]:
            with self.team.together("waiting for a write"):
                background.wait()
        return granted is not None and granted[1] > 0

    def agree_on(self, step: int, signals: set[int]) -> set[int]:
        """Returns the signals that have reached any rank."""
        numbers = range(1, signal.NSIG) if self.team.size > 1 else ()
        highest, lowest, *flags = self.team.maximum("saving", [step, -step, *(n in signals for n in numbers)])
        if highest != -lowest:
            raise UsageError(f"The ranks are saving different steps, from {-lowest} to {highest}. Give all the same.")
        return {number for number, flag in zip(numbers, flags, strict=True) if flag}

    def close(self, *, failing: bool) -> None:
        if failing:
            self.votes.abandon()
        self.team.close()
        self.writers.close()

    def _form(self) -> None:
        members = ranks_of(self._group) if self._collective else []
        self.team, self.writers = Communicator(members, self.timeout), Communicator(members, self.timeout)
        # Ranks that resume on their own from what one of them saved must not all take its random state.
        self.rank = self.team.rank if self._collective or not is_distributed() else torch.distributed.get_rank()
        self.votes, self.sharing = Votes(self.team), Sharing(self.team)
