"""A checkpoint's contents as plain values."""

from collections.abc import Mapping
from typing import Any

from torchkeep.catalog.listing import CheckpointInfo
from torchkeep.checkpoint.sources import open_source
from torchkeep.names.report import LoadReport
from torchkeep.state.restore import Restore
from torchkeep.storage.locate import PathLike


def read(path: PathLike | CheckpointInfo, *, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Return a checkpoint's contents as CPU tensors and plain values, nested as the writer nested them.

    `path` is a file, folder or URL in any supported format, or a run, for its newest checkpoint. None of the file's
    code is run: an object of a class that torchkeep does not know comes back as a `Record`.
    """
    opened = open_source(path, storage_options)
    restore = Restore(LoadReport(opened.label))
    contents = restore.value(opened.tree, None, "", in_place=False)
    restore.transfer.verify()
    return contents
