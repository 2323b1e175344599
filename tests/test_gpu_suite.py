import subprocess
import sys
from pathlib import Path

import pytest

CANNOT_RUN = 77


@pytest.mark.slow
def test_the_gpu_suite_passes_and_says_what_it_ran_on():
    command = [sys.executable, "-m", "tests.gpu", "-q"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode == CANNOT_RUN:
        pytest.skip(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith(("This ran on an IMITATION", "This ran on a real GPU"))
