"""Planning how a saved tree goes back into live objects. Nothing live changes until the plan is applied.

Plain values, containers and tensors are planned here. An object with state of its own goes to its handler.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from torchkeep import torch_private
from torchkeep.errors import DamagedError
from torchkeep.record import Record
from torchkeep.state import flattened, instances, records
from torchkeep.state.handlers import BY_KIND, handler_for
from torchkeep.state.handlers.module_weights import WeightsPlanner
from torchkeep.state.handlers.objects import check_set_up, plan_object, resolve
from torchkeep.state.handlers.protocol import StateNames
from torchkeep.state.live import ParameterNames, holds_state, items_of, kind_of, walk
from torchkeep.state.plan import ABSENT, PHASES, RestorePlan, live_or_absent
from torchkeep.state.report import LoadReport
from torchkeep.state.selections import module_of
from torchkeep.tensors import devices, raw, shards
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import (
    DICTS,
    SEQUENCES,
    Array,
    Assembled,
    Flattened,
    FlattenedRecord,
    Instance,
    Live,
    Reference,
    Saved,
    Trainable,
    child,
    children,
    same_kind,
)


def plan_entries(plan: RestorePlan, pairs: Mapping[str, tuple[Any, Any]], left_alone: Mapping[str, Any]) -> None:
    """Plan to restore each name's (saved, live) pair, without touching the live entries that are `left_alone`."""
    _protect(plan, left_alone)
    planner = ValuePlanner(plan)
    # Modules come first, so that they have first claim on their memory.
    turns = {name: _planning_turn(live) for name, (_, live) in pairs.items()}
    for name in sorted(pairs, key=turns.__getitem__):
        saved, live = pairs[name]
        planner.entry(saved, live, name)


def plan_weights(
    plan: RestorePlan,
    module: nn.Module,
    stored: Mapping[str, Any],
    versions: Mapping[str, Any] | None,
    prefix: str,
    wanted: Callable[[str], bool],
    reshaped: Collection[str] = (),
) -> None:
    """Plan to load weights whose names have been matched to the module's. `WeightsPlanner` explains the arguments."""
    WeightsPlanner(ValuePlanner(plan), module, stored, prefix, wanted, reshaped).run(versions)


def plain_values(tree: Any, label: str) -> Any:
    """Return a saved tree as CPU tensors and plain values, all read and verified. Errors call its source `label`."""
    plan = RestorePlan(LoadReport(label))
    contents = ValuePlanner(plan).value(tree, None, "", in_place=False)
    plan.transfer.verify()
    return contents


def _protect(plan: RestorePlan, entries: Mapping[str, Any]) -> None:
    """Keep these entries from being overwritten through another entry that refers to their tensors."""
    for _, value in walk(entries):
        held = [value]
        if kind_of(value) == "module":
            held = list(module_of(value).state_dict().values())
        for tensor in filter(raw.can_fill, held):
            plan.transfer.claim(tensor)


def _planning_turn(live: object) -> int:
    handler = handler_for(live)
    if handler is None:
        return PHASES.index("value")
    return PHASES.index(handler.phase)


class ValuePlanner:
    """Goes through a saved value beside the live one, and adds to a plan what it takes to restore it."""

    def __init__(self, plan: RestorePlan) -> None:
        self.plan = plan
        self.names: StateNames = ParameterNames(plan.entries or {})
        self._only_reading = plan.entries is None

    def entry(self, saved: Any, live: Any, path: str) -> None:
        """Plan to restore a whole entry. The script holds that very object, so it cannot be replaced."""
        self.plan.filled_objects.clear()
        if isinstance(saved, Trainable):
            self._plan_flag(saved, live, path)
            saved = saved.tensor
        if handler_for(live) is not None:
            self._stateful(saved, live, path)
        elif isinstance(live, torch.Tensor):
            self._overwrite_tensor(saved, live, path)
        elif isinstance(live, np.ndarray):
            self._overwrite_array(saved, live, path)
        elif isinstance(saved, Instance) and saved.kind != "enum" and instances.has_fields(live):
            fields = self.value(saved.contents, live, path, in_place=True)
            self.plan.load_by("value", path, partial(instances.set_fields, live, fields))
        else:
            self._refill_container(saved, live, path)

    def value(self, saved: Any, live: Any, path: str, *, in_place: bool, beside: torch.Tensor | None = None) -> Any:
        """Return the value to put where `live` is. Its tensors hold nothing until the plan's transfer has run.

        Args:
            in_place: Whether live tensors and arrays may be reused. The user's own load code gets new ones, since it
                may clear its own before it copies.
            beside: A tensor to whose device new tensors go, in place of that of `live`.
        """
        if isinstance(saved, LazyTensor):
            return self._tensor(saved, live, in_place, beside)
        self.plan.planned[path] = planned = self._compound(saved, live, path, in_place, beside)
        return planned

    def read_now(self, saved: Any, live: Any, path: str) -> Any:
        """Return a new value whose tensors have been read already, for code that needs them before the plan runs."""
        own_plan = RestorePlan(self.plan.report, self.plan.entries)
        value = ValuePlanner(own_plan).value(saved, live, path, in_place=False)
        own_plan.transfer.verify()
        return value

    def _compound(self, saved: Any, live: Any, path: str, in_place: bool, beside: torch.Tensor | None) -> Any:
        saved_type = type(saved)
        if saved_type in DICTS or saved_type in SEQUENCES:
            return self._container(saved, live, path, in_place, beside)
        if saved_type is Saved:
            return self._stateful(saved, live, path)
        if saved_type is Trainable:
            return self._trainable(saved, live, path, in_place)
        if saved_type is Array:
            return self._array(saved, live, in_place)
        if saved_type is np.ndarray and in_place and self._claim_array(live, saved.dtype, saved.shape):
            self.plan.then("module", path, partial(np.copyto, live, saved))
            return live
        if saved_type is Assembled:
            return self._assemble(saved, _device_guide(live, beside))
        if saved_type is Instance:
            return self._instance(saved, live, path, in_place, beside)
        if saved_type is Flattened:
            return self._subclass(saved, live, path, in_place, beside)
        if saved_type is Reference:
            return resolve(saved, live, path, self.plan)
        if saved_type is Record and self._only_reading:
            return self._record(saved, path)
        if saved_type is Record:
            return records.plan_record(saved, live, path, self, in_place)
        if saved_type is Live:
            check_set_up(saved, live, path, self.plan)
            return live_or_absent(live)
        return saved

    def _stateful(self, saved: Any, live: Any, path: str) -> Any:
        """Hand over to the live object's handler. Either side may turn out not to be an object with state."""
        if self._only_reading:
            return self.value(saved.state, None, path, in_place=False)
        handler = handler_for(live)
        if handler is None:
            return BY_KIND[saved.kind].plan_without_live(saved, live, path, self)
        if isinstance(saved, Saved) and handler.accepts(saved):
            handler.plan(saved, live, path, self)
        elif isinstance(saved, dict):
            handler.plan_from_state_dict(saved, live, path, self)
        else:
            self.plan.report_wrong_kind(saved, live, path)
        return live

    def _refill_container(self, saved: Any, live: Any, path: str) -> None:
        saved_contents = saved
        if isinstance(saved, Instance):
            saved_contents = saved.contents
        contents = self.value(saved_contents, live, path, in_place=True)
        if any(isinstance(contents, family) and isinstance(live, family) for family in (dict, set, list | deque)):
            self.plan.load_by("value", path, partial(_replace_contents, live, contents))
        else:
            self.plan.report_wrong_kind(saved, live, path)

    def _container(self, saved: Any, live: Any, path: str, in_place: bool, beside: torch.Tensor | None) -> Any:
        live_items = items_of(live)
        saved_items = children(saved)
        # A module that the script has gained is not to be dropped along with the container's old contents.
        gained = {}
        if in_place:
            gained = {key: item for key, item in live_items.items() if saved_items.get(key) is None}
            gained = {key: item for key, item in gained.items() if holds_state(item)}
            self.plan.report.missing += [child(path, key) for key in gained]

        items = []
        for key, item in {**saved_items, **gained}.items():
            if key not in gained:
                if not isinstance(key, str | int):
                    key = self.value(key, None, path, in_place=False)
                    self._check_hashable(key, path)
                if not isinstance(item, str | int | float):
                    item = self.value(item, live_items.get(key), child(path, key), in_place=in_place, beside=beside)
            items.append((key, item))
        if isinstance(saved, dict):
            return self._build_dict(saved, items, live, path)
        return self._build_sequence(saved, [item for _, item in items], path)

    def _build_dict(self, saved: Any, items: list[tuple[Any, Any]], live: Any, path: str) -> Any:
        built = same_kind(saved, [(key, item) for key, item in items if item is not ABSENT])
        if isinstance(built, defaultdict) and built.default_factory is None and isinstance(live, defaultdict):
            built.default_factory = live.default_factory  # a function is not stored
        versions = torch_private.versions_of(saved)  # if it is a `state_dict`, `load_state_dict` consults them
        if versions is not None:
            torch_private.set_versions(built, self.value(versions, None, path, in_place=False))
        return built

    def _build_sequence(self, saved: Any, items: list[Any], path: str) -> Any:
        if isinstance(saved, set | frozenset):
            self._check_hashable(tuple(items), path)
        return same_kind(saved, [None if item is ABSENT else item for item in items])

    def _check_hashable(self, key: object, path: str) -> None:
        try:
            hash(key)
        except TypeError as error:
            source = self.plan.report.source
            raise DamagedError(f"{source} is damaged: {path} has an impossible key ({error}).") from error

    def _tensor(self, saved: LazyTensor, live: Any, in_place: bool, beside: Any) -> torch.Tensor:
        device = self._device_for(saved, _device_guide(live, beside))
        sharded_like = None
        if shards.is_sharded(live) and live.shape == saved.shape:
            sharded_like = live
        elif shards.is_sharded(beside) and beside.shape == saved.shape:
            sharded_like = beside
        if in_place:
            return self.plan.transfer.into_or_new(saved, live, device, like=sharded_like)
        return self.plan.transfer.new(saved, device, like=sharded_like)

    def _device_for(self, saved: LazyTensor, guide: object) -> torch.device:
        if isinstance(guide, torch.Tensor) and not guide.is_meta:
            return guide.device
        if self._only_reading:
            return raw.CPU
        return devices.from_stored_name(saved.device)

    def _trainable(self, saved: Trainable, live: Any, path: str, in_place: bool) -> Any:
        if self._only_reading:
            return self.value(saved.tensor, None, path, in_place=False)
        is_kept = isinstance(live, torch.Tensor) and (
            live.requires_grad or isinstance(live, nn.Parameter) or saved.changed
        )
        if in_place and is_kept:
            self._plan_flag(saved, live, path)
            self._overwrite_tensor(saved.tensor, live, path)  # an optimizer may hold this very object
            return live
        built = self.plan.built
        if saved.tensor not in built:
            tensor = self.value(saved.tensor, live, path, in_place=False)
            if isinstance(tensor, torch.Tensor) and tensor is not live:
                tensor = tensor.detach()
                if saved.parameter:
                    tensor = nn.Parameter(tensor, requires_grad=False)
                tensor.requires_grad_(saved.requires_grad)
            built[saved.tensor] = tensor
        return built[saved.tensor]

    def _plan_flag(self, saved: Trainable, live: Any, path: str) -> None:
        if saved.changed and isinstance(live, torch.Tensor):
            self.plan.then("value", path, partial(self.plan.baseline.restore_flag, live, saved.requires_grad))

    def _subclass(self, saved: Flattened, live: Any, path: str, in_place: bool, beside: torch.Tensor | None) -> Any:
        # An optimizer's state gets new tensors, which follow its parameter's device and sharding.
        try:
            if in_place and beside is None and not flattened.why_misfit(saved, live, path, self):
                flattened.fill(saved, live, path, self)
                return live
            return flattened.build(saved, _device_guide(live, beside), path, self)
        except flattened.PartsDoNotFit as problem:
            if not self._only_reading:
                self.plan.report.mismatched[path] = str(problem)
                return live_or_absent(live)
        fields = self.value({**saved.parts, "context": saved.context}, None, path, in_place=False)
        return FlattenedRecord(saved, fields)

    def _overwrite_tensor(self, saved: Any, live: torch.Tensor, path: str) -> None:
        plan = self.plan
        if isinstance(saved, Live):
            return
        if isinstance(saved, LazyTensor) and raw.can_fill(live, saved.shape):
            plan.refuse_untied(saved, live, path)
            plan.fill(saved, live, path)
            plan.report.loaded.append(path)
            return
        if isinstance(saved, Flattened):
            if reason := flattened.why_misfit(saved, live, path, self):
                plan.report.mismatched[path] = reason
            else:
                flattened.fill(saved, live, path, self)
                plan.report.loaded.append(path)
            return
        value = self.value(saved, live, path, in_place=False)
        if not isinstance(value, torch.Tensor):
            plan.report_wrong_kind(saved, live, path)
        elif value.shape != live.shape:
            plan.report.mismatched[path] = f"file {tuple(value.shape)}, now {tuple(live.shape)}"
        elif live.is_meta:
            plan.report.mismatched[path] = "it is on the meta device"
        else:
            plan.refuse_untied(saved, live, path)
            plan.load_by("value", path, partial(_assign, live, value))

    def _overwrite_array(self, saved: Any, live: np.ndarray[Any, Any], path: str) -> None:
        if isinstance(saved, Live):
            return
        value = self.value(saved, live, path, in_place=True)
        if not isinstance(value, np.ndarray):
            self.plan.report_wrong_kind(saved, live, path)
        elif value.shape != live.shape:
            self.plan.report.mismatched[path] = f"file {value.shape}, now {live.shape}"
        else:
            self.plan.load_by("value", path, partial(np.copyto, live, value))

    def _array(self, saved: Array, live: Any, in_place: bool) -> np.ndarray[Any, Any]:
        built = self.plan.built
        if saved.data not in built:
            if in_place and self._claim_array(live, saved.dtype, saved.shape):
                array = live
                self.plan.transfer.into(saved.data, _as_tensor(array, saved.data))
            else:
                array = np.empty(saved.shape, saved.dtype)
                self.plan.transfer.add(saved.data, _as_tensor(array, saved.data))
            built[saved.data] = array
        return built[saved.data]

    def _claim_array(self, live: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
        """Tell whether a live array may be overwritten: it fits, is no view, and has not been asked about before."""
        if type(live) is not np.ndarray or id(live) in self.plan.built:
            return False
        self.plan.built[id(live)] = live
        return (live.dtype, live.shape) == (dtype, shape) and live.flags.owndata and live.flags.carray

    def _assemble(self, saved: Assembled, device_guide: object) -> Any:
        parts = self.read_now(saved.parts, None, "")
        try:
            value = saved.build(*parts)
        except (ValueError, TypeError, RuntimeError, AttributeError, IndexError) as error:
            source = self.plan.report.source
            raise DamagedError(f"{source} is damaged: a value's parts do not fit ({error}).") from error
        if isinstance(value, torch.Tensor) and isinstance(device_guide, torch.Tensor):
            return value.to(device_guide.device)
        return value

    def _instance(self, saved: Instance, live: Any, path: str, in_place: bool, beside: torch.Tensor | None) -> Any:
        try:
            if saved.kind == instances.PLAIN:
                return plan_object(saved, live, path, self, in_place, beside)
            return instances.build(saved, self.value(saved.contents, live, path, in_place=in_place), live)
        except instances.Unbuildable as problem:
            if not self._only_reading:
                self.plan.report.mismatched[path] = str(problem)
                return live_or_absent(live)
        contents = self.value(saved.contents, None, path, in_place=False)
        class_name = saved.class_name.replace(":", ".")
        if isinstance(contents, dict):
            return Record(class_name, contents)
        return Record(class_name, args=(contents,))

    def _record(self, saved: Record, path: str) -> Record:
        if saved not in self.plan.built:
            fields, args = self.value((saved.fields, saved.args), None, path, in_place=False)
            self.plan.built[saved] = Record(saved.class_name, fields, args)
        return self.plan.built[saved]


def _device_guide(live: object, beside: torch.Tensor | None) -> object:
    """Return the value whose device a new tensor should take."""
    if beside is None:
        return live
    return beside


def _as_tensor(array: np.ndarray[Any, Any], like: LazyTensor) -> torch.Tensor:
    """Return a tensor over the array's own memory, with the dtype and shape in which the array was stored."""
    memory = array.reshape(-1).view(np.uint8).data
    return raw.tensor_of(memory, like.dtype).view(like.shape)


def _replace_contents(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in contents.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _assign(live: torch.Tensor, value: Any) -> None:
    """Give a tensor new values when they cannot be read straight into it."""
    if raw.overlaps_itself(live):
        live.data = value.to(live.dtype)
    elif live.layout != torch.strided and not live.is_sparse:
        live.resize_as_sparse_(value).copy_(value)
    else:
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            live.copy_(value)
