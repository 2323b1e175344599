"""One remote file, written so that a failure publishes nothing."""

import io
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torchkeep.errors import NotFoundError, StorageError, TorchkeepError
from torchkeep.storage.local_files import explained
from torchkeep.storage.remote_connection import Connection
from torchkeep.storage.store import Writer

_PART = 16 << 20
_PARTS_AT_ONCE = 4
# S3 takes 10,000 parts. Growing them after every so many lets a file reach 1.6 TiB.
_PARTS_OF_A_SIZE = 500
# The client's own limits do not cover a server that stops taking a request's body.
_SECONDS_A_REQUEST = 300


@contextmanager
def in_parts(connection: Connection, path: str, shown: str) -> Iterator[Writer]:
    upload = _Multipart(connection, path, shown)
    try:
        yield upload
        upload.finish()
    except BaseException:
        upload.abort()
        raise


@contextmanager
def through_disk(connection: Connection, path: str, shown: str) -> Iterator[Writer]:
    """fsspec has no common way to send parts, and a file from its `open` is published even after an exception."""
    with explained("keep a temporary copy (in TMPDIR) of", shown), tempfile.TemporaryDirectory("-torchkeep") as place:
        with open(f"{place}/upload", "wb") as file:
            yield _Spool(file)
        connection.call("write", shown, lambda system: system.put_file(file.name, path))


class _Spool:
    def __init__(self, file: io.BufferedWriter) -> None:
        self._file = file

    def write(self, data: memoryview) -> None:
        self._file.write(data)


class _Multipart:
    """An upload to S3. Each part is a copy, so the caller may reuse its memory as soon as `write` returns."""

    def __init__(self, connection: Connection, path: str, shown: str) -> None:
        self._connection, self._path, self._shown = connection, path, shown
        self._upload: dict[str, str] = {}
        self._held = io.BytesIO()
        self._size = self._count = 0
        self._tags: dict[int, str] = {}
        self._sending: deque[threading.Thread] = deque()
        self._failures: list[Exception] = []

    def write(self, data: memoryview) -> None:
        self._size += len(data)
        while data:
            room = _PART * (1 + self._count // _PARTS_OF_A_SIZE) - self._held.tell()
            if room:
                self._held.write(data[:room])
                data = data[room:]
            else:
                self._send_held()

    def finish(self) -> None:
        if not self._upload:
            self._request("put_object", Body=self._held.getvalue())
            return
        self._send_held()
        self._wait(leaving=0)
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        try:
            self._request("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except StorageError:
            # If only the answer was lost, the store no longer knows the upload when it is asked again.
            with suppress(TorchkeepError):
                once = self._connection.with_patience(0)
                if once.call("write", self._shown, lambda system: system.size(self._path)) == self._size:
                    return
            raise

    def abort(self) -> None:
        self._connection = self._connection.with_patience(0)
        for thread in self._sending:
            thread.join()
        if self._upload:
            with suppress(TorchkeepError):
                self._request("abort_multipart_upload")

    def _send_held(self) -> None:
        if not self._upload:
            self._upload = {"UploadId": self._request("create_multipart_upload")["UploadId"]}
        self._wait(leaving=_PARTS_AT_ONCE - 1)
        self._count += 1
        part, self._held = (self._count, self._held.getvalue()), io.BytesIO()
        thread = threading.Thread(target=self._send, args=part, name="torchkeep-io")
        try:
            thread.start()
            self._sending.append(thread)
        except RuntimeError:  # no new threads at exit on Python 3.12, nor past a process limit
            self._send(*part)

    def _send(self, number: int, data: bytes) -> None:
        try:
            self._tags[number] = self._request("upload_part", PartNumber=number, Body=data)["ETag"]
        except Exception as error:
            self._failures.append(error)

    def _wait(self, leaving: int) -> None:
        while len(self._sending) > leaving:
            self._sending.popleft().join()
        if self._failures:
            raise self._failures[0]

    def _request(self, method: str, **fields: Any) -> Any:
        def request(system: Any) -> Any:
            bucket, key, _ = system.split_path(self._path)
            place = {"Bucket": bucket, "Key": key, **self._upload, **system.req_kw}
            return system.call_s3(method, **place, **fields, timeout=_SECONDS_A_REQUEST)

        try:
            return self._connection.call("write", self._shown, request)
        except NotFoundError:
            raise StorageError(f"Cannot write {self._shown}: the store has dropped the upload. Try again.") from None
