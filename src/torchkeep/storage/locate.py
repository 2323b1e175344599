"""Turns a path or URL that a user gave into a store."""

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

_URL = re.compile(r"(?P<chain>\w+::)*(?P<scheme>[a-z][a-z0-9+]+)://(?P<rest>.*)", re.IGNORECASE | re.DOTALL)


def local_destination(path: PathLike) -> Path:
    """Return the absolute path for output that can only be written on this machine. A remote URL is refused."""
    store = store_at(path)
    if store.local_path is None:
        raise UsageError(
            f"{store.location()} is not a local path. Write it locally, then upload it or use `torchkeep sync`."
        )
    return store.local_path


def place_of(store: Store) -> str:
    """Return a name that is the same for every spelling of a store's root."""
    if store.local_path is None:
        return str(store.location())
    return os.path.realpath(store.local_path)


def store_at(path: PathLike | Store, options: Options = None) -> Store:
    """Return the store for a path or URL. A store is returned as it is.

    A local path is made absolute, so that the store stays where it is when the script changes directory.
    """
    if hasattr(path, "sync_folder"):
        return cast(Store, path)
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"Expected a path, got {masked(repr(path)):.80}.")
    if options is not None and not isinstance(options, Mapping):
        raise UsageError(f"storage_options must be a dict, not {type(options).__name__}.")
    url = _URL.fullmatch(os.fspath(path))
    if url is None:
        # `Path.expanduser` would take "./~x" for "~x", and raises if there is no such user.
        return LocalStore(Path(os.path.expanduser(path)).absolute())
    scheme, rest = url["scheme"].lower(), url["rest"]
    if url["chain"] or re.search(r"::\w+://", rest):
        raise UnsupportedError("Chained URLs, with `::`, are not supported. Give the URL of the store itself.")
    if scheme in ("http", "https", "hf"):
        raise UnsupportedError(
            f"{scheme}:// locations can only be downloaded, by read and load_weights. Give a directory or a bucket."
        )
    if scheme in ("file", "local"):  # fsspec would not sync what it writes
        if not rest:
            raise UsageError("Expected a path, got ''.")
        return store_at(Path(rest))
    from torchkeep.storage.remote import remote_store

    return remote_store(scheme, rest, options or {})
