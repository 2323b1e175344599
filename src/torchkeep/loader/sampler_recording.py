"""Record what an iterator drew from the generators, so that another process can bring it to the same point."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from torchkeep.errors import warn_inexact
from torchkeep.loader.part_states import PartStates, Snapshot
from torchkeep.loader.replaying import replay_bar

# A note is up to 10 kB, so not all are kept. The first ones fix a shuffled order, and the last ones fix what a sampler
# is about to yield.
_FIRST_NOTES = 8
_MOST_NOTES = 128
_CHECKED_ITEMS = 16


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

    def replay(
        self, saved: Mapping[str, Any], consumed: int, on_dropped: Callable[[Any], None] | None = None
    ) -> list[Any]:
        """Start where `saved` was, and return the items that it had yielded after the first `consumed`.

        The parts and the generators are left disturbed, for the caller to put back.
        """
        calls = saved["count"]
        if saved["ended"]:
            calls += 1  # The call that finds the end counts too, because a sampler may draw in it.
        self._part_states.restore(saved["start"])
        self._reopen_if_empty = True
        self._start = saved["start"]
        self._has_all_notes = saved["complete"]
        self._notes = [note for note in saved["notes"] if note["item"] < calls]
        self._iterator = iter(self._iterable)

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


def plain_recording(start: Snapshot, count: int) -> dict[str, Any]:
    """Return the state of a recording that knows only where the iteration began and how far it went."""
    return {"start": start, "notes": [], "complete": False, "count": count, "ended": False, "check": None}


def cut_recording(saved: Mapping[str, Any], count: int) -> dict[str, Any]:
    """Return the state of a recording, changed to replay `count` items and not to check them."""
    return {**saved, "count": count, "ended": False, "check": None}


def _name_of(sampler: Any) -> str:
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    return type(sampler).__name__


def _draws_only_for_first_item(sampler: Any) -> bool:
    """Return whether this is one of the usual samplers, which are spared the 0.2 ms that watching an item costs."""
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
