"""The points from which the check resumes, and the observer that leads the script's sessions to them.

A script can resume exactly in its first epoch and never afterwards, so one resume proves little.
"""

import gc
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from torchkeep.catalog.retention import Last
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import UsageError
from torchkeep.loader.pipeline import length_of
from torchkeep.loader.resumable import ResumableLoader, completed_epochs
from torchkeep.state import live
from torchkeep.state.handlers.accelerator import accelerator_class
from torchkeep.state.handlers.scheduler import scheduled_by
from torchkeep.state.selections import Attributes
from torchkeep.state.stored_names import is_lightnings_loops
from torchkeep.state.unsaved import LossWarning
from torchkeep.training.settings import OBSERVER_VARIABLE, Settings

FIRST_CHECKPOINT = "the first checkpoint"
MID_FIRST_EPOCH = "the middle of the first epoch"
EPOCH_END = "an epoch's end"
LATER_EPOCH = "a later epoch"
LATER_CHECKPOINT = "a later checkpoint"
"""It stands in for a later epoch that cannot be reached."""

WANTED = (MID_FIRST_EPOCH, EPOCH_END, LATER_EPOCH)
"""The check says so if it could not reach one of these."""

_FEWEST_SAVES = 3
_MOST_SAVES = 30
_MOST_SAVES_IN_AN_EPOCH_OF_UNKNOWN_LENGTH = 10
_BATCHES_BEFORE_AN_EXTRA_SAVE = 2

_ORDERS_VARIABLE = "_TORCHKEEP_CHECK"
_STEPS_IN_PLACE_OF_A_TIME = 7
_OFTEN_FORGOTTEN = {"optimizer": torch.optim.Optimizer, "scheduler": LRScheduler, "scaler": torch.amp.GradScaler}

_states: list[Mapping[str, Any]] = []
"""Those of all the script's sessions, since one may save what another leaves out."""


@dataclass(frozen=True)
class EpochPlace:
    """Where in the data a save falls."""

    epoch: int
    """The one that it is in, or at the end of. The first is 0."""
    is_at_end: bool | None
    """It is `None` if the script says no more than its epoch."""
    position: int | None = None
    """The number of batches that have been taken in that epoch."""
    length: int | None = None

    @classmethod
    def of_loader(cls, completed_epochs: int, position: int, length: int | None) -> "EpochPlace":
        if position == 0 and completed_epochs > 0:  # the loop over the epoch has ended
            return cls(completed_epochs - 1, True, length, length)
        return cls(completed_epochs, position == length, position, length)

    @property
    def is_in_the_middle(self) -> bool:
        return self.is_at_end is False and self.position != 0


def _is_worth_an_extra_save(step: int, place: EpochPlace | None, every: int | None) -> bool:
    """Tell whether this is a point that a script which saves `every` so many steps may never save at.

    Nothing else may decide it, because a resumed run has to save wherever the unbroken one did.
    """
    if place is None or place.is_at_end is None:
        return False
    if place.is_at_end:
        return place.epoch == 0
    if every is not None and (place.length is None or every < place.length):
        return False
    if place.position is None:
        return step == _BATCHES_BEFORE_AN_EXTRA_SAVE
    return place.epoch <= 1 and place.position == _BATCHES_BEFORE_AN_EXTRA_SAVE


def _has_gone_far_enough(saves: Sequence[EpochPlace | None]) -> bool:
    """Tell whether an unbroken run that has made these saves has passed each point that it can be expected to."""
    if len(saves) < _FEWEST_SAVES:
        return False
    first, previous, last = saves[0], saves[-2], saves[-1]
    if first is None or previous is None or last is None or len(saves) >= _MOST_SAVES:
        return True
    if last.epoch > 0:
        # It goes on into the third epoch, since what a resume in the second has lost may show only at the next start.
        return previous.epoch >= 1 and last.epoch >= 2
    if last.position is None or last.length is None:
        return len(saves) >= _MOST_SAVES_IN_AN_EPOCH_OF_UNKNOWN_LENGTH
    batches_before_the_last_save = last.position / len(saves) * (_MOST_SAVES - 1)
    return batches_before_the_last_save <= last.length


def choose_points(places: Mapping[int, EpochPlace | None]) -> dict[str, int]:
    """Return the step of each point that was reached. `places` has the steps that can be resumed from, in order."""
    steps = list(places)
    known = {step: place for step, place in places.items() if place is not None}
    first_epoch = 0
    if known and known[min(known)].is_at_end is None:  # a script may count its own epochs from 1
        first_epoch = known[min(known)].epoch
    later = [step for step, place in known.items() if place.epoch > first_epoch]
    candidates = {
        FIRST_CHECKPOINT: steps,
        MID_FIRST_EPOCH: [step for step, place in known.items() if place.epoch == 0 and place.is_in_the_middle],
        EPOCH_END: [step for step, place in known.items() if place.is_at_end],
        LATER_EPOCH: [step for step in later if known[step].is_in_the_middle] + later,
    }
    if not later and len(steps) > 1:
        candidates[LATER_CHECKPOINT] = steps[-1:]
    return {point: found[0] for point, found in candidates.items() if found}


def why_not_reached(point: str, places: Mapping[int, EpochPlace | None]) -> str:
    known = [place for place in places.values() if place is not None]
    knows_positions = any(place.is_at_end is not None for place in known)
    if not known or not (knows_positions or point == LATER_EPOCH):
        return "the state has no resumable loader to tell where in an epoch a save falls"
    if point == LATER_EPOCH or not any(place.epoch > 0 or place.is_at_end for place in known):
        return "the run did not get far enough past it. Give the script shorter or more epochs, or raise --saves"
    return "the script made no checkpoint there. Have it save there, or call maybe_save after every batch"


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
            "checking the script", lambda: _is_worth_an_extra_save(step, _place_now(epoch), self._every)
        )
        return self._has_asked_for_save

    def saved(self, step: int, epoch: int | None, unsaved: Sequence[LossWarning], communicator: Communicator) -> None:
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
            return _has_gone_far_enough(list(self._own_saves.values()))
        return len(self._own_saves) >= self._orders.saves


def _place_now(epoch: int | None) -> EpochPlace | None:
    """Where the script is in its data, by its first resumable loader, by Lightning, or by the epoch that it gave."""
    values = [value for state in _states for value in live.entries_of(state).values()]
    for loader in _of_class(ResumableLoader, values):
        return EpochPlace.of_loader(completed_epochs(loader), loader.position, length_of(loader))
    if epoch is None:
        return None
    for value in values:
        if is_lightnings_loops(value):
            if value.state_dict().get("mid_epoch", True):
                return EpochPlace(epoch, is_at_end=False)
            return EpochPlace(epoch - 1, is_at_end=True)  # Lightning has counted the epoch by then
    return EpochPlace(epoch, is_at_end=None)


def _left_out() -> dict[str, str]:
    """For each kind of thing that the script has made and no state names, the name of its class."""
    saved = [value for state in _states for _, value in live.walk(live.entries_of(state))]
    if any(map(is_lightnings_loops, saved)):
        return {}  # the callback takes them all from the trainer
    # Accelerate wraps a scheduler in one of its own.
    saved += [value.scheduler for value in saved if scheduled_by(value) and hasattr(value, "scheduler")]
    saved += [accelerator.scaler for accelerator in _accelerators_among(saved)]
    kinds = (*_OFTEN_FORGOTTEN.values(), ResumableLoader, DataLoader, accelerator_class())
    made = _of_class(kinds, gc.get_objects())

    left_out = {}
    for name, kind in _OFTEN_FORGOTTEN.items():
        # Schedulers and optimizers may be nested, so those that work on the same parameters count as one.
        covered = {_subject_of(value) for value in _of_class(kind, saved)}
        for value in _of_class(kind, made):
            is_disabled = isinstance(value, torch.amp.GradScaler) and not value.is_enabled()
            if _subject_of(value) not in covered and not is_disabled:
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
    return _of_class(accelerator_class(), values)


def _of_class(kind: type | tuple[type, ...], values: Iterable[Any]) -> list[Any]:
    return [value for value in values if issubclass(type(value), kind)]  # `isinstance` would wake lazy proxies


def _subject_of(value: Any) -> int:
    """Identifies an optimizer or scheduler by its first parameter, and anything else by itself."""
    groups = getattr(getattr(value, "optimizer", value), "param_groups", ())
    return id(next((parameter for group in groups for parameter in group["params"]), value))
