"""What goes on behind training once the state is copied: write → commit → prune."""

import logging
import time
from contextlib import ExitStack

from torchkeep.catalog.history import History
from torchkeep.catalog.metrics_log import MetricsLog
from torchkeep.checkpoint.writing import Contents
from torchkeep.distributed.team import Team
from torchkeep.errors import StorageError
from torchkeep.manifest.manifest import Manifest
from torchkeep.training.background import Background

log = logging.getLogger("torchkeep")


class Persister:
    """Every rank writes its data. The leader alone does the rest, and tells the others how it went."""

    def __init__(self, history: History, background: Background) -> None:
        self._history, self._background = history, background
        self.log = MetricsLog(history.store)
        self._was_finite = True

    def persist(
        self, team: Team, contents: Contents, manifest: Manifest, started: float, blocked: float | None
    ) -> None:
        history = self._history
        with ExitStack() as adding:
            folder = team.ask_leader("starting a write", lambda: adding.enter_context(history.adding(manifest.step)))
            manifest = contents.write(history.store, folder, manifest)
            team.ask_leader("committing", lambda: self._commit(folder, manifest, started, blocked))
            history.parent = manifest
            team.ask_leader("pruning", lambda: self._tidy(folder, manifest))

    def _commit(self, folder: str, manifest: Manifest, started: float, blocked: float | None) -> None:
        if self._background.abandoned:  # the live tensors may have changed since
            raise StorageError("It was abandoned.")
        found = self._history.commit(folder, manifest)
        durable = time.perf_counter() - started
        log.info(
            "Saved %s (%.1f MB, blocked %.3f s, durable after %.3f s)",
            *(found.path, sum(manifest.files.values()) / 1e6, blocked or durable, durable),
        )

    def _tidy(self, folder: str, manifest: Manifest) -> None:
        self.log.flush()
        self._history.prune()
        if self._was_finite and not manifest.finite:
            self._background.warn(
                f"{self._history.store.location(folder)} has parameters that are NaN or infinite. The last finite "
                "checkpoint, if there is one, stays whatever the rules say: go back to it with resume(step)."
            )
        self._was_finite = manifest.finite
