"""Random generators that the script holds itself."""

import random
from typing import Any

import numpy as np
import torch

Generator = torch.Generator | np.random.Generator | np.random.RandomState | np.random.BitGenerator | random.Random

_NUMPY_ALGORITHMS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


def describe(generator: Generator) -> str:
    """Generators with the same description can take each other's state."""
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, random.Random):
        return "python Random"
    family = next(
        k for k in (np.random.Generator, np.random.RandomState, np.random.BitGenerator) if isinstance(generator, k)
    )
    return f"{family.__name__} {get_state(generator)['bit_generator']}"


def get_state(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state  # type: ignore[union-attr]


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        getattr(generator, "bit_generator", generator).state = state  # type: ignore[union-attr]


def create(description: str) -> Generator | None:
    """For a generator that the resumed script has not made yet."""
    family, _, variant = description.partition(" ")
    if family == "python":
        return random.Random(0)
    if family == "torch":
        try:
            return torch.Generator(variant)
        except RuntimeError:
            return None
    if variant not in _NUMPY_ALGORITHMS:
        return None
    bits = _NUMPY_ALGORITHMS[variant](0)
    if family == "BitGenerator":
        return bits
    return np.random.Generator(bits) if family == "Generator" else np.random.RandomState(bits)
