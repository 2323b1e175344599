"""Names the files of a checkpoint, and tells them from anyone else's."""

import json
import re
import secrets
from collections.abc import Collection, Iterable

from torchkeep.manifest.hashing import digest

MANIFEST = "manifest.json"
UNFINISHED = ".unfinished"
"""An empty file that a step's folder holds while it is being written or deleted."""
PART = ".part"
"""An empty file in a step's folder that holds one machine's part of a checkpoint."""
INDEX = ".index.json"
DATA = ".safetensors"

_STEP_FOLDER = re.compile(r"step-(?P<step>\d{8,})-[0-9a-f]{4}", re.ASCII)
_RANK = re.compile(r"\.rank(\d+)\.", re.ASCII)
_PLAIN = re.compile(r"[A-Za-z0-9_%~+-][A-Za-z0-9_%~+.-]*")
_RESERVED_ON_WINDOWS = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def step_of_folder(name: str) -> int | None:
    """Return the step in the name of a checkpoint's folder in a run, or `None` for any other name."""
    match = _STEP_FOLDER.fullmatch(name)
    if match is None:
        return None
    return int(match["step"])


def new_folder_name(step: int, taken: Collection[str]) -> str:
    while True:
        # `secrets` draws from the system, and so leaves the generators of training alone.
        name = f"step-{step:08d}-{secrets.token_hex(2)}"
        if name not in taken:
            return name


def stems(entries: Iterable[str]) -> dict[str, str]:
    """Choose for each entry a file stem that is safe, short and distinct on any file system, even one without case."""
    chosen: dict[str, str] = {}
    taken = set()
    for entry in sorted(entries, key=_lower_case_first):
        encoded = entry.encode("utf-8", "surrogatepass")
        stem = re.sub(rb"[^A-Za-z0-9_-]", _percent_escaped, encoded).decode()
        if not stem or len(stem) > 100 or stem.lower() in taken or _RESERVED_ON_WINDOWS.fullmatch(stem):
            stem = f"{stem[:100]}~{digest(encoded)[:8]}"
        taken.add(stem.lower())
        chosen[entry] = stem
    return chosen


def stem_of_rank(stem: str, rank: int) -> str:
    return f"{stem}.rank{rank}"


def rank_of(name: str) -> int | None:
    """Return the rank that wrote a file; `None` for an entry's index, and for all that a single process wrote."""
    match = _RANK.search(name)
    return int(match[1]) if match else None


def _lower_case_first(name: str) -> tuple[bool, str]:
    """Of two names that differ only by case, this order lets the one in lower case keep its plain stem."""
    return name != name.lower(), name


def _percent_escaped(match: re.Match[bytes]) -> bytes:
    return b"%%%02X" % ord(match.group())


def is_plain(name: object) -> bool:
    """Return whether a file name that was read from a file is safe: it cannot lead outside its checkpoint."""
    return isinstance(name, str) and len(name) < 200 and _PLAIN.fullmatch(name) is not None


def signature(name: str) -> bytes:
    """Return the bytes with which an index, or the header of a data file, begins.

    They hold the file's own name. That marks the leftovers of an interrupted write as ours to delete, and a copy
    that a user made under another name as not.
    """
    mark = f'{{"torchkeep":{json.dumps(name)},'
    if name.endswith(DATA):
        mark = '{"__metadata__":' + mark
    return mark.encode()


def signature_offset(name: str) -> int:
    """Return where in the file its signature lies. In a data file, it follows the length of the header."""
    if name.endswith(DATA):
        return 8
    return 0
