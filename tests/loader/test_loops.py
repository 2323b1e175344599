"""The ways in which training code goes through a loader, and what may stand between the two."""

import itertools
import queue
import random
import sys
import threading
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler

import torchkeep as tk
from tests.loader.loaders import (
    EPOCHS,
    Augmented,
    StreamWithState,
    assert_exact,
    epoch_loop,
    indices,
    over,
    run,
    sampled,
    shuffled,
)
from tests.loader.test_exactness import WORKERS, with_and_without_workers
from tests.processes import in_new_process


def step_loop(loader, training):
    if hasattr(loader, "forever"):
        batches = loader.forever()
    else:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
    while training.events < 12:
        training.step(next(batches))


def test_forever_goes_through_epochs(tmp_path):
    assert_exact(tmp_path, partial(shuffled, **WORKERS["persistent workers"]), step_loop, at=[4, 5])


def phases(loader, training):
    while training.events < 12:
        for batch in loader.forever():
            training.step(batch)
            break


def test_leaving_forever_keeps_the_place(tmp_path):
    assert_exact(tmp_path, shuffled, phases, plain_loop=step_loop, at=[3, 4, 6])


class Endless(Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(10).tolist()


def long_loop(loader, training):
    for batch in loader:
        training.step(batch)
        if training.events == 600:
            return


@with_and_without_workers
def test_an_endless_sampler_resumes_exactly(tmp_path, num_workers):
    assert_exact(tmp_path, partial(sampled, Endless, num_workers=num_workers), step_loop, at=[4, 9])


def test_an_endless_sampler_is_exact_after_more_draws_than_are_noted(tmp_path):
    assert_exact(tmp_path, partial(sampled, Endless), long_loop, at=[580])


def short_epochs(loader, training):
    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        for i, batch in enumerate(loader, getattr(loader, "position", 0)):
            if i == 3:
                break
            training.step(batch, label=i)
        training.note(f"end of epoch {epoch}")


def sliced_epochs(loader, training):
    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        for batch in itertools.islice(loader, 3 - getattr(loader, "position", 0)):
            training.step(batch)
        training.note(f"end of epoch {epoch}")


@pytest.mark.parametrize(("loop", "workers"), [(short_epochs, "persistent workers"), (sliced_epochs, "no workers")])
def test_leaving_an_epoch_early_ends_it(tmp_path, loop, workers):
    assert_exact(tmp_path, partial(shuffled, 40, **WORKERS[workers]), loop, at=[2, 3, 4])


def counted_epochs(loader, training):
    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        batches = iter(loader)
        for _ in range(getattr(loader, "position", 0), len(loader)):
            training.step(next(batches))
        del batches
        training.note(f"end of epoch {epoch}")


def restarting(loader, training):
    batches = iter(loader)
    while training.events < 10:
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        training.step(batch, label=next(iter(loader)).tolist() if training.events in (2, 4) else None)


@pytest.mark.parametrize(("loop", "at"), [(counted_epochs, [3, 4]), (restarting, [2, 4, 5])])
def test_training_with_next_is_not_taken_for_a_preview(tmp_path, loop, at):
    assert_exact(tmp_path, shuffled, loop, at=at)


def decorated(loader, training):
    def progress_bar(batches):
        yield from batches

    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        for batch, _ in zip(progress_bar(loader), itertools.count()):
            training.step(batch, label=next(iter(loader)).tolist() if training.events == 0 else None)
        training.note(f"end of epoch {epoch}")


def test_a_loop_may_reach_the_loader_through_other_iterators(tmp_path):
    assert_exact(tmp_path, shuffled, decorated, at=[1, 4])


def exiting(directory, stop):
    loader = tk.resumable(DataLoader(range(5), batch_size=None))
    with tk.Checkpointer(directory, {"data": loader}) as checkpointer:
        checkpointer.resume()
        seen = []
        try:
            for batch in loader:
                seen.append((loader.epoch, batch))
                if batch == stop:
                    sys.exit()
        except SystemExit:
            checkpointer.save(stop + 1)
    return seen


def test_a_save_while_an_exception_leaves_the_loop_keeps_the_place(tmp_path):
    parts = [exiting(tmp_path, stop) for stop in (0, 2, 3, None)]
    assert parts == [[(0, 0)], [(0, 1), (0, 2)], [(0, 3)], [(0, 4)]]


def preview_with_next(loader, training):
    next(iter(loader))
    epoch_loop(loader, training)


def preview_with_break(loader, training):
    for _ in loader:
        break
    epoch_loop(loader, training)


def preview_kept(loader, training):
    batches = iter(loader)
    next(batches)
    epoch_loop(loader, training)


@pytest.mark.parametrize(
    ("loop", "workers"),
    [(preview_with_next, "persistent workers"), (preview_with_break, "no workers"), (preview_kept, "no workers")],
)
def test_a_preview_before_training_is_not_an_epoch(tmp_path, loop, workers):
    assert_exact(tmp_path, partial(shuffled, **WORKERS[workers]), loop, at=[2, 5, 9])


def preview_kept_then_save(loader, training):
    batches = iter(loader)
    next(batches)
    if not training.events:
        training.note("before training")
    epoch_loop(loader, training)


def test_a_save_between_a_kept_preview_and_training_skips_no_batch(tmp_path):
    assert_exact(tmp_path, shuffled, preview_kept_then_save, at=[1])


def test_a_preview_that_only_the_resumed_script_makes_changes_nothing(tmp_path):
    run(shuffled, epoch_loop, tmp_path, stop=2)
    assert run(shuffled, preview_with_next, tmp_path) == run(shuffled)


def previews_inside(loader, training):
    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        for batch in loader:
            training.step(batch, label=next(iter(loader)).tolist())
        training.note(f"end of epoch {epoch}, {next(iter(loader)).tolist()}")


def test_previews_during_training_leave_the_epoch_alone(tmp_path):
    assert_exact(tmp_path, shuffled, previews_inside, at=[1, 4, 5])


def distributed():
    return DistributedSampler(Augmented(20), num_replicas=2, rank=1)


def setting_epochs(loader, training, offset=0):
    for epoch in range(getattr(loader, "epoch", 0), EPOCHS):
        loader.sampler.set_epoch(epoch + offset)
        for batch in loader:
            training.step(batch)
        training.note(f"end of epoch {epoch}, {random.random()}")


def not_setting_epochs(loader, training):
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            training.step(batch)
        training.note(f"end of epoch {epoch}, {random.random()}")


@pytest.mark.parametrize("offset", [0, 100])
def test_the_loops_own_set_epoch_is_respected(tmp_path, offset):
    assert_exact(tmp_path, partial(sampled, distributed), partial(setting_epochs, offset=offset), at=[5, 7])


def test_set_epoch_is_called_for_a_loop_that_does_not(tmp_path):
    make = partial(sampled, distributed)
    result = assert_exact(tmp_path, make, not_setting_epochs, plain_loop=setting_epochs, at=[5, 7])
    assert indices(result)[:4] != indices(result)[4:8]


class OneAhead:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        batches = iter(self.loader)
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held


class Preloading(OneAhead):
    """Its own iterator, which reads two batches before it is asked for one."""

    def __iter__(self):
        self.batches = iter(self.loader)
        self.held = list(itertools.islice(self.batches, 2))
        return self

    def __next__(self):
        self.held.extend(itertools.islice(self.batches, 1))
        if not self.held:
            raise StopIteration
        return self.held.pop(0)


class Threaded(OneAhead):
    def __iter__(self):
        ready = queue.Queue(2)

        def fill():
            for batch in self.loader:
                ready.put(batch)
            ready.put(None)

        threading.Thread(target=fill, daemon=True).start()
        while (batch := ready.get()) is not None:
            yield batch


class Doubling(DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


def wrapped(wrapper, make=shuffled, **options):
    return wrapper(make(**options))


def prepare(loader):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(loader)


@pytest.mark.parametrize(("wrapper", "workers"), [(OneAhead, "persistent workers"), (Preloading, "no workers")])
def test_batches_that_a_wrapper_read_ahead_are_not_counted(tmp_path, wrapper, workers):
    assert_exact(tmp_path, partial(wrapped, wrapper, **WORKERS[workers]), at=[1, 3, 4, 5])


@pytest.mark.slow
def test_a_loader_prepared_by_accelerate_resumes_exactly(tmp_path):
    pytest.importorskip("accelerate")
    assert_exact(tmp_path, partial(wrapped, prepare), at=[3, 4], call=in_new_process)


def test_a_wrapper_that_reads_from_a_thread_resumes_exactly(tmp_path):
    assert_exact(tmp_path, partial(wrapped, Threaded, num_workers=2), at=[1, 4])


@with_and_without_workers
def test_a_wrapper_around_an_iterable_dataset_resumes_exactly(tmp_path, num_workers):
    make = partial(wrapped, OneAhead, partial(over, StreamWithState), num_workers=num_workers)
    assert_exact(tmp_path, make, at=[4, 5])


def subclassed():
    return Doubling(Augmented(), batch_size=3, shuffle=True)


def test_a_subclass_keeps_its_own_iteration(tmp_path):
    assert_exact(tmp_path, subclassed, at=[2, 5, 9])


class Paired:
    def __init__(self):
        self.first, self.second = shuffled(), shuffled()

    def __iter__(self):
        return map(torch.cat, zip(self.first, self.second, strict=True))


def test_any_other_iterable_is_replayed_with_a_warning(tmp_path):
    assert_exact(tmp_path, Paired, at=[2, 5], warns="replayed")
