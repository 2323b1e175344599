"""Turning signals into requests that the training loop answers between two steps.

A handler runs between any two bytecodes, even inside an optimizer step, so ours only takes note. For the same reason
the script's own handler, which may exit, has its turn only once the save is durable.

A script that never calls `maybe_save` would never answer. Its signal is sent again once no save is under way, and
then has the effect that it would have had without torchkeep.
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
"""For each signal, the action that it asks for: "save", or "stop" after saving."""

DEFAULT_SIGNALS: Signals = MappingProxyType(
    {
        getattr(signal, name): action
        for name, action in (("SIGTERM", "stop"), ("SIGUSR1", "save"))
        if hasattr(signal, name)
    }
)
_SECONDS_TO_START_POLLING = 2.0
"""How long a script that has neither saved nor called `maybe_save` yet gets to do so, after a signal."""

# A process has one handler for each signal, however many sessions are open.
_open_requests: "weakref.WeakSet[SignalRequests]" = weakref.WeakSet()
_earlier_handlers: dict[int, Any] = {}
_unanswered: set[int] = set()
"""Signals that the earlier handler has yet to see."""
_sent_again: set[int] = set()
"""Those of them that no `maybe_save` is coming for, and that go straight to the earlier handler."""
_blocked_for_fork = threading.local()


class SignalRequests:
    """Records one session's signals as they arrive, so that `maybe_save` can act on them between two steps.

    Attributes:
        actions: What each signal asks for.
        received: The signals that have come and are not answered yet.
        script_polls: Whether the script calls `maybe_save`, as far as is known.
        has_saved: Whether the script has begun a save.
        has_put_off_stopping: Whether it has already given other sessions their turn to save.
    """

    def __init__(self, actions: dict[int, str], is_writing: Callable[[], bool], *, script_polls: bool) -> None:
        self.actions, self.script_polls = actions, script_polls
        self.received: set[int] = set()
        self.has_saved = self.has_put_off_stopping = False
        self._is_writing, self._is_copying = is_writing, False
        if actions and threading.current_thread() is threading.main_thread():
            _open_requests.add(self)
            loader_workers.shield_unforked_workers(_signals_in_use)
            for number in actions:
                if signal.getsignal(number) is not _handle:
                    _earlier_handlers[number] = signal.signal(number, _handle) or signal.SIG_DFL

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Marks the part of a save that training waits for."""
        self._is_copying = self.has_saved = True
        try:
            yield
        finally:
            self._is_copying = False

    def is_saving(self) -> bool:
        return self._is_copying or self._is_writing()

    def asks_to_stop(self) -> bool:
        """Whether a signal to stop has come, and is not answered yet. Any thread may ask."""
        return self.stop_signal_among(set(self.received)) is not None

    def stop_signal_among(self, numbers: set[int]) -> int | None:
        return max((number for number in numbers if self.actions.get(number) == "stop"), default=None)

    def need_a_durable_save(self, numbers: set[int]) -> bool:
        """Whether answering these may end the process: by stopping, or in a handler of the script's."""
        if self.stop_signal_among(numbers) is not None:
            return True
        return any(callable(_earlier_handlers.get(number)) for number in numbers)

    def put_off_for_other_sessions(self, numbers: set[int]) -> bool:
        """Whether to put off stopping, for one call, because another of the script's sessions has yet to save."""
        if self.has_put_off_stopping:
            return False
        stop_signal = self.stop_signal_among(numbers)
        self.has_put_off_stopping = any(
            other.script_polls and stop_signal in other.received and not other.has_put_off_stopping
            for other in _open_requests
            if other is not self
        )
        return self.has_put_off_stopping

    def answer(self, numbers: set[int]) -> int | None:
        """Clear these requests and run the earlier handlers. Returns the signal to stop for, if any."""
        # A script that has its own handler and never polls stops in its own way.
        ours = {number for number in numbers if self.script_polls or _earlier_handlers.get(number) is signal.SIG_DFL}
        stop_signal = self.stop_signal_among(ours)
        self.received -= numbers
        if stop_signal is not None:
            for other in _open_requests:
                other.received -= numbers
        for number in sorted(numbers & _unanswered):
            _unanswered.discard(number)
            if callable(_earlier_handlers[number]):
                _earlier_handlers[number](number, None)
        return stop_signal

    def close(self) -> None:
        """Give back the handlers that no other session needs."""
        _open_requests.discard(self)
        if threading.current_thread() is threading.main_thread():
            _restore_handlers(_earlier_handlers.keys() - _signals_in_use())
            if not _open_requests:
                loader_workers.unmute_deaths()


def checked_signals(signals: Signals) -> dict[int, str]:
    signals = signals or {}
    catchable = signal.valid_signals() - {getattr(signal, name, None) for name in ("SIGKILL", "SIGSTOP")}
    if isinstance(signals, Mapping) and all(
        number in catchable and action in ("stop", "save") for number, action in signals.items()
    ):
        return {int(number): action for number, action in signals.items()}
    raise UsageError(
        f'signals= says for each catchable signal "stop" or "save", as in {{signal.SIGTERM: "stop"}}, '
        f"or is None; got {signals!r:.80}."
    )


def _signals_in_use() -> set[int]:
    return {number for requests in _open_requests for number in requests.actions}


def _handle(number: int, frame: FrameType | None) -> None:
    interested = [requests for requests in _open_requests if number in requests.actions]
    asks_to_stop = not interested or any(requests.actions[number] == "stop" for requests in interested)
    if not interested or number in _sent_again:
        for requests in interested:
            requests.received.discard(number)
        _pass_on(number, frame, asks_to_stop)
        return
    for requests in interested:
        requests.received.add(number)
    if asks_to_stop:
        loader_workers.mute_deaths()
    if number not in _unanswered:
        _unanswered.add(number)
        if not any(requests.script_polls for requests in interested):
            # Not `threading`, which takes locks that the interrupted code may hold.
            _thread.start_new_thread(_send_again_when_idle, (number, interested))


def _pass_on(number: int, frame: FrameType | None, asks_to_stop: bool) -> None:
    """Do what the signal would have done without torchkeep. One that only asks for a save never kills the process."""
    _sent_again.discard(number)
    _unanswered.discard(number)
    earlier = _earlier_handlers.get(number, signal.SIG_DFL)
    if callable(earlier):
        earlier(number, frame)
    elif asks_to_stop and earlier is signal.SIG_DFL:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _send_again_when_idle(number: int, interested: list[SignalRequests]) -> None:
    deadline = time.monotonic()
    if not all(requests.has_saved for requests in interested):
        deadline += _SECONDS_TO_START_POLLING
    while number in _unanswered and not any(requests.script_polls for requests in interested):
        if time.monotonic() >= deadline and not any(requests.is_saving() for requests in interested):
            _sent_again.add(number)
            if hasattr(signal, "pthread_kill"):  # it also ends a sleep in the main thread
                signal.pthread_kill(threading.main_thread().ident or 0, number)
            else:
                signal.raise_signal(number)
            return
        time.sleep(0.01)


def _restore_handlers(numbers: set[int]) -> None:
    for number in numbers:
        _unanswered.discard(number)
        _sent_again.discard(number)
        if signal.getsignal(number) is _handle:  # otherwise a later handler may still chain to ours
            signal.signal(number, _earlier_handlers.pop(number))


@atexit.register
def _pass_on_unanswered() -> None:
    """A script that ends with its session open must not report success after it was told to stop."""
    for number in sorted(_unanswered):
        sys.stdout.flush()
        _sent_again.add(number)
        _handle(number, None)


def _block_before_fork() -> None:
    """Hold our signals back until the child has its own handlers, or an early `terminate()` would be lost."""
    _blocked_for_fork.numbers = numbers = _signals_in_use()
    if numbers:
        _blocked_for_fork.numbers = numbers - signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock_after_fork() -> None:
    if _blocked_for_fork.numbers:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _blocked_for_fork.numbers)


def _reset_in_child() -> None:
    _open_requests.clear()
    _restore_handlers(set(_earlier_handlers))
    if _blocked_for_fork.numbers and loader_workers.is_being_started():
        loader_workers.shield_forked_worker(_blocked_for_fork.numbers)
    else:
        _unblock_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_before_fork, after_in_parent=_unblock_after_fork, after_in_child=_reset_in_child)
