"""The transformers model that a config describes, built without weights, to ask it what its weights are called.

Only transformers' own classes are ever built. A config that refers to code of its own has no architecture here.
"""

import importlib
import importlib.util
import json
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import torch

from torchkeep.errors import warn
from torchkeep.names import listed
from torchkeep.tensors.computed_tensors import have_equal_values
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.weights import transformers_private
from torchkeep.weights.ties import ties_in, with_ties_filled

Config = Mapping[str, Any]

_MOST_LAYERS = 10_000
_SET_BY_AN_EXPORT = {
    *("architectures", "dtype", "torch_dtype", "transformers_version", "_name_or_path"),
    *("auto_mapping", "inference_mode", "target_modules"),  # PEFT's; the last is a set, written in any order
}


class Architecture:
    """One class of transformers with one config."""

    def __init__(self, model_class: Any, config: Any) -> None:
        self.model: Any = transformers_private.build_without_weights(model_class, deepcopy(config))
        self.name: str = model_class.__name__
        self.state: dict[str, torch.Tensor] = self.model.state_dict(keep_vars=True)
        """Tensors on the meta device. The names of a tie have the same one."""

    def from_file(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Return the weights under the model's names, with a tied one under each of its names."""
        named = transformers_private.from_file(self.model, self.state, weights).apply(weights)
        return with_ties_filled(named, ties_in(self.state))

    def to_file(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Return the weights as `save_pretrained` writes them. Those that the model has no place for stay too."""
        saved = transformers_private.names_that_are_saved(self.model)
        own = {name: weights[name] for name in self.state if name in weights and name in saved}
        others = {name: value for name, value in weights.items() if name not in self.state}
        return transformers_private.to_file(self.model, own).apply(own) | others

    def missing(self, weights: Collection[str]) -> list[str]:
        lacking = [name for name in self.state if name not in weights]
        return [name for name in lacking if not transformers_private.may_be_missing(self.model, name)]

    def unexpected(self, weights: Iterable[str]) -> list[str]:
        spare = [name for name in weights if name not in self.state]
        return [name for name in spare if not transformers_private.may_be_unexpected(self.model, name)]

    def misshapen(self, weights: Mapping[str, Any]) -> list[str]:
        tensors = {name: value for name, value in weights.items() if isinstance(value, LazyTensor)}
        return [name for name, own in self.state.items() if name in tensors and tensors[name].shape != own.shape]

    def broken_ties(self, weights: Mapping[str, Any]) -> list[str]:
        """Return the names that the model ties, and that have different values in these weights."""
        for names in ties_in(self.state):
            tensors = [weights[name] for name in names if isinstance(weights.get(name), LazyTensor)]
            if not all(have_equal_values(tensors[0], other) for other in tensors[1:]):
                return names
        return []

    def with_settings(self, **settings: Any) -> "Architecture":
        """Return the same class with other settings in its config, and in that of its text model."""
        config = deepcopy(self.model.config)
        for name, value in settings.items():
            holders = [holder for holder in (config, config.get_text_config()) if hasattr(holder, name)]
            for holder in holders:
                setattr(holder, name, value)
        return Architecture(type(self.model), config)

    def complete_config(self, given: Config) -> dict[str, Any]:
        """Return the config to write for this model, which was built from `given` and may have been changed since.

        One that `save_pretrained` wrote keeps its spelling, which older releases and other programs may depend on.
        """
        if given.get("architectures") and given.get("transformers_version"):
            before, after = _parse_config(given).to_dict(), self.model.config.to_dict()
            config = _with_changes(with_both_label_maps(given), before, after)
        else:
            config = json.loads(self.model.config.to_json_string())
        config.pop("_name_or_path", None)
        return config | {"architectures": [self.name]}


class _Misfit(NamedTuple):
    """How badly a class suits some weights. The fields are compared in this order."""

    homeless: int
    """The weights and modules that it has no place for."""
    missing: int
    renamed: int


def find_architecture(
    config: Config | None,
    weights: Mapping[str, Any],
    *,
    base: Mapping[str, Any] | None = None,
    modules: Collection[str] = (),
    saved_from: Iterable[str] = (),
) -> Architecture | None:
    """Return the class that these weights are for, or `None` if transformers has none for the config or is absent.

    A config often describes the model that training began with. So the class may be another than the one it lists,
    and the sizes of the vocabulary and of a classifier are taken from the weights.

    Args:
        base: Weights that supply what `weights` lack. The class need not have a place for all of them.
        modules: Paths that the model must have.
        saved_from: Classes to try first.
    """
    if config is None or not _is_for_transformers(config):
        return None
    try:
        return _best_class(config, weights, base or {}, modules, saved_from)
    except (ValueError, TypeError, LookupError, AttributeError, ImportError, ArithmeticError, RuntimeError) as error:
        warn(
            f"transformers cannot build the {config['model_type']} model of this config ({error!s:.200}), so the "
            "weights keep their names and are not checked against it. Check the config, or upgrade transformers."
        )
        return None


def classes_ending_in(ending: str, config: Config | None) -> list[str]:
    """Return the classes with one kind of head, such as "ForSequenceClassification", for this config."""
    if config is None or not _is_for_transformers(config):
        return []
    return [name for name in transformers_private.class_names_for(config["model_type"]) if name.endswith(ending)]


def in_current_spelling(config: Config) -> Config:
    """Return a config as the installed transformers spells it, defaults included. Releases differ in that."""
    if _is_for_transformers(config):
        with suppress(ValueError, TypeError):
            return json.loads(_parse_config(config).to_json_string(use_diff=False))
    return config


def with_both_label_maps(config: Config) -> Config:
    """Without an `id2label`, transformers would put labels such as "LABEL_0" in the place of those in `label2id`."""
    numbers = config.get("label2id")
    if config.get("id2label") or not numbers or not isinstance(numbers, Mapping):
        return config
    return {**config, "id2label": {str(number): label for label, number in numbers.items()}}


def common_settings(a: Any, b: Any) -> tuple[Any, Any]:
    """Return what two Hugging Face configs both spell out. A saved one leaves defaults out, and adds a few notes."""
    if not isinstance(a, dict) or not isinstance(b, dict):
        return None, None
    common_a, common_b = {}, {}
    for key in [key for key in a if key in b and key not in _SET_BY_AN_EXPORT]:
        common_a[key], common_b[key] = a[key], b[key]
        if isinstance(a[key], dict) and isinstance(b[key], dict) and str(key).endswith("_config"):
            common_a[key], common_b[key] = common_settings(a[key], b[key])
    return common_a, common_b


def _is_for_transformers(config: Config) -> bool:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or config.get("auto_map") or importlib.util.find_spec("transformers") is None:
        return False
    transformers = importlib.import_module("transformers")
    listed_classes = config.get("architectures")
    if isinstance(listed_classes, list) and listed_classes and not any(map(_model_class, listed_classes)):
        return False
    return model_type in transformers.CONFIG_MAPPING


def _model_class(name: object) -> Any:
    transformers = importlib.import_module("transformers")
    if not isinstance(name, str) or not name[:1].isupper():
        return None
    found = getattr(transformers, name, None)
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    return None


def _parse_config(config: Config) -> Any:
    transformers = importlib.import_module("transformers")
    try:
        return transformers.CONFIG_MAPPING[config["model_type"]](**_harmless(with_both_label_maps(config)))
    except Exception as error:  # its validators raise classes of their own
        raise ValueError(error) from None


def _harmless(config: Config) -> dict[str, Any]:
    """Copy a config without what could make transformers fetch code or weights, or build a model without end."""
    kept: dict[str, Any] = {}
    for key, value in config.items():
        if str(key).endswith(("_implementation", "_implementation_internal")) or key == "use_pretrained_backbone":
            continue
        if "layers" in str(key) and isinstance(value, int) and value > _MOST_LAYERS:
            raise ValueError(f"{key} is over the limit of {_MOST_LAYERS:,}")
        kept[key] = _harmless(value) if isinstance(value, Mapping) else deepcopy(value)
    return kept


def _best_class(
    config: Config,
    weights: Mapping[str, Any],
    base: Mapping[str, Any],
    modules: Collection[str],
    saved_from: Iterable[str],
) -> Architecture | None:
    parsed = _parse_config(config)
    usual = transformers_private.class_names_for(config["model_type"])
    named = [name for name in saved_from if name in usual or _takes_config(name, parsed)]
    named += config.get("architectures") or []

    misfits: dict[Architecture, _Misfit] = {}
    for name in dict.fromkeys([*named, *usual]):
        model_class = _model_class(name)
        if model_class is None or not _takes_config(name, parsed):
            continue
        architecture = _sized_for(Architecture(model_class, parsed), weights, base)
        misfits[architecture] = _misfit(architecture, weights, base, modules)
        if name in named and not misfits[architecture].homeless:
            return architecture
    if not misfits:
        return None
    # If no class suits them better, the weights are misnamed, and the error should speak of the class that was named.
    fewest_homeless = min(misfit.homeless for misfit in misfits.values())
    for architecture, misfit in misfits.items():
        if architecture.name in named and misfit.homeless == fewest_homeless:
            return architecture
    best, *equals = [architecture for architecture in misfits if misfits[architecture] == min(misfits.values())]
    if equals and not misfits[best].homeless:
        warn(
            f"The weights fit {listed(one.name for one in (best, *equals))} equally well, and are taken for the first. "
            'Otherwise give a config whose "architectures" names the class.'
        )
    return best


def _takes_config(name: str, config: Any) -> bool:
    config_class = getattr(_model_class(name), "config_class", None)
    return isinstance(config_class, type) and isinstance(config, config_class)


def _misfit(
    architecture: Architecture, weights: Mapping[str, Any], base: Mapping[str, Any], modules: Collection[str]
) -> _Misfit:
    own = architecture.from_file(weights)
    together = architecture.from_file(base) | own
    absent_modules = set(modules) - dict(architecture.model.named_modules()).keys()
    return _Misfit(
        homeless=len(absent_modules) + len(architecture.unexpected(own)) + len(architecture.misshapen(together)),
        missing=len(architecture.missing(together)),
        renamed=len(weights.keys() - architecture.state.keys()),
    )


def _sized_for(architecture: Architecture, weights: Mapping[str, Any], base: Mapping[str, Any]) -> Architecture:
    """Change the number of tokens and of labels, if that makes more of the weights fit."""
    for setting in ("vocab_size", "num_labels"):
        together = architecture.from_file(base) | architecture.from_file(weights)
        misshapen = architecture.misshapen(together)
        config = architecture.model.config
        size = getattr(config.get_text_config(), setting, None) or getattr(config, setting, None)
        resized = [name for name in misshapen if architecture.state[name].shape[:1] == (size,) and together[name].shape]
        if resized:
            changed = architecture.with_settings(**{setting: together[resized[0]].shape[0]})
            if len(changed.misshapen(together)) < len(misshapen):
                architecture = changed
    return architecture


def _with_changes(given: Config, before: Config, after: Config) -> dict[str, Any]:
    """Make in `given` the changes that lead from `before` to `after`."""
    changed = dict(given)
    for key, value in after.items():
        if repr(value) == repr(before.get(key)):
            continue
        if key.endswith("_config") and all(isinstance(one.get(key), Mapping) for one in (given, before, after)):
            value = _with_changes(given[key], before[key], value)
        changed[key] = value
    return changed
