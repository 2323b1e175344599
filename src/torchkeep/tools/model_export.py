"""The folder of a whole model: the names that `save_pretrained` writes, and a config that fits the weights.

transformers goes on with fresh weights where it finds no name that it knows, so the names are checked here.
"""

import importlib.util
import shlex
from collections.abc import Mapping
from typing import Any

import torch

from torchkeep.errors import MismatchError, UsageError, warn
from torchkeep.names import listed
from torchkeep.tensors import dtypes
from torchkeep.tools import computed
from torchkeep.tools.computed import cast_floats
from torchkeep.tools.export_contents import Export, ExportOptions
from torchkeep.tools.pretrained_files import Files, Pretrained
from torchkeep.weights import accounting, matching
from torchkeep.weights.architecture import Architecture, Config, find_architecture
from torchkeep.weights.selecting import Selection


def export_model(
    selection: Selection, dtype: torch.dtype | None, config: Config | None, files: Files, options: ExportOptions
) -> Export:
    weights = selection.values
    base = {}
    if selection.is_subset and options.like_source is not None:
        base = options.base_weights()
    is_quantised = is_quantised_config(config) or bool(accounting.packed_names(weights))
    has_likes_config = options.config is None and options.like.model_config is not None
    if is_quantised_config(config) and has_likes_config and not accounting.packed_names(weights):
        raise UsageError(f"{options.like.label} is quantised. Give --like the unquantised model, or give --config.")

    architecture = None
    if not is_quantised:
        architecture = find_architecture(config, weights, base=base, saved_from=selection.class_names)
    if architecture is None or config is None:
        _warn_without_transformers(config)
        return Export(cast_floats(base | weights, dtype), with_dtype(config, dtype), files)
    weights = with_a_place(architecture, base, options.like.label) | architecture.from_file(weights)
    # Weights may be left out on purpose. But if others then have no place, they have only been given wrong names.
    has_misfits = bool(architecture.unexpected(weights) or architecture.misshapen(weights))
    is_strict = options.like_source is not None and (has_misfits or not selection.is_changed)
    return as_save_pretrained(architecture, weights, dtype, config, files, options, is_strict=is_strict)


def _warn_without_transformers(config: Config | None) -> None:
    if config is not None and "transformers_version" in config and importlib.util.find_spec("transformers") is None:
        warn(
            "transformers is not installed, so the weights keep the names that they have, and are not checked against "
            "the config. Install it to get the names that save_pretrained writes."
        )


def with_a_place(architecture: Architecture, base: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Return the base's weights that the class has, under its names. It may have another head than the base."""
    named = architecture.from_file(base)
    left_out = architecture.unexpected(named)
    if left_out:
        warn(
            f"{architecture.name} has no place for {listed(left_out)} of {label}, so the export is without them. "
            "That is as it should be if you trained another head. Otherwise check --like and --config."
        )
    return {name: value for name, value in named.items() if name in architecture.state}


def as_save_pretrained(
    architecture: Architecture,
    weights: dict[str, Any],
    dtype: torch.dtype | None,
    config: Config,
    files: Files,
    options: ExportOptions,
    *,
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
        complete = with_dtype({"dtype": None} | complete, dtype or max(floats, key=lambda one: one.nbytes).dtype)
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
    advice = "Check --like and --config, or change the names with --rename."
    rename = matching.suggest(_shapes(weights, unexpected), _shapes(architecture.state, missing))
    if rename:
        options = " ".join(f"--rename {shlex.quote(f'{old}={new}')}" for old, new in rename.items())
        advice = f"Going by names and shapes, try {options}."
    message = f"The weights do not fit the {architecture.name} of the config: {'; '.join(problems)}. {advice}"
    if is_strict and not can_be_served:
        raise MismatchError(message)
    warn(message)


def _shapes(weights: Mapping[str, Any], names: list[str]) -> matching.Shapes:
    return {name: tuple(weights[name].shape) for name in names if hasattr(weights[name], "shape")}


def _warn_of_new_tokens(config: Config, files: Files, like: Pretrained) -> None:
    has_likes_tokenizer = any(files.get(name) is read for name, read in like.tokenizer_files.items())
    if has_likes_tokenizer and _vocabulary_size(config) > _vocabulary_size(like.model_config or config):
        warn(
            f"The model has embeddings for more tokens than {like.label}, whose tokenizer the export gets. If you "
            "added tokens, save your tokenizer into the export with its save_pretrained."
        )


def _vocabulary_size(config: Config) -> int:
    return (config.get("text_config") or config).get("vocab_size") or 0


def with_dtype(config: Any, dtype: torch.dtype | None) -> Any:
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
            changed[key] = with_dtype(value, dtype)
    return changed


def is_quantised_config(config: Config | None) -> bool:
    return config is not None and bool(config.get("quantization_config"))
