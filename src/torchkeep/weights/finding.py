"""Finding sets of weights in a saved tree."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from torchkeep.errors import MismatchError
from torchkeep.names import listed
from torchkeep.record import Record
from torchkeep.state.selections import named_state
from torchkeep.state.wrappers import WRAPPERS
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Array, Assembled, Instance, Saved, Trainable
from torchkeep.weights.matching import after

_USUAL = re.compile(r"(model|net|network|module|weights|params|state)?_?(state_dict|state|weights)?", re.IGNORECASE)
_AVERAGED = re.compile(r"(^|[._\W])(ema|swa|shadow|averaged?)(\d|[._\W]|$)", re.IGNORECASE)
_NO_WEIGHTS = re.compile(r"optim.*|.*rng.*|random_states.*|.*schedulers?(_state_dict)?|loops|hyper_parameters")
_DEEPEST = 4


@dataclass
class Weights:
    """A flat state dict, and where in the file it is."""

    path: str
    values: dict[str, Any]
    versions: Mapping[str, Any] | None = None
    """Those of the modules, where the file has them."""
    partial: bool = False
    """It is a `subset`, and is not meant to have all of a model's names."""
    loose: set[str] = field(default_factory=set)
    """Names of what is only stored beside the weights, such as an epoch or the counter of an `AveragedModel`."""

    @property
    def averaged(self) -> bool:
        return is_averaged(self.path)

    @property
    def usual(self) -> bool:
        return is_usual(self.path)


def is_usual(name: str) -> bool:
    return bool(name) and all(map(_USUAL.fullmatch, name.split(".")))


def is_averaged(name: str) -> bool:
    return _AVERAGED.search(name) is not None


def members(node: Any) -> Mapping[Any, Any]:
    """What a node of the tree holds, by key."""
    if isinstance(node, Saved):
        node = node.state
    elif isinstance(node, Instance):
        node = node.contents
    elif isinstance(node, Record):
        node = node.fields
    return node if isinstance(node, Mapping) else dict(enumerate(node)) if isinstance(node, list | tuple) else {}


def lookup(tree: Any, path: str) -> tuple[Any, str]:
    """Follow a dotted path as far as it goes, where a key may hold dots itself. Also returns what is left of it."""
    while path:
        inside = {_text(key): value for key, value in members(tree).items()}
        key = max((key for key in inside if f"{path}.".startswith(f"{key}.")), key=len, default=None)
        if key is None:
            break
        tree, path = inside[key], path[len(key) + 1 :]
    return tree, path


def candidates(tree: Any, path: str = "", depth: int = 0) -> Iterator[Weights]:
    """Each part of the tree that could be a model's weights, inner ones first."""
    if _is_optimizer(tree):
        return
    inner: list[Weights] = []
    if depth < _DEEPEST and not _is_module(tree):
        for key, value in members(tree).items():
            if members(value) or _is_module(value):
                name = _text(key)
                if not (depth == 0 and _NO_WEIGHTS.fullmatch(name)):
                    inner += candidates(value, f"{path}.{name}" if path else name, depth + 1)
    yield from inner
    # The whole is a candidate too: {"encoder": {...}, "decoder": {...}} may be one model.
    if (weights := _flatten(tree, path)) and not isinstance(tree, list | tuple):
        yield weights


def in_part(tree: Any, part: str, label: str) -> list[Weights]:
    node, prefix = lookup(tree, part)
    found = list(candidates(node, part.removesuffix(prefix).rstrip("."), depth=1))
    if prefix:  # the rest of the path may be a prefix of the weights' own names
        whole = found[-1].values if found else {}
        values = {rest: value for name, value in whole.items() if (rest := after(name, prefix))}
        found = [Weights(part, values, loose=_counters(values))] if values else []
    if not found:
        there = [weights.path for weights in candidates(tree) if weights.path]
        raise MismatchError(
            f"{label} has no weights under {part!r}. "
            + (f"It has them under {listed(there, 10)}." if there else "It has no entries, so name none.")
        )
    return found


def choose(found: list[Weights], fit: Callable[[Weights], tuple[int, int]], label: str, argument: str) -> Weights:
    """The one with most of the model's names; then a usual name such as "model"; then shapes. An EMA comes last.

    `fit` counts the names that agree, and those whose shapes do too.
    """
    if not found:
        raise MismatchError(f"{label} holds no weights. Look at what it does hold with torchkeep.read().")
    if len(found) == 1:
        return found[0]
    has_usual = any(weights.usual for weights in found)
    fits = [fit(weights) for weights in found]
    ranks = [
        (
            not (has_usual and weights.averaged),
            names,
            weights.usual,
            shapes,
            not weights.averaged,
            -len(weights.values) * bool(names),
        )
        for weights, (names, shapes) in zip(found, fits, strict=True)
    ]
    best = [weights for weights, rank in zip(found, ranks, strict=True) if rank == max(ranks)]
    rivals = [
        weights for weights in best if list(map(id, weights.values.values())) != list(map(id, best[0].values.values()))
    ]
    if rivals and max(ranks)[1]:
        raise MismatchError(
            f"{label} holds weights that fit equally well under {listed([w.path for w in (best[0], *rivals)], 10)}. "
            f"Choose one with {argument.format(repr(best[0].path))}."
        )
    return best[0]


def shape_of(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, LazyTensor) or (isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)):
        return tuple(value.shape)
    return None


def _flatten(node: Any, path: str) -> Weights | None:
    weights = Weights(path, {}, getattr(node, "_metadata", None) if isinstance(node, dict) else None)
    if isinstance(node, Saved) and node.kind == "module":
        weights.versions, weights.partial = node.details.get("versions"), "base" in node.details

    def add(name: str, value: Any, depth: int) -> None:
        inside = _state_of(value) if _is_module(value) else members(value)
        if (tensor := _as_tensor(value)) is not None:
            weights.values[name] = tensor
        elif _is_optimizer(value):
            return
        elif depth == 0 or (depth < 64 and inside and _is_nesting(name, value)):
            for key, item in inside.items():
                if not (depth == 0 and members(item) and not path and _NO_WEIGHTS.fullmatch(_text(key))):
                    add(f"{name}.{_text(key)}" if name else _text(key), item, depth + 1)
        else:
            weights.values[name] = value
            weights.loose.add(name)

    add("", node, 0)
    weights.loose |= _counters(weights.values)
    if _is_module(node):
        return weights
    return weights if len(weights.values) > len(weights.loose) and "" not in weights.values else None


def _counters(names: Collection[str]) -> set[str]:
    """Only if the names are those of one `AveragedModel`: a model that holds one as a child needs its counter."""
    bare = [name for name in names if name.partition(".")[0] not in WRAPPERS]
    return {"n_averaged"} if bare == ["n_averaged"] and len(names) > 1 else set()


def _is_nesting(name: str, value: Any) -> bool:
    return not name.endswith("_extra_state") and (isinstance(value, Mapping | Saved) or _is_module(value))


def _is_module(node: Any) -> bool:
    if isinstance(node, Record):
        return isinstance(node.fields.get("_parameters"), dict) and isinstance(node.fields.get("_modules"), dict)
    return isinstance(node, nn.Module) or (isinstance(node, Saved) and node.kind == "module")


def _is_optimizer(node: Any) -> bool:
    return "param_groups" in members(node)


def _state_of(module: Any) -> Mapping[str, Any]:
    """A pickled module's parameters, buffers and children, as `state_dict` would have listed them."""
    if isinstance(module, nn.Module):
        return named_state(module)
    if isinstance(module, Saved):
        return members(module)
    unsaved = module.fields.get("_non_persistent_buffers_set")
    return {
        key: value
        for group in ("_parameters", "_buffers", "_modules")
        for key, value in members(module.fields.get(group)).items()
        if value is not None and not (isinstance(unsaved, set) and key in unsaved)
    }


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Trainable):
        return value.tensor
    if isinstance(value, Array):
        if value.data.shape == value.shape and str(value.data.dtype) == f"torch.{value.dtype}":
            return value.data
        value = np.frombuffer(value.data.load().contiguous().numpy(), value.dtype).reshape(value.shape)
    if isinstance(value, np.ndarray):
        with suppress(TypeError):
            return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
    return value if isinstance(value, LazyTensor | torch.Tensor | Assembled) else None


def _text(key: object) -> str:
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)
