"""Making a local file or folder appear whole or not at all. It is written as a draft, synced, and then put in place."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchkeep.errors import UsageError
from torchkeep.storage.local_files import NOT_OFFERED, create_file, explained, make_folders, sync, sync_folder

DRAFT_PREFIX = ".torchkeep-"
"""How the name of the scratch folder that holds a draft begins. A killed process leaves that folder behind."""

_COPIED_AT_ONCE = 16 << 20


@contextmanager
def written_whole(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Give a draft path at which to make a file or a folder. It becomes `path` if the block ends without an error.

    The files of a folder are synced here; folders inside it are the caller's to sync. Unless `replace` is set, a
    `path` that exists is a `UsageError`.
    """
    if os.path.lexists(path) and not replace:
        raise _already_exists(path)
    with explained("create", path.parent):
        make_folders(path.parent, sync_existing=True)
    scratch = path.parent / f"{DRAFT_PREFIX}{secrets.token_hex(4)}"
    draft = scratch / path.name
    try:
        with explained("write", path):
            scratch.mkdir()
            yield draft
            _sync_draft(draft)
            try:
                put_in_place(draft, path, replace=replace)
            except FileExistsError:
                if replace:
                    raise UsageError(f"{path} cannot be replaced on a mount without rename. Delete it first.") from None
                raise _already_exists(path) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def put_in_place(draft: Path, path: Path, *, replace: bool) -> None:
    """Give a draft that is already synced its final name, durably.

    Raises `FileExistsError` if `path` exists and may not be replaced, or cannot be, for lack of a rename.
    """
    try:
        if replace:
            _move_over(draft, path)
        else:
            _move_to_free_name(draft, path)
    except OSError as error:
        if error.errno not in NOT_OFFERED or draft.is_dir():
            raise
        _copy_to_free_name(draft, path)
        os.unlink(draft)
    sync_folder(path.parent)


def _copy_to_free_name(draft: Path, path: Path) -> None:
    """Mounted buckets have no rename, but there a file appears only when it is closed."""
    try:
        with open(draft, "rb") as source, create_file(path) as writer:
            while block := source.read(_COPIED_AT_ONCE):
                writer.write(memoryview(block))
    except FileExistsError:
        raise
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def _move_over(draft: Path, path: Path) -> None:
    involves_a_folder = path.is_dir() or draft.is_dir()
    if not (involves_a_folder and os.path.lexists(path)):
        os.replace(draft, path)
        return
    # Only a file can replace a file in one step. So what is there is kept, under another name, until the draft has
    # taken its place.
    aside = path.parent / f"{DRAFT_PREFIX}{secrets.token_hex(4)}.old"
    os.rename(path, aside)
    try:
        os.rename(draft, path)
    except BaseException:
        os.rename(aside, path)
        raise
    os.rename(aside, draft)  # where it is deleted with the scratch folder


def _move_to_free_name(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # unlike a rename, this fails if another process has just taken the name
    except OSError:  # the name is taken, the draft is a folder, or the mount has no hard links
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        os.replace(draft, path)
    else:
        os.unlink(draft)


def _sync_draft(draft: Path) -> None:
    if not draft.is_dir():
        _sync_file(draft)
        return
    for file in filter(Path.is_file, draft.iterdir()):
        _sync_file(file)
    sync_folder(draft)


def _sync_file(path: Path) -> None:
    with open(path, "r+b") as file:
        sync(file.fileno())


def _already_exists(path: Path) -> UsageError:
    return UsageError(f"{path} already exists. Choose a new path, or delete that one.")
