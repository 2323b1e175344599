"""What a run's directory holds. The directory is the only memory: everything here comes from its manifests."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeGuard

from torchkeep.catalog.commit import FOLDER
from torchkeep.catalog.retention import Best, Rule, remembered
from torchkeep.errors import DamagedError, NotFoundError, StorageError, UsageError, warn
from torchkeep.manifest.filenames import MANIFEST
from torchkeep.manifest.manifest import Manifest, check_sizes, read_manifest
from torchkeep.manifest.pieces import pieces_of, verified
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Location, Store, join


@dataclass(frozen=True)
class CheckpointInfo:
    """A committed checkpoint."""

    path: Location
    step: int
    epoch: int | None
    metrics: dict[str, float]
    config: Any = field(repr=False)
    environment: dict[str, Any] = field(repr=False)
    """Versions, git commit and command line."""
    entries: tuple[str, ...] = field(repr=False)
    complete: bool = field(repr=False)
    """False if retention has kept only some of its entries."""
    abandoned: bool = field(repr=False)
    """Left behind by a rewind."""
    _store: Store = field(repr=False, compare=False)


Source = int | PathLike | CheckpointInfo


@dataclass(frozen=True, eq=False)
class StoredCheckpoint:
    """A checkpoint whose manifest is sound; its other files may not be."""

    store: Store
    folder: str
    manifest: Manifest

    @property
    def path(self) -> Location:
        return self.store.location(self.folder)

    @property
    def order(self) -> tuple[int, int, int]:
        return self.manifest.step, self.manifest.sequence, self.manifest.revision

    @property
    def identity(self) -> tuple[str, int, int]:
        """The same for a checkpoint and its copies."""
        return self.manifest.writer, self.manifest.sequence, self.manifest.revision

    def exists(self) -> bool:
        """False once a live run has pruned it."""
        return self.store.is_file(join(self.folder, MANIFEST))

    def check_sizes(self) -> None:
        check_sizes(self.store, self.folder, self.manifest)

    def has_its_files(self) -> bool:
        try:
            self.check_sizes()
        except (DamagedError, StorageError):
            return False
        return True

    def verify(self) -> None:
        """Read every byte."""
        for entry in self.manifest.entries.values():
            for name, pieces in pieces_of(self.store, self.folder, entry).items():
                deque(verified(self.store, join(self.folder, name), pieces), maxlen=0)

    def info(self, *, abandoned: bool = False) -> CheckpointInfo:
        said = self.manifest
        return CheckpointInfo(
            self.path,
            said.step,
            said.epoch,
            dict(said.metrics),
            said.config,
            said.environment,
            tuple(said.entries),
            said.complete,
            abandoned,
            self.store.at(self.folder) if self.folder else self.store,
        )


@dataclass(frozen=True)
class Listing:
    """A run's directory at one moment."""

    committed: dict[str, StoredCheckpoint]
    unreadable: dict[str, DamagedError]
    """Folders whose manifest is damaged."""
    leftovers: set[str]
    """Folders with no manifest."""

    @property
    def head(self) -> StoredCheckpoint | None:
        """The last commit. If checkpoints of other runs were copied in, that of the run that committed last."""
        last: dict[str, StoredCheckpoint] = {}
        for found in sorted(self.committed.values(), key=lambda c: (c.manifest.sequence, c.manifest.created)):
            last[found.manifest.run] = found
        return max(last.values(), key=lambda found: found.manifest.created, default=None)

    @property
    def by_age(self) -> list[StoredCheckpoint]:
        return sorted(self.committed.values(), key=lambda found: found.order)

    @property
    def line(self) -> list[StoredCheckpoint]:
        """The head and its ancestors, oldest first. The others are abandoned."""
        head = self.head
        return [found for found in self.by_age if head and head.manifest.descends_from(found.manifest)]

    def twins_of(self, other: StoredCheckpoint) -> list[StoredCheckpoint]:
        return [found for found in self.committed.values() if found.identity == other.identity]

    def has_copy_of(self, other: StoredCheckpoint) -> bool:
        return any(twin.has_its_files() for twin in self.twins_of(other))

    def candidates(self, which: object, rules: Sequence[Rule] | None = None) -> list[StoredCheckpoint]:
        """What `resume(which)` tries, in order."""
        if which == "best":
            return self._best_first(rules)
        if which is None or which == "last":
            return [found for found in reversed(self.line) if found.manifest.complete]
        if isinstance(which, Integral) and not isinstance(which, bool) and int(which) >= 0:
            # A step that only an abandoned checkpoint has is the way to undo a rewind.
            on_line = [found for found in self.line if found.manifest.step == which]
            return (on_line or [found for found in self.by_age if found.manifest.step == which])[::-1]
        raise UsageError(f'Expected "last", "best", a step or a path, got {which!r:.80}.')

    def _best_first(self, rules: Sequence[Rule] | None) -> list[StoredCheckpoint]:
        if self.head is None:
            return []
        known = [*(rules or ()), *(rule for found in reversed(self.line) for rule in remembered(found.manifest) or ())]
        rule = next((rule for rule in known if isinstance(rule, Best)), None)
        if rule is None:
            raise UsageError(
                f'{self.head.store.location()} has no Best rule to say what "best" means. '
                'Give its Checkpointer one, as in keep=[Best("val_loss", mode="min")], or name a step.'
            )
        at_step: dict[int, list[StoredCheckpoint]] = {}
        for found in reversed(self.line):
            at_step.setdefault(found.manifest.step, []).append(found)
        ranked = [at_step[manifest.step] for manifest in rule._ranked(held[0].manifest for held in at_step.values())]
        return [found for held in ranked for found in held if found.order[:2] == held[0].order[:2]]


def joined(listings: Sequence[Listing]) -> Listing:
    """Several places as one run. Of two copies of a checkpoint, that in the earlier place counts as the newer."""
    if len(listings) == 1:
        return listings[0]
    whole = Listing({}, {}, set())
    for place, listing in reversed(list(enumerate(listings))):
        whole.committed.update({f"{place}/{folder}": found for folder, found in listing.committed.items()})
        whole.unreadable.update({f"{place}/{folder}": error for folder, error in listing.unreadable.items()})
    return whole


def scan(store: Store, earlier: Listing | None = None) -> Listing:
    """A manifest never changes, so those in `earlier` are not read again."""
    listing = Listing({}, {}, set())
    for folder in sorted(store.names()):
        if earlier and folder in earlier.committed:
            listing.committed[folder] = earlier.committed[folder]
        elif FOLDER.fullmatch(folder):
            try:
                listing.committed[folder] = StoredCheckpoint(store, folder, read_manifest(store, folder))
            except NotFoundError:
                listing.leftovers.add(folder)
            except DamagedError as error:
                listing.unreadable[folder] = error
    return listing


def run_in(store: Store) -> Store:
    """The directory of a `Run` stands for the checkpoints in it."""
    names = store.names()
    if "checkpoints" in names and not any(map(FOLDER.fullmatch, names)) and not store.is_file("checkpoints"):
        inner = store.at("checkpoints")
        return inner if any(map(FOLDER.fullmatch, inner.names())) else store
    return store


def checkpoints(
    directory: PathLike, *, abandoned: bool = False, storage_options: Mapping[str, Any] | None = None
) -> list[CheckpointInfo]:
    """The run's checkpoints, oldest first; with `abandoned`, also those left behind by a rewind.

    Manifests and file sizes are checked and no tensor is read. A damaged checkpoint is left out with a warning.
    """
    listing = scan(run_in(store_at(directory, storage_options)))
    for error in listing.unreadable.values():
        _warn_left_out(error)
    on_line = set(listing.line)
    # Of two at one step, the later replaces the earlier.
    shown = list({found.manifest.step: found for found in listing.line if _looks_whole(found)}.values())
    if abandoned:
        shown += [found for found in listing.committed.values() if found not in on_line and _looks_whole(found)]
    return [found.info(abandoned=found not in on_line) for found in sorted(shown, key=lambda found: found.order)]


def find(
    directory: PathLike, which: Source | None = None, *, storage_options: Mapping[str, Any] | None = None
) -> CheckpointInfo | None:
    """The checkpoint that `resume(which)` would try first, or `None`. `which`: "last", "best", a step or a path."""
    listing = scan(run_in(store_at(directory, storage_options)))
    candidates, unreadable = search_at(store_of(which, storage_options)) if is_path(which) else search(listing, which)
    for error in unreadable.values():
        _warn_left_out(error)
    found = next(filter(_looks_whole, candidates), None)
    if found is None:
        return None
    return found.info(abandoned=found in listing.committed.values() and found not in listing.line)


def is_path(source: object) -> TypeGuard[PathLike | CheckpointInfo]:
    return isinstance(source, CheckpointInfo | os.PathLike | str) and source not in ("last", "best")


def store_of(path: PathLike | CheckpointInfo, options: Mapping[str, Any] | None = None) -> Store:
    return path._store if isinstance(path, CheckpointInfo) else store_at(path, options)


def search(
    listing: Listing, source: Source | None, rules: Sequence[Rule] | None = None
) -> tuple[list[StoredCheckpoint], dict[int, DamagedError]]:
    """What `resume(source)` tries, in order; and by step, what it might have wanted but for a damaged manifest."""
    steps = {int(folder.split("-")[1]): error for folder, error in listing.unreadable.items()}
    unreadable = {step: error for step, error in steps.items() if not isinstance(source, Integral) or step == source}
    return listing.candidates(source, rules), unreadable


def search_at(store: Store) -> tuple[list[StoredCheckpoint], dict[int, DamagedError]]:
    """The same for a path, which may be a checkpoint's or a run's."""
    if store.is_file():
        return [], {}
    if MANIFEST not in store.sizes():
        return search(scan(run_in(store)), None)
    try:
        return [StoredCheckpoint(store, "", read_manifest(store, ""))], {}
    except DamagedError as error:
        return [], {0: error}


def _looks_whole(found: StoredCheckpoint) -> bool:
    try:
        found.check_sizes()
    except DamagedError as error:
        if found.exists():
            _warn_left_out(error)
        return False
    return True


def _warn_left_out(error: DamagedError) -> None:
    warn(f"{error} That checkpoint is skipped, and left in place.")
