"""Byte ranges of files, checked against their CRCs, and the tensors that lie in them."""

import threading
import zlib
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache, partial
from math import prod

import numpy as np
import torch

from torchkeep.errors import DamagedError, UnsupportedError
from torchkeep.foreign.parsing import damaged, ends_early
from torchkeep.storage.store import Reader, read_bytes
from torchkeep.tensors import raw
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.read_steps import Read, scratch

BLOCK = 2 << 20
"""The most bytes that one step reads, and the unit in which a CRC is worked out."""
MAX_DIMENSIONS = 64
MAX_EXPANSION = 16
"""How many times larger than its stored bytes a tensor may be, once it is past `FREE_EXPANSION`."""
FREE_EXPANSION = 256 << 20

_CHECKING_THREADS = 4
_COUNT_LIMIT = 1 << 62
_ELEMENT_LIMIT = 1 << 58
_CRC_POLYNOMIAL = 0xEDB88320
_X_TO_THE_8 = 1 << 23


class Span:
    """A byte range of a file, and itself a `Reader`.

    If it has a CRC, each whole block that is read counts towards it, in any order and from any thread. The read that
    completes the CRC raises a `DamagedError` if it is wrong. Once it has matched, nothing is checked again.
    """

    def __init__(self, reader: Reader, start: int, size: int, crc: int | None = None, *, name: str = "") -> None:
        if type(start) is not int or type(size) is not int or start < 0 or size < 0:
            raise damaged(reader.location, f"{name or 'a part of it'} has an impossible position or size")
        if start + size > reader.size:
            raise ends_early(reader.location)
        self.location = reader.location
        self.size = size
        self.crc = crc
        self.name = name
        self._reader = reader
        self._start = start
        self._block_starts = range(0, size, BLOCK)
        self._block_crcs: dict[int, int] = {}
        self._needs_check = crc is not None
        self._unclaimed_blocks = iter(self._block_starts)
        self._lock = threading.Lock()

    def read_into(self, start: int, buffer: memoryview) -> None:
        if start < 0 or start + len(buffer) > self.size:
            raise ends_early(self.location)
        self._reader.read_into(self._start + start, buffer)
        if self._needs_check and self.is_block(start, len(buffer)):
            self._add_block_crc(start, zlib.crc32(buffer))

    def is_block(self, start: int, size: int) -> bool:
        """Whether these bytes are exactly one block, so that reading them counts towards the CRC."""
        return start in self._block_starts and size == self._block_size(start)

    def remaining_checks(self, read_anyway: Container[int]) -> Iterator[Read]:
        """Yield the steps that complete the CRC, given that other steps read the blocks starting at `read_anyway`."""
        if not self._needs_check:
            return
        for start in self._block_starts:
            if start not in read_anyway and start not in self._block_crcs:
                yield self._block_size(start), partial(self._check_block, start)

    def shared_checks(self) -> Iterator[Read]:
        """Yield a few steps that complete the CRC between them, and that do nothing once it has matched.

        This is for a small part of a large span. If each of many such parts had a step for every block, there could
        be millions of steps.
        """
        if self._needs_check:
            for _ in range(_CHECKING_THREADS):
                yield self.size // _CHECKING_THREADS, self._check_all_blocks

    def contents(self) -> bytearray:
        """Read all its bytes, and verify them."""
        data = read_bytes(self)
        if self.crc is not None and zlib.crc32(data) != self.crc:
            raise self._mismatch()
        return data

    def _block_size(self, start: int) -> int:
        return min(BLOCK, self.size - start)

    def _check_block(self, start: int) -> None:
        if self._needs_check and start not in self._block_crcs:
            self.read_into(start, scratch(self._block_size(start)))

    def _check_all_blocks(self) -> None:
        for start in self._unclaimed_blocks:
            self._check_block(start)
        # A block that another thread has claimed may be unfinished, or may have failed.
        for start in self._block_starts:
            if not self._needs_check:
                return
            self._check_block(start)

    def _add_block_crc(self, start: int, crc: int) -> None:
        with self._lock:
            self._block_crcs[start] = crc
            if len(self._block_crcs) < len(self._block_starts):
                return
            total = self._block_crcs[0]
            for block_start in self._block_starts[1:]:
                total = _join_crcs(total, self._block_crcs[block_start], self._block_size(block_start))
            if total != self.crc:
                # Forgetting the blocks makes the next reader find the damage too.
                self._block_crcs.clear()
                raise self._mismatch()
            self._needs_check = False

    def _mismatch(self) -> DamagedError:
        return damaged(self.location, f"{self.name or 'a part of it'} does not match its CRC")


def _join_crcs(first: int, second: int, second_size: int) -> int:
    """Work out the CRC-32 of two runs of bytes, one after the other, from the CRC of each."""
    return _multiply_polynomials(first, _shift_polynomial(second_size)) ^ second


def _multiply_polynomials(a: int, b: int) -> int:
    """Multiply modulo the polynomial of CRC-32. The constant term is in the highest bit."""
    product = 0
    for bit in range(31, -1, -1):
        if (a >> bit) & 1:
            product ^= b
        if b & 1:
            b = (b >> 1) ^ _CRC_POLYNOMIAL
        else:
            b >>= 1
    return product


@lru_cache(maxsize=256)
def _shift_polynomial(size: int) -> int:
    """Return what a CRC is multiplied by when `size` bytes follow it: x to the power of their number of bits."""
    if size == 1:
        return _X_TO_THE_8
    half = _shift_polynomial(size // 2)
    square = _multiply_polynomials(half, half)
    if size % 2:
        return _multiply_polynomials(square, _X_TO_THE_8)
    return square


class StridedTensor(LazyTensor):
    """A tensor that lies in a span as it would in memory. `strides` and `offset` count elements.

    The numbers come from a file, so they are checked at once, and impossible ones raise a `DamagedError`.
    """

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
        self.span = span
        self.dtype = dtype
        self.offset = offset
        self.swap_bytes = swap_bytes
        self.name = name or span.name or "a tensor"
        if not (is_shape(shape) and is_count(offset) and (strides is None or are_counts(strides, len(shape)))):
            raise damaged(span.location, f"{self.name} has an impossible shape, stride or offset")
        self.shape = tuple(shape)
        if strides is None:
            strides = _row_major_strides(self.shape)
        self.strides = tuple(strides)
        if self.nbytes and (offset + _extent(self.shape, self.strides)) * dtype.itemsize > span.size:
            raise damaged(span.location, f"{self.name} reaches past the bytes that are stored for it")
        if self.nbytes > max(FREE_EXPANSION, MAX_EXPANSION * span.size):
            raise UnsupportedError(
                f"{span.location} expands {span.size:,} bytes into the {self.nbytes:,} of {self.name}, which is "
                "past the limit. Save that tensor again after calling contiguous() on it."
            )
        # A transposed or channels-last tensor keeps that layout when it is loaded.
        axes = range(len(shape))
        order = tuple(sorted(axes, key=lambda axis: (-self.strides[axis], self.shape[axis] == 1)))
        if self.nbytes and all(self.strides) and order != tuple(axes):
            self.order = order

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterator[Read]:
        whole_blocks = set()
        if into is not None and all(box.shape):
            for start, size, step in self._copy_steps(box, into):
                if self.span.is_block(start, size):
                    whole_blocks.add(start)
                yield size, step
        if self.span.size > max(2 * self.nbytes, BLOCK):
            yield from self.span.shared_checks()
        else:
            yield from self.span.remaining_checks(read_anyway=whole_blocks)

    def view_of_range(self, start: int, shape: Shape) -> "StridedTensor":
        """Of a contiguous tensor, return the elements from `start` on, as many as fill this shape."""
        return StridedTensor(
            self.span, self.dtype, shape, offset=self.offset + start, name=self.name, swap_bytes=self.swap_bytes
        )

    @property
    def is_contiguous(self) -> bool:
        expected = _row_major_strides(self.shape)
        return all(
            size <= 1 or one == other for size, one, other in zip(self.shape, self.strides, expected, strict=True)
        )

    def _copy_steps(self, box: Box, into: torch.Tensor) -> Iterator[tuple[int, int, Callable[[], None]]]:
        """Yield the start and the size of each range of bytes to read, with the step that copies it to `into`."""
        itemsize = self.dtype.itemsize
        first = self.offset + sum(index * stride for index, stride in zip(box.offset, self.strides, strict=True))

        # With its axes in the order of the file, a transposed or channels-last tensor is an ordinary one.
        long_axes = [axis for axis, size in enumerate(box.shape) if size > 1]
        long_axes.sort(key=lambda axis: -self.strides[axis])
        unit_axes = [axis for axis, size in enumerate(box.shape) if size == 1]
        shape = tuple(box.shape[axis] for axis in long_axes)
        strides = tuple(self.strides[axis] for axis in long_axes)
        with raw.untracked():
            target = into.detach().permute([*long_axes, *unit_axes]).view(shape)

        needs_conversion = target.dtype != self.dtype or self.swap_bytes
        if not needs_conversion and strides == _row_major_strides(shape) and raw.is_plain_memory(target):
            for done in range(0, target.nbytes, BLOCK):
                start = first * itemsize + done
                size = min(BLOCK, target.nbytes - done)
                yield start, size, partial(self._read_in_place, start, target, done, size)
            return
        for part_first, part in _split(first, strides, target, BLOCK // itemsize):
            start = part_first * itemsize
            size = _extent(part.shape, strides) * itemsize
            yield start, size, partial(self._read_and_copy, start, size, strides, part)

    def _read_in_place(self, start: int, target: torch.Tensor, done: int, size: int) -> None:
        self.span.read_into(start, raw.bytes_of(target)[done : done + size])

    def _read_and_copy(self, start: int, size: int, strides: Shape, part: torch.Tensor) -> None:
        buffer = scratch(size)
        self.span.read_into(start, buffer)
        if self.swap_bytes:
            width = self.dtype.itemsize
            if self.dtype.is_complex:  # The real and the imaginary part are swapped separately.
                width //= 2
            np.frombuffer(buffer, f"u{width}").byteswap(inplace=True)
        part.copy_(raw.tensor_of(buffer, self.dtype).as_strided(part.shape, strides))


def is_count(value: object) -> bool:
    """Whether a value from a file can be a size, a stride or an offset."""
    return type(value) is int and 0 <= value < _COUNT_LIMIT


def are_counts(values: object, length: int | None = None) -> bool:
    """Whether a value from a file can be a tensor's sizes or strides, and has `length` of them if that is given."""
    if not isinstance(values, tuple | list) or len(values) > MAX_DIMENSIONS:
        return False
    if length is not None and len(values) != length:
        return False
    return all(map(is_count, values))


def is_shape(shape: Sequence[int]) -> bool:
    """Whether a value from a file can be a tensor's shape."""
    return are_counts(shape) and nonzero_product(shape) < _ELEMENT_LIMIT


def nonzero_product(shape: Sequence[int]) -> int:
    """Multiply the sizes other than 0. An empty tensor takes no memory, but its strides are still such products."""
    return prod(size for size in shape if size)


def _row_major_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _extent(shape: Shape, strides: Shape) -> int:
    """Count the stored elements from a tensor's first to its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _split(first: int, strides: Shape, target: torch.Tensor, limit: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Cut `target` into views whose stored elements each have an extent of at most `limit`.

    `first` is the position of the target's first element in the span. Each view is yielded with that of its own.
    """
    extent = _extent(target.shape, strides)
    if extent <= limit:
        yield first, target
        return
    # The axis that reaches furthest is cut first, so that overlapping strides cannot multiply the number of parts.
    axis = max(range(len(strides)), key=lambda axis: (target.shape[axis] - 1) * strides[axis])
    rows, stride = target.shape[axis], strides[axis]
    row_extent = extent - (rows - 1) * stride
    if row_extent <= max(limit // 2, min(limit, stride)):
        rows_per_part = (limit - row_extent) // stride + 1
    else:  # The rows are long, so this axis is only halved, and each half chooses its axis again.
        rows_per_part = (rows + 1) // 2
    for row in range(0, rows, rows_per_part):
        part = target.narrow(axis, row, min(rows_per_part, rows - row))
        yield from _split(first + row * stride, strides, part, limit)
