"""What a run was made with, as each manifest records it: the script's config, and the software's versions."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
import torch

from torchkeep.errors import warn
from torchkeep.masking import MASK, masked_command, masked_config
from torchkeep.names import listed
from torchkeep.training import configs

# As "<Optimizer object>" or "BertConfig {...}".
_TEXT_OF_AN_OBJECT = re.compile(r"<.*>|\w+ ?[({].*", re.DOTALL)


def as_plain(config: object) -> dict[Any, Any] | None:
    """A config as dicts, lists, numbers and text, with secrets masked. Any other object is described in text."""
    if config is None:
        return None
    return masked_config(configs.unmasked(config))


def warn_of_config_changes(was: Any, now: Any, path: object) -> None:
    """Warn if the config saved in the checkpoint at `path` differs from the script's, where both have one."""
    if was is None or now is None:
        return
    # An earlier release masked less, and what it left in the clear must not be printed.
    changes = list(_changes(masked_config(was), now))
    if changes:
        warn(
            f"The config has changed since {path} was saved: {listed(changes, 30)}. Where the state holds a value "
            "too, such as a learning rate or a schedule's length, the saved value wins. To keep the new one, set it "
            'after resume(), or pass without=["scheduler"] for this one start.'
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
        if "model_type" in now and "model_type" not in was and "transformers_version" in was:
            was, now = _shared_with_dataclass_fields(was, now)
        for key in {**was, **now}:
            name = f"{path}.{key}" if path else str(key)
            if key not in now:
                yield f"{name}: {was[key]!r:.60} -> (gone)"
            elif key not in was:
                yield f"{name}: (new) -> {now[key]!r:.60}"
            else:
                yield from _changes(was[key], now[key], name)
    elif not _may_be_same(was, now):
        yield f"{path}: {_change_of_text(repr(was), repr(now))}"


def _shared_with_dataclass_fields(was: dict[Any, Any], now: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Of a transformers config, an earlier release stored only the fields, so only those can be compared."""
    names = [name for name in was if name in now and name not in ("transformers_version", "dtype")]
    return {name: was[name] for name in names}, {name: now[name] for name in names}


def _may_be_same(was: Any, now: Any) -> bool:
    """Of a value that was masked, unresolved or stored as an object's text, too little is known to call it changed."""
    if was == now or repr(was) == repr(now):  # the texts too, because NaN equals nothing
        return True
    if isinstance(was, list) and isinstance(now, list):
        return len(was) == len(now) and not any(any(_changes(old, new)) for old, new in zip(was, now, strict=True))
    if not isinstance(was, str):
        return False
    if was.endswith(MASK):
        return str(now).startswith(was.removesuffix(MASK))
    if isinstance(now, dict) and _TEXT_OF_AN_OBJECT.fullmatch(was):
        return True
    return "${" in was and "${" not in str(now)


def _change_of_text(old: str, new: str) -> str:
    """Both texts, shortened so that the place where they first differ is in view."""
    alike = next((at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other), len(old))
    if alike <= 40:
        return f"{old:.60} -> {new:.60}"
    return f"…{old[alike - 20 :]:.60} -> …{new[alike - 20 :]:.60}"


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
