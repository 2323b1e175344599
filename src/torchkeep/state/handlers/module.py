"""The handler of modules. It stores names without wrappers, and restores as `load_state_dict` would."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchkeep import torch_private
from torchkeep.state import gradients
from torchkeep.state.dry_run import dry_run, with_versions
from torchkeep.state.handlers.protocol import CaptureContext, Handler, PlanContext
from torchkeep.state.plan import Phase
from torchkeep.state.selections import Subset, module_of, named_state
from torchkeep.state.stored_names import class_name
from torchkeep.state.wrappers import FIRST_VERSION, name_cleaner, name_restorer
from torchkeep.tensors import raw, shards
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Live, Saved


class ModuleHandler(Handler):
    """Handles a whole module, and the part of one that `subset()` selects."""

    kind = "module"
    phase: Phase = "module"

    def handles(self, value: object) -> bool:
        return isinstance(value, nn.Module | Subset)

    def capture(self, value: nn.Module | Subset, path: str, context: CaptureContext) -> dict[str, Any]:
        module = module_of(value)
        contents = context.names.contents_of(module)
        state, versions = contents.state_and_versions()
        details: dict[str, Any] = {"versions": versions}
        if order := gradients.bucket_order(_ddp_of(value)):
            details["buckets"] = order
        if isinstance(value, Subset):
            value.warn_of_trainable_base(contents.parameters, path)
            selected = value.select(state)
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

        WeightsPlanner(context, module_of(live), saved.state, f"{path}.", is_wanted).run(saved.details.get("versions"))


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


@dataclass
class _NameDifferences:
    """Where the saved weights and the module disagree."""

    missing: list[str]
    unexpected: list[str]
    misfits: dict[str, str]
    """The names on both sides that cannot be loaded, each with the reason."""


class WeightsPlanner:
    """Plans to load one set of saved weights into one module, for a resume and for `load_weights` alike.

    Tensors are read straight into the module's own. `load_state_dict` is called as well only if that is not enough.

    Args:
        stored: The saved values, under names without wrappers.
        prefix: What goes before each name in the report.
        is_wanted: Tells whether a live name should be loaded. The others are left alone and are not reported.
    """

    def __init__(
        self,
        context: PlanContext,
        module: nn.Module,
        stored: Mapping[str, Any],
        prefix: str,
        is_wanted: Callable[[str], bool],
    ) -> None:
        shards.reshard(module)
        self._context = context
        self._module = module
        self._stored = stored
        self._prefix = prefix
        self._is_wanted = is_wanted
        self._clean_name = name_cleaner(module)
        self._wrapped_name = name_restorer(module)
        state_dict = module.state_dict()
        self._live = {self._clean_name(name): value for name, value in state_dict.items()}
        self._live_versions = torch_private.versions_of(state_dict) or {}
        self._has_load_code = any(map(torch_private.loads_in_its_own_way, module.modules()))

    def run(self, saved_versions: Mapping[str, Any] | None) -> None:
        """Add the load to the plan. `saved_versions` is `None` if the file has no versions of its modules."""
        versions = self._versions_to_load_with(saved_versions)
        differences = self._compare(versions)
        left_out = {*differences.unexpected, *differences.misfits}
        values = {name: self._plan_value(name) for name in self._stored if name not in left_out}
        self._report(differences, values)

        # A tensor that is filled in place is given as itself, which torch does not copy again.
        all_in_place = all(name in self._live and value is self._live[name] for name, value in values.items())
        all_tensors = all(isinstance(self._stored[name], LazyTensor) for name in values)
        if self._has_load_code or not (all_in_place and all_tensors):
            kept = [name for name in (*differences.missing, *differences.misfits) if name in self._live]
            state = {name: self._live[name] for name in kept} | values
            self._context.plan.then("module", self._prefix[:-1], lambda: self._load(state, versions))

    def _versions_to_load_with(self, saved_versions: Mapping[str, Any] | None) -> dict[str, Any]:
        if saved_versions is not None:
            return {name: saved_versions.get(self._clean_name(name), FIRST_VERSION) for name in self._live_versions}
        # Only a module whose names have changed need be taken for an old one.
        versions = dict(self._live_versions)
        for name in self._live:
            if name not in self._stored and self._is_wanted(name):
                owner = self._wrapped_name(name).rpartition(".")[0]
                versions[owner] = {}
        return versions

    def _compare(self, versions: Mapping[str, Any]) -> _NameDifferences:
        differences = _NameDifferences([name for name in self._live if name not in self._stored], [], {})
        for name, value in self._stored.items():
            if name not in self._live:
                differences.unexpected.append(name)
            elif reason := _why_misfit(value, self._live[name]):
                differences.misfits[name] = reason

        differs = differences.misfits or differences.unexpected or any(map(self._is_wanted, differences.missing))
        if differs and self._has_load_code:
            differences = self._ask_load_code(differences, versions)

        for name, value in self._live.items():
            is_meta = isinstance(value, torch.Tensor) and value.is_meta
            if is_meta and self._is_wanted(name) and not nn.parameter.is_lazy(value):
                differences.misfits[name] = "it is on the meta device; call to_empty() on the model first"
        return differences

    def _ask_load_code(self, by_name: _NameDifferences, versions: Mapping[str, Any]) -> _NameDifferences:
        """Return the differences that the module's own load code would leave, if a dry run can tell."""
        result = dry_run(self._module, self._with_wrapped_names(self._stored), versions)
        if result is None:
            return by_name
        misshapen = map(self._clean_name, result.misshapen)
        return _NameDifferences(
            missing=[self._clean_name(name) for name in result.missing],
            unexpected=[self._clean_name(name) for name in result.unexpected],
            misfits={name: by_name.misfits.get(name, "its shape differs") for name in misshapen},
        )

    def _plan_value(self, name: str) -> Any:
        """Plan for one saved value, and return what `load_state_dict` would be given for it."""
        plan = self._context.plan
        saved, live, path = self._stored[name], self._live.get(name), self._prefix + name
        plan.refuse_untied(saved, live, path, skip_name=name)
        if isinstance(saved, LazyTensor) and raw.can_fill(live, saved.shape):
            plan.fill(saved, live, path)
            return live
        value = self._context.value(saved, live, path, in_place=False)
        if raw.can_fill(live) and shards.is_sharded(live) and not shards.is_sharded(value):
            value = shards.cut_like(value, live)
        plan.note_cast(saved, live, path)
        return value

    def _report(self, differences: _NameDifferences, values: Mapping[str, Any]) -> None:
        report, prefix = self._context.plan.report, self._prefix
        missing = self._without_tied(differences.missing, values)
        not_loaded = {*missing, *differences.misfits}
        report.loaded += [prefix + name for name in self._live if self._is_wanted(name) and name not in not_loaded]
        report.missing += [prefix + name for name in missing if self._is_wanted(name)]
        report.unexpected += [prefix + name for name in differences.unexpected]
        report.mismatched.update({prefix + name: reason for name, reason in differences.misfits.items()})

    def _without_tied(self, missing: list[str], values: Mapping[str, Any]) -> list[str]:
        """Drop the names that are loaded under another name, since a file may leave out one of a tied pair."""
        if not missing:
            return missing
        memory = {name: raw.identity(tensor) for name, tensor in self._live.items() if raw.can_fill(tensor)}
        loaded_memory = {memory[name] for name in values if name in memory}
        return [name for name in missing if memory.get(name) not in loaded_memory]

    def _load(self, state: Mapping[str, Any], versions: Mapping[str, Any]) -> None:
        # An expanded tensor cannot be copied into, so it gets memory of its own.
        for tensor in (*self._module.parameters(), *self._module.buffers()):
            if not nn.parameter.is_lazy(tensor) and raw.overlaps_itself(tensor):
                tensor.data = tensor.data.contiguous()
        self._module.load_state_dict(with_versions(self._with_wrapped_names(state), versions))

    def _with_wrapped_names(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {self._wrapped_name(name): value for name, value in state.items()}


def _why_misfit(saved: Any, live: Any) -> str | None:
    if not isinstance(live, torch.Tensor) or nn.parameter.is_lazy(live):
        return None
    if isinstance(saved, Live):
        return "it was saved before it was initialised"
    if isinstance(saved, LazyTensor | torch.Tensor) and tuple(saved.shape) != live.shape:
        return f"file {tuple(saved.shape)}, model {tuple(live.shape)}"
    return None
