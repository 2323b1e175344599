"""State about gradients that no `state_dict` has: whether they await a step, and the order of DDP's buckets."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.errors import warn_inexact
from torchkeep.state.baseline import Baseline
from torchkeep.state.wrappers import innermost, name_cleaner
from torchkeep.tensors import shards
from torchkeep.torch_private import change_count

# Past twice this many parameters only some are looked at, to keep the cost of each step under a millisecond.
_SAMPLE = 1000

_bucket_orders: "weakref.WeakKeyDictionary[nn.Module, list[str]]" = weakref.WeakKeyDictionary()
_restored: "weakref.WeakKeyDictionary[Optimizer, str]" = weakref.WeakKeyDictionary()
"""The path of each optimizer that a resume has given gradients, until its next step."""


class _UsedGradients(NamedTuple):
    """The gradients as an optimizer's last step left them, by the id of their parameter."""

    references: dict[int, "weakref.ref[torch.Tensor]"]
    change_counts: dict[int, int]


class GradientWatch:
    """Tells gradients that are still being accumulated from those that a step has already used.

    A gradient is pending if it has changed since its optimizer's last step, and is not all zeros.
    """

    def __init__(self) -> None:
        self.baseline = Baseline()
        """The rest of what a session remembers of its state. Every save and resume needs the two together."""
        # These two go by the id of the optimizer, which the list below keeps from being reused.
        self._used: dict[int, _UsedGradients] = {}
        self._gradients_outlived_step: dict[int, bool] = {}
        self._optimizers: list[Optimizer] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def watch(self, optimizer: Optimizer) -> None:
        optimizer = innermost(optimizer)
        if id(optimizer) in self._used:
            return
        self._optimizers.append(optimizer)
        self._used[id(optimizer)] = _UsedGradients({}, {})
        # No step has been seen yet. Gradients that one backward pass left in an optimizer that has stepped are taken
        # as used, or a script that trains first would store a third more.
        if any(optimizer.state.values()) and not any(map(change_count, _sample_gradients(optimizer).values())):
            self._mark_as_used(optimizer)
        if torch_private.takes_step_hooks(optimizer):
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def pending(self, optimizer: Optimizer) -> bool:
        """Tell whether the optimizer has gradients that its next step would need."""
        optimizer = innermost(optimizer)
        self.watch(optimizer)
        used = self._used[id(optimizer)]
        for key, gradient in _sample_gradients(optimizer).items():
            is_same_tensor = key in used.references and used.references[key]() is gradient
            if is_same_tensor and used.change_counts[key] == change_count(gradient):
                continue
            # All ranks must come to the same answer for a sharded gradient, without talking.
            if gradient.layout != torch.strided or shards.is_sharded(gradient) or gradient.any():
                return True
        return False

    def zeroes_in_place(self, optimizer: Optimizer) -> bool:
        """Tell whether gradients may outlive `zero_grad`. If so, a step gives an idle parameter zeros, not a skip."""
        optimizer = innermost(optimizer)
        used = self._used[id(optimizer)]
        for key, gradient in _sample_gradients(optimizer).items():
            if used.change_counts.get(key) != change_count(gradient):
                return True
        return self._gradients_outlived_step.get(id(optimizer), False)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # A compiled step goes unnoticed, which costs bytes and not exactness.
        if torch.compiler.is_compiling() or id(optimizer) not in self._used:
            return
        _restored.pop(optimizer, None)
        earlier = self._used[id(optimizer)].references
        some_are_alive = any(reference() is not None for reference in earlier.values())
        self._gradients_outlived_step[id(optimizer)] = some_are_alive or not earlier
        self._mark_as_used(optimizer)

    def _mark_as_used(self, optimizer: Optimizer) -> None:
        gradients = _sample_gradients(optimizer)
        self._used[id(optimizer)] = _UsedGradients(
            references={key: weakref.ref(gradient) for key, gradient in gradients.items()},
            change_counts={key: change_count(gradient) for key, gradient in gradients.items()},
        )


def note_restored_gradients(optimizer: Optimizer, path: str, *, has_any: bool) -> None:
    _restored.pop(innermost(optimizer), None)
    if has_any:
        _restored[innermost(optimizer)] = path


def warn_of_cleared_gradients() -> None:
    """Call this when a loop takes up an epoch in its middle. The code above that loop has then run once too often."""
    for optimizer, path in list(_restored.items()):
        gradients = map(shards.local, _sample_gradients(optimizer).values())
        if not any(gradient.layout != torch.strided or gradient.any() for gradient in gradients):
            del _restored[optimizer]
            warn_inexact(
                f"The accumulated gradients of {path} were restored, and the script has cleared them before its first "
                "batch, so the resume is not exact. Put a zero_grad() at the top of an epoch under "
                "`if loader.position == 0`."
            )


def _sample_gradients(optimizer: Optimizer) -> dict[int, torch.Tensor]:
    """Return evenly spread gradients of the optimizer, by the id of their parameter."""
    with_gradient = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    stride = max(1, len(with_gradient) // _SAMPLE)
    return {id(parameter): parameter.grad for parameter in with_gradient[::stride]}


def ddp_with_bucket_order(model: nn.Module) -> DistributedDataParallel | None:
    """Return the model's DDP wrapper, if it runs on enough ranks for the order of its buckets to matter.

    After its first step DDP regroups the gradients in the order in which they became ready. On three or more ranks a
    sum's last bit depends on that grouping, so a resumed run has to start with the one that the saved run had.
    """
    inner = torch_private.uncompiled(model)
    if isinstance(inner, DistributedDataParallel) and inner.process_group.size() > 2:
        return inner
    return None


def bucket_order(ddp: DistributedDataParallel | None) -> list[str] | None:
    """Return the parameters' names in the order of DDP's buckets, or `None` if it has not regrouped them yet."""
    if ddp is None or not torch_private.ddp_has_rebuilt_buckets(ddp):
        return None
    if ddp not in _bucket_orders:
        names = {parameter: name for name, parameter in _reduced_parameters(ddp).items()}
        in_order = torch_private.ddp_parameters_in_bucket_order(ddp)
        _bucket_orders[ddp] = [names[parameter] for parameter in in_order if parameter in names]
    return _bucket_orders[ddp]


def impose_bucket_order(ddp: Any, order: Sequence[str]) -> None:
    """Make DDP group its gradients in a saved order. All its ranks must call this.

    DDP is shown one backward pass in that order, which changes no weight and no gradient.
    """
    parameters = _reduced_parameters(ddp)
    if sorted(order) != sorted(parameters) or not _can_take_extra_pass(ddp, parameters):
        return
    gradients = {parameter: parameter.grad for parameter in parameters.values()}
    with torch.inference_mode(False), torch.enable_grad():
        for parameter in gradients:
            parameter.grad = None
        ddp.reducer.prepare_for_forward()
        sums = [parameters[name].sum() for name in reversed(order)]  # autograd runs the latest first
        ddp.reducer.prepare_for_backward(sums)
        torch.autograd.backward(sums, [torch.zeros_like(total) for total in sums])
    torch_private.ddp_rebuild_buckets(ddp)
    for parameter, gradient in gradients.items():
        parameter.grad = gradient


def _can_take_extra_pass(ddp: Any, parameters: dict[str, Any]) -> bool:
    if torch_private.ddp_has_rebuilt_buckets(ddp) or ddp.static_graph:
        return False
    # User code must not see a pass that the unbroken run did not make.
    if torch_private.ddp_has_communication_hooks(ddp):
        return False
    if any(map(torch_private.has_gradient_hooks, parameters.values())):
        return False
    return not any(getattr(module, "sparse", False) for module in ddp.modules())


def _reduced_parameters(ddp: Any) -> dict[str, Any]:
    """Return the parameters whose gradients DDP reduces, under names without wrappers."""
    clean = name_cleaner(ddp.module)
    return {
        clean(name): parameter
        for name, parameter in ddp.module.named_parameters()
        if parameter.requires_grad and name not in ddp.parameters_to_ignore
    }
