"""Entries that say how to treat an object: only some of its attributes or weights, or one for each rank."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchkeep import torch_private
from torchkeep.errors import UsageError, warn_inexact
from torchkeep.manifest.hashing import digest
from torchkeep.names import as_names, listed, matches
from torchkeep.state import four_bit, instances
from torchkeep.state.engine_weights import EngineWeights
from torchkeep.state.following import Following
from torchkeep.state.resized_embeddings import resized_embeddings
from torchkeep.state.wrappers import name_cleaner, unwrap
from torchkeep.tensors import fingerprints, raw

_LARGEST_WATCHED_BUFFER = 1 << 20
"""A subset hashes its base's buffers up to this many bytes at every save, to see whether training has changed them."""


class Attributes:
    """Gives plain attributes of an object a `state_dict`. `attributes()` returns one."""

    def __init__(self, owner: object, names: tuple[str, ...], skip: Sequence[str] = ()) -> None:
        self.owner = owner
        self.skip = skip
        self.takes_all = not names
        self._listed = names

    @property
    def names(self) -> tuple[str, ...]:
        """The attributes that are saved. If none were listed, they are those that the object has at this moment."""
        return self._listed or tuple(self.present())

    def following(self, path: str) -> Following:
        """Begin a walk through the data, for an entry at this path."""
        following = Following(path, self.skip, has_live_objects=True)
        following.note(self.owner, path)
        if self.takes_all:
            following.depth = 1
        return following

    def present(self) -> dict[str, Any]:
        """Return the attributes to save that the object has at this moment."""
        if not self.takes_all:
            return {name: getattr(self.owner, name) for name in self._listed if hasattr(self.owner, name)}
        if isinstance(self.owner, nn.Module):
            data = torch_private.attributes_of_module(self.owner)
        else:
            data = instances.fields_of(self.owner)
        following = self.following("")
        return {name: value for name, value in data.items() if not following.skips("", name)}

    def state_dict(self) -> dict[str, Any]:
        state = self.present()
        if absent := [name for name in self._listed if name not in state]:
            raise UsageError(
                f"{type(self.owner).__name__} has no attribute {listed(absent)}. Correct the call to attributes()."
            )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.takes_all and not isinstance(self.owner, nn.Module):
            instances.set_fields(self.owner, dict(state))  # they were read from the object itself, past any property
            return
        for name, value in state.items():
            setattr(self.owner, name, value)


def attributes(obj: object, *names: str, skip: str | Iterable[str] = ()) -> Attributes:
    """Save and restore plain attributes of `obj`, such as those of a hand-written EMA or an environment.

    With no names, that is all of its data, followed into the objects that it holds. Functions, locks and loggers are
    left as the script built them.

    Args:
        skip: Attributes to leave out, by their name at any depth or by a dotted path from `obj`. Globs work too.

    Example:
        >>> class Counter:
        ...     tokens = 0
        >>> counter = Counter()
        >>> counter.tokens = 512
        >>> with tk.Checkpointer("run", {"counter": tk.attributes(counter, "tokens")}) as ckpt:
        ...     _ = ckpt.save(1)
        >>> counter = Counter()
        >>> with tk.Checkpointer("run", {"counter": tk.attributes(counter, "tokens")}) as ckpt:
        ...     _ = ckpt.resume()
        >>> counter.tokens
        512
    """
    if not all(isinstance(name, str) and "." not in name for name in names):
        raise UsageError('Name the attributes to save, as in attributes(ema, "shadow", "count").')
    for name in names:
        if _is_read_only(obj, name):
            raise UsageError(f"{type(obj).__name__}.{name} is read-only, so it could not be restored. Leave it out.")
    has_only_attributes = instances.is_plain_class(type(obj)) or instances.has_fields(obj)
    if not names and (isinstance(obj, Optimizer) or not has_only_attributes):
        raise UsageError(
            f"A {type(obj).__name__} keeps data outside its plain attributes, so attributes() cannot take all of it. "
            "Make it an entry itself, or name the attributes to save."
        )
    return Attributes(obj, names, as_names("skip=", skip))


def _is_read_only(obj: object, name: str) -> bool:
    descriptor = getattr(type(obj), name, None)
    is_property_without_setter = getattr(descriptor, "fset", True) is None
    return instances.is_frozen(obj) or isinstance(obj, tuple) or is_property_without_setter


class PerRank:
    """Marks an entry of which each rank has its own. `per_rank()` returns one."""

    def __init__(self, value: object) -> None:
        self.value = value


def per_rank(obj: object) -> PerRank:
    """Mark an entry that differs between ranks, so that each rank gets its own back. It may be `None` on some.

    Example:
        >>> seen = {"samples": 96}
        >>> with tk.Checkpointer("run", {"model": nn.Linear(2, 2), "seen": tk.per_rank(seen)}) as ckpt:
        ...     _ = ckpt.save(1)
        >>> tk.read("run")["seen"]
        {'samples': 96}
    """
    if isinstance(obj, PerRank):
        return obj
    return PerRank(obj)


class Subset:
    """The names of a model that are stored. The rest is its base. `subset()` returns one."""

    def __init__(self, module: nn.Module, names: frozenset[str]) -> None:
        self.wrapped = module
        self.module = unwrap(module)
        self.names = names
        self._resized = resized_embeddings(self.module)
        """These are stored too. They are not among the `names`, so a checkpoint that lacks them still resumes."""
        self._warned = False
        self._base_fingerprints: dict[str, str] = {}
        self._base_samples: dict[str, str] | None = None
        """Fingerprints of a few elements of each frozen parameter, from when training began."""
        self._watched_buffers: dict[str, str] = {}
        """The fingerprints that the small buffers of the base had at the start."""
        clean = name_cleaner(self.module)
        for wrapped_name, buffer in self.module.named_buffers(remove_duplicate=False):
            name = clean(wrapped_name)
            if name in names:
                continue
            if sum(part.nbytes for part in fingerprints.dense_parts(buffer)) <= _LARGEST_WATCHED_BUFFER:
                self._watched_buffers[name] = fingerprints.of_whole(buffer)

    def select(self, state: Mapping[str, Any], reshaped: Collection[str]) -> dict[str, Any]:
        """Return the part of the model's state that is to be stored.

        A frozen BatchNorm still updates its statistics. Once it has, they are stored, and are no part of the base.
        The same goes for the buffers that training has `reshaped`, and for a weight that an adapter was merged into.
        """
        names = self.names.union(reshaped, self._resized, self._changed_parameters())
        return {name: value for name, value in state.items() if name in names or self._has_changed(name, value)}

    def note_base(self) -> None:
        """Take the frozen parameters as they are now for the base, unless that has been done."""
        if self._base_samples is None:
            self._base_samples = self._sample_base()

    def _sample_base(self) -> dict[str, str]:
        """Hashing all of it at each save would cost more than the save. Sharded and packed weights are left out."""
        clean, plain = name_cleaner(self.module), {}
        for name, value in self.module.named_parameters(remove_duplicate=False):
            is_whole = type(value) is nn.Parameter and not hasattr(value, "ds_id")  # DeepSpeed marks what it shards
            if is_whole and clean(name) not in self.names and raw.can_fill(value) and value.numel():
                plain[clean(name)] = value.detach()
        return dict(zip(plain, fingerprints.of_samples(list(plain.values())), strict=True))

    def _changed_parameters(self) -> list[str]:
        if self._base_samples is None:
            return []
        first = self._base_samples
        return [name for name, samples in self._sample_base().items() if first.get(name, samples) != samples]

    def _has_changed(self, name: str, value: object) -> bool:
        return name in self._watched_buffers and fingerprints.of_whole(value) != self._watched_buffers[name]

    def base(self, state: Mapping[str, Any], stored: Collection[str]) -> str:
        """Return a fingerprint of all that is not stored.

        Each weight is hashed once, when that is first needed, so the script may load the base until then.
        """
        self.note_base()
        base_names = sorted(name for name in state if name not in stored)
        for name in base_names:
            if name not in self._base_fingerprints or name in self._watched_buffers:
                self._base_fingerprints[name] = fingerprints.of_whole(state[name])
        return digest(" ".join(f"{name} {self._base_fingerprints[name]}" for name in base_names).encode())

    def forget_base(self) -> None:
        self._base_fingerprints.clear()
        self._base_samples = None

    def warn_of_trainable_base(self, parameters: Mapping[str, nn.Parameter], path: str) -> None:
        if self._warned:
            return
        left_out = [name for name, value in parameters.items() if value.requires_grad and name not in self.names]
        if left_out:
            self._warned = True
            warn_inexact(
                f"{path} leaves out parameters that are trainable: {listed(left_out)}. A resume may lose what "
                "training does to them. Freeze them, or add them to subset()."
            )


def subset(model: nn.Module, *patterns: str) -> Subset:
    """Store only the part of a model that is under these prefixes or globs.

    With no patterns, that is the buffers and whatever is trainable at this call. The rest is fingerprinted once, and a
    resume checks that it is the same. A PEFT model also keeps embeddings that were resized for new tokens.

    Example:
        >>> model = nn.ModuleDict({"base": nn.Linear(4, 4).requires_grad_(False), "head": nn.Linear(4, 2)})
        >>> with tk.Checkpointer("run", {"model": tk.subset(model, "head")}) as ckpt:
        ...     _ = ckpt.save(1)
        >>> list(tk.read("run")["model"])
        ['head.weight', 'head.bias']
    """
    if not isinstance(model, nn.Module) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError('subset() takes a module and patterns, as in subset(model, "head", "*.lora_*").')
    wrapped, model = model, unwrap(model)
    all_names = list(named_state(model))
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in all_names):
            raise UsageError(f"No name in the model matches {pattern!r}. It has {listed(all_names)}.")
    if patterns:
        return Subset(wrapped, frozenset(name for name in all_names if matches(name, patterns)))
    clean = name_cleaner(model)
    frozen = [clean(name) for name, value in model.named_parameters(remove_duplicate=False) if not value.requires_grad]
    names = frozenset(all_names).difference(frozen, four_bit.statistics_of(all_names, frozen))
    if not names:
        raise UsageError("The model has no trainable parameter and no buffer. Call subset() after adding the adapter.")
    return Subset(wrapped, names)


def module_of(value: nn.Module | Subset) -> nn.Module:
    """Return the module that an entry stands for, without any wrappers at its top."""
    if isinstance(value, Subset):
        return value.module
    return unwrap(value)


def wrapped_module_of(value: nn.Module | Subset) -> nn.Module:
    """Return the module as the script gave it."""
    if isinstance(value, Subset):
        return value.wrapped
    return value


def named_state(module: nn.Module) -> dict[str, Any]:
    """Return the module's `state_dict`, under names without wrappers. Under ZeRO-3 it has shards."""
    clean = name_cleaner(module)
    return EngineWeights(module).substitute({clean(name): value for name, value in module.state_dict().items()})
