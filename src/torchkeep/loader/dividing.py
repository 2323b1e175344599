"""Divide the rest of an epoch again, for another number of ranks or another batch size.

The usual samplers all cut one order of the whole dataset into steps, and share out each step among the ranks. So what
has been seen is a prefix of that order, and a few values say how to make the order again.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from torchkeep.state.randomness import from_bytes


class Division(NamedTuple):
    """How a loader shares out the order."""

    sampler: Any
    """The sampler that makes the order."""
    path: str
    ranks: int
    rank: int
    batch_size: int
    """For one rank."""
    drops_short_batch: bool
    drops_uneven_rest: bool
    pads: bool


def division_of(loader: DataLoader[Any]) -> Division | None:
    """Return how the loader shares out its samples, or None if its samplers are not the usual ones."""
    batches: Any = loader.batch_sampler
    shard, path = None, "order.sampler"
    if _class_of(batches) == "accelerate.data_loader.BatchSamplerShard":
        shard, batches, path = batches, batches.batch_sampler, "order.batch_sampler.sampler"
    if type(batches) is not BatchSampler and _class_of(batches) != "torchdata.stateful_dataloader.sampler.BatchSampler":
        return None
    sampler = batches.sampler
    alone = Division(sampler, path, 1, 0, batches.batch_size, batches.drop_last, drops_uneven_rest=False, pads=True)
    if shard is not None:
        if isinstance(sampler, DistributedSampler):
            return None
        batch_size = batches.batch_size
        if shard.split_batches:
            batch_size //= shard.num_processes
        return alone._replace(
            ranks=shard.num_processes,
            rank=shard.process_index,
            batch_size=batch_size,
            drops_uneven_rest=batches.drop_last,
            pads=shard.even_batches,
        )
    if _is_distributed_sampler(sampler):
        return alone._replace(ranks=sampler.num_replicas, rank=sampler.rank, drops_uneven_rest=sampler.drop_last)
    return alone


def describe_order(division: Division, recording: Mapping[str, Any], samples: int) -> dict[str, Any] | None:
    """Return the values from which the order of a recorded pass can be made again, or None if there are none."""
    sampler = division.sampler
    before_first_item = dict(recording["start"])
    for note in recording["notes"]:
        if note["item"] == 0:
            before_first_item |= note["generators"]
    epoch = before_first_item.get(f"{division.path}.epoch", 0)
    if _is_distributed_sampler(sampler) and len(sampler.dataset) == samples:
        if not sampler.shuffle:
            return {}
        return {"seed": int(sampler.seed + epoch)}
    if type(sampler) is SequentialSampler and len(sampler) == samples:
        return {}
    if getattr(sampler, "replacement", True) or getattr(sampler, "num_samples", None) != samples:
        return None
    if _class_of(sampler) == "accelerate.data_loader.SeedableRandomSampler":
        return {"seed": int(sampler.initial_seed + epoch)}
    if type(sampler) is RandomSampler and sampler.generator is None:
        return {"seed_from": before_first_item["torch"]}
    if type(sampler) is RandomSampler or _class_of(sampler) == "torchdata.stateful_dataloader.sampler.RandomSampler":
        return {"generator": before_first_item[f"{division.path}.generator"]}
    return None


class RestOfEpoch:
    """A batch sampler for this rank's share of the samples that come after the first `seen` of an order."""

    def __init__(self, order: Mapping[str, Any], seen: int, samples: int, division: Division) -> None:
        self._order, self._seen, self._samples, self._division = order, seen, samples, division

    def __iter__(self) -> Iterator[list[int]]:
        rest = _make_order(self._order, self._samples)[self._seen :]
        share = [rest[place % len(rest)] for place in self._places()]
        return iter(BatchSampler(share, self._division.batch_size, self._division.drops_short_batch))

    def __len__(self) -> int:
        return len(BatchSampler(self._places(), self._division.batch_size, self._division.drops_short_batch))

    def _places(self) -> range:
        """Return this rank's places in the rest. Those past its end are padding, so that all ranks take as many."""
        division = self._division
        end = self._samples - self._seen
        if division.drops_uneven_rest:
            end -= end % division.ranks
        elif division.pads:
            end += -end % division.ranks
        return range(division.rank, end, division.ranks)


def _make_order(order: Mapping[str, Any], samples: int) -> list[int]:
    generator = torch.Generator()
    if "seed" in order:
        generator.manual_seed(order["seed"])
    elif "generator" in order:
        generator.set_state(from_bytes(order["generator"]))
    elif "seed_from" in order:
        # This is how a `RandomSampler` without a generator makes one.
        generator.set_state(from_bytes(order["seed_from"]))
        generator.manual_seed(int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)))
    else:
        return list(range(samples))
    return torch.randperm(samples, generator=generator, device="cpu").tolist()


def _is_distributed_sampler(sampler: Any) -> bool:
    if _class_of(sampler) == "torchdata.stateful_dataloader.sampler.StatefulDistributedSampler":
        return True
    return isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__


def _class_of(part: Any) -> str:
    return f"{type(part).__module__}.{type(part).__name__}"
