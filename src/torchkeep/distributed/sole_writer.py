"""Keeps two ranks of one host from each saving alone to the same path, where each would delete the other's files."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from torchkeep import torch_private
from torchkeep.distributed.communicator import ranks_of
from torchkeep.errors import UsageError


@contextmanager
def sole_writer(location: str) -> Iterator[None]:
    """Refuse if another rank is in such a block for this location. On another host, it may be another disk."""
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun keeps the count of a writer that was killed
    key = f"torchkeep/writing/{restart}/{socket.gethostname()}/{location}"
    try:
        if _count_writers(key, 1) > 1:
            raise UsageError(
                f"Another rank is saving to {location}. Each rank has the whole of this state, so they do not save it "
                "together. Call save on one rank, as in `if rank == 0:`, or give each a path of its own."
            )
        yield
    finally:
        _count_writers(key, -1)


def _count_writers(key: str, change: int) -> int:
    if len(ranks_of()) < 2:
        return 1
    try:
        return torch_private.default_store().add(key, change)
    except dist.DistError:  # the rank that kept the store has finished, which is no reason not to save
        return 1
