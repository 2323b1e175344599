from typing import Annotated

import typer

from torchkeep.catalog.copying import sync
from torchkeep.cli import arguments, output

EXAMPLE = "torchkeep sync runs s3://bucket/runs"


def command(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A run, a tree of runs, or one checkpoint.")],
    destination: Annotated[str, typer.Argument(metavar="DST")],
    json: arguments.Json = False,
) -> None:
    """Copy runs, verified and restartable."""
    copies = sync(arguments.checkpoint(source), destination)
    if json:
        output.as_json({"copied": [{"path": str(copy.path), "step": copy.step} for copy in copies]})
        return
    for copy in copies:
        output.say("Copied ", copy.path)
    if not copies:
        output.say("Nothing to copy: it is all there.")
