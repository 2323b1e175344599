"""How much more memory this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# The mount, the limit, the usage, and the file cache in that usage, which the kernel gives back under pressure.
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = ("", "memory.max", "memory.current", ("inactive_file", "active_file"))


def available() -> int:
    """The least that the machine, or any control group around this process, has left."""
    return min([_left_on_machine(), *_left_in_cgroups()])


def _left_on_machine() -> int:
    with suppress(OSError, KeyError):
        return _numbers(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3
    return 4 << 30


def _left_in_cgroups() -> Iterator[int]:
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cache = _V1 if controllers else _V2
        # A limit may be set on any ancestor, as SLURM does; a container sees its own group as the root.
        own = Path(group.lstrip("/"))
        for folder in (_CGROUPS / mount / step for step in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such group here, or a limit of "max"
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                statistics = _numbers(folder / "memory.stat")
                yield left + sum(statistics.get(name, 0) for name in cache)


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
