"""The part of a `DTensor` that this rank holds. A plain tensor is its own whole part."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from torchkeep.errors import UnsupportedError
from torchkeep.tensors.boxes import Box

_boxes: dict[object, Box] = {}


def is_sharded(tensor: object) -> bool:
    # If the module has not been imported, which is slow, there can be no DTensor.
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def may_exist() -> bool:
    return "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()


def local(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor if type(tensor) is not torch.Tensor and is_sharded(tensor) else tensor


def box_of(tensor: Any) -> Box:
    if local(tensor) is tensor:
        return Box.whole(tensor.shape)
    if tensor._spec not in _boxes:
        # The protocol by which torch.distributed.checkpoint's planners find a tensor's shards.
        (chunk,) = tensor.__create_chunk_list__()
        _boxes[tensor._spec] = Box(tuple(chunk.offsets), tuple(chunk.sizes))
    return _boxes[tensor._spec]


def cut_like(whole: torch.Tensor, sharded: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        part = torch.empty_like(sharded)
        local(part).copy_(box_of(sharded).of(whole))
    return part


def ranks_holding(tensors: Iterable[Any]) -> list[int]:
    meshes = {tensor.device_mesh for tensor in tensors if is_sharded(tensor)}
    return sorted({rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()})


def settle(model: nn.Module) -> None:
    for module in model.modules() if "torch.distributed.fsdp" in sys.modules else ():
        settle_one(module)


def settle_one(module: Any) -> None:
    """After a forward pass alone, FSDP2 has left gathered copies in the place of the optimizer's parameters."""
    fsdp = sys.modules["torch.distributed.fsdp"]
    if isinstance(module, fsdp.FSDPModule):
        module.reshard()
    elif isinstance(module, fsdp.FullyShardedDataParallel):
        raise UnsupportedError(
            "The model is wrapped in FullyShardedDataParallel (FSDP1), which torchkeep does not support. Use "
            "torch.distributed.fsdp.fully_shard (FSDP2); resume(initial=...) takes the checkpoints that you have."
        )
