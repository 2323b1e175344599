"""The arguments and options that several verbs take, and how to parse them."""

import re
from typing import Annotated

import typer

from torchkeep.catalog.listing import CheckpointInfo, find
from torchkeep.errors import NotFoundError
from torchkeep.storage.locate import store_at

CHECKPOINT_HELP = "A file, folder or URL; a run, for its newest; or RUN@last, RUN@best, RUN@STEP."

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_CHECKPOINT_OF_A_RUN = re.compile(r"(?P<run>.+)[@:](?P<which>last|best|\d{1,18})", re.DOTALL)


def parse_checkpoint(argument: str) -> str | CheckpointInfo:
    """Look up RUN@last, RUN@best or RUN@STEP. A URL, and a path that exists, are returned as they are."""
    match = _CHECKPOINT_OF_A_RUN.fullmatch(argument)
    if match is None or argument.startswith(("hf://", "http://", "https://")) or _exists(argument):
        return argument
    run, which = match["run"], match["which"]
    info = find(run, int(which) if which.isdecimal() else which)
    if info is None:
        location = store_at(run).location()
        raise NotFoundError(f"{location} has no checkpoint for @{which}. `torchkeep ls` shows those that it has.")
    return info


def _exists(path: str) -> bool:
    store = store_at(path)
    return store.is_file() or bool(store.names())
