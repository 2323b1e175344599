"""One call of `Trainer.fit`: opening its session, resuming it, and offering it each place at which to save."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

from torch import nn

from torchkeep.catalog.listing import Source, StoredCheckpoint
from torchkeep.catalog.retention import Last, Rule
from torchkeep.errors import MismatchError, UsageError, warn, warn_inexact
from torchkeep.lightning import ckpt_dict, lightning_private
from torchkeep.lightning.lightning_private import Loops, is_finished
from torchkeep.lightning.packages import is_lightnings
from torchkeep.lightning.stock_callbacks import BATCH_NORMS, Adapter, FinderAdapter, SwaAdapter, WeightAveragingAdapter
from torchkeep.names import listed
from torchkeep.state.selections import per_rank
from torchkeep.storage.locate import PathLike
from torchkeep.tensors import fingerprints, raw, shards
from torchkeep.training.policy import FrameworkLoop
from torchkeep.training.session import Session
from torchkeep.training.settings import Settings, checked_settings
from torchkeep.training.signals import DEFAULT_SIGNALS, Signals

log = logging.getLogger("torchkeep")


class ResumeSource(NamedTuple):
    which: Source
    read_by_lightning: StoredCheckpoint
    """The checkpoint from which Lightning has already taken its own part."""
    damage: list[str]
    """What is wrong with the newer ones that were passed over."""


class FitCall:
    """`options` are those of `checked_settings`. Whatever is patched or opened is undone when `patches` closes."""

    def __init__(
        self,
        trainer: Any,
        directory: PathLike,
        options: Mapping[str, Any],
        loop: FrameworkLoop,
        adapters: Mapping[str, Adapter],
        patches: ExitStack,
    ) -> None:
        self._trainer, self._directory, self._options, self._loop = trainer, directory, options, loop
        self._adapters, self._patches = adapters, patches
        self._finders = {key: adapter for key, adapter in adapters.items() if isinstance(adapter, FinderAdapter)}
        self._loops = Loops(trainer, patches)
        self._session: Session | None = None
        self._metrics_seen: dict[str, Any] = {}
        self._restored_weights: dict[str, str] = {}
        self._source: ResumeSource | None = None
        self._adapted: Mapping[str, Any] | None = None
        """The adapters' saved states, if the fit resumes."""
        # That call comes last before training, when the optimizers exist. Lightning's own SIGTERM handler must not be
        # installed beside ours, since it talks on the training group.
        self._install_lightnings_handlers = lightning_private.replace_signal_setup(trainer, self._start, patches)

    def wait(self) -> None:
        if self._session is not None:
            self._session.wait()

    def will_resume(self, contents: Mapping[str, Any], source: ResumeSource | None) -> None:
        """Note the dict that Lightning has been given. `source` is `None` for a `.ckpt`, which it loads by itself."""
        if self._is_searching():  # a finder is putting back what it saved before its search
            return
        self._source = source
        self._adapted = adapted = contents.get(ckpt_dict.ADAPTED, {})
        for key, finder in self._finders.items():
            finder.resuming_from = adapted.get(key, {})

    def _is_searching(self) -> bool:
        return any(finder.is_searching for finder in self._finders.values())

    @ckpt_dict.advice_for_lightning()
    def _start(self) -> None:
        trainer = self._trainer
        if self._adapted is not None:
            for key, adapter in self._adapters.items():
                adapter.before_resume(self._adapted.get(key, {}))
        trainer_state, hparams = ckpt_dict.TrainerState(trainer, self._adapters), ckpt_dict.hparams_of(trainer)
        state = {"model": trainer.strategy.model}
        for index, optimizer in enumerate(trainer.optimizers):
            state[ckpt_dict.numbered("optimizer", index)] = optimizer
        for index, config in enumerate(trainer.lr_scheduler_configs):
            state[ckpt_dict.numbered("scheduler", index)] = config.scheduler
        state |= {"trainer": trainer_state, ckpt_dict.HPARAMS: hparams, "data": per_rank(self._loops)}
        for adapter in self._adapters.values():
            state |= adapter.entries()

        options = {"config": hparams.get("hyper_parameters"), **self._options, "signals": self._signals()}
        if options["keep"] and self._has(WeightAveragingAdapter):
            options["keep"] = [_with_average(rule) for rule in options["keep"]]
        settings = checked_settings(self._directory, **options)
        watched = _users_callbacks(trainer)
        self._session = session = self._patches.enter_context(Session(settings, state, self._loop, watched))
        if self._source is not None:
            self._resume(session, trainer_state, self._source, state)
        elif trainer.strategy.broadcast(trainer.is_global_zero and bool(settings.locations().look().committed)):
            self._refuse_unless_second_fit(settings)
            session.continue_without_loading()
        if self._adapted is not None:
            self._resume_callbacks(self._adapted)
            self._restored_weights = _sampled_weights(trainer.lightning_module)
        session.policy.count_from(trainer.global_step)
        self._loops.watch(lambda validated: self._after_batch(session, validated), lambda: self._after_epoch(session))

    def _has(self, kind: type[Adapter]) -> bool:
        return any(isinstance(adapter, kind) for adapter in self._adapters.values())

    def _left_alone(self, live: Collection[str], stored: Collection[str]) -> list[str]:
        """The entries that a resume passes over. A callback's may be on one side only, and that is no misfit."""
        optional = [BATCH_NORMS]
        if self._has(SwaAdapter) and "scheduler" not in live:  # it has removed the scheduler that its own replaces
            optional.append("scheduler")
        return [ckpt_dict.HPARAMS, *(name for name in optional if (name in live) != (name in stored))]

    def _refuse_unless_second_fit(self, settings: Settings) -> None:
        """A run that has checkpoints goes on without a resume only if this trainer is itself at the newest one."""
        candidates = settings.locations().look().candidates("last")
        newest_step = next((checkpoint.manifest.step for checkpoint in candidates if checkpoint.is_whole_or_part()), 0)
        if self._trainer.ckpt_path or not 0 < newest_step == self._trainer.global_step:
            raise UsageError(
                f"{settings.directory.location()} already holds checkpoints. Continue that run with "
                'fit(..., ckpt_path="last") or callback.resume_path(), or give this run a new directory.'
            )

    def _resume(
        self, session: Session, trainer_state: ckpt_dict.TrainerState, source: ResumeSource, live: Collection[str]
    ) -> None:
        trainer = self._trainer
        strict = trainer.lightning_module.strict_loading
        checkpoint = source.read_by_lightning
        without = self._left_alone(live, checkpoint.manifest.entries)
        try:
            resumed = session.resume(source.which, without=without, strict=strict)
        except MismatchError:
            if not source.damage:
                raise
            # Names are compared before hashes, and callbacks have shaped the state for the sound checkpoint.
            warn(f"{' '.join(source.damage)} Resuming from step {checkpoint.manifest.step}.")
            resumed = session.resume(checkpoint.info(), without=without, strict=strict)
        if trainer_state.loaded is None:
            raise MismatchError(f"{resumed.path} has no trainer's state. Take its weights with load_weights().")
        if str(resumed.path) != str(checkpoint.path):  # that was damaged further in, or fetched from the mirror
            lightning_private.restore_again(trainer, ckpt_dict.for_lightning(trainer_state.loaded, trainer))
        self._adapted = adapted = trainer_state.loaded.get(ckpt_dict.ADAPTED, {})

        def before_first_epoch() -> None:
            self._warn_of_overwritten_weights()
            for key, adapter in self._adapters.items():
                adapter.before_first_epoch(adapted.get(key, {}))

        self._loops.go_on(before_first_epoch)
        self._metrics_seen = dict(trainer.callback_metrics)

    def _warn_of_overwritten_weights(self) -> None:
        """Lightning calls `on_train_start` after a resume too, and that is where many modules start an EMA."""
        now = _sampled_weights(self._trainer.lightning_module)
        changed = [name for name, sample in self._restored_weights.items() if now.get(name, sample) != sample]
        if changed:
            warn_inexact(
                f"An on_train_start hook has changed {listed(changed, 3)} after the resume had restored that, so the "
                "resume is not exact. If it is set-up for a new run, stop this job before its next save, and put that "
                "code under `if trainer.global_step == 0:`."
            )

    def _resume_callbacks(self, adapted: Mapping[str, Any]) -> None:
        for key, adapter in self._adapters.items():
            adapter.after_resume(adapted.get(key, {}))
        if self._source is not None and is_finished(self._trainer):
            for adapter in self._adapters.values():
                adapter.finish(self._loops.resumes_mid_epoch)

    @ckpt_dict.advice_for_lightning()
    def _after_batch(self, session: Session, validated: bool) -> None:
        if self._is_searching():
            return
        step, epoch = self._trainer.global_step, self._trainer.current_epoch
        if session.policy.is_due_at_step(step) or is_finished(self._trainer):
            session.save(step, epoch, self._new_metrics())
        elif validated:
            session.maybe_save(step, epoch, self._new_metrics())
        else:  # without metrics, which would make the ranks wait for each other at every step
            session.maybe_save(step, epoch)

    @ckpt_dict.advice_for_lightning()
    def _after_epoch(self, session: Session) -> None:
        if self._is_searching():
            return
        for adapter in self._adapters.values():
            adapter.after_epoch()
        step, epoch = self._trainer.global_step, self._trainer.current_epoch
        if session.policy.is_due_after_epoch(step, epoch) or is_finished(self._trainer):
            session.save(step, epoch, self._new_metrics())
        else:
            session.maybe_save(step, epoch, self._new_metrics())

    def _new_metrics(self) -> dict[str, Any]:
        """Lightning keeps the last value of each for ever, but a validation loss belongs to the step it was made at."""
        earlier, self._metrics_seen = self._metrics_seen, dict(self._trainer.callback_metrics)
        return {
            name: value
            for name, value in self._metrics_seen.items()
            if value is not earlier.get(name) and _is_one_number(value)
        }

    def _signals(self) -> Signals:
        """The session's signals. Under SLURM they gain Lightning's signal to requeue."""
        signals = self._options.get("signals", DEFAULT_SIGNALS)
        if not signals:
            self._install_lightnings_handlers()
            return None
        cluster = lightning_private.cluster_environment(self._trainer)
        if not getattr(cluster, "auto_requeue", False) or threading.current_thread() is not threading.main_thread():
            return signals
        # The session takes ours for a handler of the script's, and so runs it once the save is durable.
        earlier = signal.signal(cluster.requeue_signal, self._requeue) or signal.SIG_DFL
        self._patches.callback(signal.signal, cluster.requeue_signal, earlier)
        return {**signals, cluster.requeue_signal: "save"}

    def _requeue(self, number: int, frame: object) -> None:
        for logger in self._trainer.loggers:
            logger.save()
        if not self._trainer.is_global_zero:
            return
        job = os.environ["SLURM_JOB_ID"]
        if "SLURM_ARRAY_JOB_ID" in os.environ:
            job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        try:
            subprocess.run(["scontrol", "requeue", job], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            log.error("The run is saved, but job %s could not be requeued (%s). Submit it again.", job, error)


def _sampled_weights(module: nn.Module) -> dict[str, str]:
    """A fingerprint of a few elements of each parameter and buffer, as far as this rank holds them."""
    tensors = {name: shards.local(value) for name, value in chain(module.named_parameters(), module.named_buffers())}
    plain = {name: value.detach() for name, value in tensors.items() if raw.can_fill(value) and value.numel()}
    return dict(zip(plain, fingerprints.of_samples(list(plain.values())), strict=True))


def _users_callbacks(trainer: Any) -> dict[str, Any]:
    """The callbacks to watch for state that they do not save. Lightning's own, and their subclasses, have adapters."""
    watched = {}
    for callback in trainer.callbacks:
        shipped = [base.__name__ for base in type(callback).__mro__ if is_lightnings(base)]
        if shipped == ["Callback"] and not type(callback).__module__.startswith("torchkeep."):
            watched[callback.state_key] = callback
    return watched


def _with_average(rule: Rule) -> Rule:
    """A checkpoint that is thinned to its model keeps the averaged weights too, which are in the trainer's entry."""
    if isinstance(rule, Last) or not rule.entries or "model" not in rule.entries or "trainer" in rule.entries:
        return rule
    return replace(rule, entries=(*rule.entries, "trainer"))


def _is_one_number(value: Any) -> bool:
    return isinstance(value, Real) or (hasattr(value, "numel") and value.numel() == 1)
