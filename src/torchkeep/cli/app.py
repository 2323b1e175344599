"""Putting the verbs together, and turning what they raise into a message and an exit status."""

import logging
import os
import sys
import warnings
from importlib import import_module
from typing import Any

import typer

from torchkeep.cli import output
from torchkeep.errors import DamagedError, TorchkeepError, TorchkeepWarning

VERBS = ("ls", "inspect", "verify", "diff", "convert", "average", "prune", "sync", "import", "check")


def build() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        help="See, check and reshape PyTorch checkpoints.",
        epilog="Exit status: 0 for fine, 1 for damage or a difference found, 2 for could not run.",
    )
    for verb in VERBS:
        module = import_module(f"torchkeep.cli.{'import_' if verb == 'import' else verb}")
        app.command(verb, epilog=f"\b\nExample:\n  {module.EXAMPLE}", no_args_is_help=True)(module.command)
    return app


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", lambda **_: None)(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", TorchkeepWarning)
            warnings.showwarning = _show_warning
            build()(prog_name="torchkeep")
    except (TorchkeepError, OSError, MemoryError) as error:
        if isinstance(error, BrokenPipeError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(output.COULD_NOT_RUN)
        output.complain(str(error) or "There is not enough memory for that.")
        sys.exit(output.FOUND if isinstance(error, DamagedError) else output.COULD_NOT_RUN)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    output.complain(f"Warning: {message}")
