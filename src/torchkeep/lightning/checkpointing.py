"""A `Checkpointer` as a Lightning callback."""

import inspect
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch

from torchkeep.catalog.history import History
from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint, search_at
from torchkeep.catalog.retention import Best, Last, Rule, as_rules, whole_number
from torchkeep.checkpoint.opening import is_ours, newest_at, open_source
from torchkeep.checkpoint.pretrained import load_weights
from torchkeep.errors import DamagedError, UnsupportedError, UsageError
from torchkeep.lightning import files
from torchkeep.lightning.fitting import Fit, for_lightning
from torchkeep.lightning.loops import replaced
from torchkeep.lightning.packages import Checkpoint
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.training import trial
from torchkeep.training.cadence import Cadence
from torchkeep.training.checkpointer import Checkpointer


class KeepCheckpoint(Checkpoint):
    """Replaces `ModelCheckpoint`. Start or resume with `trainer.fit(model, ckpt_path=callback.resume_path())`.

    Args:
        keep: Retention rules. `Best` follows what is logged, after each validation and each epoch.
        every: The number of optimizer steps, or the time, between saves.
        every_n_epochs: Without `every`, how many epochs lie between saves.
        options: For `Checkpointer`: `spare`, `mirror`, `signals`, `config` and so on.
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
        if unknown := options.keys() - {*inspect.signature(Checkpointer).parameters} | {"state"} & options.keys():
            raise UsageError(f"KeepCheckpoint has no option {', '.join(sorted(unknown))}. Rules go in keep=[...].")
        Cadence(every)
        local = store_at(directory, options.get("storage_options")).location()
        self._directory = local if isinstance(local, os.PathLike) else directory
        self.dirpath = str(local)
        rules = as_rules(keep)
        self._rules = rules and tuple(map(_with_hparams, rules))
        if os.environ.get(trial.VARIABLE):  # `torchkeep check` must not find the real run through these
            options |= {"spare": None, "mirror": None}
        self._every, self._options = every, options
        self._every_n_epochs = whole_number("every_n_epochs", every_n_epochs, least=1)
        self._newest: str | None = None
        self._run: Fit | None = None
        self._patches: ExitStack | None = None

    def resume_path(self) -> str | None:
        """What to pass as `ckpt_path`: the newest checkpoint, else Lightning's own furthest one there, else `None`."""
        history = self._history(mirror=True)
        listing = history.with_mirror
        if listing.committed or listing.unreadable:
            self._newest = next((str(found.path) for found in listing.candidates(None)), self.dirpath)
            return self._newest
        reached = {}
        for name in history.store.names():
            if name.endswith(".ckpt") and history.store.is_file(name):
                tree = open_source(history.store.at(name), None).tree  # type: ignore[arg-type]
                if isinstance(tree, dict) and "optimizer_states" in tree:
                    reached[str(history.store.location(name))] = tree["global_step"], tree["epoch"]
        return max(reached, key=reached.__getitem__, default=None)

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
        best = self._find("best") if (rule := self._best_rule) else None
        return torch.tensor(best.metrics[rule.metric]) if best and rule else None

    @property
    def last_model_path(self) -> str:
        last = self._find("last")
        return str(last.path) if last else ""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _check_trainer(trainer)
        self._patches = patches = ExitStack()
        strategy, load = trainer.strategy, trainer.strategy.load_checkpoint
        if stage == "fit" and not trainer.fast_dev_run:
            self._run = Fit(self, trainer, patches)

        def load_checkpoint(path: PathLike, *args: Any, **kwargs: Any) -> Any:
            is_newest = str(path) in (self._newest, self.dirpath)
            store = store_at(path, self._options.get("storage_options"))
            if not is_newest and not is_ours(store):
                return load(path, *args, **kwargs)
            candidates = self._history(mirror=True).with_mirror.candidates(None) if is_newest else search_at(store)[0]
            found, checkpoint = _first_readable(candidates or [newest_at(store)], trainer.global_rank)
            if self._run is not None:
                self._run.source = ("last" if is_newest else found.info()), str(found.path)
            else:
                weights = checkpoint.get("state_dict")
                part = None if weights else "model"
                load_weights(pl_module, weights or found.info(), part=part, strict=pl_module.strict_loading)
            patches.enter_context(replaced(strategy, "load_model_state_dict", lambda *args, **kwargs: None))
            return for_lightning(checkpoint, trainer)

        patches.enter_context(replaced(strategy, "load_checkpoint", load_checkpoint))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None) -> None:
        patches, self._patches, self._run = self._patches, None, None
        if patches is not None:
            patches.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    @property
    def _best_rule(self) -> Best | None:
        return next((rule for rule in self._rules or () if isinstance(rule, Best)), None)

    def _history(self, *, mirror: bool) -> History:
        options = self._options.get("storage_options")
        places = [self._options.get("spare"), self._options.get("mirror") if mirror else None]
        others = [None if place is None else store_at(place, options) for place in places]
        history = History(store_at(self._directory, options), self._rules, *others)
        history.look()
        history.look_at_mirror()
        return history

    def _find(self, which: str) -> CheckpointInfo | None:
        if self._run is not None and self._run.checkpointer is not None:
            self._run.checkpointer.wait()
        candidates = self._history(mirror=False).listing.candidates(which, self._rules)
        return next((found.info() for found in candidates if found.has_its_files()), None)


def _check_trainer(trainer: Any) -> None:
    kinds = {base.__name__ for base in type(trainer.strategy).__mro__}
    if not kinds & {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"} or any(
        "DeepSpeed" in kind or "XLA" in kind for kind in kinds
    ):
        raise UnsupportedError(
            f"KeepCheckpoint cannot save what {type(trainer.strategy).__name__} holds. Use DDP or, to shard the model, "
            "ModelParallelStrategy with fully_shard; or stay with ModelCheckpoint."
        )
    if sum(isinstance(callback, KeepCheckpoint) for callback in trainer.callbacks) > 1:
        raise UsageError("A Trainer takes one KeepCheckpoint. Give that one all the rules, as in keep=[Last(1), ...].")


def _with_hparams(rule: Rule) -> Rule:
    return rule if isinstance(rule, Last) or not rule.entries else replace(rule, entries=(*rule.entries, files.HPARAMS))


def _first_readable(candidates: list[StoredCheckpoint], rank: int) -> tuple[StoredCheckpoint, dict[str, Any]]:
    """The resume itself warns of the damage."""
    for found in candidates[:-1]:
        with suppress(DamagedError):
            return found, files.without_tensors(found, rank)
    return candidates[-1], files.without_tensors(candidates[-1], rank)
