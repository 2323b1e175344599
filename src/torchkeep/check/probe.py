"""The part of `torchkeep check` that runs inside the script, as the observer of each of its sessions."""

import gc
import json
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from torchkeep.catalog.retention import Last
from torchkeep.errors import UsageError
from torchkeep.loader.resumable import ResumableLoader
from torchkeep.state import live
from torchkeep.state.handlers.scheduler import scheduled_by
from torchkeep.state.selections import Attributes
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
    saves: int
    """After how many saves to end the script."""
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
        observer=CheckProbe(orders, run=str(place.resolve().relative_to(orders.directory))),
    )


class CheckProbe:
    """Notes what the script leaves out of its state, and ends the script after a few saves."""

    def __init__(self, orders: Orders, run: str) -> None:
        self._orders, self._last_step = orders, orders.until.get(run)
        self._steps: set[int] = set()

    def opened(self, state: Mapping[str, Any]) -> None:
        _states.append(state)

    def saved(self, step: int) -> None:
        if step > 0:
            self._steps.add(step)
        stops = len(self._steps) >= self._orders.saves or (self._last_step is not None and step >= self._last_step)
        with open(self._orders.notes, "a", encoding="utf-8") as notes:
            notes.write(json.dumps({"stopped": stops, "left_out": _left_out()}) + "\n")
        if stops:
            raise SystemExit(0)  # a launcher would restart after a failure, and a script may requeue on `Preempted`


def _left_out() -> dict[str, str]:
    """For each kind of thing that the script has made and no state names, the name of its class."""
    saved = [value for state in _states for _, value in live.walk(live.entries_of(state))]
    if any(type(value).__module__.startswith("torchkeep.lightning") for value in saved):
        return {}  # the callback takes them all from the trainer
    # Accelerate wraps a scheduler in one of its own.
    saved += [value.scheduler for value in saved if scheduled_by(value) and hasattr(value, "scheduler")]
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
    accelerate = sys.modules.get("accelerate")
    if accelerate is None:
        return False
    counted = {id(value.owner) for value in _of_class(Attributes, saved) if "step" in value.names}
    accelerators = _of_class(accelerate.Accelerator, made)
    return any(each.gradient_accumulation_steps > 1 and id(each) not in counted for each in accelerators)


def _of_class(kind: type, values: Iterable[Any]) -> list[Any]:
    return [value for value in values if issubclass(type(value), kind)]  # `isinstance` would wake lazy proxies


def _subject_of(value: Any) -> int:
    """Identifies an optimizer or scheduler by its first parameter, and anything else by itself."""
    groups = getattr(getattr(value, "optimizer", value), "param_groups", ())
    return id(next((parameter for group in groups for parameter in group["params"]), value))
