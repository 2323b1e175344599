"""A trainer from a config."""

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader

import torchkeep as tk
from torchkeep.lightning import build_trainer, fit


class Parts:
    def __init__(self, monitor=None, inner=None):
        super().__init__()
        self.layer, self.inner, self.learning_rate = nn.Linear(2, 1), inner, 0.1

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def train_dataloader(self):
        return DataLoader(torch.ones(8, 2), 2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.learning_rate)


class Net(Parts, pl.LightningModule):
    pass


class OldNet(Parts, pytorch_lightning.LightningModule):
    pass


def config(**model):
    trainer = {"max_steps": 4, "accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    return {"model": model or {"target": f"{__name__}.Net"}, "lightning": {"trainer": trainer}}


def kinds(trainer):
    return {type(callback).__name__ for callback in trainer.callbacks if type(callback).__name__[0] != "_"}


def test_defaults_are_amended_and_removed(run):
    locked = OmegaConf.create(config(), flags={"struct": True, "readonly": True})
    assert kinds(build_trainer(locked, run)) == {"KeepCheckpoint", "ImageLogger", "LearningRateMonitor", "DeviceStats"}
    removed = [f"lightning.callbacks.{name}=null" for name in ("model_checkpoint", "cuda_callback")]
    amended = ["lightning.logger=null", "lightning.callbacks.batch_logger.params.max_images=2"]
    trainer = build_trainer(locked, tk.Run(run), overrides=removed + amended)
    assert kinds(trainer) == {"ImageLogger"}
    assert (trainer.callbacks[-1].max_images, trainer.callbacks[-1].batch_frequency, trainer.logger) == (2, 1000, None)
    assert locked == config()


def test_the_strategy_suits_the_devices_unless_it_is_given(run):
    assert type(build_trainer(config(), run).strategy) is pl.strategies.SingleDeviceStrategy
    two = ["lightning.trainer.devices=2"]
    assert type(build_trainer(config(), run, overrides=two).strategy) is pl.strategies.DDPStrategy
    own = "lightning.strategy={target: pytorch_lightning.strategies.DDPStrategy, params: {start_method: spawn}}"
    assert build_trainer(config(), run, overrides=[*two, own]).strategy._start_method == "spawn"  # noqa: SLF001


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.target=torch.nn.Nothing", r"model\.target.*Nothing"),
        ("model.params.depth=3", "model in the config.*depth"),
        ("lightning.trainer.gpus=1", r"lightning\.trainer.*gpus"),
        ("lightning.callbacks.batch_logger.params.most=1", r"callbacks\.batch_logger.*most"),
        ("lightning.callbacks.model_checkpoint.params.top=1", r"callbacks\.model_checkpoint.*top"),
        ("lightning.callbacks.mine.params.a=1", r"callbacks\.mine.*needs a target"),
        ("lightning.strategy=dpp", r"lightning\.strategy"),
        ("max_epochs", "An override is written"),
    ],
)
def test_a_mistake_names_its_place(run, override, message):
    with pytest.raises(tk.UsageError, match=message):
        fit(config(), run, overrides=[override])


def test_only_hydra_builds_inner_targets(tmp_path):
    hydra = config(_target_=f"{__name__}.Net", inner={"_target_": "torch.nn.Dropout", "p": 0.25})
    assert fit(hydra, tmp_path / "a").lightning_module.inner.p == 0.25
    plain = config(target=f"{__name__}.Net", params={"inner": {"target": "torch.nn.Dropout"}})
    assert fit(plain, tmp_path / "b").lightning_module.inner.target == "torch.nn.Dropout"


@pytest.mark.parametrize(("key", "prefix"), [("state_dict", ""), ("module", "_forward_module."), (None, "")])
def test_pretrained_weights_start_a_run_and_a_checkpoint_wins_over_them(run, tmp_path, key, prefix):
    donor, file = Net(), tmp_path / "donor.ckpt"
    weights = donor.state_dict(prefix=prefix)
    torch.save({key: weights} if key else weights, file)
    settings = config(target=f"{__name__}.Net", pretrained_checkpoint=str(file), base_learning_rate=0.0)
    assert torch.equal(fit(settings, run).lightning_module.layer.weight, donor.layer.weight)
    file.unlink()
    trainer = fit(settings, run)
    assert torch.equal(trainer.lightning_module.layer.weight, donor.layer.weight)


def test_a_config_written_for_model_checkpoint_runs(run, tmp_path):
    (tmp_path / "old.yaml").write_text(f"""
model: {{target: {__name__}.OldNet, base_learning_rate: 1.0e-05, scale_lr: False}}
lightning:
  precision: 32
  logger: csv
  trainer: {{max_steps: 11, accelerator: cpu}}
  callbacks:
    model_checkpoint:
      target: pytorch_lightning.callbacks.ModelCheckpoint
      params: {{every_n_train_steps: 2, save_top_k: 2, filename: "{{epoch}}"}}
    metrics_over_trainsteps_checkpoint:
      target: pytorch_lightning.callbacks.ModelCheckpoint
      params: {{every_n_train_steps: 3, save_weights_only: True}}
    batch_logger:
      target: callbacks.ImageLogger
      params: {{batch_frequency: 500, to_local: False}}
""")
    with pytest.warns(tk.TorchkeepWarning, match="filename has no meaning"):
        trainer = fit(tmp_path / "old.yaml", run)
    assert type(trainer) is pytorch_lightning.Trainer
    kept = {found.step: "optimizer" in tk.read(found) for found in tk.checkpoints(run / "checkpoints")}
    assert kept == {3: False, 6: False, 9: False, 10: True, 11: True}
    assert "peak_memory_mib" in (run / "csv" / "version_0" / "metrics.csv").read_text()


@pytest.mark.parametrize(("text", "message"), [("", "must be a mapping"), ("model:\n\ttarget: a.B\n", "line 2")])
def test_a_file_that_is_no_config_is_refused(run, tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(tk.UsageError, match=message):
        build_trainer(tmp_path / "config.yaml", run)
