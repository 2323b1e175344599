"""Tensor subclasses in a pickle, such as torchao's quantised weights, which are first read as records.

A pickle has such a tensor's attributes, and only its class knows which of them are its parts and what its context is.
So a record becomes a `Flattened`, as in torchkeep's own checkpoints, only if that class is already imported.
"""

from typing import Any

import torch

from torchkeep import torch_private
from torchkeep.record import Record
from torchkeep.state import records
from torchkeep.state.restore import plain_values
from torchkeep.state.stored_names import class_name
from torchkeep.tensors import subclasses
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import DICTS, SEQUENCES, Flattened, Instance, children, same_kind

WRAPPER_BUILDER = "torch._utils._rebuild_wrapper_subclass"
"""A pickle that has such a tensor names this function."""


def with_subclasses(tree: Any, label: str) -> Any:
    """Replace the records of the tensor subclasses that can be taken apart. The tree's dicts are changed in place."""
    replaced: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if type(node) in SEQUENCES:
            return same_kind(node, map(visit, node))
        if type(node) not in (*DICTS, Record):
            return node
        if id(node) not in replaced:  # a tied tensor stays one
            inside: Any = children(node)
            for key, item in inside.items():
                inside[key] = visit(item)
            replaced[id(node)] = node, _flattened(node, label) or node
        return replaced[id(node)][1]

    return visit(tree)


def _flattened(record: Any, label: str) -> Flattened | None:
    tensor_class = records.imported_class(record) if isinstance(record, Record) else None
    if tensor_class is None or not subclasses.is_flattenable_class(tensor_class):
        return None
    tensors = {name: item for name, item in record.fields.items() if isinstance(item, LazyTensor | Flattened)}
    try:
        _, dtype, shape, stride, *_ = record.args
        # The class is asked with a shell that has the attributes and no data.
        shell = torch_private.wrapper_tensor(tensor_class, shape, stride, dtype)
        others = {name: item for name, item in record.fields.items() if name not in tensors}
        vars(shell).update(plain_values(_as_instances(others), label))
        for name, part in tensors.items():
            vars(shell)[name] = torch.empty(part.shape, dtype=part.dtype, device="meta")
        parts, context = subclasses.flatten(shell)
    except Exception:  # the file may be from a version of the class with other attributes
        return None
    if parts.keys() != tensors.keys():
        return None
    return Flattened(class_name(tensor_class), dtype, tuple(shape), tuple(stride), tensors, context)


def _as_instances(node: Any) -> Any:
    if type(node) in DICTS:
        return same_kind(node, [(key, _as_instances(item)) for key, item in node.items()])
    if type(node) in SEQUENCES:
        return same_kind(node, map(_as_instances, node))
    if not isinstance(node, Record):
        return node
    instance = records.as_instance(node)
    if instance is None:
        raise ValueError(f"a {node.class_name} cannot be made again")
    return Instance(instance.kind, instance.class_name, _as_instances(instance.contents))
