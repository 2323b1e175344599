"""How the script built its modules, so that what training changes can be told from what the script sets up.

A `state_dict` has no `requires_grad`, no non-persistent buffer, and no word on whether a buffer may change its form.
Each is stored only once training has changed it. Otherwise it is set-up, which the script is free to change.
"""

import weakref
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn

from torchkeep import torch_private
from torchkeep.manifest.hashing import digest
from torchkeep.state.wrappers import BufferSlot, ModuleContents
from torchkeep.tensors import fingerprints, raw, shards, subclasses

_LARGEST_COPIED_BUFFER = 1 << 20
"""Up to this many bytes, a buffer's first values are kept, so that a running job can go back to an early checkpoint."""


class FirstValue(NamedTuple):
    """What a non-persistent buffer held at the start."""

    fingerprint: str
    tensor: "weakref.ref[torch.Tensor] | None"
    """It is `None` if the buffer was."""
    copy: torch.Tensor | None


class ModuleBaseline:
    """One model as it was built, and the names of what training has changed in it since.

    A name stays among the changed ones even if its value changes back.

    Args:
        has_trained: Whether training began before this. Then a buffer that has been written to may have changed.
    """

    def __init__(self, contents: ModuleContents, has_trained: bool = False) -> None:
        self.flags = {name: parameter.requires_grad for name, parameter in contents.parameters.items()}
        self._forms = {name: _form_of(slot.get()) for name, slot in contents.buffers.items()}
        self._precision = _precision_of(contents)
        self.first_values = {
            name: _first_value(slot.get()) for name, slot in contents.buffers.items() if not slot.is_persistent
        }
        self.changed_flags: set[str] = set()
        self.changed_buffers: set[str] = set()
        """The non-persistent buffers whose values have changed."""
        self.replaced_buffers: set[str] = set()
        """Those of them that are other tensors now, and the persistent buffers that are new or have another form."""
        self.is_settled = False
        """Whether the model has been saved or restored. Until then, the script may still be setting it up."""
        if has_trained:
            self.changed_buffers = {name for name in self.first_values if was_written(contents.buffers[name].get())}

    def note_changes(self, contents: ModuleContents) -> None:
        self.is_settled = True
        for name, parameter in contents.parameters.items():
            if parameter.requires_grad != self.flags.get(name):
                self.changed_flags.add(name)
        for name, slot in contents.buffers.items():
            if not slot.is_persistent:
                self._note_values(name, slot)
            elif self._has_other_form(name, slot.get(), contents):
                self.replaced_buffers.add(name)

    def fingerprint_of_unchanged(self, changed: Collection[str]) -> str:
        """Return one fingerprint of the non-persistent buffers that are not among these, or "" if there is none."""
        pairs = [f"{name} {first.fingerprint}" for name, first in self.first_values.items() if name not in changed]
        if not pairs:
            return ""
        return digest(" ".join(sorted(pairs)).encode())

    def _has_other_form(self, name: str, buffer: torch.Tensor | None, contents: ModuleContents) -> bool:
        if name not in self._forms:
            return buffer is not None
        first, now = self._forms[name], _form_of(buffer)
        if first is None or now is None or first[0] != now[0]:
            return first != now
        is_cast_with_the_model = first[1].is_floating_point and self._precision != _precision_of(contents)
        return first[1] != now[1] and not is_cast_with_the_model

    def _note_values(self, name: str, slot: BufferSlot) -> None:
        buffer = slot.get()
        first = self.first_values.get(name, _NO_TENSOR)
        # The values are hashed, since a tensor's count of changes misses those made through `.data`.
        if name not in self.changed_buffers and _fingerprint(buffer) == first.fingerprint:
            return
        self.changed_buffers.add(name)
        if first.tensor is None or first.tensor() is not buffer:
            self.replaced_buffers.add(name)


class Baseline:
    """Holds the baseline of each module of one session's state, and the flag of each tensor outside them."""

    def __init__(self) -> None:
        # Both go by id. The weak reference tells whether the id still belongs to the same object.
        self._modules: dict[int, tuple[weakref.ref[nn.Module], ModuleBaseline]] = {}
        self._flags: dict[int, tuple[weakref.ref[torch.Tensor], bool | None]] = {}
        """For a tensor, its first `requires_grad`, or `None` once training has changed that."""
        self._has_used_flags = False

    def note_module(self, module: nn.Module, has_trained: bool) -> None:
        """Take the module as built, unless it has been saved or restored already."""
        known = self._known(module)
        if known is None or not known.is_settled:
            contents = ModuleContents(module, with_state=False)
            self._modules[id(module)] = weakref.ref(module), ModuleBaseline(contents, has_trained)

    def note_tensor(self, tensor: torch.Tensor) -> None:
        if not self._has_used_flags:
            self._flags[id(tensor)] = weakref.ref(tensor), tensor.requires_grad

    def of(self, module: nn.Module, contents: ModuleContents) -> ModuleBaseline:
        """Return a module's baseline. One that is seen for the first time is taken as built."""
        baseline = self._known(module)
        if baseline is None:
            baseline = ModuleBaseline(contents)
            self._modules[id(module)] = weakref.ref(module), baseline
        return baseline

    def flag_has_changed(self, tensor: torch.Tensor) -> bool:
        """Tell whether training has changed `requires_grad` of a tensor that no module holds."""
        self._has_used_flags = True
        reference, first_flag = self._flags.get(id(tensor), (None, None))
        if reference is None or reference() is not tensor or first_flag == tensor.requires_grad:
            return False
        self._flags[id(tensor)] = reference, None
        return True

    def restore_flag(self, tensor: torch.Tensor, requires_grad: bool) -> None:
        """Give such a tensor the flag that training had changed it to."""
        self._has_used_flags = True
        self._flags[id(tensor)] = weakref.ref(tensor), None
        tensor.requires_grad_(requires_grad)

    def _known(self, module: nn.Module) -> ModuleBaseline | None:
        reference, baseline = self._modules.get(id(module), (None, None))
        if reference is None or reference() is not module:
            return None
        return baseline


def has_values(tensor: torch.Tensor) -> bool:
    """Tell whether a buffer has values that can be hashed and stored."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
        return False
    local = shards.local(tensor)
    return raw.is_ordinary(local) or subclasses.can_flatten(local)


def was_written(tensor: torch.Tensor | None) -> bool:
    """Tell whether anything has been written into the tensor since it was allocated."""
    if tensor is None or not has_values(tensor):
        return False
    return tensor.is_inference() or torch_private.change_count(tensor) > 0


_NO_TENSOR = FirstValue("", None, None)


def _first_value(buffer: torch.Tensor | None) -> FirstValue:
    if buffer is None:
        return _NO_TENSOR
    copy = None
    if raw.can_fill(buffer) and buffer.nbytes <= _LARGEST_COPIED_BUFFER:
        copy = buffer.detach().clone()
    return FirstValue(_fingerprint(buffer), weakref.ref(buffer), copy)


def _fingerprint(buffer: torch.Tensor | None) -> str:
    if buffer is None or not has_values(buffer):
        return _NO_TENSOR.fingerprint
    return fingerprints.of_whole(buffer)


def _form_of(buffer: torch.Tensor | None) -> tuple[torch.Size, torch.dtype] | None:
    if buffer is None or nn.parameter.is_lazy(buffer) or buffer.is_nested:
        return None
    return buffer.shape, buffer.dtype


def _precision_of(contents: ModuleContents) -> torch.dtype | None:
    return next((each.dtype for each in contents.parameters.values() if each.dtype.is_floating_point), None)
