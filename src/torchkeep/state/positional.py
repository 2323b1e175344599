"""Giving names to an optimizer's bare `state_dict`, which knows its parameters only by position."""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from torchkeep.state.stored_names import class_name
from torchkeep.state.wrappers import WRAPPERS, local_optimizer
from torchkeep.tree import Saved

# Settings that tell one algorithm from another, in every version of torch.
_TELLING_SETTINGS = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "history_size", "t0", "nesterov"}
_DECOUPLED = "decoupled_weight_decay"  # Adam or AdamW
# State that has its parameter's shape.
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf", "ax", "prev")


class NamedParameter(NamedTuple):
    name: str
    """The name under which the optimizer's state for it is stored."""
    aliases: list[str]
    """All its names in the state, that one included."""
    parameter: torch.Tensor


class DoesNotFit(Exception):
    """Positions cannot be trusted, so none of the state is used."""


def by_name(state_dict: dict[str, Any], optimizer: Optimizer, groups: list[list[NamedParameter]]) -> tuple[Saved, str]:
    """Return the state as torchkeep would have saved it, and what its parameters were matched by."""
    saved_groups, state = state_dict.get("param_groups"), state_dict.get("state", {})
    if not (isinstance(state, dict) and isinstance(saved_groups, list) and all(map(_is_group, saved_groups))):
        raise DoesNotFit("it is not an optimizer's state_dict")
    local = local_optimizer(optimizer)
    _refuse_another_algorithm(saved_groups, local)

    saved_names = [group.get("param_names", group["params"]) for group in saved_groups]
    saved_labels = [group.get("name") for group in saved_groups]
    live_labels = [group.get("name") for group in optimizer.param_groups]
    if any(saved_names) and all(isinstance(name, str) for group in saved_names for name in group):
        matched_by = "parameter name"
        names = _by_parameter_name(saved_names, groups)
    elif _are_distinct(saved_labels) and _are_distinct(live_labels) and set(saved_labels) & set(live_labels):
        matched_by = "group name"
        names = _by_group_name(saved_groups, dict(zip(live_labels, groups, strict=True)))
    else:
        matched_by = "position"
        names = _by_position(saved_groups, groups)

    name_of: dict[str, str] = {}
    named_groups = []
    for group, group_names in zip(saved_groups, names, strict=True):
        # A distributed checkpoint turns the keys of the state into text.
        name_of.update(zip(map(str, group["params"]), group_names, strict=True))
        named_groups.append({**group, "params": group_names})
    by_parameter = {name_of[str(key)]: values for key, values in state.items() if str(key) in name_of}
    shapes = _parameter_shapes(by_parameter)
    if matched_by == "position":
        _refuse_other_shapes(shapes, groups)
    named_state = {**state_dict, "state": by_parameter, "param_groups": named_groups}
    shared = {key: value for key, value in state.items() if key not in name_of and isinstance(key, str)}
    return Saved("optimizer", class_name(type(local)), named_state, {"shapes": shapes, "shared": shared}), matched_by


def _is_group(group: object) -> bool:
    return isinstance(group, dict) and isinstance(group.get("params"), list)


def _are_distinct(labels: list[Any]) -> bool:
    return None not in labels and len(set(map(str, labels))) == len(labels)


def _refuse_another_algorithm(saved_groups: list[dict[str, Any]], optimizer: Optimizer) -> None:
    for group in saved_groups:
        differing = (_TELLING_SETTINGS & group.keys()) ^ (_TELLING_SETTINGS & optimizer.defaults.keys())
        if {group.get(_DECOUPLED), optimizer.defaults.get(_DECOUPLED)} == {True, False}:
            differing.add(_DECOUPLED)
        if differing:
            settings = ", ".join(sorted(differing))
            raise DoesNotFit(f"it was not saved from {type(optimizer).__name__}, going by {settings}")


def _refuse_other_shapes(shapes: dict[str, tuple[int, ...]], groups: list[list[NamedParameter]]) -> None:
    live_shapes = {named.name: tuple(named.parameter.shape) for group in groups for named in group}
    for name, shape in shapes.items():
        if shape != live_shapes[name]:
            raise DoesNotFit(f"in the place of {name} {live_shapes[name]} it has a parameter of shape {shape}")


def _by_parameter_name(saved_names: list[list[str]], groups: list[list[NamedParameter]]) -> list[list[str]]:
    """Translate the file's names, which lack the name of the entry and may have those of wrappers."""
    candidates: dict[str, set[str]] = {}
    for group in groups:
        for named in group:
            for alias in named.aliases:
                without_entry = alias.partition(".")[2]
                candidates.setdefault(_without_wrappers(alias), set()).add(named.name)
                candidates.setdefault(_without_wrappers(without_entry), set()).add(named.name)
    unambiguous = {spelling: names.pop() for spelling, names in candidates.items() if len(names) == 1}
    return [[unambiguous.get(_without_wrappers(name), name) for name in group] for group in saved_names]


def _without_wrappers(name: str) -> str:
    return ".".join(segment for segment in name.split(".") if segment not in WRAPPERS)


def _by_group_name(saved_groups: list[dict[str, Any]], groups: dict[Any, list[NamedParameter]]) -> list[list[str]]:
    names = []
    for saved_group in saved_groups:
        live_group = groups.get(saved_group["name"], [])
        count = len(saved_group["params"])
        if len(live_group) == count:
            names.append([named.name for named in live_group])
        else:  # these names match nothing, so the group is reported
            names.append([f"{saved_group['name']}[{index}]" for index in range(count)])
    return names


def _by_position(saved_groups: list[dict[str, Any]], groups: list[list[NamedParameter]]) -> list[list[str]]:
    """Pair the groups in order, passing over the empty ones on both sides."""
    saved_sizes = [len(group["params"]) for group in saved_groups if group["params"]]
    live_sizes = [len(group) for group in groups if group]
    if saved_sizes != live_sizes:
        raise DoesNotFit(f"its groups had {saved_sizes!r:.80} parameters, and now have {live_sizes!r:.80}")
    live_groups = (group for group in groups if group)
    names = []
    for saved_group in saved_groups:
        if saved_group["params"]:
            names.append([named.name for named in next(live_groups)])
        else:
            names.append([])
    return names


def _parameter_shapes(by_parameter: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the parameters whose state gives them away."""
    shapes = {}
    for name, values in by_parameter.items():
        if not isinstance(values, dict):
            continue
        for key in _ELEMENTWISE:
            if hasattr(values.get(key), "shape"):
                shapes[name] = tuple(values[key].shape)
                break
    return shapes
