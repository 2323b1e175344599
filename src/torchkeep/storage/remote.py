"""Implements `Store` for what fsspec reaches, such as a bucket, which has no locks and may have no folders."""

import posixpath
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import unquote

from torchkeep.errors import NotFoundError, StorageError, TorchkeepError, UsageError
from torchkeep.storage.remote_connection import S3, Connection, connection_to, options_in_url, path_in_url, system_class
from torchkeep.storage.remote_ranges import download
from torchkeep.storage.remote_reader import RemoteReader
from torchkeep.storage.remote_uploads import upload_in_parts, upload_through_disk
from torchkeep.storage.store import UNPUBLISHED, Writer

T = TypeVar("T")

_AZURE = ("abfs", "abfss", "az")
_BUCKETS = (*S3, *_AZURE, "gs", "gcs")
_IMPATIENT_RETRY_SECONDS = 3.0
# A password may hold "/" and "@"; digits and a slash after the colon are a port.
_LOGIN = re.compile(r"(?P<user>[^/:@]*):(?!\d+/)(?P<password>[^@]*(?:@[^/@]*)*)@|[^/:@]*@")
_BUCKET_LOGIN = re.compile(r"(?P<user>[^/:@]*):(?P<password>.*)@")  # a bucket has no port


def remote_store(scheme: str, rest: str, options: Mapping[str, Any]) -> "RemoteStore":
    """Return the store at `scheme://rest`. A login or a query in the URL is used, but left out of every message."""
    login = _login_in(scheme, rest)
    without_login = rest
    if login:
        without_login = rest[login.end() :]
    place, _, query = without_login.partition("?")
    url = f"{scheme}://{place.rstrip('/')}"
    if not place.strip("/") or (scheme in _BUCKETS and place.startswith("/")):
        raise UsageError(f"{url} names no bucket or folder. Give one, as in {scheme}://bucket/run.")
    if scheme in S3 and query:
        raise UsageError(f"{url} is followed by a query, which S3 does not take. Use storage_options.")
    system_type = system_class(scheme)
    try:
        path = path_in_url(system_type, url)
        from_url = {}
        if scheme not in S3:
            from_url = options_in_url(system_type, f"{scheme}://{rest}")
        elif login and login["password"]:
            from_url = {"key": unquote(login["user"]), "secret": unquote(login["password"])}
    except ValueError:
        raise UsageError(f"{url} is not a valid URL. Check it, and percent-encode any password in it.") from None
    return RemoteStore(connection_to(scheme, {**from_url, **options}), path, url)


def _login_in(scheme: str, rest: str) -> re.Match[str] | None:
    """Match the `user:password@` or `user@` with which `rest` begins, if it does."""
    login = None
    if scheme in _BUCKETS:
        login = _BUCKET_LOGIN.match(rest)
    if login is None:
        login = _LOGIN.match(rest)
    if login and scheme in _AZURE and login["password"] is None:  # on Azure, what precedes the "@" is a container
        return None
    return login


@dataclass(frozen=True, eq=False)
class RemoteStore:
    """A folder behind a URL. `Store` says what each method guarantees."""

    _connection: Connection = field(repr=False)
    _root: str = field(repr=False)
    """The root as the file system knows it."""
    _url: str
    """The root as users see it, with no credentials."""

    local_path = None
    checks_its_own_bytes = True
    has_real_folders = False
    can_append = False

    def impatient(self) -> "RemoteStore":
        return replace(self, _connection=self._connection.retrying_for(_IMPATIENT_RETRY_SECONDS))

    def location(self, path: str = "") -> str:
        if not path:
            return self._url
        return f"{self._url}/{path}"

    def at(self, path: str) -> "RemoteStore":
        if path != "..":
            return RemoteStore(self._connection, self._path(path), self.location(path))
        _, _, place = self._url.partition("://")
        if "/" not in place:  # nothing is above a bucket
            return self
        parent_url, _, _ = self._url.rpartition("/")
        return RemoteStore(self._connection, posixpath.dirname(self._root), parent_url)

    def names(self, folder: str = "") -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._list(folder)))  # a file and a folder may share a name

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {name: details["size"] for name, details in self._list(folder) if details["type"] == "file"}

    def is_file(self, path: str = "") -> bool:
        return self._file_size(path) is not None

    def is_link(self, path: str) -> bool:
        return False

    def open(self, path: str) -> RemoteReader:
        size = self._file_size(path)
        if size is None:
            raise NotFoundError(f"{self.location(path)} does not exist. Check the path.")
        fetch = partial(download, self._connection, self._path(path), self.location(path))
        return RemoteReader(self.location(path), size, fetch)

    @contextmanager
    def create(self, path: str, size: int | None = None) -> Iterator[Writer]:
        if self._connection.scheme in S3:
            upload = upload_in_parts(self._connection, self._path(path), self.location(path), size)
        else:
            upload = upload_through_disk(self._connection, self._path(path), self.location(path))
        with self._explaining_missing_folder(path), upload as writer:
            yield writer

    def touch(self, path: str) -> None:
        with self._explaining_missing_folder(path):
            self._call("write", path, lambda system, name: system.pipe_file(name, b""))

    def publish(self, path: str, data: bytes) -> None:
        if self._connection.scheme in S3:
            with self.create(path) as writer:
                writer.write(memoryview(data))
            return

        def request(system: Any, name: str) -> None:
            if self._is_bucket:
                system.pipe_file(name, data)
            else:
                system.pipe_file(name + UNPUBLISHED, data)
                system.mv(name + UNPUBLISHED, name)

        with self._explaining_missing_folder(path):
            self._call("write", path, request)

    def append_lines(self, path: str, lines: bytes) -> None:
        """Write the whole file again with the lines added, because an object cannot grow."""
        try:
            earlier = self._call("read", path, lambda system, name: system.cat_file(name))
        except NotFoundError:
            earlier = b""
        if earlier and not earlier.endswith(b"\n"):
            earlier += b"\n"
        self.publish(path, earlier + lines)

    def make_folder(self, folder: str = "") -> None:
        if not self._is_bucket:  # a bucket needs no folders, and this might create the bucket itself
            with self._explaining_missing_folder(folder):
                self._call("create", folder, lambda system, name: system.makedirs(name, exist_ok=True))

    def sync_folder(self, folder: str) -> None:
        """Do nothing: a request that has been answered is as durable as the store can make it."""

    def delete(self, path: str) -> None:
        with suppress(NotFoundError):
            self._call("delete", path, lambda system, name: system.rm_file(name))

    def delete_folder(self, folder: str) -> None:
        with suppress(TorchkeepError):  # a folder that stays behind harms nothing
            if not self._is_bucket:
                self._call_impatiently("delete", folder, lambda system, name: system.rmdir(name))
            # The root stays: it may be the bucket itself, or a folder that its owner has given permissions.
            elif folder and not self.impatient().names(folder):
                self._call_impatiently("delete", folder, self._delete_empty_folder_of_bucket)

    def lock(self, path: str = ".lock") -> AbstractContextManager[bool]:
        return nullcontext(False)

    def probe(self) -> None:
        name = f".probe-{secrets.token_hex(4)}"
        # Looking comes first, because some servers create a missing bucket when they are written to.
        was_empty = not self.names()
        self.make_folder()
        self.publish(name, b"")
        self.delete(name)
        if was_empty:
            self.delete_folder("")

    @property
    def _is_bucket(self) -> bool:
        return self._connection.scheme in _BUCKETS

    def _delete_empty_folder_of_bucket(self, system: Any, name: str) -> None:
        """A hierarchical bucket keeps a folder after its last file has gone. On a flat one this finds nothing."""
        if self._connection.scheme in S3:
            bucket, key, _ = system.split_path(name)
            system.call_s3("delete_object", Bucket=bucket, Key=f"{key}/", **system.req_kw)
        elif self._connection.scheme in _AZURE:  # adlfs's `rmdir` does nothing below a container
            system.rm_file(name)
        else:
            system.rmdir(name)

    def _path(self, path: str) -> str:
        if not path:
            return self._root
        return posixpath.join(self._root, "") + path

    def _call(self, action: str, path: str, request: Callable[[Any, str], T]) -> T:
        """Return `request(file_system, full_path)`, with the connection's retries and messages."""
        return self._connection.call(action, self.location(path), lambda system: request(system, self._path(path)))

    def _call_impatiently(self, action: str, path: str, request: Callable[[Any, str], T]) -> T:
        connection = self._connection.retrying_for(_IMPATIENT_RETRY_SECONDS)
        return connection.call(action, self.location(path), lambda system: request(system, self._path(path)))

    @contextmanager
    def _explaining_missing_folder(self, path: str) -> Iterator[None]:
        """Report "not found" during a write as a missing folder, since the file itself is not meant to exist yet."""
        try:
            yield
        except NotFoundError as error:
            if str(error).startswith(f"{self.location(path)} "):
                raise StorageError(f"Cannot write {self.location(path)}: its folder is missing. Create it.") from None
            raise

    def _list(self, folder: str) -> list[tuple[str, dict[str, Any]]]:
        """Return the name of each thing in a folder, with fsspec's details of it."""
        try:
            listing = self._call("list", folder, lambda system, name: system.ls(name, detail=True))
        except NotFoundError:
            self._require_bucket()
            return []
        own_path = self._path(folder).strip("/")
        contents = []
        for details in listing:
            path = details["name"].strip("/")
            # A file lists itself, and so does a folder that a console made as an empty object.
            if path != own_path:
                contents.append((posixpath.basename(path), details))
        return contents

    def _file_size(self, path: str) -> int | None:
        """Return `None` if the path is no file. fsspec's `isfile` is not used: it answers False to any error."""
        if self._is_bucket and "/" not in self._path(path):
            return None
        try:
            details = self._call("read", path, lambda system, name: system.info(name))
        except NotFoundError:
            self._require_bucket()
            return None
        if details["type"] != "file":
            return None
        return details["size"]

    def _require_bucket(self) -> None:
        """Raise if the bucket is missing. S3 says so itself, but other stores only say "not found"."""
        if self._is_bucket and self._connection.scheme not in S3:
            bucket, _, _ = self._root.partition("/")
            try:
                self._connection.call("list", self._url, lambda system: system.info(bucket))
            except NotFoundError:
                raise StorageError(
                    f"Cannot list {self._url}: its bucket does not exist. Check its name, or create it."
                ) from None
