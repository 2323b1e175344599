"""Running the user's training command in a scratch directory, afresh or from the checkpoints of an earlier run."""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkeep import progress
from torchkeep.catalog.copying import runs_under
from torchkeep.catalog.listing import StoredCheckpoint, scan
from torchkeep.check.probe import EpochPlace, Orders
from torchkeep.errors import UsageError
from torchkeep.manifest.filenames import step_of_folder
from torchkeep.state.unsaved import LossWarning
from torchkeep.storage.locate import store_at

PLACEHOLDER = "{dir}"

_POLL_SECONDS = 0.5
_SECONDS_TO_TERMINATE = 30
_LOG_TAIL_BYTES = 8000
_LOG_TAIL_LINES = 40

CheckpointsByRun = dict[str, list[StoredCheckpoint]]
"""A script may have several Checkpointers. For the path of each one's run in the directory, oldest first."""


@dataclass(frozen=True)
class ScriptRun:
    """What one execution of the command left behind."""

    directory: Path
    checkpoints: CheckpointsByRun
    left_out: dict[str, str]
    """For each kind of thing that the script made and did not put in its state, the name of its class."""
    unsaved: list[LossWarning]
    """The warnings that it got of attributes that training changes and that are not saved."""
    places: dict[str, dict[int, EpochPlace]]
    """For each run and step, where in the data that save fell, if that is known."""


@dataclass(frozen=True)
class StartingPoint:
    """Where an execution of the command resumes, and where it stops."""

    directory: Path
    """The directory of the earlier execution, of which this one gets a copy."""
    checkpoints: CheckpointsByRun
    """The only checkpoints that are copied with it."""
    until: Mapping[str, int]
    """For a run's path in the directory, the step at which to end the script."""


def run_script(
    command: Sequence[str], scratch: Path, name: str, saves: int | None, resume: StartingPoint | None = None
) -> ScriptRun:
    """Run the command for `saves`, which is as in `Orders`. `name` is what messages and files call this execution."""
    # Every execution gets the same path and is moved afterwards, since a state may hold the path.
    directory = scratch / "run"
    until: Mapping[str, int] = {}
    if resume is None:
        directory.mkdir()
    else:
        _copy_directory(resume, directory)
        until = resume.until
    log_file = scratch / f"{name}.log"
    notes_file = scratch / f"{name}.notes"
    notes_file.touch()

    orders = Orders(str(directory), str(notes_file), saves, until)
    words = [word.replace(PLACEHOLDER, str(directory)) for word in command]
    process = _start(words, {**os.environ, **orders.as_environment()}, log_file)
    try:
        _wait_with_progress(process, directory, f"The {name}")
    finally:
        _terminate(process)

    notes = [json.loads(line) for line in notes_file.read_text(encoding="utf-8").splitlines()]
    # Once the probe has told the script to stop, its exit status says nothing about its checkpoints.
    if process.returncode != 0 and not any(note["stopped"] for note in notes):
        raise UsageError(
            f"The command failed in the {name}, with status {process.returncode}. "
            f"Its output ended:\n{_tail_of(log_file)}"
        )
    left_out = {}
    if notes:
        left_out = notes[-1]["left_out"]
    unsaved = list(dict.fromkeys(LossWarning(*warning) for note in notes for warning in note["unsaved"]))
    places: dict[str, dict[int, EpochPlace]] = {}
    for note in notes:
        if "place" in note:
            places.setdefault(note["run"], {})[note["step"]] = EpochPlace(**note["place"])
    directory = directory.rename(scratch / name)
    return ScriptRun(directory, _checkpoints_in(directory), left_out, unsaved, places)


def _copy_directory(resume: StartingPoint, destination: Path) -> None:
    wanted = {checkpoint.path for checkpoints in resume.checkpoints.values() for checkpoint in checkpoints}

    def unwanted_checkpoints(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if step_of_folder(name) is not None and Path(folder, name) not in wanted]

    shutil.copytree(resume.directory, destination, symlinks=True, ignore=unwanted_checkpoints)


def _start(words: list[str], environment: dict[str, str], log_file: Path) -> subprocess.Popen[bytes]:
    with log_file.open("wb") as log:
        try:
            return subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise UsageError(f"Cannot start {words[0]}: {error.strerror}. Give a program after `--`.") from None


def _wait_with_progress(process: subprocess.Popen[bytes], directory: Path, label: str) -> None:
    """Wait for the script to end, and meanwhile show how many bytes it has written."""
    with progress.bar(label, None) as advance:
        bytes_seen = _size_of(directory)
        while process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            size = max(bytes_seen, _size_of(directory))
            advance(size - bytes_seen)
            bytes_seen = size


def _terminate(process: subprocess.Popen[bytes]) -> None:
    """End the script if it is still running, as after Ctrl-C."""
    process.terminate()  # a launcher passes this on to its ranks
    try:
        process.wait(_SECONDS_TO_TERMINATE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _size_of(directory: Path) -> int:
    try:
        return sum(path.lstat().st_size for path in directory.rglob("*"))
    except OSError:  # the script has just moved or deleted a file
        return 0


def _tail_of(log_file: Path) -> str:
    with log_file.open("rb") as log:
        log.seek(max(0, log_file.stat().st_size - _LOG_TAIL_BYTES))
        lines = log.read().decode(errors="replace").splitlines()
    if not lines:
        return "  (it printed nothing)"
    return "\n".join(f"  {line}" for line in lines[-_LOG_TAIL_LINES:])


def _checkpoints_in(directory: Path) -> CheckpointsByRun:
    store = store_at(directory)
    return {path or ".": scan(store.at(path)).line for path in runs_under(store)}
