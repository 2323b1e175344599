"""A small Lightning run in which everything is random, and ways to break it off."""

import multiprocessing
import os
import random
import signal
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import MeanMetric

from tests import processes
from tests.runs import contents, network
from torchkeep.lightning import KeepCheckpoint

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
BATCHES = 6
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
# Ours are attributed to Lightning's frames too, so the second filter takes them back out of the first.
WITHOUT_ADVICE = pytest.mark.filterwarnings(
    "ignore::UserWarning:(lightning|pytorch_lightning)",
    "error::torchkeep.TorchkeepWarning",
    r"ignore:Training has changed model\.events \(of Model\), which",  # the tests' own record of a fit
    "ignore:The iterable dataset Stream has no `state_dict`",  # so it is replayed, which is slow but exact
)


class Broken(Exception):
    pass


class Noisy(Dataset):
    def __len__(self):
        return 2 * BATCHES

    def __getitem__(self, index):
        return torch.rand(4) + index / 10 + random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.full((4,), index / 10) for index in range(2 * BATCHES))


def shuffled(**options):
    return DataLoader(Noisy(), **{"batch_size": 2, "shuffle": True, **options})


class Learner:
    def __init__(self, outputs=4, plateau=False, manual=False, scores=None):
        super().__init__()
        self.save_hyperparameters({"outputs": outputs, "plateau": plateau, "manual": manual, "scores": scores})
        self.net = network(outputs)
        self.automatic_optimization = not manual
        self.events, self.mean = [], MeanMetric()

    def configure_model(self):
        if (mesh := self.device_mesh) is not None:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.net, mesh=mesh["data_parallel"])

    def loss(self, batch):
        batch = sum(batch.values()) if isinstance(batch, dict) else batch
        return (self.net(batch) - np.random.rand()).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.events.append(("train", self.current_epoch, index, self.global_step, loss.item()))
        self.mean(loss.detach())
        self.log_dict({"loss": loss, "mean": self.mean}, on_step=False, on_epoch=True, batch_size=2)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()

    def validation_step(self, batch, index):
        loss, scores = self.loss(batch), self.hparams.scores
        self.events.append(("validate", self.current_epoch, index, self.global_step, loss.item()))
        self.log("val_loss", scores[self.current_epoch] if scores else loss, batch_size=2, sync_dist=True)

    def test_step(self, batch, index):
        self.events.append(("test", index))

    def on_train_epoch_start(self):
        self.events.append(("start", self.current_epoch))

    def on_train_epoch_end(self):
        averages = [self.trainer.callback_metrics[name].item() for name in ("loss", "mean")]
        self.events.append(("end", self.current_epoch, *averages))

    def configure_optimizers(self):
        schedulers = torch.optim.lr_scheduler
        if self.hparams.manual:
            both = [torch.optim.Adam(part.parameters(), lr=0.01) for part in (self.net.body, self.net.fc)]
            return both, [schedulers.ExponentialLR(both[1], 0.9)]
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        if self.hparams.plateau:
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]
        each_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"}
        return [optimizer], [each_step, schedulers.StepLR(optimizer, 1, 0.5)]


MODELS = {name: type("Model", (Learner, import_module(name).LightningModule), {}) for name in PACKAGES}
Model = MODELS[PACKAGES[0]]


def at_batch(number, action, package=PACKAGES[0]):
    """A callback that calls `action(trainer)` before the batch of that number, counted over all epochs."""

    class AtBatch(import_module(package).Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.current_epoch * BATCHES + index == number:
                action(trainer)

    return AtBatch()


def fail(trainer):
    raise Broken


def kill(trainer):
    assert trainer.checkpoint_callback.last_model_path  # it waits for the write
    trainer.strategy.barrier()
    for worker in multiprocessing.active_children():
        worker.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def fit(*callbacks, package=PACKAGES[0], model=None, data=shuffled, validation=shuffled, path=None, **options):
    """Start or resume. A resumed run gets other seeds, so that nothing can match by luck."""
    lightning = import_module(package)
    keeper = next((callback for callback in callbacks if isinstance(callback, KeepCheckpoint)), None)
    if path is None and keeper:
        path = keeper.resume_path()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(2 if path else 1)
    saves = any(isinstance(callback, lightning.callbacks.Checkpoint) for callback in callbacks)
    options = {**QUIET, "max_epochs": 3, "limit_val_batches": 2, "enable_checkpointing": saves, **options}
    trainer = lightning.Trainer(callbacks=list(callbacks), **options)
    trainer.fit(MODELS[package](**model or {}), data(), validation(shuffle=False), ckpt_path=path or None)
    return trainer


def outcome(trainer):
    """What happened in a fit, and all that it ended with."""
    module = trainer.lightning_module
    optimizers = [
        [group["lr"], [o.state[p] for p in group["params"]]] for o in trainer.optimizers for group in o.param_groups
    ]
    state = whole([[*module.parameters()], optimizers])
    return module.events, [state, trainer.global_step, trainer.current_epoch, torch.get_rng_state()]


def whole(value):
    if isinstance(value, dict):
        return {key: whole(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [*map(whole, value)]
    return contents(value.full_tensor() if hasattr(value, "full_tensor") else value)


def with_quick_children(function, *args):
    """Call it in a new process whose own children are forks of it, and so need not import Lightning again."""
    return processes.in_new_process(_forking, function, args)


def _forking(function, args):
    with mock.patch.object(processes, "_CONTEXT", multiprocessing.get_context("fork")):
        return function(*args)
