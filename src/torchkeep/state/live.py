"""Finding the objects and tensors in the user's live state, and the names that they have there."""

import argparse
import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from torchkeep import torch_private
from torchkeep.errors import UnsupportedError, UsageError, warn_inexact
from torchkeep.state import deepspeed_private, instances, lone_loads
from torchkeep.state.engine_weights import EngineWeights, engines_of
from torchkeep.state.following import Following, is_set_up
from torchkeep.state.handlers import handler_for
from torchkeep.state.handlers.engine import engine_of
from torchkeep.state.selections import Attributes, PerRank, Subset, module_of, wrapped_module_of
from torchkeep.state.wrappers import ModuleContents
from torchkeep.tensors import raw, shards
from torchkeep.tree import child

ADVICE_FOR_A_LOADER = "Wrap it with torchkeep.resumable(), iterate the result, and put that in the state."
_MUTABLE = (dict, list, set, deque, torch.Tensor, np.ndarray, argparse.Namespace, SimpleNamespace)


def kind_of(value: object) -> str | None:
    """Return the kind under which an object with state is stored, such as "module", or `None` for any other value."""
    handler = handler_for(value)
    if handler is None:
        return None
    return handler.kind


def items_of(value: Any) -> dict[Any, Any]:
    """Return what a live container holds, under the keys that it is saved with. Any other value holds nothing."""
    if isinstance(value, Attributes):
        return value.present()
    if isinstance(value, dict):
        return value
    if instances.data_kind(value) not in (None, "enum"):
        value = instances.contents(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if type(value) is dict:
        return value
    return {}


def entries_of(state: object) -> dict[str, Any]:
    """Check the state that the user gave, and return its entries without `per_rank()` and without those of `None`."""
    if not isinstance(state, Mapping):
        raise UsageError(
            f'The state maps names to objects, as in {{"model": model}}; got a {type(state).__name__} instead.'
        )
    entries = {}
    for name, value in state.items():
        if not isinstance(name, str) or not name:
            raise UsageError(f"The names of the state's entries must be text, and {name!r:.40} is not. Rename it.")
        if isinstance(value, PerRank):
            value = value.value
        if value is not None:
            entries[name] = value
    if not entries:
        raise UnsupportedError("The state is empty, so there is nothing to save. Give it the model, at least.")
    return entries


def per_rank_names(state: Any) -> set[str]:
    return {name for name, value in state.items() if isinstance(value, PerRank)}


def is_loader(value: object) -> bool:
    """Tell whether it is a `DataLoader`, or an iterable around one, such as Fabric's."""
    if not hasattr(type(value), "__iter__") or isinstance(value, Iterator | nn.Module):
        return False
    return any(issubclass(type(each), DataLoader) for each in (value, *instances.attributes_of(value).values()))


def refuse_unless_mutable(name: str, value: object) -> None:
    if not (kind_of(value) or isinstance(value, _MUTABLE) or dataclasses.is_dataclass(type(value))):
        raise UnsupportedError(
            f"The entry {name!r}, of type {type(value).__name__}, cannot be restored in place. "
            f"{_how_to_make_an_entry(name, value)}"
        )


def _how_to_make_an_entry(name: str, value: object) -> str:
    if is_loader(value):
        return ADVICE_FOR_A_LOADER
    if type(value) is tuple:
        return "Make it a list, or keep it in a dict."
    if callable(getattr(value, "state_dict", None)):
        return "It has a state_dict method: give it a load_state_dict too."
    if isinstance(value, Iterator) or is_set_up(value):
        return "Leave it out, and have the script make it again. For a place in the data, use torchkeep.resumable()."
    if instances.is_plain_class(type(value)):
        return "Put torchkeep.attributes(obj) in its place, or give it state_dict and load_state_dict methods."
    return f"Keep a plain value in a dict, as in progress = {{{name!r}: ...}}, and put that dict in the state."


def walk(entries: Mapping[str, Any], *, into_objects: bool = False) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each tensor and each object with state, in an order that only names decide.

    Args:
        into_objects: Whether to look inside the `state_dict` of an object that is no module, optimizer or generator.
    """
    seen: dict[int, object] = {}  # holds the values too, so that their ids are not reused

    def visit(path: str, value: Any, following: Following | None) -> Iterator[tuple[str, Any]]:
        handler = handler_for(value)
        if handler or isinstance(value, torch.Tensor):
            yield path, value
        if id(value) in seen:
            return
        if isinstance(value, Attributes):
            items, following = value.present(), value.following(path)
        elif handler is None and following is not None and following.enters(value):
            items = following.data_of(value, path)
        elif handler is None:
            items = items_of(value)
        elif handler.kind == "object" and into_objects:
            items, following = items_of(handler.state_of(value)), None
        else:
            return
        seen[id(value)] = value
        for key, item in items.items():
            if not isinstance(item, int | float | str | bytes | np.ndarray | None):
                yield from visit(child(path, key), item, following)

    for name in sorted(entries):
        yield from visit(name, entries[name], None)


def holds_state(value: object) -> bool:
    """Tell whether the value is, or contains, something that the script builds and a checkpoint only fills."""
    if isinstance(value, int | float | str | np.ndarray | None):
        return False
    # A generator does not count, since a restore can make one.
    return any(
        isinstance(inner, nn.Parameter) or kind_of(inner) not in (None, "generator") for _, inner in walk({"": value})
    )


def engines_in(entries: Mapping[str, Any]) -> dict[Any, str]:
    """Return the DeepSpeed engines that run the state's models, each with the path of its model.

    One that torchkeep does not support is refused.
    """
    engines: dict[Any, str] = {}
    if deepspeed_private.is_imported():
        for path, value in walk(entries):
            if kind_of(value) == "module":
                for engine in engines_of(wrapped_module_of(value)):
                    engines.setdefault(engine, path)
    return engines


def warn_of_absent_optimizers(engines: Mapping[Any, str], entries: Mapping[str, Any]) -> None:
    for engine, path in engines.items():
        trains = deepspeed_private.inner_optimizer(engine) is not None
        if trains and not _has_optimizer_of(engine, entries):
            warn_inexact(
                f"{path} is trained by a DeepSpeed engine whose optimizer is not saved, so a resume would be inexact. "
                'Add "optimizer": engine.optimizer to the state.'
            )


def refuse_mixed_masters(entries: Mapping[str, Any]) -> None:
    """Call this in a save, once all ranks are known to have begun it."""
    for engine in engines_in(entries):
        optimizer = deepspeed_private.inner_optimizer(engine)
        if optimizer is not None:
            lone_loads.refuse_mixed_masters(optimizer)


def _has_optimizer_of(engine: Any, entries: Mapping[str, Any]) -> bool:
    return any(engine_of(value) is engine for _, value in walk(entries))


def expected_share(entries: Mapping[str, Any], ranks: int) -> int:
    """Estimate how many bytes of the state this rank will write, once its optimizers have taken a step."""
    size = _expected_size(entries)
    if ranks == 1 or any(map(deepspeed_private.has_flat_masters, engines_in(entries))):  # ZeRO has divided it already
        return size
    if kept_equal(entries):  # DDP's ranks share out the writing
        return size // ranks
    return size


def _expected_size(entries: Mapping[str, Any]) -> int:
    names = ParameterNames(entries)
    sizes: dict[object, int] = {}  # by id, so that what is shared counts once
    for _, value in walk(entries):
        if masters := _flat_masters(value):
            for master in masters:
                count = _state_tensors_per_parameter(value.param_groups[master.group_index])
                sizes[id(master.tensor)] = count * master.tensor.nbytes
        elif isinstance(value, Optimizer) or deepspeed_private.is_wrapper(value):
            for group in value.param_groups:
                count = _state_tensors_per_parameter(group)
                sizes |= {(id(value), id(p)): count * _local_size(p) for p in group["params"] if p.requires_grad}
        else:
            stand_ins = names.weights_to_store(value).stand_ins if kind_of(value) == "module" else {}
            stored = _stored_tensors(value)
            sizes |= {
                id(tensor): _local_size(stand_ins.get(tensor, tensor) if stand_ins else tensor) for tensor in stored
            }
    return sum(sizes.values())


def _flat_masters(value: object) -> list[deepspeed_private.Master]:
    engine = engine_of(value)
    return [] if engine is None else deepspeed_private.flat_masters(engine)


def _state_tensors_per_parameter(group: dict[str, Any]) -> int:
    if "betas" in group:  # Adam and its relatives
        return 2
    count = 0
    if group.get("momentum"):
        count += 1
    if "alpha" in group:  # RMSprop
        count += 1
    return count


def _stored_tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, Subset):
        parameters = ModuleContents(value.module).parameters
        return [parameter for name, parameter in parameters.items() if name in value.names]
    if isinstance(value, nn.Module):
        return torch_private.parameters_and_buffers(value)
    if isinstance(value, torch.Tensor):
        return [value]
    return []


def _local_size(tensor: torch.Tensor) -> int:
    if type(tensor) is nn.Parameter and tensor.layout is torch.strided and not tensor.is_meta:  # the quick way
        return tensor.nbytes
    if not raw.can_fill(tensor):
        return 0
    return shards.local(tensor).nbytes


def kept_equal(entries: Mapping[str, Any]) -> set[int]:
    """Return the addresses of the tensors that DDP or DeepSpeed keeps the same on all ranks: weights and moments."""
    values = [value for _, value in walk(entries)]
    parameters: set[torch.Tensor] = set()
    for value in values:
        if isinstance(value, nn.Module):
            parameters.update(_ddp_parameters(value))
    tensors = list(parameters)
    for value in values:
        if isinstance(value, Optimizer):
            for parameter, state in value.state.items():
                if parameter in parameters:
                    tensors += items_of(state).values()
    for engine in engines_in(entries):
        tensors += _replicated_by(engine)
    return {tensor.data_ptr() for tensor in tensors if raw.can_fill(tensor)}


def _replicated_by(engine: Any) -> Iterator[torch.Tensor]:
    """Yield the stored tensors that an engine has whole on each rank."""
    yield from filter(deepspeed_private.is_whole, engine.module.parameters())
    yield from deepspeed_private.whole_masters(engine).values()
    optimizer = deepspeed_private.inner_optimizer(engine)
    if optimizer is not None and not deepspeed_private.has_flat_masters(engine):
        for state in optimizer.state.values():
            yield from items_of(state).values()


def _ddp_parameters(root: nn.Module) -> Iterator[torch.Tensor]:
    for module in root.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            for name, parameter in module.module.named_parameters():
                if name not in module.parameters_to_ignore:
                    yield parameter


class ParameterNames:
    """Knows what the state calls each parameter, which is how an optimizer's state finds its way back."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries
        self._contents: dict[int, ModuleContents] = {}

    def contents_of(self, module: nn.Module) -> ModuleContents:
        """Return the module's contents. It is gone through once, for naming and for saving."""
        if id(module) not in self._contents:
            self._contents[id(module)] = ModuleContents(module)
        return self._contents[id(module)]

    def weights_to_store(self, model: nn.Module | Subset) -> EngineWeights:
        """Return what stands in for the model's parameters under DeepSpeed."""
        return EngineWeights(module_of(model), with_optimizer=self._has_engine_optimizer(model))

    def weights_to_fill(self, model: nn.Module) -> EngineWeights:
        return EngineWeights(model, with_optimizer=self._has_engine_optimizer(model), loading=True)

    def _has_engine_optimizer(self, model: nn.Module | Subset) -> bool:
        return any(_has_optimizer_of(engine, self._entries) for engine in engines_of(wrapped_module_of(model)))

    def of(self, parameter: torch.Tensor) -> list[str]:
        """Return all names of a parameter, first the one to save it under. It has none if only optimizers hold it."""
        if names := self._by_object.get(id(parameter)):
            return names
        if nn.parameter.is_lazy(parameter):
            return []
        return self._by_memory.get(raw.identity(parameter), [])

    @cached_property
    def _by_object(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        for name, tensor in self._named_tensors(into_objects=False):
            names.setdefault(id(tensor), []).append(name)
        return names

    @cached_property
    def _by_memory(self) -> dict[object, list[str]]:
        """An object that is no module shows its parameters only as the detached tensors of its `state_dict`."""
        names: dict[object, list[str]] = {}
        for name, tensor in self._named_tensors(into_objects=True):
            if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
                names.setdefault(raw.identity(tensor), []).append(name)
        return names

    def _named_tensors(self, *, into_objects: bool) -> Iterator[tuple[str, torch.Tensor]]:
        for path, value in walk(self._entries, into_objects=into_objects):
            if isinstance(value, torch.Tensor):
                yield path, value
            elif kind_of(value) == "module":
                for name, parameter in self.contents_of(module_of(value)).parameters.items():
                    yield f"{path}.{name}", parameter
