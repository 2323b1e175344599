"""Which checkpoints stay. Rules are pure functions of a list, joined by union."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from numbers import Integral
from typing import Any

from torchkeep.errors import UsageError
from torchkeep.manifest.manifest import Manifest


@dataclass(frozen=True)
class Last:
    """Keep the newest `n` checkpoints."""

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("Last's n", self.n, least=1))

    def _select(self, manifests: Sequence[Manifest]) -> Iterable[Manifest]:
        return [manifest for manifest in manifests if manifest.complete][-self.n :]


@dataclass(frozen=True)
class Best:
    """Keep the `k` checkpoints with the best `metric`; with `k=None`, each that set a record.

    `mode` is "min" or "max". With `entries`, the rule wants only those of each.
    """

    metric: str
    _: KW_ONLY
    mode: str
    k: int | None = 1
    entries: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise UsageError(f'Best takes the name of a metric, such as "val_loss", not {self.metric!r:.40}.')
        check_mode(self.mode)
        object.__setattr__(self, "k", None if self.k is None else whole_number("Best's k", self.k, least=1))
        object.__setattr__(self, "entries", _entry_names(self.entries))

    def _cost(self, metrics: dict[str, float]) -> float | None:
        """Lower is better. `None` if there is nothing to go by."""
        value = metrics.get(self.metric, math.nan)
        return None if math.isnan(value) else value if self.mode == "min" else -value

    def _ranked(self, manifests: Iterable[Manifest]) -> list[Manifest]:
        """The best first; of a tie, the earlier."""
        scored = [manifest for manifest in manifests if self._cost(manifest.metrics) is not None]
        return sorted(scored, key=lambda manifest: (self._cost(manifest.metrics), manifest.step))

    def _select(self, manifests: Sequence[Manifest]) -> Iterable[Manifest]:
        if self.k is not None:
            return self._ranked(manifests)[: self.k]
        records: list[Manifest] = []
        for manifest in self._ranked(manifests):
            if not records or manifest.step < records[-1].step:
                records.append(manifest)
        return records


@dataclass(frozen=True)
class Every:
    """Keep the first checkpoint at or after each positive multiple of `steps`; with `entries`, only those of it."""

    steps: int
    _: KW_ONLY
    entries: Sequence[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", whole_number("Every's steps", self.steps, least=1))
        object.__setattr__(self, "entries", _entry_names(self.entries))

    def _select(self, manifests: Sequence[Manifest]) -> Iterable[Manifest]:
        return {m.step // self.steps: m for m in reversed(manifests) if m.step >= self.steps}.values()


Rule = Last | Best | Every
Reason = Rule | str


def as_rules(keep: Rule | Iterable[Rule] | None) -> tuple[Rule, ...] | None:
    if keep is None:
        return None
    rules = tuple(keep) if isinstance(keep, Iterable) else (keep,)
    if not all(isinstance(rule, Rule) for rule in rules):
        raise UsageError(f"`keep` takes rules, as in keep=[torchkeep.Last(3)], or None to keep all; got {keep!r:.80}.")
    return rules


def reasons_to_keep(rules: Sequence[Rule] | None, manifests: Sequence[Manifest]) -> dict[int, list[Reason]]:
    """By step. `manifests` are those of the sound checkpoints, one for each step, oldest first."""
    if rules is None:
        return {manifest.step: ["no rules"] for manifest in manifests}
    reasons: dict[int, list[Reason]] = {}
    for rule in rules:
        for manifest in rule._select(manifests):
            reasons.setdefault(manifest.step, []).append(rule)
    whole = [manifest for manifest in manifests if manifest.complete]
    for manifest in whole[-1:]:
        reasons.setdefault(manifest.step, []).append("newest")
        for finite in [] if manifest.finite else [earlier for earlier in whole if earlier.finite][-1:]:
            reasons.setdefault(finite.step, []).append("last finite")
    return reasons


def entries_to_keep(reasons: Iterable[Reason], manifest: Manifest) -> set[str]:
    wishes = [getattr(reason, "entries", None) or manifest.entries for reason in reasons]
    # A checkpoint that has none of the entries named is from an earlier form of the script, and stays whole.
    return {name for names in wishes for name in (manifest.entries.keys() & names or manifest.entries)}


def to_json(rules: Sequence[Rule] | None) -> list[Any] | None:
    return None if rules is None else [{"rule": type(rule).__name__, **asdict(rule)} for rule in rules]


def remembered(manifest: Manifest) -> tuple[Rule, ...] | None:
    """The rules that a checkpoint was saved under. If a later release wrote them, they are taken to keep all."""
    kinds: dict[str, Any] = {kind.__name__: kind for kind in (Last, Best, Every)}
    try:
        return tuple(kinds[rule["rule"]](**{k: v for k, v in rule.items() if k != "rule"}) for rule in manifest.keep)
    except (TypeError, LookupError, AttributeError, UsageError):
        return None


def check_mode(mode: object) -> None:
    if mode not in ("min", "max"):
        raise UsageError(f'mode= is "min" or "max", not {mode!r:.40}.')


def whole_number(what: str, value: object, *, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r:.40}.")
    return int(value)


def _entry_names(entries: object) -> tuple[str, ...] | None:
    if entries is None:
        return None
    names = tuple(entries) if isinstance(entries, Iterable) and not isinstance(entries, str) else (entries,)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f'entries= lists entries of the state, as in ["model"], not {entries!r:.80}.')
    return names
