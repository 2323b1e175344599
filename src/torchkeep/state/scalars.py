"""Values with nothing inside them, which JSON has no spelling for: each becomes a tag and a piece of text."""

import base64
import datetime
import decimal
import fractions
import pathlib
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchkeep.tensors import dtypes


class Spelling(NamedTuple):
    tag: str
    write: Callable[[Any], str]
    read: Callable[[str], Any]


def _integers(text: str) -> list[int]:
    return [int(word) for word in text.split()]


def _path(pure: type[pathlib.PurePath]) -> Callable[[str], pathlib.PurePath]:
    """A path from the other family of systems can only be a pure one here."""
    return lambda text: (pathlib.Path if isinstance(pathlib.Path(), pure) else pure)(text)


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


BY_TYPE: dict[type, Spelling] = {
    int: Spelling("int", hex, lambda text: int(text, 16)),
    float: Spelling("float", repr, float),
    complex: Spelling("complex", repr, complex),
    bytes: Spelling("bytes", _base64, base64.b64decode),
    bytearray: Spelling("bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    range: Spelling("range", lambda r: f"{r.start} {r.stop} {r.step}", lambda text: range(*_integers(text))),
    pathlib.PosixPath: Spelling("posix_path", str, _path(pathlib.PurePosixPath)),
    pathlib.WindowsPath: Spelling("windows_path", str, _path(pathlib.PureWindowsPath)),
    pathlib.PurePosixPath: Spelling("pure_posix_path", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Spelling("pure_windows_path", str, pathlib.PureWindowsPath),
    decimal.Decimal: Spelling("decimal", str, decimal.Decimal),
    fractions.Fraction: Spelling(
        "fraction", lambda f: f"{f.numerator} {f.denominator}", lambda text: fractions.Fraction(*_integers(text))
    ),
    uuid.UUID: Spelling("uuid", str, uuid.UUID),
    datetime.datetime: Spelling("datetime", datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    datetime.date: Spelling("date", datetime.date.isoformat, datetime.date.fromisoformat),
    datetime.time: Spelling("time", datetime.time.isoformat, datetime.time.fromisoformat),
    datetime.timedelta: Spelling(
        "timedelta",
        lambda span: f"{span.days} {span.seconds} {span.microseconds}",
        lambda text: datetime.timedelta(*_integers(text)),
    ),
    torch.Size: Spelling("size", lambda size: " ".join(map(str, size)), lambda text: torch.Size(_integers(text))),
    torch.dtype: Spelling("dtype", dtypes.NAMES.__getitem__, dtypes.BY_NAME.__getitem__),
    torch.device: Spelling("device", str, torch.device),
}
BY_TAG = {spelling.tag: spelling for spelling in BY_TYPE.values()}

FACTORIES = {kind.__name__: kind for kind in (list, dict, set, tuple, int, float, bool, str)}
"""What a `defaultdict` may make its missing values with."""
