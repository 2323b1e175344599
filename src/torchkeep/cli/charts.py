"""Drawing a metric's values by step in the terminal, in Braille characters: each is a grid of two dots by four."""

import itertools
import math
import string
from collections.abc import Collection, Iterable, Mapping

from rich.text import Text

from torchkeep.cli.output import print_line, text, width

_ROWS = 10
_MIN_COLUMNS = 10
_MAX_COLUMNS = 64
_MARGIN = 14
_DOTS_ACROSS = 2
_DOTS_DOWN = 4
_DOT_BITS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_BRAILLE_START = 0x2800
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")

Curve = Mapping[int, float]
"""The value at each step."""


def print_chart(metric: str, history: Curve, kept_steps: Collection[int]) -> None:
    """Draw one run's curve, and mark on the axis the steps that have a checkpoint."""
    curve = _finite(history)
    print_line()
    if not curve:
        print_line(f"{metric} has no finite value to draw.")
        return
    chart = _Chart([*curve, *kept_steps], curve.values())
    chart.draw(curve, _COLOURS[0])
    chart.print(metric, kept_steps)


def print_curves(metric: str, histories: Mapping[str, Curve]) -> None:
    """Draw several runs' curves together. Each ends in a letter, since a pipe has no colours and those soon repeat."""
    curves = {name: curve for name, history in histories.items() if (curve := _finite(history))}
    print_line()
    if not curves:
        print_line(f"{metric} has no finite value to draw.")
        return
    steps = [step for curve in curves.values() for step in curve]
    chart = _Chart(steps, [value for curve in curves.values() for value in curve.values()])
    letters = itertools.chain(string.ascii_letters, itertools.repeat("*"))
    legend = []
    for (name, curve), letter, colour in zip(curves.items(), letters, itertools.cycle(_COLOURS), strict=False):
        chart.draw(curve, colour)
        step = max(curve)
        chart.label(step, curve[step], text(letter, f"bold {colour}"))
        legend.append([text(f"{letter} {name}", colour), f"  {curve[step]:.5g} at step {step}"])
    chart.print(metric)
    for parts in legend:
        print_line(" " * 12, *parts)


class _Chart:
    """A grid of characters that spans the given steps and values."""

    def __init__(self, steps: Collection[int], values: Collection[float]) -> None:
        self._columns = max(min(width() - _MARGIN, _MAX_COLUMNS), _MIN_COLUMNS)
        self._first, self._last = min(steps), max(steps)
        self._low, self._high = min(values), max(values)
        # By row and column.
        self._dots: dict[tuple[int, int], int] = {}
        self._colours: dict[tuple[int, int], str] = {}
        self._labels: dict[tuple[int, int], Text] = {}

    def draw(self, curve: Curve, colour: str) -> None:
        points = [(self._x_of(step), self._y_of(value)) for step, value in curve.items()]
        # The first point is repeated, so that a single one is drawn too.
        for (x0, y0), (x1, y1) in dict.fromkeys(itertools.pairwise([points[0], *points])):
            length = max(abs(x1 - x0), abs(y1 - y0), 1)
            for along in range(length + 1):
                column, dot_column = divmod(x0 + (x1 - x0) * along // length, _DOTS_ACROSS)
                row, dot_row = divmod(y0 + (y1 - y0) * along // length, _DOTS_DOWN)
                self._dots[row, column] = self._dots.get((row, column), 0) | _DOT_BITS[dot_row][dot_column]
                self._colours[row, column] = colour

    def label(self, step: int, value: float, letter: Text) -> None:
        """Put a letter to the right of a point, after any that are there already."""
        row, column = self._y_of(value) // _DOTS_DOWN, self._x_of(step) // _DOTS_ACROSS + 1
        while (row, column) in self._labels:
            column += 1
        self._labels[row, column] = letter

    def print(self, title: str, kept_steps: Iterable[int] = ()) -> None:
        print_line(text(title, "bold"))
        scale = {0: f"{self._high:.4g}", _ROWS - 1: f"{self._low:.4g}"}
        for row in range(_ROWS):
            last_used = max((column for at, column in (*self._dots, *self._labels) if at == row), default=-1)
            print_line(f"{scale.get(row, ''):>10} │", *(self._cell(row, column) for column in range(last_used + 1)))

        axis, note = [text("─")] * self._columns, ""
        for step in kept_steps:
            axis[self._x_of(step) // _DOTS_ACROSS], note = text("▲", "green"), "▲ kept"
        print_line(" " * 11, "└", *axis)
        third = self._columns // 3
        middle = note.center(self._columns - 2 * third)
        print_line(" " * 12, str(self._first).ljust(third), middle, str(self._last).rjust(third))

    def _cell(self, row: int, column: int) -> Text:
        if (row, column) in self._labels:
            return self._labels[row, column]
        if (row, column) in self._dots:
            return text(chr(_BRAILLE_START + self._dots[row, column]), self._colours[row, column])
        return text(" ")

    def _x_of(self, step: int) -> int:
        """In dots from the left."""
        span = (self._last - self._first) or 1
        return round((step - self._first) / span * (_DOTS_ACROSS * self._columns - 1))

    def _y_of(self, value: float) -> int:
        """In dots from the top."""
        span = (self._high / 2 - self._low / 2) or 1  # halved, since the difference of two huge values could overflow
        return round((self._high / 2 - value / 2) / span * (_DOTS_DOWN * _ROWS - 1))


def _finite(history: Curve) -> dict[int, float]:
    return {step: value for step, value in sorted(history.items()) if math.isfinite(value)}
