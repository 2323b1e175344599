"""The private parts of torch that the resumable loader relies on."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    """Return whether the loader's class replaces torch's iterator with one of its own."""
    return type(loader)._get_iterator is not DataLoader._get_iterator


def attributes_for_iterator(make_iterator: Callable[[], Iterator[Any]]) -> dict[str, Any]:
    """Return the instance attributes with which `DataLoader.__iter__` returns `make_iterator()`."""
    # A persistent loader would keep that iterator for later epochs.
    return {"_get_iterator": make_iterator, "persistent_workers": False}


def set_worker_dataset(dataset: Any) -> None:
    """Make `get_worker_info().dataset` return `dataset` in this worker, for which torch has no public way."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
