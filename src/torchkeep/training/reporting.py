"""Adding metrics to a checkpoint that is already saved. It needs no torch, no lock and no `Checkpointer`."""

from collections.abc import Mapping
from typing import Any

from torchkeep.catalog import watching
from torchkeep.catalog.identify import WORKSPACE_CHECKPOINTS, run_at
from torchkeep.catalog.listing import CheckpointInfo, Listing, scan, search
from torchkeep.catalog.reports import add_report
from torchkeep.catalog.retention import whole_number
from torchkeep.errors import NotFoundError, UsageError
from torchkeep.manifest.manifest import Manifest
from torchkeep.names import listed
from torchkeep.storage.locate import PathLike, place_of, store_at
from torchkeep.storage.store import Store
from torchkeep.training.metrics import as_numbers
from torchkeep.training.writes_in_flight import writers_by_place


def report(
    directory: PathLike,
    step: int | CheckpointInfo,
    metrics: Mapping[str, Any],
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Add metrics to a saved step, from any process. They are durable when this returns, and no checkpoint changes.

    They belong to one checkpoint, so a step that is trained again does not inherit them. A metric that the checkpoint
    already has gets the new value.

    Args:
        step: A step, or a checkpoint from `watch`, `find` or `checkpoints`. Inside a `watch` loop, a step means the
            checkpoint that was yielded for it, whatever has become of that since. Elsewhere it means `find`'s.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...     ckpt.save(10)
        >>> tk.report("run", 10, {"accuracy": 0.9})
        >>> tk.find("run").metrics
        {'accuracy': 0.9}
    """
    store = store_at(directory, storage_options)
    if not isinstance(step, CheckpointInfo):
        step = whole_number("step", step, least=0)
        _wait_if_being_saved(store, step)
    numbers = as_numbers(metrics)
    if not numbers:
        raise UsageError(f'There is nothing to report to {store.location()}. Give metrics, as in {{"accuracy": 0.9}}.')
    run = run_at(store)
    listing = scan(run)
    add_report(run, _checkpoint_meant(run, listing, step), numbers, listing.reports)


def _wait_if_being_saved(directory: Store, step: int) -> None:
    """`save` returns before its checkpoint exists, and a script may score that step right afterwards."""
    for store in (directory, directory.at(WORKSPACE_CHECKPOINTS)):
        writer = writers_by_place.get(place_of(store))
        if writer is not None and writer.step == step:
            writer.wait()


def _checkpoint_meant(run: Store, listing: Listing, step: int | CheckpointInfo) -> Manifest:
    if isinstance(step, CheckpointInfo):
        manifest = step.__torchkeep_manifest__()
        if not any(each.run == manifest.run for each in listing.manifests):
            raise NotFoundError(f"{step.path} is no checkpoint of a run at {run.location()}. Check the directory.")
        return manifest
    watched = watching.last_yielded(run, step)
    if watched is not None:
        return watched
    candidates = search(listing, step)
    if candidates.checkpoints:
        return candidates.checkpoints[0].manifest
    if candidates.unreadable:
        raise candidates.unreadable[step]
    steps = sorted({checkpoint.manifest.step for checkpoint in listing.line}, reverse=True)
    if not steps:
        raise NotFoundError(f"There is no run at {run.location()}, so nothing was reported. Check the path.")
    raise NotFoundError(
        f"{run.location()} has no checkpoint at step {step}, so nothing was reported. It has steps "
        f"{listed(steps, 10)}. To keep checkpoints until they are scored, give the trainer's Best rule pending=."
    )
