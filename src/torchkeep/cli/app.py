"""The entry point: puts the verbs together, and turns what they raise into a message and an exit status."""

import logging
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import Any, NamedTuple

import typer

from torchkeep.cli import converting_verbs, examining_verbs, output, run_verbs
from torchkeep.errors import DamagedError, TorchkeepError, TorchkeepWarning


class Verb(NamedTuple):
    function: Callable[..., None]
    """Its docstring and its parameters are the verb's help."""
    example: str
    """The words that follow the verb in the example at the end of its help."""


VERBS = {
    "ls": Verb(run_verbs.ls, "runs/a --plot val_loss"),
    "inspect": Verb(examining_verbs.inspect, "resnet50.pth --stats"),
    "verify": Verb(examining_verbs.verify, "runs/a"),
    "diff": Verb(examining_verbs.diff, "runs/a@best runs/a@last"),
    "convert": Verb(converting_verbs.convert, "runs/a@best model.safetensors --part ema --dtype bfloat16"),
    "average": Verb(converting_verbs.average, "runs/a --last 5 -o mean.safetensors"),
    "prune": Verb(run_verbs.prune, "runs/a --last 2 --best val_loss:min:3 --dry-run"),
    "rewind": Verb(run_verbs.rewind, "runs/a 1200"),
    "sync": Verb(run_verbs.sync, "runs s3://bucket/runs"),
    "import": Verb(converting_verbs.import_, "lightning_logs/version_0 runs/a"),
    "check": Verb(examining_verbs.check, "-- python train.py --out {dir}"),
}


def main() -> None:
    # A name in a checkpoint may have characters that the terminal's encoding lacks.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    out, err = output.StreamToPipe(sys.stdout), output.StreamToPipe(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        logging.basicConfig(format="%(message)s")
        try:
            _run_verb()
        finally:
            out.flush()  # Python's own flush, at exit, would change the status if the pipe is closed


def _run_verb() -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", TorchkeepWarning)
            warnings.showwarning = _show_warning
            _build_app()(prog_name="torchkeep")
    except DamagedError as error:
        output.print_error(str(error))
        sys.exit(output.EXIT_PROBLEM_FOUND)
    except (TorchkeepError, OSError, MemoryError) as error:
        output.print_error(str(error) or "There is not enough memory for that.")  # a MemoryError has no text
        sys.exit(output.EXIT_COULD_NOT_RUN)


def _build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        help="See, check and reshape PyTorch checkpoints.",
        epilog="Exit status: 0 for fine, 1 for damage or a difference found, 2 for could not run.",
    )
    for name, verb in VERBS.items():
        epilog = f"\b\nExample:\n  torchkeep {name} {verb.example}"  # "\b" stops the paragraph from being wrapped
        app.command(name, epilog=epilog, no_args_is_help=True)(verb.function)
    return app


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    output.print_error(f"Warning: {message}")
