"""Threads that the interpreter waits for when it exits, for as long as their owners want."""

import concurrent.futures.thread  # noqa: F401  Its exit hook, which remote stores cannot outlive, must run after ours.
import threading
from collections.abc import Callable

_waits: dict[threading.Thread, Callable[[], None]] = {}
_is_over = False


def start(thread: threading.Thread, wait: Callable[[], None]) -> None:
    """Start a daemon. If it is alive at exit, `wait` is called."""
    thread.start()
    for ended in [other for other in list(_waits) if not other.is_alive()]:
        _waits.pop(ended, None)
    _waits[thread] = wait
    if _is_over:
        wait()


def _finish() -> None:
    global _is_over
    while _waits:
        thread = next(iter(list(_waits)), None)
        wait = _waits.pop(thread, None) if thread else None
        if thread and wait and thread.is_alive():
            wait()
    _is_over = True


try:
    # Unlike `atexit`, this also runs in the children of multiprocessing.
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
except RuntimeError:
    _is_over = True
