"""Brings several checkpoints' weights under the same names, for `diff` and `average`.

A run, its export and the model that it began with hold one model in different ways: with the names of the model in
memory or of `save_pretrained`, with a tied weight once or twice, and with or without PEFT's wrappers.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torchkeep.errors import warn
from torchkeep.names import listed
from torchkeep.weights import adapter_names
from torchkeep.weights.architecture import Architecture, Config, find_architecture
from torchkeep.weights.ties import ties_in, with_ties_filled

WeightSet = dict[str, Any]


def line_up(weight_sets: Sequence[WeightSet], config: Config | None, saved_from: Iterable[str]) -> list[WeightSet]:
    """Return the same weights, renamed where that gives them more names in common.

    Args:
        config: The model's, if any of the checkpoints has a Hugging Face config.
        saved_from: The classes that they were saved from, as far as is known.
    """
    lined_up = list(weight_sets)
    if _agree(lined_up):
        return lined_up
    lined_up = _with_ties_shared(_without_peft_differences(lined_up))
    if _agree(lined_up) or config is None:
        return lined_up
    architecture = find_architecture(config, lined_up[-1], saved_from=saved_from)
    if architecture is None:
        return lined_up
    return _without_ignored(_with_ties_shared([architecture.from_file(weights) for weights in lined_up]), architecture)


def _without_ignored(weight_sets: list[WeightSet], architecture: Architecture) -> list[WeightSet]:
    """Published files often have buffers that the model no longer stores, and so no run has."""
    unshared = [name for weights in weight_sets for name in weights if any(name not in one for one in weight_sets)]
    ignored = set(unshared) - architecture.state.keys() - set(architecture.unexpected(unshared))
    if ignored:
        warn(
            f"Not all sources have {listed(sorted(ignored), 3)}, which transformers ignores. That is left out, and "
            "the model does not need it."
        )
    return [{name: value for name, value in weights.items() if name not in ignored} for weights in weight_sets]


def _agree(weight_sets: Sequence[WeightSet]) -> bool:
    shapes = [{name: getattr(value, "shape", None) for name, value in weights.items()} for weights in weight_sets]
    return all(other == shapes[0] for other in shapes[1:])


def _without_peft_differences(weight_sets: Sequence[WeightSet]) -> list[WeightSet]:
    """Adapters go by the names of their files. Beside a plain model, their base's weights go by that one's names."""
    are_adapters = [any(map(adapter_names.is_low_rank, weights)) for weights in weight_sets]
    renamed = []
    for weights, is_adapter in zip(weight_sets, are_adapters, strict=True):
        if is_adapter:
            rename = adapter_names.in_file if all(are_adapters) else _beside_plain_model
            by_new_name = {rename(name): value for name, value in weights.items()}
            if len(by_new_name) == len(weights):  # several adapters would fall together
                weights = by_new_name
        renamed.append(weights)
    return renamed


def _beside_plain_model(name: str) -> str:
    if ".original_module." in name:  # its trained copy takes the plain name
        return name
    return adapter_names.in_base(name)


def _with_ties_shared(weight_sets: Sequence[WeightSet]) -> list[WeightSet]:
    """Where one set ties several names and another has only some of them, give that one the rest."""
    ties = [names for weights in weight_sets for names in ties_in(weights)]
    return [with_ties_filled(weights, ties) for weights in weight_sets]
