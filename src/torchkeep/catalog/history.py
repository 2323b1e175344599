"""One writer's view of a run: where it continues from, and adding the next checkpoint."""

import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from itertools import islice
from typing import Any

from torchkeep.catalog import commit, pruning, retention
from torchkeep.catalog.listing import Committed, Listing, scan
from torchkeep.catalog.retention import Rule
from torchkeep.errors import DamagedError, StorageError, TorchkeepError
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage.store import Store

log = logging.getLogger("torchkeep")


class History:
    """Used by one thread at a time."""

    def __init__(self, store: Store, rules: Sequence[Rule] | None = None) -> None:
        self.store = store
        self.rules = rules
        self.listing = Listing({}, {}, set())
        self.damaged: set[str] = set()
        """Folders that failed verification, which retention must neither count nor delete."""
        self._read: set[Committed] = set()
        self.continue_from(None)

    def look(self) -> Listing:
        self.listing = scan(self.store)
        return self.listing

    def continue_from(self, manifest: Manifest | None) -> None:
        """The next commit descends from this checkpoint, if it is one of this run's, and from no later one."""
        head = self.listing.head
        self._run = head.manifest.run if head else secrets.token_hex(8)
        self.parent = manifest if manifest and manifest.run == self._run else None
        # A writer's commits form one unbroken line, so each resume needs a new one.
        self._writer = secrets.token_hex(8)
        self._sequence = max((found.manifest.sequence for found in self.listing.committed.values()), default=0)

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
    def adding(self, step: int) -> Iterator[str]:
        """Give a new folder to fill and `commit`. If that fails, nothing of it stays."""
        self.store.make_folder()
        with self.store.lock():
            # Without locks, a folder that appeared since the last look may be another job's write in flight.
            stale = self.listing.leftovers
            self._look_for_rivals()
            for folder in stale & self.listing.leftovers:
                self._clear(folder)
            folder = commit.new_folder_name(step, set(self.store.names()))
            try:
                self.store.make_folder(folder)
                yield folder
            except BaseException:
                self._clear(folder)
                raise

    def commit(self, folder: str, manifest: Manifest) -> Committed:
        self._look_for_rivals()
        try:
            commit.commit(self.store, folder, manifest)
        except DamagedError as error:
            raise StorageError(f"{error} Something deleted it during the save; is another job running?") from None
        self.parent = manifest
        self._look_for_rivals()
        return self.listing.committed.get(folder) or Committed(self.store, folder, manifest)

    def leaders(self) -> list[Committed]:
        """Of the sound checkpoints that the next commit will descend from, those that a new best has to beat."""
        rules = [rule for rule in self.rules or () if isinstance(rule, retention.Best)]
        if not rules or self.parent is None:
            return []
        line = [found for found in self.listing.committed.values() if self.parent.descends_from(found.manifest)]
        latest = {c.manifest.step: c for c in sorted(line, key=lambda c: c.order) if c.folder not in self.damaged}
        leaders: dict[Committed, None] = {}
        for rule in rules:
            ranked = (latest[manifest.step] for manifest in rule._ranked(c.manifest for c in latest.values()))
            leaders |= dict.fromkeys(islice(filter(Committed.has_its_files, ranked), rule.k or 1))
        return list(leaders)

    def prune(self) -> None:
        """Call it only after a commit."""
        # A best checkpoint from before this process may have rotted, and must not push out a good one.
        while inherited := [c for c in self.leaders() if c.manifest.writer != self._writer and c not in self._read]:
            self._read.add(inherited[0])
            try:
                inherited[0].verify()
            except DamagedError as error:
                self.damaged.add(inherited[0].folder)
                log.warning("%s It no longer counts among the best, and is left in place.", error)
        pruning.prune(self.listing, self.rules, self.damaged)

    def _look_for_rivals(self) -> None:
        listing = scan(self.store, self.listing)
        for folder in listing.committed.keys() - self.listing.committed.keys():
            new = listing.committed[folder].manifest
            if new.writer != self._writer and not (self.parent and self.parent.descends_from(new)):
                raise StorageError(
                    f"Another job is writing to {self.store.location()}: it committed step {new.step}. "
                    "Stop one of the two, or give each its own directory."
                )
        self.listing = listing

    def _clear(self, folder: str) -> None:
        try:
            commit.clear_leftovers(self.store, folder)
        except TorchkeepError as error:
            log.debug("Leftovers stay for now: %s", error)
