"""The one copy that training waits for: into a reused buffer, laid out as the finished files."""

import ctypes
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import torch

from torchkeep.storage import exiting, pages
from torchkeep.tensors import memory, raw
from torchkeep.tensors.data_file import DataFile
from torchkeep.tensors.host_copy import Pin, copy_all
from torchkeep.tensors.layout import FileLayout

# Training's own use of memory rises and falls, so the buffer never takes all that is left.
_SHARE_OF_MEMORY = 0.75
_WORTH_PREPARING = 16 << 20
_TOUCHED_AT_ONCE = 8 << 20


class SnapshotBuffer:
    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._touched = 0
        self._pin: Pin | None = None
        self._toucher: threading.Thread | None = None
        self._resting = threading.Event()
        # For each file name, views that stay valid while the file keeps its layout and its place.
        self._views: dict[str, tuple[FileLayout, int, list[torch.Tensor]]] = {}

    def take(self, files: Sequence[DataFile]) -> bool:
        """Give each file its image, or return False if memory is too short."""
        self.rest()
        if not self._reserve(sum(pages.round_up(file.layout.size) for file in files)):
            return False
        targets: list[torch.Tensor] = []
        sources: list[torch.Tensor] = []
        start = 0
        earlier, self._views = self._views, {}
        with raw.untracked():
            # Large files first, so that a small one that changes size does not move them.
            for file in sorted(files, key=lambda file: -file.layout.size):
                layout = file.layout
                file.image = self._memory[start : start + layout.size]
                known = earlier.get(layout.name)
                if known is None or known[0] is not layout or known[1] != start:
                    known = layout, start, _prepare(layout, file.image)
                self._views[layout.name] = known
                targets += known[2]
                sources += [file.tensors[slot.spec.name] for slot in layout.slots]
                file.tensors = {}
                start += pages.round_up(layout.size)
            copy_all(targets, sources, pinned=self._pin_for(sources))
        return True

    def prepare(self, size: int) -> None:
        """Fault in memory for a state of about this size, behind training, so that the first save need not."""
        self.rest()
        # It is a guess, and training has yet to take its own memory, so it leaves plenty.
        if _WORTH_PREPARING <= size <= _share_of_memory() / 3 and size > self._touched and self._allocate(size):
            self._resting = threading.Event()
            self._toucher = threading.Thread(target=self._touch, args=(size,), name="torchkeep-buffer", daemon=True)
            with suppress(RuntimeError):
                exiting.start(self._toucher, self.rest)

    def rest(self) -> None:
        """Stop preparing."""
        self._resting.set()
        if self._toucher is not None and self._toucher.is_alive():
            self._toucher.join()

    def _touch(self, size: int) -> None:
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        while self._touched < size and not self._resting.is_set():
            count = min(_TOUCHED_AT_ONCE, size - self._touched)
            ctypes.memset(start + self._touched, 0, count)
            self._touched += count

    def _pin_for(self, sources: Sequence[torch.Tensor]) -> bool:
        if not torch.cuda.is_initialized() or not any(source.is_cuda for source in sources):
            return False
        if self._pin is None or len(self._pin.memory) < self._touched:
            self._pin = None  # ranges may not overlap
            # Pinning is slow, so a state that grows a little must not need it again.
            self._pin = Pin(self._memory[: pages.round_up(self._touched + self._touched // 32)])
        return self._pin.holds

    def release(self) -> None:
        self.rest()
        self._pin = None
        self._memory, self._touched, self._views = memoryview(b""), 0, {}

    def _reserve(self, size: int) -> bool:
        if size <= self._touched:
            return True
        if size > len(self._memory):
            self.release()
        if size - self._touched > _share_of_memory() or not self._allocate(size):
            self.release()
            return False
        self._touched = size
        return True

    def _allocate(self, size: int) -> bool:
        if size > len(self._memory):
            self.release()
            try:
                # Untouched pages are free, and spare a state that grows from faulting in a new buffer at each save.
                self._memory = pages.allocate(pages.round_up(size + size // 4))
            except (OSError, MemoryError):
                return False
        return True


def _share_of_memory() -> float:
    return memory.available() * _SHARE_OF_MEMORY / int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def _prepare(layout: FileLayout, image: memoryview) -> list[torch.Tensor]:
    image[: len(layout.header)] = layout.header
    typed: dict[torch.dtype, torch.Tensor] = {}
    views = []
    for (_, dtype, shape, _), start, _ in layout.slots:
        if dtype not in typed:
            typed[dtype] = raw.tensor_of(image[: len(image) - len(image) % dtype.itemsize], dtype)
        first = start // dtype.itemsize
        views.append(typed[dtype][first : first + prod(shape)].view(shape))
    return views
