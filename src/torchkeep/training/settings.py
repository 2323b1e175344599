"""The arguments of a `Checkpointer`, checked, in the form that a `Session` takes them."""

import os
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, Protocol

from torchkeep.catalog.identify import run_at
from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.retention import Rule, as_rules, whole_number
from torchkeep.distributed.communicator import TIMEOUT, Communicator
from torchkeep.errors import StorageError, UsageError
from torchkeep.state.unsaved import LossWarning
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store
from torchkeep.training.provenance import as_plain
from torchkeep.training.signals import DEFAULT_SIGNALS, Signals, checked_signals

OBSERVER_VARIABLE = "_TORCHKEEP_OBSERVER"
"""Names a function, as "module:name", that takes `Settings` and returns those to use. `torchkeep check` sets it."""


class Observer(Protocol):
    """Watches a session on behalf of the program that started the script."""

    def opened(self, state: Mapping[str, Any]) -> None: ...

    def wants_save(self, step: int, epoch: int | None, communicator: Communicator) -> bool:
        """Asked on every rank by a `maybe_save` that has no other reason to save. All must give the same answer."""

    def saved(self, step: int, epoch: int | None, unsaved: Sequence[LossWarning], communicator: Communicator) -> None:
        """Called on every rank once the step is durable. `unsaved` has the warnings so far of state that it lacks."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    directory: Store
    spare: Store | None
    mirror: Store | None
    mirror_every: int | timedelta | None
    replicas: int | None
    storage_options: Mapping[str, Any] | None
    rules: tuple[Rule, ...] | None
    every: int | timedelta | None
    background: bool
    overlap: bool
    config: dict[Any, Any] | None
    collective: bool
    group: Any
    timeout: timedelta
    signals: dict[int, str]
    observer: Observer | None = None

    def locations(self) -> RunLocations:
        """The run's places, not listed yet. A `Run`'s workspace stands for the run in it, as it does for `find`."""
        directory = self.directory
        if directory.local_path is not None:
            with suppress(StorageError):  # a resume will say so, or use the spare
                directory = run_at(directory)
        return RunLocations(directory, self.rules, self.spare, self.mirror)


def checked_settings(
    directory: PathLike,
    *,
    keep: Rule | Iterable[Rule] | None = None,
    every: int | timedelta | None = None,
    background: bool = True,
    overlap: bool = False,
    spare: PathLike | None = None,
    mirror: PathLike | None = None,
    mirror_every: int | timedelta | None = None,
    replicas: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    config: object = None,
    collective: bool = True,
    group: Any = None,
    timeout: timedelta | float = TIMEOUT,
    signals: Signals = DEFAULT_SIGNALS,
) -> Settings:
    """Check the arguments that `Checkpointer` documents. No storage is touched."""
    if overlap and not background:
        raise UsageError("overlap=True is about the copy that background=False does without. Leave one of them out.")
    settings = Settings(
        directory=store_at(directory, storage_options),
        spare=None if spare is None else store_at(spare, storage_options),
        mirror=None if mirror is None else store_at(mirror, storage_options),
        mirror_every=checked_every(mirror_every, "mirror_every="),
        replicas=None if replicas is None else whole_number("replicas=", replicas, least=0),
        storage_options=storage_options,
        rules=as_rules(keep),
        every=checked_every(every),
        background=background,
        overlap=overlap,
        config=as_plain(config),
        collective=collective,
        group=group,
        timeout=_checked_timeout(timeout),
        signals=checked_signals(signals),
    )
    _refuse_places_that_clash(settings)
    if os.environ.get(OBSERVER_VARIABLE):
        return pkgutil.resolve_name(os.environ[OBSERVER_VARIABLE])(settings)
    return settings


def _refuse_places_that_clash(settings: Settings) -> None:
    if settings.mirror_every is not None and settings.mirror is None:
        raise UsageError("mirror_every= spaces out the uploads to a mirror. Give mirror= too, or leave it out.")
    if settings.replicas is None:
        return
    if settings.directory.local_path is None:
        raise UsageError(
            f"replicas= is for a directory on each machine's own disk, and {settings.directory.location()} is a URL. "
            "Give a local directory, and that URL as mirror=."
        )
    if settings.spare is not None:
        raise UsageError("A run with replicas= cannot have a spare. Leave spare= out, or give that place as mirror=.")


def checked_every(every: object, name: str = "every=") -> int | timedelta | None:
    if every is None or (isinstance(every, timedelta) and every > timedelta(0)):
        return every
    if isinstance(every, Integral) and not isinstance(every, bool) and int(every) > 0:
        return int(every)
    raise UsageError(
        f"{name} is a whole number of steps or a timedelta, above zero, as in timedelta(minutes=10); not {every!r:.40}."
    )


def _checked_timeout(timeout: object) -> timedelta:
    if isinstance(timeout, timedelta) and timeout > timedelta(0):
        return timeout
    if isinstance(timeout, Real) and not isinstance(timeout, bool) and 0 < float(timeout) < 1e9:
        return timedelta(seconds=float(timeout))
    raise UsageError(f"timeout= is a timedelta or a number of seconds, above zero; not {timeout!r:.40}.")
