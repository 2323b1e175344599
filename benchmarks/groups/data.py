"""What `resumable` adds to a batch, and how soon a shuffled Hugging Face stream goes on after a resume."""

import warnings
from functools import partial
from itertools import islice
from statistics import median

import torch
from torch.utils.data import DataLoader

import torchkeep as tk
from benchmarks.measure import interleave, stopwatch
from benchmarks.report import Table, Target, ratio
from benchmarks.workload import TINY

PLAIN, WRAPPED = "DataLoader", "resumable(DataLoader)"
RESUME, READ_AGAIN = "resume", "reading up to it again"
BATCH_SIZE = 50


def time_batches(label, count, directory):
    loader = DataLoader(torch.arange(count * 8), 8, shuffle=True)
    if label == WRAPPED:
        loader = tk.resumable(loader)
    elapsed = stopwatch()
    for _ in loader:
        pass
    return {("batch", label): elapsed() / count}


def write_shards(directory, rows):
    import pyarrow
    import pyarrow.parquet

    paths = [str(directory / f"{shard}.parquet") for shard in range(8)]
    for shard, path in enumerate(paths):
        ids = range(shard * rows // 8, (shard + 1) * rows // 8)
        pyarrow.parquet.write_table(pyarrow.table({"id": ids, "text": [f"sample {i} " * 8 for i in ids]}), path)
    return paths


def shuffled_stream(paths, cache):
    import datasets

    stream = datasets.IterableDataset.from_parquet(paths, cache_dir=str(cache))
    return DataLoader(stream.shuffle(seed=0, buffer_size=10_000), BATCH_SIZE)


def time_resume(setup, samples):
    make = partial(shuffled_stream, write_shards(setup.directory, samples * 6 // 5), setup.directory / "cache")
    position = samples // BATCH_SIZE
    loader = tk.resumable(make())
    loader.skip(position - 1)
    next(loader.forever())
    state = loader.state_dict()
    wanted = next(loader.forever())["id"]

    def contender(label, directory):
        loader = make()
        elapsed = stopwatch()
        if label == RESUME:
            loader = tk.resumable(loader)
            loader.load_state_dict(state)
            batch = next(loader.forever())
        else:
            batch = next(islice(loader, position, None))
        milliseconds = elapsed()
        if not torch.equal(batch["id"], wanted):
            raise RuntimeError(f"{label} gave another batch than the unbroken run.")
        return {("time", label): milliseconds}

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*are replayed", tk.TorchkeepWarning)
        return interleave(setup, [partial(contender, RESUME), partial(contender, READ_AGAIN)])["time"]


def run(setup):
    batches, samples = (200, 2_000) if setup.size == TINY else (20_000, 1_000_000)
    per_batch = interleave(setup, [partial(time_batches, label, batches) for label in (PLAIN, WRAPPED)])["batch"]
    added = Target("Data: added to a batch", median(per_batch[WRAPPED]) - median(per_batch[PLAIN]), None, 0.2, "ms")
    first_batch = time_resume(setup, samples)
    sooner = Target("Data: reading again / resume", ratio(first_batch, READ_AGAIN, RESUME), at_least=20)
    return [
        Table("A batch of an indexed dataset", "ms", per_batch, [added]),
        Table(f"First batch at sample {samples:,} of a shuffled stream", "ms", first_batch, [sooner]),
    ]
