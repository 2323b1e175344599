import os

import pytest
import torch

pytest.register_assert_rewrite("tests.overlapping", "tests.runs", "tests.sameness")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that it makes

# As in the tests' child processes: a sum's last bit can depend on the number of threads.
torch.set_num_threads(1)


@pytest.fixture
def run(tmp_path):
    """The directory of a run that has not started."""
    return tmp_path / "run"
