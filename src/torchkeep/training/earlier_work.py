"""Warnings for a resume that may be passing over work: lines that have diverged, and what only looks like no run.

Only rank 0 looks, unless each machine has a directory of its own.
"""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import PurePath

from torchkeep.catalog import commit, lineage
from torchkeep.catalog.identify import WORKSPACE_CHECKPOINTS, Kind, identify
from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint, scan, search_at, store_of
from torchkeep.catalog.locations import RunLocations
from torchkeep.checkpoint import series
from torchkeep.errors import StorageError, TorchkeepError, UnsupportedError, warn
from torchkeep.foreign import series_names
from torchkeep.manifest.filenames import MANIFEST, step_of_folder
from torchkeep.manifest.manifest import Manifest, read_manifest
from torchkeep.names import listed
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Store

# The directory may also hold a dataset, so the search for runs inside it is bounded.
_DEEPEST_SEARCH = 3
_MOST_FOLDERS_SEARCHED = 200
_LOST_MANIFEST = f"saved data without its {MANIFEST}"


def warn_of_other_lines(locations: RunLocations) -> None:
    """Warn if the run's places hold a line that the head's writer never saw, or disagree on which is the head."""
    listing = locations.listing_with_mirror
    tips = listing.tips
    if not tips:
        return
    head, others = tips[0], tips[1:]
    stranger = locations.furthest_of_another_run
    if stranger is not None and stranger.manifest.step > head.manifest.step:
        warn(
            f"The mirror holds {_described(stranger)}, which is further than {_described(head)} but was started "
            "separately, so it counts as another run. The directory's goes on. To go on from the mirror's instead, "
            f"move {locations.directory.location()} away."
        )
    for own_head in locations.heads():
        if own_head.manifest.step > head.manifest.step and not others:
            others.append(own_head)
    for other in others:
        why = _why_first(listing.rewind_record or head.manifest, other.manifest)
        warn(
            f"The run has diverged: {_described(head)} does not descend from {_described(other)}. The first goes on, "
            f"because {why}. The other is left in place; to go on from it instead, call "
            f"resume({str(other.path)!r}) once."
        )


def warn_of_lost_manifests(locations: RunLocations) -> None:
    """Warn of step folders that have no manifest and would otherwise have been the newest checkpoint."""
    head = locations.listing_with_mirror.head
    reached = head.manifest.step if head else -1
    paths = []
    for store, folder in locations.leftovers():
        with suppress(StorageError):
            is_further = (step_of_folder(folder) or 0) > reached
            if is_further and commit.kind_of_leftover(store, folder) is commit.Leftover.LOST_ITS_MANIFEST:
                paths.append(store.location(folder))
    if paths:
        outcome = f"goes on from step {reached}" if head else "starts afresh"
        warn(
            f"There is saved data but no {MANIFEST} in {listed(reversed(paths), 3)}, so this run {outcome}. "
            "If a copy or a clean-up left the manifests out, bring them back and resume again, or take the weights "
            "with load_weights. If a job of an earlier torchkeep was killed while writing there, delete the folder."
        )


def warn_of_work_on_this_machine(locations: RunLocations) -> None:
    """For a machine other than rank 0's, which is told only of the checkpoints that have a sound manifest."""
    for error in locations.listing.unreadable.values():
        warn(f"{error} No other machine has it, so that checkpoint is skipped, and left in place.")
    warn_of_lost_manifests(locations)


def warn_of_renamed_checkpoints(locations: RunLocations) -> None:
    """Warn if a folder with another name, such as "final", holds a checkpoint that goes on from the head."""
    head, directory = locations.listing_with_mirror.head, locations.directory.impatient()
    if head is None:
        return
    with suppress(StorageError):
        others = [name for name in directory.names() if step_of_folder(name) is None and not name.startswith(".")]
        for name in sorted(others)[:_MOST_FOLDERS_SEARCHED]:
            try:
                manifest = read_manifest(directory, name)
            except TorchkeepError:  # it is a file, or any other folder
                continue
            if manifest.step > head.manifest.step and manifest.descends_from(head.manifest):
                path = str(directory.location(name))
                warn(
                    f"{path} holds step {manifest.step} of this run, but not under a step folder's name, so the run "
                    f"goes on from step {head.manifest.step}. To go on from it instead, call resume({path!r}) once."
                )


def warn_if_only_the_newest_here(locations: RunLocations, path: PathLike | CheckpointInfo) -> None:
    """Resuming from a path rewinds the run. A script that passes the newest that its own disk has hardly means that."""
    own_head, head = locations.listing.head, locations.listing_with_mirror.head
    if (
        own_head
        and head
        and head.manifest.step > own_head.manifest.step
        and _names(path, own_head.store.at(own_head.folder))
    ):
        warn(
            f"Resuming from {_described(own_head)} abandons {_described(head)}, which this directory does not have. "
            "Unless that is meant, stop before the next save, and call resume() with no source."
        )


def warn_of_work_nearby(locations: RunLocations, initial: Collection[PathLike | CheckpointInfo]) -> None:
    """For a run that has no checkpoints: warn of any that lie in its places under other names, `initial` aside."""
    for place in locations.all:
        for store, holds in _own_work_under(_with_its_workspace(place.impatient())):
            has_its_own_warning = holds == _LOST_MANIFEST and store.location() == place.location()
            if not any(_names(path, store) for path in initial) and not has_its_own_warning:
                warn(
                    f"{place.location()} has no checkpoints of its own, so this run starts afresh, but "
                    f"{store.location()} holds {holds}. If that is this run's, continue from it with "
                    f"resume(initial={str(store.location())!r})."
                )
                return
    if not initial:
        with suppress(StorageError):
            _warn_of_other_tools(locations.directory)


def _names(path: PathLike | CheckpointInfo, store: Store) -> bool:
    """Whether the path is this run or checkpoint, or lies in it."""
    try:
        return PurePath(store_of(path).location()).is_relative_to(store.location())
    except UnsupportedError:  # it is to be downloaded
        return False


def _described(checkpoint: StoredCheckpoint) -> str:
    return f"step {checkpoint.manifest.step} in {checkpoint.path}"


def _why_first(head: Manifest, other: Manifest) -> str:
    if lineage.overrules(head, other):
        return "the run was deliberately rewound to it"
    if lineage.knows_of(head, other):
        return "it was saved by a job that had left the other behind"
    return "it is trained furthest"


def _with_its_workspace(place: Store) -> Store:
    """The `Run`'s workspace, if this is its folder for checkpoints. A copy of a workspace lands beside that folder."""
    path = place.local_path
    if (
        path is not None
        and path.name == WORKSPACE_CHECKPOINTS
        and (path.parent / "configs").is_dir()
        and (path.parent / "logs").is_dir()
    ):
        return place.at("..")
    return place


def _own_work_under(root: Store) -> Iterator[tuple[Store, str]]:
    """The runs and checkpoints at or under `root`, nearest first, each with a few words on what it holds."""
    waiting = deque([(root, 0)])
    for _ in range(_MOST_FOLDERS_SEARCHED):
        if not waiting:
            return
        store, depth = waiting.popleft()
        with suppress(StorageError):  # such as a link to nowhere, or the directory that the spare is standing in for
            place = identify(store)
            holds = _what_it_holds(place.store) if place.is_ours else None
            if holds is not None:
                yield store, holds
            if place.kind in (Kind.OTHER, Kind.RUN) and depth < _DEEPEST_SEARCH and not store.is_file():
                folders = sorted(set(store.names()) - store.sizes().keys())
                waiting += [(store.at(name), depth + 1) for name in folders if step_of_folder(name) is None]


def _what_it_holds(store: Store) -> str | None:
    """`None` if it holds no training. What `torchkeep.save` writes, such as starting weights, is at step 0."""
    try:
        checkpoints, unreadable = search_at(store)
    except UnsupportedError:
        return "a checkpoint of a newer torchkeep"
    if checkpoints and checkpoints[0].manifest.step > 0:
        return f"step {checkpoints[0].manifest.step}"
    if unreadable:
        return "a damaged checkpoint"
    for folder in scan(store).leftovers:
        if commit.kind_of_leftover(store, folder) is commit.Leftover.LOST_ITS_MANIFEST:
            return _LOST_MANIFEST
    return None


def _warn_of_other_tools(directory: Store) -> None:
    paths = series_names.checkpoints_in(directory)
    if not paths:
        return
    # Only a few names are opened, since any other file may be a large pickle of data.
    likeliest = filter(series_names.is_of_a_series, series_names.checkpoints_in(directory, most_alike=2))
    levels = series.furthest_first(series.survey(directory, likeliest))
    furthest = levels[0][0].path if levels else paths[-1]
    warn(
        f"{directory.location()} holds another tool's checkpoints ({listed(reversed(paths), 3)}) and none of "
        "torchkeep's, so this run starts afresh. "
        f"To continue from them, call resume(initial={str(directory.location(furthest))!r})."
    )
