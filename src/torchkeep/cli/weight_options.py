"""The options that `convert` and `average` share."""

from typing import Annotated

import typer

from torchkeep.errors import UsageError

DESTINATION_HELP = "A .safetensors or .pt file, or a folder: see --to."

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


def renames(typed: list[str] | None) -> dict[str, str] | None:
    for pair in typed or ():
        if "=" not in pair:
            raise UsageError(f"--rename takes OLD=NEW, as in encoder=backbone, not {pair!r}.")
    return {old: new for old, _, new in (pair.partition("=") for pair in typed)} if typed else None
