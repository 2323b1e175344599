"""A checkpoint's contents as plain values."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint
from torchkeep.checkpoint.opening import open_checkpoint, saved_entry
from torchkeep.state.restore import plain_values
from torchkeep.storage.locate import PathLike


def read(path: PathLike | CheckpointInfo, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Return a checkpoint's contents as CPU tensors and plain values, nested as the writer nested them.

    `path` is a file, folder or URL in any supported format, or a run, for its newest checkpoint. None of the file's
    code is run: an object of a class that torchkeep does not know comes back as a `Record`.
    """
    opened = open_checkpoint(path, storage_options)
    return plain_values(opened.tree, opened.label)


def read_entries(found: StoredCheckpoint, names: Iterable[str], rank: int | None = None) -> dict[str, Any]:
    """Those of them that the checkpoint has."""
    trees = {name: saved_entry(found, name, rank) for name in names if name in found.manifest.entries}
    return plain_values(trees, str(found.path))
