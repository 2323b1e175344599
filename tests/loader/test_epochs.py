"""Passes whose role is stated, so that nothing about them is guessed."""

import pytest
from torch.utils.data import DataLoader

import torchkeep as tk
from torchkeep.loader.epochs import Driver, Epochs, Role
from torchkeep.loader.pipeline import Pipeline
from torchkeep.loader.resumable import completed_epochs, one_epoch


def numbers():
    return DataLoader(range(4), batch_size=None)


@pytest.mark.parametrize(("role", "completed"), [(Role.TRAINING, 1), (Role.UNDECIDED, 1), (Role.PREVIEW, 0)])
def test_the_role_decides_whether_a_pass_counts(role, completed):
    epochs = Epochs(Pipeline(numbers()))
    only = epochs.open(Role.UNDECIDED, Driver.NEXT)
    epochs.take(only)
    only.role = role
    epochs.end(only)
    epochs.end(only)
    assert (epochs.completed(), epochs.position()) == (completed, 0)


def test_a_pass_nested_in_a_loop_is_not_an_epoch():
    epochs = Epochs(Pipeline(numbers()))
    outer = epochs.open(Role.TRAINING, Driver.LOOP)
    epochs.take(outer)
    inner = epochs.open(Role.UNDECIDED, Driver.LOOP)
    assert [epochs.take(inner) for _ in range(4)] == [0, 1, 2, 3]
    epochs.end(inner)
    assert (epochs.completed(), epochs.position(), epochs.take(outer)) == (0, 1, 1)


def test_the_model_resumes_from_its_own_state():
    epochs = Epochs(Pipeline(numbers()))
    epochs.start_at(3)
    epochs.take(epochs.open(Role.TRAINING, Driver.LOOP))

    again = Epochs(Pipeline(numbers()))
    again.load(epochs.state())
    rest = again.open(Role.TRAINING, Driver.LOOP)
    assert (again.completed(), again.position()) == (3, 1)
    assert [again.take(rest) for _ in range(3)] == [1, 2, 3]


def test_one_epoch_is_an_epoch_even_if_it_looks_like_a_preview():
    loader = tk.resumable(numbers())
    next(iter(loader))
    assert completed_epochs(loader) == 0
    next(one_epoch(loader))
    assert completed_epochs(loader) == 1


def test_one_epoch_goes_on_from_a_loaded_state():
    loader, again = tk.resumable(numbers()), tk.resumable(numbers())
    batches = one_epoch(loader)
    next(batches)
    again.load_state_dict(loader.state_dict())
    assert list(one_epoch(again)) == [1, 2, 3]
    assert list(one_epoch(again)) == [0, 1, 2, 3]
    assert completed_epochs(again) == 2
