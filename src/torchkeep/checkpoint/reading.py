"""A checkpoint's contents as plain values."""

from typing import Any

from torchkeep.catalog.listing import CheckpointInfo
from torchkeep.checkpoint.stored import candidates_at, saved_entry
from torchkeep.names.report import LoadReport
from torchkeep.state.restore import Restore
from torchkeep.storage.locate import PathLike, store_at


def read(path: PathLike | CheckpointInfo) -> Any:
    """Return a checkpoint's contents, verified, as CPU tensors and plain values nested as the writer nested them."""
    found = candidates_at(store_at(path.path if isinstance(path, CheckpointInfo) else path))[0]
    found.check_sizes()
    restore = Restore(LoadReport(str(found.path)))
    saved = {name: saved_entry(found, name) for name in found.manifest.entries}
    contents = restore.value(saved, None, "", in_place=False)
    restore.transfer.verify()
    return contents["model"] if found.manifest.bare else contents
