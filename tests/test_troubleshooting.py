"""docs/troubleshooting.md quotes only messages that the source has, and has every warning."""

import ast
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src/torchkeep"
WARNING_FUNCTIONS = {"warn", "_warn", "warn_inexact", "warning", "error"}
# Fewer characters than this do not tell one message from another.
DISTINCTIVE = 15

# These files warn with a text that is put together elsewhere. Each has words of it that the page must quote.
PASSED_ON = {
    "catalog/locations.py": "stays for now",
    "catalog/mirror.py": "is behind",
    "loader/torchdata_private.py": "so the resume may not be exact",
    "state/plan.py": "non-persistent buffers",
    "state/unsaved.py": "which is not saved",
    "tools/model_export.py": "The weights do not fit",
    "training/run.py": "the lines for",
    "training/writer.py": "Saving step",
    "transformers/stock_checkpoints.py": "is not a whole checkpoint",
    "transformers/trainer_start.py": "so nothing is trained",
}


@cache
def trees():
    return {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def quoted_fragments():
    """What the tables have in their column "Message", cut at each `…`, which stands for what varies."""
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    rows = "".join(re.findall(r"(?m)^\| Message \|.*\n((?:\|.*\n)+)", page)).splitlines()
    quotes = [quote for row in rows for _, quote in re.findall(r"(`+)(.+?)\1(?!`)", row.split(" | ")[0])]
    return {piece.strip() for quote in quotes for piece in quote.split("…")}


def texts_in(node):
    return [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def warnings_in(tree):
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if name_of(call.func) in WARNING_FUNCTIONS]


def name_of(function):
    return getattr(function, "id", None) or getattr(function, "attr", None)


def test_every_quote_is_in_the_source():
    source = "\n".join(text for tree in trees().values() for text in texts_in(tree))
    assert sorted(fragment for fragment in quoted_fragments() if fragment not in source) == []


def test_every_warning_is_quoted():
    fragments = quoted_fragments()
    distinctive = [fragment for fragment in fragments if len(fragment) >= DISTINCTIVE]
    unquoted = []
    for file, tree in trees().items():
        for call in warnings_in(tree):
            texts = [text for text in texts_in(call) if len(text.strip()) >= DISTINCTIVE]
            if texts:
                is_quoted = any(fragment in text for fragment in distinctive for text in texts)
            elif file in PASSED_ON:
                is_quoted = any(PASSED_ON[file] in fragment for fragment in fragments)
            else:
                is_quoted = file == "errors.py"  # it defines `warn`
            if not is_quoted:
                unquoted.append(f"{file}:{call.lineno}: {ast.unparse(call)}")
    assert unquoted == []
