"""Restoring live objects from one checkpoint: match → verify → copy in."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torchkeep.catalog.listing import Committed
from torchkeep.checkpoint.stored import saved_entry
from torchkeep.errors import MismatchError, UsageError, warn
from torchkeep.manifest.manifest import Manifest
from torchkeep.names.patterns import listed
from torchkeep.names.report import LoadReport, problem_lines
from torchkeep.state.gradients import GradientWatch
from torchkeep.state.restore import Restore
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


@dataclass(frozen=True)
class Prepared:
    """A checkpoint that is matched and verified, and waits for `restore.apply`."""

    restore: Restore
    path: Location
    step: int
    epoch: int | None
    manifest: Manifest | None = None
    """`None` for another tool's."""


def prepare(found: Committed, request: Request) -> Prepared:
    """Check names, shapes and hashes. Nothing live changes until the result is applied."""
    found.check_sizes()
    stored = found.manifest.entries
    source_of = {name: request.parts.get(name, name) for name in request.entries}
    _refuse_unknown_names(found, request)

    report = LoadReport(str(found.path))
    wanted = {name: source for name, source in source_of.items() if name not in request.without}
    report.missing = [name for name, source in wanted.items() if source not in stored and name != RNG]
    claimed = {*source_of.values(), *request.parts, *request.without}
    report.unexpected = [name for name in stored if name not in claimed]
    # Parameters are looked up under the names that their entries have in the file, too.
    renamed = {source: request.entries[name] for name, source in request.parts.items()}
    restore = Restore(report, {**request.entries, **renamed}, request.gradients)
    restore.leave_alone({name: value for name, value in request.entries.items() if wanted.get(name) not in stored})
    restore.entries(
        {
            name: (saved_entry(found, source), request.entries[name])
            for name, source in wanted.items()
            if source in stored
        }
    )

    if problems := judge(restore, request.strict):
        warn(f"Only part of {found.path} fits the state, so the run does not continue exactly.{problems}")
    for cast in restore.casts():
        report.notes.append(cast)
        warn(f"{found.path} does not continue exactly, as some tensors were {cast}.")
    if RNG in wanted and RNG not in stored:
        report.notes.append("the file has no random state, so the generators are as they were")
    return Prepared(restore, found.path, found.manifest.step, found.manifest.epoch, found.manifest)


def judge(restore: Restore, strict: bool) -> str:
    """Refuse a plan that does not fit well enough, and verify one that does. Returns the lines on what does not fit."""
    report = restore.report
    problems = "".join(f"\n{line}" for line in [*problem_lines(report), *(f"  {note}" for note in report.notes)])
    if problems and strict:
        raise MismatchError(
            f"{report.source} does not fit the state, so nothing was loaded.{problems}\n"
            "Pass strict=False to restore what fits, or without=[...] to leave whole entries alone."
        )
    if not any(name != RNG for name in report.loaded) and (problems or not report.loaded):
        raise MismatchError(f"Nothing in {report.source} fits the state.{problems}\nMap entries with parts={{...}}.")
    restore.transfer.verify()
    return problems


def _refuse_unknown_names(found: Committed, request: Request) -> None:
    stored = found.manifest.entries
    for name in request.without:
        if name not in request.entries and name not in stored:
            raise UsageError(
                f"without= names {name!r}, but the entries are {listed({**request.entries, **stored}, 20)}."
            )
    for name, source in request.parts.items():
        if name not in request.entries:
            raise UsageError(f"parts= names {name!r}, but the state's entries are {listed(request.entries, 20)}.")
        if source not in stored:
            raise MismatchError(f"{found.path} has no entry {source!r}. It has {listed(stored, 20)}.")
