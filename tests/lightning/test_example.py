"""The digits example fills its workspace."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torchkeep as tk

EXAMPLE = Path(__file__).parents[2] / "examples" / "autoencoder.py"


@pytest.mark.slow
def test_the_autoencoder_trains_from_one_yaml_file(run):
    done = subprocess.run([sys.executable, EXAMPLE, run, "lightning.trainer.devices=1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "TorchkeepWarning" not in done.stderr

    assert yaml.safe_load((run / "configs" / "model.yaml").read_text())["params"]["code"] == 12
    assert yaml.safe_load((run / "configs" / "lightning.yaml").read_text())["trainer"]["devices"] == 1
    assert "Epoch 7 took" in (run / "logs" / "rank0.log").read_text()

    events = EventAccumulator(str(run / "tensorboard"), {"images": 0}).Reload()
    losses = {event.step + 1: event.value for event in events.Scalars("val_loss")}
    assert losses[192] < 0.7 * losses[24]
    best = sorted(losses, key=losses.get)[:3]
    kept = {found.step: "optimizer" in tk.read(found) for found in tk.checkpoints(run / "checkpoints")}
    assert kept == dict.fromkeys([40, 80, 120, 160], False) | dict.fromkeys([*best, 192], True)
    assert str(tk.find(run / "checkpoints", best[0]).path) in done.stdout

    rates = [event.value for event in events.Scalars("lr-Adam")]
    assert (rates[0], rates[-1]) == pytest.approx((3e-3, 3e-3 * 0.95**7))
    pictures = events.Images("train/reconstructions")
    assert [event.step for event in pictures] == [50, 100, 150]
    assert Image.open(io.BytesIO(pictures[-1].encoded_image_string)).size == (64, 8)
