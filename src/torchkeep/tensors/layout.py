"""Where each tensor goes in a safetensors file."""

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
    """A weight: if it is not finite, neither is the checkpoint."""


class Slot(NamedTuple):
    spec: Spec
    start: int
    size: int


@dataclass(frozen=True)
class FileLayout:
    name: str
    header: bytes
    slots: list[Slot]
    size: int


def lay_out(stem: str, specs: Sequence[Spec]) -> list[FileLayout]:
    """One file, or none if there is no tensor, or several if one header could not list them all."""
    groups = list(_groups(specs))
    names = [f"{stem}{f'.{number}' if number else ''}{filenames.DATA}" for number in range(len(groups))]
    return [lay_out_file(name, group) for name, group in zip(names, groups, strict=True)]


def lay_out_file(name: str, specs: Sequence[Spec]) -> FileLayout:
    # The format allows no holes, so putting wide dtypes first is what keeps every tensor aligned.
    specs = sorted(specs, key=lambda spec: -spec.dtype.itemsize)
    described: dict[str, object] = {"__metadata__": {"torchkeep": name, "format": "pt"}}
    ranges = []
    end = 0
    for spec in specs:
        start, end = end, end + prod(spec.shape) * spec.dtype.itemsize
        ranges.append((start, end - start))
        known = dtypes.SAFETENSORS.get(spec.dtype)
        shape = spec.shape if known else (*spec.shape, spec.dtype.itemsize)
        described[spec.name] = {"dtype": known or "U8", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(described, separators=(",", ":")).encode()
    text = text.ljust(round_up(8 + len(text), 64) - 8)
    header = len(text).to_bytes(8, "little") + text
    slots = [Slot(spec, len(header) + start, size) for spec, (start, size) in zip(specs, ranges, strict=True)]
    return FileLayout(name, header, slots, len(header) + end)


def _groups(specs: Sequence[Spec]) -> Iterator[list[Spec]]:
    group: list[Spec] = []
    used = 0
    for spec in specs:
        cost = len(json.dumps(spec.name)) + 12 * len(spec.shape) + 90
        if group and used + cost > _HEADER_BUDGET:
            yield group
            group, used = [], 0
        group.append(spec)
        used += cost
    if group:
        yield group
