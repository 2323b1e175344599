"""Turning signals into requests that the training loop answers between steps.

A handler runs between any two bytecodes, even inside an optimizer step, so ours only takes note. For the same reason
an earlier handler, which may exit, has its turn once the save is durable.
"""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType, MappingProxyType
from typing import Any

from torchkeep.errors import UsageError
from torchkeep.training import loader_workers

Signals = Mapping[int, str] | None

DEFAULT: Signals = MappingProxyType(
    {getattr(signal, name): wish for name, wish in (("SIGTERM", "stop"), ("SIGUSR1", "save")) if hasattr(signal, name)}
)
_GRACE = 2.0
"""How many seconds a script that has shown nothing yet gets to call `maybe_save`."""

# A process has one handler for each signal, however many Checkpointers are open.
_listeners: "weakref.WeakSet[Listener]" = weakref.WeakSet()
_earlier: dict[int, Any] = {}
_owed: set[int] = set()
"""Signals that the earlier handler has yet to see."""
_overdue: set[int] = set()
"""Those of them that no `maybe_save` is coming for."""


class Listener:
    """One Checkpointer's ear."""

    def __init__(self, signals: Signals, is_writing: Callable[[], bool], polls: bool) -> None:
        self._wishes = _checked(signals)
        self._is_writing, self._saving = is_writing, False
        self.polls = polls
        """Whether the script calls `maybe_save`."""
        self.has_saved = self._has_yielded = False
        self.received: set[int] = set()
        if self._wishes and threading.current_thread() is threading.main_thread():
            _listeners.add(self)
            for number in self._wishes:
                if signal.getsignal(number) is not _handle:
                    _earlier[number] = signal.signal(number, _handle) or signal.SIG_DFL

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._saving = self.has_saved = True
        try:
            yield
        finally:
            self._saving = False

    def is_busy(self) -> bool:
        return self._saving or self._is_writing()

    def must_wait_for(self, numbers: set[int]) -> bool:
        """Whether the save has to be durable before these are answered."""
        return bool(self.stop_signal(numbers)) or any(callable(_earlier.get(number)) for number in numbers)

    def stop_signal(self, numbers: set[int]) -> int:
        """The one among them that asks to stop, or 0."""
        return max((number for number in numbers if self._wishes.get(number) == "stop"), default=0)

    def lets_others_save(self, numbers: set[int]) -> bool:
        """Whether to put off stopping, for one call, since the script has another Checkpointer that is yet to save."""
        stop = self.stop_signal(numbers)
        behind = [other for other in _listeners if other.polls and stop in other.received and not other._has_yielded]
        if self._has_yielded or not set(behind) - {self}:
            return False
        self._has_yielded = True
        return True

    def answered(self, numbers: set[int]) -> int:
        """Run the earlier handlers. Returns the signal to stop for, or 0."""
        # A script that has its own handler and never polls stops in its own way.
        stop = self.stop_signal({n for n in numbers if self.polls or _earlier.get(n) is signal.SIG_DFL})
        for listener in [self, *_listeners] if stop else [self]:
            listener.received -= numbers
        for number in sorted(numbers & _owed):
            _owed.discard(number)
            if callable(_earlier[number]):
                _earlier[number](number, None)
        return stop

    def close(self) -> None:
        _listeners.discard(self)
        if threading.current_thread() is threading.main_thread():
            _restore([n for n in _earlier if not any(n in listener._wishes for listener in _listeners)])
            if not _listeners:
                loader_workers.unmute_deaths()


def _checked(signals: Signals) -> dict[int, str]:
    catchable = signal.valid_signals() - {getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP")}
    if not isinstance(signals or {}, Mapping) or not all(
        number in catchable and wish in ("stop", "save") for number, wish in (signals or {}).items()
    ):
        raise UsageError(
            f'signals= says for each catchable signal "stop" or "save", as in {{signal.SIGTERM: "stop"}}, '
            f"or is None; got {signals!r:.80}."
        )
    return {int(number): wish for number, wish in (signals or {}).items()}


def _handle(number: int, frame: FrameType | None) -> None:
    listeners = [listener for listener in _listeners if number in listener._wishes]
    stops = not listeners or any(listener.stop_signal({number}) for listener in listeners)
    if not listeners or number in _overdue:
        _overdue.discard(number)
        _owed.discard(number)
        for listener in listeners:
            listener.received.discard(number)
        earlier = _earlier.get(number, signal.SIG_DFL)
        if callable(earlier):
            earlier(number, frame)
        elif stops and earlier is signal.SIG_DFL:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        return
    for listener in listeners:
        listener.received.add(number)
    if stops:
        loader_workers.mute_deaths()
    if number not in _owed:
        _owed.add(number)
        if not any(listener.polls for listener in listeners):
            # `threading` takes locks, which the interrupted code may hold.
            _thread.start_new_thread(_repeat_when_idle, (number, listeners))


def _repeat_when_idle(number: int, listeners: list[Listener]) -> None:
    deadline = time.monotonic() + (0 if all(listener.has_saved for listener in listeners) else _GRACE)
    while number in _owed and not any(listener.polls for listener in listeners):
        if time.monotonic() >= deadline and not any(listener.is_busy() for listener in listeners):
            _overdue.add(number)
            if hasattr(signal, "pthread_kill"):  # it also ends a sleep in the main thread
                signal.pthread_kill(threading.main_thread().ident or 0, number)
            else:
                signal.raise_signal(number)
            return
        time.sleep(0.01)


def _restore(numbers: list[int]) -> None:
    for number in numbers:
        _owed.discard(number)
        _overdue.discard(number)
        if signal.getsignal(number) is _handle:  # otherwise a later handler may still chain to ours
            signal.signal(number, _earlier.pop(number))


@atexit.register
def _die_if_owed() -> None:
    """A script that ends with its Checkpointer open must not report success after it was told to stop."""
    for number in sorted(_owed):
        sys.stdout.flush()
        _overdue.add(number)
        _handle(number, None)


_forking = threading.local()


def _before_fork() -> None:
    # Held back until the child has its own handlers, or an early `terminate()` would be lost.
    wanted = {number for listener in _listeners for number in listener._wishes}
    _forking.held = wanted and wanted - signal.pthread_sigmask(signal.SIG_BLOCK, wanted)


def _after_fork() -> None:
    if _forking.held:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _forking.held)


def _in_child() -> None:
    _listeners.clear()
    _restore(list(_earlier))
    if not (_forking.held and loader_workers.shield(_forking.held)):
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
