"""Copying many tensors to host memory as fast as each kind of device allows."""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from torchkeep.storage.parallel import run_all
from torchkeep.tensors import raw

_LARGE = 1 << 20
_SLICE = 64 << 20
_MOST_THREADS = 8


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], *, pinned: bool) -> None:
    """`targets` are plain memory, which is `pinned` for CUDA or not."""
    moves = []
    queued: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
    others: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
    for target, source in zip(targets, sources, strict=True):
        if (size := target.nbytes) >= _LARGE and raw.is_plain_memory(source):
            # The C library writes large blocks past the cache, which torch's kernel does not.
            to, of = target.data_ptr(), source.data_ptr()
            moves += [
                partial(ctypes.memmove, to + at, of + at, min(_SLICE, size - at)) for at in range(0, size, _SLICE)
            ]
        else:
            pair = queued if pinned and source.is_cuda else others
            pair[0].append(target)
            pair[1].append(source)
    # Another stream may still be updating the state, or copying into a part of it on the host.
    devices = {source.device for source in (*queued[1], *others[1]) if not source.is_cpu}
    raw.synchronize(devices)
    try:
        if queued[0]:
            torch._foreach_copy_(*queued, non_blocking=True)
        if others[0]:
            torch._foreach_copy_(*others)
        run_all(moves, min(torch.get_num_threads(), _MOST_THREADS))
    finally:
        raw.synchronize(devices)


class Pin:
    """While it lives, CUDA copies straight into this memory, and without waiting."""

    def __init__(self, memory: memoryview) -> None:
        self.memory, self._runtime = memory, torch.cuda.cudart()
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.holds = int(self._runtime.cudaHostRegister(self._address, len(memory), 1)) == 0  # 1: for every device
        if not self.holds:
            with suppress(RuntimeError):  # CUDA keeps the error for the next kernel, which must not be training's
                torch.ones(1, device="cuda")

    def __del__(self) -> None:
        if getattr(self, "holds", False):
            self._runtime.cudaHostUnregister(self._address)
