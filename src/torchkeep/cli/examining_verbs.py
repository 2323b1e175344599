"""The verbs that examine checkpoints and change none: `inspect`, `verify`, `diff` and `check`."""

import math
import warnings
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchkeep.cli import arguments, output
from torchkeep.errors import NotFoundError, TorchkeepWarning
from torchkeep.names import listed
from torchkeep.tools import verifying
from torchkeep.tools.verifying import Damage, Verification

if TYPE_CHECKING:
    from torchkeep.check.procedure import CheckResult, PointResult, RunComparison
    from torchkeep.tools.comparing import Difference
    from torchkeep.tools.inspecting import InspectedValue, TensorStats, TreeLine
    from torchkeep.tools.leaves import FlatCheckpoint

_MAX_LABEL_WIDTH = 56
_MAX_ENTRIES_SHOWN = 10
_MAX_DIFFERENCES_SHOWN = 3
_FULL_BAR_LENGTH = 20
_CHANGE_OF_EMPTY_BAR = 1e-8
_MEANING_OF_VERDICT = {
    "exact": "each resumed run equals the unbroken one",
    "lost state": "two resumed runs agree with each other, and differ from the unbroken one",
    "not deterministic": "two runs resumed from the same checkpoint differ from each other",
}


def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH", help=arguments.CHECKPOINT_HELP)],
    stats: Annotated[bool, typer.Option("--stats", help="Read the tensors, for ranges and NaN counts.")] = False,
    unfolded: Annotated[bool, typer.Option("--all", help="List every name, with nothing folded.")] = False,
    json: arguments.Json = False,
) -> None:
    """Show a checkpoint's format, entries, names, shapes, dtypes and sizes."""
    from torchkeep.tools import inspecting, leaves

    checkpoint = leaves.open_flat(arguments.parse_checkpoint(path))
    items = inspecting.inspect_values(checkpoint, stats=stats)
    summary = _summarise(checkpoint, items)
    if json:
        output.print_json({**summary, **_values_as_json(items)})
        return
    _print_summary(summary, items)
    output.print_line()
    if checkpoint.manifest and not unfolded:
        items = inspecting.fold_random_state(items)
    headings = ["Name", "Shape", "Dtype", "Size>"]
    if stats:
        headings += ["Min>", "Max>", "NaN>", "Inf>"]
    lines = inspecting.tree_lines(items, fold=not unfolded)
    output.print_table([*headings, ""], [_tree_row(line, stats=stats, unfolded=unfolded) for line in lines])


def _summarise(checkpoint: "FlatCheckpoint", items: list["InspectedValue"]) -> dict[str, Any]:
    """The facts about the checkpoint as a whole, under the names that the JSON gives them."""
    summary: dict[str, Any] = {"path": checkpoint.label, "format": checkpoint.format, "checksums": checkpoint.checksums}
    manifest = checkpoint.manifest
    if manifest:
        summary.update(step=manifest.step, epoch=manifest.epoch, ranks=manifest.world_size, metrics=manifest.metrics)
        entries = list(manifest.entries)
    else:
        entries = list(dict.fromkeys(item.entry for item in items))
    summary.update(config=checkpoint.config, classes=sorted(checkpoint.classes), entries=entries)
    summary["size"] = sum(item.own_size for item in items)
    return summary


def _values_as_json(items: list["InspectedValue"]) -> dict[str, Any]:
    tensors = []
    values = {}
    for item in items:
        if item.is_tensor:
            fields = asdict(item)
            del fields["value"]
            tensors.append(fields)
        else:
            values[item.name] = item.value
    return {"tensors": tensors, "values": values}


def _print_summary(summary: dict[str, Any], items: list["InspectedValue"]) -> None:
    def print_fact(label: str, value: object) -> None:
        if value is not None and value != "":
            output.print_line(output.text(f"{label:9}", "dim"), value)

    output.print_line(output.text(summary["path"], "bold"))
    checksums = "with checksums" if summary["checksums"] else "no checksums"
    print_fact("Format", f"{summary['format']}, {checksums}")
    print_fact("Step", summary.get("step"))
    print_fact("Epoch", summary.get("epoch"))
    if summary.get("ranks", 1) > 1:
        print_fact("Ranks", summary["ranks"])
    print_fact("Metrics", ", ".join(f"{name} {value:.6g}" for name, value in summary.get("metrics", {}).items()))
    print_fact("Entries", listed(summary["entries"], _MAX_ENTRIES_SHOWN))
    shapes = [item.shape for item in items if item.shape is not None and item.tied_to is None]
    elements = sum(math.prod(shape) for shape in shapes)
    print_fact("Tensors", f"{len(shapes):,} with {elements:,} elements, {output.format_size(summary['size'])}")
    print_fact("Classes", ", ".join(summary["classes"]))


def _tree_row(line: "TreeLine", *, stats: bool, unfolded: bool) -> list[object]:
    label = line.label or "(no name)"
    if len(label) > _MAX_LABEL_WIDTH and not unfolded:
        label = f"{label[: _MAX_LABEL_WIDTH - 3]}..."
    style, shape, dtype, note = "bold", "", "", ""
    if line.is_leaf:
        style = ""
        item = line.items[0]  # the values that are folded into one line all look alike
        if item.is_tensor:
            shape, dtype = str(item.shape), str(item.dtype)
        if item.value:
            note = item.value
        elif item.tied_to is not None:
            note = f"tied to {item.tied_to}"
    size = sum(item.own_size for item in line.items)
    row: list[object] = [output.text("  " * line.depth + label, style), shape, dtype]
    row.append(output.format_size(size) if size else "")
    if stats:
        row += _stats_cells(line.stats)
    return [*row, note]


def _stats_cells(stats: "TensorStats | None") -> list[object]:
    if stats is None:
        return ["", "", "", ""]
    cells: list[object] = ["", ""]
    if stats.min is not None and stats.max is not None:
        cells = [f"{stats.min:.4g}", f"{stats.max:.4g}"]
    for count in (stats.nan, stats.inf):
        cells.append(output.text(f"{count:,}", "bold red" if count else "dim"))
    return cells


def verify(
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A file, folder or URL; a run, for all it holds; or RUN@STEP.")
    ],
    json: arguments.Json = False,
) -> None:
    """Check every byte, and name each damaged tensor."""
    results = _verify_argument(path)
    damaged = [result for result in results if result.damage]
    if json:
        output.print_json({"damaged": len(damaged), "checkpoints": [asdict(result) for result in results]})
    else:
        for result in results:
            _print_verification(result)
        if len(results) > 1:
            count = sum(not _is_a_sound_part(result) for result in damaged)
            output.print_line(f"{count or 'None'} of {len(results)} checkpoints damaged.")
    if damaged:
        raise typer.Exit(output.EXIT_PROBLEM_FOUND)


def _verify_argument(path: str) -> list[Verification]:
    # Looking up RUN@last and its like skips a damaged checkpoint with a warning. Here that damage is a result.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TorchkeepWarning)
        try:
            source = arguments.parse_checkpoint(path)
        except NotFoundError:
            if not any(warning.category is TorchkeepWarning for warning in caught):
                raise
            source = None
    messages = [str(warning.message) for warning in caught if warning.category is TorchkeepWarning]
    results = [Verification(path, damage=[Damage(message)]) for message in messages]
    if source is not None:
        results += verifying.verify(source)
    return results


def _is_a_sound_part(result: Verification) -> bool:
    return [type(damage) for damage in result.damage] == [verifying.OnOtherMachines]


def _print_verification(result: Verification) -> None:
    if _is_a_sound_part(result):
        output.print_line(output.text("a part    ", "yellow"), result.path)
        output.print_line("  What is here is sound. ", result.damage[0].message)
    elif result.damage:
        output.print_line(output.text("damaged   ", "bold red"), result.path)
        for damage in result.damage:
            output.print_line("  ", damage.message)
    elif result.checksums:
        size = output.text(f"  {output.format_size(result.size)}", "dim")
        output.print_line(output.text("sound     ", "green"), result.path, size)
    else:
        output.print_line(output.text("readable  ", "yellow"), result.path)
        output.print_line(
            f"  It has tensors with no checksums ({result.format}), so a changed value would go unnoticed."
        )


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=arguments.CHECKPOINT_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help="The same; it may be of another format.")],
    json: arguments.Json = False,
) -> None:
    """Compare names, shapes, dtypes, configs and values, bit for bit.

    A tensor's change is the norm of B - A over the larger of their norms. Its bar is on a log scale, from 1e-8 to 1.
    """
    from torchkeep.tools import comparing, leaves, pairing

    first = leaves.open_flat(arguments.parse_checkpoint(a))
    second = leaves.open_flat(arguments.parse_checkpoint(b))
    first, second, not_compared = pairing.pair(first, second)
    differences = comparing.config_differences(first, second) + comparing.state_differences(first, second)
    if json:
        as_json = [asdict(difference) for difference in differences]
        output.print_json({"a": first.label, "b": second.label, "differences": as_json, "not_compared": not_compared})
    else:
        output.print_line(output.text("A  ", "bold"), first.label)
        output.print_line(output.text("B  ", "bold"), second.label)
        if not_compared:
            output.print_line("One holds only weights, so these are not compared: ", ", ".join(not_compared))
        _print_differences(differences)
        if first.manifest and differences and all(difference.entry == "rng" for difference in differences):
            output.print_line("Only the random state differs. To compare two runs, seed random, NumPy and torch.")
    if differences:
        raise typer.Exit(output.EXIT_PROBLEM_FOUND)


def _print_differences(differences: list["Difference"]) -> None:
    tensor_rows = []
    other_rows = []
    for difference in differences:
        if difference.kind == "values":
            tensor_rows.append((difference.name, *_change_cells(difference.change), difference.detail))
        else:
            other_rows.append((difference.name, difference.kind, difference.detail))
    if other_rows:
        output.print_line()
        output.print_table(("Name", "Difference", ""), other_rows)
    if tensor_rows:
        output.print_line()
        output.print_table(("Tensor", "Change>", "", ""), tensor_rows)
    output.print_line()
    if differences:
        output.print_line(f"{len(differences):,} {output.plural('difference', len(differences))}.")
    else:
        output.print_line("No differences.")


def _change_cells(change: float | None) -> tuple[object, object]:
    """A tensor's relative change as a number, and as a bar on a log scale."""
    if not change:
        return "", ""
    fraction = 1 - math.log(change) / math.log(_CHANGE_OF_EMPTY_BAR)
    length = min(_FULL_BAR_LENGTH, max(1, round(_FULL_BAR_LENGTH * fraction)))
    return f"{change:.2g}", output.text("█" * length, "cyan")


def check(
    words: Annotated[
        list[str], typer.Argument(metavar="-- CMD...", help="The training command, with {dir} for its run's directory.")
    ],
    saves: Annotated[
        int | None,
        typer.Option(min=2, help="Stop the unbroken run after this many checkpoints. By default, from 3 to 30."),
    ] = None,
    json: arguments.Json = False,
) -> None:
    """Test that a training script resumes exactly.

    It runs the command in a scratch directory for a few checkpoints. Then it resumes it from the middle of the first
    epoch, from an epoch's end and from a later epoch, and compares the checkpoints that follow. The script's spare and
    mirror are not written to.
    """
    from torchkeep.check import procedure

    result = procedure.check(words, saves)
    if json:
        output.print_json(asdict(result))
    else:
        _print_check_result(result)
    if result.verdict != "exact":
        raise typer.Exit(output.EXIT_PROBLEM_FOUND)


def _print_check_result(result: "CheckResult") -> None:
    style = "bold green" if result.verdict == "exact" else "bold red"
    output.print_line(output.text(result.verdict.capitalize(), style), f": {_MEANING_OF_VERDICT[result.verdict]}.")
    by_step: dict[int, list[PointResult]] = {}
    for point in result.points:
        if point.step is not None and point.verdict is not None:
            by_step.setdefault(point.step, []).append(point)
    for tried in by_step.values():  # one checkpoint may serve for several points
        for comparison in tried[0].runs:
            _print_run_comparison(comparison, ", ".join(point.point for point in tried))
    unreached: dict[str | None, list[str]] = {}
    for point in result.points:
        if point.step is None:
            unreached.setdefault(point.reason, []).append(point.point)
    for reason, points in unreached.items():
        output.print_line(output.text("Could not reach ", "yellow"), f"{', or '.join(points)}: {reason}.")
    for point in result.points:
        if point.step is not None and point.verdict is None:
            output.print_line(f"Did not try {point.point}: {point.reason}.")
    for cause in result.causes:
        output.print_line(output.text("Likely cause: ", "bold"), cause)
    for note in result.notes:
        output.print_line(output.text("Note: ", "yellow"), note)


def _print_run_comparison(comparison: "RunComparison", point: str) -> None:
    steps = f"{output.plural('step', len(comparison.compared))} {', '.join(map(str, comparison.compared))}"
    heading = f"Resumed from step {comparison.resumed_from} ({point}), and compared at {steps}."
    if comparison.run != ".":
        heading = f"{comparison.run}: {heading}"
    output.print_line(heading)

    by_entry: dict[str, list[Difference]] = {}
    for difference in comparison.differences:
        by_entry.setdefault(difference.entry, []).append(difference)
    for entry, differences in by_entry.items():
        output.print_line("  ", output.text(entry, "bold"), f" differs at step {comparison.compared[-1]}:")
        for difference in differences[:_MAX_DIFFERENCES_SHOWN]:
            output.print_line(f"    {difference.name or entry}: {difference.detail}")
        if len(differences) > _MAX_DIFFERENCES_SHOWN:
            output.print_line(f"    and {len(differences) - _MAX_DIFFERENCES_SHOWN} more")
