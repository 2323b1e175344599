"""The file of a PEFT adapter that is no LoRA, for the methods whose file only has other names than the live model.

Other methods compute what they save, as P-tuning runs its encoder and AdaLoRA cuts its ranks. Those need the model.
"""

import importlib
import re
import shlex
from collections.abc import Mapping
from typing import Any

from torchkeep.errors import UsageError
from torchkeep.names import listed
from torchkeep.weights import adapter_names
from torchkeep.weights.architecture import Config

_IN_LAYERS = ("IA3", "LOHA", "LOKR", "OFT", "FOURIERFT", "VERA")
_PROMPTS = ("PROMPT_TUNING", "PREFIX_TUNING")
_PROMPT_TABLE = "prompt_encoder.embedding.weight"
_VERA_PROJECTIONS = ("base_model.vera_A", "base_model.vera_B")
"""All layers share these, and the file has them once."""
_WAY_ON = "Build the PEFT model, fill it with torchkeep.load_weights, and call its save_pretrained."


def weights_in_file(weights: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Return a live model's adapter under the names of PEFT's file."""
    method = str(getattr(config["peft_type"], "value", config["peft_type"]))
    if method not in (*_IN_LAYERS, *_PROMPTS) or config.get("prefix_projection"):
        raise UsageError(f"Only PEFT can write this {method:.40} adapter, since that takes the model. {_WAY_ON}")
    holder = "prompt_encoder" if method in _PROMPTS else rf"{_prefix_of(method)}\w+"
    own_name = re.compile(rf"(?<![^.])(?P<holder>{holder})\.(?!(?:weight|bias)$)(?P<adapter>[^.]+)")
    adapters = sorted({match["adapter"] for match in map(own_name.search, weights) if match})
    if not adapters:
        raise UsageError(
            f"The config is for {method}, but the weights are not those of such a model: {listed(weights)}. Check both."
        )
    adapter = adapters[0]
    if others := [name for name in weights if adapter not in name.split(".")]:
        raise UsageError(
            f"The weights have {listed(others, 3)} besides the adapter {adapter!r}. To write the adapter alone, add "
            f"--only {shlex.quote(f'*.{adapter}')}. If training changed more: {_WAY_ON}"
        )

    renamed = {}
    for name, value in weights.items():
        name = own_name.sub(r"\g<holder>", name).replace(f".modules_to_save.{adapter}.", ".")
        name = name.removesuffix(f".{adapter}")  # VeRA's projections lack the method's prefix
        if method in _PROMPTS:
            renamed["prompt_embeddings" if name == _PROMPT_TABLE else name] = value
        elif name in _VERA_PROJECTIONS:
            renamed[name] = value
        elif not name.endswith((".vera_A", ".vera_B")):
            renamed[adapter_names.in_file(name)] = value
    if method == "VERA" and config.get("save_projection") and not renamed.keys() >= set(_VERA_PROJECTIONS):
        raise UsageError(
            f"The weights lack {listed(_VERA_PROJECTIONS)}, which the adapter's config asks for. {_WAY_ON}"
        )
    return renamed


def _prefix_of(method: str) -> str:
    """Ask PEFT how the names of a method's weights begin, such as "ia3_"."""
    try:
        return importlib.import_module("peft.mapping").PEFT_TYPE_TO_PREFIX_MAPPING[method]
    except (ImportError, AttributeError, KeyError):
        raise UsageError(f"Writing this {method} adapter needs a recent PEFT: pip install -U peft") from None
