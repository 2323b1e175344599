"""Ranks on one host share its memory for their buffers, and a failure to connect is explained."""

import os

import pytest
import torch
import torch.distributed as dist

import torchkeep as tk
from tests.processes import in_new_process
from tests.ranks import on_ranks
from torchkeep.tensors import memory_budget
from torchkeep.tensors.snapshot import SnapshotBuffer

MEMORY = 1200 << 20
LAUNCHERS = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_", "OMPI_", "MPI_", "PMI_")


def pretend(folder, environment=(), *, host="a", cgroup="", limit=MEMORY):
    """Put this process on a host with `MEMORY` left, and perhaps in a control group with less."""
    for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
        del os.environ[name]
    os.environ.update(environment)
    own = folder / str(os.getpid())
    own.mkdir()
    (own / "boot").write_text(host)
    (own / "membership").write_text(f"0::/{cgroup}\n")
    if cgroup:
        (folder / cgroup).mkdir(exist_ok=True)
        for name, text in {"memory.max": str(limit), "memory.current": "0", "memory.stat": ""}.items():
            (own / name).write_text(text)
            (own / name).replace(folder / cgroup / name)
    vars(memory_budget).update(
        _BOOT_ID=own / "boot", _MEMBERSHIP=own / "membership", _CGROUPS=folder, _memory_left_on_machine=lambda: MEMORY
    )


def sharers():
    """Among how many the host's memory seems to be divided."""
    return MEMORY * 0.75 / memory_budget.memory_for_buffer()


def before_and_after_connecting(folder, **options):
    with tk.Checkpointer(folder / "run", {"notes": {}}, **options) as ckpt:
        before = sharers()
        ckpt.resume()
        return before, sharers()


def save_eight_megabytes(folder, memory):
    pretend(folder, cgroup="job", limit=memory)
    is_in_background = []
    weights = torch.full((2 << 20,), float(dist.get_rank()))
    with tk.Checkpointer(folder / "run", {"weights": tk.per_rank(weights)}) as ckpt:
        take = SnapshotBuffer.take

        def recording_take(*arguments):
            is_in_background.append(take(*arguments))
            return is_in_background[-1]

        SnapshotBuffer.take = recording_take
        ckpt.save(1)
    return is_in_background


@pytest.mark.parametrize(("megabytes", "is_copied"), [(16, False), (24, True)])
def test_ranks_that_no_launcher_counts_copy_only_what_fits_together(tmp_path, megabytes, is_copied):
    assert on_ranks(2, save_eight_megabytes, tmp_path, megabytes << 20) == [[is_copied]] * 2


def on_hosts(folder, hosts, how):
    rank = dist.get_rank()
    pretend(folder, host=hosts[rank])
    if how == "group":
        groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
        return before_and_after_connecting(folder / str(rank % 2), group=groups[rank % 2])
    if how == "alone after all":
        before_and_after_connecting(folder)
    return before_and_after_connecting(folder, collective=how == "all")


@pytest.mark.parametrize(
    ("hosts", "how", "expected"),
    [
        ("aab", "all", [(3, 2), (3, 2), (3, 1)]),
        ("aa", "alone", [(2, 2)] * 2),
        ("ab", "alone after all", [(1, 1)] * 2),
        ("aabb", "group", [(4, 2)] * 4),
    ],
)
def test_ranks_are_asked_where_they_are_and_presumed_here_until_then(tmp_path, hosts, how, expected):
    assert on_ranks(len(hosts), on_hosts, tmp_path, hosts, how) == expected


def in_a_container_each(folder):
    pretend(folder, cgroup=f"pod{dist.get_rank()}", limit=MEMORY // 4)
    return before_and_after_connecting(folder)[1]


def test_a_limit_of_one_rank_alone_is_not_divided(tmp_path):
    assert on_ranks(2, in_a_container_each, tmp_path) == [4, 4]


def launched_with(folder, environment):
    pretend(folder, environment)
    return before_and_after_connecting(folder)


@pytest.mark.parametrize(
    ("environment", "ranks"),
    [
        ({}, 1),
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_NODEID": "0"}, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "1"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": "2", "WORLD_SIZE": "11"}, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_NODEID": "1", "WORLD_SIZE": "8"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_SIZE": "6"}, 2),
        ({"WORLD_SIZE": "4"}, 4),
        ({"LOCAL_WORLD_SIZE": "many"}, 1),
    ],
    ids=str,
)
def test_without_a_process_group_the_launcher_says_how_many_are_here(tmp_path, environment, ranks):
    assert in_new_process(launched_with, tmp_path, environment) == (ranks, ranks)


def connect_with_a_wrong_interface(run, wrong_on):
    if dist.get_rank() in wrong_on:
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
    with tk.Checkpointer(run, {"notes": {}}, timeout=1) as ckpt, pytest.raises(tk.StorageError) as failure:
        ckpt.resume()
    return str(failure.value)


@pytest.mark.parametrize("wrong_on", [(0, 1), (1,)], ids=str)
def test_a_failure_to_connect_names_the_variable_that_mends_it(run, wrong_on):
    messages = on_ranks(2, connect_with_a_wrong_interface, run, wrong_on)
    for rank, message in enumerate(messages):
        assert message.startswith(f"Rank {rank} cannot connect to the other ranks over gloo")
        assert "GLOO_SOCKET_IFNAME" in message
        assert ("It is now 'no-such-interface'" in message) == (rank in wrong_on)
