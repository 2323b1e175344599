"""What a run was made with, as each manifest records it: the script's config, and the software's versions."""

import argparse
import dataclasses
import enum
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import metadata
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from torchkeep.errors import UsageError, warn
from torchkeep.masking import MASK, is_secret, masked, masked_command
from torchkeep.names import listed

_DEEPEST = 50


def as_plain(config: object) -> dict[Any, Any] | None:
    """A config as dicts, lists, numbers and text, with secrets masked. Any other object is described in text."""
    if config is None:
        return None
    plain = _plain(config, 0)
    if not isinstance(plain, dict):
        raise UsageError(f"config= takes a mapping, Namespace, dataclass or OmegaConf, not a {type(config).__name__}.")
    return plain


def warn_of_config_changes(was: Any, now: Any, path: object) -> None:
    """Warn if the config saved in the checkpoint at `path` differs from the script's, where both have one."""
    if was is None or now is None:
        return
    changes = list(_changes(was, now))
    if changes:
        warn(
            f"The config has changed since {path} was saved: {listed(changes, 30)}. Where the state holds a value "
            "too, such as a learning rate or a schedule's length, the saved value wins. To keep the new one, set it "
            'after resume(), or pass without=["scheduler"].'
        )


def environment() -> dict[str, Any]:
    """Versions, git commit and command line."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    commit = _git_commit(os.path.dirname(os.path.abspath(script))) if script else None
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "torchkeep": _own_version(),
        "git": commit or _git_commit(os.path.abspath(os.curdir)),
        "command": masked_command([str(word) for word in sys.argv]),
    }


def _changes(was: Any, now: Any, path: str = "") -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in {**was, **now}:
            name = f"{path}.{key}" if path else str(key)
            if key not in now:
                yield f"{name}: {was[key]!r:.60} -> (gone)"
            elif key not in was:
                yield f"{name}: (new) -> {now[key]!r:.60}"
            else:
                yield from _changes(was[key], now[key], name)
    elif was != now and repr(was) != repr(now):  # the texts too, because NaN equals nothing
        yield f"{path}: {_change_of_text(repr(was), repr(now))}"


def _change_of_text(old: str, new: str) -> str:
    """Both texts, shortened so that the place where they first differ is in view."""
    alike = next((at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other), len(old))
    if alike <= 40:
        return f"{old:.60} -> {new:.60}"
    return f"…{old[alike - 20 :]:.60} -> …{new[alike - 20 :]:.60}"


def _plain(value: Any, depth: int, path: str = "") -> Any:
    if depth > _DEEPEST:
        raise UsageError(f"The config contains itself, or is nested over {_DEEPEST} deep. Pass a flatter form of it.")
    value = _unwrapped(value)
    if isinstance(value, Mapping):
        return {_plain_key(key, depth + 1): _plain(item, depth + 1, f"{path}.{key}") for key, item in value.items()}
    if is_secret(path) and _could_be_a_secret(value):
        return MASK
    if isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):  # it may be a command line
            return masked_command(value)
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(item, depth + 1) for item in value), key=repr)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, str | os.PathLike):
        return masked(str(value))
    if hasattr(value, "__qualname__"):  # a class or a function
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    # An address differs in every process, and would look like a change.
    return masked(re.sub(r" at 0x[0-9a-fA-F]+", "", str(value)))


def _plain_key(key: Any, depth: int) -> Any:
    if key is None or type(key) in (str, int, float, bool):
        return key
    return str(_plain(key, depth))


def _could_be_a_secret(value: Any) -> bool:
    """A switch such as `use_auth_token=True`, or an empty value, gives nothing away."""
    return isinstance(value, str | bytes | int | list | tuple) and bool(value) and value is not True


def _unwrapped(value: Any) -> Any:
    """The mapping, list or value inside a config object, an enum member or an array."""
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
    if hasattr(type(value), "tolist"):
        return value.tolist()
    return value


@cache
def _own_version() -> str | None:
    try:
        return metadata.version("torchkeep")
    except metadata.PackageNotFoundError:
        return None


@cache
def _git_commit(directory: str) -> str | None:
    """It is asked only once, since a checkout may move on while the code that was imported from it runs."""
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=directory, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None
