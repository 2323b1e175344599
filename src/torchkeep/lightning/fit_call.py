"""One call of `Trainer.fit`: opening its session, resuming it, and offering it each place at which to save."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from numbers import Real
from typing import Any, NamedTuple

from torchkeep.catalog.listing import Source
from torchkeep.errors import MismatchError, UsageError
from torchkeep.lightning import ckpt_dict, lightning_private
from torchkeep.lightning.lightning_private import Loops
from torchkeep.state.selections import per_rank
from torchkeep.storage.locate import PathLike
from torchkeep.training.policy import FrameworkLoop
from torchkeep.training.session import Session
from torchkeep.training.settings import Settings, checked_settings
from torchkeep.training.signals import DEFAULT_SIGNALS, Signals

log = logging.getLogger("torchkeep")


class ResumeSource(NamedTuple):
    which: Source
    read_by_lightning: str
    """The path of the checkpoint from which Lightning has already taken its own part."""


class FitCall:
    """`options` are those of `checked_settings`. Whatever is patched or opened is undone when `patches` closes.

    Attributes:
        source: What to resume from, if Lightning was given a `ckpt_path` of ours.
    """

    def __init__(
        self, trainer: Any, directory: PathLike, options: Mapping[str, Any], loop: FrameworkLoop, patches: ExitStack
    ) -> None:
        self._trainer, self._directory, self._options, self._loop = trainer, directory, options, loop
        self._patches = patches
        self._loops = Loops(trainer, patches)
        self._session: Session | None = None
        self._metrics_seen: dict[str, Any] = {}
        self.source: ResumeSource | None = None
        # That call comes last before training, when the optimizers exist. Lightning's own SIGTERM handler must not be
        # installed beside ours, since it talks on the training group.
        self._install_lightnings_handlers = lightning_private.replace_signal_setup(trainer, self._start, patches)

    def wait(self) -> None:
        if self._session is not None:
            self._session.wait()

    def _start(self) -> None:
        trainer = self._trainer
        trainer_state, hparams = ckpt_dict.TrainerState(trainer), ckpt_dict.hparams_of(trainer)
        state = {"model": trainer.strategy.model}
        for index, optimizer in enumerate(trainer.optimizers):
            state[ckpt_dict.numbered("optimizer", index)] = optimizer
        for index, config in enumerate(trainer.lr_scheduler_configs):
            state[ckpt_dict.numbered("scheduler", index)] = config.scheduler
        state |= {"trainer": trainer_state, ckpt_dict.HPARAMS: hparams, "data": per_rank(self._loops)}

        options = {"config": hparams.get("hyper_parameters"), **self._options, "signals": self._signals()}
        settings = checked_settings(self._directory, **options)
        self._session = session = self._patches.enter_context(Session(settings, state, self._loop))
        if self.source is not None:
            self._resume(session, trainer_state, self.source)
        elif trainer.strategy.broadcast(trainer.is_global_zero and bool(settings.locations().look().committed)):
            self._refuse_unless_second_fit(settings)
            session.continue_without_loading()
        session.policy.count_from(trainer.global_step)
        self._loops.watch(lambda validated: self._after_batch(session, validated), lambda: self._after_epoch(session))

    def _refuse_unless_second_fit(self, settings: Settings) -> None:
        """A run that has checkpoints goes on without a resume only if this trainer is itself at the newest one."""
        candidates = settings.locations().look().candidates("last")
        newest_step = next((checkpoint.manifest.step for checkpoint in candidates if checkpoint.has_its_files()), 0)
        if self._trainer.ckpt_path or not 0 < newest_step == self._trainer.global_step:
            raise UsageError(
                f"{settings.directory.location()} already holds checkpoints. Continue that run with "
                "fit(..., ckpt_path=callback.resume_path()), or give this run a new directory."
            )

    def _resume(self, session: Session, trainer_state: ckpt_dict.TrainerState, source: ResumeSource) -> None:
        trainer = self._trainer
        strict = trainer.lightning_module.strict_loading
        resumed = session.resume(source.which, without=[ckpt_dict.HPARAMS], strict=strict)
        if trainer_state.loaded is None:
            raise MismatchError(f"{resumed.path} has no trainer's state. Take its weights with load_weights().")
        if str(resumed.path) != source.read_by_lightning:  # that was damaged further in, or fetched from the mirror
            lightning_private.restore_again(trainer, ckpt_dict.for_lightning(trainer_state.loaded, trainer))
        self._loops.go_on()
        self._metrics_seen = dict(trainer.callback_metrics)

    def _after_batch(self, session: Session, validated: bool) -> None:
        step, epoch = self._trainer.global_step, self._trainer.current_epoch
        if session.policy.is_due_at_step(step) or self._loops.is_finished():
            session.save(step, epoch, self._new_metrics())
        elif validated:
            session.maybe_save(step, epoch, self._new_metrics())
        else:  # without metrics, which would make the ranks wait for each other at every step
            session.maybe_save(step, epoch)

    def _after_epoch(self, session: Session) -> None:
        step, epoch = self._trainer.global_step, self._trainer.current_epoch
        if session.policy.is_due_after_epoch(step, epoch) or self._loops.is_finished():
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
            log.error("The run is saved, but job %s could not be requeued: %s", job, error)


def _is_one_number(value: Any) -> bool:
    return isinstance(value, Real) or (hasattr(value, "numel") and value.numel() == 1)
