"""Tied weights: several names for one tensor. In a state dict or a saved tree, they have the very same object."""

from collections.abc import Iterable, Mapping
from typing import Any


def ties_in(weights: Mapping[str, Any]) -> list[list[str]]:
    """Return the names of each tensor that has more than one."""
    names_of: dict[int, list[str]] = {}
    for name, value in weights.items():
        if hasattr(value, "shape"):
            names_of.setdefault(id(value), []).append(name)
    return [names for names in names_of.values() if len(names) > 1]


def with_ties_filled(weights: Mapping[str, Any], ties: Iterable[list[str]]) -> dict[str, Any]:
    """Return the weights with all the names of each tie of which they have at least one."""
    filled = dict(weights)
    for names in ties:
        present = [name for name in names if name in filled]
        if present:
            filled |= {name: filled[present[0]] for name in names if name not in filled}
    return filled
