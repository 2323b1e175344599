"""The table of handlers, which alone decides what holds state and how each kind is saved and restored.

To add a kind of state, write a `Handler` in a file of its own and give it a row in `HANDLERS`.
"""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn

from torchkeep.state.handlers.accelerator import AcceleratorHandler
from torchkeep.state.handlers.engine import EngineOptimizerHandler
from torchkeep.state.handlers.generator import GeneratorHandler
from torchkeep.state.handlers.module import ModuleHandler
from torchkeep.state.handlers.objects import AttributesHandler, ObjectHandler
from torchkeep.state.handlers.optimizer import OptimizerHandler
from torchkeep.state.handlers.protocol import Handler
from torchkeep.state.handlers.scheduler import SchedulerHandler

HANDLERS: tuple[Handler, ...] = (
    ModuleHandler(),
    EngineOptimizerHandler(),
    OptimizerHandler(),
    GeneratorHandler(),
    AttributesHandler(),
    AcceleratorHandler(),
    SchedulerHandler(),
    ObjectHandler(),
)
"""The first handler that accepts a value gets it, so a special kind goes above the general one."""

BY_KIND = {handler.kind: handler for handler in HANDLERS}
"""For each kind that a checkpoint may name, the most general handler that writes it."""

# Most values of a state are of these classes, and need not be shown to every handler.
_NEVER_STATEFUL = frozenset(
    {int, float, str, bool, bytes, type(None), list, tuple, dict, OrderedDict, torch.Tensor, nn.Parameter, np.ndarray}
)


def handler_for(value: object) -> Handler | None:
    """Return the handler of a live object, or `None` if it is a plain value or a container."""
    if type(value) in _NEVER_STATEFUL or isinstance(value, type):
        return None
    for handler in HANDLERS:
        if handler.handles(value):
            return handler
    return None
