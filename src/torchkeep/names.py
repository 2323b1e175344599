"""Choosing names by prefix or glob."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torchkeep.errors import UsageError


def as_names(argument: str, names: str | Iterable[str] | None) -> list[str]:
    """One name is taken as a list of one, and not of its letters."""
    given = [names] if isinstance(names, str) else [] if names is None else names
    found = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(name, str) for name in found):
        raise UsageError(f"{argument} takes a list of names, not {names!r:.80}.")
    return found


def has_prefix(name: str, prefix: str) -> bool:
    """On whole segments: "head" covers "head.weight", and not "header.weight"."""
    prefix = prefix.rstrip(".")
    return not prefix or name == prefix or name.startswith(prefix + ".")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A glob, like a prefix, covers all that lies under what it matches."""
    return any(
        has_prefix(name, pattern) or fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")
        for pattern in patterns
    )


def listed(names: Iterable[object], most: int = 5) -> str:
    """For a message."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")
