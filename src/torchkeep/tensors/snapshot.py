"""The one copy that training waits for: into a reused buffer, laid out as the finished files."""

import os
from collections.abc import Sequence
from math import prod

import torch

from torchkeep.storage import pages
from torchkeep.tensors import memory, raw
from torchkeep.tensors.layout import FileLayout
from torchkeep.tensors.writing import DataFile

# Training's own use of memory rises and falls, so the buffer never takes all that is left.
_SHARE_OF_MEMORY = 0.75


class SnapshotBuffer:
    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._touched = 0
        # For each file name, views that stay valid while the file keeps its layout and its place.
        self._views: dict[str, tuple[FileLayout, int, list[torch.Tensor]]] = {}

    def take(self, files: Sequence[DataFile]) -> bool:
        """Give each file its image, or return False if memory is too short."""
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
            if targets:
                torch._foreach_copy_(targets, sources)
        return True

    def release(self) -> None:
        self._memory, self._touched, self._views = memoryview(b""), 0, {}

    def _reserve(self, size: int) -> bool:
        if size <= self._touched:
            return True
        if size > len(self._memory):
            self.release()
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        if size - self._touched > memory.available() * _SHARE_OF_MEMORY / neighbours:
            self.release()
            return False
        if not self._memory:
            try:
                # Untouched pages are free, and spare a state that grows from faulting in a new buffer at each save.
                self._memory = pages.allocate(size + size // 4)
            except (OSError, MemoryError):
                return False
        self._touched = size
        return True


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
