"""A Trainer's run while `train()` is under way: its session, the state in it, and its saves."""

import os
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from torchkeep.errors import InexactWarning, warn
from torchkeep.loader.resumable import resumable
from torchkeep.state.randomness import generators_kept
from torchkeep.state.selections import per_rank
from torchkeep.training.policy import FrameworkLoop
from torchkeep.training.session import Session
from torchkeep.transformers import trainer_entries, trainer_private
from torchkeep.transformers.draft_folder import DraftFolder
from torchkeep.transformers.trainer_entries import FILES, OPTIMIZATION, PRETRAINED, PROGRESS, WEIGHTS
from torchkeep.transformers.trainer_settings import TrainerSettings


class TrainerRun:
    """Make it once the model, the optimizer and the loader are prepared. The session closes with `patches`.

    Attributes:
        drafted_step: The step for which subclasses and callbacks have written their files, while those are current.
        saved_step: The last step that this process has saved.
    """

    def __init__(self, trainer: Any, settings: TrainerSettings, draft: DraftFolder, patches: ExitStack) -> None:
        self.trainer, self.settings, self.draft, self.patches = trainer, settings, draft, patches
        self.loader = resumable(trainer.callback_handler.train_dataloader)
        self.progress = trainer_entries.TrainerProgress(trainer)
        self.callbacks = trainer_entries.CallbackStates(trainer_entries.callbacks_of(trainer))
        self.drafted_step: int | None = None
        self.saved_step: int | None = None
        self.state: dict[str, Any] = {
            "model": trainer_entries.model_entry(trainer),
            "other_parameters": trainer_entries.other_parameters(trainer) or None,
            "data": self.loader,
            PROGRESS: self.progress,
            "loop": per_rank(trainer_entries.loop_entry(trainer)),
            "callbacks": self.callbacks,
            FILES: per_rank(self.draft),
            PRETRAINED: trainer_entries.pretrained_files(trainer),
            **settings.extra_state,
        }
        if getattr(trainer.args, "sync_ref_model", False):  # TRL then moves the reference towards the model
            self.state["ref_model"] = trainer.ref_model
        self.take_optimization()

        self.draft.remove_leftovers()
        patches.callback(self.draft.remove)
        loop = FrameworkLoop(checked_metrics=settings.deciding_metrics, before_save=self._before_save)
        watched = trainer_entries.watched_objects(trainer)
        self.session = patches.enter_context(Session(settings.of_session, self.state, loop, watched))

    def take_optimization(self) -> None:
        """Put the optimizer, the scheduler and the scaler in the state. A callback may have replaced them."""
        trainer = self.trainer
        live = (trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler)
        self.state.update(zip(OPTIMIZATION, live, strict=True))

    def is_finished(self) -> bool:
        state, progress = self.trainer.state, self.progress
        is_at_the_end = state.global_step >= state.max_steps or progress.epoch >= state.num_train_epochs
        return is_at_the_end or progress.has_stopped_early

    def open_draft(self) -> None:
        self.drafted_step = self.trainer.state.global_step
        self.draft.open(self.drafted_step)
        self.trainer.accelerator.wait_for_everyone()

    def _before_save(self) -> None:
        self.saved_step = self.trainer.state.global_step
        if self.drafted_step != self.saved_step:
            with generators_kept():  # the Trainer would not have saved here, so a callback's draws must not count
                trainer_private.let_subclasses_save(self.trainer)
        self.take_optimization()
        if self.trainer.args.save_only_model:
            self.state.update(dict.fromkeys(OPTIMIZATION))

    def hand_files_back(self, step: int) -> Path | None:
        """Return the folder with the files that were just restored, or `None` if there are none."""
        if not any(gather_object([bool(self.draft.loaded)])):
            return None
        folder = self.draft.hand_back(step)
        self.trainer.accelerator.wait_for_everyone()
        return folder

    def restore_engine(self, names: list[str], stock_folder: Path) -> None:
        """DeepSpeed's own reader would unpickle the files, and takes no other number of ranks."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Continuing from", InexactWarning)  # the caller says what is lacking
            self.session.restore_only(names, stock_folder, self.settings.strict)

    def point_to_best(self) -> None:
        """Put the best checkpoint's path in the `TrainerState`, unless that has one of the stock Trainer's."""
        state, settings = self.trainer.state, self.settings.of_session
        self.session.wait()
        self.trainer.accelerator.wait_for_everyone()
        if state.best_global_step is None or state.best_model_checkpoint is not None:
            return
        best = settings.locations().look().candidates(state.best_global_step)
        if best:
            state.best_model_checkpoint = str(best[0].path)
        elif self.trainer.args.load_best_model_at_end:
            warn(
                f"Step {state.best_global_step}, which was the best, is no longer in "
                f"{settings.directory.location()}, so the model keeps the weights of its last step. If you have a copy "
                "of that step, load it with torchkeep.load_weights()."
            )

    def load_best(self) -> bool:
        """Returns whether it did. It leaves a folder of the stock Trainer's to that."""
        state = self.trainer.state
        self.take_optimization()
        if os.path.basename(state.best_model_checkpoint).startswith("checkpoint-"):
            if self.trainer.is_deepspeed_enabled:
                self.restore_engine(["model"], Path(state.best_model_checkpoint))
            return self.trainer.is_deepspeed_enabled
        self.session.restore_only([*WEIGHTS, FILES], state.best_global_step, self.settings.strict)
        folder = self.hand_files_back(state.best_global_step)
        if folder is not None:
            trainer_private.let_subclasses_load(self.trainer, folder, model_alone=True)
        return True
