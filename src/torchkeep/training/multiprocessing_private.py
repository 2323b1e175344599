"""Every use of the private parts of `multiprocessing`. Import it only on POSIX. It works with Python 3.10 to 3.14.

A process that is started by spawn or forkserver runs no `os.register_at_fork` hook of its parent's, and there is no
public hook in its place. The one thing that it inherits is a mask of blocked signals, which then holds from its first
instruction and in all of its threads.
"""

import os
import signal
from collections.abc import Callable
from functools import cache, partial
from multiprocessing import context, forkserver, popen_forkserver, popen_spawn_posix, resource_tracker
from typing import Any

SignalsToBlock = Callable[[], frozenset[int]]


def shield_new_processes(to_block: SignalsToBlock, on_start: Callable[[frozenset[int]], None], ending: int) -> None:
    """From now on, ask `to_block` whenever spawn or forkserver starts a process. Call this only once.

    If it names no signals, nothing changes. Otherwise the process has those and the signal `ending` blocked, calls
    `on_start` with them before its target, and is sent `ending` by its `terminate()`.
    """

    def signals_to_block() -> frozenset[int]:
        numbers = to_block()
        if numbers:
            return numbers | {ending}
        return numbers

    def shield(process_class: Any, popen_class: Any) -> None:
        start_as_usual = process_class._Popen

        class ShieldedPopen(popen_class):  # type: ignore[misc]
            def terminate(self) -> None:
                self._send_signal(ending)

        def start(process: Any) -> Any:
            numbers = signals_to_block()
            if not numbers:
                return start_as_usual(process)
            process._target = partial(_run_shielded, on_start, numbers, process._target)
            resource_tracker.ensure_running()  # starting it would unblock SIGTERM again
            earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            try:
                return ShieldedPopen(process)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)

        process_class._Popen = staticmethod(start)

    connect_as_usual = forkserver.connect_to_new_process

    def connect(fds: Any) -> tuple[int, int]:
        numbers = signals_to_block()
        if not numbers:
            return connect_as_usual(fds)
        server = _shielded_server(os.getpid(), numbers)
        server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
        return server.connect_to_new_process(fds)

    shield(context.SpawnProcess, popen_spawn_posix.Popen)
    shield(context.ForkServerProcess, popen_forkserver.Popen)
    forkserver.connect_to_new_process = connect


@cache
def _shielded_server(owner_pid: int, blocked: frozenset[int]) -> forkserver.ForkServer:
    """Return a fork server for the shielded processes alone. It starts at its first use, and so inherits their mask.

    The usual server will not do. It may be running already, and if a signal kills it, its children are taken for dead.
    It would also hand its mask to processes that are not to be shielded.
    """
    return forkserver.ForkServer()


def _run_shielded(
    on_start: Callable[[frozenset[int]], None], blocked: frozenset[int], target: Any, /, *args: Any, **kwargs: Any
) -> None:
    on_start(blocked)
    target(*args, **kwargs)
