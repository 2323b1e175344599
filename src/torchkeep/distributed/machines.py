"""Finds out which ranks are on one machine, and chooses the machines that hold the copies of a rank's files."""

import os
import secrets
import socket
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress

from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import StorageError
from torchkeep.storage.store import Store
from torchkeep.tensors import memory_budget

_MARK = ".machine-"


class Machines:
    """The ranks of a job, grouped by machine. A machine is known by its position, and rank 0's is the first.

    Args:
        keys: For each rank, a value that only the ranks of its machine have.
        hosts: For each rank, a name for the computer that it runs on. Several machines may be disks of one computer.
    """

    def __init__(self, keys: Sequence[Hashable], hosts: Sequence[str], rank: int) -> None:
        groups: dict[Hashable, list[int]] = {}
        for other, key in enumerate(keys):
            groups.setdefault(key, []).append(other)
        self.ranks = list(groups.values())
        self.count = len(self.ranks)
        self.first_ranks = [ranks[0] for ranks in self.ranks]
        self._hosts = [hosts[first] for first in self.first_ranks]
        self._by_rank = {other: machine for machine, ranks in enumerate(self.ranks) for other in ranks}
        self._rank = rank
        self.own = self._by_rank[rank]
        self.is_first_rank = rank == self.first_ranks[self.own]

    def home_of(self, writer: int | None) -> int:
        """The machine of the rank that wrote a file. That job may have had more ranks, or only one."""
        return self._by_rank[(writer or 0) % len(self._by_rank)]

    def rank_for(self, machine: int, writer: int | None) -> int:
        """The rank that handles a writer's files on a machine, so that all of its ranks share the work."""
        ranks = self.ranks[machine]
        return ranks[(writer or 0) % len(ranks)]

    def handles(self, writer: int | None) -> bool:
        return self.rank_for(self.own, writer) == self._rank

    def further_holders(self, writer: int | None, holders: Collection[int], wanted: int) -> list[int]:
        """The machines to add to make `wanted` holders: the writer's and the next, on other hosts if possible."""
        chosen: list[int] = []
        home = self.home_of(writer)
        while len(holders) + len(chosen) < min(wanted, self.count):
            taken = {*holders, *chosen}
            hosts_taken = {self._hosts[machine] for machine in taken}
            free = [machine for machine in (*range(home, self.count), *range(home)) if machine not in taken]
            chosen.append(next((machine for machine in free if self._hosts[machine] not in hosts_taken), free[0]))
        return chosen


def machines_by_host(communicator: Communicator) -> Machines:
    """For a directory that all ranks share. Each agent of torchrun counts as a machine."""
    own = f"{memory_budget.host_pool()} {socket.gethostname()} {os.environ.get('GROUP_RANK')}"
    keys = communicator.gather_to_all(own)
    return Machines(keys, keys, communicator.rank)


def machines_by_directory(communicator: Communicator, directory: Store) -> Machines:
    """Ranks that see each other's files are one machine. Neither a path nor a device number can tell that."""
    prefix = f"{_MARK}{communicator.broadcast(secrets.token_hex(8))}-"
    own_mark = f"{prefix}{communicator.rank}"
    try:
        with communicator.together("finding the machines"):
            directory.make_folder()
            directory.touch(own_mark)
        with communicator.together("finding the machines"):
            marks = [name for name in directory.names() if name.startswith(_MARK)]
        seen = sorted(int(name.removeprefix(prefix)) for name in marks if name.startswith(prefix))
        answers = communicator.gather_to_all((min(seen, default=communicator.rank), memory_budget.host_pool()))
    finally:
        with suppress(StorageError):
            directory.delete(own_mark)

    machines = Machines([first for first, _ in answers], [host for _, host in answers], communicator.rank)
    with communicator.together("finding the machines"):
        if seen != machines.ranks[machines.own]:
            raise StorageError(
                f"The ranks that share {directory.location()} do not all see each other's files there. Give each "
                "machine a disk of its own, or leave replicas= out for a directory that all of them share."
            )
        if machines.is_first_rank:
            for name in marks:  # a job that was killed at this point has left its own
                directory.delete(name)
    return machines
