"""Choosing the checkpoint to resume from, and falling back past damage.

Ranks may see different listings, so rank 0 does all the searching, and tells the others where to look.
"""

import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torchkeep.catalog.identify import WORKSPACE_CHECKPOINTS, identify
from torchkeep.catalog.listing import (
    Candidates,
    CheckpointInfo,
    Source,
    StoredCheckpoint,
    is_path,
    looking_again,
    search,
    search_at,
)
from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.retention import whole_number
from torchkeep.checkpoint import restore_foreign
from torchkeep.checkpoint.opening import locate, nothing_at, noticing_pruning
from torchkeep.checkpoint.restore_foreign import Corrections
from torchkeep.checkpoint.restoring import Prepared, Request, prepare
from torchkeep.checkpoint.writing import not_shared
from torchkeep.distributed.communicator import Communicator
from torchkeep.distributed.replicas import Replicas
from torchkeep.errors import DamagedError, NotFoundError, UsageError, warn
from torchkeep.manifest.filenames import step_of_folder
from torchkeep.manifest.manifest import read_manifest
from torchkeep.names import listed
from torchkeep.state.report import LoadReport
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Location, Store
from torchkeep.training import earlier_work, switching
from torchkeep.training.switching import GivenPath

Initial = PathLike | CheckpointInfo | Mapping[str, PathLike | CheckpointInfo]
"""What a run starts from: one checkpoint, or one for each of some entries."""

_Address = tuple[int, str]
"""How rank 0 names a checkpoint to the others: a position in a list of stores that all of them have, and a folder."""


@dataclass(frozen=True)
class Resumed:
    """Where a run goes on from, as `Checkpointer.resume` returns it. `step` and `epoch` count what is completed.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.resume()
        Resumed(step=0, epoch=0, metrics={}, path=None)
    """

    step: int = 0
    epoch: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    report: LoadReport = field(default_factory=LoadReport, repr=False)
    path: Location | None = None
    """`None` on a fresh start."""


def choose(
    locations: RunLocations,
    source: Source | None,
    initial: Initial | None,
    request: Request,
    options: Mapping[str, Any] | None,
    *,
    step: int | None = None,
    epoch: int | None = None,
    replicas: Replicas | None = None,
) -> Prepared | None:
    """The first good checkpoint, verified and ready to apply; `None` for a fresh start.

    With `replicas`, call this and apply the result inside its `reading`.
    """
    with request.communicator.together("resuming"):
        corrections = _checked_corrections(source, initial, step, epoch)
        _paths_in(initial)
    attempts = itertools.count()
    choose_once = partial(_choose, locations, replicas, source, initial, request, options, corrections)
    return looking_again(lambda: choose_once(next(attempts) > 0))


def names_own_run(source: Source | None, locations: RunLocations) -> bool:
    """Whether a source is the run's own directory or workspace. That asks for the newest checkpoint, and no rewind."""
    if not is_path(source) or isinstance(source, CheckpointInfo):
        return False
    directory = locations.directory.local_path
    if directory is None:
        return str(source).rstrip("/") == locations.directory.location()
    path = Path(os.path.expanduser(source)).resolve()
    return directory.resolve() in (path, path / WORKSPACE_CHECKPOINTS)


def _paths_in(initial: Initial | None) -> list[PathLike | CheckpointInfo]:
    """Return the paths that `initial` has, and refuse it if it has anything else."""
    if initial is None:
        return []
    if is_path(initial):
        return [initial]
    if isinstance(initial, Mapping) and initial:
        paths = [path for name, path in initial.items() if isinstance(name, str) and is_path(path)]
        if len(paths) == len(initial):
            return paths
    raise UsageError(f'initial= takes a path, or one for each entry as in {{"model": path}}, not {initial!r:.80}.')


def _checked_corrections(source: Source | None, initial: Initial | None, step: object, epoch: object) -> Corrections:
    corrections = Corrections(
        None if step is None else whole_number("step=", step, least=0),
        None if epoch is None else whole_number("epoch=", epoch, least=0),
    )
    has_a_start = is_path(source) or (source is None and initial is not None)
    if corrections != Corrections() and not has_a_start:
        raise _nothing_to_correct()
    return corrections


def _nothing_to_correct() -> UsageError:
    return UsageError(
        "step= and epoch= correct the position of initial=, or of another tool's checkpoint. To go back to a step of "
        "this run, pass it first, as in resume(1000)."
    )


def _choose(
    locations: RunLocations,
    replicas: Replicas | None,
    source: Source | None,
    initial: Initial | None,
    request: Request,
    options: Mapping[str, Any] | None,
    corrections: Corrections,
    is_looking_again: bool,
) -> Prepared | None:
    has_checkpoints = request.communicator.ask_rank_0("resuming", lambda: _look(locations, source, _paths_in(initial)))
    if source is None and initial is None and not has_checkpoints and is_looking_again:
        source = "last"  # a run whose checkpoints vanish while they are read must not start afresh
    if source is None and not has_checkpoints:
        if initial is None:
            return None
        if isinstance(initial, Mapping):
            return _choose_by_entry(initial, request, options, corrections)
        return _corrected(_choose_at_path(locations, initial, request, options, corrections), request, corrections)
    if source is None and initial is not None:
        # These describe the first start. On a restart they would throw away the run's own progress.
        request = replace(request, without=(), parts={})

    if not is_path(source):
        return _first_good(locations, locations.all, partial(_search_run, locations, source), request, replicas)
    if replicas and request.communicator.ask_rank_0("resuming", lambda: bool(_search_parts(locations, source)[0])):
        chosen = _first_good(locations, locations.all, partial(_search_parts, locations, source), request, replicas)
    else:
        chosen = _choose_at_path(locations, source, request, options, corrections)
    if chosen.manifest is not None and corrections != Corrections():  # it may be this run's, whose steps are fixed
        raise _nothing_to_correct()
    return chosen


def _choose_at_path(
    locations: RunLocations,
    path: PathLike | CheckpointInfo,
    request: Request,
    options: Mapping[str, Any] | None,
    corrections: Corrections,
) -> Prepared:
    communicator = request.communicator
    with communicator.together("finding a checkpoint"):
        store = locate(path, options)
    if not communicator.ask_rank_0("finding a checkpoint", lambda: identify(store).is_ours):
        return switching.prepare([GivenPath(store)], request, corrections)
    with communicator.together("finding a checkpoint"):
        store = identify(store).store
    return _first_good(locations, [store], partial(_search_path, store), request)


def _choose_by_entry(
    initial: Mapping[str, PathLike | CheckpointInfo],
    request: Request,
    options: Mapping[str, Any] | None,
    corrections: Corrections,
) -> Prepared:
    given: dict[Location, tuple[Store, list[str]]] = {}
    with request.communicator.together("finding a checkpoint"):
        for name, path in initial.items():
            store = locate(path, options)
            _, names = given.setdefault(store.location(), (store, []))
            names.append(name)
    return switching.prepare([GivenPath(store, names) for store, names in given.values()], request, corrections)


def _corrected(chosen: Prepared, request: Request, corrections: Corrections) -> Prepared:
    """Give a start from another run of ours the user's position. One from another tool's file has it already."""
    if chosen.manifest is None:
        return chosen
    if corrections.step is not None:
        chosen = replace(chosen, step=corrections.step)
    if corrections.epoch is not None:
        restore_foreign.plan_epoch(chosen.plan, request.entries, corrections.epoch)
        chosen = replace(chosen, epoch=corrections.epoch)
    return chosen


def _first_good(
    locations: RunLocations,
    stores: list[Store],
    find_candidates: Callable[[], Candidates],
    request: Request,
    replicas: Replicas | None = None,
) -> Prepared:
    """Try each candidate in turn. Damage that any rank meets moves all of them on to the next."""
    communicator = request.communicator

    def address_of(checkpoint: StoredCheckpoint) -> _Address:
        return stores.index(checkpoint.store), checkpoint.folder

    def list_candidates() -> tuple[list[_Address], list[str]]:
        checkpoints, unreadable = find_candidates()
        return [address_of(checkpoint) for checkpoint in checkpoints], [str(error) for error in unreadable.values()]

    def fetch(mirror: Store, folder: str) -> _Address:
        return address_of(locations.fetch(_open(mirror, folder, communicator)))

    # Only the text of an error is kept: its traceback would hold on to all that had been read.
    addresses, damage = communicator.ask_rank_0("finding a checkpoint", list_candidates)
    folders_by_fact: dict[str, str] = {}
    for place, folder in addresses:
        is_mirrored = stores[place] is locations.mirror
        try:
            if is_mirrored:
                with noticing_pruning(stores[place], folder, communicator):
                    fetch_it = partial(fetch, stores[place], folder)
                    place, folder = communicator.ask_rank_0("fetching a checkpoint", fetch_it)
            with noticing_pruning(stores[place], folder, communicator):
                if replicas and not is_mirrored:
                    prepared = replicas.read(folder, partial(prepare, request=request))
                else:
                    with communicator.together("opening a checkpoint"):
                        checkpoint = _open(stores[place], folder, communicator)
                    prepared = prepare(checkpoint, request)
        except DamagedError as error:
            damage.append(str(error))
            folders_by_fact[str(error)] = folder
            locations.damaged.add(str(stores[place].location(folder)))
            continue
        outcome = ", taken from the mirror" if is_mirrored else "; the damaged checkpoint is left in place"
        if replicas and prepared.manifest and not prepared.manifest.complete:
            # It is no damage that a job was killed when only some machines had thinned this step.
            damage = [fact for fact in damage if step_of_folder(folders_by_fact.get(fact, "")) != prepared.step]
        for fact in damage:
            warn(f"{fact} Resuming from step {prepared.step}{outcome}.")
        return prepared
    raise DamagedError(
        "\n".join(damage) + "\nNo good checkpoint is left to resume from. Bring one back from a copy, "
        "pass another to resume(), or use a new directory to start afresh."
    )


def _open(store: Store, folder: str, communicator: Communicator) -> StoredCheckpoint:
    try:
        return StoredCheckpoint(store, folder, read_manifest(store, folder))
    except NotFoundError:
        if communicator.is_rank_0:
            raise
        raise not_shared(store) from None


# Only rank 0 runs what follows.


def _look(locations: RunLocations, source: Source | None, initial: list[PathLike | CheckpointInfo]) -> bool:
    """List the run's places, and say whether they hold any checkpoint, sound or not."""
    locations.look()
    locations.look_at_mirror()
    listing = locations.listing_with_mirror
    runs = {checkpoint.manifest.run for checkpoint in listing.committed.values()}
    if len(runs) > 1 and not is_path(source):
        places = {str(checkpoint.store.location()) for checkpoint in listing.committed.values()}
        warn(
            f"There are checkpoints of more than one run in {listed(sorted(places))}, and the run that committed "
            "last is the one that goes on. Move the others away, or pass a checkpoint's path."
        )
    if source in (None, "last"):
        earlier_work.warn_of_other_lines(locations)
        earlier_work.warn_of_lost_manifests(locations)
        earlier_work.warn_of_renamed_checkpoints(locations)
    elif is_path(source):
        earlier_work.warn_if_only_the_newest_here(locations, source)
    if source is None and not listing.has_checkpoints:
        earlier_work.warn_of_work_nearby(locations, initial)
    return listing.has_checkpoints


def _search_run(locations: RunLocations, which: Source | None) -> Candidates:
    listing = locations.listing_with_mirror
    candidates = search(listing, which, locations.rules)
    if candidates.checkpoints or candidates.unreadable:
        return candidates
    wanted = "to resume from"
    if which == "best":
        wanted = "with the metric that Best follows"
    elif isinstance(which, int):
        wanted = f"at step {which}"
    steps = sorted({checkpoint.manifest.step for checkpoint in listing.line}, reverse=True)
    advice = f"It has steps {listed(steps, 10)}." if steps else "Call resume() with no source to allow a fresh start."
    if steps and which in (None, "last"):
        advice = (
            f"Steps {listed(steps, 10)} were thinned to the entries= of a keep rule. Bring back a whole checkpoint, "
            "or take what one of them has with resume(step, strict=False)."
        )
    raise NotFoundError(f"{locations.directory.location()} has no checkpoint {wanted}. {advice}")


def _search_parts(locations: RunLocations, path: PathLike | CheckpointInfo) -> Candidates:
    """The checkpoint in the run's own directory that a path names, if it names one."""
    spelt = path.path if isinstance(path, CheckpointInfo) else os.path.expanduser(path)
    checkpoints = locations.listing.committed.values()
    return Candidates([each for each in checkpoints if os.path.realpath(each.path) == os.path.realpath(spelt)], {})


def _search_path(store: Store) -> Candidates:
    candidates = search_at(store)
    if not candidates.checkpoints and not candidates.unreadable:
        raise nothing_at(store)
    return candidates
