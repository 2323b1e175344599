"""Moving the place in the data: rolling back, skipping, and going on with other ranks or another batch size."""

from collections import Counter
from itertools import islice

import pytest
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import torchkeep as tk
from tests.loader.pipelines import Augmenting, Files, Recorded, seed
from tests.loader.test_loops import OneAhead

pytestmark = pytest.mark.slow


def numbers(size=6, **options):
    return tk.resumable(DataLoader(range(size), None, **options))


def state_after(count, loader):
    list(islice(loader.forever(), count))
    return loader.state_dict()


def test_an_iterator_taken_before_the_resume_goes_on_from_the_saved_batch():
    loader = numbers()
    batches = iter(loader)
    loader.load_state_dict(state_after(2, numbers()))
    assert list(batches) == [2, 3, 4, 5]
    assert loader.epoch == 1


def test_an_unused_iterator_does_not_end_the_resumed_epoch():
    loader = numbers()
    loader.load_state_dict(state_after(2, numbers()))
    _unused = iter(loader)
    assert [(loader.epoch, batch) for batch in loader] == [(0, 2), (0, 3), (0, 4), (0, 5)]


def over_range(loader):
    yield from range(loader.epoch, 3)


def while_short(loader):
    while loader.epoch < 3:
        yield loader.epoch


def rolled_back(directory, epochs, at, to):
    """The batch of each step, in a run that goes back once from step `at` to step `to`."""
    loader, log = numbers(sampler=DistributedSampler(range(6), 1, 0)), []
    with tk.Checkpointer(directory, {"data": loader, "log": log}) as checkpointer:
        for epoch in epochs(loader):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                log.append(batch)
                if len(log) == at:
                    at = None
                    checkpointer.resume(to)
                elif at and len(log) == to:
                    checkpointer.save(to)
    return log


@pytest.mark.parametrize(
    ("epochs", "at", "to"), [(over_range, 11, 8), (over_range, 2, 1), (while_short, 7, 3), (while_short, 14, 6)]
)
def test_a_rollback_inside_the_loop_goes_on_from_that_step(tmp_path, epochs, at, to):
    assert rolled_back(tmp_path / "a", epochs, at, to) == rolled_back(tmp_path / "b", epochs, None, None)


def test_a_loop_over_a_range_loses_no_epoch_to_a_rollback(tmp_path):
    with pytest.warns(tk.InexactWarning, match="from epoch 2 to epoch 0"):
        log = rolled_back(tmp_path / "a", over_range, 14, 3)
    assert log == rolled_back(tmp_path / "b", over_range, None, None)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_skipped_batches_are_not_loaded_and_the_next_save_remembers(num_workers):
    def make():
        return tk.resumable(DataLoader(Recorded(12, bad=range(2, 9)), None, num_workers=num_workers))

    loader, again = make(), make()
    batches = iter(loader)
    assert [next(batches), next(batches)] == [0, 1]
    loader.skip(7)
    assert loader.position == 9
    again.load_state_dict(loader.state_dict())
    assert list(again) == list(batches) == [9, 10, 11]
    assert not set(loader.dataset.read) & set(range(2, 9))


@pytest.mark.parametrize("make", [lambda: DataLoader(range(5)), lambda: OneAhead(DataLoader(range(5)))])
def test_a_skip_before_the_first_batch_is_saved_and_reaches_into_the_next_epoch(make):
    loader, again = tk.resumable(make()), tk.resumable(make())
    loader.load_state_dict(state_after(2, tk.resumable(make())))
    loader.skip(4)
    again.load_state_dict(loader.state_dict())
    assert [[int(batch) for batch in again] for _ in range(2)] == [[], [1, 2, 3, 4]]


def test_a_skip_under_a_prefetcher_is_remembered():
    loader, again = (tk.resumable(Augmenting(DataLoader(Recorded(9)))) for _ in range(2))
    next(loader.forever())
    loader.skip(4)
    again.load_state_dict(loader.state_dict())
    assert [int(batch[0]) for batch in again] == [5, 6, 7, 8]


def test_a_preview_does_not_use_up_a_skip():
    loader = numbers()
    loader.skip(2)
    next(iter(loader))
    assert list(loader) == [2, 3, 4, 5]


@pytest.mark.parametrize("wrong", [-1, 1.5, True])
def test_skip_takes_a_count(wrong):
    with pytest.raises(tk.UsageError, match="number of batches"):
        numbers().skip(wrong)


def by_sampler(ranks, rank, batch_size):
    return DataLoader(range(50), batch_size, sampler=DistributedSampler(range(50), ranks, rank))


def by_accelerate(ranks, rank, batch_size):
    module = pytest.importorskip("accelerate.data_loader")
    loader = DataLoader(range(50), batch_size, shuffle=True)
    return module.prepare_data_loader(loader, None, ranks, rank, use_seedable_sampler=True, data_seed=3)


def by_sampler_in_prefetcher(ranks, rank, batch_size):
    return OneAhead(by_sampler(ranks, rank, batch_size))


def alone_then_by_sampler(ranks, rank, batch_size):
    if ranks == 1:
        return DataLoader(range(50), batch_size, sampler=RandomSampler(range(50)))
    return by_sampler(ranks, rank, batch_size)


@pytest.mark.filterwarnings("ignore:.*samples that had not been seen")
@pytest.mark.parametrize("make", [by_sampler, by_accelerate, by_sampler_in_prefetcher, alone_then_by_sampler])
@pytest.mark.parametrize("layouts", [[(1, 4), (2, 3), (3, 2)], [(4, 2), (4, 2), (1, 7)], [(2, 5), (3, 1), (3, 1)]])
def test_the_rest_of_the_epoch_is_the_unseen_samples_in_any_layout(make, layouts):
    seed(0)
    seen, states = Counter(), []
    for leg, (ranks, batch_size) in enumerate(layouts):
        loaders = [tk.resumable(make(ranks, rank, batch_size)) for rank in range(ranks)]
        for rank, loader in enumerate(loaders):
            if states:
                loader.load_state_dict(states[rank % len(states)])
            else:
                list(loader)  # The second epoch has another order.
            batches = loader if leg == len(layouts) - 1 else islice(loader.forever(), 2)
            seen.update(index for batch in batches for index in batch.tolist())
        states = [loader.state_dict() for loader in loaders]
    assert sorted(seen) == list(range(50))
    assert seen.total() - 50 < ranks
    assert {loader.epoch for loader in loaders} == {2}


def test_an_order_that_cannot_be_made_again_is_not_promised():
    state = state_after(2, tk.resumable(by_sampler(2, 0, 4)))
    state["pass"]["feed"]["progress"]["order"]["seed"] += 1
    with pytest.warns(tk.InexactWarning, match="may repeat or miss samples"):
        tk.resumable(by_sampler(1, 0, 8)).load_state_dict(state)


def test_a_stream_on_other_ranks_repeats_and_says_how_much():
    state = state_after(3, tk.resumable(DataLoader(Files(), 2)))
    loader = tk.resumable(DataLoader(Files(), 2))
    with pytest.warns(tk.InexactWarning, match="Files.*about 12 samples are repeated"):
        loader.load_state_dict(state | {"shape": state["shape"] | {"ranks": 2}})
    assert sum(map(len, loader)) == 9
