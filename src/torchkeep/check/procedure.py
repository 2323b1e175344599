"""Whether a training command resumes exactly: run it unbroken, run it from its first checkpoint, and compare."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from torchkeep.catalog.listing import StoredCheckpoint
from torchkeep.check import causes
from torchkeep.check.replay import PLACEHOLDER, Replay, replay
from torchkeep.checkpoint.opening import saved_entry
from torchkeep.errors import UsageError
from torchkeep.state.stored_names import own_class_name
from torchkeep.tools.comparing import Difference, differences
from torchkeep.tree import Saved, nodes

_READ_AHEAD = r"\.(pass|own|persistent|previews|by_next|maybe_preview|epoch_set_by_user)\b"
_GUESSED = r"\.\(details\)\.zeroed$"
"""Whether a script zeroes its gradients in place is known only from its second step on."""
_BOOKKEEPING = {
    # How far a loader has read ahead is a matter of timing. Its epoch and position count, and so does what it yields.
    own_class_name("ResumableLoader"): _READ_AHEAD,
    # What is logged may be a speed. Where it steers training, that shows in the rest of the state.
    own_class_name("Loops"): rf"{_READ_AHEAD}|^data\.(metrics|logged_sums)\b",
    own_class_name("TrainerState"): r"\btime_elapsed\b|^trainer\.loops\.(?!fit_loop)|\.val_loop\.",
}


@dataclass(frozen=True)
class Compared:
    run: str
    """Its path in the directory."""
    resumed_from: int
    compared: list[int]
    """Steps, up to the first at which something differs."""
    differences: list[Difference]


@dataclass(frozen=True)
class Result:
    verdict: str
    """One of: exact, lost state, not deterministic."""
    runs: list[Compared]
    causes: list[str]
    notes: list[str]


def check(command: Sequence[str], saves: int) -> Result:
    if not any(PLACEHOLDER in word for word in command):
        raise UsageError(
            f"The command has no {PLACEHOLDER}. Put that where the script takes the directory for its checkpoints, "
            f"as in: torchkeep check -- python train.py --out {PLACEHOLDER}"
        )
    with tempfile.TemporaryDirectory(prefix="torchkeep-check-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        unbroken = replay(command, scratch, "unbroken", saves)
        start = _start_of(unbroken)
        copied = unbroken.directory, [found for line in start.values() for found in line]
        ends = {run: line[-1].manifest for run, line in unbroken.runs.items() if line}
        last = max(ends, key=lambda run: ends[run].created)
        until = {last: ends[last].step}
        resumed = replay(command, scratch, "resumed", saves, copied, until)
        runs = _compare(unbroken, resumed, start)
        found = [difference for run in runs for difference in run.differences]
        if not found:
            return Result("exact", runs, [], causes.risks(unbroken.left_out))
        # Both start from the same checkpoint, so a start that is not seeded makes no difference between them.
        unsteady = _compare(resumed, replay(command, scratch, "second resumed", saves, copied, until), start)
        if varying := [difference for run in unsteady for difference in run.differences]:
            return Result("not deterministic", unsteady, causes.of_variation(varying, unbroken.left_out), [])
        return Result("lost state", runs, causes.of_loss(found, unbroken.left_out), [])


def _start_of(unbroken: Replay) -> dict[str, list[StoredCheckpoint]]:
    """What the directory held just before any run in it made its second checkpoint."""
    seconds = [
        (earlier.manifest.step == 0, later.manifest.created)  # step 0 has little to lose, and is the last resort
        for line in unbroken.runs.values()
        for earlier, later in pairwise(line)
        if later.manifest.step > earlier.manifest.step
    ]
    if not seconds:
        saved = "only one checkpoint" if any(unbroken.runs.values()) else "no checkpoint"
        raise UsageError(
            f"The command saved {saved} in {PLACEHOLDER}, and the check needs two: one to resume from and one to "
            "compare. Have it save there with a Checkpointer or KeepCheckpoint, more often or for longer."
        )
    _, moment = min(seconds)
    return {run: [found for found in line if found.manifest.created < moment] for run, line in unbroken.runs.items()}


def _compare(one: Replay, other: Replay, start: dict[str, list[StoredCheckpoint]]) -> list[Compared]:
    runs = []
    for run, copied in start.items():
        if not copied:
            continue
        begin = copied[-1].manifest
        ours, theirs = ({found.manifest.step: found for found in side.runs.get(run, ())} for side in (one, other))
        if not all(found.manifest.descends_from(begin) for step, found in theirs.items() if step > begin.step):
            raise UsageError(
                f"The command started afresh, though {PLACEHOLDER} held step {begin.step}. "
                "The same command must resume: have it call resume(), and leave the directory's contents alone."
            )
        compared = Compared(run, begin.step, [], [])
        for step in sorted(step for step in ours.keys() & theirs.keys() if step > begin.step):
            compared = replace(
                compared, compared=[*compared.compared, step], differences=_differences(ours[step], theirs[step])
            )
            if compared.differences:
                break
        if compared.compared:
            runs.append(compared)
    if not runs:
        raise UsageError(
            f"The runs have no later step in common to compare: one saved {_steps(one)}, and the other "
            f"{_steps(other)}. The same command must resume in {PLACEHOLDER} and count on from resume().step."
        )
    return runs


def _steps(made: Replay) -> str:
    return "; ".join(f"{[found.manifest.step for found in line]} in {run}" for run, line in made.runs.items()) or "none"


def _differences(a: StoredCheckpoint, b: StoredCheckpoint) -> list[Difference]:
    found = differences(a.info(), b.info())
    harmless = {
        entry: [
            _BOOKKEEPING[node.class_name]
            for node in nodes(saved_entry(a, entry))
            if isinstance(node, Saved) and node.class_name in _BOOKKEEPING
        ]
        for entry in {each.entry for each in found} & a.manifest.entries.keys()
    }
    return [each for each in found if not re.search("|".join([_GUESSED, *harmless.get(each.entry, ())]), each.name)]
