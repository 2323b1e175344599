"""The handler of learning-rate schedulers. They are stored as plain objects, but follow their optimizer's groups."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchkeep.names import listed
from torchkeep.state.handlers.objects import ObjectHandler, plan_state_dict
from torchkeep.state.handlers.protocol import PlanContext
from torchkeep.state.plan import GroupSources
from torchkeep.state.stored_names import without_module
from torchkeep.state.wrappers import innermost
from torchkeep.tree import Saved

# A list under a key with one of these in it has a value for each parameter group.
_PER_GROUP_WORDS = ("lr", "momentum", "_values")


class SchedulerHandler(ObjectHandler):
    def handles(self, value: object) -> bool:
        return super().handles(value) and (isinstance(value, LRScheduler) or scheduled_by(value) is not None)

    def rebuilds_code(self, value: object) -> bool:
        return scheduled_by(value) is not None

    def plan(self, saved: Saved, live: Any, path: str, context: PlanContext) -> None:
        plan = context.plan
        if problem := _class_mismatch(saved, live):
            plan.report.mismatched[path] = problem
            return
        state = plan_state_dict(saved.state, live, path, context)

        def load() -> None:
            # Looked up only here, since the optimizer may be planned after its scheduler.
            groups = plan.group_sources.get(id(scheduled_by(live)))
            if groups is None or groups.sources == list(range(groups.saved_count)):
                live.load_state_dict(state)
            else:
                live.load_state_dict(_regroup(state, live.state_dict(), groups))

        plan.load_by(self.phase, path, load)


def scheduled_by(value: object) -> Optimizer | None:
    """Return the optimizer that the value drives, if it is a scheduler or Accelerate's wrapper of one."""
    scheduler = getattr(value, "scheduler", value)
    optimizer = getattr(scheduler, "optimizer", None)
    if isinstance(optimizer, Optimizer):
        return innermost(optimizer)
    return None


def _class_mismatch(saved: Saved, live: object) -> str | None:
    """Say how the state shows that it came from another class of scheduler, if it does."""
    if not isinstance(live, LRScheduler):
        return None
    saved_class = without_module(saved.class_name)
    live_class = type(live).__qualname__
    if saved_class:
        if saved_class != live_class and saved.class_name.startswith("torch."):
            return f"saved from {saved_class}, now {live_class}"
        return None
    # A bare `state_dict` names no class. Versions of one class differ by a setting or two on one side, and two
    # classes differ on both.
    saved_keys = {key for key in saved.state if not str(key).startswith("_")}
    live_keys = {key for key in vars(live) if not key.startswith("_")}
    only_saved = saved_keys - live_keys - {"verbose"}
    only_live = live_keys - saved_keys - {"optimizer", "verbose"}
    if only_saved and only_live:
        return f"it was not saved from {live_class}, going by {listed(sorted(map(str, only_saved)))}"
    return None


def _regroup(restored: Any, live: Any, groups: GroupSources) -> Any:
    """Reorder the values that a scheduler keeps for each parameter group, by position, to follow their groups."""
    if isinstance(restored, list) and isinstance(live, list) and len(restored) == len(live):
        return [_regroup(item, live_item, groups) for item, live_item in zip(restored, live, strict=True)]
    if not (isinstance(restored, dict) and isinstance(live, dict)):
        return restored
    regrouped = restored.copy()
    for key, value in restored.items():
        if any(word in str(key) for word in _PER_GROUP_WORDS):
            regrouped[key] = _regroup_list(value, live.get(key), groups)
        else:
            regrouped[key] = _regroup(value, live.get(key), groups)
    return regrouped


def _regroup_list(restored: Any, live: Any, groups: GroupSources) -> Any:
    """Give each live group the value of the saved group that it continues. A new group keeps its live value."""
    if not (isinstance(restored, list) and isinstance(live, list)):
        return restored
    if len(restored) != groups.saved_count or len(live) != len(groups.sources):
        return restored
    values = list(live)
    for position, source in enumerate(groups.sources):
        if source is not None:
            values[position] = restored[source]
    return values
