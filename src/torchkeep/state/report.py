"""What a load put where."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torchkeep.errors import printable

_MOST_LINES = 8


@dataclass(repr=False)
class LoadReport:
    """Each of `loaded`, `missing`, `unexpected` and `mismatched` is a collection of names. Print it to read it."""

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
    """Empty if everything fits."""
    fine = report.loaded
    rows = [("missing", name, "") for name in fold(report.missing, [*fine, *report.mismatched])]
    rows += [("unexpected", name, "") for name in fold(report.unexpected, [*fine, *report.mismatched])]
    by_reason: dict[str, list[str]] = {}
    for name, reason in report.mismatched.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        others = [*fine, *report.missing, *(name for name, why in report.mismatched.items() if why != reason)]
        rows += [("does not fit", name, reason) for name in (fold(names, others) if len(names) > 2 else names)]
    lines = []
    for label in dict.fromkeys(row[0] for row in rows):
        own = [f"  {label:<12}  {name}   {reason}".rstrip() for kind, name, reason in rows if kind == label]
        lines += own if len(own) <= _MOST_LINES + 1 else [*own[:_MOST_LINES], f"  {label:<12}  and more like these"]
    return lines


def fold(names: Iterable[str], others: Iterable[str] = ()) -> list[str]:
    """Shorten a list of names: a prefix that holds none of `others` stands for all that is under it."""
    names = list(names)
    if not names:
        return []
    shared = {prefix for name in others for prefix in prefixes(name)}
    groups: dict[str, list[str]] = {}
    for name in names:
        own = next((prefix for prefix in prefixes(name) if prefix not in shared), name.rpartition(".")[0])
        groups.setdefault(own, []).append(name)
    return [_folded(group) for group in groups.values()]


def prefixes(name: str) -> Iterator[str]:
    segments = name.split(".")
    return (".".join(segments[:count]) for count in range(1, len(segments)))


def _folded(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    prefix = next((p + "." for p in reversed([*prefixes(names[0])]) if all(n.startswith(p + ".") for n in names)), "")
    rests = [name.removeprefix(prefix) for name in names]
    if len(rests) <= 4 and not any("." in rest for rest in rests):
        return f"{prefix}{{{','.join(rests)}}}" if prefix else ", ".join(rests)
    return f"{prefix}* ({len(names):,} names)" if prefix else f"{', '.join(rests[:3])}, … ({len(names):,} names)"
