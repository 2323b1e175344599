"""The verbs that manage a run's checkpoints: `ls`, `prune`, `rewind` and `sync`. None of them needs torch."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

import typer

from torchkeep.catalog import commit, copying, metrics_log, pruning, retention, rewinding
from torchkeep.catalog.identify import Kind, identify
from torchkeep.catalog.listing import CheckpointInfo, Listing, StoredCheckpoint, find, scan
from torchkeep.catalog.retention import Best, Every, Last, Reason, Rule
from torchkeep.cli import arguments, charts, many_runs, output
from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError, UsageError
from torchkeep.names import listed
from torchkeep.storage.locate import store_at
from torchkeep.storage.store import Store

_MAX_METRIC_COLUMNS = 4


@dataclass(frozen=True)
class _ListedCheckpoint:
    """One row of `ls`. The fields are those of its JSON."""

    step: int
    epoch: int | None
    created: str
    size: int
    metrics: dict[str, float]
    complete: bool
    finite: bool
    world_size: int
    path: str
    entries: list[str]
    best: bool
    kept: list[str]
    """The reasons for which it is kept."""
    abandoned: bool
    damage: str | None
    part: bool
    """Whether other machines hold some of its files."""


def ls(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="A run, several runs, or a folder of them.")],
    plot: Annotated[str | None, typer.Option(metavar="METRIC", help="Draw this metric's history.")] = None,
    json: arguments.Json = False,
) -> None:
    """List a run's checkpoints and why each is kept, or compare several runs."""
    if len(runs) > 1 or not identify(store_at(runs[0])).is_run:
        problems: list[TorchkeepError] = []
        found = many_runs.find_runs(runs, problems)
        if found:
            many_runs.list_runs(found, problems, plot, as_json=json)
            return
    store, listing = _open_run(runs[0])  # if there is no run, this says so
    _list_one_run(store, listing, plot, as_json=json)


def _list_one_run(store: Store, listing: Listing, plot: str | None, *, as_json: bool) -> None:
    rows = _list_checkpoints(listing)
    damage = [str(error) for error in listing.unreadable.values()]
    damage += [row.damage for row in rows if row.damage]
    damage += map(str, listing.unread_reports(listing.by_age))
    record = listing.rewind_record
    kinds = {
        str(store.location(folder)): commit.kind_of_leftover(store, folder) for folder in sorted(listing.leftovers)
    }
    leftovers = [path for path, kind in kinds.items() if kind is not commit.Leftover.NOTHING_OF_OURS]
    history = {}
    if plot is not None:
        history = _metric_history(store, listing, plot)

    if as_json:
        result: dict[str, Any] = {"checkpoints": list(map(asdict, rows)), "damaged": damage, "leftovers": leftovers}
        if record is not None:
            result["rewound_to"] = record.step
        if plot is not None:
            result["history"] = sorted(history.items())
        output.print_json(result)
    else:
        _print_checkpoints(rows)
        if record is not None:
            output.print_line(f"Rewound to step {record.step}, {output.format_age(record.created)} ago.")
        if plot is not None:
            charts.print_chart(plot, history, {row.step for row in rows if not row.abandoned and not row.damage})
        if any(row.part for row in rows):
            output.print_line(
                "This machine holds only a part of each checkpoint so marked. Other machines have the rest."
            )
        for message in damage:
            output.print_line(output.text(message, "red"))
        for path in leftovers:
            note = f"Unfinished: {path}. A save is under way, or a later one clears it."
            if kinds[path] is commit.Leftover.LOST_ITS_MANIFEST:
                note = f"No manifest: {path}. Its files are left alone; bring the manifest back, or delete them."
            output.print_line(output.text(note, "dim"))
    if damage:
        raise typer.Exit(output.EXIT_PROBLEM_FOUND)


def _list_checkpoints(listing: Listing) -> list[_ListedCheckpoint]:
    if listing.head is None:
        return []
    damage = _find_damage(listing)
    line = listing.line
    rules = retention.remembered(listing.head.manifest)
    decisions = pruning.apply_rules(
        [checkpoint for checkpoint in line if checkpoint not in damage], rules, listing.reports
    )
    reasons = {decision.checkpoint: decision.reasons for decision in decisions}
    best = None
    if retention.best_rules(rules):
        best = next((checkpoint for checkpoint in listing.candidates("best") if checkpoint not in damage), None)

    rows = []
    on_line = set(line)
    for checkpoint in listing.by_age:
        if checkpoint in damage and not checkpoint.exists():
            continue  # a live run has just pruned it
        manifest = listing.reports.added_to(checkpoint.manifest)
        row = _ListedCheckpoint(
            step=manifest.step,
            epoch=manifest.epoch,
            created=manifest.created,
            size=manifest.size,
            metrics=dict(manifest.metrics),
            complete=manifest.complete,
            finite=manifest.finite,
            world_size=manifest.world_size,
            path=str(checkpoint.path),
            entries=list(manifest.entries),
            best=checkpoint is best,
            kept=[_format_reason(reason) for reason in reasons.get(checkpoint, [])],
            abandoned=checkpoint not in on_line,
            damage=damage.get(checkpoint),
            part=checkpoint.is_part() and not checkpoint.has_its_files(),
        )
        rows.append(row)
    return rows


def _find_damage(listing: Listing) -> dict[StoredCheckpoint, str]:
    """A message for each checkpoint that lacks a file or has one of the wrong size. No data is read."""
    errors = {checkpoint: checkpoint.damage_by_sizes() for checkpoint in listing.by_age}
    return {checkpoint: str(error) for checkpoint, error in errors.items() if error is not None}


def _metric_history(store: Store, listing: Listing, metric: str) -> dict[int, float]:
    """The metric's value at each step, including the steps whose checkpoints were pruned."""
    metrics_by_step = metrics_log.read_with_checkpoints(store, listing)
    history = {step: metrics[metric] for step, metrics in metrics_by_step.items() if metric in metrics}
    if not history:
        names = {name for metrics in metrics_by_step.values() for name in metrics}
        raise NotFoundError(f"{store.location()} has no metric {metric!r}. It has {output.some_of(names)}.")
    return history


def _print_checkpoints(rows: list[_ListedCheckpoint]) -> None:
    metrics = _metrics_to_show(rows)
    table = []
    for row in rows:
        epoch = "" if row.epoch is None else row.epoch
        cells = [row.step, epoch, output.format_age(row.created), output.format_size(row.size)]
        for name in metrics:
            cells.append(f"{row.metrics[name]:.5g}" if name in row.metrics else "")
        cells.append(_format_status(row))
        table.append([output.text(cell, _style_of(row)) for cell in cells])
    output.print_table(["step>", "epoch>", "age>", "size>", *(f"{name}>" for name in metrics), "kept for"], table)


def _metrics_to_show(rows: list[_ListedCheckpoint]) -> list[str]:
    """The few metrics that fit in the table. Those for which a checkpoint is kept come first."""
    names = dict.fromkeys(name for row in rows for name in row.metrics)
    words_of_reasons = " ".join(reason for row in rows for reason in row.kept).split()
    in_reasons = [name for name in names if name in words_of_reasons]
    others = [name for name in names if name not in words_of_reasons]
    return (in_reasons + others)[:_MAX_METRIC_COLUMNS]


def _style_of(row: _ListedCheckpoint) -> str:
    if row.damage:
        return "red"
    if row.abandoned:
        return "dim"
    if row.best:
        return "bold green"
    return ""


def _format_status(row: _ListedCheckpoint) -> str:
    if row.damage:
        return "damaged"
    if row.abandoned:
        return "abandoned"
    notes = []
    if row.best:
        notes.append("the best")
    if row.part:
        notes.append("a part")
    if not row.finite:
        notes.append("not finite")
    if not row.complete:
        notes.append(f"only {', '.join(row.entries)}")
    status = ", ".join(row.kept) or "nothing"
    if notes:
        status += f" ({'; '.join(notes)})"
    return status


def prune(
    run: Annotated[str, typer.Argument(metavar="RUN")],
    last: Annotated[int | None, typer.Option(metavar="N", help="Keep the newest N.")] = None,
    best: Annotated[
        list[str] | None, typer.Option(metavar="METRIC:min|max[:K]", help="Keep the K best. May be repeated.")
    ] = None,
    every: Annotated[int | None, typer.Option(metavar="STEPS", help="Keep one for each multiple.")] = None,
    abandoned: Annotated[bool, typer.Option("--abandoned", help="Also delete what a rewind left behind.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would happen, and why.")] = False,
    json: arguments.Json = False,
) -> None:
    """Apply retention rules: those given, or else the run's own.

    The newest checkpoint always stays, and so do damaged ones. It is safe beside a live run.
    """
    given_rules = _parse_rules(last, best or [], every)
    store, listing = _open_run(run)
    line = listing.line
    for rule in retention.best_rules(given_rules):
        if not any(rule.metric in listing.reports.added_to(checkpoint.manifest).metrics for checkpoint in line):
            raise UsageError(f"No checkpoint in {run} has the metric {rule.metric!r}, so nothing was deleted.")
    decisions = _plan_pruning(listing, given_rules, delete_abandoned=abandoned)
    if not dry_run and any(decision.action != "keep" for decision in decisions):
        _verify_newest(decisions)
        failures = pruning.carry_out(decisions, {store: listing}, durable=set())
        if failures:
            raise failures[0].error

    rows = [_describe_decision(decision, is_abandoned=decision.checkpoint not in line) for decision in decisions]
    freed = sum(decision.bytes_freed for decision in decisions)
    if json:
        output.print_json({"dry_run": dry_run, "freed": freed, "checkpoints": rows})
        return
    table = [(row["step"], row["action"], ", ".join(row["reasons"])) for row in rows]
    output.print_table(["step>", "action", "why"], table)
    output.print_line("Would free" if dry_run else "Freed", f" {output.format_size(freed)}.")


def _parse_rules(last: int | None, best: list[str], every: int | None) -> list[Rule]:
    rules: list[Rule] = []
    if last is not None:
        rules.append(Last(last))
    rules += map(_parse_best, best)
    if every is not None:
        rules.append(Every(every))
    return rules


def _parse_best(option: str) -> Best:
    """Parse METRIC:min|max[:K]. It is read from the end, since a metric's name may have colons."""
    words = option.split(":")
    k = 1
    if len(words) > 2 and words[-1].isdecimal():
        k = int(words.pop())
    mode = words.pop()
    if not words or mode not in ("min", "max"):
        raise UsageError(f"--best takes a metric and its direction, as in val_loss:min or acc:max:3; not {option!r}.")
    return Best(":".join(words), mode=mode, k=k)


def _plan_pruning(listing: Listing, given_rules: list[Rule], *, delete_abandoned: bool) -> list[pruning.Decision]:
    head, line = listing.head, listing.line
    if head is None:
        return []
    abandoned = []
    if delete_abandoned:
        # Checkpoints of another run, copied into this directory, are not ours to delete.
        of_this_run = [checkpoint for checkpoint in listing.by_age if checkpoint.manifest.run == head.manifest.run]
        abandoned = [checkpoint for checkpoint in of_this_run if checkpoint not in line]
    return pruning.plan(line, given_rules or retention.remembered(head.manifest), listing.reports, abandoned=abandoned)


def _verify_newest(decisions: list[pruning.Decision]) -> None:
    """Read all of the newest checkpoint. Nothing has read it lately, and it may be about to become the only one."""
    for decision in decisions:
        if retention.NEWEST in decision.reasons:
            try:
                decision.checkpoint.verify()
            except DamagedError as error:
                if decision.checkpoint.exists():  # otherwise a live run has replaced it
                    raise DamagedError(f"{error} Nothing was deleted: the others may be needed.") from None


def _describe_decision(decision: pruning.Decision, *, is_abandoned: bool) -> dict[str, Any]:
    if decision.reasons:
        reasons = [_format_reason(reason) for reason in decision.reasons]
    elif is_abandoned:
        reasons = ["abandoned"]
    else:
        reasons = ["no rule wants it"]
    return {
        "step": decision.checkpoint.manifest.step,
        "path": str(decision.checkpoint.path),
        "action": decision.action,
        "reasons": reasons,
        "freed": decision.bytes_freed,
    }


def rewind(
    run: Annotated[str, typer.Argument(metavar="RUN")],
    step: Annotated[str, typer.Argument(metavar="STEP", help="A step, best, or the path of one of its checkpoints.")],
    json: arguments.Json = False,
) -> None:
    """Make a step the run's newest, so that the next resume goes on from there.

    The later checkpoints are abandoned and not deleted: rewind to one of them to undo it. Stop the job first.
    """
    _, listing = _open_run(run)
    before = listing.line
    wanted: int | CheckpointInfo | None = int(step) if step.isdecimal() and len(step) < 19 else find(run, step)
    if wanted is None:
        raise NotFoundError(f"{step} names no checkpoint of {run}. `torchkeep ls` shows the steps that it has.")
    newest = rewinding.rewind(run, wanted)

    _, listing = _open_run(run)
    now = {checkpoint.save_id for checkpoint in listing.line}
    abandoned = sorted({checkpoint.manifest.step for checkpoint in before if checkpoint.save_id not in now})
    if json:
        output.print_json({"step": newest.step, "path": str(newest.path), "abandoned": abandoned})
        return
    output.print_line(f"The next resume goes on from step {newest.step}, in ", newest.path)
    if abandoned:
        steps = f"{output.plural('step', len(abandoned))} {listed(abandoned, 10)}"
        output.print_line(f"Abandoned {steps}. To undo this, rewind to ", before[-1].path)


def sync(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A run, a tree of runs, or one checkpoint.")],
    destination: Annotated[str, typer.Argument(metavar="DST")],
    json: arguments.Json = False,
) -> None:
    """Copy runs, verified and restartable."""
    copies = copying.sync(arguments.parse_checkpoint(source), destination)
    if json:
        output.print_json({"copied": [{"path": str(copy.path), "step": copy.step} for copy in copies]})
        return
    for copy in copies:
        output.print_line("Copied ", copy.path)
    if not copies:
        output.print_line("Nothing to copy: it is all there.")


def _open_run(path: str) -> tuple[Store, Listing]:
    """List the run at a path or in the workspace there. If there is none, the error says what to try instead."""
    place = identify(store_at(path))
    store = place.store
    if place.is_run:
        return store, scan(store)
    if place.kind is Kind.NOTHING:
        raise NotFoundError(f"There is no run at {store.location()}. Check the path.")
    if store.is_file():
        raise NotFoundError(f"{store.location()} is a file, not a run. `torchkeep inspect` shows what it holds.")
    raise NotFoundError(
        f"There is no run at {store.location()}. "
        "`torchkeep inspect` shows one checkpoint, and `torchkeep import` takes another tool's."
    )


def _format_reason(reason: Reason) -> str:
    match reason:
        case Last(count):
            return f"last {count}"
        case Best(metric):
            if reason.k is None:
                return f"record {metric}"
            if reason.k == 1:
                return f"best {metric}"
            return f"best {reason.k} {metric}"
        case Every(steps):
            return f"every {steps}"
    return reason
