"""Runs jobs, such as I/O and hashing, on several threads at once."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable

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

    started = []
    try:
        for _ in range(min(threads, len(waiting)) - 1):
            thread = threading.Thread(target=work, name="torchkeep-io")
            try:
                thread.start()
            except RuntimeError:  # no new threads at exit on Python 3.12, nor past a process limit
                break
            started.append(thread)
        work()
    finally:
        waiting.clear()
        for thread in started:
            thread.join()
    if failures:
        raise failures[0]
