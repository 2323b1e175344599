"""A resume that cannot be exact goes on sensibly, and says why."""

import random
from functools import partial

import pytest
from torch.utils.data import Sampler

from tests.loader.loaders import StreamWithState, epoch_loop, indices, over, run, sampled, shuffled

pytestmark = pytest.mark.slow


def resume_with(directory, before, after, *, stop, warns):
    run(before, epoch_loop, directory, stop=stop)
    result = run(after, epoch_loop, directory, warns=warns, seed=1)
    assert len(result["warnings"]) == 1
    assert "not exact" in result["warnings"][0]
    assert sum(isinstance(event, str) for event in result["events"]) == 3
    first_end = next(i for i, event in enumerate(result["events"]) if isinstance(event, str))
    return [index for batch in indices(result)[:first_end] for index in batch]


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 1)])
def test_other_workers_finish_the_same_order(tmp_path, before, after):
    loaders = (partial(shuffled, 20, num_workers=count) for count in (before, after))
    seen = resume_with(tmp_path, *loaders, stop=3, warns=f"workers was {before} and is {after}")
    assert sorted(seen) == list(range(20))


@pytest.mark.parametrize(("size", "num_workers"), [(2, 0), (4, 2)])
def test_another_batch_size_gives_each_sample_once(tmp_path, size, num_workers):
    make = partial(shuffled, 20, num_workers=num_workers)
    seen = resume_with(tmp_path, make, partial(make, batch_size=size), stop=2, warns=f"batch size was 3 and is {size}")
    assert sorted(seen) == list(range(20))


@pytest.mark.parametrize(("size", "in_first_epoch"), [(30, 30), (5, 9)])
def test_another_length_goes_on_from_the_same_position(tmp_path, size, in_first_epoch):
    seen = resume_with(tmp_path, partial(shuffled, 20), partial(shuffled, size), stop=3, warns="length was 20")
    assert len(seen) == in_first_epoch


def test_a_change_between_epochs_is_reported_too(tmp_path):
    make = partial(shuffled, persistent_workers=True)
    resume_with(tmp_path, partial(make, num_workers=2), partial(make, num_workers=1), stop=5, warns="workers was 2")


def test_a_stream_with_other_workers_starts_its_epoch_again(tmp_path):
    run(partial(over, StreamWithState, num_workers=2), epoch_loop, tmp_path, stop=2)
    result = run(partial(over, StreamWithState), epoch_loop, tmp_path, warns="about 4 samples")
    assert len(result["warnings"]) == 1
    assert indices(result)[2:8] == [[0, 1], [2, 3], [4, 5], [6, 7], [8], [0, 1]]


class Unrepeatable(Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(30), 30))


def test_a_sampler_whose_randomness_cannot_be_restored_is_named(tmp_path):
    make = partial(sampled, Unrepeatable)
    assert len(resume_with(tmp_path, make, make, stop=4, warns="sampler.*random state of its own")) == 30


def test_batches_out_of_order_are_not_exact(tmp_path):
    make = partial(shuffled, 20, num_workers=2, in_order=False)
    assert len(resume_with(tmp_path, make, make, stop=3, warns="in_order=False")) >= 19
