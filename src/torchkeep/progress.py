"""A progress bar on a terminal, and nothing anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchkeep.errors import printable

Advance = Callable[[int], object]
"""Takes the number of bytes just done."""


def unseen(count: int) -> None:
    pass


@contextmanager
def bar(label: str, total: int | None) -> Iterator[Advance]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield unseen
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        *(progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as shown:
        task = shown.add_task(printable(label), total=total)
        yield lambda count: shown.advance(task, count)
