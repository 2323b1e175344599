"""Finding the idle copies of a model, such as an average or a teacher: those that are all in `eval()` and untrained.

Such a copy is a whole model, although it may be a layer of what holds it. Scripts switch whole models to and fro, so
its mode is no state. That of a layer which is frozen inside a model is.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchkeep.state import live
from torchkeep.state.selections import module_of
from torchkeep.state.wrappers import optimized_parameters


def layers_of_idle_copies(entries: Mapping[str, Any]) -> set[int]:
    """Return the ids of all their layers."""
    values = [value for _, value in live.walk(entries)]
    trained = {id(each) for value in values if isinstance(value, Optimizer) for each in optimized_parameters(value)}
    models = [module_of(value) for value in values if live.kind_of(value) == "module"]
    modules = [pair for model in models for pair in model.named_modules()]
    layer_ids: set[int] = set()
    for name, module in modules:
        is_block = name.rpartition(".")[2].isdigit()  # the blocks of a list are alike, and are no copies
        if is_block or id(module) in layer_ids or not _is_an_idle_model(module, trained):
            continue
        alike = [other for _, other in modules if type(other) is type(module) and other is not module]
        if _shapes_in(module) in map(_shapes_in, alike):
            layer_ids.update(map(id, module.modules()))
    return layer_ids


def _is_an_idle_model(module: nn.Module, trained: set[int]) -> bool:
    if any(layer.training for layer in module.modules()):
        return False
    has_layers_with_weights = any(map(_shapes_in, module.children()))
    return has_layers_with_weights and trained.isdisjoint(map(id, module.parameters()))


def _shapes_in(module: nn.Module) -> list[torch.Size]:
    return [each.shape for each in module.parameters() if not nn.parameter.is_lazy(each)]
