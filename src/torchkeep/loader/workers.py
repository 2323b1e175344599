"""A `DataLoader` of our own with the user's settings, which runs the tasks. The user's is never iterated.

This leans on what torch does without promising it, and the tests pin: an iterator asks for the sampler's iterator,
then draws its workers' seed; with workers it asks again; tasks go round the workers in turn, a fixed number ahead.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchkeep.loader.fetcher import Fetcher, Report, Task
from torchkeep.state.randomness import from_bytes, to_bytes

WorkerStates = Sequence[Mapping[str, Any] | None]


class _Tasks:
    """The sampler of our `DataLoader`. It refers to nothing that owns workers, so they stop as soon as dropped."""

    def __init__(self, generator: torch.Generator | None) -> None:
        self.generator = generator
        self.seed: bytes | None = None
        self.iteration = -1
        self.on_iter: Callable[[], None] | None = None
        self.first: deque[Task | None] = deque()
        self.items: Iterator[Any] = iter(())

    def __iter__(self) -> "_Tasks":
        if self.on_iter is not None:
            self.on_iter()
        if self.seed is None:
            self.seed = to_bytes((self.generator or torch.default_generator).get_state())
        return self

    def __next__(self) -> Task | None:
        return self.first.popleft() if self.first else Task(self.iteration, next(self.items))


class Workers:
    """The processes of one epoch or, if persistent, of all. With `num_workers=0`, this process alone."""

    def __init__(self, loader: DataLoader[Any], seed: bytes | None = None, states: WorkerStates = ()) -> None:
        self.count = loader.num_workers
        self.fetcher = Fetcher(loader, states)
        self._restored = states
        self._latest: dict[int, Report] = {}
        self._results: Iterator[Any] | None = None
        self._seeded = seed is not None
        # A saved seed comes from a generator of its own: the run's has made this draw already.
        generator = loader.generator if seed is None else torch.Generator().set_state(from_bytes(seed))
        self._tasks = _Tasks(generator)
        self._loader = DataLoader(
            self.fetcher,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            worker_init_fn=self.fetcher.start_worker,
            generator=generator,
            num_workers=self.count,
            persistent_workers=loader.persistent_workers and self.count > 0,
            prefetch_factor=(loader.prefetch_factor or 2) if self.count else None,
            multiprocessing_context=loader.multiprocessing_context,
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            timeout=loader.timeout,
            in_order=loader.in_order,
        )

    @property
    def seed(self) -> bytes | None:
        """The state of the generator from which the workers' seed was drawn."""
        return self._tasks.seed

    def start(
        self, items: Iterator[Any], open_items: Callable[[], None] | None, *, turn: int = 0, first: Sequence[Any] = ()
    ) -> None:
        """Begin an epoch with the items of `first` and then of `items`. The first goes to worker `turn`."""
        self._finish()
        tasks = self._tasks
        if open_items is not None and self._seeded:
            # The unbroken run's workers exist by now, and it would ask the sampler once.
            open_items()
            open_items = None
        tasks.iteration += 1
        tasks.items, tasks.on_iter = items, open_items
        tasks.first = deque([*repeat(None, turn), *(Task(tasks.iteration, item) for item in first)])
        self._results = iter(self._loader)

    def fetch(self) -> tuple[Any, Report]:
        if self._results is None:
            raise StopIteration
        batch, report = next(self._results)
        self._latest[report.worker] = report
        return batch, report

    def states(self) -> list[dict[str, Any] | None]:
        """Each worker's state between two epochs."""
        self._finish()
        states: list[dict[str, Any] | None] = []
        for worker in range(self.count):
            restored = self._restored[worker] if worker < len(self._restored) else None
            state = self._latest[worker].state() if worker in self._latest else restored
            states.append(None if state is None else {**state, "stream": "unopened"})
        return states

    def _finish(self) -> None:
        """Collect what persistent workers read ahead of a `break`: their generators have moved by that much."""
        self._tasks.items = iter(())
        self._tasks.first.clear()
        # Nobody asked for these batches, so their errors are dropped, as a DataLoader drops them.
        with suppress(Exception):
            while True:
                self.fetch()
        self._results = None


def _unchanged(result: Any) -> Any:
    return result
