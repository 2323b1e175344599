"""What a handler has to do, and what it may ask of the code that walks the state."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from torchkeep.state.engine_weights import EngineWeights
from torchkeep.state.following import Following
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.plan import ABSENT, Phase, RestorePlan
from torchkeep.state.selections import Subset
from torchkeep.state.wrappers import ModuleContents
from torchkeep.tree import Saved


class StateNames(Protocol):
    """Knows the names that the whole state gives to its parameters. `live.ParameterNames` is the implementation."""

    def of(self, parameter: torch.Tensor) -> list[str]: ...

    def contents_of(self, module: nn.Module) -> ModuleContents: ...

    def weights_to_store(self, model: nn.Module | Subset) -> EngineWeights: ...

    def weights_to_fill(self, model: nn.Module) -> EngineWeights: ...


class CaptureContext(Protocol):
    """Encodes the values that a handler takes out of its object. `capture.Encoder` is the implementation."""

    names: StateNames
    gradients: GradientWatch | None

    def encode_part(
        self, value: Any, path: str, *, code_is_rebuilt: bool | None = None, following: Following | None = None
    ) -> Any: ...

    def encode_state(self, state: Mapping[str, Any], path: str, weights: Container[str]) -> dict[str, Any]: ...


class PlanContext(Protocol):
    """Plans for the values that a handler will put into its object. `restore.ValuePlanner` is the implementation."""

    plan: RestorePlan
    names: StateNames

    def value(self, saved: Any, live: Any, path: str, *, in_place: bool, beside: torch.Tensor | None = None) -> Any: ...

    def read_now(self, saved: Any, live: Any, path: str) -> Any: ...


class Handler(ABC):
    """Saves and restores one kind of object that the script builds and a checkpoint only fills.

    No method may change the live object. A change is an action in the plan, and a misfit is a line in its report.
    """

    kind: str
    """The tag under which such an object is stored."""
    phase: Phase
    """When such an entry is planned, and when its actions run."""

    @abstractmethod
    def handles(self, value: object) -> bool:
        """Tell whether the live value is of this kind."""

    @abstractmethod
    def capture(self, value: Any, path: str, context: CaptureContext) -> dict[str, Any]:
        """Return the object's state as tagged JSON, which `decode` turns into a `Saved`."""

    @abstractmethod
    def plan(self, saved: Saved, live: Any, path: str, context: PlanContext) -> None:
        """Plan to restore `live` from what `capture` stored."""

    def state_of(self, value: Any) -> Any:
        """Return the live object's `state_dict`, or what stands for it."""
        return value.state_dict()

    def also_restores(self, value: Any) -> Collection[str]:
        """Return the attributes of the live object that a resume brings back although its `state_dict` lacks them.

        Each is brought back with all the data that it holds. For a module this is about that one module, so ask again
        for each module inside it.
        """
        return ()

    def accepts(self, saved: Saved) -> bool:
        """Tell whether `plan` can take state that was stored as this kind."""
        return saved.kind == self.kind

    def plan_from_state_dict(self, state: dict[Any, Any], live: Any, path: str, context: PlanContext) -> None:
        """Plan to restore `live` from a bare `state_dict()`, which is what other tools store."""
        self.plan(Saved(self.kind, "", state), live, path, context)

    def plan_without_live(self, saved: Saved, placeholder: Any, path: str, context: PlanContext) -> Any:
        """Return what to put in a place where the script has no object with state, but only `placeholder`."""
        context.plan.report.unexpected.append(path)
        return ABSENT
