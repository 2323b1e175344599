"""The front ends reword advice by replacing its text, which would stop working unseen if that text were edited."""

import ast
from pathlib import Path

import pytest

import torchkeep as tk

SOURCE = Path(tk.__file__).parent
TABLES = {"lightning/ckpt_dict.py": "_ADVICE", "transformers/trainer_settings.py": "ADVICE"}


def nodes_in(path):
    return ast.walk(ast.parse(path.read_bytes()))


@pytest.fixture(scope="module")
def strings():
    """Every string in the packages that the front ends call."""
    paths = [path for path in SOURCE.glob("*/**/*.py") if path.parent.name not in ("lightning", "transformers")]
    return "\n".join(str(node.value) for path in paths for node in nodes_in(path) if isinstance(node, ast.Constant))


@pytest.mark.parametrize(("file", "name"), TABLES.items())
def test_all_advice_that_is_reworded_is_still_given(strings, file, name):
    assignments = [node for node in nodes_in(SOURCE / file) if isinstance(node, ast.Assign)]
    [table] = [node.value for node in assignments if ast.unparse(node.targets[0]) == name]
    assert [key.value for key in table.keys if key.value not in strings] == []
