"""The verbs that write checkpoints in another form: `convert`, `average` and `import`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from torchkeep.catalog.listing import CheckpointInfo
from torchkeep.catalog.retention import Best
from torchkeep.cli import arguments, output
from torchkeep.errors import UsageError

if TYPE_CHECKING:
    from torchkeep.tools.importing import Original

_DESTINATION_HELP = "A .safetensors or .pt file, or a folder: see --to."

Force = Annotated[bool, typer.Option("--force", help="Replace the destination if it exists.")]

# The options that `convert` and `average` share.
Part = Annotated[str | None, typer.Option(metavar="ENTRY", help="The entry to take, such as ema. [default: the model]")]
Rename = Annotated[list[str] | None, typer.Option(metavar="OLD=NEW", help="Change a prefix. Repeatable.")]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A prefix or glob to keep. Repeatable.")]
Skip = Annotated[list[str] | None, typer.Option(metavar="NAME", help="A prefix or glob to leave out. Repeatable.")]
Dtype = Annotated[str | None, typer.Option(metavar="TYPE", help="Cast floats, as to bfloat16.")]
To = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help="safetensors, pt, hf or torchkeep. [default: by suffix, or torchkeep]"),
]
Config = Annotated[str | None, typer.Option(metavar="PATH", help="The config.json or adapter_config.json to use.")]
ShardSize = Annotated[str | None, typer.Option(metavar="SIZE", help="For a Hugging Face folder. [default: 5GB]")]
Like = Annotated[
    str | None,
    typer.Option(metavar="BASE", help="A Hugging Face folder or hf:// name, to take the config and tokenizer from."),
]
Merge = Annotated[bool, typer.Option("--merge", help="Fold a LoRA adapter into the weights of --like.")]


def convert(
    source: Annotated[str, typer.Argument(metavar="SRC", help=arguments.CHECKPOINT_HELP)],
    destination: Annotated[str, typer.Argument(metavar="DST", help=_DESTINATION_HELP)],
    part: Part = None,
    rename: Rename = None,
    only: Only = None,
    skip: Skip = None,
    dtype: Dtype = None,
    to: To = None,
    config: Config = None,
    like: Like = None,
    merge: Merge = False,
    shard_size: ShardSize = None,
    force: Force = False,
    json: arguments.Json = False,
) -> None:
    """Write a checkpoint in another format."""
    from torchkeep.tools import converting

    path = converting.convert(
        arguments.parse_checkpoint(source),
        destination,
        part=part,
        rename=_parse_renames(rename),
        only=only or None,
        skip=skip or None,
        dtype=dtype,
        to=to,
        config=config,
        like=like,
        merge=merge,
        shard_size=shard_size,
        force=force,
    )
    if json:
        output.print_json({"path": str(path)})
    elif path.is_dir():
        output.print_line("Wrote the folder ", path)
    else:
        output.print_line("Wrote ", path)


def average(
    sources: Annotated[
        list[str], typer.Argument(metavar="SRC...", help="Checkpoints, or a run with --last or --best.")
    ],
    destination: Annotated[str, typer.Option("--output", "-o", metavar="DST", help=_DESTINATION_HELP)],
    last: Annotated[int | None, typer.Option(metavar="K", help="Take the run's newest K.")] = None,
    best: Annotated[int | None, typer.Option(metavar="K", help="Take the run's best K.")] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="For --best. [default: the run's rule]")] = None,
    mode: Annotated[str | None, typer.Option(metavar="min|max", help="Which end of --metric is best.")] = None,
    part: Part = None,
    rename: Rename = None,
    only: Only = None,
    skip: Skip = None,
    dtype: Dtype = None,
    to: To = None,
    config: Config = None,
    like: Like = None,
    merge: Merge = False,
    shard_size: ShardSize = None,
    force: Force = False,
    json: arguments.Json = False,
) -> None:
    """Write the mean of checkpoints' weights."""
    from torchkeep.tools import averaging

    best_rule: int | Best | None = best
    if metric and mode and best is not None:
        best_rule = Best(metric, mode=mode, k=best)
    elif metric or mode:
        raise UsageError("These go together, as in --best 3 --metric val_loss --mode min.")
    # They are chosen here, and not by `average`, so that they can be listed afterwards.
    chosen = averaging.choose_sources([arguments.parse_checkpoint(source) for source in sources], last, best_rule, None)
    names = [str(source.path if isinstance(source, CheckpointInfo) else source) for source in chosen]
    if len(chosen) == 1:
        # `average` wants two sources. A lone one, as from --last 1, is the mean of itself and itself.
        chosen *= 2
    path = averaging.average(
        chosen,
        destination,
        part=part,
        rename=_parse_renames(rename),
        only=only or None,
        skip=skip or None,
        dtype=dtype,
        to=to,
        config=config,
        like=like,
        merge=merge,
        shard_size=shard_size,
        force=force,
    )
    if json:
        output.print_json({"path": str(path), "sources": names})
        return
    output.print_line("Wrote ", path, ", the mean of")
    for name in names:
        output.print_line("  ", name)


def _parse_renames(pairs: list[str] | None) -> dict[str, str] | None:
    """Turn the OLD=NEW values of --rename into a mapping."""
    if not pairs:
        return None
    renames = {}
    for pair in pairs:
        if "=" not in pair:
            raise UsageError(f"--rename takes OLD=NEW, as in encoder=backbone, not {pair!r}.")
        old, new = pair.split("=", 1)
        renames[old] = new
    return renames


def import_(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="Another tool's folder of checkpoints.")],
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run to make.")],
    force: Force = False,
    json: arguments.Json = False,
) -> None:
    """Turn another tool's checkpoints into a run. The originals stay."""
    from torchkeep.tools.importing import import_run

    originals = import_run(directory, run, force=force)
    imported = [original for original in originals if not original.skipped]
    skipped = [original for original in originals if original.skipped]
    if json:
        reasons = [{"name": original.name, "reason": original.skipped} for original in skipped]
        output.print_json({"run": run, "imported": [asdict(original) for original in imported], "skipped": reasons})
    else:
        _print_imported(imported)
        for original in skipped:
            output.print_line("Skipped ", original.name, ": ", original.skipped)
    if any(original.unreadable for original in skipped):
        raise typer.Exit(output.EXIT_PROBLEM_FOUND)


def _print_imported(originals: list["Original"]) -> None:
    rows = []
    for original in originals:
        metrics = "  ".join(f"{name} {value:.5g}" for name, value in original.metrics.items())
        rows.append(
            (original.step, ", ".join([original.name, *original.siblings]), ", ".join(original.entries), metrics)
        )
    output.print_table(("step>", "from", "entries", "metrics"), rows)
    if originals[0].counts_epochs:
        output.print_line("The files have no steps, so each step is the number of epochs completed.")
    left_out = sorted({key for original in originals for key in original.left_out})
    if left_out:
        output.print_line("Only in the originals: ", ", ".join(left_out))
