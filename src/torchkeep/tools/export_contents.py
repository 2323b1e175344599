"""What an export to a Hugging Face folder is made from, and what it comes to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchkeep.checkpoint.opening import open_checkpoint
from torchkeep.storage.locate import PathLike
from torchkeep.tools.pretrained_files import Files, Pretrained
from torchkeep.tools.taking import take_weights
from torchkeep.weights.architecture import Config


@dataclass(frozen=True)
class ExportOptions:
    """What the user has given for a Hugging Face folder."""

    config: Config | None
    like: Pretrained
    """It is empty if `like=` was not given."""
    like_source: PathLike | None
    merge: bool
    storage_options: Mapping[str, Any] | None

    def base_weights(self) -> dict[str, Any]:
        """Open the weights of `like`. For a repository, that downloads them."""
        assert self.like_source is not None
        return weights_at(self.like_source, self.storage_options)


@dataclass(frozen=True)
class Export:
    """The contents of a Hugging Face folder."""

    weights: dict[str, Any]
    config: Config | None
    files: Files


def weights_at(source: PathLike, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    return take_weights(open_checkpoint(source, storage_options)).values
