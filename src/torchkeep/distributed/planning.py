"""Chooses one rank to write each tensor that several ranks hold, so that all write about as much."""

import heapq
from typing import NamedTuple

from torchkeep.distributed.communicator import Variants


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


def plan(key_lists: Variants) -> tuple[int, list[list[Assignment]]]:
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
