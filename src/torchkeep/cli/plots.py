"""A line chart in Braille characters, which have two by four dots each."""

import itertools
import math
from collections.abc import Collection, Mapping

from torchkeep.cli import output

_ROWS, _WIDEST = 10, 64
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))


def draw(name: str, history: Mapping[int, float], kept: Collection[int]) -> None:
    points = sorted((step, value) for step, value in history.items() if math.isfinite(value))
    output.say()
    if not points:
        output.say(f"{name} has no finite value to draw.")
        return
    columns = max(min(output.console().width - 14, _WIDEST), 10)
    first, last = min([points[0][0], *kept]), max([points[-1][0], *kept])
    low, high = min(value for _, value in points), max(value for _, value in points)

    def across(step: int) -> int:
        return round((step - first) / (last - first or 1) * (2 * columns - 1))

    def down(value: float) -> int:
        return round((high / 2 - value / 2) / (high / 2 - low / 2 or 1) * (4 * _ROWS - 1))

    cells = [[0] * columns for _ in range(_ROWS)]
    places = [(across(step), down(value)) for step, value in points]
    for (x0, y0), (x1, y1) in itertools.pairwise([places[0], *places]):
        length = max(abs(x1 - x0), abs(y1 - y0), 1)
        for x, y in ((x0 + (x1 - x0) * t // length, y0 + (y1 - y0) * t // length) for t in range(length + 1)):
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]

    output.say(output.text(name, "bold"))
    for index, row in enumerate(cells):
        label = f"{high:.4g}" if index == 0 else f"{low:.4g}" if index == _ROWS - 1 else ""
        line = "".join(chr(0x2800 + dots) if dots else " " for dots in row).rstrip()
        output.say(f"{label:>10} │", output.text(line, "cyan"))
    marked = {across(step) // 2 for step in kept}
    output.say(" " * 11 + "└", *(output.text("▲", "green") if at in marked else "─" for at in range(columns)))
    output.say(f"{'':12}{first:<{columns // 3}}{'▲ kept':^{columns - 2 * (columns // 3)}}{last:>{columns // 3}}")
