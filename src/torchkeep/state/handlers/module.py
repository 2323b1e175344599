"""The handler of modules. It stores names without wrappers, and restores as `load_state_dict` would."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchkeep import torch_private
from torchkeep.state import gradients
from torchkeep.state.handlers import torchmetrics_private
from torchkeep.state.handlers.module_changes import ChangesPlanner, changes_of
from torchkeep.state.handlers.module_weights import WeightsPlanner
from torchkeep.state.handlers.protocol import CaptureContext, Handler, PlanContext
from torchkeep.state.plan import Phase
from torchkeep.state.selections import Subset, module_of, named_state
from torchkeep.state.stored_names import class_name
from torchkeep.tree import Saved, detail


class ModuleHandler(Handler):
    """Handles a whole module, and the part of one that `subset()` selects."""

    kind = "module"
    phase: Phase = "module"

    def handles(self, value: object) -> bool:
        return isinstance(value, nn.Module | Subset)

    def also_restores(self, value: nn.Module | Subset) -> Collection[str]:
        module = module_of(value)
        buffers = [name for name, _ in torch_private.own_buffers(module).items()]
        return [*buffers, *torchmetrics_private.restored_attributes(module)]

    def capture(self, value: nn.Module | Subset, path: str, context: CaptureContext) -> dict[str, Any]:
        module = module_of(value)
        contents = context.names.contents_of(module)
        state, versions = contents.state_and_versions()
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

        encoded = {}
        for name, item in state.items():
            if isinstance(item, torch.Tensor):
                encoded[name] = context.encode_tensor(item, f"{path}.{name}", name in contents.parameters)
            else:
                encoded[name] = context.encode_part(item, f"{path}.{name}")
        return {
            "$": self.kind,
            "class": class_name(type(module)),
            "state": encoded,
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
        weights.run(saved.details.get("versions"), other_buffers=detail(saved, "buffers", dict))
        changes.run()
        metrics = detail(saved, "metrics", dict)
        torchmetrics_private.plan_running_values(metrics, context.names.contents_of(module), path, context)


def _check_base(saved: Saved, live: nn.Module | Subset, path: str, context: PlanContext) -> Subset:
    """Report a saved subset whose base is not the live one, and return the subset that is to be restored."""
    subset = live
    if not isinstance(subset, Subset):
        subset = Subset(module_of(live), frozenset(saved.state))
    has_all_names = subset.names <= saved.state.keys()
    if has_all_names and subset.base(named_state(subset.module), saved.state) != saved.details["base"]:
        subset.forget_base()  # the right base may be loaded before the next try
        context.plan.report.mismatched[path] = "it was saved on another base model; load the same base before resuming"
    return subset


def _ddp_of(value: nn.Module | Subset) -> DistributedDataParallel | None:
    if isinstance(value, Subset):
        value = value.wrapped
    return gradients.ddp_with_bucket_order(value)
