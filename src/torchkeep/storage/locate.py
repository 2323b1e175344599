"""From what a user typed to a store."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torchkeep.errors import UnsupportedError, UsageError
from torchkeep.storage.local import LocalStore
from torchkeep.storage.store import Store

PathLike = str | os.PathLike[str]
Options = Mapping[str, Any] | None


def store_at(path: PathLike | Store, options: Options = None) -> Store:
    """The store is pinned to an absolute path, so that it stays put when the script changes directory."""
    if hasattr(path, "sync_folder"):
        return cast(Store, path)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"Expected a path, got {path!r:.80}.")
    if scheme := re.match(r"[a-z][a-z0-9+]+://", os.fspath(path)):
        raise UnsupportedError(f"{scheme.group()} locations are not supported. Give a local or mounted directory.")
    return LocalStore(Path(path).expanduser().absolute())
