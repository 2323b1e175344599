"""Hashing and writing data files, from a snapshot or straight from live tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch

from torchkeep.manifest.hashing import digest
from torchkeep.manifest.index import BLOCK
from torchkeep.storage import pages
from torchkeep.storage.parallel import Job
from torchkeep.storage.store import Store
from torchkeep.tensors import raw
from torchkeep.tensors.boxes import split
from torchkeep.tensors.layout import FileLayout, Slot

# The bits of +infinity. With the sign left aside, only infinity and NaN are as large.
_INFINITY = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0_0000_0000_0000,
}


@dataclass
class DataFile:
    """A file on its way to storage. Its `hashes` and `finite` are known once its jobs have run."""

    layout: FileLayout
    tensors: Mapping[str, torch.Tensor]
    image: memoryview | None = None
    """The finished file, if a snapshot was taken."""
    hashes: dict[str, str] = field(default_factory=dict)
    finite: bool = True

    def jobs(self, store: Store, path: str) -> list[Job]:
        image = self.image
        if image is None:
            return [lambda: self._stream(store, path)]
        return [lambda: _write(store, path, image), lambda: self._examine_image(image)]

    def _examine_image(self, image: memoryview) -> None:
        for (is_small, watched, dtype), alike in groupby(self.layout.slots, _kind_of):
            slots = list(alike)
            if is_small:  # neighbours are screened together, since a call costs more than their bytes do
                run = image[slots[0].start : slots[-1].start + slots[-1].size]
                self.finite = self.finite and (not watched or _is_finite(run, dtype))
                self.hashes |= {spec.name: digest(image[start : start + size]) for spec, start, size in slots}
                continue
            for slot in slots:
                data = image[slot.start : slot.start + slot.size]
                blocks = (data[start : start + BLOCK] for start in range(0, slot.size, BLOCK))
                self.hashes[slot.spec.name] = "".join([self._examine(slot, block) for block in blocks])

    def _stream(self, store: Store, path: str) -> None:
        with store.create(path) as writer, raw.untracked():
            writer.write(memoryview(self.layout.header))
            scratch = pages.allocate(BLOCK)
            for slot in self.layout.slots:
                hashes = []
                for block in blocks_of(self.tensors[slot.spec.name], scratch):
                    hashes.append(self._examine(slot, block))
                    writer.write(block)
                self.hashes[slot.spec.name] = "".join(hashes)

    def _examine(self, slot: Slot, block: memoryview) -> str:
        if slot.spec.watched and self.finite:
            self.finite = _is_finite(block, slot.spec.dtype)
        return digest(block)


def _kind_of(slot: Slot) -> tuple[bool, bool, torch.dtype]:
    return 0 < slot.size < 1 << 16, slot.spec.watched, slot.spec.dtype


def blocks_of(tensor: torch.Tensor, scratch: memoryview) -> Iterator[memoryview]:
    """A tensor's bytes in row-major order, whatever its device and strides. Each block lasts until the next."""
    size = tensor.nbytes
    in_place = raw.bytes_of(tensor) if raw.is_plain_memory(tensor) else None
    for start in range(0, size, len(scratch)):
        if in_place is not None:
            yield in_place[start : start + len(scratch)]
            continue
        block = scratch[: size - start]
        flat = raw.tensor_of(block, tensor.dtype)
        for box, view in split(flat, tuple(tensor.shape), start // tensor.itemsize):
            view.copy_(box.of(tensor))
        yield block


def _write(store: Store, path: str, image: memoryview) -> None:
    with store.create(path) as writer:
        writer.write(image)


def _is_finite(block: memoryview, dtype: torch.dtype) -> bool:
    """NumPy rather than torch, which would start a second team of threads to compete with training."""
    infinity = _INFINITY.get(dtype)
    if infinity is None:
        return True
    sign = 1 << (8 * dtype.itemsize - 1)
    largest_positive = int(np.frombuffer(block, f"i{dtype.itemsize}").max())
    largest_negative = int(np.frombuffer(block, f"u{dtype.itemsize}").max())
    return largest_positive < infinity and largest_negative < sign | infinity
