"""The model of epochs and passes: which epoch the loader is in, how far it has got, and the stored form of both.

Nothing here looks at the user's code. Whoever opens a pass says what it is for, and says when it ends.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torchkeep.loader.compatibility import version_of
from torchkeep.loader.part_states import Snapshot
from torchkeep.loader.pass_reader import PassReader
from torchkeep.loader.pipeline import Pipeline
from torchkeep.loader.sampling import SamplerRecording


class Role(Enum):
    """What a pass is for."""

    UNDECIDED = auto()
    """It may yet turn out to be either of the others. If it ends in this role, it counts as an epoch."""
    TRAINING = auto()
    """It is an epoch, however early it ends."""
    PREVIEW = auto()
    """It only looked at the data, and counts for nothing."""


class Driver(Enum):
    """What takes the batches of a pass."""

    LOOP = auto()
    """A loop, which will come back for more. A pass that opens meanwhile is nested in this one."""
    NEXT = auto()
    """Single calls to `next`, any of which may be the last."""


class ResumePoint(NamedTuple):
    """What it takes to go back to just before the first pass after a resume."""

    state: Mapping[str, Any]
    generators: Snapshot


@dataclass(eq=False)
class Pass:
    """One iteration over the loader. It counts the batches taken, which may be fewer than a wrapper has read."""

    epoch: int
    role: Role
    driver: Driver
    reader: PassReader
    start_position: int = 0
    """The number of this epoch's batches that were taken before the resume."""
    taken: int = 0
    """The number of batches taken from this pass."""
    skipped: int = 0
    """The number of batches that `skip` has passed over in this pass."""
    resumed_from: ResumePoint | None = None

    @property
    def position(self) -> int:
        return self.start_position + self.taken + self.skipped


class Epochs:
    """Opens and ends the passes over one loader, and counts those that are epochs."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.open_passes: list[Pass] = []
        """The passes under way. The one that gave a batch most recently is last."""
        self.kept_pass: Pass | None = None
        """The pass of `forever`, which outlives the loops over it."""
        self.pending_state: Mapping[str, Any] | None = None
        """A loaded state from which no pass has gone on yet."""
        self.has_trained = False
        """Whether this process has taken a batch for training, or completed an epoch."""
        self.training_driver = Driver.LOOP
        """What took the first batch for training."""
        self.to_skip = 0
        """The number of batches that the next pass is to pass over."""
        self._completed = 0
        self._dropped_recordings: list[SamplerRecording] = []

    def current(self) -> Pass | None:
        """Return the open pass that training is in, as opposed to a look at the data from inside it.

        That is the latest pass known to be training, or else the outermost loop, or else the latest pass.
        """
        for candidate in reversed(self.open_passes):
            if candidate.role is Role.TRAINING:
                return candidate
        loops = self.open_loops()
        if loops:
            return loops[0]
        if self.open_passes:
            return self.open_passes[-1]
        return None

    def current_loop(self) -> Pass | None:
        """Return the current pass if a loop drives it. A pass that opens now is nested in that one."""
        current = self.current()
        if current is not None and current.driver is Driver.LOOP:
            return current
        return None

    def open_loops(self) -> list[Pass]:
        return [each for each in self.open_passes if each.driver is Driver.LOOP]

    def completed(self) -> int:
        """Return the number of epochs completed, which is also the number of the epoch under way."""
        current = self.current()
        if current is None:
            return self._completed
        return current.epoch

    def position(self) -> int:
        """Return the number of batches taken in the epoch under way."""
        current = self.current()
        if current is not None:
            return current.position
        if self.pending_state is not None:
            return self.pending_state["position"] + self.to_skip
        return self.to_skip

    def open(self, role: Role, driver: Driver, set_epoch: Callable[[int], None] | None = None) -> Pass:
        """Open a pass. It goes on from the pending state if there is one, and otherwise begins the next epoch.

        `set_epoch` is called with the pass's epoch before the sampler is asked for anything.
        """
        epoch = self._completed
        outer = self.current()
        if outer is not None:
            epoch = outer.epoch + 1
        is_nested = self.current_loop() is not None
        will_skip = 0 if is_nested else self.to_skip
        reader = PassReader(self.pipeline, nested=is_nested)
        new = Pass(epoch, role, driver, reader)

        self.pipeline.find_parts()
        generators = self.pipeline.part_states.generators()
        if set_epoch is not None:
            set_epoch(epoch)

        saved = self.pending_state
        if saved is None or saved["pass"] is None:
            reader.begin(will_skip=will_skip)
        else:
            new.start_position = saved["position"]
            reader.resume(saved, generators, will_skip=will_skip)
        if saved is not None:
            new.resumed_from = ResumePoint(saved, generators)
        self.pending_state = None
        self.open_passes.append(new)
        if will_skip:
            self._skip_in(new)
        return new

    def skip(self, count: int) -> None:
        """Pass over the next `count` batches, of the current pass as far as it goes and then of the next."""
        self.to_skip += count
        current = self.current()
        if current is not None:
            self._skip_in(current)

    def take(self, active: Pass) -> Any:
        """Return the next batch of a pass, or raise `StopIteration`, after which the caller ends the pass.

        A pass that has ended but was left readable is open again once it gives a batch.
        """
        batch = active.reader.next_batch()
        active.taken += 1
        if not self.open_passes or self.open_passes[-1] is not active:
            self._make_latest(active)
        if not self.has_trained and active.role is Role.TRAINING:
            self.mark_training(active)
        return batch

    def mark_training(self, active: Pass) -> None:
        """Record that the batches taken from this pass are for training."""
        active.role = Role.TRAINING
        if not self.has_trained:
            self.has_trained = True
            self.training_driver = active.driver

    def end(self, ended: Pass, *, leave_readable: bool = False) -> None:
        """End a pass, which completes its epoch unless it is a preview or is nested in a loop.

        Ending a pass again changes nothing. `leave_readable` is for a pass whose iterator someone still holds.
        """
        if not leave_readable:
            ended.reader.close()
        if ended not in self.open_passes:
            return
        self.open_passes.remove(ended)
        is_nested = any(loop.epoch < ended.epoch for loop in self.open_loops())
        if ended.role is Role.PREVIEW:
            self.to_skip += ended.skipped  # They are still to be kept from training.
            ended.skipped = 0
        if ended.role is Role.PREVIEW or is_nested:
            return
        self._completed = max(self._completed, ended.epoch + 1)
        self.has_trained = True
        self.open_passes = [each for each in self.open_passes if each.epoch > ended.epoch]

    def state(self) -> dict[str, Any]:
        """Return the place in the data, as plain values."""
        current = self.current()
        pipeline = self.pipeline
        if current is None and self.pending_state is not None:
            pending = {**self.pending_state, "skip": self.to_skip}
            return pending | {"version": version_of(pending, pipeline)}
        pipeline.part_states.find_generators()
        state: dict[str, Any] = {
            "epoch": self.completed(),
            "position": 0,
            "skip": self.to_skip,
            "shape": pipeline.shape(),
            "own": pipeline.part_states.own(),
            "unsaved": pipeline.kept_iterators.names(),
            "pass": None,
        }
        if pipeline.batch_caches:
            state["caches"] = pipeline.batch_caches
        if current is None:
            state["attributes"] = pipeline.attributes.changes()
            state["persistent"] = pipeline.lasting_workers_state()
        else:
            # A resume goes through the pass again from its start, at least for the sampler.
            state["attributes"] = current.reader.attributes_at_start
            state["persistent"] = current.reader.workers_at_start
            state["position"] = current.position
            state["pass"] = current.reader.state(current.position)
            # A part must not find these when it goes through the pass again.
            state["pass"]["made"] = {path: state["own"].pop(path) for path in current.reader.generators_made()}
        return state | {"version": version_of(state, pipeline)}

    def load(self, state: Mapping[str, Any]) -> None:
        """Drop the open passes, and make the next pass go on from `state`."""
        begun_order = None
        current = self.current()
        if current is not None and state["epoch"] == current.epoch == 0 and state["pass"] is not None:
            begun_order = self._order_that_cannot_begin_again(current)
        self.start_at(state["epoch"])
        self.pipeline.begun_order = begun_order
        self.pipeline.load(state)
        self.to_skip = state.get("skip", 0)
        self.pending_state = state

    def start_at(self, epoch: int) -> None:
        """Drop the open passes, and make the next pass begin `epoch`."""
        dropped = self.open_passes
        self.open_passes = []
        self.kept_pass = None
        self.pipeline.begun_order = None
        for each in dropped:
            recording = each.reader.sampler_recording()
            if recording is not None and self.pipeline.kept_iterators.have_outlasted_a_start():
                # Letting go of a `yield from` closes what it reads from, and the sampler would yield nothing again.
                self._dropped_recordings.append(recording)
            each.reader.close()
        self._completed = epoch
        self.pending_state = None
        self.to_skip = 0

    def _order_that_cannot_begin_again(self, first: Pass) -> Iterator[Any] | None:
        """Workers read ahead as soon as a pass opens. A sampler that keeps one iterator will not yield that again."""
        recording = first.reader.sampler_recording()
        if recording is None or not self.pipeline.kept_iterators.have_outlasted_a_start():
            return None
        return recording.from_the_start()

    def _skip_in(self, active: Pass) -> None:
        done = active.reader.skip(self.to_skip)
        active.skipped += done
        self.to_skip -= done

    def _make_latest(self, active: Pass) -> None:
        if active.role is Role.PREVIEW:
            active.role = Role.UNDECIDED
        others = [each for each in self.open_passes if each is not active]
        self.open_passes = [*others, active]
