"""What stands in for an object whose class a file names."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Record:
    """An object's class name and contents, with none of its behaviour. Fields can be read as attributes too."""

    class_name: str
    fields: dict[Any, Any] = field(default_factory=dict)
    args: tuple[Any, ...] = ()
    """What the object would have been built from."""

    def __getattr__(self, name: str) -> Any:
        # A file must not get to define `__deepcopy__` and its like.
        if name.startswith("__") or name not in vars(self).get("fields", ()):
            raise AttributeError(f"the record of {vars(self).get('class_name')} has no field {name!r}")
        return self.fields[name]
