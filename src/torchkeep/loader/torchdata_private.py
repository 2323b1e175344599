"""All that is known about torchdata's `StatefulDataLoader`, private parts included. Tested with 0.11."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, SequentialSampler

from torchkeep.errors import warn_inexact
from torchkeep.loader.datasets_private import forget_loaded_state, functions_of, has_whole_state, is_hub_stream
from torchkeep.loader.loader_iterator import outermost_sampler
from torchkeep.loader.part_states import PartStates, Snapshot, has_state, walk_parts
from torchkeep.loader.quick_states import global_states
from torchkeep.state.libraries import class_if_imported
from torchkeep.state.randomness import generators_kept


def is_stateful_loader(loader: Any) -> bool:
    """Return whether this is a `StatefulDataLoader` that iterates as that class does, and so as a `DataLoader` does."""
    loader_class = class_if_imported("torchdata.stateful_dataloader", "StatefulDataLoader")
    return issubclass(type(loader), loader_class) and type(loader).__iter__ is loader_class.__iter__


def forget_early_iterator(loader: Any) -> None:
    """Drop the iterator that `state_dict` makes before the first pass, as Accelerate has it do. It is that pass's."""
    if loader._initial_iter_for_state_dict:
        loader.load_state_dict({})


def continue_as_entry(loader: Any, path: str) -> None:
    """Finish the resume of a `StatefulDataLoader` that is in the state by itself, and warn of what its state lacks.

    The loader makes a new iterator from its loaded state, which draws a seed that the unbroken run does not draw.
    """

    def make_iterator_once() -> Iterator[Any]:
        del loader._get_iterator
        with generators_kept():
            if loader.num_workers and lacking is None:
                return _WorkerDraws(loader, path).watched_iterator(loader)
            iterator = loader._get_iterator()
        if not loader.num_workers:
            _finish_in_this_process(loader)
        return iterator

    loader._get_iterator = make_iterator_once
    lacking = _what_its_state_lacks(loader)
    if lacking is not None:
        _warn(path, lacking)


def _finish_in_this_process(loader: Any) -> None:
    """Mend what a loader without workers gets wrong when it goes on from a loaded state."""
    if _shares_generator(loader):
        # The saved iterator drew a seed after the order, and loading has drawn only the order again.
        torch.empty((), dtype=torch.int64, device=loader.generator.device).random_(generator=loader.generator)
    if _hub_streams(loader) or hasattr(_sampler_of(loader), "next_yielded"):
        loader._get_iterator = partial(_begin_next_pass, loader)


def _begin_next_pass(loader: Any) -> Iterator[Any]:
    """Take the loaded state away from the parts that would apply it to this pass too, and skip samples."""
    del loader._get_iterator
    for stream in _hub_streams(loader):
        forget_loaded_state(stream)
    if hasattr(_sampler_of(loader), "next_yielded"):  # It is a `StatefulDistributedSampler`.
        _sampler_of(loader).next_yielded = None
    return loader._get_iterator()


class _WorkerDraws:
    """Warns once a resumed worker has drawn a random number. Until then, that its generators are lost does no harm."""

    def __init__(self, loader: Any, path: str) -> None:
        self._path = path
        self._dataset, self._collate_fn, self._worker_init_fn = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._has_drawn = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()
        self._at_start: Snapshot = {}

    def watched_iterator(self, loader: Any) -> Iterator[Any]:
        loader.collate_fn, loader.worker_init_fn = self._collate, self._start_worker
        try:
            iterator = loader._get_iterator()
        finally:
            loader.collate_fn, loader.worker_init_fn = self._collate_fn, self._worker_init_fn
        weak = weakref.proxy(iterator)  # A cycle would keep the workers alive.
        read = type(iterator)._next_data

        def read_and_check() -> Any:
            batch = read(weak)
            if self._has_drawn:
                del weak._next_data
                _warn(self._path, "does not save the random state of its workers, which draw random numbers")
            return batch

        iterator._next_data = read_and_check
        return iterator

    def _start_worker(self, worker: int) -> None:
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
        self._at_start = self._generators()

    def _collate(self, samples: Any) -> Any:
        batch = self._collate_fn(samples)
        if not self._has_drawn and self._generators() != self._at_start:
            self._has_drawn.fill_(True)
        return batch

    def _generators(self) -> Snapshot:
        if has_state(self._dataset):
            return global_states()  # Its own generators are its own to save.
        return PartStates({"dataset": self._dataset, "collate_fn": self._collate_fn}).generators()


def _warn(path: str, lacking: str) -> None:
    warn_inexact(
        f"The StatefulDataLoader {path!r} {lacking}, so the resume may not be exact. For an exact run, put "
        "`torchkeep.resumable(loader)` in the state and iterate that."
    )


def _what_its_state_lacks(loader: Any) -> str | None:
    state = loader.next_iter_state
    if not state:
        return None
    if isinstance(loader.dataset, IterableDataset):
        lacking = _what_stream_lacks(loader, state)
    else:
        lacking = _what_order_lacks(loader, state.get("_snapshot", {}).get("_main_snapshot", state))
    if lacking is not None:
        return lacking
    if loader.num_workers:
        if loader.generator is not None and not _shares_generator(loader):
            return "does not save the `generator` that seeds its workers"
    elif not has_state(loader.dataset):
        for path in PartStates({"dataset": loader.dataset, "collate_fn": loader.collate_fn}).own_generators():
            return f"does not save the generator `{path}`"
    return None


def _what_order_lacks(loader: Any, state: Mapping[str, Any]) -> str | None:
    sampler = _sampler_of(loader)
    if _shares_generator(loader) and (sampler.replacement or len(sampler) > len(loader.dataset)):
        return "does not save what it draws from the `generator` that its sampler uses all through an epoch"
    of_iterator = state.get("_sampler_iter_state")
    is_only_count = isinstance(of_iterator, Mapping) and of_iterator.keys() == {"samples_yielded"}
    is_saved = state.get("_index_sampler_state") is not None or not (of_iterator is None or is_only_count)
    is_fixed = (
        isinstance(sampler, SequentialSampler | Sequence) or type(sampler).__iter__ is DistributedSampler.__iter__
    )
    if is_fixed or is_saved:
        return None
    return f"does not save the order of its {type(sampler).__name__}"


def _what_stream_lacks(loader: Any, state: Mapping[str, Any]) -> str | None:
    streams = _hub_streams(loader)
    if not all(map(has_whole_state, streams)):
        return "reads a Hugging Face stream whose state leaves something out, such as a shuffle buffer"
    if streams and loader.persistent_workers:
        return "has persistent workers, in which a Hugging Face stream's state can cut later epochs short"
    if any(functions_of(stream, only_ahead=True) for stream in streams):
        return "does not save what a batched or interleaved Hugging Face `map` draws or keeps"
    if loader.num_workers:
        of_iterator = (state["_snapshot"]["_worker_snapshots"]["worker_0"] or {}).get("fetcher_state")
    else:
        of_iterator = state["fetcher_state"]
    if not hasattr(loader.dataset, "state_dict") and (of_iterator or {}).get("dataset_iter_state") is None:
        return f"saves only a count of the batches of its {type(loader.dataset).__name__}, which has no `state_dict`"
    return None


def _sampler_of(loader: Any) -> Any:
    sampler = outermost_sampler(loader)
    if type(sampler).__name__ == "BatchSampler" and type(sampler).__module__.startswith(("torch.", "torchdata.")):
        return sampler.sampler
    return sampler


def _shares_generator(loader: Any) -> bool:
    """Return whether the loader draws its seeds from the generator that torchdata's `RandomSampler` saves."""
    sampler = _sampler_of(loader)
    is_torchdatas = isinstance(sampler, class_if_imported("torchdata.stateful_dataloader.sampler", "RandomSampler"))
    return is_torchdatas and sampler.generator is loader.generator


def _hub_streams(loader: Any) -> list[Any]:
    return [part for _, part in walk_parts({"dataset": loader.dataset}) if is_hub_stream(part)]
