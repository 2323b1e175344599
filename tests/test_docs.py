"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import sys
import types
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchkeep as tk
from tests import transcripts
from tests.deepspeed_runs import starting
from tests.processes import in_new_process
from tests.transcripts import FENCE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A newcomer pastes from these, so their scripts get no names from outside and run in a real shell.
FIRST_PAGES = [ROOT / "README.md", ROOT / "docs/tutorial.md"]


def examples(page):
    """Each Python block, padded so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start("code")) + re.sub(f"(?m)^{block['indent']}", "", block["code"])
        for block in FENCE.finditer(text)
        if block["language"] in ("python", "py")
    ]


def given_names():
    """All that an example may use without defining it."""
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    dataset = TensorDataset(torch.randn(128, 8), torch.randint(2, (128,)))

    def train_step(batch):
        inputs, labels = batch
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    def validate():
        inputs, labels = dataset.tensors
        return nn.functional.cross_entropy(model(inputs), labels).item()

    return {
        "torch": torch,
        "nn": nn,
        "tk": tk,
        "DataLoader": DataLoader,
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "dataset": dataset,
        "epochs": 2,
        "train_step": train_step,
        "validate": validate,
    }


def run_examples(page, directory):
    os.chdir(directory)
    # A real `__main__`, as in a script: dataclasses and enums are looked up through their module.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(given_names())
    for code in examples(page):
        with pytest.warns(tk.TorchkeepWarning) if "# warns" in code else nullcontext():
            exec(compile(code, str(page), "exec"), vars(main))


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


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page) and page not in FIRST_PAGES], ids=name_of)
def test_examples_run(page, tmp_path):
    if not any("import deepspeed" in code for code in examples(page)):
        in_new_process(run_examples, page, tmp_path)
    elif starting.IS_INSTALLED:
        starting.with_deepspeed(2, run_examples, page, tmp_path)
    else:
        pytest.skip(starting.needs_deepspeed.kwargs["reason"])


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"(?m)^\| \[[^]]+\]\((docs/[\w/]+\.md)\)", prose(ROOT / "README.md")))
    assert linked == {name_of(page) for page in PAGES} - {"README.md", "docs/index.md"}


def test_a_failing_example_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = epochs - 2\n```\n```sh\nls\n```\n- item\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError):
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
