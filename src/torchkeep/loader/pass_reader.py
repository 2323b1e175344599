"""Read the batches of one pass, through whatever wraps the `DataLoader`."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torchkeep.errors import warn, warn_inexact
from torchkeep.loader.changed_attributes import Changes
from torchkeep.loader.datasets_private import has_whole_state, repeats_random_numbers
from torchkeep.loader.loader_iterator import DatasetKind, LoaderIterator
from torchkeep.loader.part_states import Snapshot
from torchkeep.loader.pipeline import IteratorOverride, IteratorSource, Pipeline
from torchkeep.loader.replaying import announce_replay, batch_fingerprint
from torchkeep.loader.sampling import SamplerRecording, plain_recording
from torchkeep.loader.wrapper_feed import WrapperFeed

_CHECKED_BATCHES = 4


class PassReader:
    """Reads the batches of one pass, and can say where it is.

    A `DataLoader` is read by a `LoaderIterator`, directly or through the user's wrapper, and its state is stored under
    "feed". Any other iterable is read by a `SamplerRecording`, and its state is stored under "replay".
    """

    def __init__(self, pipeline: Pipeline, *, nested: bool) -> None:
        self._pipeline = pipeline
        self._nested = nested
        self._batches: Iterator[Any] = iter(())
        self._loader_iterator: LoaderIterator | None = None
        self._recording: SamplerRecording | None = None
        self._override: IteratorOverride | None = None
        self._feed: WrapperFeed | None = None
        self._start: Snapshot = {}  # With a wrapper, the states from which the pass could be replayed.
        self._may_be_replayed = pipeline.kind in (DatasetKind.STREAM, DatasetKind.UNKNOWN)
        self._fingerprints: deque[int] = deque(maxlen=_CHECKED_BATCHES)
        self.attributes_at_start: Changes = {}
        self.inner_workers_at_start: Mapping[str, Any] | None = None

    def begin(self, *, will_skip: int = 0) -> None:
        """Start at the beginning of an epoch."""
        pipeline = self._pipeline
        if not self._nested:
            pipeline.note_new_pass()
            self._note_start()
        if pipeline.data_loader is None:
            self._read_by_recording().open()
        elif pipeline.has_wrapper:
            self._start = pipeline.part_states.snapshot()
            self._feed = WrapperFeed(pipeline, self._open_loader_iterator)
            self._open_wrapper()
        else:
            self._batches = self._open_loader_iterator(will_skip)

    def resume(self, state: Mapping[str, Any], generators: Snapshot, *, will_skip: int = 0) -> None:
        """Start where the loader's `state` was. Getting there disturbs the parts, so they are then put back."""
        pipeline, saved = self._pipeline, state["pass"]
        pipeline.attributes.update(state.get("attributes", {}))  # The loop may have shuffled a list once more.
        pipeline.note_new_pass()
        self._note_start()
        try:
            self._seek(saved, state["position"], will_skip)
        finally:
            pipeline.attributes.update(saved.get("counters", {}))
            own = state["own"]
            if pipeline.has_wrapper and self._loader_iterator is not None and "wrapper_counters" in saved:
                # The wrapper is about to start from the top, so its counters must be those of the start.
                own = own | {path: value for path, value in self._start.items() if path.startswith("wrapper")}
            pipeline.part_states.restore({**own, **generators}, only_changed=True)
        self._warn_if_batches_differ(saved.get("batches"))
        if not pipeline.has_wrapper or self._loader_iterator is None:
            return

        self._feed = WrapperFeed(pipeline, self._open_loader_iterator)
        self._feed.resume(saved, self._start)
        if not self._loader_iterator.is_exhausted():
            self._open_wrapper()
            return
        # The wrapper may count its passes as they end, so it runs. But many assume a first batch, and then fail.
        with suppress(Exception):
            self._open_wrapper()
            next(self._batches)
            next(self._batches)  # The first may have been a placeholder for the batch that it expected to hold.
        self._remove_override()
        self._feed.wrapper_returned()
        self._batches = self._loader_iterator

    def next_batch(self) -> Any:
        try:
            batch = next(self._batches)
        finally:
            # A wrapper that is a generator asks for the loader's iterator only with its first batch.
            if self._override is not None:
                self._remove_override()
            if self._feed is not None:
                self._feed.wrapper_returned()
        if self._loader_iterator is not None and not self._loader_iterator.consume():
            # The wrapper's batches are not the loader's, so the loader's place says nothing.
            self._loader_iterator = None
        if self._may_be_replayed:
            self._note_batch(batch)
        return batch

    def skip(self, count: int) -> int:
        """Pass over up to `count` batches, and return how many there were."""
        done = 0
        while done < count:
            iterator = self._loader_iterator
            if iterator is not None and self._pipeline.kind is DatasetKind.INDEXED:
                held = min(iterator.held_count(), count - done)
                passed_over = iterator.pass_over(count - done - held)
                done += self._drop(held) + passed_over
                iterator.consume_passed_over()
                break
            if not self._drop(1):
                break
            done += 1
        return done

    def state(self, position: int) -> dict[str, Any]:
        state: dict[str, Any] = {"counters": self._pipeline.attributes.counters(of_wrappers=False)}
        if self._may_be_replayed:
            state["batches"] = list(self._fingerprints)
        if self._recording is not None:
            return state | {"replay": self._recording.state()}
        if self._loader_iterator is None:
            return state | {"replay": plain_recording(self._start, position)}
        if self._feed is not None:
            state |= self._feed.state(self._loader_iterator.held_count())
        return state | {"feed": self._loader_iterator.state(), "start": self._start}

    def close(self) -> None:
        """Let go of the iterators, which stops workers that are not persistent."""
        self._remove_override()
        self._batches = iter(())
        self._loader_iterator = None
        self._recording = None
        self._feed = None

    def _note_start(self) -> None:
        self.attributes_at_start = self._pipeline.attributes.changes()
        if self._pipeline.data_loader is None:
            self.inner_workers_at_start = self._pipeline.lasting_workers_state()

    def _note_batch(self, batch: Any) -> None:
        self._fingerprints.append(batch_fingerprint(batch))

    def _drop(self, count: int) -> int:
        for done in range(count):
            try:
                self.next_batch()
            except StopIteration:
                return done
        return count

    def _seek(self, saved: Mapping[str, Any], position: int, will_skip: int) -> None:
        pipeline = self._pipeline
        if "replay" in saved:
            self._announce_replay(position, whole=True)
            self._read_by_recording().replay(saved["replay"], position, self._note_batch)
            return
        if saved["feed"].get("kind", pipeline.kind.value) == DatasetKind.STREAM.value:
            self._announce_replay(position, whole=False)
        if pipeline.seeks_in_hub_stream():
            self._warn_about_hub_stream(saved["feed"], position)
        if pipeline.has_wrapper or pipeline.kind is not DatasetKind.INDEXED:
            will_skip = 0
        assert pipeline.iterators is not None
        self._start = saved.get("start", {})
        self._loader_iterator = pipeline.iterators.new_iterator(saved["feed"], nested=False)
        self._batches = self._loader_iterator
        self._loader_iterator.resume(saved["feed"], position, leave_out=will_skip, on_dropped=self._note_batch)

    def _announce_replay(self, position: int, *, whole: bool) -> None:
        name = self._pipeline.name()
        if self._pipeline.replay:
            reason, advice = f"The loader over {name} has `replay=True`", "Leave that out to resume sooner."
        elif whole:
            reason = f"The place of the loader over {name} cannot be set directly"
            advice = "A single, unchanged DataLoader resumes at once."
        else:
            reason = f"The iterable dataset {name} has no `state_dict` that holds all of its state"
            advice = "Give it one, or shuffle a Hugging Face stream before `map` and `filter`, to resume sooner."
        announce_replay(position, reason=reason, advice=advice)

    def _warn_about_hub_stream(self, feed: Mapping[str, Any], position: int) -> None:
        readers = [reader for reader in (feed["main"], *feed["workers"]) if reader is not None]
        if any(repeats_random_numbers(reader["sources"].get("dataset")) for reader in readers):
            warn_inexact(
                f"The Hugging Face {self._pipeline.name()} draws random numbers for samples that it reads ahead, as a "
                "batched `map` does. It draws them again now, so the resume is not exact. Use "
                "`resumable(loader, replay=True)` from the start of a run."
            )
        if position and not has_whole_state(self._pipeline.dataset()):
            warn(
                f"The state of the Hugging Face {self._pipeline.name()} leaves out its buffer, so the rows of its "
                f"first {position} batches are replayed: read again and dropped, without being decoded or mapped."
            )

    def _warn_if_batches_differ(self, saved: list[int] | None) -> None:
        """Compare the last batches of a replay with those that training had."""
        if not saved or not self._fingerprints:
            return
        # A wrapper may change the batches, and only the loader inside it was replayed.
        was_comparable = self._recording is not None or not self._pipeline.has_wrapper
        if was_comparable and list(self._fingerprints)[-len(saved) :] != list(saved):
            warn_inexact(
                f"The replay of {self._pipeline.name()} gave other batches than the saved run had, so the resume is "
                "not exact and this epoch may repeat or miss samples. Give every shuffle in it a seed."
            )

    def _read_by_recording(self) -> SamplerRecording:
        pipeline = self._pipeline
        iterable = pipeline.iterable
        sources = [inner for inner in pipeline.inner_loaders.values() if isinstance(inner, IteratorSource)]
        if sources:
            iterable = _ThroughOurIterators(iterable, sources)
        self._recording = SamplerRecording(iterable, pipeline.part_states, yields_indices=False)
        self._batches = self._recording
        return self._recording

    def _open_loader_iterator(self, will_skip: int = 0) -> LoaderIterator:
        if self._loader_iterator is None:
            assert self._pipeline.iterators is not None
            self._loader_iterator = self._pipeline.iterators.new_iterator(None, nested=self._nested)
            self._loader_iterator.begin(leave_out=will_skip)
        return self._loader_iterator

    def _open_wrapper(self) -> None:
        assert self._pipeline.data_loader is not None and self._feed is not None
        self._override = IteratorOverride(self._pipeline.data_loader, self._feed.open, once=True)
        try:
            self._batches = self._feed.iterate_wrapper()
        except BaseException:
            self._remove_override()
            raise

    def _remove_override(self) -> None:
        if self._override is not None:
            self._override.remove()
            self._override = None


class _ThroughOurIterators:
    """An iterable whose loaders are read by our iterators, so that the state of their persistent workers is known."""

    def __init__(self, iterable: Any, sources: list[IteratorSource]) -> None:
        self._iterable, self._sources = iterable, sources
        self._batches: Iterator[Any] = iter(())

    def __iter__(self) -> "_ThroughOurIterators":
        with self._overrides():
            self._batches = iter(self._iterable)
        return self

    def __next__(self) -> Any:
        with self._overrides():
            return next(self._batches)

    def _overrides(self) -> ExitStack:
        stack = ExitStack()
        for source in self._sources:
            stack.callback(IteratorOverride(source.loader, source.batches, once=False).remove)
        return stack
