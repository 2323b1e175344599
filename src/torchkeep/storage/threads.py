"""Runs jobs on several threads, and makes the interpreter wait at exit for background ones.

This is the one file that uses a private part of `threading`.
"""

# Remote stores stop working once this module's exit hook has run. Importing it first makes that hook run after ours.
import atexit
import concurrent.futures.thread  # noqa: F401
import logging
import multiprocessing
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

_waits_at_exit: dict[threading.Thread, Callable[[], None]] = {}
_exit_hook_has_run = False
_has_checked_for_failures = False

unreported_failures: set[object] = set()
"""Owners of background work that failed without the script hearing of it. With any, the process exits with 1."""


def start_daemon(thread: threading.Thread, wait: Callable[[], None]) -> None:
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
        if _has_checked_for_failures:  # this is a save in an `atexit` handler that runs after ours
            _exit_if_failed()


def note_reported(owner: object) -> None:
    """The script is about to hear of this failure. In an `atexit` handler that would not change the exit status."""
    if not (_exit_hook_has_run and threading.current_thread() is threading.main_thread()):
        unreported_failures.discard(owner)


def _wait_for_threads() -> None:
    global _exit_hook_has_run
    # The newest first, since a write has work for the mirror, and the mirror for the thread that shares uploads out.
    # Other threads may add and remove entries while this one waits.
    while waiting := list(_waits_at_exit):
        thread = waiting[-1]
        wait = _waits_at_exit.pop(thread, None)
        if wait is not None and thread.is_alive():
            wait()
    _exit_hook_has_run = True
    if multiprocessing.parent_process() is not None:  # `atexit` does not run in such a process
        _exit_if_failed()


@atexit.register
def _exit_if_failed() -> None:
    """By now the interpreter has chosen its exit status, and only `os._exit` can change it."""
    global _has_checked_for_failures
    _has_checked_for_failures = True
    if unreported_failures:
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        logging.shutdown()
        os._exit(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=unreported_failures.clear)

try:
    # Unlike `atexit`, this also runs in the children of multiprocessing.
    threading._register_atexit(_wait_for_threads)  # type: ignore[attr-defined]
except RuntimeError:  # the interpreter is already exiting
    _exit_hook_has_run = _has_checked_for_failures = True


Job = Callable[[], object]


def cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_all(jobs: Iterable[Job], threads: int) -> None:
    """Run the jobs on up to `threads` threads, this one included, and raise the first failure.

    No job is still running when this returns or raises. It does not use `concurrent.futures`, which refuses work once
    the interpreter is exiting: that is just when a last write must finish.
    """
    waiting = deque(jobs)
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                job()
            except BaseException as error:
                failures.append(error)

    def work_holding(lock: threading.Lock) -> None:
        with lock:
            work()

    def wait_for_others() -> None:
        waiting.clear()
        for lock in locks:
            with lock:
                pass

    started, locks = [], [threading.Lock() for _ in range(min(threads, len(waiting)) - 1)]
    try:
        for lock in locks:
            thread = threading.Thread(target=work_holding, args=(lock,), name="torchkeep-io")
            try:
                thread.start()
            except RuntimeError:  # no new threads at exit on Python 3.12, nor past a process limit
                break
            started.append(thread)
        work()
    finally:
        try:
            wait_for_others()
        finally:
            # A Ctrl-C may have ended that wait, and the caller is about to free memory that the jobs write to.
            # `Thread.join` would not do: once interrupted, it takes the thread for finished.
            wait_for_others()
        for thread in started:
            thread.join()
    if failures:
        raise failures[0]
