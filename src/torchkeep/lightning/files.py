"""Lightning's checkpoint dict as entries of a torchkeep checkpoint, and back."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint, store_of
from torchkeep.checkpoint.opening import newest_at
from torchkeep.checkpoint.pretrained import load_weights
from torchkeep.checkpoint.reading import read_entries
from torchkeep.errors import UnsupportedError, UsageError
from torchkeep.lightning.loops import replaced
from torchkeep.lightning.packages import package_of
from torchkeep.state import live
from torchkeep.state.capture import capture
from torchkeep.storage.atomic import written_whole
from torchkeep.storage.locate import PathLike, local_destination

Module = TypeVar("Module", bound=torch.nn.Module)

VERSION = "pytorch-lightning_version"
HPARAMS = "hparams"
_HPARAMS_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")


def numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


class TrainerState:
    """All that Lightning would save, but for what has an entry of its own."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        strategy, weights = self._trainer.strategy, self._trainer.lightning_module.state_dict()
        # The strategy's own would gather shards.
        with (
            replaced(strategy, "lightning_module_state_dict", lambda: weights),
            replaced(strategy, "optimizer_state", lambda optimizer: {}),
        ):
            state = self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        if state.get("state_dict") is weights:  # otherwise a hook has put others there, such as an average
            del state["state_dict"]
        left_out = (*_HPARAMS_KEYS, "hparams_type", "datamodule_hparams_type", "optimizer_states", "lr_schedulers")
        return {key: value for key, value in state.items() if key not in left_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


def hparams_of(trainer: Any) -> dict[str, Any]:
    """Those that only pickling could store, such as modules and functions, are left out."""
    module = trainer.lightning_module
    state = {VERSION: package_of(trainer).__version__, "hparams_name": getattr(module, "_hparams_name", None)}
    for key, owner in zip(_HPARAMS_KEYS, (module, trainer.datamodule), strict=True):
        if owner is not None and owner.hparams:
            state[key] = {name: value for name, value in owner.hparams.items() if _is_plain(value)}
    return state


def without_tensors(found: StoredCheckpoint, rank: int | None = None) -> dict[str, Any]:
    """The checkpoint as Lightning's dict, less the weights, optimizers and schedulers."""
    entries = read_entries(found, [HPARAMS, "trainer"], rank)
    return {**entries.get(HPARAMS, {}), **entries.get("trainer", {})}


def load_from_checkpoint(kind: type[Module], source: PathLike | CheckpointInfo, /, **overrides: Any) -> Module:
    """As `kind.load_from_checkpoint`, for a checkpoint of `KeepCheckpoint`, or its run for the newest."""
    found = newest_at(store_of(source))
    checkpoint, package = without_tensors(found), package_of(kind)
    weights = checkpoint.get("state_dict")
    # Lightning's own code builds the module and calls its hooks; the weights are given to it once it exists.
    checkpoint = {**checkpoint, "state_dict": {}, "hyper_parameters": {**checkpoint.get("hyper_parameters", {})}}
    strict = overrides.pop("strict", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found keys that are in the model")
        module = package.core.saving._load_state(kind, checkpoint, strict=False, **overrides)
    strict = module.strict_loading if strict is None else strict
    load_weights(module, weights or found.info(), part=None if weights else "model", strict=strict)
    return module


def export(source: PathLike | CheckpointInfo, destination: PathLike) -> None:
    """Write an ordinary `.ckpt`, which Lightning can load and resume from without torchkeep."""
    found = newest_at(store_of(source))
    checkpoint = without_tensors(found)
    if VERSION not in checkpoint or "model" not in found.manifest.entries:
        raise UsageError(f"{found.path} is no model saved by KeepCheckpoint. For weights alone, use torchkeep.convert.")
    entries = read_entries(found, [name for name in found.manifest.entries if name.startswith(("model", "opt", "sch"))])

    def series(name: str) -> list[Any]:
        names = (numbered(name, index) for index in itertools.count())
        return [entries[each] for each in itertools.takewhile(entries.__contains__, names)]

    checkpoint = {"state_dict": entries["model"], "global_step": found.manifest.step, **checkpoint}
    if found.manifest.complete:
        checkpoint |= {
            "optimizer_states": [*map(_by_position, series("optimizer"))],
            "lr_schedulers": series("scheduler"),
        }
        for scheduler in checkpoint["lr_schedulers"]:
            scheduler.pop("optimizer", None)
    with written_whole(local_destination(destination)) as path:
        torch.save(checkpoint, path)


def _by_position(state: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for group in state["param_groups"] for name in group["params"]]
    position = {name: index for index, name in enumerate(names)}
    return {
        **state,
        "state": {position[name]: values for name, values in state["state"].items() if values},
        "param_groups": [{**g, "params": [position[name] for name in g["params"]]} for g in state["param_groups"]],
    }


def _is_plain(value: object) -> bool:
    try:
        capture({"value": value})
    except UnsupportedError:
        return False
    return not live.holds_state(value)
