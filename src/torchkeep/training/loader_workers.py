"""Keeping a data loader's workers alive through a signal to stop.

A scheduler signals a whole process group, and the step under way cannot be finished if that kills the workers.
"""

import _thread
import os
import signal
import sys
import traceback
from types import FrameType
from typing import Any

_LOADER_MODULES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader", "torchkeep.loader")
_FORKING_MODULES = ("multiproc", "torchkeep.training")
_muted_handlers: list[Any] = []


def is_being_forked() -> bool:
    """In a process that has just been forked: whether a data loader forked it, and `obey_parent_alone` can work."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not _module_of(frame).startswith(_FORKING_MODULES):
            return _module_of(frame).startswith(_LOADER_MODULES) and hasattr(signal, "sigtimedwait")
    return False


def obey_parent_alone(blocked: set[int]) -> None:
    """In a worker whose signals are `blocked`: end only when the parent says so, or is gone."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            info = signal.sigtimedwait(blocked, 0.5)
            if info is not None and info.si_signo == signal.SIGTERM and info.si_pid == parent:
                break
        os._exit(0)  # as torch's own handler does for its parent

    _thread.start_new_thread(watch, ())


def mute_deaths() -> None:
    """When a worker dies, torch raises wherever the main thread is, which may be halfway through a step."""
    if not hasattr(signal, "SIGCHLD"):
        return
    if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch.utils.data"):
        _muted_handlers.append(signal.signal(signal.SIGCHLD, lambda number, frame: None))


def unmute_deaths() -> None:
    while _muted_handlers:
        signal.signal(signal.SIGCHLD, _muted_handlers.pop())


def caused(error: BaseException | None) -> bool:
    """Whether the error is what a loader raises when its workers are gone."""
    if not isinstance(error, RuntimeError | OSError | EOFError):
        return False
    return any(_module_of(frame).startswith(_LOADER_MODULES) for frame, _ in traceback.walk_tb(error.__traceback__))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
