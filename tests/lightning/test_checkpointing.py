import os
import signal
from importlib import import_module

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment

import torchkeep as tk
from tests.lightning import fits
from tests.lightning.fits import MODELS, PACKAGES, QUIET, Broken, Model, at_batch, fail, fit, outcome, shuffled
from tests.runs import contents, flip_bit, steps_in
from tests.sameness import assert_same
from torchkeep.lightning import KeepCheckpoint, export, load_from_checkpoint

pytestmark = fits.WITHOUT_ADVICE

SECOND_IS_BEST = {"scores": [3.0, 1.0, 2.0]}
BEST = tk.Best("val_loss", mode="min")


def weights(trainer):
    return contents(trainer.lightning_module)


def sending(number):
    return lambda trainer: os.kill(os.getpid(), number)


def test_each_epoch_is_saved_by_default(run):
    keeper = KeepCheckpoint(run)
    assert (keeper.resume_path(), keeper.best_model_path) == (None, "")
    fit(keeper)
    assert sorted(steps_in(run)) == [6, 12, 18]
    assert keeper.resume_path() == keeper.best_model_path == keeper.last_model_path == str(tk.find(run).path)


@pytest.mark.parametrize(("options", "steps"), [({"every": 4}, [4, 8, 12, 16, 18]), ({"every_n_epochs": 2}, [12, 18])])
def test_saves_come_when_asked_and_at_the_end(run, options, steps):
    fit(KeepCheckpoint(run, **options))
    assert sorted(steps_in(run)) == steps


@pytest.mark.parametrize("package", PACKAGES)
def test_the_best_is_kept_and_tested(run, package):
    keeper = KeepCheckpoint(run, keep=[tk.Last(1), BEST], every=5)
    trainer = fit(keeper, model=SECOND_IS_BEST, package=package)
    assert sorted(steps_in(run)) == [12, 18]
    assert keeper.best_model_score == 1
    expected = weights(fit(max_epochs=2))
    assert_same(contents(load_from_checkpoint(MODELS[package], keeper.best_model_path)), expected)
    trainer.test(dataloaders=shuffled(), ckpt_path="best", verbose=False)
    assert_same(weights(trainer), expected)


def test_rules_from_a_generator_are_followed(run):
    fit(KeepCheckpoint(run, keep=(rule for rule in [tk.Last(1), BEST])), model=SECOND_IS_BEST)
    assert sorted(steps_in(run)) == [12, 18]


def test_a_new_trainer_tests_the_best(run):
    fit(KeepCheckpoint(run, keep=[tk.Last(1), BEST]), model=SECOND_IS_BEST)
    trainer = pl.Trainer(callbacks=[KeepCheckpoint(run, keep=[tk.Last(1), BEST])], **QUIET)
    trainer.test(Model(), shuffled(), ckpt_path="best", verbose=False)
    assert_same(weights(trainer), weights(fit(max_epochs=2)))


def test_a_checkpoint_of_weights_alone_builds_its_module(run):
    keeper = KeepCheckpoint(run, keep=[tk.Last(1), tk.Best("val_loss", mode="min", entries=["model"])])
    trainer = fit(keeper, model={"outputs": 3, **SECOND_IS_BEST})
    expected = weights(fit(max_epochs=2, model={"outputs": 3}))
    module = load_from_checkpoint(Model, keeper.best_model_path, plateau=True)
    assert (module.hparams.outputs, module.hparams.plateau) == (3, True)
    assert_same(contents(module), expected)
    trainer.test(dataloaders=shuffled(), ckpt_path="best", verbose=False)
    assert_same(weights(trainer), expected)


@pytest.mark.parametrize("part", ["model", "optimizer", "trainer", "manifest"])
def test_a_resume_falls_back_past_damage(run, part):
    with pytest.raises(Broken):
        fit(KeepCheckpoint(run, every=4), at_batch(9, fail))
    flip_bit(max((p for p in tk.find(run).path.rglob(f"{part}*") if p.is_file()), key=lambda p: p.stat().st_size))
    with pytest.warns(tk.TorchkeepWarning):
        events, state = outcome(fit(KeepCheckpoint(run, every=4)))
    assert events[0][:4] == ("train", 0, 4, 4)
    assert_same(state, outcome(fit())[1])


def test_a_lost_directory_resumes_from_the_mirror(run, tmp_path):
    fit(KeepCheckpoint(run, mirror=tmp_path / "mirror"), max_epochs=2)
    events, state = outcome(fit(KeepCheckpoint(tmp_path / "new", mirror=tmp_path / "mirror")))
    assert events[0] == ("start", 2)
    assert_same(state, outcome(fit())[1])


def test_a_run_is_not_started_over_by_mistake(run):
    fit(KeepCheckpoint(run), max_epochs=1)
    with pytest.raises(tk.UsageError, match="resume_path"):
        pl.Trainer(callbacks=[KeepCheckpoint(run)], max_epochs=1, **QUIET).fit(Model(), shuffled(), shuffled())


def test_save_checkpoint_writes_an_ordinary_file_during_a_fit_and_after(run, tmp_path):
    trainer = fit(KeepCheckpoint(run), at_batch(8, lambda trainer: trainer.save_checkpoint(tmp_path / "during.ckpt")))
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert_same(contents(Model.load_from_checkpoint(tmp_path / "after.ckpt")), weights(trainer))
    assert_same(contents(Model.load_from_checkpoint(tmp_path / "during.ckpt")), weights(fit(max_steps=8)))


@pytest.mark.parametrize("package", PACKAGES)
def test_lightning_alone_loads_and_resumes_an_export(run, tmp_path, package):
    ours, own = tmp_path / "exported.ckpt", tmp_path / "own.ckpt"
    options = {"model": {"outputs": 3}, "package": package}
    trainer = fit(KeepCheckpoint(run), max_epochs=2, **options)
    export(run, ours)
    trainer.save_checkpoint(own)
    assert torch.load(ours, weights_only=True)["global_step"] == 12
    assert_same(contents(MODELS[package].load_from_checkpoint(ours)), weights(trainer))
    assert_same(outcome(fit(path=ours, **options)), outcome(fit(path=own, **options)))


@pytest.mark.parametrize("package", PACKAGES)
def test_a_run_begun_under_model_checkpoint_continues(run, package):
    theirs = import_module(package).callbacks.ModelCheckpoint(run, save_top_k=-1)
    fit(theirs, max_epochs=2, package=package)
    expected = outcome(fit(path=theirs.best_model_path, package=package, max_epochs=4))
    assert KeepCheckpoint(run).resume_path() == theirs.best_model_path
    fit(KeepCheckpoint(run), package=package)
    assert steps_in(run) == [18]
    assert_same(outcome(fit(KeepCheckpoint(run), package=package, max_epochs=4))[1], expected[1])


@pytest.mark.parametrize("batch", [8, 11])
def test_sigterm_saves_and_stops(run, batch):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(tk.Preempted):
        fit(KeepCheckpoint(run), at_batch(batch, sending(signal.SIGTERM)))
    assert signal.getsignal(signal.SIGTERM) == handler
    assert max(steps_in(run)) == batch + 1
    assert_same(outcome(fit(KeepCheckpoint(run)))[1], outcome(fit())[1])


def test_slurm_is_asked_to_requeue_once_the_save_is_there(run, tmp_path, monkeypatch):
    script = tmp_path / "scontrol"
    script.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/asked"\ncp -R "{run}" "{tmp_path}/then"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"JOB_ID": "41", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    fit(KeepCheckpoint(run), at_batch(8, sending(signal.SIGUSR1)), plugins=[SLURMEnvironment()])
    assert (tmp_path / "asked").read_text() == "requeue 41\n"
    assert max(steps_in(tmp_path / "then")) == 9
    assert_same(outcome(fit(KeepCheckpoint(tmp_path / "then"), plugins=[SLURMEnvironment()]))[1], outcome(fit())[1])


def test_early_stopping_keeps_its_patience_over_a_resume(run):
    def stopping(*callbacks):
        stopper = pl.callbacks.EarlyStopping("val_loss", patience=2)
        return fit(stopper, *callbacks, model={"scores": [1.0, 2.0, 3.0, 4.0, 5.0]}, max_epochs=5)

    with pytest.raises(Broken):
        stopping(KeepCheckpoint(run), at_batch(13, fail))
    assert stopping(KeepCheckpoint(run)).global_step == 18


def test_a_strategy_of_unknown_kind_is_refused_before_training(run):
    class Unknown(pl.strategies.ParallelStrategy):
        root_device = torch.device("cpu")
        model_to_device = barrier = lambda self, *args: None
        reduce = broadcast = lambda self, value, *args, **kwargs: value

    with pytest.raises(tk.UnsupportedError, match=r"Unknown.*ModelParallelStrategy"):
        fit(KeepCheckpoint(run), at_batch(0, fail), strategy=Unknown())


def test_two_in_one_trainer_are_refused(run, tmp_path):
    with pytest.raises(tk.UsageError, match="one KeepCheckpoint"):
        fit(KeepCheckpoint(run), KeepCheckpoint(tmp_path / "other"))


def test_an_option_of_model_checkpoint_is_refused(run):
    with pytest.raises(tk.UsageError, match="save_top_k"):
        KeepCheckpoint(run, save_top_k=3)
