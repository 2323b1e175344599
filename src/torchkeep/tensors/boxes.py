"""Describes rectangular parts of tensors, such as a shard or a stored chunk."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor: the index of its first element, and its size in each dimension."""

    offset: Shape
    shape: Shape

    @staticmethod
    @lru_cache(maxsize=1024)  # a load asks twice for each tensor, and a model has few shapes
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        """Return the part that both boxes cover, or `None` if it has no elements."""
        if self == other and all(self.shape):
            return self
        starts, sizes = [], []
        dimensions = zip(self.offset, self.shape, other.offset, other.shape, strict=True)
        for start, size, other_start, other_size in dimensions:
            first = max(start, other_start)
            stop = min(start + size, other_start + other_size)
            if stop <= first:
                return None
            starts.append(first)
            sizes.append(stop - first)
        return Box(tuple(starts), tuple(sizes))

    def moved(self, by: Shape) -> "Box":
        return Box(tuple(start + shift for start, shift in zip(self.offset, by, strict=True)), self.shape)

    def of(self, tensor: torch.Tensor, origin: Shape | None = None) -> torch.Tensor:
        """Return this box as a view of a tensor, which may itself be a part whose first element lies at `origin`."""
        origin = origin or (0,) * len(self.shape)
        slices = []
        for start, size, base in zip(self.offset, self.shape, origin, strict=True):
            slices.append(slice(start - base, start - base + size))
        return tensor[tuple(slices)]


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cover elements `start` to `stop`, counted in row-major order, with a few boxes in that same order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row_size = prod(shape[1:])
    while start < stop:
        index, start_in_row = divmod(start, row_size)
        if start_in_row == 0 and stop - start >= row_size:
            rows = (stop - start) // row_size
            yield Box((index,) + (0,) * (len(shape) - 1), (rows, *shape[1:]))
            start += rows * row_size
        else:
            stop_in_row = min(row_size, start_in_row + stop - start)
            for inner in boxes_of_range(shape[1:], start_in_row, stop_in_row):
                yield Box((index, *inner.offset), (1, *inner.shape))
            start += stop_in_row - start_in_row


def split(flat: torch.Tensor, shape: Shape, start: int) -> list[tuple[Box, torch.Tensor]]:
    """Return the boxes that a run of a tensor's elements makes up, each with its view of `flat`.

    `flat` holds the elements from `start` on, in row-major order, of a tensor of this shape.
    """
    boxes = list(boxes_of_range(shape, start, start + flat.numel()))
    if len(boxes) <= 1:  # as for most ranges, which spares a call to torch
        return [(box, flat.view(box.shape)) for box in boxes]
    parts = flat.split([prod(box.shape) for box in boxes])
    return [(box, part.view(box.shape)) for box, part in zip(boxes, parts, strict=True)]
