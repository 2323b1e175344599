"""Has each machine upload its own files to the mirror.

Rank 0's `Mirror` still decides what to upload, commits it and prunes. Only the copying of files is shared out. The
first rank of each machine has a thread that meets the others a few times a second, to pass on orders and replies. None
of them ever waits long for another, so a job can end at any moment.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from torchkeep.catalog.copying import plain_copier
from torchkeep.catalog.listing import Listing, StoredCheckpoint, scan
from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.mirror import SECONDS_AFTER_STOP, Mirror
from torchkeep.distributed.communicator import Communicator
from torchkeep.distributed.machines import Machines
from torchkeep.errors import DamagedError, NotFoundError, StorageError, TorchkeepError
from torchkeep.manifest.filenames import UNFINISHED, rank_of
from torchkeep.manifest.manifest import files_held
from torchkeep.names import listed
from torchkeep.progress import Advance
from torchkeep.storage import threads
from torchkeep.storage.store import Store, join

_SECONDS_BETWEEN_MEETINGS = 0.2
_SECONDS_WHILE_UPLOADING = 0.05
_SECONDS_TO_END = 5.0
_SECONDS_UNNOTICED = 3.0

log = logging.getLogger("torchkeep")


class _Order(NamedTuple):
    place: int
    """Where the checkpoint is, as a position among the directory and the spare."""
    save: tuple[str, int, int]
    folder: str
    """The mirror's folder to copy to."""
    files: list[list[str]]
    """For each machine, those that it is to upload."""


class _Reply(NamedTuple):
    failed: list[str]
    """The files that were not uploaded."""
    error: str = ""
    is_damage: bool = False


class Uploaders:
    """Made by the first rank of every machine, together. On rank 0, it becomes the mirror's copier."""

    def __init__(
        self, locations: RunLocations, mirror: Mirror, machines: Machines, ranks: Communicator, timeout: timedelta
    ) -> None:
        self._locations, self._mirror, self._machines, self._timeout = locations, mirror, machines, timeout
        self._communicator = Communicator([ranks.members[rank] for rank in machines.first_ranks], timeout)
        self._communicator.connect()
        self._listings = {store: Listing() for store in locations.writable}
        self._orders: SimpleQueue[tuple[_Order, Future[list[_Reply]]]] = SimpleQueue()
        self._wants_to_end = self._must_end = False
        self._ended = threading.Event()
        if self._communicator.is_rank_0:
            mirror.copier = self._copier
        self._thread = threading.Thread(target=self._meet, name="torchkeep-uploads", daemon=True)
        threads.start_daemon(self._thread, self._at_exit)

    def end_when_idle(self) -> None:
        """This machine's job is ending. Rank 0 is to have the last checkpoint uploaded, and to ask for no more."""
        self._wants_to_end = True

    def finish(self, is_told_to_stop: Callable[[], bool] = lambda: False) -> None:
        """On a machine other than rank 0's, upload for as long as the mirror needs it. Rank 0 reports any failure."""
        self.end_when_idle()
        deadline = time.monotonic() + self._timeout.total_seconds()
        if not self._ended.wait(_SECONDS_UNNOTICED):
            log.warning("Waiting for the mirror, to which this machine uploads its own files. Ctrl-C gives up.")
        while not self._ended.wait(0.05) and time.monotonic() < deadline:
            if is_told_to_stop():
                deadline = min(deadline, time.monotonic() + SECONDS_AFTER_STOP)

    def stop(self) -> None:
        """End the uploads on all machines."""
        self._must_end = True
        self._thread.join(_SECONDS_TO_END)

    def _at_exit(self) -> None:
        if not self._communicator.is_rank_0:  # there, the mirror has been waited for by now
            self.finish()
        self.stop()

    # On the mirror's thread of rank 0.

    def _copier(
        self, source: StoredCheckpoint, names: Collection[str], advance: Advance
    ) -> Callable[[Store, str], None]:
        return partial(self._share_out, source, names, advance)

    def _share_out(
        self, source: StoredCheckpoint, names: Collection[str], advance: Advance, store: Store, folder: str
    ) -> None:
        """Ask the machine that wrote each file, and then in turn the others that may have it."""
        machines, sizes = self._machines, source.manifest.files
        place = self._locations.writable.index(source.store)
        waiting, failures = list(names), list[_Reply]()
        # In a shared directory, rank 0 can upload what another machine cannot, as when only it reaches the mirror.
        for attempt in range(machines.count if self._locations.holds_parts else 1):
            files: list[list[str]] = [[] for _ in range(machines.count)]
            for name in waiting:
                files[(machines.home_of(rank_of(name)) + attempt) % machines.count].append(name)
            replies = self._ask(_Order(place, source.save_id, folder, files))
            if replies is None:
                break
            failures += [reply for reply in replies if reply.error]
            failed = [name for reply in replies for name in reply.failed]
            advance(sum(sizes[name] for name in set(waiting).difference(failed)))
            waiting = failed
            if not waiting:
                return
        if not self._locations.holds_parts:
            _upload(source, waiting, advance, store, folder)
        elif self._ended.is_set():
            raise TorchkeepError("The job's other machines have gone, and they hold some of the files.")
        elif any(not failure.is_damage for failure in failures):
            raise StorageError(next(failure.error for failure in failures if not failure.is_damage))
        else:
            raise DamagedError(f"{source.path} is damaged: no machine has a sound copy of {listed(waiting, 3)}.")

    def _ask(self, order: _Order) -> list[_Reply] | None:
        """Return each machine's reply, or `None` if they no longer meet."""
        replies: Future[list[_Reply]] = Future()
        self._orders.put((order, replies))
        while not replies.done():
            if self._ended.wait(0.01):
                return None
        return replies.result()

    # On the thread that meets the other machines.

    def _meet(self) -> None:
        try:
            self._pass_on_orders()
        except StorageError:  # a machine has gone, which the training thread finds out for itself
            pass
        finally:
            self._communicator.close()
            self._ended.set()

    def _pass_on_orders(self) -> None:
        communicator, is_ending = self._communicator, False
        own_reply: Future[_Reply] | None = None
        asked: Future[list[_Reply]] = Future()
        while True:
            time.sleep(_SECONDS_BETWEEN_MEETINGS if own_reply is None else _SECONDS_WHILE_UPLOADING)
            is_done = is_ending and communicator.is_rank_0 and self._mirror.is_idle()
            is_uploading = own_reply is not None and not own_reply.done()
            news = [self._must_end or is_done, self._wants_to_end, not self._orders.empty(), is_uploading]
            must_end, wants_to_end, has_order, any_is_uploading = communicator.maximum("uploading", news)
            if must_end:
                return
            if wants_to_end and not is_ending:
                is_ending = True
                self._mirror.begin_finishing()
            if own_reply is not None and not any_is_uploading:
                asked.set_result([_Reply(*reply) for reply in communicator.gather(own_reply.result())])
                own_reply, asked = None, Future()
            elif own_reply is None and has_order:
                order: Any = None
                if communicator.is_rank_0:
                    order, asked = self._orders.get()
                own_reply = self._start(_Order(*communicator.broadcast(order)))

    def _start(self, order: _Order) -> Future[_Reply]:
        reply: Future[_Reply] = Future()
        thread = threading.Thread(
            target=lambda: reply.set_result(self._carry_out(order)), name="torchkeep-upload", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # no new threads at exit, nor past a process limit
            reply.set_result(self._carry_out(order))
        return reply

    # On the thread that uploads.

    def _carry_out(self, order: _Order) -> _Reply:
        names, mirror = order.files[self._machines.own], self._locations.mirror
        if not names:
            return _Reply([])
        assert mirror is not None
        mirror, left = mirror.impatient(), set(names)
        try:
            if not mirror.is_file(join(order.folder, UNFINISHED)):
                raise StorageError(
                    f"Not all machines reach the same {mirror.location()}. Give a mirror that they share."
                )
            store = self._locations.writable[order.place]
            listing = self._listings[store] = scan(store, self._listings[store])
            writer, sequence, step = order.save
            for source in listing.by_save().get((writer, sequence, step), []):
                held = left.intersection(files_held(store, source.folder, source.manifest))
                _upload(source, held, self._give_up_if_ended, mirror, order.folder)
                left -= held
        except Exception as error:
            return _Reply(sorted(left), str(error) or repr(error), isinstance(error, DamagedError | NotFoundError))
        finally:
            if self._ended.is_set():  # rank 0 may have cleared the folder, and a late file must not lie unmarked
                with suppress(TorchkeepError):
                    mirror.touch(join(order.folder, UNFINISHED))
        return _Reply(sorted(left))

    def _give_up_if_ended(self, bytes_sent: int) -> None:
        if self._ended.is_set():
            raise StorageError("The upload was given up.")


def _upload(source: StoredCheckpoint, names: Collection[str], advance: Advance, store: Store, folder: str) -> None:
    copy_files = plain_copier(source, names, advance)
    for name in store.sizes(folder).keys() & set(names):  # another machine has tried, and failed
        store.delete(join(folder, name))
    copy_files(store, folder)
