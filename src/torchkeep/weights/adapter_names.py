"""What PEFT calls the weights of a LoRA adapter, in a live model and in its files.

live model                                            adapter_model.safetensors
base_model.model.q.lora_A.default.weight              base_model.model.q.lora_A.weight
base_model.model.head.modules_to_save.default.weight  base_model.model.head.weight
base_model.model.q.base_layer.weight                  (usually absent: it is "q.weight" of the base model)
"""

import re
from collections.abc import Iterable

PREFIX = "base_model.model."

_ADAPTER_IN_NAME = re.compile(
    r"(?:(?P<kind>\.lora_\w+|\.trainable_tokens_\w+)|\.modules_to_save)\.(?!(?:weight|bias)$)(?P<adapter>[^.]+)"
)
_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save)(?=\.)")
_OF_A_PEFT_MODEL = re.compile(
    r"base_model\.model\..*\.(lora_|trainable_tokens_|base_layer\.|default(\.|$))|prompt_encoder\.default\."
)
_LOW_RANK = re.compile(r"\.(lora_|trainable_tokens_)")


def is_low_rank(name: str) -> bool:
    """Tell whether this is a weight that only makes sense together with one of the base model's."""
    return _LOW_RANK.search(name) is not None


def is_of_a_peft_model(names: Iterable[str]) -> bool:
    return any(_OF_A_PEFT_MODEL.match(name) for name in names)


def adapter_of(name: str) -> str | None:
    """Return the adapter that a live model's name belongs to, or `None` for a weight of the base."""
    match = _ADAPTER_IN_NAME.search(name)
    return match["adapter"] if match else None


def in_file(name: str) -> str:
    """Return the name in an adapter's file. One that is such a name already stays."""
    name = without_dora_suffix(_ADAPTER_IN_NAME.sub(r"\g<kind>", name))
    # A model that took its adapter from transformers' `add_adapter` has no prefix, though its files do.
    return PREFIX + name.removeprefix(PREFIX)


def without_dora_suffix(name: str) -> str:
    """DoRA's magnitudes are the weight of a module in a live model, and a bare tensor in a file."""
    return name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def in_base(name: str) -> str:
    """Return the base model's name for a weight that is not low-rank."""
    return _WRAPPERS.sub("", in_file(name)).removeprefix(PREFIX)


def adapted_module(name: str) -> str:
    """Return the base model's path of the module that a low-rank weight adapts."""
    return _LOW_RANK.split(in_base(name))[0]
