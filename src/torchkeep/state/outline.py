"""One pass over a model, in place of the several that torch's own methods would make for a save."""

from typing import Any

from torch import nn

from torchkeep.state.wrappers import name_cleaner, wrapped_child_of
from torchkeep.tensors import shards

FIRST_VERSION = {"version": 1}
_SAVE_METHODS = {name: getattr(nn.Module, name) for name in ("state_dict", "_save_to_state_dict", "get_extra_state")}


class Outline:
    """All names are without wrappers. A tied parameter has each of its names."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self.parameters: dict[str, nn.Parameter] = {}
        self._state: dict[str, Any] = {}
        self._versions: dict[str, Any] = {}
        self._is_plain = True
        self._traits: dict[type, tuple[str | None, bool, bool]] = {}
        self._visit(root, "")

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What `state_dict` gives, and the versions of the modules that are past their first."""
        if self._is_plain:
            return self._state, self._versions
        clean, own = name_cleaner(self._root), self._root.state_dict()
        versions = getattr(own, "_metadata", {})
        return (
            {clean(name): item for name, item in own.items()},
            {clean(name): dict(version) for name, version in versions.items() if version != FIRST_VERSION},
        )

    def _visit(self, module: nn.Module, prefix: str) -> None:
        kind: type = type(module)
        wrapped, is_plain, is_fsdp = self._traits.get(kind) or self._traits.setdefault(kind, _traits(kind))
        if is_fsdp:
            shards.settle_one(module)
        own = module.__dict__
        if not is_plain or own["_state_dict_hooks"] or own.get("_state_dict_pre_hooks"):
            self._is_plain = False
        if "state_dict" in own or "_save_to_state_dict" in own:
            self._is_plain = False
        if module._version != 1:
            self._versions[prefix[:-1]] = {"version": module._version}
        for name, parameter in module._parameters.items():
            if parameter is not None:
                self.parameters[prefix + name] = self._state[prefix + name] = parameter
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                self._state[prefix + name] = buffer
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, prefix if name == wrapped else f"{prefix}{name}.")


def _traits(kind: type) -> tuple[str | None, bool, bool]:
    is_plain = all(getattr(kind, name) is method for name, method in _SAVE_METHODS.items())
    return (
        wrapped_child_of(kind),
        is_plain,
        any(base.__module__.startswith("torch.distributed.fsdp") for base in kind.__mro__),
    )
