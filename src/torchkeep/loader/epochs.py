"""Call `set_epoch` on a sampler, unless the training loop does."""

from collections.abc import Iterable, Mapping
from typing import Any


class EpochSetter:
    """The loop's own calls are recognised by their trace: the sampler's attributes changed between two passes."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = {path: part for path, part in parts.items() if callable(getattr(part, "set_epoch", None))}
        self._seen: dict[str, dict[str, Any]] = {}
        self.set_by_user: set[str] = set()
        self.look()

    def look(self) -> None:
        """Take the attributes as they are now for our own doing."""
        self._seen = {path: _attributes(part) for path, part in self._parts.items()}

    def reset(self, set_by_user: Iterable[str]) -> None:
        self.set_by_user = set(set_by_user)
        self.look()

    def set_epoch(self, epoch: int) -> None:
        self.set_by_user |= {path for path, part in self._parts.items() if _attributes(part) != self._seen[path]}
        for path, part in self._parts.items():
            # An outer part passes the call inwards, where it would undo the user's.
            theirs = any(f"{other}.".startswith(f"{path}.") for other in self.set_by_user)
            if epoch and not theirs:
                part.set_epoch(epoch)
        self.look()


def _attributes(part: Any) -> dict[str, Any]:
    attributes = getattr(part, "__dict__", {})
    if type(attributes.get("epoch")) is int:
        return {"epoch": attributes["epoch"]}
    return {name: value if isinstance(value, int | str) else id(value) for name, value in attributes.items()}
