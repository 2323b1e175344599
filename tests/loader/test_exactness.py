"""Wherever a run stops, it goes on as if it had not, and as if the loader were not wrapped."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler, WeightedRandomSampler, get_worker_info

from tests.loader.loaders import (
    Augmented,
    Stream,
    StreamWithState,
    assert_exact,
    epoch_loop,
    indices,
    noise,
    over,
    run,
    sampled,
    shuffled,
)
from tests.processes import in_new_process

WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}
each_kind_of_workers = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
with_and_without_workers = pytest.mark.parametrize("num_workers", [0, 2])


def test_nothing_but_the_checkpoint_is_carried_over(tmp_path):
    assert_exact(tmp_path, partial(shuffled, **WORKERS["persistent workers"]), at=[5, 7], call=in_new_process)


@each_kind_of_workers
def test_a_shuffled_augmented_loader_resumes_at_any_batch_and_between_epochs(tmp_path, workers):
    result = assert_exact(tmp_path, partial(shuffled, 19, **workers), at=[1, 7, 8, 11, 24])
    assert sum(isinstance(event, str) for event in result["events"]) == 3


def seeded(**options):
    return shuffled(generator=torch.Generator().manual_seed(torch.initial_seed()), **options)


without_and_with_persistent_workers = pytest.mark.parametrize("workers", [{}, WORKERS["persistent workers"]])


@without_and_with_persistent_workers
def test_the_loaders_own_generator_is_restored(tmp_path, workers):
    assert_exact(tmp_path, partial(seeded, **workers), at=[5, 7])


class Buckets(Sampler):
    """Draws as soon as it is asked for an iterator, which a loader with workers does twice."""

    def __iter__(self):
        return iter(np.random.permutation(10)[i:j].tolist() for i, j in [(0, 1), (1, 5), (5, 7), (7, 10)])


class EagerShuffle(Sampler):
    def __iter__(self):
        return iter(torch.randperm(10).tolist())


class LazyDraws(Sampler):
    """Draws for each sample, between training's own draws, and depends on all that it drew before."""

    def __iter__(self):
        left = list(range(22))
        while left:
            yield left.pop(int(noise() * 100) % len(left))


class OwnGenerators(Sampler):
    def __init__(self):
        self.python, self.numpy = random.Random(random.random()), np.random.default_rng(random.getrandbits(32))

    def __iter__(self):
        return (self.python.randrange(5) + int(self.numpy.integers(5)) for _ in range(10))


class Counting(Sampler):
    """Its state is the number of epochs begun."""

    begun = 0

    def __iter__(self):
        self.begun += 1
        yield from random.Random(self.begun).sample(range(10), 10)

    def state_dict(self):
        return {"begun": self.begun}

    def load_state_dict(self, state):
        self.begun = state["begun"]


class Skipping(Sampler):
    """Its state is its place, which applies to the next iteration only."""

    done = skip = 0

    def __iter__(self):
        self.done, self.skip = self.skip, 0
        for index in range(self.done, 10):
            self.done += 1
            yield index

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.skip = state["done"]


def weighted():
    return WeightedRandomSampler(range(1, 11), 10)


@pytest.mark.parametrize(
    ("sampler", "num_workers"),
    [(EagerShuffle, 2), (LazyDraws, 0), (OwnGenerators, 0), (Counting, 0), (Skipping, 2), (weighted, 0)],
)
def test_custom_samplers_resume_exactly(tmp_path, sampler, num_workers):
    assert_exact(tmp_path, partial(sampled, sampler, num_workers=num_workers), at=[4, 5, 7])


def test_persistent_workers_ask_an_eager_sampler_as_often_as_before(tmp_path):
    assert_exact(tmp_path, partial(sampled, EagerShuffle, **WORKERS["persistent workers"]), at=[5, 7])


def unbatched(**options):
    return shuffled(4, batch_size=None, **options)


def bucketed(**options):
    return DataLoader(Augmented(), batch_sampler=Buckets(), **options)


class Sliced(Augmented):
    def __getitem__(self, indices):
        return torch.tensor([[index, noise()] for index in indices])


def batches_as_indices(**options):
    return DataLoader(Sliced(), None, sampler=BatchSampler(RandomSampler(range(10)), 3, False), **options)


class AllAtOnce(Augmented):
    def __getitems__(self, indices):
        shared = noise()
        return [torch.tensor([index, shared]) for index in indices]


class Jittering(Augmented):
    def __init__(self):
        super().__init__(8)
        self.rng = np.random.default_rng(1)

    def __getitem__(self, index):
        return torch.tensor([index, self.rng.random()])


class Tallying(Augmented):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, float(self.reads)])

    def state_dict(self):
        return {"reads": torch.tensor([self.reads, 0])}

    def load_state_dict(self, state):
        self.reads = int(state["reads"][0])


def noisy_collate(samples):
    return torch.stack(samples) + torch.tensor([0, noise()])


OTHER_LOADERS = {
    "no batching": unbatched,
    "a batch sampler": bucketed,
    "batches as indices": batches_as_indices,
    "__getitems__": partial(over, AllAtOnce, batch_size=3),
    "a dataset with a generator": partial(over, Jittering, num_workers=2),
    "a dataset with state": partial(over, Tallying, batch_size=3, num_workers=2),
    "collate_fn and drop_last": partial(shuffled, 13, collate_fn=noisy_collate, drop_last=True),
    "pin_memory": partial(shuffled, pin_memory=True),
}


@pytest.mark.parametrize("make", OTHER_LOADERS.values(), ids=OTHER_LOADERS)
def test_other_ways_to_build_a_loader_resume_exactly(tmp_path, make):
    assert_exact(tmp_path, make, at=[3, 6])


@pytest.mark.slow
def test_spawned_workers_resume_exactly(tmp_path):
    forked = partial(shuffled, num_workers=1, persistent_workers=True)
    # A spawn takes seconds, so one run both takes over a state and hands one on.
    run(forked, epoch_loop, tmp_path, stop=2)
    run(partial(forked, multiprocessing_context="spawn"), epoch_loop, tmp_path, stop=8, seed=1)
    assert run(forked, epoch_loop, tmp_path, seed=2) == run(forked)


class Shifted(Augmented):
    shift = 0

    def __getitem__(self, index):
        assert get_worker_info().dataset is self
        return super().__getitem__(index) + torch.tensor([0, self.shift])


def shift_dataset(worker):
    info = get_worker_info()
    info.dataset.shift = 1 + worker + info.seed % 7 + noise()


@pytest.mark.parametrize("persistent", [False, True])
def test_worker_init_fn_sees_the_users_dataset_and_the_same_seed(tmp_path, persistent):
    make = partial(over, Shifted, num_workers=2, persistent_workers=persistent, worker_init_fn=shift_dataset)
    assert_exact(tmp_path, make, at=[9])


@each_kind_of_workers
def test_an_iterable_dataset_with_state_resumes_exactly(tmp_path, workers):
    assert_exact(tmp_path, partial(over, StreamWithState, **workers), at=[3, 6, 7])


@without_and_with_persistent_workers
def test_an_iterable_dataset_without_state_is_replayed_with_a_warning(tmp_path, workers):
    assert_exact(tmp_path, partial(over, Stream, **workers), at=[5, 7, 9], warns="replayed")


@pytest.mark.parametrize("options", [{"drop_last": True}, {"batch_size": None}])
def test_an_iterable_dataset_is_batched_as_the_loader_says(tmp_path, options):
    assert_exact(tmp_path, partial(over, StreamWithState, num_workers=2, **options), at=[3])


@without_and_with_persistent_workers
def test_a_run_can_be_resumed_many_times_in_one_epoch(tmp_path, workers):
    make = partial(sampled, LazyDraws, **workers)
    for stop in (1, 2, 8, 9):
        assert run(make, epoch_loop, tmp_path, stop=stop, seed=stop - 1) is None
    assert run(make, epoch_loop, tmp_path, seed=99) == run(make)


def save_at_once(loader, training):
    training.after_event(training.events + 1)


@pytest.mark.parametrize(("workers", "stop"), [(WORKERS["workers"], 3), (WORKERS["persistent workers"], 5)])
def test_saving_again_before_the_first_batch_keeps_the_place(tmp_path, workers, stop):
    make = partial(shuffled, **workers)
    run(make, epoch_loop, tmp_path, stop=stop)
    run(make, save_at_once, tmp_path, seed=1)
    assert run(make, epoch_loop, tmp_path, source=stop + 1, seed=2) == run(make)


class Traced(Augmented):
    def __init__(self, trace):
        super().__init__(10_000)
        self.trace = trace

    def __getitem__(self, index):
        self.trace(index)
        return torch.tensor([index, 0.0])


def traced(trace, **options):
    return DataLoader(Traced(trace), shuffle=True, **options)


def skim(loader, training):
    for batch in loader:
        if loader.position >= 9_000:
            training.note([batch.tolist()])
        if loader.position == 9_003:
            return


def test_no_earlier_sample_is_read_again(tmp_path):
    before, after = [], []
    run(partial(traced, before.append), skim, tmp_path, stop=1)
    result = run(partial(traced, after.append), skim, tmp_path)
    assert [[index] for index in after[:3]] == indices(result)[1:]
    assert not set(after) & set(before[:9_000])
