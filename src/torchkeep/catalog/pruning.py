"""Carrying out what retention decides."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torchkeep.catalog import commit
from torchkeep.catalog.copying import copy_checkpoint
from torchkeep.catalog.listing import Listing, StoredCheckpoint
from torchkeep.catalog.retention import Every, Reason, Rule, entries_to_keep, reasons_to_keep
from torchkeep.manifest.filenames import new_folder_name


class Verdict(NamedTuple):
    found: StoredCheckpoint
    reasons: list[Reason]
    entries: set[str]
    """Those that stay."""

    @property
    def changes(self) -> bool:
        return self.entries != self.found.manifest.entries.keys()


def judge(line: Sequence[StoredCheckpoint], rules: Sequence[Rule] | None) -> list[Verdict]:
    """Of two checkpoints at one step, the later replaces the earlier."""
    latest = {found.manifest.step: found for found in line}
    by_step = reasons_to_keep(rules, [found.manifest for found in latest.values()])
    reasons = {latest[step]: why for step, why in by_step.items()}
    return [Verdict(c, reasons.get(c, []), entries_to_keep(reasons.get(c, []), c.manifest)) for c in line]


def judge_sound(line: Sequence[StoredCheckpoint], rules: Sequence[Rule] | None) -> list[Verdict]:
    """A damaged checkpoint must not take a good one's place, so it is neither counted nor deleted."""
    checked: set[StoredCheckpoint] = set()
    while True:
        verdicts = judge(line, rules)
        if not any(verdict.changes for verdict in verdicts):
            return verdicts
        # A milestone matters only to the checkpoint after it, which spares a look at each of a long run's.
        deciding = {
            verdict.found
            for verdict, after in zip(verdicts, [*verdicts[1:], verdicts[-1]], strict=True)
            if verdict.changes or after.changes or not all(isinstance(reason, Every) for reason in verdict.reasons)
        }
        damaged = {found for found in deciding - checked if not found.has_its_files()}
        if not damaged:
            return verdicts
        checked |= deciding
        line = [found for found in line if found not in damaged]


def changes(
    line: Sequence[StoredCheckpoint], rules: Sequence[Rule] | None, durable: set[StoredCheckpoint]
) -> list[Verdict]:
    """What there is to do, once what stays has been added to `durable`. Deleting comes first: thinning needs room."""
    verdicts = judge_sound(line, rules)
    work = sorted((verdict for verdict in verdicts if verdict.changes), key=lambda verdict: bool(verdict.entries))
    for found in {verdict.found for verdict in verdicts if work and not verdict.changes} - durable:
        found.store.sync_folder(found.folder)  # its writer may have died between the manifest and the sync
        durable.add(found)
    return work


def carry_out(verdict: Verdict, listing: Listing) -> None:
    """Delete a checkpoint, after committing a copy of the entries that stay. `listing`, its store's, is updated."""
    found, whole = verdict.found, verdict.found.manifest
    if found.store.is_link(found.folder):  # it belongs to the directory that the link leads to
        return
    if entries := {name: entry for name, entry in whole.entries.items() if name in verdict.entries}:
        folder = new_folder_name(whole.step, set(found.store.names()))
        thin = replace(whole, entries=entries, revision=whole.revision + 1, complete=False)
        listing.committed[folder] = copy_checkpoint(found, found.store, folder, thin)
    del listing.committed[found.folder]
    commit.delete(found.store, found.folder, whole)
