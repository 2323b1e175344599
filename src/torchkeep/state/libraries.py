"""Recognising the objects of other libraries without importing those, which may be absent or slow to import."""

import sys
from typing import Any


def class_if_imported(module: str, name: str) -> Any:
    """Return a class for `isinstance`. If its module is not imported, return `()`, of which nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def is_imported(module: str) -> bool:
    """A script may block an import by putting `None` in the module's place."""
    return sys.modules.get(module) is not None


def package_name(module: object) -> str:
    """Return "torch" for the module name "torch.nn.modules"."""
    return str(module).partition(".")[0]
