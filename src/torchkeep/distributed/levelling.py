"""Gives every machine's directory the small files of all the others: manifests, rewind records, reports and the log.

After that, any one directory lists the whole run, and rank 0 decides from its own as it does from a shared one. A
checkpoint that is new to a machine arrives as a part that has no files yet.
"""

import json
import socket
from contextlib import suppress

from torchkeep.catalog import commit, metrics_log, rewind_records
from torchkeep.catalog.listing import Listing, StoredCheckpoint, scan
from torchkeep.catalog.reports import put_report
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import StorageError, TorchkeepError, UsageError
from torchkeep.manifest.filenames import MANIFEST, PART, new_folder_name
from torchkeep.manifest.hashing import digest
from torchkeep.manifest.manifest import parse_manifest
from torchkeep.names import listed
from torchkeep.storage import logs
from torchkeep.storage.store import UNPUBLISHED, Store, join

# `listing` is that of the directory on each machine's first rank, and `None` on the other ranks.


def are_level(communicator: Communicator, listing: Listing | None) -> bool:
    """Whether all directories list the same checkpoints, records and reports. This exchanges only a hash."""
    lowest = -(1 << 62)
    bids = [lowest, lowest]
    if listing is not None:
        names = sorted({*map(_name_of, _commits_in(listing)), *listing.reports.files})
        code = int(digest(json.dumps(names).encode())[:15], 16)
        bids = [code, -code]
    highest, negated_lowest = communicator.maximum("comparing the machines", bids)
    return highest == -negated_lowest


def refuse_different_runs(
    communicator: Communicator, directory: Store, mirror: Store | None, listing: Listing | None, machines: int
) -> None:
    """A disk may still hold another run under the same path. Levelling would mix that into every directory."""
    head = listing.head if listing else None
    own = None
    if head is not None:
        where = f"{directory.location()} on {socket.gethostname()} (rank {communicator.rank})"
        own = head.manifest.run, head.manifest.step, where
    answers = communicator.gather(own)

    def compare() -> None:
        by_run: dict[str, list[tuple[int, str]]] = {}
        for run, step, where in filter(None, answers):
            by_run.setdefault(run, []).append((step, where))
        if mirror is not None and 0 < sum(map(len, by_run.values())) < machines:  # the others are about to get it
            with suppress(StorageError):
                if mirrored := scan(mirror.impatient()).head:
                    by_run.setdefault(mirrored.manifest.run, []).append(
                        (mirrored.manifest.step, str(mirror.location()))
                    )
        if len(by_run) > 1:
            runs = [
                f"up to step {max(held)[0]} in {listed([where for _, where in held], 4)}" for held in by_run.values()
            ]
            raise UsageError(
                f"The machines hold runs that were started separately: one {'; another '.join(runs)}. Nothing was "
                "changed. Move the directories of the run that you do not want away, and start the job again."
            )

    communicator.ask_rank_0("comparing the machines", compare)


def level_commits(communicator: Communicator, directory: Store, listing: Listing | None, machines: int) -> bool:
    """Returns whether any machine lacked a checkpoint or a record."""
    own = {}
    if listing is not None:
        own = {_name_of(each): (each.folder, each.manifest.to_bytes().decode()) for each in _commits_in(listing)}
    scarce = _not_everywhere(communicator, own, machines)
    with communicator.together("copying manifests between machines"):
        if listing is not None:
            for name in sorted(scarce.keys() - own.keys()):
                _add_commit(directory, listing, *scarce[name])
    return bool(scarce)


def level_reports(communicator: Communicator, directory: Store, listing: Listing | None, machines: int) -> None:
    own = {}
    if listing is not None:
        for name, file in listing.reports.files.items():
            with suppress(TorchkeepError):  # a damaged one is then replaced, if another machine has it
                own[name] = (name, file.contents().decode())
    scarce = _not_everywhere(communicator, own, machines)
    with communicator.together("copying reports between machines"):
        if listing is not None:
            for name in sorted(scarce.keys() - own.keys()):
                put_report(directory, name, scarce[name][1].encode())


def level_log(communicator: Communicator, directory: Store, is_keeper: bool) -> None:
    """Each machine keeps a log of metrics. One that has none starts from the longest. Nothing depends on it."""
    text = ""
    if is_keeper:
        with suppress(TorchkeepError):
            text = logs.read_log(directory, metrics_log.NAME).decode(errors="replace")
    lacks_it = is_keeper and not text
    longest, any_lacks_it = communicator.maximum("comparing logs", [len(text), lacks_it])
    if longest and any_lacks_it:
        (root,) = communicator.maximum("comparing logs", [communicator.rank if len(text) == longest else 0])
        text = communicator.broadcast(text, root)
        if lacks_it:
            with suppress(TorchkeepError):
                logs.append_to_log(directory, metrics_log.NAME, text.encode())


def _commits_in(listing: Listing) -> list[StoredCheckpoint]:
    return [*listing.committed.values(), *listing.rewinds.values()]


def _name_of(checkpoint: StoredCheckpoint) -> str:
    """The same on every machine, which the name of its folder need not be."""
    return json.dumps(checkpoint.identity)


def _not_everywhere(
    communicator: Communicator, own: dict[str, tuple[str, str]], machines: int
) -> dict[str, tuple[str, str]]:
    """Return, on every rank, those of the machines' items that some machine lacks."""
    scarce = {}
    for name, variants in communicator.distinct(own).items():
        if sum(len(ranks) for ranks, _ in variants) < machines:
            _, scarce[name] = variants[0]
    return communicator.broadcast(scarce)


def _add_commit(directory: Store, listing: Listing, folder: str, text: str) -> None:
    manifest = parse_manifest(text.encode(), directory.location(join(folder, MANIFEST)))
    if manifest.is_rewind:
        rewind_records.add(directory, listing, [manifest])
        return
    # A folder of that name without a sound manifest is this very checkpoint's, and its files are worth keeping: the job
    # may have been killed when only some machines had committed.
    if folder in listing.committed or folder in listing.rewinds or directory.is_link(folder):
        folder = new_folder_name(manifest.step, set(directory.names()))
    commit.begin(directory, folder)
    directory.touch(join(folder, PART))
    directory.delete(join(folder, MANIFEST + UNPUBLISHED))
    commit.commit(directory, folder, manifest)
