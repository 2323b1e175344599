from typing import Annotated, Any

import typer

from torchkeep.catalog import pruning, retention
from torchkeep.catalog.retention import Best, Every, Last, Rule
from torchkeep.cli import arguments, output, runs
from torchkeep.errors import DamagedError, UsageError

EXAMPLE = "torchkeep prune runs/a --last 2 --best val_loss:min:3 --dry-run"


def command(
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
    given = _rules_given(last, best or [], every)
    store, listing = runs.open_run(run)
    head, line = listing.head, listing.line
    for rule in retention.best_rules(given):
        if not any(rule.metric in checkpoint.manifest.metrics for checkpoint in line):
            raise UsageError(f"No checkpoint in {run} has the metric {rule.metric!r}, so nothing was deleted.")
    decisions = []
    if head is not None:
        rules = given or retention.remembered(head.manifest)
        left_behind = []
        if abandoned:  # checkpoints of another run, copied in, are not ours to delete
            left_behind = [
                each for each in listing.by_age if each not in line and each.manifest.run == head.manifest.run
            ]
        decisions = pruning.plan(line, rules, abandoned=left_behind)
    if not dry_run and any(decision.action != "keep" for decision in decisions):
        _verify_newest(decisions)
        failures = pruning.carry_out(decisions, {store: listing}, durable=set())
        if failures:
            raise failures[0].error

    rows = [_describe(decision, is_abandoned=decision.checkpoint not in line) for decision in decisions]
    freed = sum(decision.bytes_freed for decision in decisions)
    if json:
        output.as_json({"dry_run": dry_run, "freed": freed, "checkpoints": rows})
        return
    output.table(["step>", "action", "why"], [(row["step"], row["action"], ", ".join(row["reasons"])) for row in rows])
    output.say(f"{'Would free' if dry_run else 'Freed'} {output.size(freed)}.")


def _rules_given(last: int | None, best: list[str], every: int | None) -> list[Rule]:
    rules: list[Rule] = []
    if last is not None:
        rules.append(Last(last))
    rules += map(_best, best)
    if every is not None:
        rules.append(Every(every))
    return rules


def _verify_newest(decisions: list[pruning.Decision]) -> None:
    """Nothing has read the newest checkpoint lately, and it may be about to become the only one."""
    for decision in decisions:
        if retention.NEWEST in decision.reasons:
            try:
                decision.checkpoint.verify()
            except DamagedError as error:
                if decision.checkpoint.exists():  # otherwise a live run has replaced it
                    raise DamagedError(f"{error} Nothing was deleted: the others may be needed.") from None


def _describe(decision: pruning.Decision, *, is_abandoned: bool) -> dict[str, Any]:
    why_it_goes = "abandoned" if is_abandoned else "no rule wants it"
    return {
        "step": decision.checkpoint.manifest.step,
        "path": str(decision.checkpoint.path),
        "action": decision.action,
        "reasons": runs.in_words(decision.reasons) or [why_it_goes],
        "freed": decision.bytes_freed,
    }


def _best(typed: str) -> Best:
    words = typed.split(":")
    k = int(words.pop()) if len(words) > 2 and words[-1].isdecimal() else 1
    if len(words) < 2 or words[-1] not in ("min", "max"):
        raise UsageError(f"--best takes a metric and its direction, as in val_loss:min or acc:max:3; not {typed!r}.")
    return Best(":".join(words[:-1]), mode=words[-1], k=k)
