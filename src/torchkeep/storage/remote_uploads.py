"""Writes a remote file so that a failure publishes nothing."""

import io
import math
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torchkeep.errors import NotFoundError, StorageError, TorchkeepError
from torchkeep.storage.local_files import explained_for_copy
from torchkeep.storage.remote_connection import Connection
from torchkeep.storage.store import Writer

_SMALLEST_PART = 16 << 20
_PARTS_AT_ONCE = 4
# S3 takes at most 10,000 parts, and Cloudflare R2 needs all but the last to have one size.
_MOST_PARTS = 10_000
# A file of unknown size has equal parts up to 78 GiB. They then grow after every so many, which lets it reach 1.7 TiB.
_EQUAL_PARTS = 5000
_PARTS_PER_SIZE = 125
# The client's own limits do not cover a server that stops taking a request's body.
_SECONDS_PER_REQUEST = 300


@contextmanager
def upload_in_parts(connection: Connection, path: str, location: str, size: int | None) -> Iterator[Writer]:
    """Write a file to S3. It appears only if the block ends without an error."""
    upload = _MultipartUpload(connection, path, location, size)
    try:
        yield upload
        upload.finish()
    except BaseException:
        upload.abort()
        raise


@contextmanager
def upload_through_disk(connection: Connection, path: str, location: str) -> Iterator[Writer]:
    """Write a temporary local file, and upload it if the block ends without an error.

    fsspec has no common way to send parts, and a file from its `open` is published even after an exception.
    """
    with explained_for_copy(location), tempfile.TemporaryDirectory("-torchkeep") as folder:
        with open(f"{folder}/upload", "wb") as file:
            yield _TemporaryFileWriter(file)
        connection.call("write", location, lambda system: system.put_file(file.name, path))


class _TemporaryFileWriter:
    def __init__(self, file: io.BufferedWriter) -> None:
        self._file = file

    def write(self, data: memoryview) -> None:
        self._file.write(data)


class _MultipartUpload:
    """An upload to S3. Each part is a copy, so the caller may reuse its memory as soon as `write` returns."""

    def __init__(self, connection: Connection, path: str, location: str, size: int | None) -> None:
        self._connection, self._path, self._location = connection, path, location
        self._final_size = size
        # Empty until there is more than one part: a smaller file goes in a single request.
        self._upload_id_field: dict[str, str] = {}
        self._next_part = io.BytesIO()
        self._size = self._parts_started = 0
        self._etags: dict[int, str] = {}
        self._sending: deque[threading.Thread] = deque()
        self._failures: list[Exception] = []

    def write(self, data: memoryview) -> None:
        self._size += len(data)
        while data:
            room = part_size(self._parts_started, self._final_size) - self._next_part.tell()
            if room:
                self._next_part.write(data[:room])
                data = data[room:]
            else:
                self._send_next_part()

    def finish(self) -> None:
        if not self._upload_id_field:
            self._request("put_object", Body=self._next_part.getvalue())
            return
        self._send_next_part()
        self._wait_for_parts(still_sending=0)
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._etags.items())]
        try:
            self._request("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except StorageError:
            # If only the answer was lost, the store no longer knows the upload when it is asked again.
            with suppress(TorchkeepError):
                once = self._connection.retrying_for(0)
                if once.call("write", self._location, lambda system: system.size(self._path)) == self._size:
                    return
            raise

    def abort(self) -> None:
        self._connection = self._connection.retrying_for(0)
        for thread in self._sending:
            thread.join()
        if self._upload_id_field:
            with suppress(TorchkeepError):
                self._request("abort_multipart_upload")

    def _send_next_part(self) -> None:
        if not self._upload_id_field:
            self._upload_id_field = {"UploadId": self._request("create_multipart_upload")["UploadId"]}
        self._wait_for_parts(still_sending=_PARTS_AT_ONCE - 1)
        self._parts_started += 1
        number, data = self._parts_started, self._next_part.getvalue()
        self._next_part = io.BytesIO()
        thread = threading.Thread(target=self._send, args=(number, data), name="torchkeep-io")
        try:
            thread.start()
            self._sending.append(thread)
        except RuntimeError:  # no new threads at exit on Python 3.12, nor past a process limit
            self._send(number, data)

    def _send(self, number: int, data: bytes) -> None:
        try:
            self._etags[number] = self._request("upload_part", PartNumber=number, Body=data)["ETag"]
        except Exception as error:
            self._failures.append(error)

    def _wait_for_parts(self, still_sending: int) -> None:
        """Wait until at most `still_sending` parts are under way, and raise the first failure."""
        while len(self._sending) > still_sending:
            self._sending.popleft().join()
        if self._failures:
            raise self._failures[0]

    def _request(self, method: str, **fields: Any) -> Any:
        def request(system: Any) -> Any:
            bucket, key, _ = system.split_path(self._path)
            destination = {"Bucket": bucket, "Key": key, **self._upload_id_field, **system.req_kw}
            return system.call_s3(method, **destination, **fields, timeout=_SECONDS_PER_REQUEST)

        try:
            return self._connection.call("write", self._location, request)
        except NotFoundError:
            raise StorageError(f"Cannot write {self._location}: the store has dropped the upload. Try again.") from None


def part_size(parts_before: int, file_size: int | None) -> int:
    """Return the size of an upload's next part."""
    if file_size is not None:
        return _SMALLEST_PART * max(math.ceil(file_size / (_SMALLEST_PART * _MOST_PARTS)), 1)
    if parts_before < _EQUAL_PARTS:
        return _SMALLEST_PART
    return _SMALLEST_PART * (2 + (parts_before - _EQUAL_PARTS) // _PARTS_PER_SIZE)
