"""Makes the one copy that training waits for: all tensors go into a reused buffer, laid out as the finished files."""

import ctypes
import os
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from torchkeep import torch_private
from torchkeep.errors import warn
from torchkeep.manifest import filenames
from torchkeep.storage import pages, threads
from torchkeep.tensors import devices, late_copy, raw
from torchkeep.tensors.boxes import Shape
from torchkeep.tensors.data_file import DataFile, FileLayout
from torchkeep.tensors.late_copy import LateCopy, TensorCopy
from torchkeep.tensors.memory_budget import memory_for_buffer

_SMALLEST_TO_PREPARE = 16 << 20
_TOUCHED_AT_ONCE = 8 << 20

_LARGE_TENSOR = 1 << 20
"""From this size on, a tensor is worth the Python that a copy of its own takes."""
_CUDA_HOST_REGISTER_PORTABLE = 1  # pinned for every device


class _FileViews(NamedTuple):
    """A view of the buffer for each tensor of a file. They stay valid while the file keeps its layout and its start."""

    layout: FileLayout
    start: int
    tensors: list[torch.Tensor]


class SnapshotBuffer:
    """Host memory that holds a copy of the state while it is being written.

    The first write to each page is slow, because the system has to fault it in. So the buffer is kept from one save to
    the next, and `prepare` touches its pages ahead of the first.
    """

    def __init__(self) -> None:
        self._memory = memoryview(b"")
        self._touched = 0  # how many of its first bytes are faulted in
        self._pinned: _PinnedMemory | None = None
        self._to_touch = 0  # how many `prepare` wants faulted in
        self._touching = threading.Lock()  # unlike `Thread.join`, a wait for this can be repeated after a Ctrl-C
        self._views: dict[str, _FileViews] = {}  # by file name
        self.late_copy: LateCopy | None = None
        """What the last `take` has left to copy, if anything."""
        self._changed_early: set[str] = set()

    def take(self, files: Sequence[DataFile], steady: Collection[int] = ()) -> bool:
        """Copy the files' tensors into the buffer and give each file its image. Return False if memory is too short.

        No work may be queued on their devices. `steady` has the addresses of the tensors that may be copied late,
        because only an optimizer's step is expected to change them.
        """
        self.stop_preparing()
        self.settle()
        if not self._reserve(sum(pages.round_up(file.layout.size) for file in files)):
            return False
        targets: list[torch.Tensor] = []
        sources: list[torch.Tensor] = []
        paths: dict[int, str] = {}  # of the large tensors, by their place in those two lists
        start = 0
        earlier_views, self._views = self._views, {}
        with raw.untracked():
            # Large files go first, so that a small one that changes size does not move them.
            for file in sorted(files, key=lambda file: -file.layout.size):
                layout = file.layout
                file.image = self._memory[start : start + layout.size]
                views = earlier_views.get(layout.name)
                if views is None or views.layout is not layout or views.start != start:
                    file.image[: len(layout.header)] = layout.header
                    views = _FileViews(layout, start, _views_of_slots(layout, file.image))
                self._views[layout.name] = views
                if steady:
                    for position, slot in enumerate(layout.slots, len(targets)):
                        if slot.size >= _LARGE_TENSOR:
                            paths[position] = f"{layout.name.removesuffix(filenames.DATA)}.{slot.spec.name}"
                targets += views.tensors
                sources += [file.tensors[slot.spec.name] for slot in layout.slots]
                file.tensors = {}
                start += pages.round_up(layout.size)
            pinned = self._pin_for(sources)
            large = {at: TensorCopy(path, targets[at], sources[at]) for at, path in paths.items()}
            late = self._those_that_can_wait(large, steady, pinned)
            if late:
                targets = [target for position, target in enumerate(targets) if position not in late]
                sources = [source for position, source in enumerate(sources) if position not in late]
            _copy_to_host(targets, sources, pinned=pinned)
            if late:
                self.late_copy = LateCopy(list(late.values()), self._changed_early)
        return True

    def settle(self) -> None:
        """Finish the late copy, if there is one. See `LateCopy.settle`."""
        if self.late_copy is not None:
            self.late_copy.settle()
            self.late_copy = None

    def prepare(self, size: int) -> None:
        """Fault in memory for a state of about this size in the background, so that the first save need not."""
        self.stop_preparing()
        # The size is a guess, and training has yet to take its own memory, so this leaves plenty.
        is_worth_it = _SMALLEST_TO_PREPARE <= size <= memory_for_buffer() / 3 and size > self._touched
        if not is_worth_it or not self._allocate(size):
            return
        self._to_touch = size
        thread = threading.Thread(target=self._touch, name="torchkeep-buffer", daemon=True)
        with suppress(RuntimeError):  # no thread can be started, so the first save faults the memory in
            threads.start_daemon(thread, self.stop_preparing)

    def stop_preparing(self) -> None:
        """Stop what `prepare` started, and wait until it has stopped."""
        self._to_touch = 0
        with self._touching:
            pass

    def release(self) -> None:
        """Give the memory back."""
        self.stop_preparing()
        self.settle()
        self._pinned = None
        self._memory = memoryview(b"")
        self._touched = 0
        self._views = {}

    def _touch(self) -> None:
        with self._touching:
            while (left := self._to_touch - self._touched) > 0:
                count = min(_TOUCHED_AT_ONCE, left)
                ctypes.memset(_address_of(self._memory) + self._touched, 0, count)
                self._touched += count

    def _those_that_can_wait(
        self, copies: dict[int, TensorCopy], steady: Collection[int], pinned: bool
    ) -> dict[int, TensorCopy]:
        gpu_can_wait = bool(copies) and pinned and late_copy.gpu_can_wait()
        return {
            position: copy
            for position, copy in copies.items()
            if copy.path not in self._changed_early
            and copy.source.data_ptr() in steady
            and (gpu_can_wait or not copy.source.is_cuda)
            and late_copy.can_wait(copy.source)
        }

    def _pin_for(self, sources: Sequence[torch.Tensor]) -> bool:
        """Pin the buffer if any source is on a CUDA device, and return whether it is pinned for them."""
        if not torch.cuda.is_initialized():
            return False
        device = next((source.device for source in sources if source.is_cuda), None)
        if device is None:
            return False
        if self._pinned is None or len(self._pinned.memory) < self._touched:
            self._pinned = None  # this unpins the old range first: CUDA refuses ranges that overlap
            # Pinning is slow, so a little more is pinned than is needed, for a state that grows.
            self._pinned = _PinnedMemory(self._memory[: pages.round_up(self._touched + self._touched // 32)], device)
            if not self._pinned.succeeded:
                warn(
                    f"CUDA refused to pin {len(self._pinned.memory) / 1e6:,.0f} MB of memory, so saves block training "
                    "for longer. Free some memory, or raise the limit that `ulimit -l` shows."
                )
        return self._pinned.succeeded

    def _reserve(self, size: int) -> bool:
        """Make room for `size` bytes. If memory is too short, release the buffer and return False."""
        if size <= self._touched:
            return True
        if size > len(self._memory):
            self.release()  # first, so that its memory counts as available
        if size - self._touched > memory_for_buffer() or not self._allocate(size):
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


def _views_of_slots(layout: FileLayout, image: memoryview) -> list[torch.Tensor]:
    # Viewing one tensor for each dtype is cheaper than making a tensor from bytes for each slot.
    image_as: dict[torch.dtype, torch.Tensor] = {}
    views = []
    for spec, start, _ in layout.slots:
        dtype, shape = spec.dtype, spec.shape
        if dtype not in image_as:
            whole_elements = image[: len(image) - len(image) % dtype.itemsize]
            image_as[dtype] = raw.tensor_of(whole_elements, dtype)
        views.append(image_as[dtype].as_strided(shape, _row_major_strides(shape), start // dtype.itemsize))
    return views


@lru_cache(maxsize=1024)
def _row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


def _copy_to_host(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], *, pinned: bool) -> None:
    """Copy each source to its target, which is plain memory, in the fastest way that the source's device allows."""
    large = []
    queued_targets, queued_sources = [], []
    other_targets, other_sources = [], []
    for target, source in zip(targets, sources, strict=True):
        if target.nbytes >= _LARGE_TENSOR and raw.is_plain_memory(source):
            large.append((target, source))
        elif pinned and source.is_cuda:
            queued_targets.append(target)
            queued_sources.append(source)
        else:
            other_targets.append(target)
            other_sources.append(source)
    try:
        if queued_targets:
            torch_private.copy_each(queued_targets, queued_sources, non_blocking=True)
        if other_targets:
            torch_private.copy_each(other_targets, other_sources)
        raw.run_memmoves(raw.memmove_jobs(large))
    finally:
        devices.synchronize(source.device for source in queued_sources)


class _PinnedMemory:
    """Pins memory for as long as this object lives, so that CUDA copies straight into it, and without waiting."""

    succeeded = False

    def __init__(self, memory: memoryview, device: torch.device) -> None:
        """`device` is any that is in use. CUDA needs one, and would otherwise open a context on the thread's own."""
        self.memory, self._device = memory, device
        self._runtime = torch.cuda.cudart()
        self._address = _address_of(memory)
        self._process = os.getpid()
        with torch.cuda.device(device):
            error = self._runtime.cudaHostRegister(self._address, len(memory), _CUDA_HOST_REGISTER_PORTABLE)
        self.succeeded = int(error) == 0
        if not self.succeeded:
            # CUDA reports the error again at the next kernel, which must not be one of training's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)

    def __del__(self) -> None:
        if self.succeeded and self._process == os.getpid() and not sys.is_finalizing():
            with torch.cuda.device(self._device):
                self._runtime.cudaHostUnregister(self._address)


def _address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
