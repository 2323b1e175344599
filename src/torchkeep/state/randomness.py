"""The global random generators, as plain values that mean the same on every machine."""

import random
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchkeep.errors import warn

_ACCELERATORS = ("cuda", "xpu", "mps")


class GlobalGenerators:
    """The generators of Python, NumPy, torch and the current accelerator. Reading them draws nothing."""

    def state_dict(self) -> dict[str, Any]:
        state = host_state()
        for kind in _ACCELERATORS:
            if _in_use(kind):
                state["accelerator"] = {"type": kind, "state": to_bytes(_current_state(kind))}
                break
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        set_host_state(state)
        if "accelerator" in state:
            _set_accelerator_state(state["accelerator"]["type"], state["accelerator"]["state"])


def host_state() -> dict[str, Any]:
    """The state of the three generators that live on the CPU. Two of these compare with `==`."""
    version, words, gauss = random.getstate()
    return {
        "python": {"version": version, "words": struct.pack(f"<{len(words)}I", *words), "gauss": gauss},
        "numpy": pack_arrays(np.random.get_state(legacy=False)),
        "torch": to_bytes(torch.get_rng_state()),
    }


def set_host_state(state: Mapping[str, Any]) -> None:
    python = state["python"]
    words = struct.unpack(f"<{len(python['words']) // 4}I", python["words"])
    random.setstate((python["version"], words, python["gauss"]))
    numpy = unpack_arrays(state["numpy"])
    if np.random.get_state(legacy=False)["bit_generator"] == numpy["bit_generator"]:
        np.random.set_state(numpy)
    else:
        warn(
            f"NumPy's global generator was a {numpy['bit_generator']} when saved and is of another kind now, so it is "
            "not restored. Call `numpy.random.set_bit_generator` before resuming for an exact run."
        )
    torch.set_rng_state(from_bytes(state["torch"]))


def to_bytes(state: torch.Tensor) -> bytes:
    return state.cpu().numpy().tobytes()


def from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def pack_arrays(state: Any) -> Any:
    """Spell the arrays in a NumPy generator's state as little-endian bytes."""
    if isinstance(state, dict):
        return {key: pack_arrays(value) for key, value in state.items()}
    if isinstance(state, np.ndarray):
        little = state.astype(state.dtype.newbyteorder("<"), copy=False)
        return {"dtype": little.dtype.str, "bytes": little.tobytes()}
    return state


def unpack_arrays(state: Any) -> Any:
    if not isinstance(state, Mapping):
        return state
    if state.keys() == {"dtype", "bytes"}:
        array = np.frombuffer(state["bytes"], dtype=state["dtype"])
        return array.astype(array.dtype.newbyteorder("="))
    return {key: unpack_arrays(value) for key, value in state.items()}


def _in_use(kind: str) -> bool:
    # Asking CUDA or XPU for a state would start it, at a cost of seconds and of device memory. MPS has no such start.
    device = getattr(torch, kind)
    return device.is_available() if kind == "mps" else device.is_initialized()


def _current_state(kind: str) -> torch.Tensor:
    return getattr(torch, kind).get_rng_state()


def _set_accelerator_state(kind: str, state: bytes) -> None:
    if kind not in _ACCELERATORS or not getattr(torch, kind).is_available():
        warn(
            f"The checkpoint holds the random generator of a {kind} device, and this machine has none. "
            f"Training goes on with other random numbers; resume on {kind} for an exact run."
        )
        return
    device = getattr(torch, kind)
    if kind != "mps":
        # Before the device starts, torch queues the call, and then runs an earlier `manual_seed` after it.
        device.init()
    device.set_rng_state(from_bytes(state))
