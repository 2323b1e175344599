"""How transformers and PEFT models name their weights in files. The model declares these, so they are no guess."""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import nn

from torchkeep.names import has_prefix


class Convention(NamedTuple):
    target: Callable[[str], str | None]
    """`None` for a name that the model ignores."""
    covers: Callable[[str], bool]
    """Whether a file of this kind is meant to have this name of the model."""
    note: str


def convention(model: nn.Module, own: Collection[str], given: Collection[str]) -> Convention | None:
    if all(name in own for name in given):
        return None
    if isinstance(getattr(model, "peft_config", None), dict) and (found := _adapter(model, own, given)):
        return found
    if any(base.__module__.startswith("transformers.") for base in type(model).__mro__):
        return _transformers(model, own, given)
    return None


def _adapter(model: nn.Module, own: Collection[str], given: Collection[str]) -> Convention | None:
    """An adapter's file leaves the adapter's name out."""
    adapter = getattr(model, "active_adapter", None)
    if not isinstance(adapter, str):
        return None
    segment = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
    in_model = {segment.sub("", name): name for name in own if segment.search(name)}
    if not any(name in in_model and name not in own for name in given):
        return None
    covered = set(in_model.values())
    return Convention(lambda name: in_model.get(name, name), covered.__contains__, f'as the adapter "{adapter}"')


def _transformers(model: nn.Module, own: Collection[str], given: Collection[str]) -> Convention:
    base = str(getattr(model, "base_model_prefix", ""))
    ignored = [re.compile(pattern) for pattern in getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()]
    ignored += [re.compile(r"(^|\.)(position_ids|inv_freq|masked_bias)$")]  # buffers that are no longer stored
    model_has, file_has = (bool(base) and any(has_prefix(name, base) for name in names) for names in (own, given))

    def target(name: str) -> str | None:
        if name in own:
            return name
        name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name))
        if model_has and not file_has and any(has_prefix(other, f"{base}.{name.partition('.')[0]}") for other in own):
            name = f"{base}.{name}"
        elif file_has and not model_has:
            name = name.removeprefix(f"{base}.")
        return None if name not in own and any(pattern.search(name) for pattern in ignored) else name

    return Convention(target, lambda name: True, "named as transformers reads them")
