"""All that is known about the streams of Hugging Face `datasets`, private parts included. Tested with 5.2.

A stream is a tree of stages, such as a source, a shuffle and a `map`. Its own `state_dict` has two faults. It leaves
out what some stages hold, above all the shuffle buffer. And a state that was loaded once is applied to every later
pass. So the user's stream is never given a state. Each pass reads a copy of it, in which every stage that loses
something is behind a `_CountedStage`.
"""

import copy
import gc
import inspect
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any

from torch.utils.data import get_worker_info

from torchkeep.loader.replaying import batch_fingerprint, replay_bar
from torchkeep.state.libraries import class_if_imported
from torchkeep.state.randomness import host_state

_MAPS = {"MappedExamplesIterable", "FilteredExamplesIterable"}
_MIXERS = {"CyclingMultiSourcesExamplesIterable", "RandomlyCyclingMultiSourcesExamplesIterable"}
_STAGES_WITH_WHOLE_STATE = {
    *_MAPS,
    *_MIXERS,
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FormattedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "SkipExamplesIterable",
    "StepExamplesIterable",
    "TakeExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
_MOST_COLUMNS = 32
_WATCHED_CALLS = 101
"""So many first calls of a function are watched for random draws, and then one in so many."""
_PASSED_ON = {"features", "is_typed", "num_shards", "sleep_on_threads_shutdown", "split_shard_indices_by_worker"}


def is_hub_stream(dataset: Any) -> bool:
    """Return whether this is a `datasets.IterableDataset`, without importing the library."""
    return isinstance(dataset, class_if_imported("datasets.iterable_dataset", "IterableDataset"))


def has_whole_state(stream: Any) -> bool:
    """Return whether the stream's own `state_dict` leaves nothing out."""
    return all(map(_keeps_whole_state, _stages(stream._ex_iterable)))


def has_shuffle_buffer(stream: Any) -> bool:
    return any(_kind(stage) == "BufferShuffledExamplesIterable" for stage in _stages(stream._ex_iterable))


def can_seek(stream: Any) -> bool:
    """Return whether `SeekableStream` suits the stream.

    It does not if a counted stage would have to call the user's functions again. That takes as long as reading the
    batches again, and only that repeats their random numbers.
    """
    counted = [stage for stage in _stages(stream._ex_iterable) if not _keeps_whole_state(stage)]
    return not any(_kind(inner) in _MAPS for stage in counted for inner in _stages(stage))


def functions_of(stream: Any, *, only_ahead: bool = False) -> list[Callable[..., Any]]:
    """Return the user's `map` and `filter` functions with their arguments, or only those that run ahead of training."""
    stages = list(_stages(stream._ex_iterable))
    if only_ahead:
        stages = [inner for stage in stages if _reads_ahead(stage) for inner in _stages(stage)]
    maps = [stage for stage in stages if _kind(stage) in _MAPS]
    return [partial(getattr(stage, "mask_function", stage.function), **stage.fn_kwargs) for stage in maps]


def node_count(stream: Any) -> int:
    """Return the number of nodes that `split_dataset_by_node` was given, or 1 if it was not called."""
    return getattr(stream._distributed, "world_size", 1)


def seeds_of(streams: list[Any]) -> int | None:
    """Return a checksum of the seeds of the streams' shuffles and random interleaves, or None if they have none."""
    stages = [stage for stream in streams for stage in _stages(stream._ex_iterable)]
    states = [stage.generator.bit_generator.state for stage in stages if hasattr(stage, "generator")]
    if not states:
        return None
    return zlib.crc32(repr(states).encode())


def forget_loaded_state(stream: Any) -> None:
    """Make the next pass begin at the beginning, for a stream to which the user's own dataset gave a state."""
    stream.load_state_dict(None)


def why_inexact(state: Any) -> str | None:
    """Return what keeps a `SeekableStream` from going on exactly from this state, if anything does."""
    if not isinstance(state, Mapping):
        return None
    if state.get("draws_ahead"):
        return "draws random numbers for samples that it reads ahead, as a batched `map` does, and draws them again now"
    if state.get("carries_rows"):
        return "has a batched `map` that keeps a list from one call to the next, such as a remainder, which is now lost"
    return None


class SeekableStream:
    """Yields the samples of a stream, and has a `state_dict` that is whole and applies to one pass only."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._copy: Any = None  # It is set once the pass has given a sample.
        self._start: Mapping[str, Any] = {"stages": None, "counted": True, "draws_ahead": False}
        self._draws_ahead = False
        self._carries_rows = False
        self._unwatched_turns = 0  # It is odd while code runs that may draw freely: training, or a plain `map`.

    def state_dict(self) -> dict[str, Any]:
        if self._copy is None:
            return dict(self._start)
        faults = {"draws_ahead": self._draws_ahead, "carries_rows": self._carries_rows}
        return {**self._start, "stages": self._copy.state_dict(), **faults}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "stages" not in state:  # The first release stored the stream's own state.
            state = {"stages": state, "counted": False, "draws_ahead": False}
        self._start, self._copy = state, None

    def rewind(self) -> None:
        """Make the next pass begin at the beginning."""
        self.load_state_dict({"stages": None, "counted": True, "draws_ahead": False})

    def __iter__(self) -> Iterator[Any]:
        self._draws_ahead = self._start["draws_ahead"]
        self._carries_rows = self._start.get("carries_rows", False)
        self._unwatched_turns = 0
        stream = self._copy_of_stream()
        for sample in stream:
            self._copy = stream
            self._unwatched_turns += 1
            yield sample
            self._unwatched_turns += 1
        self._unwatched_turns += 1

    def _copy_of_stream(self) -> Any:
        stream: Any = object.__new__(type(self.stream))
        vars(stream).update(vars(self.stream))
        stream._ex_iterable = self._copy_of_stage(stream._ex_iterable, is_read_ahead=False)
        if self._start["stages"] is None:
            return stream
        state = copy.deepcopy(self._start["stages"])
        stream.load_state_dict(state)
        if get_worker_info() is not None:
            # A worker loads the state twice, and the first time into stages that are not yet cut down to its share.
            # That fails if the share has fewer sources.
            stream.load_state_dict(None)
            whole = stream._prepare_ex_iterable_for_iteration()
            stream._prepare_ex_iterable_for_iteration = lambda: whole
            stream.load_state_dict(state)
        return stream

    def _copy_of_stage(self, stage: Any, *, is_read_ahead: bool) -> Any:
        """Copy a stage and those below it. A resume computes again what had been read ahead of the last sample."""
        stage = copy.copy(stage)
        is_counted = self._start["counted"] and not _keeps_whole_state(stage)
        is_read_ahead = is_read_ahead or _reads_ahead(stage)
        if _kind(stage) == "MappedExamplesIterable" and stage.batched:
            stage.function = partial(self._call_watching_lists, stage.function)
        # A filter that is copied for another epoch or a worker makes its `function` anew from `mask_function`.
        for name in vars(stage).keys() & {"function", "mask_function"}:
            if is_read_ahead:
                setattr(stage, name, self._watched_function(getattr(stage, name)))
            else:
                setattr(stage, name, partial(self._call_unwatched, getattr(stage, name)))
        if _kind(stage) == "ExamplesIterable":
            stage.generate_examples_fn = self._watched_generator(stage.generate_examples_fn)
        if hasattr(stage, "ex_iterable"):
            stage.ex_iterable = self._copy_of_stage(stage.ex_iterable, is_read_ahead=is_read_ahead)
        if hasattr(stage, "ex_iterables"):
            stage.ex_iterables = [self._copy_of_stage(each, is_read_ahead=is_read_ahead) for each in stage.ex_iterables]
        if is_counted:
            return _CountedStage(stage)
        return stage

    def _call_unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._unwatched_turns += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._unwatched_turns += 1

    def _call_watching_lists(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a batched function, and note whether it replaces or takes from a list of its own. A log only grows."""
        before = [(kept, len(kept), batch_fingerprint(kept[:1])) for kept in _lists_kept_by(function, kwargs)]
        result = function(*args, **kwargs)
        for (kept, length, first), now in zip(before, _lists_kept_by(function, kwargs), strict=False):
            was_replaced = now is not kept and len(now) > 0
            if was_replaced or len(now) < length or (length and batch_fingerprint(now[:1]) != first):
                self._carries_rows = True
        return result

    def _watched_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function, changed to note whether it draws from a global generator.

        Interleaves and shuffles read their sources on threads, while training draws from the same generators. So a
        call during which they move proves nothing if other code ran meanwhile.
        """
        if threading.current_thread() is not threading.main_thread():
            return function  # A prefetcher reads the stream on a thread of its own, so training runs all the time.
        calls = count()

        def watched(*args: Any, **kwargs: Any) -> Any:
            number = next(calls)
            if self._draws_ahead or (number > _WATCHED_CALLS and number % _WATCHED_CALLS):
                return function(*args, **kwargs)
            turns = self._unwatched_turns
            before = host_state()
            result = function(*args, **kwargs)
            if host_state() != before and turns % 2 == 0 and turns == self._unwatched_turns:
                self._draws_ahead = True
            return result

        return watched

    def _watched_generator(self, generate: Callable[..., Any]) -> Callable[..., Iterator[Any]]:
        take = self._watched_function(next)

        def watched(**kwargs: Any) -> Iterator[Any]:
            return iter(partial(take, iter(generate(**kwargs)), None), None)

        return watched


class _CountedStage:
    """A stage whose state is the number of items that it has given. It gets there by dropping that many.

    Most sources give Arrow tables of many rows. The rows that are dropped are never decoded, mapped or collated.
    """

    def __init__(self, ex_iterable: Any) -> None:
        self.ex_iterable = ex_iterable  # The library finds the stage below by this name.
        self._state_dict = {"given": 0}

    def __getattr__(self, name: str) -> Any:
        if name not in _PASSED_ON:
            raise AttributeError(name)
        return getattr(self.ex_iterable, name)

    def __iter__(self) -> Iterator[Any]:
        return self._count(self.ex_iterable.__iter__)

    @property
    def iter_arrow(self) -> Callable[[], Iterator[Any]] | None:
        if not self.ex_iterable.iter_arrow:
            return None
        return self._iter_arrow

    def shuffle_data_sources(self, generator: Any) -> "_CountedStage":
        return _CountedStage(self.ex_iterable.shuffle_data_sources(generator))

    def shard_data_sources(self, *args: Any, **kwargs: Any) -> "_CountedStage":
        return _CountedStage(self.ex_iterable.shard_data_sources(*args, **kwargs))

    def state_dict(self) -> dict[str, int]:
        return dict(self._state_dict)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._init_state_dict().update(state)

    def _init_state_dict(self) -> dict[str, int]:
        self._state_dict = {"given": 0}
        return self._state_dict

    def _iter_arrow(self) -> Iterator[Any]:
        return self._count(self.ex_iterable.iter_arrow)

    def _count(self, open_items: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        self.ex_iterable._init_state_dict()
        items = open_items()
        with replay_bar(self._state_dict["given"]) as advance:
            for _ in islice(items, self._state_dict["given"]):
                advance()
        for item in items:
            self._state_dict["given"] += 1
            yield item


def _kind(stage: Any) -> str:
    return type(stage).__name__


def _stages(stage: Any) -> Iterator[Any]:
    """Yield a stage and all that it reads from."""
    yield stage
    if hasattr(stage, "ex_iterable"):
        yield from _stages(stage.ex_iterable)
    for inner in getattr(stage, "ex_iterables", ()):
        yield from _stages(inner)


def _reads_ahead(stage: Any) -> bool:
    return _kind(stage) in _MIXERS or getattr(stage, "batched", False)


def _lists_kept_by(function: Any, arguments: Mapping[str, Any]) -> list[list[Any]]:
    """Return the lists in a function's arguments, closure, globals and object, and in the small dicts among those."""
    values = list(arguments.values())
    while isinstance(function, partial):
        values += [*function.args, *function.keywords.values()]
        function = function.func
    if inspect.isfunction(function):
        values += [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
        values += [function.__globals__.get(name) for name in function.__code__.co_names]
    else:
        values += getattr(getattr(function, "__self__", function), "__dict__", {}).values()
    columns = [value for value in values if issubclass(type(value), dict) and len(value) <= _MOST_COLUMNS]
    values += [column for each in columns for column in each.values()]
    return [value for value in values if type(value) is list]


def _keeps_whole_state(stage: Any) -> bool:
    if _kind(stage) in _MAPS:
        accumulates = getattr(stage, "is_batch_accumulate_arrow_table_function", False)
        return not accumulates and not inspect.iscoroutinefunction(stage.function)
    return _kind(stage) in _STAGES_WITH_WHOLE_STATE
