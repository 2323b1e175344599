"""The `checkpoint-N` folder into which subclasses and callbacks write files of their own, and from which they read.

It is a draft: a save takes its files into the checkpoint and removes it, and a resume makes it again.
"""

import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from torchkeep.errors import DamagedError, StorageError

log = logging.getLogger("torchkeep")

_MARK = ".torchkeep-draft"
"""Only a folder with this file in it is ever removed."""


def step_folders(output_dir: Path) -> Iterator[tuple[int, Path]]:
    """Yield each `checkpoint-N` with its step, the furthest first."""
    found = [(re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in output_dir.glob("checkpoint-*")]
    yield from sorted(((int(match[1]), path) for match, path in found if match and path.is_dir()), reverse=True)


def is_draft(folder: Path) -> bool:
    return os.path.exists(folder / _MARK)


def files_in(folder: Path) -> dict[str, bytes]:
    """The contents of each file at any depth, by its path from the folder."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _MARK)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class DraftFolder:
    """The entry that holds those files.

    Args:
        is_keeper: Whether this is the one process on its machine that reads, writes and removes them.
    """

    def __init__(self, output_dir: str, is_keeper: bool) -> None:
        self._output_dir, self._is_keeper = Path(output_dir), is_keeper
        self._open: list[Path] = []
        """The drafts that exist. The last is the one to save."""
        self._was_marked = False
        self.loaded: Mapping[str, bytes] = {}

    def open(self, step: int) -> Path:
        """A folder that a callback has filled already is used as it is. It gets no mark, so it stays."""
        path = self._output_dir / f"checkpoint-{step}"
        if self._is_keeper:
            # It appears with its mark, since another machine may be making it too.
            marked = self._output_dir / f".draft-{uuid.uuid4().hex}"
            marked.mkdir(parents=True)
            (marked / _MARK).touch()
            try:
                marked.rename(path)
            except OSError:
                shutil.rmtree(marked)
        self._open.append(path)
        self._was_marked = is_draft(path)
        return path

    def is_open_at(self, path: object) -> bool:
        return isinstance(path, str | Path) and Path(path) in self._open

    def hand_back(self, step: int) -> Path:
        """Write the files that were loaded last."""
        folder = self.open(step)
        for name, contents in self.loaded.items() if self._is_keeper else ():
            relative = PurePosixPath(name)
            if relative.is_absolute() or ".." in relative.parts:
                raise DamagedError(f"A checkpoint has a file named {name!r}, which would lie outside {folder}.")
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / relative).write_bytes(contents)
        self.loaded = {}
        return folder

    def remove(self) -> None:
        for path in self._open if self._is_keeper else ():
            if is_draft(path):
                shutil.rmtree(path, ignore_errors=True)  # another machine may be removing it too
        self._open = []

    def remove_leftovers(self) -> None:
        """Remove the drafts of a process that was killed."""
        self._open += [path for _, path in step_folders(self._output_dir)]
        self.remove()

    def make_room_after(self, last_step: int) -> None:
        """Rename the folders of later steps, since a draft must not be mixed up with what was written there before."""
        for step, path in step_folders(self._output_dir) if self._is_keeper else ():
            if step <= last_step or is_draft(path):
                continue
            aside = path.with_name(f"{path.name}.set-aside")
            while aside.exists():
                aside = aside.with_name(f"{aside.name}_")
            try:
                path.rename(aside)
            except FileNotFoundError:  # another machine was quicker
                continue
            log.warning("This run goes on from before %s, so that folder is now %s.", path, aside.name)

    def state_dict(self) -> dict[str, bytes]:
        if not self._is_keeper or not self._open:
            return {}
        folder = self._open[-1]
        files = files_in(folder)
        if self._was_marked and not is_draft(folder):
            raise StorageError(
                f"{folder} was removed while files for this checkpoint were in it. See that no other job has the same "
                "output_dir, and that no callback deletes the folder."
            )
        return files

    def load_state_dict(self, state: Mapping[str, bytes]) -> None:
        self.loaded = state
