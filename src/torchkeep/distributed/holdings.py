"""Tells rank 0 which rank holds which box of which tensor, without sending it a line for every shard.

A large model has millions of shards. But most ranks have the same names, and a rank has the same box of all tensors of
one shape. So each rank sends its few distinct boxes, and an *outline* that says which of them it has of each tensor.
Of the ranks that have the same outline, only one sends it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torchkeep.distributed.communicator import Communicator, Variants
from torchkeep.manifest.index import Shard, Split
from torchkeep.tensors import dtypes
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.data_file import Spec
from torchkeep.tree import Captured


class Outlined(NamedTuple):
    """A whole tensor, as a rank that holds some of it sees it."""

    entry: str
    name: str
    dtype: str
    shape: Shape


class Held(NamedTuple):
    """The part of a tensor that this rank has under one spec."""

    tensor: Outlined
    box: Box

    @property
    def is_whole(self) -> bool:
        return self.box.shape == self.tensor.shape


class Holdings(NamedTuple):
    """What all the ranks hold. A name is listed more than once if the ranks disagree on its dtype or shape."""

    tensors: dict[Outlined, int]
    """For each tensor, its position in `splits`."""
    splits: list[Split]
    """Their shards are not checked: they may repeat, overlap, leave gaps or be empty."""


def held_part(entry_name: str, entry: Captured, spec: Spec) -> Held:
    shape, box = spec.shape, Box.whole(spec.shape)
    if spec.name in entry.shards:
        shape, offset = entry.shards[spec.name]
        box = Box(tuple(offset), tuple(spec.shape))
    name = entry.pieces.get(spec.name, spec.name)
    return Held(Outlined(entry_name, name, dtypes.NAMES[spec.dtype], tuple(shape)), box)


def gather_holdings(communicator: Communicator, held: Iterable[Held]) -> Holdings:
    """Return, on rank 0, what all the ranks hold. The other ranks get nothing. All must call this together."""
    box_numbers: dict[tuple[Shape, Box], int] = {}
    outlines: dict[str, list[tuple[Outlined, int]]] = {}
    for part in held:
        number = box_numbers.setdefault((part.tensor.shape, part.box), len(box_numbers))
        # There are several outlines, so that a rank with one tensor of its own does not send all its names again.
        kind = "whole" if part.is_whole else "shards"
        outlines.setdefault(f"{kind} of {part.tensor.entry}", []).append((part.tensor, number))
    distinct_outlines = [each for variants in communicator.distinct(outlines).values() for each in variants]
    boxes_by_rank = communicator.gather([box for _, box in box_numbers])
    return _join(distinct_outlines, boxes_by_rank)


def _join(outlines: Variants, boxes_by_rank: list[Any]) -> Holdings:
    """Tensors that have the same box numbers in the same outlines are split alike, so each split is made once."""
    places: dict[Outlined, list[tuple[int, int]]] = {}
    for outline_number, (_, rows) in enumerate(outlines):
        for (entry, name, dtype, shape), box_number in rows:
            places.setdefault(Outlined(entry, name, dtype, tuple(shape)), []).append((outline_number, box_number))

    holdings = Holdings({}, [])
    split_numbers: dict[tuple[tuple[int, int], ...], int] = {}
    for tensor, its_places in places.items():
        number = split_numbers.setdefault(tuple(its_places), len(split_numbers))
        holdings.tensors[tensor] = number
        if number < len(holdings.splits):
            continue
        shards = []
        for outline_number, box_number in its_places:
            ranks, _ = outlines[outline_number]
            for rank in ranks:
                offset, shape = boxes_by_rank[rank][box_number]
                shards.append(Shard(rank, tuple(offset), tuple(shape)))
        holdings.splits.append(Split(tensor.shape, sorted(shards)))
    return holdings
