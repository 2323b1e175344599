"""Reading a checkpoint's contents as plain values."""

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

    Example:
        >>> torch.save({"bias": torch.zeros(2), "epoch": 3}, "old.pt")
        >>> tk.read("old.pt")
        {'bias': tensor([0., 0.]), 'epoch': 3}
    """
    opened = open_checkpoint(path, storage_options)
    return plain_values(opened.tree, opened.label)


def read_entries(checkpoint: StoredCheckpoint, names: Iterable[str], rank: int | None = None) -> dict[str, Any]:
    """Return the named entries as plain values, as `rank` saved them. Those that the checkpoint lacks are left out."""
    trees = {name: saved_entry(checkpoint, name, rank) for name in names if name in checkpoint.manifest.entries}
    return plain_values(trees, str(checkpoint.path))
