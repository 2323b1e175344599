"""A sampler that makes one endless generator when it is built, as those of runs that count in iterations do."""

from itertools import count, islice

import pytest
from torch.utils.data import DataLoader

import torchkeep as tk
from tests.runs import collected_warnings


class Endless:
    def __init__(self):
        self.indices = (number * 7 % 100 for number in count())

    def __iter__(self):
        yield from self.indices


def train(run, workers, is_taken_early, stop):
    loader, seen = tk.resumable(DataLoader(range(100), 2, sampler=Endless(), num_workers=workers)), []
    batches = iter(loader) if is_taken_early else loader
    with tk.Checkpointer(run, {"data": loader, "seen": seen}) as ckpt:
        ckpt.resume()
        for batch in batches:
            seen += batch.tolist()
            if len(seen) == 2 * stop:
                ckpt.save(stop)
                break
    return seen


@pytest.mark.parametrize(
    ("workers", "is_taken_early", "stop"), [(0, False, 5), (0, True, 5), (1, True, 1), (1, True, 5)]
)
def test_it_resumes_exactly_also_if_the_iterator_was_taken_before_the_resume(run, workers, is_taken_early, stop):
    with collected_warnings() as warnings:
        train(run, workers, is_taken_early, stop)
        assert train(run, workers, is_taken_early, 12) == list(islice(Endless(), 24))
    assert warnings == []


@pytest.mark.parametrize(("taken", "is_exact"), [(6, True), (300, False)])
def test_a_rollback_does_not_end_the_loop(taken, is_exact):
    loader = tk.resumable(DataLoader(range(100), 1, sampler=Endless()))
    batches = loader.forever()
    next(batches)
    state = loader.state_dict()
    first_time = [int(batch) for batch in islice(batches, taken + 1)]
    with collected_warnings() as warnings:
        loader.load_state_dict(state)
        second_time = [int(batch) for batch in islice(batches, taken + 1)]
    assert len(second_time) == len(first_time)
    assert (second_time == first_time) == is_exact
    assert ["does not repeat the order" in warning for warning in warnings] == [True] * (not is_exact)
