"""Takes sparse and quantised tensors apart into a few dense ones, and puts them together again."""

from typing import Any

import torch

from torchkeep import torch_private

_COMPRESSED_PARTS = {
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


def take_apart(tensor: torch.Tensor) -> tuple[str, list[Any]] | None:
    """Return the kind and the parts that `put_together` takes, or `None` for a kind that cannot be stored."""
    layout = str(tensor.layout).removeprefix("torch.")
    if layout == "sparse_coo":
        parts = torch_private.coo_indices_and_values(tensor.detach())
        return layout, [list(tensor.shape), tensor.is_coalesced(), *parts]
    if layout in _COMPRESSED_PARTS:
        parts = [getattr(tensor.detach(), part)() for part in _COMPRESSED_PARTS[layout]]
        return layout, [list(tensor.shape), False, *parts]  # only COO can be coalesced
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        return None
    if tensor.qscheme() == torch.per_tensor_affine:
        return "per_tensor", [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return "per_channel", [tensor.int_repr(), scales, zeros, tensor.q_per_channel_axis()]


def put_together(kind: str, *parts: Any) -> torch.Tensor:
    if kind == "per_tensor":
        return torch_private.per_tensor_quantised(*parts)
    if kind == "per_channel":
        return torch_private.per_channel_quantised(*parts)
    shape, coalesced, *tensors = parts
    # Unchecked indices from a file could point anywhere in memory.
    options = {"size": shape, "device": tensors[0].device, "check_invariants": True}
    if kind == "sparse_coo":
        return torch.sparse_coo_tensor(*tensors, is_coalesced=coalesced, **options)
    if kind not in _COMPRESSED_PARTS:
        raise ValueError(f"unknown layout {kind!r}")
    return torch.sparse_compressed_tensor(*tensors, layout=getattr(torch, kind), **options)
