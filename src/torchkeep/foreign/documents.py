"""Reads JSON that cannot be trusted, within limits, and checks the paths of other files that it gives."""

import json
from typing import Any

from torchkeep.errors import UnsupportedError
from torchkeep.foreign.parsing import damaged
from torchkeep.storage.store import Location, Reader, read_bytes

MAX_BYTES = 100_000_000
MAX_CONTAINERS = 3_000_000
MAX_DEPTH = 100
_MAX_NAME_BYTES = 255


def parse_json(reader: Reader, start: int = 0, size: int | None = None) -> Any:
    """Parse a file, or `size` bytes of it. JSON that is too large, too deep or repeats a name is refused."""
    if size is None:
        size = reader.size
    if size > MAX_BYTES:
        raise UnsupportedError(f"{reader.location} has {size:,} bytes of JSON, over the limit of {MAX_BYTES:,}.")
    data = read_bytes(reader, start, size)
    # An empty list takes twenty times more memory than its text, so containers are counted before they are made.
    if data.count(b"[") + data.count(b"{") > MAX_CONTAINERS:
        raise UnsupportedError(f"{reader.location} has over {MAX_CONTAINERS:,} lists and objects, which is the limit.")
    try:
        value = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_dict_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(reader.location, f"its JSON is not valid ({error})") from None
    if _is_too_deep(value):
        raise UnsupportedError(f"{reader.location} is nested over {MAX_DEPTH} deep, which is the limit.")
    return value


def stays_inside(path: object) -> bool:
    """Whether this is a plain relative path, which cannot lead out of its folder on any system."""
    if not isinstance(path, str) or not path.isprintable() or "\\" in path or ":" in path:
        return False
    return all(name not in ("", ".", "..") and len(name.encode()) <= _MAX_NAME_BYTES for name in path.split("/"))


def inner_path(path: Any, given_by: Location) -> str:
    """Return a path that the file `given_by` gives. That file is damaged if the path leads out of its folder."""
    if not stays_inside(path):
        raise damaged(given_by, f"it names {path!r:.120}, which is not a path inside its folder")
    return path


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) != len(pairs):
        raise ValueError("a name comes twice")
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for node in level:
            if isinstance(node, dict):
                next_level.extend(node.values())
            elif isinstance(node, list):
                next_level.extend(node)
        level = next_level
    return bool(level)
