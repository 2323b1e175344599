import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchkeep as tk
from demo import kill_and_resume


@pytest.mark.slow
def test_a_run_killed_during_a_write_ends_with_the_weights_of_an_unbroken_one():
    command = [sys.executable, kill_and_resume.__file__, "--epochs=3", "--batches=10", "--every=3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    killed_at = int(re.search(r"Killed while writing step (\d+)", done.stdout)[1])
    resumed_at = int(re.findall(r"starting from step (\d+)", done.stdout)[-1])
    assert 0 < resumed_at < killed_at
    assert "identical, bit for bit" in done.stdout


@pytest.mark.parametrize(("weight", "status"), [(0.0, 0), (-0.0, 1)])
def test_the_verdict_turns_on_a_single_bit(tmp_path, weight, status):
    for name, value in [("unbroken", 0.0), ("killed", weight)]:
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(model.weight, value)
        with tk.Checkpointer(tmp_path / name, {"model": model}) as ckpt:
            ckpt.save(1)
    assert kill_and_resume.compare(tmp_path / "unbroken", tmp_path / "killed") == status


@pytest.mark.parametrize(("step", "caught"), [(10, False), (30, True)])
def test_a_checkpoint_being_deleted_is_not_taken_for_one_being_written(tmp_path, step, caught):
    for name in ["step-00000020-aaaa/manifest.json", f"step-{step:08}-bbbb/model.safetensors"]:
        file = Path(tmp_path, name)
        file.parent.mkdir()
        file.write_bytes(b"data")
    assert bool(kill_and_resume.half_written(tmp_path, after=0)) == caught
