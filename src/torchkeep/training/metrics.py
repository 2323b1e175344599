"""The metrics that a script reports, and the best of them."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from torchkeep.catalog import retention
from torchkeep.catalog.reports import Reports
from torchkeep.errors import UsageError, warn
from torchkeep.manifest.manifest import Extreme, Extremes, Manifest
from torchkeep.names import listed

_REPORTS_BEFORE_WARNING = 3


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
            numbers[name] = _as_number(name, value)
    return numbers


def _as_number(name: str, value: Any) -> float:
    number = value
    if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        number = value.item()
    if isinstance(number, Integral):
        return int(number)
    if isinstance(number, Real):
        return float(number)
    raise UsageError(f"The metric {name!r} must be one number, not {value!r:.80}. Reduce it, or leave it out.")


def extremes_with(extremes: Extremes, metrics: dict[str, float], step: int, epoch: int | None) -> Extremes:
    """The extremes after one more report. NaN is never an extreme, and of two that tie the earlier stays."""
    updated = dict(extremes)  # a copy, because a manifest on its way to storage holds the old one
    for name, value in metrics.items():
        if math.isnan(value):
            continue
        known = updated.get(name)
        if known is None:
            updated[name] = dict.fromkeys(("min", "max"), Extreme(value, step, epoch))
        elif value < known["min"].value:
            updated[name] = {**known, "min": Extreme(value, step, epoch)}
        elif value > known["max"].value:
            updated[name] = {**known, "max": Extreme(value, step, epoch)}
    return updated


def reported_extremes(reports: Reports, end: Manifest | None) -> Extremes:
    """The extremes of what `report` has added to `end` and its ancestors, pruned or not."""
    extremes: Extremes = {}
    if end is not None:
        for report in reports.up_to(end):
            extremes = extremes_with(extremes, report.metrics, report.step, report.epoch)
    return extremes


class BestTracker:
    """Follows the reported metrics, for `Checkpointer.best` and the `Best` rules.

    Attributes:
        extremes: The lowest and highest value of each metric, whether or not it was saved.
        best_checkpoints: The checkpoints that a new best has to beat, the one being written included.
    """

    def __init__(self, rules: Sequence[retention.Rule] | None, sure_to_come: Collection[str] = ()) -> None:
        self._rules = retention.best_rules(rules)
        self.extremes: Extremes = {}
        self.best_checkpoints: list[Manifest] = []
        # These stay out of the manifests: a report may be corrected, and its own file outlives the checkpoint.
        self._reported_later: Extremes = {}
        # For noticing a misspelt metric. One that is `pending` is not meant to come from the script.
        self._awaited = {rule.metric for rule in self._rules if not rule.pending}.difference(sure_to_come)
        self._arrived: set[str] = set()
        self._reports = 0

    def continue_from(self, parent: Manifest | None, best_checkpoints: list[Manifest]) -> None:
        self.extremes = parent.extremes if parent else {}
        self.best_checkpoints = best_checkpoints
        self._awaited -= self.extremes.keys()

    def report(self, metrics: dict[str, float], step: int, epoch: int | None) -> None:
        self.extremes = extremes_with(self.extremes, metrics, step, epoch)
        if self._awaited:
            self._awaited -= metrics.keys()
            self._arrived |= metrics.keys()
            self._reports += 1

    def note_reported_later(self, extremes: Extremes) -> None:
        """Take in the result of `reported_extremes`, in place of any earlier one."""
        self._reported_later = extremes
        self._awaited -= extremes.keys()

    def best(self, metric: str, mode: str, own: Extremes) -> Extreme | None:
        """The better of the script's `own` extreme and that of the later reports. Of two that tie, the earlier."""
        sign = 1 if mode == "min" else -1
        known = [extremes[metric][mode] for extremes in (own, self._reported_later) if mode in extremes.get(metric, ())]
        return min(known, key=lambda extreme: (sign * extreme.value, extreme.step), default=None)

    @property
    def awaits_metrics(self) -> bool:
        return bool(self._awaited)

    def would_keep(self, metrics: dict[str, float], step: int) -> bool:
        """Whether a `Best` rule would keep a checkpoint with these metrics, and has none as good at this step."""
        for rule in self._rules:
            cost = retention.cost(rule, metrics)
            if cost is None:
                continue
            steps_as_good = []
            for manifest in self.best_checkpoints:
                their_cost = retention.cost(rule, manifest.metrics)
                if their_cost is not None and their_cost <= cost:
                    steps_as_good.append(manifest.step)
            if len(steps_as_good) < (rule.k or 1) and step not in steps_as_good:
                return True
        return False

    def note_saving(self, manifest: Manifest) -> None:
        """Count a checkpoint from now, since more metrics may come before it is written."""
        others = [earlier for earlier in self.best_checkpoints if earlier.step != manifest.step]
        self.best_checkpoints = [*others, manifest]

    def warn_of_absent_metrics(self, *, closing: bool) -> None:
        """Warn of a rule whose metric has not come. Only once: a training loss may come long before a validation."""
        if not self._awaited or not (closing or self._reports >= _REPORTS_BEFORE_WARNING):
            return
        awaited, self._awaited = sorted(self._awaited), set()
        arrived = f"Those that did are {listed(sorted(self._arrived), 20)}." if self._arrived else "None did."
        warn(
            f"A Best rule follows {listed(map(repr, awaited))}, which has not arrived in metrics=, so it has kept "
            f"nothing yet. {arrived} Check the spelling or, if it is to come by `report`, give the rule pending=."
        )
