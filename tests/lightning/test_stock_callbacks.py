"""Every callback that Lightning ships, in a run that is broken off and resumed."""

import os
import pkgutil
import shutil
from importlib import import_module

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.lightning import fits
from tests.lightning.fits import PACKAGES, QUIET, Broken, at_batch, fail
from tests.runs import contents, flip_bit, steps_in
from tests.sameness import assert_same
from torchkeep.lightning import KeepCheckpoint, export, load_from_checkpoint
from torchkeep.lightning.stock_callbacks import ADAPTERS

pytestmark = [pytest.mark.slow, fits.WITHOUT_ADVICE]

SAMPLES = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Net(pl.LightningModule):
    def __init__(self, norm: bool = False, scheduled: bool = False, width: int = 4):
        super().__init__()
        self.lr, self.batch_size, self.scheduled = 0.01, 4, scheduled
        self.backbone = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width) if norm else nn.Tanh())
        self.head = nn.Linear(width, 1)

    def training_step(self, batch):
        self.log("worse", float(self.current_epoch), on_step=False, on_epoch=True)
        return (self.head(self.backbone(batch)) - torch.rand(())).square().mean()

    def test_step(self, batch):
        pass

    def train_dataloader(self):
        return DataLoader(SAMPLES, self.batch_size, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)] if self.scheduled else []


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class FindsAgain(callbacks.LearningRateFinder):
    def on_fit_start(self, trainer, module):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 2:
            self.lr_find(trainer, module)


class Writer(callbacks.BasePredictionWriter):
    pass


def swa():
    return callbacks.StochasticWeightAveraging(0.005, swa_epoch_start=2, annealing_epochs=3)


def ema():
    return callbacks.EMAWeightAveraging(decay=0.8, update_starting_at_epoch=0)


def onlookers():
    """Those that leave training as it is."""
    return [
        callbacks.DeviceStatsMonitor(),
        callbacks.LambdaCallback(),
        callbacks.LearningRateMonitor(),
        callbacks.ModelCheckpoint("theirs"),
        callbacks.ModelSummary(),
        callbacks.OnExceptionCheckpoint("theirs"),
        callbacks.ThroughputMonitor(len),
        callbacks.Timer("00:01:00:00"),
        callbacks.TQDMProgressBar(),
        Writer(),
    ]


# The callbacks, the model's arguments and the trainer's.
CASES = {
    "accumulation": (lambda: [callbacks.GradientAccumulationScheduler({1: 2})], {}, {"max_epochs": 4}),
    "backbone": (lambda: [callbacks.BackboneFinetuning(1)], {"norm": True}, {}),
    "finetuning": (lambda: [Thaw()], {"norm": True}, {}),
    "batch size": (lambda: [callbacks.BatchSizeFinder(steps_per_trial=1, init_val=3, max_trials=1)], {}, {}),
    "learning rate": (lambda: [callbacks.LearningRateFinder(1e-4, 0.1, 14, early_stop_threshold=None)], {}, {}),
    "later search": (lambda: [FindsAgain(num_training_steps=3, update_attr=False)], {}, {}),
    "early stopping": (lambda: [callbacks.EarlyStopping("worse", patience=1)], {}, {}),
    "least epochs": (lambda: [callbacks.EarlyStopping("worse", patience=1)], {}, {"min_epochs": 3, "max_epochs": 5}),
    "swa": (lambda: [swa()], {"scheduled": True}, {}),
    "swa with norms": (lambda: [swa()], {"norm": True}, {}),
    "average": (lambda: [callbacks.WeightAveraging()], {}, {}),
    "ema": (lambda: [ema()], {"norm": True}, {"max_steps": 10}),
    "lottery": (lambda: [callbacks.ModelPruning("l1_unstructured", amount=0.2)], {}, {"max_steps": 10}),
    "masks": (
        lambda: [callbacks.ModelPruning("random_unstructured", (), None, False, 0.2, True, False, False)],
        {},
        {},
    ),
    "spikes": (lambda: [callbacks.SpikeDetection(window=5, rtol=1e9)], {}, {}),
    "onlookers": (onlookers, {}, {"logger": True, "enable_progress_bar": True, "log_every_n_steps": 1}),
    "rich": (lambda: [callbacks.RichProgressBar(), callbacks.RichModelSummary()], {}, {"enable_progress_bar": True}),
}


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(*given, model=None, seed=1, path="last", **options):
    torch.manual_seed(seed)
    options = {**QUIET, "max_epochs": 3, **options}
    if options["logger"]:
        options["logger"] = pl.loggers.CSVLogger("logs")
    trainer = pl.Trainer(callbacks=list(given), **options)
    trainer.fit(Net(**model or {}), ckpt_path=path)
    return trainer


def outcome(trainer):
    module = trainer.lightning_module
    groups = [(g["lr"], [o.state[p] for p in g["params"]]) for o in trainer.optimizers for g in o.param_groups]
    windows = [each.running_mean.compute() for each in trainer.callbacks if isinstance(each, callbacks.SpikeDetection)]
    found = [each.optimal_lr.results for each in trainer.callbacks if type(each) is callbacks.LearningRateFinder]
    return [dict(module.state_dict()), groups, trainer.global_step, module.lr, module.batch_size, windows, found]


def run_until(source, step):
    """A copy of a run, as a kill after the save of that step would have left it."""
    copy = f"until-{step}"
    shutil.copytree(source, copy)
    for checkpoint in tk.checkpoints(copy):
        if checkpoint.step > step:
            shutil.rmtree(checkpoint.path)
    return copy


def descendants(kind):
    return {kind}.union(*map(descendants, kind.__subclasses__()))


@pytest.mark.parametrize("package", PACKAGES)
def test_the_table_has_every_callback_that_lightning_ships(package):
    lightning = import_module(package)
    for module in pkgutil.walk_packages(lightning.callbacks.__path__, f"{package}.callbacks."):
        import_module(module.name)
    for name in ("cli", "serve"):
        import_module(f"{package}.{name}")
    shipped = {kind.__name__ for kind in descendants(lightning.Callback) if kind.__module__.startswith(f"{package}.")}
    assert {name for name in shipped if not name.startswith("_")} == set(ADAPTERS)


def test_every_callback_in_the_table_is_tried():
    tried = {base.__name__ for make, _, _ in CASES.values() for each in make() for base in type(each).__mro__}
    # The first is in the test of LightningCLI. The second keeps no state, and would start a web server.
    assert set(ADAPTERS) - tried == {"SaveConfigCallback", "ServableModuleValidator"}


def test_a_users_callback_that_does_not_save_its_state_is_named(run):
    class Forgetful(pl.Callback):
        seen = 0

        def on_train_batch_end(self, *arguments):
            self.seen += 1

    class Careful(Forgetful):
        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    with pytest.warns(tk.InexactWarning, match=r"changed \S*Forgetful\.seen") as said:
        fits.fit(Forgetful(), Careful(), KeepCheckpoint(run), max_epochs=1)
    assert not any("Careful" in str(warning.message) for warning in said)


def test_a_callback_of_a_later_lightning_is_named(run, monkeypatch):
    monkeypatch.delitem(ADAPTERS, "Timer")
    with pytest.warns(tk.InexactWarning, match="Lightning's Timer"):
        fit(callbacks.Timer(), KeepCheckpoint(run), max_steps=1)


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact(run, case):
    make, model, options = CASES[case]
    whole = outcome(fit(*make(), KeepCheckpoint(run, every=3), model=model, **options))
    for step in sorted(steps_in(run))[-3:]:  # the last of them leaves nothing to train
        keeper = KeepCheckpoint(run_until(run, step))
        assert_same(outcome(fit(*make(), keeper, model=model, seed=2, **options)), whole)


@pytest.mark.parametrize("case", ["swa with norms", "lottery"])
def test_an_unbroken_run_is_as_without_the_callback(run, case):
    make, model, options = CASES[case]
    theirs = fit(*make(), model=model, path=None, **options)
    assert_same(outcome(fit(*make(), KeepCheckpoint(run, every=3), model=model, **options)), outcome(theirs))


@pytest.mark.parametrize("case", ["swa", "backbone", "masks"])
def test_a_resume_falls_back_to_before_the_callback_acted(run, case):
    make, model, _ = CASES[case]
    whole = outcome(fit(*make(), KeepCheckpoint(run, every=3), model=model))
    copy = run_until(run, 6)
    flip_bit(tk.find(copy).path / "model.safetensors")
    with pytest.warns(tk.TorchkeepWarning, match="Resuming from step 3"):
        assert_same(outcome(fit(*make(), KeepCheckpoint(copy), model=model, seed=2)), whole)


def test_a_run_that_stopped_early_goes_on_without_the_callback(run):
    assert fit(callbacks.EarlyStopping("worse", patience=1), KeepCheckpoint(run)).global_step == 8
    assert fit(KeepCheckpoint(run)).global_step == 12


def test_the_tuner_can_search_before_the_fit(run):
    trainer, module = pl.Trainer(callbacks=[KeepCheckpoint(run)], max_epochs=1, **QUIET), Net()
    Tuner(trainer).lr_find(module, num_training=3)
    trainer.fit(module, ckpt_path="last")
    assert steps_in(run) == [4]


@pytest.mark.parametrize(("case", "name"), [("backbone", "BackboneFinetuning"), ("batch size", "BatchSizeFinder")])
def test_what_a_ckpt_file_lacks_is_named(run, case, name):
    make, model, _ = CASES[case]
    fit(*make(), callbacks.ModelCheckpoint(run), model=model, max_epochs=2, path=None)
    with pytest.warns(tk.InexactWarning, match=name):
        fit(*make(), KeepCheckpoint(run), model=model)


def test_the_file_saved_on_an_exception_is_only_a_last_resort(run):
    def attempt(*more, every):
        return fit(KeepCheckpoint(run, every=every), callbacks.OnExceptionCheckpoint("theirs"), *more, path=None)

    with pytest.raises(Broken):
        attempt(at_batch(2, fail), every=100)
    with pytest.warns(tk.InexactWarning, match="OnExceptionCheckpoint"), pytest.raises(Broken):
        attempt(at_batch(8, fail), every=1)
    assert attempt(every=1).ckpt_path.startswith(str(run))


def test_weights_taken_from_an_averaged_run_are_the_average(run):
    trainer = fit(ema(), KeepCheckpoint(run, keep=[tk.Last(1), tk.Best("worse", mode="min", entries=["model"])]))
    average = dict(trainer.lightning_module.state_dict())
    assert_same(dict(load_from_checkpoint(Net, run).state_dict()), average)
    tk.convert(run, "converted.safetensors")
    export(run, "exported.ckpt")
    for source in (run, "converted.safetensors", "exported.ckpt"):
        tk.load_weights(module := Net(), source)
        assert_same(dict(module.state_dict()), average)
    tk.load_weights(module, run, part="model")
    assert not torch.equal(module.head.weight, average["head.weight"])
    thinned = load_from_checkpoint(Net, trainer.checkpoint_callback.best_model_path)
    first_epoch = fit(ema(), max_epochs=1, path=None).lightning_module
    assert_same(dict(thinned.state_dict()), dict(first_epoch.state_dict()))


@pytest.mark.parametrize("package", PACKAGES)
def test_last_starts_and_resumes(run, package):
    with pytest.raises(Broken):
        fits.fit(KeepCheckpoint(run), at_batch(7, fail, package), package=package, path="last", max_epochs=2)
    events, _ = fits.outcome(fits.fit(KeepCheckpoint(run), package=package, path="last", max_epochs=2))
    assert events[0] == ("start", 1)


def test_last_is_tested_and_is_still_lightnings_without_the_callback(run):
    trained = fit(KeepCheckpoint(run), callbacks.SpikeDetection(rtol=1e9), max_epochs=1).lightning_module
    tester = pl.Trainer(callbacks=[KeepCheckpoint(run), callbacks.SpikeDetection()], **QUIET)
    tester.test(module := Net(), DataLoader(SAMPLES, 16), ckpt_path="last", verbose=False)
    assert_same(contents(module.head), contents(trained.head))
    fit(callbacks.ModelCheckpoint("theirs", save_last=True), max_epochs=1)
    assert fit(callbacks.ModelCheckpoint("theirs", save_last=True), max_epochs=1).ckpt_path.endswith("last.ckpt")


def test_one_command_of_lightning_cli_starts_and_resumes(run, tmp_path, monkeypatch):
    (tmp_path / "run.yaml").write_text(f"""
seed_everything: 1
ckpt_path: last
trainer:
  max_epochs: 3
  accelerator: cpu
  logger: false
  enable_progress_bar: false
  callbacks:
    - class_path: torchkeep.lightning.KeepCheckpoint
      init_args:
        directory: {run}
        every: 3
        keep:
          - class_path: torchkeep.Last
            init_args: {{n: 2}}
          - class_path: torchkeep.Best
            init_args: {{metric: worse, mode: min}}
""")
    monkeypatch.setattr("os.environ", dict(os.environ))  # seed_everything sets variables
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config", "run.yaml"])
    for batch in (1, 8):  # the first time, before any checkpoint
        with pytest.raises(Broken):
            LightningCLI(Net, trainer_defaults={"callbacks": [at_batch(batch, fail)]})
    resumed = LightningCLI(Net).trainer
    assert resumed.ckpt_path.startswith(str(run))
    assert sorted(steps_in(run)) == [4, 9, 12]
    assert_same(outcome(resumed), outcome(fit(path=None)))


def test_the_advice_for_a_misfit_can_be_followed(run, monkeypatch):
    fit(KeepCheckpoint(run), max_epochs=1)
    with pytest.raises(tk.MismatchError, match="strict_loading = False") as caught:
        fit(KeepCheckpoint(run), model={"scheduled": True})
    assert "without=" not in str(caught.value)
    with pytest.raises(tk.MismatchError, match="strict_loading = False"):
        load_from_checkpoint(Net, run, width=5)
    monkeypatch.setattr(Net, "strict_loading", False)
    with pytest.warns(tk.InexactWarning):
        assert fit(KeepCheckpoint(run), model={"scheduled": True}).global_step == 12


def test_the_advice_for_a_run_with_no_good_checkpoint_names_ckpt_path(run):
    fit(KeepCheckpoint(run), max_epochs=1)
    flip_bit(tk.find(run).path / "model.safetensors")
    with pytest.raises(tk.DamagedError, match="pass another as ckpt_path"):
        fit(KeepCheckpoint(run))
