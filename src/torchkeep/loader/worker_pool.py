"""Read batches as the user's `DataLoader` would, and report the reading process's state with each.

The user's `DataLoader` is never iterated. One of our own, with the same settings, runs the tasks. This relies on what
torch does without promising it, which the tests pin: an iterator asks for the sampler's iterator and then draws its
workers' seed; with workers it then asks again; and tasks go round the workers in turn, a fixed number ahead.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, repeat
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from torchkeep.loader.changed_attributes import ChangedAttributes, Changes
from torchkeep.loader.datasets_private import SeekableStream, forget_loaded_state, is_hub_stream
from torchkeep.loader.part_states import PartStates, is_trusted, walk_parts
from torchkeep.state.generators import from_bytes, to_bytes
from torchkeep.torch_private import set_worker_dataset

WorkerStates = Sequence[Mapping[str, Any] | None]

NO_WORKER = -1
"""The worker in the result of a task that read nothing."""


class ReadTask(NamedTuple):
    """A request for one batch."""

    pass_number: int
    """Tells a persistent worker that a new pass has begun."""
    item: Any
    """What the sampler yielded."""


class TaskResult:
    """What came of a task, apart from the batch. It is not a container, so that `pin_memory` leaves it alone."""

    def __init__(
        self, worker: int, *, has_batch: bool, stream_ended: bool = False, state: dict[str, Any] | bytes | None = None
    ) -> None:
        self.worker = worker
        self.has_batch = has_batch
        self.stream_ended = stream_ended
        self._state = state
        self.attributes: Changes | None = None
        """What a persistent worker's stream has changed, with the first and the last task of a pass."""

    def state(self) -> dict[str, Any] | None:
        if not isinstance(self._state, bytes):
            return self._state
        # These bytes came from our own worker a moment ago; they are never stored.
        return pickle.loads(self._state)


class BatchReader(Dataset[tuple[Any, TaskResult]]):
    """The dataset of our `DataLoader`. It answers a task with a collated batch of the user's dataset.

    Each worker has its own copy. An iterable dataset answers each task with its next batch, whatever the item.
    """

    def __init__(self, loader: DataLoader[Any], worker_states: WorkerStates, *, replays: bool) -> None:
        self._dataset: Any = loader.dataset
        self._replays = replays
        self._source: Any = self._dataset  # What is iterated in place of an iterable dataset.
        if is_hub_stream(self._dataset) and not replays:
            self._source = SeekableStream(self._dataset)
        self._is_persistent = loader.persistent_workers
        self._attributes: ChangedAttributes | None = None  # Only in a worker.
        self._counters: Changes = {}
        self._collate_fn = loader.collate_fn
        self._worker_init_fn = loader.worker_init_fn
        self._is_batched = loader.batch_sampler is not None
        self._batch_size = loader.batch_size
        self._drop_last = loader.drop_last
        self._worker_states = worker_states
        self._part_states: PartStates | None = None
        self._pass_number = 0
        self._samples: Iterator[Any] = iter(())
        self._stream: Literal["unopened", "open", "ended"] = "unopened"
        self._reopen_if_empty = False
        self.reports_state_before_read = False
        """In the main process: report the state from before each read, for batches that a wrapper reads ahead."""
        self.items_are_batches = False
        """In the main process: the item of each task is the finished batch."""

    def start_worker(self, worker: int) -> None:
        set_worker_dataset(self._dataset)  # The user's code expects its own dataset there, and not this one.
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
        # The epoch of a Hugging Face stream is in memory that all processes share, and the main one restores it.
        parts = walk_parts({"dataset": self._dataset, "collate_fn": self._collate_fn})
        watched = {path: part for path, part in parts if not is_trusted(part, replays=self._replays)}
        self._attributes = ChangedAttributes(counters_only=not (self._is_persistent and self._replays))
        self._attributes.watch({path: part for path, part in watched.items() if not is_hub_stream(part)})
        state = _state_of_worker(self._worker_states, worker)
        if state is not None:
            self._attributes.update(state.get("attributes", {}))
            self._attributes.update(state.get("counters", {}))
            self.restore(state)

    def part_states(self) -> PartStates:
        """Return the states of the dataset and `collate_fn`, which are found on first use, in the reading process."""
        if self._part_states is None:
            self._part_states = PartStates(
                {"dataset": self._source, "collate_fn": self._collate_fn}, replays=self._replays
            )
        return self._part_states

    def state(self) -> dict[str, Any]:
        part_states = self.part_states()
        if part_states.has_new_attributes():
            part_states.find_generators(nested=False)
            if self._attributes is not None:
                self._counters = self._attributes.counters(of_wrappers=False)
        state = {"sources": part_states.snapshot(), "stream": self._stream}
        if self._attributes is not None:
            state["counters"] = self._counters
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        self.part_states().restore(state["sources"])
        self._stream = state["stream"]
        self._reopen_if_empty = self._stream == "unopened"
        if self._stream == "open":
            self._samples = iter(self._source)
            # The unbroken run did not open the dataset here, so what that drew is put back.
            self.part_states().restore(state["sources"], only_changed=True)

    def open_stream(self, *, just_loaded: bool = False) -> None:
        """Begin a pass over an iterable dataset."""
        if isinstance(self._source, SeekableStream):
            self._source.rewind()
        elif not self._replays:
            for _, part in walk_parts({"dataset": self._dataset}):
                if is_hub_stream(part):
                    forget_loaded_state(part)
        self._samples = iter(self._source)
        self._stream = "open"
        if just_loaded:
            self._reopen_if_empty = True

    def __getitem__(self, task: ReadTask | None) -> tuple[Any, TaskResult]:
        if task is None:
            return None, TaskResult(NO_WORKER, has_batch=False)
        if self.items_are_batches:
            return task.item, TaskResult(0, has_batch=True)
        state: dict[str, Any] | bytes | None = None
        if self.reports_state_before_read:
            state = self.state()

        begins_stream = False
        if isinstance(self._dataset, IterableDataset):
            begins_stream = task.pass_number != self._pass_number or self._stream == "unopened"
            if begins_stream:
                self._pass_number = task.pass_number
                self.open_stream()
            has_batch, batch = self.read_stream()
        else:
            has_batch, batch = True, self._collate_fn(self._look_up(task.item))

        worker = 0
        worker_info = get_worker_info()
        if worker_info is not None:
            worker = worker_info.id
            # Pickled at once, because the queue sends it later, from a thread, when the dataset has moved on.
            state = pickle.dumps(self.state())
        stream_ended = self._stream == "ended"
        result = TaskResult(worker, has_batch=has_batch, stream_ended=stream_ended, state=state)
        if self._attributes is not None and self._is_persistent and self._replays and (begins_stream or stream_ended):
            result.attributes = self._attributes.changes()
        return batch, result

    def read_stream(self) -> tuple[bool, Any]:
        """Return whether the iterable dataset has another batch, and that batch, which may itself be None."""
        if self._stream == "ended":
            return False, None
        wanted = self._batch_size or 1
        samples = list(islice(self._samples, wanted))
        if self._reopen_if_empty and not samples:
            # A state taken after one epoch may continue that one, which is over, and not begin the next.
            self.open_stream()
            samples = list(islice(self._samples, wanted))
        self._reopen_if_empty = False
        if len(samples) < wanted:
            self._stream = "ended"
            if self._drop_last or not samples:
                return False, None
        if self._is_batched:
            return True, self._collate_fn(samples)
        return True, self._collate_fn(samples[0])

    def _look_up(self, item: Any) -> Any:
        if not self._is_batched:
            return self._dataset[item]
        if getattr(self._dataset, "__getitems__", None):
            return self._dataset.__getitems__(item)
        return [self._dataset[index] for index in item]


class StreamBatches:
    """An iterable dataset's batches, read in this process."""

    def __init__(self, reader: BatchReader) -> None:
        self._reader = reader

    def __iter__(self) -> "StreamBatches":
        self._reader.open_stream()
        return self

    def __next__(self) -> Any:
        has_batch, batch = self._reader.read_stream()
        if not has_batch:
            raise StopIteration
        return batch


class _TaskSampler:
    """The sampler of our `DataLoader`. It refers to nothing that owns workers, so they stop as soon as dropped."""

    def __init__(self, generator: torch.Generator | None) -> None:
        self._generator = generator
        self.seed: bytes | None = None
        self.pass_number = -1
        self.open_items: Callable[[], None] | None = None
        self.first_tasks: deque[ReadTask | None] = deque()
        self.items: Iterator[Any] = iter(())
        self.handed_out = 0
        self.to_leave_out = 0
        """How many of the next items get an empty task, which reads nothing."""

    def __iter__(self) -> "_TaskSampler":
        if self.open_items is not None:
            self.open_items()
        if self.seed is None:
            self.seed = to_bytes(self._state_that_draws_the_seed())
        return self

    def _state_that_draws_the_seed(self) -> torch.Tensor:
        """torch draws the workers' seed next, on the default device."""
        if self._generator is not None:
            return self._generator.get_state()
        device = torch.get_default_device()
        if device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(device).get_rng_state(device)

    def __next__(self) -> ReadTask | None:
        if not self.first_tasks:
            self.first_tasks.append(ReadTask(self.pass_number, next(self.items)))
        task = self.first_tasks.popleft()
        self.handed_out += 1
        if task is not None and self.to_leave_out:
            self.to_leave_out -= 1
            return None
        return task


class WorkerPool:
    """The worker processes of one pass or, if they are persistent, of all. With a size of 0, this process reads."""

    def __init__(
        self, loader: DataLoader[Any], seed: bytes | None = None, states: WorkerStates = (), *, replays: bool = False
    ) -> None:
        self.size = loader.num_workers
        self.reader = BatchReader(loader, states, replays=replays)
        self._saved_states = states
        self._has_saved_seed = seed is not None
        self._latest_results: dict[int, TaskResult] = {}  # By worker.
        self._latest_attributes: dict[int, Changes] = {}
        self._results: Iterator[Any] | None = None
        self._answered = 0
        generator = loader.generator
        if seed is not None:
            # A saved seed comes from a generator of its own, because the run's generator has made this draw already.
            device = getattr(generator, "device", torch.get_default_device())
            generator = torch.Generator(device).set_state(from_bytes(seed))
        prefetch_factor = None
        if self.size > 0:
            prefetch_factor = loader.prefetch_factor or 2
        self._sampler = _TaskSampler(generator)
        self._loader = DataLoader(
            self.reader,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            worker_init_fn=self.reader.start_worker,
            generator=generator,
            num_workers=self.size,
            persistent_workers=loader.persistent_workers and self.size > 0,
            prefetch_factor=prefetch_factor,
            multiprocessing_context=loader.multiprocessing_context,
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            timeout=loader.timeout,
            in_order=loader.in_order,
        )

    @property
    def seed(self) -> bytes | None:
        """The state of the generator from which the workers' seed was drawn."""
        return self._sampler.seed

    def start(
        self,
        items: Iterator[Any],
        *,
        open_items: Callable[[], None] | None = None,
        first_items: Sequence[Any] = (),
        first_worker: int = 0,
        leave_out: int = 0,
    ) -> None:
        """Begin a pass with a task for each of `first_items` and then of `items`. The first goes to `first_worker`.

        `open_items` is called wherever torch would ask the user's sampler for its iterator. Nothing is read for the
        first `leave_out` items.
        """
        self._drain()
        if open_items is not None and self._has_saved_seed:
            # The unbroken run's workers exist by now, and it would ask the sampler once.
            open_items()
            open_items = None
        sampler = self._sampler
        sampler.pass_number += 1
        sampler.items = items
        sampler.to_leave_out = leave_out
        sampler.handed_out = self._answered = 0
        sampler.open_items = open_items
        # torch starts with worker 0, so each worker before `first_worker` gets an empty task.
        sampler.first_tasks = deque(repeat(None, first_worker))
        sampler.first_tasks.extend(ReadTask(sampler.pass_number, item) for item in first_items)
        self._results = iter(self._loader)
        for _ in range(first_worker):
            self.next_result()

    def next_result(self) -> tuple[Any, TaskResult]:
        """Return the batch and the result of the next task, or raise `StopIteration`."""
        if self._results is None:
            raise StopIteration
        self._answered += 1
        batch, result = next(self._results)
        self._latest_results[result.worker] = result
        if result.attributes is not None:
            self._latest_attributes[result.worker] = result.attributes
        return batch, result

    def leave_out(self, count: int) -> None:
        """Read nothing for the next `count` results, apart from those that workers have been asked for already."""
        under_way = max(self._sampler.handed_out - self._answered, 0)
        self._sampler.to_leave_out = max(count - under_way, 0)

    def states_between_epochs(self) -> list[Mapping[str, Any] | None]:
        """End the pass under way, and return the state with which each worker would begin the next."""
        self._drain()
        states: list[Mapping[str, Any] | None] = []
        for worker in range(self.size):
            state = _state_of_worker(self._saved_states, worker)
            if worker in self._latest_results:
                state = self._latest_results[worker].state()
            if state is not None:
                state = {**state, "stream": "unopened"}
                if worker in self._latest_attributes:
                    state["attributes"] = self._latest_attributes[worker]
            states.append(state)
        return states

    def _drain(self) -> None:
        """Collect what persistent workers read ahead of a `break`, because their generators have moved by that much."""
        self._sampler.items = iter(())
        self._sampler.first_tasks.clear()
        # Nobody asked for these batches, so their errors are dropped, as a DataLoader drops them.
        with suppress(Exception):
            while True:
                self.next_result()
        self._results = None


def _state_of_worker(states: WorkerStates, worker: int) -> Mapping[str, Any] | None:
    if worker < len(states):
        return states[worker]
    return None


def _unchanged(result: Any) -> Any:
    return result
