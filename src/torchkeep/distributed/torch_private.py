"""Holds every use of torch's private parts that talking between ranks needs. Tested with torch 2.6 to 2.14."""

from typing import Any

import torch
import torch.distributed as dist


def default_store() -> Any:
    """Return the key-value store through which the ranks of the default process group found each other."""
    return dist.distributed_c10d._get_default_store()


def prefixed_store(prefix: str, store: Any) -> Any:
    """Return a view of a key-value store in which every key has this prefix."""
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def gather_options(root: int) -> Any:
    """Return the options with which a process group's own `gather` delivers to the rank `root`."""
    options = torch._C._distributed_c10d.GatherOptions()
    options.rootRank = root
    return options
