"""A checkpoint's contents as plain values."""

from typing import Any

from torchkeep.catalog.listing import CheckpointInfo, store_of
from torchkeep.checkpoint.stored import newest_at, saved_entry
from torchkeep.names.report import LoadReport
from torchkeep.state.restore import Restore
from torchkeep.storage.locate import PathLike


def read(path: PathLike | CheckpointInfo) -> Any:
    """Return a checkpoint's contents, verified, as CPU tensors and plain values nested as the writer nested them."""
    found = newest_at(store_of(path))
    restore = Restore(LoadReport(str(found.path)))
    saved = {name: saved_entry(found, name) for name in found.manifest.entries}
    contents = restore.value(saved, None, "", in_place=False)
    restore.transfer.verify()
    return contents["model"] if found.manifest.bare else contents
