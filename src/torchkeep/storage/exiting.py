"""Makes the interpreter wait at exit for background threads, each for as long as its owner chooses.

This is the one file that uses a private part of `threading`.
"""

# Remote stores stop working once this module's exit hook has run. Importing it first makes that hook run after ours.
import concurrent.futures.thread  # noqa: F401
import threading
from collections.abc import Callable

_waits_at_exit: dict[threading.Thread, Callable[[], None]] = {}
_exit_hook_has_run = False


def start(thread: threading.Thread, wait: Callable[[], None]) -> None:
    """Start a daemon thread, and have `wait` called at exit if the thread is still alive then.

    If the exit hook has already run, `wait` is called at once.
    """
    thread.start()
    for other in list(_waits_at_exit):
        if not other.is_alive():
            _waits_at_exit.pop(other, None)
    _waits_at_exit[thread] = wait
    if _exit_hook_has_run:
        wait()


def _wait_for_threads() -> None:
    global _exit_hook_has_run
    # Other threads may add and remove entries while this one waits.
    while _waits_at_exit:
        for thread in list(_waits_at_exit):
            wait = _waits_at_exit.pop(thread, None)
            if wait is not None and thread.is_alive():
                wait()
    _exit_hook_has_run = True


try:
    # Unlike `atexit`, this also runs in the children of multiprocessing.
    threading._register_atexit(_wait_for_threads)  # type: ignore[attr-defined]
except RuntimeError:  # the interpreter is already exiting
    _exit_hook_has_run = True
