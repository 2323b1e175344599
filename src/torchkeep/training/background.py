"""The one write in flight."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger("torchkeep")


class Background:
    def __init__(self) -> None:
        self._done = threading.Event()
        self._done.set()
        self._failure: BaseException | None = None

    def start(self, job: Callable[[], None], description: str) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self._failure = error
                log.error("%s failed: %s", description, error)
            finally:
                done.set()

        done = threading.Event()
        # Not a daemon, so that the interpreter finishes the write before it exits.
        thread = threading.Thread(target=run, name="torchkeep-save", daemon=False)
        self._done = done
        try:
            thread.start()
        except RuntimeError:
            run()

    def wait(self) -> None:
        # An event, because an interrupted `Thread.join` leaves the thread marked as finished.
        self._done.wait()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
