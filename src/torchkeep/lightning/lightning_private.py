"""Everything that leans on Lightning's private parts. It is tested with Lightning 2.6.

Most of it is about stopping and continuing Lightning's loops exactly. Its hooks come before a batch or an epoch is
quite over, and its own restart guesses at the rest. So saves happen at two boundaries that have no hook, and a resumed
loop is entered as if it had never stopped.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from torchkeep.errors import warn_inexact
from torchkeep.lightning.packages import package_of
from torchkeep.loader.resumable import one_epoch, resumable
from torchkeep.patching import replaced, wrapped
from torchkeep.state import deepspeed_private
from torchkeep.state.randomness import GlobalGenerators


def replace_signal_setup(trainer: Any, instead: Callable[[], None], patches: ExitStack) -> Callable[[], None]:
    """Have the trainer call `instead` where it would install its signal handlers. Returns what installs them."""
    connector = trainer._signal_connector
    install = connector.register_signal_handlers
    patches.enter_context(replaced(connector, "register_signal_handlers", instead))
    return install


def intercept_last(package: ModuleType, find_last: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Have every trainer ask `find_last(trainer, lightnings_answer)` what `ckpt_path="last"` means.

    Lightning settles that before it calls any hook, and asks only its own callbacks. So the class has to be patched.
    """
    connector_class = package.trainer.connectors.checkpoint_connector._CheckpointConnector
    original = connector_class._parse_ckpt_path

    @wraps(original)
    def parse(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        def lightnings_answer() -> Any:
            return original(connector, state_fn, ckpt_path, *args, **kwargs)

        trainer = connector.trainer
        saves_on_exception = any(isinstance(c, package.callbacks.OnExceptionCheckpoint) for c in trainer.callbacks)
        if ckpt_path == "last" or (ckpt_path is None and state_fn == "fit" and saves_on_exception):
            return find_last(trainer, lightnings_answer)
        return lightnings_answer()

    connector_class._parse_ckpt_path = parse


def replace_ckpt_path(trainer: Any, given: str, meant: str | None, patches: ExitStack) -> None:
    """If the call under way has `given` as its `ckpt_path`, have it take `meant`. `None` makes it start afresh."""
    connector = trainer._checkpoint_connector

    def resume_start(original: Callable[..., None], path: Any = None, *args: Any, **kwargs: Any) -> None:
        original(meant if str(path) == given else path, *args, **kwargs)

    patches.enter_context(wrapped(connector, "resume_start", resume_start))


def is_finished(trainer: Any) -> bool:
    """Whether the fit has reached one of its limits, or has been told to stop and may."""
    return (
        0 <= trainer.max_steps <= trainer.global_step
        or 0 <= trainer.max_epochs <= trainer.current_epoch
        or (trainer.should_stop and trainer.fit_loop._can_stop_early)
    )


def cluster_environment(trainer: Any) -> Any:
    return trainer._accelerator_connector.cluster_environment


def hparams_name(module: Any) -> str | None:
    """The argument of the constructor that took all the hyperparameters at once, if one did."""
    return getattr(module, "_hparams_name", None)


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    """The dict that Lightning would save."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def restore_again(trainer: Any, contents: dict[str, Any]) -> None:
    """Have Lightning restore its own part from another checkpoint than the one that it has read."""
    connector = trainer._checkpoint_connector
    with replaced(connector, "_loaded_checkpoint", contents):
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_training_state()


def build_module(kind: type, contents: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    """The part of `load_from_checkpoint` that comes after reading the file."""
    return package_of(kind).core.saving._load_state(kind, contents, strict=False, **overrides)


def add_summary(writer: Any, summary: Any, step: int) -> None:
    """Write a ready-made record through the `SummaryWriter` of a `TensorBoardLogger`."""
    writer._get_file_writer().add_summary(summary, step)


def learning_rate_attributes(finder: Any, module: Any) -> list[str]:
    """The attribute that a `LearningRateFinder` sets, if it sets one."""
    if not finder._update_attr:
        return []
    return [_tuner_module(finder)._determine_lr_attr_name(module, finder._attr_name)]


def finished_search(finder: Any, results: Mapping[str, Any]) -> Any:
    """The `optimal_lr` of a `LearningRateFinder` whose search gave these results."""
    search = _tuner_module(finder)._LRFinder(finder._mode, finder._min_lr, finder._max_lr, finder._num_training_steps)
    search.results = dict(results)
    return search


def _tuner_module(finder: Any) -> Any:
    return import_module(f"{package_of(finder).__name__}.tuner.lr_finder")


def batch_size_attribute(finder: Any) -> str:
    return finder._batch_arg_name


def restart_swa(swa: Any, trainer: Any) -> None:
    """If a resumed `StochasticWeightAveraging` had begun, have it set itself up now, and do nothing more."""
    if swa._scheduler_state is None or swa._initialized:
        return
    with replaced(swa, "_max_epochs", -1), replaced(swa, "_latest_update_epoch", math.inf):
        package_of(swa).callbacks.StochasticWeightAveraging.on_train_epoch_start(swa, trainer, trainer.lightning_module)


def swa_average(swa: Any) -> Any:
    return swa._average_model


def pruning_targets(pruning: Any) -> list[tuple[Any, str]]:
    """The layers and the names of the parameters that a `ModelPruning` prunes."""
    return list(pruning._parameters_to_prune)


def unpruned_copy(pruning: Any, layer: Any) -> Any:
    """The copy that a `ModelPruning` took of a layer before training, or `None` if it takes none."""
    if pruning._original_layers is None:
        return None
    return pruning._original_layers[id(layer)]["data"]


class TrainingLoader:
    """A training loader. It starts at its first batch and not at `iter`, which Lightning calls before a resume."""

    def __init__(self, loader: Iterable[Any]) -> None:
        vars(self).update(_loader=resumable(loader), _batches=None)

    def __iter__(self) -> Iterator[Any]:
        self._end_epoch()
        batches: Generator[Any, None, None] = one_epoch(self._loader)
        vars(self)["_batches"] = batches
        return batches

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("state_dict", "load_state_dict"):  # or Lightning would keep it too
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader, name, value)

    def _end_epoch(self) -> None:
        if self._batches is not None:
            self._batches.close()


class Loops:
    """Watches a trainer's loops. It is also the entry of the state that holds their place in the data."""

    def __init__(self, trainer: Any, patches: ExitStack) -> None:
        self._trainer, self._patches = trainer, patches
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._mid_epoch = False
        self._loaded: Mapping[str, Any] | None = None
        process = trainer.strategy.process_dataloader

        def process_dataloader(loader: Any) -> Any:
            return TrainingLoader(process(loader)) if trainer.training else process(loader)

        self._patch(trainer.strategy, "process_dataloader", process_dataloader)

    def watch(self, after_batch: Callable[[bool], None], after_epoch: Callable[[], None]) -> None:
        """Call these wherever a save could be resumed exactly. `after_batch` learns whether a validation has run."""
        end_batch, end_epoch = self._epoch.on_advance_end, self._fit.on_advance_end
        has_validated = False

        def on_batch_end(fetcher: Any) -> None:
            nonlocal has_validated
            self._epoch.val_loop._has_run = False
            end_batch(fetcher)
            has_validated |= self._epoch.val_loop._has_run
            self._mid_epoch = not self._epoch._num_ready_batches_reached()
            if self._mid_epoch and not self._is_accumulating():
                validated, has_validated = has_validated, False
                after_batch(validated)

        def on_epoch_end() -> None:
            nonlocal has_validated
            end_epoch()
            # One that `max_steps` cut short was saved as unfinished, so that a longer run can go on with it.
            if not (self._mid_epoch and is_finished(self._trainer)):
                self._mid_epoch = has_validated = False
                for loader in self._training_loaders():
                    loader._end_epoch()
                after_epoch()

        self._patch(self._epoch, "on_advance_end", on_batch_end)
        self._patch(self._fit, "on_advance_end", on_epoch_end)

    def _is_accumulating(self) -> bool:
        """Lightning clears gradients when it starts, so a save has to wait for the optimizer's step."""
        model = self._trainer.strategy.model
        # DeepSpeed counts batches on across the ends of epochs, where Lightning begins again.
        if deepspeed_private.is_engine(model) and deepspeed_private.is_wrapper(model.optimizer):
            return deepspeed_private.is_accumulating(model) and not is_finished(self._trainer)
        return self._epoch._should_accumulate()

    @property
    def resumes_mid_epoch(self) -> bool:
        return bool(self._loaded and self._loaded["mid_epoch"])

    def state_dict(self) -> dict[str, Any]:
        if self._fit._data_fetcher is None:
            return {}
        will_reload = not self._mid_epoch and self._fit._should_reload_train_dl
        return {
            "mid_epoch": self._mid_epoch,
            "loaders": [] if will_reload else [loader._loader.state_dict() for loader in self._training_loaders()],
            "loaded_in": self._fit._last_train_dl_reload_epoch,
            # Lightning reads a batch ahead of a loader that has no length.
            "ahead": list(getattr(self._fit._data_fetcher, "batches", ())) if self._mid_epoch else [],
            "has_workers": [getattr(loader, "_iterator", None) is not None for loader in self._validation_loaders()],
            "metrics": dict(self._trainer.callback_metrics),
            # What the epoch's averages have gathered so far, which a scheduler or a `Best` rule may go by.
            "logged_sums": _sums_of({k: v for k, v in self._epoch._results.items() if v.is_tensor and v.meta.on_epoch}),
            "module_sums": _sums_of(self._metrics()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state

    def go_on(self, before_first_epoch: Callable[[], None]) -> None:
        """Call this after a resume. Whatever Lightning could still disturb is put in place when the epoch starts."""
        state, generators = self._loaded, GlobalGenerators().state_dict()
        if not state:
            return
        for loop in (self._fit, self._epoch, *vars(self._epoch).values()):
            if hasattr(loop, "on_iteration_done"):
                loop.on_iteration_done()  # it forgets that it is restarting
        self._patch(self._trainer, "_run_sanity_check", lambda: None)
        self._trainer._logger_connector._callback_metrics.update(state["metrics"])

        def start_epoch(original: Callable[[], None]) -> None:
            self._restore_loaders(state)
            GlobalGenerators().load_state_dict(generators)
            if state["mid_epoch"]:
                self._enter_mid_epoch(state["ahead"])
                self._restore_sums(state)
            before_first_epoch()
            original()

        self._once(self._fit, "on_advance_start", start_epoch)

    def _restore_loaders(self, state: Mapping[str, Any]) -> None:
        self._fit._last_train_dl_reload_epoch = state["loaded_in"]
        loaders = self._training_loaders()
        if len(state["loaders"]) not in (0, len(loaders)):
            warn_inexact(
                f"There were {len(state['loaders'])} training loaders and are {len(loaders)}, "
                "so the resume is not exact. For an exact one, have train_dataloader return the loaders that it did."
            )
        for loader, place in zip(loaders, state["loaders"], strict=False):
            loader._loader.load_state_dict(place)
        if any(state["has_workers"]):
            # Starting persistent workers draws a seed, which the saved run had drawn already.
            self._trainer.validating = True
            self._epoch.val_loop.setup_data()
            self._trainer.training = True
            for loader, had in zip(self._validation_loaders(), state["has_workers"], strict=False):
                if had:
                    iter(loader)

    def _enter_mid_epoch(self, ahead: list[Any]) -> None:
        trainer, package = self._trainer, package_of(self._trainer)
        self._fit._restart_stage = package.loops.fit_loop.RestartStage.RESTARTED_MID_EPOCH

        def start_fetching(original: Callable[[Any], None], fetcher: Any) -> None:
            with replaced(fetcher, "prefetch_batches", 0):
                iter(fetcher)
                original(fetcher)
            fetcher.batches = list(ahead)
            fetcher.fetched += len(ahead)
            if trainer.progress_bar_callback is not None:
                trainer.progress_bar_callback.on_train_epoch_start(trainer, trainer.lightning_module)

        self._once(self._epoch, "reset", lambda original: None)
        self._once(self._epoch, "on_run_start", start_fetching)

    def _restore_sums(self, state: Mapping[str, Any]) -> None:
        for name, metric in self._metrics().items():
            put_sums(metric, state["module_sums"].get(name, {}))
        results, epoch = self._epoch._results, self._trainer.current_epoch
        update, pending = results.update_metrics, dict(state["logged_sums"])

        # Lightning makes the metric behind a name only when that name is first logged.
        def update_metrics(key: str, *args: Any) -> None:
            if key in pending and self._trainer.current_epoch == epoch:
                put_sums(results[key], pending.pop(key))
            update(key, *args)

        self._patch(results, "update_metrics", update_metrics)

    def _metrics(self) -> dict[str, Metric]:
        return {name: m for name, m in self._trainer.lightning_module.named_modules() if isinstance(m, Metric)}

    def _training_loaders(self) -> list[TrainingLoader]:
        return [loader for loader in self._fit._combined_loader.flattened if isinstance(loader, TrainingLoader)]

    def _validation_loaders(self) -> list[Any]:
        return getattr(self._epoch.val_loop._combined_loader, "flattened", [])

    def _patch(self, owner: Any, name: str, value: Any) -> None:
        self._patches.enter_context(replaced(owner, name, value))

    def _once(self, owner: Any, name: str, first: Callable[..., None]) -> None:
        """Have the next call of a method go to `first`, which gets the original method as its first argument."""
        original, is_first_call = getattr(owner, name), True

        def method(*args: Any) -> Any:
            nonlocal is_first_call
            if not is_first_call:
                return original(*args)
            is_first_call = False
            return first(original, *args)

        self._patch(owner, name, method)


def _sums_of(metrics: Mapping[str, Metric]) -> dict[str, dict[str, Any]]:
    """The running sums of torchmetrics' metrics, which their `state_dict` leaves out."""
    return {
        name: {part: getattr(metric, part) for part in (*metric._defaults, "_update_count")}
        for name, metric in metrics.items()
        if metric._update_count
    }


def window_of(running: Any) -> dict[str, Any]:
    """The values in the window of torchmetrics' `Running`, for `put_sums`."""
    return {part: getattr(running, part) for part in (*running._defaults, "_update_count", "_num_vals_seen")}


def put_sums(metric: Metric, sums: Mapping[str, Any]) -> None:
    for part, value in apply_to_collection(dict(sums), Tensor, lambda tensor: tensor.to(metric.device)).items():
        setattr(metric, part, value)
