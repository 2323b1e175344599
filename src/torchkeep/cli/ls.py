from datetime import datetime, timezone
from typing import Annotated, Any

import typer

from torchkeep.catalog import metrics_log, pruning, retention
from torchkeep.catalog.listing import Listing, StoredCheckpoint
from torchkeep.cli import arguments, output, plots, runs
from torchkeep.errors import DamagedError, NotFoundError
from torchkeep.storage.store import Store

EXAMPLE = "torchkeep ls runs/a --plot val_loss"
_MOST_METRICS = 4


def command(
    run: Annotated[str, typer.Argument(metavar="RUN")],
    plot: Annotated[str | None, typer.Option(metavar="METRIC", help="Draw this metric's history.")] = None,
    json: arguments.Json = False,
) -> None:
    """List a run's checkpoints, and why each is kept."""
    store, listing = runs.open_run(run)
    rows = _describe(listing)
    damaged = [*map(str, listing.unreadable.values()), *(row["damage"] for row in rows if row["damage"])]
    # Some object stores go on listing the folder of a deleted checkpoint for a while.
    leftovers = [
        str(store.location(folder))
        for folder in sorted(listing.leftovers)
        if store.has_real_folders or store.names(folder)
    ]
    history = None if plot is None else _history(store, listing, plot)
    if json:
        drawn = {} if history is None else {"history": sorted(history.items())}
        output.as_json({"checkpoints": rows, "damaged": damaged, "leftovers": leftovers, **drawn})
    else:
        _print(rows)
        if history is not None and plot is not None:
            plots.draw(plot, history, {row["step"] for row in rows if not row["abandoned"] and not row["damage"]})
        for line in damaged:
            output.say(output.text(line, "red"))
        for path in leftovers:
            output.say(output.text(f"Unfinished: {path}. A save is under way, or the next one clears it.", "dim"))
    if damaged:
        raise typer.Exit(output.FOUND)


def _describe(listing: Listing) -> list[dict[str, Any]]:
    damage = {found: _damage(found) for found in listing.by_age}
    line = listing.line
    sound = [found for found in line if not damage[found]]
    rules = retention.remembered(listing.head.manifest) if listing.head else None
    reasons = {decision.checkpoint: decision.reasons for decision in pruning.apply_rules(sound, rules)}
    follows = [rule for rule in rules or () if isinstance(rule, retention.Best)]
    best = next((c for c in listing.candidates("best") if not damage[c]), None) if follows else None
    on_line = set(line)
    return [
        {
            **{key: getattr(found.manifest, key) for key in ("step", "epoch", "created", "size", "metrics")},
            **{key: getattr(found.manifest, key) for key in ("complete", "finite", "world_size")},
            "path": str(found.path),
            "entries": list(found.manifest.entries),
            "best": found is best,
            "kept": runs.in_words(reasons.get(found, [])),
            "abandoned": found not in on_line,
            "damage": damage[found],
        }
        for found in damage
        if not damage[found] or found.exists()
    ]


def _damage(found: StoredCheckpoint) -> str | None:
    try:
        found.check_sizes()
    except DamagedError as error:
        return str(error)
    return None


def _print(rows: list[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row["metrics"]))
    followed = " ".join(reason for row in rows for reason in row["kept"]).split()
    names = sorted(names, key=lambda name: name not in followed)[:_MOST_METRICS]
    cells = []
    for row in rows:
        style = "red" if row["damage"] else "dim" if row["abandoned"] else "bold green" if row["best"] else ""
        values = [f"{row['metrics'][name]:.5g}" if name in row["metrics"] else "" for name in names]
        epoch = "" if row["epoch"] is None else row["epoch"]
        shown = [row["step"], epoch, _age(row["created"]), output.size(row["size"]), *values, _status(row)]
        cells.append([output.text(cell, style) for cell in shown])
    output.table(["step>", "epoch>", "age>", "size>", *(f"{name}>" for name in names), "kept for"], cells)


def _status(row: dict[str, Any]) -> str:
    if row["damage"] or row["abandoned"]:
        return "damaged" if row["damage"] else "abandoned"
    notes = [*(["the best"] * row["best"]), *(["not finite"] * (not row["finite"]))]
    notes += [] if row["complete"] else [f"only {', '.join(row['entries'])}"]
    return (", ".join(row["kept"]) or "nothing") + (f" ({'; '.join(notes)})" if notes else "")


def _age(created: str) -> str:
    try:
        seconds = max((datetime.now(timezone.utc) - datetime.fromisoformat(created)).total_seconds(), 0)
    except (ValueError, TypeError):
        return "?"
    for length, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _history(store: Store, listing: Listing, metric: str) -> dict[int, float]:
    reports = metrics_log.read(store)
    for found in listing.line:
        reports[found.manifest.step] = {**reports.get(found.manifest.step, {}), **found.manifest.metrics}
    history = {step: metrics[metric] for step, metrics in reports.items() if metric in metrics}
    if not history:
        known = ", ".join(sorted({name for metrics in reports.values() for name in metrics})[:20])
        raise NotFoundError(f"{store.location()} has no metric {metric!r}. It has {known or 'none'}.")
    return history
