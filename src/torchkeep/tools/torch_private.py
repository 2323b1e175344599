"""The private parts of torch that the tools use."""

from collections import OrderedDict
from typing import Any

import torch


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """The elements that a sparse tensor stores. `values()` alone refuses a COO tensor that is not coalesced."""
    if sparse.is_sparse:
        return sparse._values()
    return sparse.values()


def reduce_tensor(storage: object, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    """The function and arguments that `torch.save` pickles for a contiguous tensor that fills its storage.

    `dtype` is given only for an untyped storage, whose class does not name it.
    """
    strides = torch.empty(shape, device="meta").stride()
    offset, requires_grad = 0, False
    backward_hooks: OrderedDict[str, Any] = OrderedDict()
    arguments = (storage, offset, shape, strides, requires_grad, backward_hooks)
    if dtype is None:
        return torch._utils._rebuild_tensor_v2, arguments
    return torch._utils._rebuild_tensor_v3, (*arguments, dtype)
