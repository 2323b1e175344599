"""Finds the part of a sharded tensor that this rank holds. For a plain tensor, that part is the whole tensor.

A `DTensor`'s part is one box. A `FlatShard`'s is a range of the flattened tensor, which makes a few boxes.
"""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from torchkeep import torch_private
from torchkeep.errors import UnsupportedError
from torchkeep.tensors.boxes import Box, Shape, split

PLAIN_CLASSES = frozenset({torch.Tensor, nn.Parameter})
"""Nearly every tensor is of one of these. Testing for them first spares the slower questions about subclasses."""

# Working out a shard's box is slow, so it is done once for each way of sharding.
_boxes: dict[object, Box] = {}


class FlatShard(torch.Tensor):
    """Stands for a tensor of which this rank holds consecutive elements, as with ZeRO. Nothing can be computed with it.

    Args:
        part: Those elements, in row-major order. There may be none.
        start: How many elements come before them.
        ranks: The process group that holds all the elements, or `None` if this rank does.
        owner: What two shards have in common if they are tied. Their memory cannot tell, as they may have none.
    """

    part: torch.Tensor
    start: int
    ranks: Any
    owner: object

    def __new__(cls, part: torch.Tensor, start: int, shape: Shape, ranks: Any, owner: object = None) -> "FlatShard":
        shard = torch_private.wrapper_tensor(cls, shape, None, part.dtype, part.device)
        shard.part, shard.start, shard.ranks = part, start, ranks
        shard.owner = object() if owner is None else owner
        return shard

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatShard(elements {self.start} to {self.start + len(self.part)} of {tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UnsupportedError("These weights are spread over the ranks by DeepSpeed. Save them, and load from there.")


def is_sharded(tensor: object) -> bool:
    if type(tensor) is FlatShard:
        return True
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
    if type(tensor) in PLAIN_CLASSES or not is_sharded(tensor):
        return tensor
    if type(tensor) is FlatShard:
        return tensor.part
    return torch_private.local_shard(tensor)


def boxes_of(tensor: Any) -> list[tuple[Box, torch.Tensor]]:
    """Return each box of the whole tensor that this rank holds, with its values."""
    if type(tensor) is FlatShard:
        return split(tensor.part, tuple(tensor.shape), tensor.start)
    return [(box_of(tensor), local(tensor))]


def gathered(tensor: Any) -> torch.Tensor:
    """Return the whole tensor. If it is sharded, all its ranks call this together."""
    if not is_sharded(tensor):
        return tensor
    if type(tensor) is not FlatShard:
        # An offloaded shard is on the CPU, where NCCL cannot gather it.
        return tensor.to(tensor.device_mesh.device_type).full_tensor()
    device = tensor.device
    if tensor.ranks is not None and "gloo" not in dist.get_backend(tensor.ranks):
        device = torch.accelerator.current_accelerator() or device
    whole = torch.zeros(tensor.numel(), dtype=tensor.dtype, device=device)
    whole[tensor.start : tensor.start + len(tensor.part)] = tensor.part
    if tensor.ranks is not None:
        dist.all_reduce(whole.view(torch.uint8), group=tensor.ranks)  # as bytes, since -0.0 + 0.0 is 0.0
    return whole.view(tensor.shape)


def box_of(tensor: Any) -> Box:
    """Return where this rank's part lies in the whole tensor, which must be no `FlatShard`."""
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
    sharded = list(filter(is_sharded, tensors))
    meshes = {tensor.device_mesh for tensor in sharded if type(tensor) is not FlatShard}
    groups = {tensor.ranks for tensor in sharded if type(tensor) is FlatShard} - {None}
    ranks = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    return sorted(ranks.union(*map(dist.get_process_group_ranks, groups)))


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
