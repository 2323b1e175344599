"""Every use of the private parts of `transformers.Trainer`, and of TRL's and sentence-transformers' subclasses.

Tested with transformers 5.3 and 5.27, TRL 1.21 and sentence-transformers 6.3.
"""

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol

import transformers.trainer
from transformers import Trainer

from torchkeep.checkpoint.reading import load_weights
from torchkeep.errors import UnsupportedError
from torchkeep.patching import replaced, wrapped

OLDEST_TRANSFORMERS = "5.3"

_LOOP_METHODS = ("train", "_inner_training_loop", "_run_epoch", "_maybe_log_save_evaluate", "_finalize_training")

_SAVING_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler", "_save_rng_state")
_LOADING_METHODS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_rng_state")

_LOOP_STATE = {
    "transformers": """
        _tr_loss _total_loss_scalar _globalstep_last_logged _initial_global_step _initial_num_input_tokens_seen
        current_flos
    """,
    # The sums for the next log line, and the completions that GRPO and RLOO train on for several steps.
    "trl": "_metrics _total_train_tokens _step _buffered_inputs entropy_coef _last_world_entropy",
    "sentence_transformers": "accum_loss_components",
}
"""For each package's trainers, the attributes that carry something from one step to the next."""

_OF_NO_BEARING = {
    "transformers": "_gen_kwargs _eval_dataloaders",
    "trl": "_logs _current_train_step_time _last_loaded_step",
    "sentence_transformers": "_eval_metric_key_prefix",
}
"""The same for attributes that change, and that no later step depends on."""

_UPLOAD_SWITCHES = ("_log_model", "_log_artifacts", "_should_upload_checkpoint", "sync_checkpoints")
"""The attributes that tell the callbacks of experiment trackers to upload each checkpoint folder."""


class TrainEvents(Protocol):
    """What the Trainer's loop tells, or leaves to, the call of `train()` that is under way."""

    def run_epoch(self, epoch: int, length: int, run_steps: Callable[[Any, int], None]) -> None:
        """`run_steps(batches, start)` runs the epoch, of `length` batches in all, from that position on."""

    def log_evaluate_and_save(self, do_it: Callable[[], None]) -> None:
        """Called after each step, and at the end of each epoch."""

    def note_evaluation(self, metrics: dict[str, float], is_best: bool) -> None: ...

    def note_wish_to_save(self) -> None:
        """The Trainer is about to write `checkpoint-N`, which is a draft from now on."""

    def is_draft(self, path: object) -> bool: ...

    def seconds_before(self) -> float:
        """How long earlier processes have trained."""

    def before_finishing(self) -> None: ...

    def load_best(self) -> bool:
        """Returns whether it did. If not, the best checkpoint is one of the stock Trainer's."""


TrainFunction = Callable[[Any, Callable[[], Any], object], Any]
"""Takes the trainer, its own `train`, and the value of `resume_from_checkpoint`."""


class _Link:
    """What the mixin needs to find torchkeep."""

    def __init__(self, train: TrainFunction) -> None:
        self.train = train
        self.events: TrainEvents | None = None

    def is_draft(self, path: object) -> bool:
        return self.events is not None and self.events.is_draft(path)


class _Mixin(Trainer):
    """Takes the place of the Trainer's own reading and writing of a checkpoint folder.

    It comes after every subclass in the order of methods. So a subclass's `_save_checkpoint` still runs, and only what
    it leaves to `super()` is left out.
    """

    _torchkeep: _Link

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        if trial is not None:
            raise UnsupportedError(
                "hyperparameter_search() would put all its trials into one run. Search with a Trainer that is not "
                "attached, or make and attach one for each trial, with an output_dir of its own."
            )
        own_train = super().train
        return self._torchkeep.train(self, lambda: own_train(None, None, *args, **kwargs), resume_from_checkpoint)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._torchkeep.events is None:
            return super()._save_checkpoint(*args, **kwargs)
        self.store_flos()
        draft = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
        self.save_model(draft, _internal_call=True)
        if not self.args.save_only_model:
            self._save_optimizer_and_scheduler(draft)
            self._save_scaler(draft)
            self._save_rng_state(draft)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # For a subclass's `_save`, the Trainer gathers sharded weights.
        if not self._torchkeep.is_draft(output_dir) or type(self)._save is not _Mixin._save:
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not self._torchkeep.is_draft(output_dir):
            super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._torchkeep.is_draft(output_dir):
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._torchkeep.is_draft(output_dir):
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._torchkeep.is_draft(output_dir):
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if not self._torchkeep.is_draft(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not self._torchkeep.is_draft(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._torchkeep.is_draft(checkpoint):
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        events = self._torchkeep.events
        if events is None or not events.load_best():
            super()._load_best_model()


def is_recent_enough() -> bool:
    return hasattr(Trainer, "_run_epoch") and hasattr(Trainer, "_finalize_training")


def take_over(trainer: Trainer, train: TrainFunction) -> None:
    """Give the trainer a class with the mixin in it, under the name that it has."""
    own_class = type(trainer)
    if not issubclass(own_class, _Mixin):
        # sentence-transformers reads and writes the weights itself, without `super()`, so the mixin goes before it.
        writers = [each for each in own_class.__mro__ if _package_of(each) == "sentence_transformers"]
        writer = writers[-1] if writers else Trainer
        mixin: type = _Mixin if writer is Trainer else type("_Mixin", (_Mixin, writer), {"__module__": __name__})
        bases = (mixin,) if own_class is writer else (own_class, mixin)
        trainer.__class__ = type(own_class.__name__, bases, {"__module__": own_class.__module__})
    vars(trainer)["_torchkeep"] = _Link(train)


def listen(trainer: Any, events: TrainEvents, patches: ExitStack) -> None:
    """Have the trainer's loop report to `events` until `patches` closes. These wrap whatever a subclass does."""

    def run_epoch(own: Callable[..., None], /, **arguments: Any) -> None:
        def run(batches: Any, start: int) -> None:
            changed = {
                "train_dataloader": batches,
                "start_time": arguments["start_time"] - events.seconds_before(),
                "epochs_trained": arguments["epoch"],
                "steps_trained_in_current_epoch": start,
                "resume_from_checkpoint": "" if start else None,
            }
            with ExitStack() as stack:
                if start:
                    _leave_skipping_to_the_loader(trainer, batches, stack)
                own(**arguments | changed)

        events.run_epoch(arguments["epoch"], arguments["steps_in_epoch"], run)

    def log_evaluate_and_save(own: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        events.log_evaluate_and_save(lambda: own(*args, **kwargs))

    def save_checkpoint(own: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        events.note_wish_to_save()  # here, since a subclass need not call `super()`
        own(*args, **kwargs)

    def determine_best_metric(own: Callable[..., bool], /, metrics: dict[str, float], trial: Any) -> bool:
        is_best = own(metrics=metrics, trial=trial)
        events.note_evaluation(metrics, is_best)
        return is_best

    def finalize_training(own: Callable[..., Any], /, trial: Any, num_train_samples: int, start_time: float) -> Any:
        events.before_finishing()
        with replaced(trainer.args, "save_total_limit", None):  # or it would delete the stock Trainer's folders
            return own(trial, num_train_samples, start_time - events.seconds_before())

    patches.enter_context(replaced(trainer._torchkeep, "events", events))
    patches.enter_context(wrapped(trainer, "_run_epoch", run_epoch))
    patches.enter_context(wrapped(trainer, "_maybe_log_save_evaluate", log_evaluate_and_save))
    patches.enter_context(wrapped(trainer, "_save_checkpoint", save_checkpoint))
    patches.enter_context(wrapped(trainer, "_determine_best_metric", determine_best_metric))
    patches.enter_context(wrapped(trainer, "_finalize_training", finalize_training))


def _leave_skipping_to_the_loader(trainer: Any, batches: Any, patches: ExitStack) -> None:
    """The Trainer counts from the position that it is given, but must neither skip to it nor load random state."""

    def skip_unless_ours(skip: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        return loader if loader is batches else skip(loader, *args, **kwargs)

    patches.enter_context(replaced(trainer, "_load_rng_state", lambda checkpoint: None))
    if hasattr(trainer, "get_resumed_dataloader"):
        patches.enter_context(wrapped(trainer, "get_resumed_dataloader", skip_unless_ours))
    else:
        patches.enter_context(wrapped(transformers.trainer, "skip_first_batches", skip_unless_ours))


def let_subclasses_save(trainer: Any) -> None:
    """Do what the Trainer does when it saves of its own accord."""
    trainer._save_checkpoint(trainer.model_wrapped, None)
    trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)


def let_subclasses_load(trainer: Any, draft: Path, *, model_alone: bool = False) -> None:
    trainer._load_from_checkpoint(str(draft))
    if not model_alone:
        trainer._load_optimizer_and_scheduler(str(draft))
        trainer._load_scaler(str(draft))
        trainer._load_rng_state(str(draft))


def load_stock_checkpoint(trainer: Any, folder: Path) -> None:
    """Have the Trainer's own code load a folder that it wrote, all but the random state and a DeepSpeed engine's."""

    def mend_misfit(own: Callable[[Any], None], result: Any) -> None:
        # Some models have other names on disk than in memory. The Trainer would only log that it had left those out.
        if result.unexpected_keys:
            load_weights(trainer.model, folder)
        else:
            own(result)

    with wrapped(trainer, "_issue_warnings_after_load", mend_misfit):
        if trainer.is_fsdp_enabled:
            trainer._load_from_checkpoint(str(folder), trainer.model_wrapped)
        elif not trainer.is_deepspeed_enabled:
            trainer._load_from_checkpoint(str(folder))
    trainer._load_optimizer_and_scheduler(str(folder))
    trainer._load_scaler(str(folder))
    trainer._globalstep_last_logged = trainer._initial_global_step = trainer.state.global_step
    trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen


def load_stock_random_state(trainer: Any, folder: Path) -> None:
    type(trainer)._load_rng_state(trainer, str(folder))  # the instance's own is switched off in a resumed epoch


def kept_evaluation_loaders(trainer: Any) -> list[str]:
    """The names of the evaluation sets whose workers persist from one evaluation to the next."""
    return list(getattr(trainer, "_eval_dataloaders", ()))


def loop_state_names(trainer: Any) -> list[str]:
    return _listed_for(trainer, _LOOP_STATE)


def names_needing_no_watch(trainer: Any) -> set[str]:
    """The attributes that the stock Trainer sets, those known to be harmless, and those in a subclass's own files."""
    in_files = _used_by_subclasses(trainer, _SAVING_METHODS) & _used_by_subclasses(trainer, _LOADING_METHODS)
    return {*_names_set_by_the_trainer(), *_listed_for(trainer, _OF_NO_BEARING), *in_files, "_torchkeep"}


def _used_by_subclasses(trainer: Any, methods: Iterable[str]) -> set[str]:
    return {name for _, method in _overrides(trainer, methods) for name in method.__code__.co_names}


def _overrides(trainer: Any, methods: Iterable[str]) -> Iterator[tuple[type, FunctionType]]:
    """Yield each subclass that has one of these methods of its own, with that method."""
    for subclass in type(trainer).__mro__:
        if issubclass(subclass, Trainer) and subclass not in (Trainer, _Mixin):
            own = [inspect.unwrap(vars(subclass)[name]) for name in methods if name in vars(subclass)]
            yield from ((subclass, method) for method in own if isinstance(method, FunctionType))


def _listed_for(trainer: Any, table: dict[str, str]) -> list[str]:
    packages = {_package_of(each) for each in type(trainer).__mro__}
    return [name for package, names in table.items() if package in packages for name in names.split()]


@cache
def _names_set_by_the_trainer() -> frozenset[str]:
    functions = [inspect.unwrap(member) for member in vars(Trainer).values() if inspect.isfunction(member)]
    instructions = [instruction for function in functions for instruction in dis.get_instructions(function)]
    return frozenset(each.argval for each in instructions if each.opname == "STORE_ATTR")


def classes_with_their_own_loop(trainer: Any) -> Iterator[tuple[type, str]]:
    """Yield each subclass that replaces a part of the training loop without calling the Trainer's, and that part."""
    for name in _LOOP_METHODS:
        for subclass, method in _overrides(trainer, [name]):
            is_asynchronous = _package_of(subclass) == "trl"  # those that wrap the loop generate in another process
            if name not in method.__code__.co_names or is_asynchronous:
                yield subclass, name


def uploads_checkpoint_folders(callback: object) -> bool:
    """Whether it is an experiment tracker's callback that has been told to upload each `checkpoint-N`."""
    switches = [getattr(callback, name, None) for name in _UPLOAD_SWITCHES]
    return any(switch in (True, "checkpoint", "all") for switch in switches)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
