"""Sharing out the writing: each rank's captured state is cut down to the tensors that it is to write."""

import heapq
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from torchkeep.distributed.communicator import Communicator
from torchkeep.distributed.holdings import Held, Holdings, gather_holdings, held_part
from torchkeep.errors import warn
from torchkeep.names import listed
from torchkeep.tensors import dtypes, fingerprints, raw
from torchkeep.tensors.boxes import Box
from torchkeep.tree import Captured

# Fingerprints are cut to 60 bits, so that they and their negatives fit an int64 and are all above `_NOT_HELD`.
_FINGERPRINT_DIGITS = 15
_NOT_HELD = -(1 << 62)


class _Overlaps(NamedTuple):
    """The boxes that several ranks hold, and which are therefore likely to have the same values.

    Each box of each such tensor has a *slot*: a number that is the same on every rank, under which they compare it.
    """

    groups: list[list[int]]
    """Each distinct set of ranks that have a box in common."""
    boxes_by_split: list[list[tuple[Box, int]]]
    """For each split, those boxes, each with a position in `groups`."""
    tensors: list[tuple[str, str, int, int]]
    """For each tensor that has such boxes: its entry, its name, its split, and the slot of the first box."""
    slot_count: int


def _find_overlaps(holdings: Holdings) -> _Overlaps:
    """The work grows with the number of names, and with ranks times splits, but not with the number of shards."""
    group_numbers: dict[tuple[int, ...], int] = {}
    boxes_by_split = []
    for split in holdings.splits:
        holders: dict[Box, list[int]] = {}
        for rank, offset, shape in split.shards:
            holders.setdefault(Box(offset, shape), []).append(rank)
        boxes = []
        for box, ranks in holders.items():
            if len(ranks) > 1:
                boxes.append((box, group_numbers.setdefault(tuple(ranks), len(group_numbers))))
        boxes_by_split.append(boxes)

    # Where ranks have tensors of different dtypes or shapes under one name, each writes its own.
    forms = Counter((tensor.entry, tensor.name) for tensor in holdings.tensors)
    tensors, slot_count = [], 0
    for tensor, split_number in holdings.tensors.items():
        if boxes_by_split[split_number] and forms[tensor.entry, tensor.name] == 1:
            tensors.append((tensor.entry, tensor.name, split_number, slot_count))
            slot_count += len(boxes_by_split[split_number])
    return _Overlaps([list(ranks) for ranks in group_numbers], boxes_by_split, tensors, slot_count)


class _Replica(NamedTuple):
    """A tensor of this rank that other ranks hold too."""

    entry: str
    name: str
    slot: int
    writer: int
    """The rank that writes the tensor if the values are equal."""


def _assign_writers(held: Mapping[tuple[str, str], Held], overlaps: _Overlaps) -> list[_Replica]:
    """Choose a writer for each tensor, by entry and name, that this rank has in common with others.

    All the ranks of a group see the same boxes of that group, so they come to the same choice without talking.
    """
    tensors = {(entry, name): (split, first_slot) for entry, name, split, first_slot in overlaps.tensors}
    places = {}
    for split, boxes in enumerate(overlaps.boxes_by_split):
        for position, ((offset, shape), group) in enumerate(boxes):
            places[split, Box(tuple(offset), tuple(shape))] = position, group

    largest_first = []
    for key, (tensor, box) in held.items():
        split, first_slot = tensors.get((tensor.entry, tensor.name), (-1, 0))
        if (split, box) in places:
            position, group = places[split, box]
            size = prod(box.shape) * dtypes.BY_NAME[tensor.dtype].itemsize
            # A number, such as an optimizer's count of steps, adds to no rank's load. So all of them go to one rank,
            # and a resume does not have to open a file for each.
            if prod(box.shape) == 1:
                size = 0
            largest_first.append((-size, first_slot + position, group, key))
    largest_first.sort()

    replicas = []
    heaps: dict[int, list[tuple[int, int]]] = {}  # for each group, a heap of (bytes to write, rank)
    for negated_size, slot, group, (entry, name) in largest_first:
        if group not in heaps:
            heaps[group] = [(0, rank) for rank in overlaps.groups[group]]
        load, writer = heaps[group][0]
        heapq.heapreplace(heaps[group], (load - negated_size, writer))
        replicas.append(_Replica(entry, name, slot, writer))
    return replicas


class Sharing:
    """Cuts this rank's captured state down to what it has to write.

    The choice of writers is kept from one save to the next, for as long as no rank's tensors change shape.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._planned_structure: list[Any] | None = None
        self._per_rank_entries: set[str] = set()
        self._slot_count = 0
        self._replicas: list[_Replica] = []
        self._has_warned = False

    def share_of(self, captured: Mapping[str, Captured], kept_equal: Collection[int] = ()) -> Mapping[str, Captured]:
        """Return the entries without the tensors that another rank will write. All ranks must call this together.

        `kept_equal` has the addresses of tensors that something such as DDP keeps equal on all ranks. Those, and the
        replicas of a shard, are compared by a sample of their elements. Any other tensor is compared in full.
        """
        if self._communicator.size == 1:
            return captured
        structure = _structure_of(captured)
        has_changed = structure != self._planned_structure
        (has_changed_on_any_rank,) = self._communicator.maximum("planning a save", [int(has_changed)])
        if has_changed_on_any_rank:
            self._choose_writers(captured)
            self._planned_structure = structure

        differs = self._compare_replicas(captured, kept_equal)
        self._warn_of_differing_parameters(captured, differs)
        rank = self._communicator.rank
        left_to_others = {
            (entry, name) for entry, name, slot, writer in self._replicas if writer != rank and not differs[slot]
        }
        share = {}
        for name, entry in captured.items():
            specs = [spec for spec in entry.specs if (name, spec.name) not in left_to_others]
            tensors = {spec.name: entry.tensors[spec.name] for spec in specs}
            share[name] = replace(entry, specs=specs, tensors=tensors, per_rank=name in self._per_rank_entries)
        return share

    def _choose_writers(self, captured: Mapping[str, Captured]) -> None:
        communicator = self._communicator
        # An entry that any rank has marked as per-rank is never shared.
        marked_by_rank = communicator.gather([name for name, entry in captured.items() if entry.per_rank])
        self._per_rank_entries = set(communicator.broadcast(list(set().union(*marked_by_rank))))
        held: dict[tuple[str, str], Held] = {}
        for name, entry in captured.items():
            if name not in self._per_rank_entries:
                held |= {(name, spec.name): held_part(name, entry, spec) for spec in entry.specs}

        holdings = gather_holdings(communicator, held.values())
        overlaps = _Overlaps(*communicator.broadcast(_find_overlaps(holdings)))
        self._slot_count = overlaps.slot_count
        self._replicas = _assign_writers(held, overlaps)

    def _compare_replicas(self, captured: Mapping[str, Captured], kept_equal: Collection[int]) -> list[bool]:
        """Return, for each slot, whether the ranks that hold it have different values."""
        if not self._slot_count:
            return []
        sampled_slots, sampled_tensors = [], []
        whole_slots, whole_tensors = [], []
        for entry_name, name, slot, _ in self._replicas:
            entry = captured[entry_name]
            tensor = entry.tensors[name]
            if name in entry.shards or tensor.data_ptr() in kept_equal:
                sampled_slots.append(slot)
                sampled_tensors.append(tensor)
            else:
                whole_slots.append(slot)
                whole_tensors.append(tensor)
        slots = sampled_slots + whole_slots
        hashes = fingerprints.of_samples(sampled_tensors) + fingerprints.of_whole_in_place(whole_tensors)
        numbers = [int(hashed[:_FINGERPRINT_DIGITS], 16) for hashed in hashes]
        own_numbers = torch.tensor(numbers, dtype=torch.int64, device=raw.CPU)

        # One exchange gives the highest and the lowest number in each slot. They are equal if all holders agree.
        bounds = torch.full((2, self._slot_count), _NOT_HELD, device=raw.CPU)
        highest, negated_lowest = bounds
        highest[slots] = own_numbers
        negated_lowest[slots] = -own_numbers
        self._communicator.maximum_in_place(bounds)
        return (highest != -negated_lowest).tolist()

    def _warn_of_differing_parameters(self, captured: Mapping[str, Captured], differs: list[bool]) -> None:
        if self._has_warned or not any(differs):
            return
        parameters = {(name, spec.name) for name, entry in captured.items() for spec in entry.specs if spec.is_weight}
        paths = []
        for entry, name, slot, _ in self._replicas:
            if differs[slot] and (entry, name) in parameters:
                paths.append(f"{entry}.{name}")
        if paths:
            self._has_warned = True
            warn(
                f"Parameters of one name differ between the ranks: {listed(paths, 3)}. Each rank gets its own back, "
                "but other layouts and load_weights get only the first. Give each its own name, or say per_rank()."
            )


def _structure_of(captured: Mapping[str, Captured]) -> list[Any]:
    """Return all that the choice of writers depends on. The tensors of a per-rank entry may change freely."""
    structure: list[Any] = []
    for name, entry in captured.items():
        if entry.per_rank:
            structure.append(name)
        else:
            structure.append((name, entry.specs, entry.shards))
    return structure
