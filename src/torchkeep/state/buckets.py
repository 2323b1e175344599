"""The order of DDP's gradient buckets, which is state that no `state_dict` has.

After its first step DDP regroups the gradients in the order in which they became ready. On three or more ranks a sum's
last bit depends on that grouping, so a resumed run has to start with the one that the saved run had.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchkeep.state.wrappers import name_cleaner

_orders: "weakref.WeakKeyDictionary[nn.Module, list[str]]" = weakref.WeakKeyDictionary()


def ddp_of(model: nn.Module) -> Any:
    """If the model is in DDP on enough ranks for the order to matter."""
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) and inner.process_group.size() > 2 else None


def order_of(ddp: Any) -> list[str] | None:
    if ddp is None or not ddp._has_rebuilt_buckets:
        return None
    if ddp not in _orders:
        names = {parameter: name for name, parameter in _trained(ddp).items()}
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
        _orders[ddp] = [names[p] for bucket in buckets for p in bucket.parameters() if p in names]
    return _orders[ddp]


def impose(ddp: Any, order: Sequence[str]) -> None:
    """Show DDP one backward pass in that order, which touches no weight or gradient. All its ranks must call this."""
    parameters = _trained(ddp)
    # User code must not see a pass that the unbroken run did not make.
    hooked = ddp._comm_hooks or any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters.values())
    sparse = any(getattr(module, "sparse", False) for module in ddp.modules())
    if ddp._has_rebuilt_buckets or ddp.static_graph or hooked or sparse or sorted(order) != sorted(parameters):
        return
    gradients = {parameter: parameter.grad for parameter in parameters.values()}
    with torch.inference_mode(False), torch.enable_grad():
        for parameter in gradients:
            parameter.grad = None
        ddp.reducer.prepare_for_forward()
        sums = [parameters[name].sum() for name in reversed(order)]  # autograd runs the latest first
        ddp.reducer.prepare_for_backward(sums)
        torch.autograd.backward(sums, [torch.zeros_like(total) for total in sums])
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    for parameter, gradient in gradients.items():
        parameter.grad = gradient


def _trained(ddp: Any) -> dict[str, Any]:
    clean = name_cleaner(ddp.module)
    named = ddp.module.named_parameters()
    return {clean(name): p for name, p in named if p.requires_grad and name not in ddp.parameters_to_ignore}
