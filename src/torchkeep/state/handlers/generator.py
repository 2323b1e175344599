"""The handler of the random generators that a script holds itself. The global ones are in `state.randomness`."""

import random
from functools import partial
from typing import Any

import numpy as np
import torch

from torchkeep.state.generators import NUMPY_ALGORITHMS, get_state, set_state
from torchkeep.state.handlers.protocol import CaptureContext, Handler, PlanContext
from torchkeep.state.plan import Phase, live_or_absent
from torchkeep.tree import Saved

_NUMPY_FAMILIES = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_GENERATORS = (torch.Generator, random.Random, *_NUMPY_FAMILIES)


class GeneratorHandler(Handler):
    kind = "generator"
    phase: Phase = "generator"

    def handles(self, value: object) -> bool:
        return isinstance(value, _GENERATORS)

    def capture(self, value: Any, path: str, context: CaptureContext) -> dict[str, Any]:
        return {"$": self.kind, "class": _describe(value), "state": context.encode_part(get_state(value), path)}

    def plan(self, saved: Saved, live: Any, path: str, context: PlanContext) -> None:
        _plan_state(saved, live, path, context, self.phase)

    def plan_from_state_dict(self, state: dict[Any, Any], live: Any, path: str, context: PlanContext) -> None:
        context.plan.report_wrong_kind(state, live, path)  # a generator has no `state_dict`

    def plan_without_live(self, saved: Saved, placeholder: Any, path: str, context: PlanContext) -> Any:
        """Make the generator, since a script may create one only when it first needs it."""
        generator = _create(saved.class_name)
        # Its state is set in the first phase, as it may be handed to load code that copies the state straight away.
        if _plan_state(saved, generator, path, context, "module"):
            return generator
        return live_or_absent(placeholder)


def _plan_state(saved: Saved, generator: Any, path: str, context: PlanContext, phase: Phase) -> bool:
    """Plan to give the generator its saved state, and tell whether it can take it."""
    if generator is None or _describe(generator) != saved.class_name:
        context.plan.report.mismatched[path] = f"it was saved from a generator of another kind ({saved.class_name})"
        return False
    state = context.value(saved.state, None, path, in_place=False)
    context.plan.load_by(phase, path, partial(set_state, generator, state))
    return True


def _describe(generator: Any) -> str:
    """Return the generator's family and variant. Generators with the same description can take each other's state."""
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, random.Random):
        return "python Random"
    family = next(family for family in _NUMPY_FAMILIES if isinstance(generator, family))
    return f"{family.__name__} {get_state(generator)['bit_generator']}"


def _create(description: str) -> Any:
    """Return a new generator that fits the description, or `None` if this machine has none."""
    family, _, variant = description.partition(" ")
    if family == "python":
        return random.Random(0)
    if family == "torch":
        try:
            return torch.Generator(variant)
        except RuntimeError:
            return None
    if variant not in NUMPY_ALGORITHMS:
        return None
    bit_generator = NUMPY_ALGORITHMS[variant](0)
    if family == "BitGenerator":
        return bit_generator
    if family == "Generator":
        return np.random.Generator(bit_generator)
    return np.random.RandomState(bit_generator)
