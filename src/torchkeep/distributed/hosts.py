"""Finds out which ranks share this host, so that their snapshot buffers together fit into its memory."""

import math
import os
import re
from collections import Counter
from typing import NamedTuple

from torchkeep.distributed.communicator import Communicator, ranks_of
from torchkeep.tensors import memory_budget

# For each launcher: the variables with the number of processes that it started on this host, and on all hosts.
# torchrun comes first, because the others may have started torchrun.
_LAUNCHER_VARIABLES = (
    ("LOCAL_WORLD_SIZE", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),
)


class _Launched(NamedTuple):
    on_this_host: int
    in_all: int | None


# For each size of job that this process has been part of: the most ranks that were ever asked.
_most_asked: Counter[int] = Counter()


def share_host_memory(communicator: Communicator) -> None:
    """Ask the communicator's ranks where they are, and set this rank's share of memory. All of them must call it.

    The job may have more ranks: with `group=` or `collective=False`, or before there is a process group. The launcher
    then says how many are here. If it does not, the most that could be here are presumed to be.
    """
    own_pools, host = list(memory_budget.memory_left_by_pool()), memory_budget.host_pool()
    answers = communicator.gather((host, own_pools))
    hosts_seen, ranks_by_pool = communicator.broadcast(
        (len({host for host, _ in answers}), Counter(pool for _, pools in answers for pool in pools))
    )

    job_size = len(ranks_of()) or _number_in("WORLD_SIZE") or 1
    if communicator.size < _most_asked[job_size]:
        return  # another session of this process has already learnt more
    _most_asked[job_size] = communicator.size

    launched = _launched()
    if launched is not None:
        # Each process of the launcher's may have started several ranks, as with `mp.spawn` under srun.
        ranks_for_each = math.ceil(job_size / (launched.in_all or job_size))
        presumed = max(launched.on_this_host * ranks_for_each - ranks_by_pool[host], 0)
    elif communicator.size < job_size:
        presumed = max(math.ceil(job_size / hosts_seen) - ranks_by_pool[host], 0)
    else:
        presumed = 0
    others_by_pool = {pool: ranks_by_pool[pool] - 1 for pool in own_pools}
    memory_budget.share_with(memory_budget.Neighbours(others_by_pool, presumed))


def _launched() -> _Launched | None:
    """Return what the launcher says that it started. Lightning's launcher and `mp.spawn` say nothing."""
    for here, in_all in _LAUNCHER_VARIABLES:
        on_this_host = _number_in(here)
        if on_this_host:
            return _Launched(on_this_host, _number_in(in_all))
    # srun lists the tasks on every node. "2(x3),1" means two on each of three nodes, and one on the fourth.
    tasks_by_node = []
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        tasks_by_node += [int(tasks)] * int(repeats or 1)
    node = _number_in("SLURM_NODEID")
    if node is not None and node < len(tasks_by_node):
        return _Launched(tasks_by_node[node], sum(tasks_by_node))
    return None


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text.isdecimal():
        return int(text)
    return None
