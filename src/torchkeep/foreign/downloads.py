"""Downloads a checkpoint from an http(s) or hf:// URL into a cache on this machine.

If the server cannot be asked, a copy that was downloaded earlier is used, with a warning. No message shows a password
or a signature from a URL.
"""

import hashlib
import json
import os
import re
import shutil
import time
from base64 import b64encode
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.parse import SplitResult, quote, unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from torchkeep import progress
from torchkeep.errors import (
    DamagedError,
    NotFoundError,
    StorageError,
    TorchkeepError,
    UnsupportedError,
    UsageError,
    warn,
)
from torchkeep.foreign import dcp, deepspeed_folders, formats, hugging_face, single_file
from torchkeep.foreign.documents import stays_inside
from torchkeep.storage.atomic import DRAFT_PREFIX, written_whole
from torchkeep.storage.local import LocalStore
from torchkeep.storage.local_files import LocalReader, explained
from torchkeep.storage.store import join

_TIMEOUT_SECONDS = 30
_BLOCK = 1 << 20
_ABANDONED_AFTER_SECONDS = 24 * 3600
_VALIDATORS_FILE = ".validators"
"""Lies beside a cached file, and holds the headers with which to ask the server whether that file has changed."""
_CONDITION_FOR_HEADER = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
_LEFT_UNQUOTED = "%/:=&?~+!$,;'@()*[]"
_HUB_SOURCE = re.compile(
    r"(?i:hf)://(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<path>.*?))?/?"
)


class _TransferFailed(Exception):
    """The connection failed during a download. It is no `OSError`, which would be taken for a failure of the disk."""


def localise(source: str) -> str | None:
    """Download a source and return the path of its file or folder, or `None` if it is no http(s) or hf:// URL."""
    scheme, separator, _ = source.partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in ("hf", "http", "https"):
        return None
    if scheme == "hf":
        return str(_download_from_hub(source, _fetch_hub_files, _cached_hub_checkpoint))
    try:
        url = urlsplit(source)
        is_valid = bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError(f"The {scheme}:// URL has no valid host and port. Check it.")
    return str(_download_url(url))


def localise_folder(source: object, is_wanted: Callable[[str], bool]) -> str | None:
    """Download some of the files in a folder of an hf:// repository, and return the folder that they are in.

    If the source names a file, its folder is meant. The result is `None` if the source is no hf:// URL.
    """
    if not isinstance(source, str) or not source.lower().startswith("hf://"):
        return None
    return str(_download_from_hub(source, partial(_fetch_hub_folder, is_wanted), _cached_hub_folder))


def _download_url(url: SplitResult) -> Path:
    # Passwords and signatures travel in the parts that are left out.
    shown_url = f"{url.scheme}://{_host_and_port(url)}{url.path}"
    path = _cache_path(url)
    is_cached = os.path.isfile(path)
    try:
        request = _make_request(url)
        if is_cached:
            _ask_only_if_changed(request, path)
        with build_opener(_SafeRedirects).open(request, timeout=_TIMEOUT_SECONDS) as response:
            _receive(response, path, shown_url)
        return path
    except HTTPError as error:
        error.close()
        if error.code == 304 and is_cached:
            return path
        if error.code in (404, 410):
            raise NotFoundError(f"{shown_url} does not exist (HTTP {error.code}). Check the URL.") from None
        fact = f"the server answered HTTP {error.code}"
        if error.code in (401, 403):
            fact += ", so the link needs permission or has expired"
    except (DamagedError, UnsupportedError):
        if not is_cached:
            raise
        fact = "the server sent something that is no checkpoint"
    except TorchkeepError:  # The cache could not be written.
        raise
    except (OSError, _TransferFailed) as error:
        fact = str(getattr(error, "reason", None) or error)
    except (HTTPException, ValueError) as error:  # Their text may quote the URL.
        fact = f"the exchange with the server failed ({type(error).__name__})"
    if not is_cached:
        raise StorageError(f"Could not download {shown_url}: {fact}. Check the URL and the connection, and try again.")
    warn(f"Could not check {shown_url} for changes: {fact}. Using the copy downloaded earlier, {path}.")
    return path


def _host_and_port(url: SplitResult) -> str:
    _credentials, _, host_and_port = url.netloc.rpartition("@")
    return host_and_port


def _cache_path(url: SplitResult) -> Path:
    """Return where a URL's file is kept. Whatever the URL calls it, its name cannot lead out of the cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute()
    address = url._replace(fragment="").geturl()
    folder = hashlib.sha256(address.encode(errors="replace")).hexdigest()[:32]
    given_name = unquote(url.path.split("/")[-1])
    safe_name = re.sub(r"[^\w.=+-]", "_", given_name, flags=re.ASCII)[-150:].strip(".")
    return cache / "torchkeep" / folder / (safe_name or "download")


def _make_request(url: SplitResult) -> Request:
    path, query = quote(url.path, _LEFT_UNQUOTED), quote(url.query, _LEFT_UNQUOTED)
    address = SplitResult(url.scheme, _host_and_port(url), path, query, fragment="")
    request = Request(address.geturl(), headers={"User-Agent": "torchkeep"})
    if url.username is not None:
        credentials = f"{unquote(url.username)}:{unquote(url.password or '')}"
        request.add_unredirected_header("Authorization", f"Basic {b64encode(credentials.encode()).decode()}")
    return request


def _ask_only_if_changed(request: Request, cached: Path) -> None:
    """Make the request conditional. If the cached file was changed or has no validators, it is downloaded again."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        validators = json.loads(cached.with_name(_VALIDATORS_FILE).read_bytes())
        if validators["file"] != _size_and_time(cached):
            return
        for header, condition in _CONDITION_FOR_HEADER.items():
            if validators[header]:
                request.add_header(condition, validators[header])


def _size_and_time(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


class _SafeRedirects(HTTPRedirectHandler):
    """Never leaves https for another scheme, and passes a password on only to the same site."""

    def redirect_request(self, req: Request, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Request | None:
        old, new = urlsplit(req.full_url), urlsplit(newurl)
        if new.scheme not in ("https", old.scheme):
            raise OSError(f"it redirects from {old.scheme} to {new.scheme}, which is not secure")
        request = super().redirect_request(req, fp, code, msg, headers, newurl)
        authorization = req.get_header("Authorization")
        is_same_site = old.scheme == new.scheme and old.netloc == new.netloc
        if request and authorization and is_same_site:
            request.add_unredirected_header("Authorization", authorization)
        return request


def _receive(response: HTTPResponse, path: Path, shown_url: str) -> None:
    """Put the response's body in the cache. Several processes may do this at once, since each has its own draft."""
    _delete_abandoned_drafts(path.parent)
    try:
        with written_whole(path, replace=True) as draft:
            _write_body(response, draft)
            _require_checkpoint(draft, shown_url)
            validators: dict[str, Any] = {"file": _size_and_time(draft)}
        for header in _CONDITION_FOR_HEADER:
            validators[header] = response.headers[header]
        with explained("write", path):
            path.with_name(_VALIDATORS_FILE).write_text(json.dumps(validators))
    finally:
        with suppress(OSError):  # It goes only if it is empty, as it is after a first download has failed.
            path.parent.rmdir()


def _delete_abandoned_drafts(folder: Path) -> None:
    """Delete what killed processes left behind. A draft that was written to recently may still be in use."""
    cutoff = time.time() - _ABANDONED_AFTER_SECONDS
    with suppress(OSError):
        for scratch in folder.glob(f"{DRAFT_PREFIX}*"):
            with suppress(OSError):
                if all(path.stat().st_mtime < cutoff for path in (scratch, *scratch.iterdir())):
                    shutil.rmtree(scratch)
        for draft in folder.glob(".*.part"):  # Earlier releases, which share this cache, name their drafts so.
            with suppress(OSError):
                if draft.stat().st_mtime < cutoff:
                    draft.unlink()


def _write_body(response: HTTPResponse, draft: Path) -> None:
    expected = response.length
    received = 0
    with draft.open("xb") as file, progress.bar(draft.name, expected) as advance:
        while block := _read_block(response):
            file.write(block)
            received += len(block)
            advance(len(block))
    if expected is not None and received != expected:
        raise _TransferFailed(f"the connection ended after {received:,} of {expected:,} bytes")


def _read_block(response: HTTPResponse) -> bytes:
    try:
        return response.read(_BLOCK)
    except OSError as error:
        raise _TransferFailed(getattr(error, "reason", None) or error) from None


def _require_checkpoint(draft: Path, shown_url: str) -> None:
    """Refuse an error page that was sent as a success. It must not enter the cache, nor replace a good copy."""
    reader = LocalReader(draft)
    if not formats.is_readable_file(LocalStore(draft)):
        error = single_file.not_a_checkpoint(reader)
        raise type(error)(str(error).replace(str(reader.location), shown_url))


class _HubAddress(NamedTuple):
    """The parts of hf://owner/name[@revision][/path]."""

    source: str
    """All of it, as the user gave it."""
    repository: str
    revision: str | None
    path: str


def _download_from_hub(
    source: str, fetch: Callable[[_HubAddress], Path], look_in_cache: Callable[[_HubAddress], Path | None]
) -> Path:
    address = _parse_hub_address(source)
    try:
        import huggingface_hub
    except ImportError:
        raise UnsupportedError(f'Reading {source} needs huggingface_hub: pip install "torchkeep[hub]"') from None
    try:
        return fetch(address)
    except TorchkeepError:
        raise
    except Exception as error:  # Its errors share no base, and change with its HTTP library.
        kind = type(error).__name__
        if kind == "HFValidationError":
            raise UsageError(f"{source} does not name a repository: {error}") from None
        if kind in ("RepositoryNotFoundError", "RevisionNotFoundError"):
            raise NotFoundError(
                f"{source} does not exist, or is private. Check the name and revision, or run `hf auth login`."
            ) from None
        if kind == "GatedRepoError":
            raise StorageError(f"{source} is gated. Accept its terms on the Hub, and run `hf auth login`.") from None
        fact = _describe_hub_error(error)
    cached = look_in_cache(address)
    if cached is None:
        raise StorageError(f"Could not download {source}: {fact}. Check the connection, and try again.")
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        warn(f"Could not check {source} for changes: {fact}. Using the copy downloaded earlier, {cached}.")
    return cached


def _parse_hub_address(source: str) -> _HubAddress:
    match = _HUB_SOURCE.fullmatch(source)
    if not match or (match["path"] and not stays_inside(match["path"])):
        raise UsageError(f"{source} is not of the form hf://owner/name[@revision][/path].")
    revision = match["revision"]
    if revision is not None:
        revision = unquote(revision)
    return _HubAddress(source, match["repository"], revision, match["path"] or "")


def _describe_hub_error(error: BaseException | None) -> str:
    """Say what went wrong without the error's own text, which may hold a signed URL."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status:
        return f"HTTP {status}"
    return getattr(error, "strerror", None) or type(error).__name__


def _list_hub_files(address: _HubAddress) -> set[str]:
    from huggingface_hub import HfApi

    info = HfApi().model_info(address.repository, revision=address.revision, timeout=_TIMEOUT_SECONDS)
    return {file.rfilename for file in info.siblings or [] if stays_inside(file.rfilename)}


def _fetch_hub_folder(is_wanted: Callable[[str], bool], address: _HubAddress) -> Path:
    from huggingface_hub import hf_hub_download

    available = _list_hub_files(address)
    folder = address.path.rpartition("/")[0] if address.path in available else address.path
    prefix = join(folder, "")
    names = [path.removeprefix(prefix) for path in sorted(available) if path.startswith(prefix)]
    local_folder = None
    for name in filter(is_wanted, names):
        try:
            file = Path(hf_hub_download(address.repository, prefix + name, revision=address.revision))
        except Exception as error:
            if "HTTP 404" not in (_describe_hub_error(error), _describe_hub_error(error.__cause__)):
                raise
            warn(
                f"{address.source} lists {name} but does not supply it, as some mirrors do not. It is left out. "
                "If the model needs that file, copy it into the export."
            )
            continue
        local_folder = file.parents[name.count("/")]
    if local_folder is None:
        raise NotFoundError(f"{address.source} holds no config or tokenizer. Check the name and the path.")
    return local_folder


def _fetch_hub_files(address: _HubAddress) -> Path:
    """Fetch only the files that reading this address needs, and return the file or folder to read."""
    from huggingface_hub import hf_hub_download

    available = _list_hub_files(address)
    if address.path in available:
        folder, _, name = address.path.rpartition("/")
        needed = [name]
    else:
        folder = address.path
        prefix = join(folder, "")
        needed = _needed_hub_files(
            address, [path.removeprefix(prefix) for path in available if path.startswith(prefix)]
        )

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(address.repository, join(folder, name), revision=address.revision))

    fetched = [fetch(name) for name in needed]
    for file in fetched:
        if ".index." in file.name and file.suffix == ".json":
            shards = set(hugging_face.weight_map(LocalReader(file)).values())
            for shard in sorted(shards):
                if join(folder, shard) in available:
                    fetch(shard)
    # The cache's folder may hold more than was asked for this time, so a single file is named where one is enough.
    if len(fetched) == 1:
        return fetched[0]
    return fetched[0].parent


def _needed_hub_files(address: _HubAddress, paths: Collection[str]) -> list[str]:
    """Choose the files of one checkpoint, given the paths of all files inside the address's folder."""
    names = sorted(path for path in paths if "/" not in path)
    if dcp.recognises(names):
        return [name for name in names if dcp.is_part(name)]
    if deepspeed_folders.recognises(names):
        return [name for name in names if deepspeed_folders.is_part(name)]
    weights = hugging_face.choose(names)
    if weights:
        needed = [shard for name in weights.values() for shard in hugging_face.all_shards(name)]
        if address.path:  # A repository's top is a published model, whatever its training left there.
            needed += formats.training_parts(names).values()
        return needed

    checkpoint_files = [name for name in names if formats.is_checkpoint_name(name) and name != "training_args.bin"]
    checkpoint_files = checkpoint_files or [name for name in names if name.endswith(".nemo")]
    stems = {Path(name).stem for name in checkpoint_files}
    if len(stems) == 1:  # It is one checkpoint, perhaps in several formats.
        in_safetensors = [name for name in checkpoint_files if name.endswith(".safetensors")]
        return in_safetensors or checkpoint_files[:1]
    if checkpoint_files and set(checkpoint_files) == set(hugging_face.all_shards(checkpoint_files[0])):
        return checkpoint_files

    choices = sorted(path for path in paths if formats.is_checkpoint_name(Path(path).name))
    if not choices:
        raise NotFoundError(
            f"{address.source} holds no PyTorch or safetensors checkpoint. Check the name and the path."
        )
    raise UsageError(
        f"{address.source} holds {len(choices)} checkpoint files, among them {', '.join(choices[:6])}. "
        f"Pick one, such as {address.source.rstrip('/')}/{choices[0]}."
    )


def _cached_hub_checkpoint(address: _HubAddress) -> Path | None:
    """Return what huggingface_hub's cache holds for this address, if that is a checkpoint."""
    path = _cached_hub_path(address)
    if path is None or path.is_file():
        return path
    names = LocalStore(path).sizes()
    if dcp.recognises(names) or any(map(formats.is_checkpoint_name, names)):
        return path
    return None


def _cached_hub_folder(address: _HubAddress) -> Path | None:
    path = _cached_hub_path(address)
    if path is not None and path.is_file():
        return path.parent
    return path


def _cached_hub_path(address: _HubAddress) -> Path | None:
    from huggingface_hub import constants

    # `snapshot_download` may refuse a snapshot that lacks some of the repository's files, as ours do.
    cache = Path(constants.HF_HUB_CACHE, "models--" + address.repository.replace("/", "--"))
    revision = address.revision or "main"
    if not stays_inside(revision):
        return None
    try:
        commit = (cache / "refs" / revision).read_text().strip()
    except OSError:  # It is no branch or tag, so it may be a commit.
        commit = revision
    path = cache / "snapshots" / commit / address.path
    return path if path.exists() else None
