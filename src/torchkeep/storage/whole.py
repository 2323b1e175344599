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
def new_file(destination: PathLike) -> Iterator[Path]:
    """Give a path to write to, which then becomes `destination`."""
    path = store_at(destination).location()
    if not isinstance(path, Path):
        raise UsageError(f"{path} is not a local path. Write a local file, and then upload it.")
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. Choose a new path, or delete that one.")
    parent, draft = LocalStore(path.parent), path.with_name(f".torchkeep-{secrets.token_hex(4)}")
    parent.make_folder()
    try:
        with explained("write", path):
            draft.mkdir()
            yield draft / path.name
            with open(draft / path.name, "r+b") as file:
                sync(file.fileno())
            os.rename(draft / path.name, path)
        parent.sync_folder("")
    finally:
        shutil.rmtree(draft, ignore_errors=True)
