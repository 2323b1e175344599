"""Decides where each tensor goes in a safetensors file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch

from torchkeep.manifest import filenames
from torchkeep.storage.pages import round_up
from torchkeep.tensors import dtypes
from torchkeep.tensors.boxes import Shape

# The safetensors library refuses a header over 100 MB.
_HEADER_BUDGET = 90_000_000


class Spec(NamedTuple):
    """All that a file's layout needs to know of a tensor."""

    name: str
    dtype: torch.dtype
    shape: Shape
    watched: bool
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


def lay_out_file(name: str, specs: Sequence[Spec]) -> FileLayout:
    # The format allows no holes, so putting wide dtypes first is what keeps every tensor aligned.
    specs = sorted(specs, key=lambda spec: -spec.dtype.itemsize)
    described: dict[str, object] = {"__metadata__": {"torchkeep": name, "format": "pt"}}
    ranges = []
    end = 0
    for spec in specs:
        start, end = end, end + prod(spec.shape) * spec.dtype.itemsize
        ranges.append((start, end - start))
        dtype_name, shape = dtypes.SAFETENSORS.get(spec.dtype), spec.shape
        if dtype_name is None:  # described as bytes, with one more dimension
            dtype_name, shape = "U8", (*spec.shape, spec.dtype.itemsize)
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
        cost = len(json.dumps(spec.name)) + 12 * len(spec.shape) + 90
        if group and used + cost > _HEADER_BUDGET:
            yield group
            group, used = [], 0
        group.append(spec)
        used += cost
    if group:
        yield group
