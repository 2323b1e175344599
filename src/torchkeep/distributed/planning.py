"""Who writes what several ranks hold."""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchkeep.distributed.communicator import Variants


class Key(NamedTuple):
    """A tensor, or a shard of one. Ranks that have the same key may well have the same values."""

    entry: str
    name: str
    form: str
    """The dtype and shape of the whole tensor."""
    box: str
    size: int


OWN = -1
"""In place of a slot: ranks have tensors of different forms under its name, so each writes its own."""


def plan(structures: Variants) -> tuple[int, list[list[tuple[int, int, int]]]]:
    """Given each distinct list of keys, give every key that several ranks hold a slot and a writer.

    Returns the number of slots, and for each list its (position, slot, writer). The work grows with the number of
    keys in those lists, and not with the number of ranks that share one.
    """
    holders: dict[Key, list[tuple[int, int]]] = {}
    forms: dict[tuple[str, str], set[str]] = {}
    for structure, (_, keys) in enumerate(structures):
        for position, key in enumerate(map(Key._make, keys)):
            holders.setdefault(key, []).append((structure, position))
            forms.setdefault(key[:2], set()).add(key.form)

    plans: list[list[tuple[int, int, int]]] = [[] for _ in structures]
    loads: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    shared = [key for key, places in holders.items() if len(places) > 1 or len(structures[places[0][0]][0]) > 1]
    for slot, key in enumerate(sorted(shared, key=lambda key: -key.size)):
        cohort = tuple(structure for structure, _ in holders[key])
        if cohort not in loads:
            loads[cohort] = sorted((0, rank) for rank in _ranks(structures, cohort))
        load, writer = loads[cohort][0]
        heapq.heapreplace(loads[cohort], (load + key.size, writer))
        for structure, position in holders[key]:
            plans[structure].append((position, slot if len(forms[key[:2]]) == 1 else OWN, writer))
    return len(shared), plans


def _ranks(structures: Sequence[tuple[list[int], Any]], cohort: tuple[int, ...]) -> list[int]:
    return [rank for structure in cohort for rank in structures[structure][0]]
