"""The shape of the source. The layers are checked by `lint-imports`, and private access by ruff."""

import ast
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp

import torchkeep as tk

FILES = sorted(Path(tk.__file__).parent.rglob("*.py"))


def circle_in(imports):
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def repeated(names):
    return sorted(name for name, count in Counter(names).items() if count > 1)


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checking alone, count too."""
    graph = grimp.build_graph("torchkeep", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "torchkeep.training.checkpointer" in imports["torchkeep"], "this import is for type checking alone"
    assert circle_in(imports) is None


def test_a_circle_is_noticed():
    assert circle_in({"a": {"b"}, "b": {"a"}}) == ["a", "b", "a"]


def test_a_file_name_has_one_meaning():
    assert repeated(path.name for path in FILES if path.name != "__init__.py") == []


def test_a_class_name_has_one_meaning():
    definitions = [node for path in FILES for node in ast.parse(path.read_bytes()).body]
    assert repeated(node.name for node in definitions if isinstance(node, ast.ClassDef) and node.name[0] != "_") == []
