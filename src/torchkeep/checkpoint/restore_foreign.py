"""Restoring live objects from another tool's checkpoint, whose entries have to be recognised first."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torchkeep.checkpoint import recognising
from torchkeep.checkpoint.opening import open_checkpoint
from torchkeep.checkpoint.restoring import RNG, Prepared, Request, check_plan
from torchkeep.errors import MismatchError, UsageError, warn_inexact
from torchkeep.foreign import run_position
from torchkeep.foreign.run_position import Count
from torchkeep.loader.resumable import ResumableLoader, start_at_epoch
from torchkeep.names import listed
from torchkeep.state import live
from torchkeep.state.plan import RestorePlan
from torchkeep.state.report import LoadReport
from torchkeep.state.restore import plan_entries
from torchkeep.state.selections import module_of
from torchkeep.storage.store import Store
from torchkeep.weights import finding, selecting
from torchkeep.weights.fitting import Fitting, Match


@dataclass
class _Inferred:
    """What was made of the file. The user is told all of it, since any of it may be a wrong guess."""

    step: Count | None = None
    epoch: Count | None = None
    paths: dict[str, str] = field(default_factory=dict)
    """Where in the file each entry comes from."""
    loaders: list[str] = field(default_factory=list)
    """The loaders that are put at the start of that epoch."""
    reordered: list[str] = field(default_factory=list)
    """The modules that declare their names in another order than the file has them."""


def prepare(store: Store, request: Request) -> Prepared:
    """Do for another tool's checkpoint what `restoring.prepare` does for ours, and warn that it is not exact.

    An entry that the file lacks is no error, since few files have everything. One that does not fit is.
    """
    label = str(store.location())
    wanted = {name: value for name, value in request.entries.items() if name not in request.without}
    plan = RestorePlan(LoadReport(label), request.entries, request.gradients)
    inferred = _Inferred()
    with request.communicator.together("matching a checkpoint"):
        opened = open_checkpoint(store)
        _refuse_unknown_names(opened.tree, request)
        _plan_modules(plan, opened.tree, wanted, request.parts, inferred, keeps_order="torch.save" in opened.format)
        _plan_other_entries(plan, opened.tree, wanted, request, inferred)
        _plan_position(plan, opened.tree, wanted, inferred)
    problems = check_plan(plan, request.communicator, request.strict)

    supplied = {*inferred.paths, *inferred.loaders, RNG}
    lacking = [name for name in wanted if name not in supplied]
    notes = _notes(plan, inferred, lacking)
    plan.report.missing += lacking
    plan.report.notes += notes
    warn_inexact(
        "\n  ".join([f"Continuing from {label}, another tool's checkpoint, so not exactly:", *notes]) + problems
    )

    step, epoch = 0, None
    if inferred.step is not None:
        step = inferred.step.value
    if inferred.epoch is not None:
        epoch = inferred.epoch.value
    return Prepared(plan, store.location(), step, epoch)


def _refuse_unknown_names(tree: Any, request: Request) -> None:
    """`parts` has to name live entries. `without` may also name something that only the file has."""
    not_in_file = [name for name in request.without if finding.lookup(tree, name).rest]
    for name in [*request.parts, *not_in_file]:
        if name not in request.entries:
            raise UsageError(f"{name!r} is not an entry of the state, which has {listed(request.entries, 20)}.")


def _plan_modules(
    plan: RestorePlan,
    tree: Any,
    wanted: Mapping[str, Any],
    parts: Mapping[str, str],
    inferred: _Inferred,
    *,
    keeps_order: bool,
) -> None:
    """`keeps_order` says whether the file's format keeps names in the order in which they were saved."""
    label = plan.report.source
    fittings = {name: Fitting(module_of(value)) for name, value in wanted.items() if live.kind_of(value) == "module"}
    for name, weights in selecting.choose_for_modules(tree, label, parts, fittings):
        fitting = fittings[name]
        match = fitting.match(weights)
        fitting.add_to_plan(plan, match, prefix=f"{name}.")
        if not fitting.names_in_common(match):
            raise MismatchError(f"Nothing in {label} fits {name}. {_advice(name, fitting, match)}")
        inferred.paths[name] = weights.path
        if fitting.has_another_order(match, keeps_order):
            inferred.reordered.append(name)


def _advice(name: str, fitting: Fitting, match: Match) -> str:
    """Say what to try when none of a module's names is in the file."""
    rename = fitting.suggest_rename(match)
    if list(rename.values()) == [""]:  # only a prefix is in the way, and `parts` can reach past that
        [prefix] = rename
        path = f"{match.weights.path}.{prefix}".lstrip(".")
        return f"Going by names and shapes, try parts={ {name: path} }."
    if rename:
        return f"Going by names and shapes, load_weights(..., rename={rename!r}) would load it."
    names = listed(match.weights.values, 3)
    return f"The file has {names}. Check that it is the right one, or name its entry with parts=."


def _plan_other_entries(
    plan: RestorePlan, tree: Any, wanted: Mapping[str, Any], request: Request, inferred: _Inferred
) -> None:
    entries = {name: value for name, value in request.entries.items() if name != RNG}
    paths = recognising.paths_of_entries(tree, plan.report.source, entries, request.parts, wanted)
    pairs = {}
    for name, path in paths.items():
        saved = recognising.as_state(finding.lookup(tree, path).node)
        pairs[name] = saved, wanted[name]
    left_alone = {name: value for name, value in request.entries.items() if name not in wanted}
    plan_entries(plan, pairs, left_alone)
    inferred.paths |= paths


def _plan_position(plan: RestorePlan, tree: Any, wanted: Mapping[str, Any], inferred: _Inferred) -> None:
    """Find how far the run had got, and have the loaders go on from that epoch."""
    file_name = re.split(r"[/\\]", plan.report.source)[-1]
    inferred.step = run_position.step_of(tree, file_name)
    inferred.epoch = run_position.epoch_of(tree, file_name)
    if inferred.epoch is None:
        return
    for name, value in wanted.items():
        if isinstance(value, ResumableLoader):
            plan.then("object", name, partial(start_at_epoch, value, inferred.epoch.value))
            inferred.loaders.append(name)


def _notes(plan: RestorePlan, inferred: _Inferred, lacking: list[str]) -> list[str]:
    notes = [_count_note("step", inferred.step), _count_note("epoch", inferred.epoch)]
    for name, path in inferred.paths.items():
        if path:
            notes.append(f'{name} from "{path}"')
        else:
            notes.append(f"{name} from the whole file")
    notes += [f"{name} matched by {how}" for name, how in plan.matched_by.items()]
    notes += [f"{name} goes on at the start of that epoch" for name in inferred.loaders]
    notes.append(f"it could not supply: {listed([*lacking, 'the random state', 'the position within an epoch'], 20)}")
    notes += plan.casts()
    if inferred.reordered and "position" in plan.matched_by.values():
        modules = listed(inferred.reordered)
        notes.append(f"{modules} declares its parameters in another order, so positions may be wrong")
    return notes


def _count_note(what: str, count: Count | None) -> str:
    if count is None:
        return f"no {what} found, so it is 0"
    return f"{what} {count.value}, from {count.origin}"
