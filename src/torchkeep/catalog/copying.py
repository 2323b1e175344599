"""The one way in which a checkpoint is copied: verified on the way, and committed like any other."""

from contextlib import suppress
from functools import partial

from torchkeep.catalog import commit
from torchkeep.catalog.listing import Committed
from torchkeep.errors import TorchkeepError
from torchkeep.manifest.manifest import Manifest
from torchkeep.manifest.verifying import Piece, pieces_of, verified
from torchkeep.storage.parallel import run_all
from torchkeep.storage.store import Store, join

_FILES_AT_ONCE = 2


def copy_checkpoint(source: Committed, store: Store, folder: str, manifest: Manifest) -> Committed:
    """Copy the entries that `manifest` lists. If that fails, nothing of the copy stays."""

    def copy_file(name: str, pieces: list[Piece]) -> None:
        with store.create(join(folder, name)) as writer:
            for window in verified(source.store, join(source.folder, name), pieces):
                writer.write(window)

    files = [pieces_of(source.store, source.folder, entry) for entry in manifest.entries.values()]
    try:
        store.make_folder(folder)
        run_all([partial(copy_file, *file) for entry in files for file in entry.items()], _FILES_AT_ONCE)
        commit.commit(store, folder, manifest)
    except BaseException:
        with suppress(TorchkeepError):
            commit.clear_leftovers(store, folder)
        raise
    return Committed(store, folder, manifest)
