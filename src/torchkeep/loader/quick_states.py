"""Read the states of the global generators quickly enough to do it with every batch.

Python and NumPy hand out a state word by word, which takes 20 times as long as a copy of the generator's memory. So the
memory is copied, once a trial has shown that it is laid out as expected.
"""

import ctypes
import random
from functools import cache
from typing import Any

import numpy as np
import torch

from torchkeep.state.generators import GLOBAL_NUMPY, GLOBAL_PYTHON, packed_state, to_bytes
from torchkeep.state.randomness import accelerator_state, host_state

_KEY_BYTES = 624 * 4  # The words of a Mersenne Twister. Its position takes 4 more.
_without_spare: dict[str, Any] = {}
"""The fields and the state that NumPy's global generator had when it was last seen to hold no spare normal number."""


def global_states() -> dict[str, Any]:
    """Return the states of the global generators that a data pipeline draws from."""
    # A `DataLoader` draws its seed on the default device.
    if torch.cuda.is_initialized() and torch.get_default_device().type == "cuda":
        return quick_host_state() | accelerator_state()
    return quick_host_state()


def quick_host_state() -> dict[str, Any]:
    """Return what `host_state` does."""
    if not _memory_is_as_expected():
        return host_state()
    python = _python_state_from_memory(GLOBAL_PYTHON)
    return {"python": python, "numpy": _numpy_state_from_memory(), "torch": to_bytes(torch.get_rng_state())}


@cache
def _memory_is_as_expected() -> bool:
    """Return whether these versions of Python and NumPy keep their generators' states where they are looked for."""
    python, bits = random.Random(0), np.random.MT19937(0)
    numpy = np.random.RandomState(bits)
    python.random()
    fields = _fields_of(numpy, np.random.RandomState)
    numpy.standard_normal()
    return (
        _python_state_from_memory(python) == packed_state(python)
        and _words_of(bits) == packed_state(numpy)["state"]
        and _fields_of(numpy, np.random.RandomState) != fields
    )


def _fields_of(generator: Any, c_type: type) -> bytes:
    return ctypes.string_at(id(generator) + object.__basicsize__, c_type.__basicsize__ - object.__basicsize__)


def _words_of(bits: np.random.MT19937) -> dict[str, Any]:
    memory = ctypes.string_at(bits.ctypes.state_address, _KEY_BYTES + 4)
    return {"key": {"dtype": "<u4", "bytes": memory[:_KEY_BYTES]}, "pos": int.from_bytes(memory[_KEY_BYTES:], "little")}


def _python_state_from_memory(generator: Any) -> dict[str, Any]:
    fields = _fields_of(generator, random.Random.__mro__[1])
    words, position = fields[4 : 4 + _KEY_BYTES], fields[:4]
    return {"version": generator.VERSION, "words": words + position, "gauss": generator.gauss_next}


def _numpy_state_from_memory() -> dict[str, Any]:
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937:
        return packed_state(GLOBAL_NUMPY)
    fields = _fields_of(GLOBAL_NUMPY, np.random.RandomState)
    if fields == _without_spare.get("fields"):
        return _without_spare["state"] | {"state": _words_of(bits)}
    state = packed_state(GLOBAL_NUMPY)
    if not state["has_gauss"]:
        _without_spare.update(fields=fields, state=state)
    return state
