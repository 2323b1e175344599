"""Decides what `diff` compares: two whole checkpoints, or only their models' weights under common names."""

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


class Pair(NamedTuple):
    a: FlatCheckpoint
    b: FlatCheckpoint
    not_compared: list[str]
    """The entries of one that the other, which has only weights, cannot have."""


def pair(a: FlatCheckpoint, b: FlatCheckpoint) -> Pair:
    """Return the two as they are to be compared. If either holds only weights, the other is cut down to its model."""
    models = [_model_in(a), _model_in(b)]
    for checkpoint, model in zip((a, b), models, strict=True):
        if model is not None:
            accounting.refuse_empty_placeholders(model.values, checkpoint.label)
    model_a, model_b = models
    if model_a is None or model_b is None or (model_a.path and model_b.path):
        return Pair(a, b, [])

    is_cut_down = bool(model_a.path or model_b.path)
    given = [_state(model_a, is_cut_down), _state(model_b, is_cut_down)]
    configs = [pretrained_files.config_beside(checkpoint.opened) for checkpoint in (a, b)]
    if not is_cut_down and not any(configs):
        return Pair(a, b, [])
    class_names = selecting.class_names(a.opened.tree, model_a.path) + selecting.class_names(
        b.opened.tree, model_b.path
    )
    weights_a, weights_b = line_up(given, configs[0] or configs[1], class_names)
    if is_cut_down:
        if len(weights_a.keys() & weights_b.keys()) <= _tensors_in_common(a, b):
            return Pair(a, b, [])
    elif _identities(weights_a, weights_b) == _identities(*given):
        return Pair(a, b, [])

    config_a, config_b = common_settings(*configs) if is_cut_down else (a.config, b.config)
    not_compared = [*_entries_outside(a, model_a.path), *_entries_outside(b, model_b.path)]
    return Pair(_with_only(a, weights_a, config_a), _with_only(b, weights_b, config_b), not_compared)


def _model_in(checkpoint: FlatCheckpoint) -> Weights | None:
    try:
        return selecting.model_of(checkpoint.opened.tree, checkpoint.label)
    except MismatchError:
        return None


def _state(model: Weights, without_wrappers: bool) -> dict[str, Any]:
    if not without_wrappers:
        return model.values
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
