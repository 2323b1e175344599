"""The handler of a DeepSpeed engine's optimizer. It is stored as the plain optimizer that the script would have had.

The state of a flat master is cut up by parameter, so that any other layout can take it. The engine's counters and its
loss scale go into the details, under "deepspeed". The masters themselves are the model's weights: see `engine_weights`.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from torchkeep.errors import UnsupportedError, warn_inexact
from torchkeep.names import listed
from torchkeep.state import deepspeed_private, engine_weights
from torchkeep.state.deepspeed_private import Master
from torchkeep.state.handlers.objects import ObjectHandler
from torchkeep.state.handlers.optimizer import (
    GRADIENTS_LOST,
    PROGRESS,
    OptimizerHandler,
    OptimizerPlanner,
    lost_gradients,
    state_and_details,
    with_steps_of_groups,
)
from torchkeep.state.handlers.protocol import CaptureContext, PlanContext, StateNames
from torchkeep.state.positional import NamedParameter
from torchkeep.state.wrappers import innermost, references_kept, with_own_state
from torchkeep.tensors import raw
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Flattened, Saved, detail

_LOW_BIT_OPTIMIZER = re.compile(r"[48]bit|Fp8")


def engine_of(value: object) -> Any:
    """Return the engine whose optimizer this is, or `None`. It may be what the engine wraps, or be wrapped again."""
    if not deepspeed_private.is_imported() or not (isinstance(value, Optimizer) or deepspeed_private.is_wrapper(value)):
        return None
    inner = _inside_all_wrappers(value)
    for engine in deepspeed_private.find_engines():
        candidates = deepspeed_private.inner_optimizer(engine), engine.basic_optimizer
        if any(candidate is not None and innermost(candidate) is inner for candidate in candidates):
            return engine
    return None


def _inside_all_wrappers(optimizer: Any) -> Optimizer:
    optimizer = innermost(optimizer)
    held = getattr(optimizer, "optimizer", None)
    if deepspeed_private.is_wrapper(held):  # Accelerate's wrapper of DeepSpeed's
        return innermost(held)  # type: ignore[arg-type]
    return optimizer


def refuse_indivisible_state(optimizer: object, path: str) -> None:
    """Refuse what the first save would, as far as that shows before a step has made any state."""
    engine = engine_of(optimizer)
    if engine is not None and deepspeed_private.has_flat_masters(engine):
        _OneEngine(optimizer, path).refuse_by_kind()


class EngineOptimizerHandler(OptimizerHandler):
    """Finds the engine behind an optimizer, and leaves the rest to a handler for that engine."""

    def handles(self, value: object) -> bool:
        if not deepspeed_private.is_imported():
            return False
        holds_wrapper = isinstance(value, Optimizer) and deepspeed_private.is_wrapper(getattr(value, "optimizer", None))
        return holds_wrapper or deepspeed_private.is_wrapper(value) or engine_of(value) is not None

    def also_restores(self, value: Any) -> Collection[str]:
        return ("optimizer",)

    def capture(self, value: Any, path: str, context: CaptureContext) -> dict[str, Any]:
        handler = _OneEngine(value, path)
        return handler.capture(handler.inner, path, context)

    def plan(self, saved: Saved, live: Any, path: str, context: PlanContext) -> None:
        handler = _OneEngine(live, path)
        handler.plan(saved, handler.inner, path, context)

    def plan_from_state_dict(self, state: dict[Any, Any], live: Any, path: str, context: PlanContext) -> None:
        handler = _OneEngine(live, path)
        handler.plan_from_state_dict(state, handler.inner, path, context)


class _OneEngine(OptimizerHandler):
    """Handles the optimizer inside one engine, with the masters in place of the parameters."""

    def __init__(self, optimizer: Any, path: str) -> None:
        self._engine, self._path = engine_of(optimizer), path
        if self._engine is None:
            raise UnsupportedError(
                f"{path} is the optimizer of a DeepSpeed engine that is not in the state. Add the engine to it."
            )
        engine_weights.refuse_if_unsupported(self._engine)
        self.inner: Any = deepspeed_private.inner_optimizer(self._engine)
        self._is_wrapped = deepspeed_private.is_wrapper(self._engine.optimizer)
        self._masters = deepspeed_private.flat_masters(self._engine)

    def named_groups(self, optimizer: Optimizer, names: StateNames) -> list[list[NamedParameter]]:
        if not self._is_wrapped:
            return super().named_groups(optimizer, names)
        pairs: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in optimizer.param_groups]
        for master in self._masters:
            pairs[master.group_index] += master.shards().items()
        if not self._masters:
            parameters = {whole: of for of, whole in deepspeed_private.whole_masters(self._engine).items()}
            pairs = [[(parameters[whole], whole) for whole in group["params"]] for group in optimizer.param_groups]
        return [[self._named(parameter, master, names) for parameter, master in group] for group in pairs]

    def _named(self, parameter: torch.Tensor, master: torch.Tensor, names: StateNames) -> NamedParameter:
        aliases = names.of(parameter)
        if not aliases:
            name = self._engine.param_names.get(parameter, "a parameter")
            raise UnsupportedError(
                f"{self._path} trains {name}, which no entry of the state holds. Put the whole DeepSpeed engine in the "
                "state, or a subset() of it."
            )
        return NamedParameter(aliases[0], aliases, master)

    def describe(self, optimizer: Optimizer, context: CaptureContext) -> tuple[str, Any, dict[str, Any]]:
        progress = deepspeed_private.progress_of(self._engine)
        if not self._is_wrapped:
            kind, state, details = super().describe(optimizer, context)
            return kind, state, {**details, PROGRESS: progress}

        if deepspeed_private.is_accumulating(self._engine):
            progress[GRADIENTS_LOST] = True
            warn_inexact(
                f"{self._path} is saved in the middle of gradient accumulation. DeepSpeed's gradients so far are not "
                "stored, so a resume would be inexact. Save after a batch at which the engine takes its step."
            )
        groups = self.named_groups(optimizer, context.names)
        state_dict = self._cut_up(optimizer) if self._masters else optimizer.state_dict()
        state, details = state_and_details(optimizer, state_dict, groups, gradients=None)
        return self.kind, state, {**details, PROGRESS: progress}

    def refuse_by_kind(self) -> None:
        if with_own_state(self.inner):
            raise self._not_elementwise("another optimizer")
        bits = getattr(getattr(self.inner, "args", None), "optim_bits", None)  # bitsandbytes' setting
        if bits == 8 or _LOW_BIT_OPTIMIZER.search(type(self.inner).__name__):
            raise self._not_elementwise("quantised moments")

    def _cut_up(self, optimizer: Optimizer) -> dict[str, Any]:
        """Return the `state_dict` as it would be if the optimizer had the model's parameters, and not flat masters."""
        self.refuse_by_kind()
        with deepspeed_private.masters_in_groups(self._engine):
            flat = optimizer.state_dict()
        keys = [key for group in flat["param_groups"] for key in group["params"]]
        states = {key: value for key, value in flat["state"].items() if key not in keys}
        groups = [{**group, "params": []} for group in flat["param_groups"]]
        for key, master in zip(keys, self._masters, strict=True):
            parts = {name: self._parts(name, value, master) for name, value in flat["state"].get(key, {}).items()}
            for index in range(len(master.spans)):
                groups[master.group_index]["params"].append((key, index))
                states[key, index] = {name: values[index] for name, values in parts.items()}
        return {**flat, "state": states, "param_groups": groups}

    def _parts(self, name: str, value: Any, master: Master) -> Sequence[Any]:
        """Return what each of the master's parameters gets of one value in its state."""
        if isinstance(value, int | float | str | None):
            return [value] * len(master.spans)
        if type(value) is torch.Tensor and value.shape == master.tensor.shape:
            return master.cut(value)
        if type(value) is torch.Tensor and value.dim() == 0:
            # Each has a copy, or their counts of steps would be tied, and a plain optimizer's would add up.
            return value.repeat(len(master.spans)).unbind()
        raise self._not_elementwise(f"its {name}")

    def _not_elementwise(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"Cannot save {self._path}: DeepSpeed has flattened the parameters, and {type(self.inner).__name__} keeps "
            f"{what}, which cannot be divided among them. Use an optimizer whose state is one number for each weight."
        )

    def plan(self, saved: Saved, live: Optimizer, path: str, context: PlanContext) -> None:
        plan, progress = context.plan, detail(saved, PROGRESS, dict)
        if self._is_wrapped and saved.kind != self.kind:
            # An earlier release stored the wrapper's own `state_dict`, which has the masters too.
            ObjectHandler().plan(saved, self._engine.optimizer, path, context)
            mastered = engine_weights.masters_by_parameter(self._engine)
            plan.excuse_casts({name for parameter in mastered for name in context.names.of(parameter)})
            return
        super().plan(saved, live, path, context)
        if deepspeed_private.is_accumulating(self._engine):
            plan.inexact.append(
                f"{path} is in the middle of gradient accumulation, and its next step will include the gradients that "
                "it has now. Resume after a batch at which the engine takes its step, or in a new engine."
            )
        if self._is_wrapped and detail(saved, "gradients", dict):
            plan.inexact.append(lost_gradients(plan.report.source))
        if progress:
            plan.then("optimizer", path, partial(deepspeed_private.restore_progress, self._engine, progress))

    def planner(self, saved: Saved, live: Optimizer, path: str, context: PlanContext) -> OptimizerPlanner:
        groups = self.named_groups(live, context.names)
        parameters = self._engine.module.parameters()
        frozen = {name for each in parameters if not each.requires_grad for name in context.names.of(each)}
        if not self._is_wrapped:
            return OptimizerPlanner(saved, live, groups, path, context, left_out=frozen)
        saved = replace(saved, details={**saved.details, "gradients": {}, "zeroed": []})
        if not self._masters:
            return OptimizerPlanner(saved, live, groups, path, context, left_out=frozen)
        return _FlatPlanner(with_steps_of_groups(saved), self._engine, groups, path, context, frozen)


class _FlatPlanner(OptimizerPlanner):
    """Plans to join the parameters' saved states into the state of the flat masters."""

    def __init__(
        self,
        saved: Saved,
        engine: Any,
        groups: list[list[NamedParameter]],
        path: str,
        context: PlanContext,
        frozen: Collection[str],
    ) -> None:
        inner: Any = deepspeed_private.inner_optimizer(engine)
        super().__init__(saved, inner, groups, path, context, left_out=frozen)
        self._engine = engine
        states = [state for state in saved.state["state"].values() if isinstance(state, dict)]
        self._moments = {key for state in states for key, value in state.items() if getattr(value, "shape", ()) != ()}
        """The keys of the state that has one number for each weight, and not one for the whole parameter."""
        if not any(named.parameter.dim() for group in groups for named in group):
            self._moments = {key for state in states for key in state} - {"step"}

    def plan_load(self, fitting: set[str]) -> None:
        masters, names = deepspeed_private.flat_masters(self._engine), iter(self._parameters)
        state_dict = self.plan_settings()
        for group in state_dict["param_groups"]:
            group["params"] = []
        for position, master in enumerate(masters):
            saved = {}
            for _ in master.spans:
                name = next(names)
                saved[name] = self._saved_state(name) if name in fitting else {}
            state_dict["param_groups"][master.group_index]["params"].append(position)
            if any(saved.values()):
                state_dict["state"][position] = self._plan_master(master, saved)

        def load() -> None:
            with deepspeed_private.masters_in_groups(self._engine), references_kept(self._optimizer):
                self._optimizer.load_state_dict(state_dict)
            for position, master in enumerate(masters):
                for key in self._moments & state_dict["state"].get(position, {}).keys():  # in case it has cast them
                    self._optimizer.state[master.tensor][key] = state_dict["state"][position][key]
            deepspeed_private.relink_optimizer_state(self._engine)

        self._context.plan.then("optimizer", self._path, load)

    def _saved_state(self, name: str) -> dict[str, Any]:
        """Return a parameter's saved state, or report it and return none if it cannot be flattened."""
        state, shape = self._saved.state["state"].get(name, {}), tuple(self._parameters[name].shape)
        if not isinstance(state, dict):
            state = {"state": [state]}
        for key, value in state.items():
            is_moment = isinstance(value, LazyTensor) and tuple(value.shape) == shape
            if isinstance(value, Flattened | list | tuple | dict) or (key in self._moments and not is_moment):
                report, path = self._context.plan.report, f"{self._path}.{name}"
                report.mismatched[path] = f"its {key} is not one number for each weight, which ZeRO needs"
                report.loaded[:] = [loaded for loaded in report.loaded if loaded != path]
                return {}
        return state

    def _plan_master(self, master: Master, saved: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Return the master's state. `saved` has the state of each of its parameters, in their order."""
        shared = {
            name: {key: value for key, value in state.items() if key not in self._moments}
            for name, state in saved.items()
        }
        shared = self._context.read_now(shared, None, self._path)
        texts = {name: _as_text(saved[name].keys(), values) for name, values in shared.items()}
        [(usual, _)] = Counter(texts[name] for name, state in saved.items() if state).most_common(1)
        if odd := [f"{self._path}.{name}" for name, text in texts.items() if text != usual]:
            self._context.plan.inexact.append(
                f"In {self._context.plan.report.source}, {listed(odd, 3)} had taken another number of steps than the "
                "rest of their group, or none. DeepSpeed has one count for all, so the run does not continue exactly. "
                "For an exact run, resume with the optimizer set up as it was."
            )
        example = next(name for name, text in texts.items() if text == usual)
        state = dict(shared[example])
        for key in saved[example]:
            if key in self._moments:
                state[key] = self._plan_moment(master, key, {name: each.get(key) for name, each in saved.items()})
        return state

    def _plan_moment(self, master: Master, key: str, sources: dict[str, LazyTensor | None]) -> torch.Tensor:
        """The live tensor is reused if all of it is to be overwritten, so that the state never exists twice."""
        plan = self._context.plan
        flat = self._optimizer.state.get(master.tensor, {}).get(key)
        is_reused = raw.can_fill(flat, master.tensor.shape) and None not in sources.values()
        if not is_reused:
            dtype = next(source.dtype for source in sources.values() if source is not None)
            with raw.untracked():
                flat = torch.zeros_like(master.tensor, dtype=torch.promote_types(dtype, master.tensor.dtype))
        for target, (name, source) in zip(master.cut(flat), sources.items(), strict=True):
            if source is not None:
                plan.note_cast(source, target, f"{self._path}.{name}.{key}")
                if is_reused:
                    plan.transfer.into(source, target)
                else:
                    plan.transfer.add(source, target)
        return flat


def _as_text(keys: Collection[str], values: dict[str, Any]) -> str:
    """Return a text that is equal for the parameters that can share one state, such as one count of steps."""
    numbers = {key: value.item() if isinstance(value, torch.Tensor) else value for key, value in values.items()}
    return repr((sorted(keys), sorted(numbers.items())))
