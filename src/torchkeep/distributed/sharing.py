"""Sharing out the writing: each rank's captured state is cut down to the tensors that it is to write."""

import heapq
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from torchkeep.distributed.communicator import Communicator, Variants
from torchkeep.errors import warn
from torchkeep.manifest.hashing import digest
from torchkeep.names import listed
from torchkeep.tensors import fingerprints, raw
from torchkeep.tensors.data_file import Spec
from torchkeep.tree import Captured


class Key(NamedTuple):
    """Describes a tensor, or a shard of one. Ranks that have the same key are likely to have the same values."""

    entry: str
    name: str
    form: str
    """The dtype and shape of the whole tensor."""
    box: str
    """The offset and shape of the part that the rank holds."""
    size: int


class Assignment(NamedTuple):
    """Says what to do with one key that several ranks hold."""

    position: int
    """Where the key is in the rank's list of keys."""
    slot: int
    """A number for the key that is the same on every rank, under which the ranks compare their values; or `OWN`."""
    writer: int
    """The rank that writes the tensor if the values are equal."""


OWN = -1
"""Takes the place of a slot when the ranks have tensors of different forms under one name. Each writes its own."""


def assign_writers(key_lists: Variants) -> tuple[int, list[list[Assignment]]]:
    """Give every key that several ranks hold a slot and a writer.

    Takes each distinct list of keys, with the ranks that have it. Returns the number of slots, and the assignments for
    each list. The work grows with the number of keys in those lists, and not with the number of ranks that share one.
    """
    ranks_of_list = [ranks for ranks, _ in key_lists]
    positions: dict[Key, dict[int, int]] = {}  # for each key, its position in each list that has it
    forms: dict[tuple[str, str], set[str]] = {}
    for list_number, (_, keys) in enumerate(key_lists):
        for position, fields in enumerate(keys):
            key = Key(*fields)
            positions.setdefault(key, {})[list_number] = position
            forms.setdefault((key.entry, key.name), set()).add(key.form)

    shared_keys = []
    for key, by_list in positions.items():
        first_list = next(iter(by_list))
        if len(by_list) > 1 or len(ranks_of_list[first_list]) > 1:
            shared_keys.append(key)
    shared_keys.sort(key=lambda key: -key.size)

    # From the largest down, each key goes to the rank that has least to write among those that hold it.
    assignments: list[list[Assignment]] = [[] for _ in key_lists]
    heaps: dict[tuple[int, ...], list[tuple[int, int]]] = {}  # for each set of lists, a heap of (bytes to write, rank)
    for slot, key in enumerate(shared_keys):
        lists = tuple(positions[key])
        if lists not in heaps:
            heaps[lists] = sorted((0, rank) for list_number in lists for rank in ranks_of_list[list_number])
        load, writer = heaps[lists][0]
        heapq.heapreplace(heaps[lists], (load + key.size, writer))
        if len(forms[key.entry, key.name]) > 1:
            slot = OWN
        for list_number, position in positions[key].items():
            assignments[list_number].append(Assignment(position, slot, writer))
    return len(shared_keys), assignments


# Fingerprints are cut to 60 bits, so that they and their negatives fit an int64 and are all above `_NOT_HELD`.
_FINGERPRINT_DIGITS = 15
_NOT_HELD = -(1 << 62)


class _Replica(NamedTuple):
    """A tensor of this rank that other ranks hold too. `Assignment` explains `slot` and `writer`."""

    entry: str
    name: str
    slot: int
    writer: int


class Sharing:
    """Cuts this rank's captured state down to what it has to write.

    The choice of writers is kept from one save to the next, for as long as no rank's tensors change shape.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._planned_structure: list[Any] | None = None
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
        return {name: without_tensors(entry, name, left_to_others) for name, entry in captured.items()}

    def _choose_writers(self, captured: Mapping[str, Captured]) -> None:
        communicator = self._communicator
        # An entry that any rank has marked as per-rank is never shared.
        marked_by_rank = communicator.gather([name for name, entry in captured.items() if entry.per_rank])
        per_rank_entries = communicator.broadcast(list(set().union(*marked_by_rank)))
        own_keys = []
        for name, entry in captured.items():
            if name not in per_rank_entries:
                own_keys += [key_of(name, entry, spec) for spec in entry.specs]

        # Only rank 0 gets the lists of keys, so only its plan has anything in it.
        key_lists = communicator.distinct({"keys": own_keys}).get("keys", [])
        slot_count, assignments_of_lists = assign_writers(key_lists)
        assignments_by_hash = {}
        for (_, keys), assignments in zip(key_lists, assignments_of_lists, strict=True):
            if assignments:
                assignments_by_hash[hash_of_keys(keys)] = assignments
        self._slot_count, assignments_by_hash = communicator.broadcast((slot_count, assignments_by_hash))

        self._replicas = []
        for position, slot, writer in assignments_by_hash.get(hash_of_keys(own_keys), []):
            if slot != OWN:
                key = own_keys[position]
                self._replicas.append(_Replica(key.entry, key.name, slot, writer))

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


def key_of(entry_name: str, entry: Captured, spec: Spec) -> Key:
    whole_shape, offset = entry.shards.get(spec.name, (spec.shape, (0,) * len(spec.shape)))
    size = prod(spec.shape) * spec.dtype.itemsize
    return Key(entry_name, spec.name, form=f"{spec.dtype}{whole_shape}", box=f"{offset}{spec.shape}", size=size)


def hash_of_keys(keys: Any) -> str:
    """Return a hash of a list of keys, by which each rank finds its own assignments in the plan."""
    return digest(json.dumps(keys).encode())


def without_tensors(entry: Captured, entry_name: str, left_to_others: set[tuple[str, str]]) -> Captured:
    """Return the entry without the tensors that are listed, as (entry, name), in `left_to_others`."""
    specs = [spec for spec in entry.specs if (entry_name, spec.name) not in left_to_others]
    return replace(entry, specs=specs, tensors={spec.name: entry.tensors[spec.name] for spec in specs})
