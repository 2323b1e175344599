"""What a checkpoint of a Trainer holds, and which of its objects are watched for state that it lacks."""

import copy
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_callback import ExportableState

from torchkeep.state import live
from torchkeep.state.selections import Attributes, Subset, named_state, subset
from torchkeep.state.unsaved_code import names_used_by
from torchkeep.state.wrappers import optimized_parameters, unwrap
from torchkeep.transformers import trainer_private
from torchkeep.transformers.draft_folder import files_in
from torchkeep.weights.selecting import PRETRAINED_ENTRY

PROGRESS, FILES, PRETRAINED = "trainer", "files", PRETRAINED_ENTRY
WEIGHTS = ("model", "other_parameters")
OPTIMIZATION = ("optimizer", "scheduler", "scaler")
"""The entries that `save_only_model` leaves out."""
NAMES = (*WEIGHTS, *OPTIMIZATION, PROGRESS, FILES, PRETRAINED, "data", "loop", "callbacks", "ref_model")

_STATE_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
"""The fields of `TrainerState` that training changes, beside its history. The others follow from the arguments."""

_ONLY_REPORTING = ("transformers.integrations", "transformers.trainer_callback", "transformers.utils.notebook")
"""The modules whose callbacks log and display, or else export all their state."""

_WAYS_TO_READ_A_FILE = frozenset({"from_pretrained", "load", "load_file", "read", "read_bytes", "read_text"})


class TrainerProgress:
    """How far training is: the `TrainerState`, and the place in the loop.

    Attributes:
        epoch: The epoch in which the loop goes on.
        is_mid_epoch: Whether that epoch has begun.
        has_stopped_early: Whether a callback ended the run because of an evaluation.
        seconds_before: How long earlier processes trained.
        saved_max_steps: The last step, as the Trainer had worked it out when the loaded checkpoint was saved.
        evaluation_loaders: The evaluation sets whose persistent workers had been started.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._started = trainer, time.monotonic()
        self.epoch = 0
        self.is_mid_epoch = self.has_stopped_early = False
        self.seconds_before = 0.0
        self.saved_max_steps: int | None = None
        self.evaluation_loaders: list[str] = []
        self._history: str | None = None

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "state": {name: getattr(trainer.state, name) for name in (*_STATE_FIELDS, "max_steps")},
            "epoch": self.epoch,
            "is_mid_epoch": self.is_mid_epoch,
            "has_stopped_early": self.has_stopped_early,
            "evaluation_loaders": trainer_private.kept_evaluation_loaders(trainer),
            "history": None,
        }
        # These differ between the ranks only in their timings. As text, a long history costs a save next to nothing.
        if trainer.is_world_process_zero():
            seconds = self.seconds_before + time.monotonic() - self._started
            state["history"] = json.dumps({"seconds": seconds, "log_history": trainer.state.log_history})
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._take_state(state["state"])
        self.epoch, self.is_mid_epoch = state["epoch"], state["is_mid_epoch"]
        self.has_stopped_early, self.evaluation_loaders = state["has_stopped_early"], state["evaluation_loaders"]
        self._history = state["history"]

    def share_history(self) -> None:
        """Give every rank the history that rank 0 has loaded."""
        [text] = broadcast_object_list([self._history])
        history = json.loads(text)
        self._trainer.state.log_history, self.seconds_before = history["log_history"], history["seconds"]

    def take_stock_state(self, fields: Mapping[str, Any]) -> None:
        self._take_state(fields)
        self._trainer.state.log_history = fields["log_history"]

    def _take_state(self, fields: Mapping[str, Any]) -> None:
        self.saved_max_steps = fields["max_steps"]
        vars(self._trainer.state).update({name: fields[name] for name in _STATE_FIELDS if name in fields})


class NamedAttributes:
    """Some attributes of several objects. An object or attribute that only one side has is passed over.

    That lets a script gain or lose a callback between two starts.
    """

    def __init__(self, owners: Mapping[str, object], names_of: Callable[[Any], Iterable[str]]) -> None:
        self._owners, self._names_of = owners, names_of

    def state_dict(self) -> dict[str, dict[str, Any]]:
        return {
            key: {name: getattr(owner, name) for name in self._names_of(owner) if hasattr(owner, name)}
            for key, owner in self._owners.items()
        }

    def load_state_dict(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        for key, owner in self._owners.items():
            for name, value in state.get(key, {}).items():
                setattr(owner, name, value)


class CallbackStates:
    """What each callback declares as its state: its `state_dict`, or the attributes that it exports."""

    def __init__(self, callbacks: Mapping[str, Any]) -> None:
        self._with_state_dict = {key: each for key, each in callbacks.items() if live.kind_of(each)}
        exporting = {key: each for key, each in callbacks.items() if key not in self._with_state_dict}
        self._attributes = NamedAttributes(exporting, _exported_names)

    def state_dict(self) -> dict[str, Any]:
        state = {key: attributes for key, attributes in self._attributes.state_dict().items() if attributes}
        return state | {key: callback.state_dict() for key, callback in self._with_state_dict.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._attributes.load_state_dict(state)
        for key, callback in self._with_state_dict.items():
            if key in state:
                callback.load_state_dict(state[key])

    def take_exported(self, exported: Mapping[str, Any]) -> None:
        """Load the stock Trainer's `stateful_callbacks`, which has a list for callbacks of the same class."""
        states = [(name, each) for name, value in exported.items() for each in _as_list(value)]
        keys = _numbered(name for name, _ in states)
        self._attributes.load_state_dict(
            {key: state.get("attributes", {}) for key, (_, state) in zip(keys, states, strict=True)}
        )


class _Watched(Attributes):
    """Tells the watch which of an object's attributes are saved or harmless, even if those are none."""

    def __init__(self, owner: object, names: Collection[str]) -> None:
        super().__init__(owner, tuple(names))
        self.takes_all = False

    def present(self) -> dict[str, Any]:
        return {}  # so that the watch does not go into them


def callbacks_of(trainer: Any) -> dict[str, Any]:
    callbacks = trainer.callback_handler.callbacks
    return dict(zip(_numbered(type(each).__name__ for each in callbacks), callbacks, strict=True))


def loop_entry(trainer: Any) -> NamedAttributes:
    return NamedAttributes({"trainer": trainer}, trainer_private.loop_state_names)


def watched_objects(trainer: Any) -> dict[str, Any]:
    known = {*trainer_private.names_needing_no_watch(trainer), *trainer_private.loop_state_names(trainer)}
    watched: dict[str, Any] = {
        "trainer": _Watched(trainer, known),
        "trainer.state": _Watched(trainer.state, vars(type(trainer.state)())),
    }
    for key, callback in callbacks_of(trainer).items():
        if live.kind_of(callback):
            watched[key] = callback
        elif not type(callback).__module__.startswith(_ONLY_REPORTING):
            watched[key] = _Watched(callback, {*_exported_names(callback), *_names_kept_in_files(callback)})
    return watched


def model_entry(trainer: Any) -> nn.Module | Subset:
    """The model or, if it has PEFT adapters, what cannot be had from its base."""
    model: Any = unwrap(trainer.model)
    if not getattr(model, "peft_config", None):
        return trainer.model_wrapped
    # An adapter that is frozen is no part of the base either.
    in_adapters = [name for name in named_state(model) if not model.peft_config.keys().isdisjoint(name.split("."))]
    return Subset(trainer.model_wrapped, subset(model).names.union(in_adapters))


def other_parameters(trainer: Any) -> dict[str, Any]:
    """What the optimizer trains outside the model, such as a loss's parameters, by the way to it from the trainer."""
    if trainer.is_deepspeed_enabled:  # its optimizer is made from the model, and holds flat copies of its own
        return {}
    in_the_model = set(map(id, trainer.model.parameters()))
    others = {id(each): each for each in optimized_parameters(trainer.optimizer) if id(each) not in in_the_model}
    named: dict[str, Any] = {}
    for path, value in live.walk(vars(trainer)) if others else ():
        found = value.named_parameters(path) if isinstance(value, nn.Module) else [(path, value)]
        named |= {name: others.pop(id(parameter)) for name, parameter in found if id(parameter) in others}
    return named | {str(index): parameter for index, parameter in enumerate(others.values())}


def pretrained_files(trainer: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes beside the weights, for an export to take."""
    model: Any = unwrap(trainer.model)
    parts: list[Any] = [trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)]
    if getattr(model, "peft_config", None):
        config = copy.copy(model.peft_config[_as_list(_active_adapters(model))[0]])
        config.inference_mode = True
        parts.append(config)
    elif isinstance(model, PreTrainedModel):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], model.dtype
        parts += [config, model.generation_config if model.can_generate() else None]
    with tempfile.TemporaryDirectory() as folder:
        for part in parts:
            if hasattr(part, "save_pretrained"):
                part.save_pretrained(folder)
        return files_in(Path(folder))


def _active_adapters(model: Any) -> Any:
    """PEFT's models have a property of this name, and those of transformers a method."""
    return model.active_adapters() if callable(model.active_adapters) else model.active_adapters


def _exported_names(callback: object) -> list[str]:
    if not isinstance(callback, ExportableState):
        return []
    return list(callback.state().get("attributes", {}))


def _names_kept_in_files(callback: object) -> set[str]:
    """What a callback's code uses both when the Trainer saves and, reading a file, when training begins."""
    at_the_start = names_used_by(callback, "on_train_begin")
    if at_the_start.isdisjoint(_WAYS_TO_READ_A_FILE):
        return set()
    return at_the_start & names_used_by(callback, "on_save")


def _numbered(names: Iterable[str]) -> list[str]:
    """The second of one name is "name_1", and so on."""
    counts: Counter[str] = Counter()
    keys = []
    for name in names:
        keys.append(f"{name}_{counts[name]}" if counts[name] else name)
        counts[name] += 1
    return keys


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
