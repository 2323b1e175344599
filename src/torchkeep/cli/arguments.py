"""What several verbs take."""

import re
from typing import Annotated

import typer

from torchkeep.catalog.listing import CheckpointInfo, find
from torchkeep.errors import NotFoundError
from torchkeep.storage.locate import store_at

CHECKPOINT_HELP = "A file, folder or URL; a run, for its newest; or RUN@last, RUN@best, RUN@STEP."

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the destination if it exists.")]


def checkpoint(typed: str) -> str | CheckpointInfo:
    """What `read` and its like take, from what was typed. A path that exists is taken as it is."""
    found = re.fullmatch(r"(.+)[@:](last|best|\d{1,18})", typed, re.DOTALL)
    if found is None or typed.startswith(("hf://", "http://", "https://")) or _exists(typed):
        return typed
    run, which = found[1], found[2]
    info = find(run, int(which) if which.isdecimal() else which)
    if info is None:
        place = store_at(run).location()
        raise NotFoundError(f"{place} has no checkpoint for @{which}. `torchkeep ls` shows those that it has.")
    return info


def _exists(path: str) -> bool:
    store = store_at(path)
    return store.is_file() or bool(store.names())
