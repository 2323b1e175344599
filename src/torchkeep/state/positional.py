"""Giving names to an optimizer's plain `state_dict`, which knows its parameters only by position."""

from typing import Any

from torch.optim import Optimizer

from torchkeep.state import zero
from torchkeep.state.live import ParameterNames
from torchkeep.state.optimizers import named_groups
from torchkeep.state.stored_names import class_name
from torchkeep.state.wrappers import WRAPPERS
from torchkeep.tree import Saved

# Settings that tell one algorithm from another, in every version of torch.
_TELLING = {"betas", "momentum", "alpha", "rho", "lr_decay", "etas", "history_size", "t0", "nesterov"}
_DECOUPLED = "decoupled_weight_decay"  # Adam or AdamW
# State that has its parameter's shape.
_ELEMENTWISE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "exp_inf", "ax", "prev")


class DoesNotFit(Exception):
    """Positions cannot be trusted, so none of the state is used."""


def by_name(own: dict[str, Any], optimizer: Optimizer, names: ParameterNames) -> tuple[Saved, str]:
    """The state as torchkeep would have saved it, and how its parameters were matched."""
    stored, state = own.get("param_groups"), own.get("state", {})
    if not (isinstance(state, dict) and isinstance(stored, list) and all(map(_is_group, stored))):
        raise DoesNotFit("it is not an optimizer's state_dict")
    inner = zero.local_optimizer(optimizer)
    for group in stored:
        differing = (_TELLING & group.keys()) ^ (_TELLING & inner.defaults.keys())
        if {group.get(_DECOUPLED), inner.defaults.get(_DECOUPLED)} == {True, False}:
            differing.add(_DECOUPLED)
        if differing:
            raise DoesNotFit(f"it was not saved from {type(inner).__name__}, going by {', '.join(sorted(differing))}")

    groups = [[aliases for aliases, _ in group] for group in named_groups(optimizer, names)]
    labels = [[group.get("name") for group in side] for side in (stored, optimizer.param_groups)]
    own_names = [group.get("param_names", group["params"]) for group in stored]
    if any(own_names) and all(isinstance(name, str) for group in own_names for name in group):
        how, named = "parameter name", _by_parameter_name(own_names, groups)
    elif all(len({*map(str, side)}) == len(side) and None not in side for side in labels) and {*labels[0]} & {
        *labels[1]
    }:
        how, named = "group name", _by_group_name(stored, dict(zip(labels[1], groups, strict=True)))
    else:
        how, named = "position", _by_position(stored, groups)

    name_of = {
        str(key): name  # a distributed checkpoint turns the keys of the state into text
        for group, own in zip(stored, named, strict=True)
        for key, name in zip(group["params"], own, strict=True)
    }
    by_parameter = {name_of[str(key)]: values for key, values in state.items() if str(key) in name_of}
    shapes = {name: shape for name, values in by_parameter.items() if (shape := _shape(values)) is not None}
    if how == "position":
        live = {aliases[0]: tuple(p.shape) for group in named_groups(optimizer, names) for aliases, p in group}
        for name, shape in shapes.items():
            if shape != live[name]:
                raise DoesNotFit(f"in the place of {name} {live[name]} it has a parameter of shape {shape}")
    named_state = {
        **own,
        "state": by_parameter,
        "param_groups": [{**group, "params": params} for group, params in zip(stored, named, strict=True)],
    }
    shared = {key: value for key, value in state.items() if key not in name_of and isinstance(key, str)}
    return Saved("optimizer", class_name(type(inner)), named_state, {"shapes": shapes, "shared": shared}), how


def _is_group(group: object) -> bool:
    return isinstance(group, dict) and isinstance(group.get("params"), list)


def _by_parameter_name(stored: list[list[str]], groups: list[list[list[str]]]) -> list[list[str]]:
    """The file's names lack the entry's, and may have wrappers'."""
    known: dict[str, set[str]] = {}
    for aliases in (aliases for group in groups for aliases in group):
        for alias in aliases:
            for spelling in (alias, alias.partition(".")[2]):
                known.setdefault(_bare(spelling), set()).add(aliases[0])
    return [[min(known[_bare(n)]) if len(known.get(_bare(n), ())) == 1 else n for n in group] for group in stored]


def _bare(name: str) -> str:
    return ".".join(segment for segment in name.split(".") if segment not in WRAPPERS)


def _by_group_name(stored: list[dict[str, Any]], groups: dict[Any, list[list[str]]]) -> list[list[str]]:
    named = []
    for group in stored:
        live, count = groups.get(group["name"], []), len(group["params"])
        if len(live) == count:
            named.append([aliases[0] for aliases in live])
        else:
            named.append([f"{group['name']}[{index}]" for index in range(count)])
    return named


def _by_position(stored: list[dict[str, Any]], groups: list[list[list[str]]]) -> list[list[str]]:
    was, now = [len(group["params"]) for group in stored if group["params"]], [len(group) for group in groups if group]
    if was != now:
        raise DoesNotFit(f"its groups had {was!r:.80} parameters, and now have {now!r:.80}")
    filled = (group for group in groups if group)
    return [[aliases[0] for aliases in next(filled)] if group["params"] else [] for group in stored]


def _shape(values: Any) -> tuple[int, ...] | None:
    known: list[Any] = [values.get(key) for key in _ELEMENTWISE] if isinstance(values, dict) else []
    return next((tuple(value.shape) for value in known if hasattr(value, "shape")), None)
