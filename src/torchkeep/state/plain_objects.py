"""Planning to restore what `state.following` stored: plain objects, and references from one place to another."""

from functools import partial
from typing import Any

from torchkeep.errors import warn_inexact
from torchkeep.state import instances
from torchkeep.state.following import Following, describe_set_up
from torchkeep.state.handlers.protocol import PlanContext
from torchkeep.state.plan import ABSENT, RestorePlan
from torchkeep.tree import Instance, Live, Reference, child, children


def plan_object(saved: Instance, live: Any, path: str, context: PlanContext, in_place: bool, beside: Any) -> Any:
    """Return the live object, which is to be filled, if it is of the saved class. Otherwise return a new one."""
    plan = context.plan
    is_same_class = type(live).__qualname__ == saved.class_name.rpartition(":")[2]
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
            "now. Code is not stored: set it as it was, or leave it out with skip=."
        )
        plan.then("value", path, partial(warn_inexact, message))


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
