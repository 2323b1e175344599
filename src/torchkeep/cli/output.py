"""Printing. Text from files and users is never markup, and a pipe gets no colour and no cut lines."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from torchkeep.errors import printable

FOUND, COULD_NOT_RUN = 1, 2


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(str(value)).replace("\n", "\\n"), style)


def console() -> Console:
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)


def say(*parts: object) -> None:
    """One line."""
    console().print(Text.assemble(*map(text, parts)), soft_wrap=True)


def complain(message: str) -> None:
    print(printable(message), file=sys.stderr)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that ends in ">" aligns its column to the right."""
    shown = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        right = heading.endswith(">")
        shown.add_column(text(heading.removesuffix(">")), justify="right" if right else "left", overflow="fold")
    for row in rows:
        shown.add_row(*map(text, row))
    out = console()
    for segments in out.render_lines(shown, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line, soft_wrap=True)


def as_json(value: Any) -> None:
    """Strict JSON, in which a number that is not finite is text."""
    print(json.dumps(_strict(value), indent=2, default=str))


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
