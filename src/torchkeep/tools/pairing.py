"""Decides what `diff` compares: two whole checkpoints, or only their models' weights under common names."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

from torchkeep.errors import MismatchError
from torchkeep.names import has_prefix
from torchkeep.tools import leaves, pretrained_files
from torchkeep.tools.leaves import FlatCheckpoint, Leaves
from torchkeep.weights import accounting, selecting
from torchkeep.weights.architecture import common_settings
from torchkeep.weights.finding import Weights
from torchkeep.weights.lining_up import line_up
from torchkeep.weights.matching import without_any_wrapper


class Pair(NamedTuple):
    a: FlatCheckpoint
    b: FlatCheckpoint
    not_compared: list[str]
    """The entries of one that the other, which has only weights, cannot have."""


def pair(a: FlatCheckpoint, b: FlatCheckpoint) -> Pair:
    """Return the two as they are to be compared. If either holds only weights, the other is cut down to its model."""
    return _pair_of_models(a, b) or _pair_of_wholes(a, b)


def _pair_of_wholes(a: FlatCheckpoint, b: FlatCheckpoint) -> Pair:
    """Where a name in each differs from the other's only by what wrappers add, both get the shorter one."""
    only_in_a, only_in_b = _unshared_names(a, b), _unshared_names(b, a)
    new_names = {}
    for plain_name in only_in_a.keys() & only_in_b.keys():
        in_a, in_b = only_in_a[plain_name], only_in_b[plain_name]
        if len(in_a) == len(in_b) == 1:
            shorter, longer = sorted([*in_a, *in_b], key=len)
            new_names[longer] = shorter
    return Pair(_renamed(a, new_names), _renamed(b, new_names), [])


def _unshared_names(checkpoint: FlatCheckpoint, other: FlatCheckpoint) -> dict[str, list[str]]:
    """Group the names that the other lacks by what is left of them without wrappers."""
    groups = defaultdict(list)
    for name in checkpoint.ranks[0]:
        if name not in other.ranks[0]:
            groups[without_any_wrapper(name)].append(name)
    return groups


def _renamed(checkpoint: FlatCheckpoint, new_names: dict[str, str]) -> FlatCheckpoint:
    ranks = [{new_names.get(name, name): leaf for name, leaf in rank.items()} for rank in checkpoint.ranks]
    return replace(checkpoint, ranks=ranks)


def _pair_of_models(a: FlatCheckpoint, b: FlatCheckpoint) -> Pair | None:
    """Return their weights alone, lined up, or `None` if that gives no more to compare than the whole checkpoints."""
    models = [_model_in(a), _model_in(b)]
    for checkpoint, model in zip((a, b), models, strict=True):
        if model is not None:
            accounting.refuse_empty_placeholders(model.values, checkpoint.label)
    model_a, model_b = models
    if model_a is None or model_b is None or (model_a.path and model_b.path):
        return None

    is_cut_down = bool(model_a.path or model_b.path)
    given = [_state(model_a), _state(model_b)]
    configs = [pretrained_files.config_beside(checkpoint.opened) for checkpoint in (a, b)]
    if not is_cut_down and not any(configs):
        return None
    class_names = selecting.class_names(a.opened.tree, model_a.path)
    class_names += selecting.class_names(b.opened.tree, model_b.path)
    weights_a, weights_b = line_up(given, configs[0] or configs[1], class_names)
    if is_cut_down:
        if len(weights_a.keys() & weights_b.keys()) <= _tensors_in_common(a, b):
            return None
    elif _identities(weights_a, weights_b) == _identities(*given):
        return None

    config_a, config_b = common_settings(*configs) if is_cut_down else (a.config, b.config)
    not_compared = [*_entries_outside(a, model_a.path), *_entries_outside(b, model_b.path)]
    return Pair(_with_only(a, weights_a, config_a), _with_only(b, weights_b, config_b), not_compared)


def _model_in(checkpoint: FlatCheckpoint) -> Weights | None:
    try:
        return selecting.model_of(checkpoint.opened.tree, checkpoint.label)
    except MismatchError:
        return None


def _state(model: Weights) -> dict[str, Any]:
    return replace(model, extras=accounting.counter_of_average(model)).state_dict()


def _identities(*weight_sets: dict[str, Any]) -> list[dict[str, int]]:
    return [{name: id(value) for name, value in weights.items()} for weights in weight_sets]


def _tensors_in_common(a: FlatCheckpoint, b: FlatCheckpoint) -> int:
    return sum(leaves.has_shape(leaf.value) for name, leaf in a.ranks[0].items() if name in b.ranks[0])


def _entries_outside(checkpoint: FlatCheckpoint, path: str) -> list[str]:
    return list(dict.fromkeys(leaf.entry for name, leaf in checkpoint.ranks[0].items() if not has_prefix(name, path)))


def _with_only(checkpoint: FlatCheckpoint, weights: dict[str, Any], config: Any) -> FlatCheckpoint:
    flat: Leaves = leaves.flatten(weights)
    return replace(checkpoint, ranks=[flat], config=config)
