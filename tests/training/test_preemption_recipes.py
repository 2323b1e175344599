"""The scripts of docs/preemption.md, taken from the page and run as they stand.

torchrun is the real one. SLURM is played by three small commands that do what its manual pages say.
"""

import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import torchkeep as tk
from tests.processes import Child
from tests.ranks import LOOPBACK
from tests.sameness import assert_same
from tests.test_docs import FENCE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="loader workers are shielded on Linux alone")

PAGE = (Path(__file__).parents[2] / "docs" / "preemption.md").read_text(encoding="utf-8")
(SCRIPT,) = [block["code"] for block in FENCE.finditer(PAGE) if block["language"] == "python"]
TORCHRUN, SRUN, SRUN_TORCHRUN = [block["code"] for block in FENCE.finditer(PAGE) if block["language"] == "sh"]

COMMANDS = {
    # It starts each task in a process group of its own, and exits with the highest of their statuses.
    "srun": """
import os, pathlib, subprocess, sys
command = sys.argv[1:]
while command[0].startswith("--"):
    del command[0]
count = int(os.environ["SLURM_NTASKS"])
step = {**os.environ, "SLURM_STEP_TASKS_PER_NODE": str(count), "SLURM_NODEID": "0"}
tasks = [
    subprocess.Popen(command, env={**step, "SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)}, start_new_session=True)
    for n in range(count)
]
pathlib.Path("tasks").write_text(" ".join(str(task.pid) for task in tasks))
statuses = [task.wait() for task in tasks]
pathlib.Path("tasks").unlink()
sys.exit(max(status if status >= 0 else 128 - status for status in statuses))
""",
    # It signals the tasks and what they have started, but not the batch script.
    "scancel": """
import os, pathlib, signal, sys
option, job = sys.argv[1:]
assert job == os.environ["SLURM_JOB_ID"]
for task in pathlib.Path("tasks").read_text().split():
    os.killpg(int(task), getattr(signal, "SIG" + option.removeprefix("--signal=")))
""",
    "scontrol": """
import pathlib, sys
if sys.argv[1:3] == ["show", "hostnames"]:
    print(sys.argv[3])
else:
    assert not pathlib.Path("tasks").exists(), "a requeue would kill the tasks that are still saving"
    pathlib.Path("asked").write_text(" ".join(sys.argv[1:]))
""",
    "torchrun": "from torch.distributed.run import main\nmain()",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def sbatch_options(recipe):
    words = [word for line in recipe.splitlines() if line.startswith("#SBATCH") for word in line.split()[1:]]
    return {word.partition("=")[0]: word.partition("=")[2] for word in words}


@contextmanager
def started(recipe, folder, script=SCRIPT):
    """Run a recipe in the folder, on one node and with training that never ends. Its output goes to `output`."""
    commands = folder / "bin"
    commands.mkdir()
    for name, code in COMMANDS.items():
        (commands / name).write_text(f"#!{sys.executable}\n{code}")
        (commands / name).chmod(0o755)
    (folder / "train.py").write_text(script)
    options = sbatch_options(recipe)
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(commands), os.path.dirname(sys.executable), os.environ["PATH"]]),
        "EPOCHS": "1000000",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "PET_LOCAL_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "SLURM_JOB_ID": "41",
        "SLURM_JOB_NODELIST": "127.0.0.1",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_NTASKS": options.get("--ntasks-per-node", "1"),
        "SLURM_CPUS_PER_TASK": options.get("--cpus-per-task", "1"),
    }
    with open(folder / "output", "w") as output:
        job = subprocess.Popen(["bash", "-c", recipe], cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        yield job
    finally:
        if job.poll() is None:
            end_job(job, folder)
            job.wait(150)


def end_job(job, folder):
    """As SLURM does when it preempts a job: SIGTERM goes to the batch script and to the tasks."""
    job.terminate()
    if (folder / "tasks").exists():
        for task in (folder / "tasks").read_text().split():
            os.killpg(int(task), signal.SIGTERM)


def wait_for(job, folder, pattern):
    deadline = time.monotonic() + 240
    while not any(folder.glob(pattern)):
        assert job.poll() is None and time.monotonic() < deadline, (folder / "output").read_text()
        time.sleep(0.05)


def warn_of_time_limit(job, recipe):
    whom, name = sbatch_options(recipe)["--signal"].partition("@")[0].split(":")
    assert whom == "B"
    job.send_signal(getattr(signal, f"SIG{name}"))


def _train_as_rank(script, folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    runpy.run_path(str(script), run_name="__main__")


def trained_to_the_end(script, folder, epochs):
    """The last checkpoint of the script on two ranks. They start far sooner than a launcher's."""
    folder.mkdir(exist_ok=True)
    shared = {"EPOCHS": str(epochs), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": LOOPBACK}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for rank in [Child(_train_as_rank, script, folder, {**shared, "RANK": str(rank)}) for rank in range(2)]:
        rank.result()
    saved = tk.read(folder / "runs" / "a")
    return tk.find(folder / "runs" / "a").step, saved["model"], saved["optimizer"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "status"), [(TORCHRUN, 1), (SRUN, 143), (SRUN_TORCHRUN, 1)], ids=["torchrun", "srun", "srun torchrun"]
)
def test_a_preempted_job_saves_the_step_under_way_and_ends_as_the_unbroken_one(tmp_path, recipe, status):
    with started(recipe, tmp_path) as job:
        wait_for(job, tmp_path, "runs/a/*/manifest.json")
        if recipe is TORCHRUN:
            job.terminate()
        else:
            warn_of_time_limit(job, recipe)
        assert job.wait(150) == status

    output, last = (tmp_path / "output").read_text(), tk.find(tmp_path / "runs" / "a")
    assert output.count(f"Stopped after step {last.step}") == 2, output
    assert "TorchkeepWarning" not in output
    if recipe is not TORCHRUN:
        assert (tmp_path / "asked").read_text() == "requeue 41"
    script, epochs = tmp_path / "train.py", last.epoch + 2
    assert_same(trained_to_the_end(script, tmp_path, epochs), trained_to_the_end(script, tmp_path / "unbroken", epochs))


@pytest.mark.parametrize("status", [0, 3])
def test_a_job_that_finishes_or_crashes_is_not_requeued(tmp_path, status):
    with started(SRUN, tmp_path, f"raise SystemExit({status})") as job:
        assert job.wait(60) == status
    assert not (tmp_path / "asked").exists()


SLOW_TO_STOP = """
import os, pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path("ready" + os.environ["RANK"]).touch()
signal.sigwait([signal.SIGTERM])
time.sleep(0.3)
raise SystemExit(7)
"""


def test_the_batch_script_waits_for_its_tasks_when_slurm_ends_the_job(tmp_path):
    with started(SRUN, tmp_path, SLOW_TO_STOP) as job:
        for name in ("tasks", "ready0", "ready1"):
            wait_for(job, tmp_path, name)
        end_job(job, tmp_path)
        assert job.wait(60) == 7
    assert not (tmp_path / "asked").exists()


def test_both_slurm_recipes_wait_and_requeue_alike():
    def from_the_traps_on(recipe):
        return [line for line in recipe[recipe.index("trap") :].splitlines() if not line.startswith(("srun", " "))]

    assert from_the_traps_on(SRUN) == from_the_traps_on(SRUN_TORCHRUN)
