"""Three machines, each a torchrun agent, that lose their disks in turn. This file is also their script."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers the backend "fake".

import torchkeep as tk
from tests.distributed.test_torchrun import EPOCHS, build, ending, train_step, unbroken
from tests.processes import Child
from tests.ranks import LOOPBACK, on_ranks
from tests.runs import steps_in
from tests.s3 import free_ports
from tests.sameness import assert_same
from tests.storage.operations import watch

# For each start: the rank whose machine is lost, in the write of which step, and as it is about to make which file.
LOSSES = [(1, 6, ".rank0."), (0, 9, "manifest.json"), (2, 12, None)]


def lose_machine(disk):
    os.rename(disk, disk.with_name(f"lost-{os.getpid()}"))
    os.kill(os.getpid(), signal.SIGKILL)


def main(folder, machine):
    rank, disk = int(os.environ["RANK"]), folder / machine
    with open(folder / f"starts-{machine}", "a+") as starts:
        starts.seek(0)
        start = len(starts.readlines())
        print(os.environ["TORCHELASTIC_RESTART_COUNT"], file=starts)
    # A store for each start: that of torchrun can hand out the addresses of ranks that have died.
    dist.init_process_group("gloo", init_method=(folder / f"store{start}").as_uri(), rank=rank, world_size=3)
    lost_rank, lost_at, file = LOSSES[start] if start < len(LOSSES) else (None, None, None)

    def before_change(kind, target):
        if kind == "create" and f"step-{lost_at:08d}" in target and file in target:
            lose_machine(disk)

    if rank == lost_rank and file:
        watch(disk, before_change)
    state = build("fsdp2")
    loader = state["data"] = tk.resumable(state["data"])
    options = {"replicas": 1, "mirror": folder / "mirror", "mirror_every": 1000}
    with tk.Checkpointer(disk, state, every=3, keep=tk.Last(1), **options) as ckpt:
        step = ckpt.resume().step
        if rank == 0:
            with open(folder / "resumed", "a") as resumed:
                print(step, file=resumed)
        for _ in range(loader.epoch, EPOCHS):
            for batch in loader:
                train_step(state, batch)
                step += 1
                if ckpt.maybe_save(step) and (rank, step, file) == (lost_rank, lost_at, None):
                    ckpt.wait()
                    lose_machine(disk)
    torch.save(ending(state), folder / f"ending{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_run_that_loses_each_machines_disk_in_turn_ends_as_the_unbroken_one(tmp_path):
    expected = on_ranks(3, unbroken, "fsdp2")
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=3", "--nproc-per-node=1", "--max-restarts=3"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=run", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        agents = []
        for machine in "abc":
            arguments = [*command, "-m", __name__, str(tmp_path), machine]
            agents.append(
                stack.enter_context(subprocess.Popen(arguments, cwd=Path(__file__).parents[2], env=environment))
            )
            stack.callback(agents[-1].terminate)  # it then ends its rank, which a SIGKILL would leave running
        assert [agent.wait(400) for agent in agents] == [0, 0, 0]

    # The machine that was about to commit step 9 had sent its copies, so the others may have committed it.
    assert (tmp_path / "resumed").read_text().split() in (["0", "3", "9", "12"], ["0", "3", "6", "12"])
    assert len(list(tmp_path.glob("lost-*"))) == 3
    for rank in range(3):
        assert_same(torch.load(tmp_path / f"ending{rank}.pt"), expected[rank], f"rank {rank}")
    assert [steps_in(tmp_path / place) for place in ("a", "b", "c", "mirror")] == [[15]] * 4


def save_after_a_restart(folder, rank, restarts, step):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, TORCHELASTIC_RESTART_COUNT=str(restarts))
    dist.init_process_group("fake", store=dist.FileStore(str(folder / "store"), -1), rank=rank, world_size=2)
    with tk.Checkpointer(folder / "run", {"notes": {}}, timeout=20) as ckpt:
        ckpt.resume()
        ckpt.save(step)


def test_ranks_connect_in_a_store_that_earlier_starts_have_used_whatever_their_counts_of_restarts(tmp_path):
    """torchrun counts only the restarts that a machine's own ranks have caused, and a new machine has had none."""
    for step, counts in enumerate([(0, 0), (1, 0), (1, 1), (1, 1)], start=1):
        for child in [Child(save_after_a_restart, tmp_path, rank, counts[rank], step) for rank in range(2)]:
            child.result()
    assert steps_in(tmp_path / "run") == [1, 2, 3, 4]


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
