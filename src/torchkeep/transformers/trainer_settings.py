"""What `TrainingArguments` say about saving, as the settings of a session."""

import re
from collections.abc import Mapping
from typing import Any

from torchkeep.catalog.retention import Best, Last, Rule, as_rules, best_rules
from torchkeep.storage.locate import PathLike
from torchkeep.training.settings import checked_settings

_ALL = Last(1_000_000)
"""Stands for no limit beside a `Best` rule, since `keep=None` can have no other rule with it."""

_NOT_ABOUT_TRAINING = re.compile(
    r"_dir$|^(log|save|hub|push|report|resume|restore|run_name|project|trackio|ddp|do)(_|$)|^logging|local_rank|tqdm"
)
"""The arguments that may differ from one start or rank to the next, and so are not part of the stored config."""

_LOAD_WHAT_FITS = "pass strict=False to attach()"
ADVICE = {
    "For this one start, pass strict=False to restore what fits, or without=[...] to leave entries alone.": (
        f"Build the model and the Trainer as they were, or {_LOAD_WHAT_FITS} to restore what fits."
    ),
    "or pass strict=False.": f"or {_LOAD_WHAT_FITS}.",
    'If it has the entries under other names, map them, as in parts={"model": "its_name"}.': (
        "Use a new output_dir, and take the weights with torchkeep.load_weights()."
    ),
    "Name it in `without=` to start the data afresh.": "Use a new output_dir, and torchkeep.load_weights().",
    'set it after resume(), or pass without=["scheduler"] for this one start.': (
        "use a new output_dir, and torchkeep.load_weights()."
    ),
    "leave one of their entries out with without=[...]": "start a new run from torchkeep.load_weights()",
    "leave the entry out with without=[...] and choose": "start a new run and choose",
    "pass another to resume()": "pass another as resume_from_checkpoint",
    "take what one of them has with resume(step, strict=False)": "start a new run from torchkeep.load_weights()",
    "call resume() with no source": "leave resume_from_checkpoint out",
    "call resume(": "call train(",
    "with resume(initial=": "with train(resume_from_checkpoint=",
    "or add them to subset().": "or make them trainable before train().",
    "Wrap the loader with `torchkeep.resumable(loader, replay=True)`": (
        "Have get_train_dataloader of a subclass return "
        "`torchkeep.resumable(super().get_train_dataloader(), replay=True)`"
    ),
    "Add this to the state: ": "Add this to the dict that attach() takes as state=: ",
}
"""The advice that the user of a `Checkpointer` gets, and what the user of a Trainer does instead."""


class TrainerSettings:
    """The arguments of `attach`, checked. `options` are those of `checked_settings`, and win over the Trainer's.

    Attributes:
        saves_at_all: Without a strategy or `every`, only a signal or a rule of the user's makes a save.
        deciding_metrics: The metric by which the Trainer chooses its best checkpoint, if there is one.
    """

    def __init__(
        self, args: Any, directory: PathLike | None, state: Mapping[str, Any], strict: bool, options: Mapping[str, Any]
    ) -> None:
        self.extra_state, self.strict = state, strict
        self.saves_at_all = args.save_strategy != "no" or options["every"] is not None
        self.deciding_metrics: tuple[str, ...] = ()
        if args.metric_for_best_model is not None and self.saves_at_all:
            self.deciding_metrics = (f"eval_{args.metric_for_best_model.removeprefix('eval_')}",)
        config = {name: value for name, value in args.to_dict().items() if not _NOT_ABOUT_TRAINING.search(name)}
        options = {"config": config, **options, "keep": _rules(args, options["keep"], self.deciding_metrics)}
        self.of_session = checked_settings(args.output_dir if directory is None else directory, **options)


def _rules(args: Any, keep: Any, deciding_metrics: tuple[str, ...]) -> tuple[Rule, ...] | None:
    rules = as_rules(keep)
    if rules is None and (args.save_total_limit or 0) > 0:
        rules = (Last(args.save_total_limit),)
    for metric in deciding_metrics:
        if not any(rule.metric == metric for rule in best_rules(rules)):
            rules = (Best(metric, mode="max" if args.greater_is_better else "min"), *(rules or (_ALL,)))
    return rules
