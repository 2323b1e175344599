"""Where a call of `train()` starts: from the run's own checkpoint, from the stock Trainer's, or afresh."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import torch
from accelerate.utils import recursively_apply
from transformers import EarlyStoppingCallback

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import CheckpointInfo, is_path, store_of
from torchkeep.errors import UsageError, warn, warn_inexact
from torchkeep.loader.resumable import start_at_epoch
from torchkeep.patching import replaced
from torchkeep.storage.locate import PathLike
from torchkeep.transformers import stock_checkpoints, trainer_private
from torchkeep.transformers.draft_folder import is_draft
from torchkeep.transformers.trainer_entries import FILES, OPTIMIZATION, PRETRAINED, PROGRESS
from torchkeep.transformers.trainer_run import TrainerRun

log = logging.getLogger("torchkeep")

StartPath = PathLike | CheckpointInfo


def checked_start_path(resume_from: object) -> StartPath | None:
    """Scripts work out a flag or a path from the `checkpoint-N` folders. Of those, a draft says nothing of the run."""
    if resume_from is None or isinstance(resume_from, bool):
        return None
    if not is_path(resume_from):
        raise UsageError(f"resume_from_checkpoint takes a path, not {resume_from!r:.80}. Leave it out to go on.")
    return None if is_draft(Path(str(resume_from))) else resume_from


class TrainerStart:
    """Brings the trainer to where it goes on from.

    Args:
        tell_callbacks: Tells them that training begins. That comes before the state is restored, so that what they
            change or draw is then put back as it was saved.
        has_trained: Whether this trainer has been through `train()` before.

    Attributes:
        after_first_batch: What is left to do once the loader has been started.
    """

    def __init__(self, run: TrainerRun, tell_callbacks: Callable[[], None], has_trained: bool) -> None:
        self._run, self._tell_callbacks, self._has_trained = run, tell_callbacks, has_trained
        self._trainer, self._session, self._progress = run.trainer, run.session, run.progress
        self._settings = run.settings.of_session
        self.after_first_batch: Callable[[], None] | None = None

    def start(self, path: StartPath | None) -> None:
        """A path from outside the run only says where it begins. On a restart it would throw away progress."""
        has_checkpoints = self._session.has_checkpoints()
        if path is not None and self._is_ours(path) and (not has_checkpoints or self._is_in_the_run(path)):
            self._resume(path)
        elif has_checkpoints:
            self._resume(None)
        elif folder := path or stock_checkpoints.newest_sound_folder(self._trainer.args.output_dir):
            self._continue_stock_run(Path(str(folder)).expanduser(), was_named=path is not None)
        else:
            self._make_room()
            self._tell_callbacks()
            self._session.resume()

        self._warn_of_other_epoch_length()
        if self._run.is_finished() and self._trainer.is_world_process_zero():
            log.warning("%s", self._that_it_has_finished())

    def _is_ours(self, path: StartPath) -> bool:
        return identify(store_of(path, self._settings.storage_options)).is_ours

    def _is_in_the_run(self, path: StartPath) -> bool:
        location = PurePath(store_of(path, self._settings.storage_options).location())
        return any(location.is_relative_to(place.location()) for place in self._settings.locations().all)

    def _resume(self, source: StartPath | None) -> None:
        strict = self._run.settings.strict
        first_look = self._session.restore_only([PROGRESS, FILES], source, strict)
        assert first_look.manifest is not None
        lacking = []
        if "optimizer" not in first_look.manifest.entries:
            lacking = [name for name in OPTIMIZATION if self._run.state[name] is not None]
        resume = partial(self._session.resume, source, without=[PRETRAINED, *lacking], strict=strict)

        self._set_up_for_checkpoint(was_named=source is not None)
        resumed = resume()
        if str(resumed.path) != str(first_look.path):  # that one is damaged further in
            self._set_up_for_checkpoint(was_named=source is not None)
            resume()
        self._take_progress(was_named=source is not None)
        self._run.draft.loaded = {}
        if lacking:
            warn_inexact(
                f"{resumed.path} was saved with save_only_model=True, so the optimizer and the learning-rate schedule "
                "start afresh. Leave that argument out for a run that is to be resumed."
            )

    def _take_progress(self, was_named: bool) -> None:
        self._progress.share_history()
        if was_named:  # that is how the user overrules early stopping
            self._progress.has_stopped_early = False

    def _set_up_for_checkpoint(self, was_named: bool) -> None:
        trainer = self._trainer
        self._take_progress(was_named)
        if self._has_trained and self._run.is_finished():  # a resume would only undo what was done to the model since
            raise UsageError(self._that_it_has_finished())
        self._make_room()
        folder = self._run.hand_files_back(trainer.state.global_step)
        if folder is not None:
            trainer_private.let_subclasses_load(trainer, folder)
            # Callbacks look there for their files.
            self._run.patches.enter_context(replaced(trainer.args, "resume_from_checkpoint", str(folder)))
        for name in self._progress.evaluation_loaders:
            _start_persistent_workers(trainer.get_eval_dataloader(None if name == "eval" else name))
        self._tell_callbacks()

    def _make_room(self) -> None:
        self._trainer.accelerator.wait_for_everyone()  # the others may still be reading
        self._run.draft.make_room_after(self._trainer.state.global_step)

    def _continue_stock_run(self, folder: Path, was_named: bool) -> None:
        run, trainer, progress = self._run, self._trainer, self._progress
        saved = stock_checkpoints.checked_state(folder)
        progress.take_stock_state(saved)
        if trainer.is_deepspeed_enabled:
            run.restore_engine(["model", *OPTIMIZATION], folder)
        trainer_private.load_stock_checkpoint(trainer, folder)
        self._make_room()

        progress.epoch, position = stock_checkpoints.place_in_the_data(trainer, run.loader)
        progress.is_mid_epoch = position > 0
        self._tell_callbacks()
        run.callbacks.take_exported(saved.get("stateful_callbacks") or {})
        progress.has_stopped_early = not was_named and any(map(_is_out_of_patience, trainer.callback_handler.callbacks))
        start_at_epoch(run.loader, progress.epoch)
        run.loader.skip(position)
        load_random_state = partial(trainer_private.load_stock_random_state, trainer, folder)
        if progress.is_mid_epoch:  # starting the loader draws numbers that the saved run had drawn before
            self.after_first_batch = load_random_state
        else:
            load_random_state()
        self._session.start_at(trainer.state.global_step)
        warn_inexact(
            f"Continuing from step {trainer.state.global_step} in {folder}, which the stock Trainer wrote. It lacks "
            f"{stock_checkpoints.what_it_lacks(folder)}, so this one resume may not be exact."
        )

    def _warn_of_other_epoch_length(self) -> None:
        """The Trainer works out its last step as if all epochs, past ones too, had today's number of steps."""
        args, state = self._trainer.args, self._trainer.state
        if args.max_steps > 0 or self._progress.saved_max_steps in (None, state.max_steps):
            return
        steps_left = math.ceil(state.max_steps * (1 - state.epoch / args.num_train_epochs))
        if steps_left > 0 and abs(state.global_step + steps_left - state.max_steps) > 1:
            warn(
                f"An epoch has another number of steps than when step {state.global_step} was saved. The Trainer ends "
                f"training and the learning-rate schedule by step {state.max_steps}, but {args.num_train_epochs:g} "
                f"epochs now end at step {state.global_step + steps_left}. Set max_steps to that, or change "
                "gradient_accumulation_steps so that a step has as many samples as before."
            )

    def _that_it_has_finished(self) -> str:
        advice = "Raise max_steps or num_train_epochs to go on"
        if self._progress.has_stopped_early:
            advice = "A callback stopped it early. Pass its directory as resume_from_checkpoint to go on"
        return (
            f"The run in {self._settings.directory.location()} has finished, at step "
            f"{self._trainer.state.global_step}, so nothing is trained. {advice}, or use a new output_dir."
        )


def _is_out_of_patience(callback: object) -> bool:
    if not isinstance(callback, EarlyStoppingCallback):
        return False
    return callback.early_stopping_patience_counter >= callback.early_stopping_patience


def _start_persistent_workers(loader: Any) -> None:
    """Starting them draws a random number, which the next evaluation did not draw in the saved run."""
    first, again = (recursively_apply(torch.Tensor.tolist, next(iter(loader), None)) for _ in range(2))
    if repr(first) != repr(again):
        warn_inexact(
            "The evaluation batches are random, and their persistent workers start afresh, so later evaluations will "
            "differ from those of an unbroken run. Set dataloader_persistent_workers=False for an exact resume."
        )
