"""A tensor that lies in a file as it would in memory: an offset and strides into a range of bytes."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

import numpy as np
import torch

from torchkeep.errors import UnsupportedError
from torchkeep.foreign.spans import BLOCK, Span, damaged
from torchkeep.tensors import raw
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.lazy import LazyTensor, Read, scratch

__all__ = ["Span", "StridedTensor"]

MAX_DIMENSIONS = 64
MAX_EXPANSION = 16
"""How many times larger than its bytes a tensor may be, once it is past `FREE_EXPANSION`."""
FREE_EXPANSION = 256 << 20
_HUGE = 1 << 62


class StridedTensor(LazyTensor):
    """`strides` and `offset` count elements. Impossible claims raise a `DamagedError` at once."""

    def __init__(
        self,
        span: Span,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        *,
        name: str = "",
        swap_bytes: bool = False,
    ) -> None:
        self.span, self.dtype, self.offset, self.swap_bytes = span, dtype, offset, swap_bytes
        self.name = name or span.name or "a tensor"
        if not (is_shape(shape) and are_counts([offset]) and (strides is None or are_counts(strides, len(shape)))):
            raise damaged(span.location, f"{self.name} has an impossible shape, stride or offset")
        self.shape = tuple(shape)
        self.strides = _row_major(self.shape) if strides is None else tuple(strides)
        if self.nbytes and (offset + _extent(self.shape, self.strides)) * dtype.itemsize > span.size:
            raise damaged(span.location, f"{self.name} reaches past the bytes that are stored for it")
        if self.nbytes > max(FREE_EXPANSION, MAX_EXPANSION * span.size):
            raise UnsupportedError(
                f"{span.location} expands {span.size:,} bytes into the {self.nbytes:,} of {self.name}, which is "
                "past the limit. Save that tensor again after calling contiguous() on it."
            )
        order = tuple(sorted(range(len(shape)), key=lambda d: (-self.strides[d], self.shape[d] == 1)))
        if self.nbytes and all(self.strides) and order != tuple(range(len(shape))):
            self.order = order

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterator[Read]:
        covered = set()
        if into is not None and all(box.shape):
            for start, size, step in self._copies(box, into):
                if self.span.is_block(start, size):
                    covered.add(start)
                yield size, step
        yield from self.span.checks(besides=covered)

    def _copies(self, box: Box, into: torch.Tensor) -> Iterator[tuple[int, int, "partial[None]"]]:
        """Each step, after the position and the size of the bytes that it reads."""
        item = self.dtype.itemsize
        first = self.offset + sum(index * stride for index, stride in zip(box.offset, self.strides, strict=True))
        # Seen in the order of the file, a transposed or channels-last tensor is an ordinary one.
        order = sorted((d for d, size in enumerate(box.shape) if size > 1), key=lambda d: -self.strides[d])
        shape, strides = tuple(box.shape[d] for d in order), tuple(self.strides[d] for d in order)
        with raw.untracked():
            target = into.detach().permute([*order, *(d for d, size in enumerate(box.shape) if size == 1)]).view(shape)
        same = target.dtype == self.dtype and not self.swap_bytes
        if same and strides == _row_major(shape) and raw.is_plain_memory(target):
            for done in range(0, target.nbytes, BLOCK):
                start, size = first * item + done, min(BLOCK, target.nbytes - done)
                yield start, size, partial(self._read_in_place, start, target, done, size)
            return
        for at, part in _parts(first, strides, target, BLOCK // item):
            start, size = at * item, _extent(part.shape, strides) * item
            yield start, size, partial(self._read_and_copy, start, size, strides, part)

    def _read_in_place(self, start: int, target: torch.Tensor, done: int, size: int) -> None:
        self.span.read_into(start, raw.bytes_of(target)[done : done + size])

    def _read_and_copy(self, start: int, size: int, strides: Shape, part: torch.Tensor) -> None:
        buffer = scratch(size)
        self.span.read_into(start, buffer)
        if self.swap_bytes:
            width = self.dtype.itemsize // (2 if self.dtype.is_complex else 1)
            np.frombuffer(buffer, f"u{width}").byteswap(inplace=True)
        part.copy_(raw.tensor_of(buffer, self.dtype).as_strided(part.shape, strides))


def are_counts(values: object, length: int | None = None) -> bool:
    return (
        isinstance(values, tuple | list)
        and len(values) <= MAX_DIMENSIONS
        and length in (None, len(values))
        and all(type(value) is int and 0 <= value < _HUGE for value in values)
    )


def is_shape(shape: Sequence[int]) -> bool:
    # An empty tensor takes no memory, but its strides are still products of its sizes.
    return are_counts(shape) and prod(size or 1 for size in shape) < _HUGE >> 4


def _row_major(shape: Shape) -> Shape:
    return tuple(prod(shape[d + 1 :]) for d in range(len(shape)))


def _extent(shape: Shape, strides: Shape) -> int:
    """How many elements lie between the first and the last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _parts(first: int, strides: Shape, target: torch.Tensor, limit: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Cut `target` into views whose sources each lie within `limit` elements, and say where those start."""
    extent = _extent(target.shape, strides)
    if extent <= limit:
        yield first, target
        return
    # The longest reach is cut first, so that overlapping strides cannot multiply the number of parts.
    dim = max(range(len(strides)), key=lambda d: (target.shape[d] - 1) * strides[d])
    size, stride = target.shape[dim], strides[dim]
    row = extent - (size - 1) * stride
    count = (limit - row) // stride + 1 if row <= max(limit // 2, min(limit, stride)) else (size + 1) // 2
    for index in range(0, size, count):
        yield from _parts(first + index * stride, strides, target.narrow(dim, index, min(count, size - index)), limit)
