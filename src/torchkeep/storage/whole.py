"""Output for people and other tools, which appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchkeep.errors import UsageError
from torchkeep.storage.local import LocalStore
from torchkeep.storage.local_files import explained, sync
from torchkeep.storage.locate import PathLike, store_at


@contextmanager
def new_file(destination: PathLike, *, force: bool = False) -> Iterator[Path]:
    """Give a path to write to, which then becomes `destination`."""
    with _drafted(destination, force) as draft:
        yield draft
        _sync_file(draft)


@contextmanager
def new_folder(destination: PathLike, *, force: bool = False) -> Iterator[Path]:
    """Give an empty folder to fill, which then becomes `destination`. Folders inside it are the caller's to sync."""
    with _drafted(destination, force) as draft:
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.iterdir()):
            _sync_file(file)
        LocalStore(draft).sync_folder("")


@contextmanager
def _drafted(destination: PathLike, force: bool) -> Iterator[Path]:
    path = store_at(destination).location()
    if not isinstance(path, Path):
        raise UsageError(f"{path} is not a local path. Write a local file, and then upload it.")
    _refuse_existing(path, force)
    parent, scratch = LocalStore(path.parent), path.parent / f".torchkeep-{secrets.token_hex(4)}"
    parent.make_folder()
    try:
        with explained("write", path):
            scratch.mkdir()
            yield scratch / path.name
            _refuse_existing(path, force)  # it may have appeared meanwhile
            _replace(path, scratch / path.name, scratch.with_suffix(".old"))
        parent.sync_folder("")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _refuse_existing(path: Path, force: bool) -> None:
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} already exists. Choose a new path, or delete that one.")


def _replace(path: Path, draft: Path, aside: Path) -> None:
    if not os.path.lexists(path) or not (path.is_dir() or draft.is_dir()):
        os.replace(draft, path)
        return
    # Only a file can replace a file in one step. Until the new one is in place, the old one is not deleted.
    os.rename(path, aside)
    try:
        os.rename(draft, path)
    except BaseException:
        os.rename(aside, path)
        raise
    os.rename(aside, draft)


def _sync_file(path: Path) -> None:
    with open(path, "r+b") as file:
        sync(file.fileno())
