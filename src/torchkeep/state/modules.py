"""A module's state under its unwrapped names, and back as `load_state_dict` would put it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchkeep.state import buckets
from torchkeep.state.dry_run import has_load_code, rehearse, with_versions
from torchkeep.state.live import module_of
from torchkeep.state.outline import FIRST_VERSION, Outline
from torchkeep.state.selections import Subset, named_state
from torchkeep.state.wrappers import name_cleaner, name_restorer
from torchkeep.tensors import raw, shards
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Live, Saved

if TYPE_CHECKING:
    from torchkeep.state.restore import RestorePlan


def take(value: nn.Module | Subset, outline: Outline, path: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state, and what else a restore needs."""
    state, versions = outline.state()
    details: dict[str, Any] = {"versions": versions}
    if order := buckets.order_of(_ddp_of(value)):
        details["buckets"] = order
    if isinstance(value, Subset):
        value.warn_of_trainable_base(outline.parameters, path)
        stored = value.select(state)
        state, details["base"] = stored, value.base(state, stored)
    return state, details


def plan(restore: "RestorePlan", saved: Saved, live: nn.Module | Subset, path: str) -> None:
    module, stored = module_of(live), saved.state
    part = None
    if "base" in saved.details:
        part = live if isinstance(live, Subset) else Subset(module, frozenset(stored))
        if part.names <= stored.keys() and part.base(named_state(module), stored) != saved.details["base"]:
            part.forget_base()  # the right base may be loaded before the next try
            restore.report.mismatched[path] = "it was saved on another base model; load the same base before resuming"
    if "buckets" in saved.details and (ddp := _ddp_of(live)) is not None:
        restore.bucket_orders.append((ddp, saved.details["buckets"]))
    versions = saved.details.get("versions")
    plan_weights(
        restore, module, stored, versions, f"{path}.", lambda name: part is None or name in part.names or name in stored
    )


def plan_weights(
    restore: "RestorePlan",
    module: nn.Module,
    stored: Mapping[str, Any],
    versions: Mapping[str, Any] | None,
    prefix: str,
    wanted: Callable[[str], bool],
) -> None:
    """`versions` is `None` if the file has none. Live names that are not `wanted` are left alone, unreported."""
    shards.settle(module)
    clean, own_name = name_cleaner(module), name_restorer(module)
    own = module.state_dict()
    current = {clean(name): value for name, value in own.items()}
    load_code = has_load_code(module)
    missing = [name for name in current if name not in stored]
    metadata: dict[str, Any] = dict(getattr(own, "_metadata", {}))
    if versions is not None:
        metadata = {name: versions.get(clean(name), FIRST_VERSION) for name in metadata}
    else:  # only a module whose names have changed need be taken for an old one
        metadata |= {own_name(name).rpartition(".")[0]: {} for name in missing if wanted(name)}

    unexpected = [name for name in stored if name not in current]
    misfits = {name: why for name in stored if name in current and (why := _misfit(stored[name], current[name]))}
    in_doubt = load_code and (misfits or unexpected or any(map(wanted, missing)))
    if in_doubt and (verdict := rehearse(module, {own_name(n): value for n, value in stored.items()}, metadata)):
        missing, unexpected = [*map(clean, verdict.missing)], [*map(clean, verdict.unexpected)]
        misfits = {name: misfits.get(name, "its shape differs") for name in map(clean, verdict.misshapen)}
    for name, value in current.items():
        if isinstance(value, torch.Tensor) and value.is_meta and wanted(name) and not nn.parameter.is_lazy(value):
            misfits[name] = "it is on the meta device; call to_empty() on the model first"

    left_out = {*unexpected, *misfits}
    given: dict[str, Any] = {}
    copied = set()
    for name, value in stored.items():
        if name in left_out:
            continue
        target = current.get(name)
        if isinstance(value, LazyTensor) and raw.can_fill(target, value.shape):
            restore.fill(value, target, prefix + name)
            copied.add(raw.identity(target))
            given[name] = target
        else:
            given[name] = restore.value(value, target, prefix + name, in_place=False)
            if raw.can_fill(target) and shards.is_sharded(target) and not shards.is_sharded(given[name]):
                given[name] = shards.cut_like(given[name], target)
            restore.note_cast(value, target, prefix + name)
            copied |= {raw.identity(target)} if raw.can_fill(target) else set()
            load_code = True

    # A file may leave out one name of a tied pair.
    absent = {
        name for name in missing if not (raw.can_fill(current.get(name)) and raw.identity(current[name]) in copied)
    }
    report = restore.report
    report.loaded += [prefix + name for name in current if wanted(name) and name not in absent and name not in misfits]
    report.missing += [prefix + name for name in missing if name in absent and wanted(name)]
    report.unexpected += [prefix + name for name in unexpected]
    report.mismatched.update({prefix + name: why for name, why in misfits.items()})

    if load_code:
        # The tensors filled in place are given as themselves, which torch does not copy again.
        state = {**{name: current[name] for name in (*missing, *misfits) if name in current}, **given}
        restore.then("module", prefix[:-1], lambda: _load(module, {own_name(n): v for n, v in state.items()}, metadata))


def _ddp_of(value: nn.Module | Subset) -> Any:
    return buckets.ddp_of(value.wrapped if isinstance(value, Subset) else value)


def _load(module: nn.Module, state: dict[str, Any], metadata: Mapping[str, Any]) -> None:
    # An expanded tensor cannot be copied into, so it gets memory of its own.
    for tensor in (*module.parameters(), *module.buffers()):
        if not nn.parameter.is_lazy(tensor) and raw.overlaps_itself(tensor):
            tensor.data = tensor.data.contiguous()
    module.load_state_dict(with_versions(state, metadata))


def _misfit(saved: Any, live: Any) -> str | None:
    if not isinstance(live, torch.Tensor) or nn.parameter.is_lazy(live):
        return None
    if isinstance(saved, Live):
        return "it was saved before it was initialised"
    if isinstance(saved, LazyTensor | torch.Tensor) and tuple(saved.shape) != live.shape:
        return f"file {tuple(saved.shape)}, model {tuple(live.shape)}"
    return None
