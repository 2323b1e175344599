from typing import Annotated

import typer

from torchkeep.catalog.retention import Best
from torchkeep.cli import arguments, output
from torchkeep.cli import weight_options as options
from torchkeep.errors import UsageError

EXAMPLE = "torchkeep average runs/a --last 5 -o mean.safetensors"


def command(
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC...", help="Checkpoints, or a run with --last or --best.")
    ],
    destination: Annotated[str, typer.Option("--output", "-o", metavar="DST", help=options.DESTINATION_HELP)],
    last: Annotated[int | None, typer.Option(metavar="K", help="Take the run's newest K.")] = None,
    best: Annotated[int | None, typer.Option(metavar="K", help="Take the run's best K.")] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="For --best. [default: the run's rule]")] = None,
    mode: Annotated[str | None, typer.Option(metavar="min|max", help="Which end of --metric is best.")] = None,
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
    """Write the mean of checkpoints' weights."""
    from torchkeep.tools.averaging import average, choose

    if (metric or mode) and not (metric and mode and best is not None):
        raise UsageError("These go together, as in --best 3 --metric val_loss --mode min.")
    rule = Best(metric, mode=mode, k=best) if metric and mode else best
    chosen = choose([arguments.checkpoint(source) for source in sources], last, rule, None)
    # `average` wants two sources, and a lone one, from --last 1, is the mean of itself and itself.
    path = average(
        chosen * 2 if len(chosen) == 1 else chosen,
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
    names = [str(getattr(source, "path", source)) for source in chosen]
    if json:
        output.as_json({"path": str(path), "sources": names})
        return
    output.say("Wrote ", path, ", the mean of")
    for name in names:
        output.say("  ", name)
