"""Call `set_epoch` for a loop that does not. Whether it does is a guess, made here for `guesses`."""

from collections.abc import Iterable, Mapping
from typing import Any


class EpochSetter:
    """Calls `set_epoch` on the samplers and wrappers that have it, unless the user's loop does."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {path: part for path, part in parts.items() if callable(getattr(part, "set_epoch", None))}
        self._noted: dict[str, dict[str, Any]] = {}
        self.set_by_user: set[str] = set()
        self.note_attributes()

    def note_attributes(self) -> None:
        """Remember the parts' attributes, so that no change up to this point is taken for the user's."""
        self._noted = {path: _comparable_attributes(part) for path, part in self._parts.items()}

    def reset(self, set_by_user: Iterable[str]) -> None:
        self.set_by_user = set(set_by_user)
        self.note_attributes()

    def set_epoch(self, epoch: int) -> None:
        self.set_by_user.update(path for path in self._parts if self._user_has_set_epoch(path))
        for path, part in self._parts.items():
            if epoch != 0 and not self._would_undo_users_call(path):
                part.set_epoch(epoch)
        self.note_attributes()

    def offsets(self, epoch: int, dataset: Any) -> list[tuple[Any, int]]:
        """Return each part whose epoch the loop sets, with the amount by which that is ahead of the loader's."""
        parts = [self._parts[path] for path in sorted(self.set_by_user) if path in self._parts]
        if hasattr(dataset, "set_epoch") and hasattr(dataset, "epoch") and dataset.epoch:
            parts.append(dataset)
        return [(part, getattr(part, "epoch", epoch) - epoch) for part in parts]

    def _user_has_set_epoch(self, path: str) -> bool:
        """Guess that the loop calls this part's `set_epoch`, by its attributes having changed between two passes."""
        return _comparable_attributes(self._parts[path]) != self._noted[path]

    def _would_undo_users_call(self, path: str) -> bool:
        """Return whether the user sets this part's epoch, or that of a part inside it, to which it passes the call."""
        return any(other == path or other.startswith(f"{path}.") for other in self.set_by_user)


def _comparable_attributes(part: Any) -> dict[str, Any]:
    """Return the attributes in which a call to `set_epoch` would show: `epoch` if there is one, and otherwise all."""
    attributes = getattr(part, "__dict__", {})
    if type(attributes.get("epoch")) is int:
        return {"epoch": attributes["epoch"]}
    comparable = {}
    for name, value in attributes.items():
        if isinstance(value, int | str):
            comparable[name] = value
        else:
            comparable[name] = id(value)
    return comparable
