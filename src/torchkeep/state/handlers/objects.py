"""The handlers of any other object that has a `state_dict`, and of what `attributes()` returns.

The functions at the end plan to restore what `state.following` stored: plain objects, and references between places.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torchkeep.record import Record
from torchkeep.state import instances
from torchkeep.state.following import Following, describe_set_up
from torchkeep.state.handlers.protocol import CaptureContext, Handler, PlanContext
from torchkeep.state.plan import ABSENT, Phase, RestorePlan
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.selections import Attributes
from torchkeep.state.stored_names import class_name, is_name_for
from torchkeep.state.wrappers import references_kept
from torchkeep.tensors import shards
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Flattened, Instance, Live, Reference, Saved, child, children, nodes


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
            drop_skipped(wanted, path, live.following(path))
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
    return isinstance(node, Saved | Live | Instance | Flattened | Record)


def plan_object(saved: Instance, live: Any, path: str, context: PlanContext, in_place: bool, beside: Any) -> Any:
    """Return the live object, which is to be filled, if it is of the saved class. Otherwise return a new one."""
    plan = context.plan
    is_same_class = is_name_for(saved.class_name, live)
    live_fields = {}
    if is_same_class:
        live_fields = instances.fields_of(live)
    # Two places that hold one object as the script builds them may hold two by the time of the save.
    is_filled = in_place and is_same_class and id(live) not in plan.filled_objects
    if is_filled:
        plan.filled_objects.add(id(live))
        value = live
    else:
        value = instances.new_plain_object(saved.class_name, live)
    plan.planned[path] = value  # before its attributes, which may refer back to it

    fields = {}
    for name, item in saved.contents.items():
        field = context.value(item, live_fields.get(name), child(path, name), in_place=is_filled, beside=beside)
        if field is not ABSENT:
            fields[name] = field
    if is_filled:
        plan.then("object", path, partial(instances.set_fields, value, fields))
    else:
        instances.set_fields(value, live_fields | fields)
    return value


def resolve(saved: Reference, live: Any, path: str, plan: RestorePlan) -> Any:
    """Return what has been planned for the place that a reference names. If that was skipped, the live value stays."""
    root = path.removesuffix(saved.place)
    return plan.planned.get(root + saved.target, live)


def check_set_up(saved: Live, live: Any, path: str, plan: RestorePlan) -> None:
    """Have the plan warn if the script has put other code in a place than the saved run had there."""
    if saved.description and saved.description != describe_set_up(live):
        message = (
            f"{path} held {saved.description} when {plan.report.source} was saved, and holds {describe_set_up(live)} "
            "now. Code is not stored: set it as it was before resuming, or name it in attributes(..., skip=[...])."
        )
        plan.inexact.append(message)


def drop_skipped(fields: dict[str, Any], path: str, following: Following) -> None:
    """Take out of an object's saved attributes, at any depth, those that the script skips now."""
    for name in [name for name in fields if following.skips(path, str(name))]:
        del fields[name]
    waiting = [(child(path, name), node) for name, node in fields.items()]
    while waiting:
        node_path, node = waiting.pop()
        if isinstance(node, Instance) and node.kind == instances.PLAIN:
            drop_skipped(node.contents, node_path, following)
        else:
            waiting += [(child(node_path, key), item) for key, item in children(node).items()]
