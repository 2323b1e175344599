"""Recognising what another tool's file holds: which part is an optimizer, a scheduler, a scaler or a model.

Such a file does not say, so this goes by the parts' names and by the keys that they have. Which weights go to which
live module is decided in `weights.selecting`.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torchkeep.errors import MismatchError
from torchkeep.loader.resumable import ResumableLoader
from torchkeep.names import has_prefix, listed
from torchkeep.record import Record
from torchkeep.state import live
from torchkeep.state.handlers.scheduler import scheduled_by
from torchkeep.tree import Saved, dotted
from torchkeep.weights import finding

_ROLES_WITH_A_FORM = ("optimizer", "scaler", "scheduler")
"""The roles whose state can be told by its keys."""
_SCHEDULER_NAME = re.compile(r"(lr_?)?sched(uler?)?(_state(_dict)?)?")
_NOT_MODELS = ("callbacks", "metrics", "trainer_state")


class FilePart(NamedTuple):
    """A part of a file that a `Checkpointer` can restore."""

    path: str
    role: str
    state: Any


def restorable_parts(tree: Any) -> dict[str, FilePart]:
    """Return the file's models and other state, models first, under the names that a script would give them."""
    others: dict[str, FilePart] = {}
    for path, node in _places(tree).items():
        if any(has_prefix(path, taken) for taken in others):
            continue
        state = as_state(node)
        roles = [role for role in _ROLES_WITH_A_FORM if _is_state_of(role, path, state)]
        if roles:
            others[path] = FilePart(path, roles[0], state)
    models = [
        FilePart(weights.path, "model", Saved("module", "", weights.state_dict()))
        for weights in finding.outermost(finding.candidates(tree))
        if weights.path not in others and weights.path not in _NOT_MODELS
    ]
    parts = [*models, *others.values()]
    named: dict[str, FilePart] = {}
    for part in parts:
        name = _entry_name(part, parts)
        if name in named or any(other.path == name for other in parts):
            name = part.path
        named[name] = part
    return named


def _entry_name(part: FilePart, parts: list[FilePart]) -> str:
    """Turn "model_state_dict" into "model", and "optimizer_states.0" into "optimizer" if there is only one."""
    name = re.sub(r"(^|_)state(_dict)?$", "", part.path)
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
    places = _places(tree)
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


def as_state(node: Any) -> Any:
    """Return the `state_dict` of a scheduler that was pickled whole. Any other node is returned as it is."""
    if not isinstance(node, Record) or "last_epoch" not in node.fields:
        return node
    state = {key: value for key, value in node.fields.items() if key != "optimizer"}
    if isinstance(state.get("lr_lambdas"), list):  # a `state_dict` has None for each plain function
        state["lr_lambdas"] = [None] * len(state["lr_lambdas"])
    return state


def _places(tree: Any) -> dict[str, Any]:
    """Return, by path, the nodes where state is looked for: the whole, its members, and the dicts inside those."""
    places = {"": tree}
    for key, member in finding.members(tree).items():
        if not isinstance(key, str | int):
            continue
        places[str(key)] = member
        for inner_key, inner in finding.members(member).items():
            if isinstance(inner_key, str | int) and isinstance(inner, dict):
                places[dotted(str(key), str(inner_key))] = inner
    return {path: node for path, node in places.items() if node is not None}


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
    return paths


def _is_state_of(role: str, path: str, node: Any) -> bool:
    return isinstance(node, dict) and bool(node) and _has_form_of(role, path, node)


def _has_form_of(role: str, path: str, keys: Collection[Any]) -> bool:
    if role == "optimizer":
        return "param_groups" in keys
    if role == "scaler":
        return "scale" in keys and "growth_factor" in keys
    return "last_epoch" in keys or _SCHEDULER_NAME.fullmatch(path) is not None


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
