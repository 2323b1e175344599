"""All that torchkeep takes from the private parts of transformers. Tested with 4.57, 5.0 and 5.27.

Since version 5, a model's weights may have other names in memory than in the files of `save_pretrained`, and several
tensors of a file may be one in memory, as the experts of a mixture are. transformers has a list of *transforms* for
each class that says how. This file applies that list to lazy tensors, and keeps no knowledge of any model.
"""

import copy
import importlib
import importlib.util
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from torchkeep.tensors import raw
from torchkeep.tensors.computed_tensors import JointResults, Tensors, as_lazy, outline_of
from torchkeep.tensors.lazy import LazyTensor

_CONVERSION_FAILURES = (RuntimeError, ValueError, LookupError, AttributeError, TypeError)
"""What transformers' operations raise when they are given too few tensors, or ones of the wrong shape."""


@dataclass
class Translation:
    """The same weights under the names of a model, or under those of its files."""

    renamed: dict[str, str] = field(default_factory=dict)
    """The new name of each value that stays as it is. It may be the old name."""
    computed: dict[str, LazyTensor] = field(default_factory=dict)
    """The tensors that are joined, split or transposed from the others, by their new names."""

    def apply(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        return {new: weights[old] for old, new in self.renamed.items()} | self.computed


def is_transformers_model(model: nn.Module) -> bool:
    return any(base.__module__ == "transformers.modeling_utils" for base in type(model).__mro__)


def from_file(model: Any, state: Mapping[str, Any], weights: Mapping[str, Any]) -> Translation:
    """Translate a file's names as `from_pretrained` does. One for which the model's `state` has no place stays."""
    unchanged = Translation({name: name for name in weights})
    fitting_as_they_are = _count_fitting(state, weights)
    if fitting_as_they_are == len(weights):
        return unchanged
    if _has_transforms():
        translation = _apply_transforms(model, state, weights)
    else:
        translation = _rename_by_patterns(weights, _patterns_of_version_4(model))
    # Weights that have the model's names already must not be transformed, and a few misfits do not show otherwise.
    if _count_fitting(state, translation.apply(weights)) > fitting_as_they_are:
        return translation
    return unchanged


def _apply_transforms(model: Any, state: Mapping[str, Any], weights: Mapping[str, Any]) -> Translation:
    loading = importlib.import_module("transformers.core_model_loading")
    transforms = _transforms_of(model, add_legacy=True)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]

    new_names = {}
    taken = set()
    groups: dict[str, dict[str, str]] = {}  # for each target, the pattern that each of its sources has matched
    for name in sorted(weights, key=loading.dot_natural_key):  # the experts are stacked in this order
        target, pattern = loading.rename_source_key(name, renamings, converters)
        if target not in state:  # the file may be of the base model alone, or the model may be
            target, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target in state and pattern is not None:
            groups.setdefault(target, {})[name] = pattern
        elif target in state and target not in taken:
            new_names[name] = target
            taken.add(target)

    translation = Translation({name: new_names.get(name, name) for name in weights})
    results = JointResults()
    for target, patterns in groups.items():
        converter = next(one for one in converters if next(iter(patterns.values())) in one.source_patterns)
        _add_converted(translation, results, partial(_convert, model, converter, target, patterns), weights, patterns)
    _undo_collisions(translation)
    return translation


def to_file(model: Any, weights: Mapping[str, Any]) -> Translation:
    """Translate the model's names as `save_pretrained` does."""
    if not _has_transforms():
        patterns = _patterns_of_version_4(model).items()
        return _rename_by_patterns(weights, {new: re.sub(r"^\^|\(.*\)", "", old) for old, new in patterns})
    loading = importlib.import_module("transformers.core_model_loading")
    revert = partial(loading.revert_weight_conversion, model)
    transforms = _transforms_of(model, add_legacy=False)[::-1]
    converters = [one.reverse_transform() for one in transforms if isinstance(one, loading.WeightConverter)]

    markers = {}  # transformers hands these back under the new names
    groups: dict[str, list[str]] = {}
    for name in weights:
        target, pattern = loading.rename_source_key(name, [], converters)
        if pattern is None:
            markers[name] = torch.empty(0, device="meta")
        else:
            groups.setdefault(target, []).append(name)
    name_of_marker = {id(marker): name for name, marker in revert(markers).items()}

    translation = Translation({name: name_of_marker.get(id(markers.get(name)), name) for name in weights})
    results = JointResults()
    for names in groups.values():
        _add_converted(translation, results, revert, weights, names)
    _undo_collisions(translation)
    return translation


def names_that_are_saved(model: Any) -> set[str]:
    """Return the model's names that `save_pretrained` keeps: one of each tie, and none that the class computes."""
    state = model.state_dict()
    if _has_transforms():
        modeling = importlib.import_module("transformers.modeling_utils")
        kept = set(modeling.remove_tied_weights_from_state_dict(state, model))
    else:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        kept = state.keys() - (parameters.keys() - dict(model.named_parameters()).keys())
    return {name for name in kept if not is_left_out_of_files(model, name)}


def is_left_out_of_files(model: nn.Module, name: str) -> bool:
    """Tell whether the class computes this weight, so that `save_pretrained` does not write it."""
    return name in (getattr(model, "_keys_to_ignore_on_save", None) or ())


def may_be_missing(model: nn.Module, name: str) -> bool:
    """Tell whether the class says that a file need not have this name."""
    if is_left_out_of_files(model, name):
        return True
    return any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def may_be_unexpected(model: nn.Module, name: str) -> bool:
    """Tell whether `from_pretrained` passes over this name of a file without a word."""
    patterns = [r"(^|\.)(position_ids|inv_freq|masked_bias)$"]  # buffers that only older files have
    patterns += getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def class_names_for(model_type: str) -> list[str]:
    """Return the classes that the `AutoModel` classes choose from for this kind of model."""
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    names: list[str] = []
    for table_name, table in vars(auto).items():
        if table_name.endswith("_MAPPING_NAMES") and table_name.startswith("MODEL_") and model_type in table:
            listed = table[model_type]
            names += [listed] if isinstance(listed, str) else listed
    return list(dict.fromkeys(names))


def build_without_weights(model_class: Any, config: Any) -> nn.Module:
    """Build a model on the meta device. It takes no memory and draws no random number."""
    with torch.random.fork_rng([]), torch.device("meta"):
        model = model_class(config)
    model.tie_weights()
    return model


def _has_transforms() -> bool:
    return importlib.util.find_spec("transformers.core_model_loading") is not None


def _patterns_of_version_4(model: Any) -> Mapping[str, str]:
    """Before version 5, only multimodal models had other names in their files, as a replacement for each pattern."""
    return getattr(model, "_checkpoint_conversion_mapping", None) or {}


def _rename_by_patterns(names: Collection[str], patterns: Mapping[str, str]) -> Translation:
    renamed = {}
    for name in names:
        matching = [pattern for pattern in patterns if re.search(pattern, name)]
        renamed[name] = re.sub(matching[0], patterns[matching[0]], name) if matching else name
    translation = Translation(renamed)
    _undo_collisions(translation)
    return translation


def _transforms_of(model: Any, *, add_legacy: bool) -> list[Any]:
    mappings = importlib.import_module("transformers.conversion_mapping")
    return mappings.get_model_conversion_mapping(model, add_legacy=add_legacy)


def _count_fitting(state: Mapping[str, Any], weights: Mapping[str, Any]) -> int:
    """Some files have the model's names with transposed shapes, so a name alone does not tell."""
    shared = weights.keys() & state.keys()
    return sum(getattr(weights[name], "shape", None) == getattr(state[name], "shape", None) for name in shared)


def _convert(model: Any, converter: Any, target: str, patterns: Mapping[str, str], tensors: Tensors) -> Tensors:
    converter = copy.deepcopy(converter)  # it collects the tensors in itself
    for name, pattern in patterns.items():
        converter.add_tensor(target, name, pattern, tensors.pop(name))
    converted = converter.convert(target, model=model, config=model.config)
    if isinstance(converted, tuple):  # version 5.0 returns its errors too
        converted = converted[0]
    return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def _add_converted(
    translation: Translation,
    results: JointResults,
    convert: Callable[[Tensors], Tensors],
    weights: Mapping[str, Any],
    names: Collection[str],
) -> None:
    """Put the results of `convert` in the place of these names. If they do not convert, they stay as they are."""
    inputs = {name: as_lazy(weights[name]) if raw.can_fill(weights[name]) else weights[name] for name in names}
    if not all(isinstance(tensor, LazyTensor) for tensor in inputs.values()):
        return
    try:
        outline = convert({name: outline_of(tensor) for name, tensor in inputs.items()})
    except _CONVERSION_FAILURES:
        return
    others = translation.renamed.keys() - names
    if any(name in translation.computed or name in others for name in outline):
        return
    for name in names:
        del translation.renamed[name]
    translation.computed |= results.of(convert, inputs, outline)


def _undo_collisions(translation: Translation) -> None:
    """Give a value its old name back if another has the new one, so that neither is lost."""
    unchanged = {name for name, new in translation.renamed.items() if name == new}
    for name, new in translation.renamed.items():
        if name != new and (new in unchanged or new in translation.computed):
            translation.renamed[name] = name
