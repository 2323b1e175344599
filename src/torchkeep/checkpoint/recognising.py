"""Recognising what another tool's file holds: which part is an optimizer, a scheduler, a scaler or a model.

Such a file does not say, so this goes by the parts' names and by the keys that they have. Which weights go to which
live module is decided in `weights.selecting`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchkeep.errors import MismatchError
from torchkeep.foreign import nesting
from torchkeep.loader.resumable import ResumableLoader
from torchkeep.names import has_prefix, listed
from torchkeep.record import Record
from torchkeep.state import live, records
from torchkeep.state.handlers.scheduler import scheduled_by
from torchkeep.tree import Saved
from torchkeep.weights import accounting, finding
from torchkeep.weights.finding import Weights

_ROLES_WITH_A_FORM = ("optimizer", "scaler", "scheduler")
"""The roles whose state can be told by its keys."""
_SCHEDULER_NAME = re.compile(r"(lr_?)?sched(uler?)?(_state(_dict)?)?")
_NOT_MODELS = re.compile(r"callbacks|(\w+_)?metrics|train|trainer_state|(\w+_)?(rng|random)(_\w+)?")


class FilePart(NamedTuple):
    """A part of a file that a `Checkpointer` can restore."""

    path: str
    role: str
    state: Any
    left_out: Sequence[str] = ()
    """The names that lie in it and are no part of that state, such as an epoch beside a model's weights."""


def restorable_parts(tree: Any) -> dict[str, FilePart]:
    """Return the file's models and other state, models first, under the names that a script would give them."""
    places = {path: as_state(node) for path, node in nesting.places(tree).items()}
    others: dict[str, FilePart] = {}
    for role in _ROLES_WITH_A_FORM:
        others |= {path: FilePart(path, role, places[path]) for path in _paths_by_form(places, role, list(others))}
    models = [
        _model_part(weights)
        for weights in finding.outermost(finding.candidates(tree))
        if weights.path not in others and not _NOT_MODELS.fullmatch(weights.path.rpartition(".")[2])
    ]
    parts = [*models, *map(_storable_part, others.values())]
    named: dict[str, FilePart] = {}
    for part in parts:
        name = _entry_name(part, parts)
        if name in named or any(other.path == name for other in parts):
            name = part.path
        named[name] = part
    return named


def _model_part(weights: Weights) -> FilePart:
    # What is under a plain key may hold tensors too, as a pickled config or a list of losses does.
    beside = accounting.bystanders(weights) | {name for name in weights.extras if not weights.path and "." not in name}
    beside |= accounting.counter_of_average(weights)
    left_out = [name for name in weights.values if name in beside and not finding.is_extra_state(name)]
    state = records.without_records(replace(weights, extras=beside).state_dict(), "", left_out)
    return FilePart(weights.path, "model", Saved("module", "", state), left_out)


def _storable_part(part: FilePart) -> FilePart:
    left_out: list[str] = []
    return part._replace(state=records.without_records(part.state, "", left_out), left_out=left_out)


def _entry_name(part: FilePart, parts: list[FilePart]) -> str:
    """Turn "model_state_dict" into "model", and "optimizer_states.0" into "optimizer" if there is only one."""
    name = re.sub(r"(^|_)state(_dict)?$", "", part.path)
    if part.role == "model":
        group, _, own_name = name.rpartition(".")
        name = own_name if nesting.is_group(group) else name
    is_alone_in_role = all(other is part or other.role != part.role for other in parts)
    if not name or ("." in name and is_alone_in_role):
        return part.role
    return name.replace(".", "_")


def paths_of_entries(
    tree: Any, label: str, entries: Mapping[str, Any], parts: Mapping[str, str], wanted: Collection[str]
) -> dict[str, str]:
    """Return where in the file each wanted entry of a live state is, other than the modules.

    An entry takes the path that `parts` gives for it, or else the one with its name, or else the only one that has
    the form of its role. Entries that are not wanted take part too, so that their state goes to no other entry.
    """
    places = nesting.places(tree)
    roles = {name: _role_of(value) for name, value in entries.items()}
    paths = {}
    for name, role in roles.items():
        if role == "module":
            continue
        if name in parts:
            if finding.lookup(tree, parts[name]).rest:
                raise MismatchError(
                    f"{label} has no entry {parts[name]!r}. It has {listed(finding.members(tree), 20)}."
                )
            paths[name] = parts[name]
        elif path := _path_by_name(places, name, role):
            paths[name] = path

    for role in _ROLES_WITH_A_FORM:
        names = [name for name in roles if roles[name] == role and name not in paths]
        free_paths = _paths_by_form(places, role, list(paths.values()))
        wanted_names = [name for name in names if name in wanted]
        if len(names) == 1 and len(free_paths) == 1:
            paths[names[0]] = free_paths[0]
        elif free_paths and wanted_names:
            example = {wanted_names[0]: free_paths[0]}
            raise MismatchError(
                f"{label} has {role} state under {listed(free_paths)}, and the state has {listed(names)}. "
                f"Say which is which, as in parts={example}, and list any others in without=[...]."
            )
    return {name: path for name, path in paths.items() if name in wanted}


def path_called(tree: Any, name: str) -> str | None:
    """Return the path that spells an entry's name, if there is one."""
    return _path_by_name(nesting.places(tree), name, role=None)


def has_state_for(tree: Any, name: str, value: object, parts: Mapping[str, str]) -> bool:
    """Tell whether the file has anything that `paths_of_entries` might give to this entry."""
    if name in parts:
        return not finding.lookup(tree, parts[name]).rest
    places, role = nesting.places(tree), _role_of(value)
    has_its_form = role in _ROLES_WITH_A_FORM and bool(_paths_by_form(places, role, []))
    return has_its_form or _path_by_name(places, name, role) is not None


def is_bare_state_of(tree: Any, value: Any) -> bool:
    """Tell whether a whole file could be what was saved of this value, as by `torch.save(value.state_dict(), ...)`."""
    if isinstance(value, ResumableLoader):
        return False
    if not isinstance(tree, dict):
        return True
    state = live.items_of(value)
    if live.kind_of(value) == "object":
        state = live.items_of(value.state_dict())
    if not state:  # an empty container takes anything but a checkpoint
        return isinstance(value, dict) and not restorable_parts(tree)
    return 2 * len(tree.keys() & state.keys()) > len(tree)


def as_state(node: Any) -> Any:
    """Return the `state_dict` of a scheduler that was pickled whole. Any other node is returned as it is."""
    if not isinstance(node, Record) or "last_epoch" not in node.fields:
        return node
    state = {key: value for key, value in node.fields.items() if key != "optimizer"}
    if isinstance(state.get("lr_lambdas"), list):  # a `state_dict` has None for each plain function
        state["lr_lambdas"] = [None] * len(state["lr_lambdas"])
    return state


def _path_by_name(places: Mapping[str, Any], name: str, role: str | None) -> str | None:
    """Return the path that spells the entry's name, unless what is there cannot be that entry's state."""
    paths = [path for path in places if finding.is_called(path, name)]
    if not paths or role == "loader":
        return None
    path = paths[0]
    # A config may have the optimizer's name or settings under the same key. A scheduler's state can have any form.
    if role in ("optimizer", "scaler") and not _has_form_of(role, path, finding.members(places[path])):
        return None
    return path


def _paths_by_form(places: Mapping[str, Any], role: str, taken_paths: list[str]) -> list[str]:
    """Return the outermost paths that have the form of the role's state, and are not in a part that is taken."""
    paths: list[str] = []
    for path, node in places.items():
        if _is_state_of(role, path, node) and not any(has_prefix(path, taken) for taken in [*taken_paths, *paths]):
            paths.append(path)
    # One that lies deep in a file with another near its top is a callback's, such as the scheduler of Lightning's SWA.
    return [path for path in paths if path.count(".") < 2] or paths


def _is_state_of(role: str, path: str, node: Any) -> bool:
    return isinstance(node, dict) and bool(node) and _has_form_of(role, path, node)


def _has_form_of(role: str, path: str, keys: Collection[Any]) -> bool:
    if role == "optimizer":
        return "param_groups" in keys
    if role == "scaler":
        return "scale" in keys and "growth_factor" in keys
    group, _, name = path.rpartition(".")
    if "last_epoch" in keys:
        return not nesting.is_group(path) or "base_lrs" in keys  # or else it is the script's own count
    return nesting.is_group(group) and _SCHEDULER_NAME.fullmatch(name) is not None


def _role_of(value: object) -> str | None:
    """Return the kind of a live value, but tell loaders, scalers and schedulers from other objects."""
    if isinstance(value, ResumableLoader):
        return "loader"
    kind = live.kind_of(value)
    if kind == "object" and hasattr(value, "get_scale"):
        return "scaler"
    if kind == "object" and (scheduled_by(value) or "sched" in type(value).__name__.lower()):
        return "scheduler"
    return kind
