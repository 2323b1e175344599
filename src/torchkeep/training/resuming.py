"""Choosing the checkpoint to resume from, and falling back past damage."""

from dataclasses import dataclass, field, replace

from torchkeep.catalog.history import History
from torchkeep.catalog.listing import CheckpointInfo, Committed, Source, is_path, search, search_at
from torchkeep.checkpoint import adopting
from torchkeep.checkpoint.restoring import Prepared, Request, prepare
from torchkeep.checkpoint.sources import is_ours, locate
from torchkeep.checkpoint.stored import nothing_at
from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError, UsageError, warn
from torchkeep.foreign import progress
from torchkeep.names.patterns import listed
from torchkeep.names.report import LoadReport
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Location, Store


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
    history: History, source: Source | None, initial: PathLike | CheckpointInfo | None, request: Request
) -> Prepared | None:
    """The first good checkpoint, verified and ready to apply; `None` for a fresh start."""
    if initial is not None and not is_path(initial):
        raise UsageError(f"initial= takes a path, not {initial!r:.80}.")
    listing = history.look()
    if source is None and not listing.committed and not listing.unreadable:
        if initial is None:
            _warn_of_other_tools(history.store)
            return None
        source = initial
    elif source is None and initial is not None:
        # They describe the first start. On a restart they would throw away the run's own progress.
        request = replace(request, without=(), parts={})
    if len({found.manifest.run for found in listing.committed.values()}) > 1 and not is_path(source):
        warn(
            f"{history.store.location()} holds checkpoints of more than one run, and the run that committed last is "
            "the one that goes on. Move the others away, or pass a checkpoint's path."
        )
    if is_path(source):
        return _from_path(history, locate(source), request)
    candidates, unreadable = search(listing, source, history.rules)
    if candidates or unreadable:
        return _first_good(history, candidates, unreadable, request)
    steps = listed(sorted({found.manifest.step for found in listing.line}, reverse=True), 10)
    wanted = (
        f"at step {source}"
        if isinstance(source, int)
        else "with the metric that Best follows"
        if source == "best"
        else "to resume from"
    )
    raise NotFoundError(
        f"{history.store.location()} has no checkpoint {wanted}. "
        + (f"It has steps {steps}." if steps else "Call resume() with no source to allow a fresh start.")
    )


def _from_path(history: History, store: Store, request: Request) -> Prepared:
    if not is_ours(store):
        latest = None if store.is_file() else progress.latest_of_series(store)
        return adopting.prepare(store if latest is None else store.at(latest), request)
    candidates, unreadable = search_at(store)
    if not candidates and not unreadable:
        raise nothing_at(store)
    return _first_good(history, candidates, unreadable, request)


def _warn_of_other_tools(store: Store) -> None:
    inner = [name for name in store.names() if name in ("ckpt", "checkpoints") and not store.is_file(name)]
    for place in (store, *map(store.at, inner)):
        if names := progress.others_checkpoints(place):
            try:
                latest = progress.latest_of_series(place) or names[-1]
            except TorchkeepError:
                latest = names[-1]
            warn(
                f"{place.location()} holds another tool's checkpoints ({listed(reversed(names), 3)}) and none of "
                "torchkeep's, so this run starts afresh. "
                f"To continue from them, call resume(initial={str(place.location(latest))!r})."
            )
            return


def _first_good(
    history: History, candidates: list[Committed], unreadable: dict[int, DamagedError], request: Request
) -> Prepared:
    # Only the text of an error is kept: its traceback would hold on to all that had been read.
    damage: list[str] = []
    for found in candidates:
        try:
            prepared = prepare(found, request)
        except DamagedError as error:
            damage.append(str(error))
            history.damaged.add(found.folder)
            continue
        for fact in [*map(str, unreadable.values()), *damage]:
            warn(f"{fact} Resuming from step {found.manifest.step}; the damaged checkpoint is left in place.")
        return prepared
    facts = "\n".join([*damage, *map(str, unreadable.values())])
    raise DamagedError(
        f"{facts}\nNo good checkpoint is left to resume from. Bring one back from a copy, pass another to resume(), "
        "or use a new directory to start afresh."
    )
