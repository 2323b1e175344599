"""Taking a tensor subclass apart, and planning to restore it from its parts. `tensors.subclasses` explains those."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from torchkeep.state import instances
from torchkeep.state.handlers.protocol import PlanContext
from torchkeep.state.stored_names import class_name, is_name_for, without_module
from torchkeep.state.wrappers import innermost
from torchkeep.tensors import raw, shards, subclasses
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import PLAIN_SHARD, Flattened

_SMALLEST_QUANTISED = 4096
_OTHER_LAYOUT = "it is quantised in shards that cannot be cut anew; resume on the layout of ranks that saved it"


class PartsDoNotFit(Exception):
    """The saved parts cannot become this tensor. The message says why."""


def take_apart(tensor: torch.Tensor) -> Flattened:
    """Return a node whose parts are the live ones. Of a sharded tensor, they are those of this rank's shard."""
    local = shards.local(tensor)
    name, parts, context = PLAIN_SHARD, {"values": local}, None
    if subclasses.can_flatten(local):
        name = class_name(type(local))
        parts, context = subclasses.flatten(local)
    node = Flattened(name, tensor.dtype, tuple(tensor.shape), local.stride(), parts, context)
    if local is not tensor:
        node.shard = shards.box_of(tensor)
    return node


def with_uneven_shards_apart(optimizer: Optimizer, states: dict[str, Any]) -> dict[str, Any]:
    """Return an optimizer's states, with each shard that other ranks may have quantised as a tensor of its own.

    torchao's low-bit optimizers decide by the size of a shard, so of uneven ones only some may be plain tensors.
    """
    torchao_classes = [base for base in type(innermost(optimizer)).__mro__ if base.__module__.startswith("torchao.")]
    if not any(base.__name__.endswith(("bit", "Fp8")) for base in torchao_classes):
        return states
    return {name: {key: _apart_if_uneven(value) for key, value in state.items()} for name, state in states.items()}


def _apart_if_uneven(value: Any) -> Any:
    if (
        shards.is_sharded(value)
        and value.numel() >= _SMALLEST_QUANTISED
        and not subclasses.is_evenly_split_by_rows(value)
    ):
        return take_apart(value)
    return value


def build(saved: Flattened, like: Any, path: str, context: PlanContext) -> torch.Tensor:
    """Read the parts and return a new tensor. If `like` is a tensor, it gives the device and the sharding."""
    key = saved.class_name, *map(id, saved.parts.values())
    if saved.parts and key in context.plan.built:  # a tied tensor
        return context.plan.built[key]
    is_sharded = shards.is_sharded(like) and tuple(like.shape) == saved.shape
    own = _own_part(saved, like if is_sharded else None)
    tensor = _put_together(own, shards.local(like), path, context)
    if is_sharded:
        tensor = subclasses.as_shard_of(tensor, like)
    context.plan.built[key] = tensor
    return tensor


def _put_together(saved: Flattened, like: Any, path: str, context: PlanContext) -> torch.Tensor:
    tensor_class: Any = torch.Tensor
    if saved.class_name != PLAIN_SHARD:
        tensor_class = instances.find_class(saved.class_name, like, subclasses.is_flattenable_class)
    if tensor_class is None:
        raise PartsDoNotFit(f"its class {saved.class_name} has not been imported")
    guides = dict.fromkeys(saved.parts, like) | _parts_if_alike(saved, like)
    # The class may look at the values or copy them, so they are read first.
    parts = context.read_now(saved.parts, guides, path)
    if saved.class_name == PLAIN_SHARD:
        return parts["values"]
    tensor_context = context.read_now(saved.context, None, path)
    try:
        with raw.untracked():
            return tensor_class.__tensor_unflatten__(parts, tensor_context, torch.Size(saved.shape), saved.stride)
    except Exception as error:
        raise PartsDoNotFit(f"{tensor_class.__name__} does not take its saved parts ({error!r:.100})") from error


def why_misfit(saved: Flattened, live: Any, path: str, context: PlanContext) -> str | None:
    """Say why the saved parts cannot go into the live tensor, or return `None` if it is quantised alike."""
    try:
        _check_fit(saved, live, path, context)
    except PartsDoNotFit as problem:
        return str(problem)
    return None


def _check_fit(saved: Flattened, live: Any, path: str, context: PlanContext) -> None:
    saved_class = without_module(saved.class_name)
    if not isinstance(live, torch.Tensor):
        raise PartsDoNotFit(f"file {saved_class}, now {type(live).__name__}")
    if saved.shape != tuple(live.shape):
        raise PartsDoNotFit(f"file {saved.shape}, model {tuple(live.shape)}")
    local = shards.local(live)
    if not _is_of_saved_class(saved, local):
        raise PartsDoNotFit(f"file {saved_class}, model {type(local).__name__}; quantise the model as it was first")
    own = _own_part(saved, live)
    parts, live_context = subclasses.flatten(local)
    if own.parts.keys() != parts.keys():
        raise PartsDoNotFit(f"its parts are {', '.join(own.parts)} in the file, and {', '.join(parts)} in the model")
    for name, part in own.parts.items():
        if isinstance(part, Flattened):
            _check_fit(part, parts[name], f"{path}.{name}", context)
        elif not raw.can_fill(parts[name], part.shape) or parts[name].dtype != part.dtype:
            raise PartsDoNotFit(f"its {name} has another shape or dtype in the file; quantise the model as it was")
    if _settings(context.read_now(own.context, live_context, path)) != _settings(live_context):
        raise PartsDoNotFit(f"its {class_name(type(local))} has other settings in the file; quantise it as it was")


def fill(saved: Flattened, live: torch.Tensor, path: str, context: PlanContext) -> None:
    """Plan to overwrite the parts of a live tensor in which `why_misfit` has found nothing."""
    own, local = _own_part(saved, live), shards.local(live)
    parts, live_context = subclasses.flatten(local)
    saved_context = context.read_now(own.context, live_context, path)
    if _settings(saved_context, with_floats=True) != _settings(live_context, with_floats=True):
        # A number such as a scale is data, and only the class knows in which attribute it goes.
        built = _put_together(own, local, path, context)
        context.plan.then("module", path, partial(vars(local).update, vars(built)))
        return
    for name, part in own.parts.items():
        if isinstance(part, Flattened):
            fill(part, parts[name], f"{path}.{name}", context)
        else:
            context.plan.refuse_untied(part, parts[name], f"{path}.{name}")
            context.plan.fill(part, parts[name], f"{path}.{name}")


def _settings(value: Any, with_floats: bool = False) -> Any:
    """Return a context in a form to compare. A device is no part of how a tensor is quantised."""
    if isinstance(value, torch.device) or (isinstance(value, float) and not with_floats):
        return None
    if isinstance(value, dict):
        return {key: _settings(item, with_floats) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_settings(item, with_floats) for item in value]
    if instances.data_kind(value) is not None:
        return type(value).__qualname__, _settings(instances.contents(value), with_floats)
    if instances.is_plain_class(type(value)):
        return type(value).__qualname__, _settings(instances.fields_of(value), with_floats)
    return value


def _is_of_saved_class(saved: Flattened, live: Any) -> bool:
    return subclasses.can_flatten(live) and is_name_for(saved.class_name, live)


def _parts_if_alike(saved: Flattened, live: Any) -> dict[str, Any]:
    """Return the parts of a live tensor of the saved class. Those of another class mean something else."""
    if not _is_of_saved_class(saved, live):
        return {}
    parts, _ = subclasses.flatten(live)
    return parts


def _own_part(saved: Flattened, live: Any) -> Flattened:
    """Return what this rank is to hold of a saved tensor, as a tensor of its own."""
    if not shards.is_sharded(live):
        if saved.shard is not None:
            raise PartsDoNotFit(_OTHER_LAYOUT)
        return saved
    box = shards.box_of(live)
    if saved.shard is not None:
        if saved.shard != box:
            raise PartsDoNotFit(_OTHER_LAYOUT)
        return replace(saved, shape=box.shape, shard=None)
    if box.shape == saved.shape:
        return saved
    if box.shape[1:] != saved.shape[1:]:
        raise PartsDoNotFit(_OTHER_LAYOUT)

    live_parts = _parts_if_alike(saved, shards.local(live))
    parts = dict(saved.parts)
    for name, part in saved.parts.items():
        is_whole_here = name in live_parts and tuple(live_parts[name].shape) == part.shape
        if is_whole_here or not subclasses.grows_with_rows(name, part.shape):
            continue
        first, first_remainder = divmod(part.shape[0] * box.offset[0], saved.shape[0])
        count, count_remainder = divmod(part.shape[0] * box.shape[0], saved.shape[0])
        if first_remainder or count_remainder or not count or not isinstance(part, LazyTensor):
            raise PartsDoNotFit(_OTHER_LAYOUT)
        parts[name] = subclasses.StoredRows(part, first, count)
    context = subclasses.with_shape(saved.context, saved.shape, box.shape)
    return replace(saved, shape=box.shape, parts=parts, context=context)
