"""A Lightning run that is broken off and resumed does just what an unbroken one does."""

import shutil
import signal
import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader

from tests.distributed.test_replicas import on_rank_0
from tests.lightning import fits
from tests.lightning.fits import BATCHES, PACKAGES, Broken, Stream, at_batch, fail, fit, kill, outcome, shuffled
from tests.processes import Died, in_new_process
from tests.ranks import on_ranks
from tests.runs import steps_in
from tests.sameness import assert_same
from torchkeep import InexactWarning, UsageError
from torchkeep.lightning import KeepCheckpoint

pytestmark = fits.WITHOUT_ADVICE

STRATEGIES = {"ddp": DDPStrategy, "fsdp2": partial(ModelParallelStrategy, 2, 1)}
STAYING = {"num_workers": 1, "persistent_workers": True}
PERSISTENT = partial(shuffled, **STAYING)
VARIANTS = {
    "plain": {},
    "pytorch_lightning": {"package": PACKAGES[1]},
    "accumulation": {"accumulate_grad_batches": 2},
    "uneven accumulation": {"accumulate_grad_batches": 4},
    "validation within an epoch": {"val_check_interval": 2},
    "validation across epochs": {"val_check_interval": 4, "check_val_every_n_epoch": None},
    "validation while accumulating": {"val_check_interval": 3, "accumulate_grad_batches": 2},
    "validation every other epoch": {"check_val_every_n_epoch": 2},
    "max_steps": {"max_steps": 16, "max_epochs": None},
    "limited batches": {"limit_train_batches": 5},
    "reloaded loaders": {"reload_dataloaders_every_n_epochs": 1},
    "persistent workers": {"data": PERSISTENT, "validation": partial(DataLoader, torch.eye(4), **STAYING)},
    "random validation in persistent workers": {"validation": PERSISTENT},
    "no length": {"data": lambda: DataLoader(Stream(), batch_size=2)},
    "several loaders": {"data": lambda: {"long": shuffled(), "short": shuffled(sampler=range(8), shuffle=False)}},
    "plateau": {"model": {"plateau": True}},
    "manual optimisation": {"model": {"manual": True}},
    "progress bar": {"enable_progress_bar": True},
}
# The loaders draw their seeds at other moments than without the callback, so the run is another, equally random one.
RESEEDED = ("reloaded loaders", "several loaders")
LOST = pytest.mark.xfail(strict=True, reason="the generators of validation workers are not saved")


def assert_ends_as(resumed, unbroken):
    (events, state), (all_events, expected) = resumed, unbroken
    assert 0 < len(events) < len(all_events) - BATCHES
    assert events == all_events[-len(events) :]
    assert_same(state, expected)


def fit_with_workers(strategy, directory=None, every=None, killed_at=None):
    warnings.filterwarnings("ignore", r".*model\.events", InexactWarning)  # the test's own record of each process
    callbacks = [KeepCheckpoint(directory, every=every)] if directory else []
    callbacks += [at_batch(killed_at, kill)] if killed_at else []
    options = {"strategy": STRATEGIES[strategy](), "devices": 2} if strategy else {}
    data = partial(shuffled, num_workers=2, batch_size=1 if strategy else 2)
    return outcome(fit(*callbacks, data=data, **options))


def on_each(strategy, *args):
    if strategy:
        return on_ranks(2, fit_with_workers, strategy, *args, may_die=(0, 1), limit=40)
    try:
        return [in_new_process(fit_with_workers, strategy, *args)]
    except Died as died:
        return [died]


def kill_and_resume(strategy, directory):
    unbroken = on_each(strategy)
    for every, saved in ((4, 8), (None, 6)):
        run = directory / str(saved)
        assert {died.exitcode for died in on_each(strategy, run, every, 9)} == {-signal.SIGKILL}
        assert max(steps_in(run)) == saved
        for resumed, expected in zip(on_each(strategy, run, every), unbroken, strict=True):
            assert next(event for event in resumed[0] if event[0] == "train")[3] == saved
            assert_ends_as(resumed, expected)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
def test_a_run_killed_within_an_epoch_or_after_one_ends_bit_identical(tmp_path, strategy):
    fits.with_quick_children(kill_and_resume, strategy, tmp_path)


def lose_disks(root, strategy):
    """Each rank plays a machine. The run fails twice, and loses first rank 0's disk and then both."""
    warnings.filterwarnings("ignore", r".*model\.events", InexactWarning)
    rank = torch.distributed.get_rank()

    def attempt(*callbacks, **options):
        return fit(
            *callbacks, strategy=STRATEGIES[strategy](), devices=2, data=partial(shuffled, batch_size=1), **options
        )

    def keeper():
        options = {"replicas": 1, "mirror": root / "mirror", "mirror_every": 100}
        return KeepCheckpoint(root / f"disk{rank}", every=4, **options)

    def lose(*ranks):
        torch.distributed.barrier()
        if rank in ranks:
            shutil.rmtree(root / f"disk{rank}")
        torch.distributed.barrier()

    unbroken = outcome(attempt(path="last"))
    with pytest.raises(Broken):
        attempt(keeper(), at_batch(9, fail), path="last")
    lose(0)
    on_rank_0(shutil.move, root / "mirror", root / "mirror-at-step-8")
    with pytest.raises(UsageError, match="already holds checkpoints"):
        attempt(keeper(), path=False)
    lose(0)
    trainer = attempt(keeper(), path="last")
    assert_ends_as(outcome(trainer), unbroken)

    trained, fresh = trainer.lightning_module, fits.Model()
    path = trainer.checkpoint_callback.last_model_path
    trainer.validate(fresh, shuffled(shuffle=False), ckpt_path=path, verbose=False)
    assert_same(fits.whole([*fresh.parameters()]), fits.whole([*trained.parameters()]))

    lose(0, 1)
    on_rank_0(shutil.rmtree, root / "mirror")
    on_rank_0(shutil.move, root / "mirror-at-step-8", root / "mirror")
    assert_ends_as(outcome(attempt(keeper(), path="last")), unbroken)


def lose_disks_on_two_ranks(root):
    for strategy in STRATEGIES:
        on_ranks(2, lose_disks, root / strategy, strategy)


@pytest.mark.slow
def test_a_run_with_replicas_ends_bit_identical_after_losing_disks(tmp_path):
    fits.with_quick_children(lose_disks_on_two_ranks, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [pytest.param(v, marks=LOST) if v.startswith("random") else v for v in VARIANTS])
def test_a_run_that_fails_again_and_again_ends_bit_identical(run, tmp_path, variant):
    options = VARIANTS[variant]
    callbacks = [KeepCheckpoint(tmp_path / "unbroken")] if variant in RESEEDED else []
    unbroken = outcome(fit(*callbacks, **options))
    for batch in (4, 6, 7, 10):
        with pytest.raises(Broken):
            fit(KeepCheckpoint(run, every=1), at_batch(batch, fail, options.get("package", PACKAGES[0])), **options)
    assert_ends_as(outcome(fit(KeepCheckpoint(run, every=1), **options)), unbroken)


def test_a_hook_that_overwrites_restored_weights_is_named(run):
    def start_afresh(trainer, module):
        module.net.fc.bias.data.zero_()

    fit(KeepCheckpoint(run), LambdaCallback(on_train_start=start_afresh), max_epochs=1)
    with pytest.warns(InexactWarning, match=r"on_train_start hook has changed net\.fc\.bias after"):
        fit(KeepCheckpoint(run), LambdaCallback(on_train_start=start_afresh), max_epochs=2)


def test_saving_changes_nothing_in_a_run(run):
    assert_same(outcome(fit(KeepCheckpoint(run, every=1))), outcome(fit()))


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 8}, {"max_steps": 12}], ids=str)
def test_a_finished_run_can_be_made_longer(run, limit):
    fit(KeepCheckpoint(run), **limit)
    assert_ends_as(outcome(fit(KeepCheckpoint(run))), outcome(fit()))


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 8}], ids=str)
def test_a_finished_run_trains_no_more(run, limit):
    _, expected = outcome(fit(KeepCheckpoint(run), **limit))
    events, state = outcome(fit(KeepCheckpoint(run), **limit))
    assert events == []
    assert_same(state[:2], expected[:2])
