"""A place that fsspec reaches, such as a bucket, which has no locks and may have no folders."""

import posixpath
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import unquote

from torchkeep.errors import NotFoundError, StorageError, TorchkeepError, UsageError
from torchkeep.storage import remote_writing
from torchkeep.storage.remote_connection import S3, Connection, system_class
from torchkeep.storage.remote_reading import RemoteReader
from torchkeep.storage.store import UNPUBLISHED, Writer

T = TypeVar("T")

_AZURE = ("abfs", "abfss", "az")
_BUCKETS = (*S3, *_AZURE, "gs", "gcs")
_FEW_SECONDS = 3.0
# A password may hold "/" and "@"; digits and a slash after the colon are a port.
_LOGIN = re.compile(r"([^/:@]*):(?!\d+/)([^@]*(?:@[^/@]*)*)@|[^/:@]*@")
_BUCKET_LOGIN = re.compile(r"([^/:@]*):(.*)@")  # a bucket has no port


def remote_store(scheme: str, rest: str, options: Mapping[str, Any]) -> "RemoteStore":
    """The store at `scheme://rest`."""
    login = (scheme in _BUCKETS and _BUCKET_LOGIN.match(rest)) or _LOGIN.match(rest)
    if login and scheme in _AZURE and login[2] is None:  # there, what precedes the "@" is a container
        login = None
    place, _, query = rest[login.end() if login else 0 :].partition("?")
    shown = f"{scheme}://{place.rstrip('/')}"
    if not place.strip("/") or (scheme in _BUCKETS and place.startswith("/")):
        raise UsageError(f"{shown} names no bucket or folder. Give one, as in {scheme}://bucket/run.")
    if scheme in S3 and query:
        raise UsageError(f"{shown} is followed by a query, which S3 does not take. Use storage_options.")
    kind = system_class(scheme)
    try:
        path = kind._strip_protocol(shown)
        if scheme in S3:
            from_url = {"key": unquote(login[1]), "secret": unquote(login[2])} if login and login[2] else {}
        else:
            from_url = kind._get_kwargs_from_urls(f"{scheme}://{rest}")
    except ValueError:
        raise UsageError(f"{shown} is not a valid URL. Check it, and percent-encode any password in it.") from None
    return RemoteStore(Connection(scheme, {**from_url, **options}), path, shown)


@dataclass(frozen=True, eq=False)
class RemoteStore:
    _connection: Connection = field(repr=False)
    _root: str = field(repr=False)
    _shown: str

    local_path = None
    checks_its_own_bytes = True
    has_real_folders = False

    def impatient(self) -> "RemoteStore":
        """The same place, for a caller that has its own way to try again."""
        return replace(self, _connection=self._connection.with_patience(_FEW_SECONDS))

    def location(self, path: str = "") -> str:
        return f"{self._shown}/{path}" if path else self._shown

    def at(self, path: str) -> "RemoteStore":
        if path != "..":
            return RemoteStore(self._connection, self._path(path), self.location(path))
        if "/" not in self._shown.partition("://")[2]:
            return self
        return RemoteStore(self._connection, posixpath.dirname(self._root), self._shown.rpartition("/")[0])

    def names(self, folder: str = "") -> list[str]:
        return list({name: None for name, _ in self._list(folder)})

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {name: facts["size"] for name, facts in self._list(folder) if facts["type"] == "file"}

    def is_file(self, path: str = "") -> bool:
        return self._size(path) is not None

    def is_link(self, path: str) -> bool:
        return False

    def open(self, path: str) -> RemoteReader:
        size = self._size(path)
        if size is None:
            raise NotFoundError(f"{self.location(path)} does not exist. Check the path.")

        def fetch(start: int, stop: int) -> bytes:
            return self._call("read", path, lambda system, name: system.cat_file(name, start=start, end=stop))

        return RemoteReader(self.location(path), size, fetch)

    @contextmanager
    def create(self, path: str) -> Iterator[Writer]:
        upload = remote_writing.in_parts if self._connection.scheme in S3 else remote_writing.through_disk
        with self._writing(path), upload(self._connection, self._path(path), self.location(path)) as writer:
            yield writer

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

        with self._writing(path):
            self._call("write", path, request)

    def append_lines(self, path: str, lines: bytes) -> None:
        """An object cannot grow, so all of it is written again."""
        store = self.impatient()
        try:
            earlier = store._call("read", path, lambda system, name: system.cat_file(name))
        except NotFoundError:
            earlier = b""
        store.publish(path, earlier + (b"" if earlier[-1:] in (b"", b"\n") else b"\n") + lines)

    def make_folder(self, folder: str = "") -> None:
        if not self._is_bucket:  # where this might create the bucket
            with self._writing(folder):
                self._call("create", folder, lambda system, name: system.makedirs(name, exist_ok=True))

    def sync_folder(self, folder: str) -> None:
        """A request that has been answered is as durable as the store can make it."""

    def delete(self, path: str) -> None:
        with suppress(NotFoundError):
            self._call("delete", path, lambda system, name: system.rm_file(name))

    def delete_folder(self, folder: str) -> None:
        if not self._is_bucket:
            with suppress(TorchkeepError):  # a folder that stays behind harms nothing
                self.impatient()._call("delete", folder, lambda system, name: system.rmdir(name))

    def lock(self) -> AbstractContextManager[None]:
        return nullcontext()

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

    def _path(self, path: str) -> str:
        return posixpath.join(self._root, "") + path if path else self._root

    def _call(self, action: str, path: str, request: Callable[[Any, str], T]) -> T:
        return self._connection.call(action, self.location(path), lambda system: request(system, self._path(path)))

    @contextmanager
    def _writing(self, path: str) -> Iterator[None]:
        try:
            yield
        except NotFoundError as error:
            if str(error).startswith(f"{self.location(path)} "):
                raise StorageError(f"Cannot write {self.location(path)}: its folder is missing. Create it.") from None
            raise

    def _list(self, folder: str) -> list[tuple[str, dict[str, Any]]]:
        try:
            found = self._call("list", folder, lambda system, name: system.ls(name, detail=True))
        except NotFoundError:
            self._require_bucket()
            return []
        # A file lists itself, and so does a folder that a console made as an empty object.
        own = self._path(folder).strip("/")
        named = ((facts["name"].strip("/"), facts) for facts in found)
        return [(posixpath.basename(name), facts) for name, facts in named if name != own]

    def _size(self, path: str) -> int | None:
        """`None` if it is no file. fsspec's `isfile` would answer False to any error."""
        if self._is_bucket and "/" not in self._path(path):
            return None
        try:
            facts = self._call("read", path, lambda system, name: system.info(name))
        except NotFoundError:
            self._require_bucket()
            return None
        return facts["size"] if facts["type"] == "file" else None

    def _require_bucket(self) -> None:
        """S3 says so itself when the bucket is missing; the others only say "not found"."""
        if self._is_bucket and self._connection.scheme not in S3:
            try:
                self._connection.call("list", self._shown, lambda system: system.info(self._root.partition("/")[0]))
            except NotFoundError:
                raise StorageError(
                    f"Cannot list {self._shown}: its bucket does not exist. Check its name, or create it."
                ) from None
