"""Turning live objects into tagged JSON and named tensors.

What could not be restored is refused here, by its path. An object with state of its own goes to its handler.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Container, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from torchkeep.errors import UnsupportedError
from torchkeep.state import instances, live
from torchkeep.state.decode import DEFAULT_FACTORIES, SPELLINGS
from torchkeep.state.engine_weights import is_placeholder
from torchkeep.state.flattened import take_apart
from torchkeep.state.following import CODE, Following, describe_set_up, is_set_up
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.handlers import handler_for
from torchkeep.state.handlers.protocol import Handler, StateNames
from torchkeep.state.selections import PerRank
from torchkeep.state.stored_names import class_name
from torchkeep.state.wrappers import unwrap
from torchkeep.tensors import devices, dtypes, raw, shards, special, subclasses
from torchkeep.tensors.boxes import Shape
from torchkeep.tensors.data_file import Spec
from torchkeep.tree import SEQUENCES, Captured, Flattened, child

_DEEPEST = 100
# Arrays and bytes up to these sizes are written into the JSON, and larger ones become tensors.
_LARGEST_INLINE_ARRAY = 256
_LARGEST_INLINE_BYTES = 4096
_DICT_TAGS = {dict: "dict", OrderedDict: "ordered_dict", Counter: "counter", defaultdict: "default_dict"}
_LIVE = {"$": "live"}


def capture(
    entries: Mapping[str, Any], gradients: GradientWatch | None = None, per_rank: Collection[str] = ()
) -> dict[str, Captured]:
    """Return what is to be written of each entry. Its tensors are still the live ones, and the rest is a copy."""
    engines = live.engines_in(entries)  # first, since an optimizer does not lead to its engine
    if gradients is not None:  # only a session has a run to resume
        live.warn_of_absent_optimizers(engines, entries)
    names = live.ParameterNames(entries)
    entry_ids = {_object_id(value) for value in entries.values() if handler_for(value)}
    with raw.untracked():
        return {
            name: Encoder(name, names, entry_ids, gradients).run(value, name in per_rank)
            for name, value in entries.items()
        }


def trainable_node(tensor: Any, parameter: bool, requires_grad: bool, changed: bool) -> dict[str, Any]:
    """Return the tagged JSON of a `Trainable`, whose tensor has been encoded."""
    node = {"$": "trainable", "tensor": tensor, "parameter": parameter, "requires_grad": requires_grad}
    if changed:
        node["changed"] = True
    return node


def _object_id(value: object) -> int:
    """Return an id that a module shares with its wrappers."""
    if isinstance(value, nn.Module):
        return id(unwrap(value))
    return id(value)


def _address_if_simple(value: Any) -> int:
    """Return the address of a plain, dense and contiguous tensor that has values, and 0 for anything else."""
    if type(value) not in shards.PLAIN_CLASSES or value.layout is not torch.strided or value.is_meta:
        return 0
    if value.is_quantized or value.is_nested or not value.is_contiguous():
        return 0
    return value.data_ptr()


class Encoder:
    """Encodes one entry.

    Args:
        entry_ids: The ids of the objects that are entries. Where another entry refers to one, it is not stored again.
    """

    def __init__(self, entry: str, names: StateNames, entry_ids: set[int], gradients: GradientWatch | None) -> None:
        self.names = names
        self.gradients = gradients
        self._entry = entry
        self._entry_ids = entry_ids
        self._captured = Captured()
        self._stored: dict[Hashable, dict[str, Any]] = {}
        """The reference to each tensor that has been stored, so that tied tensors are stored once."""
        self._stored_shards: dict[Hashable, tuple[dict[str, Any], shards.FlatShard]] = {}
        """The same for flat shards. Each is held, since its identity is an id that could be reused."""
        self._first_at_address: dict[int, torch.Tensor] = {}
        self._ancestor_ids: list[int] = []
        self._code_is_rebuilt = False
        self._following: Following | None = None

    def run(self, value: Any, per_rank: bool) -> Captured:
        self._captured.per_rank = per_rank
        if isinstance(value, defaultdict) and value.default_factory not in DEFAULT_FACTORIES.values():
            value = dict(value)  # an entry is restored in place, so it keeps its factory
        self._captured.value = self._encode(value, self._entry)
        return self._captured

    def encode_part(
        self, value: Any, path: str, *, code_is_rebuilt: bool | None = None, following: Following | None = None
    ) -> Any:
        """Encode a value that a handler has taken out of its object.

        Args:
            code_is_rebuilt: Whether a function in the value is left out rather than refused. In a scheduler or a
                parameter group it is part of the set-up, which the script runs again. By default, as around the object.
            following: How to go into the plain objects in the value. Without it, they are refused.
        """
        outer = self._code_is_rebuilt, self._following
        self._following = following
        if code_is_rebuilt is not None:
            self._code_is_rebuilt = code_is_rebuilt
        encoded = self._encode(value, path)
        self._code_is_rebuilt, self._following = outer
        return encoded

    def _encode(self, value: Any, path: str) -> Any:
        value_type = type(value)
        if value is None or value_type is str or value_type is bool:
            return value
        if (value_type is int and abs(value) < 1 << 53) or (value_type is float and math.isfinite(value)):
            return value  # every reader of JSON keeps these exact
        if value_type is torch.Tensor:
            return self._tensor_outside_module(value, path)
        if value_type is bytes and len(value) > _LARGEST_INLINE_BYTES:
            data = raw.tensor_of(memoryview(bytearray(value)), torch.uint8)
            return {"$": "long_bytes", "data": self.encode_tensor(data, path)}
        if spelling := SPELLINGS.get(value_type):
            return {"$": spelling.tag, "text": spelling.write(value)}
        if isinstance(value, torch.Tensor):
            return self._tensor_outside_module(value, path)
        if self._following is not None and self._following.first_path(value) is not None:
            return self._second_reference(value, path, self._following)
        contains_itself = id(value) in self._ancestor_ids
        if contains_itself and handler_for(value):
            return _LIVE
        if contains_itself or len(self._ancestor_ids) >= _DEEPEST:
            self._refuse(path, f"it contains itself, or is nested over {_DEEPEST} deep", "Save a flatter form of it.")
        self._ancestor_ids.append(id(value))
        encoded = self._compound(value, path)
        self._ancestor_ids.pop()
        return encoded

    def _compound(self, value: Any, path: str) -> Any:
        """Encode a value that may have other values inside it."""
        value_type = type(value)
        following = self._following
        if following is not None:
            is_plain = following.enters(value) and not handler_for(value)
            if following.takes_all and not handler_for(value) and is_set_up(value):
                return {**_LIVE, "was": describe_set_up(value)}
            if is_plain or (following.takes_all and path != following.root):
                following.note(value, path)
            if is_plain:
                return self._plain_object(value, path, following)
        if value_type in _DICT_TAGS:
            return self._dict(value, path)
        if value_type in SEQUENCES:
            return self._sequence(value, path)
        if value_type is Flattened:
            parts = {name: self._encode(part, f"{path}.{name}") for name, part in value.parts.items()}
            return self._flattened(value, parts, path)
        if value_type is slice:
            return {"$": "slice", "items": self._encode([value.start, value.stop, value.step], path)}
        if value_type in (np.ndarray, np.memmap):
            return self._array("array", np.asarray(value), path)
        if isinstance(value, np.generic):
            return self._array("numpy_scalar", np.asarray(value), path)
        if isinstance(value, np.dtype) and not value.hasobject:
            return {"$": "numpy_dtype", "dtype": self._encode(np.lib.format.dtype_to_descr(value), path)}
        if handler := handler_for(value):
            return self._stateful(handler, value, path)
        if instance_kind := instances.data_kind(value):
            return self._instance(instance_kind, class_name(value_type), instances.contents(value), path)
        if self._code_is_rebuilt and isinstance(value, CODE):
            return _LIVE
        if value_type is PerRank:
            self._refuse(path, "per_rank() is for whole entries", "Make it an entry of its own.")
        self._refuse(
            path, f"it is of type {value_type.__name__}, which only pickling could store", self._advice(value, path)
        )

    def _advice(self, unstorable: object, path: str) -> str:
        if self._following is not None and self._following.takes_all:
            return f"If it holds no state, leave it out with skip=[{self._following.attribute_at(path)!r}]."
        if live.is_loader(unstorable):
            return live.ADVICE_FOR_A_LOADER
        return "Leave it out, or give it state_dict and load_state_dict, or list its data with torchkeep.attributes()."

    def _instance(self, kind: str, name: str, contents: Any, path: str) -> dict[str, Any]:
        if kind == instances.PLAIN:
            self._captured.requires.add("plain-objects")
        return {"$": "instance", "kind": kind, "class": name, "contents": self._encode(contents, path)}

    def _plain_object(self, value: object, path: str, following: Following) -> dict[str, Any]:
        code_is_rebuilt, self._code_is_rebuilt = self._code_is_rebuilt, False
        following.depth += 1
        encoded = self._instance(instances.PLAIN, class_name(type(value)), following.data_of(value, path), path)
        following.depth -= 1
        self._code_is_rebuilt = code_is_rebuilt
        return encoded

    def _second_reference(self, value: object, path: str, following: Following) -> dict[str, Any]:
        first_path = str(following.first_path(value))
        # A container is restored only after its items, so none of them can be given it.
        is_open_container = id(value) in self._ancestor_ids and not following.enters(value)
        if not following.has_live_objects or (is_open_container and first_path != following.root):
            self._refuse(path, f"it is the same object as {first_path}", "Save a flatter form of it.")
        return self._reference(following.relative(path), following.relative(first_path))

    def _reference(self, place: str, target: str) -> dict[str, Any]:
        self._captured.requires.add("plain-objects")
        return {"$": "reference", "place": place, "target": target}

    def _stateful(self, handler: Handler, value: Any, path: str) -> Any:
        # An EMA that holds the model, or a scheduler that holds its optimizer, refers to another entry.
        if path != self._entry and _object_id(value) in self._entry_ids:
            if self._following is not None and self._following.takes_all:
                return {**_LIVE, "was": describe_set_up(value)}
            return _LIVE
        return handler.capture(value, path, self)

    def _sequence(self, value: Any, path: str) -> Any:
        encode_item = self._encode
        if isinstance(value, set | frozenset):
            encode_item = self._key
        items = [encode_item(item, f"{path}[{index}]") for index, item in enumerate(value)]
        if type(value) is list:
            return items
        encoded: dict[str, Any] = {"$": type(value).__name__, "items": items}
        if type(value) is deque:
            encoded["maxlen"] = value.maxlen
        return encoded

    def _dict(self, value: dict[Any, Any], path: str) -> Any:
        if type(value) is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self._encode(item, f"{path}.{key}") for key, item in value.items()}
        items = [[self._key(key, path), self._encode(item, child(path, key))] for key, item in value.items()]
        encoded = {"$": _DICT_TAGS[type(value)], "items": items}
        if isinstance(value, defaultdict) and value.default_factory is not None:
            if value.default_factory not in DEFAULT_FACTORIES.values():
                if self._following is not None and self._following.takes_all:
                    return encoded  # it takes the factory of the live one
                self._refuse(
                    path,
                    f"it is a defaultdict whose factory is not one of {', '.join(DEFAULT_FACTORIES)}",
                    "Make it an entry of its own, where it keeps its factory, or use a plain dict.",
                )
            encoded["factory"] = value.default_factory.__name__
        return encoded

    def _key(self, value: Any, path: str) -> Any:
        """Encode a key of a dict, or a member of a set."""
        parts = (value,)
        if type(value) is tuple:
            parts = value
        if any(isinstance(part, torch.Tensor) or handler_for(part) for part in parts):
            self._refuse(
                path,
                "it is keyed by tensors or objects, which a file cannot refer to",
                "Key it by their names instead.",
            )
        return self.encode_part(value, path)

    def _tensor_outside_module(self, tensor: torch.Tensor, path: str) -> Any:
        """Encode a tensor together with whether it is trained, which no module is there to remember."""
        is_parameter = type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter)  # the first is quicker
        is_trained = tensor.requires_grad and tensor.is_leaf
        encoded = self.encode_tensor(tensor, path, weight=is_parameter)
        changed = self.gradients is not None and tensor.is_leaf and self.gradients.baseline.flag_has_changed(tensor)
        if is_parameter or is_trained or changed:
            return trainable_node(encoded, is_parameter, is_trained, changed)
        return encoded

    def encode_state(self, state: Mapping[str, Any], path: str, weights: Container[str]) -> dict[str, Any]:
        """Encode a module's state. `weights` has the names of its parameters."""
        encoded: dict[str, Any] = {}
        for name, item in state.items():
            if isinstance(item, torch.Tensor):
                encoded[name] = self.encode_tensor(item, f"{path}.{name}", name in weights)
            else:
                encoded[name] = self.encode_part(item, f"{path}.{name}")
        return encoded

    def encode_tensor(self, tensor: torch.Tensor, path: str, weight: bool = False) -> Any:
        """Store a tensor's values, and return the reference to them. A `weight` is a parameter of a model."""
        # A state may have tens of thousands of tensors, and nearly all of them need none of the care that follows.
        address = _address_if_simple(tensor)
        if address and address not in self._first_at_address:
            self._first_at_address[address] = tensor
            self._stored[address] = self._add(tensor, path, weight)
            return self._stored[address]
        if type(tensor) not in shards.PLAIN_CLASSES:
            if nn.parameter.is_lazy(tensor):
                return _LIVE
            if type(tensor) is shards.FlatShard:
                return self._flat_shard(tensor, path, weight)
            if shards.is_sharded(tensor):
                return self._shard(tensor, path, weight)
            if subclasses.can_flatten(tensor):
                return self._subclass(tensor, path, weight)
            if not raw.is_ordinary(tensor):
                self._refuse(
                    path,
                    f"it is a {type(tensor).__name__}, a tensor subclass that cannot be stored",
                    "Convert it to a plain tensor, or leave it out.",
                )
            tensor = tensor.detach().as_subclass(torch.Tensor)
        if tensor.is_meta:
            self._refuse(path, "it is on the meta device, and has no values", "Initialise or load it first.")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return self._special_tensor(tensor, path)
        if is_placeholder(tensor):
            self._refuse(path, "DeepSpeed ZeRO-3 keeps its values elsewhere", "Put the engine itself in the state.")
        key = self._tie_key(tensor)
        reference = self._stored.get(key)
        if reference is None:
            reference = self._stored[key] = self._store(tensor, path, weight)
        return reference

    def _tie_key(self, tensor: torch.Tensor) -> Hashable:
        """Return a key that is equal for tied tensors."""
        # Most tensors are alone at their address, and that is far quicker to find out than their identity.
        address = tensor.data_ptr()
        if address:
            first = self._first_at_address.setdefault(address, tensor)
            if first is tensor or raw.identity(first) == raw.identity(tensor):
                return address
        return raw.identity(tensor)

    def _special_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        """Encode a sparse or quantised tensor as the dense tensors that it is made of."""
        taken_apart = None
        if not tensor.is_nested:
            taken_apart = special.take_apart(tensor)
        if taken_apart is None:
            self._refuse(path, "it is nested, or has a layout that cannot be stored", "Convert it to a dense tensor.")
        kind, parts = taken_apart
        return {"$": "special_tensor", "kind": kind, "parts": self._encode(parts, path)}

    def _shard(self, tensor: Any, path: str, weight: bool) -> Any:
        part = shards.local(tensor)
        if any(placement.is_partial() for placement in tensor.placements):
            self._refuse(path, "it is a DTensor that awaits a reduction", "Save after the optimizer's step.")
        if self._captured.per_rank:
            self._refuse(path, "it is sharded, and so is one tensor for all ranks", "Leave per_rank() out.")
        if subclasses.can_flatten(part):
            return self._sharded_subclass(tensor, path, weight)
        if part.is_meta or shards.box_of(tensor).shape != part.shape or not raw.is_ordinary(part):
            self._refuse(path, "its shard has no plain values here", "Initialise it, and use a plain dtype.")
        return self._store_shard(part, raw.identity(tensor), tensor.shape, shards.box_of(tensor).offset, path, weight)

    def _flat_shard(self, tensor: shards.FlatShard, path: str, weight: bool) -> Any:
        """Store each box of the range as a piece of one tensor. A rank that has none still refers to that tensor."""
        if self._captured.per_rank:
            self._refuse(path, "it is sharded, and so is one tensor for all ranks", "Leave per_rank() out.")
        key, whole = raw.identity(tensor), tuple(tensor.shape)
        if key in self._stored_shards:
            return self._stored_shards[key][0]
        if not tensor.numel():
            reference = self._store(tensor.part.view(whole), path, weight)
        else:
            reference = self._reference_to(self._tensor_name(path), tensor.part)
            name, start = reference["name"], tensor.start
            for box, piece in shards.boxes_of(tensor):
                piece_name = f"{name}[{start}:{start + piece.numel()}]"
                start += piece.numel()
                self._captured.tensors[piece_name] = piece
                self._captured.specs.append(Spec(piece_name, piece.dtype, box.shape, weight))
                self._captured.shards[piece_name] = whole, box.offset
                self._captured.pieces[piece_name] = name
        if tensor.ranks is not None:
            self._captured.holders = max(self._captured.holders, tensor.ranks.size())
        self._stored_shards[key] = reference, tensor
        return reference

    def _store_shard(self, part: Any, key: Hashable, whole: Shape, offset: Shape, path: str, weight: bool) -> Any:
        if key not in self._stored:
            self._stored[key] = reference = self._store(part, path, weight)
            reference.pop("order", None)  # that of a shard is not that of the whole
            self._captured.shards[reference["name"]] = tuple(whole), offset
        return self._stored[key]

    def _subclass(self, tensor: torch.Tensor, path: str, weight: bool) -> dict[str, Any]:
        node = take_apart(tensor)
        parts = {name: self.encode_tensor(part, f"{path}.{name}", weight) for name, part in node.parts.items()}
        return self._flattened(node, parts, path)

    def _sharded_subclass(self, tensor: Any, path: str, weight: bool) -> dict[str, Any]:
        """Store the parts of even shards as shards of larger parts, so that other ranks can cut them anew."""
        node = take_apart(tensor)
        if not subclasses.is_evenly_split_by_rows(tensor) or not all(map(raw.can_fill, node.parts.values())):
            return self._subclass(tensor, path, weight)
        box = shards.box_of(tensor)
        count, position = tensor.shape[0] // box.shape[0], box.offset[0] // box.shape[0]
        parts = {}
        for name, part in node.parts.items():
            if subclasses.grows_with_rows(name, part.shape):
                rows, *rest = part.shape
                whole, offset = (rows * count, *rest), (rows * position, *(0 for _ in rest))
                parts[name] = self._store_shard(part, raw.identity(part), whole, offset, f"{path}.{name}", weight)
            else:
                parts[name] = self.encode_tensor(part, f"{path}.{name}", weight)
        context = subclasses.with_shape(node.context, box.shape, node.shape)
        return self._flattened(replace(node, context=context, shard=None), parts, path)

    def _flattened(self, node: Flattened, parts: dict[str, Any], path: str) -> dict[str, Any]:
        """Return the tagged JSON of a tensor subclass, whose `parts` have been encoded."""
        self._captured.requires.add("tensor-subclasses")
        following = Following(path, has_live_objects=False)
        encoded = {
            "$": "tensor_subclass",
            "class": node.class_name,
            "dtype": dtypes.NAMES[node.dtype],
            "shape": list(node.shape),
            "stride": list(node.stride),
            "tensors": parts,
            "context": self.encode_part(node.context, path, code_is_rebuilt=False, following=following),
        }
        if node.shard is not None:
            encoded["shard"] = [list(node.shard.offset), list(node.shard.shape)]
        return encoded

    @cached_property
    def _main_device(self) -> torch.device:
        return devices.main_device()

    def _tensor_name(self, path: str) -> str:
        """Return a tensor's name in its file: its path within the entry, made unique."""
        tensors = self._captured.tensors
        name = path[len(self._entry) :].removeprefix(".") or self._entry
        if name in tensors or name == "__metadata__":
            name = f"{name}#{len(tensors)}"
        return name

    def _reference_to(self, name: str, tensor: torch.Tensor) -> dict[str, Any]:
        reference: dict[str, Any] = {"$": "tensor", "name": name}
        if not tensor.is_cpu:
            reference["device"] = devices.name_to_store(tensor.device, self._main_device)
            self._captured.devices.add(tensor.device)
        return reference

    def _store(self, tensor: torch.Tensor, path: str, weight: bool) -> dict[str, Any]:
        reference = self._add(tensor, path, weight)
        if not tensor.is_contiguous():
            # Kernels may add up in another order for another layout, so the layout is part of being exact.
            order = sorted(range(tensor.dim()), key=lambda dimension: -tensor.stride()[dimension])
            if order != sorted(order) and not raw.overlaps_itself(tensor):
                reference["order"] = order
        if not tensor.data_ptr() and tensor.numel():
            self._refuse(path, "its memory has been freed", "Save while the tensor holds its values.")
        return reference

    def _add(self, tensor: torch.Tensor, path: str, weight: bool) -> dict[str, Any]:
        name = self._tensor_name(path)
        self._captured.tensors[name] = tensor
        self._captured.specs.append(Spec(name, tensor.dtype, tuple(tensor.shape), weight))
        return self._reference_to(name, tensor)

    def _array(self, tag: str, array: np.ndarray[Any, Any], path: str) -> Any:
        encoded: dict[str, Any] = {"$": tag, "shape": list(array.shape)}
        if array.dtype == object:
            return {**encoded, "items": self.encode_part(list(array.flat), path)}
        if array.dtype.hasobject:
            self._refuse(path, f"its dtype {array.dtype} holds objects", "Convert it to a list.")
        encoded["dtype"] = self._encode(np.lib.format.dtype_to_descr(array.dtype), path)
        if array.nbytes <= _LARGEST_INLINE_ARRAY:
            return {**encoded, "bytes": SPELLINGS[bytes].write(array.tobytes())}
        memory = np.require(array, requirements=["C", "A", "W"]).reshape(-1).view(np.uint8).data
        if array.dtype.isnative and array.dtype.name in dtypes.BY_NAME:
            tensor = raw.tensor_of(memory, dtypes.BY_NAME[array.dtype.name]).view(array.shape)
        else:  # torch has no such dtype
            tensor = raw.tensor_of(memory, torch.uint8)
        return {**encoded, "data": self.encode_tensor(tensor, path)}

    def _refuse(self, path: str, fact: str, advice: str) -> NoReturn:
        raise UnsupportedError(f"Cannot save {path}: {fact}. {advice}")
