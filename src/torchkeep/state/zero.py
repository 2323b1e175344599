"""`ZeroRedundancyOptimizer` as the plain optimizer that it spreads over the ranks, with nothing consolidated."""

from typing import Any

from torch.optim import Optimizer

from torchkeep.state.gradients import innermost


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The one that has this rank's state. For any other kind, the one that does the work."""
    inner: Any = innermost(optimizer)
    return inner.optim if hasattr(inner, "consolidate_state_dict") and hasattr(inner, "optim") else inner


def state_dict(optimizer: Optimizer) -> Any:
    inner, local = innermost(optimizer), local_optimizer(optimizer)
    if local is inner:
        return optimizer.state_dict()
    state = {index: local.state[p] for index, p in enumerate(_parameters(inner)) if p in local.state}
    return {**Optimizer.state_dict(inner), "state": state}


def load_state_dict(optimizer: Optimizer, own: dict[str, Any]) -> None:
    inner, local = innermost(optimizer), local_optimizer(optimizer)
    if local is inner:
        optimizer.load_state_dict(own)
        return
    position = {parameter: index for index, parameter in enumerate(_parameters(inner))}
    groups = []
    for exposed, held, saved in zip(inner.param_groups, local.param_groups, own["param_groups"], strict=True):
        exposed.update({key: value for key, value in saved.items() if key != "params"})
        groups.append({**saved, "params": [position[parameter] for parameter in held["params"]]})
    local.load_state_dict({"state": own["state"], "param_groups": groups})


def held_elsewhere(optimizer: Optimizer) -> set[Any]:
    inner, local = innermost(optimizer), local_optimizer(optimizer)
    return set() if local is inner else set(_parameters(inner)) - set(_parameters(local))


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
