"""Where the weights of a model really are, once DeepSpeed has taken it over. `deepspeed_private` explains masters.

A parameter that has a master is stored as that master, and loaded into it: the next step would undo anything else.
ZeRO-3 leaves the other parameters empty, and they are stored as their partitions.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchkeep import torch_private
from torchkeep.errors import UnsupportedError, warn_inexact
from torchkeep.names import listed
from torchkeep.state import deepspeed_private, lone_loads
from torchkeep.state.deepspeed_private import is_partitioned
from torchkeep.tensors import raw, shards

_SAMPLES = 16


def engines_of(model: nn.Module) -> list[Any]:
    """Return the engines that run this model or a part of it, or a larger model that it is part of.

    An engine that torchkeep does not support is refused.
    """
    if not deepspeed_private.is_imported():
        return []
    modules = set(model.modules())
    engines = [
        engine
        for engine in deepspeed_private.find_engines(modules)
        if engine.module in modules or not modules.isdisjoint(engine.module.modules())
    ]
    for engine in engines:
        refuse_if_unsupported(engine)
    return engines


def refuse_if_unsupported(engine: Any) -> None:
    if feature := deepspeed_private.unsupported_feature(engine):
        raise UnsupportedError(
            f"The DeepSpeed engine uses {feature}, which torchkeep does not support. Train without that, or save and "
            "load with the engine's own save_checkpoint and load_checkpoint."
        )


def masters_by_parameter(engine: Any) -> dict[torch.Tensor, torch.Tensor]:
    """Return this rank's part of the master of each parameter that has one."""
    masters = {parameter: whole.detach() for parameter, whole in deepspeed_private.whole_masters(engine).items()}
    for master in deepspeed_private.flat_masters(engine):
        masters |= master.shards()
    return masters


def is_placeholder(tensor: torch.Tensor) -> bool:
    """Tell whether it is what ZeRO-3 leaves of a parameter, or a detached view of that, as `state_dict` gives."""
    if not deepspeed_private.is_imported() or tensor.shape != (0,):
        return False
    candidates = [tensor]
    for engine in deepspeed_private.find_engines():
        candidates += engine.module.parameters()
    emptied = [each for each in candidates if is_partitioned(each) and deepspeed_private.whole_shape(each) != (0,)]
    return _memory(tensor) in map(_memory, emptied)


def _memory(tensor: torch.Tensor) -> object:
    """Return a key that a parameter shares with what `state_dict` gives for it, even if it is empty."""
    return torch_private.storage_id(tensor), tensor.storage_offset(), tensor.shape


class EngineWeights:
    """The tensors that stand in for a model's parameters. There are none if DeepSpeed has nothing to do with it.

    Args:
        with_optimizer: Whether the engine's optimizer is saved or loaded too.
        loading: Whether the stand-ins are to be filled.
    """

    def __init__(self, model: nn.Module, *, with_optimizer: bool = False, loading: bool = False) -> None:
        self.engines = engines_of(model)
        self.is_alone = True
        """Whether this rank needs no other: it has the whole parameters, and the optimizer is not involved.

        It then stores the parameters themselves. It loads into them, and into its part of their stand-ins as well.
        """
        self.stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        """By parameter."""
        self.parameters: dict[str, torch.Tensor] = {}
        """For each name that `substitute` has given a stand-in, the parameter itself."""
        self._mastered: dict[torch.Tensor, str] = {}
        self._filled: list[torch.Tensor] = []
        if not deepspeed_private.is_imported():
            return
        self.is_alone = not with_optimizer and all(map(deepspeed_private.is_whole, model.parameters()))
        if self.is_alone and not loading:
            return
        masters: dict[torch.Tensor, torch.Tensor] = {}
        for engine in self.engines:
            masters |= masters_by_parameter(engine)
        for name, parameter in model.named_parameters():
            if not self.engines and deepspeed_private.is_linked_to_a_master(parameter):
                raise UnsupportedError(
                    f"DeepSpeed keeps a master copy of {name}, and torchkeep cannot find its engine from this part of "
                    "the model. Pass the engine itself in place of the part."
                )
            if parameter in masters:
                self.stand_ins[parameter] = masters[parameter]
                self._mastered[parameter] = name
            elif is_partitioned(parameter):
                self.stand_ins[parameter] = deepspeed_private.partition_of(parameter)

    def substitute(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return the model's state with the stand-ins in place of their parameters."""
        if not self.stand_ins:
            return state
        by_memory = {_memory(parameter): parameter for parameter in self.stand_ins}
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.layout is torch.strided and _memory(value) in by_memory:
                self.parameters[name] = by_memory[_memory(value)]
        self._refuse_copies(state)
        return state | {name: self.stand_ins[parameter] for name, parameter in self.parameters.items()}

    def _refuse_copies(self, state: Mapping[str, Any]) -> None:
        """A `state_dict` may leave a frozen parameter out. Anything that it works out from one would be wrong."""
        shown = set(self.parameters.values())
        hidden = [parameter for parameter in self.stand_ins if parameter not in shown]
        names = [self._mastered[parameter] for parameter in hidden if parameter in self._mastered]
        if hidden:
            others = {name: value for name, value in state.items() if name not in self.parameters}
            names += [name for name, value in others.items() if getattr(value, "shape", None) == (0,)]
        if names:
            raise UnsupportedError(
                f"The model's state_dict changes or leaves out {listed(names)}, whose values DeepSpeed keeps "
                "elsewhere. Have it return the parameters as they are; to save only some, use torchkeep.subset()."
            )

    def warn_of_overwritten_parameters(self, path: str) -> None:
        """Warn of parameters that are not what their masters say, going by a sample of each."""
        samples = {
            f"{path}.{name}": _sample_of(parameter, self.stand_ins[parameter])
            for parameter, name in self._mastered.items()
        }
        if changed := _those_that_differ(samples):
            warn_inexact(
                f"{listed(changed, 3)} changed outside DeepSpeed's optimizer. Its next step will undo that, and the "
                "checkpoint holds its master copies, so a resume would be inexact. Set weights with "
                "torchkeep.load_weights, or with deepspeed.utils.safe_set_full_fp32_param as well."
            )

    def also_to_fill(self, name: str) -> torch.Tensor | None:
        """Return the parameter itself, if it has a stand-in and the other ranks will not send it their parts."""
        if not self.is_alone or name not in self.parameters:
            return None
        self._filled.append(self.parameters[name])
        return self.parameters[name].detach()

    def publishers(self) -> dict[object, Any]:
        """Return the calls that make the model use what has been loaded into the stand-ins, each under its subject."""
        if not self.stand_ins:
            return {}
        if self.is_alone:
            return {self: self._publish_alone}
        calls: dict[object, Any] = {engine: partial(_publish_together, engine) for engine in self.engines}
        if not self.engines:  # `zero.Init` has partitioned the model, and there is no engine yet
            calls[self] = partial(deepspeed_private.drop_gathered_copies, list(self.stand_ins))
        return calls

    def _publish_alone(self) -> None:
        for parameter in filter(is_partitioned, self._filled):
            deepspeed_private.update_partition(parameter, shards.local(self.stand_ins[parameter]))
        masters = [self.stand_ins[parameter] for parameter in self._filled if parameter in self._mastered]
        for engine in self.engines:
            lone_loads.note_load(engine, shards.ranks_holding(masters))


class _Sample(NamedTuple):
    """The same few elements of a parameter and of its master."""

    working: torch.Tensor
    master: torch.Tensor


def _sample_of(parameter: torch.Tensor, master: torch.Tensor) -> _Sample:
    stride = (shards.local(master).numel() // _SAMPLES) | 1
    if isinstance(master, shards.FlatShard):
        return _Sample(deepspeed_private.working_values(parameter, master, stride), master.part[::stride])
    return _Sample(parameter.detach().reshape(-1)[::stride], master.reshape(-1)[::stride])


def _those_that_differ(samples: Mapping[str, _Sample]) -> list[str]:
    """All samples of one kind are compared at once, since training waits for each call to torch."""
    names_by_kind: dict[object, list[str]] = {}
    for name, (working, master) in samples.items():
        names_by_kind.setdefault((working.dtype, working.device, master.device), []).append(name)
    differing = []
    for names in names_by_kind.values():
        working = torch.cat([samples[name].working for name in names]).cpu()
        rounded = torch.cat([samples[name].master for name in names]).cpu().to(working.dtype)
        is_same = (working == rounded) | (working.isnan() & rounded.isnan())
        if not is_same.all():
            parts = is_same.split([len(samples[name].working) for name in names])
            differing += [name for name, part in zip(names, parts, strict=True) if not part.all()]
    return differing


def _publish_together(engine: Any) -> None:
    deepspeed_private.publish_masters(engine)
    lone_loads.forget(engine)


class UnchangedParameters(TorchFunctionMode):
    """Lets `load_state_dict` copy each of these parameters only onto itself, since other values would be lost."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._changed: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and id(args[0]) in self._names and raw.identity(args[1]) != raw.identity(args[0]):
            self._changed.append(self._names[id(args[0])])
            return args[0]
        return func(*args, **(kwargs or {}))

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if self._changed:  # not at the copy, where `load_state_dict` would bury the error in one of its own
            raise UnsupportedError(
                f"the model's load code changes {listed(self._changed)}, whose values DeepSpeed keeps elsewhere; "
                "load the weights before deepspeed.initialize(), and outside zero.Init"
            )
