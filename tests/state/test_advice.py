"""The advice in a refusal or a warning fits what the script has done, and can be followed there."""

import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import torchkeep as tk
from tests.runs import collected_warnings, save_once
from tests.state.trials import assert_exact_and_silent, trainer, trial


class Plain:
    def __init__(self):
        self.count = 0


class OnlySaves:
    def state_dict(self):
        return {}


class AroundALoader:
    def __init__(self):
        self.loader = DataLoader(range(4))

    def __iter__(self):
        return iter(self.loader)


REFUSED = {
    "a wrapper of a loader": (AroundALoader(), "Wrap it with torchkeep.resumable()", tk.resumable),
    "a loader": (DataLoader(range(4)), "Wrap it with torchkeep.resumable()", tk.resumable),
    "a loader in a dict": (
        {"train": DataLoader(range(4))},
        "Wrap it with torchkeep.resumable()",
        lambda loaders: {"train": tk.resumable(loaders["train"])},
    ),
    "a tuple of modules": ((nn.Linear(2, 2), nn.Linear(2, 2)), "Make it a list", list),
    "a plain object": (Plain(), "Put torchkeep.attributes(obj) in its place", tk.attributes),
    "a number": (3, "Keep a plain value in a dict", lambda number: {"entry": number}),
    "an iterator": (iter(range(4)), "Leave it out", lambda _: None),
    "a function": (print, "Leave it out", lambda _: None),
    "half a protocol": (
        OnlySaves(),
        "give it a load_state_dict too",
        lambda _: type("Both", (OnlySaves,), {"load_state_dict": lambda self, state: None})(),
    ),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_refused_entry_gets_the_advice_for_its_kind(run, kind):
    value, advice, follow = REFUSED[kind]
    with pytest.raises(tk.UnsupportedError, match=re.escape(advice)):
        save_once(run, {"model": nn.Linear(2, 2), "entry": value})
    save_once(run, {"model": nn.Linear(2, 2), "entry": follow(value)})


class Numbers(IterableDataset):
    """Its state is worked out from what its loader has counted, so only that loader can ask for it."""

    first = 0

    def __iter__(self):
        first, self.first = self.first, 0
        return iter(range(first, 8))

    def state_dict(self, given):
        return {"first": given}

    def load_state_dict(self, state):
        self.first = state["first"]


class CountingLoader(DataLoader):
    given = 0

    def __iter__(self):
        self.given = self.dataset.first
        for batch in super().__iter__():
            self.given += 1
            yield batch

    def state_dict(self):
        return self.dataset.state_dict(self.given)

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state)


def reading(make_loader):
    loader, batches = make_loader(), []

    def step(index):
        if not batches:
            batches.append(iter(loader))
        return next(batches[0]) + torch.rand(1)

    return {"data": loader}, step


def test_a_loader_with_a_state_dict_of_its_own_gets_one_warning(tmp_path):
    outcome = trial(tmp_path, lambda: reading(lambda: CountingLoader(Numbers())))
    assert not outcome.is_exact
    (warning,) = outcome.warnings
    assert warning.startswith("data (CountingLoader) is a loader")
    assert "Wrap it with torchkeep.resumable()" in warning


@pytest.mark.parametrize("loader_class", [DataLoader, CountingLoader])
def test_a_stream_whose_state_dict_needs_arguments_is_replayed(tmp_path, loader_class):
    outcome = trial(tmp_path, lambda: reading(lambda: tk.resumable(loader_class(Numbers()))), stop=6, end=8)
    assert outcome.is_exact
    assert outcome.warnings == []
    (notice,) = outcome.later_warnings
    assert "batches are replayed" in notice


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning.pytorch")


def test_lightnings_hooks_save_nothing_in_a_loop_of_ones_own(tmp_path, lightning):
    class Counting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.calls = nn.Linear(4, 2), 0

        def forward(self, inputs):
            self.calls += 1
            return self.layer(inputs) * self.calls

        def on_save_checkpoint(self, checkpoint):
            checkpoint["calls"] = self.calls

        def on_load_checkpoint(self, checkpoint):
            self.calls = checkpoint["calls"]

    outcome = trial(tmp_path / "as it is", lambda: trainer(Counting()))
    assert not outcome.is_exact
    (warning,) = outcome.warnings
    assert warning.endswith('Add this to the state: "model.calls": torchkeep.attributes(model, "calls")')

    def mended():
        model = Counting()
        return trainer(model, calls=tk.attributes(model, "calls"))

    assert_exact_and_silent(tmp_path / "mended", mended)


def test_a_user_of_lightning_is_not_told_to_add_an_entry(run, lightning):
    from tests.lightning.fits import QUIET
    from torchkeep.lightning import KeepCheckpoint

    class Slowing(torch.optim.SGD):
        steps = 0

        def step(self, closure=None):
            self.steps += 1
            self.param_groups[0]["lr"] = 0.1 / self.steps
            return super().step(closure)

    class Learner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 2)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return Slowing(self.parameters(), lr=0.1)

    with collected_warnings() as warnings:
        fitter = lightning.Trainer(callbacks=[KeepCheckpoint(run)], max_epochs=1, **QUIET)
        fitter.fit(Learner(), DataLoader(torch.randn(4, 4), batch_size=2))
    (warning,) = warnings
    assert "optimizer.steps" in warning
    assert warning.endswith("Give Slowing, or a subclass of it, state_dict and load_state_dict methods that carry it.")


def accumulate(run, clears, stop=None, set_to_none=True):
    torch.manual_seed(0)
    model, loader = nn.Linear(4, 1), tk.resumable(DataLoader(torch.randn(4, 4)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tk.Checkpointer(run, {"model": model, "optimizer": optimizer, "data": loader}) as ckpt:
        step = ckpt.resume().step
        for _ in range(loader.epoch, 2):
            if clears == "always" or loader.position == 0:
                optimizer.zero_grad(set_to_none)
            for batch in loader:
                model(batch).square().sum().backward()
                step += 1
                if step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none)
                if step == stop:
                    return ckpt.save(step)
    return model.weight


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    ("clears", "stop", "is_exact"), [("always", 5, False), ("always", 6, True), ("first", 5, True)]
)
def test_restored_gradients_that_the_top_of_an_epoch_clears_are_noticed(tmp_path, clears, stop, is_exact, set_to_none):
    accumulate(tmp_path / "broken", clears, stop, set_to_none)
    with collected_warnings() as warnings:
        resumed = accumulate(tmp_path / "broken", clears, None, set_to_none)
    assert torch.equal(resumed, accumulate(tmp_path / "unbroken", clears, None, set_to_none)) == is_exact
    assert ["under `if loader.position == 0`" in warning for warning in warnings] == [True] * (not is_exact)
