"""The arguments and options that several verbs take, and how to parse them."""

import re
from typing import Annotated

import typer

from torchkeep.catalog.listing import CheckpointInfo, find
from torchkeep.errors import NotFoundError, UsageError
from torchkeep.storage.locate import store_at

CHECKPOINT_HELP = "A file, folder or URL; a run, for its newest; or RUN@last, RUN@best, RUN@STEP."
DESTINATION_HELP = "A .safetensors or .pt file, or a folder: see --to."

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the destination if it exists.")]

# The options that `convert` and `average` share.
Part = Annotated[str | None, typer.Option(metavar="ENTRY", help="The entry to take, such as ema. [default: the model]")]
Rename = Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Change a prefix. Repeatable.")]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A prefix or glob to keep. Repeatable.")]
Skip = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A prefix or glob to leave out. Repeatable.")]
Dtype = Annotated[str | None, typer.Option(metavar="TYPE", help="Cast floats, as to bfloat16.")]
To = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help="safetensors, pt, hf or torchkeep. [default: by suffix, or torchkeep]"),
]
Config = Annotated[str | None, typer.Option(metavar="PATH", help="The config.json or adapter_config.json to use.")]
ShardSize = Annotated[str | None, typer.Option(metavar="SIZE", help="For a Hugging Face folder. [default: 5GB]")]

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


def parse_renames(pairs: list[str] | None) -> dict[str, str] | None:
    """Turn the OLD=NEW values of --rename into a mapping."""
    if not pairs:
        return None
    renames = {}
    for pair in pairs:
        if "=" not in pair:
            raise UsageError(f"--rename takes OLD=NEW, as in encoder=backbone, not {pair!r}.")
        old, new = pair.split("=", 1)
        renames[old] = new
    return renames


def _exists(path: str) -> bool:
    store = store_at(path)
    return store.is_file() or bool(store.names())
