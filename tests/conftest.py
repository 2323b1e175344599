import gc
import multiprocessing
import os

import pytest
import torch

from tests import processes

pytest.register_assert_rewrite("tests.overlapping", "tests.runs", "tests.sameness")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that it makes

# As in the tests' child processes: a sum's last bit can depend on the number of threads.
torch.set_num_threads(1)
# A script that a test starts has a thread for each core. Those that wait must not spin while another test needs it.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# When the garbage collector drops a loader, torch cannot tell its persistent workers to stop. It waits this many
# seconds for each, usually five, and then terminates it.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5  # noqa: SLF001


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the libraries' million objects, which take it a second to look through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_finish():
    # A process has one fork server, and importing the benchmarks has given it their shorter list.
    multiprocessing.set_forkserver_preload(processes.PRELOADED)


@pytest.fixture
def run(tmp_path):
    """The directory of a run that has not started."""
    return tmp_path / "run"
