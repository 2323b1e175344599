"""The state that a session was given. The script may change the mapping, so it is read again at each call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchkeep.catalog.retention import Rule, entries_named_by
from torchkeep.checkpoint.restoring import RNG
from torchkeep.errors import UsageError
from torchkeep.loader.resumable import ResumableLoader, completed_epochs
from torchkeep.names import listed
from torchkeep.state import live
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.selections import module_of
from torchkeep.state.wrappers import optimized_parameters, with_own_state
from torchkeep.tensors import shards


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
            if live.kind_of(value) == "optimizer":
                for optimizer in (value, *with_own_state(value).values()):
                    self.gradients.watch(optimizer)
        self.note_set_up()

    def note_set_up(self) -> None:
        """Take the state as the script has set it up, so that later changes count as training's.

        It does nothing to what has been saved or restored already.
        """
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

    def now(self) -> dict[str, Any]:
        """The live objects by name, with the global random generators added."""
        entries = live.entries_of(self._state)
        if RNG in entries:
            raise UsageError(f'The entry "{RNG}" is taken by the global random generators. Give yours another name.')
        for name, value in entries.items():
            live.refuse_unless_mutable(name, value)
        return {**entries, RNG: GlobalGenerators()}

    def per_rank(self) -> set[str]:
        """The names of the entries that each rank saves for itself."""
        loaders = [name for name, value in self._state.items() if isinstance(value, ResumableLoader)]
        return {RNG, *loaders, *live.per_rank_names(self._state)}

    def epoch(self) -> int | None:
        """The epochs that the first resumable loader has completed, if there is such a loader."""
        for value in self._state.values():
            if isinstance(value, ResumableLoader):
                return completed_epochs(value)
        return None
