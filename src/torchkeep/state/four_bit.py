"""bitsandbytes' quantised layers, whose `state_dict` has *statistics* beside each weight.

They say what the weight's bytes mean. A 4-bit layer lists them, as in "weight.absmax", and cannot load them again.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from torchkeep.state.libraries import is_imported
from torchkeep.state.wrappers import ModuleContents

_EIGHT_BIT_STATISTICS = ("SCB", "weight_format")


def four_bit_layers(contents: ModuleContents) -> dict[str, nn.Module]:
    """Return the layers whose weight is quantised to 4 bits, by the name of that weight."""
    if not is_imported("bitsandbytes"):
        return {}
    layer_class = sys.modules["bitsandbytes"].nn.Linear4bit
    return {
        f"{prefix}weight": module
        for prefix, module in contents.modules.items()
        if isinstance(module, layer_class) and getattr(module.weight, "quant_state", None) is not None
    }


def statistics_by_weight(names: Iterable[str], weights: Iterable[str]) -> dict[str, list[str]]:
    """Return, for each of these weights, the names that are under its own."""
    found: dict[str, list[str]] = {weight: [] for weight in weights}
    for name in names:
        start, separator, _ = f".{name}".rpartition(".weight.")
        weight = f"{start}.weight".removeprefix(".")
        if separator and weight in found:
            found[weight].append(name)
    return found


def statistics_of(names: Iterable[str], weights: Iterable[str]) -> set[str]:
    """Return those of the names that are statistics of one of these weights, in 4 bits or in 8."""
    names, weights = set(names), list(weights)
    found = {name for listed in statistics_by_weight(names, weights).values() for name in listed}
    prefixes = [weight.removesuffix("weight") for weight in weights]
    return found | (names & {prefix + name for prefix in prefixes for name in _EIGHT_BIT_STATISTICS})


def quant_state_for(layer: Any, statistics: Mapping[str, Any]) -> Any:
    """Return bitsandbytes' own form of the statistics, or raise `ValueError` if they are not for such a layer."""
    live = layer.weight.quant_state
    try:
        quant_state = type(live).from_dict(dict(statistics), device=layer.weight.device)
    except (KeyError, ValueError, TypeError, AssertionError, AttributeError) as error:
        raise ValueError("the file lacks some of its 4-bit statistics, such as absmax and quant_state") from error
    if quant_state.shape != live.shape:
        raise ValueError(f"file {tuple(quant_state.shape)}, model {tuple(live.shape)}")
    if quant_state.absmax.numel() != -(-live.shape.numel() // quant_state.blocksize):
        raise ValueError("its absmax in the file is not for a weight of this size")
    return quant_state


def set_quant_state(layer: Any, quant_state: Any) -> None:
    weight = layer.weight
    layer.quant_state = weight.quant_state = quant_state
    weight.blocksize = quant_state.blocksize
    weight.quant_type = quant_state.quant_type
    weight.compress_statistics = quant_state.nested
