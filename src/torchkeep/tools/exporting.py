"""Puts a Hugging Face folder together from weights and from what lies beside them. Nothing is written here.

The folder is a model or, for the weights of a LoRA adapter that is not to be merged, an adapter. transformers and
PEFT both go on with fresh weights where they find no name that they know, so the names are checked here.
"""

import importlib.util
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from torchkeep.checkpoint.opening import OpenedCheckpoint, open_checkpoint
from torchkeep.errors import MismatchError, TorchkeepError, UnsupportedError, UsageError, warn
from torchkeep.names import has_prefix, listed
from torchkeep.storage.locate import PathLike
from torchkeep.tensors import dtypes
from torchkeep.tensors.computed_tensors import cast, have_equal_values
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import computed, lora_merge, pretrained_files
from torchkeep.tools.computed import cast_floats
from torchkeep.tools.pretrained_files import ADAPTER_CONFIG, MODEL_CONFIG, Files, Pretrained
from torchkeep.tools.taking import take_weights
from torchkeep.weights import accounting, adapter_names
from torchkeep.weights.architecture import Architecture, Config, find_architecture
from torchkeep.weights.selecting import Selection
from torchkeep.weights.ties import ties_in


@dataclass(frozen=True)
class ExportOptions:
    """What the user has given for a Hugging Face folder."""

    config: Config | None
    like: Pretrained
    """It is empty if `like=` was not given."""
    like_source: PathLike | None
    merge: bool
    storage_options: Mapping[str, Any] | None

    def base_weights(self) -> dict[str, Any]:
        """Open the weights of `like`. For a repository, that downloads them."""
        assert self.like_source is not None
        return _weights_at(self.like_source, self.storage_options)


@dataclass(frozen=True)
class Export:
    """The contents of a Hugging Face folder."""

    weights: dict[str, Any]
    config: Config | None
    files: Files


def assemble(
    selection: Selection, dtype: torch.dtype | None, source: OpenedCheckpoint, own: Pretrained, options: ExportOptions
) -> Export:
    """Return the folder for the weights that were selected from `source`, which has `own` beside them."""
    given = Pretrained("config=")
    if options.config is not None:
        given.add_config(options.config)
    model_config = _first(given.model_config, options.like.model_config, own.model_config)
    adapter_config = _first(given.adapter_config, own.adapter_config, options.like.adapter_config)
    for config in (model_config, adapter_config):
        if config is not None:
            pretrained_files.warn_if_masked(config, source)
    if own.passed_over:
        warn(f"The export does not get {listed(own.passed_over)} from {own.label}. Copy what the model needs of that.")

    has_low_rank = any(map(adapter_names.is_low_rank, selection.values))
    if options.merge:
        return _merged(selection, dtype, model_config, adapter_config, own, options)
    files = pretrained_files.files_of(options.like, own)
    is_adapter = given.adapter_config is not None or (
        given.model_config is None and adapter_config is not None and (has_low_rank or own.model_config is None)
    )
    if is_adapter:
        assert adapter_config is not None
        return Export(cast_floats(_adapter(selection, adapter_config, options), dtype), adapter_config, files)
    if adapter_names.is_of_a_peft_model(selection.values):
        raise _no_adapter_config()
    if _is_as_transformers_wrote_it(selection, source, model_config, own):
        return Export(cast_floats(selection.values, dtype), _with_dtype(model_config, dtype), files)
    return _model(selection, dtype, model_config, files, options)


def _first(*configs: Config | None) -> Config | None:
    return next((config for config in configs if config is not None), None)


def _weights_at(source: PathLike, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    return take_weights(open_checkpoint(source, storage_options)).values


def _is_quantised(config: Config | None) -> bool:
    return config is not None and bool(config.get("quantization_config"))


def _is_as_transformers_wrote_it(
    selection: Selection, source: OpenedCheckpoint, config: Config | None, own: Pretrained
) -> bool:
    """Such a folder's names need no change, and leaving them suits a model that this transformers does not know."""
    has_its_own_config = config is not None and config is own.model_config and bool(config.get("architectures"))
    return has_its_own_config and source.format.endswith("safetensors") and not selection.is_changed


# A model


def _model(
    selection: Selection, dtype: torch.dtype | None, config: Config | None, files: Files, options: ExportOptions
) -> Export:
    weights = selection.values
    base = {}
    if selection.is_subset and options.like_source is not None:
        base = options.base_weights()
    is_quantised = _is_quantised(config) or bool(accounting.packed_names(weights))
    if _is_quantised(config) and config is options.like.model_config and not accounting.packed_names(weights):
        raise UsageError(f"{options.like.label} is quantised. Give --like the unquantised model, or give --config.")

    architecture = None
    if not is_quantised:
        architecture = find_architecture(config, weights, base=base, saved_from=selection.class_names)
    if architecture is None or config is None:
        _warn_without_transformers(config)
        return Export(cast_floats(base | weights, dtype), _with_dtype(config, dtype), files)
    weights = _with_a_place(architecture, base, options.like.label) | architecture.from_file(weights)
    is_strict = options.like_source is not None and not selection.is_changed
    return _as_save_pretrained(architecture, weights, dtype, config, files, options, is_strict)


def _warn_without_transformers(config: Config | None) -> None:
    if config is not None and "transformers_version" in config and importlib.util.find_spec("transformers") is None:
        warn(
            "transformers is not installed, so the weights keep the names that they have, and are not checked against "
            "the config. Install it to get the names that save_pretrained writes."
        )


def _with_a_place(architecture: Architecture, base: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Return the base's weights that the class has, under its names. It may have another head than the base."""
    named = architecture.from_file(base)
    left_out = architecture.unexpected(named)
    if left_out:
        warn(f"{architecture.name} has no place for {listed(left_out)} of {label}, so the export is without them.")
    return {name: value for name, value in named.items() if name in architecture.state}


def _as_save_pretrained(
    architecture: Architecture,
    weights: dict[str, Any],
    dtype: torch.dtype | None,
    config: Config,
    files: Files,
    options: ExportOptions,
    is_strict: bool,
) -> Export:
    """Return the folder for weights that have the names of the model in memory."""
    if architecture.broken_ties(weights):
        architecture = architecture.with_settings(tie_word_embeddings=False)
        if still_tied := architecture.broken_ties(weights):
            raise MismatchError(
                f"{architecture.name} ties {listed(still_tied)}, and their values differ. Leave all but one out with "
                "--skip."
            )
    _check_fit(architecture, weights, is_strict)
    complete = architecture.complete_config(config)
    _warn_of_new_tokens(complete, files, options.like)
    # transformers loads all weights in the dtype that the config names.
    floats = [weights[name] for name in architecture.state if computed.is_float_tensor(weights.get(name))]
    if floats:
        complete = _with_dtype({"dtype": None} | complete, dtype or max(floats, key=lambda one: one.nbytes).dtype)
    return Export(cast_floats(architecture.to_file(weights), dtype), complete, files)


def _check_fit(architecture: Architecture, weights: Mapping[str, Any], is_strict: bool) -> None:
    problems = []
    if missing := architecture.missing(weights):
        problems.append(f"they lack {listed(missing, 3)}")
    if misshapen := architecture.misshapen(weights):
        name = misshapen[0]
        problems.append(f"{name} is {tuple(weights[name].shape)} and not {tuple(architecture.state[name].shape)}")
    can_be_served = not problems
    if unexpected := architecture.unexpected(weights):
        problems.append(f"it has no place for {listed(unexpected, 3)}")
    if not problems:
        return
    message = (
        f"The weights do not fit the {architecture.name} of the config: {'; '.join(problems)}. Check --like and "
        "--config, or change the names with --rename."
    )
    if is_strict and not can_be_served:
        raise MismatchError(message)
    warn(message)


def _warn_of_new_tokens(config: Config, files: Files, like: Pretrained) -> None:
    has_likes_tokenizer = any(files.get(name) is read for name, read in like.tokenizer_files.items())
    if has_likes_tokenizer and _vocabulary_size(config) > _vocabulary_size(like.model_config or config):
        warn(
            f"The model has embeddings for more tokens than {like.label}, whose tokenizer the export gets. If you "
            "added tokens, save your tokenizer into the export with its save_pretrained."
        )


def _vocabulary_size(config: Config) -> int:
    return (config.get("text_config") or config).get("vocab_size") or 0


def _with_dtype(config: Any, dtype: torch.dtype | None) -> Any:
    """Name the dtype wherever the config or that of a part names one."""
    if config is None or dtype is None:
        return config
    changed = dict(config)
    if "torch_dtype" in changed and changed.get("dtype", "") is None:
        del changed["dtype"]
    for key, value in changed.items():
        if key in ("dtype", "torch_dtype"):
            changed[key] = dtypes.NAMES[dtype]
        elif isinstance(value, Mapping) and str(key).endswith("_config"):
            changed[key] = _with_dtype(value, dtype)
    return changed


# An adapter


def _no_adapter_config() -> UsageError:
    return UsageError(
        f"These are the weights of a PEFT model, so the folder needs its {ADAPTER_CONFIG} and not the base model's "
        f"{MODEL_CONFIG}. Give that with --config or config=. "
        "model.peft_config['default'].save_pretrained(folder) writes it."
    )


def _check_one_lora_adapter(weights: Mapping[str, Any], config: Config) -> None:
    if config["peft_type"] != "LORA":
        raise UsageError(
            "Only LoRA adapters can be written for PEFT. "
            "Load the weights into the PEFT model with torchkeep.load_weights, and call its save_pretrained."
        )
    if not any(map(adapter_names.is_low_rank, weights)):
        raise UsageError(f"The config is a LoRA adapter's, but the weights are not: {listed(weights)}. Check both.")
    adapters = sorted({adapter for adapter in map(adapter_names.adapter_of, weights) if adapter is not None})
    if len(adapters) > 1:
        raise UsageError(
            f"A folder holds one adapter, and the weights have {listed(adapters)}. "
            f'Choose one, as with --only "*.{adapters[0]}*" or only=.'
        )


def _adapter(selection: Selection, config: Config, options: ExportOptions) -> dict[str, Any]:
    """Return the weights of an adapter's file. Of the base's, it keeps all that are not known to be unchanged."""
    weights = selection.values
    _check_one_lora_adapter(weights, config)
    of_the_base = [name for name in weights if adapter_names.adapter_of(name) is None]
    unchanged = set()
    if of_the_base and len(of_the_base) < len(weights):  # otherwise it is an adapter's file already
        base = _base_to_compare(config, options)
        unchanged = {
            name for name in of_the_base if _is_unchanged(weights[name], base.get(adapter_names.in_base(name)))
        }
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
            config, weights = pretrained_files.read_like(folder, None).model_config, _weights_at(folder, None)
    architecture = find_architecture(config, weights) if weights and not _is_quantised(config) else None
    return weights if architecture is None else architecture.from_file(weights)


def _is_unchanged(value: Any, original: Any) -> bool:
    if not isinstance(value, LazyTensor) or not isinstance(original, LazyTensor):
        return False
    if value.dtype.is_floating_point:  # the base may have been loaded in another precision
        original = cast(original, value.dtype)
    return have_equal_values(value, original)


# An adapter merged into its base


def _merged(
    selection: Selection,
    dtype: torch.dtype | None,
    config: Config | None,
    adapter_config: Config | None,
    own: Pretrained,
    options: ExportOptions,
) -> Export:
    weights, label = selection.values, options.like.label
    if not any(map(adapter_names.is_low_rank, weights)):
        raise UsageError(f"--merge takes a LoRA adapter, and these weights are none: {listed(weights)}.")
    if adapter_config is None:
        raise _no_adapter_config()
    _check_one_lora_adapter(weights, adapter_config)
    if _is_quantised(config):
        raise UnsupportedError(f"Cannot merge into {label}, which is quantised. Give --like the unquantised model.")

    low_rank = {adapter_names.in_file(name): weights[name] for name in weights if adapter_names.is_low_rank(name)}
    replacements, copies = _whole_weights(weights, adapter_config)
    base = options.base_weights()
    modules = {adapter_names.adapted_module(name) for name in low_rank}
    saved_from = [*selection.class_names, str((adapter_config.get("auto_mapping") or {}).get("base_model_class"))]
    architecture = find_architecture(config, replacements | copies, base=base, modules=modules, saved_from=saved_from)

    model = None
    # An adapter from before transformers 5 has the names of the base's file, and is merged under those.
    if architecture is not None and modules <= dict(architecture.model.named_modules()).keys():
        model = architecture.with_settings().model
        base = _with_a_place(architecture, base, label)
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
        return Export(cast_floats(merged, dtype), _with_dtype(config, dtype), files)
    return _as_save_pretrained(architecture, architecture.from_file(merged), dtype, config, files, options, True)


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
