"""Which accelerators this process uses, and how threads may touch them.

To touch a CUDA device is to open a context on it, which takes hundreds of megabytes from whoever trains there. A new
thread's current device is always the first, whichever the process uses.
"""

from collections.abc import Iterable

import torch

from torchkeep import torch_private
from torchkeep.tensors.raw import CPU

_SAFE_FOR_THREADS = frozenset({"cpu", "cuda"})  # MPS crashes when two threads copy to it, and others are untried


def accelerator() -> torch.device:
    """Return this process's kind of accelerator, or the CPU if it has none."""
    if not torch.accelerator.is_available():
        return CPU
    return torch.accelerator.current_accelerator() or CPU


def cuda_indexes_in_use() -> list[int]:
    """Return the CUDA devices that this process has touched, the current one first. With none, return that alone."""
    current = torch.cuda.current_device()
    touched = [index for index in range(torch.cuda.device_count()) if torch_private.has_cuda_context(index)]
    return sorted(touched, key=lambda index: index != current) or [current]


def main_device() -> torch.device:
    """Return the device that this process trains on, or the first of them."""
    if accelerator().type == "cuda" and torch.cuda.is_initialized():
        return torch.device("cuda", cuda_indexes_in_use()[0])
    return accelerator()


def name_to_store(device: torch.device, main: torch.device) -> str:
    """The main device is stored as its type alone, since another rank or machine may have it under another number."""
    if device.type == "cuda" and device != main:
        return str(device)
    return device.type


def from_stored_name(name: str) -> torch.device:
    """Return the device for a tensor that was saved from `name`, or the main one if this machine lacks that."""
    if name == "cpu":
        return CPU
    numbered = {f"cuda:{index}" for index in range(torch.cuda.device_count())}
    if name in numbered:
        return torch.device(name)
    return main_device()


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for all work that is queued on these devices.

    Streams belong to threads, so work on a device must be over before another thread touches its memory.
    """
    for device in set(devices) - {CPU}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the generic function also touches the thread's current device
        elif device.type == accelerator().type:
            torch.accelerator.synchronize(device)


def allow_several_threads(devices: Iterable[torch.device]) -> bool:
    """Return whether several threads may copy to and from these devices at once."""
    return all(device.type in _SAFE_FOR_THREADS for device in set(devices))
