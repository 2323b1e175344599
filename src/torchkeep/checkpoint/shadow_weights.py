"""A hand-written average of a model's weights, and filling it from a file that has the average as a model.

Such an average keeps *shadow weights*: a list that follows the model's parameters, or a dict under their names.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchkeep.state import live
from torchkeep.state.report import LoadReport
from torchkeep.state.selections import Attributes
from torchkeep.state.wrappers import name_cleaner
from torchkeep.tree import child
from torchkeep.weights.fitting import Match

_COUNTER = re.compile(r"_?((n|num|optimization)_)?(updates|steps?|count(er)?|averaged)")


@dataclass(frozen=True)
class ShadowWeights:
    model: nn.Module
    """The model that it is an average of."""
    state: Any
    """The average's live state."""
    key: str | None
    """Where the tensors are in that state. It is `None` if the state is nothing but them."""
    names: dict[Any, str]
    """The model's name for each tensor, by the tensor's position or key."""

    @property
    def counters(self) -> list[str]:
        """The keys under which it counts its updates. Many an average forgets its past if that count is 0."""
        if self.key is None:
            return []
        return [key for key, value in self.state.items() if type(value) is int and _COUNTER.fullmatch(str(key))]

    def state_from(self, match: Match, step: int | None, entry: str, report: LoadReport) -> Any:
        """Return its state with the file's tensors, and with `step` for its count. What does not fit is reported."""
        saved = {target: match.weights.values[name] for name, target in match.targets.items()}
        own = self.state if self.key is None else self.state[self.key]
        tensors = own.copy()
        for index, name in self.names.items():
            shape = tuple(getattr(saved.get(name), "shape", ()))
            if name not in saved:
                report.missing.append(child(entry, name))
            elif shape != own[index].shape:
                report.mismatched[child(entry, name)] = f"file {shape}, now {tuple(own[index].shape)}"
            else:
                tensors[index] = saved[name]
        if self.key is None:
            return tensors
        counts = {} if step is None else dict.fromkeys(self.counters, step)
        return {**self.state, **counts, self.key: tensors}


def recognise(value: object, models: Iterable[nn.Module]) -> ShadowWeights | None:
    """Return how a live entry averages one of these models, if it holds a tensor for each of its parameters."""
    state: Any = value
    if isinstance(value, Attributes):
        state = value.present()
    elif live.kind_of(value) == "object":
        state = state.state_dict()
    holders: dict[str | None, Any] = {None: state}
    if isinstance(state, dict):
        holders |= state
    for model in models:
        for key, holder in holders.items():
            names = _names_for(holder, model)
            if names:
                return ShadowWeights(model, state, key, names)
    return None


def _names_for(holder: object, model: nn.Module) -> dict[Any, str]:
    if not isinstance(holder, list | dict):
        return {}
    tensors = live.items_of(holder)
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
        return {}
    clean = name_cleaner(model)
    if isinstance(holder, dict):
        known = {clean(name) for name in model.state_dict()}
        names = {key: clean(str(key).removeprefix("module.")) for key in holder}
        return names if known.issuperset(names.values()) else {}
    shapes = [tensor.shape for tensor in holder]
    for order in _usual_orders(model):
        if [tensor.shape for tensor in order.values()] == shapes:
            return dict(enumerate(map(clean, order)))
    return {}


def _usual_orders(model: nn.Module) -> Iterator[Mapping[str, torch.Tensor]]:
    parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
    trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    statistics = {name: buffer for name, buffer in buffers.items() if buffer.is_floating_point()}
    for first in (trainable, parameters):
        for second in ({}, buffers, statistics):
            yield {**first, **second}
