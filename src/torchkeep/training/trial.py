"""What a Checkpointer does differently while `torchkeep check` runs the script."""

import gc
import json
import os
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from torchkeep.catalog.history import History
from torchkeep.catalog.retention import Last
from torchkeep.errors import UsageError
from torchkeep.loader.resumable import ResumableLoader
from torchkeep.state import live
from torchkeep.state.optimizers import scheduled_by
from torchkeep.state.selections import Attributes
from torchkeep.training.cadence import Cadence

VARIABLE = "_TORCHKEEP_CHECK"
"""JSON: the scratch `directory`, the file for `notes`, the number of `saves`, and by run the step to go `until`."""
_STEPS_FOR_A_TIME = 7

_states: list[Mapping[str, Any]] = []
"""What one Checkpointer of a script leaves out, another may save."""


class Trial:
    """Keeps every checkpoint, writes nowhere but in the scratch directory, and ends the script after a few saves."""

    def __init__(self, orders: str, history: History, state: Mapping[str, Any], every: int | timedelta | None) -> None:
        self._orders, place = json.loads(orders), history.store.local_path
        if place is None or not place.resolve().is_relative_to(self._orders["directory"]):
            raise UsageError(
                f"The script saves to {history.store.location()}, which `torchkeep check` must leave alone. "
                "Make it save inside the directory that it gets for {dir}."
            )
        self._until = self._orders["until"].get(str(place.resolve().relative_to(self._orders["directory"])))
        self._steps: set[int] = set()
        # The script's rules stay, since `Best` also decides when to save.
        self.history = History(history.store, (*(history.rules or ()), Last(2**31)))
        # By the clock, two runs would not save at the same steps.
        self.cadence = Cadence(_STEPS_FOR_A_TIME if isinstance(every, timedelta) else every)
        _states.append(state)

    def after_save(self, step: int, wait: Callable[[], None]) -> None:
        wait()
        self._steps |= {step} - {0}
        stops = len(self._steps) >= self._orders["saves"] or (self._until is not None and step >= self._until)
        with open(self._orders["notes"], "a", encoding="utf-8") as notes:
            notes.write(json.dumps({"stopped": stops, "left_out": _left_out()}) + "\n")
        if stops:
            raise SystemExit(0)  # a launcher would restart after a failure, and a script may requeue on `Preempted`


def begin(history: History, state: Mapping[str, Any], every: int | timedelta | None) -> Trial | None:
    orders = os.environ.get(VARIABLE)
    return Trial(orders, history, state, every) if orders else None


def _left_out() -> dict[str, str]:
    """For each kind of thing that the script has made and no state names, the name of its class."""
    saved = [value for state in _states for _, value in live.walk(live.entries_of(state))]
    if any(type(value).__module__.startswith("torchkeep.lightning") for value in saved):
        return {}  # the callback takes them all from the trainer
    saved += [value.scheduler for value in saved if scheduled_by(value) and hasattr(value, "scheduler")]  # Accelerate's
    everything = gc.get_objects()

    def among(values: list[Any], kind: type) -> list[Any]:
        return [value for value in values if issubclass(type(value), kind)]  # `isinstance` would wake lazy proxies

    kinds = {"optimizer": torch.optim.Optimizer, "scheduler": LRScheduler, "scaler": torch.amp.GradScaler}
    found = {}
    for name, kind in kinds.items():
        # Schedulers and optimizers may be nested, so those that work on the same thing count as one.
        covered = {_subject(value) for value in among(saved, kind)}
        for value in among(everything, kind):
            if _subject(value) not in covered and getattr(value, "_enabled", True):
                found[name] = type(value).__name__
    if accelerate := sys.modules.get("accelerate"):
        counted = {id(value.owner) for value in among(saved, Attributes) if "step" in value.names}
        for value in among(everything, accelerate.Accelerator):
            if value.gradient_accumulation_steps > 1 and id(value) not in counted:
                found["accumulation count"] = "Accelerator.step"
    if not among(saved, ResumableLoader):
        if among(everything, ResumableLoader):
            found["wrapped loader"] = ResumableLoader.__name__
        elif loaders := among(everything, DataLoader):
            found["loader"] = type(loaders[0]).__name__
    return found


def _subject(value: Any) -> int:
    groups = getattr(getattr(value, "optimizer", value), "param_groups", ())
    return id(next((parameter for group in groups for parameter in group["params"]), value))
