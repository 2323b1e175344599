"""`resumable`, the loader that it returns, and what the rest of torchkeep may ask of that loader."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, Generic, NoReturn, TypeVar

from torch.utils.data import Dataset

from torchkeep.errors import UsageError
from torchkeep.loader.compatibility import adapt_state, check_state, warn_of_unsaved
from torchkeep.loader.epochs import Epochs
from torchkeep.loader.guesses import LoopWatcher, site_of
from torchkeep.loader.pipeline import Pipeline, find_data_loader, holds_data_loader
from torchkeep.state import live
from torchkeep.state.restored_state import RestoredState

Batch = TypeVar("Batch")


def resumable(loader: Iterable[Batch], *, replay: bool = False) -> "ResumableLoader[Batch]":
    """Wrap a `DataLoader`, or a prefetcher around one, so that it continues mid-epoch after a resume.

    Put the result in the `Checkpointer`'s state, and iterate it in place of `loader`. With `replay=True`, a resume
    ignores the dataset's `state_dict` and reads the epoch again up to the saved position.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> loader = tk.resumable(DataLoader(range(6), batch_size=2))
        >>> with tk.Checkpointer("run", {"data": loader}) as checkpointer:
        ...     for batch in loader:
        ...         checkpointer.save(1)
        ...         break

        After a restart, the loop goes on with the second batch:

        >>> loader = tk.resumable(DataLoader(range(6), batch_size=2))
        >>> with tk.Checkpointer("run", {"data": loader}) as checkpointer:
        ...     resumed = checkpointer.resume()
        >>> [batch.tolist() for batch in loader]
        [[2, 3], [4, 5]]
    """
    if isinstance(loader, ResumableLoader):
        if replay and not _watcher_of(loader).epochs.pipeline.replay:
            raise UsageError("The loader is resumable already. Pass `replay=True` where it is first wrapped.")
        return loader
    return ResumableLoader(loader, replay=replay)


class ResumableLoader(Generic[Batch]):
    """Yields what the loader that it wraps would yield, and has that loader's attributes. `resumable` makes one."""

    def __init__(self, loader: Iterable[Batch], *, replay: bool = False) -> None:
        _check_iterable(loader)
        self._pipeline = Pipeline(loader, replay=replay)
        self._epochs = Epochs(self._pipeline)
        self._watcher = LoopWatcher(self._epochs)

    @property
    def epoch(self) -> int:
        """The number of epochs completed."""
        return self._watcher.epoch_for_user(site_of(sys._getframe(1)))

    @property
    def position(self) -> int:
        """The number of batches that training has taken in this epoch."""
        return self._epochs.position()

    def forever(self) -> Iterator[Batch]:
        """Yield one epoch after another. Leaving the loop keeps the place, for a save or for the next call."""
        epochs = self._epochs
        while True:
            if epochs.kept_pass is None:
                epochs.kept_pass = self._watcher.open_for_training()
            current = epochs.kept_pass
            try:
                batch = epochs.take(current)
            except StopIteration:
                self._watcher.end(current)
                epochs.kept_pass = None
                if current.position == 0:
                    raise UsageError(
                        "The loader yields no batch, so `forever()` would never return. "
                        "Check the dataset's length against `batch_size` and `drop_last`."
                    ) from None
            else:
                yield batch

    def skip(self, n: int) -> None:
        """Pass over the next `n` batches, into the next epoch if this one has fewer. The next save remembers it.

        Those of an indexed dataset are not loaded, unless they had been read ahead.

        Example:
            >>> from torch.utils.data import DataLoader
            >>> loader = tk.resumable(DataLoader(range(8), batch_size=2))
            >>> loader.skip(2)
            >>> [batch.tolist() for batch in loader]
            [[4, 5], [6, 7]]
        """
        if isinstance(n, bool) or not isinstance(n, Integral) or n < 0:
            raise UsageError(f"`skip` takes a number of batches, and got {n!r}. Pass an integer of 0 or more.")
        self._epochs.skip(int(n))

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the data, as plain values."""
        return self._watcher.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from `state`. No sample is read until then."""
        check_state(state)
        self._watcher.load(adapt_state(state, self._pipeline))
        warn_of_unsaved(state, self._pipeline)

    def __iter__(self) -> Iterator[Batch]:
        return self._watcher.iterate(sys._getframe(1))

    def __len__(self) -> int:
        return len(self._pipeline.iterable)

    def __getitems__(self, indices: Any) -> NoReturn:
        """A `DataLoader` calls this of its dataset. A `__getitem__` would make other code take this for a sequence."""
        raise UsageError(
            "A resumable loader has been put into another DataLoader as its dataset. Some frameworks do that to "
            "whatever is not a DataLoader. Have the framework's method that makes its loader return this one instead."
        )

    def __bool__(self) -> bool:
        return True  # Python would ask `__len__`, which an endless loader lacks.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._pipeline.iterable, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._pipeline.iterable, name, value)

    def __repr__(self) -> str:
        wrapped = type(self._pipeline.iterable).__name__
        return f"resumable({wrapped}, epoch={self._epochs.completed()}, position={self.position})"


def completed_epochs(loader: ResumableLoader[Any]) -> int:
    """Return the epoch to record with a checkpoint. Unlike `loader.epoch`, this is no evidence about the loop."""
    return _watcher_of(loader).epochs.completed()


def start_at_epoch(loader: ResumableLoader[Any], epoch: int) -> None:
    """Make the loader go on at the start of `epoch`, for a checkpoint that knows no more than that."""
    _watcher_of(loader).start_at(epoch)


def watch_until_first_batch(entries: Callable[[], Mapping[str, Any]]) -> RestoredState | None:
    """Have the loaders among these entries, just restored, warn of changes to the others while the result is held."""
    loaders = [value for _, value in live.walk(entries()) if isinstance(value, ResumableLoader)]
    if not any(loader.position for loader in loaders):
        return None
    restored = RestoredState(entries)
    for loader in loaders:
        _watcher_of(loader).restored.add(restored)
    return restored


def one_epoch(loader: ResumableLoader[Batch]) -> Generator[Batch, None, None]:
    """Yield the batches of one epoch, for a framework that says where its epochs begin and end.

    The epoch begins when the first batch is asked for, and ends when the generator is exhausted or closed. Nothing is
    guessed about it: it counts as an epoch however its batches are taken, and however few.
    """
    watcher = _watcher_of(loader)
    epochs = watcher.epochs
    current = watcher.open_for_training()
    loads = watcher.loads
    is_finalizing = sys.is_finalizing  # At exit, the name `sys` may be gone before this generator is.
    try:
        while True:
            if loads != watcher.loads:
                current, loads = watcher.open_for_training(), watcher.loads
            yield epochs.take(current)
    except StopIteration:
        return
    finally:
        if not is_finalizing():
            watcher.end(current)


def note_saved_ranks(state: Any, ranks: int) -> None:
    """Add the number of ranks that saved a loader's state to that state, since the first release did not record it."""
    if isinstance(state, dict) and isinstance(state.get("shape"), dict) and state["shape"].get("kind") != "indexed":
        state["shape"].setdefault("ranks", ranks)


def _watcher_of(loader: ResumableLoader[Any]) -> LoopWatcher:
    """Return the inside of a loader to the functions of this file.

    They are not methods, because a public method would show in the user's API and hide the wrapped loader's attribute
    of the same name.
    """
    return vars(loader)["_watcher"]


def _check_iterable(loader: Any) -> None:
    kind = type(loader).__name__
    if isinstance(loader, Dataset) and not (isinstance(loader, Iterable) and holds_data_loader(loader)):
        raise UsageError(f"`resumable` takes a DataLoader, and got the dataset {kind}. Put it in a DataLoader first.")
    if not isinstance(loader, Iterable) or isinstance(loader, str | bytes):
        raise UsageError(f"`resumable` takes a DataLoader, and got {kind}. Pass the loader that training iterates.")
    if isinstance(loader, Iterator) and find_data_loader(loader) is None:
        raise UsageError(
            f"`resumable` got {kind}, an iterator that cannot start again. Pass the DataLoader itself, and use "
            "`forever()` on the result in place of `itertools.cycle`."
        )
