"""The warning for a resume from a checkpoint whose parameters are NaN or infinite."""

import shlex
from contextlib import suppress
from pathlib import Path

from torchkeep.catalog.listing import scan
from torchkeep.catalog.locations import RunLocations
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import TorchkeepError, warn
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage.locate import store_at
from torchkeep.storage.store import Location


def warn_if_not_finite(manifest: Manifest, path: Location, locations: RunLocations, communicator: Communicator) -> None:
    """Call it on every rank. Only rank 0 has listed the run, and all warn, since a filter may make that an error."""
    if not manifest.finite:
        advice = communicator.ask_rank_0("looking for a finite checkpoint", lambda: _advice(manifest, path, locations))
        warn(f"{path} has parameters that are NaN or infinite, and training goes on from them. {advice}")


def _advice(manifest: Manifest, path: Location, locations: RunLocations) -> str:
    ancestors = locations.listing_with_mirror.line_to(manifest)
    is_this_run = bool(ancestors)
    if not is_this_run and isinstance(path, Path):
        with suppress(TorchkeepError):
            ancestors = scan(store_at(path.parent)).line_to(manifest)
    for checkpoint in reversed(ancestors):
        step = checkpoint.manifest.step
        if checkpoint.manifest.finite and checkpoint.manifest.complete and checkpoint.is_whole_or_part():
            if not is_this_run:
                return f"The last finite checkpoint of that run is step {step}, in {checkpoint.path}."
            place = locations.directory
            # From a directory that no job has saved to, `rewind` does not go to the mirror.
            if all(each.save_id != checkpoint.save_id for each in locations.listing.committed.values()):
                place = checkpoint.store
            command = shlex.join(["torchkeep", "rewind", str(place.location()), str(step)])
            return f"The last finite checkpoint is step {step}. To go back to it, stop this job and run: {command}"
    return "No finite checkpoint before it was found. Start afresh in a new directory."
