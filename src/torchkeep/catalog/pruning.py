"""Deleting and thinning what the retention rules do not want. The directory, the mirror and `prune` all do it here.

`plan` says what is to happen to each checkpoint, and `carry_out` does that and reports what failed. Nothing is deleted
until the checkpoints that stay are durable.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchkeep.catalog import commit
from torchkeep.catalog.copying import copy_checkpoint
from torchkeep.catalog.listing import Listing, StoredCheckpoint
from torchkeep.catalog.retention import Every, Reason, Rule, entries_to_keep, reasons_to_keep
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


def apply_rules(line: Sequence[StoredCheckpoint], rules: Sequence[Rule] | None) -> list[Decision]:
    """What the rules alone say, with no look at storage. Of two checkpoints at one step, the later stays."""
    last_at_step = {checkpoint.manifest.step: checkpoint for checkpoint in line}
    by_step = reasons_to_keep(rules, [checkpoint.manifest for checkpoint in last_at_step.values()])
    by_checkpoint = {last_at_step[step]: reasons for step, reasons in by_step.items()}
    decisions = []
    for checkpoint in line:
        reasons = by_checkpoint.get(checkpoint, [])
        decisions.append(Decision(checkpoint, reasons, entries_to_keep(reasons, checkpoint.manifest)))
    return decisions


def plan(
    line: Sequence[StoredCheckpoint],
    rules: Sequence[Rule] | None,
    *,
    protected: Collection[StoredCheckpoint] = (),
    abandoned: Iterable[StoredCheckpoint] = (),
    may_thin: bool = True,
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

    decisions = _apply_rules_to_sound(line, rules) + [Decision(checkpoint, [], set()) for checkpoint in abandoned]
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
    _sync_survivors({decision.checkpoint for decision in decisions if decision.action == "keep"} - durable, durable)
    failures = []
    for decision in deletions + thinnings:  # in this order, because thinning needs room
        try:
            _replace_or_delete(decision, listings[decision.checkpoint.store])
        except TorchkeepError as error:
            failures.append(Failure(decision, error))
    return failures


def _apply_rules_to_sound(line: Sequence[StoredCheckpoint], rules: Sequence[Rule] | None) -> list[Decision]:
    """A damaged checkpoint must not take a good one's place, so it is neither counted nor deleted."""
    checked: set[StoredCheckpoint] = set()
    while True:
        decisions = apply_rules(line, rules)
        unchecked = _those_that_matter(decisions) - checked
        damaged = {checkpoint for checkpoint in unchecked if not checkpoint.has_its_files()}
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
        listing.committed[folder] = copy_checkpoint(checkpoint, checkpoint.store, folder, thinned)
    del listing.committed[checkpoint.folder]
    commit.delete(checkpoint.store, checkpoint.folder, whole)
