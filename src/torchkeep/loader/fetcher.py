"""Read one batch as a `DataLoader` would, in a worker or in the main process, and report the state with it."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from torchkeep.loader.sources import Sources


class Task(NamedTuple):
    iteration: int
    """Tells a persistent worker that a new epoch has begun."""
    item: Any


class Report:
    """What came of a task. Not a container, so that `pin_memory` leaves it alone."""

    def __init__(self, worker: int, *, has_batch: bool, ended: bool = False, frozen: bytes | None = None) -> None:
        self.worker, self.has_batch, self.ended, self._frozen = worker, has_batch, ended, frozen

    def state(self) -> dict[str, Any] | None:
        # These bytes came from our own worker a moment ago; they are never stored.
        return None if self._frozen is None else pickle.loads(self._frozen)


class Fetcher(Dataset[tuple[Any, Report]]):
    """The dataset, collated. An iterable one answers each task with its next batch, whatever the item."""

    def __init__(self, loader: DataLoader[Any], states: Sequence[Mapping[str, Any] | None]) -> None:
        self._dataset: Any = loader.dataset
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn
        self._batched, self._size, self._drop_last = (
            loader.batch_sampler is not None,
            loader.batch_size,
            loader.drop_last,
        )
        self._states = states
        self._sources: Sources | None = None
        self._iteration = 0
        self._samples: Iterator[Any] = iter(())
        self._may_be_spent = False
        self.stream = "unopened"
        self.reports_before = False
        """In the main process: report the state from before each read, for batches that are read ahead."""
        self.passes_through = False
        """In the main process: the items are finished batches."""

    def start_worker(self, worker: int) -> None:
        # torch has no public way to show the user's code its own dataset there.
        object.__setattr__(get_worker_info(), "dataset", self._dataset)
        if self._init is not None:
            self._init(worker)
        if worker < len(self._states) and (state := self._states[worker]) is not None:
            self.restore(state)

    def state(self) -> dict[str, Any]:
        return {"sources": self.sources().snapshot(), "stream": self.stream}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.sources().restore(state["sources"])
        self.stream, self._may_be_spent = state["stream"], state["stream"] == "unopened"
        if self.stream == "open":
            self._samples = iter(self._dataset)
            # The unbroken run did not open the dataset here, so what that drew is put back.
            self.sources().restore(state["sources"], only_changed=True)

    def sources(self) -> Sources:
        if self._sources is None:
            self._sources = Sources({"dataset": self._dataset, "collate_fn": self._collate})
        return self._sources

    def open(self, *, reloaded: bool = False) -> None:
        self._samples, self.stream = iter(self._dataset), "open"
        self._may_be_spent |= reloaded

    def __getitem__(self, task: Task | None) -> tuple[Any, Report]:
        info = get_worker_info()
        if task is None:
            return None, Report(-1, has_batch=False)
        if self.passes_through:
            return task.item, Report(0, has_batch=True)
        frozen = pickle.dumps(self.state()) if self.reports_before else None
        if isinstance(self._dataset, IterableDataset):
            if task.iteration != self._iteration or self.stream == "unopened":
                self._iteration = task.iteration
                self.open()
            batches = self.next_batch()
        else:
            batches = [self._collate(self._look_up(task.item))]
        if info is not None:
            # Frozen at once: the queue sends it later, from a thread, when the dataset has moved on.
            frozen = pickle.dumps(self.state())
        report = Report(info.id if info else 0, has_batch=bool(batches), ended=self.stream == "ended", frozen=frozen)
        return (batches[0] if batches else None), report

    def next_batch(self) -> list[Any]:
        """The iterable dataset's next batch, in a list that is empty when there is none."""
        if self.stream == "ended":
            return []
        wanted = self._size or 1
        samples = list(islice(self._samples, wanted))
        if self._may_be_spent and not samples:
            # A state taken after one epoch may continue that one, which is over, and not begin the next.
            self.open()
            samples = list(islice(self._samples, wanted))
        self._may_be_spent = False
        if len(samples) < wanted:
            self.stream = "ended"
            if self._drop_last or not samples:
                return []
        return [self._collate(samples if self._batched else samples[0])]

    def _look_up(self, index: Any) -> Any:
        if not self._batched:
            return self._dataset[index]
        if getattr(self._dataset, "__getitems__", None):
            return self._dataset.__getitems__(index)
        return [self._dataset[i] for i in index]


class Batches:
    """An iterable dataset's batches, read in this process."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher

    def __iter__(self) -> "Batches":
        self._fetcher.open()
        return self

    def __next__(self) -> Any:
        for batch in self._fetcher.next_batch():
            return batch
        raise StopIteration
