"""What a script does with a model before it trains: count its parameters, and put it where it will run."""

import inspect
import os
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from torchkeep.distributed.communicator import is_distributed
from torchkeep.errors import UsageError, warn
from torchkeep.names import listed
from torchkeep.state.deepspeed_private import whole_shape
from torchkeep.tensors import devices, shards


class ParameterCount(NamedTuple):
    """How many numbers a model's parameters hold."""

    total: int
    trainable: int

    def __str__(self) -> str:
        share = f" ({100 * self.trainable / self.total:.3g}%)" if self.total else ""
        return f"{self.total:,} parameters, {self.trainable:,} trainable{share}"


def count_parameters(model: nn.Module) -> ParameterCount:
    """Count the numbers in a model's parameters: the `total`, and those that are `trainable`.

    A tied parameter counts once, and a sharded one whole. Buffers do not count.

    Example:
        >>> print(tk.count_parameters(nn.Linear(3, 2)))
        8 parameters, 8 trainable (100%)
    """
    _require_module("count_parameters", model)
    lazy = [name for name, parameter in model.named_parameters() if is_lazy(parameter)]
    if lazy:
        warn(f"The count leaves out {listed(lazy)}, which have no shape yet. Run a batch through the model first.")
    sizes = {parameter: prod(whole_shape(parameter)) for parameter in model.parameters() if not is_lazy(parameter)}
    return ParameterCount(sum(sizes.values()), sum(size for p, size in sizes.items() if p.requires_grad))


def prepare_model(
    model: nn.Module, device: torch.device | str | int | None = None, *, sync_batchnorm: bool = True, **ddp_options: Any
) -> nn.Module:
    """Move a model to its device and, if there is a process group, wrap it in DDP. Train the model that is returned.

    Args:
        model: One that has nothing to train, or is in DDP already, is only moved.
        device: By default the accelerator that `LOCAL_RANK` names, or the CPU if there is none. It becomes the
            process's current device.
        sync_batchnorm: Whether BatchNorm layers pool their statistics over the ranks. torch cannot do so on a CPU,
            where they are left as they are.
        ddp_options: For `DistributedDataParallel`, such as `find_unused_parameters=True`.

    Example:
        >>> model = tk.prepare_model(nn.Linear(3, 2), "cpu", find_unused_parameters=True)
    """
    _require_module("prepare_model", model)
    # Checked without a group too, so that a trial in one process finds the misspelling.
    known = list(inspect.signature(DistributedDataParallel).parameters)[1:]
    unknown = [name for name in ddp_options if name not in known]
    if unknown:
        raise UsageError(f"DistributedDataParallel has no option {listed(unknown)}. It has {', '.join(known)}.")
    empty = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if empty:
        raise UsageError(f"{listed(empty)}: on the meta device, with no values to move. Call model.to_empty() first.")
    distributed = is_distributed()
    replicate = distributed and _needs_ddp(model)
    target = _choose_device(device, distributed)
    if target.type not in ("cpu", "mps", "meta"):
        torch.get_device_module(target).set_device(target.index)
    model = model.to(target)
    if not replicate:
        return model
    if target.type != "cpu":
        ddp_options.setdefault("device_ids", [target])
        if sync_batchnorm:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model, ddp_options.get("process_group"))
    return DistributedDataParallel(model, **ddp_options)


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}.")


def _needs_ddp(model: nn.Module) -> bool:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        return False
    if any(map(shards.is_sharded, model.parameters())):
        raise UsageError("The model is sharded, and DDP needs a whole copy on each rank. Leave prepare_model out.")
    lazy = [name for name, parameter in model.named_parameters() if is_lazy(parameter)]
    if lazy:
        raise UsageError(f"DDP needs the shapes of {listed(lazy)}. Run a batch through the model before prepare_model.")
    return any(parameter.requires_grad for parameter in model.parameters())


def _choose_device(wanted: torch.device | str | int | None, distributed: bool) -> torch.device:
    present = devices.accelerator()
    if wanted is None:
        wanted = present.type
        if distributed and present.type == "mps":  # Apple's GPUs have no collectives
            wanted = "cpu"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f'{wanted!r:.80} is not a device here. Leave it out, or name one such as "cpu".') from error
    if device.type == "cpu":
        return device
    if present.type != device.type:
        raise UsageError(f"torch finds no {device.type} device here. Leave device= out to use what there is.")
    count = torch.accelerator.device_count()
    if device.index is not None:
        index = device.index
    elif count == 1:  # a launcher may show each process its own device alone
        index = 0
    else:
        index = _local_rank()
    if index >= count:
        raise UsageError(
            f"{device.type}:{index} is not among the {count} here. Pass another, or start fewer processes."
        )
    return torch.device(device.type, index)


def _local_rank() -> int:
    text = os.environ.get("LOCAL_RANK")
    if text is None:
        return int(torch.get_device_module().current_device())
    if not text.isdecimal():
        raise UsageError(f"LOCAL_RANK is {text!r}, which is no device's number. Correct it, or pass device=.")
    return int(text)
