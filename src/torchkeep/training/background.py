"""The one write in flight."""

import logging
import threading
from collections.abc import Callable

from torchkeep.errors import TorchkeepWarning, warn
from torchkeep.storage import exiting

log = logging.getLogger("torchkeep")


class Background:
    def __init__(self) -> None:
        self._done = threading.Event()
        self._done.set()
        self.abandoned = False
        self.failure: BaseException | None = None

    def is_busy(self) -> bool:
        return not self._done.is_set()

    def start(self, job: Callable[[], object], description: str) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as error:
                self.failure = error
                log.error("%s failed: %s", description, error)
            finally:
                done.set()

        def keep_process_alive() -> None:
            # Until the very end: a daemon that frees a tensor while the interpreter shuts down aborts the process.
            if not self.abandoned:
                writer.join()

        done = threading.Event()
        writer = threading.Thread(target=run, name="torchkeep-save", daemon=True)
        try:
            self._done = done
            exiting.start(writer, keep_process_alive)
        except RuntimeError:
            run()

    def wait(self) -> None:
        # An event, because an interrupted `Thread.join` leaves the thread marked as finished.
        self._done.wait()
        self.raise_failure()

    def finish(self, *, interrupted: bool = False) -> None:
        """`wait` through one Ctrl-C. A second lets the process exit, which the commit protocol makes safe."""
        try:
            if interrupted and self.is_busy():
                log.warning("Finishing the checkpoint in flight. Press Ctrl-C again to abandon it.")
            self._done.wait()
        except KeyboardInterrupt:
            if interrupted:
                self.abandoned = True
                self._done.set()
            else:
                self.finish(interrupted=True)
            raise
        self.raise_failure()

    def warn(self, message: str) -> None:
        """If the script has made warnings errors, the write goes on and a later call raises."""
        try:
            warn(message)
        except TorchkeepWarning as error:
            self.failure = error

    def raise_failure(self) -> None:
        if self.failure is not None:
            failure, self.failure = self.failure, None
            raise failure
