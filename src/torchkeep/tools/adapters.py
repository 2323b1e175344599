"""The weights of a PEFT model under the names that PEFT's own files give them."""

import re
from collections.abc import Mapping
from typing import Any

from torchkeep.errors import UsageError
from torchkeep.names import listed

CONFIG = "adapter_config.json"

_PREFIX = "base_model.model."
_NAMED = re.compile(r"(?:(?P<kept>\.lora_\w+)|\.modules_to_save)\.(?!(?:weight|bias)$)(?P<adapter>[^.]+)")
_OWN_WAY = "Load the weights into the PEFT model with torchkeep.load_weights, and call its save_pretrained."


def is_adapter(config: Mapping[str, Any] | None) -> bool:
    return config is not None and "peft_type" in config


def for_folder(values: dict[str, Any], config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Both libraries go on with fresh weights where a name is unknown to them, so what they would miss is refused."""
    adapters = sorted({found["adapter"] for found in map(_NAMED.search, values) if found})
    if config is None or not is_adapter(config):
        if any(name.startswith(_PREFIX) and ".lora_" in name for name in values):
            raise UsageError(
                f"These are the weights of a PEFT model, so the folder needs its {CONFIG} and not the base model's "
                "config. Give that with --config or config=. model.peft_config['default'].save_pretrained(folder) "
                "writes it."
            )
        return values
    if config["peft_type"] != "LORA" or config.get("trainable_token_indices"):
        raise UsageError(f"Only LoRA adapters without trainable tokens can be written for PEFT. {_OWN_WAY}")
    if not any(".lora_" in name for name in values):
        raise UsageError(f"The config is a LoRA adapter's, but the weights are not: {listed(values)}. Check both.")
    if len(adapters) > 1:
        raise UsageError(
            f"A folder holds one adapter, and the weights have {listed(adapters)}. "
            f'Choose one, as with --only "*.{adapters[0]}*" or only=.'
        )
    # A model that took its adapter from transformers' `add_adapter` has no prefix, though its files do.
    return {
        _PREFIX + _NAMED.sub(lambda found: found["kept"] or "", name).removeprefix(_PREFIX): value
        for name, value in values.items()
    }
