"""Talking to an fsspec file system: what is tried again, and what a failure may say."""

import asyncio
import copy
import logging
import os
import random
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from torchkeep.errors import NotFoundError, StorageError, UnsupportedError
from torchkeep.masking import MASK, masked

T = TypeVar("T")
S3 = ("s3", "s3a")
PATIENCE = 60.0
"""For how many seconds a passing error is tried again."""

_LONGEST_PAUSE = 5.0
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_PASSING_CODES = {"RequestTimeout", "SlowDown", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch"}
# By name, because the libraries that define them (botocore, aiohttp, requests) may not be installed.
_PASSING_KINDS = {
    "ConnectionError",
    "TimeoutError",
    "HTTPClientError",
    "IncompleteReadError",
    "ClientConnectionError",
    "ClientPayloadError",
}

log = logging.getLogger("torchkeep")

# By process. A forked child makes its own, and must keep its parent's from being collected: closing those sockets
# would take them out of the parent's event loop too.
_systems: dict[tuple[int, str], Any] = {}
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def system_class(scheme: str) -> Any:
    try:
        import fsspec

        return fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UnsupportedError(f"{scheme}:// is no kind of location that fsspec knows. Check the URL.") from None
    except ImportError as error:
        step = f'Run: pip install "torchkeep[{_EXTRAS[scheme]}]"' if scheme in _EXTRAS else str(error)
        raise UnsupportedError(f"{scheme}:// needs a package that is not installed. {step}") from None


class Connection:
    """Nothing is opened until the first call."""

    def __init__(self, scheme: str, options: Mapping[str, Any]) -> None:
        from fsspec.utils import tokenize

        self.scheme = scheme
        self._options = dict(options)
        self._patience = PATIENCE
        settings = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
        self._identity = tokenize(scheme, self._options, settings)

    def with_patience(self, seconds: float) -> "Connection":
        other = copy.copy(self)
        other._patience = min(seconds, self._patience)
        return other

    def call(self, action: str, shown: str, request: Callable[[Any], T]) -> T:
        """Run `request(file system)`, which must be safe to repeat."""
        deadline, pause = time.monotonic() + self._patience, 0.1
        while True:
            try:
                return request(self._system())
            except Exception as error:
                passing = _is_passing(error)
                failure = self._explain(action, shown, error, passing)
                if isinstance(error, PermissionError):  # so that renewed credentials are found next time
                    _systems.pop((os.getpid(), self._identity), None)
            if not passing or time.monotonic() + pause > deadline:
                raise failure  # out here it has no link to the original, whose text may hold a credential
            log.debug("Trying again: %s", failure)
            # Ranks must not come back all at once, and the generators of training must not be drawn from.
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _system(self) -> Any:
        key = os.getpid(), self._identity
        if (system := _systems.get(key)) is not None:
            return system
        kind = system_class(self.scheme)
        options: dict[str, Any] = {**self._options, "use_listings_cache": False, "skip_instance_cache": True}
        if kind.async_impl:
            options["loop"] = _loop()
        # Retries of their own, one inside the other, would multiply ours.
        if self.scheme in S3:
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, **(options.get("config_kwargs") or {})}
        system = kind(**options)
        if self.scheme in S3:
            system.retries = 1
        return _systems.setdefault(key, system)

    def _explain(self, action: str, shown: str, error: Exception, passing: bool) -> NotFoundError | StorageError:
        no_bucket = any(_answer(cause)[1] == "NoSuchBucket" for cause in _causes(error))
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not no_bucket and not passing:
            return NotFoundError(f"{shown} does not exist. Check the path.")
        fact = str(getattr(error, "strerror", None) or error) or type(error).__name__
        for secret in sorted(_secrets(self._options), key=len, reverse=True):
            fact = fact.replace(secret, MASK)
        if no_bucket:
            fact, step = "its bucket does not exist", "Check its name, or create it."
        elif passing:
            step = "Check the network and the store, then try again."
        elif isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            step = "Check the credentials, and what they are allowed to do."
        else:
            step = "Check the URL and storage_options."
        return StorageError(f"Cannot {action} {shown}: {masked(fact)[:300].rstrip('. ')}. {step}")


def _secrets(value: object, name: str = "") -> Iterator[str]:
    """Each file system has its own names for credentials, so every option that is not plainly harmless counts."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets(item, str(key))
    elif isinstance(value, str) and len(value) > 3 and name not in ("endpoint_url", "region_name", "host"):
        yield value


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _answer(error: BaseException) -> tuple[object, object]:
    """The HTTP status and the S3 error code, where the error has them."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode"), response.get("Error", {}).get("Code")
    return getattr(error, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None), None


def _is_passing(error: Exception) -> bool:
    if isinstance(error, ssl.SSLCertVerificationError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    for cause in _causes(error):
        status, code = _answer(cause)
        if status in (408, 429, 500, 502, 503, 504) or code in _PASSING_CODES or code == "InternalError":
            return True
        if isinstance(cause, socket.gaierror) or _PASSING_KINDS & {kind.__name__ for kind in type(cause).__mro__}:
            return True
    return False


class _ExecutorToTheEnd(ThreadPoolExecutor):
    """The usual one refuses work once the interpreter is exiting, which is just when a last upload must finish."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:
            future: Future[T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def _loop() -> asyncio.AbstractEventLoop:
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_ExecutorToTheEnd(thread_name_prefix="torchkeep-network"))
        # aiohttp would print a traceback for each broken connection, of which the caller hears anyway.
        loop.set_exception_handler(lambda _, context: log.debug("%s", context["message"]))
        threading.Thread(target=loop.run_forever, name="torchkeep-network", daemon=True).start()
        if _loops.setdefault(os.getpid(), loop) is not loop:
            loop.call_soon_threadsafe(loop.stop)
    return _loops[os.getpid()]
