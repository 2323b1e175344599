"""Printing lines, tables and JSON.

Text from files and users is never taken for markup or escape codes. A pipe gets no colour and no cut lines.
"""

import json
import math
import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchkeep.errors import printable
from torchkeep.names import listed

EXIT_PROBLEM_FOUND = 1
EXIT_COULD_NOT_RUN = 2

_PIPE_WIDTH = 10_000
_GAP = "  "
_MAX_NAMES_SUGGESTED = 20
_SECONDS_IN = {"d": 86400, "h": 3600, "min": 60}


class StreamToPipe:
    """Stands for stdout or stderr, and drops what is written once nobody reads it, as after `| head`.

    So a verb finishes its work, and its status is about that. rich and click would exit with 1, which means damage.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, data: str) -> int:
        try:
            return self._stream.write(data)
        except BrokenPipeError:
            self._drop_the_rest()
            return len(data)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._drop_the_rest()

    def _drop_the_rest(self) -> None:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def text(value: object, style: str = "") -> Text:
    """Any value as text that is safe to print on one line."""
    if isinstance(value, Text):
        return value
    return Text(printable(str(value)).replace("\n", "\\n"), style)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:  # anything larger would be rounded to four digits
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_age(created: str) -> str:
    try:
        age = datetime.now(timezone.utc) - datetime.fromisoformat(created)
    except (ValueError, TypeError):
        return "?"
    seconds = max(age.total_seconds(), 0)  # the clock of the machine that saved it may be ahead
    for unit, length in _SECONDS_IN.items():
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def some_of(names: Iterable[str]) -> str:
    return listed(sorted(names), _MAX_NAMES_SUGGESTED) or "none"


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def print_line(*parts: object) -> None:
    _console().print(Text.assemble(*map(text, parts)), soft_wrap=True)


def print_error(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with no borders. A heading that ends in ">" aligns its column to the right."""
    to_right = [heading.endswith(">") for heading in headings]
    titles = [text(heading.removesuffix(">"), "bold") for heading in headings]
    cells = [list(map(text, row)) for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(titles, *cells, strict=True)]
    console = _console()
    if sum(widths) + len(_GAP) * (len(widths) - 1) <= console.width:
        # rich takes a millisecond or two for each row, so it is asked only for a table that has to be folded.
        lines = [_padded(row, widths, to_right) for row in (titles, *cells)]
        console.print(Text("\n").join(lines), soft_wrap=True)
        return
    table = Table(box=None, pad_edge=False)
    for title, is_right in zip(titles, to_right, strict=True):
        table.add_column(title, justify="right" if is_right else "left", overflow="fold")
    for row in cells:
        table.add_row(*row)
    # It is printed line by line, to strip the spaces with which rich pads the last column.
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _padded(row: Sequence[Text], widths: Sequence[int], to_right: Sequence[bool]) -> Text:
    line = Text()
    for cell, cell_width, is_right in zip(row, widths, to_right, strict=True):
        padding = " " * (cell_width - cell.cell_len)
        for part in (padding, cell, _GAP) if is_right else (cell, padding, _GAP):
            line.append(part)
    line.rstrip()
    return line


def print_json(value: Any) -> None:
    """Print strict JSON. That has no NaN or infinity, so those are printed as strings."""
    print(json.dumps(_as_strict_json(value), indent=2, default=str))


def width() -> int:
    return _console().width


def _console() -> Console:
    width = None if sys.stdout.isatty() else _PIPE_WIDTH
    return Console(highlight=False, markup=False, emoji=False, width=width)


def _as_strict_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_strict_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
