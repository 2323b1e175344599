"""The places that hold one run, and adding a checkpoint to them."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from torchkeep.catalog import commit, lineage, metrics_log, pruning, report_upkeep, retention, rewind_records
from torchkeep.catalog.copying import copy_into_run
from torchkeep.catalog.listing import Listing, StoredCheckpoint, joined, scan
from torchkeep.catalog.reports import Reports, copy_reports, list_reports
from torchkeep.catalog.retention import Rule
from torchkeep.catalog.writer_lock import WriterLock
from torchkeep.errors import (
    ConcurrentJobError,
    DamagedError,
    StorageError,
    TorchkeepError,
    UsageError,
    warn,
)
from torchkeep.manifest.filenames import PART, new_folder_name
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage.store import Store, join

log = logging.getLogger("torchkeep")


class RunLocations:
    """A run's places, each with its role, and what was last seen in each. One thread uses it at a time.

    Attributes:
        directory: Where checkpoints are saved.
        spare: Where they are saved when the directory cannot take them. The two are listed and pruned as one.
        mirror: Where `Mirror` uploads them. Here it is only read, by a resume.
        damaged: The paths of checkpoints that failed verification, which retention must neither count nor delete.
        locks: For the directory and the spare, what keeps other processes from writing there.
        holds_parts: Whether the directory is one machine's of several, and holds only its part of each checkpoint.
        furthest_of_another_run: The mirror's furthest checkpoint, if the mirror is left out as another run's.
    """

    def __init__(
        self,
        directory: Store,
        rules: Sequence[Rule] | None = None,
        spare: Store | None = None,
        mirror: Store | None = None,
    ) -> None:
        self.directory, self.spare, self.mirror, self.rules = directory, spare, mirror, rules
        self.writable = [store for store in (directory, spare) if store is not None]
        self.all = [store for store in (directory, spare, mirror) if store is not None]
        if len({str(store.location()) for store in self.all}) < len(self.all):
            raise UsageError(
                f"spare= and mirror= must be other places than {directory.location()}, and than each other."
            )
        self.damaged: set[str] = set()
        self.holds_parts = False
        self.furthest_of_another_run: StoredCheckpoint | None = None
        self.locks = {store: WriterLock(store) for store in self.writable}
        self._listings = {store: Listing() for store in self.all}
        self._latest_reports = Reports()
        self._score_notices = report_upkeep.ScoreNotices(rules)
        self._has_seen_another_job = False
        self._old_leftovers: dict[Store, set[str]] = {}
        self._sweepers = {store: commit.LeftoverSweeper(store) for store in self.writable}
        self._undeletable: set[str] = set()
        self._verified: set[StoredCheckpoint] = set()
        self._durable: set[StoredCheckpoint] = set()

    @property
    def listing(self) -> Listing:
        """What the directory and the spare held at the last look."""
        return joined([self._listings[store] for store in self.writable])

    @property
    def listing_with_mirror(self) -> Listing:
        return joined([self._listings[store] for store in self.all])

    def heads(self) -> list[StoredCheckpoint]:
        """The head of the directory with its spare, and that of the mirror, as far as they have any."""
        listings = [self.listing]
        if self.mirror is not None:
            listings.append(self._listings[self.mirror])
        heads = [listing.tips[0] for listing in listings if listing.committed]
        record = self.listing_with_mirror.rewind_record
        # A place that has not heard of a rewind yet is no news to whoever rewound the run.
        return [head for head in heads if record is None or not lineage.knows_of(record, head.manifest)]

    def leftovers(self) -> list[tuple[Store, str]]:
        return [(store, folder) for store in self.all for folder in sorted(self._listings[store].leftovers)]

    def run_and_known_commits(self) -> tuple[str | None, dict[str, int]]:
        """The id of the run that was seen, and the last commit of each of its writers. A `Lineage` starts there."""
        listing = self.listing_with_mirror
        head = listing.head
        if head is None:
            return None, {}
        run = head.manifest.run
        return run, lineage.known_commits(manifest for manifest in listing.manifests if manifest.run == run)

    def reports(self, *, look: bool = False) -> Reports:
        """Those of the directory and the spare, as of the last look or, with `look`, as of now.

        Unlike the rest, this may be called while another thread is saving.
        """
        known = Reports(self._latest_reports.files)
        for store in self.writable:
            known = self._listings[store].reports | known
            if look:
                known = list_reports(store.impatient(), known) | known
        self._latest_reports = known
        return known

    def warn_of_void_rewinds(self) -> None:
        """Warn if the checkpoint that the run was rewound to has gone since."""
        listing = self.listing_with_mirror
        head, manifests = listing.head, listing.manifests
        for record in (each.manifest for each in listing.rewinds.values()):
            is_spent = any(other.writer != record.writer and lineage.knows_of(other, record) for other in manifests)
            target = listing.rewound_to(record)
            if head and not is_spent and (target is None or target.manifest.step != record.step):
                warn(
                    f"{self.directory.location()} was rewound to step {record.step}, whose checkpoint is gone, so its "
                    f"newest is step {head.manifest.step}. Bring that checkpoint back, or rewind to another."
                )
                return

    def look(self) -> Listing:
        """List the directory and the spare.

        A place that cannot be listed may hold the newest checkpoint, so that is an error, unless the place is plainly
        gone and the other has checkpoints.
        """
        self._has_seen_another_job = False
        gone = []
        for store in self.writable:
            try:
                self._listings[store] = scan(store)
            except StorageError as error:
                if self.spare is None or error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    raise
                self._listings[store] = Listing()
                if error.errno == errno.ENOENT:  # a link to a disk that is not mounted
                    gone.append(error)
        if self.spare is not None and _are_different_runs(self._listings[self.directory], self._listings[self.spare]):
            raise UsageError(
                f"The spare, {self.spare.location()}, holds another run than {self.directory.location()}. "
                "Give each run a spare of its own."
            )
        for failure in gone:
            if not self.listing.committed:
                raise failure
            warn(f"{failure} Any checkpoints that were there are left out.")
        return self.listing

    def look_at_mirror(self) -> None:
        """List the mirror, after `look`. A run with checkpoints of its own does not wait long for it."""
        if self.mirror is None:
            return
        has_its_own = bool(self.listing.committed)
        try:
            listing = scan(self.mirror.impatient() if has_its_own else self.mirror)
        except StorageError as error:
            if not has_its_own:
                raise
            warn(
                f"{error} Resuming from {self.directory.location()} alone. If the mirror may hold a later checkpoint, "
                "stop this job before it saves, and start it again once the mirror can be reached."
            )
            return
        for folder, checkpoint in listing.committed.items():  # reading them is worth the usual patience
            listing.committed[folder] = StoredCheckpoint(self.mirror, folder, checkpoint.manifest)
        if _are_different_runs(listing, self.listing):
            self.furthest_of_another_run, listing = listing.by_age[-1], Listing()
        self._listings[self.mirror] = listing

    def fetch(self, mirrored: StoredCheckpoint) -> StoredCheckpoint:
        """Copy one of the mirror's checkpoints to the directory. Returns the copy or, failing that, the original.

        This process may only be a reader, and must not stop a job that is saving here. So it takes no lock, and it
        copies nothing beside such a job, which would take the copy for another job's save. Nor is anything copied to
        a machine that holds parts, since a whole checkpoint may not fit there.
        """
        if self.holds_parts or self.locks[self.directory].is_held_elsewhere():
            return mirrored
        try:
            listing = self._listings[self.directory]
            return copy_into_run(mirrored, self.directory, listing, listing.by_save().get(mirrored.save_id, []))
        except StorageError as error:
            log.warning("%s So %s is not copied to it.", error, mirrored.path)
            return mirrored

    def fetch_best(self, end: Manifest | None) -> None:
        """Fetch the reports, the best checkpoints up to `end` and the log of metrics from the mirror.

        Otherwise "best" would come to mean, on a new machine, the best since the move.
        """
        if self.mirror is None or not self._listings[self.mirror].committed:
            return
        here = self._listings[self.directory]
        try:
            copy_reports(self._listings[self.mirror].reports, self.directory, here.reports)
        except TorchkeepError as error:  # the mirror's thread tries again, and another process may be copying them too
            log.info("The mirror's reports are not copied: %s", error)
        self._listings[self.directory] = replace(here, reports=here.reports | self._listings[self.mirror].reports)
        tried: set[StoredCheckpoint] = set()
        try:
            while True:  # a damaged one gives up its place to the next best, so the ranking is made anew each time
                best = self._best_in(self.listing_with_mirror, end)
                wanted = [checkpoint for checkpoint in best if checkpoint.store is self.mirror]
                checkpoint = next((checkpoint for checkpoint in wanted if checkpoint not in tried), None)
                if checkpoint is None:
                    break
                tried.add(checkpoint)
                try:
                    self.fetch(checkpoint)
                except DamagedError as error:
                    self.damaged.add(str(checkpoint.path))
                    if checkpoint.exists():  # otherwise a live job has pruned it
                        warn(f"{error} It no longer counts among the best, and is left in place.")
        except TorchkeepError as error:
            warn(f"{error} Not all that the mirror holds is in {self.directory.location()}.")
        try:
            metrics_log.copy(self.mirror, self.directory)
        except TorchkeepError as error:  # nothing depends on the log, and another process may be copying it too
            log.info("The mirror's log of metrics is not copied: %s", error)

    def scores_to_beat(self, end: Manifest | None) -> list[Manifest]:
        """Of the sound checkpoints that `end` descends from, those that a new best has to beat, with their reports."""
        listing = self.listing_with_mirror if self.holds_parts else self.listing  # the mirror's best are not fetched
        return [listing.reports.added_to(checkpoint.manifest) for checkpoint in self._best_in(listing, end)]

    @contextmanager
    def adding(self, store: Store, manifest: Manifest, folder: str | None = None) -> Iterator[str]:
        """Lock the store, and give a new folder to fill and `commit`. If the block fails, nothing of it stays.

        `folder` is its name, where another machine has chosen that.
        """
        is_locked = self.locks[store].take()
        seen_before = {place: self._listings[place].leftovers for place in self.writable}
        self.refuse_other_jobs(manifest, must_list=store)
        # A folder that appeared since the last look may be the work of `sync` or `prune`, which take no lock.
        self._old_leftovers = {place: seen_before[place] & self._listings[place].leftovers for place in self.writable}
        if is_locked:  # no other job is writing here, and this write may need the room
            commit.clear_all_but_copies_under_way(store, self._old_leftovers.pop(store))
        listing = self._listings[store]
        if folder is None:
            folder = new_folder_name(manifest.step, {*listing.committed, *listing.unreadable, *listing.leftovers})
        try:
            commit.begin(store, folder)
            listing.leftovers.add(folder)
            if self.holds_parts:
                store.touch(join(folder, PART))
            with commit.being_written(store, folder):
                yield folder
        except BaseException:
            commit.clear_unfinished(store, [folder])
            raise

    def commit(self, store: Store, folder: str, manifest: Manifest) -> None:
        """Commit a folder from `adding`, unless another job has committed meanwhile."""
        self.refuse_other_jobs(manifest, must_list=store)
        report_upkeep.carry_over(store, manifest, self.listing)
        commit.commit(store, folder, manifest)
        checkpoint = self._listings[store].committed[folder] = StoredCheckpoint(store, folder, manifest)
        self._listings[store].leftovers.discard(folder)
        self._durable.add(checkpoint)

    def refuse_other_jobs(self, ours: Manifest, *, must_list: Store | None = None) -> None:
        """List again, and raise if another job's checkpoint has become the head.

        Two jobs that commit at the same moment both see the same head, so just one of them is stopped. A place that
        cannot be listed is passed over, unless it is `must_list`.
        """
        for store in self.writable:
            earlier = self._listings[store]
            try:
                self._listings[store] = listing = scan(store, earlier)
            except StorageError:
                if store is must_list:
                    raise
                continue
            new = [listing.committed[folder] for folder in listing.committed.keys() - earlier.committed.keys()]
            new += listing.rewinds.values()
            if not all(lineage.knows_of(ours, checkpoint.manifest) for checkpoint in new):
                self._has_seen_another_job = True
        if not self._has_seen_another_job:
            return
        head, record = self.listing.head, self.listing.rewind_record
        if record is not None and not lineage.knows_of(ours, record):
            raise ConcurrentJobError(
                f"Another job has rewound {self.directory.location()} to step {record.step} since this one resumed. "
                "Start this job again, and it goes on from there."
            )
        if head is not None and not lineage.knows_of(ours, head.manifest):
            raise ConcurrentJobError(
                f"Another job is writing to {head.store.location()}: it committed step {head.manifest.step}. "
                "Stop one of the two, or give each its own directory."
            )

    def plan_pruning(self, newest: Manifest, protected: Sequence[StoredCheckpoint] = ()) -> list[pruning.Decision]:
        """Apply the rules, once `newest` is committed."""
        if not self.holds_parts:  # those are verified by all machines together
            self._verify_inherited_best(newest)
        listing = self.listing
        line = self.sound_line_to(newest)
        self._durable &= set(line)
        # The spare may not outlive the job, and an empty directory would then look like a run that has not started.
        protected = [*self._resumable_in_directory(line)[-1:], *protected]
        decisions = pruning.plan(line, self.rules, listing.reports, protected=protected, is_sound=self._looks_sound)
        self._score_notices.note_pruning(decisions, listing)
        return decisions

    def sound_line_to(self, end: Manifest) -> list[StoredCheckpoint]:
        """The checkpoints that `end` descends from, oldest first, without those that are known to be damaged."""
        return self._without_damaged(self.listing.line_to(end))

    def prune(self, written_to: Store, newest: Manifest, decisions: Sequence[pruning.Decision]) -> list[str]:
        """Carry out the decisions and clear leftovers. Returns warnings about what stays."""
        for store, folders in self._old_leftovers.items():
            self._sweepers[store].sweep(folders, newest.step)
        resumable = self._resumable_in_directory(self.sound_line_to(newest))
        if resumable:
            rewind_records.delete_spent(self.directory, self._listings[self.directory], resumable[-1])

        warnings = []
        for decision, error in pruning.carry_out(decisions, self._listings, self._durable):
            path, message = str(decision.checkpoint.path), pruning.describe_failure(decision, error)
            if isinstance(error, DamagedError):
                self.damaged.add(path)
            # A place that could not take the save has been warned of already, and thinning is only a saving of room.
            if decision.checkpoint.store is not written_to or decision.action == "thin":
                log.warning("%s", message)
            elif path not in self._undeletable:
                self._undeletable.add(path)
                warnings.append(message)
        return warnings

    def _resumable_in_directory(self, line: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
        return [each for each in line if each.store is self.directory and each.manifest.complete]

    def _looks_sound(self, checkpoint: StoredCheckpoint) -> bool:
        """A part counts until the machines have found that they cannot put it together, and put it in `damaged`."""
        if self.holds_parts:
            return checkpoint.store is self.mirror or checkpoint.is_whole_or_part()  # no save waits for the mirror
        return checkpoint.has_its_files()

    def _verify_inherited_best(self, newest: Manifest) -> None:
        """A best checkpoint from before this process may have rotted, and must not push out a good one."""
        while True:
            best = self._best_in(self.listing, newest)
            inherited = [each for each in best if each.manifest.writer != newest.writer]
            checkpoint = next((each for each in inherited if each not in self._verified), None)
            if checkpoint is None:
                return
            self._verified.add(checkpoint)
            try:
                if not checkpoint.store.checks_its_own_bytes:
                    checkpoint.verify()
            except DamagedError as error:
                self.damaged.add(str(checkpoint.path))
                log.warning("%s It no longer counts among the best, and is left in place.", error)
            except StorageError:
                return

    def _best_in(self, listing: Listing, end: Manifest | None) -> list[StoredCheckpoint]:
        rules = retention.best_rules(self.rules)
        if not rules or end is None:
            return []
        last_at_step = {each.manifest.step: each for each in self._without_damaged(listing.line_to(end))}
        scored = [listing.reports.added_to(checkpoint.manifest) for checkpoint in last_at_step.values()]
        best: list[StoredCheckpoint] = []
        for rule in rules:
            ranking = retention.ranked(rule, scored)
            sound = filter(self._looks_sound, (last_at_step[manifest.step] for manifest in ranking))
            best += [checkpoint for checkpoint in islice(sound, rule.k or 1) if checkpoint not in best]
        return best

    def _without_damaged(self, checkpoints: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
        if not self.damaged:  # spelling out the paths of a long run is slow
            return checkpoints
        return [checkpoint for checkpoint in checkpoints if str(checkpoint.path) not in self.damaged]


def _are_different_runs(one: Listing, other: Listing) -> bool:
    first, second = one.head, other.head
    return first is not None and second is not None and first.manifest.run != second.manifest.run
