"""Fitting one set of weights to one model: where each name goes, whether that is good enough, and planning the load."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from torchkeep.errors import MismatchError, UsageError
from torchkeep.names import listed, matches
from torchkeep.state.plan import RestorePlan
from torchkeep.state.report import LoadReport, problem_lines
from torchkeep.state.restore import plan_weights
from torchkeep.state.selections import named_state
from torchkeep.state.wrappers import WRAPPERS
from torchkeep.tensors import shards
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Flattened
from torchkeep.weights import accounting, matching, transformers_private
from torchkeep.weights.finding import AVERAGE_COUNTER, Weights, is_averaged_name


@dataclass
class Match:
    """Where each of the file's names goes in a model."""

    weights: Weights
    targets: dict[str, str]
    """The name in the model for each name in the file. The model may turn out not to have it."""
    expects: Callable[[str], bool]
    """Tells whether a name of the model counts as missing if nothing goes there."""
    adjustments: list[str]
    """Which entry was taken and how its names were changed, in a few words each."""
    notes: list[str]
    is_translated: bool = False
    """Whether transformers has renamed or joined some of the weights, so that their order says nothing."""


class Overlap(NamedTuple):
    names: int
    """How many of the model's names the weights have."""
    shapes: int
    """How many of those have the right shape too, and so would be filled."""


class Fitting:
    """One model, with the user's `rename`, `only` and `skip`, against which sets of weights are tried."""

    def __init__(
        self,
        model: nn.Module,
        rename: matching.Rename | None = None,
        only: Sequence[str] | None = None,
        skip: Sequence[str] = (),
    ) -> None:
        shards.reshard(model)
        self.live = named_state(model)
        """The model's state, under names without wrappers."""
        self.model = model
        self._rename = rename
        self._only = only
        self._skip = skip
        for pattern in only or ():
            if not any(matches(name, [pattern]) for name in self.live):
                raise UsageError(
                    f"only= has {pattern!r}, which matches no name in the model. It has {listed(self.live)}."
                )

    def match(self, weights: Weights) -> Match:
        """Work out where each name goes: apply `rename`, drop wrappers, follow the model's convention, and filter."""
        targets, unused_prefixes = matching.targets(weights.values, self.live, self._rename)
        adjustments = []
        if weights.path:
            adjustments.append(f'entry "{weights.path}"')
        adjustments += [f'without "{segment}."' for segment in _dropped_wrappers(targets)]
        targets = self._without_extras(targets, weights)

        translated = self._translate(weights, targets)
        if translated is not None:
            weights, targets = translated
            adjustments.append(matching.AS_TRANSFORMERS_READS)
        convention = matching.convention_of(self.model, self.live, set(targets.values()))
        if convention is not None:
            conventional = convention.apply(targets)
            if conventional != targets and convention.note not in adjustments:
                adjustments.append(convention.note)
            targets = conventional
        targets = {name: target for name, target in targets.items() if self._selects(target)}
        given = set(targets.values())

        def expects(name: str) -> bool:
            if not self._selects(name):
                return False
            if name in given:
                return True
            if weights.is_subset or name.endswith("num_batches_tracked"):
                return False
            if transformers_private.is_left_out_of_files(self.model, name):
                return False
            return convention is None or convention.expects(name)

        notes = [f"no name in the file starts with {prefix!r}, which rename= lists" for prefix in unused_prefixes]
        if weights.is_subset:
            notes.append("the file holds a subset of a model, and the rest is as it was")
        return Match(weights, targets, expects, adjustments, notes, is_translated=translated is not None)

    def _translate(self, weights: Weights, targets: dict[str, str]) -> tuple[Weights, dict[str, str]] | None:
        """Return the weights and their targets as transformers loads them, or `None` if that changes nothing."""
        values = {target: weights.values[name] for name, target in targets.items()}
        if not transformers_private.is_transformers_model(self.model) or len(values) < len(targets):
            return None
        translation = transformers_private.from_file(self.model, self.live, values)
        new_targets = {name: translation.renamed[old] for name, old in targets.items() if old in translation.renamed}
        if new_targets == targets:
            return None
        new_targets |= {name: name for name in translation.computed}
        return replace(weights, values=weights.values | translation.computed), new_targets

    def overlap(self, weights: Weights) -> Overlap:
        """Count what the weights and the model have in common."""
        match = self.match(weights)
        saved = {target: match.weights.values[name] for name, target in match.targets.items() if target in self.live}
        right_shape = [name for name, value in saved.items() if _shape_of(self.live[name]) in (None, _shape_of(value))]
        return Overlap(len(saved), len(right_shape))

    def names_in_common(self, match: Match) -> list[str]:
        """Return the model's names that the file has, in the file's order."""
        return [target for target in match.targets.values() if target in self.live]

    def has_another_order(self, match: Match, file_keeps_order: bool) -> bool:
        """Tell whether the model declares its names in another order than the one that was saved."""
        if match.is_translated:
            return False
        in_file = self.names_in_common(match)
        if not file_keeps_order and in_file == sorted(in_file):  # the format may have sorted them
            return False
        common = set(in_file)
        return in_file != [name for name in self.live if name in common]

    def add_to_plan(self, plan: RestorePlan, match: Match, prefix: str = "") -> None:
        """Plan to load the matched weights. `prefix` goes before each name in the plan's report."""
        label = plan.report.source
        sources: dict[str, str] = {}
        for name, target in match.targets.items():
            if target in sources:
                raise MismatchError(
                    f"In {label}, both {sources[target]} and {name} would go to {target}. "
                    "Drop one of them by renaming its prefix to None."
                )
            sources[target] = name
        stored = {target: match.weights.values[name] for target, name in sources.items()}
        self._refuse_placeholders(stored, label)
        reshaped = [target for target, name in sources.items() if name in match.weights.reshaped]
        plan_weights(plan, self.model, stored, _versions_in_model(match), prefix, match.expects, reshaped)

    def refuse_misfit(self, report: LoadReport, match: Match, strict: bool) -> None:
        """Raise if nothing would be loaded or, with `strict`, if anything does not fit."""
        problems = problem_lines(report)
        if report.loaded and not problems:
            return
        if report.missing:
            rename = self.suggest_rename(match)
            if rename:
                report.notes.append(f"going by names and shapes, try rename={rename!r}")
        lines = [*problems, *(f"  {note}" for note in report.notes)]
        details = "".join(f"\n{line}" for line in lines)
        if not report.loaded:
            raise MismatchError(
                f"Nothing in {report.source} fits the model.{details}\n"
                "Check that it is the right file, or say where its names go with rename=."
            )
        if strict:
            raise MismatchError(
                f"{report.source} does not fit the model, whose weights are unchanged.{details}\n"
                "Pass strict=False to load what fits, or leave names out with skip=[...]."
            )

    def suggest_rename(self, match: Match) -> dict[str, str | None]:
        """Return a whole `rename` that would fill more of the model, going by names and shapes. It may be empty."""
        if callable(self._rename):
            return {}
        unfiltered_match = Fitting(self.model, self._rename).match(match.weights)
        weights, unfiltered = unfiltered_match.weights, unfiltered_match.targets
        plain_names = matching.unwrapped({name: name for name in unfiltered}, self.live)
        spare = {
            plain_names[name]: weights.values[name] for name, target in unfiltered.items() if target not in self.live
        }
        spare = _without_unaveraged_copy(spare, weights.is_averaged)
        given = set(match.targets.values())
        lacking = {name: value for name, value in self.live.items() if name not in given and match.expects(name)}
        additions = matching.suggest(_shapes(spare), _shapes(lacking))
        if not additions:
            return {}
        rename = {**(self._rename or {}), **additions}
        with_rename = Fitting(self.model, rename, self._only, self._skip)
        if with_rename.overlap(weights).shapes > self.overlap(weights).shapes:
            return rename
        return {}

    def _selects(self, name: str) -> bool:
        return (self._only is None or matches(name, self._only)) and not matches(name, self._skip)

    def _without_extras(self, targets: Mapping[str, str], weights: Weights) -> dict[str, str]:
        """Drop what only sits beside the weights, such as an epoch, unless the model has a place for it."""
        kept = {}
        for name, target in targets.items():
            is_extra = name in weights.extras or target == AVERAGE_COUNTER
            if target in self.live or not is_extra:
                kept[name] = target
        return kept

    def _refuse_placeholders(self, stored: Mapping[str, Any], label: str) -> None:
        """Refuse a file in which at least half of the values are empty tensors where the model has full ones."""
        not_empty = {name for name, shape in _shapes(self.live).items() if 0 not in shape}
        placeholders = [name for name, shape in _shapes(stored).items() if shape == (0,) and name in not_empty]
        if placeholders and 2 * len(placeholders) >= len(stored):
            raise accounting.placeholders_error(placeholders, label)


def _without_unaveraged_copy(values: dict[str, Any], is_averaged: bool) -> dict[str, Any]:
    """An entry for an average may hold the model that it follows too, and a suggestion must not lead to that."""
    averaged = {name: value for name, value in values.items() if is_averaged_name(name)}
    is_ema_pytorchs = any("online_model" in name.split(".") for name in values)
    return averaged if averaged and (is_averaged or is_ema_pytorchs) else values


def _dropped_wrappers(targets: Mapping[str, str]) -> list[str]:
    """Return the wrappers' segments that are in a name of the file and not in its target."""
    dropped: set[str] = set()
    for name, target in targets.items():
        dropped |= set(name.split(".")) - set(target.split("."))
    return sorted(dropped & WRAPPERS)


def _shape_of(value: Any) -> tuple[int, ...] | None:
    """Return `None` for what has no shape: a plain value, or a parameter that is not initialised yet."""
    if isinstance(value, LazyTensor | Flattened) or (
        isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    ):
        return tuple(value.shape)
    return None


def _shapes(values: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    shapes = {name: _shape_of(value) for name, value in values.items()}
    return {name: shape for name, shape in shapes.items() if shape is not None}


def _versions_in_model(match: Match) -> dict[str, Any] | None:
    """Return the saved versions of the modules, under the names that those modules have in the model."""
    saved_versions = match.weights.versions
    if not isinstance(saved_versions, dict):
        return None
    versions = {}
    for name, target in match.targets.items():
        # Go up from the tensor through the modules that hold it, in the file and in the model together.
        while name and target:
            name, target = matching.parent(name), matching.parent(target)
            version = saved_versions.get(name)
            if isinstance(version, dict):
                # The file does not get to say how torch loads it.
                versions[target] = {key: item for key, item in version.items() if key != "assign_to_params_buffers"}
            while _ends_in_dropped_wrapper(name, target):
                name = matching.parent(name)
    return versions


def _ends_in_dropped_wrapper(name: str, target: str) -> bool:
    segment = matching.last_segment(name)
    return segment in WRAPPERS and segment != matching.last_segment(target)
