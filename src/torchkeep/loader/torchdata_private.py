"""All that is known about torchdata's `StatefulDataLoader`, private parts included. Tested with 0.11."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from torchkeep.errors import warn_inexact
from torchkeep.loader.datasets_private import is_hub_stream
from torchkeep.loader.part_states import walk_parts
from torchkeep.state.randomness import generators_kept


def is_stateful_loader(loader: Any) -> bool:
    """Return whether this is a `StatefulDataLoader` that iterates as that class does, and so as a `DataLoader` does."""
    module = sys.modules.get("torchdata.stateful_dataloader")
    if module is None or not issubclass(type(loader), module.StatefulDataLoader):
        return False
    return type(loader).__iter__ is module.StatefulDataLoader.__iter__


def continue_as_entry(loader: Any, path: str) -> None:
    """Finish the resume of a `StatefulDataLoader` that is in the state by itself, and warn of what its state lacks.

    The loader makes a new iterator from its loaded state, which draws a seed that the unbroken run does not draw.
    """

    def make_iterator_once() -> Iterator[Any]:
        del loader._get_iterator
        with generators_kept():
            return loader._get_iterator()

    loader._get_iterator = make_iterator_once
    lacking = _what_its_state_lacks(loader)
    if lacking is not None:
        warn_inexact(
            f"The StatefulDataLoader {path!r} {lacking}, so the resume may not be exact. For an exact run, put "
            "`torchkeep.resumable(loader)` in the state and iterate that."
        )


def _what_its_state_lacks(loader: Any) -> str | None:
    if any(is_hub_stream(part) for _, part in walk_parts({"dataset": loader.dataset})):
        return "reads a Hugging Face stream, whose state has no shuffle buffer and cuts later epochs short"
    if isinstance(loader.sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler):
        return f"does not save the order of its {type(loader.sampler).__name__}"
    if loader.num_workers:
        return "does not save the random state of its workers"
    return None
