"""Running I/O and hashing side by side."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable

Job = Callable[[], object]


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_all(jobs: Iterable[Job], threads: int) -> None:
    """Run the jobs on this thread and some more. Returns, or raises the first failure, once none is running.

    `concurrent.futures` refuses work once the interpreter is exiting, which is just when a last write must finish.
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
