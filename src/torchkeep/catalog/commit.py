"""The commit protocol: a checkpoint exists exactly when its manifest does."""

import re

from torchkeep.errors import UsageError
from torchkeep.manifest import filenames
from torchkeep.manifest.manifest import Manifest, check_sizes
from torchkeep.storage.store import UNPUBLISHED, Store, join, read_bytes

FOLDER = re.compile(r"step-(\d{8,})-[0-9a-f]{4}", re.ASCII)


def commit(store: Store, folder: str, manifest: Manifest) -> None:
    """The data files are already durable. Their names must be too, before a manifest vouches for them."""
    store.sync_folder(folder)
    store.publish(join(folder, filenames.MANIFEST), manifest.to_bytes())
    check_sizes(store, folder, manifest)


def delete(store: Store, folder: str, manifest: Manifest) -> None:
    """The manifest goes first, so an interrupted deletion leaves leftovers and never a damaged checkpoint."""
    store.delete(join(folder, filenames.MANIFEST))
    store.sync_folder(folder)
    for name in manifest.files:
        store.delete(join(folder, name))
    store.delete_folder(folder)


def clear_leftovers(store: Store, folder: str) -> None:
    """Delete what an interrupted write or deletion left in a folder, and nothing of anyone else's."""
    sizes = store.sizes(folder)
    if filenames.MANIFEST in sizes or (folder and store.is_link(folder)):
        return
    for name in sizes:
        if is_leftover(store, folder, name):
            store.delete(join(folder, name))
    if folder:
        store.delete_folder(folder)


def make_room(store: Store) -> None:
    """For a checkpoint at the store's root."""
    if store.is_file() or not all(name in store.sizes() and is_leftover(store, "", name) for name in store.names()):
        raise UsageError(
            f"{store.location()} already exists, and a checkpoint never changes. Choose a new path or delete that one; "
            "to keep only the latest of a series, use a Checkpointer with keep=[Last(1)]."
        )
    store.make_folder()
    clear_leftovers(store, "")


def is_leftover(store: Store, folder: str, name: str) -> bool:
    if name == filenames.MANIFEST + UNPUBLISHED:
        return True
    if not name.endswith((filenames.DATA, filenames.INDEX)):
        return False
    signature = filenames.signature(name)
    skip = filenames.signature_offset(name)
    reader = store.open(join(folder, name))
    opening = bytes(read_bytes(reader, 0, min(reader.size, skip + len(signature))))
    # After a power cut, a file may be empty or begin with zeros.
    return not opening.strip(b"\0") or (len(opening) > skip and signature.startswith(opening[skip:]))
