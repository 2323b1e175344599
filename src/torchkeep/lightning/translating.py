"""The parameters of Lightning's `ModelCheckpoint`, as those of one `KeepCheckpoint`."""

import inspect
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from torchkeep.catalog.retention import Best, Every, Last, Rule, as_rules, whole_number
from torchkeep.errors import UsageError, warn
from torchkeep.lightning.packages import INSTALLED
from torchkeep.lightning.targets import blamed_on

# `period` and `every_n_val_epochs` are from Lightning 1.
_THEIRS = {*inspect.signature(INSTALLED[0].callbacks.ModelCheckpoint).parameters, "period", "every_n_val_epochs"}


def checkpoint_options(place: str, params: Mapping[str, Any], monitor: str | None) -> dict[str, Any]:
    """What is not `ModelCheckpoint`'s, such as `mirror`, is passed on as it is."""
    monitor = params.get("monitor", monitor)
    left = {key: value for key, value in params.items() if value is not None and key != "monitor"}
    left.pop("save_last", None)  # the newest always stays
    options: dict[str, Any] = {}
    with blamed_on(place):
        if "dirpath" in left:
            options["directory"] = left.pop("dirpath")
        if interval := left.pop("train_time_interval", None):
            options["every"] = interval if isinstance(interval, timedelta) else timedelta(seconds=interval)
        if steps := left.pop("every_n_train_steps", None):
            options["every"] = whole_number("every_n_train_steps", steps, least=1)
        if epochs := left.pop("every_n_epochs", None):
            options["every_n_epochs"] = epochs
        count = whole_number("save_top_k", left.pop("save_top_k", 3 if monitor else 1), least=-1)
        mode, rules = left.pop("mode", "min"), list[Rule]([Last(1)])
        has_older = (count == -1 and steps) or (count > 0 and monitor)
        entries = ["model"] if has_older and left.pop("save_weights_only", False) else None
        if count == -1:
            rules.append(Every(steps, entries=entries) if entries else Last(2**31))
        if monitor and count:
            rules.append(Best(monitor, mode=mode, k=max(count, 1), entries=entries))
        elif count > 1:
            rules = [Last(count)]
        options["keep"] = [*(as_rules(left.pop("keep", None)) or rules)]
    return options | _without_theirs(place, left)


def series_rule(place: str, params: Mapping[str, Any]) -> Every:
    left = {key: value for key, value in params.items() if value is not None and (key, value) != ("save_top_k", -1)}
    with blamed_on(place):
        entries = ["model"] if left.pop("save_weights_only", True) else None
        steps = whole_number("every_n_train_steps", left.pop("every_n_train_steps", 10_000), least=1)
    if unknown := _without_theirs(place, left):
        raise UsageError(f"{place} in the config takes every_n_train_steps, and no {', '.join(unknown)}.")
    return Every(steps, entries=entries)


def _without_theirs(place: str, params: dict[str, Any]) -> dict[str, Any]:
    if idle := [key for key, value in params.items() if key in _THEIRS and value is not False]:
        warn(
            f"{place} in the config: {', '.join(idle)} has no meaning here, and can be removed. "
            "Checkpoints are named for their step, and the newest is always kept whole so that the run can resume."
        )
    return {key: value for key, value in params.items() if key not in _THEIRS}
