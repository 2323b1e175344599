"""A config as strict JSON, which has no infinity, no NaN and no keys but text."""

import math
from typing import Any


def to_json(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "text": str(value)}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value and all(isinstance(key, str) for key in value):
        return {key: to_json(item) for key, item in value.items()}
    return {"$": "dict", "items": [[to_json(key), to_json(item)] for key, item in value.items()]}


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: from_json(item) for key, item in value.items()}
    return float(value["text"]) if value["$"] == "float" else dict(from_json(value["items"]))
