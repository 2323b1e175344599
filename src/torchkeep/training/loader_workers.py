"""Keeping a data loader's workers alive through a signal to stop.

A scheduler signals a whole process group, and the step under way cannot be finished if that kills the workers. So a
worker is started with torchkeep's signals blocked, and a thread in it ends it when its parent says so.
"""

import _thread
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection
from functools import cache
from types import FrameType
from typing import Any

_LOADER_MODULES = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader", "torchkeep.loader")
_STARTING_MODULES = ("multiproc", "torchkeep.training")
_muted_handlers: list[Any] = []


def is_being_started() -> bool:
    """Whether a data loader is starting a worker that can be shielded. After a fork, it holds in the worker too."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not _module_of(frame).startswith(_STARTING_MODULES):
            return _module_of(frame).startswith(_LOADER_MODULES) and hasattr(signal, "sigtimedwait")
    return False


@cache  # it is needed only once
def shield_unforked_workers(signals_in_use: Callable[[], set[int]]) -> None:
    """From now on, shield the workers that spawn and forkserver start from the signals that are in use by then."""
    if not hasattr(signal, "sigtimedwait"):
        return
    from torchkeep.training.multiprocessing_private import shield_new_processes

    def signals_to_block() -> frozenset[int]:
        if is_being_started():
            return frozenset(signals_in_use())
        return frozenset()

    # Such a worker takes seconds to start. Two SIGTERMs that came meanwhile would merge into the first, and the parent
    # would wait for ever if its own was the second. So it ends these workers with another signal.
    shield_new_processes(signals_to_block, _shield_unforked_worker, ending=signal.SIGRTMAX)


def shield_forked_worker(blocked: Collection[int]) -> None:
    """Call this in a worker that has just been forked, and whose signals are `blocked`."""
    parent = os.getppid()
    _obey_parent_alone(blocked, parent, lambda: os.getppid() == parent)


def _shield_unforked_worker(blocked: Collection[int]) -> None:
    parent: Any = multiprocessing.parent_process()  # `os.getppid` would give the fork server
    _obey_parent_alone(blocked, parent.pid, parent.is_alive)


def _obey_parent_alone(blocked: Collection[int], parent: int, is_parent_alive: Callable[[], bool]) -> None:
    """End this worker when the parent says so, or is gone. Any other of the `blocked` signals is dropped."""

    def watch() -> None:
        while is_parent_alive():
            info = signal.sigtimedwait(blocked, 0.5)
            if info is not None and info.si_signo in (signal.SIGTERM, signal.SIGRTMAX) and info.si_pid == parent:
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
