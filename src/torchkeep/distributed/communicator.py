"""Lets the ranks that share a checkpoint talk: in JSON, on a gloo group of their own, and with a time limit.

A single process needs no group, so saving and resuming are the same code for any number of ranks.
"""

import ctypes
import json
import os
import secrets
import socket
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchkeep import errors, torch_private
from torchkeep.errors import StorageError, TorchkeepError, UsageError
from torchkeep.manifest.hashing import digest
from torchkeep.tensors import raw

Value = TypeVar("Value")
Variants = list[tuple[list[int], Any]]
"""One pair for each distinct value: the ranks that have it, and the value."""

TIMEOUT = timedelta(minutes=10)
_NO_LIMIT = timedelta(days=365)
_ADVICE = (
    "Every rank must make the same calls: if one passes metrics, the others pass theirs or metrics={}. "
    "If only one is meant to save, pass collective=False."
)
# Every exchange starts with a message of this length, so that ranks which are out of step can tell each other so.
_MESSAGE_LENGTH = 80
_TAG = 0
_groups_made: Counter[str] = Counter()
_names_of_this_start: dict[str, str] = {}


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of(group: Any = None) -> list[int]:
    """Return the global ranks in a process group, by default all of them. Without torch.distributed there are none."""
    if not is_distributed():
        return []
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group= takes a process group that this rank is in, not {group!r:.80}.")
    return dist.get_process_group_ranks(group or dist.group.WORLD)


class Communicator:
    """Connects the ranks that save or resume together. Only one thread at a time may use it.

    `members` are global ranks, and `rank` is this process's position among them. All members must make the same calls
    in the same order. The `doing` argument says what a call is for, as in "saving", and ranks that differ in it get an
    error instead of each other's messages.
    """

    def __init__(self, members: Sequence[int] = (), timeout: timedelta = TIMEOUT) -> None:
        self.size = max(len(members), 1)
        self.rank = 0
        self._store: Any = None
        if self.size > 1:
            self.rank = members.index(dist.get_rank())
            self._store = torch_private.default_store()
        self.members = list(members)
        self.is_rank_0 = self.rank == 0
        self._name = digest(str(list(members)).encode())
        self._timeout = timeout
        self._group: Any = None
        self._broken_reason: str | None = None

    def connect(self) -> None:
        """Make the group, if that is still to do. All ranks must connect their communicators in the same order."""
        if self._store is None or self._group is not None:
            return
        _groups_made[self._name] += 1
        with self._communicating(self._explain_no_connection):
            if self._name not in _names_of_this_start:
                meeting = torch_private.prefixed_store(f"torchkeep/{self._name}", self._store)
                _names_of_this_start[self._name] = self._agree_on_new_name(meeting)
            key = f"torchkeep/{_names_of_this_start[self._name]}/{_groups_made[self._name]}"
            # Unlike a group from `new_group`, this one needs no rank but its members, and it outlives
            # `destroy_process_group`.
            store = torch_private.prefixed_store(key, self._store)
            self._group = dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)

    def _agree_on_new_name(self, store: Any) -> str:
        """torchrun keeps its store across restarts, so each start needs keys of its own.

        Its count of restarts will not do, since that differs between machines. So rank 0 makes up a name, and each
        other rank asks for it with a ticket that no earlier start has had.
        """
        if not self.is_rank_0:
            answer = f"answer/{store.add('tickets', 1)}"
            store.wait([answer], self._timeout)
            name = store.get(answer).decode()
            store.add(f"told/{name}", 1)
            return name
        name, deadline = secrets.token_hex(8), time.monotonic() + self._timeout.total_seconds()
        answered = store.add("answered", 0)
        while store.add(f"told/{name}", 0) < self.size - 1:
            if time.monotonic() > deadline:
                raise RuntimeError("not all of them have come")
            for ticket in range(answered + 1, store.add("tickets", 0) + 1):
                store.set(f"answer/{ticket}", name)
                answered = store.add("answered", 1)
            time.sleep(0.002)
        return name

    def close(self) -> None:
        self._group, self._broken_reason = None, "The connection between the ranks is closed."

    def leak(self, unfinished: object) -> None:
        """Keep the group from ever being destroyed, for a process that is exiting.

        Destroying it would wait for the `unfinished` exchange.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, unfinished)))

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """If the block fails on any rank, raise the same error on all. The block must not use this communicator."""
        if self.size == 1:
            yield
            return
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        # The lower a failed rank is, the higher it bids, so the maximum tells which is the lowest.
        bid = 0
        if failure is not None:
            bid = self.size - self.rank
        (highest_bid,) = self.maximum(doing, [bid])
        if highest_bid:
            raise self._error_of(self.size - highest_bid, failure) from failure

    def _error_of(self, failed_rank: int, own_failure: Exception | None) -> Exception:
        """Return, on every rank, the error that `failed_rank` had. One that is not ours becomes a `TorchkeepError`."""
        class_name, message = "", f"{type(own_failure).__name__}: {own_failure}"
        if isinstance(own_failure, TorchkeepError):
            class_name, message = type(own_failure).__name__, str(own_failure)
        class_name, message = self.broadcast((class_name, message), root=failed_rank)
        if not message.startswith("On rank "):
            message = f"On rank {failed_rank}: {message}"
        return getattr(errors, class_name, TorchkeepError)(message)

    def ask_rank_0(self, doing: str, question: Callable[[], Value]) -> Value:
        """Call `question` on rank 0 alone, and return its answer, or raise its error, on every rank."""
        if self.size == 1:
            return question()
        answer: Any = None
        with self.together(doing):
            if self.rank == 0:
                answer = question()
        return self.broadcast(answer)

    def maximum(self, doing: str, values: Sequence[int]) -> list[int]:
        """Return, for each position in `values`, the highest value that any rank has there."""
        if self.size == 1:
            return list(values)
        wait_for_result = self.start_maximum(doing, values)
        return wait_for_result()

    def start_maximum(self, doing: str, values: Sequence[int]) -> Callable[[], list[int]]:
        """Start a `maximum` without waiting for it, and return the function that waits for its result."""
        self.connect()
        # The maximum of a negated number gives its minimum. All ranks have the same code if the two are equal.
        code = zlib.crc32(doing.encode())
        padding = [0] * (_MESSAGE_LENGTH - len(values))
        message = torch.tensor([code, -code, *values, *padding], device=raw.CPU)
        with self._communicating():
            work = self._group.allreduce([message], dist.ReduceOp.MAX)

        def wait_for_result() -> list[int]:
            with self._communicating():
                work.wait()
            highest_code, negated_lowest_code, *maxima = message.tolist()
            if highest_code != -negated_lowest_code:
                self._broken_reason = f"The ranks are out of step: not all of them are {doing}. {_ADVICE}"
                raise UsageError(self._broken_reason)
            return maxima[: len(values)]

        return wait_for_result

    def maximum_in_place(self, values: torch.Tensor) -> None:
        """Do as `maximum` for a tensor of any size. The caller must already know that the ranks are in step."""
        with self._communicating():
            self._group.allreduce([values], dist.ReduceOp.MAX).wait()

    def broadcast(self, value: Value, root: int = 0) -> Value:
        """Return the value of the rank `root` on every rank."""
        if self.size == 1:
            return value
        data = bytearray()
        if self.rank == root:
            data = encode_message(value)
        (size,) = self.maximum("sharing a decision", [len(data)])
        if self.rank != root:
            data = bytearray(size)
        with self._communicating():
            self._group.broadcast(_as_tensor(data), root).wait()
        return json.loads(data)

    def gather(self, value: Value) -> list[Value]:
        """Return the value of every rank on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        data = encode_message(value)
        self.maximum("gathering", [])  # only checks that the ranks are in step
        with self._communicating():
            sizes = self._gather_sizes(len(data))
            if self.rank != 0:
                self._group.send([_as_tensor(data)], 0, _TAG).wait()
                return []
            messages = [data]
            receiving = []
            for rank in range(1, self.size):
                messages.append(bytearray(sizes[rank]))
                receiving.append(self._group.recv([_as_tensor(messages[rank])], rank, _TAG))
            for work in receiving:
                work.wait()
        return [json.loads(message) for message in messages]

    def _gather_sizes(self, size: int) -> list[int]:
        own_size = [torch.tensor([size], device=raw.CPU)]
        options = torch_private.gather_options(root=0)
        if self.rank != 0:
            self._group.gather([], own_size, options).wait()
            return []
        sizes = [torch.zeros(1, dtype=torch.int64, device=raw.CPU) for _ in range(self.size)]
        self._group.gather([sizes], own_size, options).wait()
        return [int(each) for each in sizes]

    def gather_to_all(self, value: Value) -> list[Value]:
        """Return the value of every rank on every rank."""
        return self.broadcast(self.gather(value))

    def send(self, rank: int, tag: int, data: memoryview) -> None:
        """Send bytes to one rank, which must `receive` as many with the same tag. Tags are above zero.

        Unlike all else, this and `receive` may be called by several threads at once, with different tags.
        """
        with self._communicating():
            self._group.send([raw.tensor_of(data, torch.uint8)], rank, tag).wait()

    def receive(self, rank: int | None, tag: int, buffer: memoryview) -> None:
        """Fill the buffer with what that rank sends. With `None`, wait for any rank, however long that takes."""
        tensors = [raw.tensor_of(buffer, torch.uint8)]
        with self._communicating():
            if rank is None:
                self._group.recv_anysource(tensors, tag).wait(_NO_LIMIT)
            else:
                self._group.recv(tensors, rank, tag).wait()

    def distinct(self, values: Mapping[str, Any]) -> dict[str, Variants]:
        """Return, on rank 0, the distinct values that the ranks have for each name. The other ranks get nothing.

        Hashes are gathered first, so that a value that many ranks have is sent by only one of them.
        """
        if self.size == 1:
            return {name: [([0], value)] for name, value in values.items()}
        own_hashes = {name: digest(encode_message(value)) for name, value in values.items()}
        holders: dict[str, dict[str, list[int]]] = {}  # by name, and then by hash
        for rank, hashes in enumerate(self.gather(own_hashes)):
            for name, hashed in hashes.items():
                holders.setdefault(name, {}).setdefault(hashed, []).append(rank)

        senders = {name: [ranks[0] for ranks in by_hash.values()] for name, by_hash in holders.items()}
        senders = self.broadcast(senders)
        sent_by_rank = self.gather({name: value for name, value in values.items() if self.rank in senders[name]})

        variants = {}
        for name, by_hash in holders.items():
            variants[name] = [(ranks, sent_by_rank[ranks[0]][name]) for ranks in by_hash.values()]
        return variants

    @contextmanager
    def _communicating(self, explain: Callable[[RuntimeError], str] | None = None) -> Iterator[None]:
        """Turn a failure of gloo into a `StorageError`, and refuse every exchange after one has failed."""
        if self._broken_reason:
            raise StorageError(self._broken_reason)
        try:
            yield
        except RuntimeError as error:
            self._broken_reason = (explain or self._explain_no_answer)(error)
            raise StorageError(self._broken_reason) from error

    def _explain_no_answer(self, error: RuntimeError) -> str:
        return (
            f"Another rank has gone, or did not answer within {self._timeout.total_seconds():g} s, so what was "
            f"under way may not be saved. Look for the first error in the other ranks' logs. {_ADVICE} If a rank is "
            "just slow, raise timeout=."
        )

    def _explain_no_connection(self, error: RuntimeError) -> str:
        """Both causes are named, since a rank whose network is wrong looks to the others like one that never came."""
        fact = str(error).partition("\n")[0].rstrip(". ")
        interface = os.environ.get("GLOO_SOCKET_IFNAME")
        setting = f"It is now {interface!r}."
        if not interface:
            setting = f"It is not set, so gloo takes the address of the name {socket.gethostname()}."
        return (
            f"Rank {dist.get_rank()} cannot connect to the other ranks over gloo: {fact}. torchkeep needs gloo "
            "even if training uses NCCL. On every rank, set GLOO_SOCKET_IFNAME to the network interface that reaches "
            f"the other hosts, such as eth0. {setting} If the network is right, another rank has gone, or did not "
            f"answer within {self._timeout.total_seconds():g} s. {_ADVICE} If a rank is just slow, raise timeout=."
        )


def encode_message(value: Any) -> bytearray:
    return bytearray(json.dumps(value, separators=(",", ":")).encode())


def _as_tensor(data: bytearray) -> torch.Tensor:
    return raw.tensor_of(memoryview(data), torch.uint8)
