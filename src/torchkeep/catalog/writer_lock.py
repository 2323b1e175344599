"""Keeping other processes from writing to a run, from a job's first step until it closes.

Where the store has no locks, nothing is kept out here. Two jobs then find each other by their commits, in
`RunLocations.refuse_other_jobs`.
"""

import os
import time
import weakref
from contextlib import ExitStack, suppress

from torchkeep.errors import ConcurrentJobError, StorageError
from torchkeep.storage.locate import place_of
from torchkeep.storage.store import Store

_SECONDS_FOR_LOCK = 2.0

locks_taken: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()
"""Those that this process has taken. The store's lock does not keep a process from itself."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=locks_taken.clear)


class WriterLock:
    """One job's hold on one of a run's places. It ends with `release`, or with the process.

    Attributes:
        place: The store's `place_of`.
        is_refused: Whether another process had the place at the last attempt.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._held = ExitStack()
        self._holder: int | None = None
        self.place = place_of(store)
        self.is_refused = False

    def take(self) -> bool:
        """Take or renew the lock, after a short wait if need be. Returns whether other processes are now kept out.

        The wait is for a holder that is just finding out that it has to stop. That must not stop this job as well.
        """
        deadline = time.monotonic() + _SECONDS_FOR_LOCK
        self._store.make_folder()
        while True:
            try:
                return self._take_now()
            except ConcurrentJobError:
                if self._holder not in (None, os.getpid()):  # a forked child saves in its parent's place
                    self.is_refused = False
                    return False
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def take_if_free(self) -> None:
        """For the training thread: it neither waits nor raises, and asks nothing of a remote store."""
        with suppress(StorageError):
            if self._store.local_path is not None:
                self._store.make_folder()
            self._take_now()

    def is_held_elsewhere(self) -> bool:
        """Whether another process is known to be writing here."""
        try:
            with self._store.lock():
                return False
        except ConcurrentJobError:
            return True

    def release(self) -> None:
        if self._holder is not None:
            self._holder = None
            self._held.pop_all().close()  # two threads may both get here
            locks_taken.discard(self)

    def _take_now(self) -> bool:
        held = ExitStack()
        try:
            is_locked = held.enter_context(self._store.lock())
        except ConcurrentJobError:
            self.is_refused = True
            raise
        self._held.close()  # only now, so that there is no moment without the lock
        self._held, self._holder, self.is_refused = held, os.getpid(), False
        locks_taken.add(self)
        return is_locked


def is_taken_in_this_process(store: Store) -> bool:
    return place_of(store) in [lock.place for lock in list(locks_taken)]
