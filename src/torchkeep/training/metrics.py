"""What a script reports with a save."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from torchkeep.errors import UsageError
from torchkeep.manifest.manifest import Best, Extremes


def as_numbers(metrics: Mapping[str, Any] | None, prefix: str = "") -> dict[str, float]:
    """Tensors and NumPy scalars become numbers, `None` is left out, and nested names are joined with "/"."""
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f'metrics= maps names to numbers, as in {{"val_loss": 0.3}}; got {metrics!r:.80}.')
    numbers: dict[str, float] = {}
    for key, value in (metrics or {}).items():
        if not isinstance(key, str) and not prefix:
            raise UsageError(f"The name of a metric must be text, and {key!r:.40} is not.")
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            numbers.update(as_numbers(value, f"{name}/"))
        elif value is not None:
            number = value.item() if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1 else value
            if not isinstance(number, Real):
                raise UsageError(
                    f"The metric {name!r} must be one number, not {value!r:.80}. Reduce it, or leave it out."
                )
            numbers[name] = int(number) if isinstance(number, Integral) else float(number)
    return numbers


def with_report(extremes: Extremes, metrics: dict[str, float], step: int, epoch: int | None) -> Extremes:
    """NaN is never an extreme, and the earlier of a tie stays."""
    updated = dict(extremes)
    for name, value in metrics.items():
        if not math.isnan(value):
            new = Best(value, step, epoch)
            known = extremes.get(name, {"min": new, "max": new})
            updated[name] = {
                "min": new if value < known["min"].value else known["min"],
                "max": new if value > known["max"].value else known["max"],
            }
    return updated
