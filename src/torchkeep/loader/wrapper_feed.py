"""Bring a wrapper, such as a prefetcher, back to where it was, although its `__iter__` has to start from the top.

A resumed wrapper does some things again that the unbroken run did earlier: whatever comes before it asks for the
loader's iterator, and its work on the batches that it held. For both, the generators are lent the states that they had
back then, and get their own states back as soon as the wrapper has caught up.

It also redoes the last batches that training took. That brings back what it remembers of the batch before, and shows
whether it can be resumed at all: one that shuffles or drops batches does not give the same ones again.

A wrapper that counts its batches where no attribute shows it, as with `enumerate`, would count from 0 again. Its
iterator is searched for such a count, and then the pass is resumed by a replay.
"""

import gc
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FrameType, GeneratorType
from typing import Any

from torchkeep.loader.changed_attributes import Changes, is_wrapper
from torchkeep.loader.loader_iterator import MOST_REDONE, LoaderIterator
from torchkeep.loader.part_states import Snapshot
from torchkeep.loader.pipeline import Pipeline
from torchkeep.loader.quick_states import global_states
from torchkeep.loader.replaying import batch_fingerprint
from torchkeep.state.libraries import package_name
from torchkeep.state.randomness import GlobalGenerators, accelerator_state

_COUNTING_ITERATORS = (enumerate, itertools.islice, itertools.count, type(iter(range(0))))
_HARMLESS_COUNTERS = ("accelerate", "tqdm")  # No batch depends on what these packages count.
_MOST_DEPTH = 8


class WrapperFeed(Iterator[Any]):
    """What a wrapper gets from `iter(loader)`. It notes the generators' states for each batch that it gives."""

    def __init__(self, pipeline: Pipeline, open_iterator: Callable[[], LoaderIterator]) -> None:
        self._pipeline = pipeline
        self._open_iterator = open_iterator
        self._iterator: LoaderIterator | None = None
        self._thread = threading.current_thread()  # What another thread draws cannot be repeated in any case.
        self._notes: deque[Snapshot | None] = deque()  # The generators just after each of the latest batches.
        self._uses_accelerator = bool(accelerator_state())
        self._lookahead: int | None = None  # The number of batches that the wrapper read for its first.
        self._is_read_by_thread = False
        self.is_in_step = True
        """Whether the wrapper gives one batch for each that it reads, apart from a fixed number that it holds."""
        self._call: dict[str, Any] = {}  # The generators and the wrapper's counters when it was asked for a batch.
        self._calls: deque[dict[str, Any]] = deque(maxlen=2 * MOST_REDONE)  # The same for its latest batches.
        self._early_integers: list[dict[str, int]] = []  # The wrapper's hidden ones, after each of its first batches.
        self._start: Snapshot = {}
        self._saved_notes: deque[Snapshot | None] = deque()
        self._saved_counters: Changes | None = None
        self._own_states: Snapshot | None = None  # Those of the generators, while they have others.

    def resume(self, saved: Mapping[str, Any], start: Snapshot) -> None:
        """Prepare to catch up with `saved`. `start` has the states with which the pass began."""
        held = len(saved["feed"]["ahead"])
        self._saved_notes = deque(saved.get("drawn", [None] * held)[:held])
        self._saved_counters = saved.get("wrapper_counters")
        generators = self._generators()
        self._start = {name: state for name, state in start.items() if name in generators}

    def iterate_wrapper(self) -> Iterator[Any]:
        """Return the wrapper's iterator."""
        self._lend(self._start)
        try:
            batches = iter(self._pipeline.iterable)
        finally:
            self._give_back()
        if self._iterator is None and self._start:
            return self._starting_lazily(batches)
        return batches

    def redo(self, saved: Mapping[str, Any], open_wrapper: Callable[[], None], next_batch: Callable[[], Any]) -> bool:
        """Have the wrapper give the batches before the saved place again. Return False if it had too few."""
        own_states = self._generators()
        try:
            open_wrapper()
            next_batch()
            for call in saved["calls"][len(saved["calls"]) - saved["count"] + 1 :]:
                self._set_generators(call["generators"])
                self._pipeline.attributes.update(call["counters"])
                next_batch()
        except StopIteration:
            return False
        finally:
            self._set_generators(own_states)
        self._calls = deque(saved["calls"], self._calls.maxlen)
        self._pipeline.attributes.update(saved["wrapper_counters"])
        return True

    def open(self) -> "WrapperFeed":
        """Answer the wrapper's call of `iter(loader)`."""
        if threading.current_thread() is self._thread:
            self._give_back()
        self._iterator = self._open_iterator()
        return self

    def __len__(self) -> int:
        assert self._iterator is not None
        return len(self._iterator)

    def __length_hint__(self) -> int:
        """Return 0 if the loader is known to have no batch left."""
        return int(self._iterator is not None and not self._iterator.has_given_all())

    def __next__(self) -> Any:
        assert self._iterator is not None
        if not self.is_in_step:
            return self._iterator.take()
        if threading.current_thread() is not self._thread:
            self._is_read_by_thread = True
            return next(self._iterator)
        self._give_back()
        if self._saved_notes:
            note = self._saved_notes.popleft()
            batch = next(self._iterator)
            self._notes.append(note)
            self._lend(note)
            return batch
        self._restore_counters()
        batch = next(self._iterator)
        self._notes.append(self._generators())
        return batch

    def wrapper_is_called(self) -> None:
        self._call = {
            "generators": self._generators(),
            "counters": self._pipeline.attributes.counters(of_wrappers=True),
        }

    def wrapper_returned(self) -> None:
        """Take note that the wrapper has yielded a batch, or has ended."""
        self._give_back()
        self._restore_counters()

    def count_batch(self, batches: Iterator[Any]) -> None:
        """Record that training has taken a batch of the wrapper's iterator, and see whether that is still in step."""
        self._calls.append(self._call)
        if not self.is_in_step:
            return
        if self._iterator is None or self._counts_batches(batches):
            self.is_in_step = False
            return
        held = self._iterator.held_count()  # The batch just yielded is among them.
        if self._lookahead is None:
            self._lookahead = held
            self._uses_accelerator = bool(accelerator_state())
        has_dropped = held > self._lookahead and not self._is_read_by_thread
        self.is_in_step = self._iterator.consume() and not has_dropped
        while len(self._notes) > held + MOST_REDONE:
            self._notes.popleft()

    def state(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Return what `resume` needs, given the state of the loader's iterator."""
        held = len(feed["ahead"])
        notes = [*self._notes, *self._saved_notes][::-1][:held][::-1]
        counters = self._saved_counters or self._pipeline.attributes.counters(of_wrappers=True)
        return {"feed": feed, "drawn": [None] * (held - len(notes)) + notes, "wrapper_counters": counters}

    def state_to_redo(self, position: int) -> dict[str, Any] | None:
        """Return what `resume` and then `redo` need, or None if the latest batches cannot be read again."""
        count = min(position, MOST_REDONE)
        if self._iterator is None or not count or self._iterator.recent_count() != count:
            return None
        return self.state(self._iterator.state(before_recent=True)) | {"count": count, "calls": list(self._calls)}

    def buffers(self, batches: Iterator[Any]) -> list[list[int]]:
        """Return the fingerprints of what is in each list that may be the wrapper's store of batches read ahead."""
        if self._iterator is None or self._is_read_by_thread:
            return []
        size = self._iterator.held_count()
        values = [value for each in _iterators_in(batches) for value in _variables_of(each).values()]
        stores = [value for value in values if type(value) in (list, deque) and len(value) == size > 1]
        return [[batch_fingerprint(item) for item in store] for store in stores]

    def generators_before_latest(self) -> list[Snapshot]:
        """Return the states of the generators before each of the wrapper's latest batches."""
        return [call["generators"] for call in self._calls]

    def _counts_batches(self, batches: Iterator[Any]) -> bool:
        """Return whether the iterator holds an `enumerate` or the like, or a variable that grows with each batch."""
        if len(self._early_integers) == MOST_REDONE:
            return False
        iterators = _iterators_in(batches)
        hidden = [each for each in iterators if not self._pipeline.attributes.is_watched(each)]
        self._early_integers.append(
            {
                f"{id(each)}.{name}": value
                for each in hidden
                for name, value in _variables_of(each).items()
                if type(value) is int
            }
        )
        if len(self._early_integers) < MOST_REDONE:
            return any(isinstance(each, _COUNTING_ITERATORS) for each in iterators)
        for name in set(self._early_integers[0]).intersection(*self._early_integers):
            values = [integers[name] for integers in self._early_integers]
            steps = [later - earlier for earlier, later in itertools.pairwise(values)]
            if min(steps) > 0 or max(steps) < 0:
                return True
        return False

    def _starting_lazily(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches of a wrapper that is a generator, and so does nothing until it is asked for one."""
        self._lend(self._start)
        # `yield from` would call the wrapper's `__iter__` again if it is its own iterator.
        with suppress(StopIteration):
            while True:
                yield next(batches)

    def _generators(self) -> Snapshot:
        states = global_states() | self._pipeline.part_states.own_generators(_belongs_to_wrapper)
        if self._uses_accelerator:
            states |= accelerator_state()
        return states

    def _set_generators(self, states: Snapshot) -> None:
        GlobalGenerators().load_state_dict(states)
        self._pipeline.part_states.restore(states)

    def _lend(self, states: Snapshot | None) -> None:
        if states:
            self._own_states = self._generators()
            self._set_generators(states)

    def _give_back(self) -> None:
        states, self._own_states = self._own_states, None
        if states is not None:
            self._set_generators(states)

    def _restore_counters(self) -> None:
        counters, self._saved_counters = self._saved_counters, None
        if counters is not None:
            self._pipeline.attributes.update(counters)


def _iterators_in(batches: Iterator[Any]) -> list[Any]:
    """Return the iterator, and those that it reads from, as far as the loader's."""
    found: dict[int, Any] = {}
    level: list[Any] = [batches]
    for _ in range(_MOST_DEPTH):
        iterators = [each for each in level if isinstance(each, Iterator) and id(each) not in found]
        iterators = [each for each in iterators if not isinstance(each, WrapperFeed)]
        found |= {id(each): each for each in iterators}
        level = [inner for each in iterators for inner in _held_by(each)]
    return list(found.values())


def _held_by(iterator: Any) -> Iterator[Any]:
    """Yield what an iterator refers to. Only the garbage collector knows what a `for` in a generator runs over."""
    yield from getattr(iterator, "__dict__", {}).values()
    for inner in gc.get_referents(iterator):
        if type(inner) in (tuple, FrameType):  # `zip` has a tuple of iterators, and a generator in Python 3.10 a frame.
            yield from gc.get_referents(inner)
        else:
            yield inner


def _variables_of(iterator: Any) -> Mapping[str, Any]:
    """Return the local variables of a generator, or the attributes of another iterator."""
    if not isinstance(iterator, GeneratorType):
        return getattr(iterator, "__dict__", {})
    frame = iterator.gi_frame
    if frame is None or package_name(frame.f_globals.get("__name__")) in _HARMLESS_COUNTERS:
        return {}
    return frame.f_locals


def _belongs_to_wrapper(generator_path: str) -> bool:
    """Return whether a generator is a wrapper's own. The loader's `generator` is for its sampler and its workers."""
    return is_wrapper(generator_path.partition(".")[0]) and generator_path != "loader.generator"
