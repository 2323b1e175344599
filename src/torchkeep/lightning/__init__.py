"""torchkeep for Lightning, under either of its names: `lightning.pytorch` or `pytorch_lightning`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchkeep.lightning.building import build_trainer, fit
    from torchkeep.lightning.callback import KeepCheckpoint
    from torchkeep.lightning.ckpt_dict import export, load_from_checkpoint
    from torchkeep.lightning.images import ImageLogger
    from torchkeep.lightning.statistics import DeviceStats

__all__ = ["DeviceStats", "ImageLogger", "KeepCheckpoint", "build_trainer", "export", "fit", "load_from_checkpoint"]

# Imported on first use, so that the callback does not need what the others do.
_HOMES = {
    "DeviceStats": "statistics",
    "ImageLogger": "images",
    "KeepCheckpoint": "callback",
    "build_trainer": "building",
    "export": "ckpt_dict",
    "fit": "building",
    "load_from_checkpoint": "ckpt_dict",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'torchkeep.lightning' has no attribute {name!r}")
        return getattr(import_module(f"torchkeep.lightning.{_HOMES[name]}"), name)
