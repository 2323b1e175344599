"""Everything torchkeep raises or warns of. A message gives the path, the fact and the next step."""

import logging
import os
import re
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# For log files. It stays apart from the root logger, or each warning would be printed twice.
_warnings_log = logging.getLogger("torchkeep.warnings")
_warnings_log.propagate = False
_warnings_log.addHandler(logging.NullHandler())


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], text)


class TorchkeepError(Exception):
    """Root of all torchkeep errors."""

    def __str__(self) -> str:
        return printable(str(self.args[0])) if self.args else ""


class NotFoundError(TorchkeepError, FileNotFoundError):
    """The checkpoint that was asked for does not exist."""


class DamagedError(TorchkeepError, ValueError):
    """Stored bytes are not the ones that were written."""


class MismatchError(TorchkeepError, ValueError):
    """A sound checkpoint does not fit the live objects."""


class StorageError(TorchkeepError, OSError):
    """The storage refused a read or a write, or another job is using it."""


class RivalError(StorageError):
    """Another job is writing to the run, which saving elsewhere would not mend."""


class UnsupportedError(TorchkeepError, TypeError):
    """A value cannot be stored, or a file is of a kind that this release cannot read."""


class UsageError(TorchkeepError, ValueError):
    """An argument is wrong, or a call came at the wrong time."""


class Preempted(SystemExit):
    """A signal asked the run to stop, and what was saved is durable. Uncaught, it exits with 128 + the signal."""

    def __init__(self, code: int = 143, step: int | None = None) -> None:
        super().__init__(code)
        self.step = step
        """That of the checkpoint to resume from."""


class TorchkeepWarning(UserWarning):
    """Training can go on, but not quite as promised."""


def warn(message: str) -> None:
    """Issue a `TorchkeepWarning` that points at the user's line."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    _warnings_log.warning("%s", printable(message))
    warnings.warn(printable(message), TorchkeepWarning, stacklevel=level)
