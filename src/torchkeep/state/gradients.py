"""Telling gradients that are still being accumulated from those that a step has already used."""

import weakref

import torch
from torch.optim import Optimizer

from torchkeep.tensors import shards

# Past twice this many parameters only some are looked at, to keep the cost of each step under a millisecond.
_SAMPLE = 1000

_Mark = tuple["weakref.ref[torch.Tensor]", int]


class GradientWatch:
    """A gradient is pending if it has changed since its optimizer's last step, and is not all zeros."""

    def __init__(self) -> None:
        self._used: dict[int, dict[int, _Mark]] = {}
        self._kept: dict[int, bool] = {}
        self._optimizers: list[Optimizer] = []
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def watch(self, optimizer: Optimizer) -> None:
        optimizer = innermost(optimizer)
        if id(optimizer) in self._used:
            return
        self._optimizers.append(optimizer)
        self._used[id(optimizer)] = {}
        # No step has been seen yet. Gradients that one backward pass left in an optimizer that has stepped are taken
        # as used, or a script that trains first would store a third more.
        if any(optimizer.state.values()) and not any(gradient._version for _, gradient in _sample(optimizer)):
            self._mark(optimizer)
        if hasattr(optimizer, "_optimizer_step_post_hooks"):
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def pending(self, optimizer: Optimizer) -> bool:
        optimizer = innermost(optimizer)
        self.watch(optimizer)
        used = self._used[id(optimizer)]
        for key, gradient in _sample(optimizer):
            reference, version = used.get(key, (None, None))
            changed = reference is None or reference() is not gradient or version != gradient._version
            # All ranks must come to the same answer for a sharded gradient, without talking.
            if changed and (gradient.layout != torch.strided or shards.is_sharded(gradient) or gradient.any()):
                return True
        return False

    def zeroes_in_place(self, optimizer: Optimizer) -> bool:
        """Whether gradients may outlive `zero_grad`. If so, an idle parameter is stepped with zeros, not skipped."""
        optimizer = innermost(optimizer)
        used = self._used[id(optimizer)]
        zeroed = any(key not in used or used[key][1] != gradient._version for key, gradient in _sample(optimizer))
        return zeroed or self._kept.get(id(optimizer), False)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # A compiled step goes unnoticed, which costs bytes and not exactness.
        if not torch.compiler.is_compiling() and id(optimizer) in self._used:
            earlier = self._used[id(optimizer)]
            self._kept[id(optimizer)] = not earlier or any(gradient() is not None for gradient, _ in earlier.values())
            self._mark(optimizer)

    def _mark(self, optimizer: Optimizer) -> None:
        self._used[id(optimizer)] = {key: (weakref.ref(g), g._version) for key, g in _sample(optimizer)}


def innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate, Lightning and Lookahead-like optimizers wrap the one that does the work."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    return optimizer


def _sample(optimizer: Optimizer) -> list[tuple[int, torch.Tensor]]:
    with_gradient = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    return [(id(p), p.grad) for p in with_gradient[:: max(1, len(with_gradient) // _SAMPLE)]]
