"""An optimizer's state by parameter name, so that it can never land on the wrong parameter."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchkeep.errors import warn
from torchkeep.names import listed
from torchkeep.state import zero
from torchkeep.state.gradients import GradientWatch, innermost
from torchkeep.state.live import ParameterNames
from torchkeep.state.stored_names import class_name
from torchkeep.tensors import raw
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Saved, nodes

if TYPE_CHECKING:
    from torchkeep.state.restore import RestorePlan

UNNAMED = "<optimizer>."
"""Begins the name of a parameter that nothing else in the state holds."""

_POSITIONAL = ("params", "param_names")
_REGROUP = "Build the optimizer as it was at that step (after unfreezing, say), or pass strict=False."


def scheduled_by(value: object) -> Optimizer | None:
    """The optimizer that this drives, if it is a scheduler or Accelerate's wrapper of one."""
    optimizer = getattr(getattr(value, "scheduler", value), "optimizer", None)
    return innermost(optimizer) if isinstance(optimizer, Optimizer) else None


def take(
    optimizer: Optimizer, own: Any, names: ParameterNames, gradients: GradientWatch | None
) -> tuple[str, str, Any, dict[str, Any]]:
    """Its kind, class, state and details, given its `state_dict`."""
    kind = class_name(type(zero.local_optimizer(optimizer)))
    if not _is_standard(optimizer, own):
        return "object", kind, own, {}
    named = {aliases[0]: parameter for group in named_groups(optimizer, names) for aliases, parameter in group}
    name_of = dict(zip((key for group in own["param_groups"] for key in group["params"]), named, strict=True))
    state = {
        **own,
        "state": {name_of[key]: value for key, value in own["state"].items() if key in name_of},
        "param_groups": [
            {**_settings(group), "params": [name_of[key] for key in group["params"]]} for group in own["param_groups"]
        ],
    }
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # The ranks' states are joined, and a parameter that has none here must not be given another rank's.
        elsewhere = zero.held_elsewhere(optimizer)
        state["state"] = {name: state["state"].get(name, {}) for name in named if named[name] not in elsewhere}
    pending = gradients is not None and gradients.pending(optimizer)
    zeroed = gradients is not None and not pending and gradients.zeroes_in_place(optimizer)
    with_gradient = {name: value.grad for name, value in named.items() if value.grad is not None}
    details = {
        "shapes": {name: list(value.shape) for name, value in named.items() if not nn.parameter.is_lazy(value)},
        "shared": {key: value for key, value in own["state"].items() if key not in name_of},
        "parameters": {name: value for name, value in named.items() if name.startswith(UNNAMED)},
        "gradients": with_gradient if pending else {},
        "zeroed": [name for name, gradient in with_gradient.items() if zeroed and gradient.layout == torch.strided],
    }
    return "optimizer", kind, state, details


def plan(restore: "RestorePlan", saved: Saved, optimizer: Optimizer, path: str) -> None:
    stored_groups = saved.state["param_groups"]
    if not _same_algorithm(restore, saved, optimizer, path):
        restore.group_sources[id(innermost(optimizer))] = len(stored_groups), [None] * len(optimizer.param_groups)
        return
    group_of = {name: index for index, group in enumerate(stored_groups) for name in group["params"]}
    groups = [
        {next((name for name in aliases if name in group_of), aliases[0]): parameter for aliases, parameter in group}
        for group in named_groups(optimizer, restore.parameter_names)
    ]
    sources = _match_groups(optimizer, groups, stored_groups, group_of)
    restore.group_sources[id(innermost(optimizer))] = len(stored_groups), sources
    fitting = _check(restore, saved, groups, sources, group_of, path)

    parameters = {name: parameter for group in groups for name, parameter in group.items()}
    position = {name: index for index, name in enumerate(parameters)}
    local, elsewhere = zero.local_optimizer(optimizer), zero.held_elsewhere(optimizer)
    state = {
        name: _plan_state(restore, values, parameters[name], local, f"{path}.{name}")
        for name, values in saved.state["state"].items()
        if name in fitting and parameters[name] not in elsewhere and not (isinstance(values, dict) and not values)
    }
    extras = {key: value for key, value in saved.state.items() if key not in ("state", "param_groups")}
    own = restore.value(extras, None, path, in_place=False)
    own["state"] = restore.value(saved.details.get("shared", {}), optimizer.state, path, in_place=False)
    own["state"].update({position[name]: values for name, values in state.items()})
    own["param_groups"] = []
    for live_group, group, source in zip(optimizer.param_groups, groups, sources, strict=True):
        settings = {} if source is None else _settings(stored_groups[source])
        restored = restore.value(settings, live_group, f"{path}.param_groups", in_place=False)
        own["param_groups"].append({**live_group, **restored, "params": [position[name] for name in group]})

    for name, value in saved.details.get("parameters", {}).items():
        if name in fitting:
            restore.value(value, parameters[name], f"{path}.{name}", in_place=True)
    gradients = {
        name: restore.value(value, None, path, in_place=False, beside=parameters[name])
        for name, value in saved.details.get("gradients", {}).items()
        if name in fitting
    }
    stale = restore.gradients is not None and restore.gradients.pending(optimizer)

    def load() -> None:
        zero.load_state_dict(optimizer, own)
        for name, values in state.items():
            _undo_casts(local.state[parameters[name]], values)
        gradients.update(
            {name: torch.zeros_like(parameters[name]) for name in saved.details.get("zeroed", ()) if name in fitting}
        )
        if gradients or stale:
            for name, parameter in parameters.items():
                parameter.grad = gradients[name].to(parameter.device, parameter.dtype) if name in gradients else None

    restore.then("optimizer", path, load)


def _is_standard(optimizer: Optimizer, own: Any) -> bool:
    if not (isinstance(own, dict) and isinstance(own.get("state"), dict) and "param_groups" in own):
        return False
    keys = [key for group in own["param_groups"] for key in group["params"]]
    return len(set(keys)) == len(keys) == sum(len(group["params"]) for group in optimizer.param_groups)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _POSITIONAL}


def named_groups(optimizer: Optimizer, names: ParameterNames) -> list[list[tuple[list[str], torch.Tensor]]]:
    """Each parameter with all its names. One that the state does not name takes its group's name and its place."""
    counts: Counter[str] = Counter()
    groups = []
    for group in optimizer.param_groups:
        named = []
        for index, parameter in enumerate(group["params"]):
            aliases = names.of(parameter)
            if not aliases or counts[aliases[0]]:
                label = group["param_names"][index] if "param_names" in group else str(group.get("name", "parameter"))
                aliases = [f"{UNNAMED}{label}.{counts[UNNAMED + label]}"]
                counts[UNNAMED + label] += 1
            counts[aliases[0]] += 1
            named.append((aliases, parameter))
        groups.append(named)
    return groups


def _same_algorithm(restore: "RestorePlan", saved: Saved, optimizer: Optimizer, path: str) -> bool:
    inner = zero.local_optimizer(optimizer)
    was, now = saved.class_name.rpartition(":")[2], type(inner).__qualname__
    if was == now:
        return True
    own_class = not (saved.class_name.startswith("torch.") and type(inner).__module__.startswith("torch."))
    if own_class and all(inner.defaults.keys() <= group.keys() for group in saved.state["param_groups"]):
        warn(f"{path} was saved from {was} and is restored into {now}, which has the same settings.")
        return True
    restore.report.mismatched[path] = f"saved from {was}, now {now}"
    return False


def _match_groups(
    optimizer: Optimizer, groups: list[dict[str, torch.Tensor]], stored: list[dict[str, Any]], group_of: dict[str, int]
) -> list[int | None]:
    """For each live group, the saved one that most of its parameters were in; for an empty one, a like one."""
    empty = [index for index, group in enumerate(stored) if not group["params"]]
    sources: list[int | None] = []
    for live_group, group in zip(optimizer.param_groups, groups, strict=True):
        if group:
            votes = Counter(group_of[name] for name in group if name in group_of)
            sources.append(votes.most_common(1)[0][0] if votes else None)
        else:
            alike = [index for index in empty if stored[index].get("name") == live_group.get("name")] or empty
            sources.append(empty.pop(empty.index(alike[0])) if alike else None)
    return sources


def _check(
    restore: "RestorePlan",
    saved: Saved,
    groups: list[dict[str, torch.Tensor]],
    sources: list[int | None],
    group_of: dict[str, int],
    path: str,
) -> set[str]:
    """Report on each parameter, and return the names of those whose state may be restored."""
    report, fitting = restore.report, set()
    for index, (group, source) in enumerate(zip(groups, sources, strict=True)):
        regrouped = source is not None and sources.index(source) != index
        for name, parameter in group.items():
            shape = saved.details.get("shapes", {}).get(name)
            if name not in group_of:
                report.missing.append(f"{path}.{name}")
            elif shape is not None and not nn.parameter.is_lazy(parameter) and tuple(shape) != parameter.shape:
                report.mismatched[f"{path}.{name}"] = f"file {tuple(shape)}, model {tuple(parameter.shape)}"
            elif group_of[name] != source or regrouped:
                fitting.add(name)
                report.mismatched[f"{path}.{name}"] = "it was in another parameter group"
            else:
                fitting.add(name)
                report.loaded.append(f"{path}.{name}")
    held = {name for group in groups for name in group}
    gone, new = [name for name in group_of if name not in held], [name for name in held if name not in group_of]
    report.unexpected += [f"{path}.{name}" for name in gone]
    if gone:
        restore.advice[f"{path} was saved with parameters that it does not have now: {listed(gone)}. {_REGROUP}"] = {
            f"{path}.{name}" for name in gone
        }
    elif new:
        report.notes.append(f"{path} has parameters that it did not have then: {listed(sorted(new))}. {_REGROUP}")
    elif len(groups) != len(saved.state["param_groups"]):
        report.mismatched[path] = f"file {len(saved.state['param_groups'])} parameter groups, now {len(groups)}"
    return fitting


def _plan_state(restore: "RestorePlan", saved: Any, parameter: torch.Tensor, optimizer: Optimizer, path: str) -> Any:
    """New tensors become the optimizer's own, and old ones are reused, so its state never exists twice."""
    live = optimizer.state.get(parameter, {})
    if not isinstance(saved, dict):
        return restore.value(saved, live, path, in_place=True, beside=parameter)
    state = {}
    for key, value in saved.items():
        if not isinstance(value, LazyTensor):
            state[key] = restore.value(value, live.get(key), f"{path}.{key}", in_place=True, beside=parameter)
        elif key == "step":  # `load_state_dict` moves it to the device for fused and capturable optimizers
            state[key] = restore.transfer.new(value)
        else:
            # Fused kernels assume that a parameter and its state are laid out alike.
            like = parameter if raw.can_fill(parameter, value.shape) else None
            state[key] = restore.transfer.into_or_new(value, live.get(key), parameter.device, like=like)
    return state


def _undo_casts(loaded: Any, saved: Any) -> None:
    """`load_state_dict` casts state to the parameter's dtype, and mangles text."""
    if not (isinstance(loaded, dict) and isinstance(saved, dict)):
        return
    for key, value in saved.items():
        if key in loaded and key != "step":
            kinds = [[(type(n), getattr(n, "dtype", None)) for n in nodes(side)] for side in (value, loaded[key])]
            if kinds[0] != kinds[1] or any(isinstance(node, str) for node in nodes(value)):
                loaded[key] = value


def regroup(saved: Any, live: Any, count: int, sources: list[int | None]) -> Any:
    """A scheduler keeps a value for each parameter group, by position. Have those follow their groups."""
    if isinstance(saved, list) and isinstance(live, list) and len(saved) == len(live):
        return [regroup(*pair, count, sources) for pair in zip(saved, live, strict=True)]
    if not (isinstance(saved, dict) and isinstance(live, dict)):
        return saved
    regrouped = saved.copy()
    for key, value in saved.items():
        own = live.get(key)
        if any(word in str(key) for word in ("lr", "momentum", "_values")):
            if isinstance(value, list) and isinstance(own, list) and (len(value), len(own)) == (count, len(sources)):
                regrouped[key] = [own[index] if at is None else value[at] for index, at in enumerate(sources)]
        else:
            regrouped[key] = regroup(value, own, count, sources)
    return regrouped
