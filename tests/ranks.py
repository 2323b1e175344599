"""Run a test's function on several ranks: real processes in a gloo group on the loopback interface."""

import multiprocessing.connection
import os
import socket
import tempfile
import threading
import time
from datetime import timedelta

import torch.distributed as dist

from tests.processes import Child, Died

LOOPBACK = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
_GRACE = 3


def on_ranks(count, function, *args, may_die=(), limit=120, **kwargs):
    """What a module-level function returns on each rank. It finds its own with `torch.distributed.get_rank()`.

    The first error of any rank is raised, and `TimeoutError` after `limit` seconds. A rank in `may_die` that ends
    without an answer has a `Died` for its result. No rank outlives this call, or the process that made it.
    """
    children = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                children.append(Child(_as_rank, rank, count, folder, limit, function, args, kwargs))
            return _results(children, may_die, time.monotonic() + limit)
        finally:
            for child in children:
                child.process.kill()
            for child in children:
                child.process.join()
                child.answers.close()


def _results(children, may_die, deadline):
    pending, results, errors = dict(enumerate(children)), {}, []
    while pending:
        signs = {sign: rank for rank, child in pending.items() for sign in (child.answers, child.process.sentinel)}
        ready = multiprocessing.connection.wait(list(signs), max(deadline - time.monotonic(), 0))
        if not ready:
            break
        rank = signs[ready[0]]
        try:
            results[rank] = pending.pop(rank).result(_GRACE if errors else 30)
        except (Exception, SystemExit) as error:
            if isinstance(error, Died) and rank in may_die:
                results[rank] = error
            else:
                errors.append(error)
                deadline = min(deadline, time.monotonic() + _GRACE)
    if errors:
        # Gloo's complaint about a lost peer can arrive before the error that made the peer leave.
        raise next((error for error in errors if "gloo" not in str(error).lower()), errors[0])
    if pending:
        raise TimeoutError(f"ranks {sorted(pending)} gave no answer")
    return [results[rank] for rank in range(len(children))]


def _as_rank(rank, count, folder, limit, function, args, kwargs):
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        GLOO_SOCKET_IFNAME=LOOPBACK,
    )
    store = dist.FileStore(os.path.join(folder, "store"), -1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=limit))
    dist.barrier()  # a rank that left at once would cut off those still connecting
    return function(*args, **kwargs)


def end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)
