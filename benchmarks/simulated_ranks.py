"""Many ranks in one process, behind the real `Communicator`. Only gloo is replaced.

Each rank is a thread, and only one runs at a time: it keeps its turn until it has to wait for a message. So the CPU
time that the process uses during rank 0's turns is rank 0's, whatever threads that rank starts.
"""

import threading
import time
from collections import defaultdict, deque
from types import SimpleNamespace

import torch

from torchkeep.distributed.communicator import Communicator

_STACK = 512 << 10


class Network:
    """Runs the ranks, carries their messages, and counts what they cost rank 0.

    A broadcast is counted once, since the ranks pass it on, and a reduction twice.
    """

    def __init__(self, size):
        self.size = size
        self.bytes_through_rank_0 = 0
        self._seconds_of_rank_0 = self._turn_began = 0
        self._gates = [threading.Semaphore(0) for _ in range(size)]
        self._ready = deque(range(size))
        self._waiting = defaultdict(list)
        self._delivered = {}
        self.collecting = defaultdict(dict)
        self._ended, self._failure = threading.Event(), None

    def run(self, work):
        """Call `work(communicator)` on every rank, and return the results."""
        results = {}

        def as_rank(rank):
            self._await_turn(rank)
            try:
                results[rank] = work(_SimulatedCommunicator(self, rank))
            except BaseException as error:
                self._failure = error
            self._end_turn(rank)

        threading.stack_size(_STACK)
        threads = [threading.Thread(target=as_rank, args=(rank,), daemon=True) for rank in range(self.size)]
        for thread in threads:
            thread.start()
        threading.stack_size(0)
        self._end_turn(None)
        self._ended.wait()
        if len(results) < self.size:
            raise self._failure or RuntimeError("The simulated ranks are waiting for each other.")
        for thread in threads:
            thread.join()
        return [results[rank] for rank in range(self.size)]

    def cost_so_far(self, rank):
        """Rank 0's CPU seconds, and the bytes that it has sent and received. Other ranks get nothing."""
        if rank != 0:
            return None
        return self._seconds_of_rank_0 + time.process_time() - self._turn_began, self.bytes_through_rank_0

    def deliver(self, key, message):
        self._delivered[key] = message
        self._ready += self._waiting.pop(key, [])

    def receive(self, key, rank):
        if key not in self._delivered:
            self._waiting[key].append(rank)
            self._end_turn(rank)
            self._await_turn(rank)
        return self._delivered[key]

    def _await_turn(self, rank):
        self._gates[rank].acquire()
        if rank == 0:  # reading this clock takes longer the more threads there are
            self._turn_began = time.process_time()

    def _end_turn(self, rank):
        if rank == 0:
            self._seconds_of_rank_0 += time.process_time() - self._turn_began
        if self._ready and self._failure is None:
            self._gates[self._ready.popleft()].release()
        else:
            self._ended.set()


class _Group:
    """The methods of a gloo process group that `Communicator` calls, as one rank sees them."""

    def __init__(self, network, rank):
        self._network, self._rank = network, rank
        self._calls = 0

    def allreduce(self, tensors, _maximum):
        key, (tensor,) = self._next_key(), tensors
        self._count(2 * tensor.nbytes)
        progress = self._network.collecting[key]
        progress["highest"] = torch.maximum(progress.get("highest", tensor), tensor)
        progress["ranks"] = progress.get("ranks", 0) + 1
        if progress["ranks"] == self._network.size:
            self._network.deliver(key, progress["highest"])
        return self._receiving(key, tensor)

    def broadcast(self, tensor, root):
        key = self._next_key()
        self._count(tensor.nbytes)
        if self._rank == root:
            self._network.deliver(key, tensor.clone())
        return self._receiving(key, tensor)

    def gather(self, outputs, tensors, _to_rank_0):
        key, (tensor,) = self._next_key(), tensors
        self._count(tensor.nbytes * self._network.size)
        by_rank = self._network.collecting[key]
        by_rank[self._rank] = tensor.clone()
        if len(by_rank) == self._network.size:
            self._network.deliver(key, self._network.collecting.pop(key))

        def wait():
            for targets in outputs:
                for rank, part in self._network.receive(key, self._rank).items():
                    targets[rank].copy_(part)

        return SimpleNamespace(wait=wait)

    def send(self, tensors, _to_rank_0, _tag):
        self._network.deliver((self._calls, self._rank), tensors[0])
        return SimpleNamespace(wait=lambda: None)

    def recv(self, tensors, sender, _tag):
        self._count(tensors[0].nbytes)
        return self._receiving((self._calls, sender), tensors[0])

    def _receiving(self, key, into):
        return SimpleNamespace(wait=lambda: into.copy_(self._network.receive(key, self._rank)))

    def _next_key(self):
        self._calls += 1
        return self._calls

    def _count(self, size):
        if self._rank == 0:
            self._network.bytes_through_rank_0 += size


class _SimulatedCommunicator(Communicator):
    def __init__(self, network, rank):
        super().__init__()
        self.size, self.rank, self.is_rank_0 = network.size, rank, rank == 0
        self._group = _Group(network, rank)
