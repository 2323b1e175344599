"""Reading the run before its session exists, since Lightning wants its own part before it builds the optimizers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import Listing, StoredCheckpoint, search_at
from torchkeep.catalog.locations import RunLocations
from torchkeep.checkpoint.opening import newest_at
from torchkeep.distributed.communicator import Communicator
from torchkeep.distributed.ranks import Ranks
from torchkeep.distributed.replicas import Replicas, find_machines
from torchkeep.storage.store import Store
from torchkeep.training.settings import Settings

Use = Callable[[StoredCheckpoint], Any]
Candidate = Callable[[Use], Any]
"""Stands for one checkpoint. It calls a function with that checkpoint, and returns the result."""


class RunView:
    """The run's checkpoints. With `replicas=` no machine has a whole one, so all ranks must make the same calls."""

    def __init__(self, locations: RunLocations, communicator: Communicator, replicas: Replicas | None) -> None:
        self._locations, self._communicator, self._replicas = locations, communicator, replicas

    def has_checkpoints(self) -> bool:
        return self._communicator.ask_rank_0("resuming", lambda: self._listing().has_checkpoints)

    def newest_first(self) -> list[Candidate]:
        """Raises if there is none that can be read."""
        return self._candidates(lambda: self._listing().candidates("last") or [newest_at(self._locations.directory)])

    def at(self, store: Store) -> list[Candidate]:
        """Those at a path, in the run or elsewhere. There are none if that is another tool's checkpoint."""
        if self._replicas is not None:
            in_the_run = self._candidates(
                lambda: [one for one in self._listing().by_age if one.path == store.location()]
            )
            if in_the_run:
                return in_the_run
        if not identify(store).is_ours:
            return []
        return [partial(self._read, checkpoint) for checkpoint in search_at(store).checkpoints or [newest_at(store)]]

    def _listing(self) -> Listing:
        self._locations.look()
        self._locations.look_at_mirror()
        return self._locations.listing_with_mirror

    def _candidates(self, find: Callable[[], list[StoredCheckpoint]]) -> list[Candidate]:
        replicas, mirror = self._replicas, self._locations.mirror
        if replicas is None:
            return [partial(self._read, checkpoint) for checkpoint in find()]

        def read(folder: str, is_mirrored: bool, use: Use) -> Any:
            if mirror is not None and is_mirrored:
                with self._communicator.together("reading a checkpoint"):
                    return use(newest_at(mirror.at(folder)))
            return replicas.read(folder, lambda checkpoint: self._read(checkpoint, use))

        found = self._communicator.ask_rank_0("resuming", lambda: [(one.folder, one.store is mirror) for one in find()])
        return [partial(read, folder, is_mirrored) for folder, is_mirrored in found]

    def _read(self, checkpoint: StoredCheckpoint, use: Use) -> Any:
        with self._communicator.together("reading a checkpoint"):
            return use(checkpoint)


@contextmanager
def view_of(settings: Settings) -> Iterator[RunView]:
    """With `replicas=`, this needs the process group, and leaves every machine's directory listing the whole run."""
    locations = settings.locations()
    if settings.replicas is None:
        yield RunView(locations, Communicator(), None)
        return
    ranks = Ranks(settings.collective, settings.group, settings.timeout)
    with ExitStack() as stack:
        stack.callback(ranks.close, failing=False)
        stack.callback(locations.locks[locations.directory].release)
        communicator = ranks.connect()
        _, replicas = find_machines(locations, 0, ranks)  # reading makes no copies
        if replicas is not None:
            stack.enter_context(replicas.reading())
        yield RunView(locations, communicator, replicas)
