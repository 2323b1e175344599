"""`ls` for several runs, as of a sweep: one row for each, and the config values in which they differ."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import typer

from torchkeep.catalog import metrics_log, retention
from torchkeep.catalog.copying import runs_under
from torchkeep.catalog.identify import WORKSPACE_CHECKPOINTS, Kind, identify
from torchkeep.catalog.listing import Listing, StoredCheckpoint, looking_again, pruned_error, scan
from torchkeep.cli import charts, output
from torchkeep.errors import NotFoundError, TorchkeepError, warn
from torchkeep.masking import masked_config
from torchkeep.names import in_natural_order
from torchkeep.storage.locate import store_at
from torchkeep.storage.store import Store
from torchkeep.storage.threads import run_all

_DEEPEST_RUN = 5
"""Enough for Hydra's `multirun/date/time/number/checkpoints`. The folder may also hold a dataset."""
_REMOTE_RUNS_AT_ONCE = 16
_MAX_CONFIG_COLUMNS = 6
_MAX_VALUE_WIDTH = 24


@dataclass(frozen=True)
class _BestScore:
    metric: str
    mode: str
    value: float
    step: int


@dataclass
class _ListedRun:
    """One row. The fields are those of its JSON."""

    name: str
    path: str
    step: int | None = None
    epoch: int | None = None
    created: str | None = None
    finite: bool = True
    metrics: dict[str, float] = field(default_factory=dict)
    checkpoints: int = 0
    size: int = 0
    """Of all its checkpoints, abandoned ones included."""
    best: _BestScore | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """By dotted name."""
    history: list[tuple[int, float]] | None = None
    damaged: list[str] = field(default_factory=list)
    error: str | None = None
    """Why the run could not be listed."""


def find_runs(paths: Sequence[str], problems: list[TorchkeepError]) -> dict[str, Store]:
    """The runs at or under these paths, by the name to show. `problems` gains the folders that cannot be listed."""
    runs: dict[str, Store] = {}
    without_runs = []
    for path in paths:
        place = identify(store_at(path))
        location = str(place.store.location())
        # A URL may hold a login, which its location does not.
        shown = path.rstrip("/") if place.store.local_path is not None else location
        found = {}
        if place.is_run:
            found[shown.removesuffix(f"/{WORKSPACE_CHECKPOINTS}")] = place.store
        elif place.kind is Kind.OTHER:
            inside = runs_under(place.store, deepest=_DEEPEST_RUN, problems=problems)
            for inner in sorted(inside, key=in_natural_order):
                found[f"{shown}/{inner}".removesuffix(f"/{WORKSPACE_CHECKPOINTS}")] = place.store.at(inner)
        if not found:
            without_runs.append(location)
        for name, store in found.items():
            if name in runs and runs[name].location() != store.location():  # a run, and another in its `checkpoints`
                name = str(store.location())
            runs[name] = store
    if runs:  # as with `runs/*`, where one has not saved yet
        for location in without_runs:
            warn(f"There is no run at or under {location}, so it is left out.")
    return runs


def list_runs(runs: dict[str, Store], problems: list[TorchkeepError], plot: str | None, *, as_json: bool) -> None:
    """Print the runs. One that cannot be read gets a row and a message, and does not hide the others."""
    rows = [_ListedRun(name, str(store.location())) for name, store in runs.items()]
    metric_names: set[str] = set()
    jobs = [partial(_fill_in, row, runs[row.name], plot, metric_names) for row in rows]
    is_remote = any(store.local_path is None for store in runs.values())
    run_all(jobs, _REMOTE_RUNS_AT_ONCE if is_remote else 1)
    if plot is not None and plot not in metric_names:
        raise NotFoundError(f"None of these runs has the metric {plot!r}. They have {output.some_of(metric_names)}.")

    differing = _differing_names(rows)
    errors = [*map(str, problems), *(row.error for row in rows if row.error)]
    damage = [message for row in rows for message in row.damaged]
    if as_json:
        output.print_json({"runs": list(map(asdict, rows)), "differing": differing, "errors": errors})
    else:
        _print_rows(rows, differing)
        if plot is not None:
            charts.print_curves(plot, {row.name: dict(row.history or ()) for row in rows})
        for message in damage + errors:
            output.print_line(output.text(message, "red"))
    if errors:
        raise typer.Exit(output.EXIT_COULD_NOT_RUN)
    if damage:
        raise typer.Exit(output.EXIT_PROBLEM_FOUND)


def _fill_in(row: _ListedRun, store: Store, plot: str | None, metric_names: set[str]) -> None:
    try:
        listing = looking_again(lambda: _describe(row, scan(store)))
        if plot is not None:
            by_step = metrics_log.read_with_checkpoints(store, listing)
            metric_names.update(name for metrics in by_step.values() for name in metrics)
            row.history = [(step, metrics[plot]) for step, metrics in by_step.items() if plot in metrics]
    except TorchkeepError as error:
        row.error = str(error)


def _describe(row: _ListedRun, listing: Listing) -> Listing:
    """Fill in a row. Only the checkpoints that it names are checked for damage, and only by their sizes."""
    row.damaged = [str(error) for error in listing.unreadable.values()]
    row.checkpoints = len(listing.committed)
    row.size = sum(checkpoint.manifest.size for checkpoint in listing.committed.values())
    newest = _first_whole(listing.candidates("last"), row.damaged)
    if newest is None:
        return listing
    manifest = listing.reports.added_to(newest.manifest)
    row.step, row.epoch, row.created, row.finite = manifest.step, manifest.epoch, manifest.created, manifest.finite
    row.metrics = manifest.metrics
    row.config = dict(_by_dotted_name(masked_config(manifest.config)))  # an earlier release found fewer secrets

    rules = retention.best_rules(retention.remembered(manifest))
    if rules:
        best = _first_whole(listing.candidates("best", rules), row.damaged)
        if best is not None:
            value = listing.reports.added_to(best.manifest).metrics[rules[0].metric]
            row.best = _BestScore(rules[0].metric, rules[0].mode, value, best.manifest.step)
        row.damaged += map(str, listing.unread_reports(listing.line))
    return listing


def _first_whole(candidates: list[StoredCheckpoint], damaged: list[str]) -> StoredCheckpoint | None:
    for checkpoint in candidates:
        error = checkpoint.damage_by_sizes()
        if error is None:
            return checkpoint
        if not checkpoint.exists():
            raise pruned_error(checkpoint.path)
        if str(error) not in damaged:
            damaged.append(str(error))
    return None


def _by_dotted_name(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(config, dict):
        return
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _by_dotted_name(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _differing_names(rows: list[_ListedRun]) -> list[str]:
    """The config values that not all runs share. A run with no config at all has no say."""
    configs = [row.config for row in rows if row.config]
    names = dict.fromkeys(name for config in configs for name in config)
    # Compared as text, where NaN equals itself and 1 is not True.
    return [name for name in names if len({repr(config.get(name, ...)) for config in configs}) > 1]


def _print_rows(rows: list[_ListedRun], differing: list[str]) -> None:
    # Names and paths differ in every run and say little, so numbers get the columns first.
    by_use = sorted(differing, key=lambda name: any(isinstance(row.config.get(name), str) for row in rows))
    shown = [name for name in differing if name in by_use[:_MAX_CONFIG_COLUMNS]]
    scores = [row.best for row in rows if row.best]
    rules = {(score.metric, score.mode) for score in scores}
    best_heading, best_of_all = "best", None
    if len(rules) == 1:
        best_heading = f"best {scores[0].metric}"
        best_of_all = (min if scores[0].mode == "min" else max)(scores, key=lambda score: score.value)

    table = []
    for row in rows:
        cells = [row.name, _format_step(row), output.format_age(row.created) if row.created else ""]
        cells.append(output.format_size(row.size))
        if row.best:
            cells += [f"{row.best.metric if len(rules) > 1 else ''} {row.best.value:.5g}".strip(), str(row.best.step)]
        elif scores:
            cells += ["", ""]
        cells += [_shortened(str(row.config.get(name, ""))) for name in shown]
        style = ""
        if row.damaged or row.error:
            style = "red"
        elif row.best and row.best is best_of_all:
            style = "bold green"
        table.append([output.text(cell, style) for cell in cells])
    best_headings = [f"{best_heading}>", "at>"] if scores else []
    output.print_table(["run", "step>", "age>", "size>", *best_headings, *shown], table)
    hidden = [name for name in differing if name not in shown]
    if hidden:
        output.print_line(output.text(f"They also differ in {output.some_of(hidden)}. --json has all.", "dim"))


def _format_step(row: _ListedRun) -> str:
    if row.step is None:
        return "?" if row.error or row.damaged else "none"
    return str(row.step) if row.finite else f"{row.step} (not finite)"


def _shortened(value: str) -> str:
    """Keep the end, since that is where paths and run names differ."""
    if len(value) <= _MAX_VALUE_WIDTH:
        return value
    return f"…{value[1 - _MAX_VALUE_WIDTH :]}"
