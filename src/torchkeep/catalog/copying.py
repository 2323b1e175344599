"""Copying checkpoints, runs and trees of runs. A copy is verified on the way, and committed like any checkpoint."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

from torchkeep import progress
from torchkeep.catalog import commit, metrics_log, rewind_records
from torchkeep.catalog.identify import Kind, has_step_folders, identify
from torchkeep.catalog.listing import (
    CheckpointInfo,
    Listing,
    StoredCheckpoint,
    looking_again,
    pruned_error,
    scan,
    store_of,
)
from torchkeep.catalog.reports import copy_reports
from torchkeep.errors import DamagedError, NotFoundError, StorageError, TorchkeepError, UsageError
from torchkeep.manifest.filenames import MANIFEST, PART, UNFINISHED, new_folder_name, step_of_folder
from torchkeep.manifest.manifest import Manifest, files_held, read_manifest
from torchkeep.manifest.pieces import Piece, pieces_of, verified
from torchkeep.progress import Advance, no_progress
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Reader, Store, join
from torchkeep.storage.threads import run_all

_FILES_AT_ONCE = 2
_DEEPEST_RUN = 8


Copier = Callable[[StoredCheckpoint, Collection[str], Advance], Callable[[Store, str], None]]
"""Takes a checkpoint and some of its files, and returns the function that copies them into a store's folder."""


def plain_copier(source: StoredCheckpoint, names: Collection[str], advance: Advance) -> Callable[[Store, str], None]:
    """The `Copier` for files that this process can read. It verifies them on the way."""
    # A file that is open stays readable if a live run prunes it, so a slow copy can still finish.
    opened: dict[str, Reader] = {}
    for name in names:
        with suppress(NotFoundError):
            opened[name] = source.store.open(join(source.folder, name))
    if len(opened) < len(names) and source.is_part():
        source.check_sizes()  # so that the error says what it is, and not that a file is missing
    wanted = set(names)
    pieces_by_file: dict[str, list[Piece]] = {}
    for entry in source.manifest.entries.values():
        pieces_by_file |= pieces_of(source.store, source.folder, entry, wanted)

    def copy_file(store: Store, folder: str, name: str) -> None:
        pieces = pieces_by_file[name]
        with store.create(join(folder, name), sum(piece.size for piece in pieces)) as writer:
            for window in verified(source.store, join(source.folder, name), pieces, opened.pop(name, None)):
                writer.write(window)
                advance(len(window))

    def copy_files(store: Store, folder: str) -> None:
        run_all([partial(copy_file, store, folder, name) for name in pieces_by_file], _FILES_AT_ONCE)

    return copy_files


def part_copier(source: StoredCheckpoint, names: Collection[str], advance: Advance) -> Callable[[Store, str], None]:
    """The `Copier` that makes a part of a part: it copies those of the files that this machine holds."""
    held = set(files_held(source.store, source.folder, source.manifest)).intersection(names)
    copy_held = plain_copier(source, held, advance)

    def copy_files(store: Store, folder: str) -> None:
        store.touch(join(folder, PART))
        copy_held(store, folder)

    return copy_files


def copy_checkpoint(
    source: StoredCheckpoint,
    store: Store,
    folder: str,
    manifest: Manifest,
    advance: Advance = no_progress,
    copier: Copier = plain_copier,
) -> StoredCheckpoint:
    """Copy the entries that `manifest` lists, and commit it. If that fails, nothing of the copy stays."""
    try:
        copy_files = copier(source, manifest.files, advance)
        commit.begin(store, folder)
        with commit.being_written(store, folder):
            copy_files(store, folder)
            commit.commit(store, folder, manifest)
    except BaseException:
        with suppress(TorchkeepError):
            commit.clear_leftovers(store, folder)
        raise
    return StoredCheckpoint(store, folder, manifest)


def copy_into_run(
    source: StoredCheckpoint,
    run: Store,
    listing: Listing,
    copies: list[StoredCheckpoint],
    advance: Advance = no_progress,
    copier: Copier = plain_copier,
) -> StoredCheckpoint:
    """Add a checkpoint to a run that has no sound copy of it, and then delete any damaged copy.

    `listing` is the run's, and is updated. `copies` are those that it has of the same save.
    """
    folder = source.folder
    is_taken = folder in listing.committed or folder in listing.unreadable or folder in listing.leftovers
    if is_taken or not commit.claim(run, folder):
        folder = new_folder_name(source.manifest.step, set(run.names()))
    copy = copy_checkpoint(source, run, folder, source.manifest, advance, copier)

    damaged_copies = [checkpoint.folder for checkpoint in copies if checkpoint.identity == source.identity]
    if source.folder in listing.unreadable:
        damaged_copies.append(source.folder)
    for damaged in damaged_copies:
        commit.delete(run, damaged, source.manifest)
        listing.committed.pop(damaged, None)
        listing.unreadable.pop(damaged, None)
    listing.committed[folder] = copy
    return copy


def _clear_interrupted_copy(source: StoredCheckpoint, run: Store, listing: Listing) -> None:
    """Free the room and the name that an earlier attempt to copy this checkpoint still takes up.

    Without locks, that cannot be told from a copy that is under way, and so it stays.
    """
    folder = source.folder
    if folder in listing.leftovers:
        commit.clear_if_interrupted(run, folder)
        if not run.names(folder) and not run.is_link(folder):
            listing.leftovers.discard(folder)


def refuse_other_run(ours: StoredCheckpoint | None, destination: Store, listing: Listing) -> None:
    """Raise if the destination, whose listing this is, holds another run than that of `ours`."""
    theirs = listing.head
    if ours and theirs and theirs.manifest.run != ours.manifest.run:
        raise UsageError(
            f"{destination.location()} holds checkpoints of another run than {ours.store.location()}, and the two "
            "must not be mixed. Choose another place for the copy."
        )


def sync(
    source: PathLike | CheckpointInfo, destination: PathLike, *, storage_options: Mapping[str, Any] | None = None
) -> list[CheckpointInfo]:
    """Copy the checkpoints of a run, or of a tree of runs, that `destination` lacks, and return the copies.

    Reports, rewinds and the log of metrics go with them. Every byte is verified on the way. It can be stopped at any
    moment and called again. A damaged source does not keep the others from being copied, and is raised at
    the end.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.save(10)
        >>> [copy.step for copy in tk.sync("run", "backup")]
        [10]
        >>> tk.sync("run", "backup")
        []
    """
    origin, target = store_of(source, storage_options), store_at(destination, storage_options)
    if _is_finished_checkpoint(origin):
        return _sync_checkpoint(StoredCheckpoint(origin, "", read_manifest(origin, "")), target)
    pairs = _runs_and_their_copies(origin, target)

    for run, copy in pairs:  # before anything is copied
        refuse_other_run(scan(run).head, copy, scan(copy))
    copied: list[CheckpointInfo] = []
    damage: set[str] = set()
    for run, copy in pairs:
        looking_again(partial(_sync_run, run, copy, copied, damage))
        metrics_log.copy(run, copy)
    if damage:
        raise DamagedError("\n".join([*sorted(damage), f"All the rest is in {target.location()}."]))
    return copied[::-1]


def _sync_run(run: Store, destination: Store, copied: list[CheckpointInfo], damage: set[str]) -> None:
    """Copy what the destination lacks, and add to `copied` and `damage`. Raises if the newest is pruned meanwhile."""
    here, there = scan(run), scan(destination)
    damage.update(map(str, here.unreadable.values()))
    # First, so that a prune of the copy never finds a checkpoint without its score.
    damage.update(map(str, copy_reports(here.reports, destination, there.reports)))
    copies_there = there.by_save()
    for copy in there.committed.values():
        if destination.is_file(join(copy.folder, UNFINISHED)):  # an earlier call was stopped just after a commit
            commit.unmark(destination, copy.folder)
    # The newest goes first, in case this is interrupted.
    missing = [each for each in reversed(here.by_age) if not _is_among(each, copies_there.get(each.save_id, []))]
    with progress.bar("Copying", sum(checkpoint.manifest.size for checkpoint in missing)) as advance:
        for checkpoint in missing:
            try:
                _clear_interrupted_copy(checkpoint, destination, there)
                copies = copies_there.get(checkpoint.save_id, [])
                copied.append(copy_into_run(checkpoint, destination, there, copies, advance).info())
            except (DamagedError, NotFoundError, StorageError) as error:
                if not checkpoint.exists():
                    if checkpoint is here.head:
                        raise pruned_error(checkpoint.path) from None
                elif isinstance(error, DamagedError):
                    damage.add(str(error))
                else:
                    raise
    rewind_records.add(destination, there, [record.manifest for record in here.rewinds.values()])
    if there.rewinds and there.head is not None:
        rewind_records.delete_spent(destination, there, there.head)


def _is_among(checkpoint: StoredCheckpoint, copies: list[StoredCheckpoint]) -> bool:
    """Whether one of these copies of the same save is sound, and has all of the checkpoint's entries."""
    entries = checkpoint.manifest.entries.keys()
    return any(entries <= copy.manifest.entries.keys() and copy.has_its_files() for copy in copies)


def runs_under(
    store: Store, path: str = "", *, deepest: int = _DEEPEST_RUN, problems: list[TorchkeepError] | None = None
) -> Iterator[str]:
    """The path of each run in a tree, where "" is the root.

    A folder that cannot be listed is an error or, if `problems` is given, is added to that.
    """
    try:
        if store.is_file(path):
            return
        names = store.names(path)
        folders = [name for name in names if step_of_folder(name) is None]
        files = store.sizes(path) if folders and deepest > 0 else {}
    except StorageError as error:
        if problems is None:
            raise
        problems.append(error)
        return
    if has_step_folders(names):
        yield path
    if deepest <= 0:
        return
    for name in sorted(set(folders) - files.keys()):
        inner = join(path, name)
        # A link that leads to a run is followed, but no further: it may lead back up.
        yield from runs_under(store, inner, deepest=0 if store.is_link(inner) else deepest - 1, problems=problems)


def _runs_and_their_copies(origin: Store, target: Store) -> list[tuple[Store, Store]]:
    pairs = [(origin.at(path), target.at(path)) if path else (origin, target) for path in runs_under(origin)]
    if _lies_in(target, origin) and not _lies_in(origin, target):  # earlier copies are not to be copied again
        pairs = [(run, copy) for run, copy in pairs if not _lies_in(run, target)]
    if not pairs:
        raise NotFoundError(f"There is no run at or under {origin.location()}. Only torchkeep's own are copied.")
    return pairs


def _lies_in(inner: Store, outer: Store) -> bool:
    return PurePath(inner.location()).is_relative_to(outer.location())


def _is_finished_checkpoint(store: Store) -> bool:
    return identify(store).kind is Kind.CHECKPOINT and store.is_file(MANIFEST)


def _sync_checkpoint(checkpoint: StoredCheckpoint, target: Store) -> list[CheckpointInfo]:
    if _is_finished_checkpoint(target) and read_manifest(target, "") == checkpoint.manifest:
        StoredCheckpoint(target, "", checkpoint.manifest).check_sizes()
        return []
    commit.make_room(target)
    with progress.bar("Copying", checkpoint.manifest.size) as advance:
        try:
            return [copy_checkpoint(checkpoint, target, "", checkpoint.manifest, advance).info()]
        except (DamagedError, NotFoundError, StorageError):
            if not checkpoint.exists():
                raise pruned_error(checkpoint.path) from None
            raise
