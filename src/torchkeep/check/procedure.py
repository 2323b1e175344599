"""The check itself: run the command unbroken, run it again from several of its checkpoints, and compare what follows.

If two differ, a second resumed run tells state that was lost from a script that is not deterministic. The likely
cause is worked out from what differs, and from what the script made and did not save.
"""

import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.check.probe import WANTED, EpochPlace, choose_points, why_not_reached
from torchkeep.check.script_runs import PLACEHOLDER, CheckpointsByRun, ScriptRun, StartingPoint, run_script
from torchkeep.checkpoint.opening import saved_entry
from torchkeep.errors import UsageError
from torchkeep.state.stored_names import own_class_name
from torchkeep.tools import comparing
from torchkeep.tools.comparing import Difference
from torchkeep.tree import Saved, children, nodes

# These match the names of values that may differ although the resume is exact.
_ZEROED_GRADIENTS = r"\.\(details\)\.zeroed$"
"""Whether a script zeroes its gradients in place is known only from its second step on."""
_READ_AHEAD = r"\.(pass|own|attributes|persistent|previews|by_next|maybe_preview|epoch_set_by_user)\b"
"""How far a loader has read ahead is a matter of timing. Its epoch and position count, and so does what it yields."""
_HARMLESS_BY_CLASS = {
    own_class_name("ResumableLoader"): _READ_AHEAD,
    own_class_name("Attributes"): r"\.(episode_start_times?|time_queue)\b",  # gymnasium's RecordEpisodeStatistics
    # A logged value may be a speed. If one steers training, that shows in the rest of the state.
    own_class_name("Loops"): rf"{_READ_AHEAD}|^data\.(metrics|logged_sums)\b",
    own_class_name("TrainerState"): r"\btime_elapsed\b|^trainer\.loops\.(?!fit_loop)|\.val_loop\.",
}

_ADVICE_IF_LEFT_OUT = {
    "optimizer": "The optimizer ({}) is not in the Checkpointer's state, so it starts afresh. Add it.",
    "scheduler": "The scheduler ({}) is not in the Checkpointer's state, so its schedule starts again. Add it.",
    "scaler": "The gradient scaler ({}) is not in the Checkpointer's state, so its scale starts again. Add it.",
    "accumulation count": (
        "Accelerate's count of accumulated batches ({}) is not in the Checkpointer's state, so the "
        'optimizer steps at other batches. Add the accelerator itself, or torchkeep.attributes(accelerator, "step").'
    ),
    "wrapped loader": "The loader is wrapped, but is not in the Checkpointer's state, so it loses its place. Add it.",
    "loader": (
        "The loader ({}) is not wrapped, so a resume in mid-epoch starts the epoch again. "
        "Iterate torchkeep.resumable(loader), and add that to the state."
    ),
}
_OFTEN_UNSAVED = "a generator of the script's own, a second model, a counter or a running average"


@dataclass(frozen=True)
class RunComparison:
    """How one Checkpointer's run differs between two executions. The fields are those of the command's JSON."""

    run: str
    """Its path in the directory."""
    resumed_from: int
    compared: list[int]
    """The steps that were compared, up to the first at which something differs."""
    differences: list[Difference]
    """Those at the last of these steps."""


@dataclass(frozen=True)
class PointResult:
    """What came of one point to resume from. The fields are those of the command's JSON."""

    point: str
    """One of the names in `probe`, such as "an epoch's end"."""
    step: int | None = None
    """That of the checkpoint there, or `None` if the point could not be reached."""
    verdict: str | None = None
    """As for the whole check, or `None` if the point was not tried."""
    reason: str | None = None
    """Why it was not tried."""
    runs: list[RunComparison] = field(default_factory=list)


@dataclass(frozen=True)
class CheckResult:
    """The fields are those of the command's JSON."""

    verdict: str
    """One of: exact, lost state, not deterministic."""
    runs: list[RunComparison]
    """Those of the point that failed, or else of the first checkpoint."""
    causes: list[str]
    """The likeliest comes first."""
    notes: list[str]
    points: list[PointResult] = field(default_factory=list)


def check(command: Sequence[str], saves: int | None) -> CheckResult:
    """Test whether the command resumes exactly. `saves`, if given, is after how many to stop its unbroken run."""
    if not any(PLACEHOLDER in word for word in command):
        raise UsageError(
            f"The command has no {PLACEHOLDER}. Put that where the script takes the directory for its checkpoints, "
            f"as in: torchkeep check -- python train.py --out {PLACEHOLDER}"
        )
    with tempfile.TemporaryDirectory(prefix="torchkeep-check-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        unbroken = run_script(command, scratch, "unbroken run", saves)
        first = _first_checkpoints(unbroken)
        run = _leading_run(first, unbroken)
        first_step = first[run][-1].manifest.step
        places = _places_to_resume_from(unbroken, run, first_step)
        chosen = choose_points(places)

        results: dict[int, CheckResult] = {}
        deciding_step = first_step
        for step in sorted(set(chosen.values())):
            checkpoints = first
            if step != first_step:
                checkpoints = _checkpoints_up_to(unbroken, run, step)
            start = StartingPoint(unbroken.directory, checkpoints, until=_last_save(unbroken))
            results[step] = _resume_and_compare(command, scratch, unbroken, start, step)
            if results[step].verdict != "exact":
                deciding_step = step
                break
        result = replace(results[deciding_step], points=_point_results(chosen, results, places))
        if result.verdict == "exact" and _has_only_idle_models(first, unbroken):
            result.notes.append(
                "No model changed in the steps that were compared, so they say little about training. If the script "
                "starts to learn later, as after filling a replay buffer, have it start sooner, or raise --saves."
            )
        return result


def _has_only_idle_models(first: CheckpointsByRun, unbroken: ScriptRun) -> bool:
    """Tell whether the states have models, and these are in their last checkpoint as they were in their first."""
    has_models = False
    for run in filter(first.get, first):
        start, end = first[run][-1], unbroken.checkpoints[run][-1]
        models = {entry for entry in start.manifest.entries if _holds_a_model(saved_entry(start, entry))}
        if not models:
            continue
        has_models = True
        if any(each.entry in models and each.kind == "values" for each in _differences_that_matter(start, end)):
            return False
    return has_models


def _holds_a_model(node: object) -> bool:
    if isinstance(node, Saved) and node.kind == "module":
        return True
    return any(map(_holds_a_model, children(node).values()))


def _resume_and_compare(
    command: Sequence[str], scratch: Path, unbroken: ScriptRun, start: StartingPoint, step: int
) -> CheckResult:
    """Return the verdict on a resume from one point."""
    most_saves = max(map(len, unbroken.checkpoints.values()))  # this ends a script that never gets to the last step
    resumed = run_script(command, scratch, f"resumed run from step {step}", most_saves, start)
    against_unbroken = _compare(unbroken, resumed, start)
    differences = _all_differences(against_unbroken)
    unsaved = [warning.message for warning in unbroken.unsaved]
    if not differences:
        shutil.rmtree(resumed.directory)  # the next point needs the room
        return CheckResult("exact", against_unbroken, causes=[], notes=_risks(unbroken.left_out) + unsaved)

    # Both resumed runs start from the same checkpoint, so they agree even if the script's start is not seeded.
    resumed_again = run_script(command, scratch, f"second resumed run from step {step}", most_saves, start)
    between_resumed = _compare(resumed, resumed_again, start)
    variations = _all_differences(between_resumed)
    if variations:
        causes = unsaved + _causes_of_variation(variations, unbroken.left_out)
        return CheckResult("not deterministic", between_resumed, causes, notes=[])
    return CheckResult("lost state", against_unbroken, _causes_of_lost_state(differences, unbroken), notes=[])


def _point_results(
    chosen: Mapping[str, int], results: Mapping[int, CheckResult], places: Mapping[int, EpochPlace | None]
) -> list[PointResult]:
    """Return the points that were reached, in the order of their steps, and then those that were not."""
    reached = []
    for point, step in sorted(chosen.items(), key=lambda pair: pair[1]):
        if step in results:
            reached.append(PointResult(point, step, results[step].verdict, runs=results[step].runs))
        else:
            reached.append(PointResult(point, step, reason="an earlier point had failed"))
    missed = [point for point in WANTED if point not in chosen]
    return reached + [PointResult(point, reason=why_not_reached(point, places)) for point in missed]


def _leading_run(first: CheckpointsByRun, unbroken: ScriptRun) -> str:
    """The run whose checkpoints are the points to resume from. Of several, it is the one that saves most often."""
    return max((run for run in first if first[run]), key=lambda run: len(unbroken.checkpoints[run]))


def _places_to_resume_from(unbroken: ScriptRun, run: str, first_step: int) -> dict[int, EpochPlace | None]:
    """The run's steps, each with its place in the data. The last is left out, since none follows it to compare."""
    steps = sorted({checkpoint.manifest.step for checkpoint in unbroken.checkpoints[run]})
    later_steps = [step for step in steps[:-1] if step > first_step]
    return {step: unbroken.places.get(run, {}).get(step) for step in [first_step, *later_steps]}


def _checkpoints_up_to(unbroken: ScriptRun, run: str, step: int) -> CheckpointsByRun:
    """The checkpoints that the directory held once `run` had saved this step, and before any run had gone past it."""
    saved_at = max(each.manifest.created for each in unbroken.checkpoints[run] if each.manifest.step == step)
    manifests = [each.manifest for checkpoints in unbroken.checkpoints.values() for each in checkpoints]
    cutoff = min(each.created for each in manifests if each.created > saved_at and each.step > step)
    return _created_before(cutoff, unbroken)


def _created_before(cutoff: str, unbroken: ScriptRun) -> CheckpointsByRun:
    return {
        run: [checkpoint for checkpoint in checkpoints if checkpoint.manifest.created < cutoff]
        for run, checkpoints in unbroken.checkpoints.items()
    }


def _first_checkpoints(unbroken: ScriptRun) -> CheckpointsByRun:
    """The checkpoints that the directory held just before any run in it saved its second step."""
    saves_after_step_0 = []
    saves_after_training = []
    for checkpoints in unbroken.checkpoints.values():
        for earlier, later in pairwise(checkpoint.manifest for checkpoint in checkpoints):
            if later.step <= earlier.step:
                continue
            if earlier.step == 0:
                saves_after_step_0.append(later.created)
            else:
                saves_after_training.append(later.created)
    # Step 0 has little state to lose, so resuming from it is the last resort.
    moments = saves_after_training or saves_after_step_0
    if not moments:
        saved = "only one checkpoint" if any(unbroken.checkpoints.values()) else "no checkpoint"
        raise UsageError(
            f"The command saved {saved} in {PLACEHOLDER}, and the check needs two: one to resume from and one to "
            "compare. Have it save there through torchkeep, more often or for longer."
        )
    return _created_before(min(moments), unbroken)


def _last_save(unbroken: ScriptRun) -> dict[str, int]:
    """The run that saved last, with its step. A resumed script need go no further, having nothing to compare with."""
    newest = {run: checkpoints[-1].manifest for run, checkpoints in unbroken.checkpoints.items() if checkpoints}
    last_run = max(newest, key=lambda run: newest[run].created)
    return {last_run: newest[last_run].step}


def _compare(reference: ScriptRun, resumed: ScriptRun, start: StartingPoint) -> list[RunComparison]:
    comparisons = []
    for run, copied in start.checkpoints.items():
        if not copied:
            continue
        comparison = _compare_run(run, copied[-1], reference, resumed)
        if comparison.compared:
            comparisons.append(comparison)
    if not comparisons:
        raise UsageError(
            f"The runs have no later step in common to compare: one saved {_format_steps(reference)}, and the other "
            f"{_format_steps(resumed)}. The same command must resume in {PLACEHOLDER}, and count on from there."
        )
    return comparisons


def _compare_run(run: str, resumed_from: StoredCheckpoint, reference: ScriptRun, resumed: ScriptRun) -> RunComparison:
    """Compare the checkpoints that both executions saved after `resumed_from`, until two differ."""
    first_step = resumed_from.manifest.step
    expected = _checkpoints_after(first_step, reference, run)
    actual = _checkpoints_after(first_step, resumed, run)
    if not all(checkpoint.manifest.descends_from(resumed_from.manifest) for checkpoint in actual.values()):
        raise UsageError(
            f"The command started afresh, though {PLACEHOLDER} held step {first_step}. "
            "The same command must resume, and leave the directory's contents alone: have it call resume() or, with "
            'Lightning, pass ckpt_path="last" to fit().'
        )
    compared = []
    differences = []
    for step in sorted(expected.keys() & actual.keys()):
        compared.append(step)
        differences = _differences_that_matter(expected[step], actual[step])
        if differences:
            break
    return RunComparison(run, first_step, compared, differences)


def _checkpoints_after(step: int, script_run: ScriptRun, run: str) -> dict[int, StoredCheckpoint]:
    checkpoints = script_run.checkpoints.get(run, [])
    return {checkpoint.manifest.step: checkpoint for checkpoint in checkpoints if checkpoint.manifest.step > step}


def _format_steps(script_run: ScriptRun) -> str:
    parts = []
    for run, checkpoints in script_run.checkpoints.items():
        steps = [checkpoint.manifest.step for checkpoint in checkpoints]
        parts.append(f"{steps} in {run}")
    return "; ".join(parts) or "none"


def _differences_that_matter(a: StoredCheckpoint, b: StoredCheckpoint) -> list[Difference]:
    differences = comparing.differences(a.info(), b.info())
    entries = {difference.entry for difference in differences}
    harmless = {entry: _harmless_names(a, entry) for entry in entries}
    return [difference for difference in differences if not harmless[difference.entry].search(difference.name)]


def _harmless_names(checkpoint: StoredCheckpoint, entry: str) -> re.Pattern[str]:
    """A pattern for the names in an entry that may differ, going by the classes of the objects that it holds."""
    patterns = [_ZEROED_GRADIENTS]
    if entry in checkpoint.manifest.entries:
        for node in nodes(saved_entry(checkpoint, entry)):
            if isinstance(node, Saved) and node.class_name in _HARMLESS_BY_CLASS:
                patterns.append(_HARMLESS_BY_CLASS[node.class_name])
    return re.compile("|".join(patterns))


def _all_differences(comparisons: list[RunComparison]) -> list[Difference]:
    return [difference for comparison in comparisons for difference in comparison.differences]


def _causes_of_lost_state(differences: list[Difference], unbroken: ScriptRun) -> list[str]:
    left_out = unbroken.left_out
    advice = _advice_by_kind(left_out)
    # An object that was left out whole has its own advice, and its attributes need none.
    unsaved = [warning.message for warning in unbroken.unsaved if warning.owner_class not in left_out.values()]
    # A scheduler that was left out is the likeliest cause if the learning rate differs, and else the least likely.
    about_scheduler = [text for kind, text in advice.items() if kind == "scheduler"]
    about_others = [text for kind, text in advice.items() if kind != "scheduler"]
    if any(difference.name.endswith(".lr") for difference in differences):
        if not about_scheduler and "accumulation count" not in left_out:
            about_scheduler = [_why_the_rate_differs(differences)]
        return unsaved + about_scheduler + about_others
    if advice or unsaved:
        return about_others + unsaved + about_scheduler
    if any(difference.entry == "rng" for difference in differences):
        return [
            "The random generators differ, so the script seeds or draws from them after the resume, or repeats or "
            "skips work there, such as a validation. Seed before the resume, and go on from the step that it gives."
        ]
    return [
        f"Something that training changes is not in the state, or is reset after the resume: {_OFTEN_UNSAVED}. "
        "Add it to the state."
    ]


def _why_the_rate_differs(differences: list[Difference]) -> str:
    if any(difference.name.endswith(".last_epoch") for difference in differences):
        return (
            "The scheduler is saved, but has taken another number of steps, so after the resume the script repeats or "
            "skips a call to its step(). Step it after each batch, or after an epoch's last, and before the save."
        )
    return "The learning rate differs, so the scheduler or counter that sets it is not saved. Add it."


def _causes_of_variation(differences: list[Difference], left_out: Mapping[str, str]) -> list[str]:
    if all(difference.kind == "value" and difference.entry != "rng" for difference in differences):
        return [
            "Only plain values differ, and no tensor, but no later step was compared. If they are times or the like, "
            "leave them out of the state, as attributes(obj, skip=[...]) can, and check again."
        ]
    return [
        f"Something that is neither seeded nor in the state takes part: {_OFTEN_UNSAVED}. Add it to the state.",
        "Or the arithmetic varies, as on a GPU. Check with torch.use_deterministic_algorithms(True), or on the CPU.",
        *_advice_by_kind(left_out).values(),
    ]


def _advice_by_kind(left_out: Mapping[str, str]) -> dict[str, str]:
    return {kind: _ADVICE_IF_LEFT_OUT[kind].format(class_name) for kind, class_name in left_out.items()}


def _risks(left_out: Mapping[str, str]) -> list[str]:
    """Warn of omissions that a few checkpoints may not show, such as a schedule whose first drop is far off."""
    return [
        f"The {kind} ({name}) seems not to be in the state. That made no difference at these steps, but may at others."
        for kind, name in left_out.items()
    ]
