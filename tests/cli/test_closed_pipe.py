import os
import subprocess
import sys

import pytest

import torchkeep as tk
from tests.runs import save_steps, steps_in


def status_with_no_reader(*words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        return subprocess.run([sys.executable, "-m", "torchkeep", *words], stdout=pipe, stderr=pipe).returncode


@pytest.mark.slow
def test_a_closed_pipe_changes_neither_the_work_nor_the_status(tmp_path, run):
    save_steps(run, [1, 2, 3])
    for words in [("verify", run), ("ls", run, "--json"), ("--help",), ("prune", run, "--last", "2")]:
        assert status_with_no_reader(*words) == 0, words
    assert steps_in(run) == [2, 3]
    (tk.find(run, 2).path / "weights.safetensors").unlink()
    assert status_with_no_reader("ls", run) == 1
    assert status_with_no_reader("ls", tmp_path / "nowhere") == 2
