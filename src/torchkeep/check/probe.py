"""The part of `torchkeep check` that runs inside the script, as the observer of each of its sessions."""

import gc
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from torchkeep.catalog.retention import Last
from torchkeep.check.points import EpochPlace, has_gone_far_enough, is_worth_an_extra_save
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import UsageError
from torchkeep.loader.resumable import ResumableLoader, completed_epochs
from torchkeep.state import live
from torchkeep.state.handlers.scheduler import scheduled_by
from torchkeep.state.selections import Attributes
from torchkeep.state.stored_names import class_name, own_class_name
from torchkeep.training.settings import OBSERVER_VARIABLE, Settings

_ORDERS_VARIABLE = "_TORCHKEEP_CHECK"
_STEPS_IN_PLACE_OF_A_TIME = 7
_OFTEN_FORGOTTEN = {"optimizer": torch.optim.Optimizer, "scheduler": LRScheduler, "scaler": torch.amp.GradScaler}

_states: list[Mapping[str, Any]] = []
"""Those of all the script's sessions, since one may save what another leaves out."""


@dataclass(frozen=True)
class Orders:
    """What the check tells the script that it starts."""

    directory: str
    """The only place in which the script may save."""
    notes: str
    """The file to which the probe appends a line of JSON after each save."""
    saves: int | None
    """After how many saves of its own to end the script. With `None`, once it has passed the points to resume from."""
    until: Mapping[str, int]
    """For a run's path in the directory, a step at which to end the script sooner."""

    def as_environment(self) -> dict[str, str]:
        return {OBSERVER_VARIABLE: f"{__name__}:{observe.__name__}", _ORDERS_VARIABLE: json.dumps(asdict(self))}


def observe(settings: Settings) -> Settings:
    """Change a session's settings so that it keeps every checkpoint, and writes only in the scratch directory."""
    orders = Orders(**json.loads(os.environ[_ORDERS_VARIABLE]))
    place = settings.directory.local_path
    if place is None or not place.resolve().is_relative_to(orders.directory):
        raise UsageError(
            f"The script saves to {settings.directory.location()}, which `torchkeep check` must leave alone. "
            "Make it save inside the directory that it gets for {dir}."
        )
    every = settings.every
    if isinstance(every, timedelta):  # by the clock, two runs would not save at the same steps
        every = _STEPS_IN_PLACE_OF_A_TIME
    return replace(
        settings,
        spare=None,
        mirror=None,
        rules=(*(settings.rules or ()), Last(2**31)),  # the script's own stay, since `Best` also decides when to save
        every=every,
        observer=CheckProbe(orders, str(place.resolve().relative_to(orders.directory)), every),
    )


class CheckProbe:
    """Notes where each save falls and what the script leaves out of its state, and ends the script after a few saves.

    Args:
        run: The path of the session's run in the directory.
    """

    def __init__(self, orders: Orders, run: str, every: int | None) -> None:
        self._orders, self._run, self._every = orders, run, every
        self._own_saves: dict[int, EpochPlace | None] = {}
        """By step, the saves that the script would have made without the check."""
        self._has_asked_for_save = False

    def opened(self, state: Mapping[str, Any]) -> None:
        _states.append(state)

    def wants_save(self, step: int, epoch: int | None, communicator: Communicator) -> bool:
        """Ask for a save at a point that the script's own would miss. A signal could have caused one there."""
        if len(_states) > 1 or step == 0:  # several Checkpointers may count on saving together
            return False
        self._has_asked_for_save = communicator.ask_rank_0(
            "checking the script", lambda: is_worth_an_extra_save(step, _place_now(epoch), self._every)
        )
        return self._has_asked_for_save

    def saved(self, step: int, epoch: int | None, unsaved: Sequence[str], communicator: Communicator) -> None:
        place = _place_now(epoch)
        if step > 0 and not self._has_asked_for_save:
            self._own_saves[step] = place
        self._has_asked_for_save = False
        stops = communicator.broadcast(self._should_stop(step))  # the ranks' loaders may differ in length
        note = {"run": self._run, "step": step, "stopped": stops, "left_out": _left_out(), "unsaved": list(unsaved)}
        if place is not None and communicator.is_rank_0:
            note["place"] = asdict(place)
        with open(self._orders.notes, "a", encoding="utf-8") as notes:
            notes.write(json.dumps(note) + "\n")
        if stops:
            raise SystemExit(0)  # a launcher would restart after a failure, and a script may requeue on `Preempted`

    def _should_stop(self, step: int) -> bool:
        if self._run in self._orders.until and step >= self._orders.until[self._run]:
            return True
        if self._orders.saves is None:
            return has_gone_far_enough(list(self._own_saves.values()))
        return len(self._own_saves) >= self._orders.saves


def _place_now(epoch: int | None) -> EpochPlace | None:
    """Where the script is in its data, by its first resumable loader, by Lightning, or by the epoch that it gave."""
    values = [value for state in _states for value in live.entries_of(state).values()]
    for loader in _of_class(ResumableLoader, values):
        return EpochPlace.of_loader(completed_epochs(loader), loader.position, _length_of(loader))
    if epoch is None:
        return None
    for value in values:
        if class_name(type(value)) == own_class_name("Loops"):
            if value.state_dict().get("mid_epoch", True):
                return EpochPlace(epoch, is_at_end=False)
            return EpochPlace(epoch - 1, is_at_end=True)  # Lightning has counted the epoch by then
    return EpochPlace(epoch, is_at_end=None)


def _length_of(loader: ResumableLoader[Any]) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _left_out() -> dict[str, str]:
    """For each kind of thing that the script has made and no state names, the name of its class."""
    saved = [value for state in _states for _, value in live.walk(live.entries_of(state))]
    if any(type(value).__module__.startswith("torchkeep.lightning") for value in saved):
        return {}  # the callback takes them all from the trainer
    # Accelerate wraps a scheduler in one of its own.
    saved += [value.scheduler for value in saved if scheduled_by(value) and hasattr(value, "scheduler")]
    saved += [accelerator.scaler for accelerator in _accelerators_among(saved)]
    made = gc.get_objects()

    left_out = {}
    for name, kind in _OFTEN_FORGOTTEN.items():
        # Schedulers and optimizers may be nested, so those that work on the same parameters count as one.
        covered = {_subject_of(value) for value in _of_class(kind, saved)}
        for value in _of_class(kind, made):
            if _subject_of(value) not in covered and getattr(value, "_enabled", True):
                left_out[name] = type(value).__name__
    if _leaves_out_accumulation_count(saved, made):
        left_out["accumulation count"] = "Accelerator.step"
    if not _of_class(ResumableLoader, saved):
        plain_loaders = _of_class(DataLoader, made)
        if _of_class(ResumableLoader, made):
            left_out["wrapped loader"] = ResumableLoader.__name__
        elif plain_loaders:
            left_out["loader"] = type(plain_loaders[0]).__name__
    return left_out


def _leaves_out_accumulation_count(saved: list[Any], made: list[Any]) -> bool:
    counted = {id(value.owner) for value in _of_class(Attributes, saved) if "step" in value.names}
    counted.update(map(id, _accelerators_among(saved)))
    return any(each.gradient_accumulation_steps > 1 and id(each) not in counted for each in _accelerators_among(made))


def _accelerators_among(values: Iterable[Any]) -> list[Any]:
    accelerate = sys.modules.get("accelerate")
    if accelerate is None:
        return []
    return _of_class(accelerate.Accelerator, values)


def _of_class(kind: type, values: Iterable[Any]) -> list[Any]:
    return [value for value in values if issubclass(type(value), kind)]  # `isinstance` would wake lazy proxies


def _subject_of(value: Any) -> int:
    """Identifies an optimizer or scheduler by its first parameter, and anything else by itself."""
    groups = getattr(getattr(value, "optimizer", value), "param_groups", ())
    return id(next((parameter for group in groups for parameter in group["params"]), value))
