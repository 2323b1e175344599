"""Writing, copying and deleting the records that `rewind` leaves.

A *rewind record* is a step folder with nothing but a manifest. It is committed like a checkpoint and takes its place in
the lineage like one: it descends from the checkpoint that the run goes back to, and leaves the later ones behind. Once
a checkpoint has been saved after it, that says all that the record did, and the record is deleted.

It lies among the checkpoints so that a release which knows nothing of it refuses the run. Such a release would
otherwise resume from an abandoned step, and prune the one that was chosen.
"""

import logging
from collections.abc import Iterable

from torchkeep.catalog import commit, lineage
from torchkeep.catalog.listing import Listing, StoredCheckpoint
from torchkeep.errors import TorchkeepError
from torchkeep.manifest.filenames import new_folder_name
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage.store import Store

log = logging.getLogger("torchkeep")


def add(store: Store, listing: Listing, records: Iterable[Manifest]) -> None:
    """Commit those of the records that a place has not heard of. `listing` is the place's, and is updated."""
    for record in sorted(records, key=lambda record: record.sequence, reverse=True):
        if any(lineage.knows_of(manifest, record) for manifest in listing.manifests):
            continue
        folder = new_folder_name(record.step, set(store.names()))
        commit.begin(store, folder)
        with commit.being_written(store, folder):
            commit.commit(store, folder, record)
        listing.rewinds[folder] = StoredCheckpoint(store, folder, record)


def delete_spent(store: Store, listing: Listing, newest: StoredCheckpoint) -> None:
    """Delete the records that `newest`, a checkpoint of the same place, was saved after. A failure harms nothing."""
    for folder, record in list(listing.rewinds.items()):
        if lineage.knows_of(newest.manifest, record.manifest):
            try:
                store.sync_folder(newest.folder)
                commit.delete(store, folder, record.manifest)
                del listing.rewinds[folder]
            except TorchkeepError as error:
                log.debug("The record of a rewind stays for now: %s", error)
