"""Defines every error and warning of torchkeep. A message gives the path, the fact and the next step."""

import contextlib
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

# Log files attach to this logger. It does not pass records to the root logger, or each warning would be printed twice.
_warnings_log = logging.getLogger("torchkeep.warnings")
_warnings_log.propagate = False
_warnings_log.addHandler(logging.NullHandler())

_advice: ContextVar[Mapping[str, str] | None] = ContextVar("advice", default=None)

checks_for_repeats: list[Callable[[str], bool]] = []
"""`distributed` adds its own, since this file must not import torch."""
_formatting_lock = threading.RLock()


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot steer the terminal."""
    return _UNPRINTABLE.sub(_escaped, text)


def _escaped(match: re.Match[str]) -> str:
    return ascii(match.group()).strip("'")


class TorchkeepError(Exception):
    """The base class of every torchkeep error.

    Example:
        >>> try:
        ...     tk.read("no-such-run")
        ... except tk.TorchkeepError as error:
        ...     print(type(error).__name__)
        NotFoundError
    """

    def __str__(self) -> str:
        if not self.args:
            return ""
        return printable(str(self.args[0]))


class NotFoundError(TorchkeepError, FileNotFoundError):
    """The checkpoint that was asked for does not exist.

    Example:
        >>> try:
        ...     tk.load_weights(nn.Linear(2, 2), "pretrained")
        ... except tk.NotFoundError:
        ...     print("Training from scratch.")
        Training from scratch.
    """


class PrunedError(NotFoundError):
    """A live run deleted a checkpoint while it was being read. Whoever asked for the run's newest looks again."""


class DamagedError(TorchkeepError, ValueError):
    """The stored bytes are not the ones that were written: a hash or a size is wrong, or a file is missing.

    Example:
        >>> import os
        >>> tk.save("saved", {"weights": torch.ones(3)})
        >>> os.truncate("saved/weights.safetensors", 10)
        >>> try:
        ...     tk.read("saved")
        ... except tk.DamagedError:
        ...     print("The checkpoint is damaged.")
        The checkpoint is damaged.
    """


class PartError(DamagedError):
    """A folder is one machine's part of a checkpoint, and lacks the files that other machines hold."""


class MismatchError(TorchkeepError, ValueError):
    """The checkpoint is sound, but does not fit the live objects.

    Example:
        >>> tk.save("small", nn.Linear(2, 2))
        >>> try:
        ...     tk.load_weights(nn.Linear(8, 8), "small")
        ... except tk.MismatchError:
        ...     print("These weights belong to another model.")
        These weights belong to another model.
    """


class StorageError(TorchkeepError, OSError):
    """The storage refused a read or a write, or another job is using it.

    Example:
        >>> open("a-file", "w").close()
        >>> try:
        ...     tk.save("a-file/saved", {"step": 1})
        ... except tk.StorageError:
        ...     print("Cannot save there.")
        Cannot save there.
    """


class ConcurrentJobError(StorageError):
    """Another job is writing to the run. Unlike other storage errors, it is no reason to save to a spare."""


class UnsupportedError(TorchkeepError, TypeError):
    """A value cannot be stored, or a file is of a kind that this release cannot read.

    Example:
        >>> try:
        ...     tk.save("saved", {"batches": iter(range(3))})
        ... except tk.UnsupportedError:
        ...     print("An iterator cannot be stored.")
        An iterator cannot be stored.
    """


class UsageError(TorchkeepError, ValueError):
    """An argument is wrong, or a call came at the wrong time.

    Example:
        >>> tk.save("saved", {"step": 1})
        >>> try:
        ...     tk.save("saved", {"step": 2})
        ... except tk.UsageError:
        ...     print("A checkpoint is never overwritten.")
        A checkpoint is never overwritten.
    """


class Preempted(SystemExit):
    """A signal asked the run to stop, and what was saved is durable.

    If it is not caught, the process exits with 128 plus the number of the signal.

    Example:
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}, every=100) as ckpt:
        ...     try:
        ...         for step in range(1, 4):
        ...             saved = ckpt.maybe_save(step)
        ...     except tk.Preempted as stop:  # after a SIGTERM
        ...         print(f"The next job resumes from step {stop.step}.")
        ...         raise
    """

    def __init__(self, code: int = 143, step: int | None = None) -> None:
        super().__init__(code)
        self.step = step
        """The step of the checkpoint to resume from."""


class TorchkeepWarning(UserWarning):
    """Training can go on, but not quite as promised. The message says what is missing.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", tk.TorchkeepWarning)  # any such warning stops the script
        ...     tk.save("saved", nn.Linear(2, 2))
    """


class InexactWarning(TorchkeepWarning):
    """A resumed run would not be, or is not, bit-identical to one that never stopped. The message says why.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", tk.InexactWarning)  # accept nothing less than an exact resume
        ...     with tk.Checkpointer("run", {"model": nn.Linear(2, 2)}) as ckpt:
        ...         ckpt.save(1)
    """


def warn_inexact(message: str) -> None:
    warn(message, InexactWarning)


def warn(message: str, category: type[TorchkeepWarning] = TorchkeepWarning) -> None:
    """Issue a warning that points at the user's line. If several ranks have the same one, only the first prints it."""
    message = _reworded(message, _advice.get() or {})
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith((_PACKAGE, contextlib.__file__)):
        frame, level = frame.f_back, level + 1
    _warnings_log.warning("%s", printable(message))
    with contextlib.nullcontext() if is_first_to_say(message) else _not_printed(category):
        warnings.warn(printable(message), category, stacklevel=level)


def is_first_to_say(message: str) -> bool:
    """Whether no other rank of the job has just shown this message."""
    return all(is_first(message) for is_first in checks_for_repeats)


@contextlib.contextmanager
def _not_printed(category: type[Warning]) -> Iterator[None]:
    """The warning is still issued, so that a filter which makes it an error stops all ranks alike."""
    with _formatting_lock:
        usual, thread = warnings.formatwarning, threading.current_thread()

        def format_warning(text: Warning | str, kind: type[Warning], *where: Any) -> str:
            is_this_one = kind is category and threading.current_thread() is thread
            return "" if is_this_one else usual(text, kind, *where)

        warnings.formatwarning = format_warning  # type: ignore[assignment]
        try:
            yield
        finally:
            warnings.formatwarning = usual


@contextlib.contextmanager
def advice_reworded(advice: Mapping[str, str]) -> Iterator[None]:
    """Replace each key by its value in the block's errors and warnings, for a framework's user who has no `resume`."""
    token = _advice.set(advice)
    try:
        yield
    except TorchkeepError as error:
        if error.args and isinstance(error.args[0], str):
            error.args = (_reworded(error.args[0], advice), *error.args[1:])
        raise
    finally:
        _advice.reset(token)


def _reworded(message: str, advice: Mapping[str, str]) -> str:
    for general, particular in advice.items():
        message = message.replace(general, particular)
    return message
