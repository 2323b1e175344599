"""Parts of real data pipelines, and a comparison that resumes in this process, to be quick."""

import random
import warnings
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import torchkeep as tk
from tests.loader.loaders import EPOCHS, noise


class Buckets(Sampler):
    """Shuffles its own lists in place, so each epoch depends on all before it."""

    def __init__(self, size):
        self.buckets = {"short": list(range(0, size, 2)), "long": list(range(1, size, 2))}

    def __iter__(self):
        for bucket in self.buckets.values():
            random.shuffle(bucket)
            yield from bucket


class Continuing(Sampler):
    """Keeps its position and the count of its passes in attributes, and has no length until it is iterated."""

    def __init__(self, size):
        self.total, self.at, self.turn = size, 0, 0

    def __iter__(self):
        self.size = 7
        for _ in range(self.size):
            if self.at == self.total:
                self.at, self.turn = 0, self.turn + 1
            self.at += 1
            yield random.Random(self.turn).sample(range(self.total), self.total)[self.at - 1]

    def __len__(self):
        return self.size


class Files(IterableDataset):
    """A stream that shuffles its own list of objects, and counts its passes."""

    def __init__(self):
        self.files, self.begun = [range(start, start + 3) for start in (0, 10, 20)], 0

    def __iter__(self):
        self.begun += 1
        random.Random(0).shuffle(self.files)
        return (index + self.begun * 100 for file in self.files for index in file)


class Recorded(Dataset):
    def __init__(self, size=40, bad=()):
        self.size, self.bad, self.read = size, bad, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert index not in self.bad
        self.read.append(index)
        return index


class Augmenting:
    """Draws when it starts, augments the batch that it holds, and counts its passes as they end."""

    def __init__(self, loader):
        self.loader, self.passes = loader, 0

    def __iter__(self):
        shift, held = noise() + self.passes, None
        for batch in self.loader:
            batch = [batch, shift, noise()]
            if held is not None:
                yield held
            held = batch
        yield held
        self.passes += 1


class Repeated:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class ManyEpochs(DataLoader):
    """Takes all epochs from one iterator, as timm's `MultiEpochsDataLoader` does."""

    def __init__(self, *args, starts_late=False, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeated(self.batch_sampler))
        self.iterator = None if starts_late else super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        if self.iterator is None:
            self.iterator = super().__iter__()
        for _ in range(len(self)):
            yield next(self.iterator)


def plain(batch):
    if isinstance(batch, dict):
        return {name: plain(value) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [plain(item) for item in batch]
    return batch.tolist() if isinstance(batch, torch.Tensor | np.ndarray) else batch


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def events(loader, set_epoch=lambda loader, epoch: None):
    """Each batch of three epochs with what training draws after it, and the end of each epoch."""
    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        set_epoch(loader, epoch)
        for batch in loader:
            yield plain(batch), noise()
        yield "end", noise()


def assert_resumes(directory, make, stops, *, set_epoch=lambda loader, epoch: None, wrap_reference=False, **options):
    """A run that restarts at each of `stops`, given as shares of its length, gets the unwrapped loader's batches."""
    seed(0)
    wanted = list(events(tk.resumable(make()) if wrap_reference else make(), set_epoch))
    counts = sorted({max(round(stop * len(wanted)), 1) for stop in stops} | {len(wanted)})
    got = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*are replayed", tk.TorchkeepWarning)
        for count in counts:
            seed(len(got))
            loader = tk.resumable(make(), **options)
            with tk.Checkpointer(directory, {"data": loader}) as checkpointer:
                checkpointer.resume()
                running = events(loader, set_epoch)
                got += islice(running, count - len(got))
                checkpointer.save(count)
            running.close()
            assert got == wanted[:count], f"restarted after {counts}"
