"""Tensors that a pickle gives only as records, since their values cannot be had: a shard, or an unknown class."""

import torch

from torchkeep.record import Record
from torchkeep.state.libraries import is_imported

_TENSOR_CLASSES = (".ShardedTensor", ".Params4bit", ".Int8Params", "torch.ScriptObject")
"""The classes that hold a weight, other than the wrappers, which are told by their arguments."""


def is_unread_tensor(node: object) -> bool:
    """Tell whether a node is the record of a tensor whose values cannot be had from it."""
    if not isinstance(node, Record):
        return False
    is_wrapper = len(node.args) > 2 and isinstance(node.args[0], Record) and isinstance(node.args[1], torch.dtype)
    return is_wrapper or (bool(node.fields) and node.class_name.endswith(_TENSOR_CLASSES))


def why_no_tensor(saved: Record) -> str:
    """Say why a record cannot be taken for a tensor, and what to do about it."""
    library, name = saved.class_name.partition(".")[0], saved.class_name.rpartition(".")[2]
    if name in ("DTensor", "ShardedTensor"):
        return f"the file has only one rank's part of a {name}; take a checkpoint with the whole tensors"
    if library == "bitsandbytes":
        return f"the file has a pickled {name}; save the model's state_dict instead"
    if library != "torch" and not is_imported(library):
        return f"the file has a {name}, which can be read only in a script that has imported {library}"
    return f"the file has a {name} that cannot be read as a tensor; save plain weights instead"
