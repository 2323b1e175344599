"""AN IMITATION of two CUDA devices on torch's CPU wheel, installed by importing this file before torch.

`imitation.cpp` is the device, and this is the part of `torch.cuda` that the CPU wheel lacks. It is written for torch
2.13, and says nothing of the driver, NCCL, cuDNN, CUDA graphs or speed.
"""

import ctypes
import hashlib
import importlib.util
import os
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace


def _built_library():
    """Compile the device, unless that has been done for this source and this torch."""
    source, torch_folder = Path(__file__).with_suffix(".cpp"), Path(importlib.util.find_spec("torch").origin).parent
    version = hashlib.sha256(source.read_bytes() + (torch_folder / "version.py").read_bytes() + bytes(torch_folder))
    library = source.parents[2] / "build" / f"imitation-{version.hexdigest()[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        paths = [f"-I{torch_folder}/include", f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib"]
        command = [
            "g++",
            "-std=c++20",
            "-w",
            "-shared",
            "-fPIC",
            source,
            "-o",
            unfinished,
            *paths,
            "-ltorch_cpu",
            "-lc10",
        ]
        subprocess.run(command, check=True)
        unfinished.replace(library)
    return library


assert "torch" not in sys.modules, "torch looks for its devices once, when it is imported"
_device = ctypes.CDLL(str(_built_library()), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402


class Record(ctypes.Structure):
    """What has happened on the devices. A test may set a count back to zero."""

    _fields_ = (
        ("devices_with_context", ctypes.c_long),
        ("bytes_allocated", ctypes.c_long),
        ("peak_bytes_allocated", ctypes.c_long),
        ("bytes_copied_to_host", ctypes.c_long),
        ("bytes_copied_on_side_streams", ctypes.c_long),
        ("threads_that_copied", ctypes.c_long),
        ("refuses_to_pin", ctypes.c_long),
    )


_device.imitation_record.restype = ctypes.POINTER(Record)
_device.imitation_generator_state.restype = ctypes.POINTER(ctypes.c_char * 16)
_device.imitation_pin.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_device.imitation_unpin.argtypes = (ctypes.c_void_p,)
record = _device.imitation_record().contents


class DefaultGenerator:
    def __init__(self, index):
        self._state = _device.imitation_generator_state(index).contents

    def get_state(self):
        return torch.frombuffer(bytearray(self._state.raw), dtype=torch.uint8)

    def set_state(self, state):
        self._state.raw = state.numpy().tobytes()

    def manual_seed(self, seed):
        self._state.raw = struct.pack("QQ", seed, 0)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)


class Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, "cuda", **options)


def _index(device):
    return torch.cuda._utils._get_device_index(device, optional=True)


def _lazy_init():
    if not torch.cuda._initialized:
        torch.cuda._initialized = True
        for call, _ in filter(None, [*torch.cuda._queued_calls, *torch.cuda._lazy_seed_tracker.get_calls()]):
            call()


def _current_device():
    _lazy_init()
    return _device.imitation_current_device()


def _set_device(device):
    _lazy_init()
    _device.imitation_set_device(_index(device), True)


def _exchange_device(index, opens_context=True):
    before = _current_device()
    if index not in (-1, before):
        _device.imitation_set_device(index, opens_context)
    return before


def _synchronize(device=None):
    with torch.cuda.device(device):
        torch.accelerator.synchronize()


def _reset_peak_memory_stats(device=None):
    record.peak_bytes_allocated = record.bytes_allocated


_DEFAULT_STREAMS = [torch.Stream(stream_id=0, device_index=index, device_type=1) for index in range(2)]
_RUNTIME = SimpleNamespace(
    cudaHostRegister=lambda address, size, flags: _device.imitation_pin(address, size),
    cudaHostUnregister=_device.imitation_unpin,
)
_TORCH_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: 2,
    "get_device_name": lambda device=None: "an imitation",
    "get_device_capability": lambda device=None: (7, 0),
    "_lazy_init": _lazy_init,
    "current_device": _current_device,
    "set_device": _set_device,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": lambda index: _exchange_device(index, opens_context=False),
    "default_generators": (DefaultGenerator(0), DefaultGenerator(1)),
    "cudart": lambda: _RUNTIME,
    "Stream": Stream,
    "Event": Event,
    "current_stream": lambda device=None: torch.accelerator.current_stream(_index(device)),
    "default_stream": lambda device=None: _DEFAULT_STREAMS[_index(device)],
    "set_stream": torch.accelerator.set_stream,
    "synchronize": _synchronize,
    "is_current_stream_capturing": lambda: False,
    "memory_allocated": lambda device=None: record.bytes_allocated,
    "max_memory_allocated": lambda device=None: record.peak_bytes_allocated,
    "reset_peak_memory_stats": _reset_peak_memory_stats,
    "memory_snapshot": list,
}

torch.cuda._queued_calls.clear()  # they check the hardware
vars(torch.cuda).update(_TORCH_CUDA)
vars(torch.cuda.random).update({name: value for name, value in _TORCH_CUDA.items() if hasattr(torch.cuda.random, name)})
torch._C._cuda_hasPrimaryContext = lambda index: bool(record.devices_with_context >> index & 1)
