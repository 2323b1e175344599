"""The handler of optimizers. It stores state by parameter name, so that it can never land on the wrong parameter.

A `ZeroRedundancyOptimizer` is stored as the plain optimizer that it spreads over the ranks, with nothing consolidated.
"""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchkeep.errors import warn_inexact
from torchkeep.names import listed
from torchkeep.state import deepspeed_private, flattened, positional
from torchkeep.state.following import Following
from torchkeep.state.gradients import GradientWatch, note_restored_gradients
from torchkeep.state.handlers.objects import ObjectHandler
from torchkeep.state.handlers.protocol import CaptureContext, Handler, PlanContext, StateNames
from torchkeep.state.plan import GroupSources, Phase, RestorePlan
from torchkeep.state.positional import NamedParameter
from torchkeep.state.stored_names import class_name, is_name_for, without_module
from torchkeep.state.wrappers import (
    held_elsewhere,
    innermost,
    local_optimizer,
    optimized_parameters,
    optimizers_in,
    references_kept,
    with_own_state,
)
from torchkeep.tensors import raw
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Saved, detail, nodes

_UNNAMED = "<optimizer>."
"""Begins the name of a parameter that nothing else in the state holds."""

PROGRESS = "deepspeed"
"""The detail that the optimizer of a DeepSpeed engine has, with the engine's counters."""
GRADIENTS_LOST = "gradients_lost"
"""It is among those counters if the engine was accumulating gradients."""

_REGROUP_ADVICE = "Build the optimizer as it was at that step (after unfreezing, say), or pass strict=False."


class OptimizerHandler(Handler):
    """An optimizer whose `state_dict` does not have torch's form is stored and restored as a plain object."""

    kind = "optimizer"
    phase: Phase = "optimizer"

    def handles(self, value: object) -> bool:
        return isinstance(value, Optimizer)

    def capture(self, value: Optimizer, path: str, context: CaptureContext) -> dict[str, Any]:
        kind, state, details = self.describe(value, context)
        if deepspeed_private.is_own_adam(local_optimizer(value)):
            details["equivalent"] = deepspeed_private.torch_equivalent(local_optimizer(value))
        if inner := with_own_state(value):
            details["inner"] = inner
        following = Following(path, has_live_objects=False)
        return {
            "$": kind,
            "class": class_name(type(local_optimizer(value))),
            "state": context.encode_part(state, path, code_is_rebuilt=True, following=following),
            "details": context.encode_part(details, path, code_is_rebuilt=True, following=following),
        }

    def describe(self, optimizer: Optimizer, context: CaptureContext) -> tuple[str, Any, dict[str, Any]]:
        """Return the kind under which to store the optimizer, its state and its details."""
        state_dict = _local_state_dict(optimizer)
        if not _has_standard_form(optimizer, state_dict):
            return ObjectHandler.kind, state_dict, {}
        groups = self.named_groups(optimizer, context.names)
        return self.kind, *state_and_details(optimizer, state_dict, groups, context.gradients)

    def named_groups(self, optimizer: Optimizer, names: StateNames) -> list[list[NamedParameter]]:
        return _named_groups(optimizer, names)

    def planner(self, saved: Saved, live: Optimizer, path: str, context: PlanContext) -> "OptimizerPlanner":
        return OptimizerPlanner(saved, live, self.named_groups(live, context.names), path, context)

    def also_restores(self, value: Optimizer) -> Collection[str]:
        return {re.split(r"[.[]", path)[0] for path in optimizers_in(value)}

    def accepts(self, saved: Saved) -> bool:
        return saved.kind in (self.kind, ObjectHandler.kind)

    def plan(self, saved: Saved, live: Optimizer, path: str, context: PlanContext) -> None:
        if saved.kind == ObjectHandler.kind:
            ObjectHandler().plan(saved, live, path, context)
        elif _is_same_algorithm(saved, live, path, context):
            if not is_name_for(saved.class_name, local_optimizer(live)):
                saved = with_steps_of_groups(saved)
            self.planner(saved, live, path, context).run()
        else:
            no_sources = GroupSources(len(saved.state["param_groups"]), [None] * len(live.param_groups))
            context.plan.group_sources[id(innermost(live))] = no_sources
            return
        local = local_optimizer(live)
        if deepspeed_private.is_own_adam(local):
            context.plan.then("optimizer", path, partial(_finish_own_adam, local, path, context.plan))
        if detail(saved, PROGRESS, dict).get(GRADIENTS_LOST):
            context.plan.inexact.append(lost_gradients(context.plan.report.source))
        live_inner = with_own_state(live)
        for name, saved_inner in detail(saved, "inner", dict).items():
            context.value(saved_inner, live_inner.get(name), f"{path}.{name}", in_place=True)
        for name in live_inner.keys() - detail(saved, "inner", dict).keys():
            check = partial(_warn_if_still_new, live_inner[name], f"{path}.{name}", context.plan)
            context.plan.then("object", path, check)

    def plan_from_state_dict(self, state: dict[Any, Any], live: Optimizer, path: str, context: PlanContext) -> None:
        try:
            saved, matched_by = positional.by_name(state, live, self.named_groups(live, context.names))
        except positional.DoesNotFit as problem:
            context.plan.report.mismatched[path] = str(problem)
            return
        if PROGRESS in saved.state:  # as read from one of DeepSpeed's own folders
            saved.details[PROGRESS] = saved.state.pop(PROGRESS)
        context.plan.matched_by[path] = matched_by
        self.plan(saved, live, path, context)


def lost_gradients(source: str) -> str:
    return (
        f"{source} was saved in the middle of gradient accumulation, which DeepSpeed cannot take up again. The next "
        "step lacks the earlier batches' gradients, so the run does not continue exactly. For an exact run, "
        "resume from a checkpoint that was saved after the engine's step."
    )


def _finish_own_adam(adam: Optimizer, path: str, plan: RestorePlan) -> None:
    if not deepspeed_private.finish_loading_own_adam(adam):
        plan.inexact.append(
            f"{path} has other betas than it was built with, or a schedule for them. On a CPU, DeepSpeed's "
            f"{type(adam).__name__} keeps their history where it cannot be saved, so the last bits may differ. "
            "For an exact run, give the betas to its constructor and pass cycle_momentum=False to the scheduler."
        )


def _warn_if_still_new(inner: Optimizer, path: str, plan: RestorePlan) -> None:
    """Warn of an inner optimizer that the checkpoint does not list, unless the outer one's own code has loaded it."""
    needs_no_state = isinstance(inner, torch.optim.SGD) and not any(group["momentum"] for group in inner.param_groups)
    if not needs_no_state and not any(inner.state.values()):
        plan.inexact.append(
            f"{plan.report.source} holds no state of {path} ({type(inner).__name__}), so it starts afresh. "
            "Checkpoints that are saved from now on will hold it."
        )


def _named_groups(optimizer: Optimizer, names: StateNames) -> list[list[NamedParameter]]:
    """Name the parameters of each group. One that the state does not name takes its group's name and a number."""
    taken: set[str] = set()
    unnamed_counts: Counter[str] = Counter()
    groups = []
    for group in optimizer.param_groups:
        named = []
        for index, parameter in enumerate(group["params"]):
            aliases = names.of(parameter)
            if not aliases or aliases[0] in taken:
                label = str(group.get("name", "parameter"))
                if "param_names" in group:
                    label = group["param_names"][index]
                aliases = [f"{_UNNAMED}{label}.{unnamed_counts[label]}"]
                unnamed_counts[label] += 1
            taken.add(aliases[0])
            named.append(NamedParameter(aliases[0], aliases, parameter))
        groups.append(named)
    return groups


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _has_standard_form(optimizer: Optimizer, state_dict: Any) -> bool:
    if not (isinstance(state_dict, dict) and isinstance(state_dict.get("state"), dict)):
        return False
    if "param_groups" not in state_dict:
        return False
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    return len(set(keys)) == len(keys) == sum(len(group["params"]) for group in optimizer.param_groups)


def state_and_details(
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    named_groups: list[list[NamedParameter]],
    gradients: GradientWatch | None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `state_dict` with names in place of positions, and what else a restore needs."""
    parameters = {named.name: named.parameter for group in named_groups for named in group}
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    name_of = dict(zip(keys, parameters, strict=True))
    by_name = {name_of[key]: values for key, values in state_dict["state"].items() if key in name_of}
    by_name = flattened.with_uneven_shards_apart(optimizer, by_name)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # The ranks' states are joined, and a parameter that has none here must not be given another rank's.
        elsewhere = held_elsewhere(optimizer)
        by_name = {name: by_name.get(name, {}) for name in parameters if parameters[name] not in elsewhere}
    groups = [
        {**_settings(group), "params": [name_of[key] for key in group["params"]]}
        for group in state_dict["param_groups"]
    ]

    details: dict[str, Any] = {
        "shapes": {name: list(value.shape) for name, value in parameters.items() if not nn.parameter.is_lazy(value)},
        "shared": {key: value for key, value in state_dict["state"].items() if key not in name_of},
        "parameters": {name: value for name, value in parameters.items() if name.startswith(_UNNAMED)},
        "gradients": {},
        "zeroed": [],
    }
    if gradients is not None:
        present = {name: value.grad for name, value in parameters.items() if value.grad is not None}
        if gradients.pending(optimizer):
            details["gradients"] = present
        elif gradients.zeroes_in_place(optimizer):
            details["zeroed"] = [name for name, gradient in present.items() if gradient.layout == torch.strided]
    return {**state_dict, "state": by_name, "param_groups": groups}, details


def _is_same_algorithm(saved: Saved, optimizer: Optimizer, path: str, context: PlanContext) -> bool:
    """Tell whether the optimizer can go on from the saved state, and report it if not."""
    local = local_optimizer(optimizer)
    saved_class = without_module(saved.class_name)
    live_class = type(local).__qualname__
    if saved_class == live_class:
        return True
    both_are_torchs = saved.class_name.startswith("torch.") and type(local).__module__.startswith("torch.")
    has_same_settings = all(local.defaults.keys() <= group.keys() for group in saved.state["param_groups"])
    if "equivalent" in saved.details or deepspeed_private.is_own_adam(local):
        has_same_settings = _is_same_adam(saved, local)
    if not both_are_torchs and has_same_settings:
        warn_inexact(
            f"{path} was saved from {saved_class} and is restored into {live_class}, which has the same settings. "
            f"Its steps may differ all the same; for an exact run, use {saved_class} again."
        )
        return True
    context.plan.report.mismatched[path] = f"saved from {saved_class}, now {live_class}"
    return False


def with_steps_of_groups(saved: Saved) -> Saved:
    """DeepSpeed's `FusedAdam` counts steps only for the last parameter of each group. Give that count to the others."""
    if "equivalent" not in saved.details or not saved.class_name.endswith(":FusedAdam"):
        return saved
    states = dict(saved.state["state"])
    for group in saved.state["param_groups"]:
        names = [name for name in group["params"] if states.get(name)]
        steps = max((states[name]["step"] for name in names), default=0)
        states |= {name: {**states[name], "step": steps} for name in names}
    return replace(saved, state={**saved.state, "state": states})


def _is_same_adam(saved: Saved, optimizer: Optimizer) -> bool:
    """Tell whether both sides compute the same, where one at least is an Adam of DeepSpeed's."""
    live_name: str | None = type(optimizer).__qualname__
    if deepspeed_private.is_own_adam(optimizer):
        live_name = deepspeed_private.torch_equivalent(optimizer)
    saved_name = saved.details.get("equivalent", without_module(saved.class_name))
    has_variant = any(group.get("amsgrad") or group.get("maximize") for group in saved.state["param_groups"])
    return live_name is not None and live_name == saved_name and not has_variant


class OptimizerPlanner:
    """Plans to restore one optimizer, by turning names back into the positions that the live one has.

    DeepSpeed takes frozen parameters and empty groups out of an optimizer. If it has done so on either side, they are
    no misfit.

    Args:
        left_out: The names of the frozen parameters, if the live optimizer is an engine's.
    """

    def __init__(
        self,
        saved: Saved,
        optimizer: Optimizer,
        groups: list[list[NamedParameter]],
        path: str,
        context: PlanContext,
        left_out: Collection[str] | None = None,
    ) -> None:
        self._left_out = left_out
        self._saved = saved
        self._optimizer = optimizer
        self._local = local_optimizer(optimizer)
        self._path = path
        self._context = context
        self._saved_groups = saved.state["param_groups"]
        self._saved_group_of = {
            name: index for index, group in enumerate(self._saved_groups) for name in group["params"]
        }
        self._groups = [{self._name_in_file(named): named.parameter for named in group} for group in groups]
        self._parameters = {name: parameter for group in self._groups for name, parameter in group.items()}
        self._sources = self._match_groups()
        self._not_saved = set()
        """The live parameters that a saved engine's optimizer would not have had."""
        if PROGRESS in saved.details and left_out is None:
            self._not_saved = {name for name, parameter in self._parameters.items() if not parameter.requires_grad}

    def run(self) -> None:
        sources = GroupSources(len(self._saved_groups), self._sources)
        self._context.plan.group_sources[id(innermost(self._optimizer))] = sources
        fitting = self._report_parameters()
        self._report_other_names()
        self.plan_load(fitting)

    def plan_load(self, fitting: set[str]) -> None:
        """Plan to load the groups' settings, and the state of the parameters with these names."""
        plan, path, details = self._context.plan, self._path, self._saved.details
        states = self._plan_states(fitting)
        state_dict = self._plan_state_dict(states)
        for name, value in details.get("parameters", {}).items():
            if name in fitting:
                self._context.value(value, self._parameters[name], f"{path}.{name}", in_place=True)
        gradients = {
            name: self._context.value(value, None, path, in_place=False, beside=self._parameters[name])
            for name, value in details.get("gradients", {}).items()
            if name in fitting
        }
        zeroed = [name for name in details.get("zeroed", ()) if name in fitting]
        has_stale_gradients = plan.gradients is not None and plan.gradients.pending(self._optimizer)

        def load() -> None:
            with references_kept(self._optimizer):
                _load_local_state_dict(self._optimizer, state_dict)
            for name, state in states.items():
                _undo_casts(self._local.state[self._parameters[name]], state)
            if gradients or zeroed or has_stale_gradients:
                self._set_gradients(gradients, set(zeroed))
            note_restored_gradients(self._optimizer, path, has_any=bool(gradients))

        plan.then("optimizer", path, load)

    def _name_in_file(self, named: NamedParameter) -> str:
        for alias in named.aliases:
            if alias in self._saved_group_of:
                return alias
        return named.name

    def _match_groups(self) -> list[int | None]:
        """For each live group, find the saved one that most of its parameters were in."""
        unused_empty = [index for index, group in enumerate(self._saved_groups) if not group["params"]]
        sources: list[int | None] = []
        for settings, group in zip(self._optimizer.param_groups, self._groups, strict=True):
            source = None
            votes = Counter(self._saved_group_of[name] for name in group if name in self._saved_group_of)
            if votes:
                source = max(votes, key=votes.__getitem__)
            elif not group and unused_empty:
                # An empty group continues an empty one, of the same name if there is one.
                namesakes = [i for i in unused_empty if self._saved_groups[i].get("name") == settings.get("name")]
                source = (namesakes or unused_empty)[0]
                unused_empty.remove(source)
            sources.append(source)
        return sources

    def _report_parameters(self) -> set[str]:
        """Report on each live parameter, and return the names of those whose state may be restored."""
        report = self._context.plan.report
        shapes = self._saved.details.get("shapes", {})
        fitting = set()
        for index, (group, source) in enumerate(zip(self._groups, self._sources, strict=True)):
            was_split_off = source is not None and self._sources.index(source) != index
            for name, parameter in group.items():
                path, shape = f"{self._path}.{name}", shapes.get(name)
                if name not in self._saved_group_of:
                    if name not in self._not_saved:
                        report.missing.append(path)
                elif shape is not None and not nn.parameter.is_lazy(parameter) and tuple(shape) != parameter.shape:
                    report.mismatched[path] = f"file {tuple(shape)}, model {tuple(parameter.shape)}"
                elif self._saved_group_of[name] != source or was_split_off:
                    fitting.add(name)
                    report.mismatched[path] = "it was in another parameter group"
                else:
                    fitting.add(name)
                    report.loaded.append(path)
        return fitting

    def _report_other_names(self) -> None:
        """Report the parameters that are gone, and explain any change in what the optimizer holds."""
        plan, path = self._context.plan, self._path
        left_out = {name for name in self._left_out or () if not self._saved.state["state"].get(name)}
        gone = [name for name in self._saved_group_of if name not in self._parameters and name not in left_out]
        new = sorted(self._parameters.keys() - self._saved_group_of.keys() - self._not_saved)
        involves_an_engine = self._left_out is not None or PROGRESS in self._saved.details
        if gone:
            gone_paths = [f"{path}.{name}" for name in gone]
            plan.report.unexpected += gone_paths
            note = f"{path} was saved with parameters that it does not have now: {listed(gone)}. {_REGROUP_ADVICE}"
            plan.advice[note] = set(gone_paths)
        elif new:
            note = f"{path} has parameters that it did not have then: {listed(new)}. {_REGROUP_ADVICE}"
            plan.report.notes.append(note)
        elif len(self._groups) != len(self._saved_groups) and not involves_an_engine:
            plan.report.mismatched[path] = f"file {len(self._saved_groups)} parameter groups, now {len(self._groups)}"

    def _plan_states(self, fitting: set[str]) -> dict[str, Any]:
        """Return the state of each parameter that has any on this rank."""
        elsewhere = held_elsewhere(self._optimizer)
        states = {}
        for name, saved in self._saved.state["state"].items():
            is_empty = isinstance(saved, dict) and not saved
            if name in fitting and self._parameters[name] not in elsewhere and not is_empty:
                states[name] = self._plan_state(saved, self._parameters[name], f"{self._path}.{name}")
        return states

    def _plan_state(self, saved: Any, parameter: torch.Tensor, path: str) -> Any:
        """New tensors become the optimizer's own, and old ones are reused, so its state never exists twice."""
        context, transfer = self._context, self._context.plan.transfer
        live = self._local.state.get(parameter, {})
        if not isinstance(saved, dict):
            return context.value(saved, live, path, in_place=True, beside=parameter)
        state = {}
        for key, value in saved.items():
            if not isinstance(value, LazyTensor):
                state[key] = context.value(value, live.get(key), f"{path}.{key}", in_place=True, beside=parameter)
            elif key == "step":  # `load_state_dict` moves it to the device for fused and capturable optimizers
                state[key] = transfer.new(value)
            elif raw.can_fill(parameter, value.shape):
                # Fused kernels assume that a parameter and its state are laid out alike.
                state[key] = transfer.into_or_new(value, live.get(key), parameter.device, like=parameter)
            else:
                state[key] = transfer.into_or_new(value, live.get(key), parameter.device)
        return state

    def _plan_state_dict(self, states: dict[str, Any]) -> dict[str, Any]:
        """Return what to give to `load_state_dict`, which knows parameters by their position."""
        position = {name: index for index, name in enumerate(self._parameters)}
        state_dict = self.plan_settings()
        state_dict["state"].update({position[name]: state for name, state in states.items()})
        for group, names in zip(state_dict["param_groups"], self._groups, strict=True):
            group["params"] = [position[name] for name in names]
        return state_dict

    def plan_settings(self) -> dict[str, Any]:
        """Return the part of that `state_dict` which belongs to no one parameter."""
        context, path, optimizer = self._context, self._path, self._optimizer
        extras = {key: value for key, value in self._saved.state.items() if key not in ("state", "param_groups")}
        state_dict = context.value(extras, None, path, in_place=False)
        shared = self._saved.details.get("shared", {})
        state_dict["state"] = context.value(shared, optimizer.state, path, in_place=False)
        state_dict["param_groups"] = []
        for live_group, source in zip(optimizer.param_groups, self._sources, strict=True):
            group = dict(live_group)
            if source is not None:
                settings = _settings(self._saved_groups[source])
                group.update(context.value(settings, live_group, f"{path}.param_groups", in_place=False))
            state_dict["param_groups"].append(group)
        return state_dict

    def _set_gradients(self, gradients: dict[str, torch.Tensor], zeroed: set[str]) -> None:
        for name, parameter in self._parameters.items():
            if name in zeroed:
                parameter.grad = torch.zeros_like(parameter)
            elif name in gradients:
                parameter.grad = gradients[name].to(parameter.device, parameter.dtype)
            else:
                parameter.grad = None


def _undo_casts(loaded: Any, restored: Any) -> None:
    """Put back what `load_state_dict` has spoilt: it casts state to the parameter's dtype, and mangles text."""
    if not (isinstance(loaded, dict) and isinstance(restored, dict)):
        return
    for key, value in restored.items():
        if key not in loaded or key == "step":
            continue
        if _leaf_types(value) != _leaf_types(loaded[key]) or any(isinstance(leaf, str) for leaf in nodes(value)):
            loaded[key] = value


def _leaf_types(value: Any) -> list[tuple[type, object]]:
    return [(type(leaf), getattr(leaf, "dtype", None)) for leaf in nodes(value)]


def _local_state_dict(optimizer: Optimizer) -> Any:
    """Return the `state_dict`. That of a `ZeroRedundancyOptimizer` has all groups, but only this rank's state."""
    inner, local = innermost(optimizer), local_optimizer(optimizer)
    if local is inner:
        return optimizer.state_dict()
    parameters = enumerate(optimized_parameters(inner))
    state = {position: local.state[parameter] for position, parameter in parameters if parameter in local.state}
    return {**Optimizer.state_dict(inner), "state": state}


def _load_local_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Load what has the form that `_local_state_dict` gives."""
    inner, local = innermost(optimizer), local_optimizer(optimizer)
    if local is inner:
        optimizer.load_state_dict(state_dict)
        return
    position = {parameter: index for index, parameter in enumerate(optimized_parameters(inner))}
    local_groups = []
    for exposed, held, saved in zip(inner.param_groups, local.param_groups, state_dict["param_groups"], strict=True):
        exposed.update({key: value for key, value in saved.items() if key != "params"})
        local_groups.append({**saved, "params": [position[parameter] for parameter in held["params"]]})
    local.load_state_dict({"state": state_dict["state"], "param_groups": local_groups})
