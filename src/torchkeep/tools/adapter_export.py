"""The folder of a LoRA adapter, by itself or merged into its base model."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from torchkeep.errors import TorchkeepError, UnsupportedError, UsageError, warn
from torchkeep.names import has_prefix, listed
from torchkeep.tensors.computed_tensors import cast, have_equal_values
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import computed, lora_merge, other_adapters, pretrained_files
from torchkeep.tools.computed import cast_floats
from torchkeep.tools.export_contents import Export, ExportOptions, weights_at
from torchkeep.tools.model_export import as_save_pretrained, is_quantised_config, with_a_place, with_dtype
from torchkeep.tools.pretrained_files import ADAPTER_CONFIG, MODEL_CONFIG, Pretrained
from torchkeep.weights import accounting, adapter_names
from torchkeep.weights.architecture import Config, classes_ending_in, find_architecture
from torchkeep.weights.selecting import Selection
from torchkeep.weights.ties import ties_in

_HEAD_OF_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
"""PEFT's tasks that give the base a new head. Such heads can have the same names and shapes."""


def no_adapter_config_error() -> UsageError:
    return UsageError(
        f"These are the weights of a PEFT model, so the folder needs its {ADAPTER_CONFIG} and not the base model's "
        f"{MODEL_CONFIG}. Give that with --config or config=. "
        "model.peft_config['default'].save_pretrained(folder) writes it."
    )


def _check_one_lora_adapter(weights: Mapping[str, Any], config: Config) -> None:
    if config["peft_type"] != "LORA":
        raise UsageError(
            "Only LoRA adapters can be merged. "
            "Build the PEFT model, fill it with torchkeep.load_weights, and call its merge_and_unload."
        )
    if not any(map(adapter_names.is_low_rank, weights)):
        raise UsageError(f"The config is a LoRA adapter's, but the weights are not: {listed(weights)}. Check both.")
    adapters = sorted({adapter for adapter in map(adapter_names.adapter_of, weights) if adapter is not None})
    if len(adapters) > 1:
        raise UsageError(
            f"A folder holds one adapter, and the weights have {listed(adapters)}. "
            f'Choose one, as with --only "*.{adapters[0]}*" or only=.'
        )


def adapter_weights(selection: Selection, config: Config, options: ExportOptions) -> dict[str, Any]:
    """Return the weights of an adapter's file. Of the base's, it keeps all that are not known to be unchanged."""
    weights = selection.values
    if config["peft_type"] != "LORA":
        return other_adapters.weights_in_file(weights, config)
    _check_one_lora_adapter(weights, config)
    of_the_base = {name for name in weights if adapter_names.adapter_of(name) is None}
    unchanged = set()
    if of_the_base and len(of_the_base) < len(weights):  # otherwise it is an adapter's file already
        base = _base_to_compare(config, options)
        unchanged = {
            name for name in of_the_base if _is_unchanged(weights[name], base.get(adapter_names.in_base(name)))
        }
        # A quantised weight cannot train, though a scale beside it might.
        unchanged |= {name for name in accounting.packed_names(weights) if name in of_the_base and "scale" not in name}
    # A tied head shares the embedding's trainable tokens, and PEFT reads them under the first name alone.
    twins = {name for names in ties_in(weights) for name in names[1:] if ".trainable_tokens_" in name}
    left_out = unchanged | twins
    return {adapter_names.in_file(name): value for name, value in weights.items() if name not in left_out}


def _base_to_compare(adapter_config: Config, options: ExportOptions) -> dict[str, Any]:
    """Return the weights of `like` or of the local folder that the config names, if they can be read."""
    config, weights = options.like.model_config, {}
    named = adapter_config.get("base_model_name_or_path")
    with suppress(TorchkeepError):
        if options.like_source is not None:
            weights = options.base_weights()
        elif isinstance(named, str) and os.path.isfile(os.path.join(named, MODEL_CONFIG)):
            folder = os.path.abspath(named)
            config, weights = pretrained_files.read_like(folder, None).model_config, weights_at(folder, None)
    architecture = find_architecture(config, weights) if weights and not is_quantised_config(config) else None
    return weights if architecture is None else architecture.from_file(weights)


def _is_unchanged(value: Any, original: Any) -> bool:
    if not isinstance(value, LazyTensor) or not isinstance(original, LazyTensor):
        return False
    if value.dtype.is_floating_point:  # the base may have been loaded in another precision
        original = cast(original, value.dtype)
    return have_equal_values(value, original)


def export_merged(
    selection: Selection,
    dtype: torch.dtype | None,
    config: Config | None,
    adapter_config: Config | None,
    own: Pretrained,
    options: ExportOptions,
) -> Export:
    weights, label = selection.values, options.like.label
    if adapter_config is None and not any(map(adapter_names.is_low_rank, weights)):
        raise UsageError(f"--merge takes a LoRA adapter, and these weights are none: {listed(weights)}.")
    if adapter_config is None:
        raise no_adapter_config_error()
    _check_one_lora_adapter(weights, adapter_config)
    if is_quantised_config(config):
        raise UnsupportedError(f"Cannot merge into {label}, which is quantised. Give --like the unquantised model.")

    low_rank = {adapter_names.in_file(name): weights[name] for name in weights if adapter_names.is_low_rank(name)}
    replacements, copies = _whole_weights(weights, adapter_config)
    base = options.base_weights()
    modules = {adapter_names.adapted_module(name) for name in low_rank}
    saved_from = [*selection.class_names, str((adapter_config.get("auto_mapping") or {}).get("base_model_class"))]
    if head := _HEAD_OF_TASK.get(str(adapter_config.get("task_type"))):
        saved_from += classes_ending_in(head, config)
    architecture = find_architecture(config, replacements | copies, base=base, modules=modules, saved_from=saved_from)

    model = None
    # An adapter from before transformers 5 has the names of the base's file, and is merged under those.
    if architecture is not None and modules <= dict(architecture.model.named_modules()).keys():
        model = architecture.with_settings().model
        base = with_a_place(architecture, base, label)
    base = _in_one_precision(base, base, dtype)
    replacements, copies = (_in_one_precision(part, base, dtype) for part in (replacements, copies))
    merged = lora_merge.merge(model, adapter_config, base, replacements, low_rank, label) | copies

    # The adapter's tokenizer is the one that training used, which may have more tokens or another chat template.
    files = pretrained_files.files_of(own, options.like)
    if "README.md" in own.files:  # PEFT's says that the folder is an adapter
        files = {name: read for name, read in files.items() if name != "README.md"}
    if architecture is None or config is None:
        if homeless := [name for name in merged if name not in base]:
            warn(f"The adapter has {listed(homeless)}, which {label} lacks. Check that the config fits the export.")
        return Export(cast_floats(merged, dtype), with_dtype(config, dtype), files)
    merged = architecture.from_file(merged)
    return as_save_pretrained(architecture, merged, dtype, config, files, options, is_strict=True)


def _whole_weights(weights: Mapping[str, Any], config: Config) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what an adapter has besides its low-rank weights, under the base's names.

    First come those that overwrite the base's, such as resized embeddings. Then come the trained copies of
    `modules_to_save`, which take one name alone even if the base ties it to others.
    """
    packed = set(accounting.packed_names(weights))  # training had quantised the base, and `like` has the original
    copied_modules = config.get("modules_to_save") or ()
    replacements, copies = {}, {}
    for name, value in weights.items():
        is_quantised = name in packed or (".base_layer." in name and not isinstance(value, LazyTensor))
        if adapter_names.is_low_rank(name) or is_quantised:
            continue
        in_base = adapter_names.in_base(name)
        is_listed = any(f"{module}." in in_base or has_prefix(in_base, module) for module in copied_modules)
        if ".modules_to_save." in name or (is_listed and ".original_module." not in name):
            copies[in_base] = value
        else:
            replacements[in_base] = value
    return replacements, copies


def _in_one_precision(weights: Mapping[str, Any], base: Mapping[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """Cast floats as loading them into the base would. If the export is to be wider than the base, so is the merge."""
    floats = [value for value in base.values() if computed.is_float_tensor(value)]
    largest = max(floats, key=lambda tensor: tensor.nbytes, default=None)
    by_identity = {}
    for name, value in weights.items():
        like = base.get(name, largest)
        if computed.is_float_tensor(value) and computed.is_float_tensor(like) and like.dtype.itemsize > 1:
            is_wider = dtype is not None and dtype.itemsize > like.dtype.itemsize
            by_identity[id(value)] = cast(value, dtype if dtype is not None and is_wider else like.dtype)
    return {name: by_identity.get(id(value), value) for name, value in weights.items()}
