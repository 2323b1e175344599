from typing import Annotated

import typer

from torchkeep.cli import arguments, output
from torchkeep.cli import weight_options as options

EXAMPLE = "torchkeep convert runs/a@best model.safetensors --part ema --dtype bfloat16"


def command(
    source: Annotated[str, typer.Argument(metavar="SRC", help=arguments.CHECKPOINT_HELP)],
    destination: Annotated[str, typer.Argument(metavar="DST", help=options.DESTINATION_HELP)],
    part: options.Part = None,
    rename: options.Rename = None,
    only: options.Only = None,
    skip: options.Skip = None,
    dtype: options.Dtype = None,
    to: options.To = None,
    config: options.Config = None,
    shard_size: options.ShardSize = None,
    force: arguments.Force = False,
    json: arguments.Json = False,
) -> None:
    """Write a checkpoint in another format."""
    from torchkeep.tools.converting import convert

    path = convert(
        arguments.checkpoint(source),
        destination,
        part=part,
        rename=options.renames(rename),
        only=only or None,
        skip=skip or None,
        dtype=dtype,
        to=to,
        config=config,
        shard_size=shard_size,
        force=force,
    )
    if json:
        output.as_json({"path": str(path)})
    else:
        output.say("Wrote ", "the folder " if path.is_dir() else "", path)
