"""Notices a script that changes its state between a resume and the first batch, in the middle of an epoch.

The code at the top of an epoch runs again after such a resume. If it resets a sum, steps a scheduler or draws a random
number, the run goes on from a state that the unbroken run never had.

No `state_dict` is called here: it may talk to other ranks, or give another result each time.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from torchkeep.errors import warn_inexact
from torchkeep.names import listed
from torchkeep.state import live
from torchkeep.state.handlers import torchmetrics_private
from torchkeep.state.instances import attributes_of
from torchkeep.state.randomness import GlobalGenerators
from torchkeep.state.selections import Attributes, module_of
from torchkeep.state.unsaved_code import names_used_by
from torchkeep.state.unsaved_libraries import harmless_names, is_watched
from torchkeep.state.unsaved_marks import ObjectMark, TensorMark, is_indirect, is_same, marked_parts, packed, way_to
from torchkeep.state.wrappers import ModuleContents
from torchkeep.tree import child

_GENERATOR_NAMES = {"python": "Python's", "numpy": "NumPy's", "torch": "torch's", "accelerator": "the accelerator's"}
_MOST_OBJECTS = 2000
_MOST_ITEMS_NAMED = 100


class RestoredState:
    """Marks of the entries as a resume has left them.

    Parameters, optimizers and the settings of schedulers are not marked, since scripts change those on purpose.
    """

    def __init__(self, entries: Callable[[], Mapping[str, Any]]) -> None:
        self._entries = entries
        self._marks: dict[str, Any] | None = None
        self.mark()

    def mark(self) -> None:
        self._marks = _marks_of(self._entries())

    def forget(self) -> None:
        """The data is being read, so a further change may be training's."""
        self._marks = None

    def warn_of_changes(self) -> None:
        before = self._marks
        if before is None:
            return
        self.forget()
        now = _marks_of(self._entries())
        if changed := [path for path in before | now if not is_same(before.get(path), now.get(path))]:
            warn_inexact(
                f"The script has changed {listed(changed)} between resume() and its first batch, in the middle of an "
                "epoch, so the resume may not be exact. Unless that is meant, put what starts an epoch under "
                "`if loader.position == 0`, and any other such code before resume()."
            )


def _marks_of(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return a mark, by its path, for each value that the entries lead to."""
    marks: dict[str, Any] = {}
    seen: dict[int, object] = {}
    # `attributes()` and `subset()` are torchkeep's own objects, which marks pass over and `walk` does not.
    waiting = deque([*entries.items(), *live.walk(entries)])
    while waiting and len(seen) < _MOST_OBJECTS:
        path, holder = waiting.popleft()
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        if isinstance(holder, GlobalGenerators):
            marks |= {f"{_GENERATOR_NAMES[key]} random generator": state for key, state in holder.state_dict().items()}
            continue
        for value_path, value in _values_in(holder, path).items():
            for keys, part, mark in marked_parts(value, saved_ids=()):
                if is_indirect(keys) or isinstance(part, nn.Parameter):
                    continue
                if isinstance(mark, ObjectMark):
                    waiting.append((value_path + way_to(keys), part))
                else:
                    marks[value_path + way_to(keys)] = _of_values_alone(mark)
    return marks


def _values_in(holder: Any, path: str) -> dict[str, Any]:
    """Return, by path, what a resume restores of an object. Any other value is returned itself."""
    kind = live.kind_of(holder)
    if kind == "module":
        return _values_in_module(module_of(holder), path)
    if kind == "optimizer" or live.is_loader(holder):
        return {}
    if isinstance(holder, Attributes) or (isinstance(holder, dict) and len(holder) <= _MOST_ITEMS_NAMED):
        return {child(path, key): item for key, item in live.items_of(holder).items()}
    holder_class: type = type(holder)
    attributes = attributes_of(holder)
    if not attributes or not is_watched(holder_class):
        return {path: holder}
    return {f"{path}.{name}": attributes[name] for name in sorted(_restored_names(holder))}


def _values_in_module(module: nn.Module, path: str) -> dict[str, Any]:
    contents = ModuleContents(module, with_state=False)
    values: dict[str, Any] = {f"{path}.{name}": slot.get() for name, slot in contents.buffers.items()}
    for prefix, metric in torchmetrics_private.running_values(contents).items():
        values |= {f"{path}.{prefix}{name}": value for name, value in metric["values"].items()}
    return values


def _restored_names(holder: object) -> set[str]:
    """Return the attributes that the object's own code mentions as it saves and loads, or else all."""
    holder_class: type = type(holder)
    names = attributes_of(holder).keys() - harmless_names(holder_class)
    if isinstance(holder, LRScheduler):
        return names & {"last_epoch", "_schedulers"}
    mentioned = names & names_used_by(holder, "state_dict", "load_state_dict")
    return mentioned or names


def _of_values_alone(mark: Any) -> Any:
    """Return a mark that is the same if the values are, even after a write in place, and even if one is NaN."""
    if isinstance(mark, TensorMark):
        return mark.shape, mark.values
    if isinstance(mark, dict | list):
        return packed([mark])
    return mark
