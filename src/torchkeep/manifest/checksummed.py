"""JSON that checks itself: its first field is the hash of all that follows. Manifests and reports are written so."""

import json
from typing import Any

from torchkeep.manifest.hashing import DIGITS, digest

OPENING = b'{\n  "checksum": "'
CHECKED_FROM = len(OPENING) + DIGITS + 1
"""The checksum covers all that follows its closing quote."""


def with_checksum(fields: dict[str, Any]) -> bytes:
    # The checksum is written as the first field, so the others go on from it with a comma in place of their brace.
    text = json.dumps(fields, indent=2, allow_nan=False).removeprefix("{")
    body = f",{text}\n".encode()
    return OPENING + digest(body).encode() + b'"' + body


def matches_its_checksum(data: bytes | bytearray) -> bool:
    return data[:CHECKED_FROM] == OPENING + digest(data[CHECKED_FROM:]).encode() + b'"'
