"""Deleting and thinning what the retention rules do not want. The directory, the mirror and `prune` all do it here.

`plan` says what is to happen to each checkpoint, and `carry_out` does that and reports what failed. Nothing is deleted
until the checkpoints that stay are durable.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchkeep.catalog import commit
from torchkeep.catalog.copying import copy_checkpoint, part_copier, plain_copier
from torchkeep.catalog.listing import Listing, StoredCheckpoint
from torchkeep.catalog.reports import Reports
from torchkeep.catalog.retention import Every, Reason, Rule, best_rules, entries_to_keep, reasons_to_keep
from torchkeep.errors import StorageError, TorchkeepError
from torchkeep.manifest.filenames import new_folder_name
from torchkeep.storage.store import Store


@dataclass(frozen=True)
class Decision:
    """What is to happen to one checkpoint, and why."""

    checkpoint: StoredCheckpoint
    reasons: list[Reason]
    entries_kept: set[str]

    @property
    def action(self) -> str:
        """One of "keep", "thin" and "delete"."""
        if self.entries_kept == self.checkpoint.manifest.entries.keys():
            return "keep"
        return "thin" if self.entries_kept else "delete"

    @property
    def bytes_freed(self) -> int:
        entries = self.checkpoint.manifest.entries
        return sum(sum(entries[name].files.values()) for name in entries.keys() - self.entries_kept)

    def overruled(self, reason: str) -> "Decision":
        """The decision to leave the checkpoint as it is, after all."""
        return Decision(self.checkpoint, [*self.reasons, reason], set(self.checkpoint.manifest.entries))


class Failure(NamedTuple):
    decision: Decision
    error: TorchkeepError


def apply_rules(line: Sequence[StoredCheckpoint], rules: Sequence[Rule] | None, reports: Reports) -> list[Decision]:
    """What the rules alone say, with no look for damage. Of two saves at one step, the later stays."""
    at_step: dict[int, list[StoredCheckpoint]] = {}
    for checkpoint in line:
        at_step.setdefault(checkpoint.manifest.step, []).append(checkpoint)
    manifests = [checkpoints[-1].manifest for checkpoints in at_step.values()]
    if best_rules(rules):
        manifests = [reports.added_to(manifest) for manifest in manifests]
    reasons = reasons_to_keep(rules, manifests)
    if best_rules(rules):
        for manifest in filter(reports.problems_with, manifests):  # for all that is known, it is the best
            reasons.setdefault(manifest.step, []).append("an unreadable report")
    decisions = []
    for step, checkpoints in at_step.items():
        entries = entries_to_keep(reasons.get(step, []), checkpoints[-1].manifest)
        kept = _smallest_copy_with(entries, checkpoints)
        for checkpoint in checkpoints:
            if checkpoint is kept:
                decisions.append(Decision(checkpoint, reasons.get(step, []), entries))
            else:
                decisions.append(Decision(checkpoint, [], set()))
    return decisions


def _smallest_copy_with(entries: set[str], checkpoints: list[StoredCheckpoint]) -> StoredCheckpoint:
    """Among one step's checkpoints. A thinned copy replaces the whole one only if it has all that the rules want."""
    fullest = checkpoints[-1]
    if len(checkpoints) == 1:
        return fullest
    copies = [
        each for each in checkpoints if each.save_id == fullest.save_id and entries <= each.manifest.entries.keys()
    ]
    return min(reversed(copies), key=lambda copy: len(copy.manifest.entries))


def plan(
    line: Sequence[StoredCheckpoint],
    rules: Sequence[Rule] | None,
    reports: Reports,
    *,
    protected: Collection[StoredCheckpoint] = (),
    abandoned: Iterable[StoredCheckpoint] = (),
    may_thin: bool = True,
    is_sound: Callable[[StoredCheckpoint], bool] = StoredCheckpoint.has_its_files,
) -> list[Decision]:
    """Decide on the sound checkpoints of a line, oldest first, and then on `abandoned` ones, which are to go.

    `protected` checkpoints stay whole whatever the rules say.
    """

    def checked(decision: Decision) -> Decision:
        checkpoint = decision.checkpoint
        if decision.action == "keep":
            return decision
        if checkpoint in protected or (decision.action == "thin" and not may_thin):
            return decision.overruled("protected")
        if checkpoint.store.is_link(checkpoint.folder):  # it belongs to the directory that the link leads to
            return decision.overruled("a link")
        return decision

    decisions = _apply_rules_to_sound(line, rules, reports, is_sound)
    decisions += [Decision(checkpoint, [], set()) for checkpoint in abandoned]
    return [checked(decision) for decision in decisions]


def carry_out(
    decisions: Sequence[Decision], listings: Mapping[Store, Listing], durable: set[StoredCheckpoint]
) -> list[Failure]:
    """Delete and thin as decided, going on past failures, which are returned.

    `listings` are updated. `durable` has the checkpoints that are known to be synced, and gains those that stay.
    """
    deletions = [decision for decision in decisions if decision.action == "delete"]
    thinnings = [decision for decision in decisions if decision.action == "thin"]
    if not deletions and not thinnings:
        return []
    try:
        _sync_survivors({decision.checkpoint for decision in decisions if decision.action == "keep"} - durable, durable)
    except StorageError as error:
        return [Failure(decision, error) for decision in deletions + thinnings]
    failures = []
    for decision in deletions + thinnings:  # in this order, because thinning needs room
        try:
            _replace_or_delete(decision, listings[decision.checkpoint.store])
        except TorchkeepError as error:
            if decision.action == "delete" or not _is_gone(decision.checkpoint):
                failures.append(Failure(decision, error))
    return failures


def describe_failure(decision: Decision, error: TorchkeepError) -> str:
    """The warning for a checkpoint that a run could not delete."""
    return f"{error} Step {decision.checkpoint.manifest.step} stays for now, and training goes on."


def _is_gone(checkpoint: StoredCheckpoint) -> bool:
    """Whether another process has plainly deleted it."""
    try:
        return not checkpoint.exists()
    except StorageError:
        return False


def _apply_rules_to_sound(
    line: Sequence[StoredCheckpoint],
    rules: Sequence[Rule] | None,
    reports: Reports,
    is_sound: Callable[[StoredCheckpoint], bool],
) -> list[Decision]:
    """A damaged checkpoint must not take a good one's place, so it is neither counted nor deleted."""
    checked: set[StoredCheckpoint] = set()
    while True:
        decisions = apply_rules(line, rules, reports)
        unchecked = _those_that_matter(decisions) - checked
        damaged = {checkpoint for checkpoint in unchecked if not is_sound(checkpoint)}
        if not damaged:
            return decisions
        checked |= unchecked
        line = [checkpoint for checkpoint in line if checkpoint not in damaged]


def _those_that_matter(decisions: Sequence[Decision]) -> set[StoredCheckpoint]:
    """The checkpoints whose damage could change what is deleted. This spares a look at each of a long run's."""
    changes = [decision.action != "keep" for decision in decisions]
    if not any(changes):
        return set()
    matter = set()
    for position, decision in enumerate(decisions):
        # One that only an `Every` rule wants can be stood in for by the next checkpoint, and by no other.
        is_only_a_milestone = all(isinstance(reason, Every) for reason in decision.reasons)
        if not is_only_a_milestone or any(changes[position : position + 2]):
            matter.add(decision.checkpoint)
    return matter


def _sync_survivors(survivors: Iterable[StoredCheckpoint], durable: set[StoredCheckpoint]) -> None:
    """The writer of each may have died between its manifest and the last sync."""
    for checkpoint in survivors:
        try:
            checkpoint.store.sync_folder(checkpoint.folder)
        except StorageError:
            if checkpoint.exists():  # otherwise a live run has pruned it, after a later one became durable
                raise
        durable.add(checkpoint)


def _replace_or_delete(decision: Decision, listing: Listing) -> None:
    """Delete a checkpoint, after committing a copy of any entries that stay."""
    checkpoint, whole = decision.checkpoint, decision.checkpoint.manifest
    if decision.entries_kept:
        entries = {name: entry for name, entry in whole.entries.items() if name in decision.entries_kept}
        thinned = replace(whole, entries=entries, revision=whole.revision + 1, complete=False)
        folder = new_folder_name(whole.step, set(checkpoint.store.names()))
        copier = part_copier if checkpoint.is_part() else plain_copier
        listing.committed[folder] = copy_checkpoint(checkpoint, checkpoint.store, folder, thinned, copier=copier)
    del listing.committed[checkpoint.folder]
    commit.delete(checkpoint.store, checkpoint.folder, whole)
