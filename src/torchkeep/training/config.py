"""A script's config as plain values, and what has changed in it."""

import argparse
import dataclasses
import enum
import os
import re
import sys
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

from torchkeep.errors import UsageError, warn
from torchkeep.masking import MASK, is_secret, masked, masked_command
from torchkeep.names import listed

_DEEPEST = 50


def as_plain(config: object) -> dict[Any, Any] | None:
    """Dicts, lists, numbers and text, with secrets masked. Any other object is described in text."""
    if config is None:
        return None
    plain = _plain(config, 0)
    if not isinstance(plain, dict):
        raise UsageError(f"config= takes a mapping, Namespace, dataclass or OmegaConf, not a {type(config).__name__}.")
    return plain


def warn_of_changes(was: Any, now: Any, path: object) -> None:
    if was is not None and now is not None and (lines := list(changes(was, now))):
        warn(
            f"The config has changed since {path} was saved: {listed(lines, 30)}. Where the state holds a value too, "
            "such as a learning rate or a schedule's length, the saved value wins. To keep the new one, set it after "
            'resume(), or pass without=["scheduler"].'
        )


def changes(was: Any, now: Any, path: str = "") -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in {**was, **now}:
            name = f"{path}.{key}" if path else str(key)
            if key in was and key in now:
                yield from changes(was[key], now[key], name)
            else:
                yield f"{name}: {was[key]!r:.60} -> (gone)" if key in was else f"{name}: (new) -> {now[key]!r:.60}"
    elif was != now and (old := repr(was)) != (new := repr(now)):  # NaN equals nothing
        same = next((at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), len(old))
        start, cut = (same - 20, "…") if same > 40 else (0, "")
        yield f"{path}: {cut}{old[start:]:.60} -> {cut}{new[start:]:.60}"


def _plain(value: Any, depth: int, path: str = "") -> Any:
    if depth > _DEEPEST:
        raise UsageError(f"The config contains itself, or is nested over {_DEEPEST} deep. Pass a flatter form of it.")
    value = _opened(value)
    if isinstance(value, Mapping):
        return {
            key if type(key) in (str, int, float, bool) or key is None else str(_plain(key, depth + 1)): _plain(
                item, depth + 1, f"{path}.{key}"
            )
            for key, item in value.items()
        }
    if is_secret(path) and isinstance(value, str | bytes | int | list | tuple) and value and value is not True:
        return MASK
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return masked_command(value)
    if isinstance(value, list | tuple | set | frozenset):
        items = [_plain(item, depth + 1) for item in value]
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        return masked(str(value))
    if hasattr(value, "__qualname__"):
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    # An address differs in every process, and would look like a change.
    return masked(re.sub(r" at 0x[0-9a-fA-F]+", "", str(value)))


def _opened(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException:
            return omegaconf.OmegaConf.to_container(value, resolve=False)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value.tolist() if hasattr(type(value), "tolist") else value
