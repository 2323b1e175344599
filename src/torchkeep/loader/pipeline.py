"""Read batches from what the user gave to `resumable`, through whatever wraps the `DataLoader` in it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from torchkeep.errors import warn
from torchkeep.loader.loader_iterator import DatasetKind, LoaderIterator, dataset_kind, outermost_sampler
from torchkeep.loader.part_states import PartStates, Snapshot, walk_parts
from torchkeep.loader.sampler_recording import SamplerRecording, plain_recording
from torchkeep.loader.worker_pool import WorkerPool
from torchkeep.torch_private import attributes_for_iterator, has_own_iterator

_MOST_WRAPPERS = 3


class Pipeline:
    """The user's loader, and what outlasts a pass over it."""

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        """What the user gave to `resumable`."""
        self.data_loader = find_data_loader(iterable)
        """The `DataLoader` that it is or wraps. Without one, a resume has to read up to its place again."""
        self.kind = dataset_kind(self.data_loader)
        self.has_wrapper = _has_wrapper(iterable, self.data_loader)
        self.find_parts()
        self._just_loaded = False  # A state has been loaded, and no pass has begun since.
        self._persistent_pool: WorkerPool | None = None
        self._saved_pool: Mapping[str, Any] | None = None

    def find_parts(self) -> None:
        """Look for the parts that have state, which the user may have replaced since the last pass."""
        loader = self._innermost()
        roots = {
            "order": self._sampler(),
            "dataset": getattr(loader, "dataset", None),
            "collate_fn": getattr(loader, "collate_fn", None),
        }
        holders = {"loader": loader}
        if loader is not self.iterable:
            holders["wrapper"] = self.iterable
        self.part_states = PartStates(roots, holders)

    def sampling_parts(self) -> dict[str, Any]:
        """Return, by path, the parts that may need to be told the epoch: the wrapper, the sampler and all inside it."""
        parts = {}
        if self.has_wrapper:
            parts["wrapper"] = self.iterable
        parts.update(walk_parts({"order": self._sampler()}))
        return parts

    def shape(self) -> dict[str, Any]:
        """Return the settings that have to be the same at a resume for it to be exact."""
        shape: dict[str, Any] = {
            "kind": self.kind.value,
            "samples": None,
            "batch_size": None,
            "batches": None,
            "workers": None,
            "persistent": None,
        }
        loader = self.data_loader
        if loader is None:
            shape["batches"] = _length(self.iterable)
            return shape
        shape["samples"] = _length(loader.dataset)
        batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        if type(batch_size) is int:
            shape["batch_size"] = batch_size
        # A custom batch sampler is not asked, because it may have to draw its batches to count them.
        if loader.batch_size and self.kind is DatasetKind.INDEXED:
            shape["batches"] = _length(loader)
        shape["workers"] = loader.num_workers
        shape["persistent"] = bool(loader.persistent_workers)
        return shape

    def new_iterator(self, saved: Mapping[str, Any] | None, *, nested: bool) -> LoaderIterator:
        """Return an iterator that has not begun, with the workers that `saved` describes if it is given.

        The iterator of a nested pass leaves persistent workers to the pass that is using them.
        """
        loader = self.data_loader
        assert loader is not None
        is_persistent = loader.persistent_workers and loader.num_workers > 0 and not nested
        if saved is not None:
            pool = WorkerPool(loader, saved["seed"], saved["workers"])
        elif is_persistent and self._persistent_pool is not None:
            pool = self._persistent_pool
        elif is_persistent and self._saved_pool is not None:
            pool = WorkerPool(loader, self._saved_pool["seed"], self._saved_pool["workers"])
        else:
            pool = WorkerPool(loader)
        if is_persistent:
            self._persistent_pool = pool
        just_loaded, self._just_loaded = self._just_loaded, False
        return LoaderIterator(loader, self.kind, pool, has_wrapper=self.has_wrapper, just_loaded=just_loaded)

    def persistent_workers_state(self) -> Mapping[str, Any] | None:
        """Return the state of persistent workers between two epochs, or None if there are none."""
        if self._persistent_pool is None:
            return self._saved_pool
        return {"seed": self._persistent_pool.seed, "workers": self._persistent_pool.states_between_epochs()}

    def load(self, own: Snapshot, persistent_workers: Mapping[str, Any] | None) -> None:
        """Restore the parts now, and the persistent workers when they next start."""
        self._persistent_pool = None
        self._saved_pool = persistent_workers
        self._just_loaded = True
        self.find_parts()
        self.part_states.restore(own)

    def _innermost(self) -> Any:
        if self.data_loader is None:
            return self.iterable
        return self.data_loader

    def _sampler(self) -> Any:
        loader = self._innermost()
        if hasattr(loader, "batch_sampler") and hasattr(loader, "sampler"):
            return outermost_sampler(loader)
        return None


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
        self._override: _IteratorOverride | None = None
        self._start: Snapshot = {}  # With a wrapper, the states from which the pass could be replayed.

    def begin(self) -> None:
        """Start at the beginning of an epoch."""
        if self._pipeline.data_loader is None:
            self._read_by_recording().open()
        elif self._pipeline.has_wrapper:
            self._start = self._pipeline.part_states.snapshot()
            self._open_wrapper()
        else:
            self._batches = self._open_loader_iterator()

    def resume(self, saved: Mapping[str, Any], position: int, *, then_restore: Snapshot) -> None:
        """Start where `saved` was. Getting there disturbs the parts, so they are then set to `then_restore`."""
        try:
            self._seek(saved, position)
        finally:
            self._pipeline.part_states.restore(then_restore, only_changed=True)
        # Many wrappers assume a first batch, so one is not started on an empty remainder.
        iterator = self._loader_iterator
        if self._pipeline.has_wrapper and iterator is not None and not iterator.is_exhausted():
            self._open_wrapper()

    def next_batch(self) -> Any:
        try:
            batch = next(self._batches)
        finally:
            # A wrapper that is a generator asks for the loader's iterator only with its first batch.
            if self._override is not None:
                self._remove_override()
        if self._loader_iterator is not None and not self._loader_iterator.consume():
            # The wrapper's batches are not the loader's, so the loader's place says nothing.
            self._loader_iterator = None
        return batch

    def state(self, position: int) -> dict[str, Any]:
        if self._recording is not None:
            return {"replay": self._recording.state()}
        if self._loader_iterator is None:
            return {"replay": plain_recording(self._start, position)}
        return {"feed": self._loader_iterator.state(), "start": self._start}

    def close(self) -> None:
        """Let go of the iterators, which stops workers that are not persistent."""
        self._remove_override()
        self._batches = iter(())
        self._loader_iterator = None
        self._recording = None

    def _seek(self, saved: Mapping[str, Any], position: int) -> None:
        if "replay" in saved:
            _warn_of_replay(
                position,
                reason="The loader's place cannot be set directly",
                advice="A single, unchanged DataLoader resumes at once.",
            )
            self._read_by_recording().replay(saved["replay"], position)
            return
        if self._pipeline.kind is DatasetKind.STREAM:
            _warn_of_replay(
                position,
                reason="The iterable dataset has no `state_dict`",
                advice="Give it `state_dict` and `load_state_dict` to resume at once.",
            )
        self._start = saved.get("start", {})
        self._loader_iterator = self._pipeline.new_iterator(saved["feed"], nested=False)
        self._batches = self._loader_iterator
        self._loader_iterator.resume(saved["feed"], position)

    def _read_by_recording(self) -> SamplerRecording:
        self._recording = SamplerRecording(self._pipeline.iterable, self._pipeline.part_states, yields_indices=False)
        self._batches = self._recording
        return self._recording

    def _open_loader_iterator(self) -> LoaderIterator:
        if self._loader_iterator is None:
            self._loader_iterator = self._pipeline.new_iterator(None, nested=self._nested)
            self._loader_iterator.begin()
        return self._loader_iterator

    def _open_wrapper(self) -> None:
        assert self._pipeline.data_loader is not None
        self._override = _IteratorOverride(self._pipeline.data_loader, self._open_loader_iterator)
        try:
            self._batches = iter(self._pipeline.iterable)
        except BaseException:
            self._remove_override()
            raise

    def _remove_override(self) -> None:
        if self._override is not None:
            self._override.remove()
            self._override = None


class _IteratorOverride:
    """Makes the next `iter(loader)` return `make_iterator()`. After that, or after `remove`, the loader is as it was.

    A wrapper may hold the loader anywhere, or be a subclass of it, so the loader itself has to be changed.
    """

    def __init__(self, loader: DataLoader[Any], make_iterator: Callable[[], Iterator[Any]]) -> None:
        def make_once() -> Iterator[Any]:
            self.remove()
            return make_iterator()

        overrides = attributes_for_iterator(make_once)
        self._attributes = vars(loader)
        self._overridden = list(overrides)
        self._originals = {name: self._attributes[name] for name in overrides if name in self._attributes}
        self._attributes.update(overrides)

    def remove(self) -> None:
        overridden, self._overridden = self._overridden, []
        for name in overridden:
            if name in self._originals:
                self._attributes[name] = self._originals[name]
            else:
                del self._attributes[name]


def find_data_loader(iterable: Any) -> DataLoader[Any] | None:
    """Return the one `DataLoader` whose batches `iterable` yields, if torch's own iterator is what reads them."""
    loaders = _nearest_data_loaders(iterable)
    if len(loaders) != 1:
        return None
    loader = loaders[0]
    if has_own_iterator(loader) or isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return None
    if loader is not iterable and _lengths_differ(iterable, loader):
        return None
    return loader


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
    if loader is None:
        return False
    return iterable is not loader or type(loader).__iter__ is not DataLoader.__iter__


def _lengths_differ(wrapper: Any, loader: DataLoader[Any]) -> bool:
    outer, inner = _length(wrapper), _length(loader)
    return outer is not None and inner is not None and outer != inner


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _warn_of_replay(position: int, *, reason: str, advice: str) -> None:
    if position:
        warn(
            f"{reason}, so its first {position} batches are replayed: read again and dropped. That costs as much as "
            f"reading them did, and is exact only if they come out the same. {advice}"
        )
