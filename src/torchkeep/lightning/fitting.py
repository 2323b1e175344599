"""One call of `Trainer.fit`: what it resumes, and when it saves."""

import logging
import os
import signal
import subprocess
import threading
from contextlib import ExitStack
from numbers import Real
from typing import TYPE_CHECKING, Any

from torchkeep.catalog.retention import Every
from torchkeep.errors import MismatchError, UsageError
from torchkeep.lightning import files
from torchkeep.lightning.loops import Loops, replaced
from torchkeep.lightning.packages import package_of
from torchkeep.state.selections import per_rank
from torchkeep.training.checkpointer import Checkpointer
from torchkeep.training.signals import DEFAULT

if TYPE_CHECKING:
    from torchkeep.lightning.checkpointing import KeepCheckpoint

log = logging.getLogger("torchkeep")


class Fit:
    def __init__(self, callback: "KeepCheckpoint", trainer: Any, patches: ExitStack) -> None:
        self._callback, self._trainer, self._patches = callback, trainer, patches
        self._loops = Loops(trainer, patches)
        self._seen: dict[str, Any] = {}
        self.checkpointer: Checkpointer | None = None
        self.source: tuple[Any, str] | None = None
        """What to resume, and the checkpoint from which Lightning has taken its own part."""
        connector = trainer._signal_connector
        self._handle_signals = connector.register_signal_handlers
        # It comes last before training, when the optimizers exist. Its SIGTERM handler talks on the training group.
        patches.enter_context(replaced(connector, "register_signal_handlers", self._start))

    def _start(self) -> None:
        trainer, callback = self._trainer, self._callback
        rest, hparams = files.TrainerState(trainer), files.hparams_of(trainer)
        state = {
            "model": trainer.strategy.model,
            **{files.numbered("optimizer", i): optimizer for i, optimizer in enumerate(trainer.optimizers)},
            **{files.numbered("scheduler", i): c.scheduler for i, c in enumerate(trainer.lr_scheduler_configs)},
            **{"trainer": rest, files.HPARAMS: hparams, "data": per_rank(self._loops)},
        }
        options = {"config": hparams.get("hyper_parameters"), **callback._options, "signals": self._signals()}
        checkpointer = Checkpointer(callback._directory, state, keep=callback._rules, every=callback._every, **options)
        self.checkpointer = self._patches.enter_context(checkpointer)
        checkpointer._listener.polls = True
        if self.source is not None:
            self._resume(checkpointer, rest, *self.source)
        elif trainer.strategy.broadcast(trainer.is_global_zero and bool(callback._history(mirror=False).listing.head)):
            if not self._is_second_fit():
                raise UsageError(
                    f"{callback.dirpath} already holds checkpoints. Continue that run with "
                    "fit(..., ckpt_path=callback.resume_path()), or give this run a new directory."
                )
            checkpointer._join()
        checkpointer._cadence.restart(trainer.global_step)
        self._loops.watch(self._after_batch, self._after_epoch)

    def _is_second_fit(self) -> bool:
        """Whether this trainer is itself at the run's newest checkpoint."""
        last = self._callback._find("last")
        return not self._trainer.ckpt_path and last is not None and 0 < last.step == self._trainer.global_step

    def _resume(self, checkpointer: Checkpointer, rest: files.TrainerState, source: Any, expected: str) -> None:
        trainer = self._trainer
        resumed = checkpointer.resume(source, without=[files.HPARAMS], strict=trainer.lightning_module.strict_loading)
        if rest.loaded is None:
            raise MismatchError(f"{resumed.path} has no trainer's state. Take its weights with load_weights().")
        if str(resumed.path) != expected:  # it was damaged further in, or has been fetched from the mirror
            connector = trainer._checkpoint_connector
            with replaced(connector, "_loaded_checkpoint", for_lightning(rest.loaded, trainer)):
                connector.restore_model()
                connector.restore_datamodule()
                connector.restore_callbacks()
                connector.restore_training_state()
        self._loops.go_on()
        self._seen = dict(trainer.callback_metrics)

    def _after_batch(self, validated: bool) -> None:
        assert self.checkpointer is not None
        step, epoch = self._trainer.global_step, self._trainer.current_epoch
        if self._reaches_milestone(step) or self._loops.is_finished():
            self.checkpointer.save(step, epoch=epoch, metrics=self._new_metrics())
        else:
            reports = validated or self.checkpointer._cadence.steps_are_up(step)
            self.checkpointer.maybe_save(step, epoch=epoch, metrics=self._new_metrics() if reports else None)

    def _after_epoch(self) -> None:
        assert self.checkpointer is not None
        step, epoch = self._trainer.global_step, self._trainer.current_epoch
        is_due = self._callback._every is None and epoch % self._callback._every_n_epochs == 0
        is_due |= self._reaches_milestone(step)
        save = self.checkpointer.save if is_due or self._loops.is_finished() else self.checkpointer.maybe_save
        save(step, epoch=epoch, metrics=self._new_metrics())

    def _reaches_milestone(self, step: int) -> bool:
        """Under Lightning the script has no call of its own in which to save for an `Every` rule."""
        assert self.checkpointer is not None
        saved = self.checkpointer._cadence.step
        return any(isinstance(r, Every) and step // r.steps > saved // r.steps for r in self._callback._rules or ())

    def _new_metrics(self) -> dict[str, Any]:
        """Lightning keeps the last value of each for ever, but a validation loss belongs to the step it was made at."""
        earlier, self._seen = self._seen, dict(self._trainer.callback_metrics)
        return {
            name: value
            for name, value in self._seen.items()
            if value is not earlier.get(name) and (isinstance(value, Real) or getattr(value, "numel", int)() == 1)
        }

    def _signals(self) -> Any:
        signals = self._callback._options.get("signals", DEFAULT)
        cluster = self._trainer._accelerator_connector.cluster_environment
        if not signals:
            self._handle_signals()
        elif getattr(cluster, "auto_requeue", False) and threading.current_thread() is threading.main_thread():
            # As an earlier handler, it runs once the save is durable.
            number = cluster.requeue_signal
            self._patches.callback(signal.signal, number, signal.signal(number, self._requeue) or signal.SIG_DFL)
            return {**signals, number: "save"}
        return signals

    def _requeue(self, number: int, frame: object) -> None:
        for logger in self._trainer.loggers:
            logger.save()
        if self._trainer.is_global_zero:
            job = os.environ["SLURM_JOB_ID"]
            if "SLURM_ARRAY_JOB_ID" in os.environ:
                job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
            try:
                subprocess.run(["scontrol", "requeue", job], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                log.error("The run is saved, but job %s could not be requeued: %s", job, error)


def for_lightning(checkpoint: dict[str, Any], trainer: Any) -> dict[str, Any]:
    """Hooks expect the weights to be there, so they see the live ones."""
    filler = {files.VERSION: package_of(trainer).__version__, "optimizer_states": [], "lr_schedulers": []}
    return {**filler, "state_dict": trainer.lightning_module.state_dict(), **checkpoint}
