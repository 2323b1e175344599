"""Tensors that several ranks stored in parts: as boxes, or as ranges of their flattened elements."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from math import prod

import torch

from torchkeep.foreign.spans import StridedTensor
from torchkeep.tensors.boxes import Box, Shape, boxes_of_range
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.read_steps import Read

_MAX_CUT_AXES = 8
_WORTH_SEVERAL_THREADS = 16 << 20


class JoinedBoxes(LazyTensor):
    """A tensor that is joined from boxes which cover it exactly. Each box's tensor is opened when it is to be read."""

    def __init__(self, dtype: torch.dtype, shape: Shape, openers: Mapping[Box, Callable[[], LazyTensor]]) -> None:
        self.dtype = dtype
        self.shape = shape
        self._openers = openers

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterator[Read]:
        for part, open_part in self._openers.items():
            if part.overlap(box) is None:
                continue
            reads = partial(_reads_of_part, open_part, part, box, into)
            size = prod(part.shape) * self.dtype.itemsize
            if size >= _WORTH_SEVERAL_THREADS:
                yield from reads()
            else:
                yield size, partial(_run_as_one_step, reads)


class JoinedRanges(LazyTensor):
    """A tensor whose elements, in row-major order, are those of some flat tensors one after the other.

    With many ranks there are millions of such ranges in a checkpoint, so they are worked out only when needed.
    """

    def __init__(self, dtype: torch.dtype, shape: Shape, ranges: Callable[[], Iterable[StridedTensor]]) -> None:
        self.dtype = dtype
        self.shape = shape
        self._ranges = ranges

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterator[Read]:
        if into is not None and into.is_contiguous() and box.shape == self.shape:
            return self._reads_of_all(into.detach().view(-1))
        return self._reads_of_box(box, into)

    def _reads_of_all(self, elements: torch.Tensor) -> Iterator[Read]:
        start = 0
        for flat in self._ranges():
            yield from flat.reads(Box.whole(flat.shape), elements[start : start + flat.shape[0]])
            start += flat.shape[0]

    def _reads_of_box(self, box: Box, into: torch.Tensor | None) -> Iterator[Read]:
        start = 0
        for flat in self._ranges():
            offset = 0
            for part in boxes_of_range(self.shape, start, start + flat.shape[0]):
                yield from _reads_of_part(partial(flat.view_of_range, offset, part.shape), part, box, into)
                offset += prod(part.shape)
            start += flat.shape[0]


def _reads_of_part(
    open_part: Callable[[], LazyTensor], part: Box, box: Box, into: torch.Tensor | None
) -> Iterator[Read]:
    """Yield the steps that read what a stored part has of the wanted `box`."""
    wanted = part.overlap(box)
    if wanted is None:
        return
    target = None
    if into is not None:
        target = wanted.of(into, box.offset)
    yield from open_part().reads(wanted.moved(tuple(-start for start in part.offset)), target)


def _run_as_one_step(reads: Callable[[], Iterator[Read]]) -> None:
    for _, step in reads():
        step()


def cover_exactly(boxes: Collection[Box], shape: Shape) -> bool:
    """Whether each element of a tensor lies in exactly one of the boxes.

    Comparing every pair of boxes would be too slow. Instead, the corners of each box are counted as +1 and -1 in turn.
    Corners that neighbours share cancel out, and the boxes fit exactly when only the whole tensor's corners are left.
    """
    if not all(shape):
        return not boxes
    if not boxes:
        return False
    cut_axes = _cut_axes(boxes, shape)
    if len(cut_axes) > _MAX_CUT_AXES:  # Each axis doubles the number of corners.
        return False
    counts: Counter[Shape] = Counter()
    for box in boxes:
        for corner, sign in _signed_corners(box, cut_axes):
            counts[corner] += sign
    for corner, sign in _signed_corners(Box.whole(shape), cut_axes):
        counts[corner] -= sign
    return not any(counts.values())


def _cut_axes(boxes: Collection[Box], shape: Shape) -> list[int]:
    """Return the axes along which some box does not span the whole tensor."""
    axes = set()
    for box in boxes:
        for axis, (start, length, full_length) in enumerate(zip(box.offset, box.shape, shape, strict=True)):
            if start != 0 or length != full_length:
                axes.add(axis)
    return sorted(axes)


def _signed_corners(box: Box, axes: list[int]) -> Iterator[tuple[Shape, int]]:
    """Yield a box's corners along these axes. The sign changes with each axis at whose far end the corner lies."""
    for ends in product((0, 1), repeat=len(axes)):
        corner = tuple(box.offset[axis] + end * box.shape[axis] for axis, end in zip(axes, ends, strict=True))
        yield corner, (-1) ** sum(ends)
