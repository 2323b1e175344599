"""One call of `Trainer.train`: following its loop, and offering a save after each step and each epoch."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import chain, islice
from numbers import Real
from typing import Any

from torchkeep.errors import advice_reworded, warn
from torchkeep.loader.resumable import ResumableLoader, one_epoch
from torchkeep.patching import replaced, wrapped
from torchkeep.state.unsaved_code import names_used_by
from torchkeep.transformers import trainer_private
from torchkeep.transformers.draft_folder import DraftFolder
from torchkeep.transformers.trainer_run import TrainerRun
from torchkeep.transformers.trainer_settings import ADVICE, TrainerSettings
from torchkeep.transformers.trainer_start import TrainerStart, checked_start_path

_WAYS_TO_COPY_A_FOLDER = frozenset(
    {"add_dir", "copytree", "log_artifacts", "make_archive", "upload_file", "upload_folder"}
)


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


@dataclass
class _Offer:
    """What has happened since a save was last offered."""

    metrics: dict[str, Any] = field(default_factory=dict)
    is_wanted_by_trainer: bool = False
    has_new_best: bool = False


class TrainCall:
    """Listens to the Trainer's loop, as `trainer_private.TrainEvents` describes."""

    def __init__(self, trainer: Any, settings: TrainerSettings, resume_from: object) -> None:
        self._trainer, self._settings = trainer, settings
        self._start_path = checked_start_path(resume_from)
        self._has_trained = trainer.state.global_step > 0
        self._begin_epoch = trainer.callback_handler.on_epoch_begin
        self._patches = ExitStack()
        self._draft = DraftFolder(trainer.args.output_dir, trainer.is_local_process_zero())
        self._offer = _Offer()
        self._next_epoch = 0
        """The Trainer's loop always counts from 0, and passes over the epochs before the one that was saved."""
        self._is_ending_epoch = self._was_stopping = False

    def train(self, own_train: Callable[[], Any]) -> Any:
        handler = self._trainer.callback_handler
        with self._patches as patches:
            trainer_private.listen(self._trainer, self, patches)
            patches.enter_context(wrapped(handler, "on_train_begin", self._on_train_begin))
            patches.enter_context(wrapped(handler, "on_epoch_begin", self._on_epoch_begin))
            patches.enter_context(wrapped(handler, "on_epoch_end", self._on_epoch_end))
            return own_train()

    @advice_reworded(ADVICE)
    def _on_train_begin(self, begin_training: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        """This is the first moment at which the model, the optimizer and the loader are all prepared."""
        trainer = self._trainer
        self._run = run = TrainerRun(trainer, self._settings, self._draft, self._patches)

        def tell_callbacks() -> None:
            trainer.control = begin_training(args, state, trainer.control)
            if run.progress.is_mid_epoch and not run.is_finished():
                trainer.control = self._begin_epoch(args, state, trainer.control)
            run.take_optimization()

        if self._settings.of_session.every is not None:
            state.save_steps = 0
        start = TrainerStart(run, tell_callbacks, self._has_trained)
        start.start(self._start_path)
        self._after_first_batch = start.after_first_batch
        self._history_seen = len(state.log_history)
        if state.global_step:
            self._patches.enter_context(replaced(args, "eval_on_start", False))
        _warn_of_copies(trainer)
        return trainer.control

    def _on_epoch_begin(self, begin_epoch: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        progress = self._run.progress
        if self._run.is_finished() or progress.is_mid_epoch or self._next_epoch < progress.epoch:
            return control
        return begin_epoch(args, state, control)

    def run_epoch(self, epoch: int, length: int, run_steps: Callable[[Any, int], None]) -> None:
        loader, progress = self._run.loader, self._run.progress
        self._next_epoch = epoch + 1
        if self._run.is_finished():
            self._trainer.control.should_training_stop = True
            return
        if epoch < progress.epoch:
            return
        # With another number of ranks, the place may lie inside a step.
        start = loader.position - loader.position % self._trainer.args.gradient_accumulation_steps
        progress.is_mid_epoch, self._is_ending_epoch = True, False
        self._batches = _EpochBatches(loader, length, self._after_first_batch)
        self._after_first_batch = None
        with closing(self._batches), advice_reworded(ADVICE):
            run_steps(self._batches, start)

    def _on_epoch_end(self, end_epoch: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        self._is_ending_epoch = True
        return end_epoch(args, state, control)

    def log_evaluate_and_save(self, do_it: Callable[[], None]) -> None:
        run = self._run
        self._was_stopping = self._trainer.control.should_training_stop
        do_it()
        run.progress.has_stopped_early &= self._trainer.control.should_training_stop  # a callback may have overruled it
        is_epoch_over = self._batches.is_used_up() or self._trainer.control.should_epoch_stop
        if not self._is_ending_epoch and (is_epoch_over or run.is_finished()):
            run.drafted_step = None  # the end of the epoch comes next, and one save after that does for both
            return
        if self._is_ending_epoch and is_epoch_over:
            self._batches.close()
            run.progress.epoch, run.progress.is_mid_epoch = self._next_epoch, False

        # A run that a callback pauses was saved at its last step. The Trainer now ends the epoch, and perhaps
        # evaluates, as an unbroken run does not. So none of that is saved.
        is_paused = run.saved_step == self._trainer.state.global_step and run.progress.is_mid_epoch
        if not is_paused:
            self._offer_save()
        if run.saved_step == self._trainer.state.global_step:
            self._draft.remove()
        self._offer, run.drafted_step = _Offer(), None

    def _offer_save(self) -> None:
        run, offer, state = self._run, self._offer, self._trainer.state
        for line in state.log_history[self._history_seen :]:
            if "loss" in line:
                offer.metrics["loss"] = line["loss"]
        self._history_seen = len(state.log_history)
        is_last = self._trainer.control.should_training_stop or run.is_finished()
        if offer.is_wanted_by_trainer or offer.has_new_best or (is_last and self._settings.saves_at_all):
            run.session.save(state.global_step, run.progress.epoch, offer.metrics)
        else:  # without metrics, the ranks do not wait for each other
            run.session.maybe_save(state.global_step, run.progress.epoch, offer.metrics or None)

    def note_evaluation(self, metrics: dict[str, float], is_best: bool) -> None:
        state = self._trainer.state
        self._offer.metrics |= {name: value for name, value in metrics.items() if isinstance(value, Real)}
        if self._trainer.control.should_training_stop and not self._was_stopping:
            self._run.progress.has_stopped_early = True
        if is_best and self._settings.saves_at_all:
            self._offer.has_new_best = True
            state.best_global_step, state.best_model_checkpoint = state.global_step, None

    def note_wish_to_save(self) -> None:
        self._offer.is_wanted_by_trainer = True
        self._run.open_draft()

    def is_draft(self, path: object) -> bool:
        return self._draft.is_open_at(path)

    def seconds_before(self) -> float:
        return self._run.progress.seconds_before

    def before_finishing(self) -> None:
        self._run.point_to_best()

    @advice_reworded(ADVICE)
    def load_best(self) -> bool:
        return self._run.load_best()


def _warn_of_copies(trainer: Any) -> None:
    for callback in trainer.callback_handler.callbacks:
        if type(callback).__module__.startswith("transformers."):
            copies = trainer_private.uploads_checkpoint_folders(callback)
        else:
            copies = not _WAYS_TO_COPY_A_FOLDER.isdisjoint(names_used_by(callback, "on_save"))
        if copies:
            warn(
                f"{type(callback).__name__} copies or uploads at each save, but checkpoint-N no longer holds the "
                "weights. To keep a copy of the run elsewhere, pass mirror= to attach() instead."
            )
