"""What a script reports with a save, and the best of it."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from torchkeep.catalog.retention import Best, Rule
from torchkeep.errors import UsageError, warn
from torchkeep.manifest.manifest import Extreme, Extremes, Manifest
from torchkeep.names import listed

_PATIENCE = 3


def as_numbers(metrics: Mapping[str, Any] | None, prefix: str = "") -> dict[str, float]:
    """Tensors and NumPy scalars become numbers, `None` is left out, and nested names are joined with "/"."""
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f'metrics= maps names to numbers, as in {{"val_loss": 0.3}}; got {metrics!r:.80}.')
    numbers: dict[str, float] = {}
    for key, value in (metrics or {}).items():
        if not isinstance(key, str) and not prefix:
            raise UsageError(f"The name of a metric must be text, and {key!r:.40} is not.")
        name = f"{prefix}{key}"
        if type(value) is float:
            numbers[name] = value
        elif isinstance(value, Mapping):
            numbers.update(as_numbers(value, f"{name}/"))
        elif value is not None:
            number = value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value
            if not isinstance(number, Real):
                raise UsageError(
                    f"The metric {name!r} must be one number, not {value!r:.80}. Reduce it, or leave it out."
                )
            numbers[name] = int(number) if isinstance(number, Integral) else float(number)
    return numbers


def extremes_with(extremes: Extremes, metrics: dict[str, float], step: int, epoch: int | None) -> Extremes:
    """NaN is never an extreme, and the earlier of a tie stays."""
    updated = dict(extremes)  # a manifest on its way to storage holds the old one
    for name, value in metrics.items():
        known = updated.get(name)
        if not math.isnan(value) and (known is None or not known["min"].value <= value <= known["max"].value):
            new = Extreme(value, step, epoch)
            updated[name] = {
                "min": known["min"] if known and known["min"].value <= value else new,
                "max": known["max"] if known and known["max"].value >= value else new,
            }
    return updated


class Scoreboard:
    """The extremes of all that was reported, and what the `Best` rules make of the next report."""

    def __init__(self, rules: Sequence[Rule] | None) -> None:
        self._rules = [rule for rule in rules or () if isinstance(rule, Best)]
        self._awaited = {rule.metric for rule in self._rules}
        self._arrived: set[str] = set()
        self._reports = 0
        self.continue_from(None, [])

    def continue_from(self, parent: Manifest | None, leaders: list[Manifest]) -> None:
        self.extremes: Extremes = parent.extremes if parent else {}
        self._awaited -= self.extremes.keys()
        self.leaders = leaders
        """The saved checkpoints that a new best has to beat."""

    def report(self, metrics: dict[str, float], step: int, epoch: int | None) -> None:
        self.extremes = extremes_with(self.extremes, metrics, step, epoch)
        if self._awaited:
            self._awaited -= metrics.keys()
            self._arrived |= metrics.keys()
            self._reports += 1

    def weigh(self, metrics: Mapping[str, Any], step: int) -> tuple[dict[str, float], bool]:
        """The metrics as numbers, and whether a `Best` rule would keep a checkpoint that had them."""
        numbers = as_numbers(metrics)
        return numbers, self._would_keep(numbers, step)

    def _would_keep(self, metrics: dict[str, float], step: int) -> bool:
        for rule in self._rules:
            if (cost := rule._cost(metrics)) is not None:
                rivals = [m for m in self.leaders if (theirs := rule._cost(m.metrics)) is not None and theirs <= cost]
                if len(rivals) < (rule.k or 1) and all(rival.step != step for rival in rivals):
                    return True
        return False

    def saving(self, manifest: Manifest) -> None:
        self.leaders = [*(earlier for earlier in self.leaders if earlier.step != manifest.step), manifest]

    def warn_of_absent(self, *, closing: bool) -> None:
        """Some scripts report a training loss long before their first validation, so this is said only once."""
        if self._awaited and (closing or self._reports >= _PATIENCE):
            awaited, self._awaited = sorted(self._awaited), set()
            arrived = f"Those that did are {listed(sorted(self._arrived), 20)}." if self._arrived else "None did."
            warn(
                f"A Best rule follows {listed(map(repr, awaited))}, which has not arrived in metrics=, so it has kept "
                f"nothing yet. {arrived} Check the spelling."
            )
