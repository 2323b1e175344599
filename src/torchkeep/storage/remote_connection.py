"""Makes requests to an fsspec file system, retries transient failures, and keeps credentials out of messages.

This is the one file that uses private parts of fsspec.
"""

import asyncio
import logging
import os
import random
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from torchkeep.errors import NotFoundError, StorageError, UnsupportedError
from torchkeep.masking import MASK, masked

T = TypeVar("T")
S3 = ("s3", "s3a")
RETRY_SECONDS = 60.0
"""For how long a request that fails with a transient error is tried again."""

_LONGEST_PAUSE = 5.0
_CLOUD_VARIABLES = ("AWS_", "GOOGLE_", "AZURE_")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_TRANSIENT_CODES = {
    "RequestTimeout",
    "RequestTimeoutException",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    "InternalError",
    # The rest are what botocore takes for throttling.
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
}
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 509)
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
# The answer to a HEAD request has no body, so an expired token gives only this code.
_BARE_REFUSAL = "400"
# These are matched by name, because the libraries that define them (botocore, aiohttp, requests) may not be installed.
_TRANSIENT_CLASS_NAMES = {
    "ConnectionError",
    "TimeoutError",
    "HTTPClientError",
    "IncompleteReadError",
    "ClientConnectionError",
    "ClientPayloadError",
}

log = logging.getLogger("torchkeep")

# These are keyed by process id. A forked child makes its own, and must keep its parent's from being collected:
# closing those sockets would take them out of the parent's event loop too.
_systems: dict[tuple[int, str], Any] = {}
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def system_class(scheme: str) -> Any:
    """Return the class of fsspec's file system for a scheme such as "s3"."""
    try:
        import fsspec

        return fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UnsupportedError(f"{scheme}:// is no kind of location that fsspec knows. Check the URL.") from None
    except ImportError as error:
        advice = str(error)
        if scheme in _EXTRAS:
            advice = f'Run: pip install "torchkeep[{_EXTRAS[scheme]}]"'
        raise UnsupportedError(f"{scheme}:// needs a package that is not installed. {advice}") from None


def path_in_url(system_type: Any, url: str) -> str:
    """Return the path by which a file system of this class knows the URL."""
    return system_type._strip_protocol(url)


def options_in_url(system_type: Any, url: str) -> dict[str, Any]:
    """Return the options, such as a host or a login, that a file system of this class takes from the URL."""
    return system_type._get_kwargs_from_urls(url)


async def get_s3_object(system: Any, path: str, **fields: Any) -> dict[str, Any]:
    """Begin a download on the file system's own loop. The caller must close the answer's body."""
    bucket, key, _ = system.split_path(path)
    return await system._call_s3("get_object", Bucket=bucket, Key=key, **fields, **system.req_kw)


def connection_to(scheme: str, options: Mapping[str, Any]) -> "Connection":
    from fsspec.utils import tokenize

    settings = sorted((name, value) for name, value in os.environ.items() if name.startswith(_CLOUD_VARIABLES))
    return Connection(scheme, dict(options), tokenize(scheme, dict(options), settings), RETRY_SECONDS)


@dataclass(frozen=True, eq=False, repr=False)  # a repr would show the credentials
class Connection:
    """The way to one file system. Nothing is opened until the first call."""

    scheme: str
    options: dict[str, Any]
    cache_key: str
    """Equal for connections that can share one file system object."""
    retry_seconds: float

    def retrying_for(self, seconds: float) -> "Connection":
        """Return a connection to the same file system that tries a request again for at most this long."""
        return replace(self, retry_seconds=min(seconds, self.retry_seconds))

    def call(self, action: str, location: str, request: Callable[[Any], T]) -> T:
        """Return `request(file_system)`, trying again after a transient error. The request must be safe to repeat.

        `action` and `location` are for the message of a failure.
        """
        deadline, pause = time.monotonic() + self.retry_seconds, 0.1
        was_refused = False
        while True:
            system = None
            try:
                system = self._system()
                return request(system)
            except Exception as error:
                may_pass = _is_transient(error)
                failure = self._explain(action, location, error, may_pass)
                if not may_pass and _is_about_credentials(error):
                    # A client keeps the credentials that it was made with. A new one looks for them again.
                    self._forget(system)
                    if not self._has_fixed_key():
                        # Expired ones may be renewed at any moment. Others get one more try.
                        may_pass = _has_expired(error) or not was_refused
                    was_refused = True
            if not may_pass or time.monotonic() + pause > deadline:
                # Raised outside `except`, it has no link to the original error, whose text may hold a credential.
                raise failure
            log.debug("Trying again: %s", failure)
            # A random pause keeps the ranks from all retrying at once. SystemRandom leaves training's generators alone.
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _has_fixed_key(self) -> bool:
        """Return whether the user gave the key itself, and not a place, such as a file, where it may be renewed."""
        return bool(self.options.get("key") or (self.options.get("client_kwargs") or {}).get("aws_access_key_id"))

    def _forget(self, system: Any) -> None:
        key = os.getpid(), self.cache_key
        if _systems.get(key) is system:  # otherwise another thread has made a new one already
            _systems.pop(key, None)

    def _system(self) -> Any:
        """Return this process's file system object, which is made on first use."""
        key = os.getpid(), self.cache_key
        system = _systems.get(key)
        if system is not None:
            return system
        system_type = system_class(self.scheme)
        options: dict[str, Any] = {**self.options, "use_listings_cache": False, "skip_instance_cache": True}
        if system_type.async_impl:
            options["loop"] = _loop()
        # botocore and s3fs each have retries of their own, which would multiply ours.
        if self.scheme in S3:
            options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, **(options.get("config_kwargs") or {})}
        system = system_type(**options)
        if self.scheme in S3:
            system.retries = 1
        return _systems.setdefault(key, system)

    def _explain(
        self, action: str, location: str, error: Exception, is_transient: bool
    ) -> NotFoundError | StorageError:
        no_bucket = any(_server_response(cause).code == "NoSuchBucket" for cause in _causes(error))
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not no_bucket and not is_transient:
            return NotFoundError(f"{location} does not exist. Check the path.")
        fact = str(getattr(error, "strerror", None) or error) or type(error).__name__
        for secret in sorted(_possible_secrets(self.options), key=len, reverse=True):
            fact = fact.replace(secret, MASK)
        if no_bucket:
            fact, advice = "its bucket does not exist", "Check its name, or create it."
        elif is_transient:
            advice = "Check the network and the store, then try again."
        elif _is_about_credentials(error):
            advice = "Check the credentials, and what they are allowed to do."
        else:
            advice = "Check the URL and storage_options."
        return StorageError(f"Cannot {action} {location}: {masked(fact)[:300].rstrip('. ')}. {advice}")


def _possible_secrets(value: object, name: str = "") -> Iterator[str]:
    """Yield each text in the options that is not plainly harmless.

    A list of names would not do, because each file system has its own names for credentials.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _possible_secrets(item, str(key))
    elif isinstance(value, str) and len(value) > 3 and name not in ("endpoint_url", "region_name", "host"):
        yield value


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


class _ServerResponse(NamedTuple):
    """The HTTP status and the S3 error code of a failed request. Either is `None` if the error does not have it."""

    status: object
    code: object


def _server_response(error: BaseException) -> _ServerResponse:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # from botocore
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return _ServerResponse(status, response.get("Error", {}).get("Code"))
    status = getattr(error, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None)
    return _ServerResponse(status, None)


def _is_transient(error: Exception) -> bool:
    """Return whether the same request may succeed if it is tried again."""
    if isinstance(error, ssl.SSLCertVerificationError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    for cause in _causes(error):
        response = _server_response(cause)
        if response.status in _TRANSIENT_STATUSES or response.code in _TRANSIENT_CODES:
            return True
        class_names = {base.__name__ for base in type(cause).__mro__}
        if isinstance(cause, socket.gaierror) or class_names & _TRANSIENT_CLASS_NAMES:
            return True
    return False


def _is_about_credentials(error: Exception) -> bool:
    """Return whether the request lacked credentials, or those that it had were refused."""
    for cause in _causes(error):
        response = _server_response(cause)
        if response.status in (401, 403) or response.code == _BARE_REFUSAL:
            return True
        if isinstance(cause, PermissionError) or "Credential" in type(cause).__name__:
            return True
    return _has_expired(error)


def _has_expired(error: Exception) -> bool:
    return any(_server_response(cause).code in _EXPIRED_CODES for cause in _causes(error))


class _ExecutorThatWorksAtExit(ThreadPoolExecutor):
    """Runs work on the calling thread once the interpreter is exiting.

    The standard executor refuses work then, which is just when a last upload must finish.
    """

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
    """Return this process's event loop for asynchronous file systems, which runs on a thread of its own."""
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(_ExecutorThatWorksAtExit(thread_name_prefix="torchkeep-network"))
        # aiohttp would print a traceback for each broken connection, though the caller gets the error anyway.
        loop.set_exception_handler(lambda _, context: log.debug("%s", context["message"]))
        threading.Thread(target=loop.run_forever, name="torchkeep-network", daemon=True).start()
        if _loops.setdefault(os.getpid(), loop) is not loop:  # another thread was faster
            loop.call_soon_threadsafe(loop.stop)
    return _loops[os.getpid()]
