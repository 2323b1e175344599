"""One pass over a `DataLoader`. It yields what the loader's own iterator would, and can say where it is."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import repeat
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchkeep.loader.part_states import PartStates, has_state
from torchkeep.loader.sampler_recording import SamplerRecording
from torchkeep.loader.worker_pool import NO_WORKER, StreamBatches, TaskResult, WorkerPool

_FAILED_TASK = TaskResult(NO_WORKER, has_batch=False)


class DatasetKind(Enum):
    """How a resume gets to a place in the dataset. The values are stored in checkpoints."""

    INDEXED = "indexed"
    """The sampler is replayed, and no sample is read."""
    STREAM_WITH_STATE = "iterable with state"
    """The dataset's own state is loaded."""
    STREAM = "iterable"
    """The only way is to read up to the place again."""
    UNKNOWN = "unknown"
    """No `DataLoader` was found, so the user's iterable is read up to the place again."""


def dataset_kind(loader: DataLoader[Any] | None) -> DatasetKind:
    if loader is None:
        return DatasetKind.UNKNOWN
    if not isinstance(loader.dataset, IterableDataset):
        return DatasetKind.INDEXED
    if has_state(loader.dataset):
        return DatasetKind.STREAM_WITH_STATE
    return DatasetKind.STREAM


def outermost_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler that yields one item for each batch."""
    if loader.batch_sampler is None:
        return loader.sampler
    return loader.batch_sampler


class LoaderIterator:
    """Replaces the iterator of a `DataLoader`.

    A task is first handed out to a worker, then delivered by `__next__`, and then consumed by training. Workers are
    handed tasks ahead of delivery, and a prefetching wrapper has batches delivered ahead of training. The state
    describes what has been consumed, so that nothing read ahead is lost.
    """

    def __init__(
        self, loader: DataLoader[Any], kind: DatasetKind, pool: WorkerPool, *, has_wrapper: bool, just_loaded: bool
    ) -> None:
        self._loader = loader
        self._kind = kind
        self._pool = pool
        self._just_loaded = just_loaded
        self._lock = threading.RLock()  # A wrapper may read from a thread.
        self._initial_worker_states: list[Any] = []
        self._consumed_count = 0
        self._last_consumed: dict[int, TaskResult] = {}  # By worker.
        self._unconsumed: deque[TaskResult] = deque()
        self._batches_read_again: deque[Any] = deque()  # What a wrapper held at the save, waiting for the new wrapper.
        self._ended_workers: set[int] = set()
        self._ended = False

        self._recording: SamplerRecording | None = None
        reader = pool.reader
        if kind is DatasetKind.INDEXED:
            sampler = outermost_sampler(loader)
            states = PartStates({"order": sampler})
            self._recording = SamplerRecording(sampler, states, yields_indices=True, just_loaded=just_loaded)
        elif kind is DatasetKind.STREAM and pool.size == 0:
            # In this process the stream draws from training's generators, so it is recorded as a sampler is.
            self._recording = SamplerRecording(StreamBatches(reader), reader.part_states(), yields_indices=False)
            reader.items_are_batches = True
        reader.reports_state_before_read = has_wrapper and pool.size == 0

    def begin(self) -> None:
        """Start at the beginning of an epoch."""
        pool, recording = self._pool, self._recording
        self._initial_worker_states = pool.states_between_epochs()
        if recording is None:
            pool.start(self._task_items())
            if pool.size == 0:
                pool.reader.open_stream(just_loaded=self._just_loaded)
        elif self._kind is DatasetKind.INDEXED:
            pool.start(recording, open_items=recording.open)
        else:
            pool.start(recording)
            recording.open()

    def resume(self, saved: Mapping[str, Any], position: int) -> None:
        """Start where `saved` was. The caller puts the generators back afterwards."""
        pool, recording = self._pool, self._recording
        self._initial_worker_states = list(saved["workers"])
        if self._kind is DatasetKind.STREAM and pool.size > 0:
            self._read_and_drop(position)
            return

        self._consumed_count = saved["consumed"]
        unconsumed_items: list[Any] = []
        nothing_left = False
        if recording is not None:
            unconsumed_items = recording.replay(saved["tape"], self._consumed_count)
            nothing_left = recording.ended and not unconsumed_items
        elif pool.size == 0 and saved["main"] is not None:
            pool.reader.restore(saved["main"])
        for worker, state in enumerate(self._initial_worker_states):
            if state and state["stream"] == "ended":
                self._ended_workers.add(worker)

        next_worker = 0
        if pool.size > 0 and self._loader.in_order:
            next_worker = self._consumed_count % pool.size
        pool.start(self._task_items(), first_items=unconsumed_items, first_worker=next_worker)
        self._read_ahead_again(saved["ahead"])
        if saved["ended"] or nothing_left:
            self._ended = True

    def is_exhausted(self) -> bool:
        return self._ended and not self._batches_read_again

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self._batches_read_again:
                return self._batches_read_again.popleft()
            return self._deliver()

    def consume(self) -> bool:
        """Record that training has taken the oldest batch delivered. Return False if there is none."""
        while self._unconsumed:
            result = self._unconsumed.popleft()
            self._consumed_count += 1
            self._last_consumed[result.worker] = result
            if result.has_batch:
                return True
        return False

    def state(self) -> dict[str, Any]:
        """Return the place after the last batch consumed.

        "ahead" has an entry for each batch that a wrapper holds, "tape" is the state of the `SamplerRecording`, and
        "main" is the state of a stream that is read in this process.
        """
        with self._lock:
            pool = self._pool
            held = [result for result in self._unconsumed if result.has_batch]
            state: dict[str, Any] = {
                "consumed": self._consumed_count,
                "ahead": [None] * len(held),
                "ended": self._ended,
                "tape": None,
                "main": None,
                "seed": None,
                "workers": [self._worker_state(worker) for worker in range(pool.size)],
            }
            if self._recording is not None:
                state["tape"] = self._recording.state()
            if pool.size > 0:
                state["seed"] = pool.seed
                return state
            state["ahead"] = [result.state() for result in held]
            if self._recording is None and held:
                state["main"] = state["ahead"][0]
            elif self._recording is None:
                state["main"] = pool.reader.state()
            return state

    def _task_items(self) -> Iterator[Any]:
        if self._recording is None:
            return repeat(None)  # A stream answers any task with its next batch.
        return self._recording

    def _read_and_drop(self, count: int) -> None:
        self._pool.start(self._task_items())
        with suppress(StopIteration):
            for _ in range(count):
                next(self)
                self.consume()

    def _read_ahead_again(self, states_before: list[Mapping[str, Any] | None]) -> None:
        """Read again what a wrapper held when the state was taken, with the generators as they were then."""
        for before in states_before:
            if before is not None:
                self._pool.reader.part_states().restore(before["sources"], only_changed=True)
            with suppress(StopIteration):
                self._batches_read_again.append(self._deliver())

    def _deliver(self) -> Any:
        reader_count = max(self._pool.size, 1)
        while not self._ended and len(self._ended_workers) < reader_count:
            try:
                batch, result = self._pool.next_result()
            except StopIteration:
                break
            except Exception:
                # The loop may catch this and go on, and the task is used up.
                self._unconsumed.append(_FAILED_TASK)
                raise
            self._unconsumed.append(result)
            if result.stream_ended:
                self._ended_workers.add(result.worker)
            if result.has_batch:
                return batch
        self._ended = True
        raise StopIteration

    def _worker_state(self, worker: int) -> Any:
        # A stream without state is read again from the start of the epoch, so that is the state that it needs.
        if worker in self._last_consumed and self._kind is not DatasetKind.STREAM:
            return self._last_consumed[worker].state()
        if worker < len(self._initial_worker_states):
            return self._initial_worker_states[worker]
        return None
