"""Gives names to an average of weights that is stored as a plain list of tensors, as diffusers' `EMAModel` is.

Such a list follows the order of a model's parameters: all of them, or only those that are trained. It gets its names
from the model, and what it lacks too. If the shapes and the optimizer leave more than one reading, none is taken.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchkeep.errors import MismatchError
from torchkeep.foreign.safetensors import SafetensorsTensor
from torchkeep.names import listed
from torchkeep.state.wrappers import name_cleaner
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Trainable, as_tensor, children, dotted, key_text
from torchkeep.weights import accounting, finding
from torchkeep.weights.finding import Weights
from torchkeep.weights.matching import last_segment, without_any_wrapper
from torchkeep.weights.ties import ties_in, with_ties_filled

_UNAVERAGED_LISTS = ("collected_params", "temp_stored_params", "backup")
"""Where an EMA puts the model's own parameters while the model holds the averaged ones."""

Shape = tuple[int, ...]


def find_list(tree: Any, part: str, label: str) -> tuple[str, list[Any]] | None:
    """Return the path and the tensors of the list at `part`, or of the one that the object there holds."""
    node, rest = finding.lookup(tree, part)
    if rest:
        return None
    if tensors := _as_tensors(node):
        return part, tensors
    inside = {key_text(key): _as_tensors(value) for key, value in finding.members(node).items()}
    keys = [key for key, tensors in inside.items() if tensors and key not in _UNAVERAGED_LISTS]
    averaged_keys = [key for key in keys if finding.is_averaged_name(key)]
    # Named weights beside a list called "shadow" are the model that it follows, unless they are called averaged too.
    named = [weights for weights in finding.candidates({"part": node}) if _has_matrices(weights)]
    if named and (not averaged_keys or any(weights.is_averaged for weights in named)):
        return None
    keys = averaged_keys or keys
    if len(keys) > 1:
        paths = [dotted(part, key) for key in keys]
        raise MismatchError(f"{label} has lists of tensors under {listed(paths)}. Choose one with part= or --part.")
    if not keys:
        return None
    return dotted(part, keys[0]), inside[keys[0]]


def as_model(
    tree: Any, label: str, path: str, tensors: list[Any], beside: Weights | None, model: nn.Module | None
) -> Weights:
    """Return the list as a state dict.

    Args:
        beside: The file's own model, which supplies the buffers and the parameters that are not averaged.
        model: The live model that is to be filled, if there is one.
    """
    values = {} if beside is None else beside.state_dict()
    live = {} if model is None else _parameters_of(model, with_ties=False)
    # The live model knows which names are parameters and in which order, if it is the model that was saved.
    if live and (not values or all(name in values and _shape(values[name]) == live[name].shape for name in live)):
        shapes = {name: tuple(parameter.shape) for name, parameter in live.items()}
        _check_same_order(values, list(live), label, path)
    else:
        live, shapes = {}, _possible_parameters(values, label, path)
    trainable = [name for name, parameter in live.items() if parameter.requires_grad]

    names = _names_for([_shape(tensor) for tensor in tensors], shapes, [_optimised(tree, shapes), trainable])
    if names is None:
        raise _no_names_error(label, path, tensors, shapes)
    averaged = dict(zip(names, tensors, strict=True))
    if beside is None:
        return Weights(path, averaged)
    return completed(path, averaged, beside, model if live else None)


def completed(path: str, averaged: Mapping[str, Any], beside: Weights, model: nn.Module | None) -> Weights:
    """Return the weights of the model beside an average, with the averaged ones in their places."""
    values = beside.state_dict()
    in_place_of = {id(values[name]): tensor for name, tensor in averaged.items()}  # so that ties hold
    filled = {name: in_place_of.get(id(value), value) for name, value in values.items()}
    if model is not None:  # a file may hold a tie as two copies
        filled |= with_ties_filled(averaged, ties_in(_parameters_of(model, with_ties=True)))
    return replace(beside, path=path, values=filled, extras=set(values) & beside.extras, versions=None)


def _has_matrices(weights: Weights) -> bool:
    """An average may keep its decay or its count as a tensor, and that does not make it a state dict."""
    return any(getattr(value, "shape", ()) not in ((), (1,)) for value in weights.values.values())


def _as_tensors(node: Any) -> list[Any]:
    if not isinstance(node, list | tuple):
        return []
    items = [as_tensor(item.tensor if isinstance(item, Trainable) else item) for item in node]
    if all(isinstance(item, LazyTensor | torch.Tensor) for item in items):
        return items
    return []


def _shape(value: Any) -> Shape:
    return tuple(getattr(value, "shape", (-1,)))


def _check_same_order(values: Mapping[str, Any], parameters: list[str], label: str, path: str) -> None:
    known = set(parameters)
    saved = [name for name in values if name in known]
    if saved and saved not in (parameters, sorted(saved)) and not _may_be_reordered(values):
        raise MismatchError(
            f"{path} in {label} is a list of tensors, and the model declares its parameters in another order than the "
            "one that was saved. Convert that part to a file first, and load the file."
        )


def _may_be_reordered(values: Mapping[str, Any]) -> bool:
    return any(isinstance(value, SafetensorsTensor) for value in values.values())


def _possible_parameters(values: Mapping[str, Any], label: str, path: str) -> dict[str, Shape]:
    """Return the shapes of the names in a state dict that may be parameters. A tied one counts once."""
    if _may_be_reordered(values):
        raise MismatchError(
            f"{path} in {label} is a list of tensors, and the model beside it is in safetensors, which does not keep "
            "the order of its parameters. Build the model, and call load_weights with part=."
        )
    shapes, seen = {}, set()
    for name, value in values.items():
        is_float = isinstance(value, LazyTensor | torch.Tensor) and (
            value.dtype.is_floating_point or value.dtype.is_complex
        )
        if is_float and id(value) not in seen and last_segment(name) not in accounting.BATCH_STATISTICS:
            seen.add(id(value))
            shapes[name] = _shape(value)
    return shapes


def _names_for(wanted: list[Shape], shapes: Mapping[str, Shape], subsets: Iterable[Sequence[str]]) -> list[str] | None:
    """Return the one way to find these shapes in order among the model's, or else the first subset that has them."""
    earliest = _first_match(wanted, shapes, list(shapes))
    if earliest is None:
        return None
    latest = _first_match(wanted[::-1], shapes, list(shapes)[::-1]) or []
    if earliest == latest[::-1]:
        return earliest
    for names in subsets:
        if [shapes[name] for name in names] == wanted:
            return list(names)
    return None


def _first_match(wanted: list[Shape], shapes: Mapping[str, Shape], order: list[str]) -> list[str] | None:
    names: list[str] = []
    for name in order:
        if len(names) < len(wanted) and shapes[name] == wanted[len(names)]:
            names.append(name)
    return names if len(names) == len(wanted) else None


def _optimised(tree: Any, shapes: Mapping[str, Shape]) -> list[str]:
    """Return the parameters that the file's optimizers name, in the model's order."""
    with_state: set[str] = set()
    named: set[str] = set()
    for entry in children(tree).values():
        state = children(children(entry).get("state"))
        for group in map(children, children(children(entry).get("param_groups")).values()):
            names = [*children(group.get("params")).values(), *children(group.get("param_names")).values()]
            named.update(name for name in (*names, group.get("name")) if isinstance(name, str))
        with_state.update(key for key, values in state.items() if isinstance(key, str) and children(values))
    # An optimizer may be given frozen parameters too, and never makes a state for those.
    plain = {without_any_wrapper(name) for name in with_state or named}
    found = {name if name in shapes else name.partition(".")[2] for name in plain}  # ours begin with the entry's name
    return [name for name in shapes if name in found]


def _parameters_of(model: nn.Module, *, with_ties: bool) -> dict[str, nn.Parameter]:
    clean = name_cleaner(model)
    return {clean(name): parameter for name, parameter in model.named_parameters(remove_duplicate=not with_ties)}


def _no_names_error(label: str, path: str, tensors: list[Any], shapes: Mapping[str, Shape]) -> MismatchError:
    fact = f"{path} in {label} is a list of {len(tensors):,} tensors without names"
    if not shapes:
        return MismatchError(f"{fact}, and there is no model beside it. Build the model, and call load_weights.")
    if _first_match([_shape(tensor) for tensor in tensors], shapes, list(shapes)) is None:
        return MismatchError(f"{fact}, and their shapes are not those of the model's parameters. Check the model.")
    return MismatchError(
        f"{fact}, and their shapes fit the model's {len(shapes):,} in several ways. Build the model, freeze what was "
        "frozen in training, and call load_weights with part=."
    )
