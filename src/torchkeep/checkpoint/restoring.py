"""Restoring live objects from one checkpoint: match → verify → copy in."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.checkpoint.opening import saved_entry
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import MismatchError, UsageError, warn
from torchkeep.manifest.manifest import Manifest
from torchkeep.names import listed
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.report import LoadReport, prefixes, problem_lines
from torchkeep.state.restore import RestorePlan, plan_entries
from torchkeep.storage.store import Location

RNG = "rng"


@dataclass(frozen=True)
class Request:
    """What to restore, and how closely it must fit."""

    entries: Mapping[str, Any]
    without: Collection[str]
    parts: Mapping[str, str]
    strict: bool
    gradients: GradientWatch
    team: Communicator
    rank: int
    """Whose values to take. It is this process's rank in the world, if it resumes alone among several."""


@dataclass(frozen=True)
class Prepared:
    """A checkpoint that is matched and verified, and waits for `restore.apply`."""

    restore: RestorePlan
    path: Location
    step: int
    epoch: int | None
    manifest: Manifest | None = None
    """`None` for another tool's."""


def prepare(found: StoredCheckpoint, request: Request) -> Prepared:
    """Check names, shapes and hashes, on all ranks. Nothing live changes until the result is applied."""
    with request.team.together("matching a checkpoint"):
        restore = _plan(found, request)
    problems = judge(restore, request.team, request.strict)
    report, was, now = restore.report, found.manifest.world_size, request.team.size
    if problems:
        warn(f"Only part of {found.path} fits the state, so the run does not continue exactly.{problems}")
    for cast in restore.casts():
        report.notes.append(cast)
        warn(f"{found.path} does not continue exactly, as some tensors were {cast}.")
    if was != now and RNG in found.manifest.entries:
        warn(
            f"The number of ranks was {was} when {found.path} was saved and is {now}, so the resume is not exact. "
            "What the ranks shared is restored whole, but not what each had of its own, such as its random state."
        )
    if RNG not in request.without and RNG not in found.manifest.entries:
        report.notes.append("the file has no random state, so the generators are as they were")
    return Prepared(restore, found.path, found.manifest.step, found.manifest.epoch, found.manifest)


def _plan(found: StoredCheckpoint, request: Request) -> RestorePlan:
    if request.team.leads:
        found.check_sizes()
    source_of = {name: request.parts.get(name, name) for name in request.entries}
    _refuse_unknown_names(found, request)
    wanted = {name: source for name, source in source_of.items() if name not in request.without}
    if request.rank >= found.manifest.world_size:  # or it would draw the same numbers as another rank
        wanted.pop(RNG, None)
    stored = found.manifest.entries
    saved = {name: saved_entry(found, source, request.rank) for name, source in wanted.items() if source in stored}
    saved = {name: tree for name, tree in saved.items() if tree is not None}

    report = LoadReport(str(found.path))
    report.missing = [name for name in wanted if name not in saved and name != RNG]
    claimed = {*source_of.values(), *request.parts, *request.without}
    report.unexpected = [name for name in stored if name not in claimed]
    # Parameters are looked up under the names that their entries have in the file, too.
    renamed = {source: request.entries[name] for name, source in request.parts.items()}
    restore = RestorePlan(report, {**request.entries, **renamed}, request.gradients)
    left_alone = {name: value for name, value in request.entries.items() if name not in saved}
    plan_entries(restore, {name: (tree, request.entries[name]) for name, tree in saved.items()}, left_alone)
    return restore


def judge(restore: RestorePlan, team: Communicator, strict: bool) -> str:
    """Refuse a plan that does not fit well enough, and verify one that does. Returns the lines on what does not fit."""
    report = restore.report
    excuse_others(report, team)
    report.notes += [note for note, names in restore.advice.items() if not names.isdisjoint(report.unexpected)]
    problems = "".join(f"\n{line}" for line in [*problem_lines(report), *(f"  {note}" for note in report.notes)])
    with team.together("verifying a checkpoint"):
        if problems and strict:
            raise MismatchError(
                f"{report.source} does not fit the state, so nothing was loaded.{problems}\n"
                "Pass strict=False to restore what fits, or without=[...] to leave whole entries alone."
            )
        if not any(name != RNG for name in report.loaded) and (problems or not report.loaded):
            raise MismatchError(
                f"Nothing in {report.source} fits the state.{problems}\nMap entries with parts={{...}}."
            )
        restore.transfer.verify()
    return problems


def excuse_others(report: LoadReport, team: Communicator) -> None:
    """A name is not unexpected if another rank has it, as a pipeline's other stages do."""
    if team.size == 1 or not team.maximum("comparing names", [bool(report.unexpected)])[0]:
        return
    taken = team.distinct({"names": [*report.loaded, *report.mismatched]}).get("names", [])
    known = {prefix for _, names in taken for name in names for prefix in (name, *prefixes(name))}
    known = set(team.broadcast(list(known)))
    report.unexpected = [name for name in report.unexpected if name not in known]


def _refuse_unknown_names(found: StoredCheckpoint, request: Request) -> None:
    stored = found.manifest.entries
    for name in request.without:
        if name not in request.entries and name not in stored and request.team.size == 1:
            raise UsageError(
                f"without= names {name!r}, but the entries are {listed({**request.entries, **stored}, 20)}."
            )
    for name, source in request.parts.items():
        if name not in request.entries:
            raise UsageError(f"parts= names {name!r}, but the state's entries are {listed(request.entries, 20)}.")
        if source not in stored:
            raise MismatchError(f"{found.path} has no entry {source!r}. It has {listed(stored, 20)}.")
