"""One pass over a `DataLoader`. It yields what the loader's own iterator would, and can say where it is."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from itertools import repeat
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchkeep.loader.datasets_private import can_seek, functions_of, has_whole_state, is_hub_stream
from torchkeep.loader.part_states import PartStates, has_state, holds_generator, walk_parts
from torchkeep.loader.replaying import replay_bar
from torchkeep.loader.sampling import RestOfEpoch, SamplerRecording, describe_order, division_of
from torchkeep.loader.worker_pool import NO_WORKER, StreamBatches, TaskResult, WorkerPool

_FAILED_TASK = TaskResult(NO_WORKER, has_batch=False)

MOST_REDONE = 4
"""How many batches that training has taken a resumed wrapper gives again. The first warms it up, the rest check it."""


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


def dataset_kind(loader: DataLoader[Any] | None, *, replay: bool = False) -> DatasetKind:
    if loader is None:
        return DatasetKind.UNKNOWN
    dataset = loader.dataset
    if not isinstance(dataset, IterableDataset):
        return DatasetKind.INDEXED
    if is_hub_stream(dataset):
        # A generator that has moved for rows read ahead cannot be put back to before them.
        has_usable_state = can_seek(dataset) and not any(map(holds_generator, functions_of(dataset, only_ahead=True)))
    else:
        # A dataset that reads from a Hugging Face stream can only pass on that stream's own state.
        inner_streams = [part for _, part in walk_parts({"dataset": dataset}) if is_hub_stream(part)]
        has_usable_state = has_state(dataset) and all(map(has_whole_state, inner_streams))
    if has_usable_state and not replay:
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
        self._recent: deque[TaskResult] = deque()  # Consumed, but `state` can still go back to before them.
        self._most_recent = MOST_REDONE if has_wrapper else 0
        self._last_consumed: dict[int, TaskResult] = {}  # By worker, of those before the recent ones.
        self._unconsumed: deque[TaskResult] = deque()
        self._batches_read_again: deque[Any] = deque()  # What a wrapper held at the save, waiting for the new wrapper.
        self._ended_workers: set[int] = set()
        self._ended = False
        self._rest: Mapping[str, Any] | None = None  # If the epoch was divided again: its order, and how much was seen.

        self.recording: SamplerRecording | None = None
        reader = pool.reader
        if kind is DatasetKind.INDEXED:
            sampler = outermost_sampler(loader)
            states = PartStates({"order": sampler})
            self.recording = SamplerRecording(sampler, states, yields_indices=True, just_loaded=just_loaded)
        elif kind is DatasetKind.STREAM and pool.size == 0:
            # In this process the stream draws from training's generators, so it is recorded as a sampler is.
            self.recording = SamplerRecording(StreamBatches(reader), reader.part_states(), yields_indices=False)
            reader.items_are_batches = True
        reader.reports_state_before_read = has_wrapper and pool.size == 0

    def begin(self, *, leave_out: int = 0) -> None:
        """Start at the beginning of an epoch. `leave_out` is the count with which `pass_over` will be called."""
        pool, recording = self._pool, self.recording
        self._initial_worker_states = pool.states_between_epochs()
        if recording is None:
            pool.start(self._task_items())
            if pool.size == 0:
                pool.reader.open_stream(just_loaded=self._just_loaded)
        elif self._kind is DatasetKind.INDEXED:
            pool.start(recording, open_items=recording.open, leave_out=leave_out)
        else:
            pool.start(recording)
            recording.open()

    def resume(
        self,
        saved: Mapping[str, Any],
        position: int = 0,
        *,
        leave_out: int = 0,
        on_dropped: Callable[[Any], None] | None = None,
        begun_order: Iterator[Any] | None = None,
    ) -> None:
        """Start where `saved` was. The caller puts the generators back afterwards.

        `on_dropped` is given each batch of a stream that has to be read again. `begun_order` is an iteration of the
        sampler to use in place of a new one.
        """
        if saved.get("rest") is not None:
            self._read_rest_of_epoch(saved["rest"])
        if self._kind is not DatasetKind.STREAM:
            on_dropped = None
        pool, recording = self._pool, self.recording
        self._initial_worker_states = list(saved["workers"])
        if self._kind is DatasetKind.STREAM and pool.size > 0:
            self._read_and_drop(position, on_dropped)
            self._keep_recent(0)
            return

        self._consumed_count = saved["consumed"]
        unconsumed_items: list[Any] = []
        nothing_left = False
        if recording is not None:
            unconsumed_items = recording.replay(saved["tape"], self._consumed_count, on_dropped, begun_order)
            nothing_left = recording.ended and not unconsumed_items
        elif pool.size == 0 and saved["main"] is not None:
            pool.reader.restore(saved["main"])
        for worker, state in enumerate(self._initial_worker_states):
            if state and state["stream"] == "ended":
                self._ended_workers.add(worker)

        next_worker = 0
        if pool.size > 0 and self._loader.in_order:
            next_worker = self._consumed_count % pool.size
        pool.start(self._task_items(), first_items=unconsumed_items, first_worker=next_worker, leave_out=leave_out)
        self._read_ahead_again(saved["ahead"])
        if saved["ended"] or nothing_left:
            self._ended = True

    def is_exhausted(self) -> bool:
        return self._ended and not self._batches_read_again

    def has_given_all(self) -> bool:
        """Return whether no batch is left, which may be known before a call has found the end."""
        if self.is_exhausted():
            return True
        with suppress(TypeError):  # It has no length.
            return self._consumed_count + len(self._unconsumed) >= len(self._loader)
        return False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self._batches_read_again:
                return self._batches_read_again.popleft()
            return self._deliver()

    def take(self) -> Any:
        """Return the next batch, for a caller that holds none back from training."""
        batch = next(self)
        self.consume()
        return batch

    def consume(self) -> bool:
        """Record that training has taken the oldest batch delivered. Return False if there is none."""
        while self._unconsumed:
            result = self._unconsumed.popleft()
            self._consumed_count += 1
            self._recent.append(result)
            if result.has_batch:
                self._keep_recent(self._most_recent)
                return True
            if not result.stream_ended:
                self._keep_recent(0)  # It failed or was passed over, and must not be read again.
        return False

    def recent_count(self) -> int:
        """Return the number of batches by which `state` can go back."""
        return sum(result.has_batch for result in self._recent)

    def held_count(self) -> int:
        """Return the number of batches that have been read and that training has not taken."""
        return sum(result.has_batch for result in list(self._unconsumed))

    def pass_over(self, count: int) -> int:
        """Leave out the next batches of an indexed dataset after those held, and return how many there were."""
        with self._lock:
            self._pool.leave_out(count)
            for done in range(count):
                try:
                    _, result = self._pool.next_result()
                    result.has_batch = False
                except StopIteration:
                    return done
                except Exception:  # A worker had been asked for this batch already, and it is not wanted.
                    result = _FAILED_TASK
                self._unconsumed.append(result)
            return count

    def consume_passed_over(self) -> None:
        """Record that training is past the batches that were left out, once it is past those held before them."""
        while self._unconsumed and not self._unconsumed[0].has_batch:
            self._recent.append(self._unconsumed.popleft())
            self._consumed_count += 1
            self._keep_recent(0)

    def state(self, *, before_recent: bool = False) -> dict[str, Any]:
        """Return the place after the last batch consumed, or else as if the recent ones were still held.

        "ahead" has an entry for each batch that a wrapper holds, "tape" is the state of the `SamplerRecording`, and
        "main" is the state of a stream that is read in this process. "progress" says which samples all ranks together
        have seen, and "rest" is the progress at which this pass took over from another division of the data.
        """
        with self._lock:
            pool = self._pool
            results, consumed, last_consumed = list(self._unconsumed), self._consumed_count, self._last_consumed
            if before_recent:
                results, consumed = [*self._recent, *results], consumed - len(self._recent)
            else:
                last_consumed = last_consumed | {result.worker: result for result in self._recent}
            held = [result for result in results if result.has_batch]
            state: dict[str, Any] = {
                "kind": self._kind.value,
                "consumed": consumed,
                "ahead": [None] * len(held),
                "ended": self._ended,
                "tape": None,
                "main": None,
                "seed": None,
                "workers": [self._worker_state(worker, last_consumed) for worker in range(pool.size)],
            }
            if self.recording is not None:
                state["tape"] = self.recording.state()
            if self._kind is DatasetKind.INDEXED:
                state |= {"rest": self._rest, "progress": self._progress(state["tape"])}
            if pool.size > 0:
                state["seed"] = pool.seed
                return state
            state["ahead"] = [result.state() for result in held]
            if self.recording is None and held:
                state["main"] = state["ahead"][0]
            elif self.recording is None:
                state["main"] = pool.reader.state()
            return state

    def _keep_recent(self, batches: int) -> None:
        while self._recent and (not batches or self.recent_count() > batches):
            result = self._recent.popleft()
            self._last_consumed[result.worker] = result

    def _task_items(self) -> Iterator[Any]:
        if self.recording is None:
            return repeat(None)  # A stream answers any task with its next batch.
        return self.recording

    def _read_rest_of_epoch(self, rest: Mapping[str, Any]) -> None:
        division = division_of(self._loader)
        assert division is not None
        sampler = RestOfEpoch(rest["order"], rest["seen"], self._sample_count(), division)
        self.recording = SamplerRecording(sampler, PartStates({}), yields_indices=True)
        self._rest = rest

    def _progress(self, recording: Mapping[str, Any]) -> dict[str, Any] | None:
        division = division_of(self._loader)
        if division is None or not hasattr(self._loader.dataset, "__len__"):
            return None
        samples = self._sample_count()
        start = self._rest or {"order": describe_order(division, recording, samples), "seen": 0}
        if start["order"] is None:
            return None
        first_step = None
        if self._rest is None and self.recording is not None and self.recording.first_items:
            first_step = {"batch": list(self.recording.first_items[0]), "size": division.batch_size * division.ranks}
        seen = start["seen"] + self._consumed_count * division.batch_size * division.ranks
        if self._consumed_count >= len(RestOfEpoch(start["order"], start["seen"], samples, division)):
            seen = samples  # What is left was dropped by `drop_last`.
        return {
            "order": start["order"],
            "first_step": first_step,
            "seen": min(seen, samples),
            "ranks": division.ranks,
            "batch_size": division.batch_size,
        }

    def _sample_count(self) -> int:
        dataset: Any = self._loader.dataset
        return len(dataset)

    def _read_and_drop(self, count: int, on_dropped: Callable[[Any], None] | None) -> None:
        self._pool.start(self._task_items())
        with suppress(StopIteration), replay_bar(count) as advance:
            for _ in range(count):
                batch = self.take()
                if on_dropped is not None:
                    on_dropped(batch)
                advance()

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

    def _worker_state(self, worker: int, last_consumed: Mapping[int, TaskResult]) -> Any:
        # A stream without state is read again from the start of the epoch, so that is the state that it needs.
        if worker in last_consumed and self._kind is not DatasetKind.STREAM:
            return last_consumed[worker].state()
        if worker < len(self._initial_worker_states):
            return self._initial_worker_states[worker]
        return None
