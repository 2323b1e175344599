"""Bring a wrapper, such as a prefetcher, back to where it was, although its `__iter__` has to start from the top.

A resumed wrapper does two things again that the unbroken run did earlier: whatever comes before it asks for the
loader's iterator, and its work on the batches that it held. For both, the generators are lent the states that they had
back then, and get their own states back as soon as the wrapper has caught up.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torchkeep.loader.changed_attributes import Changes
from torchkeep.loader.loader_iterator import LoaderIterator
from torchkeep.loader.part_states import Snapshot
from torchkeep.loader.pipeline import Pipeline
from torchkeep.state.randomness import GlobalGenerators


class WrapperFeed(Iterator[Any]):
    """What a wrapper gets from `iter(loader)`. It notes what the wrapper draws for each batch that it is given."""

    def __init__(self, pipeline: Pipeline, open_iterator: Callable[[], LoaderIterator]) -> None:
        self._pipeline = pipeline
        self._open_iterator = open_iterator
        self._iterator: LoaderIterator | None = None
        self._thread = threading.current_thread()  # What another thread draws cannot be repeated in any case.
        self._notes: deque[Snapshot | None] = deque()  # For each batch given: the generators, if it drew from them.
        self._at_delivery: Snapshot | None = None
        self._holds_batches = True  # Until that is known.
        self._start: Snapshot = {}
        self._saved_notes: deque[Snapshot | None] = deque()
        self._saved_counters: Changes | None = None
        self._own_states: Snapshot | None = None  # Those of the generators, while they have others.

    def resume(self, saved: Mapping[str, Any], start: Snapshot) -> None:
        """Prepare to catch up with `saved`. `start` has the states with which the pass began."""
        held = len(saved["feed"]["ahead"])
        self._saved_notes = deque(saved.get("drawn", [None] * held)[:held])
        self._saved_counters = saved.get("wrapper_counters")
        generators = self._pipeline.part_states.generators()
        self._start = {name: state for name, state in start.items() if name in generators}

    def iterate_wrapper(self) -> Iterator[Any]:
        """Return the wrapper's iterator."""
        self._lend(self._start)
        try:
            batches = iter(self._pipeline.iterable)
        finally:
            self._finish_note()
            self._give_back()
        if self._iterator is None and self._start:
            return self._starting_lazily(batches)
        return batches

    def open(self) -> "WrapperFeed":
        """Answer the wrapper's call of `iter(loader)`."""
        if threading.current_thread() is self._thread:
            self._give_back()
        self._iterator = self._open_iterator()
        return self

    def __len__(self) -> int:
        assert self._iterator is not None
        return len(self._iterator)

    def __next__(self) -> Any:
        assert self._iterator is not None
        if threading.current_thread() is not self._thread:
            return next(self._iterator)
        self._finish_note()
        self._give_back()
        if self._saved_notes:
            note = self._saved_notes.popleft()
            batch = next(self._iterator)
            self._notes.append(note)
            self._lend(note)
            return batch
        self._restore_counters()
        batch = next(self._iterator)
        if self._holds_batches:
            self._at_delivery = self._generators()
        return batch

    def wrapper_returned(self) -> None:
        """Take note that the wrapper has yielded a batch, or has ended."""
        self._finish_note()
        self._give_back()
        self._restore_counters()
        if self._iterator is not None:
            held = self._iterator.held_count()  # The batch just yielded is among them.
            self._holds_batches = held > 1
            while len(self._notes) > held:
                self._notes.popleft()

    def state(self, held: int) -> dict[str, Any]:
        notes = [*self._notes, *self._saved_notes][::-1][:held][::-1]
        counters = self._saved_counters or self._pipeline.attributes.counters(of_wrappers=True)
        return {"drawn": [None] * (held - len(notes)) + notes, "wrapper_counters": counters}

    def _starting_lazily(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches of a wrapper that is a generator, and so does nothing until it is asked for one."""
        self._lend(self._start)
        # `yield from` would call the wrapper's `__iter__` again if it is its own iterator.
        with suppress(StopIteration):
            while True:
                yield next(batches)

    def _generators(self) -> Snapshot:
        return GlobalGenerators().state_dict() | self._pipeline.part_states.own_generators()

    def _set_generators(self, states: Snapshot) -> None:
        GlobalGenerators().load_state_dict(states)
        self._pipeline.part_states.restore({name: states[name] for name in states if "." in name})

    def _finish_note(self) -> None:
        before, self._at_delivery = self._at_delivery, None
        if before is None:
            return
        if self._generators() == before:
            self._notes.append(None)
        else:
            self._notes.append(before)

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
