"""Datasets, samplers and training loops for the tests of `resumable`."""

import random
import warnings
from contextlib import nullcontext

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import torchkeep as tk

EPOCHS = 3


def noise():
    return torch.rand(1).item() + np.random.rand() + random.random()


class Augmented(Dataset):
    """Sample `i` is `i` and a number drawn from all three global generators."""

    def __init__(self, size=10):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, noise()])


class Stream(IterableDataset):
    """The workers' shares are uneven, and the last batch of each is short."""

    def share(self):
        info = get_worker_info()
        return range(9) if info is None else range(100 * info.id, 100 * info.id + 3 + 4 * info.id)

    def __iter__(self):
        order = list(self.share())
        random.shuffle(order)
        return (torch.tensor([index, noise()]) for index in order)


class StreamWithState(Stream):
    done = 0

    def __iter__(self):
        for index in self.share()[self.done :]:
            self.done += 1
            yield torch.tensor([index, noise()])
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def shuffled(size=10, **options):
    return DataLoader(Augmented(size), **{"batch_size": 3, "shuffle": True} | options)


def sampled(sampler, **options):
    return DataLoader(Augmented(), batch_size=3, sampler=sampler(), **options)


def over(dataset, **options):
    return DataLoader(dataset(), **{"batch_size": 2} | options)


class Stopped(Exception):
    pass


class Training:
    """A model with dropout, and a log of everything that happened to it. Each event is a chance to save."""

    def __init__(self, loader):
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.log = {"events": []}
        self.state = {"model": self.model, "optimizer": self.optimizer, "log": self.log, "data": loader}
        self.after_event = lambda count: None

    def step(self, batch, label=None):
        self.model(batch).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.note([batch.reshape(-1, 2).tolist(), label, noise()])

    def note(self, event):
        self.log["events"].append(event)
        self.after_event(len(self.log["events"]))

    @property
    def events(self):
        return len(self.log["events"])

    def result(self):
        return {**self.log, "weights": [p.tolist() for p in self.model.parameters()], "next": noise()}


def epoch_loop(loader, training):
    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        for batch in loader:
            training.step(batch)
        training.note(f"end of epoch {epoch}, {noise()}")


def run(make, loop=epoch_loop, directory=None, *, source=None, saves=None, stop=None, warns=None, seed=0):
    """Train to the end, or until `stop` events have happened. Without `directory`, the loader stays unwrapped.

    It saves at the events in `saves` (by default `stop`, or all), unless it is trying out the checkpoint `source`.
    """
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    loader = make() if directory is None else tk.resumable(make())
    training = Training(loader)
    if directory is None:
        loop(loader, training)
        return training.result()

    def save(count):
        if count in (saves or [stop or count]):
            checkpointer.save(count)
        if count == stop:
            raise Stopped

    recording = nullcontext([]) if warns is None else warnings.catch_warnings(record=True)
    with tk.Checkpointer(directory, training.state) as checkpointer, recording as caught:
        if warns is not None:
            warnings.filterwarnings("always", f"(?s).*{warns}", tk.TorchkeepWarning)
        checkpointer.resume(source)
        if source is None:
            training.after_event = save
        try:
            loop(loader, training)
        except Stopped:
            return None
        finally:
            training.after_event = None  # A cycle would leave the workers to the garbage collector, which is slow.
    said = [str(each.message) for each in caught if issubclass(each.category, tk.TorchkeepWarning)]
    return training.result() | ({"warnings": said} if said else {})


def in_this_process(function, *args, **kwargs):
    return function(*args, **kwargs)


def assert_exact(directory, make, loop=epoch_loop, *, at, plain_loop=None, warns=None, call=in_this_process):
    """Resuming at each event in `at` gives the unbroken run's result, and so does the unwrapped loader.

    Each run builds its own objects and starts from other seeds, so few tests need `call=in_new_process`.
    """
    unbroken = call(run, make, loop, directory, saves=at)
    assert call(run, make, plain_loop or loop) == unbroken
    warned = False
    for event in sorted(at, reverse=True):  # Each rewind abandons the later ones.
        resumed = call(run, make, loop, directory, source=event, warns=warns, seed=event)
        warned |= bool(resumed.pop("warnings", None))
        assert resumed == unbroken, f"resumed at event {event}"
    assert warned == (warns is not None)
    return unbroken


def indices(result):
    """The samples of each batch that was trained on."""
    return [[int(index) for index, _ in event[0]] for event in result["events"] if not isinstance(event, str)]
