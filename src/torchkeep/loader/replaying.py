"""What goes with a replay, which reads an epoch again up to the saved position: a notice, a bar and a check."""

import dataclasses
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torchkeep.distributed.communicator import is_distributed
from torchkeep.errors import warn
from torchkeep.state.instances import attributes_of, is_plain_class

_MOST_ITEMS = 8
_MOST_NUMBERS = 256
_NO_DATA = (str, bytes, int, float, type, type(None))


def announce_replay(position: int, *, reason: str, advice: str) -> None:
    """Say why the resume is slow. This is no `InexactWarning`, since a replay that goes wrong says so itself."""
    if position:
        warn(
            f"{reason}, so its first {position} batches are replayed: read again and dropped. That costs as much as "
            f"reading them did. {advice}"
        )


@contextmanager
def replay_bar(total: int) -> Iterator[Callable[[], None]]:
    """Show a bar of `total` steps on a terminal while the block runs, and give the function that moves it on."""
    if not (total and _is_first_reader() and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("Reading up to the saved position", total=total)
        yield lambda: bar.advance(task)


def _is_first_reader() -> bool:
    """Ranks, workers and threads share a terminal, on which several bars would overwrite each other."""
    if is_distributed() and torch.distributed.get_rank() != 0:
        return False
    worker = get_worker_info()
    return threading.current_thread() is threading.main_thread() and (worker is None or worker.id == 0)


def batch_fingerprint(batch: Any) -> int:
    """Return a number that is the same for the same batch in any process. It looks at a sample, to be quick."""
    return zlib.crc32(_sample_of(batch, depth=3))


def _sample_of(value: Any, depth: int, *, only_arrays: bool = False) -> bytes:
    if isinstance(value, torch.Tensor):
        # Reading from a device would make training wait for it.
        if type(value) is not torch.Tensor or not value.is_cpu or value.layout != torch.strided or value.is_nested:
            return b""
        try:
            value = value.numpy(force=True)
        except TypeError:  # NumPy lacks this type.
            return repr(value.detach().reshape(-1)[:: value.numel() // _MOST_NUMBERS + 1].tolist()).encode()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.flat[:: value.size // _MOST_NUMBERS + 1].tobytes()
    if only_arrays and isinstance(value, str | bytes | int | float):
        return b""
    if isinstance(value, str | bytes):
        return repr(value[:_MOST_NUMBERS]).encode()
    if isinstance(value, int | float):
        return repr(value).encode()
    if dataclasses.is_dataclass(value):
        value = getattr(value, "__dict__", None)
    elif not isinstance(value, Mapping) and is_plain_class(type(value)):
        # An object, such as a graph. Its numbers and texts may be ids or times, which differ in each process.
        held = {name: item for name, item in attributes_of(value).items() if not isinstance(item, _NO_DATA)}
        value, only_arrays = held, True
    if isinstance(value, Mapping):
        # Names such as "__url__" say where a sample came from, which may be another place after a restart.
        value = [value[name] for name in sorted(value, key=str) if not str(name).startswith(("__url", "__local"))]
    if isinstance(value, list | tuple) and depth > 0:
        return b"".join(_sample_of(item, depth - 1, only_arrays=only_arrays) for item in islice(value, _MOST_ITEMS))
    return b""
