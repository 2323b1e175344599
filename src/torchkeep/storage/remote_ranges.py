"""Downloads a range of a remote file in pieces, so that a long range takes little memory."""

import asyncio
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from torchkeep.errors import StorageError
from torchkeep.storage.remote_connection import S3, Connection, get_s3_object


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
        self._loop: asyncio.AbstractEventLoop | None = None
        # After a Ctrl-C the loop goes on receiving, and an answer that was never closed would keep its connection.
        self._receiving = asyncio.Lock()

    def receive(self, first: int, last: int, system: Any) -> list[bytes]:
        self._loop = system.loop
        return asyncio.run_coroutine_threadsafe(self._receive(first, last, system), system.loop).result()

    def close(self) -> None:
        if self._loop is not None:
            asyncio.run_coroutine_threadsafe(self._close_when_received(), self._loop)

    async def _receive(self, first: int, last: int, system: Any) -> list[bytes]:
        async with self._receiving:
            try:
                if self._body is None:
                    answer = await get_s3_object(system, self._path, Range=f"bytes={first}-{self._stop - 1}")
                    self._body = answer["Body"]
                    if first > 0 and not answer.get("ContentRange", "").startswith(f"bytes {first}-"):
                        raise OSError("the store does not send the range of bytes that it is asked for")
                return await _pieces_of(self._body, last - first)
            except Exception:
                self._close_body()
                raise

    async def _close_when_received(self) -> None:
        async with self._receiving:
            self._close_body()

    def _close_body(self) -> None:
        if self._body is not None:
            self._body.close()
            self._body = None


async def _pieces_of(body: Any, count: int) -> list[bytes]:
    """Return the next `count` bytes as they arrive, or fewer if the answer ends. Joining them would be another copy."""
    pieces = []
    while count and (piece := await body.read(count)):
        pieces.append(piece)
        count -= len(piece)
    return pieces
