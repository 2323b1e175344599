"""`KeepCheckpoint` and `build_trainer` with Lightning's `DeepSpeedStrategy`."""

import os
import signal
from contextlib import nullcontext

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.deepspeed_runs.engines import Setup, adam_for, new_loader, new_net, schedule_for, weights_in_use
from tests.deepspeed_runs.starting import needs_deepspeed, with_deepspeed
from tests.sameness import assert_same
from torchkeep.lightning import KeepCheckpoint, build_trainer, export, load_from_checkpoint

pytestmark = [needs_deepspeed, pytest.mark.slow]

QUIET = {"accelerator": "cpu", "devices": 2, "enable_progress_bar": False, "enable_model_summary": False}


class OnCpu(DeepSpeedStrategy):
    """Lightning's strategy without its demand for GPUs. The test has connected the ranks already."""

    def __init__(self, stage):
        config = Setup(stage, "fp32").config()
        del config["gradient_accumulation_steps"]
        super().__init__(config=config)

    root_device = torch.device("cpu", 0)  # DeepSpeed is told its number

    def setup_environment(self):
        self.set_world_ranks()


class Learner(pl.LightningModule):
    def __init__(self, seed=0, kill_at=None):
        super().__init__()
        self.net, self.kill_at = new_net(seed), kill_at

    def training_step(self, batch):
        if self.global_step == self.kill_at:
            assert self.trainer.checkpoint_callback.last_model_path  # it waits for the write
            self.trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.net(batch[0])

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch[0]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = adam_for(self.net)
        return [optimizer], [{"scheduler": schedule_for(optimizer), "interval": "step"}]


def loader(**options):
    return DataLoader(new_loader().dataset, batch_size=4, **options)


def trainer_for(stage, callback, **options):
    options = {"max_epochs": 2, "precision": "bf16-true", "limit_val_batches": 1, **QUIET, **options}
    return pl.Trainer(strategy=OnCpu(stage), callbacks=[callback], logger=False, **options)


def fit(run, stage, seed=0, kill_at=None, **options):
    saver = KeepCheckpoint(run, every=2, keep=[tk.Last(9), tk.Best("val_loss", mode="min")])
    trainer, model = trainer_for(stage, saver, **{"accumulate_grad_batches": 2, **options}), Learner(seed, kill_at)
    trainer.fit(model, loader(shuffle=True), loader(), ckpt_path="last")
    return trainer, [weights_in_use(model), trainer.global_step, trainer.strategy.model.global_steps]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_killed_fit_ends_bit_identical(tmp_path, stage):
    deaths = with_deepspeed(2, fit, tmp_path / "killed", stage, 0, 5, may_die=(0, 1))
    assert [death.exitcode for death in deaths] == [-signal.SIGKILL] * 2
    assert tk.find(tmp_path / "killed").step == 4
    weights, _ = with_deepspeed(2, resumed_and_unbroken, tmp_path, stage)

    # No DeepSpeed is needed to use the result.
    export(tmp_path / "killed", tmp_path / "model.ckpt")
    for model in (
        load_from_checkpoint(Learner, tmp_path / "killed"),
        Learner.load_from_checkpoint(tmp_path / "model.ckpt"),
    ):
        assert_same({name: value.detach().bfloat16() for name, value in model.named_parameters()}, weights)


def resumed_and_unbroken(folder, stage):
    _, unbroken = fit(folder / "unbroken", stage)
    trainer, resumed = fit(folder / "killed", stage, seed=1)
    assert_same(resumed, unbroken)

    # Lightning builds another engine for this, which does not train.
    first = tk.checkpoints(folder / "killed")[0].path
    trainer.validate(trainer.lightning_module, loader(), ckpt_path=str(first), verbose=False)
    assert_same(weights_in_use(trainer.lightning_module)["net.scale"], tk.read(first)["model"]["net.scale"].bfloat16())
    return resumed[0]


def test_saves_follow_deepspeeds_steps_where_an_epoch_ends_between_them(tmp_path):
    with_deepspeed(2, with_odd_epochs, tmp_path)


def with_odd_epochs(folder):
    options = {"limit_train_batches": 5, "accumulate_grad_batches": 2}
    unbroken = Learner()
    trainer = trainer_for(2, KeepCheckpoint(folder / "run", every=2, keep=tk.Last(9)), **options)
    trainer.fit(unbroken, loader(shuffle=True), loader())
    steps = {checkpoint.step: checkpoint.path for checkpoint in tk.checkpoints(folder / "run")}
    trainer = trainer_for(2, KeepCheckpoint(folder / "again", every=2), **options)
    model = Learner(1)
    trainer.fit(model, loader(shuffle=True), loader(), ckpt_path=str(steps[4]))
    assert_same(weights_in_use(model), weights_in_use(unbroken))

    trainer = trainer_for(2, KeepCheckpoint(folder / "epochs"), **options)
    with pytest.warns(tk.InexactWarning, match="a multiple of accumulate_grad_batches"):
        trainer.fit(Learner(), loader(), loader())


def test_a_run_that_model_checkpoint_began_goes_on(tmp_path):
    with_deepspeed(2, switching, tmp_path)
    assert [checkpoint.step for checkpoint in tk.checkpoints(tmp_path)] == [8, 10, 12]


def switching(folder):
    trainer_for(2, pl.callbacks.ModelCheckpoint(folder), max_epochs=1).fit(Learner(), loader(), loader())
    fit(folder, 2, seed=1, accumulate_grad_batches=1)


def test_build_trainer_loads_pretrained_weights_into_the_masters_and_resumes(tmp_path):
    torch.save(Learner(7).state_dict(), tmp_path / "pretrained.pt")
    with_deepspeed(2, from_a_config, tmp_path)
    masters, pretrained = tk.read(tmp_path / "run")["model"], Learner(7).state_dict()
    assert tk.find(tmp_path / "run").step == 2
    assert torch.allclose(masters["net.mix.1.weight"], pretrained["net.mix.1.weight"], atol=0.03)


def from_a_config(folder):
    for steps in (1, 2):
        config = {
            "model": {"pretrained_checkpoint": str(folder / "pretrained.pt")},
            "lightning": {
                "trainer": {**QUIET, "max_steps": steps, "limit_val_batches": 0},
                "precision": "bf16-true",
                "logger": "csv",
                "strategy": {"target": f"{__name__}.OnCpu", "params": {"stage": 3}},
            },
        }
        trainer = build_trainer(config, folder / "run")
        with pytest.warns(tk.TorchkeepWarning, match="max_steps") if steps == 2 else nullcontext():
            trainer.fit(Learner(), loader(), ckpt_path="last")
        assert trainer.strategy.model.global_steps == steps
