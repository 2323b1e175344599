"""Find the `DataLoader` inside a prefetching wrapper, and answer in its place when the wrapper iterates it."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

_DEPTH = 3
_ABSENT = object()


def inner_loader(source: Any) -> DataLoader[Any] | None:
    """The one `DataLoader` whose batches `source` yields, if torch's own iterator is what reads them."""
    level = [source]
    for _ in range(_DEPTH + 1):
        # By `type`, because Accelerate's wrapper claims the class of what it wraps.
        if found := {id(part): part for part in level if issubclass(type(part), DataLoader)}:
            loader, *others = found.values()
            return loader if not others and _is_ordinary(loader) and _as_long(source, loader) else None
        level = [value for part in level for value in getattr(part, "__dict__", {}).values()]
    return None


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def is_wrapped(source: Any, loader: DataLoader[Any]) -> bool:
    return source is not loader or type(loader).__iter__ is not DataLoader.__iter__


def _is_ordinary(loader: DataLoader[Any]) -> bool:
    own_iterator = type(loader)._get_iterator is not DataLoader._get_iterator
    return not own_iterator and not isinstance(loader.dataset, IterDataPipe | MapDataPipe)


def _as_long(source: Any, loader: DataLoader[Any]) -> bool:
    if source is loader:
        return True
    outer, inner = length(source), length(loader)
    return outer is None or inner is None or outer == inner


class StandIn:
    """Makes the next `iter(loader)` return `make()`. Then, or on `withdraw`, the loader is as it was.

    The wrapper may hold the loader anywhere, or be a subclass of it, so the loader itself has to answer.
    """

    def __init__(self, loader: DataLoader[Any], make: Callable[[], Iterator[Any]]) -> None:
        def answer() -> Iterator[Any]:
            self.withdraw()
            return make()

        # A persistent loader would keep the answer for later epochs.
        changes = {"_get_iterator": answer, "persistent_workers": False}
        self._attributes = vars(loader)
        self._before = {name: self._attributes.get(name, _ABSENT) for name in changes}
        self._attributes.update(changes)

    def withdraw(self) -> None:
        before, self._before = self._before, {}
        for name, value in before.items():
            if value is _ABSENT:
                del self._attributes[name]
            else:
                self._attributes[name] = value
