"""Carrying out what retention decides."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchkeep.catalog import commit
from torchkeep.catalog.copying import copy_checkpoint
from torchkeep.catalog.listing import Committed, Listing
from torchkeep.catalog.retention import Reason, Rule, entries_to_keep, reasons_to_keep
from torchkeep.errors import DamagedError, StorageError

log = logging.getLogger("torchkeep")


class Verdict(NamedTuple):
    found: Committed
    reasons: list[Reason]
    entries: set[str]
    """Those that stay."""

    @property
    def changes(self) -> bool:
        return self.entries != self.found.manifest.entries.keys()


def judge(line: Sequence[Committed], rules: Sequence[Rule] | None) -> list[Verdict]:
    """Of two checkpoints at one step, the later replaces the earlier."""
    latest = {found.manifest.step: found for found in line}
    by_step = reasons_to_keep(rules, [found.manifest for found in latest.values()])
    reasons = {latest[step]: why for step, why in by_step.items()}
    return [Verdict(c, reasons.get(c, []), entries_to_keep(reasons.get(c, []), c.manifest)) for c in line]


def judge_sound(line: Sequence[Committed], rules: Sequence[Rule] | None) -> list[Verdict]:
    """A damaged checkpoint must not take a good one's place, so it is neither counted nor deleted."""
    verdicts = judge(line, rules)
    if not any(verdict.changes for verdict in verdicts):
        return verdicts
    return judge([found for found in line if found.has_its_files()], rules)


def prune(listing: Listing, rules: Sequence[Rule] | None, damaged: set[str]) -> None:
    """Delete or thin what the rules do not want whole, and keep `listing.committed` up to date."""
    verdicts = judge_sound([found for found in listing.line if found.folder not in damaged], rules)
    # Deleting comes first, since thinning needs room.
    for found, _, entries in sorted((v for v in verdicts if v.changes), key=lambda verdict: bool(verdict.entries)):
        if found.store.is_link(found.folder):  # it belongs to the directory that the link leads to
            continue
        try:
            if entries:
                thin = thin_out(found, entries)
                listing.committed[thin.folder] = thin
        except (DamagedError, StorageError) as error:
            damaged.update([found.folder] if isinstance(error, DamagedError) else [])
            log.warning("%s Step %d stays whole.", error, found.manifest.step)
            continue
        commit.delete(found.store, found.folder, found.manifest)
        del listing.committed[found.folder]


def thin_out(found: Committed, names: Collection[str]) -> Committed:
    """Commit a copy with only these entries."""
    whole = found.manifest
    entries = {name: entry for name, entry in whole.entries.items() if name in names}
    manifest = replace(whole, entries=entries, revision=whole.revision + 1, complete=False)
    return copy_checkpoint(found, found.store, commit.new_folder_name(whole.step, set(found.store.names())), manifest)
