"""A run as `ls` and `prune` see it."""

from collections.abc import Iterable

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import Listing, scan
from torchkeep.catalog.retention import Best, Every, Last, Reason
from torchkeep.errors import NotFoundError
from torchkeep.storage.locate import store_at
from torchkeep.storage.store import Store


def open_run(path: str) -> tuple[Store, Listing]:
    store = store_at(path)
    if store.is_file():
        raise NotFoundError(f"{store.location()} is a file, not a run. `torchkeep inspect` shows what it holds.")
    store = identify(store).store
    listing = scan(store)
    if not (listing.has_checkpoints or listing.leftovers):
        advice = "`torchkeep inspect` shows one checkpoint, and `torchkeep import` takes another tool's."
        raise NotFoundError(f"There is no run at {store.location()}. {advice if store.names() else 'Check the path.'}")
    return store, listing


def in_words(reasons: Iterable[Reason]) -> list[str]:
    return [_in_words(reason) for reason in reasons]


def _in_words(reason: Reason) -> str:
    match reason:
        case Last(n):
            return f"last {n}"
        case Best(metric):
            return f"{'record' if reason.k is None else 'best' if reason.k == 1 else f'best {reason.k}'} {metric}"
        case Every(steps):
            return f"every {steps}"
    return reason
