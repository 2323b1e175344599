"""The running values of torchmetrics' metrics, which their `state_dict` leaves out.

Every use of torchmetrics' private parts is here. It is tested with torchmetrics 1.9.
"""

import sys
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn

from torchkeep.names import listed
from torchkeep.state.handlers.protocol import PlanContext
from torchkeep.state.libraries import class_if_imported, is_imported
from torchkeep.state.wrappers import ModuleContents

# What a metric keeps beside its registered states. The first is in all, and the others in one wrapper or two.
_COUNTERS = ("_update_count", "_num_vals_seen", "min_val", "max_val")
_CACHES = ("_computed", "_forward_cache")
# A collection works these out again at its next update, from the states of its metrics.
_GROUPING = ("_groups", "_groups_checked", "_state_is_copy")


def running_values(contents: ModuleContents) -> dict[str, Any]:
    """Return what is to be stored of each metric in a model, by the prefix of its names."""
    stored = {}
    for prefix, metric in _metrics_in(contents).items():
        persistent = metric._persistent
        names = [name for name in _running_names(metric) if not persistent.get(name)]
        stored[prefix] = {"form": _form_of(metric), "values": {name: getattr(metric, name) for name in names}}
    return stored


def restored_attributes(module: nn.Module) -> list[str]:
    """Return the attributes of this one module that are right again once its running values are restored."""
    if _is_a(module, "Metric"):
        return [*_running_names(module), *_CACHES]
    if _is_a(module, "MetricCollection"):
        return list(_GROUPING)
    if _is_a(module, "MetricTracker"):
        return ["_increment_called"]
    return []


def plan_running_values(stored: dict[str, Any], contents: ModuleContents, path: str, context: PlanContext) -> None:
    """Plan to restore what `running_values` gave. A script may change its metrics, so a misfit is only a warning."""
    metrics = _metrics_in(contents) | _plan_trackers(stored, contents, path, context)
    lost = []
    for prefix, saved in stored.items():
        metric_path = f"{path}.{prefix}".removesuffix(".")
        metric = metrics.get(prefix)
        if metric is None or saved["form"] != _form_of(metric):
            lost.append(metric_path)
            continue
        live = {name: getattr(metric, name) for name in _running_names(metric)}
        values = context.value(saved["values"], live, metric_path, in_place=False)
        context.plan.load_by("object", metric_path, partial(_load, metric, values))
    if lost:
        message = (
            f"The running values of {listed(lost)} in {context.plan.report.source} are not restored, as the state has "
            "no such metric now. To keep them, build the same metrics before resuming."
        )
        context.plan.inexact.append(message)


def _plan_trackers(
    stored: dict[str, Any], contents: ModuleContents, path: str, context: PlanContext
) -> dict[str, nn.Module]:
    """Plan to give each `MetricTracker` as many copies of its metric as it had. Return the new metrics by prefix."""
    metrics: dict[str, nn.Module] = {}
    if not stored:
        return metrics
    for prefix, tracker in contents.modules.items():
        if not _is_a(tracker, "MetricTracker") or not any(name.startswith(prefix) for name in stored):
            continue
        # Its first layer is the metric that it copies, and the copies are numbered from 1.
        names = {name.removeprefix(prefix).partition(".")[0] for name in stored if name.startswith(prefix)}
        copies = [deepcopy(tracker.get_submodule("_base_metric")) for _ in range(sum(map(str.isdigit, names)))]
        for number, copy in enumerate(copies, 1):
            for name, metric in _metrics_in(ModuleContents(copy)).items():
                metrics[f"{prefix}{number}.{name}"] = metric
        context.plan.then("object", path, partial(_set_copies, tracker, copies))
    return metrics


def _set_copies(tracker: Any, copies: list[nn.Module]) -> None:
    for name in [name for name in dict(tracker.named_children()) if name.isdigit()]:
        delattr(tracker, name)
    tracker.extend(copies)
    tracker._increment_called = bool(copies)


def _load(metric: nn.Module, values: dict[str, Any]) -> None:
    for name in _running_names(metric):
        if name in values:
            setattr(metric, name, _unshared(values[name]))
    for name in _CACHES:
        setattr(metric, name, None)


def _unshared(value: Any) -> Any:
    """The metrics of a collection share their states. A new collection updates each, and so would count twice."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value


def _metrics_in(contents: ModuleContents) -> dict[str, Any]:
    if not is_imported("torchmetrics"):
        return {}
    metric_class = sys.modules["torchmetrics"].Metric
    # Asking the class's bases is several times quicker than `isinstance` with an abstract class.
    return {prefix: module for prefix, module in contents.modules.items() if metric_class in type(module).__mro__}


def _is_a(module: nn.Module, class_name: str) -> bool:
    return isinstance(module, class_if_imported("torchmetrics", class_name))


def _running_names(metric: Any) -> list[str]:
    defaults = metric._defaults
    return [*defaults, *(name for name in _COUNTERS if name in vars(metric) and name not in defaults)]


def _form_of(metric: Any) -> list[Any]:
    """Return what two metrics have in common if one can go on from the other's values."""
    shapes = {name: list(getattr(default, "shape", ())) for name, default in metric._defaults.items()}
    return [type(metric).__qualname__, shapes]
