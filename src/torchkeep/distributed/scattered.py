"""One checkpoint whose files lie on several machines: where its copies are, which are sound, and making more."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from torchkeep.catalog.copying import plain_copier
from torchkeep.catalog.listing import Listing, StoredCheckpoint
from torchkeep.distributed.communicator import Communicator
from torchkeep.distributed.machines import Machines
from torchkeep.distributed.nearest_copies import FileCopy, NearestCopies
from torchkeep.distributed.peer_reads import PeerReads
from torchkeep.errors import DamagedError, StorageError
from torchkeep.manifest.filenames import DATA, INDEX, rank_of
from torchkeep.manifest.manifest import Manifest, files_held
from torchkeep.manifest.pieces import Piece, pieces_of, verified
from torchkeep.names import listed
from torchkeep.progress import no_progress
from torchkeep.storage.store import Store, join, read_bytes

log = logging.getLogger("torchkeep")


class Cluster(NamedTuple):
    """How one thread of a rank reaches the machines."""

    communicator: Communicator
    peers: PeerReads
    machines: Machines
    directory: Store
    unsound: set[tuple[FileCopy, str]]
    """The copies, each with its file's name, that have failed verification. All ranks know the same."""


class ScatteredCheckpoint:
    """All ranks make each call together, inside `PeerReads.serving`, and get the same result or the same error.

    Args:
        folders: For each machine, the folder of its part.
        copies: For each file, where it is. That may be in a fuller or thinner copy of the same save.
        mirrored: The mirror's copy of the checkpoint, for the files that no machine has.
    """

    def __init__(
        self,
        cluster: Cluster,
        manifest: Manifest,
        folders: list[str],
        copies: dict[str, list[FileCopy]],
        mirrored: StoredCheckpoint | None = None,
    ) -> None:
        self._cluster, self._manifest, self._copies, self._mirrored = cluster, manifest, copies, mirrored
        self._parts = [FileCopy(machine, folder) for machine, folder in enumerate(folders)]
        self._own_part = self._parts[cluster.machines.own]
        self._entry_indexes = [entry.index for entry in manifest.entries.values()]

    @classmethod
    def just_written(cls, cluster: Cluster, manifest: Manifest, folder: str) -> "ScatteredCheckpoint":
        """A new checkpoint, each of whose files is on the machine of the rank that wrote it."""
        copies = {name: [FileCopy(cluster.machines.home_of(rank_of(name)), folder)] for name in manifest.files}
        return cls(cluster, manifest, [folder] * cluster.machines.count, copies)

    @classmethod
    def located(
        cls, cluster: Cluster, manifest: Manifest, listing: Listing | None, mirrored: StoredCheckpoint | None
    ) -> "ScatteredCheckpoint":
        """Ask the machines what they hold of it. `listing` is the directory's, on each machine's first rank."""
        communicator, answer = cluster.communicator, None
        with communicator.together("looking for a checkpoint's files"):
            if listing is not None:
                answer = _what_is_held(cluster.directory, listing, manifest)
        answers = [answer for answer in communicator.gather_to_all(answer) if answer is not None]
        copies: dict[str, list[FileCopy]] = {name: [] for name in manifest.files}
        for machine, (_, files_by_folder) in enumerate(answers):
            for folder, names in files_by_folder.items():
                copy = FileCopy(machine, folder)
                for name in names:
                    if (copy, name) not in cluster.unsound:
                        copies[name].append(copy)
        return cls(cluster, manifest, [folder for folder, _ in answers], copies, mirrored)

    def whole(self) -> StoredCheckpoint:
        """The checkpoint as if this machine had all of it. Raises `DamagedError` if a file has no copy left."""
        checkpoint = self._as_stored()
        lost = [name for name, copies in self._copies.items() if not copies]
        if lost and self._mirrored is None:
            raise DamagedError(
                f"{checkpoint.path} cannot be put together: no machine of this job has a sound copy of "
                f"{listed(lost, 3)}."
            )
        return checkpoint

    def drop_unsound_copies(self) -> bool:
        """Have each machine verify what it holds. Returns whether that found a copy to drop. None is deleted."""
        communicator, has_dropped = self._cluster.communicator, False
        rank_indexes = [name for name in self._copies if name.endswith(INDEX) and name not in self._entry_indexes]
        data_files = [name for name in self._copies if name.endswith(DATA)]
        for names in (self._entry_indexes, rank_indexes, data_files):  # each of these has the hashes of the next
            with communicator.together("verifying copies"):
                found = self._unsound_on_this_machine(names)
            for found_by_rank in communicator.gather_to_all(found):
                for (machine, folder), name in found_by_rank:
                    self._copies[name].remove(FileCopy(machine, folder))
                    self._cluster.unsound.add((FileCopy(machine, folder), name))
                    has_dropped = True
        return has_dropped

    def make_copies(self, wanted: int) -> None:
        """Put the entries' indexes on every machine, and each rank's files on `wanted` machines, durably."""
        communicator, _, machines, directory, _ = self._cluster
        self.whole()
        for name in self._entry_indexes:
            self._copy_to_all_machines(name)

        files_by_writer: dict[int | None, list[str]] = {}
        for name in self._copies.keys() - self._entry_indexes:
            files_by_writer.setdefault(rank_of(name), []).append(name)
        fetched: list[str] = []
        with communicator.together("copying files between machines"):
            # A rank's data is of no use without its index, so a machine counts only if it has all of that rank's files.
            for writer in filter(machines.handles, files_by_writer):
                names = files_by_writer[writer]
                holders = set(self._parts).intersection(*(self._copies[name] for name in names))
                if machines.own in machines.further_holders(writer, [part.machine for part in holders], wanted):
                    fetched += [name for name in names if self._own_part not in self._copies[name]]
            self._fetch(fetched)
        with communicator.together("copying files between machines"):
            if machines.is_first_rank:
                directory.sync_folder(self._own_part.folder)
        if self._cluster.unsound:
            for rank, names in enumerate(communicator.gather_to_all(fetched)):
                self._note_made(self._parts[machines.home_of(rank)], names)

    def _as_stored(self) -> StoredCheckpoint:
        _, peers, machines, directory, _ = self._cluster
        store = NearestCopies(directory, self._manifest.files, self._copies, machines, peers, self._mirrored)
        return StoredCheckpoint(store, self._own_part.folder, self._manifest)

    def _unsound_on_this_machine(self, names: Iterable[str]) -> list[tuple[FileCopy, str]]:
        machines, directory = self._cluster.machines, self._cluster.directory
        held = [
            (copy, name)
            for name in names
            for copy in self._copies[name]
            if copy.machine == machines.own and machines.handles(rank_of(name))
        ]
        checkpoint, pieces_by_file = self._as_stored(), dict[str, list[Piece]]()
        for entry in self._manifest.entries.values():
            with suppress(DamagedError):  # with no sound index left, the checkpoint is lost whatever its data is like
                pieces_by_file |= pieces_of(checkpoint.store, checkpoint.folder, entry, {name for _, name in held})
        unsound: list[tuple[FileCopy, str]] = []
        for copy, name in held:
            try:
                if name in pieces_by_file:
                    for _ in verified(directory, join(copy.folder, name), pieces_by_file[name]):
                        pass
            except (DamagedError, StorageError) as error:
                if not unsound:  # a bad disk may have damaged thousands
                    log.warning("%s This machine's damaged copies are passed over. Check its disk.", error)
                unsound.append((copy, name))
        return unsound

    def _copy_to_all_machines(self, name: str) -> None:
        """It is broadcast, or every machine would fetch it from the same one."""
        communicator, _, machines, directory, _ = self._cluster
        lacking = [part for part in self._parts if part not in self._copies[name]]
        if not lacking:
            return

        def read() -> str:
            checkpoint = self._as_stored()
            checkpoint.verify({name})
            return read_bytes(checkpoint.store.open(join(checkpoint.folder, name))).decode()

        data = communicator.ask_rank_0("copying an index", read).encode()
        with communicator.together("copying an index"):
            if machines.is_first_rank and self._own_part in lacking:
                path = join(self._own_part.folder, name)
                directory.delete(path)
                with directory.create(path) as writer:
                    writer.write(memoryview(data))
        for part in lacking:
            self._note_made(part, [name])

    def _fetch(self, names: list[str]) -> None:
        directory, folder = self._cluster.directory, self._own_part.folder

        def clear() -> None:
            for name in names:
                directory.delete(join(folder, name))

        copy_files = plain_copier(self._as_stored(), names, no_progress)
        clear()  # what is there is damaged, or was cut short
        try:
            copy_files(directory, folder)
        except BaseException:
            with suppress(StorageError):
                clear()  # a file that was not synced would pass for a copy
            raise

    def _note_made(self, part: FileCopy, names: Iterable[str]) -> None:
        for name in names:
            self._copies[name].append(part)
            self._cluster.unsound.discard((part, name))


def _what_is_held(directory: Store, listing: Listing, manifest: Manifest) -> tuple[str, dict[str, list[str]]]:
    """The folder of this machine's part, and the checkpoint's files in each of its folders of the same save."""
    wanted = StoredCheckpoint(directory, "", manifest)
    of_the_save = listing.by_save().get(wanted.save_id, [])
    own = next((each.folder for each in of_the_save if each.identity == wanted.identity), None)
    if own is None:
        raise StorageError(f"Step {manifest.step} has just been deleted from {directory.location()}. Try again.")
    return own, {each.folder: files_held(directory, each.folder, manifest) for each in of_the_save}
