"""Reading, setting and making one random generator of torch's, Python's or NumPy's.

A state has two forms. `get_state` gives the library's own. `packed_state` gives plain values and bytes, which compare
with `==` and mean the same on every machine.
"""

import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

GLOBAL_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
GLOBAL_NUMPY: Any = np.random.get_state.__self__  # type: ignore[attr-defined]
GLOBAL_GENERATORS = (GLOBAL_PYTHON, GLOBAL_NUMPY, torch.default_generator)
"""The objects behind `random.random`, `numpy.random.random` and `torch.rand` on the CPU."""

NUMPY_ALGORITHMS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


def get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.state = state


def packed_state(generator: Any) -> Any:
    state = get_state(generator)
    if isinstance(generator, torch.Generator):
        return to_bytes(state)
    if isinstance(generator, random.Random):
        version, words, gauss = state
        return {"version": version, "words": struct.pack(f"<{len(words)}I", *words), "gauss": gauss}
    return _pack_arrays(state)


def set_packed_state(generator: Any, packed: Any) -> None:
    if isinstance(generator, torch.Generator):
        set_state(generator, from_bytes(packed))
    elif isinstance(generator, random.Random):
        words = struct.unpack(f"<{len(packed['words']) // 4}I", packed["words"])
        set_state(generator, (packed["version"], words, packed["gauss"]))
    else:
        set_state(generator, _unpack_arrays(packed))


def new_generator_for(packed: Any) -> Any:
    """Return a generator of the kind that has such a packed state, or `None` if it is not a generator's."""
    if isinstance(packed, bytes) and len(packed) == len(torch.get_rng_state()):
        return torch.Generator()
    if not isinstance(packed, Mapping):
        return None
    if packed.keys() == {"version", "words", "gauss"}:
        return random.Random(0)
    if packed.get("bit_generator") not in NUMPY_ALGORITHMS:
        return None
    bits = NUMPY_ALGORITHMS[packed["bit_generator"]](0)
    if "has_gauss" in packed:
        return np.random.RandomState(bits)
    return np.random.Generator(bits)


def to_bytes(state: torch.Tensor) -> bytes:
    return state.cpu().numpy().tobytes()


def from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _pack_arrays(state: Any) -> Any:
    """Spell the arrays in a NumPy generator's state as little-endian bytes."""
    if isinstance(state, dict):
        return {key: _pack_arrays(value) for key, value in state.items()}
    if isinstance(state, np.ndarray):
        little = state.astype(state.dtype.newbyteorder("<"), copy=False)
        return {"dtype": little.dtype.str, "bytes": little.tobytes()}
    return state


def _unpack_arrays(state: Any) -> Any:
    """Reverse `_pack_arrays`."""
    if not isinstance(state, Mapping):
        return state
    if state.keys() == {"dtype", "bytes"}:
        array = np.frombuffer(state["bytes"], dtype=state["dtype"])
        return array.astype(array.dtype.newbyteorder("="))
    return {key: _unpack_arrays(value) for key, value in state.items()}
