"""`resumable`: which epoch the loader is in, how far it has got, and the stored form of both."""

import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from torch.utils.data import Dataset

from torchkeep.errors import MismatchError, UnsupportedError, UsageError, warn
from torchkeep.loader.caller import is_looping
from torchkeep.loader.changes import fit, shape_of
from torchkeep.loader.epochs import EpochSetter
from torchkeep.loader.passes import Pass, Pipeline

Batch = TypeVar("Batch")

_VERSION = 1


def resumable(loader: Iterable[Batch]) -> "ResumableLoader[Batch]":
    """Wrap a `DataLoader`, or a prefetcher around one, so that it continues mid-epoch after a resume.

    Put the result in the `Checkpointer`'s state, and iterate it in place of `loader`.
    """
    return loader if isinstance(loader, ResumableLoader) else ResumableLoader(loader)


class ResumableLoader(Generic[Batch]):
    """Yields what the loader it wraps would, and has that loader's attributes. Made by `resumable`."""

    def __init__(self, loader: Iterable[Batch]) -> None:
        _check_iterable(loader)
        self._pipeline = Pipeline(loader)
        self._setter = EpochSetter(self._pipeline.epoch_takers())
        self._epoch = 0
        self._passes: list[Pass] = []  # Those under way, the one that yielded last at the end.
        self._endless: Pass | None = None  # The pass of `forever`, which outlives the loops over it.
        self._loaded: Mapping[str, Any] | None = None  # A state from which no pass has gone on yet.
        self._previews = 0  # Made by this process before its first real pass.
        self._expected_previews = 0
        self._trained = False
        self._epoch_asked = False  # Until then, a loop over epochs cannot have begun.
        self._by_next = False  # Training takes its batches with `next`, so doing that is no sign of a preview.
        self._left: dict[str, Any] | None = None  # The place at which the latest pass was left early.

    @property
    def epoch(self) -> int:
        """The number of epochs completed."""
        self._epoch_asked = True
        current = self._current()
        if current is not None and current.undo is not None and current.tentative and not current.looped:
            return current.undo[0]["epoch"]  # A preview that is still held may have run on into the next epoch.
        return self._completed()

    @property
    def position(self) -> int:
        """The number of batches that training has taken in this epoch."""
        if (current := self._current()) is not None:
            return current.position
        return 0 if self._loaded is None else self._loaded["position"]

    def forever(self) -> Iterator[Batch]:
        """Yield one epoch after another. Leaving the loop keeps the place, for a save or for the next call."""
        while True:
            if self._endless is None:
                self._endless = self._open()
                self._endless.tentative, self._endless.looped = False, True
            current = self._endless
            try:
                batch = self._take(current)
            except StopIteration:
                self._endless = None
                if not current.position:
                    raise UsageError(
                        "The loader yields no batch, so `forever()` would never return. "
                        "Check the dataset's length against `batch_size` and `drop_last`."
                    ) from None
            else:
                yield batch

    def __iter__(self) -> Iterator[Batch]:
        return _Iterator(self, self._open())

    def __len__(self) -> int:
        return len(self._pipeline.source)

    def __bool__(self) -> bool:
        return True  # Python would ask `__len__`, which an endless loader lacks.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._pipeline.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._pipeline.source, name, value)

    def __repr__(self) -> str:
        return f"resumable({type(self._pipeline.source).__name__}, epoch={self._completed()}, position={self.position})"

    def state_dict(self) -> dict[str, Any]:
        """The place in the data, as plain values. Readers ignore keys they do not know; `version` marks a break."""
        current, pipeline = self._current(), self._pipeline
        if current is None and self._loaded is not None:
            return dict(self._loaded)
        if current is None and self._left is not None and sys.exc_info()[1] is not None:
            return dict(self._left)  # An exception looks like a `break`, but the epoch was meant to go on.
        return {
            "version": _VERSION,
            "epoch": self._completed(),
            "position": self.position,
            "shape": shape_of(pipeline.source, pipeline.loader),
            "own": pipeline.sources.own(),
            "pass": None if current is None else current.state(),
            "persistent": pipeline.persistent_state() if current is None else None,
            "epoch_set_by_user": sorted(self._setter.set_by_user),
            "previews": max(self._previews, self._expected_previews),
            "by_next": self._by_next,
            "maybe_preview": current is not None and self._is_kept(current) and current.position == current.taken,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration goes on from `state`. No sample is read until then."""
        _check_state(state)
        pipeline = self._pipeline
        self._load(fit(state, shape_of(pipeline.source, pipeline.loader)))
        if pipeline.loader is not None and pipeline.loader.num_workers and not pipeline.loader.in_order:
            warn(
                "The data loader has `in_order=False`, so the resume is not exact and may repeat or miss a few "
                "batches. Leave `in_order` on for an exact run."
            )

    def _start_epoch(self, epoch: int) -> None:
        """Go on at the start of `epoch`: for a checkpoint that knows no more than that."""
        self._forget_passes()
        self._epoch, self._loaded, self._left = epoch, None, None

    def _one_epoch(self) -> Generator[Batch, None, None]:
        """For a framework that says where its epochs begin and end, so that nothing has to be guessed."""
        current = self._open()
        current.tentative, current.looped = False, True
        try:
            while True:
                yield self._take(current)
        except StopIteration:
            return
        finally:
            if not sys.is_finalizing():
                self._end(current, exhausted=False)

    def _load(self, state: Mapping[str, Any]) -> None:
        self._start_epoch(state["epoch"])
        self._pipeline.reload(state["own"], state["persistent"])
        self._setter.reset(state["epoch_set_by_user"])
        self._loaded, self._expected_previews = state, state["previews"]
        self._by_next = state.get("by_next", False)

    def _forget_passes(self) -> None:
        passes, self._passes, self._endless = self._passes, [], None
        for old in passes:
            old.close()

    def _completed(self) -> int:
        current = self._current()
        return self._epoch if current is None else current.epoch

    def _current(self) -> Pass | None:
        """The pass that training is in, as opposed to a look at the data from inside it."""
        real = [each for each in self._passes if not each.tentative]
        looped = [each for each in self._passes if each.looped]
        return real[-1] if real else looped[0] if looped else self._passes[-1] if self._passes else None

    def _is_kept(self, held: Pass) -> bool:
        """Whether it looks like the preview `it = iter(loader); next(it)`."""
        return held.tentative and not held.looped and not (self._by_next and self._trained and held.taken)

    def _open(self) -> Pass:
        for kept in [each for each in self._passes if self._is_kept(each)]:
            self._end(kept, exhausted=False, close=False)
        outer, pipeline = self._current(), self._pipeline
        inside_loop = outer is not None and outer.looped
        new = Pass(pipeline, self._epoch if outer is None else outer.epoch + 1, aside=inside_loop)
        pipeline.sources = sources = pipeline.find_sources()
        loaded, before = self._loaded, sources.generators()
        if not inside_loop or outer is None or outer.position == self._length():
            self._setter.set_epoch(new.epoch)
        if loaded is None or loaded["pass"] is None:
            new.begin()
        else:
            try:
                new.resume(loaded["pass"], loaded["position"])
            finally:
                sources.restore({**loaded["own"], **before}, only_changed=True)
            new.go_on()
        # A run that has only ever taken single batches is not previewing.
        if loaded is not None and (loaded["epoch"] or loaded["pass"] is not None):
            new.undo = loaded, before
        self._loaded, self._left, new.previews_before = None, None, self._previews
        new.in_handler = sys.exc_info()[1] is not None and not isinstance(sys.exc_info()[1], StopIteration)
        self._passes.append(new)
        self._setter.look()
        return new

    def _length(self) -> int | None:
        return shape_of(self._pipeline.source, self._pipeline.loader)["batches"]

    def _take(self, current: Pass) -> Any:
        if current.taken == 1 and current not in self._passes and self._loaded is not None:
            self._loaded = None
            warn(
                "The first batch after the resume was taken for a preview, and its iterator is now in use again, so "
                "the resume is not exact. Train with a `for` loop or `forever()` for an exact run."
            )
        try:
            batch = current.take()
        except StopIteration:
            self._end(current, exhausted=True)
            raise
        self._passes = [*(each for each in self._passes if each is not current), current]
        if current.undo is not None and self._by_next and self._previews >= self._expected_previews:
            current.tentative &= current.position == current.taken  # The saved run was in this very pass.
        if not current.tentative and not self._trained:
            # Looks at the data during the first step are not made again after a resume.
            self._trained, self._previews, self._by_next = True, current.previews_before, not current.looped
        return batch

    def _leave(self, left: Pass) -> None:
        try:
            if left is self._current() and left.taken and (left.looped or not left.tentative) and not left.in_handler:
                self._left = self.state_dict()
        finally:
            self._end(left, exhausted=False)

    def _end(self, ended: Pass, *, exhausted: bool, close: bool = True) -> None:
        if close:
            ended.close()
        if ended not in self._passes:
            return
        self._passes.remove(ended)
        if not exhausted and self._was_preview(ended):
            self._previews += not self._trained and not any(each.looped for each in self._passes)
            if ended.undo is not None:
                # The unbroken run made this preview before its first step, and not here.
                loaded, generators = ended.undo
                ended.undo = None
                if loaded.get("maybe_preview"):  # So it was one, and the saved run had not begun this epoch.
                    loaded = {**loaded, "pass": None, "position": 0, "maybe_preview": False, "previews": self._previews}
                self._load(loaded)
                self._pipeline.sources.restore(generators)
        elif not any(each.looped and each.epoch < ended.epoch for each in self._passes):
            self._epoch, self._trained = max(self._epoch, ended.epoch + 1), True
            self._passes = [each for each in self._passes if each.epoch > ended.epoch]
        self._setter.look()

    def _in_place_of(self, empty: Pass) -> Pass | None:
        """A resumed epoch may have no batch left. Training needs that empty pass, but a preview needs a batch."""
        expected = self._previews < self._expected_previews and not (empty.looped and self._epoch_asked)
        if empty.undo is None or not expected:
            return None
        new = self._open()
        new.looped, new.undo, empty.undo = empty.looped, empty.undo, None
        return new

    def _was_preview(self, ended: Pass) -> bool:
        """Whether a pass that was left early counts for nothing. Otherwise it was an epoch cut short."""
        if not ended.tentative or ended.position == ended.taken:
            return ended.tentative
        # The rest of a resumed epoch may well be cut short at its first batch. It was a preview if the batch was
        # taken with `next`, or if the saved run began with a preview that this one has yet to make.
        return (ended.taken == 1 and not ended.looped) or self._previews < self._expected_previews


def completed_epochs(loader: ResumableLoader[Any]) -> int:
    """The epoch to record with a checkpoint. Unlike `loader.epoch`, asking tells the loader nothing about the loop."""
    return loader._completed()


def start_at_epoch(loader: ResumableLoader[Any], epoch: int) -> None:
    """Go on at the start of `epoch`, for a checkpoint that knows no more than that."""
    loader._start_epoch(epoch)


def one_epoch(loader: ResumableLoader[Batch]) -> Generator[Batch, None, None]:
    """The batches of one epoch, for a framework that says where its epochs begin and end."""
    return loader._one_epoch()


class _Iterator(Iterator[Batch]):
    """The loop's hold on a pass. A `break` lets go of it, which is how the loader learns that the epoch is over."""

    def __init__(self, loader: ResumableLoader[Batch], current: Pass) -> None:
        self._loader, self._pass = loader, current

    def __next__(self) -> Batch:
        if self._pass.taken:
            return self._loader._take(self._pass)
        self._pass.looped = is_looping(sys._getframe().f_back)
        try:
            return self._loader._take(self._pass)
        except StopIteration:
            if (other := self._loader._in_place_of(self._pass)) is None:
                raise
        self._pass = other
        return self._loader._take(other)

    def __len__(self) -> int:
        return len(self._loader)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._loader._leave(self._pass)


def _check_iterable(loader: Any) -> None:
    kind = type(loader).__name__
    if isinstance(loader, Dataset):
        raise UsageError(f"`resumable` takes a DataLoader, and got the dataset {kind}. Put it in a DataLoader first.")
    if not isinstance(loader, Iterable) or isinstance(loader, str | bytes):
        raise UsageError(f"`resumable` takes a DataLoader, and got {kind}. Pass the loader that training iterates.")
    if isinstance(loader, Iterator) and Pipeline(loader).loader is None:
        raise UsageError(
            f"`resumable` got {kind}, an iterator that cannot start again. Pass the DataLoader itself, and use "
            "`forever()` on the result in place of `itertools.cycle`."
        )


def _check_state(state: Any) -> None:
    if not isinstance(state, Mapping) or not {"version", "epoch", "position"} <= state.keys():
        raise MismatchError(
            "The saved entry is not the state of a `resumable` loader. Name it in `without=` to start the data afresh."
        )
    if state["version"] != _VERSION:
        raise UnsupportedError(
            f"The loader's state has version {state['version']}, and this release reads {_VERSION}. Upgrade torchkeep."
        )
