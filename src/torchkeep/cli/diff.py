import math
from dataclasses import asdict
from typing import Annotated

import typer

from torchkeep.cli import arguments, output

EXAMPLE = "torchkeep diff runs/a@best runs/a@last"

_BAR = 20
_SMALLEST = 1e-8


def command(
    a: Annotated[str, typer.Argument(metavar="A", help=arguments.CHECKPOINT_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same; it may be of another format.")],
    json: arguments.Json = False,
) -> None:
    """Compare names, shapes, dtypes, configs and values, bit for bit.

    A tensor's change is the norm of B - A over the larger of their norms. Its bar is on a log scale, from 1e-8 to 1.
    """
    from torchkeep.tools.comparing import config_differences, state_differences
    from torchkeep.tools.leaves import contents

    first, second = contents(arguments.checkpoint(a)), contents(arguments.checkpoint(b))
    found = config_differences(first, second) + state_differences(first, second)
    if json:
        output.as_json({"a": first.label, "b": second.label, "differences": [asdict(one) for one in found]})
    else:
        output.say(output.text("A  ", "bold"), first.label)
        output.say(output.text("B  ", "bold"), second.label)
        others = [(one.name, one.kind, one.detail) for one in found if one.kind != "values"]
        changed = [(one.name, *_change(one.change), one.detail) for one in found if one.kind == "values"]
        for headings, rows in ((("Name", "Difference", ""), others), (("Tensor", "Change>", "", ""), changed)):
            if rows:
                output.say()
                output.table(headings, rows)
        output.say()
        output.say(f"{len(found):,} difference{'s' * (len(found) > 1)}." if found else "No differences.")
    if found:
        raise typer.Exit(output.FOUND)


def _change(change: float | None) -> tuple[object, object]:
    if not change:
        return "", ""
    length = round(_BAR * (1 - math.log(change) / math.log(_SMALLEST)))
    return f"{change:.2g}", output.text("█" * min(_BAR, max(1, length)), "cyan")
