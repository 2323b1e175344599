"""The weights of a TorchScript module. Its code is searched as text, for which attributes they are."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torchkeep.errors import UnsupportedError
from torchkeep.foreign.spans import Span
from torchkeep.record import Record
from torchkeep.storage.store import Location
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Assembled

MAX_NAME_BYTES = 16 << 20
"""Of all attributes' full names together. A shared submodule has one for each way to reach it."""
_CLASS = re.compile(r"^class (\w+)\(Module\):\n +__parameters__ = (.*)\n +__buffers__ = (.*)", re.MULTILINE)


def state_dict(root: Any, members: Mapping[str, Span], location: Location) -> dict[str, Any]:
    declared = _declared(members)
    weights: dict[str, Any] = OrderedDict()
    pending, room = [("", root)] if isinstance(root, Record) else [], MAX_NAME_BYTES
    while pending:
        prefix, module = pending.pop()
        # Early releases did not declare buffers, so there every tensor counts.
        names, children = declared.get(module.class_name, module.fields), []
        for name, value in module.fields.items():
            if type(name) is not str:
                name = ""
            room -= len(prefix) + len(name) + 16
            if room < 0:
                raise UnsupportedError(f"{location} has more submodules than can be read. Save its state dict instead.")
            if isinstance(value, Record):
                children.append((f"{prefix}{name}.", value))
            elif isinstance(value, LazyTensor | Assembled) and name in names:
                weights[prefix + name] = value
        # With its own __getstate__, only a module's code knows which tensor is which. They are kept, without names.
        if list(module.fields) == ["state"] and set(names) - {"state"}:
            weights[f"{prefix}state"] = module.fields["state"]
        pending += reversed(children)
    if not weights and any(name.startswith("constants/") for name in members):
        raise UnsupportedError(
            f"{location} is a frozen TorchScript module: its weights are constants without names. "
            "Use the file from before it was frozen."
        )
    return weights


def _declared(members: Mapping[str, Span]) -> dict[str, Any]:
    """The names of each class's parameters and buffers."""
    declared = {}
    for path, span in members.items():
        if path.startswith("code/") and path.endswith(".py"):
            module = path.removeprefix("code/").removesuffix(".py").replace("/", ".")
            for name, parameters, buffers in _CLASS.findall(span.contents().decode(errors="replace")):
                declared[f"{module}.{name}"] = set(re.findall(r'"([^"]*)"', parameters + buffers))
    return declared
