"""The ranks that share a run, and how they agree on when to save without making any step wait."""

import signal
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from torchkeep.distributed.communicator import Communicator, is_distributed, ranks_of
from torchkeep.distributed.hosts import share_host_memory
from torchkeep.distributed.sharing import Sharing
from torchkeep.errors import UsageError

_SECONDS_BETWEEN_VOTES = 0.5
_MOST_CALLS_BETWEEN_VOTES = 32


class Vote(NamedTuple):
    """What only one rank may know. As the result of a vote, each field is true if it was on any rank."""

    write_failed: bool = False
    wants_to_save: bool = False


_NOTHING_TO_DO = Vote()


class Ranks:
    """This process's place among the ranks. One process is the only rank, and needs no process group.

    Attributes:
        communicator: For the training thread.
        writer_communicator: For the thread that writes, which talks at the same time.
        rank: Whose per-rank values this process takes from a checkpoint.
        sharing: Decides which rank writes a tensor that several hold.
    """

    def __init__(self, collective: bool, group: Any, timeout: timedelta) -> None:
        self._collective, self._group, self._timeout = collective, group, timeout
        self._is_connected = False
        self._find_members()
        share_host_memory(Communicator())  # a buffer is prepared before the other ranks can be asked
        self._calls_between_votes = self._calls_until_vote = 1
        self._voted_at = time.monotonic()
        self._open_vote: Callable[[], list[int]] | None = None

    def connect(self) -> Communicator:
        """Call this first in each collective call. The process group may have been made after this object."""
        if not self._is_connected:
            if self.communicator.size == 1:
                self._find_members()
            self.communicator.connect()
            self.writer_communicator.connect()
            share_host_memory(self.communicator)
            self._is_connected = True
        return self.communicator

    def vote(self, *, write_failed: bool, wants_to_save: bool) -> Vote:
        """Tell the other ranks, and learn what they said, without waiting for them.

        The ranks count their calls, so all vote at the same ones, about half a second apart. A vote's result is read
        when the next is cast, and so all ranks get it at the same call.
        """
        if self.communicator.size == 1:
            return Vote(write_failed, wants_to_save) if write_failed or wants_to_save else _NOTHING_TO_DO
        self._calls_until_vote -= 1
        if self._calls_until_vote > 0:
            return _NOTHING_TO_DO
        now = time.monotonic()
        calls_that_fit = int(self._calls_between_votes * _SECONDS_BETWEEN_VOTES / max(now - self._voted_at, 1e-9))
        proposed_calls = max(1, min(calls_that_fit, 2 * self._calls_between_votes, _MOST_CALLS_BETWEEN_VOTES))
        if self._open_vote is not None:
            read_result, self._open_vote = self._open_vote, None
            negated_calls, any_failed, any_wants = read_result()
            self._calls_between_votes = -negated_calls
            if any_failed or any_wants:
                return Vote(bool(any_failed), bool(any_wants))
        # The maximum of the negated proposals gives the smallest.
        ballot = [-proposed_calls, int(write_failed), int(wants_to_save)]
        self._open_vote = self.communicator.start_maximum("calling maybe_save", ballot)
        self._calls_until_vote, self._voted_at = self._calls_between_votes, now
        return _NOTHING_TO_DO

    def drop_open_vote(self) -> None:
        """Call this at a save, which answers whatever the open vote asked for."""
        read_result, self._open_vote = self._open_vote, None
        if read_result is not None:
            read_result()

    def agree_on_save(self, step: int, signals: set[int]) -> set[int]:
        """Check that all ranks are saving the same step. Returns the signals that have reached any of them."""
        if self.communicator.size == 1:
            return signals  # not a copy: alone, a process can answer one that comes during the save, too
        numbers = range(1, signal.NSIG)
        received = [number in signals for number in numbers]
        highest, negated_lowest, *anywhere = self.communicator.maximum("saving", [step, -step, *received])
        if highest != -negated_lowest:
            raise UsageError(
                f"The ranks are saving different steps, from {-negated_lowest} to {highest}. Give all the same."
            )
        return {number for number, was_received in zip(numbers, anywhere, strict=True) if was_received}

    def close(self, *, failing: bool) -> None:
        """A rank that is `failing` leaves without waiting for the open vote, which the others may never cast."""
        if failing and self._open_vote is not None:
            self.communicator.leak(self._open_vote)
        self.communicator.close()
        self.writer_communicator.close()

    def _find_members(self) -> None:
        members = ranks_of(self._group) if self._collective else []
        self.communicator = Communicator(members, self._timeout)
        self.writer_communicator = Communicator(members, self._timeout)
        self.sharing = Sharing(self.communicator)
        self.rank = self.communicator.rank
        if not self._collective and is_distributed():
            # Ranks that resume on their own from what one of them saved must not all take its random state.
            self.rank = torch.distributed.get_rank()
