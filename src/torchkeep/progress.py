"""Shows a progress bar on a terminal, and nothing anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchkeep.errors import printable

Advance = Callable[[int], object]
"""A function that moves a bar on by the number of bytes just done."""


def no_progress(count: int) -> None:
    """Do nothing. This is the `Advance` for work that has no bar."""


@contextmanager
def bar(label: str, total: int | None) -> Iterator[Advance]:
    """Show a bar for `total` bytes while the block runs, and give the function that moves it on."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield no_progress
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        task = display.add_task(printable(label), total=total)
        yield lambda count: display.advance(task, count)
