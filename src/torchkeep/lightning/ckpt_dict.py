"""Lightning's checkpoint dict as entries of a torchkeep checkpoint, and back."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint, store_of
from torchkeep.checkpoint.opening import newest_at
from torchkeep.checkpoint.reading import load_weights, read_entries
from torchkeep.errors import UnsupportedError, UsageError, advice_reworded
from torchkeep.lightning import lightning_private
from torchkeep.lightning.packages import package_of
from torchkeep.lightning.stock_callbacks import Adapter
from torchkeep.patching import replaced
from torchkeep.state import live
from torchkeep.state.capture import capture
from torchkeep.storage.atomic import written_whole
from torchkeep.storage.locate import PathLike, local_destination

Module = TypeVar("Module", bound=torch.nn.Module)

VERSION = "pytorch-lightning_version"
HPARAMS = "hparams"
ADAPTED = "torchkeep_callbacks"
"""The key of the adapters' states. It also marks a dict from `for_lightning`, whose weights torchkeep loads."""
_HPARAMS_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")

_LOAD_WHAT_FITS = "set strict_loading = False on the LightningModule"
# The advice that an error gives to the user of a `Checkpointer`, and what a user of Lightning does instead.
_ADVICE = {
    "For this one start, pass strict=False to restore what fits, or without=[...] to leave entries alone.": (
        f"Build the model and its optimizers as they were, or {_LOAD_WHAT_FITS} to restore what fits."
    ),
    "Pass strict=False to load what fits, or leave names out with skip=[...].": (
        f"Build the model as it was, or {_LOAD_WHAT_FITS} to load what fits."
    ),
    "or pass strict=False.": f"or {_LOAD_WHAT_FITS}.",
    'If it has the entries under other names, map them, as in parts={"model": "its_name"}.': (
        "Start a new run, and take the weights with torchkeep.load_weights()."
    ),
    "leave one of their entries out with without=[...]": "start a new run from torchkeep.load_weights()",
    "leave the entry out with without=[...] and choose": "start a new run and choose",
    "Count on from resume().step, or go back with resume(step).": (
        'Continue with ckpt_path="last" or, to go back to an earlier checkpoint, pass its path as ckpt_path.'
    ),
    "pass another to resume()": "pass another as ckpt_path",
    "take what one of them has with resume(step, strict=False)": "start a new run from torchkeep.load_weights()",
    "Call resume() with no source": 'Pass ckpt_path="last"',
    "Call resume() to continue": 'Pass ckpt_path="last" to continue',
    "Name it in `without=` to start the data afresh.": "Start a new run from torchkeep.load_weights().",
    "or give it state_dict and load_state_dict, or list its data with torchkeep.attributes().": (
        "or have the state_dict or on_save_checkpoint that gave it store tensors and plain values instead."
    ),
    'set it after resume(), or pass without=["scheduler"] for this one start.': (
        "start a new run from torchkeep.load_weights()."
    ),
    "call resume() with no source": 'pass ckpt_path="last"',
    "call resume(initial=": "call fit(..., ckpt_path=",
    "with resume(initial=": "with fit(..., ckpt_path=",
    "call resume(": "call fit(..., ckpt_path=",
    "Save after a batch at which the engine takes its step.": (
        "Make the number of batches in an epoch a multiple of accumulate_grad_batches, as limit_train_batches can."
    ),
    "Give its Checkpointer one": "Give its KeepCheckpoint one",
}


@contextmanager
def advice_for_lightning() -> Iterator[None]:
    """Reword the advice in errors and warnings, since `KeepCheckpoint` has no `resume` to pass arguments to."""
    with advice_reworded(_ADVICE):
        yield


def numbered(name: str, index: int) -> str:
    """The entry for one of several optimizers or schedulers: "optimizer", then "optimizer_1" and so on."""
    return f"{name}_{index}" if index else name


class TrainerState:
    """All that Lightning would save, but for what has an entry of its own."""

    def __init__(self, trainer: Any, adapters: Mapping[str, Adapter]) -> None:
        self._trainer, self._adapters = trainer, adapters
        self.loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        strategy, weights = self._trainer.strategy, self._trainer.lightning_module.state_dict()
        # The strategy's own methods would gather sharded weights and optimizer state.
        with (
            replaced(strategy, "lightning_module_state_dict", lambda: weights),
            replaced(strategy, "optimizer_state", lambda optimizer: {}),
        ):
            state = lightning_private.dump_checkpoint(self._trainer)
        if state.get("state_dict") is weights:  # otherwise a hook has put others there, such as an average
            del state["state_dict"]
        state[ADAPTED] = {key: adapter.state() for key, adapter in self._adapters.items()}
        left_out = (*_HPARAMS_KEYS, "hparams_type", "datamodule_hparams_type", "optimizer_states", "lr_schedulers")
        return {key: value for key, value in state.items() if key not in left_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


def hparams_of(trainer: Any) -> dict[str, Any]:
    """The hyperparameters, less those that only pickling could store, such as modules and functions."""
    module = trainer.lightning_module
    state = {VERSION: package_of(trainer).__version__, "hparams_name": lightning_private.hparams_name(module)}
    for key, owner in zip(_HPARAMS_KEYS, (module, trainer.datamodule), strict=True):
        if owner is not None and owner.hparams:
            state[key] = {name: value for name, value in owner.hparams.items() if _is_plain(value)}
    return state


def without_tensors(checkpoint: StoredCheckpoint, rank: int | None = None) -> dict[str, Any]:
    """The checkpoint as Lightning's dict, less the weights, optimizers and schedulers."""
    entries = read_entries(checkpoint, [HPARAMS, "trainer"], rank)
    return {**entries.get(HPARAMS, {}), **entries.get("trainer", {})}


def for_lightning(contents: dict[str, Any], trainer: Any) -> dict[str, Any]:
    """`without_tensors`, filled out to what Lightning expects. Hooks look for weights, so they see the live ones."""
    filler = {VERSION: package_of(trainer).__version__, "optimizer_states": [], "lr_schedulers": [], ADAPTED: {}}
    return {**filler, "state_dict": trainer.lightning_module.state_dict(), **contents}


@advice_for_lightning()
def load_model(module: torch.nn.Module, checkpoint: StoredCheckpoint, contents: dict[str, Any], strict: bool) -> None:
    """Load the weights that Lightning would: any that a hook put in `contents`, such as an average, or the model's."""
    if contents.get("state_dict"):
        load_weights(module, contents["state_dict"], strict=strict)
    else:
        load_weights(module, checkpoint.info(), part="model", strict=strict)


def load_from_checkpoint(kind: type[Module], source: PathLike | CheckpointInfo, /, **overrides: Any) -> Module:
    """As `kind.load_from_checkpoint`, for a checkpoint of `KeepCheckpoint`, or its run for the newest.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from torchkeep.lightning import KeepCheckpoint
        >>> saver, trained = KeepCheckpoint("run"), BoringModel()
        >>> Trainer(max_steps=2, callbacks=[saver], enable_progress_bar=False, enable_model_summary=False).fit(trained)
        >>> torch.equal(load_from_checkpoint(BoringModel, "run").layer.weight, trained.layer.weight)
        True
    """
    checkpoint = newest_at(store_of(source))
    contents = without_tensors(checkpoint)
    # Lightning's own code builds the module and calls its hooks; the weights are given to it once it exists.
    without_weights = {**contents, "state_dict": {}, "hyper_parameters": {**contents.get("hyper_parameters", {})}}
    strict = overrides.pop("strict", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Found keys that are in the model")
        module = lightning_private.build_module(kind, without_weights, overrides)
    load_model(module, checkpoint, contents, module.strict_loading if strict is None else strict)
    return module


def export(source: PathLike | CheckpointInfo, destination: PathLike) -> None:
    """Write an ordinary `.ckpt`, which Lightning can load and resume from without torchkeep.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from torchkeep.lightning import KeepCheckpoint
        >>> saver = KeepCheckpoint("run")
        >>> trainer = Trainer(max_steps=2, callbacks=[saver], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(BoringModel())
        >>> export("run", "model.ckpt")
        >>> model = BoringModel.load_from_checkpoint("model.ckpt")
    """
    checkpoint = newest_at(store_of(source))
    manifest, contents = checkpoint.manifest, without_tensors(checkpoint)
    if VERSION not in contents or "model" not in manifest.entries:
        raise UsageError(
            f"{checkpoint.path} is no model saved by KeepCheckpoint. For weights alone, use torchkeep.convert."
        )
    names = [name for name in manifest.entries if name.startswith(("model", "optimizer", "scheduler"))]
    entries = read_entries(checkpoint, names)
    contents = {"state_dict": entries["model"], "global_step": manifest.step, **contents}
    contents.pop(ADAPTED, None)
    if manifest.complete:
        contents["optimizer_states"] = [_by_position(state) for state in _numbered_entries(entries, "optimizer")]
        contents["lr_schedulers"] = _numbered_entries(entries, "scheduler")
        for scheduler in contents["lr_schedulers"]:
            scheduler.pop("optimizer", None)
    with written_whole(local_destination(destination)) as draft:
        torch.save(contents, draft)


def _numbered_entries(entries: Mapping[str, Any], name: str) -> list[Any]:
    values: list[Any] = []
    while numbered(name, len(values)) in entries:
        values.append(entries[numbered(name, len(values))])
    return values


def _by_position(state: Mapping[str, Any]) -> dict[str, Any]:
    """An optimizer's state as torch writes it, with positions in place of the parameters' names."""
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
