"""What the files of a checkpoint are called, and how to tell them from anyone else's."""

import json
import re
import secrets
from collections.abc import Collection, Iterable

from torchkeep.manifest.hashing import digest

MANIFEST = "manifest.json"
INDEX = ".index.json"
DATA = ".safetensors"

_STEP_FOLDER = re.compile(r"step-(\d{8,})-[0-9a-f]{4}", re.ASCII)
_PLAIN = re.compile(r"[A-Za-z0-9_%~+-][A-Za-z0-9_%~+.-]*")
_RESERVED_ON_WINDOWS = re.compile(r"con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


def step_of_folder(name: str) -> int | None:
    """The step in the name of a checkpoint's folder in a run; `None` for any other name."""
    match = _STEP_FOLDER.fullmatch(name)
    return int(match[1]) if match else None


def new_folder_name(step: int, taken: Collection[str]) -> str:
    while True:
        # `secrets` draws from the system, and so leaves the generators of training alone.
        name = f"step-{step:08d}-{secrets.token_hex(2)}"
        if name not in taken:
            return name


def stems(entries: Iterable[str]) -> dict[str, str]:
    """A file stem for each entry that is safe, short and distinct on any file system, whatever its case rules."""
    chosen: dict[str, str] = {}
    taken = set()
    for entry in sorted(entries, key=lambda name: (name != name.lower(), name)):
        raw = entry.encode("utf-8", "surrogatepass")
        stem = re.sub(rb"[^A-Za-z0-9_-]", lambda found: b"%%%02X" % found.group()[0], raw).decode()
        if not stem or len(stem) > 100 or stem.lower() in taken or _RESERVED_ON_WINDOWS.fullmatch(stem):
            stem = f"{stem[:100]}~{digest(raw)[:8]}"
        taken.add(stem.lower())
        chosen[entry] = stem
    return chosen


def is_plain(name: object) -> bool:
    """Whether a name read from a file stays inside its checkpoint."""
    return isinstance(name, str) and len(name) < 200 and _PLAIN.fullmatch(name) is not None


def signature(name: str) -> bytes:
    """How an index, or the header of a data file, begins.

    It holds the file's own name. That marks the leftovers of an interrupted write as ours to delete, and a copy
    that a user made under another name as not.
    """
    mark = f'{{"torchkeep":{json.dumps(name)},'
    return (f'{{"__metadata__":{mark}' if name.endswith(DATA) else mark).encode()


def signature_offset(name: str) -> int:
    """Where in the file its signature lies. A data file starts with the length of its header."""
    return 8 if name.endswith(DATA) else 0
