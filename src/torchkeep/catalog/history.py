"""One writer's view of a run: where it continues from, and adding the next checkpoint."""

import errno
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from itertools import islice
from typing import Any

from torchkeep.catalog import commit, metrics_log, pruning, retention
from torchkeep.catalog.copying import copy_into
from torchkeep.catalog.listing import Listing, StoredCheckpoint, joined, scan
from torchkeep.catalog.retention import Rule
from torchkeep.errors import DamagedError, RivalError, StorageError, TorchkeepError, UsageError, warn
from torchkeep.manifest.filenames import new_folder_name
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage.store import Store

_LEAD = 1_000_000
"""A place that could not be listed may hold later commits, and ours must still be the last when it is back."""

log = logging.getLogger("torchkeep")


class History:
    """The directory and its spare are one run, and the mirror is looked at by a resume. For one thread at a time."""

    def __init__(
        self, store: Store, rules: Sequence[Rule] | None = None, spare: Store | None = None, mirror: Store | None = None
    ) -> None:
        self.store, self.rules, self.mirror = store, rules, mirror
        self.stores = [store] if spare is None else [store, spare]
        self.places = self.stores if mirror is None else [*self.stores, mirror]
        if len({str(place.location()) for place in self.places}) < len(self.places):
            raise UsageError(f"spare= and mirror= must be other places than {store.location()}, and than each other.")
        self._seen = {place: Listing({}, {}, set()) for place in self.places}
        self.damaged: set[str] = set()
        """The paths of checkpoints that failed verification, which retention must neither count nor delete."""
        self._unseen = 0
        self._read: set[StoredCheckpoint] = set()
        self._durable: set[StoredCheckpoint] = set()
        self._latest: tuple[Store, str] | None = None
        self.continue_from(None)

    @property
    def listing(self) -> Listing:
        return joined([self._seen[store] for store in self.stores])

    @property
    def with_mirror(self) -> Listing:
        return joined([self._seen[place] for place in self.places])

    def look(self) -> Listing:
        """A place that cannot be listed may hold the newest checkpoint, so only one that is plainly gone is passed."""
        gone = []
        for store in self.stores:
            try:
                self._seen[store] = scan(store)
            except StorageError as error:
                if len(self.stores) == 1 or error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    raise
                self._seen[store] = Listing({}, {}, set())
                gone += [error] if error.errno == errno.ENOENT else []
        if len({head.manifest.run for store in self.stores if (head := self._seen[store].head)}) > 1:
            raise UsageError(
                f"The spare, {self.stores[1].location()}, holds another run than {self.store.location()}. "
                "Give each run a spare of its own."
            )
        for failure in gone:
            if not self.listing.committed:
                raise failure
            self._unseen = _LEAD
            warn(f"{failure} Any checkpoints that were there are left out.")
        return self.listing

    def look_at_mirror(self) -> None:
        if self.mirror is None:
            return
        has_own = bool(self.listing.committed)
        try:
            self._seen[self.mirror] = there = scan(self.mirror.impatient() if has_own else self.mirror)
        except StorageError as error:
            if not has_own:
                raise
            self._unseen = _LEAD
            warn(f"{error} Resuming from {self.store.location()} alone.")
            return
        there.committed.update(
            {name: StoredCheckpoint(self.mirror, name, c.manifest) for name, c in there.committed.items()}
        )
        if there.head and (head := self.listing.head) and there.head.manifest.run != head.manifest.run:
            self._seen[self.mirror] = Listing({}, {}, set())  # the mirror's own thread says so

    def fetch(self, found: StoredCheckpoint) -> StoredCheckpoint:
        """The directory's copy of one of the mirror's checkpoints; or itself, if no copy can be made."""
        try:
            self.store.make_folder()
            with self.store.lock():
                return copy_into(found, self.store, self._seen[self.store])
        except StorageError as error:
            log.warning("%s So %s is not copied to it.", error, found.path)
            return found

    def fetch_best(self) -> None:
        """On a new machine, "best" must not come to mean the best since the move."""
        if self.mirror is None or not self._seen[self.mirror].committed:
            return
        try:
            tried = set()
            while wanted := [c for c in self._leaders(self.with_mirror) if c.store is self.mirror and c not in tried]:
                tried.add(wanted[0])
                try:
                    self.fetch(wanted[0])
                except DamagedError as error:
                    self.damaged.add(str(wanted[0].path))
                    warn(f"{error} It no longer counts among the best, and is left in place.")
            metrics_log.copy(self.mirror, self.store)
        except TorchkeepError as error:
            warn(f"{error} Not all that the mirror holds is in {self.store.location()}.")

    def continue_from(self, manifest: Manifest | None) -> None:
        """The next commit descends from this checkpoint, if it is one of this run's, and from no later one."""
        known = self.with_mirror
        self._run = known.head.manifest.run if known.head else secrets.token_hex(8)
        self.parent = manifest if manifest and manifest.run == self._run else None
        # A writer's commits form one unbroken line, so each resume needs a new one.
        self._writer = secrets.token_hex(8)
        self._sequence = max((found.manifest.sequence for found in known.committed.values()), default=0) + self._unseen

    def next_manifest(self, **fields: Any) -> Manifest:
        self._sequence += 1
        return Manifest(
            run=self._run,
            writer=self._writer,
            sequence=self._sequence,
            lineage={**(self.parent.lineage if self.parent else {}), self._writer: self._sequence},
            created=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
            keep=retention.to_json(self.rules),
            **fields,
        )

    @contextmanager
    def adding(self, store: Store, step: int) -> Iterator[str]:
        """Give a new folder to fill and `commit`. If that fails, nothing of it stays."""
        store.make_folder()
        with store.lock():
            # Without locks, a folder that appeared since the last look may be another job's write in flight.
            stale = {place: self._seen[place].leftovers for place in self.stores}
            self._look_for_rivals(store)
            for place, folders in stale.items():
                for folder in folders & self._seen[place].leftovers:
                    _clear(place, folder)
            seen = self._seen[store]
            folder = new_folder_name(step, {*seen.committed, *seen.unreadable, *seen.leftovers})
            try:
                store.make_folder(folder)
                yield folder
            except BaseException:
                _clear(store, folder)
                raise

    def commit(self, store: Store, folder: str, manifest: Manifest) -> None:
        self._look_for_rivals(store)
        try:
            commit.commit(store, folder, manifest)
        except DamagedError as error:
            raise StorageError(f"{error} Something deleted it during the save; is another job running?") from None
        self.parent, self._latest = manifest, (store, folder)
        self._look_for_rivals(None)

    def leaders(self) -> list[StoredCheckpoint]:
        """Of the sound checkpoints that the next commit will descend from, those that a new best has to beat."""
        return self._leaders(self.listing)

    def prune(self, written_to: Store) -> None:
        """Call it only after a commit."""
        # A best checkpoint from before this process may have rotted, and must not push out a good one.
        while inherited := [c for c in self.leaders() if c.manifest.writer != self._writer and c not in self._read]:
            self._read.add(inherited[0])
            try:
                if not inherited[0].store.checks_its_own_bytes:
                    inherited[0].verify()
            except DamagedError as error:
                self.damaged.add(str(inherited[0].path))
                log.warning("%s It no longer counts among the best, and is left in place.", error)
            except StorageError:
                break
        line = [found for found in self.listing.line if not self.damaged or str(found.path) not in self.damaged]
        self._durable = {c for c in line if c in self._durable or (c.store, c.folder) == self._latest}
        # The spare may not outlive the job, and an empty directory would then look like a run that has not started.
        anchor = [found for found in line if found.store is self.store and found.manifest.complete][-1:]
        for verdict in pruning.changes(line, self.rules, self._durable):
            found = verdict.found
            if found in anchor:
                continue
            try:
                pruning.carry_out(verdict, self._seen[found.store])
            except TorchkeepError as error:
                if isinstance(error, DamagedError):
                    self.damaged.add(str(found.path))
                elif found.store is written_to and not verdict.entries:
                    raise
                log.warning("%s Step %d stays as it is.", error, found.manifest.step)

    def _leaders(self, listing: Listing) -> list[StoredCheckpoint]:
        rules = [rule for rule in self.rules or () if isinstance(rule, retention.Best)]
        if not rules or self.parent is None:
            return []
        line = [found for found in listing.by_age if self.parent.descends_from(found.manifest)]
        latest = {c.manifest.step: c for c in line if not self.damaged or str(c.path) not in self.damaged}
        leaders: dict[StoredCheckpoint, None] = {}
        for rule in rules:
            ranked = (latest[manifest.step] for manifest in rule._ranked(c.manifest for c in latest.values()))
            leaders |= dict.fromkeys(islice(filter(StoredCheckpoint.has_its_files, ranked), rule.k or 1))
        return list(leaders)

    def _look_for_rivals(self, writing_to: Store | None) -> None:
        for store in self.stores:
            earlier = self._seen[store]
            try:
                listing = scan(store, earlier)
            except StorageError:
                if store is writing_to:
                    raise
                continue
            for folder in listing.committed.keys() - earlier.committed.keys():
                new = listing.committed[folder].manifest
                if new.writer != self._writer and not (self.parent and self.parent.descends_from(new)):
                    raise RivalError(
                        f"Another job is writing to {store.location()}: it committed step {new.step}. "
                        "Stop one of the two, or give each its own directory."
                    )
            self._seen[store] = listing


def _clear(store: Store, folder: str) -> None:
    try:
        commit.clear_leftovers(store, folder)
    except TorchkeepError as error:
        log.debug("Leftovers stay for now: %s", error)
