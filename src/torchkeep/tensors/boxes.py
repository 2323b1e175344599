"""Rectangular parts of tensors."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch

Shape = tuple[int, ...]


class Box(NamedTuple):
    offset: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        if self == other:
            return self if all(self.shape) else None
        starts = tuple(map(max, self.offset, other.offset))
        shape = tuple(min(a + m, b + n) - start for a, m, b, n, start in zip(*self, *other, starts, strict=True))
        return Box(starts, shape) if all(size > 0 for size in shape) else None

    def moved(self, by: Shape) -> "Box":
        return Box(tuple(a + b for a, b in zip(self.offset, by, strict=True)), self.shape)

    def of(self, tensor: torch.Tensor, origin: Shape | None = None) -> torch.Tensor:
        """This box as a view of a tensor whose first element lies at `origin`."""
        origin = origin or (0,) * len(self.shape)
        return tensor[tuple(slice(a - b, a - b + size) for a, size, b in zip(*self, origin, strict=True))]


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cover elements `start` to `stop`, counted in row-major order, with a few boxes in that same order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and stop - start >= row:
            rows = (stop - start) // row
            yield Box((index,) + (0,) * (len(shape) - 1), (rows, *shape[1:]))
            start += rows * row
        else:
            end = min(row, within + stop - start)
            for inner in boxes_of_range(shape[1:], within, end):
                yield Box((index, *inner.offset), (1, *inner.shape))
            start += end - within


def split(flat: torch.Tensor, shape: Shape, start: int) -> Iterator[tuple[Box, torch.Tensor]]:
    """`flat` holds a tensor's elements from `start` on. Give the boxes that they make up, each with its view."""
    done = 0
    for box in boxes_of_range(shape, start, start + flat.numel()):
        count = prod(box.shape)
        yield box, flat[done : done + count].view(box.shape)
        done += count
