"""The commit protocol: a checkpoint exists exactly when its manifest does.

So the manifest is written last and deleted first, and an interruption leaves only leftovers, never a damaged
checkpoint. Nothing here deletes through a link: what is behind one belongs to another directory.
"""

from torchkeep.errors import UsageError
from torchkeep.manifest import filenames
from torchkeep.manifest.manifest import Manifest, check_sizes
from torchkeep.storage.store import UNPUBLISHED, Store, join, read_bytes


def commit(store: Store, folder: str, manifest: Manifest) -> None:
    """Turn a folder whose data files are durable into a checkpoint."""
    # The files' names must be durable too, before a manifest vouches for them.
    store.sync_folder(folder)
    store.publish(join(folder, filenames.MANIFEST), manifest.to_bytes())
    check_sizes(store, folder, manifest)


def delete(store: Store, folder: str, manifest: Manifest) -> None:
    """Delete a checkpoint: its manifest, and then the files that the manifest lists."""
    if store.is_link(folder):
        return
    store.delete(join(folder, filenames.MANIFEST))
    store.sync_folder(folder)
    for name in manifest.files:
        store.delete(join(folder, name))
    store.delete_folder(folder)


def clear_leftovers(store: Store, folder: str) -> None:
    """Delete what an interrupted write or deletion left in a folder, and nothing of anyone else's."""
    files = store.sizes(folder)
    if filenames.MANIFEST in files or (folder and store.is_link(folder)):
        return
    for name in files:
        if _is_leftover(store, folder, name):
            store.delete(join(folder, name))
    if folder:
        store.delete_folder(folder)


def make_room(store: Store) -> None:
    """Prepare the store's root to take one checkpoint. It may hold nothing but leftovers."""
    if store.is_file() or not _holds_only_leftovers(store):
        raise UsageError(
            f"{store.location()} already exists, and a checkpoint never changes. Choose a new path or delete that one; "
            "to keep only the latest of a series, use a Checkpointer with keep=[Last(1)]."
        )
    store.make_folder()
    clear_leftovers(store, "")


def _holds_only_leftovers(store: Store) -> bool:
    files = store.sizes()
    return all(name in files and _is_leftover(store, "", name) for name in store.names())


def _is_leftover(store: Store, folder: str, name: str) -> bool:
    """Whether torchkeep wrote this file, as far as it got."""
    if name == filenames.MANIFEST + UNPUBLISHED:
        return True
    if not name.endswith((filenames.DATA, filenames.INDEX)):
        return False
    signature, offset = filenames.signature(name), filenames.signature_offset(name)
    reader = store.open(join(folder, name))
    opening = bytes(read_bytes(reader, 0, min(reader.size, offset + len(signature))))
    if not opening.strip(b"\0"):  # after a power cut, a file may be empty or begin with zeros
        return True
    return len(opening) > offset and signature.startswith(opening[offset:])
