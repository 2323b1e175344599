"""Restoring live objects from another tool's checkpoint, or from several files, whose entries are recognised first."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from torchkeep.checkpoint import entry_sources
from torchkeep.checkpoint.entry_sources import LiveEntries, Source, SourceFile
from torchkeep.checkpoint.restoring import Prepared, check_plan
from torchkeep.errors import MismatchError, UsageError, warn_inexact
from torchkeep.foreign import run_position, series_names
from torchkeep.foreign.run_position import Count, Position, value_of
from torchkeep.loader.resumable import ResumableLoader, start_at_epoch
from torchkeep.names import listed
from torchkeep.state.plan import RestorePlan
from torchkeep.state.report import LoadReport
from torchkeep.state.restore import plan_entries
from torchkeep.weights import finding
from torchkeep.weights.finding import AVERAGE_COUNTER, Weights


class Corrections(NamedTuple):
    """What the user says has been completed, whatever the files do."""

    step: int | None = None
    epoch: int | None = None


@dataclass
class Save:
    """The files that were written at one point of a run, the main one first."""

    files: Sequence[SourceFile]
    names: Collection[str] | None = None
    """The entries that the user has mapped to it. With `None` it gives whatever it has."""
    is_of_a_series: bool = False
    """Whether it was picked from a folder, and not named itself."""
    step: Count | None = None
    """Its step, if a look at the whole series has settled that."""

    def sources(self, entries: LiveEntries) -> dict[str, Source]:
        if self.names is None:
            return entry_sources.find(self.files, entries.wanted, entries)
        if self.is_of_a_series:
            return entry_sources.find(self.files, self.names, entries)
        return entry_sources.find_in_given_file(self.files[0], self.names, entries)


@dataclass
class _Inferred:
    """What was made of the files. The user is told all of it, since any of it may be a wrong guess."""

    sources: dict[str, Source]
    position: Position
    loaders: list[str] = field(default_factory=list)
    """The loaders that are put at the start of that epoch."""
    reordered: list[str] = field(default_factory=list)
    """The modules that declare their names in another order than the file has them."""
    counters: list[str] = field(default_factory=list)
    """The counts of averages that are set to the step, since their files have none."""
    other_steps: list[str] = field(default_factory=list)
    """A note for each file that is at another step than the one that is taken."""


def prepare(saves: Sequence[Save], entries: LiveEntries, corrections: Corrections) -> Prepared:
    """Do for other tools' files what `restoring.prepare` does for ours, and warn that it is not exact.

    The first of the `saves` that has a step gives the position. An entry that the files lack is no error, since few
    have everything, unless the user has mapped it to one. An entry that does not fit is an error.
    """
    request, main = entries.request, saves[0].files[0]
    with request.communicator.together("matching a checkpoint"):
        _refuse_unknown_names(saves, entries)
        inferred = _infer(saves, entries, corrections)
        files = _files_of(inferred.sources.values()) or [main]
        label = " and ".join(file.label for file in files)
        plan = RestorePlan(LoadReport(label), request.entries, request.gradients)
        _plan_entries(plan, entries, inferred)
    problems = check_plan(plan, request.communicator, request.strict)

    lacking = [name for name in entries.wanted if name not in inferred.sources and name not in inferred.loaders]
    notes = _notes(plan, inferred, lacking, is_mapped=saves[0].names is not None)
    plan.report.missing += lacking
    plan.report.notes += notes
    what = "another tool's checkpoint" if all(file.opened.stored is None for file in files) else "entry by entry"
    inferences = "".join(f"\n  {note}" for note in notes)
    warn_inexact(
        f"Continuing from {label}, {what}, so not exactly:{inferences}{problems}\n"
        "If any of that is wrong, correct it with step=, epoch= or parts=."
    )

    step, epoch = inferred.position.step, inferred.position.epoch
    return Prepared(plan, main.store.location(), value_of(step) or 0, value_of(epoch))


def plan_epoch(plan: RestorePlan, wanted: Mapping[str, Any], epoch: int) -> list[str]:
    """Have the loaders among these entries go on at the start of an epoch, and return their names."""
    loaders = [name for name, value in wanted.items() if isinstance(value, ResumableLoader)]
    for name in loaders:
        plan.then("object", name, partial(start_at_epoch, wanted[name], epoch))
    return loaders


def _refuse_unknown_names(saves: Sequence[Save], entries: LiveEntries) -> None:
    """`parts` has to name live entries. `without` may also name something that only the file has."""
    request, tree = entries.request, saves[0].files[0].tree
    not_in_file = [name for name in request.without if finding.lookup(tree, name).rest]
    mapped = [name for save in saves for name in save.names or ()]
    if request.communicator.size > 1:  # another rank may have the entry
        mapped = []
    for name in [*request.parts, *not_in_file, *mapped]:
        if name not in request.entries:
            raise UsageError(f"{name!r} is not an entry of the state, which has {listed(request.entries, 20)}.")


def _files_of(sources: Iterable[Source]) -> list[SourceFile]:
    return list(dict.fromkeys(source.file for source in sources))


def _infer(saves: Sequence[Save], entries: LiveEntries, corrections: Corrections) -> _Inferred:
    sources: dict[str, Source] = {}
    for save in saves:
        sources |= save.sources(entries)
        for name in save.names or ():
            is_lacking = name in entries.wanted and name not in sources
            if is_lacking and not isinstance(entries.wanted[name], ResumableLoader):
                file = save.files[0]
                raise MismatchError(
                    f"{file.label} has nothing for {name}. It has {listed(finding.members(file.tree), 10)}. "
                    f"Say which of those it is with parts=, or leave {name} out of initial=."
                )

    # A teacher's file is of another run, so neither its step nor its optimizer says anything about this one.
    in_use = _files_of(sources[name] for name in sources if not entries.stands_still(name))
    telling = [save for save in saves if save.names is None or not all(map(entries.stands_still, save.names))]
    positions = {save.files[0].label: _position_of(save, in_use, entries) for save in telling}
    steps = {label: position.step for label, position in positions.items() if position.step is not None}
    step = next(iter(steps.values()), None)
    epoch = next((position.epoch for position in positions.values() if position.epoch is not None), None)
    updates = next((position.updates for position in positions.values()), None)
    other_steps = [
        f"{label} is at step {own.value}" for label, own in steps.items() if step and own.value != step.value
    ]

    if corrections.step is not None:
        step, updates = Count(corrections.step, "step="), None
    if corrections.epoch is not None:
        epoch = Count(corrections.epoch, "epoch=")
    return _Inferred(sources, Position(step, epoch, updates), other_steps=other_steps)


def _position_of(save: Save, in_use: list[SourceFile], entries: LiveEntries) -> Position:
    main = save.files[0]
    if main.opened.stored is not None:
        manifest = main.opened.stored.manifest
        epoch = None if manifest.epoch is None else Count(manifest.epoch, "its manifest")
        return Position(Count(manifest.step, "its manifest"), epoch)
    trees, batches = [file.tree for file in in_use], _batches_per_epoch(entries)

    def position_in(file: SourceFile) -> Position:
        return run_position.position_in(file.tree, series_names.last_name(file.label), trees, batches)

    position = position_in(main)
    step, epoch = save.step or position.step, position.epoch
    for sibling in save.files[1:]:  # the file that the user has named may hold nothing but weights
        if sibling in in_use and position.written == (None, None):
            other = position_in(sibling)
            step, epoch = step or _told_by(sibling, other.step), epoch or _told_by(sibling, other.epoch)
    return position._replace(step=step, epoch=epoch)


def _told_by(file: SourceFile, count: Count | None) -> Count | None:
    if count is None:
        return None
    return count._replace(origin=f"{count.origin} (in {file.label})")


def _batches_per_epoch(entries: LiveEntries) -> int | None:
    for value in entries.all.values():
        if isinstance(value, ResumableLoader):
            with suppress(TypeError, AttributeError, NotImplementedError):  # a stream, or a sampler not yet iterated
                return len(value)
    return None


def _plan_entries(plan: RestorePlan, entries: LiveEntries, inferred: _Inferred) -> None:
    step = value_of(inferred.position.step)
    pairs = {}
    for name, source in inferred.sources.items():
        saved = source.saved
        if isinstance(saved, Weights) and name in entries.modules:
            _plan_module(plan, name, source, entries, inferred)
            continue
        if isinstance(saved, Weights):
            average = entries.averages[name]
            saved = average.state_from(entries.fittings[name].match(saved), step, name, plan.report)
            inferred.counters += [f"{name}.{key}" for key in average.counters if step is not None]
        pairs[name] = saved, entries.request.entries[name]
    left_alone = {name: value for name, value in entries.request.entries.items() if name not in inferred.sources}
    plan_entries(plan, pairs, left_alone)
    if inferred.position.epoch is not None:
        without_state = {name: value for name, value in entries.wanted.items() if name not in inferred.sources}
        inferred.loaders = plan_epoch(plan, without_state, inferred.position.epoch.value)


def _plan_module(plan: RestorePlan, name: str, source: Source, entries: LiveEntries, inferred: _Inferred) -> None:
    fitting, weights, step = entries.fittings[name], source.saved, inferred.position.step
    if step and AVERAGE_COUNTER in fitting.live and AVERAGE_COUNTER not in weights.values:
        # At 0, an `AveragedModel` would replace the average with the model at its next update.
        weights = replace(weights, values={**weights.values, AVERAGE_COUNTER: torch.tensor(step.value)})
        inferred.counters.append(f"{name}.{AVERAGE_COUNTER}")
    match = fitting.match(weights)
    fitting.add_to_plan(plan, match, prefix=f"{name}.")
    if fitting.has_another_order(match, file_keeps_order="torch.save" in source.file.opened.format):
        inferred.reordered.append(name)


def _notes(plan: RestorePlan, inferred: _Inferred, lacking: list[str], is_mapped: bool) -> list[str]:
    step, epoch, updates, _ = inferred.position
    notes = [_count_note("step", step), _count_note("epoch", epoch), *inferred.other_steps]
    if updates and updates != value_of(step):
        notes.append(f"the optimizer's own count is {updates}; if that is the run's step, pass step={updates}")
    has_several_files = len(_files_of(inferred.sources.values())) > 1
    for name, source in inferred.sources.items():
        if has_several_files:
            notes.append(f"{name} from " + (f'"{source.path}" in ' if source.path else "") + source.file.label)
        elif source.path:
            notes.append(f'{name} from "{source.path}"')
        else:
            notes.append(f"{name} from the whole file")
    notes += [f"{name} matched by {how}" for name, how in plan.matched_by.items()]
    notes += [f"{name} is set to the step, since the file has no such count" for name in inferred.counters]
    notes += [f"{name} goes on at the start of that epoch" for name in inferred.loaders]
    if is_mapped and lacking:
        notes.append(f"initial= gives no state for: {listed(lacking, 20)}")
        lacking = []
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
