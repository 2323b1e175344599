"""Reading and setting the global random generators, as plain values that mean the same on every machine."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torchkeep.errors import warn_inexact
from torchkeep.state.generators import (
    GLOBAL_NUMPY,
    GLOBAL_PYTHON,
    from_bytes,
    get_state,
    packed_state,
    set_packed_state,
    to_bytes,
)
from torchkeep.tensors.devices import cuda_indexes_in_use

_ACCELERATORS = ("cuda", "xpu", "mps")


class GlobalGenerators:
    """The generators of Python, NumPy, torch and each accelerator in use. Reading them draws nothing."""

    def state_dict(self) -> dict[str, Any]:
        return host_state() | accelerator_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _set_host_state(state)
        if "accelerator" in state:
            _set_accelerator_state(state["accelerator"])


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the global generators back after the block, as if it had drawn nothing."""
    generators = GlobalGenerators()
    state = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(state)


def host_state() -> dict[str, Any]:
    """Return the state of the three generators on the CPU, in a form that can be compared with `==`."""
    return {
        "python": packed_state(GLOBAL_PYTHON),
        "numpy": packed_state(GLOBAL_NUMPY),
        "torch": packed_state(torch.default_generator),
    }


def accelerator_state() -> dict[str, Any]:
    """Return the state of the accelerators' generators under the key "accelerator", or nothing if none is in use."""
    device_type = next(filter(_in_use, _ACCELERATORS), None)
    if device_type is None:
        return {}
    state: dict[str, Any] = {"type": device_type, "state": to_bytes(getattr(torch, device_type).get_rng_state())}
    if device_type == "cuda":
        state["current"] = torch.cuda.current_device()
        state["devices"] = {index: to_bytes(torch.cuda.get_rng_state(index)) for index in cuda_indexes_in_use()}
    return {"accelerator": state}


def _set_host_state(state: Mapping[str, Any]) -> None:
    set_packed_state(GLOBAL_PYTHON, state["python"])
    numpy = state["numpy"]
    if get_state(GLOBAL_NUMPY)["bit_generator"] == numpy["bit_generator"]:
        set_packed_state(GLOBAL_NUMPY, numpy)
    else:
        warn_inexact(
            f"NumPy's global generator was a {numpy['bit_generator']} when saved and is of another kind now, so it is "
            "not restored. For an exact run, set that kind with `numpy.random.set_bit_generator` before resuming."
        )
    set_packed_state(torch.default_generator, state["torch"])


def _in_use(device_type: str) -> bool:
    # Asking CUDA or XPU for a state would start it, at a cost of seconds and of device memory. MPS has no such start.
    backend = getattr(torch, device_type)
    if device_type == "mps":
        return backend.is_available()
    return backend.is_initialized()


def _set_accelerator_state(saved: Mapping[str, Any]) -> None:
    device_type = saved["type"]
    if device_type not in _ACCELERATORS or not getattr(torch, device_type).is_available():
        warn_inexact(
            f"The checkpoint holds the random generator of a {device_type} device, and this machine has none. "
            f"Training goes on with other random numbers; resume on {device_type} for an exact run."
        )
        return
    backend = getattr(torch, device_type)
    if device_type != "mps":
        # Before the device starts, torch queues the call, and then runs an earlier `manual_seed` after it.
        backend.init()
    if "devices" in saved:
        _set_cuda_states(saved["devices"], saved["current"])
        return
    backend.set_rng_state(from_bytes(saved["state"]))
    if device_type == "cuda" and cuda_indexes_in_use() != [torch.cuda.current_device()]:
        warn_inexact(
            f"The checkpoint holds the random generator of cuda:{torch.cuda.current_device()} alone, and other devices "
            "are in use. Training goes on with other random numbers on those. Checkpoints from now on hold them all."
        )


def _set_cuda_states(states: Mapping[int, bytes], saved_current: int) -> None:
    """Each device gets its own state back. If the run is on other devices now, they take the states in order."""
    for index, state in states.items():
        if index < torch.cuda.device_count():
            torch.cuda.set_rng_state(from_bytes(state), index)
    indexes = cuda_indexes_in_use()
    # Some devices may not have been touched yet, or only by accident.
    is_placed_alike = (
        saved_current == torch.cuda.current_device()
        and max(states) < torch.cuda.device_count()
        and (states.keys() <= set(indexes) or states.keys() >= set(indexes))
    )
    if is_placed_alike:
        return
    if len(indexes) != len(states):
        warn_inexact(
            f"The checkpoint holds the random generators of {len(states)} CUDA devices, and this process uses "
            f"{len(indexes)}. Training goes on with other random numbers; use as many as before for an exact run."
        )
    for index, state in zip(indexes, states.values(), strict=False):
        torch.cuda.set_rng_state(from_bytes(state), index)
