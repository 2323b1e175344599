"""What a job that is saving does about reports, apart from ranking by them."""

import logging
from collections.abc import Sequence

from torchkeep.catalog import retention
from torchkeep.catalog.listing import Listing
from torchkeep.catalog.pruning import Decision
from torchkeep.catalog.reports import add_report
from torchkeep.manifest.manifest import Manifest
from torchkeep.names import listed
from torchkeep.storage.store import Store

log = logging.getLogger("torchkeep")


def carry_over(store: Store, manifest: Manifest, listing: Listing) -> None:
    """A save that replaces a checkpoint with the same tensors keeps its reports, as it keeps its other metrics."""
    if not listing.reports.files:
        return
    replaced = [each.manifest for each in listing.line_to(manifest) if each.manifest.step == manifest.step]
    if not replaced or _tensor_hashes(replaced[-1]) != _tensor_hashes(manifest):
        return
    given_anew = {name for name, value in manifest.metrics.items() if replaced[-1].metrics.get(name) != value}
    reported = listing.reports.metrics_for(replaced[-1])
    kept = {name: value for name, value in reported.items() if name not in given_anew}
    if kept:
        add_report(store, manifest, kept, listing.reports)


def _tensor_hashes(manifest: Manifest) -> dict[str, str]:
    """For each entry that has tensors, the hash that covers them. The generators play no part in a score."""
    return {name: entry.hash for name, entry in manifest.entries.items() if entry.has_tensors and name != "rng"}


class ScoreNotices:
    """Says, once each, what is amiss with the scores. It only logs, since a warning can be made an error."""

    def __init__(self, rules: Sequence[retention.Rule] | None) -> None:
        self._rules = retention.best_rules(rules)
        self._has_met_unscored = self._has_met_unreadable = False

    def note_pruning(self, decisions: Sequence[Decision], listing: Listing) -> None:
        if self._rules and not self._has_met_unreadable:
            problems = listing.unread_reports([decision.checkpoint for decision in decisions])
            if problems:
                self._has_met_unreadable = True
                log.warning("%s A checkpoint is not pruned while a report on it cannot be read.", problems[0])
        if not self._has_met_unscored:
            self._note_unscored(decisions, listing)

    def _note_unscored(self, decisions: Sequence[Decision], listing: Listing) -> None:
        awaited = [rule.metric for rule in self._rules if rule.pending]
        if not awaited:
            return
        steps_kept = {decision.checkpoint.manifest.step for decision in decisions if decision.action != "delete"}
        for decision in decisions:
            manifest = listing.reports.added_to(decision.checkpoint.manifest)
            lacking = [metric for metric in awaited if metric not in manifest.metrics]
            if lacking and manifest.step not in steps_kept:
                self._has_met_unscored = True
                log.warning(
                    "%s is pruned before it has a score for %s (it has %s). If that is not meant, check the spelling, "
                    "raise pending= or evaluate faster.",
                    decision.checkpoint.path,
                    listed(map(repr, lacking)),
                    listed(map(repr, manifest.metrics)) or "no metrics",
                )
                return
