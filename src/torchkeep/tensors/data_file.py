"""Lays out, hashes and writes safetensors data files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from json.encoder import encode_basestring_ascii
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from torchkeep.manifest import filenames
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.index import BLOCK
from torchkeep.storage import pages
from torchkeep.storage.pages import round_up
from torchkeep.storage.store import Store
from torchkeep.storage.threads import Job
from torchkeep.tensors import dtypes, raw
from torchkeep.tensors.boxes import Shape, split

# The safetensors library refuses a header over 100 MB.
_HEADER_BUDGET = 90_000_000


class Spec(NamedTuple):
    """All that a file's layout needs to know of a tensor."""

    name: str
    dtype: torch.dtype
    shape: Shape
    is_weight: bool
    """Whether it is a weight. A checkpoint with a weight that is not finite is marked so."""


class Slot(NamedTuple):
    """The bytes of a file that one tensor takes."""

    spec: Spec
    start: int
    size: int


@dataclass(frozen=True)
class FileLayout:
    name: str
    header: bytes
    """All that comes before the first tensor."""
    slots: list[Slot]
    size: int


def lay_out(stem: str, specs: Sequence[Spec]) -> list[FileLayout]:
    """Lay the tensors out in one file, or in several if one header could not list them all. No tensors need no file."""
    layouts = []
    for number, group in enumerate(_groups_that_fit_a_header(specs)):
        name = stem + filenames.DATA
        if number > 0:
            name = f"{stem}.{number}{filenames.DATA}"
        layouts.append(lay_out_file(name, group))
    return layouts


def lay_out_file(
    name: str, specs: Sequence[Spec], dtype_names: Mapping[torch.dtype, str] = dtypes.SAFETENSORS
) -> FileLayout:
    # The format allows no holes, so putting wide dtypes first is what keeps every tensor aligned.
    specs = sorted(specs, key=lambda spec: -spec.dtype.itemsize)
    described: dict[str, object] = {"__metadata__": {"torchkeep": name, "format": "pt"}}
    ranges = []
    end = 0
    for spec in specs:
        start, end = end, end + prod(spec.shape) * spec.dtype.itemsize
        ranges.append((start, end - start))
        dtype_name, shape = dtype_names.get(spec.dtype), spec.shape
        if dtype_name is None:  # described as bytes, with one more dimension
            dtype_name, shape = "U8", (*spec.shape, spec.dtype.itemsize)
        elif dtype_name == "F4":  # the file counts 4-bit values, and torch counts pairs of them
            shape = (*shape[:-1], 2 * shape[-1])
        described[spec.name] = {"dtype": dtype_name, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(described, separators=(",", ":")).encode()
    # The header is its length in 8 bytes, then the text, padded so that the data starts at a multiple of 64.
    text = text.ljust(round_up(8 + len(text), 64) - 8)
    header = len(text).to_bytes(8, "little") + text
    slots = [Slot(spec, len(header) + start, size) for spec, (start, size) in zip(specs, ranges, strict=True)]
    return FileLayout(name, header, slots, len(header) + end)


def _groups_that_fit_a_header(specs: Sequence[Spec]) -> Iterator[list[Spec]]:
    group: list[Spec] = []
    used = 0
    for spec in specs:
        # An estimate of the text that describes the tensor.
        cost = len(encode_basestring_ascii(spec.name)) + 12 * len(spec.shape) + 90
        if group and used + cost > _HEADER_BUDGET:
            yield group
            group, used = [], 0
        group.append(spec)
        used += cost
    if group:
        yield group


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
        with store.create(path, self.layout.size) as writer, raw.untracked():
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
        if slot.spec.is_weight and self.finite:
            self.finite = _is_finite(block, slot.spec.dtype)
        return digest(block)


def _grouping_key(slot: Slot) -> tuple[bool, bool, torch.dtype]:
    is_small = 0 < slot.size < _SMALL_TENSOR
    return is_small, slot.spec.is_weight, slot.spec.dtype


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
    with store.create(path, len(image)) as writer:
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
