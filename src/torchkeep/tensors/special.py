"""Sparse and quantised tensors as a few dense ones, and back."""

from typing import Any

import torch

_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_bsr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
    "sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


def take_apart(tensor: torch.Tensor) -> tuple[str, list[Any]] | None:
    """The kind and the arguments for `put_together`; `None` for a kind that cannot be stored."""
    layout = str(tensor.layout).removeprefix("torch.")
    if layout in _PARTS:
        parts = [getattr(tensor.detach(), part)() for part in _PARTS[layout]]
        return layout, [list(tensor.shape), tensor.is_sparse and tensor.is_coalesced(), *parts]
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        return None
    if tensor.qscheme() == torch.per_tensor_affine:
        return "per_tensor", [tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return "per_channel", [tensor.int_repr(), scales, zeros, tensor.q_per_channel_axis()]


def put_together(kind: str, *parts: Any) -> torch.Tensor:
    if kind == "per_tensor":
        return torch._make_per_tensor_quantized_tensor(*parts)
    if kind == "per_channel":
        return torch._make_per_channel_quantized_tensor(*parts)
    shape, coalesced, *tensors = parts
    # Unchecked indices from a file could point anywhere in memory.
    options = {"size": shape, "device": tensors[0].device, "check_invariants": True}
    if kind == "sparse_coo":
        return torch.sparse_coo_tensor(*tensors, is_coalesced=coalesced, **options)
    if kind not in _PARTS:
        raise ValueError(f"unknown layout {kind!r}")
    return torch.sparse_compressed_tensor(*tensors, layout=getattr(torch, kind), **options)
