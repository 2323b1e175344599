"""What the figures were measured on."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import disk


def hardware(directory):
    models = [line.partition(":")[2].strip() for line in _lines("/proc/cpuinfo") if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "torch_threads": torch.get_num_threads(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "system": f"{platform.system()} {platform.machine()}",
        "file_system": _file_system(directory.resolve()),
        "direct_io": disk.takes_direct_io(directory),
    }


def versions():
    packages = {name: version(name) for name in ("torchkeep", "torch", "numpy", "xxhash")}
    return {"python": platform.python_version(), **packages}


def _file_system(directory):
    mounts = {Path(fields[1]): fields[2] for fields in map(str.split, _lines("/proc/mounts"))}
    return next((mounts[path] for path in (directory, *directory.parents) if path in mounts), "unknown")


def _lines(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []
