from dataclasses import asdict
from typing import Annotated

import typer

from torchkeep.cli import arguments, output

EXAMPLE = "torchkeep check -- python train.py --out {dir}"

_SHOWN = 3
_VERDICTS = {
    "exact": ("Exact", "the resumed run equals the unbroken one"),
    "lost state": ("Lost state", "two resumed runs agree with each other, and differ from the unbroken one"),
    "not deterministic": ("Not deterministic", "two runs resumed from the same checkpoint differ from each other"),
}


def command(
    words: Annotated[
        list[str], typer.Argument(metavar="-- CMD...", help="The training command, with {dir} for its run's directory.")
    ],
    saves: Annotated[int, typer.Option(min=2, help="Stop the unbroken run after this many checkpoints.")] = 3,
    json: arguments.Json = False,
) -> None:
    """Test that a training script resumes exactly.

    It runs the command in a scratch directory for a few checkpoints, runs it again from a copy of the first, and
    compares those that follow. The script's spare and mirror are not written to.
    """
    from torchkeep.check.procedure import check

    result = check(words, saves)
    if json:
        output.as_json(asdict(result))
    else:
        verdict, meaning = _VERDICTS[result.verdict]
        output.say(output.text(verdict, "bold green" if result.verdict == "exact" else "bold red"), f": {meaning}.")
        for run in result.runs:
            name = "" if run.run == "." else f"{run.run}: "
            steps = f"step{'s' * (len(run.compared) > 1)} {', '.join(map(str, run.compared))}"
            output.say(f"{name}Resumed from step {run.resumed_from}, and compared at {steps}.")
            for entry in dict.fromkeys(each.entry for each in run.differences):
                found = [each for each in run.differences if each.entry == entry]
                output.say("  ", output.text(entry, "bold"), f" differs at step {run.compared[-1]}:")
                for each in found[:_SHOWN]:
                    output.say(f"    {each.name or entry}: {each.detail}")
                if len(found) > _SHOWN:
                    output.say(f"    and {len(found) - _SHOWN} more")
        for cause in result.causes:
            output.say(output.text("Likely cause: ", "bold"), cause)
        for note in result.notes:
            output.say(output.text("Note: ", "yellow"), note)
    if result.verdict != "exact":
        raise typer.Exit(output.FOUND)
