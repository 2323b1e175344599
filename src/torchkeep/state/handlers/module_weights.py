"""Planning to load one set of weights into one module, as its own `load_state_dict` would."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from torchkeep import torch_private
from torchkeep.errors import warn
from torchkeep.names import listed
from torchkeep.record import Record
from torchkeep.state import flattened, four_bit, unread_tensors
from torchkeep.state.baseline import was_written
from torchkeep.state.dry_run import dry_run, with_versions
from torchkeep.state.engine_weights import UnchangedParameters
from torchkeep.state.handlers.protocol import PlanContext
from torchkeep.state.wrappers import FIRST_VERSION, name_restorer
from torchkeep.tensors import raw, shards, subclasses
from torchkeep.tensors.computed_tensors import as_lazy
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Flattened, Live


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
        reshaped: Buffers that take the saved shape and dtype, or become `None` if they are not among the saved values.
    """

    def __init__(
        self,
        context: PlanContext,
        module: nn.Module,
        stored: Mapping[str, Any],
        prefix: str,
        is_wanted: Callable[[str], bool],
        reshaped: Collection[str] = (),
    ) -> None:
        self._context = context
        self._module = module
        self._contents = context.names.contents_of(module)
        self._stored = dict(stored)
        self._reshaped = reshaped
        self._prefix = prefix
        self._is_wanted = is_wanted
        self._clean_name = self._contents.name_cleaner()
        self._wrapped_name = name_restorer(module)
        self._has_load_code = torch_private.have_load_code(module.modules())
        self._engine_weights = context.names.weights_to_fill(module)
        self._live = self._engine_weights.substitute(self._live_values())

    def _live_values(self) -> dict[str, Any]:
        if not self._has_load_code and (plain := self._contents.plain_state()) is not None:
            return plain
        return {self._clean_name(name): value for name, value in self._state_dict.items()}

    @cached_property
    def _state_dict(self) -> dict[str, Any]:
        return self._module.state_dict()

    def run(self, saved_versions: Mapping[str, Any] | None, other_buffers: Collection[str] = ()) -> None:
        """Add the load to the plan.

        Args:
            saved_versions: It is `None` if the file has no versions of its modules.
            other_buffers: The non-persistent buffers that the caller restores.
        """
        misfits = self._take_out_statistics()
        new_buffers = self._take_out_reshaped()
        differences = self._compare(saved_versions, misfits, new_buffers)
        self._name_buffers_without_values(other_buffers)
        left_out = {*differences.unexpected, *differences.misfits}
        values = {name: self._plan_value(name) for name in self._stored if name not in left_out}
        self._report(differences, values)
        self._context.plan.publishers |= self._engine_weights.publishers()
        if not self._engine_weights.is_alone:
            self._context.plan.engine_ranks.update(shards.ranks_holding(self._engine_weights.stand_ins.values()))

        # A tensor that is filled in place is given as itself, which torch does not copy again.
        all_in_place = all(name in self._live and value is self._live[name] for name, value in values.items())
        all_tensors = all(isinstance(self._stored[name], LazyTensor | Flattened) for name in values)
        if self._has_load_code or not (all_in_place and all_tensors):
            kept = [name for name in (*differences.missing, *differences.misfits) if name in self._live]
            state = {name: self._live[name] for name in kept} | values
            state |= {name: buffer for name, buffer in new_buffers.items() if buffer is not None}
            state |= self._engine_weights.parameters
            versions = self._versions_to_load_with(saved_versions)
            self._context.plan.then("module", self._prefix[:-1], lambda: self._load(state, versions))

    def _take_out_statistics(self) -> dict[str, str]:
        """Plan for the statistics of 4-bit weights, which torch would refuse, and return the weights that misfit."""
        layers = four_bit.four_bit_layers(self._contents)
        if not layers:
            return {}
        for names in four_bit.statistics_by_weight(self._live, layers).values():
            for name in names:
                del self._live[name]
        misfits = {}
        for weight, names in four_bit.statistics_by_weight(self._stored, layers).items():
            saved = {name.removeprefix(f"{weight}."): self._stored.pop(name) for name in names}
            if weight not in self._stored or _why_misfit(self._stored[weight], self._live[weight]):
                continue  # statistics are of no use without their weight
            path = self._prefix + weight
            statistics = self._context.read_now(saved, None, path)
            try:
                quant_state = four_bit.quant_state_for(layers[weight], statistics)
            except ValueError as problem:
                misfits[weight] = str(problem)
            else:
                self._context.plan.then("module", path, partial(four_bit.set_quant_state, layers[weight], quant_state))
        return misfits

    def _take_out_reshaped(self) -> dict[str, torch.Tensor | None]:
        """Plan to replace the buffers that training has given another shape or dtype, and return their new values."""
        new_buffers = {}
        for name in sorted(self._reshaped):
            slot = self._contents.slot_for(name, is_persistent=True)
            if slot is None or not slot.is_persistent or not self._is_wanted(name):
                continue
            saved, live = self._stored.get(name), slot.get()
            if saved is None and live is None:
                continue
            if live is not None and getattr(saved, "dtype", None) == live.dtype and not _why_misfit(saved, live):
                continue
            path = self._prefix + name
            new_buffers[name] = self._context.value(self._stored.pop(name, None), live, path, in_place=False)
            self._live.pop(name, None)
            self._context.plan.load_by("module", path, partial(slot.set, new_buffers[name]))
        return new_buffers

    def _name_buffers_without_values(self, restored: Collection[str]) -> None:
        """Name the non-persistent buffers of a model that was built on the meta device, since no file holds them."""
        plan, parameters = self._context.plan, self._contents.parameters
        unsaved = {}
        for name, slot in self._contents.buffers.items():
            buffer = slot.get()
            if buffer is not None and not slot.is_persistent and name not in restored and self._is_wanted(name):
                unsaved[self._prefix + name] = buffer
        on_meta = [name for name, buffer in unsaved.items() if buffer.is_meta]
        if not unsaved or (not on_meta and (not parameters or any(map(was_written, parameters.values())))):
            return
        note = (
            f"no file holds the non-persistent buffers {listed(on_meta or unsaved)}; to_empty() leaves those "
            "uninitialised, so after it compute them as the model's constructor does"
        )
        if not on_meta:
            # Unwritten parameters are only a sign of `to_empty()`. The note is added last, so it counts as no misfit.
            plan.then("module", self._prefix[:-1], partial(plan.report.notes.append, note))
        elif any(parameter.is_meta for name, parameter in parameters.items() if self._is_wanted(name)):
            plan.report.notes.append(note)
        else:
            message = f"Part of the model is still on the meta device after loading {plan.report.source}: {note}."
            plan.then("module", self._prefix[:-1], partial(warn, message))

    def _versions_to_load_with(self, saved_versions: Mapping[str, Any] | None) -> dict[str, Any]:
        live_versions = torch_private.versions_of(self._state_dict) or {}
        if saved_versions is not None:
            return {name: saved_versions.get(self._clean_name(name), FIRST_VERSION) for name in live_versions}
        # Only a module whose names have changed need be taken for an old one.
        versions = dict(live_versions)
        for name in self._live:
            if name not in self._stored and self._is_wanted(name):
                owner = self._wrapped_name(name).rpartition(".")[0]
                versions[owner] = {}
        return versions

    def _compare(
        self, saved_versions: Mapping[str, Any] | None, known_misfits: dict[str, str], new_buffers: Collection[str]
    ) -> _NameDifferences:
        differences = _NameDifferences([name for name in self._live if name not in self._stored], [], {})
        for name, value in self._stored.items():
            if name not in self._live:
                differences.unexpected.append(name)
            elif reason := _why_misfit(value, self._live[name]):
                differences.misfits[name] = reason

        differs = differences.misfits or differences.unexpected or any(map(self._is_wanted, differences.missing))
        # What load code put into a parameter would not reach its master, so under DeepSpeed the names have to fit.
        if differs and self._has_load_code and not self._engine_weights.parameters:
            differences = self._ask_load_code(differences, self._versions_to_load_with(saved_versions))
            differences.missing = [name for name in differences.missing if name not in new_buffers]

        # No load code sees what is inside a quantised tensor, so these misfits stand whatever it says.
        differences.misfits |= known_misfits
        for name, value in self._stored.items():
            if name in self._live and (reason := self._why_quantised_otherwise(name, value)):
                differences.misfits[name] = reason

        for name, value in self._live.items():
            is_meta = isinstance(value, torch.Tensor) and value.is_meta
            if is_meta and self._is_wanted(name) and not nn.parameter.is_lazy(value):
                differences.misfits[name] = "it is on the meta device; call to_empty() on the model first"
        return differences

    def _why_quantised_otherwise(self, name: str, saved: Any) -> str | None:
        if isinstance(saved, Flattened):
            return flattened.why_misfit(saved, self._own_tensor(name), self._prefix + name, self._context)
        live = shards.local(self._live[name])
        if type(live) in shards.PLAIN_CLASSES:
            return None
        is_plain = isinstance(saved, LazyTensor) or raw.can_fill(saved)
        if not is_plain or not subclasses.can_flatten(live):
            return None
        owners = [module for prefix, module in self._contents.modules.items() if name.startswith(prefix)]
        if torch_private.have_load_code(owners) or subclasses.takes_plain_values(live):
            return None
        return f"file plain tensor, model {type(live).__name__}; load the model first, and then quantise it"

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
        if name in self._engine_weights.parameters and not isinstance(saved, LazyTensor):
            whole = shards.gathered(self._context.read_now(saved, None, path))
            saved = self._stored[name] = as_lazy(whole.to_dense())
        if isinstance(saved, LazyTensor) and raw.can_fill(live, saved.shape):
            plan.transfer.into(saved, live)
            parameter = self._engine_weights.also_to_fill(name)
            if parameter is not None:
                plan.transfer.into(saved, parameter)
            if parameter is None or parameter.dtype != saved.dtype:
                plan.note_cast(saved, live, path)
            return live
        if isinstance(saved, Flattened) and live is not None:
            flattened.fill(saved, self._own_tensor(name), path, self._context)
            self._live[name] = self._own_tensor(name)
            return self._live[name]
        value = self._context.value(saved, live, path, in_place=False)
        if raw.can_fill(live) and shards.is_sharded(live) and not shards.is_sharded(value):
            value = shards.cut_like(value, live)
        plan.note_cast(saved, live, path)
        return value

    def _own_tensor(self, name: str) -> Any:
        """Return the module's tensor itself. What `state_dict` gives for a subclass need not share its parts."""
        if name in self._contents.buffers:
            return self._contents.buffers[name].get()
        return self._contents.parameters.get(name, self._live[name])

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
        held_elsewhere = self._engine_weights.parameters
        with UnchangedParameters(held_elsewhere) if held_elsewhere else nullcontext():
            self._module.load_state_dict(with_versions(self._with_wrapped_names(state), versions))

    def _with_wrapped_names(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {self._wrapped_name(name): value for name, value in state.items()}


def _why_misfit(saved: Any, live: Any) -> str | None:
    if not isinstance(live, torch.Tensor) or nn.parameter.is_lazy(live):
        return None
    if isinstance(saved, Record):
        return unread_tensors.why_no_tensor(saved)
    if isinstance(saved, Live):
        return "it was saved before it was initialised"
    if isinstance(saved, LazyTensor | Flattened | torch.Tensor) and tuple(saved.shape) != live.shape:
        return f"file {tuple(saved.shape)}, model {tuple(live.shape)}"
    return None
