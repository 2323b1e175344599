"""Which checkpoints stay. Rules are pure functions of a list, joined by union."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from torchkeep.errors import UsageError
from torchkeep.manifest.manifest import Manifest


@dataclass(frozen=True)
class Last:
    """Keep the newest `n` checkpoints."""

    n: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole_number("Last's n", self.n, least=1))

    def _select(self, manifests: Sequence[Manifest]) -> Iterable[Manifest]:
        return manifests[-self.n :]


Rule = Last


def as_rules(keep: Rule | Iterable[Rule] | None) -> tuple[Rule, ...] | None:
    if keep is None:
        return None
    rules = tuple(keep) if isinstance(keep, Iterable) else (keep,)
    if not all(isinstance(rule, Rule) for rule in rules):
        raise UsageError(f"`keep` takes rules, as in keep=[torchkeep.Last(3)], or None to keep all; got {keep!r:.80}.")
    return rules


def wanted_steps(rules: Sequence[Rule] | None, manifests: Sequence[Manifest]) -> set[int]:
    """`manifests` are those of the sound checkpoints, one for each step, oldest first."""
    if rules is None:
        return {manifest.step for manifest in manifests}
    return {manifest.step for rule in (Last(1), *rules) for manifest in rule._select(manifests)}


def whole_number(what: str, value: object, *, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise UsageError(f"{what} must be a whole number of at least {least}, not {value!r:.40}.")
    return int(value)
