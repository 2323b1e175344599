"""The state that a session was given. The script may change the mapping, so it is read again at each call."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.catalog.retention import Rule, entries_named_by
from torchkeep.checkpoint.restoring import RNG
from torchkeep.errors import UsageError, warn_inexact
from torchkeep.loader.resumable import ResumableLoader, completed_epochs
from torchkeep.names import listed
from torchkeep.state import deepspeed_private, live
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.handlers.engine import refuse_indivisible_state
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.selections import Subset, module_of
from torchkeep.state.wrappers import optimized_parameters, with_own_state
from torchkeep.tensors import shards
from torchkeep.tree import Captured


class Entries:
    """Checks the state when it is given, so that what could never be saved is refused before training starts."""

    def __init__(self, state: Mapping[str, Any], rules: Sequence[Rule] | None) -> None:
        self._state = state
        entries = self.now()
        for rule in rules or ():
            unknown = [name for name in entries_named_by(rule) if name not in state and name != RNG]
            if unknown:
                raise UsageError(f"{rule} names {listed(unknown)}, but the state's entries are {listed(entries, 20)}.")
        held = [value for _, value in live.walk(entries)]
        for value in held:
            if live.kind_of(value) == "module":
                shards.reshard(module_of(value))
        self.gradients = GradientWatch()
        for value in held:
            if live.kind_of(value) == "optimizer" and not deepspeed_private.is_wrapper(value):
                for optimizer in (value, *with_own_state(value).values()):
                    self.gradients.watch(optimizer)
        self.note_set_up()
        if self._engines:
            for path, value in live.walk(entries):
                refuse_indivisible_state(value, path)
        self._has_looked_for_recurrent_dropout = False

    def note_set_up(self) -> None:
        """Take the state as the script has set it up, so that later changes count as training's.

        It does nothing to what has been saved or restored already.
        """
        self._engines = live.engines_in(live.entries_of(self._state))
        baseline = self.gradients.baseline
        held = [value for _, value in live.walk(live.entries_of(self._state))]
        optimizers = [value for value in held if live.kind_of(value) == "optimizer"]
        has_trained = any(any(optimizer.state.values()) for optimizer in optimizers)
        for value in held:
            if live.kind_of(value) == "module":
                baseline.note_module(module_of(value), has_trained)
            elif isinstance(value, torch.Tensor):
                baseline.note_tensor(value)
        for optimizer in optimizers:
            for parameter in optimized_parameters(optimizer):
                baseline.note_tensor(parameter)

    def note_bases(self) -> None:
        """Training begins, so a later change to what a `subset` leaves out is training's."""
        for _, value in live.walk(live.entries_of(self._state)):
            if isinstance(value, Subset):
                value.note_base()

    def now(self) -> dict[str, Any]:
        """The live objects by name, with the global random generators added."""
        entries = live.entries_of(self._state)
        if RNG in entries:
            raise UsageError(f'The entry "{RNG}" is taken by the global random generators. Give yours another name.')
        for name, value in entries.items():
            live.refuse_unless_mutable(name, value)
        return {**entries, RNG: GlobalGenerators()}

    def now_without(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name, value in self.now().items() if name not in names}

    def per_rank(self) -> set[str]:
        """The names of the entries that each rank saves for itself."""
        loaders = [name for name, value in self._state.items() if isinstance(value, ResumableLoader)]
        return {RNG, *loaders, *live.per_rank_names(self._state)}

    def changed_by_steps_alone(self, captured: Mapping[str, Captured]) -> set[int]:
        """The addresses of the parameters and of the optimizers' state, which a forward or backward pass only reads."""
        values: list[Any] = []
        for _, value in live.walk(live.entries_of(self._state)):
            if isinstance(value, Optimizer):
                values += [item for state in value.state.values() for item in live.items_of(state).values()]
        parts = map(shards.local, values)
        tensors = [part for part in parts if type(part) is torch.Tensor and part.layout is torch.strided]
        # Compiled kernels ask for their inputs' addresses, which torch has to take for a write.
        if not torch_private.has_compiled_code():
            for entry in captured.values():
                tensors += [entry.tensors[spec.name] for spec in entry.specs if spec.is_weight]
        for entry in captured.values():  # the moments of DeepSpeed's flat masters
            tensors += [
                entry.tensors[spec.name] for spec in entry.specs if spec.name in entry.pieces and not spec.is_weight
            ]
        return {tensor.data_ptr() for tensor in tensors}

    def is_accumulating(self) -> bool:
        """Tell whether a DeepSpeed engine holds gradients that await its step, which a save could not store."""
        return any(map(deepspeed_private.is_accumulating, self._engines))

    def warn_of_recurrent_dropout(self) -> None:
        """cuDNN keeps a generator of its own for the dropout between a recurrent network's layers."""
        if self._has_looked_for_recurrent_dropout or not torch.cuda.is_initialized():
            return
        self._has_looked_for_recurrent_dropout = True
        paths = []
        for path, value in live.walk(live.entries_of(self._state)):
            if live.kind_of(value) == "module":
                paths += [name for name, layer in module_of(value).named_modules(prefix=path) if _drops_in_cudnn(layer)]
        if paths:
            warn_inexact(
                f"The dropout in {listed(paths)} is cuDNN's, whose random state cannot be saved, so a resumed run "
                "gets other masks. For an exact run, use single layers with nn.Dropout between them, or set "
                "torch.backends.cudnn.enabled = False."
            )

    def epoch(self) -> int | None:
        """The epochs that the first resumable loader has completed, if there is such a loader."""
        for value in self._state.values():
            if isinstance(value, ResumableLoader):
                return completed_epochs(value)
        return None


def _drops_in_cudnn(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.RNNBase) or layer.num_layers == 1 or not layer.dropout:
        return False
    return torch.backends.cudnn.enabled and any(parameter.is_cuda for parameter in layer.parameters())
