"""Batches that are objects, as graphs are, and wrappers that keep an epoch's batches."""

import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import torchkeep as tk
from tests.runs import collected_warnings


class Graph:
    def __init__(self, items):
        self.store = {"nodes": torch.tensor(items), "made_by": id(self)}


class Shuffled(IterableDataset):
    def __init__(self, seed):
        self._shuffled = lambda: random.Random(seed).sample(range(99), 16)

    def __iter__(self):
        return iter(self._shuffled())


class Caching:
    def __init__(self, loader):
        self.loader, self.kept = loader, []

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        if len(self.kept) == len(self):
            yield from self.kept
            return
        for batch in self.loader:
            self.kept.append(batch)
            yield batch


def train(run, make, stop=None):
    torch.manual_seed(0)
    loader, seen = tk.resumable(make()), []
    with tk.Checkpointer(run, {"data": loader, "seen": seen}) as ckpt:
        ckpt.resume()
        for _ in range(loader.epoch, 3):
            for batch in loader:
                seen.append((batch.store["nodes"] if isinstance(batch, Graph) else batch).tolist())
                if len(seen) == stop:
                    ckpt.save(stop)
                    return None
    return seen


def resume_at(tmp_path, make, stop):
    """Whether it is exact, and whether a warning says that it is not."""
    train(tmp_path / "broken", make, stop)
    with collected_warnings() as warnings:
        resumed = train(tmp_path / "broken", make)
    return resumed == train(tmp_path / "unbroken", make), any("not exact" in warning for warning in warnings)


@pytest.mark.parametrize("seed", [0, None])
def test_a_replay_of_objects_is_compared(tmp_path, seed):
    is_exact, is_warned = resume_at(tmp_path, lambda: DataLoader(Shuffled(seed), 2, collate_fn=Graph), 3)
    assert (is_exact, is_warned) == (seed is not None, seed is None)


@pytest.mark.parametrize("batch_size", [2, 8])
@pytest.mark.parametrize("epochs", [0.5, 0.75, 1, 1.5])
@pytest.mark.parametrize("collate", [Graph, torch.tensor])
def test_a_wrapper_that_keeps_its_batches_is_exact_or_says_why_not(tmp_path, collate, epochs, batch_size):
    def make():
        return Caching(DataLoader(range(16), batch_size, shuffle=True, collate_fn=collate))

    is_lost = collate is Graph and epochs > 1
    assert resume_at(tmp_path, make, int(epochs * 16 / batch_size)) == (not is_lost, is_lost)
