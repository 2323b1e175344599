"""One call of `Trainer.train`: opening its session, resuming it, and offering it each place at which to save."""

import logging
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from numbers import Real
from pathlib import Path, PurePath
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import CheckpointInfo, is_path, store_of
from torchkeep.errors import InexactWarning, UsageError, advice_reworded, warn, warn_inexact
from torchkeep.loader.resumable import ResumableLoader, one_epoch, resumable, start_at_epoch
from torchkeep.patching import replaced, wrapped
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.selections import per_rank
from torchkeep.storage.locate import PathLike
from torchkeep.training.policy import FrameworkLoop
from torchkeep.training.session import Session
from torchkeep.training.settings import Settings
from torchkeep.transformers import stock_checkpoints, trainer_entries, trainer_private
from torchkeep.transformers.draft_folder import DraftFolder
from torchkeep.transformers.trainer_entries import FILES, OPTIMIZATION, PRETRAINED, PROGRESS, WEIGHTS
from torchkeep.transformers.trainer_settings import ADVICE, saves_at_all

log = logging.getLogger("torchkeep")


class _EpochBatches:
    """Stands in for the Trainer's loader during one epoch."""

    def __init__(self, loader: ResumableLoader[Any], length: int, after_first_read: Callable[[], None] | None) -> None:
        self._loader, self._length, self._after_first_read = loader, length, after_first_read
        self._batches: Generator[Any, None, None] = one_epoch(loader)
        self._has_run_out = False

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._batches
        if self._after_first_read is not None:
            batches = chain(list(islice(batches, 1)), batches)
            self._after_first_read()
        yield from batches
        self._has_run_out = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def is_used_up(self) -> bool:
        """A stream has no length, but Accelerate's loader reads a batch ahead, and so knows its last one."""
        is_last_of_stream = getattr(self._loader, "end_of_dataloader", False)
        return self._has_run_out or is_last_of_stream or self._loader.position >= self._length

    def close(self) -> None:
        self._batches.close()


class TrainCall:
    """Whatever is patched or opened is undone when `patches` closes.

    Args:
        extra_state: The user's own entries.
        resume_from: The value of `resume_from_checkpoint`.
    """

    def __init__(
        self,
        trainer: Any,
        settings: Settings,
        extra_state: Mapping[str, Any],
        strict: bool,
        resume_from: object,
        patches: ExitStack,
    ) -> None:
        self._trainer, self._settings, self._extra_state, self._strict = trainer, settings, extra_state, strict
        self._resume_from = _checked_path(resume_from)
        self._patches = patches
        self._progress = trainer_entries.TrainerProgress(trainer)
        self._draft = DraftFolder(trainer.args.output_dir, trainer.is_local_process_zero())
        self._saves_at_all = saves_at_all(trainer.args, settings.every)
        self._is_finished_already = False
        self._load_random_state: Callable[[], None] | None = None
        self._history_seen = 0

        self._next_epoch = 0
        """The Trainer's loop always counts from 0, and passes over the epochs before the one that was saved."""
        self._is_ending_epoch = self._was_stopping = False
        self._metrics: dict[str, float] = {}
        self._is_save_wanted = self._has_new_best = False
        self._drafted_step: int | None = None
        self._saved_step: int | None = None

        trainer_private.listen(trainer, self, patches)
        handler = trainer.callback_handler
        self._begin_epoch = handler.on_epoch_begin
        patches.enter_context(wrapped(handler, "on_train_begin", self._on_train_begin))
        patches.enter_context(wrapped(handler, "on_epoch_begin", self._on_epoch_begin))
        patches.enter_context(wrapped(handler, "on_epoch_end", self._on_epoch_end))

    # Starting and resuming.

    def _on_train_begin(self, begin_training: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """This is the first moment at which the model, the optimizer and the loader are all prepared."""
        trainer = self._trainer

        def tell_callbacks() -> None:
            trainer.control = begin_training(args, state, trainer.control)
            if self._progress.is_mid_epoch and not self._is_finished():
                trainer.control = self._begin_epoch(args, state, trainer.control)
            self._state.update(self._optimization_entries())

        if self._settings.every is not None:
            state.save_steps = 0
        with advice_reworded(ADVICE):
            self._open_session()
            self._start(tell_callbacks)
        if args.save_only_model:
            for name in OPTIMIZATION:
                del self._state[name]
        if state.global_step:
            self._patches.enter_context(replaced(args, "eval_on_start", False))
        self._history_seen = len(state.log_history)
        self._is_finished_already = self._is_finished()
        if self._is_finished_already:
            self._say_that_it_has_finished()
        _warn_of_uploads(trainer)
        return trainer.control

    def _open_session(self) -> None:
        trainer = self._trainer
        self._loader = resumable(trainer.callback_handler.train_dataloader)
        self._callbacks = trainer_entries.CallbackStates(trainer_entries.callbacks_of(trainer))
        self._state: dict[str, Any] = {
            "model": trainer_entries.model_entry(trainer),
            "other_parameters": trainer_entries.other_parameters(trainer) or None,
            **self._optimization_entries(),
            "data": self._loader,
            PROGRESS: self._progress,
            "loop": per_rank(trainer_entries.loop_entry(trainer)),
            "callbacks": self._callbacks,
            FILES: per_rank(self._draft),
            PRETRAINED: trainer_entries.pretrained_files(trainer),
            **self._extra_state,
        }
        if getattr(trainer.args, "sync_ref_model", False):  # TRL then moves the reference towards the model
            self._state["ref_model"] = trainer.ref_model
        self._draft.remove_leftovers()
        self._patches.callback(self._draft.remove)
        loop, watched = FrameworkLoop(before_save=self._before_save), trainer_entries.watched_objects(trainer)
        self._session = self._patches.enter_context(Session(self._settings, self._state, loop, watched))

    def _optimization_entries(self) -> dict[str, Any]:
        trainer = self._trainer
        return dict(
            zip(OPTIMIZATION, (trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler), strict=True)
        )

    def _start(self, tell_callbacks: Callable[[], None]) -> None:
        """A path from outside the run only says where it begins. On a restart it would throw away progress."""
        path = self._resume_from
        has_checkpoints = self._session.has_checkpoints()
        is_ours = path is not None and identify(store_of(path, self._settings.storage_options)).is_ours
        if path is not None and is_ours and (not has_checkpoints or self._is_in_the_run(path)):
            self._resume(path, tell_callbacks)
            self._progress.has_stopped_early = False
        elif has_checkpoints:
            self._resume(None, tell_callbacks)
        elif folder := path or stock_checkpoints.newest_sound_folder(self._trainer.args.output_dir):
            self._continue_stock_run(Path(str(folder)).expanduser(), tell_callbacks)
        else:
            self._make_room(0)
            tell_callbacks()
            self._session.resume()

    def _is_in_the_run(self, path: PathLike | CheckpointInfo) -> bool:
        location = PurePath(store_of(path, self._settings.storage_options).location())
        return any(location.is_relative_to(place.location()) for place in self._settings.locations().all)

    def _resume(self, source: PathLike | CheckpointInfo | None, tell_callbacks: Callable[[], None]) -> None:
        """Callbacks set themselves up first, so that what they change or draw is then put back as it was saved."""
        first_look = self._session.restore_only([PROGRESS, FILES], source, self._strict)
        assert first_look.manifest is not None
        lacking = [name for name in OPTIMIZATION if name not in first_look.manifest.entries]
        if "optimizer" not in lacking:
            lacking = []
        self._set_up_for_checkpoint(tell_callbacks)
        resume = partial(self._session.resume, without=[PRETRAINED, *filter(self._state.get, lacking)])
        resumed = resume(source, strict=self._strict)
        if str(resumed.path) != str(first_look.path):  # that one is damaged further in
            self._set_up_for_checkpoint(tell_callbacks)
            resume(source, strict=self._strict)
        self._progress.share_history()
        self._draft.loaded = {}
        if lacking:
            warn_inexact(
                f"{resumed.path} was saved with save_only_model=True, so the optimizer and the learning-rate schedule "
                "start afresh. Leave that argument out for a run that is to be resumed."
            )

    def _set_up_for_checkpoint(self, tell_callbacks: Callable[[], None]) -> None:
        trainer = self._trainer
        self._progress.share_history()
        self._make_room(trainer.state.global_step)
        folder = self._draft_of_loaded_files(trainer.state.global_step)
        if folder is not None:
            trainer_private.let_subclasses_load(trainer, folder)
            # Callbacks look there for their files.
            self._patches.enter_context(replaced(trainer.args, "resume_from_checkpoint", str(folder)))
        for name in self._progress.evaluation_loaders:
            _start_persistent_workers(trainer.get_eval_dataloader(None if name == "eval" else name))
        tell_callbacks()

    def _draft_of_loaded_files(self, step: int) -> Path | None:
        """Without any files there is no folder, and a subclass is not asked to load from one."""
        if not any(gather_object([bool(self._draft.loaded)])):
            return None
        folder = self._draft.hand_back(step)
        self._trainer.accelerator.wait_for_everyone()
        return folder

    def _make_room(self, first_step: int) -> None:
        self._trainer.accelerator.wait_for_everyone()  # the others may still be reading
        self._draft.make_room(first_step)

    def _continue_stock_run(self, folder: Path, tell_callbacks: Callable[[], None]) -> None:
        trainer, progress = self._trainer, self._progress
        saved = stock_checkpoints.checked_state(folder)
        progress.take_state(saved)
        trainer.state.log_history = saved["log_history"]
        if trainer.is_deepspeed_enabled:
            self._restore_engine(["model", *OPTIMIZATION], folder)
        trainer_private.load_stock_checkpoint(trainer, folder)
        self._make_room(trainer.state.global_step + 1)

        progress.epoch, position = stock_checkpoints.place_in_the_data(trainer, self._loader)
        progress.is_mid_epoch = position > 0
        tell_callbacks()
        self._callbacks.take_exported(saved.get("stateful_callbacks") or {})
        start_at_epoch(self._loader, progress.epoch)
        self._loader.skip(position)
        self._load_random_state = partial(trainer_private.load_stock_random_state, trainer, folder)
        if not progress.is_mid_epoch:
            self._load_random_state()
            self._load_random_state = None
        self._session.start_at(trainer.state.global_step)
        warn_inexact(
            f"Continuing from step {trainer.state.global_step} in {folder}, which the stock Trainer wrote. It lacks "
            f"{stock_checkpoints.what_it_lacks(folder)}, so this one resume may not be exact."
        )

    def _restore_engine(self, names: list[str], stock_folder: Path) -> None:
        """DeepSpeed's own reader would unpickle the files, and takes no other number of ranks."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Continuing from", InexactWarning)  # the caller says what is lacking
            self._session.restore_only(names, stock_folder, self._strict)

    def _is_finished(self) -> bool:
        state = self._trainer.state
        return state.global_step >= state.max_steps or self._progress.has_stopped_early

    def _say_that_it_has_finished(self) -> None:
        advice = "Raise max_steps or num_train_epochs to go on"
        if self._progress.has_stopped_early:
            advice = "A callback stopped it early. Pass its directory as resume_from_checkpoint to go on"
        log.warning(
            "The run in %s has finished, at step %d, so nothing is trained. %s, or use a new output_dir.",
            self._settings.directory.location(),
            self._trainer.state.global_step,
            advice,
        )

    # The loop.

    def _on_epoch_begin(self, begin_epoch: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        progress = self._progress
        if self._is_finished_already or progress.is_mid_epoch or self._next_epoch < progress.epoch:
            return control
        return begin_epoch(args, state, control)

    def run_epoch(self, epoch: int, length: int, run: Callable[[Any, int], None]) -> None:
        self._next_epoch = epoch + 1
        if self._is_finished_already:
            self._trainer.control.should_training_stop = True
        if self._is_finished_already or epoch < self._progress.epoch:
            return
        # With another number of ranks, the place may lie inside a step.
        start = self._loader.position - self._loader.position % self._trainer.args.gradient_accumulation_steps
        self._progress.is_mid_epoch, self._is_ending_epoch = True, False
        self._batches = _EpochBatches(self._loader, length, self._load_random_state)
        self._load_random_state = None
        with closing(self._batches):
            run(self._batches, start)

    def _on_epoch_end(self, end_epoch: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self._is_ending_epoch = True
        return end_epoch(args, state, control)

    def log_evaluate_and_save(self, run: Callable[[], None]) -> None:
        self._was_stopping = self._trainer.control.should_training_stop
        run()
        control = self._trainer.control
        is_epoch_over = self._batches.is_used_up() or control.should_epoch_stop
        if not self._is_ending_epoch and (is_epoch_over or self._is_finished()):
            # The end of the epoch comes next, and one save after that does for both. Its files are written anew.
            self._drafted_step = None
            return
        if self._is_ending_epoch and is_epoch_over:
            self._batches.close()
            self._progress.epoch, self._progress.is_mid_epoch = self._next_epoch, False
        with advice_reworded(ADVICE):
            self._offer_save(is_last=control.should_training_stop)

    def note_evaluation(self, metrics: dict[str, float], is_best: bool) -> None:
        state = self._trainer.state
        self._metrics |= {name: value for name, value in metrics.items() if isinstance(value, Real)}
        if self._trainer.control.should_training_stop and not self._was_stopping:
            self._progress.has_stopped_early = True
        if is_best and self._saves_at_all:
            self._has_new_best = True
            state.best_global_step, state.best_model_checkpoint = state.global_step, None

    # Saving.

    def open_draft(self) -> Path:
        self._is_save_wanted, self._drafted_step = True, self._trainer.state.global_step
        return self._draft.open(self._drafted_step)

    def is_draft(self, path: object) -> bool:
        return self._draft.is_open_at(path)

    def _offer_save(self, is_last: bool) -> None:
        state = self._trainer.state
        step, metrics = state.global_step, self._metrics
        for line in state.log_history[self._history_seen :]:
            if "loss" in line:
                metrics["loss"] = line["loss"]
        is_wanted = self._is_save_wanted or (is_last and self._saves_at_all)
        # A run that a callback pauses was saved at its last step. What the Trainer did next, an unbroken run does not.
        is_paused = self._saved_step == step and self._progress.is_mid_epoch
        if self._has_new_best or (is_wanted and not is_paused):
            self._session.save(step, self._progress.epoch, metrics)
        else:  # without metrics, the ranks do not wait for each other
            self._session.maybe_save(step, self._progress.epoch, metrics or None)
        if self._saved_step == step:
            self._draft.remove()
        self._metrics, self._history_seen = {}, len(state.log_history)
        self._is_save_wanted = self._has_new_best = False
        self._drafted_step = None

    def _before_save(self) -> None:
        step = self._saved_step = self._trainer.state.global_step
        if self._drafted_step != step:
            # The Trainer would not have saved here, so nothing that a callback draws may reach the next step.
            generators = GlobalGenerators()
            drawn_so_far = generators.state_dict()
            trainer_private.let_subclasses_save(self._trainer)
            generators.load_state_dict(drawn_so_far)
        if not self._trainer.args.save_only_model:
            self._state.update(self._optimization_entries())

    # Finishing.

    def seconds_before(self) -> float:
        return self._progress.seconds_before

    def before_finishing(self) -> None:
        """Point the `TrainerState` to the best checkpoint, unless that is one of the stock Trainer's."""
        state = self._trainer.state
        self._session.wait()
        self._trainer.accelerator.wait_for_everyone()
        if state.best_global_step is None or state.best_model_checkpoint is not None:
            return
        best = self._settings.locations().look().candidates(state.best_global_step)
        if best:
            state.best_model_checkpoint = str(best[0].path)
        elif self._trainer.args.load_best_model_at_end:
            warn(
                f"Step {state.best_global_step}, which was the best, is no longer in "
                f"{self._settings.directory.location()}, so the model keeps the weights of its last step."
            )

    def load_best(self) -> bool:
        state = self._trainer.state
        is_stock = os.path.basename(state.best_model_checkpoint).startswith("checkpoint-")
        if is_stock and not self._trainer.is_deepspeed_enabled:
            return False
        with advice_reworded(ADVICE):
            self._state.update(self._optimization_entries())
            if is_stock:
                self._restore_engine(["model"], Path(state.best_model_checkpoint))
                return True
            self._session.restore_only([*WEIGHTS, FILES], state.best_global_step, self._strict)
        folder = self._draft_of_loaded_files(state.best_global_step)
        if folder is not None:
            trainer_private.let_subclasses_load(self._trainer, folder, model_alone=True)
        return True


def _checked_path(resume_from: object) -> PathLike | CheckpointInfo | None:
    """Scripts work out `True` or `False` from the stock Trainer's folders, so neither says anything about the run."""
    if resume_from is None or isinstance(resume_from, bool):
        return None
    if not is_path(resume_from):
        raise UsageError(f"resume_from_checkpoint takes a path, not {resume_from!r:.80}. Leave it out to go on.")
    return resume_from


def _start_persistent_workers(loader: Any) -> None:
    """Starting them draws a random number, which the next evaluation did not draw in the saved run."""
    first, again = (recursively_apply(torch.Tensor.tolist, next(iter(loader), None)) for _ in range(2))
    if repr(first) != repr(again):
        warn_inexact(
            "The evaluation batches are random, and their persistent workers start afresh, so later evaluations will "
            "differ from those of an unbroken run. Set dataloader_persistent_workers=False for an exact resume."
        )


def _warn_of_uploads(trainer: Any) -> None:
    for callback in filter(trainer_private.uploads_checkpoint_folders, trainer.callback_handler.callbacks):
        warn(
            f"{type(callback).__name__} is set to upload each checkpoint-N folder, which no longer holds the weights. "
            "Switch that off, and pass mirror= to attach() to keep a copy of the run elsewhere."
        )
