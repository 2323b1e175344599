"""Which weights of a checkpoint to take, and under what names, when there is no model to go by."""

from collections.abc import Iterable
from typing import Any

from torchkeep.errors import MismatchError, UsageError
from torchkeep.names import as_names, has_prefix, listed, matches
from torchkeep.state.wrappers import WRAPPERS
from torchkeep.weights import finding, matching

Patterns = str | Iterable[str] | None


def select(
    tree: Any, label: str, part: str | None, rename: matching.Rename | None, only: Patterns, skip: Patterns
) -> dict[str, Any]:
    """`only` and `skip` go by the new names."""
    if not isinstance(part, str | None):
        raise UsageError(f'part= names an entry of the source, such as "ema", not {part!r:.80}.')
    found = finding.in_part(tree, part, label) if part else list(finding.candidates(tree))
    values = state_of(found[-1] if part else _the_model(found, label))
    targets, unused = matching.targets(values, values, rename)
    if unused:
        raise UsageError(f"Cannot rename {listed(unused)}: no name starts so. {label} has {listed(values)}.")
    wanted, unwanted = as_names("only=", only), as_names("skip=", skip)
    for pattern in (*wanted, *unwanted):
        if not any(matches(name, [pattern]) for name in targets.values()):
            raise UsageError(f"{pattern!r} matches no name in {label}. It has {listed(targets.values())}.")
    chosen: dict[str, Any] = {}
    for name, target in targets.items():
        if (only is None or matches(target, wanted)) and not matches(target, unwanted):
            if target in chosen or not target:
                raise UsageError(f"{name} would be called {target!r}, which is empty or taken. Rename it otherwise.")
            chosen[target] = values[name]
    if not chosen:
        raise UsageError(f"That leaves none of the weights of {label}. It has {listed(values)}.")
    return chosen


def state_of(weights: finding.Weights) -> dict[str, Any]:
    """Without what was only stored beside the weights, and without the segments that wrappers add."""
    values = {n: v for n, v in weights.values.items() if n not in weights.loose or n.endswith("_extra_state")}
    plain = {name: ".".join(s for s in name.split(".") if s == "module" or s not in WRAPPERS) for name in values}
    while plain and all(name.startswith("module.") for name in plain.values()):
        plain = {name: short.removeprefix("module.") for name, short in plain.items()}
    return {plain[name]: value for name, value in values.items()} if len({*plain.values()}) == len(values) else values


def outermost(found: list[finding.Weights]) -> list[finding.Weights]:
    """The entries that hold weights; or the whole, if that is the state dict."""
    named = [weights for weights in found if weights.path]
    tops = [w for w in named if not any(other is not w and has_prefix(w.path, other.path) for other in named)]
    whole = [weights for weights in found if not weights.path]
    beside = [n for w in whole for n in w.values if n not in w.loose and not any(has_prefix(n, t.path) for t in tops)]
    return whole if not tops or (any("." in n for n in beside) and not any(w.usual for w in tops)) else tops


def _the_model(found: list[finding.Weights], label: str) -> finding.Weights:
    if not found:
        raise MismatchError(f"{label} holds no weights. Look at what it does hold with `torchkeep inspect`.")
    tops = outermost(found)
    best = [w for w in tops if w.usual] or [w for w in tops if not w.averaged] or tops
    best = [weights for weights in best if weights.path == "model"] or best
    if len(best) > 1:
        raise MismatchError(
            f"{label} holds weights under {listed([weights.path for weights in best], 10)}. "
            f"Choose one with --part {best[0].path}, or part={best[0].path!r} in Python."
        )
    return best[0]
