"""Small JSON files, and the names of other files that they give."""

import json
from typing import Any

from torchkeep.errors import DamagedError, UnsupportedError
from torchkeep.storage.store import Location, Reader, read_bytes

MAX_BYTES = 100_000_000
MAX_CONTAINERS = 3_000_000
MAX_DEPTH = 100


def parse_json(reader: Reader, start: int = 0, size: int | None = None) -> Any:
    size = reader.size if size is None else size
    if size > MAX_BYTES:
        raise UnsupportedError(f"{reader.location} has {size:,} bytes of JSON, over the limit of {MAX_BYTES:,}.")
    data = read_bytes(reader, start, size)
    # An empty list takes twenty times more memory than text, so they are counted before they are made.
    if data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise UnsupportedError(f"{reader.location} has over {MAX_CONTAINERS:,} lists and objects, which is the limit.")
    try:
        value = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{reader.location} is damaged: its JSON is not valid ({error}). Get it again.") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for node in level
            if isinstance(node, dict | list)
            for item in (node.values() if isinstance(node, dict) else node)
        ]
    if level:
        raise UnsupportedError(f"{reader.location} is nested over {MAX_DEPTH} deep, which is the limit.")
    return value


def stays_inside(name: object) -> bool:
    return (
        isinstance(name, str)
        and name.isprintable()
        and not {"\\", ":"} & set(name)
        and all(step not in ("", ".", "..") and len(step.encode()) < 256 for step in name.split("/"))
    )


def inner_path(name: Any, given_by: Location) -> str:
    """A path that a file gives, which must not lead out of that file's folder."""
    if not stays_inside(name):
        raise DamagedError(f"{given_by} is damaged: it names {name!r:.120}, which is not a path inside its folder.")
    return name


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) != len(pairs):
        raise ValueError("a name comes twice")
    return value
