"""Folds a LoRA adapter into its base model's weights, one layer at a time.

PEFT does the arithmetic. It puts the adapter into a model that has no weights, and each adapted layer is filled,
merged and dropped again when a writer gets to it. This uses only PEFT's public parts, and is tested with PEFT 0.22.
"""

import importlib
import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchkeep.errors import MismatchError, UnsupportedError, warn
from torchkeep.names import has_prefix, listed
from torchkeep.tensors.computed_tensors import JointResults, Tensors, cast, outline_of
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.weights import adapter_names
from torchkeep.weights.architecture import Config

_ADAPTER = "default"
_INITS_THAT_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora")
_INITS_THAT_CAN_BE_REPEATED = ("pissa", "olora")
"""These subtract the adapter's first value from the base, and `from_pretrained` does so again."""
_ELEMENTS_ADDED_AT_ONCE = 1 << 18
_CONVOLUTIONS: dict[int, Any] = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}


def merge(
    model: nn.Module | None,
    config: Config,
    base: Mapping[str, Any],
    replacements: Mapping[str, Any],
    low_rank: Mapping[str, Any],
    label: str,
) -> dict[str, Any]:
    """Return the merged weights. Each is computed when it is loaded.

    Args:
        model: The base model on the meta device, which is changed. Without it, the layers are told by their shapes.
        config: The adapter's.
        base: The base model's weights, under `model`'s names.
        replacements: Whole weights that the adapter has in place of the base's, under the base's names.
        low_rank: The rest of the adapter, under the names of its file.
        label: What to call the base in an error.
    """
    peft = _import_peft()
    weights = {**base, **replacements}
    if model is None:
        model, config = _adapted_layers_alone(weights, low_rank, config, label)
    places = model.state_dict(keep_vars=True)
    _add_adapter(peft, model, config, label)

    # Values are kept by the identity of their tensor in the model, so that tied names stay tied as in PEFT's merge.
    values = {id(places[name]): weights[name] for name in places if name in weights}
    values |= {id(places[name]): replacements[name] for name in places if name in replacements}
    results = JointResults()
    unused = set(low_rank)
    for path, layer in _outermost_adapted_layers(peft, model):
        state = layer.state_dict(keep_vars=True)
        for name, place in state.items():
            in_file = adapter_names.in_file(f"{path}.{name}")
            if in_file in low_rank:
                values[id(place)] = low_rank[in_file]
                unused.discard(in_file)
        inputs = _inputs_of(path, state, values, label)
        own = {name: inputs[name] for name in state if not adapter_names.is_low_rank(f".{name}")}
        is_from_the_base = not any(adapter_names.in_base(f"{path}.{name}") in replacements for name in own)
        init = _init_to_repeat(config) if is_from_the_base else None
        outline = {name: outline_of(tensor) for name, tensor in own.items()}
        merged = results.of(partial(_merge_layer, path, layer, init), inputs, outline)
        values |= {id(state[name]): tensor for name, tensor in merged.items()}
        _warn_of_ties(path, layer, places)
    if unused:
        raise _misfit(label, f"the adapter's config gives {listed(sorted(unused), 3)} no place in it")
    return weights | {name: values[id(place)] for name, place in places.items() if id(place) in values}


def _import_peft() -> Any:
    try:
        return importlib.import_module("peft")
    except ImportError:
        raise UnsupportedError("Merging an adapter needs PEFT: pip install peft") from None


def _misfit(label: str, fact: str) -> MismatchError:
    return MismatchError(f"The adapter does not fit {label}: {fact}. Give the model that it was trained on to --like.")


def _add_adapter(peft: Any, model: nn.Module, config: Config, label: str) -> None:
    if config.get("layer_replication"):
        raise UnsupportedError("An adapter that repeats layers cannot be merged. Export it without --merge.")
    # No initial values are needed, and PEFT would import the module that Megatron's settings name.
    settings = {**config, "init_lora_weights": True, "megatron_config": None}
    settings.pop("runtime_config", None)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([]), torch.device("meta"):
            warnings.simplefilter("ignore")  # they are advice about training
            peft.inject_adapter_in_model(peft.LoraConfig.from_peft_type(**settings), model, _ADAPTER, True)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise _misfit(label, f"PEFT says: {error!s:.300}".rstrip(".")) from None


def _outermost_adapted_layers(peft: Any, model: nn.Module) -> Iterator[tuple[str, Any]]:
    latest = None
    for path, module in model.named_modules():
        is_inside_latest = latest is not None and has_prefix(path, latest)
        if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer) and not is_inside_latest:
            latest = path
            yield path, module


def _inputs_of(path: str, state: Tensors, values: Mapping[int, Any], label: str) -> dict[str, LazyTensor]:
    """Return a value for each tensor of an adapted layer."""
    inputs = {}
    for name, place in state.items():
        value = values.get(id(place))
        shown = adapter_names.in_base(f"{path}.{name}")
        if value is None:
            raise _misfit(label, f"neither has {shown}")
        if not isinstance(value, LazyTensor) or value.dtype.itemsize == 1 or not value.dtype.is_floating_point:
            raise UnsupportedError(f"Cannot merge into {shown}, which is quantised. Give --like the unquantised model.")
        if tuple(value.shape) != place.shape:
            raise _misfit(label, f"{shown} is {tuple(value.shape)}, and should be {tuple(place.shape)}")
        if adapter_names.is_low_rank(f".{name}"):  # PEFT loads an adapter in at least single precision
            value = cast(value, torch.promote_types(value.dtype, torch.float32))
        inputs[name] = value
    return inputs


def _init_to_repeat(config: Config) -> str | None:
    init = config.get("init_lora_weights", True)
    if init in _INITS_THAT_LEAVE_THE_BASE:
        return None
    if init in _INITS_THAT_CAN_BE_REPEATED:
        return init
    raise UnsupportedError(
        f"The adapter was initialised with {init!r:.40}, which changed the base model in a way that cannot be "
        "repeated. Merge from a checkpoint of the whole model, or convert it to a plain LoRA adapter with PEFT."
    )


def _merge_layer(path: str, empty_layer: Any, init: str | None, tensors: Tensors) -> Tensors:
    layer = deepcopy(empty_layer)
    layer.load_state_dict(tensors, assign=True)
    try:
        if init is not None:
            trained = {name: tensor.clone() for name, tensor in tensors.items() if "lora_" in name}
            _repeat_init(layer, init)
            layer.load_state_dict(trained, assign=True, strict=False)
        tensors.clear()
        with _AddingInSlices():
            merged = _merged_base_layer(layer)
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise UnsupportedError(f"PEFT cannot merge {path}: {error!s:.300} Export it without --merge.") from None
    state = merged.state_dict()
    own_names = [name for name in empty_layer.state_dict() if not adapter_names.is_low_rank(f".{name}")]
    return {name: state[name.replace("base_layer.", "")] for name in own_names}


def _merged_base_layer(layer: Any) -> nn.Module:
    if hasattr(layer, "unload_and_optionally_merge_module"):  # it has adapted layers inside it
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    layer.merge()
    return layer.get_base_layer()


class _AddingInSlices(TorchFunctionMode):
    """Makes `weight += change` go a few rows at a time, with the same result.

    If the change is in a wider dtype, torch would otherwise make two widened copies of the whole weight.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.add_ or kwargs or not _are_matrices_of_one_shape(*args):
            return func(*args, **(kwargs or {}))
        weight, change = args
        rows = max(1, _ELEMENTS_ADDED_AT_ONCE // weight[0].numel())
        for weight_rows, change_rows in zip(weight.split(rows), change.split(rows), strict=True):
            weight_rows.add_(change_rows)
        return weight


def _are_matrices_of_one_shape(weight: torch.Tensor, change: object) -> bool:
    return isinstance(change, torch.Tensor) and weight.shape == change.shape and weight.dim() > 1 and weight.numel() > 0


def _repeat_init(layer: Any, init: str) -> None:
    if init == "olora":
        layer.olora_init(_ADAPTER)
    else:
        layer.pissa_init(_ADAPTER, init)


def _warn_of_ties(path: str, layer: Any, places: Tensors) -> None:
    weight = getattr(layer.get_base_layer(), "weight", None)
    tied = [name for name, place in places.items() if place is weight]
    if len(tied) > 1 and hasattr(layer, "lora_A"):
        warn(
            f"The adapter changes {path}, and {listed(tied)} are tied. As in PEFT's own merge, all of them change, so "
            "the merged model computes something else than the trained one. To avoid that, export without --merge."
        )


def _adapted_layers_alone(
    weights: Mapping[str, Any], low_rank: Mapping[str, Any], config: Config, label: str
) -> tuple[nn.Module, Config]:
    """Return a model that has only the adapted layers, at their paths, and a config that targets just those."""
    paths = {adapter_names.adapted_module(name): name for name in low_rank}
    model = nn.Module()
    for path in paths:
        weight = weights.get(f"{path}.weight")
        if not isinstance(weight, LazyTensor) or len(weight.shape) not in (2, *_CONVOLUTIONS):
            raise _misfit(label, f"it adapts {path}, and there is no such layer")
        holder = model
        *parents, last = path.split(".")
        for segment in parents:
            if not hasattr(holder, segment):
                holder.add_module(segment, nn.Module())
            holder = getattr(holder, segment)
        is_embedding = f"{adapter_names.PREFIX}{path}.lora_embedding_A" in low_rank
        with torch.device("meta"):
            holder.add_module(last, _layer_for(weight, f"{path}.bias" in weights, is_embedding, config))
    no_other_targets = dict.fromkeys(["modules_to_save", "layers_to_transform", "layers_pattern"])
    return model, {**config, **no_other_targets, "target_modules": list(paths)}


def _layer_for(weight: LazyTensor, has_bias: bool, is_embedding: bool, config: Config) -> nn.Module:
    rows, columns, *kernel = weight.shape
    if is_embedding:
        return nn.Embedding(rows, columns)
    if kernel:
        return _CONVOLUTIONS[len(weight.shape)](columns, rows, tuple(kernel), bias=has_bias)
    if config.get("fan_in_fan_out"):
        return importlib.import_module("transformers.pytorch_utils").Conv1D(columns, rows)
    return nn.Linear(columns, rows, bias=has_bias)
