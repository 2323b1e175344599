"""Fitting one set of weights to one model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchkeep.errors import MismatchError, UnsupportedError
from torchkeep.names import listed, matches
from torchkeep.state import modules
from torchkeep.state.restore import RestorePlan
from torchkeep.state.selections import named_state
from torchkeep.state.wrappers import WRAPPERS
from torchkeep.tensors import raw, shards
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.weights import matching
from torchkeep.weights.conventions import convention
from torchkeep.weights.finding import Weights, shape_of


@dataclass
class Match:
    """Where each of the file's names goes."""

    weights: Weights
    targets: dict[str, str]
    covers: Callable[[str], bool]
    """Whether a name of the model counts as missing if nothing goes there."""
    how: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Fitting:
    def __init__(
        self,
        model: nn.Module,
        rename: matching.Rename | None = None,
        only: Sequence[str] | None = None,
        skip: Sequence[str] = (),
    ) -> None:
        shards.settle(model)
        self.model, self.own = model, named_state(model)
        self._rename, self._only, self._skip = rename, only, skip

    def selects(self, name: str) -> bool:
        return (self._only is None or matches(name, self._only)) and not matches(name, self._skip)

    def score(self, weights: Weights) -> int:
        """How many of the model's names it would fill."""
        return self.fit(weights)[1]

    def fit(self, weights: Weights) -> tuple[int, int]:
        """How many of the model's names it has, and how many of those in the right shape."""
        targets = self.match(weights).targets
        shapes = {target: shape_of(weights.values[name]) for name, target in targets.items() if target in self.own}
        return len(shapes), sum(shape_of(self.own[name]) in (None, shape) for name, shape in shapes.items())

    def match(self, weights: Weights) -> Match:
        own = self.own
        targets, unused = matching.targets(weights.values, own, self._rename)
        how = [f'entry "{weights.path}"'] if weights.path else []
        dropped = {s for name, target in targets.items() for s in name.split(".") if s not in target.split(".")}
        how += [f'without "{segment}."' for segment in sorted(dropped & WRAPPERS)]
        # What sits beside the weights is not among them: an epoch, or the counter of an AveragedModel.
        beside = weights.loose | {name for name, target in targets.items() if target == "n_averaged"}
        targets = {name: target for name, target in targets.items() if target in own or name not in beside}

        rule = convention(self.model, own, set(targets.values()))
        if rule is not None:
            followed = {name: found for name, target in targets.items() if (found := rule.target(target)) is not None}
            how += [rule.note] if followed != targets else []
            targets = followed
        targets = {name: target for name, target in targets.items() if self.selects(target)}
        given = set(targets.values())

        def covers(name: str) -> bool:
            optional = weights.partial or name.endswith("num_batches_tracked") or (rule and not rule.covers(name))
            return self.selects(name) and (name in given or not optional)

        notes = [f"no name in the file starts with {prefix!r}, which rename= lists" for prefix in unused]
        notes += ["the file holds a subset of a model, and the rest is as it was"] if weights.partial else []
        return Match(weights, targets, covers, how, notes)

    def plan(self, restore: RestorePlan, match: Match, prefix: str = "") -> None:
        sources: dict[str, str] = {}
        for name, target in match.targets.items():
            if sources.setdefault(target, name) != name:
                raise MismatchError(
                    f"In {restore.report.source}, both {sources[target]} and {name} would go to {target}. "
                    "Drop one of them by renaming its prefix to None."
                )
        stored = {target: match.weights.values[name] for target, name in sources.items()}
        self._refuse_placeholders(stored, restore.report.source)
        self._refuse_untied(stored, restore.report.source)
        modules.plan_weights(restore, self.model, stored, _versions(match), prefix, match.covers)

    def suggestion(self, match: Match) -> dict[str, str | None]:
        """The whole `rename` that names and shapes imply; empty if they imply none."""
        if callable(self._rename):
            return {}
        everything = Fitting(self.model, self._rename).match(match.weights)
        plain = matching.unwrapped({name: name for name in everything.targets}, self.own)
        given = set(match.targets.values())
        spare = {
            plain[name]: match.weights.values[name] for name, to in everything.targets.items() if to not in self.own
        }
        lacking = {name: value for name, value in self.own.items() if name not in given and match.covers(name)}
        found = matching.suggest(_shapes(spare), _shapes(lacking))
        better = {**(self._rename or {}), **found}
        if found and Fitting(self.model, better, self._only, self._skip).score(match.weights) > self.score(
            match.weights
        ):
            return better
        return {}

    def _refuse_untied(self, stored: dict[str, Any], label: str) -> None:
        first: dict[object, str] = {}
        for name, value in stored.items():
            if raw.can_fill(live := self.own.get(name), shape_of(value)) and shape_of(value) is not None:
                other = first.setdefault(raw.identity(live), name)
                if stored[other] is not value and not _same_values(stored[other], value):
                    raise MismatchError(
                        f"The model ties {other} to {name}, and in {label} they differ. "
                        f"Untie them, or choose one with load_weights(..., skip=[{name!r}])."
                    )

    def _refuse_placeholders(self, stored: dict[str, Any], label: str) -> None:
        own = _shapes(self.own)
        empty = [name for name, shape in _shapes(stored).items() if shape == (0,) and 0 not in own.get(name, (0,))]
        if 2 * len(empty) >= len(stored) > 0:
            raise UnsupportedError(
                f"{label} has only empty placeholders for {listed(empty, 3)}, as a DeepSpeed ZeRO-3 model file does. "
                "Join the shards with the zero_to_fp32.py beside it, and load what that writes."
            )


def _same_values(*pair: LazyTensor | torch.Tensor) -> bool:
    one, other = (value.load() if isinstance(value, LazyTensor) else value.cpu() for value in pair)
    return torch.equal(one, other.to(one.dtype))


def _shapes(values: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, value in values.items() if (shape := shape_of(value)) is not None}


def _versions(match: Match) -> dict[str, Any] | None:
    """The modules' versions, under the names that the modules have in the model."""
    versions = match.weights.versions
    if not isinstance(versions, dict):
        return None
    moved = {}
    for name, target in match.targets.items():
        while name and target:
            name, target = name.rpartition(".")[0], target.rpartition(".")[0]
            if isinstance(version := versions.get(name), dict):
                # The file does not get to say how torch loads it.
                moved[target] = {key: item for key, item in version.items() if key != "assign_to_params_buffers"}
            while name.rpartition(".")[2] in WRAPPERS and name.rpartition(".")[2] != target.rpartition(".")[2]:
                name = name.rpartition(".")[0]
    return moved
