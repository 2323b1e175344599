"""Opening any checkpoint, ours or another tool's, as a saved tree whose tensors are not read yet."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint, looking_again, pruned_error, search_at, store_of
from torchkeep.checkpoint.stored_entry import EntryReader
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import DamagedError, NotFoundError, StorageError, UnsupportedError
from torchkeep.foreign import downloads, formats
from torchkeep.foreign.documents import parse_json
from torchkeep.manifest import filenames
from torchkeep.state import pickled_subclasses
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store, join

Result = TypeVar("Result")


class OpenedCheckpoint(ABC):
    """A checkpoint of any format. What is not a plain attribute is read when it is first asked for, and only once."""

    label: str
    """What to call it in a message."""
    store: Store
    """The source as it was located. If a run was given, this is the run and not its newest checkpoint."""
    format: str
    """For people: "torchkeep", "safetensors", "torch.save (zip)"."""
    checksums: bool
    """Whether reading its tensors verifies them."""
    classes: frozenset[str] = frozenset()
    """The classes that its pickles name."""
    stored: StoredCheckpoint | None = None
    """Its manifest and folder, if it is torchkeep's own."""

    @property
    @abstractmethod
    def tree(self) -> Any:
        """Its contents as a saved tree. Where ranks saved different values, it has the first rank's.

        It raises for a file that is only one rank's part of a checkpoint.
        """

    @property
    def tree_as_stored(self) -> Any:
        """The same, even of one rank's part. It is for looking at, and never for taking weights from."""
        return self.tree

    @property
    @abstractmethod
    def trees_by_rank(self) -> list[Any]:
        """One tree for each rank if the ranks saved different values, and otherwise a single tree."""

    @property
    @abstractmethod
    def config(self) -> Any:
        """The config that was saved with it or that lies in its Hugging Face folder, or else `None`."""


def open_checkpoint(
    source: PathLike | CheckpointInfo | Store, options: Mapping[str, Any] | None = None
) -> OpenedCheckpoint:
    """Open the checkpoint at `source` or, if that is a run, its newest checkpoint. No tensor is read.

    Of a torchkeep checkpoint, this reads only the manifest. Of another tool's, it reads the outline.
    """
    store = locate(source, options)
    if identify(store).is_ours:
        return _OurCheckpoint(store)
    return _ForeignCheckpoint(store)


def use_checkpoint(
    source: PathLike | CheckpointInfo | Store,
    options: Mapping[str, Any] | None,
    use: Callable[[OpenedCheckpoint], Result],
    communicator: Communicator | None = None,
) -> Result:
    """Open a checkpoint and pass it to `use`. If a live run prunes it meanwhile, start again with the run's newest.

    With a `communicator`, all ranks open the same checkpoint, and `use` must raise on all of them or on none.
    """
    ranks = communicator or Communicator()
    with ranks.together("finding a checkpoint"):
        place = identify(locate(source, options))

    def use_the_one_at(store: Store) -> Result:
        with noticing_pruning(store, "", ranks):
            with ranks.together("opening a checkpoint"):
                opened = _OurCheckpoint(store)
            return use(opened)

    def use_the_newest() -> Result:
        folder = ranks.ask_rank_0("finding a checkpoint", lambda: newest_at(place.store).folder)
        return use_the_one_at(place.store.at(folder))

    if place.is_run:
        return looking_again(use_the_newest)
    if place.is_ours and place.store.is_file(filenames.MANIFEST):
        return use_the_one_at(place.store)
    with ranks.together("opening a checkpoint"):
        opened = open_checkpoint(place.store)
    return use(opened)


@contextmanager
def noticing_pruning(store: Store, folder: str, communicator: Communicator) -> Iterator[None]:
    """Turn a failure to read a checkpoint into `PrunedError`, if rank 0 finds that it has been deleted."""
    try:
        yield
    except (DamagedError, NotFoundError, StorageError):
        manifest = join(folder, filenames.MANIFEST)
        if communicator.ask_rank_0("looking for a checkpoint", lambda: store.is_file(manifest)):
            raise
        raise pruned_error(store.location(folder)) from None


def locate(source: PathLike | CheckpointInfo | Store, options: Mapping[str, Any] | None = None) -> Store:
    """Return a store whose root is `source`. An http(s) or hf URL is downloaded first, and an archive is entered."""
    if isinstance(source, CheckpointInfo):
        return store_of(source)
    if isinstance(source, str):
        source = downloads.localise(source) or source
    return formats.entered(store_at(source, options))


def newest_at(store: Store) -> StoredCheckpoint:
    """Return the checkpoint at a path or, for a run's directory, its newest. It does not fall back past damage."""
    candidates, unreadable = search_at(store)
    for step, error in unreadable.items():
        if not candidates or step > candidates[0].manifest.step:
            raise error
    if not candidates:
        raise nothing_at(store)
    return candidates[0]


def nothing_at(store: Store) -> NotFoundError:
    """Return the error for a path that has no checkpoint."""
    reason = ""
    if store.names():
        reason = f": it has no {filenames.MANIFEST}, so it was never finished, or is no checkpoint"
    return NotFoundError(f"There is no checkpoint at {store.location()}{reason}. Check the path.")


def saved_entry(checkpoint: StoredCheckpoint, name: str, rank: int | None = None) -> Any:
    """Return one entry as a saved tree, as `rank` saved it. By default, that is the first rank that had a value."""
    return EntryReader(checkpoint, name).tree(rank)


class _OurCheckpoint(OpenedCheckpoint):
    stored: StoredCheckpoint

    def __init__(self, store: Store) -> None:
        self.store = store
        self.stored = newest_at(store)
        if self.stored.is_part():
            self.stored.check_sizes()
        self.label = str(self.stored.path)
        self.format = "torchkeep"
        self.checksums = True

    @cached_property
    def tree(self) -> Any:
        return self._as_saved({name: saved_entry(self.stored, name) for name in self.stored.manifest.entries})

    @cached_property
    def trees_by_rank(self) -> list[Any]:
        manifest = self.stored.manifest
        readers = {name: EntryReader(self.stored, name) for name in manifest.entries}
        common = {name: reader.tree() for name, reader in readers.items()}
        differing = [name for name, reader in readers.items() if reader.differs_by_rank()]
        if not differing:
            return [self._as_saved(common)]
        trees = []
        for rank in range(manifest.world_size):
            own = {name: readers[name].tree(rank) for name in differing}
            trees.append(self._as_saved(common | own))
        return trees

    @property
    def config(self) -> Any:
        return self.stored.manifest.config

    def _as_saved(self, entries: dict[str, Any]) -> Any:
        """A module or state dict that was saved by itself comes back by itself, and not as an entry."""
        if self.stored.manifest.bare:
            return entries["model"]
        return entries


class _ForeignCheckpoint(OpenedCheckpoint):
    def __init__(self, store: Store) -> None:
        parsed = formats.parse(store)
        self.store = store
        self.label = str(store.location())
        self.format = parsed.format
        self.checksums = parsed.checksums
        self.classes = parsed.classes
        self._tree = parsed.tree
        if pickled_subclasses.WRAPPER_BUILDER in parsed.classes:
            self._tree = pickled_subclasses.with_subclasses(parsed.tree, self.label)
        self._why_not_whole = parsed.why_not_whole

    @property
    def tree(self) -> Any:
        if self._why_not_whole is not None:
            raise UnsupportedError(self._why_not_whole)
        return self._tree

    @property
    def tree_as_stored(self) -> Any:
        return self._tree

    @property
    def trees_by_rank(self) -> list[Any]:
        return [self._tree]

    @cached_property
    def config(self) -> Any:
        if self.store.is_file() or not self.store.is_file("config.json"):
            return None
        return parse_json(self.store.open("config.json"))
