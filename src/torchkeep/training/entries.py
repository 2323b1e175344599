"""The state that a Checkpointer was given, as it stands at each call."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchkeep.catalog.retention import Rule
from torchkeep.checkpoint.restoring import RNG
from torchkeep.errors import UsageError
from torchkeep.loader.resumable import ResumableLoader, completed_epochs
from torchkeep.names import listed
from torchkeep.state import live
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.tensors import shards


class Entries:
    """What could never be saved is refused at once, and not at the first save."""

    def __init__(self, state: Mapping[str, Any], rules: Sequence[Rule] | None) -> None:
        self._state = state
        entries = self.now()
        for rule in rules or ():
            if unknown := [name for name in getattr(rule, "entries", None) or () if name not in {*state, RNG}]:
                raise UsageError(f"{rule} names {listed(unknown)}, but the state's entries are {listed(entries, 20)}.")
        held = [value for _, value in live.walk(entries)]
        for module in (value for value in held if live.kind_of(value) == "module"):
            shards.settle(live.module_of(module))
        self.gradients = GradientWatch()
        for optimizer in (value for value in held if live.kind_of(value) == "optimizer"):
            self.gradients.watch(optimizer)

    def now(self) -> dict[str, Any]:
        entries = live.entries_of(self._state)
        if RNG in entries:
            raise UsageError(f'The entry "{RNG}" is taken by the global random generators. Give yours another name.')
        for name, value in entries.items():
            live.refuse_unless_mutable(name, value)
        return {**entries, RNG: GlobalGenerators()}

    def per_rank(self) -> set[str]:
        loaders = [name for name, value in self._state.items() if isinstance(value, ResumableLoader)]
        return {RNG, *loaders, *live.per_rank_names(self._state)}

    def epoch(self) -> int | None:
        """That of a resumable loader."""
        return next(
            (completed_epochs(value) for value in self._state.values() if isinstance(value, ResumableLoader)), None
        )
