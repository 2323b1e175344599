"""Live objects to tagged JSON and named tensors. What could not be restored is refused here, by its key path."""

import functools
import math
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from torchkeep.errors import UnsupportedError
from torchkeep.state import generators, instances, live, modules, optimizers, scalars, zero
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.selections import PerRank
from torchkeep.state.stored_names import class_name
from torchkeep.tensors import dtypes, raw, shards, special
from torchkeep.tensors.layout import Spec
from torchkeep.tree import SEQUENCES, Captured, child

_DEEPEST = 100
_INLINE_BYTES = 256
_DICT_TAGS = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter", defaultdict: "default_dict"}
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, type)
_LIVE = {"$": "live"}


def capture(
    entries: Mapping[str, Any], gradients: GradientWatch | None = None, per_rank: Collection[str] = ()
) -> dict[str, Captured]:
    names = live.ParameterNames(entries)
    others = {id(live.module_of(v) if isinstance(v, nn.Module) else v) for v in entries.values() if live.kind_of(v)}
    with raw.untracked():
        return {
            name: Encoder(name, names, others, gradients).run(value, name in per_rank)
            for name, value in entries.items()
        }


class Encoder:
    def __init__(self, entry: str, names: live.ParameterNames, entries: set[int], gradients: GradientWatch | None):
        self._entry, self._names, self._entries, self._gradients = entry, names, entries, gradients
        self._captured = Captured()
        self._stored: dict[Hashable, dict[str, Any]] = {}
        self._first_at: dict[int, torch.Tensor] = {}
        self._inside: list[int] = []
        # In a scheduler or a parameter group, a function is part of the set-up, which the script runs again.
        self._code_is_rebuilt = False

    def run(self, value: Any, per_rank: bool) -> Captured:
        self._captured.per_rank = per_rank
        if isinstance(value, defaultdict):  # restored in place, so it keeps its factory
            value = value if value.default_factory in scalars.FACTORIES.values() else dict(value)
        self._captured.value = self._encode(value, self._entry)
        return self._captured

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if (kind is int and abs(value) < 1 << 53) or (kind is float and math.isfinite(value)):
            return value
        if kind is bytes and len(value) > 16 * _INLINE_BYTES:
            return {
                "$": "long_bytes",
                "data": self._tensor(raw.tensor_of(memoryview(bytearray(value)), torch.uint8), path),
            }
        if spelling := scalars.BY_TYPE.get(kind):
            return {"$": spelling.tag, "text": spelling.write(value)}
        if isinstance(value, torch.Tensor):
            return self._any_tensor(value, path)
        if id(value) in self._inside and live.kind_of(value):
            return _LIVE
        if id(value) in self._inside or len(self._inside) >= _DEEPEST:
            self._refuse(path, f"it contains itself, or is nested over {_DEEPEST} deep", "Save a flatter form of it.")
        self._inside.append(id(value))
        encoded = self._container(value, path)
        self._inside.pop()
        return encoded

    def _container(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _DICT_TAGS:
            return self._dict(value, path)
        if kind in SEQUENCES:
            encode = self._key if kind in (set, frozenset) else self._encode
            items = [encode(item, f"{path}[{index}]") for index, item in enumerate(value)]
            limit = {"maxlen": value.maxlen} if kind is deque else {}
            return items if kind is list else {"$": kind.__name__, "items": items, **limit}
        if kind is slice:
            return {"$": "slice", "items": self._encode([value.start, value.stop, value.step], path)}
        if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            return self._array(value, path)
        if isinstance(value, np.dtype) and not value.hasobject:
            return {"$": "numpy_dtype", "dtype": self._encode(np.lib.format.dtype_to_descr(value), path)}
        if stateful := live.kind_of(value):
            return self._stateful(stateful, value, path)
        if instance := instances.kind_of(value):
            content = self._encode(instances.contents(value), path)
            return {"$": "instance", "kind": instance, "class": class_name(kind), "contents": content}
        if self._code_is_rebuilt and isinstance(value, _CODE):
            return _LIVE
        if kind is PerRank:
            self._refuse(path, "per_rank() is for whole entries", "Make it an entry of its own.")
        self._refuse(
            path,
            f"it is of type {kind.__name__}, which only pickling could store",
            "Leave it out, or give it state_dict and load_state_dict, or list its data with torchkeep.attributes().",
        )

    def _dict(self, value: dict[Any, Any], path: str) -> Any:
        if type(value) is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self._encode(item, f"{path}.{key}") for key, item in value.items()}
        items = [[self._key(key, path), self._encode(item, child(path, key))] for key, item in value.items()]
        encoded = {"$": _DICT_TAGS[type(value)], "items": items}
        if isinstance(value, defaultdict) and value.default_factory is not None:
            if value.default_factory not in scalars.FACTORIES.values():
                self._refuse(
                    path,
                    f"it is a defaultdict whose factory is not one of {', '.join(scalars.FACTORIES)}",
                    "Make it an entry of its own, where it keeps its factory, or use a plain dict.",
                )
            encoded["factory"] = value.default_factory.__name__
        return encoded

    def _key(self, key: Any, path: str) -> Any:
        if any(isinstance(part, torch.Tensor) or live.kind_of(part) for part in (key if type(key) is tuple else [key])):
            self._refuse(path, "it is keyed by tensors or objects, which have no identity in a file", "Use names.")
        return self._encode(key, path)

    def _stateful(self, kind: str, value: Any, path: str) -> Any:
        # An EMA that holds the model, or a scheduler its optimizer, refers to another entry.
        if (
            path != self._entry
            and id(live.module_of(value) if isinstance(value, nn.Module) else value) in self._entries
        ):
            return _LIVE
        if kind == "generator":
            return {
                "$": kind,
                "class": generators.describe(value),
                "state": self._encode(generators.get_state(value), path),
            }
        if kind == "module":
            outline = self._names.outline(value)
            (state, details), weights = modules.take(value, outline, path), outline.parameters
            encoded = {name: self._in_module(item, f"{path}.{name}", name in weights) for name, item in state.items()}
            name = class_name(type(live.module_of(value)))
            return {"$": kind, "class": name, "state": encoded, "details": self._encode(details, path)}
        outer = self._code_is_rebuilt
        self._code_is_rebuilt = kind == "optimizer" or optimizers.scheduled_by(value) is not None
        state, details = zero.state_dict(value) if kind == "optimizer" else value.state_dict(), {}
        name = class_name(type(value))
        if kind == "optimizer":
            kind, name, state, details = optimizers.take(value, state, self._names, self._gradients)
        encoded = {"$": kind, "class": name, "state": self._encode(state, path), "details": self._encode(details, path)}
        self._code_is_rebuilt = outer
        return encoded

    def _in_module(self, value: Any, path: str, weight: bool) -> Any:
        return self._tensor(value, path, weight) if isinstance(value, torch.Tensor) else self._encode(value, path)

    def _any_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        parameter, trains = isinstance(tensor, nn.Parameter), tensor.requires_grad and tensor.is_leaf
        encoded = self._tensor(tensor, path, weight=parameter)
        if parameter or trains:
            return {"$": "trainable", "tensor": encoded, "parameter": parameter, "requires_grad": trains}
        return encoded

    def _tensor(self, tensor: torch.Tensor, path: str, weight: bool = False) -> Any:
        if type(tensor) is not torch.Tensor and type(tensor) is not nn.Parameter:
            if nn.parameter.is_lazy(tensor):
                return _LIVE
            if shards.is_sharded(tensor):
                return self._shard(tensor, path, weight)
            if not raw.is_ordinary(tensor):
                self._refuse(path, f"it is a {type(tensor).__name__}", "Convert it to a plain tensor, or leave it out.")
            tensor = tensor.detach().as_subclass(torch.Tensor)
        if tensor.is_meta:
            self._refuse(path, "it is on the meta device, and has no values", "Initialise or load it first.")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            apart = None if tensor.is_nested else special.take_apart(tensor)
            if apart is None:
                self._refuse(path, "tensors of its kind cannot be stored", "Convert it to a dense tensor.")
            return {"$": "special_tensor", "kind": apart[0], "parts": self._encode(apart[1], path)}
        # Most tensors are alone at their address, and that is far quicker to find out than their identity.
        address = tensor.data_ptr()
        first = self._first_at.setdefault(address, tensor) if address else None
        alike = first is tensor or (first is not None and raw.identity(first) == raw.identity(tensor))
        key = address if alike else raw.identity(tensor)
        if key not in self._stored:
            self._stored[key] = self._store(tensor, path, weight)
        return self._stored[key]

    def _shard(self, tensor: Any, path: str, weight: bool) -> Any:
        part = shards.local(tensor)
        if any(placement.is_partial() for placement in tensor.placements):
            self._refuse(path, "it is a DTensor that awaits a reduction", "Save after the optimizer's step.")
        if self._captured.per_rank:
            self._refuse(path, "it is sharded, and so is one tensor for all ranks", "Leave per_rank() out.")
        if part.is_meta or shards.box_of(tensor).shape != part.shape or not raw.is_ordinary(part):
            self._refuse(path, "its shard has no plain values here", "Initialise it, and use a plain dtype.")
        key = raw.identity(tensor)
        if key not in self._stored:
            self._stored[key] = reference = self._store(part, path, weight)
            reference.pop("order", None)  # that of a shard is not that of the whole
            self._captured.shards[reference["name"]] = tuple(tensor.shape), shards.box_of(tensor).offset
        return self._stored[key]

    def _store(self, tensor: torch.Tensor, path: str, weight: bool) -> dict[str, Any]:
        tensors = self._captured.tensors
        name = path[len(self._entry) :].removeprefix(".") or self._entry
        if name in tensors or name == "__metadata__":
            name = f"{name}#{len(tensors)}"
        reference: dict[str, Any] = {"$": "tensor", "name": name}
        if not tensor.is_cpu:
            reference["device"] = tensor.device.type
        if not tensor.is_contiguous():
            # Kernels may add up in another order for another layout, so the layout is part of being exact.
            order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
            if tensor.permute(order).is_contiguous():
                reference["order"] = order
        if not tensor.data_ptr() and tensor.numel():
            self._refuse(path, "its memory has been freed", "Save while the tensor holds its values.")
        tensors[name] = tensor
        self._captured.specs.append(Spec(name, tensor.dtype, tuple(tensor.shape), weight))
        return reference

    def _array(self, value: np.ndarray[Any, Any] | np.generic, path: str) -> Any:
        array = np.asarray(value)
        encoded: dict[str, Any] = {"$": "array" if isinstance(value, np.ndarray) else "numpy_scalar"}
        encoded["shape"] = list(array.shape)
        if array.dtype == object:
            return {**encoded, "items": self._encode(list(array.flat), path)}
        if array.dtype.hasobject:
            self._refuse(path, f"its dtype {array.dtype} holds objects", "Convert it to a list.")
        encoded["dtype"] = self._encode(np.lib.format.dtype_to_descr(array.dtype), path)
        if array.nbytes <= _INLINE_BYTES:
            return {**encoded, "bytes": scalars.BY_TYPE[bytes].write(array.tobytes())}
        flat = np.require(array, requirements=["C", "A", "W"]).reshape(-1).view(np.uint8)
        same = dtypes.BY_NAME.get(array.dtype.name) if array.dtype.isnative else None
        tensor = raw.tensor_of(flat.data, same or torch.uint8)
        return {**encoded, "data": self._tensor(tensor.view(array.shape) if same else tensor, path)}

    def _refuse(self, path: str, fact: str, advice: str) -> NoReturn:
        raise UnsupportedError(f"Cannot save {path}: {fact}. {advice}")
