"""Finding the parts of a saved tree that could be a model's weights. `selecting` chooses among them."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from torchkeep.errors import MismatchError, UsageError
from torchkeep.foreign import nesting
from torchkeep.names import has_prefix, listed
from torchkeep.record import Record
from torchkeep.state.selections import named_state
from torchkeep.state.unread_tensors import is_unread_tensor
from torchkeep.state.wrappers import WRAPPERS
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.torch_private import versions_of
from torchkeep.tree import (
    Array,
    Assembled,
    Flattened,
    Saved,
    Trainable,
    as_tensor,
    children,
    contents_of,
    detail,
    dotted,
    key_text,
)
from torchkeep.weights.matching import after_prefix

AVERAGE_COUNTER = "n_averaged"
"""The buffer that an `AveragedModel` has beside the model that it wraps."""

_USUAL = re.compile(r"(model|net|network|module|weights|params|state)?_?(state_dict|state|weights)?", re.IGNORECASE)
_AVERAGED = re.compile(r"(^|[._\W])(ema|swa|shadow|averaged?)(\d|[._\W]|$)", re.IGNORECASE)
# Top-level keys whose values hold tensors, but no weights.
_NO_WEIGHTS = re.compile(r"optim(?!al|um).*|.*rng.*|random_states.*|.*schedulers?(_state_dict)?|loops|hyper_parameters")
LIGHTNINGS_WEIGHTS = "trainer.state_dict"
_DEEPEST_CANDIDATE = 4
_DEEPEST_NAME = 64


@dataclass
class Weights:
    """A flat state dict, and where in the file it is."""

    path: str
    """The dotted path of its part of the file. It is empty for the whole file."""
    values: dict[str, Any]
    versions: Mapping[str, Any] | None = None
    """The versions of the modules, if the file has them."""
    is_subset: bool = False
    """Whether it was saved with `subset`, and so is not meant to have all of a model's names."""
    extras: set[str] = field(default_factory=set)
    """The names of what is only stored beside the weights, such as an epoch or the counter of an `AveragedModel`."""
    reshaped: set[str] = field(default_factory=set)
    """The buffers to which training gave another shape than the model is built with."""

    @property
    def is_averaged(self) -> bool:
        return is_averaged_name(self.path)

    @property
    def is_usual(self) -> bool:
        return is_usual_name(self.path)

    def state_dict(self) -> dict[str, Any]:
        """Return the values without the extras, under names without the segments that wrappers add.

        The names stay as they are if two of them would become the same.
        """
        values = {name: value for name, value in self.values.items() if name not in self.extras or is_extra_state(name)}
        plain_names = [_without_wrappers(name) for name in values]
        # A real child may be called "module" too, so that goes only if every name starts with it.
        while plain_names and all(name.startswith("module.") for name in plain_names):
            plain_names = [name.removeprefix("module.") for name in plain_names]
        if len(set(plain_names)) < len(values):
            return values
        return dict(zip(plain_names, values.values(), strict=True))


class Reached(NamedTuple):
    """How far a dotted path leads into a tree."""

    node: Any
    rest: str
    """What is left of the path. It is empty if the tree has the whole path."""


def is_usual_name(name: str) -> bool:
    """Tell whether people commonly keep their model under this name, as they do under "model" or "state_dict"."""
    is_in_a_group = "." in name and (is_called(name, "model") or is_called(name, "state_dict"))
    return is_in_a_group or (bool(name) and all(map(_USUAL.fullmatch, name.split("."))))


def is_averaged_name(name: str) -> bool:
    """Tell whether the name is that of an average of weights, such as "ema" or "swa_model"."""
    return _AVERAGED.search(name) is not None


def is_extra_state(name: str) -> bool:
    """Tell whether it is what a module's `get_extra_state` gave. Megatron adds to the name, as in "/shard_0_2"."""
    return name.endswith("_extra_state") or "_extra_state/" in name


def is_called(path: str, name: str) -> bool:
    """Tell whether a path in a file spells the name of a live entry, as "model_state_dict" spells "model"."""
    for spelling in (name, f"{name}_state_dict", f"{name}_state"):
        if path == spelling or (path.endswith(f".{spelling}") and nesting.is_group(path.removesuffix(f".{spelling}"))):
            return True
    return False


def members(node: Any) -> Mapping[Any, Any]:
    """Return the children that a dotted path can name. Those of a set or a queue have no lasting position."""
    if isinstance(contents_of(node), set | frozenset | deque):
        return {}
    return children(node)


def lookup(tree: Any, path: str) -> Reached:
    """Follow a dotted path as far as it goes. A key may hold dots itself, and the longest one that fits is taken."""
    node, rest = tree, path
    while rest:
        inside = {key_text(key): value for key, value in members(node).items()}
        fitting_keys = [key for key in inside if f"{rest}.".startswith(f"{key}.")]
        if not fitting_keys:
            break
        key = max(fitting_keys, key=len)
        node, rest = inside[key], rest[len(key) + 1 :]
    return Reached(node, rest)


def check_part(part: object) -> None:
    """Refuse a `part=` argument that is not a name."""
    if not isinstance(part, str | None):
        raise UsageError(f'part= names an entry of the source, such as "ema", not {part!r:.80}.')


def candidates(tree: Any) -> list[Weights]:
    """Return each part of the tree that could be a model's weights. A part comes after those inside it."""
    return list(_candidates(tree, "", depth=0))


def candidates_under(tree: Any, part: str, label: str) -> list[Weights]:
    """Return the candidates at or under the dotted path that the user gave, and raise if there is none."""
    node, rest = lookup(tree, part)
    options = list(_candidates(node, part.removesuffix(rest).rstrip("."), depth=1))
    if rest and options:  # the rest of the path may be a prefix of the weights' own names
        options = _with_prefix(options[-1], rest, part)
    if options:
        return options
    paths = [weights.path for weights in candidates(tree) if weights.path]
    advice = "It has no named parts, so leave out --part or part=."
    if paths:
        advice = f"It has them under {listed(paths, 10)}."
    raise MismatchError(f"{label} has no weights under {part!r}. {advice}")


def as_lightning_loads(tree: Any, weights: Weights) -> Weights:
    """For the model of a Lightning run, return the weights that a callback has saved in its place, if one has.

    Those are what `load_from_checkpoint` gives: an average, or pruned weights with their masks applied.
    """
    if weights.path != "model" or lookup(tree, "trainer.pytorch-lightning_version").rest:
        return weights
    node, rest = lookup(tree, LIGHTNINGS_WEIGHTS)
    if rest or not members(node):
        return weights
    return _flatten(node, LIGHTNINGS_WEIGHTS)


def outermost(options: list[Weights]) -> list[Weights]:
    """Return the file's entries that hold weights, or else the whole file if that is itself the state dict."""
    parts = [weights for weights in options if weights.path and not _only_groups(weights, options)]
    whole = [weights for weights in options if not weights.path]
    entries = [weights for weights in parts if not _is_inside_another(weights, parts)]
    if not entries:
        return whole
    if any(weights.is_usual for weights in entries):
        return entries
    if any(_has_weights_outside(weights, entries) for weights in whole):
        return whole
    return entries


def _only_groups(weights: Weights, options: list[Weights]) -> bool:
    """Tell whether this is the likes of Composer's "state", which has the model as one of its entries."""
    inside = [other.path for other in options if other.path.startswith(f"{weights.path}.")]
    return any(is_called(path, "model") or is_called(path, "state_dict") for path in inside)


def _is_inside_another(weights: Weights, parts: list[Weights]) -> bool:
    return any(other is not weights and has_prefix(weights.path, other.path) for other in parts)


def _has_weights_outside(whole: Weights, entries: list[Weights]) -> bool:
    """Only dotted names count, since a tensor under a plain key is more likely a loss or a counter."""
    names = [name for name in whole.values if "." in name and name not in whole.extras]
    return any(not any(has_prefix(name, entry.path) for entry in entries) for name in names)


def _with_prefix(weights: Weights, prefix: str, path: str) -> list[Weights]:
    """Return the weights whose names start with the prefix, without it, as the only candidate."""
    values = {}
    for name, value in weights.values.items():
        rest = after_prefix(name, prefix)
        if rest:
            values[rest] = value
    if not values:
        return []
    return [Weights(path, values, extras=_average_counter(values))]


def _candidates(node: Any, path: str, depth: int) -> Iterator[Weights]:
    if _is_optimizer(node):
        return
    if depth < _DEEPEST_CANDIDATE and not _is_module(node):
        for key, value in members(node).items():
            if (not members(value) and not _is_module(value)) or is_unread_tensor(value):
                continue
            name = key_text(key)
            if depth > 0 or not _NO_WEIGHTS.fullmatch(name):
                yield from _candidates(value, dotted(path, name), depth + 1)
    # The whole is a candidate too: {"encoder": {...}, "decoder": {...}} may be one model.
    if not isinstance(node, list | tuple):
        weights = _flatten(node, path)
        has_tensors = len(weights.values) > len(weights.extras)
        if _is_module(node) or (has_tensors and "" not in weights.values):
            yield weights


def _flatten(node: Any, path: str) -> Weights:
    """Return all that a node holds as one state dict with dotted names."""
    weights = Weights(path, {})
    if isinstance(node, dict):
        weights.versions = versions_of(node)
    elif isinstance(node, Saved) and node.kind == "module":
        weights.versions = node.details.get("versions")
        weights.is_subset = "base" in node.details
        weights.reshaped = set(map(str, detail(node, "replaced", list)))
    for key, value in _state_of(node).items():
        name = key_text(key)
        holds_no_weights = not path and members(value) and _NO_WEIGHTS.fullmatch(name)
        if not holds_no_weights:
            _add(weights, name, value, depth=1)
    weights.extras |= _average_counter(weights.values)
    return weights


def _add(weights: Weights, name: str, value: Any, depth: int) -> None:
    """Add a tensor, or all that a nested dict or module holds. Any other value is an extra."""
    tensor = _tensor_in(value)
    if tensor is not None:
        weights.values[name] = tensor
        return
    if _is_optimizer(value):
        return
    inside = _state_of(value)
    is_nested_state = isinstance(value, Mapping | Saved) or _is_module(value)
    if inside and is_nested_state and depth < _DEEPEST_NAME and not is_extra_state(name):
        for key, item in inside.items():
            _add(weights, dotted(name, key_text(key)), item, depth + 1)
    else:
        weights.values[name] = value
        weights.extras.add(name)


def _tensor_in(value: Any) -> Any:
    """Return the tensor that a value stands for, or `None` if it is no tensor."""
    if isinstance(value, Trainable):
        return value.tensor
    value = as_tensor(value)
    if isinstance(value, Array):  # it is stored as raw bytes, as one in the other byte order is
        value = as_tensor(value.load())
    if isinstance(value, LazyTensor | torch.Tensor | Assembled | Flattened) or is_unread_tensor(value):
        return value
    return None


def _state_of(node: Any) -> Mapping[Any, Any]:
    """Return what a node holds. For a module, live or pickled whole, that is what its `state_dict` would list."""
    if isinstance(node, nn.Module):
        return named_state(node)
    if not _is_pickled_module(node):
        return members(node)
    unsaved = node.fields.get("_non_persistent_buffers_set")
    if not isinstance(unsaved, set):
        unsaved = set()
    state = {}
    for group in ("_parameters", "_buffers", "_modules"):
        for key, value in members(node.fields.get(group)).items():
            if value is not None and key not in unsaved:
                state[key] = value
    return state


def _is_module(node: Any) -> bool:
    if isinstance(node, Saved):
        return node.kind == "module"
    return isinstance(node, nn.Module) or _is_pickled_module(node)


def _is_pickled_module(node: Any) -> bool:
    if not isinstance(node, Record):
        return False
    return isinstance(node.fields.get("_parameters"), dict) and isinstance(node.fields.get("_modules"), dict)


def _is_optimizer(node: Any) -> bool:
    return "param_groups" in members(node)


def _average_counter(names: Collection[str]) -> set[str]:
    """Return the counter's name if these are the names of one `AveragedModel`.

    A model that holds an `AveragedModel` as a child needs that child's counter, so there it is no extra.
    """
    outside_wrappers = [name for name in names if name.partition(".")[0] not in WRAPPERS]
    if outside_wrappers == [AVERAGE_COUNTER] and len(names) > 1:
        return {AVERAGE_COUNTER}
    return set()


def _without_wrappers(name: str) -> str:
    """Take out the wrappers' segments, other than "module"."""
    return ".".join(segment for segment in name.split(".") if segment == "module" or segment not in WRAPPERS)
