"""A checkpoint's contents as plain values."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchkeep.catalog.listing import CheckpointInfo, Committed
from torchkeep.checkpoint.sources import open_source
from torchkeep.checkpoint.stored import saved_entry
from torchkeep.names.report import LoadReport
from torchkeep.state.restore import Restore
from torchkeep.storage.locate import PathLike


def read(path: PathLike | CheckpointInfo, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Return a checkpoint's contents as CPU tensors and plain values, nested as the writer nested them.

    `path` is a file, folder or URL in any supported format, or a run, for its newest checkpoint. None of the file's
    code is run: an object of a class that torchkeep does not know comes back as a `Record`.
    """
    opened = open_source(path, storage_options)
    return values_of(opened.tree, opened.label)


def read_entries(found: Committed, names: Iterable[str], rank: int | None = None) -> dict[str, Any]:
    """Those of them that the checkpoint has."""
    trees = {name: saved_entry(found, name, rank) for name in names if name in found.manifest.entries}
    return values_of(trees, str(found.path))


def values_of(tree: Any, label: str) -> Any:
    restore = Restore(LoadReport(label))
    contents = restore.value(tree, None, "", in_place=False)
    restore.transfer.verify()
    return contents
