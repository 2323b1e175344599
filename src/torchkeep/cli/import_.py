from dataclasses import asdict
from typing import Annotated

import typer

from torchkeep.cli import arguments, output

EXAMPLE = "torchkeep import lightning_logs/version_0 runs/a"


def command(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="Another tool's folder of checkpoints.")],
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run to make.")],
    force: arguments.Force = False,
    json: arguments.Json = False,
) -> None:
    """Turn another tool's checkpoints into a run. The originals stay."""
    from torchkeep.tools.importing import import_run

    originals = import_run(directory, run, force=force)
    taken = [original for original in originals if not original.skipped]
    skipped = [original for original in originals if original.skipped]
    if json:
        reasons = [{"name": original.name, "reason": original.skipped} for original in skipped]
        output.as_json({"run": run, "imported": [*map(asdict, taken)], "skipped": reasons})
    else:
        rows = [
            (o.step, o.name, ", ".join(o.entries), "  ".join(f"{key} {value:.5g}" for key, value in o.metrics.items()))
            for o in taken
        ]
        output.table(("step>", "from", "entries", "metrics"), rows)
        if taken[0].counts_epochs:
            output.say("The files have no steps, so each step is the number of epochs completed.")
        if left_out := sorted({key for original in taken for key in original.left_out}):
            output.say("Only in the originals: ", ", ".join(left_out))
        for original in skipped:
            output.say("Skipped ", original.name, ": ", original.skipped)
    if any(original.unreadable for original in skipped):
        raise typer.Exit(output.FOUND)
