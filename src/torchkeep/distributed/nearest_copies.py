"""Reads a checkpoint whose files lie on several machines, each from the nearest place that has it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.distributed.machines import Machines
from torchkeep.distributed.peer_reads import PeerReads
from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError
from torchkeep.manifest.filenames import rank_of
from torchkeep.storage.local import LocalStore
from torchkeep.storage.store import Location, Reader, Store, cut_short, join

_READ_AHEAD = 128 << 10


class FileCopy(NamedTuple):
    """Where one copy of a file lies."""

    machine: int
    folder: str


_Source = Callable[[int, memoryview], bool]
"""Fills a buffer from an offset in one copy of a file, and says whether it could."""


class NearestCopies(LocalStore):
    """This machine's directory as if it held all files of one checkpoint. It is only for reading those.

    A file comes from this machine's disk, another machine's, or the mirror, in that order. A copy that cannot be read
    is passed over here. One that has the wrong bytes is noticed by whoever checks the hashes.
    """

    def __init__(
        self,
        directory: Store,
        sizes: Mapping[str, int],
        copies: Mapping[str, Sequence[FileCopy]],
        machines: Machines,
        peers: PeerReads,
        mirrored: StoredCheckpoint | None,
    ) -> None:
        super().__init__(Path(directory.location()))
        self._directory, self._sizes, self._copies = directory, sizes, copies
        self._machines, self._peers, self._mirrored = machines, peers, mirrored

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {name: size for name, size in self._sizes.items() if self._copies[name] or self._mirrored}

    def open(self, path: str) -> Reader:
        name, machines = path.rpartition("/")[2], self._machines
        sources: list[_Source] = []
        # Counting on from this machine spreads the readers over the copies.
        for machine, folder in sorted(
            self._copies[name], key=lambda copy: (copy.machine - machines.own) % machines.count
        ):
            if machine == machines.own:
                sources.append(_OpenedWhenRead(self._directory, join(folder, name)).read_or_give_up)
            else:
                sources.append(partial(self._peers.read, machines.rank_for(machine, rank_of(name)), join(folder, name)))
        if self._mirrored is not None:
            sources.append(_OpenedWhenRead(self._mirrored.store, join(self._mirrored.folder, name)).read)
        return _FirstReadable(self.location(path), self._sizes[name], sources)


class _OpenedWhenRead:
    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path
        self._reader: Reader | None = None

    def read(self, start: int, buffer: memoryview) -> bool:
        """A store that is out of reach raises, since that says nothing against the checkpoint."""
        try:
            self._reader = self._reader or self._store.open(self._path)
            self._reader.read_into(start, buffer)
        except (NotFoundError, DamagedError):
            return False
        return True

    def read_or_give_up(self, start: int, buffer: memoryview) -> bool:
        try:
            return self.read(start, buffer)
        except TorchkeepError:
            return False


class _FirstReadable:
    """A `Reader` that moves on to the next copy when one fails."""

    def __init__(self, location: Location, size: int, sources: list[_Source]) -> None:
        self.location, self.size, self._sources = location, size, sources
        self._ahead = 0, memoryview(b"")

    def read_into(self, start: int, buffer: memoryview) -> None:
        end = start + len(buffer)
        if end > self.size:
            raise cut_short(self, end)
        if len(buffer) >= _READ_AHEAD:
            self._read(start, buffer)
            return
        # Small tensors are read in the order in which they lie, and each would wait for a round trip.
        first, ahead = self._ahead
        if start < first or end > first + len(ahead):
            first, ahead = start, memoryview(bytearray(min(_READ_AHEAD, self.size - start)))
            self._read(first, ahead)
            self._ahead = first, ahead
        buffer[:] = ahead[start - first : end - first]

    def _read(self, start: int, buffer: memoryview) -> None:
        sources = self._sources
        for position, read in enumerate(sources):
            if read(start, buffer):
                self._sources = sources[position:]
                return
        raise DamagedError(f"{self.location} is damaged: no machine has a copy of it that can be read.")
