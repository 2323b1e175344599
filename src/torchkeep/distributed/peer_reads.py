"""Lets a rank read the files in other ranks' directories, for as long as all of them are inside `serving`.

Each rank answers on a thread of its own, one range of a file at a time. So memory is bounded by the largest range.
"""

import itertools
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache

from torchkeep.distributed.communicator import Communicator, encode_message
from torchkeep.errors import StorageError, TorchkeepError
from torchkeep.storage import pages
from torchkeep.storage.store import Store

_LARGEST_RANGE = 32 << 20
_REQUEST_SIZE = 512
_FILES_KEPT_OPEN = 64
_REQUEST_TAG = 1
_ANSWER_TAGS = range(2, 1 << 20)


class PeerReads:
    """One rank's end of the exchange: it asks others with `read`, and answers them from `directory`."""

    def __init__(self, communicator: Communicator, directory: Store) -> None:
        self._communicator, self._directory = communicator, directory
        # Several threads read at once, and each must get its own answer.
        self._tags = itertools.cycle(_ANSWER_TAGS)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """All ranks enter this together, and none leaves before all have finished reading."""
        thread = threading.Thread(target=self._serve, name="torchkeep-serve", daemon=True)
        thread.start()
        try:
            yield
        except Exception:  # not Ctrl-C, which must not wait for other ranks
            with suppress(TorchkeepError):
                self._stop(thread)
            raise
        self._stop(thread)

    def read(self, rank: int, path: str, start: int, buffer: memoryview) -> bool:
        """Fill the buffer from a file of another rank's. Returns whether that rank could read it."""
        communicator = self._communicator
        for offset in range(0, len(buffer), _LARGEST_RANGE):
            part, tag = buffer[offset : offset + _LARGEST_RANGE], next(self._tags)
            self._request(rank, [communicator.rank, tag, path, start + offset, len(part)])
            is_read = memoryview(bytearray(1))
            communicator.receive(rank, tag, is_read)
            if not is_read[0]:
                return False
            communicator.receive(rank, tag, part)
        return True

    def _request(self, rank: int, request: object) -> None:
        self._communicator.send(rank, _REQUEST_TAG, memoryview(encode_message(request).ljust(_REQUEST_SIZE)))

    def _stop(self, thread: threading.Thread) -> None:
        """A rank cannot send to itself, so each stops the next one's thread."""
        communicator = self._communicator
        communicator.maximum("finishing with each other's files", [])
        self._request((communicator.rank + 1) % communicator.size, None)
        communicator.maximum("finishing with each other's files", [])  # or a rank's death would leave the next waiting
        thread.join()

    def _serve(self) -> None:
        communicator, opened = self._communicator, lru_cache(_FILES_KEPT_OPEN)(self._directory.open)
        message, buffer = bytearray(_REQUEST_SIZE), pages.allocate(_LARGEST_RANGE)
        with suppress(StorageError):  # the communicator is then broken, and tells the other threads
            while True:
                communicator.receive(None, _REQUEST_TAG, memoryview(message))
                request = json.loads(message)
                if request is None:
                    return
                rank, tag, path, start, size = request
                is_read = True
                try:
                    opened(path).read_into(start, buffer[:size])
                except TorchkeepError:
                    is_read = False
                communicator.send(rank, tag, memoryview(bytearray([is_read])))
                if is_read:
                    communicator.send(rank, tag, buffer[:size])
