"""Holds every use of torch's private parts that handling tensors needs. Tested with torch 2.6 to 2.14."""

from collections.abc import Hashable
from typing import Any

import torch


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor], *, non_blocking: bool = False) -> None:
    """Copy each source into its target in one call, which is far cheaper than a call for each."""
    torch._foreach_copy_(targets, sources, non_blocking=non_blocking)


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that identifies the tensor's storage, even an empty one, which has no address."""
    return tensor.untyped_storage()._cdata


def local_shard(dtensor: Any) -> torch.Tensor:
    """Return this rank's shard itself. The public `to_local()` goes through autograd."""
    return dtensor._local_tensor


def sharding_of(dtensor: Any) -> Hashable:
    """Return a value that is equal for `DTensor`s of the same mesh, placements and shape."""
    return dtensor._spec


def shard_offset_and_shape(dtensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return where this rank's shard lies in the whole tensor, as torch.distributed.checkpoint finds it."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def coo_indices_and_values(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the two parts of a sparse COO tensor. The public methods refuse one that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def per_tensor_quantised(*parts: Any) -> torch.Tensor:
    """Build a quantised tensor from its integers, scale and zero point."""
    return torch._make_per_tensor_quantized_tensor(*parts)


def per_channel_quantised(*parts: Any) -> torch.Tensor:
    """Build a quantised tensor from its integers, scales, zero points and axis."""
    return torch._make_per_channel_quantized_tensor(*parts)
