"""How much memory this process's snapshot buffer may take.

A *pool* is memory that several processes draw on: that of the host, or what the limit of a Linux control group allows.
Each pool is divided equally among the ranks in it, and the smallest of this rank's shares counts.
"""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Training's own use of memory rises and falls, so the buffer never takes all that is left.
_SHARE_OF_MEMORY = 0.75

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Neighbours(NamedTuple):
    """The other ranks that draw on this process's pools."""

    by_pool: Mapping[str, int]
    """How many have said that they are in each pool."""
    presumed: int
    """How many more may be on this host. They were not asked, so they count in every pool."""


_neighbours = Neighbours({}, 0)


def share_with(neighbours: Neighbours) -> None:
    """Say who else needs the memory. That holds for every buffer of this process."""
    global _neighbours
    _neighbours = neighbours


def memory_for_buffer() -> float:
    """Return how many more bytes this rank's buffer may take."""
    shares = []
    for pool, left in memory_left_by_pool().items():
        ranks = 1 + _neighbours.by_pool.get(pool, 0) + _neighbours.presumed
        shares.append(left / ranks)
    return min(shares) * _SHARE_OF_MEMORY


def memory_left_by_pool() -> dict[str, int]:
    """Return the bytes that are left in each pool of this process. A pool has the same name for all that are in it."""
    host = host_pool()
    pools = {host: _memory_left_on_machine()}
    for cgroup_id, left in _memory_left_in_cgroups():
        pools[f"{host}/{cgroup_id}"] = left
    return pools


def host_pool() -> str:
    """Name the host's own pool. Containers on one host differ in their host names, but not in the id of its boot."""
    try:
        return _BOOT_ID.read_text().strip()
    except OSError:
        return socket.gethostname()


class _CgroupFiles(NamedTuple):
    """Where one version of Linux control groups reports memory."""

    mount: str
    limit: str
    usage: str
    file_cache: tuple[str, ...]
    """The statistics that count the file cache. It is part of the usage, but the kernel gives it back when needed."""


_CGROUP_V1 = _CgroupFiles(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_CGROUP_V2 = _CgroupFiles("", "memory.max", "memory.current", ("inactive_file", "active_file"))


def _memory_left_on_machine() -> int:
    with suppress(OSError, KeyError):
        return _read_statistics(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    # Without /proc there are only guesses: a third of all memory, or else a fixed amount.
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3
    return 4 << 30


def _memory_left_in_cgroups() -> Iterator[tuple[int, int]]:
    """Yield the id of each group that limits this process, and what is left under its limit."""
    try:
        memberships = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            files = _CGROUP_V2
        elif "memory" in controllers.split(","):
            files = _CGROUP_V1
        else:
            continue
        # A limit may be set on any ancestor, as SLURM does; a container sees its own group as the root.
        own_group = Path(group.lstrip("/"))
        for ancestor in (own_group, *own_group.parents):
            folder = _CGROUPS / files.mount / ancestor
            with suppress(OSError, ValueError):  # no such group here, or a limit of "max"
                left = int((folder / files.limit).read_text()) - int((folder / files.usage).read_text())
                statistics = _read_statistics(folder / "memory.stat")
                left += sum(statistics.get(name, 0) for name in files.file_cache)
                yield folder.stat().st_ino, left  # unlike its path, the inode is the same in every container


def _read_statistics(path: Path) -> dict[str, int]:
    """Read a file that has a name and a number on each line."""
    statistics = {}
    for line in path.read_text().splitlines():
        name, number, *_ = line.split()
        statistics[name] = int(number)
    return statistics
