"""The commit protocol: a checkpoint exists exactly when its manifest does.

So the manifest is written last and deleted first, and an interruption leaves only leftovers, never a damaged
checkpoint. While a step's folder is being written or deleted, it holds an empty file that says so. That tells
leftovers, which may be cleared, from a checkpoint that has lost its manifest, which may not.

Nothing here deletes through a link: what is behind one belongs to another directory.
"""

import errno
import logging
import secrets
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from enum import Enum, auto

from torchkeep.errors import DamagedError, NotFoundError, PartError, StorageError, TorchkeepError, UsageError
from torchkeep.manifest import filenames
from torchkeep.manifest.filenames import MANIFEST, PART, UNFINISHED
from torchkeep.manifest.manifest import Manifest, check_sizes, read_manifest
from torchkeep.storage.store import UNPUBLISHED, Store, join, read_bytes

SECONDS_UNTIL_ABANDONED = 15 * 60
"""For how long a job must have seen a leftover, on a store without locks, before it clears it."""

log = logging.getLogger("torchkeep")


class Leftover(Enum):
    """What a step's folder without a manifest is."""

    UNFINISHED = auto()
    """A write or a deletion is under way in it, or was interrupted."""
    LOST_ITS_MANIFEST = auto()
    """It holds saved data, and no sign that torchkeep was writing or deleting it."""
    NOTHING_OF_OURS = auto()
    """It is gone, or holds only other people's files, such as a `.DS_Store`."""


def begin(store: Store, folder: str) -> None:
    """Make the folder for a new checkpoint. "" is the store's root, for a checkpoint that is in no run."""
    store.make_folder(folder)
    store.touch(join(folder, UNFINISHED))
    store.sync_folder(folder)  # or a power cut could leave the data without the mark


def claim(store: Store, folder: str) -> bool:
    """Reserve a folder's name that another process may want too, as when both copy one checkpoint. No lock is needed.

    Each leaves a mark of its own and then looks. So at most one finds itself alone, and only that one may `begin`.
    """
    own_mark = f"{UNFINISHED}-{secrets.token_hex(4)}"
    store.make_folder(folder)
    store.touch(join(folder, own_mark))
    is_alone = store.names(folder) == [own_mark]
    if is_alone:
        store.touch(join(folder, UNFINISHED))
    store.delete(join(folder, own_mark))
    return is_alone


def commit(store: Store, folder: str, manifest: Manifest) -> None:
    """Turn a folder whose data files are durable into a checkpoint."""
    # The files' names must be durable too, before a manifest vouches for them.
    store.sync_folder(folder)
    store.publish(join(folder, MANIFEST), manifest.to_bytes())
    try:  # older checkpoints are about to be deleted on the strength of this one, so it is read back
        check_sizes(store, folder, read_manifest(store, folder))
    except PartError:
        pass  # only the machines together know which files each must have
    except (DamagedError, NotFoundError) as error:
        with suppress(TorchkeepError):
            store.delete(join(folder, MANIFEST))
        raise StorageError(f"{error} Something changed it during the save; is another job running?") from None
    unmark(store, folder)


def unmark(store: Store, folder: str) -> None:
    """Remove a committed checkpoint's mark. Beside a manifest it means nothing, so a failure does not matter."""
    with suppress(StorageError):
        store.impatient().delete(join(folder, UNFINISHED))


def delete(store: Store, folder: str, manifest: Manifest) -> None:
    """Delete a checkpoint: its manifest, and then the files that the manifest lists."""
    if store.is_link(folder):
        return
    with suppress(StorageError):  # a full disk must not prevent the deletion that would free it
        store.impatient().touch(join(folder, UNFINISHED))
    try:
        store.delete(join(folder, MANIFEST))
    except StorageError:
        unmark(store, folder)
        raise
    try:
        store.sync_folder(folder)
    except StorageError as error:
        if error.errno != errno.ENOENT:  # otherwise another process has just deleted it too
            raise
    for name in [*manifest.files, PART, UNFINISHED]:
        store.delete(join(folder, name))
    store.delete_folder(folder)


def kind_of_leftover(store: Store, folder: str) -> Leftover:
    """Look into a step's folder that had no manifest when it was listed."""
    files = store.sizes(folder)
    # With a manifest, it has been committed since it was listed.
    if any(name.startswith(UNFINISHED) or name in (MANIFEST + UNPUBLISHED, MANIFEST) for name in files):
        return Leftover.UNFINISHED
    ours = (name for name in sorted(files, key=files.__getitem__, reverse=True) if _is_ours(store, folder, name))
    largest = next(ours, None)
    if largest is not None:
        return Leftover.LOST_ITS_MANIFEST if files[largest] > 0 else Leftover.UNFINISHED
    if not files and store.has_real_folders and not store.is_file(folder):  # it was made just now, or emptied
        return Leftover.UNFINISHED
    return Leftover.NOTHING_OF_OURS


def clear_unfinished(store: Store, folders: Iterable[str]) -> None:
    """Clear those of these leftovers that did not lose their manifest. What cannot be cleared stays for now."""
    for folder in sorted(folders):
        try:
            if kind_of_leftover(store, folder) is not Leftover.LOST_ITS_MANIFEST:
                clear_leftovers(store, folder)
        except TorchkeepError as error:
            log.debug("Leftovers stay for now: %s", error)


def being_written(store: Store, folder: str) -> AbstractContextManager[bool]:
    """Hold this from `begin` to `commit`. Where there are locks, it shows others that the write was not interrupted."""
    return store.lock(join(folder, UNFINISHED))


def clear_if_interrupted(store: Store, folder: str) -> bool:
    """Clear a leftover if its lock shows that nobody is writing it. Returns whether a lock could tell."""
    try:
        if store.is_link(folder) or kind_of_leftover(store, folder) is not Leftover.UNFINISHED:
            return True
        with being_written(store, folder) as is_locked:
            if is_locked:
                clear_unfinished(store, [folder])
            return is_locked
    except TorchkeepError as error:  # such as the lock's being held
        log.debug("Leftovers stay for now: %s", error)
        return True


def clear_all_but_copies_under_way(store: Store, folders: Iterable[str]) -> None:
    """For the holder of the store's lock. A copy, by `sync` or from the mirror, holds only the lock of its folder."""
    for folder in sorted(folders):
        if not clear_if_interrupted(store, folder):  # as on a disk too full to make the file to lock
            clear_unfinished(store, [folder])


class LeftoverSweeper:
    """Clears a store's leftovers for a job that does not have the store to itself.

    Any of them may be another job's write in flight, so each waits until this job has committed a later step: that
    write could then never be the newest checkpoint. Without locks it must also have lain there for a long time.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._first_seen: dict[str, float] = {}

    def sweep(self, leftovers: Iterable[str], committed_step: int) -> None:
        now = time.monotonic()
        self._first_seen = {folder: self._first_seen.get(folder, now) for folder in sorted(leftovers)}
        for folder, first_seen in self._first_seen.items():
            if (filenames.step_of_folder(folder) or 0) >= committed_step:
                continue
            could_tell = self._store.local_path is not None and clear_if_interrupted(self._store, folder)
            if not could_tell and now - first_seen >= SECONDS_UNTIL_ABANDONED:
                clear_unfinished(self._store, [folder])


def clear_leftovers(store: Store, folder: str) -> None:
    """Delete what an interrupted write or deletion left in a folder, and nothing of anyone else's."""
    files = store.sizes(folder)
    if MANIFEST in files or (folder and store.is_link(folder)):
        return
    for name in files:
        if name == PART or _is_ours(store, folder, name):
            store.delete(join(folder, name))
    for name in files:
        if name.startswith(UNFINISHED):  # last, so that what is left is still known for a leftover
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
    clear_leftovers(store, "")
    begin(store, "")


def _holds_only_leftovers(store: Store) -> bool:
    files = store.sizes()
    if not all(name in files and (name == UNFINISHED or _is_ours(store, "", name)) for name in store.names()):
        return False
    return kind_of_leftover(store, "") is not Leftover.LOST_ITS_MANIFEST


def _is_ours(store: Store, folder: str, name: str) -> bool:
    """Whether torchkeep wrote this data file, index or unpublished manifest, as far as it got."""
    if name == MANIFEST + UNPUBLISHED:
        return True
    if not name.endswith((filenames.DATA, filenames.INDEX)):
        return False
    signature, offset = filenames.signature(name), filenames.signature_offset(name)
    try:
        reader = store.open(join(folder, name))
    except NotFoundError:  # another process is clearing the folder too
        return False
    opening = bytes(read_bytes(reader, 0, min(reader.size, offset + len(signature))))
    if not opening.strip(b"\0"):  # after a power cut, a file may be empty or begin with zeros
        return True
    return len(opening) > offset and signature.startswith(opening[offset:])
