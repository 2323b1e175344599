"""Read the batches of one pass, through whatever wraps the `DataLoader`."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from torchkeep.errors import warn, warn_inexact
from torchkeep.loader.changed_attributes import Changes
from torchkeep.loader.datasets_private import has_whole_state, is_hub_stream, why_inexact
from torchkeep.loader.loader_iterator import MOST_REDONE, DatasetKind, LoaderIterator
from torchkeep.loader.part_states import Snapshot
from torchkeep.loader.pipeline import IteratorOverride, IteratorSource, Pipeline
from torchkeep.loader.replaying import announce_replay, batch_fingerprint
from torchkeep.loader.sampling import SamplerRecording, plain_recording
from torchkeep.loader.wrapper_feed import WrapperFeed

_ADVICE_TO_REPLAY = "Wrap the loader with `torchkeep.resumable(loader, replay=True)`, from the start of a run."


class PassReader:
    """Reads the batches of one pass, and can say where it is.

    A `DataLoader` is read by a `LoaderIterator`, directly or through the user's wrapper, and its state is stored under
    "feed". Any other iterable is read by a `SamplerRecording`, and its state is stored under "replay". So is
    a pass that is resumed after its wrapper has fallen out of step with the `DataLoader`.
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
        self._checks_batches = pipeline.has_wrapper or pipeline.kind in (DatasetKind.STREAM, DatasetKind.UNKNOWN)
        self._fingerprints: deque[int] = deque(maxlen=MOST_REDONE - 1)
        self._generators_at_start: dict[str, Any] = {}
        self._awaits_first_batch = not nested
        self._given = 0
        self.attributes_at_start: Changes = {}
        self.workers_at_start: Mapping[str, Any] | None = None

    def begin(self, *, will_skip: int = 0) -> None:
        """Start at the beginning of an epoch."""
        pipeline = self._pipeline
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
        self._note_start()
        redo = saved.get("redo")
        position = state["position"]
        if redo is not None:
            saved, position = {**saved, **redo}, position - redo["count"]
        try:
            self._seek(saved, position, will_skip)
        finally:
            pipeline.attributes.update(saved.get("counters", {}))
            own = state["own"]
            if pipeline.has_wrapper and self._loader_iterator is not None and "wrapper_counters" in saved:
                # The wrapper is about to start from the top, so its counters must be those of the start.
                own = own | {path: value for path, value in self._start.items() if path.startswith("wrapper")}
            pipeline.part_states.restore({**own, **generators}, only_changed=True)
            pipeline.part_states.find_generators()
            pipeline.part_states.restore(saved.get("made", {}))
        if pipeline.has_wrapper and self._loader_iterator is not None:
            self._resume_wrapper(saved, self._loader_iterator)
        else:
            self._warn_if_replay_differs(saved.get("batches"))

    def next_batch(self) -> Any:
        try:
            batch = self._read()
        except StopIteration:
            if not self._nested:
                self._pipeline.kept_iterators.pass_ran_out()
            raise
        if self._awaits_first_batch:
            self._awaits_first_batch = False
            self._pipeline.kept_iterators.first_batch_given()
            self._pipeline.part_states.find_generators()
        self._given += 1
        if self._checks_batches and self._given <= MOST_REDONE:
            self._look_for_caches(batch)
        if self._feed is not None:
            self._feed.count_batch(self._batches)
            if not self._feed.is_in_step:
                self._loader_iterator = None  # Its place no longer says where training is.
        elif self._loader_iterator is not None:
            self._loader_iterator.consume()
        if self._checks_batches:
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
        if self._checks_batches:
            state["batches"] = list(self._fingerprints)
        if self._recording is not None:
            return state | {"replay": self._recording.state()}
        if self._loader_iterator is None:
            before_latest = [] if self._feed is None else self._feed.generators_before_latest()
            return state | {"replay": plain_recording(self._start, position, before_latest)}
        state |= {"feed": self._loader_iterator.state(), "start": self._start}
        if self._feed is not None:
            state |= self._feed.state(state["feed"]) | {"redo": self._feed.state_to_redo(position)}
            state["buffers"] = self._feed.buffers(self._batches)
        return state

    def generators_made(self) -> list[str]:
        """Return the paths of the generators that the parts have made during this pass."""
        generators = self._pipeline.part_states.find_generators()
        return [path for path, each in generators.items() if self._generators_at_start.get(path) is not each]

    def sampler_recording(self) -> SamplerRecording | None:
        if self._loader_iterator is None or self._pipeline.kind is not DatasetKind.INDEXED:
            return None
        return self._loader_iterator.recording

    def close(self) -> None:
        """Let go of the iterators, which stops workers that are not persistent."""
        self._remove_override()
        if self._feed is not None:
            self._feed.is_in_step = False  # The wrapper may keep it, and then nobody counts its batches.
        self._batches = iter(())
        self._loader_iterator = None
        self._recording = None
        self._feed = None

    def _note_start(self) -> None:
        pipeline = self._pipeline
        self._generators_at_start = pipeline.part_states.find_generators()
        if self._nested:
            return
        pipeline.note_new_pass()
        self.attributes_at_start = pipeline.attributes.changes()
        if pipeline.data_loader is None or pipeline.has_wrapper:
            self.workers_at_start = pipeline.lasting_workers_state()

    def _read(self) -> Any:
        if self._feed is None:
            return next(self._batches)
        self._feed.wrapper_is_called()
        try:
            return next(self._batches)
        finally:
            # A wrapper that is a generator asks for the loader's iterator only with its first batch.
            self._remove_override()
            self._feed.wrapper_returned()

    def _resume_wrapper(self, saved: Mapping[str, Any], iterator: LoaderIterator) -> None:
        feed = self._feed = WrapperFeed(self._pipeline, self._open_loader_iterator)
        feed.resume(saved, self._start)
        self._fingerprints.clear()  # They are of the loader's batches, not the wrapper's.
        if saved.get("redo") is not None:
            gave_all = feed.redo(saved, self._open_wrapper, self.next_batch)
            holds_others = feed.buffers(self._batches) != saved["buffers"]
            if not gave_all or holds_others or self._batches_differ(saved["batches"]):
                warn_inexact(
                    f"{self._pipeline.full_name()} did not give its last saved batches again, so the resume is not "
                    "exact and this epoch may repeat or miss samples. If it draws random numbers, give it a seed. "
                    f"If it drops, mixes or counts batches, it needs a replay. {_ADVICE_TO_REPLAY}"
                )
        elif not iterator.is_exhausted():
            self._open_wrapper()
        else:
            # The wrapper may count its passes as they end, so it runs. But many assume a first batch, and then fail.
            with suppress(Exception):
                self._open_wrapper()
                next(self._batches)
                next(self._batches)  # The first may have been a placeholder for the batch that it expected to hold.
            self._remove_override()
            feed.wrapper_returned()
            self._batches = iterator

    def _look_for_caches(self, batch: Any) -> None:
        """Only a replay fills such a list again. One that holds just the latest batches is shorter by now."""
        pipeline = self._pipeline
        caches = pipeline.attributes.lists_of_batches(batch, self._given)
        if caches and self._given in (MOST_REDONE, pipeline.shape()["batches"]):
            pipeline.batch_caches = caches
            if self._feed is not None:
                self._feed.is_in_step = False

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
        begun_order, pipeline.begun_order = pipeline.begun_order, None
        self._loader_iterator = pipeline.iterators.new_iterator(saved["feed"], nested=False)
        self._batches = self._loader_iterator
        self._loader_iterator.resume(
            saved["feed"], position, leave_out=will_skip, on_dropped=self._note_batch, begun_order=begun_order
        )

    def _announce_replay(self, position: int, *, whole: bool) -> None:
        name = self._pipeline.name()
        if self._pipeline.replay:
            reason = f"The loader over {name} has `replay=True`"
            advice = "Unless it needs that to be exact, leave it out to resume sooner."
        elif whole:
            reason = f"The place in {self._pipeline.full_name()} cannot be set directly"
            advice = "A single DataLoader resumes at once, also in a wrapper that does not drop or count batches."
        else:
            reason = f"The iterable dataset {name} has no `state_dict` that holds all of its state"
            advice = "Give it one to resume sooner."
            if is_hub_stream(self._pipeline.dataset()):
                advice = "To resume sooner, `shuffle` it before `map` and `filter`, and keep no generator in those."
        announce_replay(position, reason=reason, advice=advice)

    def _warn_about_hub_stream(self, feed: Mapping[str, Any], position: int) -> None:
        readers = [reader for reader in (feed["main"], *feed["workers"]) if reader is not None]
        reasons = {why_inexact(reader["sources"].get("dataset")) for reader in readers}
        for reason in sorted(filter(None, reasons)):
            warn_inexact(
                f"The Hugging Face {self._pipeline.name()} {reason}, so the resume is not exact. {_ADVICE_TO_REPLAY}"
            )
        if position and not has_whole_state(self._pipeline.dataset()):
            warn(
                f"The state of the Hugging Face {self._pipeline.name()} leaves out its buffer, so the rows of its "
                f"first {position} batches are replayed: read again and dropped, without being decoded or mapped. "
                "That only takes time, and there is nothing to do about it."
            )

    def _batches_differ(self, saved: list[int]) -> bool:
        return any(now != then for now, then in zip(reversed(self._fingerprints), reversed(saved), strict=False))

    def _warn_if_replay_differs(self, saved: list[int] | None) -> None:
        """Compare the last batches of a replay with those that training had."""
        if not saved or not self._batches_differ(saved):
            return
        advice = "Give every shuffle in it a seed."
        if self._pipeline.has_wrapper:
            advice = _ADVICE_TO_REPLAY
        warn_inexact(
            f"The replay of {self._pipeline.full_name()} gave other batches than the saved run had, so the resume is "
            f"not exact and this epoch may repeat or miss samples. {advice}"
        )

    def _read_by_recording(self) -> SamplerRecording:
        pipeline = self._pipeline
        iterable = pipeline.iterable
        sources = [inner for inner in pipeline.inner_loaders.values() if isinstance(inner, IteratorSource)]
        if pipeline.has_wrapper and pipeline.iterators is not None:
            sources.append(pipeline.iterators)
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
