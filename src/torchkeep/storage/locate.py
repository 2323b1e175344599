"""From what a user typed to a store."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from torchkeep.errors import UnsupportedError, UsageError
from torchkeep.masking import masked
from torchkeep.storage.local import LocalStore
from torchkeep.storage.store import Store

PathLike = str | os.PathLike[str]
Options = Mapping[str, Any] | None


def local_destination(path: PathLike) -> Path:
    """The absolute path of output that can only be written on this machine."""
    store = store_at(path)
    if store.local_path is None:
        raise UsageError(
            f"{store.location()} is not a local path. Write it locally, then upload it or use `torchkeep sync`."
        )
    return store.local_path


def store_at(path: PathLike | Store, options: Options = None) -> Store:
    """The store is pinned to an absolute path, so that it stays put when the script changes directory."""
    if hasattr(path, "sync_folder"):
        return cast(Store, path)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"Expected a path, got {masked(repr(path)):.80}.")
    if options is not None and not isinstance(options, Mapping):
        raise UsageError(f"storage_options must be a dict, not {type(options).__name__}.")
    url = re.fullmatch(r"(\w+::)*([a-z][a-z0-9+]+)://(.*)", os.fspath(path), re.IGNORECASE | re.DOTALL)
    if url is None:
        return LocalStore(Path(path).expanduser().absolute())
    scheme, rest = url[2].lower(), url[3]
    if url[1] or re.search(r"::\w+://", rest):
        raise UnsupportedError("Chained URLs, with `::`, are not supported. Give the URL of the store itself.")
    if scheme in ("http", "https", "hf"):
        raise UnsupportedError(
            f"{scheme}:// locations can only be downloaded, by read and load_weights. Give a directory or a bucket."
        )
    if scheme in ("file", "local"):  # fsspec would not sync what it writes
        return store_at(Path(rest) if rest else "")
    from torchkeep.storage.remote import remote_store

    return remote_store(scheme, rest, options or {})
