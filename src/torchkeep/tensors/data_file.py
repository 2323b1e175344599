"""Hashes and writes data files, from a snapshot or straight from the live tensors."""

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
_SMALL_TENSOR = 64 << 10


@dataclass
class DataFile:
    """A file on its way to storage. Its `hashes` and `finite` are known once its jobs have run."""

    layout: FileLayout
    tensors: Mapping[str, torch.Tensor]
    image: memoryview | None = None
    """The bytes of the finished file, if a snapshot was taken."""
    hashes: dict[str, str] = field(default_factory=dict)
    finite: bool = True

    def jobs(self, store: Store, path: str) -> list[Job]:
        """Return the jobs that write and hash the file. They may run at the same time."""
        image = self.image
        if image is None:
            return [lambda: self._stream(store, path)]
        return [lambda: _write_image(store, path, image), lambda: self._examine_image(image)]

    def _examine_image(self, image: memoryview) -> None:
        """Hash every tensor in the image, and check that the weights are finite."""
        for (is_small, is_weight, dtype), neighbours in groupby(self.layout.slots, _grouping_key):
            slots = list(neighbours)
            if is_small:
                # Small neighbours are checked in one call, since a call costs more than their bytes do.
                if is_weight and self.finite:
                    self.finite = _is_finite(image[slots[0].start : slots[-1].start + slots[-1].size], dtype)
                for spec, start, size in slots:
                    self.hashes[spec.name] = digest(image[start : start + size])
            else:
                for slot in slots:
                    data = image[slot.start : slot.start + slot.size]
                    hashes = [self._examine(slot, data[start : start + BLOCK]) for start in range(0, slot.size, BLOCK)]
                    self.hashes[slot.spec.name] = "".join(hashes)

    def _stream(self, store: Store, path: str) -> None:
        """Write and hash the live tensors block by block, for a file that has no snapshot."""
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
        """Return the hash of a block, and note it if the block is of a weight and is not finite."""
        if slot.spec.watched and self.finite:
            self.finite = _is_finite(block, slot.spec.dtype)
        return digest(block)


def _grouping_key(slot: Slot) -> tuple[bool, bool, torch.dtype]:
    is_small = 0 < slot.size < _SMALL_TENSOR
    return is_small, slot.spec.watched, slot.spec.dtype


def blocks_of(tensor: torch.Tensor, scratch: memoryview) -> Iterator[memoryview]:
    """Yield a tensor's bytes in row-major order, whatever its device and strides, in blocks as large as `scratch`.

    A block may lie in `scratch`, so it is valid only until the next is asked for.
    """
    size = tensor.nbytes
    if raw.is_plain_memory(tensor):
        memory = raw.bytes_of(tensor)
        for start in range(0, size, len(scratch)):
            yield memory[start : start + len(scratch)]
        return
    for start in range(0, size, len(scratch)):
        block = scratch[: size - start]
        flat = raw.tensor_of(block, tensor.dtype)
        for box, view in split(flat, tuple(tensor.shape), start // tensor.itemsize):
            view.copy_(box.of(tensor))
        yield block


def _write_image(store: Store, path: str, image: memoryview) -> None:
    with store.create(path) as writer:
        writer.write(image)


def _is_finite(block: memoryview, dtype: torch.dtype) -> bool:
    """Return whether the block has no infinity and no NaN.

    This uses NumPy, because torch would start a second pool of threads to compete with training.
    """
    infinity = _INFINITY.get(dtype)
    if infinity is None:
        return True
    # Read as signed integers, the largest is the largest positive number. Unsigned, it is the most negative one.
    sign = 1 << (8 * dtype.itemsize - 1)
    largest_positive = int(np.frombuffer(block, f"i{dtype.itemsize}").max())
    largest_negative = int(np.frombuffer(block, f"u{dtype.itemsize}").max())
    return largest_positive < infinity and largest_negative < (sign | infinity)
