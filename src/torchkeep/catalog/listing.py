"""What a run's directory holds. The directory is the only memory: everything here comes from its manifests."""

import os
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from numbers import Integral
from operator import or_
from typing import Any, NamedTuple, TypeGuard, TypeVar

from torchkeep.catalog import lineage, reports, retention
from torchkeep.catalog.identify import Kind, identify, run_at
from torchkeep.catalog.reports import Reports
from torchkeep.catalog.retention import Rule
from torchkeep.errors import (
    DamagedError,
    NotFoundError,
    PartError,
    PrunedError,
    StorageError,
    TorchkeepError,
    UsageError,
    warn,
)
from torchkeep.manifest.filenames import MANIFEST, PART, step_of_folder
from torchkeep.manifest.manifest import Manifest, check_sizes, read_manifest
from torchkeep.manifest.pieces import pieces_of, verified
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Location, Store, join

MOST_LOOKS = 50
"""How often a reader looks again at a run that keeps pruning what it is reading."""

Result = TypeVar("Result")
SaveId = tuple[str, int, int]
"""Writer, sequence and step. Forked processes share a writer, and may use one sequence for different steps."""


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
    """Those that it was saved with, and those that `report` has added."""
    config: Any = field(repr=False)
    environment: dict[str, Any] = field(repr=False)
    """Versions, git commit and command line."""
    entries: tuple[str, ...] = field(repr=False)
    complete: bool = field(repr=False)
    """False if retention has kept only some of its entries."""
    abandoned: bool = field(repr=False)
    """Left behind by a rewind."""
    _store: Store = field(repr=False, compare=False)
    _manifest: Manifest = field(repr=False, compare=False)

    def __torchkeep_store__(self) -> Store:
        """As `__fspath__` is to a path. Unlike `path`, the store carries the credentials that it was listed with."""
        return self._store

    def __torchkeep_manifest__(self) -> Manifest:
        """Says which save it is, also once that has been pruned."""
        return self._manifest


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
    def order(self) -> tuple[int, int, int, int]:
        """The key that sorts checkpoints oldest first. A whole one follows its thinned copy, and so is preferred."""
        return self.manifest.step, self.manifest.sequence, len(self.manifest.entries), self.manifest.revision

    @property
    def save_id(self) -> SaveId:
        """The same for all copies of what one save wrote, whole or thinned."""
        return self.manifest.writer, self.manifest.sequence, self.manifest.step

    @property
    def identity(self) -> tuple[SaveId, int, int]:
        """The same for a checkpoint and its exact copies."""
        return self.save_id, self.manifest.revision, len(self.manifest.entries)

    def exists(self) -> bool:
        """False once a live run has pruned it."""
        return self.store.is_file(join(self.folder, MANIFEST))

    def check_sizes(self) -> None:
        """Raise `DamagedError` if a file is missing or has the wrong size. No data is read."""
        check_sizes(self.store, self.folder, self.manifest)

    def damage_by_sizes(self) -> DamagedError | None:
        """Return what `check_sizes` raises, except for a part, whose other files are on other machines."""
        try:
            self.check_sizes()
        except PartError:
            return None
        except DamagedError as error:
            return error
        return None

    def has_its_files(self) -> bool:
        try:
            self.check_sizes()
        except (DamagedError, StorageError):
            return False
        return True

    def is_part(self) -> bool:
        """Whether it was saved with `replicas=`, so that other machines may hold the files that it lacks."""
        return self.store.is_file(join(self.folder, PART))

    def is_whole_or_part(self) -> bool:
        return self.has_its_files() or self.is_part()

    def verify(self, names: Container[str] | None = None) -> None:
        """Read every byte, or those of the files among `names`, and raise `DamagedError` at the first that is wrong."""
        for entry in self.manifest.entries.values():
            for name, pieces in pieces_of(self.store, self.folder, entry, names).items():
                for _ in verified(self.store, join(self.folder, name), pieces):
                    pass

    def info(self, *, abandoned: bool = False, reports: Reports | None = None) -> CheckpointInfo:
        manifest = reports.added_to(self.manifest) if reports else self.manifest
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
            _manifest=self.manifest,
        )


@dataclass(frozen=True)
class Listing:
    """A run's step folders at one moment, by name, and its reports."""

    committed: dict[str, StoredCheckpoint] = field(default_factory=dict)
    unreadable: dict[str, DamagedError] = field(default_factory=dict)
    """Folders whose manifest is damaged."""
    leftovers: set[str] = field(default_factory=set)
    """Folders with no manifest."""
    rewinds: dict[str, StoredCheckpoint] = field(default_factory=dict)
    """Folders that hold a rewind record."""
    reports: Reports = field(default_factory=Reports)

    @property
    def manifests(self) -> list[Manifest]:
        """Those of the checkpoints and of the rewind records."""
        return [each.manifest for each in (*self.committed.values(), *self.rewinds.values())]

    @property
    def has_checkpoints(self) -> bool:
        """Damaged ones count."""
        return bool(self.committed or self.unreadable)

    @property
    def tips(self) -> list[StoredCheckpoint]:
        """The ends of the lines that nothing has left behind, the head first.

        A line that ends in a rewind record is given as the checkpoint that the record goes back to.
        """
        return list(dict.fromkeys(checkpoint for _, checkpoint in self._ends()))

    @property
    def rewind_record(self) -> Manifest | None:
        """The record that makes the head what it is, if the run has been rewound and has not saved since."""
        if not self.rewinds:
            return None
        return next((end for end, _ in self._ends()[:1] if end.is_rewind), None)

    def rewound_to(self, record: Manifest) -> StoredCheckpoint | None:
        """The checkpoint that a rewind record goes back to or, if that is gone, the nearest before it."""
        return next((each for each in reversed(self.line_to(record)) if each.manifest.complete), None)

    def _ends(self) -> list[tuple[Manifest, StoredCheckpoint]]:
        """The last commit of each line, with the checkpoint to go on from. The head's comes first.

        If checkpoints of other runs were copied in, these are of the run that committed last.
        """
        # Only a writer's last commit can be a tip.
        last_of_writer: dict[str, StoredCheckpoint] = {}
        for checkpoint in self.committed.values():
            earlier = last_of_writer.setdefault(checkpoint.manifest.writer, checkpoint)
            if checkpoint.order >= earlier.order:
                last_of_writer[checkpoint.manifest.writer] = checkpoint
        manifests = [checkpoint.manifest for checkpoint in last_of_writer.values()]
        for record in self.rewinds.values():
            target = self.rewound_to(record.manifest)
            if target is not None:  # otherwise all that the run has left would count as abandoned
                manifests.append(record.manifest)
                last_of_writer[record.manifest.writer] = target
        if not manifests:
            return []
        run = max(manifests, key=lambda manifest: manifest.created).run
        tips = lineage.rank_tips(manifest for manifest in manifests if manifest.run == run)
        return [(manifest, last_of_writer[manifest.writer]) for manifest in tips]

    @property
    def head(self) -> StoredCheckpoint | None:
        return next(iter(self.tips), None)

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

    def unread_reports(self, checkpoints: Sequence[StoredCheckpoint]) -> list[TorchkeepError]:
        """Why some of what was reported for these checkpoints is not known."""
        problems = (problem for each in checkpoints for problem in self.reports.problems_with(each.manifest))
        return list(dict.fromkeys(problems))

    def by_save(self) -> dict[SaveId, list[StoredCheckpoint]]:
        """The copies, whole or thinned, of each save."""
        copies: dict[SaveId, list[StoredCheckpoint]] = {}
        for checkpoint in self.committed.values():
            copies.setdefault(checkpoint.save_id, []).append(checkpoint)
        return copies

    def candidates(self, which: object, rules: Sequence[Rule] | None = None) -> list[StoredCheckpoint]:
        """What `resume(which)` tries, in order."""
        if which == "best":
            return self._best_first(rules)
        if which is None or which == "last":
            return self._furthest_first()
        if isinstance(which, Integral) and not isinstance(which, bool) and int(which) >= 0:
            on_line = [checkpoint for checkpoint in reversed(self.line) if checkpoint.manifest.step == which]
            # Naming a step that only an abandoned checkpoint has is the way to undo a rewind.
            return on_line or [checkpoint for checkpoint in reversed(self.by_age) if checkpoint.manifest.step == which]
        raise UsageError(f'Expected "last", "best", a step or a path, got {which!r:.80}.')

    def _furthest_first(self) -> list[StoredCheckpoint]:
        """The head's line. Other lines are there to fall back on too, unless a rewind has overruled them."""
        tips = [end for end, _ in self._ends()]
        ends = [tip for tip in tips if not lineage.overrules(tips[0], tip) and tip.step <= tips[0].step]
        resumable = [
            checkpoint
            for checkpoint in self.by_age
            if checkpoint.manifest.complete and any(end.descends_from(checkpoint.manifest) for end in ends)
        ]
        # The sort is stable, so this only puts the head's own checkpoints ahead of the others at their step.
        resumable.sort(key=lambda checkpoint: (checkpoint.manifest.step, tips[0].descends_from(checkpoint.manifest)))
        return resumable[::-1]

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
        scored = [self.reports.added_to(copies[0].manifest) for copies in last_save_at.values()]
        ranking = retention.ranked(known[0], scored)
        return [checkpoint for manifest in ranking for checkpoint in last_save_at[manifest.step]]


def scan(store: Store, earlier: Listing | None = None) -> Listing:
    """List a run. A manifest never changes, so those in `earlier` are not read again.

    A live run may commit one checkpoint and delete another between two of our reads, so that both seem to have no
    manifest. So while new leftovers turn up, it is listed again, until a checkpoint has been committed since the first.
    """
    earlier = earlier or Listing()
    first = listing = _scan_once(store, earlier)
    for _ in range(MOST_LOOKS):
        if listing.leftovers <= earlier.leftovers or listing.committed.keys() - first.committed.keys():
            break
        earlier, listing = listing, _scan_once(store, listing)
    return listing


def _scan_once(store: Store, earlier: Listing) -> Listing:
    names = sorted(store.names())
    listing = Listing(reports=reports.list_reports(store, earlier.reports) if reports.FOLDER in names else Reports())
    for folder in names:
        if folder in earlier.committed:
            listing.committed[folder] = earlier.committed[folder]
        elif step_of_folder(folder) is not None:
            try:
                manifest = read_manifest(store, folder)
            except NotFoundError:
                listing.leftovers.add(folder)
            except DamagedError as error:
                listing.unreadable[folder] = error
            else:
                of_its_kind = listing.rewinds if manifest.is_rewind else listing.committed
                of_its_kind[folder] = StoredCheckpoint(store, folder, manifest)
    return listing


def looking_again(read: Callable[[], Result]) -> Result:
    """Call `read`, and call it again whenever a live run has pruned the checkpoint that it chose."""
    for _ in range(MOST_LOOKS - 1):
        with suppress(PrunedError):
            return read()
    return read()


def pruned_error(path: Location) -> PrunedError:
    return PrunedError(
        f"{path} was deleted while it was being read, presumably by a live run. Read a later checkpoint, or have "
        "the run keep more of them."
    )


def joined(listings: Sequence[Listing]) -> Listing:
    """Several places as one run. Of two copies of a checkpoint, that in the earlier place counts as the newer."""
    if len(listings) == 1:
        return listings[0]
    whole = Listing(reports=reduce(or_, (listing.reports for listing in listings)))
    for place, listing in reversed(list(enumerate(listings))):
        whole.committed.update({f"{place}/{folder}": checkpoint for folder, checkpoint in listing.committed.items()})
        whole.unreadable.update({f"{place}/{folder}": error for folder, error in listing.unreadable.items()})
        whole.rewinds.update({f"{place}/{folder}": record for folder, record in listing.rewinds.items()})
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
        manifest = read_manifest(store, "")
    except NotFoundError:  # it was never finished
        return Candidates([], {})
    except DamagedError as error:
        return Candidates([], {0: error})
    if manifest.is_rewind:
        raise NotFoundError(
            f"{store.location()} only records that its run was rewound to step {manifest.step}, and is no checkpoint. "
            "Give the run's directory."
        )
    return Candidates([StoredCheckpoint(store, "", manifest)], {})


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
    run = run_at(store_at(directory, storage_options))
    return looking_again(lambda: _list_sound(scan(run), abandoned))


def _list_sound(listing: Listing, with_abandoned: bool) -> list[CheckpointInfo]:
    line = listing.line
    on_line = set(line)
    wanted = listing.by_age if with_abandoned else line
    sound = [checkpoint for checkpoint in wanted if looks_whole(checkpoint)]
    if line and line[-1] not in sound and not line[-1].exists():
        raise pruned_error(line[-1].path)
    for error in listing.unreadable.values():
        _warn_left_out(error)
    _warn_of_unread_reports(listing, sound)
    # Of two at one step, the later replaces the earlier.
    last_at_step = {checkpoint.manifest.step: checkpoint for checkpoint in sound if checkpoint in on_line}
    return [
        checkpoint.info(abandoned=checkpoint not in on_line, reports=listing.reports)
        for checkpoint in sound
        if checkpoint not in on_line or last_at_step[checkpoint.manifest.step] is checkpoint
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
    run = run_at(store_at(directory, storage_options))
    return looking_again(lambda: _find_in(scan(run), which, storage_options))


def _find_in(listing: Listing, which: Source | None, options: Mapping[str, Any] | None) -> CheckpointInfo | None:
    candidates = search_at(store_of(which, options)) if is_path(which) else search(listing, which)
    for error in candidates.unreadable.values():
        _warn_left_out(error)
    _warn_of_unread_reports(listing, listing.line if which == "best" else candidates.checkpoints[:1])
    for checkpoint in candidates.checkpoints:
        if looks_whole(checkpoint):
            is_abandoned = checkpoint in listing.committed.values() and checkpoint not in listing.line
            return checkpoint.info(abandoned=is_abandoned, reports=listing.reports)
        if not checkpoint.exists():
            raise pruned_error(checkpoint.path)
    return None


def is_path(source: object) -> TypeGuard[PathLike | CheckpointInfo]:
    """Whether a source names a place, as opposed to "last", "best" or a step."""
    return isinstance(source, CheckpointInfo | os.PathLike | str) and source not in ("last", "best")


def store_of(path: PathLike | CheckpointInfo, options: Mapping[str, Any] | None = None) -> Store:
    if isinstance(path, CheckpointInfo):
        return path.__torchkeep_store__()
    return store_at(path, options)


def looks_whole(checkpoint: StoredCheckpoint) -> bool:
    """Check its files' sizes, and warn of damage. One that a live run has just pruned is not damaged.

    A part counts as whole. Left out, it would pass for a step that was never saved, and reading it says what it is.
    """
    damage = checkpoint.damage_by_sizes()
    if damage is not None and checkpoint.exists():
        _warn_left_out(damage)
    return damage is None


def _warn_of_unread_reports(listing: Listing, checkpoints: Sequence[StoredCheckpoint]) -> None:
    for problem in listing.unread_reports(checkpoints):
        warn(f"{problem} The metrics in it are left out. If it cannot be mended, delete it and report them again.")


def _warn_left_out(error: DamagedError) -> None:
    warn(f"{error} That checkpoint is skipped, and left in place.")
