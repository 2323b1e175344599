"""Decides what a Hugging Face folder is to be, and where its config and other files come from. Nothing is written.

It is a model or, for the weights of a PEFT adapter that is not to be merged, an adapter.
"""

import torch

from torchkeep.checkpoint.opening import OpenedCheckpoint
from torchkeep.errors import warn
from torchkeep.names import listed
from torchkeep.tools import overridden, pretrained_files
from torchkeep.tools.adapter_export import adapter_weights, export_merged, no_adapter_config_error
from torchkeep.tools.computed import cast_floats
from torchkeep.tools.export_contents import Export, ExportOptions
from torchkeep.tools.model_export import export_model, with_dtype
from torchkeep.tools.pretrained_files import Pretrained
from torchkeep.weights import adapter_names
from torchkeep.weights.architecture import Config
from torchkeep.weights.selecting import Selection


def assemble(
    selection: Selection, dtype: torch.dtype | None, source: OpenedCheckpoint, own: Pretrained, options: ExportOptions
) -> Export:
    """Return the folder for the weights that were selected from `source`, which has `own` beside them."""
    given = Pretrained("config=")
    if options.config is not None:
        given.add_config(options.config)
    model_config = _first(given.model_config, options.like.model_config, own.model_config)
    has_likes_config = model_config is not None and model_config is options.like.model_config
    adapter_config = _first(given.adapter_config, own.adapter_config, options.like.adapter_config)
    for config in (model_config, adapter_config):
        if config is not None:
            pretrained_files.warn_if_masked(config, source)
    if own.passed_over:
        warn(f"The export does not get {listed(own.passed_over)} from {own.label}. Copy what the model needs of that.")

    if model_config is not None and has_likes_config:
        model_config = overridden.with_labels_of(own.model_config, model_config)

    files = pretrained_files.files_of(options.like, own)
    if options.merge:
        export = export_merged(selection, dtype, model_config, adapter_config, own, options)
    elif adapter_config is not None and _is_an_adapter(selection, given, own):
        export = Export(cast_floats(adapter_weights(selection, adapter_config, options), dtype), adapter_config, files)
    elif adapter_names.is_of_a_peft_model(selection.values):
        raise no_adapter_config_error()
    elif _is_as_transformers_wrote_it(selection, source, model_config, own):
        export = Export(cast_floats(selection.values, dtype), with_dtype(model_config, dtype), files)
    else:
        export = export_model(selection, dtype, model_config, files, options)

    if has_likes_config and export.config is not None and export.config is not adapter_config:
        overridden.warn_of_settings(own, export.config, options.like)
    if options.like.files:
        overridden.warn_of_files(own, export.files, options.like)
    return export


def _first(*configs: Config | None) -> Config | None:
    return next((config for config in configs if config is not None), None)


def _is_an_adapter(selection: Selection, given: Pretrained, own: Pretrained) -> bool:
    """With an adapter's config at hand, the config that the user gave decides, and otherwise the weights do."""
    if given.config is not None:
        return given.adapter_config is not None
    names = selection.values.keys()
    is_adapted = any(map(adapter_names.is_low_rank, names)) or adapter_names.is_of_a_peft_model(names)
    return is_adapted or own.model_config is None


def _is_as_transformers_wrote_it(
    selection: Selection, source: OpenedCheckpoint, config: Config | None, own: Pretrained
) -> bool:
    """Such a folder's names need no change, and leaving them suits a model that this transformers does not know."""
    has_its_own_config = config is not None and config is own.model_config and bool(config.get("architectures"))
    return has_its_own_config and source.format.endswith("safetensors") and not selection.is_changed
