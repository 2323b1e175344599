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
    given: list[Rule] = [*([] if last is None else [Last(last)]), *map(_best, best or ())]
    given += [] if every is None else [Every(every)]
    _, listing = runs.open_run(run)
    head, line = listing.head, listing.line
    rules = given or (retention.remembered(head.manifest) if head else None)
    for rule in given:
        if isinstance(rule, Best) and not any(rule.metric in found.manifest.metrics for found in line):
            raise UsageError(f"No checkpoint in {run} has the metric {rule.metric!r}, so nothing was deleted.")
    verdicts = pruning.judge_sound(line, rules)
    if abandoned and head:
        # Another run's, copied in, are not ours to delete.
        behind = [c for c in listing.by_age if c not in line and c.manifest.run == head.manifest.run]
        verdicts += [pruning.Verdict(found, [], set()) for found in behind]
    work = [verdict for verdict in verdicts if verdict.changes]
    if work and not dry_run:
        _check_survivors(verdicts)
        for verdict in sorted(work, key=lambda verdict: bool(verdict.entries)):
            pruning.carry_out(verdict, listing)

    rows: list[dict[str, Any]] = [
        {
            "step": found.manifest.step,
            "path": str(found.path),
            "action": "keep" if entries == found.manifest.entries.keys() else "thin" if entries else "delete",
            "reasons": runs.in_words(reasons) or ["no rule wants it" if found in line else "abandoned"],
            "freed": sum(sum(e.files.values()) for name, e in found.manifest.entries.items() if name not in entries),
        }
        for found, reasons, entries in verdicts
    ]
    freed = sum(row["freed"] for row in rows)
    if json:
        output.as_json({"dry_run": dry_run, "freed": freed, "checkpoints": rows})
        return
    output.table(["step>", "action", "why"], [(row["step"], row["action"], ", ".join(row["reasons"])) for row in rows])
    output.say(f"{'Would free' if dry_run else 'Freed'} {output.size(freed)}.")


def _check_survivors(verdicts: list[pruning.Verdict]) -> None:
    """Nothing has read the newest checkpoint lately, and it may be about to become the only one."""
    for found, reasons, _ in verdicts:
        if reasons and found.exists():
            found.store.sync_folder(found.folder)
        if "newest" in reasons:
            try:
                found.verify()
            except DamagedError as error:
                if found.exists():
                    raise DamagedError(f"{error} Nothing was deleted: the others may be needed.") from None


def _best(typed: str) -> Best:
    words = typed.split(":")
    k = int(words.pop()) if len(words) > 2 and words[-1].isdecimal() else 1
    if len(words) < 2 or words[-1] not in ("min", "max"):
        raise UsageError(f"--best takes a metric and its direction, as in val_loss:min or acc:max:3; not {typed!r}.")
    return Best(":".join(words[:-1]), mode=words[-1], k=k)
