"""Each script in examples/ resumes exactly, and does what it says."""

import errno
import io
import os
import runpy
import shutil
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from torch import nn

import torchkeep as tk
from tests.processes import Child, in_new_process
from tests.ranks import LOOPBACK
from tests.runs import collected_warnings
from tests.sameness import assert_same
from tests.storage.operations import watch

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parent.parent / "examples"
FOR_ONE_PROCESS = ["gan", "replay_buffer"]
FOR_RANKS = sorted({path.stem for path in EXAMPLES.glob("*_*.py")} - {*FOR_ONE_PROCESS})


def _execute(name, arguments, wanted):
    sys.argv = [name, *map(str, arguments)]
    with redirect_stdout(io.StringIO()) as output:
        names = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return names[wanted].state_dict() if wanted else output.getvalue()


def example(name, *arguments, weights_of=None):
    """What the script prints, or the weights that one of its models ends with."""
    return in_new_process(_execute, name, arguments, weights_of)


def steps(run):
    return [found.step for found in tk.checkpoints(run)]


def weights(source, entry="model"):
    return dict(tk.read(source)[entry])


def training_state(source):
    # The scripts neither seed nor use the generators of NumPy and Python, which "rng" also holds.
    return {name: value for name, value in tk.read(source).items() if name not in ("rng", "data")}


@pytest.mark.parametrize("name", [*FOR_RANKS, *FOR_ONE_PROCESS])
def test_stopping_and_resuming_changes_nothing(name, tmp_path):
    option, stop, end = ("--epochs", 4, 7) if name == "last_and_best" else ("--steps", 12, 23)
    inside = "checkpoints" if name == "counting_iterations" else ""
    example(name, tmp_path / "unbroken", option, end)
    example(name, tmp_path / "resumed", option, stop)
    entry = "generator" if name == "gan" else "model"
    stopped = weights(tmp_path / "resumed" / inside, entry)
    example(name, tmp_path / "resumed", option, end)

    resumed, unbroken = (training_state(tmp_path / run / inside) for run in ("resumed", "unbroken"))
    assert_same(resumed, unbroken)
    assert not all(torch.equal(value, resumed[entry][key]) for key, value in stopped.items())


def test_counting_iterations_keeps_twenty_and_logs_across_restarts(run):
    example("counting_iterations", run, "--steps", 20)
    example("counting_iterations", run, "--steps", 110)
    assert steps(run / "checkpoints") == list(range(15, 111, 5))
    assert tk.read(run / "checkpoints")["scheduler"]["count"] == 110
    log = (run / "logs" / "rank0.log").read_text()
    assert [log.count(line) for line in ("step 20: loss", "Resumed step 20", "step 100: loss")] == [1, 1, 1]


def test_the_ema_loads_as_a_model_and_starts_the_next_stage(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    averaged = dict(example("stages_with_ema", first, weights_of="averaged"))
    assert steps(first) == list(range(15, 51, 5))
    assert_same(averaged, weights(first, "ema"))
    assert not torch.equal(averaged["decoder.weight"], weights(first)["decoder.weight"])

    example("stages_with_ema", second, "--pretrained", first, "--part", "ema", "--steps", 0)
    assert_same(weights(second), averaged)
    # A stage that has begun no longer needs what it started from.
    example("stages_with_ema", second, "--pretrained", tmp_path / "gone", "--steps", 5)
    assert steps(second) == [0, 5]


def stage_on_a_disk_that_fills(run, backup):
    """From step 10 until training is over, the run's directory has no room."""

    def refuse(kind, path):
        if kind == "create" and "step-0000001" in path and not any(backup.glob("step-00000012-*/manifest.json")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    watch(run, refuse)
    with collected_warnings() as messages:
        output = _execute("stages_with_ema", [run, "--backup", backup, "--steps", 12], None)
    return output, messages


def test_what_a_stage_saved_to_its_backup_comes_back(run, tmp_path):
    output, messages = in_new_process(stage_on_a_disk_that_fills, run, tmp_path / "backup")
    assert str(tmp_path / "backup") in messages[0]
    assert "2 checkpoints came back" in output
    assert (steps(tmp_path / "backup"), steps(run)) == ([10, 12], [5, 10, 12])
    example("stages_with_ema", tmp_path / "unbroken", "--steps", 12)
    assert_same(training_state(run), training_state(tmp_path / "unbroken"))


def test_a_stage_starts_from_an_encoder_alone(run, tmp_path):
    encoder = nn.Sequential(nn.Linear(8, 32))
    torch.save({"state_dict": encoder.state_dict(prefix="module.")}, tmp_path / "encoder.pth")
    example("stages_with_ema", run, "--encoder", tmp_path / "encoder.pth", "--steps", 0)
    assert torch.equal(weights(run)["encoder.0.weight"], encoder[0].weight)


def test_finetuning_inherits_two_parts_and_reports_the_rest(run, tmp_path):
    encoder, projection = torch.randn(32, 8), torch.randn(16, 32)
    donor = {
        "module.atlas_tower.encoder.0.weight": encoder,
        "module.atlas_tower.projection_layer.weight": projection,
        "module.text_tower.weight": torch.randn(16, 4),
    }
    torch.save({"model_state_dict": donor, "step": 9}, tmp_path / "donor.pth")
    output = example("finetuning_from_parts", run, "--donor", tmp_path / "donor.pth", "--steps", 0)
    assert torch.equal(weights(run)["backbone.encoder.0.weight"], encoder)
    assert torch.equal(weights(run)["projection_layer.weight"], projection)
    assert all(word in output for word in ("trainable", "text_tower", "mixer"))


def test_finetuning_keeps_milestones_and_the_latest(run):
    example("finetuning_from_parts", run, "--steps", 55)
    assert steps(run) == [20, 40, 50, 55]


def test_the_best_epoch_is_kept_beside_the_last(run):
    output = example("last_and_best", run)
    best = tk.find(run, "best")
    assert [found.epoch for found in tk.checkpoints(run)] == [best.epoch, 9, 12]
    assert f"best accuracy: {best.metrics['accuracy']:.4f} after epoch {best.epoch}\n" in output
    assert "best loss: " in output
    assert example("last_and_best", run) == output


def test_sgd_goes_on_from_the_best_of_adam_and_then_resumes_itself(tmp_path):
    adam, resumed, unbroken = tmp_path / "adam", tmp_path / "resumed", tmp_path / "unbroken"
    example("last_and_best", adam)
    best = tk.find(adam, "best")
    with pytest.raises(tk.TorchkeepWarning, match="has not arrived"):  # no epoch is left, so nothing is validated
        example("last_and_best", resumed, "--from-best", adam, "--epochs", best.epoch)
    assert_same(weights(resumed), weights(best.path))

    for run, more in [(resumed, 1), (resumed, 3), (unbroken, 3)]:
        example("last_and_best", run, "--from-best", adam, "--epochs", best.epoch + more)
    assert (tk.find(resumed).epoch, tk.find(resumed).step) == (best.epoch + 3, best.step + 12)
    assert_same(training_state(resumed), training_state(unbroken))


def test_a_restart_builds_the_model_that_the_checkpoint_describes(run):
    example("model_from_config", run, "--width", 48, "--steps", 10)
    output = example("model_from_config", run, "--steps", 20)
    assert [line.split(":")[0] for line in output.splitlines()] == ["step 20"]
    assert weights(run)["0.weight"].shape == (32, 48)


def test_a_tracker_shows_one_curve_across_a_restart_and_a_rewind(tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def curve(runs):
        (experiment,) = (runs / "tensorboard").iterdir()
        events = accumulator.EventAccumulator(str(experiment)).Reload()
        return [(event.step, event.value) for event in events.Scalars("loss")]

    example("tracking", tmp_path / "unbroken" / "a", "--steps", 30)
    example("tracking", tmp_path / "resumed" / "a", "--steps", 25)
    tk.rewind(tmp_path / "resumed" / "a", 10)
    example("tracking", tmp_path / "resumed" / "a", "--steps", 30)
    assert [step for step, _ in curve(tmp_path / "resumed")] == list(range(1, 31))
    assert curve(tmp_path / "resumed") == curve(tmp_path / "unbroken")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _execute_as_rank(rank, port, name, arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="none")
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, CUDA_VISIBLE_DEVICES="")
    _execute(name, arguments, None)


def on_two_ranks(name, *arguments):
    """As `under_torchrun`, but without the seconds that a launcher and its ranks take to import torch."""
    port = free_port()
    for child in [Child(_execute_as_rank, rank, port, name, arguments) for rank in range(2)]:
        child.result()


def under_torchrun(name, *arguments):
    port = free_port()
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, EXAMPLES / f"{name}.py", *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "TorchkeepWarning" not in done.stderr


@pytest.mark.parametrize("name", FOR_RANKS)
def test_two_ranks_under_torchrun_resume_exactly(name, tmp_path):
    option, end = ("--epochs", 7) if name == "last_and_best" else ("--steps", 23)
    inside = "checkpoints" if name == "counting_iterations" else ""
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    on_two_ranks(name, unbroken, option, end)
    # Without its later checkpoints, a copy is the run as it was when it stopped.
    shutil.copytree(unbroken, resumed)
    first, *later = tk.checkpoints(resumed / inside)
    assert later
    for found in later:
        shutil.rmtree(found.path)
    under_torchrun(name, resumed, option, end)

    assert tk.checkpoints(resumed / inside)[0].path == first.path
    assert list(tk.find(resumed / inside).path.glob("*.rank1.safetensors"))
    assert_same(training_state(resumed / inside), training_state(unbroken / inside))
