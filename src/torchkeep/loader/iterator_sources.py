"""Make our iterators over a `DataLoader`, and keep the workers that outlast a pass."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

from torchkeep.loader.loader_iterator import DatasetKind, LoaderIterator, outermost_sampler
from torchkeep.loader.worker_pool import WorkerPool
from torchkeep.state.randomness import generators_kept, to_bytes
from torchkeep.torch_private import attributes_for_iterator


class IteratorSource:
    """Makes an iterator for each pass over one `DataLoader`. Its state is that of persistent workers between passes."""

    def __init__(self, loader: DataLoader[Any], kind: DatasetKind, *, has_wrapper: bool = False) -> None:
        self.loader = loader
        self._kind = kind
        self._has_wrapper = has_wrapper
        self._just_loaded = False  # A state has been loaded, and no pass has begun since.
        self._persistent_pool: WorkerPool | None = None
        self._saved_pool: Mapping[str, Any] | None = None

    def new_iterator(self, saved: Mapping[str, Any] | None, *, nested: bool) -> LoaderIterator:
        """Return an iterator that has not begun, with the workers that `saved` describes if it is given.

        The iterator of a nested pass leaves persistent workers to the pass that is using them.
        """
        loader, kind = self.loader, self._kind
        is_persistent = loader.persistent_workers and loader.num_workers > 0 and not nested
        if saved is not None:
            kind = DatasetKind(saved.get("kind", kind.value))
        replays = kind is DatasetKind.STREAM
        if saved is not None:
            pool = WorkerPool(loader, saved["seed"], saved["workers"], replays=replays)
        elif is_persistent and self._persistent_pool is not None:
            pool = self._persistent_pool
        elif is_persistent and self._saved_pool is not None:
            pool = WorkerPool(loader, self._saved_pool["seed"], self._saved_pool["workers"], replays=replays)
        else:
            pool = WorkerPool(loader, replays=replays)
        if is_persistent:
            self._persistent_pool = pool
        just_loaded, self._just_loaded = self._just_loaded, False
        return LoaderIterator(loader, kind, pool, has_wrapper=self._has_wrapper, just_loaded=just_loaded)

    def state(self) -> Mapping[str, Any] | None:
        if self._persistent_pool is None:
            return self._saved_pool
        return {"seed": self._persistent_pool.seed, "workers": self._persistent_pool.states_between_epochs()}

    def load(self, state: Mapping[str, Any] | None) -> None:
        """Make persistent workers have this state when they next start."""
        self._persistent_pool = None
        self._saved_pool = state
        self._just_loaded = True

    def batches(self) -> Iterator[Any]:
        """Begin a pass for code that is replayed as a whole, so that nobody asks where the pass is."""
        iterator = self.new_iterator(None, nested=False)
        iterator.begin()
        return _ConsumedAtOnce(iterator)


class EndlessIterator(Iterator[Any]):
    """Replaces the one iterator from which a loader such as timm's `MultiEpochsDataLoader` takes all its epochs.

    Its state is needed between two epochs too. The loader makes its own when it is built, or else for its first batch.
    """

    def __init__(self, loader: DataLoader[Any], attribute: str) -> None:
        # A copy, since the loader will refer to this object, and workers should stop as soon as it is let go.
        self._loader = copy.copy(loader)
        self._iterator: LoaderIterator | None = None
        self._starts_late = vars(self._loader).pop(attribute) is None
        vars(loader)[attribute] = self
        if not self._starts_late:
            # The loader has drawn a seed for its workers already, so the run's generators must not move again.
            with generators_kept():
                generator = loader.generator or torch.default_generator
                self._new_iterator(to_bytes(generator.get_state()), []).begin()

    def __next__(self) -> Any:
        if self._iterator is None:
            self._new_iterator(None, []).begin()
        assert self._iterator is not None
        batch = next(self._iterator)
        self._iterator.consume()
        return batch

    def state(self) -> Mapping[str, Any] | None:
        if self._iterator is None:
            return None
        return self._iterator.state()

    def load(self, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            with generators_kept():
                self._new_iterator(state["seed"], state["workers"]).resume(state)
        elif self._starts_late:
            self._iterator = None

    def _new_iterator(self, seed: bytes | None, workers: list[Any]) -> LoaderIterator:
        pool = WorkerPool(self._loader, seed, workers)
        self._iterator = LoaderIterator(self._loader, DatasetKind.INDEXED, pool, has_wrapper=False, just_loaded=False)
        return self._iterator


def endless_iterator_attribute(loader: DataLoader[Any]) -> str | None:
    """Return the name of the attribute in which a subclass keeps one iterator for all epochs, if it has one."""
    for name, value in vars(loader).items():
        is_torchs = isinstance(value, Iterator) and type(value).__module__ == DataLoader.__module__
        # Persistent workers are kept in "_iterator" by torch itself.
        if (is_torchs or isinstance(value, EndlessIterator)) and name != "_iterator":
            return name
    # One that is not made yet shows only in an empty attribute, beside a sampler that has no end and so no length.
    if vars(loader).get("iterator", False) is None and not isinstance(outermost_sampler(loader), Sized):
        return "iterator"
    return None


class _ConsumedAtOnce(Iterator[Any]):
    def __init__(self, iterator: LoaderIterator) -> None:
        self._iterator = iterator

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._iterator.consume()
        return batch


class IteratorOverride:
    """Makes `iter(loader)` return `make_iterator()`. After `remove`, the loader is as it was.

    A wrapper may hold the loader anywhere, or be a subclass of it, so the loader itself has to be changed.
    """

    def __init__(self, loader: DataLoader[Any], make_iterator: Callable[[], Iterator[Any]], *, once: bool) -> None:
        self._attributes = vars(loader)
        self._make_iterator = make_iterator
        self._once = once
        self._names: list[str] = []
        self._originals: dict[str, Any] = {}
        self._install()

    def remove(self) -> None:
        names, self._names = self._names, []
        for name in names:
            if name in self._originals:
                self._attributes[name] = self._originals[name]
            else:
                del self._attributes[name]

    def _install(self) -> None:
        # Only the loader refers to `_make`. A cycle here would keep workers alive until the next garbage collection.
        overrides = attributes_for_iterator(self._make)
        self._names = list(overrides)
        self._originals = {name: self._attributes[name] for name in overrides if name in self._attributes}
        self._attributes.update(overrides)

    def _make(self) -> Iterator[Any]:
        self.remove()
        try:
            return self._make_iterator()
        finally:
            if not self._once:
                self._install()
