"""Record what an iterator drew from the generators, so that another process can bring it to the same point."""

import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from torchkeep.errors import warn
from torchkeep.loader.sources import Snapshot, Sources

# A note is up to 10 kB. The first ones fix a shuffled order, and the last ones what a sampler is about to yield.
_FIRST_NOTES, _MOST_NOTES = 8, 128
_CHECKED_ITEMS = 16


class SamplerRecording:
    """One iteration of `iterable`.

    Training draws from the same generators between items. So when an item draws from a generator that has moved since
    the iterator last used it, the generator's state is noted, and a replay sets it again before that item.
    """

    def __init__(self, iterable: Iterable[Any], sources: Sources, *, indices: bool, reloaded: bool = False) -> None:
        self._iterable, self._sources, self._indices, self._reloaded = iterable, sources, indices, reloaded
        self._watched = not _draws_only_at_first(iterable)
        self._iterator: Iterator[Any] = iter(())
        self._start: Snapshot = {}
        self._expected: Snapshot = {}
        self._notes: list[dict[str, Any]] = []
        self._complete = True
        self._recent: deque[int] = deque(maxlen=_CHECKED_ITEMS)
        self._count = 0
        self.ended = False

    def open(self) -> None:
        self._start = self._sources.snapshot()
        self._iterator = iter(self._iterable)
        self._expected = self._sources.generators()

    def __iter__(self) -> "SamplerRecording":
        return self

    def __next__(self) -> Any:
        if self.ended or (self._count and not self._watched):
            return self._pull()
        with self._noting():
            return self._pull()

    def state(self) -> dict[str, Any]:
        return {
            "start": self._start,
            "notes": list(self._notes),
            "complete": self._complete,
            "count": self._count,
            "ended": self.ended,
            "check": list(self._recent),
        }

    def replay(self, saved: Mapping[str, Any], used: int) -> list[Any]:
        """Come to where `saved` was, and return the items after the first `used`. Leaves the sources disturbed."""
        self._sources.restore(saved["start"])
        self._reloaded = True
        self._start, self._complete = saved["start"], saved["complete"]
        self._notes = [note for note in saved["notes"] if note["item"] < saved["count"] + saved["ended"]]
        self._iterator = iter(self._iterable)
        notes = {note["item"]: note["generators"] for note in self._notes}
        unused = []
        with suppress(StopIteration):
            # The call that finds the end counts too: a sampler may draw in it.
            for item in range(saved["count"] + saved["ended"]):
                if item in notes:
                    self._sources.restore(notes[item])
                value = self._pull()
                if item >= used:
                    unused.append(value)
        self._expected = self._sources.generators()
        self._check(saved)
        return unused

    def _check(self, saved: Mapping[str, Any]) -> None:
        if not self._indices or saved["check"] is None or list(saved["check"]) == list(self._recent):
            return
        reason = (
            "it has random state of its own that cannot be restored, or it has been changed"
            if self._complete
            else "it draws all through the epoch from a generator that training uses too"
        )
        warn(
            f"The sampler does not repeat the order it had when saved: {reason}. The resume is not exact, and this "
            "epoch may repeat or miss samples. Keep a generator of its own in an attribute of the sampler, or give "
            "it `state_dict` and `load_state_dict`."
        )

    def _pull(self) -> Any:
        if self.ended:
            raise StopIteration
        try:
            value = next(self._iterator)
        except StopIteration:
            if self._reloaded and not self._count:
                # A state taken after one iteration may continue that one, which is over, and not begin the next.
                self._reloaded, self._iterator = False, iter(self._iterable)
                return self._pull()
            self.ended = True
            raise
        self._count += 1
        if self._indices:
            self._recent.append(_fingerprint(value))
        return value

    @contextmanager
    def _noting(self) -> Iterator[None]:
        item, before = self._count, self._sources.generators()
        try:
            yield
        finally:
            drawn = {name: state for name, state in self._sources.generators().items() if state != before[name]}
            if moved := {name: before[name] for name in drawn if before[name] != self._expected.get(name)}:
                self._notes.append({"item": item, "generators": moved})
                if len(self._notes) > _MOST_NOTES:
                    del self._notes[_FIRST_NOTES]
                    self._complete = False
            self._expected |= drawn


def plain_replay(start: Snapshot, count: int) -> dict[str, Any]:
    """The state of a tape that knows only where the iteration began and how far it went."""
    return {"start": start, "notes": [], "complete": False, "count": count, "ended": False, "check": None}


def _draws_only_at_first(sampler: Any) -> bool:
    """Watching the generators costs 0.2 ms an item, which the usual samplers are spared."""
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is RandomSampler:
        return sampler.generator is None
    return type(sampler) in (SequentialSampler, DistributedSampler)


def _fingerprint(index: Any) -> int:
    try:
        array = np.asarray(index)
    except (ValueError, TypeError, RuntimeError):
        return 0
    if array.dtype.kind in "iu":
        return zlib.crc32(array.astype("<i8").tobytes())
    # Other objects print their address, which differs in every process.
    return 0 if array.dtype.hasobject else zlib.crc32(repr(array.tolist()).encode())
