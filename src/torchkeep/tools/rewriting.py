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
from torchkeep.state.capture import Encoder
from torchkeep.storage.store import Store
from torchkeep.tensors.layout import Spec
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.computed import load_next, settled
from torchkeep.tree import Array, Assembled, Captured, Instance, Live, Saved, Trainable


def rewrite(entries: Mapping[str, Any], store: Store, folder: str, manifest: Manifest, advance: Advance) -> Manifest:
    """Write all but the manifest, and return the one to commit."""
    captured = {name: _TreeEncoder(name, advance).capture(tree) for name, tree in entries.items()}
    return RankContents(captured, {}, Communicator(())).write(store, folder, manifest)


class _OnDemand(dict[str, Any]):
    """Its values are the tensors that are in memory already. The others are read when asked for, and not kept."""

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
    """Knows the nodes of a saved tree, as well as plain values."""

    def __init__(self, entry: str, advance: Advance) -> None:
        super().__init__(entry, live.ParameterNames({}), set(), None)
        self._captured.tensors = self._tensors = _OnDemand(advance)
        self._in_weights = False

    def capture(self, tree: Any) -> Captured:
        return self.run(tree, per_rank=False)

    def _encode(self, value: Any, path: str) -> Any:
        match value:
            case LazyTensor():
                return self._lazy(value, path)
            case Saved(kind, name, state, details):
                outer, self._in_weights = self._in_weights, kind == "module"
                encoded = self._encode(state, path)
                self._in_weights = outer
                return {"$": kind, "class": name, "state": encoded, "details": self._encode(details, path)}
            case Instance(kind, name, contents):
                return {"$": "instance", "kind": kind, "class": name, "contents": self._encode(contents, path)}
            case Trainable(tensor, parameter, trains):
                encoded = self._encode(tensor, path)
                return {"$": "trainable", "tensor": encoded, "parameter": parameter, "requires_grad": trains}
            case Array(dtype, shape, data):
                described = self._encode(np.lib.format.dtype_to_descr(dtype), path)
                return {"$": "array", "shape": list(shape), "dtype": described, "data": self._lazy(data, path)}
            case Assembled():
                return self._encode(settled(value, path), path)
            case Record() if value.args:
                return self._encode({"class": value.class_name, "args": value.args, "fields": value.fields}, path)
            case Record():
                name = ":".join(value.class_name.rsplit(".", 1))
                return self._encode(Instance("dataclass", name, dict(value.fields)), path)
            case Live():
                return {"$": "live"}
        return super()._encode(value, path)

    def _lazy(self, tensor: LazyTensor, path: str) -> dict[str, Any]:
        if tensor not in self._stored:
            name = path[len(self._entry) :].removeprefix(".") or self._entry
            if name in self._tensors or name == "__metadata__":
                name = f"{name}#{len(self._tensors)}"
            self._stored[tensor] = reference = {"$": "tensor", "name": name}
            if tensor.device != "cpu":
                reference["device"] = tensor.device
            if tensor.order:
                self._stored[tensor]["order"] = list(tensor.order)
            self._tensors.lazy[name] = tensor
            self._captured.specs.append(Spec(name, tensor.dtype, tuple(tensor.shape), self._in_weights))
        return self._stored[tensor]
