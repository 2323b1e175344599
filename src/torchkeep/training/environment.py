"""What a run was made with."""

import os
import platform
import subprocess
import sys
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
import torch

from torchkeep.masking import masked_command


def describe() -> dict[str, Any]:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "torchkeep": _own_version(),
        "git": (script and _commit(os.path.dirname(os.path.abspath(script)))) or _commit(os.path.abspath(os.curdir)),
        "command": masked_command([str(word) for word in sys.argv]),
    }


@cache
def _own_version() -> str | None:
    try:
        return metadata.version("torchkeep")
    except metadata.PackageNotFoundError:
        return None


@cache
def _commit(directory: str) -> str | None:
    """Asked once: a checkout may move on while the code that was imported from it runs."""
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=directory, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None
