"""Restoring live objects from another tool's checkpoint, whose entries have to be recognised first."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torchkeep.checkpoint.restoring import RNG, Prepared, Request, judge
from torchkeep.errors import MismatchError, UsageError, warn
from torchkeep.foreign import formats, run_position
from torchkeep.loader.resumable import ResumableLoader, start_at_epoch
from torchkeep.names import listed
from torchkeep.record import Record
from torchkeep.state import live, optimizers
from torchkeep.state.report import LoadReport
from torchkeep.state.restore import RestorePlan, plan_entries
from torchkeep.storage.store import Store
from torchkeep.weights import finding
from torchkeep.weights.fitting import Fitting

_SCHEDULER = re.compile(r"(lr_?)?sched(uler?)?(_state(_dict)?)?")
_LOOKS_LIKE: dict[str, Callable[[str, Mapping[Any, Any]], bool]] = {
    "optimizer": lambda path, node: "param_groups" in node,
    "scaler": lambda path, node: "scale" in node and "growth_factor" in node,
    "scheduler": lambda path, node: (
        isinstance(node, dict) and ("last_epoch" in node or _SCHEDULER.fullmatch(path) is not None)
    ),
}


def prepare(store: Store, request: Request) -> Prepared:
    """As `restoring.prepare`. What the file lacks is no error, since few files have everything; a misfit is."""
    label = str(store.location())
    with request.team.together("matching a checkpoint"):
        parsed = formats.parse(store)
        tree = parsed.tree
        for name in [*request.parts, *request.without]:
            if name not in request.entries and (name in request.parts or finding.lookup(tree, name)[1]):
                raise UsageError(f"{name!r} is not an entry of the state, which has {listed(request.entries, 20)}.")
        wanted = {name: value for name, value in request.entries.items() if name not in request.without}
        restore = RestorePlan(LoadReport(label), request.entries, request.gradients)

        origins, reordered = _plan_modules(restore, tree, wanted, request, "torch.save" in parsed.format)
        others = _recognise(tree, wanted, request, label)
        pairs = {name: (as_state(finding.lookup(tree, path)[0]), wanted[name]) for name, path in others.items()}
        plan_entries(restore, pairs, {name: value for name, value in request.entries.items() if name not in wanted})
        origins |= others
        file_name = re.split(r"[/\\]", label)[-1]
        step, epoch = run_position.step_of(tree, file_name), run_position.epoch_of(tree, file_name)
        loaders = {name: value for name, value in wanted.items() if isinstance(value, ResumableLoader)} if epoch else {}
        for name, loader in loaders.items():
            restore.then("object", name, partial(start_at_epoch, loader, epoch.value if epoch else 0))
    problems = judge(restore, request.team, request.strict)

    lacking = [name for name in wanted if name not in origins and name not in loaders and name != RNG]
    restore.report.missing += lacking
    notes = [
        *(
            f"{what} {count.value}, from {count.origin}" if count else f"no {what} found, so it is 0"
            for what, count in (("step", step), ("epoch", epoch))
        ),
        *(f'{name} from "{path}"' if path else f"{name} from the whole file" for name, path in origins.items()),
        *(f"{name} matched by {how}" for name, how in restore.matched_by.items()),
        *(f"{name} goes on at the start of that epoch" for name in loaders),
        f"it could not supply: {listed([*lacking, 'the random state', 'the position within an epoch'], 20)}",
        *restore.casts(),
    ]
    if reordered and "position" in restore.matched_by.values():
        notes.append(f"{listed(reordered)} declares its parameters in another order, so positions may be wrong")
    restore.report.notes += notes
    warn("\n  ".join([f"Continuing from {label}, another tool's checkpoint, so not exactly:", *notes]) + problems)
    return Prepared(restore, store.location(), step.value if step else 0, epoch.value if epoch else None)


def _plan_modules(
    restore: RestorePlan, tree: Any, wanted: Mapping[str, Any], request: Request, keeps_order: bool
) -> tuple[dict[str, str], list[str]]:
    """Where each module's weights come from; and the modules whose names are in another order than the file's."""
    label = restore.report.source
    origins: dict[str, str] = {}
    reordered = []
    every = list(finding.candidates(tree))
    modules = {name: value for name, value in wanted.items() if live.kind_of(value) == "module"}
    named = {name: [weights for weights in every if _is_called(weights.path, name)] for name in modules}
    # Those that the user or the file names go first, so that the others choose among what is left.
    turns = {
        name: (name not in request.parts, not named[name], finding.is_averaged(name), not finding.is_usual(name))
        for name in modules
    }
    for name in sorted(modules, key=turns.__getitem__):
        fitting = Fitting(live.module_of(modules[name]))
        if name in request.parts:
            found = finding.in_part(tree, request.parts[name], label)
        elif not (found := named[name]):
            taken = origins.values()
            found = [w for w in every if w.path not in taken and not (w.path == "" and origins)]
            if origins or finding.is_averaged(name):
                found = [w for w in found if w.averaged == finding.is_averaged(name) and fitting.score(w)]
                if not found and len(modules) > 1:
                    continue
        match = fitting.match(finding.choose(found or every, fitting.fit, label, f"parts={{{{{name!r}: {{}}}}}}"))
        unclaimed = [other for other in modules if other not in origins and turns[other] == turns[name]]
        for other in unclaimed if all(turns[name][:2]) and (score := fitting.score(match.weights)) else ():
            if other != name and Fitting(live.module_of(modules[other])).score(match.weights) == score:
                raise MismatchError(
                    f"The weights in {label} fit {name} and {other} equally well. "
                    f"Say whose they are, as in parts={ {name: match.weights.path} }."
                )
        fitting.plan(restore, match, f"{name}.")
        origins[name] = match.weights.path
        shared = [target for target in match.targets.values() if target in fitting.own]
        if not shared:
            raise MismatchError(
                f"Nothing in {label} fits {name}. {_advice(name, match.weights, fitting.suggestion(match))}"
            )
        held = set(shared)
        if (keeps_order or shared != sorted(shared)) and shared != [own for own in fitting.own if own in held]:
            reordered.append(name)
    return origins, reordered


def _advice(name: str, weights: finding.Weights, rename: Mapping[str, str | None]) -> str:
    if list(rename.values()) == [""]:
        return f"Going by names and shapes, try parts={ {name: f'{weights.path}.{next(iter(rename))}'.lstrip('.')} }."
    if rename:
        return f"Going by names and shapes, load_weights(..., rename={rename!r}) would load it."
    return f"The file has {listed(weights.values, 3)}. Check that it is the right one, or name its entry with parts=."


def _recognise(tree: Any, wanted: Mapping[str, Any], request: Request, label: str) -> dict[str, str]:
    """Where in the file each entry is, other than the modules."""
    nodes = dict(_nodes(tree))
    roles = {name: _role(value) for name, value in request.entries.items() if name != RNG}
    origins = {}
    for name, role in roles.items():
        if role == "module":
            continue
        if name in request.parts:
            if finding.lookup(tree, request.parts[name])[1]:
                raise MismatchError(
                    f"{label} has no entry {request.parts[name]!r}. It has {listed(finding.members(tree), 20)}."
                )
            origins[name] = request.parts[name]
        elif role != "loader" and (path := next((path for path in nodes if _is_called(path, name)), None)):
            has_a_form = role in ("optimizer", "scaler")
            if not has_a_form or _LOOKS_LIKE[str(role)](path, finding.members(nodes[path])):
                origins[name] = path
    for role, fits in _LOOKS_LIKE.items():
        ours = [name for name in roles if roles[name] == role and name not in origins]
        theirs: list[str] = []
        for path, node in nodes.items():
            if not any(f"{path}.".startswith(f"{p}.") or p == "" for p in [*origins.values(), *theirs]):
                theirs += [path] if isinstance(node, dict) and node and fits(path, node) else []
        if len(ours) == len(theirs) == 1:
            origins[ours[0]] = theirs[0]
        elif theirs and (unsure := [name for name in ours if name in wanted]):
            raise MismatchError(
                f"{label} has {role} state under {listed(theirs)}, and the state has {listed(ours)}. "
                f"Say which is which, as in parts={ {unsure[0]: theirs[0]} }, and list any others in without=[...]."
            )
    return {name: path for name, path in origins.items() if name in wanted}


def as_state(node: Any) -> Any:
    """The `state_dict` of a scheduler that was pickled whole."""
    if not isinstance(node, Record):
        return node
    fields = {key: value for key, value in node.fields.items() if key != "optimizer"}
    if isinstance(functions := fields.get("lr_lambdas"), list):
        fields["lr_lambdas"] = [None] * len(functions)
    return fields if "last_epoch" in fields else node


def _role(value: object) -> str | None:
    if isinstance(value, ResumableLoader):
        return "loader"
    kind = live.kind_of(value)
    if kind == "object" and hasattr(value, "get_scale"):
        return "scaler"
    if kind == "object" and (optimizers.scheduled_by(value) or "sched" in type(value).__name__.lower()):
        return "scheduler"
    return kind


def _is_called(path: str, name: str) -> bool:
    return path in (name, f"{name}_state_dict", f"{name}_state")


def _nodes(tree: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if tree is not None:
        yield path, tree
    for key, value in finding.members(tree).items() if depth < 2 else ():
        if isinstance(key, str | int) and (depth == 0 or isinstance(value, dict)):
            yield from _nodes(value, f"{path}.{key}" if path else str(key), depth + 1)
