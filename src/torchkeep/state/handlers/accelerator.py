"""The handler of Accelerate's `Accelerator`, which has state but no `state_dict`."""

from collections.abc import Collection
from typing import Any

from torchkeep.state.handlers.objects import ObjectHandler
from torchkeep.state.handlers.protocol import CaptureContext, PlanContext
from torchkeep.state.libraries import class_if_imported
from torchkeep.state.stored_names import class_name
from torchkeep.tree import Saved

_COUNTERS = ("step", "sync_gradients")
"""Where the accelerator is in accumulating gradients."""


def accelerator_class() -> Any:
    return class_if_imported("accelerate.accelerator", "Accelerator")


class AcceleratorHandler(ObjectHandler):
    """Stores the count of accumulated batches and the scaler. What `prepare` returned are entries of their own."""

    def handles(self, value: object) -> bool:
        return isinstance(value, accelerator_class())

    def state_of(self, value: Any) -> dict[str, Any]:
        return {name: getattr(value, name) for name in (*_COUNTERS, "scaler")}

    def also_restores(self, value: Any) -> Collection[str]:
        return (*_COUNTERS, "scaler", "gradient_state")

    def capture(self, value: Any, path: str, context: CaptureContext) -> dict[str, Any]:
        state = context.encode_part(self.state_of(value), path)
        return {"$": self.kind, "class": class_name(type(value)), "state": state, "details": {}}

    def plan(self, saved: Saved, live: Any, path: str, context: PlanContext) -> None:
        plan, state = context.plan, saved.state
        if not isinstance(state, dict) or "step" not in state:
            plan.report_wrong_kind(saved, live, path)
            return
        # What `attributes(accelerator, "step")` stored says nothing of a scaler.
        if state.get("scaler") is not None:
            context.value(state["scaler"], live.scaler, f"{path}.scaler", in_place=True)
        elif "scaler" in state and live.scaler is not None:
            plan.report.missing.append(f"{path}.scaler")

        def load() -> None:
            for name in _COUNTERS:
                if name in state:
                    setattr(live, name, state[name])

        plan.load_by(self.phase, path, load)
