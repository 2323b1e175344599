"""Finds the part of a `DTensor` that this rank holds. For a plain tensor, that part is the whole tensor."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from torchkeep import torch_private
from torchkeep.errors import UnsupportedError
from torchkeep.tensors.boxes import Box

PLAIN_CLASSES = frozenset({torch.Tensor, nn.Parameter})
"""Nearly every tensor is of one of these. Testing for them first spares the slower questions about subclasses."""

# Working out a shard's box is slow, so it is done once for each way of sharding.
_boxes: dict[object, Box] = {}


def is_sharded(tensor: object) -> bool:
    # If the module has not been imported, which is slow, there can be no DTensor.
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def dtensor_class() -> Any:
    """Return the class of sharded tensors, for a caller that has one in hand."""
    return sys.modules["torch.distributed.tensor"].DTensor


def may_exist() -> bool:
    """Return False if this process cannot have a sharded tensor, so that there is no need to look for one."""
    return "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()


def local(tensor: Any) -> torch.Tensor:
    """Return the part of the tensor that this rank holds, as a plain tensor."""
    if type(tensor) not in PLAIN_CLASSES and is_sharded(tensor):
        return torch_private.local_shard(tensor)
    return tensor


def box_of(tensor: Any) -> Box:
    """Return where this rank's part lies in the whole tensor."""
    if local(tensor) is tensor:
        return Box.whole(tensor.shape)
    sharding = torch_private.sharding_of(tensor)
    if sharding not in _boxes:
        offset, shape = torch_private.shard_offset_and_shape(tensor)
        _boxes[sharding] = Box(offset, shape)
    return _boxes[sharding]


def cut_like(whole: torch.Tensor, sharded: torch.Tensor) -> torch.Tensor:
    """Return a copy of `whole` that is sharded as `sharded` is."""
    with torch.no_grad():
        part = torch.empty_like(sharded)
        local(part).copy_(box_of(sharded).of(whole))
    return part


def ranks_holding(tensors: Iterable[Any]) -> list[int]:
    """Return the ranks that hold a shard of any of these tensors."""
    meshes = {tensor.device_mesh for tensor in tensors if is_sharded(tensor)}
    return sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})


def reshard(model: nn.Module) -> None:
    """Put the shards back in every module of the model; see `reshard_module`."""
    if "torch.distributed.fsdp" not in sys.modules:
        return
    for module in model.modules():
        reshard_module(module)


def reshard_module(module: Any) -> None:
    """Put the shards back in a module that uses FSDP2, and refuse one that uses FSDP1.

    After a forward pass with no backward pass, FSDP2 has left gathered copies in place of the optimizer's parameters.
    """
    fsdp = sys.modules["torch.distributed.fsdp"]
    if isinstance(module, fsdp.FSDPModule):
        module.reshard()
    elif isinstance(module, fsdp.FullyShardedDataParallel):
        raise UnsupportedError(
            "The model is wrapped in FullyShardedDataParallel (FSDP1), which torchkeep does not support. Use "
            "torch.distributed.fsdp.fully_shard (FSDP2); resume(initial=...) takes the checkpoints that you have."
        )
