"""The one way in which a checkpoint is copied: verified on the way, and committed like any other."""

from contextlib import suppress
from functools import partial

from torchkeep.catalog import commit
from torchkeep.catalog.listing import Listing, StoredCheckpoint
from torchkeep.errors import NotFoundError, TorchkeepError
from torchkeep.manifest.filenames import new_folder_name
from torchkeep.manifest.manifest import Manifest
from torchkeep.manifest.pieces import Piece, pieces_of, verified
from torchkeep.progress import Advance, unseen
from torchkeep.storage.parallel import run_all
from torchkeep.storage.store import Reader, Store, join

_FILES_AT_ONCE = 2


def copy_into(source: StoredCheckpoint, store: Store, there: Listing, advance: Advance = unseen) -> StoredCheckpoint:
    """Add a checkpoint to a run that has no sound copy of it, and then delete any damaged one. `there` is updated."""
    folder = source.folder
    if folder in there.leftovers:
        commit.clear_leftovers(store, folder)
    elif folder in there.committed or folder in there.unreadable:
        folder = new_folder_name(source.manifest.step, set(store.names()))
    copy = copy_checkpoint(source, store, folder, source.manifest, advance)
    for damaged in [twin.folder for twin in there.twins_of(source)] + [*{source.folder} & there.unreadable.keys()]:
        commit.delete(store, damaged, source.manifest)
        there.committed.pop(damaged, None)
        there.unreadable.pop(damaged, None)
    there.committed[folder] = copy
    there.leftovers.discard(folder)
    return copy


def copy_checkpoint(
    source: StoredCheckpoint, store: Store, folder: str, manifest: Manifest, advance: Advance = unseen
) -> StoredCheckpoint:
    """Copy the entries that `manifest` lists. If that fails, nothing of the copy stays."""

    def copy_file(name: str, pieces: list[Piece]) -> None:
        with store.create(join(folder, name)) as writer:
            for window in verified(source.store, join(source.folder, name), pieces, opened.pop(name, None)):
                writer.write(window)
                advance(len(window))

    # A file that is open stays readable if a live run prunes it, so a slow copy can still finish.
    opened: dict[str, Reader] = {}
    for name in manifest.files:
        with suppress(NotFoundError):
            opened[name] = source.store.open(join(source.folder, name))
    files = [pieces_of(source.store, source.folder, entry) for entry in manifest.entries.values()]
    try:
        store.make_folder(folder)
        run_all([partial(copy_file, *file) for entry in files for file in entry.items()], _FILES_AT_ONCE)
        commit.commit(store, folder, manifest)
    except BaseException:
        with suppress(TorchkeepError):
            commit.clear_leftovers(store, folder)
        raise
    return StoredCheckpoint(store, folder, manifest)
