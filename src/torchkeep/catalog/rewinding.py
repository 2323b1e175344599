"""`rewind`: making an earlier or an abandoned checkpoint the one that a run goes on from."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torchkeep.catalog import recorded_places, rewind_records
from torchkeep.catalog.copying import copy_into_run
from torchkeep.catalog.identify import run_at
from torchkeep.catalog.lineage import Lineage, known_commits
from torchkeep.catalog.listing import CheckpointInfo, Listing, StoredCheckpoint, joined, scan, search
from torchkeep.catalog.retention import whole_number
from torchkeep.catalog.writer_lock import WriterLock, is_taken_in_this_process
from torchkeep.errors import (
    ConcurrentJobError,
    NotFoundError,
    PartError,
    StorageError,
    TorchkeepError,
    UsageError,
    warn,
)
from torchkeep.manifest.manifest import REWIND, Manifest
from torchkeep.names import listed
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store


def rewind(
    directory: PathLike, step: int | CheckpointInfo, *, storage_options: Mapping[str, Any] | None = None
) -> CheckpointInfo:
    """Make a step the run's newest, durably, so that `resume()` goes on from there. Returns its checkpoint.

    The later checkpoints are abandoned and not deleted, so rewinding to one of them undoes it. The run's mirror is
    rewound too. While a job is saving to the run, this is refused wherever the store has locks.

    Args:
        step: A step, or a checkpoint from `find` or `checkpoints`, which can tell two at one step apart.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.save(10)
        ...     ckpt.save(20)
        >>> tk.rewind("run", 10).step
        10
        >>> [(checkpoint.step, checkpoint.abandoned) for checkpoint in tk.checkpoints("run", abandoned=True)]
        [(10, False), (20, True)]
    """
    if not isinstance(step, CheckpointInfo):
        step = whole_number("step", step, least=0)
    run = run_at(store_at(directory, storage_options))
    listing = scan(run)
    if not listing.has_checkpoints:
        raise NotFoundError(f"There is no run at {run.location()}. Check the path.")
    with ExitStack() as locks:
        _keep_writers_out(run, locks)
        listing = scan(run, listing)
        others = _other_places(run, listing, storage_options)
        whole = joined([listing, *(there for _, there in others.values())])
        target = _target(run, whole, step)

        records = [record.manifest for record in whole.rewinds.values()]
        is_newest = whole.tips == [whole.head] and whole.tips[0].save_id == target.save_id
        # A place that is out of sight may be further on, and only a record tells it to go back.
        is_unrecorded = bool(_last_commit(whole).places) and whole.rewind_record is None
        if not is_newest or is_unrecorded:
            records = [_new_record(whole, target)]
        target = _apply(run, listing, target, records)
        if "mirror" in others:
            mirror, there = others["mirror"]
            try:
                _apply(mirror, there, target, records)
            except (StorageError, PartError) as error:
                _warn_not_rewound(run, "mirror", error)
    return target.info(reports=whole.reports)


def _keep_writers_out(run: Store, locks: ExitStack) -> None:
    if is_taken_in_this_process(run):
        raise ConcurrentJobError(
            f"A Checkpointer of this process is saving to {run.location()}, so it is not rewound. Close that first, or "
            "go back with its resume(step)."
        )
    lock = WriterLock(run)
    locks.callback(lock.release)
    try:
        lock.take()
    except ConcurrentJobError:
        raise ConcurrentJobError(
            f"Another job is writing to {run.location()}, so it is not rewound. Stop that job first, or close "
            "its Checkpointer."
        ) from None


def _last_commit(listing: Listing) -> Manifest:
    return max(listing.manifests, key=lambda manifest: (manifest.sequence, manifest.created))


def _other_places(run: Store, listing: Listing, options: Mapping[str, Any] | None) -> dict[str, tuple[Store, Listing]]:
    """By role, the spare and the mirror that the run was last saved with, as far as they can be listed.

    They count only for the very directory that was saved to. Rewinding a copy must not touch the original's mirror.
    """
    if not listing.manifests:
        return {}
    last = _last_commit(listing)
    locations = recorded_places.others_in(last.places)
    if not recorded_places.were_recorded_in(run, last.places):
        if str(run.location()) not in locations.values():
            for role, location in locations.items():
                warn(
                    f"The last save was not to {run.location()}, which may be a copy, so its {role}, {location!r}, is "
                    "left alone. A job that resumes here passes the rewind on. To reach it now, or a step that only "
                    "it has, rewind it too."
                )
        return {}
    others: dict[str, tuple[Store, Listing]] = {}
    for role, location in locations.items():
        try:
            store = store_at(location, options).impatient()
            there = scan(store)
        except TorchkeepError as error:
            _warn_not_rewound(run, role, error)
            continue
        if there.head is not None and there.head.manifest.run == last.run:
            others[role] = store, there
        elif role == "mirror":  # such as an empty mount point, or a bucket of that name on another server
            _warn_not_rewound(run, role, NotFoundError(f"{store.location()} holds no checkpoint of this run."))
    return others


def _target(run: Store, listing: Listing, step: int | CheckpointInfo) -> StoredCheckpoint:
    """The checkpoint to go back to. Its sizes are checked here, and its hashes by the resume."""
    if isinstance(step, CheckpointInfo):
        wanted, name = step.__torchkeep_manifest__(), f"checkpoint that is {step.path}"
        copies = listing.by_save().get((wanted.writer, wanted.sequence, wanted.step), [])[::-1]
    else:
        name = f"checkpoint at step {step}"
        copies, unreadable = search(listing, step)
        if unreadable and not copies:
            raise unreadable[step]
    head = listing.head
    copies = [copy for copy in copies if head and copy.manifest.run == head.manifest.run]
    if not copies:
        steps = sorted({checkpoint.manifest.step for checkpoint in listing.committed.values()}, reverse=True)
        raise NotFoundError(f"{run.location()} has no {name}, so it is not rewound. It has steps {listed(steps, 10)}.")
    complete = [copy for copy in copies if copy.manifest.complete]
    if not complete:
        raise UsageError(
            f"{copies[0].path} was thinned to {listed(copies[0].manifest.entries)}, so training cannot go on from it. "
            "Rewind to a whole checkpoint, or take what it has with resume(step, strict=False)."
        )
    target = next((copy for copy in complete if copy.is_whole_or_part()), complete[0])
    if not target.is_part():
        target.check_sizes()
    return target


def _new_record(listing: Listing, target: StoredCheckpoint) -> Manifest:
    manifest = target.manifest
    of_the_run = [each for each in listing.manifests if each.run == manifest.run]
    lineage = Lineage(manifest.run, known_commits(of_the_run), resumed_from=manifest, is_rewind=True)
    places = max(of_the_run, key=lambda each: (each.sequence, each.created)).places
    record = lineage.next_manifest(requires=(REWIND,), step=manifest.step, complete=False, places=places)
    # The target's writer may have gone on in a place that is out of sight, and that is left behind too.
    return replace(record, rewound=tuple(sorted({*record.rewound, manifest.writer})))


def _apply(store: Store, listing: Listing, target: StoredCheckpoint, records: list[Manifest]) -> StoredCheckpoint:
    """Rewind one place, and return its copy of the target. It gets that first, so that it can be resumed by itself."""
    copies = listing.by_save().get(target.save_id, [])
    own = next((copy for copy in copies if copy.manifest.complete and copy.is_whole_or_part()), None)
    if own is None:
        own = copy_into_run(target, store, listing, copies)
    store.sync_folder(own.folder)  # its writer may have died before the last sync
    rewind_records.add(store, listing, records)
    if not own.exists():
        raise ConcurrentJobError(f"Another job has just pruned {own.path}. Stop that job, and rewind to another step.")
    return own


def _warn_not_rewound(run: Store, role: str, error: TorchkeepError) -> None:
    warn(
        f"{error} So the {role} does not know of this rewind until a job has resumed in {run.location()}. "
        f"If one is to start on another machine first, rewind the {role} itself, with any login that it needs."
    )
