"""Bringing a checkpoint at a URL to this machine."""

import hashlib
import json
import os
import re
import time
import uuid
from base64 import b64encode
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from torchkeep import progress
from torchkeep.errors import DamagedError, NotFoundError, StorageError, UnsupportedError, UsageError, warn
from torchkeep.foreign import files, hub, not_a_checkpoint
from torchkeep.storage.local import LocalStore
from torchkeep.storage.local_files import explained

_TIMEOUT = 30
_BLOCK = 1 << 20
_ABANDONED = 24 * 3600
_VALIDATORS = ".validators"
_CONDITIONS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
_URL_MARKS = "%/:=&?~+!$,;'@()*[]"


def localise(source: str) -> str | None:
    """The path of the downloaded file or folder, or `None` if the source is no http(s) or hf:// URL."""
    scheme = source.partition("://")[0].lower() if "://" in source else None
    if scheme == "hf":
        return hub.download(source)
    if scheme not in ("http", "https"):
        return None
    try:
        url = urlsplit(source)
        valid = bool(url.hostname) and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"The {scheme}:// URL has no valid host and port. Check it.")
    return str(_fetch(url))


def _fetch(url: SplitResult) -> Path:
    # Passwords and signatures travel in the parts that are left out.
    shown = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    path = _place(url)
    cached = os.path.isfile(path)
    try:
        with build_opener(_Redirects).open(_request(url, path if cached else None), timeout=_TIMEOUT) as response:
            _receive(response, path, shown)
        return path
    except HTTPError as error:
        error.close()
        if error.code == 304 and cached:
            return path
        if error.code in (404, 410):
            raise NotFoundError(f"{shown} does not exist (HTTP {error.code}). Check the URL.") from None
        fact = f"the server answered HTTP {error.code}"
        if error.code in (401, 403):
            fact += ", so the link needs permission or has expired"
    except (DamagedError, UnsupportedError):
        if not cached:
            raise
        fact = "the server sent something that is no checkpoint"
    except StorageError:
        raise
    except OSError as error:
        fact = str(getattr(error, "reason", None) or error)
    except (HTTPException, ValueError) as error:  # Their text may quote the URL.
        fact = f"the exchange with the server failed ({type(error).__name__})"
    if not cached:
        raise StorageError(f"Could not download {shown}: {fact}. Check the URL and the connection, and try again.")
    warn(f"Could not check {shown} for changes: {fact}. Using the copy downloaded earlier, {path}.")
    return path


def _place(url: SplitResult) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    key = hashlib.sha256(url._replace(fragment="").geturl().encode(errors="replace")).hexdigest()[:32]
    name = re.sub(r"[^\w.=+-]", "_", unquote(url.path.rpartition("/")[2]), flags=re.ASCII)[-150:].strip(".")
    return cache / "torchkeep" / key / (name or "download")


def _request(url: SplitResult, cached: Path | None) -> Request:
    address = url._replace(
        netloc=url.netloc.rpartition("@")[2],
        path=quote(url.path, _URL_MARKS),
        query=quote(url.query, _URL_MARKS),
        fragment="",
    )
    request = Request(address.geturl(), headers={"User-Agent": "torchkeep"})
    if url.username is not None:
        secret = f"{unquote(url.username)}:{unquote(url.password or '')}"
        request.add_unredirected_header("Authorization", f"Basic {b64encode(secret.encode()).decode()}")
    if cached:
        with suppress(OSError, ValueError, LookupError, TypeError):  # Without them, it is downloaded again.
            known = json.loads(cached.with_name(_VALIDATORS).read_bytes())
            if known["file"] == _identity(cached):
                for header, condition in _CONDITIONS.items():
                    if known[header]:
                        request.add_header(condition, known[header])
    return request


class _Redirects(HTTPRedirectHandler):
    def redirect_request(self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Request | None:
        old, new = urlsplit(req.full_url), urlsplit(newurl)
        if new.scheme not in ("https", old.scheme):
            raise OSError(f"it redirects from {old.scheme} to {new.scheme}, which is not secure")
        request = super().redirect_request(req, fp, code, msg, headers, newurl)
        if request and old[:2] == new[:2] and (secret := req.get_header("Authorization")):
            request.add_unredirected_header("Authorization", secret)
        return request


def _receive(response: HTTPResponse, path: Path, shown: str) -> None:
    """Several processes may do this at once: each writes a file of its own, and renames it when it is whole."""
    store, partial = LocalStore(path.parent), f".{uuid.uuid4().hex}.part"
    store.make_folder()
    for left in path.parent.glob(".*.part"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > _ABANDONED:
                left.unlink()
    try:
        _copy(response, path.with_name(partial), path.name)
        _refuse_impostor(store, partial, shown)
        known = {"file": _identity(path.with_name(partial))} | {name: response.headers[name] for name in _CONDITIONS}
        with explained("write", path):
            os.replace(path.with_name(partial), path)
            path.with_name(_VALIDATORS).write_text(json.dumps(known))
    finally:
        store.delete(partial)
        store.delete_folder("")


def _copy(response: HTTPResponse, path: Path, label: str) -> None:
    expected, done = response.length, 0
    with explained("write", path):
        file = path.open("xb")
    try:
        with progress.bar(label, expected) as advance:
            while block := response.read(_BLOCK):
                with explained("write", path):
                    file.write(block)
                done += len(block)
                advance(len(block))
        if expected is not None and done != expected:
            raise ConnectionError(f"the connection ended after {done:,} of {expected:,} bytes")
        with explained("write", path):
            file.flush()
            os.fsync(file.fileno())
    finally:
        with suppress(OSError):
            file.close()


def _refuse_impostor(store: LocalStore, name: str, shown: str) -> None:
    """An error page sent as a success must not enter the cache, nor replace a good copy."""
    reader = store.open(name)
    if not files.recognises(reader):
        error = not_a_checkpoint.refusal(reader)
        raise type(error)(str(error).replace(str(reader.location), shown))


def _identity(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]
