"""The handler of modules. It stores names without wrappers, and restores as `load_state_dict` would.

`state.baseline` finds what training has changed outside the `state_dict`. That goes into the module's details:

    requires_grad   the flag of each parameter whose flag has changed
    buffers         the value of each non-persistent buffer that has changed
    replaced        the buffers that are to be put in as new tensors, since the ones that were built do not fit
    unchanged       a fingerprint of the other non-persistent buffers, to tell whether a new model has their values
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchkeep import torch_private
from torchkeep.names import listed
from torchkeep.state import gradients
from torchkeep.state.baseline import ModuleBaseline, has_values
from torchkeep.state.handlers import torchmetrics_private
from torchkeep.state.handlers.module_weights import WeightsPlanner
from torchkeep.state.handlers.protocol import CaptureContext, Handler, PlanContext
from torchkeep.state.plan import Phase
from torchkeep.state.selections import Subset, module_of, wrapped_module_of
from torchkeep.state.stored_names import class_name
from torchkeep.state.wrappers import ModuleContents
from torchkeep.tensors import raw
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Saved, detail


class ModuleHandler(Handler):
    """Handles a whole module, and the part of one that `subset()` selects."""

    kind = "module"
    phase: Phase = "module"

    def handles(self, value: object) -> bool:
        return isinstance(value, nn.Module | Subset)

    def also_restores(self, value: nn.Module | Subset) -> Collection[str]:
        module = module_of(value)
        buffers = torch_private.own_buffers(module).keys()  # the table of a TorchScript module cannot be iterated
        return [*buffers, *torchmetrics_private.restored_attributes(module)]

    def capture(self, value: nn.Module | Subset, path: str, context: CaptureContext) -> dict[str, Any]:
        module = module_of(value)
        contents = context.names.contents_of(module)
        state, versions = contents.state_and_versions()
        engine_weights = context.names.weights_to_store(value)
        state = engine_weights.substitute(state)
        engine_weights.warn_of_overwritten_parameters(path)
        details: dict[str, Any] = {"versions": versions}
        if order := gradients.bucket_order(_ddp_of(value)):
            details["buckets"] = order
        if context.gradients is not None:
            details |= changes_of(contents, context.gradients.baseline.of(module, contents))
        if metrics := torchmetrics_private.running_values(contents):
            details["metrics"] = metrics
        if isinstance(value, Subset):
            value.warn_of_trainable_base(contents.parameters, path)
            selected = value.select(state, details.get("replaced", ()))
            details["base"] = value.base(state, selected)
            state = selected

        return {
            "$": self.kind,
            "class": class_name(type(module)),
            "state": context.encode_state(state, path, contents.parameters),
            "details": context.encode_part(details, path),
        }

    def plan(self, saved: Saved, live: nn.Module | Subset, path: str, context: PlanContext) -> None:
        subset = None
        if "base" in saved.details:
            subset = _check_base(saved, live, path, context)
        if "buckets" in saved.details:
            ddp = _ddp_of(live)
            if ddp is not None:
                context.plan.bucket_orders.append((ddp, saved.details["buckets"]))

        def is_wanted(name: str) -> bool:
            return subset is None or name in subset.names or name in saved.state

        module = module_of(live)
        changes = ChangesPlanner(saved, module, path, context)
        weights = WeightsPlanner(context, module, saved.state, f"{path}.", is_wanted, changes.replaced)
        weights.run(saved.details.get("versions"), detail(saved, "buffers", dict))
        changes.run()
        metrics = detail(saved, "metrics", dict)
        torchmetrics_private.plan_running_values(metrics, context.names.contents_of(module), path, context)


def _check_base(saved: Saved, live: nn.Module | Subset, path: str, context: PlanContext) -> Subset:
    """Report a saved subset whose base is not the live one, and return the subset that is to be restored."""
    subset = live
    if not isinstance(subset, Subset):
        subset = Subset(module_of(live), frozenset(saved.state))
    has_all_names = subset.names <= saved.state.keys()
    state, _ = context.names.contents_of(subset.module).state_and_versions()
    state = context.names.weights_to_store(subset).substitute(state)
    if has_all_names and subset.base(state, saved.state) != saved.details["base"]:
        subset.forget_base()  # the right base may be loaded before the next try
        context.plan.report.mismatched[path] = "it was saved on another base model; load the same base before resuming"
    return subset


def _ddp_of(value: nn.Module | Subset) -> DistributedDataParallel | None:
    return gradients.ddp_with_bucket_order(wrapped_module_of(value))


def changes_of(contents: ModuleContents, baseline: ModuleBaseline) -> dict[str, Any]:
    """Return the details to store. Those that would be empty are left out."""
    baseline.note_changes(contents)
    flags = {}
    for name in sorted(baseline.changed_flags & contents.parameters.keys()):
        flags[name] = contents.parameters[name].requires_grad
    buffers: dict[str, torch.Tensor | None] = {}
    for name in sorted(baseline.changed_buffers & contents.buffers.keys()):
        buffer = contents.buffers[name].get()
        if buffer is None:
            buffers[name] = None
        elif has_values(buffer):
            buffers[name] = buffer.detach()
    details = {"requires_grad": flags, "buffers": buffers, "replaced": sorted(baseline.replaced_buffers)}
    details["unchanged"] = baseline.fingerprint_of_unchanged(buffers)
    return {key: value for key, value in details.items() if value}


class ChangesPlanner:
    """Plans to bring back the changes that a checkpoint lists, and to undo those that this job has made since."""

    def __init__(self, saved: Saved, module: nn.Module, path: str, context: PlanContext) -> None:
        self._context = context
        self._path = path
        self._contents = context.names.contents_of(module)
        self._flags = detail(saved, "requires_grad", dict)
        self._buffers = detail(saved, "buffers", dict)
        self._saved_replaced = set(map(str, detail(saved, "replaced", list)))
        self._baseline = context.plan.baseline.of(module, self._contents)
        if self._baseline.is_settled:
            self._baseline.note_changes(self._contents)
        self.replaced = (self._saved_replaced - self._buffers.keys()) | self._baseline.replaced_buffers
        """The buffers whose live shape says nothing about what fits."""
        self._saved_fingerprint = saved.details.get("unchanged")

    def run(self) -> None:
        for name in self._buffers:
            self._plan_buffer(str(name))
        self._compare_unchanged_buffers()
        self._context.plan.then("module", self._path, self._restore)

    def _compare_unchanged_buffers(self) -> None:
        """Warn if the script has built them otherwise this time, which it may not have meant to."""
        if self._saved_fingerprint in (None, self._baseline.fingerprint_of_unchanged(self._buffers)):
            return
        plan = self._context.plan
        paths = [f"{self._path}.{name}" for name in self._baseline.first_values if name not in self._buffers]
        if paths:
            plan.inexact.append(
                f"The model in {plan.report.source} had other values in some of these non-persistent buffers, which "
                f"no file holds: {listed(paths)}. Unless you meant that, build them as it did: compute them after "
                "to_empty(), and seed any that are random."
            )

    def _plan_buffer(self, name: str) -> None:
        plan, path = self._context.plan, f"{self._path}.{name}"
        slot = self._contents.buffers.get(name)
        if name in self._saved_replaced:
            slot = self._contents.slot_for(name, is_persistent=False)
        if slot is None or slot.is_persistent:  # the script no longer has such a buffer
            return
        saved, live = self._buffers.get(name), slot.get()
        if name not in self._saved_replaced and isinstance(saved, LazyTensor) and raw.can_fill(live):
            if saved.shape != live.shape:
                plan.report.mismatched[path] = f"file {saved.shape}, model {tuple(live.shape)}"
                return
            plan.fill(saved, live, path)
            plan.report.loaded.append(path)
            return
        # The tensor that was built is not overwritten, as the module may keep it under another name too.
        value = self._context.value(saved, live, path, in_place=False)
        plan.load_by("module", path, partial(slot.set, value))

    def _restore(self) -> None:
        baseline, contents = self._baseline, self._contents
        first_flags = {name: baseline.flags[name] for name in baseline.changed_flags & baseline.flags.keys()}
        for name, flag in (first_flags | self._flags).items():
            if name in contents.parameters:
                contents.parameters[name].requires_grad = flag
        for name in sorted((baseline.changed_buffers & contents.buffers.keys()) - self._buffers.keys()):
            if baseline.is_settled:
                self._put_back_first_value(name)
        baseline.changed_flags.update(self._flags)
        baseline.changed_buffers.update(self._buffers)
        baseline.replaced_buffers.update(self._saved_replaced)
        baseline.is_settled = True

    def _put_back_first_value(self, name: str) -> None:
        """Undo a change that this job made after the checkpoint, in which the buffer was still as it was built."""
        slot, first = self._contents.buffers[name], self._baseline.first_values.get(name)
        live: Any = slot.get()
        if first is None:
            delattr(slot.owner, slot.name)
        elif first.tensor is None:
            slot.set(None)
        elif first.copy is None:
            self._context.plan.inexact.append(
                f"{self._path}.{name} has changed since {self._context.plan.report.source} was saved, which does not "
                "hold it, and it stays as it is. Build the model again before resuming."
            )
        elif first.tensor() is live and raw.can_fill(live, first.copy.shape):
            live.copy_(first.copy)
        elif isinstance(live, torch.Tensor):
            slot.set(first.copy.to(live.device, copy=True))
        else:
            slot.set(first.copy.clone())
