"""Which of this process's sessions is writing where. File locks do not keep those apart."""

import os
import weakref
from typing import Protocol


class InFlight(Protocol):
    step: int | None
    """That of its latest save."""

    def wait(self) -> None: ...


writers_by_place: "weakref.WeakValueDictionary[str, InFlight]" = weakref.WeakValueDictionary()
"""The writer that last began a write in each directory, by `place_of`."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=writers_by_place.clear)
