"""Any checkpoint, ours or another tool's, as a saved tree whose tensors are not read yet."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchkeep.catalog.commit import FOLDER
from torchkeep.catalog.listing import CheckpointInfo, run_in, store_of
from torchkeep.checkpoint.stored import newest_at, saved_entry
from torchkeep.foreign import downloads, opening
from torchkeep.manifest import filenames
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Store


@dataclass(frozen=True)
class Opened:
    label: str
    """What to call it in a message."""
    tree: Any


def locate(source: PathLike | CheckpointInfo, options: Mapping[str, Any] | None) -> Store:
    """An http(s) or hf URL is downloaded first."""
    return store_of((isinstance(source, str) and downloads.localise(source)) or source, options)


def is_ours(store: Store) -> bool:
    """Whether it is a torchkeep run or checkpoint, sound or not. Other tools have manifests too."""
    if store.is_file():
        return False
    names = run_in(store).names()
    if any(map(FOLDER.fullmatch, names)):
        return True
    indexes = [name for name in names if re.fullmatch(rf"[^.]+{re.escape(filenames.INDEX)}", name)]
    return bool(indexes) or names == [filenames.MANIFEST]


def open_source(source: PathLike | CheckpointInfo, options: Mapping[str, Any] | None) -> Opened:
    store = locate(source, options)
    if not is_ours(store):
        return Opened(str(store.location()), opening.parse(store).tree)
    found = newest_at(store)
    entries = {name: saved_entry(found, name) for name in found.manifest.entries}
    return Opened(str(found.path), entries["model"] if found.manifest.bare else entries)
