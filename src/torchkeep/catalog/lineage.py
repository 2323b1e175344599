"""Which checkpoint the next one descends from."""

import secrets
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from torchkeep.catalog import retention
from torchkeep.manifest.manifest import Manifest


class Lineage:
    """One writer's unbroken series of commits. Each resume starts a new one; with no arguments, it is a new run's.

    Args:
        run: The id of the run to add to.
        last_sequence: A number that no commit of the run exceeds.
        resumed_from: What the state was loaded from. A checkpoint of another run is no parent.
    """

    def __init__(self, run: str | None = None, last_sequence: int = 0, resumed_from: Manifest | None = None) -> None:
        self._run = secrets.token_hex(8) if run is None else run
        self._writer = secrets.token_hex(8)
        self._sequence = last_sequence
        self._parent = None
        if resumed_from is not None and resumed_from.run == self._run:
            self._parent = resumed_from

    @property
    def parent(self) -> Manifest | None:
        """The checkpoint that the next one descends from."""
        return self._parent

    def next_manifest(self, rules: Sequence[retention.Rule] | None = None, **fields: Any) -> Manifest:
        """The manifest of the next checkpoint, as yet without entries. `fields` are those of `Manifest`."""
        self._sequence += 1
        ancestors = self._parent.lineage if self._parent else {}
        return Manifest(
            run=self._run,
            writer=self._writer,
            sequence=self._sequence,
            lineage={**ancestors, self._writer: self._sequence},
            created=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
            keep=retention.to_json(rules),
            **fields,
        )

    def note_committed(self, manifest: Manifest) -> None:
        """Make a checkpoint the parent. One whose save failed never becomes that."""
        self._parent = manifest
