"""Make the rest of a sampler's order again in another process.

With the same loader, a `SamplerRecording` runs the sampler again, with the generators as they were when it drew.

With another number of ranks or another batch size, `RestOfEpoch` takes the sampler's place. The usual samplers all cut
one order of the whole dataset into steps, and share out each step among the ranks. So what has been seen is a prefix of
that order, and a few values say how to make the order again.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from torchkeep.errors import warn_inexact
from torchkeep.loader.part_states import PartStates, Snapshot, walk_parts
from torchkeep.loader.replaying import replay_bar
from torchkeep.state.generators import from_bytes

# A note is up to 10 kB, so not all are kept. The first ones fix a shuffled order, and the last ones fix what a sampler
# is about to yield.
_FIRST_NOTES = 8
_MOST_NOTES = 128
_CHECKED_ITEMS = 16
_MOST_FIRST_ITEMS = 256  # More than workers read ahead.


class SamplerRecording:
    """One iteration of a sampler, or of any other iterable that a resume has to run again.

    Training draws from the same generators between two items. So when an item draws from a generator that has moved
    since the iterator last used it, the generator's state is noted, and a replay sets it again before that item.
    If the items are indices, the latest are fingerprinted, so that a replay can tell whether it came out the same.
    """

    def __init__(
        self, iterable: Iterable[Any], part_states: PartStates, *, yields_indices: bool, just_loaded: bool = False
    ) -> None:
        self._iterable = iterable
        self._part_states = part_states
        self._yields_indices = yields_indices
        self._reopen_if_empty = just_loaded
        self._may_draw_later = not _draws_only_for_first_item(iterable)
        self._iterator: Iterator[Any] = iter(())
        self._start: Snapshot = {}
        self._generators_as_left: Snapshot = {}  # Each as it was when the iterator last used it.
        self._counters_as_left: Snapshot = {}
        self._notes: list[dict[str, Any]] = []
        self._has_all_notes = True
        self._fingerprints: deque[int] = deque(maxlen=_CHECKED_ITEMS)
        self._count = 0
        self.ended = False
        self.first_items: list[Any] = []
        """Only if the items are indices."""

    def open(self) -> None:
        """Start at the first item."""
        self._start = self._part_states.snapshot()
        self._iterator = iter(self._iterable)
        self._generators_as_left = self._part_states.generators()
        self._counters_as_left = self._part_states.counters()

    def __iter__(self) -> "SamplerRecording":
        return self

    def __next__(self) -> Any:
        if self.ended or (self._count > 0 and not self._may_draw_later):
            return self._next_item()
        item_number = self._count
        before = self._part_states.generators()
        counters_before = self._part_states.counters()
        try:
            return self._next_item()
        finally:
            self._note_draws(item_number, before, counters_before)

    def state(self) -> dict[str, Any]:
        return {
            "start": self._start,
            "notes": list(self._notes),
            "complete": self._has_all_notes,
            "count": self._count,
            "ended": self.ended,
            "check": list(self._fingerprints),
        }

    def from_the_start(self) -> Iterator[Any] | None:
        """Return all items of this same iteration, or None if it has yielded none yet, or too many to remember."""
        if not 0 < self._count <= len(self.first_items):
            return None
        return chain(self.first_items, self._iterator)

    def replay(
        self,
        saved: Mapping[str, Any],
        consumed: int,
        on_dropped: Callable[[Any], None] | None = None,
        begun: Iterator[Any] | None = None,
    ) -> list[Any]:
        """Start where `saved` was, and return the items that it had yielded after the first `consumed`.

        The parts and the generators are left disturbed, for the caller to put back. `begun` is an iteration to use in
        place of a new one.
        """
        calls = saved["count"]
        if saved["ended"]:
            calls += 1  # The call that finds the end counts too, because a sampler may draw in it.
        self._part_states.restore(saved["start"])
        self._reopen_if_empty = True
        self._start = saved["start"]
        self._has_all_notes = saved["complete"]
        self._notes = [note for note in saved["notes"] if note["item"] < calls]
        self._iterator = begun or iter(self._iterable)

        noted_generators = {note["item"]: note["generators"] for note in self._notes}
        unconsumed = []
        # Indices are quick to make, so only batches get a bar.
        with suppress(StopIteration), replay_bar(0 if self._yields_indices else calls) as advance:
            for item_number in range(calls):
                if item_number in noted_generators:
                    self._part_states.restore(noted_generators[item_number])
                item = self._next_item()
                if item_number >= consumed:
                    unconsumed.append(item)
                elif on_dropped is not None:
                    on_dropped(item)
                advance()
        self._counters_as_left = self._part_states.counters()
        self._generators_as_left = self._part_states.generators()
        self._warn_if_order_differs(saved["check"])
        return unconsumed

    def _next_item(self) -> Any:
        if self.ended:
            raise StopIteration
        try:
            item = next(self._iterator)
        except StopIteration:
            if self._reopen_if_empty and self._count == 0:
                # A state taken after one iteration may continue that one, which is over, and not begin the next.
                self._iterator = iter(self._iterable)
                self._reopen_if_empty = False
                return self._next_item()
            self.ended = True
            raise
        self._count += 1
        if self._yields_indices:
            self._fingerprints.append(_fingerprint(item))
            if self._count <= _MOST_FIRST_ITEMS:
                self.first_items.append(item)
        return item

    def _note_draws(self, item_number: int, before: Snapshot, counters_before: Snapshot) -> None:
        """Note the state of each generator that this item drew from, if something else had moved it.

        So is a counter noted that something else had moved, as `set_epoch` does to a sampler that never ends.
        """
        moved_by_others = dict(counters_before.items() - self._counters_as_left.items())
        self._counters_as_left = self._part_states.counters()
        for name, state in self._part_states.generators().items():
            if state == before[name]:
                continue
            if before[name] != self._generators_as_left.get(name):
                moved_by_others[name] = before[name]
            self._generators_as_left[name] = state
        if not moved_by_others:
            return
        self._notes.append({"item": item_number, "generators": moved_by_others})
        if len(self._notes) > _MOST_NOTES:
            del self._notes[_FIRST_NOTES]
            self._has_all_notes = False

    def _warn_if_order_differs(self, saved_fingerprints: Iterable[int] | None) -> None:
        if not self._yields_indices or saved_fingerprints is None:
            return
        if list(saved_fingerprints) == list(self._fingerprints):
            return
        if self._has_all_notes:
            reason = "it has random state of its own that cannot be restored, or it has been changed"
        else:
            reason = "it draws all through the epoch from a generator that training uses too"
        warn_inexact(
            f"The sampler {_name_of(self._iterable)} does not repeat the order it had when saved: {reason}. The "
            "resume is not exact, and this epoch may repeat or miss samples. Keep a generator of its own in an "
            "attribute of the sampler, or give it `state_dict` and `load_state_dict`."
        )


def plain_recording(start: Snapshot, count: int, before_latest: Sequence[Snapshot] = ()) -> dict[str, Any]:
    """Return the state of a recording that knows only the states at its start, and before its latest items."""
    first = count - len(before_latest)
    notes = [{"item": item, "generators": states} for item, states in enumerate(before_latest, first)]
    return {"start": start, "notes": notes, "complete": False, "count": count, "ended": False, "check": None}


def cut_recording(saved: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Return the state of a recording, changed to replay `count` items and not to check them."""
    return {**saved, "count": count, "ended": False, "check": None}


def _name_of(sampler: Any) -> str:
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    return type(sampler).__name__


def _draws_only_for_first_item(sampler: Any) -> bool:
    """Return whether this is one of the usual samplers, which are spared the cost of watching each item."""
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is RandomSampler:
        return sampler.generator is None
    return type(sampler) in (SequentialSampler, DistributedSampler)


def _fingerprint(indices: Any) -> int:
    """Return a number that is the same for the same indices in any process, or 0 if there can be none."""
    try:
        array = np.asarray(indices)
    except (ValueError, TypeError, RuntimeError):
        return 0
    if array.dtype.kind in "iu":
        return zlib.crc32(array.astype("<i8").tobytes())
    if array.dtype.hasobject:
        return 0  # Other objects print their address, which differs in every process.
    return zlib.crc32(repr(array.tolist()).encode())


class Division(NamedTuple):
    """How a loader shares out the order."""

    sampler: Any
    """The sampler that makes the order."""
    path: str
    ranks: int
    rank: int
    batch_size: int
    """For one rank."""
    drops_short_batch: bool
    drops_uneven_rest: bool
    pads: bool


def division_of(loader: DataLoader[Any]) -> Division | None:
    """Return how the loader shares out its samples, or None if its samplers are not the usual ones."""
    batches: Any = loader.batch_sampler
    shard = None
    if _class_of(batches) == "accelerate.data_loader.BatchSamplerShard":
        shard, batches = batches, batches.batch_sampler
    if type(batches) is not BatchSampler and _class_of(batches) != "torchdata.stateful_dataloader.sampler.BatchSampler":
        return None
    sampler = batches.sampler
    # Accelerate puts its own sampler in two places, and its state is saved under the first.
    path = next((path for path, part in walk_parts({"order": loader.batch_sampler}) if part is sampler), "")
    alone = Division(sampler, path, 1, 0, batches.batch_size, batches.drop_last, drops_uneven_rest=False, pads=True)
    if shard is not None:
        if isinstance(sampler, DistributedSampler):
            return None
        batch_size = batches.batch_size
        if shard.split_batches:
            batch_size //= shard.num_processes
        return alone._replace(
            ranks=shard.num_processes,
            rank=shard.process_index,
            batch_size=batch_size,
            drops_uneven_rest=batches.drop_last,
            pads=shard.even_batches,
        )
    if _is_distributed_sampler(sampler):
        return alone._replace(ranks=sampler.num_replicas, rank=sampler.rank, drops_uneven_rest=sampler.drop_last)
    return alone


def describe_order(division: Division, recording: Mapping[str, Any], samples: int) -> dict[str, Any] | None:
    """Return the values from which the order of a recorded pass can be made again, or None if there are none."""
    sampler = division.sampler
    before_first_item = dict(recording["start"])
    for note in recording["notes"]:
        if note["item"] == 0:
            before_first_item |= note["generators"]
    epoch = before_first_item.get(f"{division.path}.epoch", 0)
    if _is_distributed_sampler(sampler) and len(sampler.dataset) == samples:
        if not sampler.shuffle:
            return {}
        return {"seed": int(sampler.seed + epoch)}
    if type(sampler) is SequentialSampler and len(sampler) == samples:
        return {}
    if getattr(sampler, "replacement", True) or getattr(sampler, "num_samples", None) != samples:
        return None
    if _class_of(sampler) == "accelerate.data_loader.SeedableRandomSampler":
        return {"seed": int(sampler.initial_seed + epoch)}
    if type(sampler) is RandomSampler and sampler.generator is None:
        return {"seed_from": before_first_item["torch"]}
    is_torchdatas = _class_of(sampler) == "torchdata.stateful_dataloader.sampler.RandomSampler"
    if (type(sampler) is RandomSampler or is_torchdatas) and sampler.generator.device.type == "cpu":
        return {"generator": before_first_item[f"{division.path}.generator"]}
    return None


def order_begins_with(order: Mapping[str, Any], samples: int, first_step: Mapping[str, Any] | None) -> bool:
    """Return whether the order that is made again has a batch of the epoch's first step in that step."""
    if first_step is None:
        return True
    return set(first_step["batch"]) <= set(_make_order(order, samples)[: first_step["size"]])


class RestOfEpoch:
    """A batch sampler for this rank's share of the samples that come after the first `seen` of an order."""

    def __init__(self, order: Mapping[str, Any], seen: int, samples: int, division: Division) -> None:
        self._order, self._seen, self._samples, self._division = order, seen, samples, division

    def __iter__(self) -> Iterator[list[int]]:
        rest = _make_order(self._order, self._samples)[self._seen :]
        share = [rest[place % len(rest)] for place in self._places()]
        return iter(BatchSampler(share, self._division.batch_size, self._division.drops_short_batch))

    def __len__(self) -> int:
        return len(BatchSampler(self._places(), self._division.batch_size, self._division.drops_short_batch))

    def _places(self) -> range:
        """Return this rank's places in the rest. Those past its end are padding, so that all ranks take as many."""
        division = self._division
        end = self._samples - self._seen
        if division.drops_uneven_rest:
            end -= end % division.ranks
        elif division.pads:
            end += -end % division.ranks
        return range(division.rank, end, division.ranks)


def _make_order(order: Mapping[str, Any], samples: int) -> list[int]:
    generator = torch.Generator()
    if "seed" in order:
        generator.manual_seed(order["seed"])
    elif "generator" in order:
        generator.set_state(from_bytes(order["generator"]))
    elif "seed_from" in order:
        # This is how a `RandomSampler` without a generator makes one.
        generator.set_state(from_bytes(order["seed_from"]))
        generator.manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)))
    else:
        return list(range(samples))
    return torch.randperm(samples, generator=generator, device="cpu").tolist()


def _is_distributed_sampler(sampler: Any) -> bool:
    if _class_of(sampler) == "torchdata.stateful_dataloader.sampler.StatefulDistributedSampler":
        return True
    return isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__


def _class_of(part: Any) -> str:
    return f"{type(part).__module__}.{type(part).__name__}"
