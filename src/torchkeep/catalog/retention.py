"""The rules that say which checkpoints stay. A checkpoint stays if any rule wants it.

Each rule is a pure function of a list of manifests, and deleting what it does not select never changes what it selects.
"""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from numbers import Integral
from typing import Any

from torchkeep.errors import UsageError
from torchkeep.manifest.manifest import Manifest


@dataclass(frozen=True)
class Last:
    """Keep the newest `n` checkpoints.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}, keep=[tk.Last(2)]) as ckpt:
        ...     for step in (1, 2, 3):
        ...         ckpt.save(step)
        >>> [checkpoint.step for checkpoint in tk.checkpoints("run")]
        [2, 3]
    """

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("Last's n", self.n, least=1))


@dataclass(frozen=True)
class Best:
    """Keep the `k` checkpoints with the best `metric`; with `k=None`, each that set a record.

    `mode` is "min" or "max". With `entries`, only those entries of each checkpoint are kept for this rule.

    `pending` is for a metric that comes later, by `report`: up to that many of the newest checkpoints that do not have
    it yet are kept too, with all their entries.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}, keep=[tk.Best("loss", mode="min")]) as ckpt:
        ...     for step, loss in [(1, 0.9), (2, 0.4), (3, 0.6)]:
        ...         ckpt.save(step, metrics={"loss": loss})
        >>> tk.find("run", "best").step
        2
    """

    metric: str
    _: KW_ONLY
    mode: str
    k: int | None = 1
    entries: Sequence[str] | None = None
    pending: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise UsageError(f'Best takes the name of a metric, such as "val_loss", not {self.metric!r:.40}.')
        check_mode(self.mode)
        if self.k is not None:
            object.__setattr__(self, "k", whole_number("Best's k", self.k, least=1))
        object.__setattr__(self, "pending", whole_number("Best's pending", self.pending, least=0))
        object.__setattr__(self, "entries", _entry_names(self.entries))


@dataclass(frozen=True)
class Every:
    """Keep the first checkpoint at or after each positive multiple of `steps`; with `entries`, only those entries.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}, keep=[tk.Every(100)]) as ckpt:
        ...     for step in (60, 120, 180, 240):
        ...         ckpt.save(step)
        >>> [checkpoint.step for checkpoint in tk.checkpoints("run")]
        [120, 240]
    """

    steps: int
    _: KW_ONLY
    entries: Sequence[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", whole_number("Every's steps", self.steps, least=1))
        object.__setattr__(self, "entries", _entry_names(self.entries))


Rule = Last | Best | Every
Reason = Rule | str
"""Why a checkpoint stays: a rule, or a few words such as `NEWEST`."""

NEWEST = "newest"
LAST_FINITE = "last finite"


def as_rules(keep: Rule | Iterable[Rule] | None) -> tuple[Rule, ...] | None:
    """Check a `keep=` argument. `None` means that all checkpoints stay."""
    if keep is None:
        return None
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(keep):  # as Hydra passes the rules that it builds
        return as_rules(omegaconf.OmegaConf.to_object(keep))
    rules = tuple(keep) if isinstance(keep, Iterable) else (keep,)
    if not all(isinstance(rule, Rule) for rule in rules):
        raise UsageError(f"`keep` takes rules, as in keep=[torchkeep.Last(3)], or None to keep all; got {keep!r:.80}.")
    return rules


def best_rules(rules: Iterable[Rule] | None) -> list[Best]:
    return [rule for rule in rules or () if isinstance(rule, Best)]


def cost(rule: Best, metrics: Mapping[str, float]) -> float | None:
    """The rule's metric, signed so that lower is better; `None` if it is absent or NaN."""
    value = metrics.get(rule.metric, math.nan)
    if math.isnan(value):
        return None
    return value if rule.mode == "min" else -value


def ranked(rule: Best, manifests: Iterable[Manifest]) -> list[Manifest]:
    """Those that have the rule's metric, the best first. Of two that tie, the earlier comes first."""
    scored = [manifest for manifest in manifests if cost(rule, manifest.metrics) is not None]
    return sorted(scored, key=lambda manifest: (cost(rule, manifest.metrics), manifest.step))


def reasons_to_keep(rules: Sequence[Rule] | None, manifests: Sequence[Manifest]) -> dict[int, list[Reason]]:
    """For each step that stays, why. `manifests` are those of the sound checkpoints, one a step, oldest first."""
    if rules is None:
        return {manifest.step: ["no rules"] for manifest in manifests}
    reasons: dict[int, list[Reason]] = {}
    for rule in rules:
        for manifest in _selected_by(rule, manifests):
            reasons.setdefault(manifest.step, []).append(rule)
    for rule in best_rules(rules):
        if rule.pending:
            unscored = [manifest for manifest in manifests if rule.metric not in manifest.metrics]
            for manifest in unscored[-rule.pending :]:
                reasons.setdefault(manifest.step, []).append(f"pending {rule.metric}")

    # Whatever the rules say, the run must be able to resume, and to go back to before it diverged.
    complete = [manifest for manifest in manifests if manifest.complete]
    if complete:
        newest = complete[-1]
        reasons.setdefault(newest.step, []).append(NEWEST)
        finite = [manifest for manifest in complete if manifest.finite]
        if finite and not newest.finite:
            reasons.setdefault(finite[-1].step, []).append(LAST_FINITE)
    return reasons


def entries_to_keep(reasons: Iterable[Reason], manifest: Manifest) -> set[str]:
    kept: set[str] = set()
    for reason in reasons:
        named = manifest.entries.keys() & entries_named_by(reason)
        # A checkpoint that has none of the entries named is from an earlier form of the script, and stays whole.
        kept.update(named or manifest.entries)
    return kept


def entries_named_by(reason: Reason) -> Sequence[str]:
    """Empty for a reason that wants the whole checkpoint."""
    if isinstance(reason, Best | Every):
        return reason.entries or ()
    return ()


def to_json(rules: Sequence[Rule] | None) -> list[Any] | None:
    if rules is None:
        return None
    stored = [{"rule": type(rule).__name__, **asdict(rule)} for rule in rules]
    for fields in stored:
        if fields.get("pending") == 0:  # a release without `pending` can then still follow the rule
            del fields["pending"]
    return stored


def remembered(manifest: Manifest) -> tuple[Rule, ...] | None:
    """The rules that a checkpoint was saved under. Rules that this release cannot read are taken to keep all."""
    classes: dict[str, Any] = {kind.__name__: kind for kind in (Last, Best, Every)}
    rules = []
    try:
        for stored in manifest.keep:
            arguments = {name: value for name, value in stored.items() if name != "rule"}
            rules.append(classes[stored["rule"]](**arguments))
    except (TypeError, LookupError, AttributeError, UsageError):
        return None
    return tuple(rules)


def check_mode(mode: object) -> None:
    if mode not in ("min", "max"):
        raise UsageError(f'mode= is "min" or "max", not {mode!r:.40}.')


def whole_number(what: str, value: object, *, least: int) -> int:
    """Check an argument that counts something. `what` names it in the error."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r:.40}.")
    return int(value)


def _selected_by(rule: Rule, manifests: Sequence[Manifest]) -> Iterable[Manifest]:
    if isinstance(rule, Last):
        return [manifest for manifest in manifests if manifest.complete][-rule.n :]
    if isinstance(rule, Every):
        first_of_period: dict[int, Manifest] = {}
        for manifest in manifests:
            if manifest.step >= rule.steps:
                first_of_period.setdefault(manifest.step // rule.steps, manifest)
        return first_of_period.values()
    if rule.k is not None:
        return ranked(rule, manifests)[: rule.k]
    # A checkpoint set a record if it is older than every better one.
    records: list[Manifest] = []
    for manifest in ranked(rule, manifests):
        if not records or manifest.step < records[-1].step:
            records.append(manifest)
    return records


def _entry_names(entries: object) -> tuple[str, ...] | None:
    if entries is None:
        return None
    names: tuple[Any, ...] = (entries,)
    if isinstance(entries, Iterable) and not isinstance(entries, str):
        names = tuple(entries)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f'entries= lists entries of the state, as in ["model"], not {entries!r:.80}.')
    return names
