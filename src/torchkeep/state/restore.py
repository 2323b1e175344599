"""A saved tree back into live objects: plan everything, verify everything, and only then change anything."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from torchkeep.errors import DamagedError, MismatchError, TorchkeepError
from torchkeep.names import listed
from torchkeep.record import Record
from torchkeep.state import generators, instances, modules, optimizers, positional
from torchkeep.state import live as lives
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.report import LoadReport
from torchkeep.state.selections import Attributes
from torchkeep.tensors import raw, shards
from torchkeep.tensors.dtypes import NAMES
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.transfer import Transfer
from torchkeep.tree import (
    DICTS,
    SEQUENCES,
    Array,
    Assembled,
    Instance,
    Live,
    Saved,
    Trainable,
    child,
    nodes,
    same_kind,
)

# Generators come last, because other load code may draw from them.
_ORDER = ("module", "optimizer", "object", None, "generator")
_ABSENT: Any = object()
"""Stands for a value that only the live state could have supplied."""


class RestorePlan:
    """With no live `entries`, everything comes back as plain values on the CPU, as `read` returns it."""

    def __init__(
        self, report: LoadReport, entries: Mapping[str, Any] | None = None, gradients: GradientWatch | None = None
    ) -> None:
        self.report, self.gradients = report, gradients
        self.transfer = Transfer()
        self.parameter_names = lives.ParameterNames(entries or {})
        self.group_sources: dict[int, tuple[int, list[int | None]]] = {}
        """For each optimizer: how many groups were saved, and which of them each live group takes after."""
        self.matched_by: dict[str, str] = {}
        """For an optimizer whose state had no names, what stood in for them."""
        self.bucket_orders: list[tuple[Any, list[str]]] = []
        self.advice: dict[str, set[str]] = {}
        """Notes for the report, each of use only if one of these names ends up unexpected."""
        self._casts: dict[tuple[torch.dtype, torch.dtype], list[str]] = {}
        self._reading = entries is None
        self._actions: list[tuple[int, str, Callable[[], object]]] = []
        self._built: dict[object, Any] = {}

    def entries(self, pairs: Mapping[str, tuple[Any, Any]]) -> None:
        """Plan for each name's (saved, live). Modules come first, so that they have first claim on their memory."""
        for name in sorted(pairs, key=lambda name: _ORDER.index(lives.kind_of(pairs[name][1]))):
            self._entry(*pairs[name], name)

    def leave_alone(self, entries: Mapping[str, Any]) -> None:
        """Keep these from being overwritten through another entry that refers to their tensors."""
        for _, value in lives.walk(entries):
            held = lives.module_of(value).state_dict().values() if lives.kind_of(value) == "module" else [value]
            for tensor in filter(raw.can_fill, held):
                self.transfer.claim(tensor)

    def fill(self, source: LazyTensor, live: torch.Tensor, path: str) -> None:
        self.transfer.into(source, live)
        self.note_cast(source, live, path)

    def note_cast(self, source: object, live: object, path: str) -> None:
        if (
            isinstance(source, LazyTensor | torch.Tensor)
            and isinstance(live, torch.Tensor)
            and source.dtype != live.dtype
        ):
            self._casts.setdefault((source.dtype, live.dtype), []).append(path)

    def casts(self) -> list[str]:
        return [
            f"cast from {NAMES[was]} to {NAMES[now]}: {listed(names, 3)}" for (was, now), names in self._casts.items()
        ]

    def then(self, kind: str | None, path: str, action: Callable[[], object]) -> None:
        self._actions.append((_ORDER.index(kind), path, action))

    def apply(self) -> None:
        path = "the tensors"
        try:
            self.transfer.apply()
            with raw.untracked():
                for _, path, action in sorted(self._actions, key=lambda step: step[0]):  # noqa: B007
                    action()
        except Exception as error:
            kind = type(error) if isinstance(error, TorchkeepError) else MismatchError
            raise kind(
                f"Loading {path or 'the model'} from {self.report.source} failed ({type(error).__name__}: {error}). "
                "The state is now partly loaded: load it again before training or saving."
            ) from error

    def value(self, saved: Any, live: Any, path: str, *, in_place: bool, beside: torch.Tensor | None = None) -> Any:
        """The value to put where `live` is. Its tensors hold nothing until the transfer has run.

        New tensors go to the device of `beside`, if given. Load code that is the user's gets new tensors rather than
        live ones (`in_place=False`), since it may clear its own before it copies.
        """
        kind = type(saved)
        if isinstance(saved, LazyTensor):
            device = self._device(saved, live if beside is None else beside)
            like = next((t for t in (live, beside) if shards.is_sharded(t) and t.shape == saved.shape), None)  # type: ignore[union-attr]
            if in_place:
                return self.transfer.into_or_new(saved, live, device, like=like)
            return self.transfer.new(saved, device, like=like)
        if kind in DICTS or kind in SEQUENCES:
            return self._container(saved, live, path, in_place, beside)
        if kind is Saved:
            return self._stateful(saved, live, path)
        if kind is Trainable:
            return self._trainable(saved, live, path, in_place)
        if kind is Array:
            return self._array(saved, live if in_place else None)
        if kind is np.ndarray and in_place and self._reusable(live, saved.dtype, saved.shape):
            self.then("module", path, lambda: np.copyto(live, saved))
            return live
        if kind is Assembled:
            return self._assemble(saved, live if beside is None else beside)
        if kind is Instance:
            return self._instance(saved, live, path, in_place)
        if kind is Record:
            if saved not in self._built:
                fields, args = self.value((saved.fields, saved.args), None, path, in_place=False)
                self._built[saved] = Record(saved.class_name, fields, args)
            return self._built[saved]
        if kind is Live:
            return _ABSENT if live is None else live
        return saved

    def _entry(self, saved: Any, live: Any, path: str) -> None:
        if isinstance(saved, Trainable):
            saved = saved.tensor
        if lives.kind_of(live):
            self._stateful(saved, live, path)
        elif isinstance(live, torch.Tensor | np.ndarray):
            self._overwrite(saved, live, path)
        elif (
            isinstance(saved, Instance)
            and instances.kind_of(live) in ("dataclass", "namespace")
            and saved.kind != "enum"
        ):
            fields = self.value(saved.contents, live, path, in_place=True)
            self._loaded(path, lambda: instances.set_fields(live, fields))
        else:
            content = self.value(saved.contents if isinstance(saved, Instance) else saved, live, path, in_place=True)
            if any(isinstance(content, k) and isinstance(live, k) for k in (dict, set, list | deque)):
                self._loaded(path, lambda: _replace_contents(live, content))
            else:
                self._wrong_kind(saved, live, path)

    def _container(self, saved: Any, live: Any, path: str, in_place: bool, beside: torch.Tensor | None) -> Any:
        own = lives.children(live)
        items = []
        given = saved if isinstance(saved, dict) else dict(enumerate(saved))
        # A module that the script has gained is not to be dropped along with the container's old contents.
        gained = {
            key: item for key, item in own.items() if in_place and given.get(key) is None and lives.holds_state(item)
        }
        self.report.missing += [child(path, key) for key in gained]
        for key, item in {**given, **dict.fromkeys(gained)}.items():
            if key in gained:
                items.append((key, gained[key]))
                continue
            if not isinstance(key, str | int):
                key = self.value(key, None, path, in_place=False)
                self._check_key(key, path)
            if not isinstance(item, str | int | float):
                item = self.value(item, own.get(key), child(path, key), in_place=in_place, beside=beside)
            items.append((key, item))
        if isinstance(saved, set | frozenset):
            self._check_key(tuple(item for _, item in items), path)
        if not isinstance(saved, dict):
            return same_kind(saved, [None if item is _ABSENT else item for _, item in items])
        built = same_kind(saved, [(key, item) for key, item in items if item is not _ABSENT])
        if hasattr(saved, "_metadata"):  # a state dict's versions, which `load_state_dict` consults
            built._metadata = self.value(saved._metadata, None, path, in_place=False)
        return built

    def _check_key(self, key: object, path: str) -> None:
        try:
            hash(key)
        except TypeError as error:
            raise DamagedError(f"{self.report.source} is damaged: {path} has an impossible key ({error}).") from error

    def _stateful(self, saved: Any, live: Any, path: str) -> Any:
        if self._reading:
            return self.value(saved.state, None, path, in_place=False)
        kind = lives.kind_of(live)
        if not isinstance(saved, Saved):  # its `state_dict()` was saved in its place
            if not isinstance(saved, dict) or kind not in ("module", "optimizer", "object"):
                return self._wrong_kind(saved, live, path)
            try:
                if kind == "optimizer":
                    saved, self.matched_by[path] = positional.by_name(saved, live, self.parameter_names)
                else:
                    saved = Saved(kind, "", saved)
            except positional.DoesNotFit as problem:
                self.report.mismatched[path] = str(problem)
                return live
        if saved.kind == "generator":
            return self._generator(saved, live, path)
        if kind is None:
            self.report.unexpected.append(path)
            return _ABSENT
        if saved.kind == kind == "module":
            modules.plan(self, saved, live, path)
        elif saved.kind == kind == "optimizer":
            optimizers.plan(self, saved, live, path)
        elif saved.kind == "object" and kind in ("object", "optimizer"):
            self._object(saved, live, path)
        else:
            self._wrong_kind(saved, live, path)
        return live

    def _object(self, saved: Saved, live: Any, path: str) -> None:
        was, now = saved.class_name.rpartition(":")[2], type(live).__qualname__
        if was not in ("", now) and saved.class_name.startswith("torch.") and isinstance(live, LRScheduler):
            self.report.mismatched[path] = f"saved from {was}, now {now}"
            return
        state = saved.state
        if not was and isinstance(live, LRScheduler):
            theirs, ours = ({key for key in keys if str(key)[:1] != "_"} for keys in (state, vars(live)))
            # Versions of one class differ by a setting or two on one side; two classes differ on both.
            if (extra := theirs - ours - {"verbose"}) and ours - theirs - {"optimizer", "verbose"}:
                self.report.mismatched[path] = (
                    f"it was not saved from {now}, going by {listed(sorted(map(str, extra)))}"
                )
                return
        if isinstance(live, Attributes):
            if not isinstance(state, dict):
                self._wrong_kind(saved, live, path)
                return
            self.report.missing += [child(path, name) for name in live.names if name not in state]
            self.report.unexpected += [child(path, name) for name in state if name not in live.names]
            restored = self.value({n: v for n, v in state.items() if n in live.names}, live, path, in_place=True)
        else:
            # The `state_dict` of an object that has not been used yet may be slow or fail, so it is a last resort.
            needed = any(
                isinstance(n, Saved | Live | Instance)
                or (isinstance(n, LazyTensor) and (n.device != "cpu" or shards.may_exist()))
                for n in nodes(state)
            )
            restored = self.value(state, live.state_dict() if needed else None, path, in_place=False)

        def load() -> None:
            count, sources = self.group_sources.get(id(optimizers.scheduled_by(live)), (0, []))
            same = sources == list(range(count))
            live.load_state_dict(restored if same else optimizers.regroup(restored, live.state_dict(), count, sources))

        self._loaded(path, load, "generator" if isinstance(live, GlobalGenerators) else "object")

    def _generator(self, saved: Saved, live: Any, path: str) -> Any:
        generator = live if lives.kind_of(live) else generators.create(saved.class_name)
        if not isinstance(generator, generators.Generator) or generators.describe(generator) != saved.class_name:
            self.report.mismatched[path] = f"it was saved from a generator of another kind ({saved.class_name})"
            return _ABSENT if live is None else live
        state = self.value(saved.state, None, path, in_place=False)
        # One that is new may be handed to load code, which would copy its state straight away.
        self._loaded(
            path, lambda: generators.set_state(generator, state), "generator" if generator is live else "module"
        )
        return generator

    def _trainable(self, saved: Trainable, live: Any, path: str, in_place: bool) -> Any:
        if self._reading:
            return self.value(saved.tensor, None, path, in_place=False)
        if in_place and isinstance(live, torch.Tensor) and (live.requires_grad or isinstance(live, nn.Parameter)):
            self._overwrite(saved.tensor, live, path)  # an optimizer may hold this very object
            return live
        if saved.tensor not in self._built:
            tensor = self.value(saved.tensor, live, path, in_place=False)
            if isinstance(tensor, torch.Tensor) and tensor is not live:
                tensor = nn.Parameter(tensor, False) if saved.parameter else tensor.detach()
                tensor.requires_grad_(saved.requires_grad)
            self._built[saved.tensor] = tensor
        return self._built[saved.tensor]

    def _overwrite(self, saved: Any, live: torch.Tensor | np.ndarray[Any, Any], path: str) -> None:
        if isinstance(saved, LazyTensor) and raw.can_fill(live, saved.shape):
            self.fill(saved, live, path)
            self.report.loaded.append(path)
            return
        if isinstance(saved, Live):
            return
        value = self.value(saved, live, path, in_place=isinstance(live, np.ndarray))
        if not isinstance(value, np.ndarray if isinstance(live, np.ndarray) else torch.Tensor):
            self._wrong_kind(saved, live, path)
        elif value.shape != live.shape:
            self.report.mismatched[path] = f"file {tuple(value.shape)}, now {tuple(live.shape)}"
        elif isinstance(live, np.ndarray):
            self._loaded(path, lambda: np.copyto(live, value))
        elif live.is_meta:
            self.report.mismatched[path] = "it is on the meta device"
        else:
            self._loaded(path, lambda: _assign(live, value))

    def _array(self, saved: Array, live: Any) -> np.ndarray[Any, Any]:
        if saved.data not in self._built:
            reuse = self._reusable(live, saved.dtype, saved.shape)
            array = live if reuse else np.empty(saved.shape, saved.dtype)
            tensor = raw.tensor_of(array.reshape(-1).view(np.uint8).data, saved.data.dtype).view(saved.data.shape)
            (self.transfer.into if reuse else self.transfer.add)(saved.data, tensor)
            self._built[saved.data] = array
        return self._built[saved.data]

    def _reusable(self, live: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
        """Whether a live array may be overwritten: it fits, is no view, and has not been asked about before."""
        if type(live) is not np.ndarray or id(live) in self._built:
            return False
        self._built[id(live)] = live
        return (live.dtype, live.shape) == (dtype, shape) and live.flags.owndata and live.flags.carray

    def _assemble(self, saved: Assembled, live: Any) -> Any:
        own = RestorePlan(self.report, None if self._reading else {})
        parts = own.value(saved.parts, None, "", in_place=False)
        own.transfer.verify()
        try:
            value = saved.build(*parts)
        except (ValueError, TypeError, RuntimeError, AttributeError, IndexError) as error:
            raise DamagedError(f"{self.report.source} is damaged: a value's parts do not fit ({error}).") from error
        return value.to(live.device) if isinstance(value, torch.Tensor) and isinstance(live, torch.Tensor) else value

    def _instance(self, saved: Instance, live: Any, path: str, in_place: bool) -> Any:
        content = self.value(saved.contents, live, path, in_place=in_place)
        try:
            return instances.build(saved, content, live)
        except instances.Unbuildable as problem:
            if self._reading:
                name = saved.class_name.replace(":", ".")
                return Record(name, content) if isinstance(content, dict) else Record(name, args=(content,))
            self.report.mismatched[path] = str(problem)
            return _ABSENT if live is None else live

    def _device(self, saved: LazyTensor, live: Any) -> torch.device:
        if isinstance(live, torch.Tensor) and not live.is_meta:
            return live.device
        return raw.CPU if self._reading or saved.device == "cpu" else raw.accelerator()

    def _loaded(self, path: str, action: Callable[[], object], kind: str | None = None) -> None:
        self.report.loaded.append(path)
        self.then(kind, path, action)

    def _wrong_kind(self, saved: Any, live: Any, path: str) -> Any:
        was = saved.kind if isinstance(saved, Saved | Instance) else type(saved).__name__
        was = f"{saved.class_name}, pickled whole and not as its state_dict" if isinstance(saved, Record) else was
        self.report.mismatched[path] = (
            f"file {'tensor' if isinstance(saved, LazyTensor) else was}, now {type(live).__name__}"
        )
        return live


def plan_entries(plan: RestorePlan, pairs: Mapping[str, tuple[Any, Any]], left_alone: Mapping[str, Any]) -> None:
    """Plan to restore each name's (saved, live) pair, without touching the live entries that are `left_alone`."""
    plan.leave_alone(left_alone)
    plan.entries(pairs)


def plain_values(tree: Any, label: str) -> Any:
    """A saved tree as CPU tensors and plain values, all read and verified. `label` names its source in errors."""
    plan = RestorePlan(LoadReport(label))
    contents = plan.value(tree, None, "", in_place=False)
    plan.transfer.verify()
    return contents


def _replace_contents(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in content.items():
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(content)


def _assign(live: torch.Tensor, value: Any) -> None:
    if raw.overlaps_itself(live):
        live.data = value.to(live.dtype)
    elif live.layout != torch.strided and not live.is_sparse:
        live.resize_as_sparse_(value).copy_(value)
    else:
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            live.copy_(value)
