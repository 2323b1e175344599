"""Checkpoints that other people saved. They are not ours to distribute, so they lie beside the repository."""

import warnings
from pathlib import Path

import pytest
import torch

import torchkeep as tk
from tests.sameness import assert_same

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
FILES = sorted(path for path in CORPUS.rglob("*") if path.is_file())
REFUSALS = {
    "*.md": "is text",
    "*.json": "is JSON",
    "lfs-pointer-*": "Git LFS pointer",
    "*.distcp": "torch.distributed.checkpoint",
}

pytestmark = pytest.mark.skipif(not FILES, reason="there is no corpus of checkpoints beside the repository")


def refusal(path):
    return next((message for pattern, message in REFUSALS.items() if path.match(pattern)), None)


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.relative_to(CORPUS).as_posix())


def safely_loaded(path):
    """What torch reads without running the file's code, or None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except Exception:
            return None


def leaves(value, seen):
    if isinstance(value, tk.Record):
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            yield from leaves([value.fields, value.args], seen)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, seen)
    else:
        yield value


@each([path for path in FILES if refusal(path)])
def test_a_file_that_is_no_checkpoint_is_called_what_it_is(path):
    with pytest.raises(tk.UnsupportedError, match=refusal(path)):
        tk.read(path)


@each([path for path in FILES if not refusal(path)])
def test_a_checkpoint_reads_and_equals_what_torch_can_read_of_it(path):
    contents = tk.read(path)
    if (expected := safely_loaded(path)) is not None:
        assert_same(contents, expected)
    for leaf in leaves(contents, set()):
        assert not type(leaf).__module__.startswith("torchkeep") or type(leaf) is tk.Record
        if isinstance(leaf, torch.Tensor):
            assert leaf.device.type == "cpu"
        if isinstance(leaf, tk.Record) and (leaf.args or leaf.fields):
            assert not leaf.class_name.startswith(("numpy.", "torch._utils.", "pathlib.", "argparse.", "collections."))


@each(sorted({path.parent for path in FILES} - {CORPUS}))
def test_a_folder_reads_to_tensors(path):
    assert any(isinstance(leaf, torch.Tensor) for leaf in leaves(tk.read(path), set()))
