"""The callbacks that Lightning ships, and what each needs beyond its own `state_dict` to resume exactly.

`ADAPTERS` lists them all. A subclass of the user's gets the adapter of its nearest base class in that table.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from torchkeep.errors import warn_inexact
from torchkeep.lightning import lightning_private as private
from torchkeep.lightning.packages import is_lightnings, package_of
from torchkeep.patching import replaced
from torchkeep.state.selections import attributes

log = logging.getLogger("torchkeep")

SavedState = Mapping[str, Any]
"""What `Adapter.state` gave. It is empty for a `.ckpt` file, and for a checkpoint of an earlier release."""

BATCH_NORMS = "batch_norms"


class Adapter:
    """Completes one callback's saving and resuming. This base class is for those that need nothing."""

    shapes_the_state = False
    """Whether the model's names, the optimizer's groups or the schedulers depend on which checkpoint is resumed."""

    def __init__(self, callback: Any, trainer: Any) -> None:
        self.callback, self.trainer, self.module = callback, trainer, trainer.lightning_module
        self.name = type(callback).__name__

    def set_up(self, patches: ExitStack) -> None:
        """Called before Lightning reads any checkpoint, in `test` and the other stages too."""

    def entries(self) -> dict[str, Any]:
        """Live objects to add to the session's state."""
        return {}

    def after_epoch(self) -> None:
        """Called when an epoch is over, before any save."""

    def state(self) -> dict[str, Any]:
        """What the callback's own `state_dict` leaves out."""
        return {}

    def before_resume(self, saved: SavedState) -> None:
        """Called when Lightning has restored its part, and the weights and optimizers are still to come."""

    def after_resume(self, saved: SavedState) -> None:
        """Called when everything is loaded."""

    def before_first_epoch(self, saved: SavedState) -> None:
        """Called after `on_train_start` in a resumed run, even if that goes on in the middle of an epoch."""

    def finish(self, mid_epoch: bool) -> None:
        """Called for a resumed run with nothing left to train, for which Lightning skips `on_train_end`."""


class AccumulationAdapter(Adapter):
    """`GradientAccumulationScheduler` acts only when an epoch starts."""

    def before_first_epoch(self, saved: SavedState) -> None:
        self.trainer.accumulate_grad_batches = self.callback.get_accumulate_grad_batches(self.trainer.current_epoch)


class EarlyStoppingAdapter(Adapter):
    """`EarlyStopping` remembers why it stopped a run, but does not stop it again."""

    def state(self) -> dict[str, Any]:
        return {"should_stop": bool(self.trainer.should_stop)}  # a second `fit` clears this, and not the reason

    def after_resume(self, saved: SavedState) -> None:
        has_stopped = self.callback.stopping_reason.name != "NOT_STOPPED" and saved.get("should_stop", True)
        if self.trainer.strategy.reduce_boolean_decision(has_stopped, all=False):
            self.trainer.should_stop = True
            if self.trainer.is_global_zero:
                log.info("%s has ended this run. To train it further, leave that callback out.", self.name)


class FinetuningAdapter(Adapter):
    """`BaseFinetuning` rebuilds the optimizer's groups, but leaves frozen all that it froze at the start."""

    shapes_the_state = True

    def entries(self) -> dict[str, Any]:
        layers = {name: layer for name, layer in self.module.named_modules() if hasattr(layer, "track_running_stats")}
        if not layers:
            return {}
        return {BATCH_NORMS: {name: attributes(layer, "track_running_stats") for name, layer in layers.items()}}

    def state(self) -> dict[str, Any]:
        return {"frozen": [name for name, parameter in self.module.named_parameters() if not parameter.requires_grad]}

    def before_resume(self, saved: SavedState) -> None:
        if saved:
            frozen = set(saved["frozen"])
            for name, parameter in self.module.named_parameters():
                parameter.requires_grad_(name not in frozen)
            return
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        if not all(parameter.requires_grad for group in groups for parameter in group["params"]):
            warn_inexact(
                f"{self.trainer.ckpt_path} does not say what {self.name} had unfrozen, and some of the optimizer's "
                "parameters are frozen now. Unfreeze them in the module's on_fit_start, with make_trainable."
            )


class FinderAdapter(Adapter):
    """A finder's search at the start of `fit` would undo a resume, so what it found the first time is used again."""

    search_method: str

    def __init__(self, callback: Any, trainer: Any) -> None:
        super().__init__(callback, trainer)
        self.is_searching = False
        self.resuming_from: SavedState | None = None
        """Set from when Lightning reads a checkpoint until training starts."""

    def set_up(self, patches: ExitStack) -> None:
        search = partial(self._search, getattr(self.callback, self.search_method))
        patches.enter_context(replaced(self.callback, self.search_method, search))

    def before_resume(self, saved: SavedState) -> None:
        self.resuming_from = None
        if saved:
            self.put_back(saved)

    def put_back(self, saved: SavedState) -> None:
        """Leave the callback and the module as the search left them."""
        raise NotImplementedError

    def _search(self, search: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.resuming_from is None:
            with replaced(self, "is_searching", True):
                search(*args, **kwargs)
        elif self.resuming_from:
            self.put_back(self.resuming_from)

    def _get(self, name: str) -> Any:
        return package_of(self.trainer).utilities.parsing.lightning_getattr(self.module, name)

    def _set(self, name: str, value: Any) -> None:
        package_of(self.trainer).utilities.parsing.lightning_setattr(self.module, name, value)


class LearningRateFinderAdapter(FinderAdapter):
    search_method = "lr_find"

    def state(self) -> dict[str, Any]:
        if self.callback.optimal_lr is None:
            return {}
        names = private.learning_rate_attributes(self.callback, self.module)
        return {"results": self.callback.optimal_lr.results, "attributes": {name: self._get(name) for name in names}}

    def put_back(self, saved: SavedState) -> None:
        self.callback.optimal_lr = private.finished_search(self.callback, saved["results"])
        for name, value in saved["attributes"].items():
            self._set(name, value)


class BatchSizeFinderAdapter(FinderAdapter):
    search_method = "scale_batch_size"

    def state(self) -> dict[str, Any]:
        in_use = self._get(private.batch_size_attribute(self.callback))
        return {"found": self.callback.optimal_batch_size, "in_use": in_use}

    def before_resume(self, saved: SavedState) -> None:
        super().before_resume(saved)
        if not saved:
            name = private.batch_size_attribute(self.callback)
            warn_inexact(
                f"{self.trainer.ckpt_path} does not hold the batch size that {self.name} found, so the run goes on "
                f"with {name}={self._get(name)}. Set that to the size that it was trained with."
            )

    def put_back(self, saved: SavedState) -> None:
        self.callback.optimal_batch_size = saved["found"]
        self._set(private.batch_size_attribute(self.callback), saved["in_use"])


class WeightAveragingAdapter(Adapter):
    """`WeightAveraging` saves all that it needs, and puts the average into the model when training ends."""

    def finish(self, mid_epoch: bool) -> None:
        if mid_epoch:
            self.callback.on_train_epoch_end(self.trainer, self.module)
        self.callback.on_train_end(self.trainer, self.module)


class SwaAdapter(Adapter):
    """`StochasticWeightAveraging` takes up its own scheduler only when an epoch of averaging starts.

    For a model with batch norms it adds one more epoch, which has no backward pass but ends with an optimizer step.
    That step applies the gradients that the epoch before it left.
    """

    shapes_the_state = True

    def after_epoch(self) -> None:
        self.callback.reset_momenta()  # it would, at the end of training; no save falls inside the added epoch

    def state(self) -> dict[str, Any]:
        if not self.trainer.max_epochs > self.trainer.current_epoch > self.callback.swa_end:
            return {}
        return {"gradients": {name: parameter.grad for name, parameter in self.module.named_parameters()}}

    def after_resume(self, saved: SavedState) -> None:
        private.restart_swa(self.callback, self.trainer)

    def before_first_epoch(self, saved: SavedState) -> None:
        for name, gradient in saved.get("gradients", {}).items():
            if gradient is not None:
                parameter = self.module.get_parameter(name)
                parameter.grad = gradient.to(parameter.device, copy=True)

    def finish(self, mid_epoch: bool) -> None:
        last_epoch = self.trainer.current_epoch if mid_epoch else self.trainer.current_epoch - 1
        if last_epoch == self.callback.swa_end or self.trainer.max_epochs == -1:
            self.callback.transfer_weights(private.swa_average(self.callback), self.module)


class PruningAdapter(Adapter):
    """`ModelPruning` saves nothing: neither which parameters have masks, nor the values that it resets them to."""

    shapes_the_state = True

    def state(self) -> dict[str, Any]:
        pruned: dict[str, torch.Tensor | None] = {}
        is_finished = private.is_finished(self.trainer)
        for path, (layer, name) in self._targets().items():
            if hasattr(layer, f"{name}_mask"):
                # Pruning ranks the masked values of the last forward pass, and a finished run makes no other.
                pruned[path] = getattr(layer, name).detach() if is_finished else None
        originals: dict[str, torch.Tensor | None] = {}
        for path, (original, parameter) in self._originals().items():
            # On a CPU, the first reset leaves the two in the same memory.
            originals[path] = None if original.data_ptr() == parameter.data_ptr() else original.detach()
        return {"pruned": pruned, "originals": originals}

    def before_resume(self, saved: SavedState) -> None:
        for path, (layer, name) in self._targets().items():
            if path in saved.get("pruned", ()) and not hasattr(layer, f"{name}_mask"):
                prune.identity(layer, name)

    def after_resume(self, saved: SavedState) -> None:
        if not saved:
            return
        for path, (layer, name) in self._targets().items():
            if path in saved["pruned"]:
                parameter, masked = getattr(layer, f"{name}_orig").detach(), saved["pruned"][path]
                if masked is None:
                    masked = parameter * getattr(layer, f"{name}_mask")
                setattr(layer, name, masked.to(parameter.device))
        for path, (original, parameter) in self._originals().items():
            if path in saved["originals"]:
                value = saved["originals"][path]
                original.data = parameter.data if value is None else value.to(original.device, copy=True)

    def finish(self, mid_epoch: bool) -> None:
        if mid_epoch:
            self.callback.on_train_epoch_end(self.trainer, self.module)
        self.callback.on_train_end(self.trainer, self.module)

    def _targets(self) -> dict[str, tuple[nn.Module, str]]:
        """Each parameter to prune by its path, as its layer and its name there."""
        paths = {layer: path for path, layer in self.module.named_modules()}
        return {f"{paths[layer]}.{name}": (layer, name) for layer, name in private.pruning_targets(self.callback)}

    def _originals(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Under the lottery ticket hypothesis: the value to which each parameter is reset, and the parameter."""
        pairs = {}
        for path, (layer, name) in self._targets().items():
            original = private.unpruned_copy(self.callback, layer)
            if original is not None:
                pairs[path] = getattr(original, name), getattr(layer, f"{name}_orig", getattr(layer, name))
        return pairs


class SpikeDetectionAdapter(Adapter):
    """`SpikeDetection` leaves its window of losses out of its state, and loads it into an attribute that it lacks."""

    def set_up(self, patches: ExitStack) -> None:
        patches.enter_context(replaced(self.callback, "running", self.callback.running_mean))

    def state(self) -> dict[str, Any]:
        return private.window_of(self.callback.running_mean)

    def after_resume(self, saved: SavedState) -> None:
        private.put_sums(self.callback.running_mean.to(self.trainer.strategy.root_device), saved)


class OnExceptionAdapter(Adapter):
    """`OnExceptionCheckpoint` writes an ordinary file, wherever in a step the exception came."""

    def before_resume(self, saved: SavedState) -> None:
        if str(self.trainer.ckpt_path) == self.callback.ckpt_path:
            warn_inexact(
                f"{self.trainer.ckpt_path} was written by {self.name}, without the random state or the place in the "
                "data, so the resume is not exact. To start afresh instead, delete that file."
            )


ADAPTERS: dict[str, type[Adapter]] = {
    "BackboneFinetuning": FinetuningAdapter,
    "BaseFinetuning": FinetuningAdapter,
    "BasePredictionWriter": Adapter,
    "BatchSizeFinder": BatchSizeFinderAdapter,
    "Callback": Adapter,
    "Checkpoint": Adapter,
    "DeviceStatsMonitor": Adapter,
    "EMAWeightAveraging": WeightAveragingAdapter,
    "EarlyStopping": EarlyStoppingAdapter,
    "GradientAccumulationScheduler": AccumulationAdapter,
    "LambdaCallback": Adapter,
    "LearningRateFinder": LearningRateFinderAdapter,
    "LearningRateMonitor": Adapter,
    "ModelCheckpoint": Adapter,
    "ModelPruning": PruningAdapter,
    "ModelSummary": Adapter,
    "OnExceptionCheckpoint": OnExceptionAdapter,
    "ProgressBar": Adapter,
    "RichModelSummary": Adapter,
    "RichProgressBar": Adapter,
    "SaveConfigCallback": Adapter,
    "ServableModuleValidator": Adapter,
    "SpikeDetection": SpikeDetectionAdapter,
    "StochasticWeightAveraging": SwaAdapter,
    "TQDMProgressBar": Adapter,
    "ThroughputMonitor": Adapter,
    "Timer": Adapter,
    "WeightAveraging": WeightAveragingAdapter,
}


def adapt(trainer: Any, patches: ExitStack) -> dict[str, Adapter]:
    """Set up an adapter for each of the trainer's callbacks that needs one. The keys are stored in checkpoints."""
    adapters: dict[str, Adapter] = {}
    for callback in trainer.callbacks:
        shipped = [base.__name__ for base in type(callback).__mro__ if is_lightnings(base)]
        if shipped and shipped[0] not in ADAPTERS:
            warn_inexact(
                f"This release of torchkeep does not know Lightning's {shipped[0]}. A resume restores its state_dict, "
                "and may be inexact if it keeps anything else. Upgrade torchkeep, or leave that callback out."
            )
        kind = next((ADAPTERS[name] for name in shipped if name in ADAPTERS), Adapter)
        if kind is not Adapter:
            key = callback.state_key
            while key in adapters:  # Lightning allows two of a kind if they have no state of their own
                key += "+"
            adapters[key] = kind(callback, trainer)
            adapters[key].set_up(patches)
    return adapters
