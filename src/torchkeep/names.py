"""Checks, matches and lists dotted names, such as those of a model's weights, and the names of arguments."""

import inspect
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torchkeep.errors import UsageError


def as_names(argument: str, names: str | Iterable[str] | None) -> list[str]:
    """Return what the user gave for `argument` as a list of names. A string is one name, and `None` is none."""
    if names is None:
        return []
    if isinstance(names, str):
        return [names]
    if isinstance(names, Iterable):
        given = list(names)
        if all(isinstance(name, str) for name in given):
            return given
    raise UsageError(f"{argument} takes a list of names, not {names!r:.80}.")


def refuse_unknown_options(caller: str, options: Iterable[str], function: Callable[..., object]) -> None:
    """Raise if `caller` was given an option to pass on that `function` does not take by keyword."""
    parameters = inspect.signature(function).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    unknown = sorted(set(options).difference(known))
    if unknown:
        raise UsageError(
            f"{caller} has no option {listed(unknown)}. Rules for what to keep go in keep=[...]. "
            f"The options of a Checkpointer are {', '.join(known)}."
        )


def has_prefix(name: str, prefix: str) -> bool:
    """Return whether the name begins with these whole segments: "head" covers "head.weight", but not "header.bias"."""
    prefix = prefix.rstrip(".")
    return not prefix or name == prefix or name.startswith(prefix + ".")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether any pattern covers the name. A prefix or a glob covers all that lies under what it matches."""
    return any(
        has_prefix(name, pattern) or fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")
        for pattern in patterns
    )


def in_natural_order(path: str) -> list[str]:
    """Return a sort key that puts "run-2" before "run-10", and keeps the paths in one folder together."""
    return re.sub(r"\d+", lambda digits: digits.group().zfill(20), path).split("/")


def listed(names: Iterable[object], most: int = 5) -> str:
    """Join the first few names for a message, as in "a, b and 3 more"."""
    words = [str(name) for name in names]
    text = ", ".join(words[:most])
    if len(words) > most:
        text += f" and {len(words) - most:,} more"
    return text
