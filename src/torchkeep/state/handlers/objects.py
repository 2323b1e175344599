"""The handlers of any other object that has a `state_dict`, and of what `attributes()` returns."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torchkeep.state import plain_objects
from torchkeep.state.handlers.protocol import CaptureContext, Handler, PlanContext
from torchkeep.state.held_optimizers import references_kept
from torchkeep.state.plan import Phase
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.selections import Attributes
from torchkeep.state.stored_names import class_name
from torchkeep.tensors import shards
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Flattened, Instance, Live, Saved, child, nodes


class ObjectHandler(Handler):
    """Stores whatever `state_dict` returns, and gives it back to `load_state_dict`."""

    kind = "object"
    phase: Phase = "object"

    def handles(self, value: object) -> bool:
        # Some config mappings invent any attribute that is asked of them, so their class is asked instead.
        if isinstance(value, Mapping):
            value = type(value)
        return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))

    def capture(self, value: Any, path: str, context: CaptureContext) -> dict[str, Any]:
        state = context.encode_part(value.state_dict(), path, code_is_rebuilt=self.rebuilds_code(value))
        return {"$": self.kind, "class": class_name(type(value)), "state": state, "details": {}}

    def rebuilds_code(self, value: object) -> bool:
        """Tell whether a function in the object's state is part of its set-up, which the script runs again."""
        return False

    def plan(self, saved: Saved, live: Any, path: str, context: PlanContext) -> None:
        phase = self.phase
        if isinstance(live, GlobalGenerators):
            phase = "generator"
        state = plan_state_dict(saved.state, live, path, context)

        def load() -> None:
            with references_kept(live):
                live.load_state_dict(state)

        context.plan.load_by(phase, path, load)


class AttributesHandler(ObjectHandler):
    """Restores attributes in place. If they are listed by name, it reports each one that only one side has."""

    def handles(self, value: object) -> bool:
        return isinstance(value, Attributes)

    def capture(self, value: Attributes, path: str, context: CaptureContext) -> dict[str, Any]:
        state = context.encode_part(value.state_dict(), path, code_is_rebuilt=False, following=value.following(path))
        return {"$": self.kind, "class": class_name(type(value)), "state": state, "details": {}}

    def plan(self, saved: Saved, live: Attributes, path: str, context: PlanContext) -> None:
        plan = context.plan
        if not isinstance(saved.state, dict):
            plan.report_wrong_kind(saved, live, path)
            return
        wanted = dict(saved.state)
        if not live.takes_all:
            plan.report.missing += [child(path, name) for name in live.names if name not in saved.state]
            plan.report.unexpected += [child(path, name) for name in saved.state if name not in live.names]
            wanted = {name: value for name, value in saved.state.items() if name in live.names}
        if live.skip:
            plain_objects.drop_skipped(wanted, path, live.following(path))
        plan.planned[path] = live.owner
        plan.filled_objects.add(id(live.owner))
        state = context.value(wanted, live, path, in_place=True)
        plan.load_by(self.phase, path, partial(live.load_state_dict, state))


def plan_state_dict(saved_state: Any, live: Any, path: str, context: PlanContext) -> Any:
    """Return the state to give to `live.load_state_dict` once the plan's tensors have been read."""
    # The `state_dict` of an object that has not been used yet may be slow or fail, so it is a last resort.
    live_state = None
    if any(map(_needs_live_value, nodes(saved_state))):
        live_state = live.state_dict()
    return context.value(saved_state, live_state, path, in_place=False)


def _needs_live_value(node: object) -> bool:
    if isinstance(node, LazyTensor):  # the live tensor says on which device it belongs, and how it is sharded
        return node.device != "cpu" or shards.may_exist()
    return isinstance(node, Saved | Live | Instance | Flattened)
