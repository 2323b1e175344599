"""What goes on behind training once the state is copied: write → commit → prune → mirror."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import timedelta

from torchkeep.catalog.history import History
from torchkeep.catalog.metrics_log import MetricsLog
from torchkeep.catalog.mirror import Mirror
from torchkeep.checkpoint.writing import RankContents
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import RivalError, StorageError, TorchkeepError, warn
from torchkeep.manifest.manifest import Manifest
from torchkeep.storage.store import Store
from torchkeep.training.background import Background

log = logging.getLogger("torchkeep")


@dataclass
class Timing:
    """One save. Times are seconds from the call."""

    step: int
    blocked: float | None = None
    """Until training went on."""
    durable: float | None = None
    """`None` while the write is in flight, or if it failed."""
    size: int | None = None
    """In bytes."""


class Persister:
    """Every rank writes its data. The leader alone does the rest, and tells the others how it went."""

    def __init__(self, history: History, background: Background, timeout: timedelta) -> None:
        self._history, self._background = history, background
        self.log = MetricsLog(history.store)
        self.mirror = None
        if history.mirror is not None:
            limit = timeout.total_seconds()
            self.mirror = Mirror(history.mirror.impatient(), history.rules, history.damaged, background.warn, limit)
        self._was_finite = True

    def warn_if_unwritable(self, *, local: bool) -> None:
        for store in self._history.stores:
            try:
                if (store.local_path is not None) == local:
                    store.probe()
            except StorageError as error:
                warn(f"{error} Saving to {store.location()} will fail until that is mended.")

    def persist(
        self, team: Communicator, contents: RankContents, manifest: Manifest, started: float, timing: Timing
    ) -> None:
        directory, *spares = self._history.stores
        try:
            self._persist_in(directory, team, contents, manifest, started, timing)
        except StorageError as error:
            # Once it is committed, a failure to prune is no reason to write it again.
            is_saved = self._history.parent is not None and self._history.parent.descends_from(manifest)
            if not spares or is_saved or isinstance(error, RivalError) or self._background.abandoned:
                raise
            try:
                # The first attempt may have left a manifest that is not durable, and this one must replace it.
                self._persist_in(spares[0], team, contents, replace(manifest, revision=1), started, timing)
            except StorageError as second:
                raise StorageError(f"{error} The spare failed too. {second}") from second
            self._background.warn(f"{error} Step {manifest.step} went to the spare, {spares[0].location()}.")

    def update_mirror(self) -> None:
        if self.mirror is not None:
            self.mirror.follow(self._history.listing.line, self._history.store)

    def finish(self, leaving_by: BaseException | None, *, has_reports: bool) -> None:
        """A failure is logged, and not raised, if it would hide an error that is on its way out."""
        failure = None
        try:
            try:
                self._background.finish(interrupted=isinstance(leaving_by, KeyboardInterrupt))
            except TorchkeepError as error:
                failure = error
            if has_reports and self.log.flush():
                self.update_mirror()
            if self.mirror is not None:
                self.mirror.finish()
            self._background.raise_failure()
        except StorageError as error:
            if failure or leaving_by:
                log.error("%s", error)
            failure = failure or error
        finally:
            if self.mirror is not None:
                self.mirror.stop()
        if failure and leaving_by is None:
            raise failure

    def _persist_in(
        self,
        store: Store,
        team: Communicator,
        contents: RankContents,
        manifest: Manifest,
        started: float,
        timing: Timing,
    ) -> None:
        history = self._history
        with ExitStack() as stack:
            folder = team.ask_leader(
                "starting a write", lambda: stack.enter_context(history.adding(store, manifest.step))
            )
            manifest = contents.write(store, folder, manifest)
            timing.size = team.ask_leader("committing", lambda: self._commit(store, folder, manifest))
            timing.durable = time.perf_counter() - started
            if team.leads:
                log.info(
                    "Saved %s (%.1f MB, blocked %.3f s, durable after %.3f s)",
                    *(store.location(folder), manifest.size / 1e6, timing.blocked or timing.durable, timing.durable),
                )
            history.parent = manifest
            team.ask_leader("pruning", lambda: self._tidy(store, folder, manifest))

    def _commit(self, store: Store, folder: str, manifest: Manifest) -> int:
        if self._background.abandoned:  # the live tensors may have changed since
            raise StorageError("It was abandoned.")
        self._history.commit(store, folder, manifest)
        return manifest.size

    def _tidy(self, store: Store, folder: str, manifest: Manifest) -> None:
        self.log.flush()
        try:
            self._history.prune(store)
        finally:
            self.update_mirror()
        if self._was_finite and not manifest.finite:
            self._background.warn(
                f"{store.location(folder)} has parameters that are NaN or infinite. The last finite "
                "checkpoint, if there is one, stays whatever the rules say: go back to it with resume(step)."
            )
        self._was_finite = manifest.finite
