"""`attach`: checking that a Trainer can be taken over, and doing it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import transformers
from transformers import Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled, is_torch_xla_available

from torchkeep.catalog.retention import Rule
from torchkeep.errors import UnsupportedError, UsageError
from torchkeep.names import listed, refuse_unknown_options
from torchkeep.state import live
from torchkeep.storage.locate import PathLike
from torchkeep.training.settings import checked_settings
from torchkeep.transformers import trainer_entries, trainer_private
from torchkeep.transformers.train_call import TrainCall
from torchkeep.transformers.trainer_settings import TrainerSettings

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def attach(
    trainer: AnyTrainer,
    directory: PathLike | None = None,
    *,
    keep: Rule | Iterable[Rule] | None = None,
    every: int | timedelta | None = None,
    state: Mapping[str, Any] | None = None,
    strict: bool = True,
    **options: Any,
) -> AnyTrainer:
    """Take over a Trainer's saving and resuming, and return it. From then on `trainer.train()` starts or resumes.

    Args:
        directory: Where the run's checkpoints are. By default, `output_dir`.
        keep: Retention rules, in place of `save_total_limit`. The best checkpoint by `metric_for_best_model` stays too.
        every: The number of steps, or the time, between saves, in place of `save_steps`.
        state: More things to save and restore, by name, as for `Checkpointer`.
        strict: Whether a checkpoint that does not fit is an error. Otherwise what fits is restored, with a warning.
        options: Any other argument of `Checkpointer`, such as `mirror`, `spare` or `signals`.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8))
        >>> args = TrainingArguments("run", max_steps=4, save_steps=2, use_cpu=True)
        >>> trainer = Trainer(model, args, train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8)
        >>> result = attach(trainer).train()
        {...}
        >>> [checkpoint.step for checkpoint in tk.checkpoints("run")]
        [2, 4]
    """
    if not isinstance(trainer, Trainer):
        raise UsageError(f"attach() takes a transformers.Trainer, and got a {type(trainer).__name__}.")
    refuse_unknown_options("attach()", options, checked_settings)
    extra_state = _checked_state(state)
    options = {**options, "keep": keep, "every": every}

    def checked(trainer: Any) -> TrainerSettings:
        _refuse_unsupported(trainer)
        return TrainerSettings(trainer.args, directory, extra_state, strict, options)

    def train(trainer: Any, own_train: Callable[[], Any], resume_from: object) -> Any:
        return TrainCall(trainer, checked(trainer), resume_from).train(own_train)  # the arguments may have changed

    checked(trainer)
    trainer_private.take_over(trainer, train)
    return trainer


def _checked_state(state: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not state:
        return {}
    taken = [name for name in live.entries_of(state) if name in trainer_entries.NAMES]
    if taken:
        raise UsageError(f"state= has {listed(taken)}, which attach() saves itself. Leave that out, or rename it.")
    return state


def _refuse_unsupported(trainer: Any) -> None:
    reasons = list(_obstacles(trainer))
    if reasons:
        raise UnsupportedError(f"torchkeep cannot take over this {type(trainer).__name__}. {' '.join(reasons)}")


def _obstacles(trainer: Any) -> Iterator[str]:
    """Yield each thing that stands in the way, with the way on."""
    args = trainer.args
    if not trainer_private.is_recent_enough():
        yield (
            f"It needs transformers {trainer_private.OLDEST_TRANSFORMERS} or later, and this is "
            f"{transformers.__version__}. Upgrade it."
        )
        return
    for subclass, method in trainer_private.classes_with_their_own_loop(trainer):
        yield f"{subclass.__name__} has its own {method}(). Use a Checkpointer in that loop, or the stock saving."
    if is_torch_xla_available() or is_sagemaker_mp_enabled():
        yield "XLA and SageMaker's model parallelism keep state that it cannot read. Use the stock saving."
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1:
        yield 'FSDP\'s first version flattens the parameters. Set "version": 2 in fsdp_config.'
    if args.auto_find_batch_size:
        yield "auto_find_batch_size starts training again with other batches. Set the batch size that it finds."
    if args.ignore_data_skip:
        yield "ignore_data_skip would train on the same batches again. Leave it out: finding the place is quick."
    if getattr(args, "enable_jit_checkpoint", False):
        yield "enable_jit_checkpoint takes SIGTERM for itself. Leave it out: torchkeep saves and stops on that signal."
    if args.push_to_hub and args.hub_strategy != "end":
        yield (
            'push_to_hub uploads each checkpoint-N folder, and there are none. Set hub_strategy="end", and pass '
            "mirror= to keep a copy of the run elsewhere."
        )
    if str(args.optim.value).endswith("_layerwise") or "lomo" in args.optim.value:
        yield f"The optimizer {args.optim.value} steps inside the backward pass, and hides its state. Choose another."
