"""The inert stand-in for an object whose class a file names."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Record:
    """An object's class name and contents, with none of its behaviour.

    Reading a checkpoint never runs code that the file names, so an object of a class that torchkeep does not know
    comes back as a record. Its fields can be read as attributes too.

    Example:
        >>> torch.save(nn.Linear(3, 2), "whole_module.pt")
        >>> record = tk.read("whole_module.pt")
        >>> record.class_name
        'torch.nn.modules.linear.Linear'
        >>> record.in_features, record.fields["out_features"]
        (3, 2)
    """

    class_name: str
    fields: dict[Any, Any] = field(default_factory=dict)
    args: tuple[Any, ...] = ()
    """The arguments that the object would have been built from."""

    def __getattr__(self, name: str) -> Any:
        # While a record is being copied, it has no attributes yet, and `self.fields` would lead back here.
        attributes = vars(self)
        # A file must not get to define `__deepcopy__` and its like.
        if name.startswith("__") or name not in attributes.get("fields", ()):
            raise AttributeError(f"the record of {attributes.get('class_name')} has no field {name!r}")
        return self.fields[name]
