"""A resume in the middle of an epoch runs the code above the inner loop again, and may skip the code below it."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import torchkeep as tk
from tests.runs import collected_warnings, contents
from tests.sameness import assert_same


class Average:
    def __init__(self):
        self.total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def build():
    from torchmetrics import MeanMetric

    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "data": tk.resumable(DataLoader(torch.randn(8, 4), batch_size=2, shuffle=True)),
        "sums": {"loss": 0.0, "step": 0},
        "metric": MeanMetric(),
        "average": Average(),
        "counts": np.zeros(3),
        "validation": tk.resumable(DataLoader(range(4))),
        "history": [float("nan")],
        "by_split": {"train": {"loss": Average()}},
        "noise": torch.Generator(),
    }


def take_step(state, batch):
    loss = state["model"](batch + torch.rand(4, generator=state["noise"])).square().mean()
    (loss * (random.random() + np.random.rand())).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["sums"]["loss"] += loss.item()
    state["average"].total += loss.item()
    state["by_split"]["train"]["loss"].total += loss.item()
    state["metric"].update(loss.detach())


def outcome(state):
    kept = {name: entry for name, entry in state.items() if name not in ("data", "validation")}
    return contents(kept), state["metric"].compute()


def logged(batches):
    yield from batches


def train(run, at_top, stop=None, guarded=False, through=iter):
    state = build()
    loader = state["data"]
    with tk.Checkpointer(run, state) as ckpt:
        ckpt.resume()
        for epoch in range(loader.epoch, 3):
            if not guarded or loader.position == 0:
                at_top(state, epoch)
            for batch in through(loader):
                take_step(state, batch)
                state["sums"]["step"] += 1
                if state["sums"]["step"] == stop:
                    return ckpt.save(stop)
    return outcome(state)


AT_THE_TOP = {
    "sums.loss": lambda state, epoch: state["sums"].update(loss=0.0),
    "counts": lambda state, epoch: np.add(state["counts"], 1, out=state["counts"]),
    "history": lambda state, epoch: state["history"].append(0.0),
    "by_split.train.loss.total": lambda state, epoch: vars(state["by_split"]["train"]["loss"]).update(total=0.0),
    "metric.mean_value": lambda state, epoch: state["metric"].reset(),
    "average.total": lambda state, epoch: vars(state["average"]).update(total=0.0),
    "scheduler.last_epoch": lambda state, epoch: epoch and state["scheduler"].step(),
    "model.1.running_mean": lambda state, epoch: state["model"][1].running_mean.data.zero_(),
    "noise": lambda state, epoch: state["noise"].manual_seed(epoch),
    "torch's random generator": lambda state, epoch: list(state["validation"]),
    "Python's random generator": lambda state, epoch: random.seed(epoch),
    "NumPy's random generator": lambda state, epoch: np.random.rand(),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("changed", AT_THE_TOP)
def test_what_the_top_of_an_epoch_changes_again_is_named_and_the_advice_mends_it(tmp_path, changed):
    at_top = AT_THE_TOP[changed]
    train(tmp_path / "broken", at_top, stop=6)
    with collected_warnings() as messages:
        train(tmp_path / "broken", at_top)
    [message] = messages
    assert message.startswith(f"The script has changed {changed}")
    assert_same(train(tmp_path / "broken", at_top, guarded=True), train(tmp_path / "unbroken", at_top))


@pytest.mark.parametrize("through", [logged, lambda loader: tqdm(loader, disable=True)], ids=["generator", "tqdm"])
def test_it_is_noticed_through_a_generator_that_a_loop_reads(run, through):
    train(run, AT_THE_TOP["sums.loss"], stop=6, through=through)
    with pytest.warns(tk.InexactWarning, match=r"has changed sums\.loss"):
        train(run, AT_THE_TOP["sums.loss"], through=through)


def test_it_is_noticed_after_a_look_at_the_data(run):
    def at_top(state, epoch):
        if state["data"].position:
            next(iter(state["data"]))
        state["sums"] = {**state["sums"], "loss": 0.0}

    train(run, at_top, stop=6)
    with pytest.warns(tk.InexactWarning, match=r"has changed sums\.loss between"):
        train(run, at_top)


def test_no_state_dict_is_called_for_it(run, monkeypatch):
    """One may talk to other ranks, which need not be opening a pass."""
    train(run, AT_THE_TOP["average.total"], stop=6)
    calls, state_dict = [], Average.state_dict
    monkeypatch.setattr(Average, "state_dict", lambda self: calls.append(self) or state_dict(self))
    with pytest.warns(tk.InexactWarning, match=r"has changed average\.total"):
        train(run, lambda state, epoch: calls.clear() or AT_THE_TOP["average.total"](state, epoch), stop=7)
    assert len(calls) == 2, "by the save, for each of the two"


def test_what_is_done_on_purpose_or_changes_nothing_gets_no_warning(run):
    def at_top(state, epoch):
        state["model"].train()
        state["sums"]["step"] = int(state["sums"]["step"])
        state["optimizer"].param_groups[0]["lr"] = random.Random().random()
        state["scheduler"].gamma = random.Random().random()

    train(run, at_top, stop=6)
    with collected_warnings() as messages:
        train(run, at_top)
    assert messages == []


def count_steps(run, take, stop=None):
    def endless():
        while True:
            yield from state["data"]

    state = build()
    batches = endless()
    with tk.Checkpointer(run, state) as ckpt:
        for step in range(ckpt.resume().step + 1, 11):
            state["sums"]["step"] += 1
            shift = torch.rand(4)
            take_step(state, take(batches) + shift)
            if step == stop:
                return ckpt.save(step)
    return outcome(state)


def two_micro_batches(batches):
    return torch.cat([batch for _, batch in zip(range(2), batches, strict=False)])


@pytest.mark.parametrize("take", [next, two_micro_batches])
def test_a_step_that_begins_before_it_asks_for_its_batch_is_no_change(tmp_path, take):
    count_steps(tmp_path / "broken", take, stop=5)
    assert_same(count_steps(tmp_path / "broken", take), count_steps(tmp_path / "unbroken", take))


def train_with_ignite(run, stop=None, saves_at_epoch_end=False, at_top=lambda state, epoch: None):
    from ignite.engine import Engine, Events

    state = build()
    engine = Engine(lambda _, batch: take_step(state, batch))
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: at_top(state, engine.state.epoch))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: state["scheduler"].step())

    @engine.on(Events.EPOCH_COMPLETED if saves_at_epoch_end else Events.ITERATION_COMPLETED)
    def save():
        if engine.state.iteration == stop:
            ckpt.save(stop)
            engine.terminate()

    with tk.Checkpointer(run, state) as ckpt:
        engine.load_state_dict({"iteration": ckpt.resume().step, "epoch_length": 4, "max_epochs": 3})
        engine.run(state["data"])
    return contents(state["model"])


@pytest.mark.parametrize(
    ("stop", "saves_at_epoch_end", "is_exact"), [(6, False, True), (8, True, True), (8, False, False)]
)
def test_ignite_is_exact_unless_it_would_skip_the_end_of_an_epoch(tmp_path, stop, saves_at_epoch_end, is_exact):
    train_with_ignite(tmp_path / "broken", stop, saves_at_epoch_end)
    with collected_warnings() as messages:
        resumed = train_with_ignite(tmp_path / "broken")
    unbroken = train_with_ignite(tmp_path / "unbroken")
    assert all(itertools.starmap(torch.equal, zip(resumed.values(), unbroken.values(), strict=True))) == is_exact
    assert ["before Ignite's handlers" in message for message in messages] == [True] * (not is_exact)


def test_ignites_handlers_at_the_start_of_an_epoch_are_its_top(run):
    train_with_ignite(run, stop=6, at_top=AT_THE_TOP["sums.loss"])
    with pytest.warns(tk.InexactWarning, match=r"has changed sums\.loss"):
        train_with_ignite(run, at_top=AT_THE_TOP["sums.loss"])
