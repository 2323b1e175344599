"""Which checkpoint the next one descends from, and which of several lines is the run.

Each manifest says what its writer knew of: its ancestors, and the commits that it left behind. A checkpoint that no
other knows of is a *tip*. Usually there is one. There are more when jobs went on without seeing each other's work, on
disks of their own or at the same moment, and then `rank_tips` says which is the head.
"""

import secrets
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import Any

from torchkeep.catalog import retention
from torchkeep.manifest.manifest import Manifest


class Lineage:
    """One writer's unbroken series of commits. Each resume starts a new one; with no arguments, it is a new run's.

    Args:
        run: The id of the run to add to.
        known: For each of the run's writers, the last of its commits that has been seen or heard of.
        resumed_from: What the state was loaded from. A checkpoint of another run is no parent.
        is_rewind: Whether the script chose to leave the other commits behind.
        rewind_record: The record of a rewind after which nothing has been saved yet.
    """

    def __init__(
        self,
        run: str | None = None,
        known: dict[str, int] | None = None,
        resumed_from: Manifest | None = None,
        *,
        is_rewind: bool = False,
        rewind_record: Manifest | None = None,
    ) -> None:
        self._run = secrets.token_hex(8) if run is None else run
        self._writer = secrets.token_hex(8)
        self._parent = None
        known, ancestors, rewound = dict(known or {}), {}, set()
        if resumed_from is not None and resumed_from.run == self._run:
            self._parent = resumed_from
            ancestors, rewound = resumed_from.lineage, set(resumed_from.rewound)
            _add_known(known, resumed_from)  # it may have come from a copy that is further than the run's own places
            if rewind_record is not None and rewind_record.descends_from(resumed_from):
                ancestors = {**ancestors, rewind_record.writer: rewind_record.sequence}
                rewound.update(rewind_record.rewound)
        self._ancestors = ancestors
        self._sequence = max(known.values(), default=0)
        self._left_behind = {writer: last for writer, last in known.items() if last > ancestors.get(writer, -1)}
        if is_rewind:
            rewound.update(self._left_behind)
        self._rewound = tuple(sorted(rewound))

    @property
    def parent(self) -> Manifest | None:
        """The checkpoint that the next one descends from."""
        return self._parent

    def next_manifest(self, rules: Sequence[retention.Rule] | None = None, **fields: Any) -> Manifest:
        """The manifest of the next checkpoint, as yet without entries. `fields` are those of `Manifest`."""
        self._sequence += 1
        return Manifest(
            run=self._run,
            writer=self._writer,
            sequence=self._sequence,
            lineage={**self._ancestors, self._writer: self._sequence},
            left_behind=self._left_behind,
            rewound=self._rewound,
            created=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
            keep=retention.to_json(rules),
            **fields,
        )

    def note_committed(self, manifest: Manifest) -> None:
        """Make a checkpoint the parent. One whose save failed never becomes that."""
        self._parent = manifest


def known_commits(manifests: Iterable[Manifest]) -> dict[str, int]:
    """For each writer, the last commit that any of these manifests is or knows of."""
    known: dict[str, int] = {}
    last_of_writer = {manifest.writer: manifest for manifest in sorted(manifests, key=lambda each: each.sequence)}
    for manifest in last_of_writer.values():
        _add_known(known, manifest)
    return known


def knows_of(manifest: Manifest, other: Manifest) -> bool:
    """Whether the writer of `manifest` descends from `other`, or saw it and left it behind."""
    if manifest.descends_from(other):
        return True
    if manifest.run != other.run:
        return False
    if manifest.left_behind is None:  # the first release did not record it, and went by the sequence alone
        is_earlier = (other.sequence, other.created) < (manifest.sequence, manifest.created)
        return is_earlier and (other.left_behind is None or other.created < manifest.created)
    return other.sequence <= manifest.left_behind.get(other.writer, -1)


def rank_tips(manifests: Iterable[Manifest]) -> list[Manifest]:
    """The tips among one run's manifests, the head first.

    A rewind comes before a line that goes on from what it abandoned. Otherwise the one that is trained furthest does.
    """
    tips: list[Manifest] = []
    # A writer numbers its commits above all that it knows of, so only those already passed can know of the next.
    for manifest in sorted(manifests, key=lambda each: (each.sequence, each.created), reverse=True):
        if not any(knows_of(tip, manifest) for tip in tips):
            tips.append(manifest)

    def precedence(tip: Manifest) -> tuple[bool, int, str, str]:
        return not any(overrules(other, tip) for other in tips), tip.step, tip.created, tip.writer

    return sorted(tips, key=precedence, reverse=True)


def overrules(manifest: Manifest, other: Manifest) -> bool:
    """Whether `manifest` was rewound past commits that `other` goes on from, and not the reverse as well."""
    return _was_rewound_past(manifest, other) and not _was_rewound_past(other, manifest)


def _was_rewound_past(manifest: Manifest, other: Manifest) -> bool:
    return any(other.lineage.get(writer, -1) > manifest.lineage.get(writer, -1) for writer in manifest.rewound)


def _add_known(known: dict[str, int], manifest: Manifest) -> None:
    for writer, last in [*manifest.lineage.items(), *(manifest.left_behind or {}).items()]:
        known[writer] = max(last, known.get(writer, -1))
