import warnings
from dataclasses import asdict
from typing import Annotated

import typer

from torchkeep.cli import arguments, output
from torchkeep.errors import NotFoundError, TorchkeepWarning
from torchkeep.tools.verifying import Damage, Verdict, verify

EXAMPLE = "torchkeep verify runs/a"


def command(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A file, folder or URL; a run, for all it holds; or RUN@STEP.")
    ],
    json: arguments.Json = False,
) -> None:
    """Check every byte, and name each damaged tensor."""
    verdicts = _verdicts(path)
    damaged = sum(bool(verdict.damage) for verdict in verdicts)
    if json:
        listed = [{**asdict(one), "damage": [damage._asdict() for damage in one.damage]} for one in verdicts]
        output.as_json({"damaged": damaged, "checkpoints": listed})
    else:
        for verdict in verdicts:
            _show(verdict)
        if len(verdicts) > 1:
            output.say(f"{damaged or 'None'} of {len(verdicts)} checkpoints damaged.")
    if damaged:
        raise typer.Exit(output.FOUND)


def _verdicts(path: str) -> list[Verdict]:
    # The search for RUN@last and its like passes over damage with a warning, which here is a finding.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TorchkeepWarning)
        try:
            source = arguments.checkpoint(path)
        except NotFoundError:
            if not any(one.category is TorchkeepWarning for one in caught):
                raise
            source = None
    skipped = [Verdict(path, damage=[Damage(str(one.message))]) for one in caught if one.category is TorchkeepWarning]
    return skipped + ([] if source is None else verify(source))


def _show(verdict: Verdict) -> None:
    if verdict.damage:
        output.say(output.text("damaged   ", "bold red"), verdict.path)
        for damage in verdict.damage:
            output.say("  ", damage.message)
    elif verdict.checksums:
        output.say(
            output.text("sound     ", "green"), verdict.path, output.text(f"  {output.size(verdict.size)}", "dim")
        )
    else:
        output.say(output.text("readable  ", "yellow"), verdict.path)
        output.say(f"  It has tensors with no checksums ({verdict.format}), so a changed value would go unnoticed.")
