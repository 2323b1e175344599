"""PyTorch training checkpoints: never lost, bit-exact, nearly free."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchkeep.errors import (
    DamagedError,
    InexactWarning,
    MismatchError,
    NotFoundError,
    Preempted,
    StorageError,
    TorchkeepError,
    TorchkeepWarning,
    UnsupportedError,
    UsageError,
)

if TYPE_CHECKING:
    from torchkeep.catalog.copying import sync
    from torchkeep.catalog.listing import CheckpointInfo, checkpoints, find
    from torchkeep.catalog.retention import Best, Every, Last
    from torchkeep.catalog.rewinding import rewind
    from torchkeep.catalog.watching import watch
    from torchkeep.checkpoint.reading import load_weights, read
    from torchkeep.checkpoint.writing import save
    from torchkeep.loader.resumable import resumable
    from torchkeep.record import Record
    from torchkeep.state.report import LoadReport
    from torchkeep.state.selections import attributes, per_rank, subset
    from torchkeep.tools.averaging import average
    from torchkeep.tools.converting import convert
    from torchkeep.training.checkpointer import Checkpointer
    from torchkeep.training.models import count_parameters, prepare_model
    from torchkeep.training.reporting import report
    from torchkeep.training.resuming import Resumed
    from torchkeep.training.run import Run

__all__ = [
    "Best",
    "CheckpointInfo",
    "Checkpointer",
    "DamagedError",
    "Every",
    "InexactWarning",
    "Last",
    "LoadReport",
    "MismatchError",
    "NotFoundError",
    "Preempted",
    "Record",
    "Resumed",
    "Run",
    "StorageError",
    "TorchkeepError",
    "TorchkeepWarning",
    "UnsupportedError",
    "UsageError",
    "attributes",
    "average",
    "checkpoints",
    "convert",
    "count_parameters",
    "find",
    "load_weights",
    "per_rank",
    "prepare_model",
    "read",
    "report",
    "resumable",
    "rewind",
    "save",
    "subset",
    "sync",
    "watch",
]

# Imported on first use: torch takes seconds to import, and listing a run does not need it.
_HOMES = {
    "Best": "catalog.retention",
    "CheckpointInfo": "catalog.listing",
    "Checkpointer": "training.checkpointer",
    "Every": "catalog.retention",
    "Last": "catalog.retention",
    "LoadReport": "state.report",
    "Record": "record",
    "Resumed": "training.resuming",
    "Run": "training.run",
    "attributes": "state.selections",
    "average": "tools.averaging",
    "checkpoints": "catalog.listing",
    "convert": "tools.converting",
    "count_parameters": "training.models",
    "find": "catalog.listing",
    "load_weights": "checkpoint.reading",
    "per_rank": "state.selections",
    "prepare_model": "training.models",
    "read": "checkpoint.reading",
    "report": "training.reporting",
    "resumable": "loader.resumable",
    "rewind": "catalog.rewinding",
    "save": "checkpoint.writing",
    "subset": "state.selections",
    "sync": "catalog.copying",
    "watch": "catalog.watching",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'torchkeep' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"torchkeep.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return list(__all__)
