"""Printing lines, tables, charts and JSON.

Text from files and users is never taken for markup or escape codes. A pipe gets no colour and no cut lines.
"""

import itertools
import json
import math
import os
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchkeep.errors import printable

EXIT_PROBLEM_FOUND = 1
EXIT_COULD_NOT_RUN = 2

_PIPE_WIDTH = 10_000

_CHART_ROWS = 10
_MIN_CHART_COLUMNS = 10
_MAX_CHART_COLUMNS = 64
_CHART_MARGIN = 14
# A chart is drawn in Braille characters, each a grid of dots with one bit for each dot.
_DOTS_ACROSS = 2
_DOTS_DOWN = 4
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_BRAILLE_START = 0x2800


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


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def print_line(*parts: object) -> None:
    _console().print(Text.assemble(*map(text, parts)), soft_wrap=True)


def print_error(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table with no borders. A heading that ends in ">" aligns its column to the right."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        if heading.endswith(">"):
            table.add_column(text(heading.removesuffix(">")), justify="right", overflow="fold")
        else:
            table.add_column(text(heading), justify="left", overflow="fold")
    for row in rows:
        table.add_row(*map(text, row))
    # It is printed line by line, to strip the spaces with which rich pads the last column.
    console = _console()
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def print_json(value: Any) -> None:
    """Print strict JSON. That has no NaN or infinity, so those are printed as strings."""
    print(json.dumps(_as_strict_json(value), indent=2, default=str))


def print_chart(metric: str, history: Mapping[int, float], kept_steps: Collection[int]) -> None:
    """Draw a metric's values by step as a line, and mark on the axis the steps that have a checkpoint."""
    values = {step: value for step, value in sorted(history.items()) if math.isfinite(value)}
    print_line()
    if not values:
        print_line(f"{metric} has no finite value to draw.")
        return
    columns = max(min(_console().width - _CHART_MARGIN, _MAX_CHART_COLUMNS), _MIN_CHART_COLUMNS)
    steps = [*values, *kept_steps]
    first, last = min(steps), max(steps)
    low, high = min(values.values()), max(values.values())

    def x_of(step: int) -> int:
        span = (last - first) or 1
        return round((step - first) / span * (_DOTS_ACROSS * columns - 1))

    def y_of(value: float) -> int:
        span = (high / 2 - low / 2) or 1  # halved, since the difference of two huge values could overflow
        return round((high / 2 - value / 2) / span * (_DOTS_DOWN * _CHART_ROWS - 1))

    print_line(text(metric, "bold"))
    labels = {0: f"{high:.4g}", _CHART_ROWS - 1: f"{low:.4g}"}
    points = [(x_of(step), y_of(value)) for step, value in values.items()]
    for row, characters in enumerate(_draw_line(points, columns)):
        print_line(f"{labels.get(row, ''):>10} │", text(characters, "cyan"))

    axis = [text("─")] * columns
    for step in kept_steps:
        axis[x_of(step) // _DOTS_ACROSS] = text("▲", "green")
    print_line(" " * 11, "└", *axis)
    third = columns // 3
    print_line(" " * 12, str(first).ljust(third), f"{'▲ kept':^{columns - 2 * third}}", str(last).rjust(third))


def _draw_line(points: list[tuple[int, int]], columns: int) -> list[str]:
    """The rows of Braille characters that join the points, whose x and y count dots from the top left."""
    cells = [[0] * columns for _ in range(_CHART_ROWS)]
    # The first point is repeated, so that a single one is drawn too.
    for (x0, y0), (x1, y1) in itertools.pairwise([points[0], *points]):
        length = max(abs(x1 - x0), abs(y1 - y0), 1)
        for along in range(length + 1):
            column, dot_column = divmod(x0 + (x1 - x0) * along // length, _DOTS_ACROSS)
            row, dot_row = divmod(y0 + (y1 - y0) * along // length, _DOTS_DOWN)
            cells[row][column] |= _DOT_BITS[dot_row][dot_column]
    return ["".join(map(_braille, row_of_cells)).rstrip() for row_of_cells in cells]


def _braille(dots: int) -> str:
    return chr(_BRAILLE_START + dots) if dots else " "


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
