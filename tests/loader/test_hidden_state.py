"""State that a pipeline keeps where no `state_dict` shows it is restored, or else a warning names the object."""

import operator
import random
import re
import warnings
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, Sampler

import torchkeep as tk
from tests.loader.loaders import Augmented, noise, shuffled
from tests.loader.pipelines import assert_resumes, events, plain, seed
from torchkeep.loader.quick_states import global_states
from torchkeep.state.randomness import host_state

pytestmark = pytest.mark.slow

EVERYWHERE = [count / 15 for count in range(1, 11)]
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class Wrapper:
    def __init__(self, loader):
        self.loader = loader


class Dropping(Wrapper):
    def __iter__(self):
        return (batch * 2 for batch in self.loader if batch[0, 0] % 3)


class Merging(Wrapper):
    def __iter__(self):
        batches = iter(self.loader)
        return map(torch.cat, zip(batches, batches, strict=False))


class Splitting(Wrapper):
    def __iter__(self):
        for batch in self.loader:
            yield batch[:1]
            yield batch[1:]


class MixingWithLast(Wrapper):
    def __iter__(self):
        last = 0
        for batch in self.loader:
            yield batch + last * random.random()
            last = batch


class DrawingFirst(Wrapper):
    """Draws before it reads, and counts its batches in an attribute."""

    steps = 0

    def __iter__(self):
        batches = iter(self.loader)
        held = next(batches)
        while held is not None:
            self.steps += 1
            batch = [held, self.steps, noise()]
            held = next(batches, None)
            yield batch


class Shuffling(Wrapper):
    def __iter__(self):
        buffer = []
        for batch in self.loader:
            buffer.append(batch * 2)
            if len(buffer) == 4:
                yield buffer.pop(random.choice([1, 2, 3]))
        yield from buffer


class Numbering(Wrapper):
    def __iter__(self):
        yield from enumerate(self.loader)


class Limiting(Wrapper):
    def __iter__(self):
        return islice(self.loader, 7)


class CountingDown(Wrapper):
    def __iter__(self):
        left = 7
        for batch in self.loader:
            left -= 1
            if left:
                yield batch


class Averaging(Wrapper):
    def __iter__(self):
        mean = 0
        for batch in self.loader:
            mean = 0.9 * mean + batch
            yield mean


class MixingAcrossEpochs(Wrapper):
    last = 0

    def __iter__(self):
        for batch in self.loader:
            yield batch + self.last
            self.last = batch


@pytest.mark.parametrize("wrapper", [Numbering, Limiting, CountingDown, MixingAcrossEpochs])
def test_a_wrapper_that_counts_or_remembers_batches_resumes_exactly(tmp_path, wrapper):
    assert_resumes(tmp_path, lambda: wrapper(shuffled(30)), [5 / 33, 6 / 33, 11 / 33, 17 / 33])


@pytest.mark.parametrize(
    ("wrapper", "workers"),
    [(Dropping, {}), (Dropping, PERSISTENT), (Merging, {}), (MixingWithLast, {}), (DrawingFirst, {})],
)
def test_a_wrapper_that_drops_or_mixes_batches_resumes_exactly(tmp_path, wrapper, workers):
    assert_resumes(tmp_path, lambda: wrapper(shuffled(16, **workers)), EVERYWHERE[:: 3 if workers else 1])


def test_so_does_one_that_splits_them(tmp_path):
    assert_resumes(tmp_path, lambda: Splitting(DataLoader(range(12), 3, shuffle=True)), EVERYWHERE)


def resumed_after(count, make):
    """The warnings about exactness in a resume after `count` events."""
    seed(0)
    loader, again = tk.resumable(make()), tk.resumable(make())
    running = events(loader)
    list(islice(running, count))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        again.load_state_dict(loader.state_dict())
        next(events(again))
    return " ".join(str(each.message) for each in caught if each.category is tk.InexactWarning)


@pytest.mark.parametrize("wrapper", [Shuffling, Averaging])
def test_a_wrapper_that_depends_on_the_whole_epoch_is_named_and_a_replay_resumes_it(tmp_path, wrapper):
    def make():
        return wrapper(shuffled(30))

    for count in (5, 6, 7):
        assert f"{wrapper.__name__} over Augmented did not give its last saved batches" in resumed_after(count, make)
    assert_resumes(tmp_path, make, [0.15, 0.5], replay=True)


class ShortEpochs(Wrapper):
    """An epoch is three batches of an iterator that goes on."""

    batches = None

    def __iter__(self):
        if self.batches is None:
            self.batches = iter(self.loader)
        for _ in range(3):
            yield next(self.batches)


class ShortEpochsFromTheStart(ShortEpochs):
    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)


class ShortEpochsWithLength(ShortEpochs):
    def __len__(self):
        return 3


class ShortEpochsInList(Wrapper):
    def __init__(self, loader):
        self.loader, self.batches = loader, [iter(loader)]

    def __iter__(self):
        return (next(self.batches[0]) for _ in range(3))


class ShortEpochsAfterEmptyStart(Wrapper):
    def __init__(self, loader):
        self.loader, self.batches = loader, iter(())

    def __iter__(self):
        if not operator.length_hint(self.batches):
            self.batches = iter(self.loader)
        return islice(self.batches, 3)


class ShortEpochsInHelper(Wrapper):
    def __init__(self, loader):
        self.loader, self.helper = loader, SimpleNamespace(batches=iter(loader))

    def __iter__(self):
        return islice(self.helper.batches, 3)


class Renewing(ShortEpochsFromTheStart):
    def __iter__(self):
        self.batches = iter(self.loader)
        yield from self.batches


class RenewingLate(Renewing):
    __init__ = Wrapper.__init__


@pytest.mark.parametrize("count", [4, 6, 8])
@pytest.mark.parametrize(
    "wrapper",
    [
        ShortEpochs,
        ShortEpochsFromTheStart,
        ShortEpochsWithLength,
        ShortEpochsInList,
        ShortEpochsAfterEmptyStart,
        ShortEpochsInHelper,
    ],
)
def test_a_wrapper_that_keeps_one_iterator_across_epochs_is_named(wrapper, count):
    said = resumed_after(count, lambda: wrapper(shuffled(40)))
    assert re.search(rf"{wrapper.__name__}(\.helper)?\.batches(\.0)? is an iterator", said)


def test_the_iterator_of_a_trainer_that_the_sampler_refers_to_is_no_alarm():
    def make():
        sampler = RandomSampler(range(2))
        loader = tk.resumable(DataLoader(range(2), sampler=sampler))
        sampler.trainer = SimpleNamespace(batches=loader.forever())
        return loader

    loader = make()
    list(islice(loader.sampler.trainer.batches, 5))
    with warnings.catch_warnings():
        warnings.simplefilter("error", tk.InexactWarning)
        make().load_state_dict(loader.state_dict())


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("wrapper", [Renewing, RenewingLate])
def test_one_that_makes_its_iterator_anew_is_no_alarm(tmp_path, wrapper, replay):
    assert_resumes(tmp_path, lambda: wrapper(shuffled()), EVERYWHERE, replay=replay)


GENERATORS = {
    "python": (lambda: random.Random(1), lambda rng: rng.randrange(10)),
    "numpy": (lambda: np.random.default_rng(1), lambda rng: int(rng.integers(10))),
    "legacy numpy": (lambda: np.random.RandomState(1), lambda rng: rng.randint(10)),
    "torch": (lambda: torch.Generator().manual_seed(1), lambda rng: int(torch.randint(10, (), generator=rng))),
}


class Late:
    """Makes its generator when it first needs it."""

    def __init__(self, kind="numpy"):
        self.kind, self.rng = kind, None

    def draw(self):
        make, draw = GENERATORS[self.kind]
        if self.rng is None:
            self.rng = make()
        return draw(self.rng)


class LateSampler(Late, Sampler):
    def __iter__(self):
        return (self.draw() for _ in range(10))


class LateDataset(Late):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index, self.draw()


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_that_a_sampler_makes_later_is_restored(tmp_path, kind):
    assert_resumes(tmp_path, lambda: DataLoader(Augmented(), 3, sampler=LateSampler(kind)), EVERYWHERE)


@pytest.mark.parametrize("workers", [{}, PERSISTENT])
def test_so_is_one_that_a_dataset_makes(tmp_path, workers):
    assert_resumes(tmp_path, lambda: DataLoader(LateDataset(), 3, **workers), [2 / 15, 5 / 15, 7 / 15])


@pytest.mark.parametrize("count", [0, 2, 4])
def test_a_rollback_takes_such_a_generator_back(count):
    loader = tk.resumable(DataLoader(range(10), 3, sampler=LateSampler()))
    list(islice(loader.forever(), count))
    state = loader.state_dict()
    wanted = plain(list(islice(loader.forever(), 9)))
    loader.load_state_dict(state)
    assert plain(list(islice(loader.forever(), 9))) == wanted


def in_helper():
    helper = Late()
    helper.draw()
    return helper.draw


def in_closure():
    generator = random.Random(1)
    return lambda: generator.randrange(10)


def in_method():
    return partial(random.Random(1).randrange, 10)


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 10

    def __iter__(self):
        return (self.draw() for _ in range(10))

    def __getitem__(self, index):
        return index, self.draw()


@pytest.mark.parametrize(("hidden", "workers"), [(in_helper, {}), (in_closure, PERSISTENT), (in_method, {})])
def test_generators_inside_other_objects_are_restored(tmp_path, hidden, workers):
    def make():
        return DataLoader(Drawing(hidden()), 3, sampler=Drawing(hidden()), **workers)

    assert_resumes(tmp_path, make, [5 / 15, 7 / 15])


class Fading(Sampler):
    """Lowers the weights of what it has drawn, and has a set of the first samples of its epochs."""

    def __init__(self):
        self.weights, self.firsts = torch.ones(10), set()
        self.generators = [torch.Generator().manual_seed(1)]

    def __iter__(self):
        order = torch.multinomial(self.weights, 10, True, generator=self.generators[0])
        self.weights[order] *= 0.1
        self.firsts.add(int(order[0]))
        return iter([*order.tolist(), *sorted(self.firsts)])


def test_a_samplers_floats_sets_and_lists_of_generators_are_restored(tmp_path):
    assert_resumes(tmp_path, lambda: DataLoader(range(10), 3, sampler=Fading()), [5 / 15, 7 / 15, 10 / 15])


class Normal(Augmented):
    """Every other draw is the spare number of the one before, which moves no generator."""

    def __getitem__(self, index):
        return torch.tensor([np.random.randn(), random.gauss(0, 1)])


def test_spare_normal_numbers_are_restored(tmp_path):
    make = partial(DataLoader, Normal(5), num_workers=1, persistent_workers=True)
    assert_resumes(tmp_path, make, [1 / 18, 2 / 18, 6 / 18])


def test_the_quick_reading_of_the_generators_is_the_same_as_the_usual_one():
    seed(0)
    with_spare = np.random.RandomState(1)
    with_spare.randn()
    moves = [noise, np.random.randn, partial(random.gauss, 0, 1), partial(np.random.rand, 400), partial(seed, 1)]
    moves.append(partial(np.random.set_state, with_spare.get_state()))
    for move in random.Random(0).choices(moves, k=200):
        move()
        assert global_states() == host_state()
