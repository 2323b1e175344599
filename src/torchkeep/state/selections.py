"""Entries that say how to treat an object: only some of its attributes or weights, or one for each rank."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from torchkeep.errors import UsageError, warn
from torchkeep.manifest.hashing import digest
from torchkeep.names import listed, matches
from torchkeep.state.wrappers import name_cleaner, unwrap
from torchkeep.tensors import fingerprints

_LARGEST_WATCHED_BUFFER = 1 << 20


class Attributes:
    def __init__(self, owner: object, names: tuple[str, ...]) -> None:
        self.owner, self.names = owner, names

    def present(self) -> dict[str, Any]:
        return {name: getattr(self.owner, name) for name in self.names if hasattr(self.owner, name)}

    def state_dict(self) -> dict[str, Any]:
        state = self.present()
        if absent := [name for name in self.names if name not in state]:
            raise UsageError(
                f"{type(self.owner).__name__} has no attribute {listed(absent)}. Correct the call to attributes()."
            )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self.owner, name, value)


def attributes(obj: object, *names: str) -> Attributes:
    """State held in plain attributes of `obj`, such as a hand-written EMA or a replay buffer that grows."""
    if not names or not all(isinstance(name, str) and "." not in name for name in names):
        raise UsageError('Name the attributes to save, as in attributes(ema, "shadow", "count").')
    frozen = getattr(getattr(obj, "__dataclass_params__", None), "frozen", False) or isinstance(obj, tuple)
    for name in names:
        if frozen or getattr(getattr(type(obj), name, None), "fset", True) is None:
            raise UsageError(f"{type(obj).__name__}.{name} is read-only, so it could not be restored. Leave it out.")
    return Attributes(obj, names)


class PerRank:
    def __init__(self, value: object) -> None:
        self.value = value


def per_rank(obj: object) -> PerRank:
    """An entry that differs between ranks. It may be `None` on some."""
    return obj if isinstance(obj, PerRank) else PerRank(obj)


class Subset:
    def __init__(self, module: nn.Module, names: frozenset[str]) -> None:
        self.wrapped, self.names = module, names
        self.module = module = unwrap(module)
        self._warned = False
        self._fingerprints: dict[str, str] = {}
        clean = name_cleaner(module)
        buffers = {clean(name): value for name, value in module.named_buffers(remove_duplicate=False)}
        self._buffers = {
            name: fingerprints.of_whole(value)
            for name, value in buffers.items()
            if name not in names
            and sum(part.nbytes for part in fingerprints.dense_parts(value)) <= _LARGEST_WATCHED_BUFFER
        }

    def select(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What to store. A frozen BatchNorm still updates its statistics, and then they are no part of the base."""
        return {
            name: value
            for name, value in state.items()
            if name in self.names or (name in self._buffers and fingerprints.of_whole(value) != self._buffers[name])
        }

    def base(self, state: Mapping[str, Any], stored: Collection[str]) -> str:
        """A fingerprint of all that is not stored, taken when first needed so that the base may load until then."""
        rest = sorted(name for name in state if name not in stored)
        for name in rest:
            if name not in self._fingerprints or name in self._buffers:
                self._fingerprints[name] = fingerprints.of_whole(state[name])
        return digest(" ".join(f"{name} {self._fingerprints[name]}" for name in rest).encode())

    def forget_base(self) -> None:
        self._fingerprints.clear()

    def warn_of_trainable_base(self, parameters: Mapping[str, nn.Parameter], path: str) -> None:
        if self._warned:
            return
        if left_out := [name for name, value in parameters.items() if value.requires_grad and name not in self.names]:
            self._warned = True
            warn(
                f"{path} leaves out parameters that are trainable: {listed(left_out)}. If they change, the run cannot "
                "be resumed. Freeze them, or add them to subset()."
            )


def subset(model: nn.Module, *patterns: str) -> Subset:
    """Store only the names under these prefixes or globs; with none, the buffers and what is trainable now.

    The rest is fingerprinted once, and a resume checks that it is the same.
    """
    if not isinstance(model, nn.Module) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError('subset() takes a module and patterns, as in subset(model, "head", "*.lora_*").')
    wrapped, model = model, unwrap(model)
    every = named_state(model)
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in every):
            raise UsageError(f"No name in the model matches {pattern!r}. It has {listed(every)}.")
    if patterns:
        return Subset(wrapped, frozenset(name for name in every if matches(name, patterns)))
    clean = name_cleaner(model)
    frozen = [clean(name) for name, value in model.named_parameters(remove_duplicate=False) if not value.requires_grad]
    names = frozenset(every).difference(frozen)
    if not names:
        raise UsageError("The model has no trainable parameter and no buffer. Call subset() after adding the adapter.")
    return Subset(wrapped, names)


def named_state(module: nn.Module) -> dict[str, Any]:
    clean = name_cleaner(module)
    return {clean(name): value for name, value in module.state_dict().items()}
