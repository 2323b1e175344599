"""All that is known about torchdata's `StatefulDataLoader`, private parts included. Tested with 0.11."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from torchkeep.errors import warn_inexact
from torchkeep.loader.datasets_private import is_hub_stream
from torchkeep.loader.part_states import PartStates, Snapshot, global_states, has_state, walk_parts
from torchkeep.state.randomness import generators_kept


def is_stateful_loader(loader: Any) -> bool:
    """Return whether this is a `StatefulDataLoader` that iterates as that class does, and so as a `DataLoader` does."""
    module = sys.modules.get("torchdata.stateful_dataloader")
    if module is None or not issubclass(type(loader), module.StatefulDataLoader):
        return False
    return type(loader).__iter__ is module.StatefulDataLoader.__iter__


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
            return loader._get_iterator()

    loader._get_iterator = make_iterator_once
    lacking = _what_its_state_lacks(loader)
    if lacking is not None:
        _warn(path, lacking)


class _WorkerDraws:
    """Warns once a resumed worker has drawn a random number. Until then, that its generators are lost does no harm."""

    def __init__(self, loader: Any, path: str) -> None:
        self._path = path
        self._dataset, self._collate_fn, self._worker_init_fn = loader.dataset, loader.collate_fn, loader.worker_init_fn
        self._has_drawn = torch.zeros((), dtype=torch.bool).share_memory_()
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
    if any(is_hub_stream(part) for _, part in walk_parts({"dataset": loader.dataset})):
        return "reads a Hugging Face stream, whose state has no shuffle buffer and cuts later epochs short"
    if isinstance(loader.sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
        return f"does not save the order of its {type(loader.sampler).__name__}"
    return None
