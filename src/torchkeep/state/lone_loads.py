"""Notices that only some ranks have loaded weights into a DeepSpeed engine whose masters are spread over all.

A rank that has the whole parameters loads them without waiting for the others, since it may only want to evaluate. But
it can fill only its own range of the masters. Unless the others load too, the next step or save would mix two models.
So each rank leaves a mark in the process group's key-value store, and looks for the others' marks before those.
"""

import weakref
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.errors import UsageError
from torchkeep.state import deepspeed_private
from torchkeep.tensors import devices

_awaited_marks: "weakref.WeakKeyDictionary[Optimizer, list[str]]" = weakref.WeakKeyDictionary()
"""By the optimizer inside the engine, which has a hook from its first load on."""


def note_load(engine: Any, ranks: list[int]) -> None:
    """Record that this rank has filled its range of the masters that `ranks` share."""
    optimizer = deepspeed_private.inner_optimizer(engine)
    if optimizer is None or len(ranks) < 2:
        return
    marks = {rank: f"torchkeep/loaded/{engine.micro_steps}/{rank}" for rank in ranks}
    torch_private.default_store().set(marks[dist.get_rank()], "")
    if optimizer not in _awaited_marks:
        optimizer.register_step_pre_hook(_before_step)
    _awaited_marks[optimizer] = list(marks.values())


def forget(engine: Any) -> None:
    """Call this once all ranks have loaded together."""
    optimizer = deepspeed_private.inner_optimizer(engine)
    if optimizer is not None and optimizer in _awaited_marks:
        _awaited_marks[optimizer] = []


def refuse_mixed_masters(optimizer: Optimizer) -> None:
    """The caller must have heard from all ranks since the load, or one of them may only be slow."""
    marks = _awaited_marks.get(optimizer)
    if not marks:
        return
    if not torch_private.default_store().check(marks):
        raise UsageError(
            f"Rank {dist.get_rank()} has loaded weights into the DeepSpeed engine, and some other ranks have not. Each "
            "holds a part of the master weights, which are now a mix of old and new. Load on every rank; to evaluate "
            "on one rank alone, load into a model that has no engine."
        )
    _awaited_marks[optimizer] = []


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if _awaited_marks.get(optimizer):
        devices.synchronize([devices.main_device()])  # the gradients have then come from all ranks
        refuse_mixed_masters(optimizer)
