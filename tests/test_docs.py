"""The examples in the README and the docs run, and their links lead somewhere."""

import re
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests import transcripts
from tests.deepspeed_runs import starting
from tests.page_examples import run_examples
from tests.processes import in_new_process
from tests.transcripts import FENCE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A newcomer pastes from these, so their commands run in a real shell.
FIRST_PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md"]


def has_python(page):
    return "```python" in page.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ +(.+)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    inline, references = re.findall(r"\]\(([^)\s]+)", text), re.findall(r"(?m)^\[[^\]^]+\]: +(\S+)", text)
    broken = []
    for link in inline + references:
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and target.suffix == ".md" and url.fragment not in anchors(target)):
            broken.append(link)
    return broken


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("page", FIRST_PAGES, ids=name_of)
def test_a_page_for_newcomers_can_be_followed_in_an_empty_folder(page, tmp_path):
    assert transcripts.follow(page, tmp_path) > 0


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if has_python(page) and page not in FIRST_PAGES], ids=name_of)
def test_examples_run(page, tmp_path):
    if "import deepspeed" not in page.read_text(encoding="utf-8"):
        in_new_process(run_examples, page, tmp_path)
    elif starting.IS_INSTALLED:
        starting.with_deepspeed(2, run_examples, page, tmp_path)
    else:
        pytest.skip(starting.needs_deepspeed.kwargs["reason"])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"(?m)^\| \[[^]]+\]\((docs/[\w/-]+\.md)\)", prose(ROOT / "README.md")))
    assert linked == {name_of(page) for page in PAGES} - {"README.md", "docs/index.md"}


def test_a_failing_example_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```sh\nls\n```\n- item\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError):
        in_new_process(run_examples, page, tmp_path)


@pytest.mark.parametrize(
    "blocks",
    [
        "```python\nprint('step 10')\n```\n```text\nstep 20\n```\n",
        "```python\n# a.py\nprint('step 10')\n```\n```console\n$ python a.py\nstep 20\n```\n",
        "```python\nimport torchkeep as tk\ntk.read('absent')\n```\n",
    ],
    ids=["a block", "a command", "an error that is not shown"],
)
def test_an_example_that_prints_something_else_is_noticed(blocks, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(blocks)
    with pytest.raises(AssertionError, match="does not show what"):
        in_new_process(run_examples, page, tmp_path)


@pytest.mark.parametrize(
    ("printed", "agrees"),
    [("From step 30, loss 0.25", True), ("From step 0, loss 0.5", False), ("From step 60, loss 0.5 Warning", False)],
)
def test_a_command_that_prints_something_else_is_noticed(printed, agrees, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```console\n$ echo {printed} >&2\nFrom step 60, loss 0.5\n```\n")
    with nullcontext() if agrees else pytest.raises(AssertionError, match="but it printed"):
        transcripts.follow(page, tmp_path)


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `save` call\n[a](page.md#the-save-call) [b](gone.md) [c](#gone) [d](https://example.org)\n")
    assert broken_links(page) == ["gone.md", "#gone"]
