"""Everything that is guessed about the user's loop.

The iterator protocol does not say whether a pass is an epoch or a preview, why it was left, or who calls `set_epoch`.
Each guess here is one function or method, whose docstring names the evidence that it goes by. The answers go to
`Epochs`, which does the counting. A resumed script runs again from its top, previews included, so what was learnt about
the script is stored with the place in the data.
"""

import dis
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torchkeep.errors import warn_inexact
from torchkeep.loader import ignite_private
from torchkeep.loader.compatibility import BEFORE_IGNITES_EPOCH_END
from torchkeep.loader.epochs import Driver, Epochs, Pass, ResumePoint, Role
from torchkeep.state.gradients import warn_of_cleared_gradients
from torchkeep.state.restored_state import RestoredState

CallSite = tuple[CodeType, int]
"""A piece of code, and the offset of an instruction in it."""

# `yield from` is YIELD_FROM in Python 3.10 and SEND later. Without computed gotos, 3.10 fuses an instruction with the
# FOR_ITER that follows it, and the frame still shows the first.
_LOOP_INSTRUCTIONS = {"FOR_ITER", "GET_ITER", "SEND", "YIELD_FROM"}


class WatchedPass(NamedTuple):
    """A pass that the user opened with `iter`, and how things stood at that moment."""

    opened: Pass
    previews_before: int
    began_in_except_block: bool
    loads_before: int


class LoopWatcher:
    """Turns what the user's code does with the loader into calls to `Epochs`."""

    def __init__(self, epochs: Epochs) -> None:
        self.epochs = epochs
        self._epoch_setter = _EpochSetter(epochs.pipeline.sampling_parts())
        self._previews = 0  # Those that this process made before it began to train.
        self._saved_previews = 0  # The same number for the run whose state was loaded.
        self._epoch_was_read = False
        self._epoch_read_at: set[CallSite] = set()  # Outside of any loop over the loader.
        self._opened_at: CallSite | None = None  # Where the user last called `iter`.
        self._epoch_offsets: list[tuple[Any, int]] = []  # As they were at the latest load.
        self.loads = 0
        """How often the place has been set from outside. An iterator from before that goes on from the new place."""
        self._state_when_left: dict[str, Any] | None = None  # Where the latest pass was left early.
        self.restored: weakref.WeakSet[RestoredState] = weakref.WeakSet()
        """The states that were restored with this loader. A session holds its own until training has begun."""

    # What happens to the loader.

    def iterate(self, caller: FrameType) -> Iterator[Any]:
        self._end_unused_passes(site_of(caller))
        pending = self.epochs.pending_state
        if pending is not None and pending["position"] > 0:
            warn_of_cleared_gradients()
            if self.restored and not self._may_be_inside_step(caller):
                for restored in self.restored:
                    restored.warn_of_changes()
        return _WatchedIterator(self, self._open_undecided())

    def open_for_training(self) -> Pass:
        """Open a pass that is known to be an epoch. Its batches are taken from `Epochs` directly."""
        self._end_unused_passes(None)
        return self._open(Role.TRAINING, Driver.LOOP)

    def is_outdated(self, watched: WatchedPass) -> bool:
        """Return whether the place was set after this pass opened, by a load or by undoing the pass while unused."""
        if watched.loads_before != self.loads:
            return True
        return not watched.opened.taken and self._was_undone_by_mistake(watched.opened)

    def reopen(self, old: Pass) -> WatchedPass:
        """Open the pass with which an iterator goes on when its own was dropped by a load, or ended too soon."""
        pending = self.epochs.pending_state
        if old.taken and (pending is None or pending["pass"] is None):
            # The loop's own call of `set_epoch` is behind it.
            for part, offset in self._epoch_offsets:
                part.set_epoch(self.epochs.completed() + offset)
        watched = self._open_undecided()
        watched.opened.driver = old.driver
        if old.role is Role.TRAINING or (old.taken and old.driver is Driver.LOOP):
            watched.opened.role = Role.TRAINING
        return watched

    def last_epoch_of_loop(self, old: Pass) -> int | None:
        """Return the epoch that a loop must run to after a rollback into an earlier one, if it cannot go back itself.

        The guess is that only a loop which compares `loader.epoch` with something can. One over a `range` cannot.
        """
        went_back = old.taken > 0 and old.driver is Driver.LOOP and self.epochs.completed() < old.epoch
        if not went_back or any(map(_is_compared, self._epoch_read_at)):
            return None
        warn_inexact(
            f"The loader went back from epoch {old.epoch} to epoch {self.epochs.completed()} inside a loop over it. "
            f"That loop gets every batch up to the end of epoch {old.epoch}, but the code between two epochs does not "
            "run again. For an exact run, write the outer loop as `while loader.epoch < epochs`."
        )
        return old.epoch

    def take(self, watched: WatchedPass) -> Any:
        active = watched.opened
        if active.taken == 1 and self._was_undone_by_mistake(active):
            self.epochs.pending_state = None
            warn_inexact(
                "The first batch after the resume seemed to be only a look at the data, as `next(iter(loader))` is, "
                "but its iterator is now in use again, so the resume is not exact. Train with a `for` loop or "
                "`forever()` for an exact run."
            )
        try:
            batch = self.epochs.take(active)
        except StopIteration:
            self.end(active)
            raise
        if active.role is Role.UNDECIDED and self._proves_to_be_training(active):
            if not self.epochs.has_trained:
                # Looks at the data during the first step are not made again after a resume.
                self._previews = watched.previews_before
            self.epochs.mark_training(active)
        return batch

    def replace_empty_pass(self, empty: Pass) -> WatchedPass | None:
        """Open the next epoch in place of a pass that had no batch, if a preview is waiting for one."""
        if not self._is_preview_of_finished_epoch(empty):
            return None
        replacement = self._open_undecided()
        replacement.opened.driver = empty.driver
        replacement.opened.resumed_from = empty.resumed_from
        empty.resumed_from = None
        return replacement

    def leave(self, watched: WatchedPass) -> None:
        """End a pass whose iterator was let go. Whether a `break` or an exception did that shows only later."""
        try:
            if self._may_be_interrupted_epoch(watched):
                self._state_when_left = self.state()
        finally:
            self._end_early(watched.opened, leave_readable=False)

    def end(self, ended: Pass, *, leave_readable: bool = False) -> None:
        """End a pass in the role that it has."""
        was_open = ended in self.epochs.open_passes
        self.epochs.end(ended, leave_readable=leave_readable)
        if not was_open:
            return
        if ended.role is Role.PREVIEW:
            self._after_preview(ended)
        self._epoch_setter.note_attributes()

    def epoch_for_user(self, site: CallSite) -> int:
        """Return `loader.epoch`. That the user reads it is evidence too: a loop over epochs may have begun."""
        self._epoch_was_read = True
        if not self.epochs.open_loops():
            self._epoch_read_at.add(site)
        current = self.epochs.current()
        if current is not None and current.resumed_from is not None and _is_undecided_without_loop(current):
            # A preview that is still held may have run on into the next epoch.
            return current.resumed_from.state["epoch"]
        return self.epochs.completed()

    def state(self) -> dict[str, Any]:
        """Return the state of `Epochs`, with what has been learnt about the script."""
        current = self.epochs.current()
        if current is None and self.epochs.pending_state is not None:
            return self.epochs.state()
        if current is None and self._state_when_left is not None and _is_handling_exception():
            return dict(self._state_when_left)
        maybe_preview = current is not None and self._looks_like_held_preview(current) and current.start_position == 0
        state = self.epochs.state() | {
            "epoch_set_by_user": sorted(self._epoch_setter.set_by_user),
            "previews": max(self._previews, self._saved_previews),
            "by_next": self.epochs.training_driver is Driver.NEXT,
            "maybe_preview": maybe_preview,
        }
        if current is not None and ignite_private.has_yet_to_end_epoch():
            state[BEFORE_IGNITES_EPOCH_END] = True
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        self._epoch_offsets = self._epoch_setter.offsets(self.epochs.completed(), self.epochs.pipeline.dataset())
        self.loads += 1
        self._load(state)

    def _load(self, state: Mapping[str, Any]) -> None:
        self._state_when_left = None
        self.epochs.load(state)
        self._epoch_setter.reset(state["epoch_set_by_user"])
        self._saved_previews = state["previews"]
        self.epochs.training_driver = Driver.NEXT if state.get("by_next") else Driver.LOOP

    def start_at(self, epoch: int) -> None:
        self._state_when_left = None
        self.loads += 1
        self.epochs.start_at(epoch)

    def _open_undecided(self) -> WatchedPass:
        new = self._open(Role.UNDECIDED, Driver.NEXT)
        return WatchedPass(new, self._previews, _is_in_except_block(), self.loads)

    def _open(self, role: Role, driver: Driver) -> Pass:
        if self.epochs.position() > 0:  # Otherwise it may be a validation's loader, and training's is still to come.
            for restored in self.restored:
                restored.forget()
        held_previews = [each for each in self.epochs.open_passes if self._looks_like_held_preview(each)]
        for held in held_previews:
            self._end_early(held, leave_readable=True)
        if self._next_pass_is_look_from_loop():
            new = self.epochs.open(role, driver)
        else:
            new = self.epochs.open(role, driver, self._epoch_setter.set_epoch)
        if new.resumed_from is not None and not _had_begun_training(new.resumed_from.state):
            new.resumed_from = None
        self._state_when_left = None
        self._epoch_setter.note_attributes()
        return new

    def _end_unused_passes(self, site: CallSite | None) -> None:
        """Guess that an iterator which is held and has given nothing is no epoch, now that a new pass is asked for.

        That is wrong if the same line asks again: it is a loop over epochs, and a resume left it no batch to take.
        """
        unused = [each for each in self.epochs.open_passes if _is_undecided_without_loop(each) and not each.taken]
        if site != self._opened_at:
            for each in unused:
                each.role = Role.PREVIEW
                self.end(each, leave_readable=True)
        self._opened_at = site

    def _end_early(self, ended: Pass, *, leave_readable: bool) -> None:
        if self._was_preview(ended):
            ended.role = Role.PREVIEW
        self.end(ended, leave_readable=leave_readable)

    def _after_preview(self, preview: Pass) -> None:
        if not self.epochs.has_trained and not self.epochs.open_loops():
            self._previews += 1
        resume_point, preview.resumed_from = preview.resumed_from, None
        if resume_point is not None:
            self._go_back_to(resume_point)

    def _go_back_to(self, resume_point: ResumePoint) -> None:
        """Undo a preview that followed a resume, because the unbroken run made it before its first step, not here."""
        state = resume_point.state
        if state.get("maybe_preview"):
            # The pass that was saved was this same preview, so the saved run had not begun the epoch.
            state = {**state, "pass": None, "position": 0, "maybe_preview": False, "previews": self._previews}
        self._load({**state, "skip": self.epochs.to_skip})
        self.epochs.pipeline.part_states.restore(resume_point.generators)
        for restored in self.restored:
            restored.mark()

    # The guesses.

    def _expects_preview(self) -> bool:
        """Guess that a preview is still to come: the saved run began with more of them than this one has made."""
        return self._previews < self._saved_previews

    def _may_be_inside_step(self, caller: FrameType) -> bool:
        """Guess that a pass is being opened on demand, by a step that has already begun.

        The evidence is that the saved run took its batches with `next`, or that a generator asks for the pass and is
        either endless or itself read with `next`. Ignite uses `next` too, but opens its pass before any step.
        """
        if ignite_private.is_engines(caller):
            return False
        if _is_generator(caller) and _is_repeated(site_of(caller)):
            return True
        frame: FrameType | None = caller
        while frame is not None and _is_generator(frame):
            if not _is_in_loop(frame.f_back):
                return True
            frame = frame.f_back
        return self.epochs.training_driver is Driver.NEXT

    def _proves_to_be_training(self, undecided: Pass) -> bool:
        """Guess that a pass which has just given a batch is an epoch.

        A second batch shows it, since a preview takes one. The first is enough if the pass continues the saved epoch of
        a run that trained with `next`, and no preview is still to come: the saved run was in this very pass.
        """
        if undecided.taken > 1:
            return True
        continues_saved_epoch = undecided.resumed_from is not None and undecided.start_position > 0
        return continues_saved_epoch and self.epochs.training_driver is Driver.NEXT and not self._expects_preview()

    def _looks_like_held_preview(self, held: Pass) -> bool:
        """Guess that an open pass is the preview `it = iter(loader); next(it)`, and that nobody will come back to it.

        The evidence is that no loop drives it and it has given at most one batch. Once training has been seen to take
        its own batches with `next`, a batch taken that way is no sign of a preview.
        """
        if not _is_undecided_without_loop(held):
            return False
        trains_with_next = self.epochs.has_trained and self.epochs.training_driver is Driver.NEXT
        return not (trains_with_next and held.taken > 0)

    def _was_preview(self, left: Pass) -> bool:
        """Guess that a pass which was left early was a preview, and not an epoch cut short.

        The evidence is that it gave at most one batch. But the rest of a resumed epoch may well be cut short at its
        first batch. That was a preview only if the batch was taken with `next`, or if a preview is still to come.
        """
        if left.role is Role.TRAINING:
            return False
        if left.start_position == 0:
            return True
        return (left.taken == 1 and left.driver is Driver.NEXT) or self._expects_preview()

    def _was_undone_by_mistake(self, active: Pass) -> bool:
        """Guess that a pass was wrongly undone as a preview: it has ended, a state is pending, yet it is read again."""
        return active not in self.epochs.open_passes and self.epochs.pending_state is not None

    def _is_preview_of_finished_epoch(self, empty: Pass) -> bool:
        """Guess that a resumed pass with no batch left is a preview. Training needs that empty pass, a preview a batch.

        The evidence is that a preview is still to come. A loop is taken for training all the same once the user has
        read `loader.epoch`, because until then a loop over epochs cannot have begun.
        """
        in_loop_over_epochs = empty.driver is Driver.LOOP and self._epoch_was_read
        return empty.resumed_from is not None and self._expects_preview() and not in_loop_over_epochs

    def _next_pass_is_look_from_loop(self) -> bool:
        """Guess that the pass about to open is not the next epoch: a loop is under way and has batches left."""
        loop = self.epochs.current_loop()
        return loop is not None and loop.position != self.epochs.pipeline.shape()["batches"]

    def _may_be_interrupted_epoch(self, watched: WatchedPass) -> bool:
        """Guess that a pass being left is an epoch that should go on, if an exception turns out to be the cause.

        The evidence is that it is the current pass, and that a loop or training has taken a batch from it. If it began
        inside an `except` block, an exception says nothing about how it was left.
        """
        left = watched.opened
        if left is not self.epochs.current() or left.taken == 0 or watched.began_in_except_block:
            return False
        return not _is_undecided_without_loop(left)


def _is_undecided_without_loop(candidate: Pass) -> bool:
    return candidate.role is Role.UNDECIDED and candidate.driver is Driver.NEXT


def _had_begun_training(state: Mapping[str, Any]) -> bool:
    """Guess that a saved run had begun to train, by its being in a pass or past its first epoch.

    Otherwise no preview is undone after the resume: a run that has only ever taken single batches is not previewing.
    """
    return state["epoch"] != 0 or state["pass"] is not None


def _is_handling_exception() -> bool:
    """Guess that an exception left the latest pass, and not a `break`, by one being handled during the save."""
    return sys.exc_info()[1] is not None


def _is_in_except_block() -> bool:
    """Guess that the user is in an `except` block. A `StopIteration` only means that the loader is being restarted."""
    error = sys.exc_info()[1]
    return error is not None and not isinstance(error, StopIteration)


class _WatchedIterator(Iterator[Any]):
    """What `iter(loader)` returns. A `break` lets go of it, which is how the loader learns that the pass is over."""

    def __init__(self, watcher: LoopWatcher, watched: WatchedPass) -> None:
        self._watcher = watcher
        self._watched = watched
        self._last_epoch: int | None = None  # After a rollback, the epoch that the user's loop believes itself in.
        self._is_exhausted = False

    def __next__(self) -> Any:
        watcher = self._watcher
        if watcher.is_outdated(self._watched) and not self._is_exhausted:
            self._last_epoch = self._last_epoch or watcher.last_epoch_of_loop(self._watched.opened)
            self._watched = watcher.reopen(self._watched.opened)
        while True:
            active = self._watched.opened
            if not active.taken:
                # A loop will come back for more, so a second pass is a look at the data. An iterator that is merely
                # held was itself the look.
                active.driver = Driver.LOOP if _is_in_loop(sys._getframe().f_back) else Driver.NEXT
            try:
                return self._take(active)
            except StopIteration:
                if self._last_epoch is None or active.epoch >= self._last_epoch:
                    self._is_exhausted = True
                    raise
            active.taken += 1  # Even an empty remainder is followed by an epoch of this same loop.
            self._watched = watcher.reopen(active)

    def _take(self, active: Pass) -> Any:
        if active.taken:
            return self._watcher.take(self._watched)
        try:
            return self._watcher.take(self._watched)
        except StopIteration:
            replacement = self._watcher.replace_empty_pass(active)
            if replacement is None:
                raise
        self._watched = replacement
        return self._watcher.take(replacement)

    def __len__(self) -> int:
        return len(self._watcher.epochs.pipeline.iterable)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then the name `sys` may be gone.
            self._watcher.leave(self._watched)


class _EpochSetter:
    """Calls `set_epoch` on the samplers and wrappers that have it, unless the user's loop does."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {path: part for path, part in parts.items() if callable(getattr(part, "set_epoch", None))}
        self._noted: dict[str, dict[str, Any]] = {}
        self.set_by_user: set[str] = set()
        self.note_attributes()

    def note_attributes(self) -> None:
        """Remember the parts' attributes, so that no change up to this point is taken for the user's."""
        self._noted = {path: _comparable_attributes(part) for path, part in self._parts.items()}

    def reset(self, set_by_user: Iterable[str]) -> None:
        self.set_by_user = set(set_by_user)
        self.note_attributes()

    def set_epoch(self, epoch: int) -> None:
        self.set_by_user.update(path for path in self._parts if self._user_has_set_epoch(path))
        for path, part in self._parts.items():
            if epoch != 0 and not self._would_undo_users_call(path):
                part.set_epoch(epoch)
        self.note_attributes()

    def offsets(self, epoch: int, dataset: Any) -> list[tuple[Any, int]]:
        """Return each part whose epoch the loop sets, with the amount by which that is ahead of the loader's."""
        parts = [self._parts[path] for path in sorted(self.set_by_user) if path in self._parts]
        if hasattr(dataset, "set_epoch") and hasattr(dataset, "epoch") and dataset.epoch:
            parts.append(dataset)
        return [(part, getattr(part, "epoch", epoch) - epoch) for part in parts]

    def _user_has_set_epoch(self, path: str) -> bool:
        """Guess that the loop calls this part's `set_epoch`, by its attributes having changed between two passes."""
        return _comparable_attributes(self._parts[path]) != self._noted[path]

    def _would_undo_users_call(self, path: str) -> bool:
        """Return whether the user sets this part's epoch, or that of a part inside it, to which it passes the call."""
        return any(other == path or other.startswith(f"{path}.") for other in self.set_by_user)


def _comparable_attributes(part: Any) -> dict[str, Any]:
    """Return the attributes in which a call to `set_epoch` would show: `epoch` if there is one, and otherwise all."""
    attributes = getattr(part, "__dict__", {})
    if type(attributes.get("epoch")) is int:
        return {"epoch": attributes["epoch"]}
    comparable = {}
    for name, value in attributes.items():
        if isinstance(value, int | str):
            comparable[name] = value
        else:
            comparable[name] = id(value)
    return comparable


def site_of(frame: FrameType) -> CallSite:
    return frame.f_code, frame.f_lasti


def _is_in_loop(frame: FrameType | None) -> bool:
    """Return whether the frame is running a `for` or a `yield from`, be it through `enumerate` or `zip`."""
    if frame is None:
        return False
    code, offset = frame.f_code.co_code, frame.f_lasti
    # A long loop's instruction has a prefix, at which Python 3.10 leaves the frame.
    while code[offset] == dis.EXTENDED_ARG:
        offset += 2
    return dis.opname[code[offset]] in _LOOP_INSTRUCTIONS


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _is_repeated(site: CallSite) -> bool:
    """Return whether the site is inside a loop, which shows in a jump from after it to before it."""
    code, offset = site
    jumps = [each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel + dis.hasjabs]
    return any(jump.argval < offset < jump.offset for jump in jumps)


def _is_compared(site: CallSite) -> bool:
    """Return whether the value read at this site goes into a comparison, as in `while loader.epoch < args.epochs`."""
    code, offset = site
    for instruction in dis.get_instructions(code):
        if instruction.offset > offset and not instruction.opname.startswith(("LOAD_", "EXTENDED_ARG", "BINARY_")):
            return instruction.opname == "COMPARE_OP"
    return False
