"""`KeepCheckpoint`, the Lightning callback that saves and resumes through a `Session`."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from fsspec import url_to_fs

from torchkeep.catalog.listing import CheckpointInfo, Listing, StoredCheckpoint
from torchkeep.catalog.retention import Best, Last, Rule, as_rules, best_rules, whole_number
from torchkeep.checkpoint.opening import open_checkpoint
from torchkeep.errors import DamagedError, UnsupportedError, UsageError
from torchkeep.lightning import ckpt_dict, lightning_private, stock_callbacks
from torchkeep.lightning.fit_call import FitCall, ResumeSource
from torchkeep.lightning.packages import INSTALLED, Checkpoint, is_lightnings
from torchkeep.lightning.run_view import Candidate, view_of
from torchkeep.names import refuse_unknown_options
from torchkeep.patching import replaced
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store
from torchkeep.training.policy import FrameworkLoop
from torchkeep.training.settings import Settings, checked_every, checked_settings


class KeepCheckpoint(Checkpoint):
    """Replaces `ModelCheckpoint`. Start or resume with `trainer.fit(model, ckpt_path="last")`.

    Args:
        keep: Retention rules. `Best` follows what is logged, after each validation and each epoch.
        every: The number of optimizer steps, or the time, between saves.
        every_n_epochs: Without `every`, how many epochs lie between saves.
        options: For `Checkpointer`: `spare`, `mirror`, `signals`, `config` and so on.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> saver = KeepCheckpoint("run", keep=[tk.Last(2)], every=2)
        >>> trainer = Trainer(max_steps=6, callbacks=[saver], enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(BoringModel(), ckpt_path="last")
        >>> [checkpoint.step for checkpoint in tk.checkpoints("run")]
        [4, 6]
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: Rule | Iterable[Rule] | None = None,
        every: int | timedelta | None = None,
        every_n_epochs: int = 1,
        **options: Any,
    ) -> None:
        refuse_unknown_options("KeepCheckpoint", options, checked_settings)
        store = store_at(directory, options.get("storage_options"))
        self.dirpath = str(store.location())
        # A local path is made absolute now. A URL is kept as it was typed, since `dirpath` leaves out its password.
        self._directory = store.local_path or directory
        self._rules = as_rules(keep)
        if self._rules:
            self._rules = tuple(map(_with_hparams, self._rules))
        self._options = {"keep": self._rules, "every": checked_every(every), **options}
        self._loop = FrameworkLoop(whole_number("every_n_epochs", every_n_epochs, least=1))
        self._last_resume_path: str | None = None
        self._path_with_replicas: str | None = self.dirpath
        """An empty disk does not show that the run is new, so this is `None` only once all machines have been asked."""
        self._fit: FitCall | None = None
        self._patches: ExitStack | None = None

    def resume_path(self) -> str | None:
        """What to pass as `ckpt_path`: the newest checkpoint, else Lightning's own furthest one there, else `None`.

        With `replicas=` it is the run's directory, since this machine's may be empty. A new run starts from that too.

        Example:
            >>> KeepCheckpoint("a-new-run").resume_path() is None
            True
        """
        if self._options.get("replicas") is not None:
            return self._path_with_replicas
        listing = self._listing(with_mirror=True)
        if not listing.has_checkpoints:
            return _furthest_ckpt_file(self._settings().directory)
        candidates = listing.candidates("last")
        # If all are damaged, the resume is to say so, and not to start afresh.
        self._last_resume_path = str(candidates[0].path) if candidates else self.dirpath
        return self._last_resume_path

    @property
    def best_model_path(self) -> str:
        """By the first `Best` rule; with none, the newest. Empty while there is no checkpoint."""
        best = self._find("best" if self._best_rule else "last")
        return str(best.path) if best else ""

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Lightning's launchers hand back what their children found, which the directory knows anyway."""

    @property
    def best_model_score(self) -> torch.Tensor | None:
        rule = self._best_rule
        if rule is None:
            return None
        best = self._find("best")
        return torch.tensor(best.metrics[rule.metric]) if best else None

    @property
    def last_model_path(self) -> str:
        last = self._find("last")
        return str(last.path) if last else ""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _check_trainer(trainer)
        self._patches = patches = ExitStack()
        adapters, strategy = stock_callbacks.adapt(trainer, patches), trainer.strategy
        if stage == "fit" and self._options.get("replicas") is not None:
            self._ask_the_machines(trainer, patches)
        if stage == "fit" and not trainer.fast_dev_run:
            self._fit = FitCall(trainer, self._directory, self._options, self._loop, adapters, patches)
        # Such a callback cannot follow a resume back to an earlier checkpoint, so damage has to be found beforehand.
        verify = self._fit is not None and any(adapter.shapes_the_state for adapter in adapters.values())
        load = partial(self._load_checkpoint, trainer, verify, strategy.load_checkpoint)
        patches.enter_context(replaced(strategy, "load_checkpoint", load))
        load_weights = partial(_load_unless_ours, strategy.load_model_state_dict)
        patches.enter_context(replaced(strategy, "load_model_state_dict", load_weights))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._undo_setup(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._undo_setup(exception)

    def _undo_setup(self, error: BaseException | None) -> None:
        """This also closes the session, which has to know of an error that is on its way out."""
        patches, self._patches, self._fit = self._patches, None, None
        if patches is None:
            return
        if error is None:
            patches.close()
        else:
            patches.__exit__(type(error), error, error.__traceback__)

    @ckpt_dict.advice_for_lightning()
    def _load_checkpoint(
        self,
        trainer: Any,
        verify: bool,
        stock_load: Callable[..., Any],
        path: PathLike,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Stands in for the strategy's `load_checkpoint`. Lightning gets its own part, and torchkeep loads the rest."""
        store = store_at(path, self._options.get("storage_options"))
        means_newest = str(path) in (self._last_resume_path, self.dirpath)

        def read(checkpoint: StoredCheckpoint, is_the_last: bool) -> tuple[StoredCheckpoint, dict[str, Any]]:
            if verify and not is_the_last:
                checkpoint.verify()
            return checkpoint, ckpt_dict.without_tensors(checkpoint, trainer.global_rank)

        with view_of(self._settings()) as run:
            candidates = run.newest_first() if means_newest else run.at(store)
            if candidates:
                candidate, (checkpoint, contents), damage = _first_readable(candidates, read)
                if self._fit is not None:  # it resumes later, once the optimizers exist
                    which = "last" if means_newest else checkpoint.info()
                    self._fit.will_resume(contents, ResumeSource(which, checkpoint, damage))
                else:
                    module = trainer.lightning_module
                    candidate(partial(ckpt_dict.load_model, module, contents=contents, strict=module.strict_loading))
                return ckpt_dict.for_lightning(contents, trainer)

        contents = stock_load(path, *args, **kwargs)
        if self._fit is not None:
            self._fit.will_resume(contents, None)
        return contents

    def _ask_the_machines(self, trainer: Any, patches: ExitStack) -> None:
        """With `replicas=`, find out what `resume_path` could not know before the ranks were connected."""
        settings = self._settings()
        with view_of(settings) as run:
            has_checkpoints = run.has_checkpoints()
        path: str | None = self.dirpath
        if not has_checkpoints:
            path = trainer.strategy.broadcast(_furthest_ckpt_file(settings.directory))
        patches.enter_context(replaced(self, "_path_with_replicas", path))
        lightning_private.replace_ckpt_path(trainer, self.dirpath, path, patches)

    @property
    def _best_rule(self) -> Best | None:
        return next(iter(best_rules(self._rules)), None)

    def _settings(self) -> Settings:
        return checked_settings(self._directory, **self._options)

    def _listing(self, *, with_mirror: bool) -> Listing:
        locations = self._settings().locations()
        locations.look()
        if with_mirror:
            locations.look_at_mirror()
        return locations.listing_with_mirror

    def _find(self, which: str) -> CheckpointInfo | None:
        if self._fit is not None:
            self._fit.wait()
        listing = self._listing(with_mirror=False)
        sound = (checkpoint for checkpoint in listing.candidates(which, self._rules) if checkpoint.is_whole_or_part())
        return next((checkpoint.info(reports=listing.reports) for checkpoint in sound), None)


def _load_unless_ours(stock_load: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    if ckpt_dict.ADAPTED not in checkpoint:
        stock_load(checkpoint, *args, **kwargs)


def _find_last(trainer: Any, lightnings_answer: Callable[[], Any]) -> Any:
    """What `ckpt_path="last"` means. A trainer without a `KeepCheckpoint` is left to Lightning."""
    keeper = next((callback for callback in trainer.callbacks if isinstance(callback, KeepCheckpoint)), None)
    if keeper is None:
        return lightnings_answer()
    path, is_fit = keeper.resume_path(), trainer.state.fn == "fit"
    if path is None and (not is_fit or len(trainer.checkpoint_callbacks) > 1):
        return lightnings_answer()
    for callback in trainer.callbacks:
        if any(base.__name__ == "SaveConfigCallback" and is_lightnings(base) for base in type(callback).__mro__):
            callback.setup = partial(_save_config_once, callback, is_resume=path is not None)
    return path


def _save_config_once(callback: Any, trainer: Any, pl_module: Any, stage: str, *, is_resume: bool) -> None:
    """Stands in for the `setup` of `LightningCLI`'s callback, which fails on the file that it wrote last time."""
    del callback.setup
    is_saved = False
    if callback.save_to_log_dir and not callback.overwrite:
        filesystem, path = url_to_fs(os.path.join(trainer.log_dir, callback.config_filename))
        if trainer.is_global_zero and filesystem.isfile(path):
            # A run that was killed before its first checkpoint is known by its config.
            is_saved = is_resume or filesystem.read_text(path) == callback.parser.dump(callback.config, skip_none=False)
        is_saved = trainer.strategy.broadcast(is_saved)
    with replaced(callback, "save_to_log_dir", callback.save_to_log_dir and not is_saved):
        callback.setup(trainer, pl_module, stage)


for _package in INSTALLED:
    lightning_private.intercept_last(_package, _find_last)


def _check_trainer(trainer: Any) -> None:
    classes = {base.__name__ for base in type(trainer.strategy).__mro__}
    is_known = bool(classes & {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"})
    if not is_known or any("XLA" in name for name in classes):
        raise UnsupportedError(
            f"KeepCheckpoint cannot save what {type(trainer.strategy).__name__} holds. Use DDP or, to shard the model, "
            "DeepSpeed or ModelParallelStrategy with fully_shard; or stay with ModelCheckpoint."
        )
    if len([callback for callback in trainer.callbacks if isinstance(callback, KeepCheckpoint)]) > 1:
        raise UsageError("A Trainer takes one KeepCheckpoint. Give that one all the rules, as in keep=[Last(1), ...].")


def _with_hparams(rule: Rule) -> Rule:
    """A checkpoint that is thinned keeps the hyperparameters too, which `load_from_checkpoint` needs."""
    if isinstance(rule, Last) or not rule.entries:
        return rule
    return replace(rule, entries=(*rule.entries, ckpt_dict.HPARAMS))


def _furthest_ckpt_file(directory: Store) -> str | None:
    """Of the files that `ModelCheckpoint` left in a directory, the one to resume from. DeepSpeed's are folders."""
    positions = {}
    for name in directory.names():
        if name.endswith(".ckpt") and (directory.is_file(name) or directory.is_file(f"{name}/latest")):
            tree = open_checkpoint(directory.at(name)).tree
            if isinstance(tree, dict) and ("optimizer_states" in tree or {"optimizer", "global_step"} <= tree.keys()):
                positions[str(directory.location(name))] = tree["global_step"], tree["epoch"]
    return max(positions, key=positions.__getitem__, default=None)


def _first_readable(candidates: list[Candidate], read: Callable[..., Any]) -> tuple[Candidate, Any, list[str]]:
    """The candidate, what `read` gave for it, and the damage before it. The resume is what warns of that damage."""
    damage: list[str] = []
    for candidate in candidates[:-1]:
        try:
            return candidate, candidate(partial(read, is_the_last=False)), damage
        except DamagedError as error:
            damage.append(str(error))
    return candidates[-1], candidates[-1](partial(read, is_the_last=True)), damage
