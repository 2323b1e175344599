"""Running a training command in a scratch directory, from nothing or from the start of an earlier run."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkeep import progress
from torchkeep.catalog.copying import runs_under
from torchkeep.catalog.listing import StoredCheckpoint, scan
from torchkeep.check.probe import Orders
from torchkeep.errors import UsageError
from torchkeep.manifest.filenames import step_of_folder
from torchkeep.storage.locate import store_at

PLACEHOLDER = "{dir}"


@dataclass(frozen=True)
class Replay:
    directory: Path
    runs: dict[str, list[StoredCheckpoint]]
    """By their path in the directory, each oldest first."""
    left_out: dict[str, str]


def replay(
    command: Sequence[str],
    scratch: Path,
    name: str,
    saves: int,
    start: tuple[Path, Iterable[StoredCheckpoint]] | None = None,
    until: Mapping[str, int] | None = None,
) -> Replay:
    """`start` is a directory to copy, and the checkpoints of it to take along."""
    # Each gets the same path and is moved afterwards, since a state may hold the path.
    directory, notes, log = scratch / "run", scratch / f"{name}.notes", scratch / f"{name}.log"
    if start is None:
        directory.mkdir()
    else:
        wanted = {found.path for found in start[1]}

        def later(folder: str, names: list[str]) -> list[str]:
            return [each for each in names if step_of_folder(each) is not None and Path(folder, each) not in wanted]

        shutil.copytree(start[0], directory, symlinks=True, ignore=later)
    notes.touch()
    orders = Orders(str(directory), str(notes), saves, until or {})
    words = [word.replace(PLACEHOLDER, str(directory)) for word in command]
    status = _execute(words, {**os.environ, **orders.as_environment()}, log, directory, f"The {name} run")
    said = [json.loads(line) for line in notes.read_text(encoding="utf-8").splitlines()]
    # Once it has been told to stop, how the script takes that says nothing about its checkpoints.
    if status and not any(note["stopped"] for note in said):
        raise UsageError(f"The command failed in the {name} run, with status {status}. Its output ended:\n{_end(log)}")
    kept = directory.rename(scratch / name)
    return Replay(kept, _runs_in(kept), said[-1]["left_out"] if said else {})


def _execute(words: list[str], environment: dict[str, str], log: Path, directory: Path, label: str) -> int:
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        except OSError as error:
            raise UsageError(f"Cannot start {words[0]}: {error.strerror}. Give a program after `--`.") from None
    try:
        with progress.bar(label, None) as advance:
            seen = _size(directory)
            while process.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                size = max(seen, _size(directory))
                advance(size - seen)
                seen = size
    finally:
        process.terminate()  # a launcher passes this on to its ranks
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    return process.returncode


def _size(directory: Path) -> int:
    with suppress(OSError):  # the script is at work in it
        return sum(path.lstat().st_size for path in directory.rglob("*"))
    return 0


def _end(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8000))
        lines = file.read().decode(errors="replace").splitlines()
    return "\n".join(f"  {line}" for line in lines[-40:]) or "  (it printed nothing)"


def _runs_in(directory: Path) -> dict[str, list[StoredCheckpoint]]:
    store = store_at(directory)
    return {path or ".": scan(store.at(path)).line for path in runs_under(store)}
