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
_STOCK_PARAMETERS = {
    *inspect.signature(INSTALLED[0].callbacks.ModelCheckpoint).parameters,
    "period",
    "every_n_val_epochs",
}


def checkpoint_options(place: str, params: Mapping[str, Any], monitor: str | None) -> dict[str, Any]:
    """The arguments of `KeepCheckpoint`. Any that `ModelCheckpoint` lacks, such as `mirror`, is passed on as it is."""
    monitor = params.get("monitor", monitor)
    left = {key: value for key, value in params.items() if value is not None and key != "monitor"}
    left.pop("save_last", None)  # the newest always stays
    options: dict[str, Any] = {}
    with blamed_on(place):
        if "dirpath" in left:
            options["directory"] = left.pop("dirpath")
        interval = left.pop("train_time_interval", None)
        if interval:
            options["every"] = interval if isinstance(interval, timedelta) else timedelta(seconds=interval)
        steps = left.pop("every_n_train_steps", None)
        if steps:
            options["every"] = whole_number("every_n_train_steps", steps, least=1)
        epochs = left.pop("every_n_epochs", None)
        if epochs:
            options["every_n_epochs"] = epochs
        rules = _rules(left, monitor, steps)
        options["keep"] = list(as_rules(left.pop("keep", None)) or rules)
    return options | _without_stock_parameters(place, left)


def _rules(left: dict[str, Any], monitor: str | None, steps: int | None) -> list[Rule]:
    """The rules for `save_top_k`, `mode` and `save_weights_only`, which are taken out of `left`."""
    count = whole_number("save_top_k", left.pop("save_top_k", 3 if monitor else 1), least=-1)
    mode, keeps_all = left.pop("mode", "min"), count == -1
    # The newest is always kept whole, so weights alone can be asked only of a rule that keeps older ones.
    keeps_older = (keeps_all and steps) or (count > 0 and monitor)
    entries = None
    if keeps_older and left.pop("save_weights_only", False):
        entries = ["model"]
    if count > 1 and not monitor:
        return [Last(count)]
    rules: list[Rule] = [Last(1)]
    if keeps_all:
        rules.append(Every(steps, entries=entries) if steps and entries else Last(2**31))
    if monitor and count != 0:
        rules.append(Best(monitor, mode=mode, k=max(count, 1), entries=entries))
    return rules


def series_rule(place: str, params: Mapping[str, Any]) -> Every:
    """The rule for a second `ModelCheckpoint`, which keeps a checkpoint every so many steps for ever."""
    left = {key: value for key, value in params.items() if value is not None and (key, value) != ("save_top_k", -1)}
    with blamed_on(place):
        entries = ["model"] if left.pop("save_weights_only", True) else None
        steps = whole_number("every_n_train_steps", left.pop("every_n_train_steps", 10_000), least=1)
    unknown = _without_stock_parameters(place, left)
    if unknown:
        raise UsageError(f"{place} in the config takes every_n_train_steps, and no {', '.join(unknown)}.")
    return Every(steps, entries=entries)


def _without_stock_parameters(place: str, params: dict[str, Any]) -> dict[str, Any]:
    meaningless = [key for key, value in params.items() if key in _STOCK_PARAMETERS and value is not False]
    if meaningless:
        warn(
            f"{place} in the config: {', '.join(meaningless)} has no meaning here, and can be removed. "
            "Checkpoints are named for their step, and the newest is always kept whole so that the run can resume."
        )
    return {key: value for key, value in params.items() if key not in _STOCK_PARAMETERS}
