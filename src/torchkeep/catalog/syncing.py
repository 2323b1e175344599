"""Copying a run, or a tree of runs, to another place."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from torchkeep import progress
from torchkeep.catalog import commit, metrics_log
from torchkeep.catalog.copying import copy_checkpoint, copy_into
from torchkeep.catalog.listing import CheckpointInfo, Listing, StoredCheckpoint, scan, store_of
from torchkeep.errors import DamagedError, NotFoundError, UsageError
from torchkeep.manifest.filenames import INDEX, MANIFEST
from torchkeep.manifest.manifest import read_manifest
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store, join

_DEEPEST = 8


def sync(
    source: PathLike | CheckpointInfo, destination: PathLike, *, storage_options: Mapping[str, Any] | None = None
) -> list[CheckpointInfo]:
    """Copy the checkpoints of a run, or of a tree of runs, that `destination` lacks, and return the copies.

    Every byte is verified on the way. It can be stopped at any moment and called again. A damaged source does not
    keep the others from being copied, and is raised at the end.
    """
    origin, target = store_of(source, storage_options), store_at(destination, storage_options)
    if _is_checkpoint(origin):
        return _sync_one(StoredCheckpoint(origin, "", read_manifest(origin, "")), target)
    runs = [(origin.at(path), target.at(path)) if path else (origin, target) for path in _runs_in(origin, "", 0)]
    if _lies_in(target, origin) and not _lies_in(origin, target):
        runs = [(run, copy) for run, copy in runs if not _lies_in(run, target)]
    if not runs:
        raise NotFoundError(f"There is no run at or under {origin.location()}. Only torchkeep's own are copied.")
    work = []
    damage: list[str] = []
    for run, copy in runs:
        here, there = scan(run), scan(copy)
        refuse_other_run(here.head, copy, there)
        damage += map(str, here.unreadable.values())
        newest_first = sorted(here.committed.values(), key=lambda found: found.order, reverse=True)
        work += [(found, copy, there) for found in newest_first if not there.has_copy_of(found)]

    copied = []
    with progress.bar("Copying", sum(found.manifest.size for found, _, _ in work)) as advance:
        for found, copy, there in work:
            try:
                copied.append(copy_into(found, copy, there, advance).info())
            except DamagedError as error:
                damage += [str(error)] if found.exists() else []
    for run, copy in runs:
        metrics_log.copy(run, copy)
    if damage:
        raise DamagedError("\n".join([*damage, f"All the rest is in {target.location()}."]))
    return copied[::-1]


def refuse_other_run(ours: StoredCheckpoint | None, store: Store, there: Listing) -> None:
    if ours and there.head and there.head.manifest.run != ours.manifest.run:
        raise UsageError(
            f"{store.location()} holds checkpoints of another run than {ours.store.location()}, and the two must not "
            "be mixed. Choose another place for the copy."
        )


def _lies_in(inner: Store, outer: Store) -> bool:
    return PurePath(inner.location()).is_relative_to(outer.location())


def _is_checkpoint(store: Store) -> bool:
    names = [] if store.is_file() else store.names()
    return MANIFEST in names and any(name.endswith(INDEX) for name in names)


def _sync_one(found: StoredCheckpoint, target: Store) -> list[CheckpointInfo]:
    if _is_checkpoint(target) and read_manifest(target, "") == found.manifest:
        StoredCheckpoint(target, "", found.manifest).check_sizes()
        return []
    commit.make_room(target)
    with progress.bar("Copying", found.manifest.size) as advance:
        return [copy_checkpoint(found, target, "", found.manifest, advance).info()]


def _runs_in(store: Store, path: str, depth: int) -> Iterator[str]:
    if store.is_file(path):
        return
    names, files = store.names(path), store.sizes(path)
    if any(map(commit.FOLDER.fullmatch, names)):
        yield path
    for name in sorted(names) if depth < _DEEPEST else ():
        inner = join(path, name)
        # A link that leads to a run is followed, but no further: it may lead back up.
        if name not in files and not commit.FOLDER.fullmatch(name):
            yield from _runs_in(store, inner, _DEEPEST if store.is_link(inner) else depth + 1)
