"""Preparing to restore live objects from a torchkeep checkpoint: match the entries, check the fit, verify the bytes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.checkpoint.opening import saved_entry
from torchkeep.distributed.communicator import Communicator
from torchkeep.errors import MismatchError, UsageError, warn_inexact
from torchkeep.loader.resumable import ResumableLoader, note_saved_ranks
from torchkeep.loader.torchdata_private import continue_as_entry, is_stateful_loader
from torchkeep.manifest.manifest import Manifest
from torchkeep.names import listed
from torchkeep.state import live
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.plan import RestorePlan
from torchkeep.state.report import LoadReport, prefixes, problem_lines
from torchkeep.state.restore import plan_entries
from torchkeep.storage.store import Location

RNG = "rng"
"""The name of the entry that holds the global random generators."""


@dataclass(frozen=True)
class Request:
    """What to restore, and how closely it must fit."""

    entries: Mapping[str, Any]
    """The live state."""
    without: Collection[str]
    parts: Mapping[str, str]
    """For a live entry, its name in the checkpoint, where the two differ."""
    strict: bool
    gradients: GradientWatch
    communicator: Communicator
    rank: int
    """Whose values to take. It is this process's rank in the world, even if it resumes alone among several."""


@dataclass(frozen=True)
class Prepared:
    """A checkpoint that is matched and verified. Applying its plan is all that is left to do."""

    plan: RestorePlan
    path: Location
    step: int
    epoch: int | None
    manifest: Manifest | None = None
    """It is `None` for another tool's checkpoint."""


def prepare(checkpoint: StoredCheckpoint, request: Request) -> Prepared:
    """Check names, shapes and hashes, on all ranks together. Nothing live changes until the plan is applied."""
    communicator, manifest = request.communicator, checkpoint.manifest
    with communicator.together("matching a checkpoint"):
        if communicator.is_rank_0:
            checkpoint.check_sizes()
        _refuse_unknown_names(checkpoint, request)
        plan = _make_plan(checkpoint, request)
    problems = check_plan(plan, communicator, request.strict)

    if problems:
        warn_inexact(f"Only part of {checkpoint.path} fits the state, so the run does not continue exactly.{problems}")
    for cast in plan.casts():
        plan.report.notes.append(cast)
        warn_inexact(
            f"{checkpoint.path} does not continue exactly, as some tensors were {cast}. "
            "To be exact, build them in the saved dtype."
        )
    if manifest.world_size != communicator.size and RNG in manifest.entries:
        warn_inexact(
            f"The number of ranks was {manifest.world_size} when {checkpoint.path} was saved and is "
            f"{communicator.size}, so the resume is not exact. "
            "What the ranks shared is restored whole, but not what each had of its own, such as its random state."
        )
    if RNG not in request.without and RNG not in manifest.entries:
        plan.report.notes.append("the file has no random state, so the generators are as they were")
    return Prepared(plan, checkpoint.path, manifest.step, manifest.epoch, manifest)


def check_plan(plan: RestorePlan, communicator: Communicator, strict: bool) -> str:
    """Refuse a plan that does not fit well enough, and verify the hashes of one that does.

    Returns the lines on what does not fit, each after a line break. The text is empty if everything fits.
    """
    report = plan.report
    _excuse_names_of_other_ranks(report, communicator)
    report.notes += [note for note, names in plan.advice.items() if not names.isdisjoint(report.unexpected)]
    lines = [*problem_lines(report), *(f"  {note}" for note in report.notes)]
    problems = "".join(f"\n{line}" for line in lines)
    with communicator.together("verifying a checkpoint"):
        if len(plan.engine_ranks) > communicator.size:
            raise UsageError(
                f"The DeepSpeed engine is sharded over {len(plan.engine_ranks)} ranks, so {communicator.size} cannot "
                f"load {report.source} into it. Have all of them resume together, without collective=False or group=."
            )
        if problems and strict:
            raise MismatchError(
                f"{report.source} does not fit the state, so nothing was loaded.{problems}\n"
                "For this one start, pass strict=False to restore what fits, or without=[...] to leave entries alone."
            )
        # The random state fits any script, so it is enough only if nothing else was asked for.
        loads_only_generators = all(name == RNG for name in report.loaded)
        if not report.loaded or (problems and loads_only_generators):
            raise MismatchError(
                f"Nothing in {report.source} fits the state.{problems}\n"
                'If it has the entries under other names, map them, as in parts={"model": "its_name"}.'
            )
        plan.transfer.verify()
    return problems


def _refuse_unknown_names(checkpoint: StoredCheckpoint, request: Request) -> None:
    stored = checkpoint.manifest.entries
    is_alone = request.communicator.size == 1  # otherwise another rank may have the entry
    for name in request.without:
        if is_alone and name not in request.entries and name not in stored:
            raise UsageError(
                f"without= names {name!r}, but the entries are {listed({**request.entries, **stored}, 20)}."
            )
    for name, source in request.parts.items():
        if name not in request.entries:
            raise UsageError(f"parts= names {name!r}, but the state's entries are {listed(request.entries, 20)}.")
        if source not in stored:
            raise MismatchError(f"{checkpoint.path} has no entry {source!r}. It has {listed(stored, 20)}.")


def _make_plan(checkpoint: StoredCheckpoint, request: Request) -> RestorePlan:
    stored = checkpoint.manifest.entries
    source_of = {name: request.parts.get(name, name) for name in request.entries}
    wanted = {name: source for name, source in source_of.items() if name not in request.without}
    if request.rank >= checkpoint.manifest.world_size:  # or it would draw the same numbers as another rank
        wanted.pop(RNG, None)
    pairs = {}
    for name, source in wanted.items():
        if source in stored:
            tree = saved_entry(checkpoint, source, request.rank)
            if tree is not None:  # an entry of which each rank has its own may have nothing for this one
                pairs[name] = tree, request.entries[name]

    report = LoadReport(str(checkpoint.path))
    report.missing = [name for name in wanted if name not in pairs and name != RNG]
    accounted_for = {*source_of.values(), *request.parts, *request.without}
    report.unexpected = [name for name in stored if name not in accounted_for]
    # Parameters are looked up under the names that their entries have in the file, too.
    renamed = {source: request.entries[name] for name, source in request.parts.items()}
    plan = RestorePlan(report, {**request.entries, **renamed}, request.gradients)
    left_alone = {name: value for name, value in request.entries.items() if name not in pairs}
    if checkpoint.manifest.world_size != request.communicator.size:
        for tree, entry in pairs.values():
            if isinstance(entry, ResumableLoader):
                note_saved_ranks(getattr(tree, "state", None), checkpoint.manifest.world_size)
    plan_entries(plan, pairs, left_alone)
    for path, value in live.walk({name: entry for name, (_, entry) in pairs.items()}):
        if is_stateful_loader(value):
            plan.load_by("object", path, partial(continue_as_entry, value, path))
    return plan


def _excuse_names_of_other_ranks(report: LoadReport, communicator: Communicator) -> None:
    """A name is not unexpected if another rank has it, as a pipeline's other stages do."""
    if communicator.size == 1:
        return
    [any_has_unexpected] = communicator.maximum("comparing names", [bool(report.unexpected)])
    if not any_has_unexpected:
        return
    gathered = communicator.distinct({"names": [*report.loaded, *report.mismatched]})
    known: set[str] = set()
    for _, names in gathered.get("names", []):  # only rank 0 gets any
        for name in names:
            known.update([name, *prefixes(name)])
    known = set(communicator.broadcast(list(known)))
    report.unexpected = [name for name in report.unexpected if name not in known]
