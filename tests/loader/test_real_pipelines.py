"""Pipelines built at random from real libraries resume with the batches of the unwrapped loader."""

import random
import threading
from functools import partial
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

import torchkeep as tk
from tests.loader import pipelines
from tests.loader.loaders import Augmented, noise
from tests.loader.pipelines import assert_resumes, plain, seed

datasets = pytest.importorskip("datasets")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")]

WORKERS = [{}, {}, {}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def rows(starts):
    for start in starts:
        yield from ({"a": index} for index in range(start, start + 9))


def source(choice, start=0):
    shards = choice.choice([1, 2, 4])
    if choice.random() < 0.3:
        starts = list(range(start, start + 10 * shards, 10))
        features = datasets.Features({"a": datasets.Value("int64")})
        return datasets.IterableDataset.from_generator(rows, features, {"starts": starts})
    return datasets.Dataset.from_dict({"a": range(start, start + 37)}).to_iterable_dataset(shards)


def pack(batch):
    return {"a": [sum(batch["a"][i : i + 2]) for i in range(0, len(batch["a"]), 2)]}


def interleaved(stream, choice):
    return datasets.interleave_datasets(
        [stream, source(choice, 100)],
        choice.choice([None, [0.6, 0.4]]),
        seed=1,
        stopping_strategy=choice.choice(["first_exhausted", "all_exhausted"]),
    )


STAGES = {
    "shuffle": lambda stream, choice: stream.shuffle(seed=1, buffer_size=choice.choice([4, 25])),
    "map": lambda stream, choice: stream.map(lambda row, i: {"a": row["a"] + 1000 * i}, with_indices=True),
    "pack": lambda stream, choice: stream.map(pack, batched=True, batch_size=choice.choice([4, 7])),
    "filter": lambda stream, choice: stream.filter(lambda row: row["a"] % 3 != 1),
    "format": lambda stream, choice: stream.with_format("torch"),
    "interleave": interleaved,
    "concatenate": lambda stream, choice: datasets.concatenate_datasets([stream, source(choice, 200)]),
    "repeat": lambda stream, choice: stream.repeat(2),
    "skip": lambda stream, choice: stream.skip(3),
    "take": lambda stream, choice: stream.take(20),
}


def random_stream(number):
    from datasets.distributed import split_dataset_by_node

    choice = random.Random(number)
    stream = source(choice)
    for name in choice.sample([*STAGES, "shuffle"], choice.randrange(4)):
        stream = STAGES[name](stream, choice)
    if choice.random() < 0.3:
        stream = split_dataset_by_node(stream, 1, 2)
    if choice.random() < 0.3:
        stream = stream.map(lambda row: {"noise": noise()})
    return DataLoader(stream, choice.choice([2, 5]), **choice.choice(WORKERS))


def set_stream_epoch(loader, epoch):
    loader.dataset.set_epoch(epoch)


@pytest.mark.parametrize("number", range(24))
def test_random_streams_resume_exactly(tmp_path, number):
    choice = random.Random(-number)
    options = choice.choice([{}, {"set_epoch": set_stream_epoch}]) | {"replay": choice.random() < 0.1}
    assert_resumes(tmp_path, partial(random_stream, number), [choice.random() for _ in range(4)], **options)


def test_what_training_draws_while_a_source_is_read_on_a_thread_is_no_alarm():
    def wait_for_training(row):
        is_reading.set()
        assert has_drawn.wait(30)
        return row

    def make():
        first = datasets.Dataset.from_dict({"a": range(9)}).to_iterable_dataset()
        second = first.map(wait_for_training, features=first.features)
        return tk.resumable(DataLoader(datasets.interleave_datasets([first, second])))

    is_reading, has_drawn = threading.Event(), threading.Event()
    loader, again = make(), make()
    next(loader.forever())
    assert is_reading.wait(30)
    noise()
    has_drawn.set()
    next(loader.forever())
    again.load_state_dict(loader.state_dict())
    assert plain(next(again.forever())) == plain(next(loader.forever()))


@pytest.mark.parametrize("batched", [False, True])
def test_the_generator_of_a_mapped_function_is_restored(tmp_path, batched):
    def make():
        generator = np.random.default_rng(0)
        stream = datasets.Dataset.from_dict({"a": range(12)}).to_iterable_dataset()
        return DataLoader(stream.map(lambda rows: {"a": generator.integers(np.add(rows["a"], 9))}, batched=batched), 3)

    assert_resumes(tmp_path, make, [2 / 15, 5 / 15, 7 / 15])


def stateful(*args, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


def web(*args, **options):
    webdataset = pytest.importorskip("webdataset")
    return webdataset.WebLoader(*args, **options).compose(webdataset.detshuffle(3, 2))


def shuffled_stages():
    webdataset = pytest.importorskip("webdataset")
    return {"dataset": webdataset.DataPipeline(pipelines.Files(), webdataset.detshuffle(4, 2))}


DATA = {
    "shuffled": lambda: {"dataset": Augmented(), "shuffle": True},
    "buckets": lambda: {"dataset": Augmented(), "sampler": pipelines.Buckets(10)},
    "continuing": lambda: {"dataset": Augmented(), "sampler": pipelines.Continuing(10)},
    "files": lambda: {"dataset": pipelines.Files()},
    "detshuffle": shuffled_stages,
}
LOADERS = {
    "plain": DataLoader,
    "prefetcher": lambda **options: pipelines.Augmenting(DataLoader(**options)),
    "stateful": stateful,
    "web": web,
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("data", DATA)
def test_parts_that_count_and_shuffle_by_themselves_resume_exactly(tmp_path, kind, data):
    choice = random.Random(kind + data)
    workers = choice.choice(WORKERS)
    stops = [choice.random() for _ in range(4)]
    assert_resumes(tmp_path, lambda: LOADERS[kind](**DATA[data](), batch_size=3, **workers), stops)


def distributed(kind=DataLoader, **options):
    return kind(Augmented(), 3, sampler=DistributedSampler(range(10), 1, 0), **options)


EVERYWHERE = [count / 15 for count in (2, 4, 5, 6, 9, 10)]


def test_fabrics_count_of_its_passes_is_restored(tmp_path):
    fabric = pytest.importorskip("lightning").Fabric(accelerator="cpu", devices=1)
    assert_resumes(tmp_path, lambda: fabric.setup_dataloaders(distributed()), EVERYWHERE)


def test_a_prefetcher_resumes_at_the_edges_of_an_epoch(tmp_path):
    assert_resumes(tmp_path, lambda: pipelines.Augmenting(DataLoader(Augmented(), 3, shuffle=True)), EVERYWHERE)


@pytest.mark.parametrize("options", [{}, {"starts_late": True}, {"starts_late": True, "num_workers": 2}])
def test_a_loader_with_one_iterator_for_all_epochs_resumes_exactly(tmp_path, options):
    assert_resumes(tmp_path, lambda: pipelines.ManyEpochs(Augmented(), 3, shuffle=True, **options), EVERYWHERE)


def test_so_does_it_with_workers_and_set_epoch(tmp_path):
    def set_epoch(loader, epoch):
        loader.sampler.set_epoch(epoch)

    make = partial(distributed, pipelines.ManyEpochs, num_workers=2)
    assert_resumes(tmp_path, make, [0.3, 0.5, 0.8], set_epoch=set_epoch, wrap_reference=True)


def test_accelerates_stateful_loader_resumes_exactly(tmp_path):
    pytest.importorskip("torchdata")
    accelerate = pytest.importorskip("accelerate")

    def make():
        loader = DataLoader(Augmented(), 3, shuffle=True)
        return accelerate.data_loader.prepare_data_loader(loader, None, 1, 0, use_stateful_dataloader=True)

    assert_resumes(tmp_path, make, [2 / 15, 5 / 15, 7 / 15])


def test_the_seed_that_accelerates_sampler_took_from_the_process_is_restored(tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def make():
        loader = DataLoader(Augmented(), 3, shuffle=True)
        return accelerate.data_loader.prepare_data_loader(loader, None, 1, 0, use_seedable_sampler=True)

    assert_resumes(tmp_path, make, [2 / 15, 5 / 15])


def train_with_entry(directory, loader, stop=None):
    seed(0)
    log = []
    with tk.Checkpointer(directory, {"data": loader, "log": log}) as checkpointer:
        checkpointer.resume()
        for _ in range(log.count("end"), 2):
            for event in chain(([plain(batch), noise()] for batch in loader), ["end"]):
                log.append(event)
                if len(log) == stop:
                    return checkpointer.save(stop)
    return log


def stateful_distributed():
    samplers = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return stateful(range(12), 2, sampler=samplers.StatefulDistributedSampler(range(12), 2, 1))


def hub_stream(size=6):
    return datasets.Dataset.from_dict({"a": range(size)}).to_iterable_dataset(2)


ENTRIES = {
    "shuffled": lambda: stateful(range(6), 2, shuffle=True),
    "workers": lambda: stateful(range(6), 2, shuffle=True, num_workers=2),
    "generator": lambda: stateful(range(6), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "distributed": stateful_distributed,
    "hub": lambda: stateful(hub_stream(), 2),
}


@pytest.mark.parametrize(
    ("kind", "stop"), [("shuffled", 2), ("workers", 2), ("generator", 2), ("distributed", 4), ("hub", 2), ("hub", 4)]
)
def test_a_stateful_loader_as_an_entry_resumes_exactly(tmp_path, kind, stop):
    def train(name, stop=None):
        seed(0)
        return train_with_entry(tmp_path / name, ENTRIES[kind](), stop)

    train("resumed", stop)
    assert train("resumed") == train("unbroken")


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: stateful(range(6), sampler=pipelines.Buckets(6)), "the order of its Buckets"),
        (lambda: stateful(pipelines.Files()), "only a count of the batches of its Files"),
        (lambda: stateful(hub_stream().shuffle(seed=0, buffer_size=2)), "shuffle buffer"),
        (lambda: stateful(range(6), collate_fn=random.Random(0).choice), "the generator `collate_fn"),
    ],
)
def test_what_the_state_of_such_an_entry_lacks_is_named(tmp_path, make, named):
    train_with_entry(tmp_path, make(), stop=2)
    with pytest.warns(tk.InexactWarning, match=named):
        train_with_entry(tmp_path, make())


def test_it_is_named_if_its_workers_draw(tmp_path):
    train_with_entry(tmp_path, stateful(Augmented(), 2, num_workers=1), stop=2)
    with pytest.warns(tk.InexactWarning, match="'data' does not save the random state of its workers") as caught:
        assert len(train_with_entry(tmp_path, stateful(Augmented(), 2, num_workers=1))) == 12
    assert [each.category for each in caught].count(tk.InexactWarning) == 1


def test_a_stream_shuffled_without_a_seed_repeats_its_epoch_and_says_so():
    stream = datasets.Dataset.from_dict({"a": range(40)}).to_iterable_dataset(2)
    loader, again = (tk.resumable(DataLoader(stream.shuffle(buffer_size=8), 4)) for _ in range(2))
    loader.skip(2)
    next(loader.forever())
    with pytest.warns(tk.InexactWarning, match="about 12 samples are repeated.*give it a `seed`"):
        again.load_state_dict(loader.state_dict())
    assert sorted(index for batch in again for index in batch["a"].tolist()) == list(range(40))


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 20))


class KeepsIterator(Sampler):
    def __init__(self):
        self.indices = iter(range(100))

    def __iter__(self):
        return (next(self.indices) for _ in range(8))


def random_batched_map():
    stream = datasets.Dataset.from_dict({"a": range(20)}).to_iterable_dataset()
    return DataLoader(stream.map(lambda batch: {"a": torch.rand(len(batch["a"]))}, batched=True, batch_size=9), 2)


def sometimes_random_batched_map():
    def jitter(batch):
        return {"a": [index + random.randrange(9) if index == 3 else index for index in batch["a"]]}

    stream = datasets.Dataset.from_dict({"a": range(20)}).to_iterable_dataset()
    return DataLoader(stream.map(jitter, batched=True, batch_size=3), 4)


def packing_with_remainder():
    def chunk(batch):
        nonlocal rest
        *whole, last = rest + batch["a"]
        rest = [last]
        return {"a": whole}

    rest = []
    stream = datasets.Dataset.from_dict({"a": range(20)}).to_iterable_dataset()
    return DataLoader(stream.map(chunk, batched=True, batch_size=4), 2)


def random_map_before_interleave():
    first = datasets.Dataset.from_dict({"a": range(20)}).to_iterable_dataset()
    second = first.map(lambda row: {"a": random.randrange(9)}, features=first.features)
    return DataLoader(datasets.interleave_datasets([first, second]), 2)


@pytest.mark.filterwarnings("ignore:.*are replayed")
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: DataLoader(Unseeded(), 2), "Unseeded gave other batches"),
        (random_batched_map, "draws random numbers"),
        (sometimes_random_batched_map, "draws random numbers"),
        (packing_with_remainder, "keeps a list"),
        (random_map_before_interleave, "draws random numbers"),
    ],
)
def test_what_cannot_be_exact_is_named(make, named):
    loader, again = tk.resumable(make()), tk.resumable(make())
    next(loader.forever())
    with pytest.warns(tk.InexactWarning, match=named):
        again.load_state_dict(loader.state_dict())
        next(again.forever())


def test_a_sampler_that_keeps_its_iterator_is_exact_in_its_first_pass_and_named_after_that():
    def make():
        return tk.resumable(DataLoader(range(100), 2, sampler=KeepsIterator()))

    loader, again = make(), make()
    next(loader.forever())
    again.load_state_dict(loader.state_dict())
    for _ in range(5):
        assert torch.equal(next(again.forever()), next(loader.forever()))
    with pytest.warns(tk.InexactWarning, match=r"KeepsIterator\.indices"):
        make().load_state_dict(again.state_dict())


@pytest.mark.filterwarnings("ignore:.*are replayed")
def test_a_shuffled_stream_maps_no_earlier_sample_again():
    def make():
        stream = datasets.Dataset.from_dict({"a": range(200)}).to_iterable_dataset(2).shuffle(seed=0, buffer_size=20)
        return tk.resumable(DataLoader(stream.map(lambda row: mapped.append(row["a"]) or row), 10))

    mapped = []
    loader, again = make(), make()
    loader.skip(15)
    next(loader.forever())
    again.load_state_dict(loader.state_dict())
    wanted = next(loader.forever())["a"].tolist()
    mapped.clear()
    assert next(again.forever())["a"].tolist() == wanted == mapped
