"""The ranks that share a checkpoint, and how they talk: in JSON, on a gloo group of their own, with a time limit.

A team of one needs no group, so that saving and resuming are the same code for any number of ranks.
"""

import ctypes
import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchkeep import errors
from torchkeep.errors import StorageError, TorchkeepError, UsageError
from torchkeep.manifest.hashing import digest
from torchkeep.tensors import raw

Value = TypeVar("Value")
Variants = list[tuple[list[int], Any]]
"""Each distinct value, after the ranks that have it."""

TIMEOUT = timedelta(minutes=10)
_ADVICE = (
    "Every rank must make the same calls, with metrics={} where another has metrics; "
    "if only one is meant to save, pass collective=False."
)
# Every exchange starts with a message of this length, so that ranks which are out of step can tell each other so.
_WIDTH = 80
_groups_made: Counter[str] = Counter()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of(group: Any = None) -> list[int]:
    if not is_distributed():
        return []
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"group= takes a process group that this rank is in, not {group!r:.80}.")
    return dist.get_process_group_ranks(group or dist.group.WORLD)


class Communicator:
    """Used by one thread at a time. `members` are ranks of the world; `rank` counts within the team."""

    def __init__(self, members: Sequence[int] = (), timeout: timedelta = TIMEOUT) -> None:
        self.size = max(len(members), 1)
        self.rank = members.index(dist.get_rank()) if self.size > 1 else 0
        self.leads = self.rank == 0
        self._name, self._timeout = digest(str(list(members)).encode()), timeout
        self._store = dist.distributed_c10d._get_default_store() if self.size > 1 else None
        self._group: Any = None
        self._broken: str | None = None

    def connect(self) -> None:
        """All ranks must connect their teams in the same order."""
        if self._store is None or self._group is not None:
            return
        _groups_made[self._name] += 1
        # torchrun keeps its store across restarts.
        key = f"torchkeep/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self._name}/{_groups_made[self._name]}"
        with self._talking():
            # Not `new_group`: this needs no rank outside the team, and outlives `destroy_process_group`.
            store = torch._C._distributed_c10d.PrefixStore(key, self._store)
            self._group = dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)

    def close(self) -> None:
        self._group, self._broken = None, "The connection between the ranks is closed."

    def leak(self, unfinished: object) -> None:
        """Never destroy the group, which would wait for what it has under way. The process is on its way out."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, unfinished)))

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """If the block fails on any rank, all raise the same error. It must not talk to the team itself."""
        if self.size == 1:
            yield
            return
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        (first,) = self.maximum(doing, [self.size - self.rank if failure else 0])
        if first:
            ours = isinstance(failure, TorchkeepError)
            said = (type(failure).__name__, str(failure)) if ours else ("", f"{type(failure).__name__}: {failure}")
            kind, message = self.broadcast(said, root=self.size - first)
            where = "" if message.startswith("On rank ") else f"On rank {self.size - first}: "
            raise getattr(errors, kind, TorchkeepError)(where + message) from failure

    def ask_leader(self, doing: str, question: Callable[[], Value]) -> Value:
        if self.size == 1:
            return question()
        answer: Any = None
        with self.together(doing):
            answer = question() if self.leads else None
        return self.broadcast(answer)

    def maximum(self, doing: str, values: Sequence[int]) -> list[int]:
        return list(values) if self.size == 1 else self.start_maximum(doing, values)()

    def start_maximum(self, doing: str, values: Sequence[int]) -> Callable[[], list[int]]:
        """Returns at once, with the way to wait for the result."""
        self.connect()
        code = zlib.crc32(doing.encode())
        message = torch.tensor([code, -code, *values, *[0] * (_WIDTH - len(values))], device=raw.CPU)
        with self._talking():
            work = self._group.allreduce([message], dist.ReduceOp.MAX)

        def result() -> list[int]:
            with self._talking():
                work.wait()
            highest, lowest, *found = message.tolist()
            if highest != -lowest:
                self._broken = f"The ranks are out of step: not all of them are {doing}. {_ADVICE}"
                raise UsageError(self._broken)
            return found[: len(values)]

        return result

    def maximum_in_place(self, values: torch.Tensor) -> None:
        with self._talking():
            self._group.allreduce([values], dist.ReduceOp.MAX).wait()

    def broadcast(self, value: Value, root: int = 0) -> Value:
        if self.size == 1:
            return value
        data = _encoded(value if self.rank == root else None)
        (size,) = self.maximum("sharing a decision", [len(data) if self.rank == root else 0])
        data = data if self.rank == root else bytearray(size)
        with self._talking():
            self._group.broadcast(_as_tensor(data), root).wait()
        return json.loads(data)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value on the leader, and nothing elsewhere."""
        if self.size == 1:
            return [value]
        data = _encoded(value)
        self.maximum("gathering", [])
        with self._talking():
            sizes = [torch.zeros(1, dtype=torch.int64, device=raw.CPU) for _ in range(self.size if self.leads else 0)]
            options = torch._C._distributed_c10d.GatherOptions()
            options.rootRank = 0
            self._group.gather([sizes] if sizes else [], [torch.tensor([len(data)], device=raw.CPU)], options).wait()
            if not self.leads:
                self._group.send([_as_tensor(data)], 0, 0).wait()
                return []
            received = [bytearray(int(size)) for size in sizes[1:]]
            for work in [self._group.recv([_as_tensor(into)], rank, 0) for rank, into in enumerate(received, 1)]:
                work.wait()
        return [json.loads(each) for each in (data, *received)]

    def distinct(self, values: Mapping[str, Any]) -> dict[str, Variants]:
        """As `gather` for each name, but a value that many ranks have travels once."""
        if self.size == 1:
            return {name: [([0], value)] for name, value in values.items()}
        holders: dict[str, dict[str, list[int]]] = {}
        for rank, digests in enumerate(self.gather({name: digest(_encoded(v)) for name, v in values.items()})):
            for name, hashed in digests.items():
                holders.setdefault(name, {}).setdefault(hashed, []).append(rank)
        senders = self.broadcast({name: [ranks[0] for ranks in groups.values()] for name, groups in holders.items()})
        sent = self.gather({name: value for name, value in values.items() if self.rank in senders[name]})
        return {name: [(ranks, sent[ranks[0]][name]) for ranks in groups.values()] for name, groups in holders.items()}

    @contextmanager
    def _talking(self) -> Iterator[None]:
        if self._broken:
            raise StorageError(self._broken)
        try:
            yield
        except RuntimeError as error:
            self._broken = (
                f"Another rank has gone, or did not answer within {self._timeout.total_seconds():g} s, so what was "
                f"under way may not be saved. {_ADVICE} If a rank is just slow, raise timeout=."
            )
            raise StorageError(self._broken) from error


def _encoded(value: Any) -> bytearray:
    return bytearray(json.dumps(value, separators=(",", ":")).encode())


def _as_tensor(data: bytearray) -> torch.Tensor:
    return raw.tensor_of(memoryview(data), torch.uint8)
