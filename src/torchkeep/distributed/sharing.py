"""Cutting a rank's captured state down to its share of the writing."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch

from torchkeep.distributed import planning
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import warn
from torchkeep.manifest.hashing import digest
from torchkeep.names import listed
from torchkeep.tensors import fingerprints, raw
from torchkeep.tensors.layout import Spec
from torchkeep.tree import Captured

_NOT_HELD = -(1 << 62)


class Sharing:
    """The plan is kept from one save to the next, for as long as no rank's tensors change shape."""

    def __init__(self, team: Communicator) -> None:
        self._team = team
        self._structure: Any = None
        self._slots = 0
        self._has_warned = False
        self._shared: list[tuple[str, str, int, int]] = []

    def share_of(self, captured: Mapping[str, Captured], kept_equal: Collection[int] = ()) -> Mapping[str, Captured]:
        """Tensors at the addresses in `kept_equal`, and replicas of shards, are compared only by a sample."""
        if self._team.size == 1:
            return captured
        structure = [(name, e.per_rank or (e.specs, e.shards)) for name, e in captured.items()]
        if self._team.maximum("planning a save", [structure != self._structure])[0]:
            self._plan(captured)
            self._structure = structure
        differs = self._compare(captured, kept_equal)
        self._warn_of_parameters(captured, differs)
        others = {
            (e, name) for e, name, slot, writer in self._shared if writer != self._team.rank and not differs[slot]
        }
        return {name: _without(entry, name, others) for name, entry in captured.items()}

    def _plan(self, captured: Mapping[str, Captured]) -> None:
        declared = self._team.gather([name for name, entry in captured.items() if entry.per_rank])
        apart = self._team.broadcast(list({name for names in declared for name in names}))
        keys = [
            _key(name, entry, spec) for name, entry in captured.items() if name not in apart for spec in entry.specs
        ]
        structures = self._team.distinct({"keys": keys}).get("keys", [])
        slots, plans = planning.plan(structures)
        by_keys = {_name_of(held): plan for (_, held), plan in zip(structures, plans, strict=True) if plan}
        self._slots, by_keys = self._team.broadcast((slots, by_keys))
        mine = by_keys.get(_name_of(keys), [])
        self._shared = [(*keys[at][:2], slot, writer) for at, slot, writer in mine if slot != planning.OWN]

    def _warn_of_parameters(self, captured: Mapping[str, Captured], differs: list[bool]) -> None:
        if self._has_warned or not any(differs):
            return
        weights = {(name, spec.name) for name, entry in captured.items() for spec in entry.specs if spec.watched}
        if names := [f"{e}.{name}" for e, name, slot, _ in self._shared if differs[slot] and (e, name) in weights]:
            self._has_warned = True
            warn(
                f"Parameters of one name differ between the ranks: {listed(names, 3)}. Each rank gets its own back, "
                "but other layouts and load_weights get only the first. Give each its own name, or say per_rank()."
            )

    def _compare(self, captured: Mapping[str, Captured], kept_equal: Collection[int]) -> list[bool]:
        """For each slot, whether the ranks that hold it have different values."""
        if not self._slots:
            return []
        sampled: list[tuple[str, str, int, int]] = []
        whole: list[tuple[str, str, int, int]] = []
        for held in self._shared:
            of, name = captured[held[0]], held[1]
            (sampled if name in of.shards or of.tensors[name].data_ptr() in kept_equal else whole).append(held)
        marks = [
            *fingerprints.of_samples([captured[entry].tensors[name] for entry, name, _, _ in sampled]),
            *(fingerprints.of_whole(captured[entry].tensors[name]) for entry, name, _, _ in whole),
        ]
        slots = [slot for _, _, slot, _ in (*sampled, *whole)]
        numbers = torch.tensor([int(mark[:15], 16) for mark in marks], dtype=torch.int64, device=raw.CPU)
        bounds = torch.full((2, self._slots), _NOT_HELD, device=raw.CPU)
        bounds[0, slots], bounds[1, slots] = numbers, -numbers
        self._team.maximum_in_place(bounds)
        return (bounds[0] != -bounds[1]).tolist()


def _key(name: str, entry: Captured, spec: Spec) -> planning.Key:
    shape, offset = entry.shards.get(spec.name, (spec.shape, (0,) * len(spec.shape)))
    size = prod(spec.shape) * spec.dtype.itemsize
    return planning.Key(name, spec.name, f"{spec.dtype}{shape}", f"{offset}{spec.shape}", size)


def _name_of(keys: Any) -> str:
    return digest(json.dumps(keys).encode())


def _without(entry: Captured, name: str, others: set[tuple[str, str]]) -> Captured:
    specs = [spec for spec in entry.specs if (name, spec.name) not in others]
    return replace(entry, specs=specs, tensors={spec.name: entry.tensors[spec.name] for spec in specs})
