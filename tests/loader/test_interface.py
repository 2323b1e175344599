"""What a `resumable` loader looks like from outside, and what it takes for granted about torch's."""

import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Sampler, get_worker_info

import torchkeep as tk
from tests.loader.loaders import Augmented, Stream, noise, shuffled
from tests.loader.test_loops import OneAhead
from tests.processes import in_new_process
from torchkeep.loader.resumable import start_at_epoch


def test_it_counts_what_is_completed():
    loader = tk.resumable(shuffled())
    assert [(loader.epoch, loader.position) for _ in loader] == [(0, 1), (0, 2), (0, 3), (0, 4)]
    assert (loader.epoch, loader.position) == (1, 0)
    start_at_epoch(loader, 7)
    assert [loader.epoch for _ in loader] == [7] * 4


def test_it_has_the_loaders_attributes():
    plain = shuffled()
    loader = tk.resumable(plain)
    assert (len(loader), loader.batch_size, loader.dataset, loader.sampler) == (4, 3, plain.dataset, plain.sampler)
    assert tk.resumable(loader) is loader
    loader.collate_fn = len
    assert list(loader) == [3, 3, 3, 1]
    with pytest.raises(TypeError):
        len(tk.resumable(DataLoader(Stream())))


def leaves_no_trace(wrap):
    plain = shuffled(num_workers=1, persistent_workers=True)
    before = dict(vars(plain))
    return [vars(plain) == before for _ in tk.resumable(wrap(plain) if wrap else plain)] + [vars(plain) == before]


@pytest.mark.parametrize("wrap", [None, OneAhead])
def test_the_users_loader_is_left_as_it_was(wrap):
    assert in_new_process(leaves_no_trace, wrap) == [True] * 5


def workers_alive(wrap):
    plain = shuffled(40, num_workers=2)
    loader = tk.resumable(wrap(plain) if wrap else plain)
    counts = []
    for _ in loader:
        counts.append(len(multiprocessing.active_children()))
        break
    return [*counts, len(multiprocessing.active_children())]


@pytest.mark.parametrize("wrap", [None, OneAhead])
def test_workers_stop_when_the_loop_is_left(wrap):
    assert in_new_process(workers_alive, wrap) == [2, 0]


class Faulty(Augmented):
    def __getitem__(self, index):
        if index == 1:
            raise KeyError("unreadable")
        return index


def skipping_errors(num_workers):
    make = lambda: tk.resumable(DataLoader(Faulty(6), batch_size=None, num_workers=num_workers))  # noqa: E731
    loader, again = make(), make()
    batches = iter(loader)
    next(batches)
    with pytest.raises(KeyError, match="unreadable"):
        next(batches)
    taken = next(batches)
    again.load_state_dict(loader.state_dict())
    return taken, list(again)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_datasets_error_reaches_the_loop_which_may_go_on(num_workers):
    assert in_new_process(skipping_errors, num_workers) == (2, [3, 4, 5])


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [(Augmented(), "Put it in a DataLoader"), (3, "got int"), (itertools.cycle([1]), "forever")],
    ids=["dataset", "number", "cycle"],
)
def test_what_is_not_a_loader_is_refused(wrong, advice):
    with pytest.raises(tk.UsageError, match=advice):
        tk.resumable(wrong)


def test_forever_refuses_an_empty_loader():
    with pytest.raises(tk.UsageError, match="no batch"):
        next(tk.resumable(shuffled(2, drop_last=True)).forever())


def test_another_objects_state_and_a_newer_one_are_refused():
    loader = tk.resumable(shuffled())
    with pytest.raises(tk.MismatchError, match="not the state of a `resumable`"):
        loader.load_state_dict({"last_epoch": 3})
    with pytest.raises(tk.UnsupportedError, match="Upgrade"):
        loader.load_state_dict(loader.state_dict() | {"version": 3})


def test_a_state_of_version_1_stays_readable():
    shape = {"kind": "indexed", "samples": 6, "batch_size": 2, "batches": 3, "workers": 0, "persistent": False}
    tape = {"start": {}, "notes": [], "complete": True, "count": 1, "ended": False, "check": [0x20114BCB]}
    feed = {"consumed": 1, "ahead": [], "ended": False, "tape": tape, "main": None, "seed": None, "workers": []}
    state = {"version": 1, "epoch": 4, "position": 1, "shape": shape, "own": {}, "pass": {"feed": feed, "start": {}}}
    loader = tk.resumable(DataLoader(range(6), batch_size=2))
    loader.load_state_dict(state | {"persistent": None, "epoch_set_by_user": [], "previews": 0, "added later": 1})
    assert [(loader.epoch, batch.tolist()) for batch in loader] == [(4, [2, 3]), (4, [4, 5])]


def test_taking_the_state_changes_nothing():
    def epoch(between):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loader = tk.resumable(shuffled())
        return [(between(loader), batch.tolist(), noise())[1:] for batch in loader]

    assert epoch(lambda loader: loader.state_dict()) == epoch(lambda loader: None)


class Watching(Sampler):
    """Notes each call, and how many seeds the generator has given by then."""

    def __init__(self, generator):
        self.generator, self.calls = generator, []
        twin = torch.Generator().set_state(generator.get_state())
        self.states = [twin.get_state()]
        self.seed = torch.empty((), dtype=torch.int64).random_(generator=twin).item()
        self.states.append(twin.get_state())

    def note(self, call):
        self.calls.append((call, [self.generator.get_state().equal(state) for state in self.states].index(True)))

    def __iter__(self):
        self.note("iter")
        return (self.note("next") or index for index in range(7))


class Whose(Dataset):
    def __getitem__(self, index):
        return get_worker_info().id, get_worker_info().seed


def watch_torch():
    sampler = Watching(torch.Generator())
    options = {"num_workers": 2, "persistent_workers": True, "generator": sampler.generator}
    loader = DataLoader(Whose(), batch_size=None, sampler=sampler, **options)
    batches = iter(loader)
    assert sampler.calls == [("iter", 0), ("iter", 1)] + [("next", 1)] * 4
    first = next(batches)
    assert len(sampler.calls) == 7
    assert [first, *batches] == [[i % 2, sampler.seed + i % 2] for i in range(7)]
    sampler.calls.clear()
    assert next(iter(loader)) == first
    assert sampler.calls == [("iter", 1)] + [("next", 1)] * 5


def test_torch_still_draws_and_dispatches_in_the_order_relied_on():
    in_new_process(watch_torch)
    sampler = Watching(torch.Generator())
    next(iter(DataLoader(range(7), sampler=sampler, batch_size=None, generator=sampler.generator)))
    assert sampler.calls == [("iter", 0), ("next", 1)]


def test_a_framework_that_takes_it_for_a_dataset_gets_advice():
    loader = tk.resumable(DataLoader(range(4)))
    with pytest.raises(tk.UsageError, match="put into another DataLoader as its dataset"):
        next(iter(DataLoader(loader)))
