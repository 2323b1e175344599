"""A run whose directory is a different one on each machine.

Each directory holds a *part* of each checkpoint: the manifest, the entries' indexes, the files of that machine's ranks,
and copies of some other machines'. The first rank of a machine, its *keeper*, commits and prunes there as rank 0 does
in a shared directory. Nothing records which machine has which file. They are asked, since any may have lost its disk.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torchkeep.catalog import pruning
from torchkeep.catalog.listing import Listing, SaveId, StoredCheckpoint
from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.pruning import Decision
from torchkeep.catalog.retention import Best
from torchkeep.distributed import levelling
from torchkeep.distributed.machines import Machines, machines_by_directory, machines_by_host
from torchkeep.distributed.nearest_copies import FileCopy
from torchkeep.distributed.peer_reads import PeerReads
from torchkeep.distributed.ranks import Ranks
from torchkeep.distributed.scattered import Cluster, ScatteredCheckpoint
from torchkeep.errors import ConcurrentJobError, DamagedError, StorageError, UsageError, warn
from torchkeep.manifest.manifest import Manifest, parse_manifest

Result = TypeVar("Result")
Warn = Callable[[str], None]


def find_machines(
    locations: RunLocations, replicas: int | None, ranks: Ranks
) -> tuple[Machines | None, "Replicas | None"]:
    """Return the job's machines, if there are several and that matters, and `Replicas` if each has a directory."""
    communicator, has_mirror = ranks.communicator, locations.mirror is not None
    any_has_mirror, any_lacks_mirror = communicator.maximum("finding the machines", [has_mirror, not has_mirror])
    if replicas is not None:
        if any_has_mirror and any_lacks_mirror:
            raise UsageError("With replicas=, each machine uploads its own files. Give all ranks the same mirror=.")
        machines = machines_by_directory(communicator, locations.directory) if communicator.size > 1 else None
        others = machines.count - 1 if machines else 0
        with communicator.together("finding the machines"):
            if others < replicas and communicator.is_rank_0:
                warn(
                    f"replicas={replicas} needs {replicas + 1} machines that each have their own "
                    f"{locations.directory.location()}, and this job has {others + 1}. So it saves as with "
                    f"replicas={others}. Pass that, or add machines."
                )
        if machines is not None and others:
            return machines, Replicas(locations, machines, replicas, ranks)
    if any_lacks_mirror or communicator.size == 1:
        return None, None
    machines = machines_by_host(communicator)
    return machines if machines.count > 1 else None, None


class Replicas:
    """Keeps each file of a run on `count` machines besides its own. All ranks make each call together.

    `reading` and `read` are for the training thread, while no write is under way. The rest is for the writer's thread.
    """

    def __init__(self, locations: RunLocations, machines: Machines, count: int, ranks: Ranks) -> None:
        locations.holds_parts = True
        self.is_keeper = machines.is_first_rank
        self._locations, self._machines, self._copies_wanted = locations, machines, count + 1
        directory, unsound = locations.directory, set[tuple[FileCopy, str]]()
        self._training, self._writing = (
            Cluster(communicator, PeerReads(communicator, directory), machines, directory, unsound)
            for communicator in (ranks.communicator, ranks.writer_communicator)
        )
        self._unmended: set[SaveId] = set()
        """The saves that still lack copies because a machine could not take them."""
        self._was_interrupted = False
        self._is_told_to_stop: Callable[[], bool] = lambda: False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Bring the directories level, so that rank 0's lists the whole run, and allow `read` inside the block."""
        communicator, locations = self._training.communicator, self._locations
        with communicator.together("listing the machines"):
            if self.is_keeper:
                locations.locks[locations.directory].take()  # unlike one from a shared directory, this resume writes
                locations.look()
        levelling.refuse_different_runs(
            communicator, locations.directory, locations.mirror, self._listing(), self._machines.count
        )
        self._level(self._training)
        levelling.level_log(communicator, locations.directory, self.is_keeper)
        with communicator.together("listing the machines"):
            if self.is_keeper:
                locations.look()
        with self._training.peers.serving():
            yield

    def read(self, folder: str, use: Callable[[StoredCheckpoint], Result]) -> Result:
        """Call `use` with the checkpoint in this folder of rank 0's. It must raise on all ranks or on none."""
        return _with_sound_copies(self._locate(self._training, folder), lambda scattered: use(scattered.whole()))

    def send_copies(self, folder: str, manifest: Manifest) -> Manifest:
        """Make every copy of a new checkpoint's files durable. Takes rank 0's manifest, and returns it on all ranks."""
        communicator = self._writing.communicator
        text = communicator.ask_rank_0("copying a manifest", lambda: manifest.to_bytes().decode())
        manifest = parse_manifest(text.encode(), self._locations.directory.location(folder))
        with self._writing.peers.serving():
            try:
                ScatteredCheckpoint.just_written(self._writing, manifest, folder).make_copies(self._copies_wanted)
            except DamagedError as error:
                raise StorageError(
                    f"{error} Something changed it during the save. Check that machine's disk."
                ) from None
        return manifest

    def mend_after_resume(self, end: Manifest, warn: Warn, is_told_to_stop: Callable[[], bool]) -> None:
        """Make up for the copies that are lost. A best checkpoint is verified too, lest it push out a sound one.

        A job that is told to stop has little time for its last save, so it leaves the rest to the next job.
        """
        self._is_told_to_stop = is_told_to_stop
        self._mend(end, warn, verify_best=True)

    def keep_level(self, newest: Manifest, warn: Warn) -> list[StoredCheckpoint]:
        """Before pruning, share any new reports and refill a disk that was emptied. Returns what must stay for now."""
        cluster, locations = self._writing, self._locations
        has_changed = False
        try:
            if not levelling.are_level(cluster.communicator, self._listing()):
                has_changed = self._level(cluster)
                with cluster.communicator.together("listing the machines"):
                    if self.is_keeper:
                        locations.refuse_other_jobs(newest, must_list=locations.directory)
        except ConcurrentJobError:
            raise
        except StorageError as error:
            if cluster.communicator.is_rank_0:
                warn(f"{error} No checkpoint is pruned until that is mended.")
            return locations.listing.by_age
        if has_changed or self._unmended or self._was_interrupted:
            self._mend(newest, warn, verify_best=self._was_interrupted)
        if self._was_interrupted:  # it is not known yet which checkpoints are sound
            return locations.listing.by_age
        # A thinned copy that lacks files must not replace the whole one that has them.
        by_save = locations.listing.by_save()
        return [copy for save in self._unmended for copy in by_save.get(save, []) if len(by_save[save]) > 1]

    def decided_by_rank_0(self, decisions: Sequence[Decision]) -> list[Decision]:
        """Return rank 0's decisions for this machine's parts. Machines that each applied the rules could disagree."""
        kept = {decision.checkpoint.identity for decision in decisions if decision.action == "keep"}
        changes = {
            json.dumps(decision.checkpoint.identity): sorted(decision.entries_kept)
            for decision in decisions
            if decision.checkpoint.identity not in kept
        }
        changes = self._writing.communicator.broadcast(changes)
        parts = {part: json.dumps(part.identity) for part in self._locations.listing.by_age}
        return [Decision(part, [], set(changes[name])) for part, name in parts.items() if name in changes]

    def _listing(self) -> Listing | None:
        return self._locations.listing if self.is_keeper else None

    def _level(self, cluster: Cluster) -> bool:
        arguments = cluster.communicator, cluster.directory, self._listing(), self._machines.count
        levelling.level_reports(*arguments)  # first, so that no checkpoint is ever seen without its score
        return levelling.level_commits(*arguments)

    def _locate(self, cluster: Cluster, folder: str) -> ScatteredCheckpoint:
        locations = self._locations

        def describe() -> tuple[str, str | None]:
            part = locations.listing.committed[folder]
            mirrored = (
                copy.folder
                for copy in locations.listing_with_mirror.by_save()[part.save_id]
                if copy.store is locations.mirror and part.manifest.entries.keys() <= copy.manifest.entries.keys()
            )
            return part.manifest.to_bytes().decode(), next(mirrored, None)

        text, folder_on_mirror = cluster.communicator.ask_rank_0("copying a manifest", describe)
        manifest = parse_manifest(text.encode(), cluster.directory.location(folder))
        mirrored = None
        if locations.mirror is not None and folder_on_mirror is not None:
            mirrored = StoredCheckpoint(locations.mirror, folder_on_mirror, manifest)
        return ScatteredCheckpoint.located(cluster, manifest, self._listing(), mirrored)

    def _mend(self, end: Manifest, warn: Warn, *, verify_best: bool) -> None:
        cluster, locations = self._writing, self._locations
        is_rank_0, seen = cluster.communicator.is_rank_0, set[str]()
        has_warned, self._unmended = bool(self._unmended), set()
        with cluster.peers.serving():
            # One that turns out to be lost gives up its place to another, so the rules are asked again.
            while wanted := cluster.communicator.ask_rank_0("mending", lambda: self._worth_mending(end, seen)):
                for folder, (writer, sequence, step), is_best, is_on_line in wanted:
                    self._was_interrupted = cluster.communicator.maximum("mending", [self._is_told_to_stop()]) == [1]
                    if self._was_interrupted:
                        return
                    seen.add(folder)
                    try:
                        scattered = self._locate(cluster, folder)
                        if is_best and verify_best:
                            scattered.drop_unsound_copies()
                        _with_sound_copies(scattered, lambda each: each.make_copies(self._copies_wanted))
                    except DamagedError as error:
                        locations.damaged.add(str(cluster.directory.location(folder)))
                        if is_rank_0 and is_on_line:
                            warn(f"{error} Step {step} no longer counts, and what is left of it stays in place.")
                    except StorageError as error:
                        self._unmended.add((writer, sequence, step))
                        if is_rank_0 and not has_warned:
                            has_warned = True
                            warn(f"{error} Step {step} has fewer copies than replicas= asks for until that is mended.")

    def _worth_mending(self, end: Manifest, seen: set[str]) -> list[tuple[str, SaveId, bool, bool]]:
        """What the rules keep, newest first, and then what a rewind has abandoned. Only rank 0 asks."""
        locations = self._locations
        listing = locations.listing
        decisions = pruning.apply_rules(locations.sound_line_to(end), locations.rules, listing.reports)
        wanted = [
            (each.checkpoint, any(isinstance(reason, Best) for reason in each.reasons), True)
            for each in reversed(decisions)
            if each.action != "delete"
        ]
        for checkpoint in reversed(listing.by_age):
            is_abandoned = checkpoint.manifest.run == end.run and not end.descends_from(checkpoint.manifest)
            if is_abandoned and str(checkpoint.path) not in locations.damaged:
                wanted.append((checkpoint, False, False))
        return [
            (each.folder, each.save_id, is_best, on_line)
            for each, is_best, on_line in wanted
            if each.folder not in seen
        ]


def _with_sound_copies(scattered: ScatteredCheckpoint, use: Callable[[ScatteredCheckpoint], Result]) -> Result:
    """Damage is rare, so the copies are verified one by one only once `use` has met some."""
    try:
        return use(scattered)
    except DamagedError:
        if not scattered.drop_unsound_copies():
            raise
    return use(scattered)
