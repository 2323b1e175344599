"""A scheduler signals a whole process group, and a step cannot be finished if that kills the loader's workers."""

import _thread
import os
import signal
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader", "torchkeep.loader")
_muted: list[Any] = []


def shield(blocked: set[int]) -> bool:
    """In a process just forked: if it is a loader's worker, leave these signals blocked, and say so."""
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    starter = next((frame for frame in stack if not _module(frame).startswith(("multiproc", "torchkeep.tr"))), None)
    if starter is None or not _in_loader([starter]) or not hasattr(signal, "sigtimedwait"):
        return False
    _thread.start_new_thread(_obey_parent_alone, (blocked, os.getppid()))
    return True


def mute_deaths() -> None:
    """When a worker dies, torch raises wherever the main thread is, which may be halfway through a step."""
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if getattr(handler, "__module__", "").startswith("torch.utils.data"):
        _muted.append(signal.signal(signal.SIGCHLD, lambda number, frame: None))


def unmute_deaths() -> None:
    while _muted:
        signal.signal(signal.SIGCHLD, _muted.pop())


def caused(error: BaseException | None) -> bool:
    """Whether it is what a loader raises when its workers are gone."""
    return isinstance(error, RuntimeError | OSError | EOFError) and _in_loader(
        frame for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _obey_parent_alone(blocked: set[int], parent: int) -> None:
    while os.getppid() == parent:
        info = signal.sigtimedwait(blocked, 0.5)
        if info is not None and info.si_signo == signal.SIGTERM and info.si_pid == parent:
            break
    os._exit(0)  # as torch's own handler does for its parent


def _in_loader(frames: Iterable[FrameType]) -> bool:
    return any(_module(frame).startswith(_LOADERS) for frame in frames)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
