"""Downloads a range of a remote file in pieces, so that a long range takes little memory."""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from torchkeep.errors import StorageError
from torchkeep.storage.remote_connection import S3, Connection


def download(connection: Connection, path: str, location: str, start: int, stop: int) -> Generator[bytes, None, None]:
    """Yield exactly the bytes from `start` to `stop`."""
    source = _OneS3Request(path, stop) if connection.scheme in S3 else _SeveralRequests(path)
    with closing(source):
        for first in range(start, stop, source.bytes_at_once):
            last = min(first + source.bytes_at_once, stop)
            pieces = connection.call("read", location, partial(source.receive, first, last))
            sent = sum(map(len, pieces))
            if sent != last - first:
                raise StorageError(
                    f"Cannot read {location}: the store sent {sent:,} bytes instead of {last - first:,}. "
                    "If the file is being replaced, try again."
                )
            yield from pieces


class _SeveralRequests:
    """Asks for each part of the range anew, since fsspec has no common way to stream one."""

    bytes_at_once = 16 << 20

    def __init__(self, path: str) -> None:
        self._path = path

    def receive(self, first: int, last: int, system: Any) -> list[bytes]:
        return [system.cat_file(self._path, start=first, end=last)]

    def close(self) -> None:
        """Do nothing: no request stays open."""


class _OneS3Request:
    """Asks for all up to `stop`, and takes the answer part by part. If that breaks off, it asks for the rest."""

    bytes_at_once = 4 << 20

    def __init__(self, path: str, stop: int) -> None:
        self._path, self._stop = path, stop
        self._body: Any = None
        self._loop: Any = None

    def receive(self, first: int, last: int, system: Any) -> list[bytes]:
        from fsspec.asyn import sync

        if self._body is None:
            bucket, key, _ = system.split_path(self._path)
            wanted = f"bytes={first}-{self._stop - 1}"
            answer = system.call_s3("get_object", Bucket=bucket, Key=key, Range=wanted, **system.req_kw)
            self._body, self._loop = answer["Body"], system.loop
        count = last - first
        if last == self._stop:
            count += 1  # so as to notice an answer that is too long, as from a server that ignores the range
        try:
            return sync(self._loop, _pieces_of, self._body, count)
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        if self._body is not None:
            self._loop.call_soon_threadsafe(self._body.close)
            self._body = None


async def _pieces_of(body: Any, count: int) -> list[bytes]:
    """Return the next `count` bytes as they arrive, or fewer if the answer ends. Joining them would be another copy."""
    pieces = []
    while count and (piece := await body.read(count)):
        pieces.append(piece)
        count -= len(piece)
    return pieces
