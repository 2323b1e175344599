"""Loader workers that forkserver or spawn starts. Each job leads a session of its own, and has that signalled."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.processes import Died
from tests.runs import marked
from tests.training.test_signals import in_own_session, preempt_from_outside

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it needs sigtimedwait")]


def loader_of(method, **options):
    """One worker, since each takes seconds to import torch."""
    return DataLoader(torch.arange(24.0), batch_size=2, num_workers=1, multiprocessing_context=method, **options)


def one_long_step(run, method, wrapped):
    """SIGTERM comes while the worker starts, and again when it is at work. A fork server has to start another."""
    loader, state = loader_of(method), {"total": torch.zeros(())}
    if method == "forkserver":  # the script's own fork server is running already
        earlier = multiprocessing.get_context(method).Process(target=int)
        earlier.start()
        earlier.join()
        multiprocessing.set_forkserver_preload(["torch"])
    if wrapped:
        loader = state["data"] = tk.resumable(loader)
    with tk.Checkpointer(run, state, every=100) as ckpt:
        ckpt.resume()
        for _ in range(2 if method == "forkserver" else 1):
            batches = iter(loader)
            preempt_from_outside()
            for number, batch in enumerate(batches):
                state["total"] += batch.sum()
                if number == 1:
                    preempt_from_outside()
                    time.sleep(0.3)  # for the worker to die, if it does
        ckpt.maybe_save(1)


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "resumable"])
@pytest.mark.parametrize(("method", "epochs"), [("spawn", 1), ("forkserver", 2)])
def test_workers_outlive_a_sigterm_to_the_whole_group(run, method, epochs, wrapped):
    with pytest.raises(tk.Preempted) as stop:
        in_own_session(one_long_step, run, method, wrapped)
    assert stop.value.step == 1
    assert tk.read(run)["total"] == epochs * sum(range(24))


def terminate_children(run):
    multiprocessing.set_start_method("forkserver", force=True)  # the default from Python 3.14 on
    with pytest.raises(tk.Preempted), tk.Checkpointer(run, marked(), every=100):
        batches = iter(loader_of(None, persistent_workers=True))
        (worker,) = multiprocessing.active_children()
        preempt_from_outside()  # this one is still pending when the parent's own arrives
        worker.terminate()
        worker.join(60)
        del batches

        other = multiprocessing.Process(target=time.sleep, args=(60,))
        other.start()
        other.terminate()
        other.join(30)
    return worker.exitcode, other.exitcode


def test_a_parent_can_terminate_a_worker_that_is_still_starting_and_any_other_child(run):
    assert in_own_session(terminate_children, run) == (0, -signal.SIGTERM)


def die_beside_a_worker(run, pid_file):
    with tk.Checkpointer(run, marked(), every=100):
        batches = iter(loader_of("forkserver"))
        next(batches)
        (worker,) = multiprocessing.active_children()
        pid_file.write_text(str(worker.pid))
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_worker_ends_when_its_parent_is_killed(run, tmp_path):
    with pytest.raises(Died):
        in_own_session(die_beside_a_worker, run, tmp_path / "pid")
    process, deadline = Path("/proc", (tmp_path / "pid").read_text()), time.monotonic() + 60
    while process.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
