"""Choosing the checkpoint to resume from, and falling back past damage."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torchkeep.catalog.history import History
from torchkeep.catalog.listing import CheckpointInfo, Source, StoredCheckpoint, is_path, run_in, search, search_at
from torchkeep.checkpoint import restore_foreign
from torchkeep.checkpoint.opening import is_ours, locate, nothing_at
from torchkeep.checkpoint.restoring import Prepared, Request, prepare
from torchkeep.checkpoint.writing import not_shared
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import DamagedError, NotFoundError, StorageError, TorchkeepError, UsageError, warn
from torchkeep.foreign import run_position
from torchkeep.manifest.manifest import read_manifest
from torchkeep.names import listed
from torchkeep.state.report import LoadReport
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Location, Store

Found = tuple[list[StoredCheckpoint], dict[int, DamagedError]]


@dataclass(frozen=True)
class Resumed:
    """Where a run goes on from. `step` and `epoch` count what is completed."""

    step: int = 0
    epoch: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    report: LoadReport = field(default_factory=LoadReport, repr=False)
    path: Location | None = None
    """`None` on a fresh start."""


def choose(
    history: History,
    source: Source | None,
    initial: PathLike | CheckpointInfo | None,
    request: Request,
    options: Mapping[str, Any] | None,
) -> Prepared | None:
    """The first good checkpoint, verified and ready to apply; `None` for a fresh start."""
    if initial is not None and not is_path(initial):
        raise UsageError(f"initial= takes a path, not {initial!r:.80}.")
    team = request.team
    is_empty = team.ask_leader("resuming", lambda: _look(history, source, initial))
    if source is None and is_empty:
        if initial is None:
            return None
        source = initial
    elif source is None and initial is not None:
        # They describe the first start. On a restart they would throw away the run's own progress.
        request = replace(request, without=(), parts={})
    if not is_path(source):
        return _first_good(history, history.places, lambda: _search(history, source), request)

    with team.together("finding a checkpoint"):
        store = locate(source, options)
    ours, inner = team.ask_leader("finding a checkpoint", lambda: _what_is_at(store))
    if not ours:
        return restore_foreign.prepare(store.at(inner) if inner else store, request)
    with team.together("finding a checkpoint"):
        store = run_in(store)
    return _first_good(history, [store], lambda: _search_at(store), request)


def _look(history: History, source: Source | None, initial: object) -> bool:
    """Whether the run has no checkpoints, sound or not."""
    history.look()
    history.look_at_mirror()
    listing = history.with_mirror
    if len({found.manifest.run for found in listing.committed.values()}) > 1 and not is_path(source):
        warn(
            f"{history.store.location()} holds checkpoints of more than one run, and the run that committed last is "
            "the one that goes on. Move the others away, or pass a checkpoint's path."
        )
    is_empty = not listing.committed and not listing.unreadable
    if is_empty and source is None and initial is None:
        with suppress(StorageError):  # the spare may be standing in for it
            _warn_of_other_tools(history.store)
    return is_empty


def _search(history: History, source: Source | None) -> Found:
    candidates, unreadable = search(history.with_mirror, source, history.rules)
    if candidates or unreadable:
        return candidates, unreadable
    steps = listed(sorted({found.manifest.step for found in history.with_mirror.line}, reverse=True), 10)
    wanted = "with the metric that Best follows" if source == "best" else "to resume from"
    wanted = f"at step {source}" if isinstance(source, int) else wanted
    raise NotFoundError(
        f"{history.store.location()} has no checkpoint {wanted}. "
        + (f"It has steps {steps}." if steps else "Call resume() with no source to allow a fresh start.")
    )


def _what_is_at(store: Store) -> tuple[bool, str | None]:
    """Whether it is torchkeep's; and if it is another tool's series, the checkpoint to take."""
    if is_ours(store):
        return True, None
    return False, None if store.is_file() else run_position.latest_of_series(store)


def _search_at(store: Store) -> Found:
    candidates, unreadable = search_at(store)
    if not candidates and not unreadable:
        raise nothing_at(store)
    return candidates, unreadable


def _warn_of_other_tools(store: Store) -> None:
    inner = [name for name in store.names() if name in ("ckpt", "checkpoints") and not store.is_file(name)]
    for place in (store, *map(store.at, inner)):
        if names := run_position.others_checkpoints(place):
            try:
                latest = run_position.latest_of_series(place) or names[-1]
            except TorchkeepError:
                latest = names[-1]
            warn(
                f"{place.location()} holds another tool's checkpoints ({listed(reversed(names), 3)}) and none of "
                "torchkeep's, so this run starts afresh. "
                f"To continue from them, call resume(initial={str(place.location(latest))!r})."
            )
            return


def _first_good(history: History, places: list[Store], search: Callable[[], Found], request: Request) -> Prepared:
    """The leader searches, since ranks may see different listings. Damage that any rank meets moves all on."""
    team = request.team

    def address(found: StoredCheckpoint) -> tuple[int, str]:
        return (places.index(found.store) if len(places) > 1 else 0), found.folder

    def list_candidates() -> tuple[list[tuple[int, str]], list[str]]:
        candidates, unreadable = search()
        return [*map(address, candidates)], [str(error) for error in unreadable.values()]

    def fetch(folder: str) -> tuple[int, str]:
        return address(history.fetch(_open(places[-1], folder, team)))

    # Only the text of an error is kept: its traceback would hold on to all that had been read.
    addresses, damage = team.ask_leader("finding a checkpoint", list_candidates)
    for place, folder in addresses:
        mirrored = places[place] is history.mirror
        try:
            if mirrored:
                place, folder = team.ask_leader("fetching a checkpoint", partial(fetch, folder))
            with team.together("opening a checkpoint"):
                found = _open(places[place], folder, team)
            prepared = prepare(found, request)
        except DamagedError as error:
            damage.append(str(error))
            history.damaged.add(str(places[place].location(folder)))
            continue
        outcome = ", taken from the mirror" if mirrored else "; the damaged checkpoint is left in place"
        for fact in damage:
            warn(f"{fact} Resuming from step {found.manifest.step}{outcome}.")
        return prepared
    raise DamagedError(
        "\n".join(damage) + "\nNo good checkpoint is left to resume from. Bring one back from a copy, "
        "pass another to resume(), or use a new directory to start afresh."
    )


def _open(store: Store, folder: str, team: Communicator) -> StoredCheckpoint:
    try:
        return StoredCheckpoint(store, folder, read_manifest(store, folder))
    except NotFoundError:
        if team.leads:
            raise DamagedError(f"{store.location(folder)} has just been deleted.") from None
        raise not_shared(store) from None
