from dataclasses import asdict
from math import prod
from typing import Annotated, Any

import typer

from torchkeep.cli import arguments, output
from torchkeep.tools.outline import Item, Line, Stats, outline

EXAMPLE = "torchkeep inspect resnet50.pth --stats"

_WIDEST = 56


def command(
    path: Annotated[str, typer.Argument(metavar="PATH", help=arguments.CHECKPOINT_HELP)],
    stats: Annotated[bool, typer.Option("--stats", help="Read the tensors, for ranges and NaN counts.")] = False,
    unfolded: Annotated[bool, typer.Option("--all", help="List every name, with nothing folded.")] = False,
    json: arguments.Json = False,
) -> None:
    """Show a checkpoint's format, entries, names, shapes, dtypes and sizes."""
    from torchkeep.tools.inspecting import items
    from torchkeep.tools.leaves import contents

    held = contents(arguments.checkpoint(path))
    found = items(held, stats=stats)
    manifest = held.committed.manifest if held.committed else None
    facts: dict[str, Any] = {"path": held.label, "format": held.format, "checksums": held.checksums}
    if manifest:
        facts |= {"step": manifest.step, "epoch": manifest.epoch, "ranks": manifest.world_size}
        facts["metrics"] = manifest.metrics
    facts |= {"config": held.config, "classes": sorted(held.classes)}
    facts["entries"] = list(manifest.entries if manifest else dict.fromkeys(item.entry for item in found))
    if json:
        tensors = [_without(item, "value") for item in found if item.shape is not None]
        values = {item.name: item.value for item in found if item.shape is None}
        output.as_json({**facts, "size": sum(item.own_size for item in found), "tensors": tensors, "values": values})
        return
    _show_facts(facts, found)
    output.say()
    headings = ["Name", "Shape", "Dtype", "Size>", *(["Min>", "Max>", "NaN>", "Inf>"] if stats else []), ""]
    if manifest and not unfolded and (generators := [item for item in found if item.entry == "rng"]):
        size = sum(item.own_size for item in generators)
        found = [*(item for item in found if item.entry != "rng"), Item("rng", "rng", size=size, value="random state")]
    output.table(headings, (_row(line, stats, unfolded) for line in outline(found, fold=not unfolded)))


def _without(item: Item, field: str) -> dict[str, Any]:
    return {key: value for key, value in asdict(item).items() if key != field}


def _show_facts(facts: dict[str, Any], found: list[Item]) -> None:
    shapes = [item.shape for item in found if item.shape is not None and item.tied_to is None]
    size = output.size(sum(item.own_size for item in found))
    entries = facts["entries"]
    shown = {
        "Format": f"{facts['format']}, {'with' if facts['checksums'] else 'no'} checksums",
        "Step": facts.get("step"),
        "Epoch": facts.get("epoch"),
        "Ranks": facts["ranks"] if facts.get("ranks", 1) > 1 else None,
        "Metrics": ", ".join(f"{name} {value:.6g}" for name, value in facts.get("metrics", {}).items()),
        "Entries": ", ".join(entries[:10]) + (f" and {len(entries) - 10:,} more" if len(entries) > 10 else ""),
        "Tensors": f"{len(shapes):,} with {sum(map(prod, shapes)):,} elements, {size}",
        "Classes": ", ".join(facts["classes"]),
    }
    output.say(output.text(facts["path"], "bold"))
    for label, value in shown.items():
        if value not in (None, ""):
            output.say(output.text(f"{label:9}", "dim"), value)


def _row(line: Line, stats: bool, unfolded: bool) -> list[object]:
    label = line.label if unfolded or len(line.label) <= _WIDEST else f"{line.label[: _WIDEST - 3]}..."
    name = output.text("  " * line.depth + (label or "(no name)"), "" if line.is_leaf else "bold")
    size = sum(item.own_size for item in line.items)
    first = line.items[0] if line.is_leaf else Item("", "")
    shape = "" if first.shape is None else str(first.shape)
    row: list[object] = [name, shape, first.dtype or "", output.size(size) if size else ""]
    if stats:
        parts = [item.stats for item in line.items if item.stats and line.is_leaf]
        whole = Stats.joined(parts)
        row += ["" if bound is None else f"{bound:.4g}" for bound in (whole.min, whole.max)]
        row += [output.text(f"{n:,}" if parts else "", "bold red" if n else "dim") for n in (whole.nan, whole.inf)]
    return [*row, first.value or ("" if first.tied_to is None else f"tied to {first.tied_to}")]
