"""Writing a saved tree as a torchkeep checkpoint, reading each tensor only when its turn comes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchkeep.checkpoint.writing import RankContents
from torchkeep.distributed.communicator import Communicator
from torchkeep.manifest.manifest import Manifest
from torchkeep.progress import Advance
from torchkeep.record import Record
from torchkeep.state import live
from torchkeep.state.capture import Encoder, trainable_node
from torchkeep.storage.store import Store
from torchkeep.tensors.data_file import Spec
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.computed import as_writable, load_next
from torchkeep.tree import Array, Assembled, FlattenedRecord, Instance, Live, Reference, Saved, Trainable


def rewrite(entries: Mapping[str, Any], store: Store, folder: str, manifest: Manifest, advance: Advance) -> Manifest:
    """Write the entries' data files and indexes, and return the manifest to commit."""
    captured = {name: _TreeEncoder(name, advance).run(tree, per_rank=False) for name, tree in entries.items()}
    return RankContents(captured, {}, Communicator(())).write(store, folder, manifest)


class _OnDemand(dict[str, Any]):
    """An entry's tensors by name, of which the lazy ones are read when they are asked for and are not kept.

    The dict's own items are only those that are in memory already.
    """

    def __init__(self, advance: Advance) -> None:
        self.lazy: dict[str, LazyTensor] = {}
        self._advance = advance

    def __contains__(self, name: object) -> bool:
        return name in self.lazy or super().__contains__(name)

    def __len__(self) -> int:
        return len(self.lazy) + super().__len__()

    def __missing__(self, name: str) -> torch.Tensor:
        tensor = load_next(self.lazy[name])
        self._advance(tensor.nbytes)
        return tensor


class _TreeEncoder(Encoder):
    """Encodes the nodes of a saved tree as the live objects that they stand for would have been encoded."""

    def __init__(self, entry: str, advance: Advance) -> None:
        super().__init__(entry, live.ParameterNames({}), set(), None)
        self._tensors = _OnDemand(advance)
        self._captured.tensors = self._tensors
        self._in_module = False

    def _encode(self, value: Any, path: str) -> Any:
        match value:
            case LazyTensor():
                return self._lazy_tensor(value, path)
            case Saved():
                return self._saved(value, path)
            case Instance(kind, class_name, contents):
                return self._instance(kind, class_name, contents, path)
            case Reference(place, target):
                return self._reference(place, target)
            case FlattenedRecord():
                return self._encode(value.node, path)
            case Trainable(tensor, parameter, requires_grad, changed):
                return trainable_node(self._encode(tensor, path), parameter, requires_grad, changed)
            case Array(dtype, shape, data):
                described = self._encode(np.lib.format.dtype_to_descr(dtype), path)
                return {"$": "array", "shape": list(shape), "dtype": described, "data": self._lazy_tensor(data, path)}
            case Assembled():
                return self._encode(as_writable(value, path), path)
            case Record():
                return self._encode(_storable(value), path)
            case Live(description) if description:
                return {"$": "live", "was": description}
            case Live():
                return {"$": "live"}
        return super()._encode(value, path)

    def _saved(self, saved: Saved, path: str) -> dict[str, Any]:
        was_in_module = self._in_module
        self._in_module = saved.kind == "module"
        state = self._encode(saved.state, path)
        self._in_module = was_in_module
        details = self._encode(saved.details, path)
        return {"$": saved.kind, "class": saved.class_name, "state": state, "details": details}

    def _lazy_tensor(self, tensor: LazyTensor, path: str) -> dict[str, Any]:
        """Store a tensor without reading it, and return the reference to it. A tied tensor is stored once."""
        if tensor in self._stored:
            return self._stored[tensor]
        name = self._tensor_name(path)
        reference: dict[str, Any] = {"$": "tensor", "name": name}
        if tensor.device != "cpu":
            reference["device"] = tensor.device
        if tensor.order:
            reference["order"] = list(tensor.order)
        self._stored[tensor] = reference
        self._tensors.lazy[name] = tensor
        self._captured.specs.append(Spec(name, tensor.dtype, tuple(tensor.shape), self._in_module))
        return reference


def _storable(record: Record) -> Any:
    """Return a pickled object as an instance of its class, or as a plain dict if it also has arguments."""
    if record.args:
        return {"class": record.class_name, "args": record.args, "fields": record.fields}
    class_name = ":".join(record.class_name.rsplit(".", 1))
    return Instance("dataclass", class_name, dict(record.fields))
