"""What a run's directory holds. The directory is the only memory: everything here comes from its manifests."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, TypeGuard

from torchkeep.catalog import retention
from torchkeep.catalog.identify import Kind, identify
from torchkeep.catalog.retention import Rule
from torchkeep.errors import DamagedError, NotFoundError, StorageError, UsageError, warn
from torchkeep.manifest.filenames import MANIFEST, step_of_folder
from torchkeep.manifest.manifest import Manifest, check_sizes, read_manifest
from torchkeep.manifest.pieces import pieces_of, verified
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Location, Store, join


@dataclass(frozen=True)
class CheckpointInfo:
    """Describes a checkpoint, as `checkpoints` and `find` return it. It can be passed wherever a path is taken.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.save(5, metrics={"loss": 0.25})
        >>> info = tk.find("run")
        >>> info.step, info.metrics, info.entries
        (5, {'loss': 0.25}, ('model', 'rng'))
    """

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

    def __torchkeep_store__(self) -> Store:
        """As `__fspath__` is to a path. Unlike `path`, the store carries the credentials that it was listed with."""
        return self._store


Source = int | PathLike | CheckpointInfo


@dataclass(frozen=True, eq=False)
class StoredCheckpoint:
    """A checkpoint whose manifest is sound. Its other files may not be."""

    store: Store
    folder: str
    manifest: Manifest

    @property
    def path(self) -> Location:
        return self.store.location(self.folder)

    @property
    def order(self) -> tuple[int, int, int]:
        """The key that sorts checkpoints oldest first."""
        return self.manifest.step, self.manifest.sequence, self.manifest.revision

    @property
    def identity(self) -> tuple[str, int, int]:
        """The same for a checkpoint and its copies."""
        return self.manifest.writer, self.manifest.sequence, self.manifest.revision

    def exists(self) -> bool:
        """False once a live run has pruned it."""
        return self.store.is_file(join(self.folder, MANIFEST))

    def check_sizes(self) -> None:
        """Raise `DamagedError` if a file is missing or has the wrong size. No data is read."""
        check_sizes(self.store, self.folder, self.manifest)

    def has_its_files(self) -> bool:
        try:
            self.check_sizes()
        except (DamagedError, StorageError):
            return False
        return True

    def verify(self) -> None:
        """Read every byte, and raise `DamagedError` at the first that is wrong."""
        for entry in self.manifest.entries.values():
            for name, pieces in pieces_of(self.store, self.folder, entry).items():
                for _ in verified(self.store, join(self.folder, name), pieces):
                    pass

    def info(self, *, abandoned: bool = False) -> CheckpointInfo:
        manifest = self.manifest
        return CheckpointInfo(
            path=self.path,
            step=manifest.step,
            epoch=manifest.epoch,
            metrics=dict(manifest.metrics),
            config=manifest.config,
            environment=manifest.environment,
            entries=tuple(manifest.entries),
            complete=manifest.complete,
            abandoned=abandoned,
            _store=self.store.at(self.folder) if self.folder else self.store,
        )


@dataclass(frozen=True)
class Listing:
    """A run's step folders at one moment, by name."""

    committed: dict[str, StoredCheckpoint] = field(default_factory=dict)
    unreadable: dict[str, DamagedError] = field(default_factory=dict)
    """Folders whose manifest is damaged."""
    leftovers: set[str] = field(default_factory=set)
    """Folders with no manifest."""

    @property
    def has_checkpoints(self) -> bool:
        """Damaged ones count."""
        return bool(self.committed or self.unreadable)

    @property
    def head(self) -> StoredCheckpoint | None:
        """The last commit. If checkpoints of other runs were copied in, that of the run that committed last."""
        in_commit_order = sorted(
            self.committed.values(), key=lambda checkpoint: (checkpoint.manifest.sequence, checkpoint.manifest.created)
        )
        last_of_run = {checkpoint.manifest.run: checkpoint for checkpoint in in_commit_order}
        return max(last_of_run.values(), key=lambda checkpoint: checkpoint.manifest.created, default=None)

    @property
    def by_age(self) -> list[StoredCheckpoint]:
        return sorted(self.committed.values(), key=lambda checkpoint: checkpoint.order)

    @property
    def line(self) -> list[StoredCheckpoint]:
        """The head and its ancestors, oldest first."""
        head = self.head
        if head is None:
            return []
        return self.line_to(head.manifest)

    def line_to(self, end: Manifest) -> list[StoredCheckpoint]:
        """The checkpoints that `end` descends from, itself included, oldest first."""
        return [checkpoint for checkpoint in self.by_age if end.descends_from(checkpoint.manifest)]

    def copies_of(self, original: StoredCheckpoint) -> list[StoredCheckpoint]:
        return [checkpoint for checkpoint in self.committed.values() if checkpoint.identity == original.identity]

    def candidates(self, which: object, rules: Sequence[Rule] | None = None) -> list[StoredCheckpoint]:
        """What `resume(which)` tries, in order."""
        if which == "best":
            return self._best_first(rules)
        if which is None or which == "last":
            return [checkpoint for checkpoint in reversed(self.line) if checkpoint.manifest.complete]
        if isinstance(which, Integral) and not isinstance(which, bool) and int(which) >= 0:
            on_line = [checkpoint for checkpoint in reversed(self.line) if checkpoint.manifest.step == which]
            # Naming a step that only an abandoned checkpoint has is the way to undo a rewind.
            return on_line or [checkpoint for checkpoint in reversed(self.by_age) if checkpoint.manifest.step == which]
        raise UsageError(f'Expected "last", "best", a step or a path, got {which!r:.80}.')

    def _best_first(self, rules: Sequence[Rule] | None) -> list[StoredCheckpoint]:
        """Rank by the first `Best` among `rules`; failing that, by the latest that the run was saved under."""
        newest_first = self.line[::-1]
        if not newest_first:
            return []
        known = retention.best_rules(rules)
        for checkpoint in newest_first:
            known = known or retention.best_rules(retention.remembered(checkpoint.manifest))
        if not known:
            raise UsageError(
                f'{newest_first[0].store.location()} has no Best rule to say what "best" means. '
                'Give its Checkpointer one, as in keep=[Best("val_loss", mode="min")], or name a step.'
            )
        # Only the last save at each step counts, but it may have copies, whole or thinned, to fall back on.
        last_save_at: dict[int, list[StoredCheckpoint]] = {}
        for checkpoint in newest_first:
            copies = last_save_at.setdefault(checkpoint.manifest.step, [])
            if not copies or copies[0].manifest.sequence == checkpoint.manifest.sequence:
                copies.append(checkpoint)
        ranking = retention.ranked(known[0], [copies[0].manifest for copies in last_save_at.values()])
        return [checkpoint for manifest in ranking for checkpoint in last_save_at[manifest.step]]


def scan(store: Store, earlier: Listing | None = None) -> Listing:
    """List a run. A manifest never changes, so those in `earlier` are not read again."""
    listing = Listing()
    for folder in sorted(store.names()):
        if earlier and folder in earlier.committed:
            listing.committed[folder] = earlier.committed[folder]
        elif step_of_folder(folder) is not None:
            try:
                listing.committed[folder] = StoredCheckpoint(store, folder, read_manifest(store, folder))
            except NotFoundError:
                listing.leftovers.add(folder)
            except DamagedError as error:
                listing.unreadable[folder] = error
    return listing


def joined(listings: Sequence[Listing]) -> Listing:
    """Several places as one run. Of two copies of a checkpoint, that in the earlier place counts as the newer."""
    if len(listings) == 1:
        return listings[0]
    whole = Listing()
    for place, listing in reversed(list(enumerate(listings))):
        whole.committed.update({f"{place}/{folder}": checkpoint for folder, checkpoint in listing.committed.items()})
        whole.unreadable.update({f"{place}/{folder}": error for folder, error in listing.unreadable.items()})
    return whole


class Candidates(NamedTuple):
    """The checkpoints that could be meant by "last", "best", a step or a path."""

    checkpoints: list[StoredCheckpoint]
    """In the order in which to try them."""
    unreadable: dict[int, DamagedError]
    """By step, those that might have been among them but for a damaged manifest."""


def search(listing: Listing, which: Source | None, rules: Sequence[Rule] | None = None) -> Candidates:
    unreadable = {}
    for name, error in listing.unreadable.items():
        step = step_of_folder(name.rpartition("/")[2])
        if step is not None and (step == which or not isinstance(which, Integral)):
            unreadable[step] = error
    return Candidates(listing.candidates(which, rules), unreadable)


def search_at(store: Store) -> Candidates:
    """The checkpoint at a path or, if that is a run, its checkpoints, newest first."""
    place = identify(store)
    if place.is_run:
        return search(scan(place.store), None)
    if place.kind is not Kind.CHECKPOINT:
        return Candidates([], {})
    try:
        return Candidates([StoredCheckpoint(store, "", read_manifest(store, ""))], {})
    except NotFoundError:  # it was never finished
        return Candidates([], {})
    except DamagedError as error:
        return Candidates([], {0: error})


def checkpoints(
    directory: PathLike, *, abandoned: bool = False, storage_options: Mapping[str, Any] | None = None
) -> list[CheckpointInfo]:
    """The run's checkpoints, oldest first; with `abandoned`, also those left behind by a rewind.

    Manifests and file sizes are checked and no tensor is read. A damaged checkpoint is left out with a warning.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.save(10)
        ...     ckpt.save(20)
        >>> [checkpoint.step for checkpoint in tk.checkpoints("run")]
        [10, 20]
    """
    listing = scan(identify(store_at(directory, storage_options)).store)
    for error in listing.unreadable.values():
        _warn_left_out(error)
    line = listing.line
    # Of two at one step, the later replaces the earlier.
    last_at_step = {checkpoint.manifest.step: checkpoint for checkpoint in line if _looks_whole(checkpoint)}
    shown, on_line = set(last_at_step.values()), set(line)
    if abandoned:
        shown.update(filter(_looks_whole, set(listing.committed.values()) - on_line))
    return [
        checkpoint.info(abandoned=checkpoint not in on_line) for checkpoint in listing.by_age if checkpoint in shown
    ]


def find(
    directory: PathLike, which: Source | None = None, *, storage_options: Mapping[str, Any] | None = None
) -> CheckpointInfo | None:
    """The checkpoint that `resume(which)` would try first, or `None`. `which` is "last", "best", a step or a path.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.save(10)
        >>> tk.find("run").step
        10
        >>> tk.find("run", 20) is None
        True
    """
    listing = scan(identify(store_at(directory, storage_options)).store)
    candidates = search_at(store_of(which, storage_options)) if is_path(which) else search(listing, which)
    for error in candidates.unreadable.values():
        _warn_left_out(error)
    checkpoint = next(filter(_looks_whole, candidates.checkpoints), None)
    if checkpoint is None:
        return None
    return checkpoint.info(abandoned=checkpoint in listing.committed.values() and checkpoint not in listing.line)


def is_path(source: object) -> TypeGuard[PathLike | CheckpointInfo]:
    """Whether a source names a place, as opposed to "last", "best" or a step."""
    return isinstance(source, CheckpointInfo | os.PathLike | str) and source not in ("last", "best")


def store_of(path: PathLike | CheckpointInfo, options: Mapping[str, Any] | None = None) -> Store:
    if isinstance(path, CheckpointInfo):
        return path.__torchkeep_store__()
    return store_at(path, options)


def _looks_whole(checkpoint: StoredCheckpoint) -> bool:
    """Check its files' sizes, and warn of damage. One that a live run has just pruned is not damaged."""
    try:
        checkpoint.check_sizes()
    except DamagedError as error:
        if checkpoint.exists():
            _warn_left_out(error)
        return False
    return True


def _warn_left_out(error: DamagedError) -> None:
    warn(f"{error} That checkpoint is skipped, and left in place.")
