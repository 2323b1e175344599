"""The report of what a load restored and what did not fit, and its short printed form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torchkeep.errors import printable

_MOST_LINES = 8


@dataclass(repr=False)
class LoadReport:
    """Says which names a load restored and which did not fit. Print it for a short summary.

    Example:
        >>> report = tk.load_weights(nn.Linear(2, 2), {"weight": torch.eye(2)}, strict=False)
        >>> report.loaded, report.missing
        (['weight'], ['bias'])
    """

    source: str = ""
    loaded: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """Live names that the source lacks."""
    unexpected: list[str] = field(default_factory=list)
    """The source's names that nothing live has."""
    mismatched: dict[str, str] = field(default_factory=dict)
    """Names on both sides that do not fit, each with how."""
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.source:
            return "Nothing was loaded"
        total = len(self.loaded) + len(self.missing) + len(self.mismatched)
        lines = [f"Loaded {len(self.loaded):,} of {total:,} from {self.source}", *problem_lines(self)]
        return printable("\n".join(lines + [f"  {note}" for note in self.notes]))

    __repr__ = __str__


def problem_lines(report: LoadReport) -> list[str]:
    """Describe what is missing, is unexpected or does not fit. There are no lines if everything fits."""
    on_both_sides = [*report.loaded, *report.mismatched]
    return [
        *_labelled("missing", _fold(report.missing, on_both_sides)),
        *_labelled("unexpected", _fold(report.unexpected, on_both_sides)),
        *_labelled("does not fit", _misfits(report)),
    ]


def prefixes(name: str) -> Iterator[str]:
    """Yield "a" and "a.b" for the name "a.b.c"."""
    segments = name.split(".")
    return (".".join(segments[:count]) for count in range(1, len(segments)))


def _misfits(report: LoadReport) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in report.mismatched.items():
        by_reason.setdefault(reason, []).append(name)
    texts = []
    for reason, names in by_reason.items():
        if len(names) > 2:
            for_other_reasons = [name for name, other in report.mismatched.items() if other != reason]
            names = _fold(names, [*report.loaded, *report.missing, *for_other_reasons])
        texts += [f"{name}   {reason}" for name in names]
    return texts


def _labelled(label: str, texts: list[str]) -> list[str]:
    if len(texts) > _MOST_LINES + 1:
        texts = [*texts[:_MOST_LINES], "and more like these"]
    return [f"  {label:<12}  {text}".rstrip() for text in texts]


def _fold(names: list[str], others: Iterable[str]) -> list[str]:
    """Shorten a list of names: a prefix that holds none of `others` stands for all that is under it."""
    if not names:
        return []
    shared_prefixes = {prefix for name in others for prefix in prefixes(name)}
    groups: dict[str, list[str]] = {}
    for name in names:
        parent = name.rpartition(".")[0]
        shortest_unshared = next((prefix for prefix in prefixes(name) if prefix not in shared_prefixes), parent)
        groups.setdefault(shortest_unshared, []).append(name)
    return [_as_one_name(group) for group in groups.values()]


def _as_one_name(names: list[str]) -> str:
    """Write several names as "head.{weight,bias}" if they are few, and otherwise as "encoder.* (96 names)"."""
    if len(names) == 1:
        return names[0]
    prefix = _common_prefix(names)
    endings = [name.removeprefix(prefix) for name in names]
    are_few = len(endings) <= 4 and not any("." in ending for ending in endings)
    if prefix and are_few:
        return prefix + "{" + ",".join(endings) + "}"
    if prefix:
        return f"{prefix}* ({len(names):,} names)"
    if are_few:
        return ", ".join(endings)
    return f"{', '.join(endings[:3])}, … ({len(names):,} names)"


def _common_prefix(names: list[str]) -> str:
    """Return the whole segments that all names begin with, each followed by its dot."""
    for prefix in reversed(list(prefixes(names[0]))):
        if all(name.startswith(f"{prefix}.") for name in names):
            return f"{prefix}."
    return ""
