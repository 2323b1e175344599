"""Finds the embeddings of a PEFT model that were resized for new tokens.

They are frozen like the rest of the base, but the base's files do not have their new rows. So they belong with the
adapter, as they do in PEFT's own `save_pretrained`.
"""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from torchkeep.state.wrappers import name_cleaner


def resized_embeddings(model: Any) -> set[str]:
    """Return the names of the input and output embeddings' weights, if the base had another number of tokens."""
    if not hasattr(model, "peft_config") or not hasattr(getattr(model, "config", None), "get_text_config"):
        return set()
    original = _vocabulary_size_of(model.config.name_or_path)
    if original is None or original == getattr(model.config.get_text_config(), "vocab_size", original):
        return set()
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    weights = {id(parameter) for parameter in nn.ModuleList(layers).parameters()}
    clean = name_cleaner(model)
    return {clean(name) for name, value in model.named_parameters(remove_duplicate=False) if id(value) in weights}


def _vocabulary_size_of(name_or_path: str) -> int | None:
    """Read it from the folder that the model was loaded from, or from the Hub's cache. Nothing is downloaded."""
    if not name_or_path:
        return None
    with suppress(OSError, ValueError, KeyError):
        path = os.path.join(name_or_path, "config.json")
        if not os.path.isfile(path):
            path = str(sys.modules["huggingface_hub"].try_to_load_from_cache(name_or_path, "config.json"))
        config: Mapping[str, Any] = json.loads(Path(path).read_bytes())
        return (config.get("text_config") or config).get("vocab_size")
    return None
