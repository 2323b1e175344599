"""What the user gave to `resumable`: the `DataLoader` in it, its wrappers, and the workers and state that last."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, RandomSampler, SequentialSampler

from torchkeep.distributed.communicator import is_distributed
from torchkeep.loader.changed_attributes import ChangedAttributes, KeptIterators
from torchkeep.loader.datasets_private import is_hub_stream, node_count, seeds_of
from torchkeep.loader.loader_iterator import DatasetKind, LoaderIterator, dataset_kind, outermost_sampler
from torchkeep.loader.part_states import PartStates, is_trusted, walk_parts
from torchkeep.loader.sampling import Division, division_of
from torchkeep.loader.torchdata_private import forget_early_iterator, is_stateful_loader
from torchkeep.loader.worker_pool import WorkerPool
from torchkeep.state.generators import to_bytes
from torchkeep.state.randomness import generators_kept
from torchkeep.torch_private import attributes_for_iterator, has_own_iterator

_MOST_WRAPPERS = 3
_SAMPLERS_OF_ALL = (RandomSampler, SequentialSampler)  # Any other may share out the data by itself.


class Pipeline:
    """The user's loader, and what outlasts a pass over it."""

    def __init__(self, iterable: Any, *, replay: bool = False) -> None:
        self.iterable = iterable
        """What the user gave to `resumable`."""
        self.replay = replay
        self.data_loader = find_data_loader(iterable)
        """The `DataLoader` that it is or wraps. Without one, a resume has to read up to its place again."""
        is_indexed = dataset_kind(self.data_loader) is DatasetKind.INDEXED
        if replay and (is_indexed or _has_wrapper(iterable, self.data_loader)):
            self.data_loader = None
        self.kind = dataset_kind(self.data_loader, replay=replay)
        self.has_wrapper = _has_wrapper(iterable, self.data_loader)
        self.iterators: IteratorSource | None = None
        """What reads `data_loader`."""
        self.inner_loaders: dict[str, IteratorSource | EndlessIterator] = {}
        """Without a `data_loader`: what reads each loader inside whose workers outlast a pass, by path."""
        if self.data_loader is not None:
            self.iterators = IteratorSource(self.data_loader, self.kind, has_wrapper=self.has_wrapper)
        else:
            self._take_over_inner_loaders()
        self.attributes = ChangedAttributes()
        self.find_parts()
        self.kept_iterators = KeptIterators(self.attributes)
        self.batch_caches: list[list[str]] = []
        """The path and the name of each list in which a wrapper keeps an epoch's batches, to give them again."""
        self.begun_order: Iterator[Any] | None = None
        """The sampler's first iteration, if a resume is to go on with it because it cannot be begun again."""
        self._has_had_pass = False  # Until then, whatever changes an attribute is the script's configuration.

    def find_parts(self) -> None:
        """Look for the parts that have state, which the user may have replaced since the last pass."""
        loader = self._innermost()
        roots = {"order": self._sampler(), "dataset": self.dataset(), "collate_fn": getattr(loader, "collate_fn", None)}
        holders = {"loader": loader}
        if loader is not self.iterable:
            holders["wrapper"] = self.iterable
        for number, wrapper in enumerate(_wrappers_between(self.iterable, loader), 1):
            holders[f"wrapper {number}"] = wrapper
        if self.data_loader is None:
            roots |= {path: part for path, part in walk_parts(holders) if path not in holders}
        replays = self.kind is DatasetKind.STREAM or (self.kind is DatasetKind.UNKNOWN and self._replays_streams())
        self.part_states = PartStates(roots, holders, replays=replays)
        watched = {path: part for path, part in walk_parts(roots) if not is_trusted(part, replays=replays)}
        self.attributes.watch({path: part for path, part in (holders | watched).items() if hasattr(part, "__dict__")})

    def note_new_pass(self) -> None:
        self._has_had_pass = True
        self.kept_iterators.pass_began()

    def dataset(self) -> Any:
        return getattr(self._innermost(), "dataset", None)

    def name(self) -> str:
        """Return what a message calls the data."""
        dataset = self.dataset()
        if dataset is None:
            return type(self.iterable).__name__
        return type(dataset).__name__

    def full_name(self) -> str:
        """Return what a message calls the data together with its wrapper."""
        if not self.has_wrapper:
            return self.name()
        return f"{type(self.iterable).__name__} over {self.name()}"

    def seeks_in_hub_stream(self) -> bool:
        return self.kind is DatasetKind.STREAM_WITH_STATE and is_hub_stream(self.dataset())

    def division(self) -> Division | None:
        if self.data_loader is None or self.kind is not DatasetKind.INDEXED:
            return None
        return division_of(self.data_loader)

    def sampling_parts(self) -> dict[str, Any]:
        """Return, by path, the parts that may need to be told the epoch: the wrapper, the sampler and all inside it."""
        parts = {}
        if self.has_wrapper:
            parts["wrapper"] = self.iterable
        parts.update(walk_parts({"order": self._sampler()}))
        return parts

    def replayed_stateful_loaders(self) -> list[Any]:
        """Return the `StatefulDataLoader`s that are read by their own iterators, as they are inside a wrapper."""
        if self.data_loader is not None:
            return []
        return [part for _, part in walk_parts({"loader": self.iterable}) if is_stateful_loader(part)]

    def shape(self) -> dict[str, Any]:
        """Return the settings that have to be the same at a resume for it to be exact."""
        shape: dict[str, Any] = {
            "kind": self.kind.value,
            "samples": None,
            "batch_size": None,
            "batches": None,
            "workers": None,
            "persistent": None,
            "ranks": self._share_count(),
            "seed": seeds_of([part for _, part in walk_parts({"dataset": self.dataset()}) if is_hub_stream(part)]),
        }
        loader = self.data_loader
        if loader is None:
            shape["batches"] = length_of(self.iterable)
            return shape
        shape["samples"] = length_of(loader.dataset)
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        if type(batch_size) is int:
            shape["batch_size"] = batch_size
        # A custom batch sampler is not asked, because it may have to draw its batches to count them.
        if loader.batch_size and self.kind is DatasetKind.INDEXED:
            shape["batches"] = length_of(loader)
        shape["workers"] = loader.num_workers
        shape["persistent"] = bool(loader.persistent_workers)
        return shape

    def lasting_workers_state(self) -> Mapping[str, Any] | None:
        """Return the state between two passes of the workers that outlast a pass, or None if there are none."""
        if self.iterators is not None:
            return self.iterators.state()
        if not self.inner_loaders:
            return None
        return {"inner": {path: inner.state() for path, inner in self.inner_loaders.items()}}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore the parts now, and the persistent workers when they next start."""
        self.batch_caches = state.get("caches", [])
        workers = state["persistent"] or {}
        if self.iterators is not None:
            self.iterators.load(workers if "seed" in workers else None)
        for path, inner in self.inner_loaders.items():
            inner.load(workers.get("inner", {}).get(path))
        if state["epoch"] > 0:
            for loader in self.replayed_stateful_loaders():
                forget_early_iterator(loader)
        self.find_parts()
        if "attributes" in state and self._has_had_pass:  # The first release saved none.
            self.attributes.undo_changes(but=state["attributes"], saved_generators=state["own"])
            self.part_states.find_generators()
        self.attributes.update(state.get("attributes", {}))
        self.part_states.restore(state["own"])

    def _take_over_inner_loaders(self) -> None:
        for path, loader in walk_parts({"loader": self.iterable}):
            if not issubclass(type(loader), DataLoader) or not _is_read_by_torch(loader):
                continue
            kind = dataset_kind(loader, replay=True)
            attribute = _endless_iterator_attribute(loader)
            if attribute is not None and kind is DatasetKind.INDEXED:
                self.inner_loaders[path] = EndlessIterator(loader, attribute)
            elif loader.persistent_workers and loader.num_workers:
                self.inner_loaders[path] = IteratorSource(loader, kind)

    def _replays_streams(self) -> bool:
        """Return whether a stream's `state_dict` must not even be used to get to the start of a pass."""
        return self.replay or any(is_hub_stream(part) for _, part in walk_parts({"loader": self.iterable}))

    def _share_count(self) -> int:
        """Return the number of ranks among which the data is shared out, as far as that can be seen."""
        division = self.division()
        if division is not None and (division.ranks > 1 or isinstance(division.sampler, _SAMPLERS_OF_ALL)):
            return division.ranks
        for _, part in walk_parts({"dataset": self.dataset()}):
            if is_hub_stream(part) and node_count(part) > 1:
                return node_count(part)
        if is_distributed():
            return dist.get_world_size()
        return 1

    def _innermost(self) -> Any:
        if self.data_loader is None:
            return self.iterable
        return self.data_loader

    def _sampler(self) -> Any:
        loader = self._innermost()
        if hasattr(loader, "batch_sampler") and hasattr(loader, "sampler"):
            return outermost_sampler(loader)
        return None


def find_data_loader(iterable: Any) -> DataLoader[Any] | None:
    """Return the one `DataLoader` whose batches `iterable` yields, if torch's own iterator is what reads them."""
    if isinstance(iterable, IterableDataset):
        return None  # It is a pipeline, such as a `WebLoader`, whose stages may batch and shuffle again.
    loaders = _nearest_data_loaders(iterable)
    if len(loaders) != 1:
        return None
    loader = loaders[0]
    is_bare_stateful = loader is iterable and is_stateful_loader(loader) and not _has_pipe(loader)
    if not (_is_read_by_torch(loader) or is_bare_stateful) or _endless_iterator_attribute(loader) is not None:
        return None
    if loader is not iterable and _lengths_differ(iterable, loader):
        return None
    return loader


def holds_data_loader(iterable: Any) -> bool:
    return any(isinstance(part, DataLoader) for _, part in walk_parts({"loader": iterable}))


def _is_read_by_torch(loader: DataLoader[Any]) -> bool:
    return not has_own_iterator(loader) and not _has_pipe(loader)


def _has_pipe(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterDataPipe | MapDataPipe)


def _wrappers_between(iterable: Any, loader: Any) -> list[Any]:
    """Return the wrappers that are inside `iterable` and around `loader`."""
    wrappers: list[Any] = []
    while iterable is not loader and len(wrappers) < _MOST_WRAPPERS:
        inside = [value for value in getattr(iterable, "__dict__", {}).values() if value is not iterable]
        around = [value for value in inside if loader in _nearest_data_loaders(value)]
        if not around or any(value is loader for value in around):
            break
        iterable = around[0]
        wrappers.append(iterable)
    return wrappers


def _nearest_data_loaders(iterable: Any) -> list[DataLoader[Any]]:
    """Search `iterable`, then its attributes, then theirs, and return the loaders of the first level that has any."""
    level = [iterable]
    for _ in range(_MOST_WRAPPERS + 1):
        # By `type`, because Accelerate's wrapper claims the class of what it wraps.
        loaders = {id(part): part for part in level if issubclass(type(part), DataLoader)}
        if loaders:
            return list(loaders.values())
        level = [value for part in level for value in getattr(part, "__dict__", {}).values()]
    return []


def _has_wrapper(iterable: Any, loader: DataLoader[Any] | None) -> bool:
    """Return whether the user's code stands between the `DataLoader` and the loop, as an object or as a subclass."""
    if loader is None or (loader is iterable and is_stateful_loader(loader)):
        return False
    return iterable is not loader or type(loader).__iter__ is not DataLoader.__iter__


def _lengths_differ(wrapper: Any, loader: DataLoader[Any]) -> bool:
    outer, inner = length_of(wrapper), length_of(loader)
    return outer is not None and inner is not None and outer != inner


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:  # Some samplers know their length only once they have been iterated.
        return None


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
        return map(LoaderIterator.take, repeat(iterator))  # Unlike a generator, this goes on after a dataset's error.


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
        return self._iterator.take()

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


def _endless_iterator_attribute(loader: DataLoader[Any]) -> str | None:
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
