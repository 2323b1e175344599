"""Keeps a log, which is a text that only grows, so that adding to it costs no more as it gets long.

Where a file can grow, a log is one file. An object cannot, so there the log goes on in further *parts*, each named for
the byte at which it starts: `name`, `name.000000008192` and so on. New lines are joined with the last parts while those
are no larger than the rest that is being written. So a log has few parts, and each byte is written only a few times.

A log has one writer at a time, and any number of readers.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from torchkeep.errors import NotFoundError, StorageError
from torchkeep.storage.store import UNPUBLISHED, Store, read_bytes

T = TypeVar("T")

_DIGITS = 12
_ALWAYS_JOINED = 4 << 10
_NEVER_JOINED = 8 << 20
_BYTES_COMPARED = 1 << 10
_ATTEMPTS = 5


class _LogPart(NamedTuple):
    start: int
    size: int
    name: str

    @property
    def end(self) -> int:
        return self.start + self.size


class _ListedLog:
    """A log's files as they were at one moment."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._files = []
        for file, size in store.sizes().items():
            start = start_of_part(name, file)
            if start is not None:
                self._files.append(_LogPart(start, size, file))
        self._files.sort()
        self._parts: list[_LogPart] = []
        for part in self._files:
            # An interrupted join leaves parts behind whose bytes are also in an earlier one.
            if not self._parts or part.end > self._parts[-1].end:
                self._parts.append(part)
        self.size = sum(part.size for part in self._parts)

    def read_from(self, start: int) -> bytes:
        data = bytearray()
        for part in self._parts:
            if start < part.size:
                reader = self._store.open(part.name)
                if reader.size < part.size:
                    raise NotFoundError(f"{reader.location} was replaced while it was being read. Try again.")
                data += read_bytes(reader, start, part.size - start)
            start = max(start - part.size, 0)
        return bytes(data)

    def append(self, lines: bytes) -> None:
        if not lines:
            return
        if not self._parts:
            self._store.make_folder()
            self._store.append_lines(self._name, lines)
        elif self._store.can_append:
            self._store.append_lines(self._parts[-1].name, lines)
        else:
            self._append_by_joining(lines)

    def replace(self, text: bytes) -> None:
        self._store.make_folder()
        self._delete_after(0)
        self._store.delete(self._name + UNPUBLISHED)
        self._store.publish(self._name, text)

    def _append_by_joining(self, lines: bytes) -> None:
        first, size = None, len(lines)
        for part in reversed(self._parts):
            if part.size > max(size, _ALWAYS_JOINED) or part.size >= _NEVER_JOINED:
                break
            first, size = part, size + part.size
        if first is None:
            self._store.publish(f"{self._name}.{self._parts[-1].end:0{_DIGITS}}", lines)
            return
        earlier = self.read_from(self.size - (size - len(lines)))
        if earlier and not earlier.endswith(b"\n"):
            earlier += b"\n"
        self._store.publish(first.name, earlier + lines)
        self._delete_after(first.start)

    def _delete_after(self, start: int) -> None:
        """The last part goes first, so that an interruption leaves no gap."""
        for part in reversed(self._files):
            if part.start > start:
                self._store.delete(part.name)


def start_of_part(name: str, file: str) -> int | None:
    """Return the byte at which a file starts in the log called `name`, or `None` if it is no part of that log."""
    if file == name:
        return 0
    stem, _, digits = file.rpartition(".")
    if stem == name and len(digits) == _DIGITS and digits.isdecimal():
        return int(digits)
    return None


def read_log(store: Store, name: str) -> bytes:
    """Return the whole log, which is empty if there is none."""
    return _beside_a_writer(lambda: _ListedLog(store, name).read_from(0))


def append_to_log(store: Store, name: str, lines: bytes) -> None:
    _ListedLog(store, name).append(lines)


def copy_log(source: Store, destination: Store, name: str) -> None:
    """Bring the destination's log up to date. A log only grows, so the longer of two is the later."""
    _beside_a_writer(lambda: _copy_new_lines(source, destination, name))


def _copy_new_lines(source: Store, destination: Store, name: str) -> None:
    original = _ListedLog(source, name)
    if not original.size:
        return
    copy = _ListedLog(destination, name)
    if original.size <= copy.size:
        return
    if copy.size:
        # The two may have gone separate ways, as after a restart on a machine that had an older log.
        compared_from = max(copy.size - _BYTES_COMPARED, 0)
        known, rest = copy.read_from(compared_from), original.read_from(compared_from)
        if known.endswith(b"\n") and rest.startswith(known):
            try:
                copy.append(_whole_lines(rest[len(known) :]))
                return
            except StorageError:
                if not destination.can_append:  # otherwise it may be a mounted bucket, which takes only new files
                    raise
    _ListedLog(destination, name).replace(_whole_lines(original.read_from(0)))


def _whole_lines(text: bytes) -> bytes:
    """Leave out a last line that is still being written."""
    return text[: text.rfind(b"\n") + 1]


def _beside_a_writer(action: Callable[[], T]) -> T:
    """Start again if the writer joins parts between their listing and their reading."""
    for _ in range(_ATTEMPTS - 1):
        with suppress(NotFoundError):
            return action()
    return action()
