"""The saved tree: a checkpoint's contents with no tensor read yet, and the way to walk them.

A saved tree is made of plain values and containers, `LazyTensor`s, `Record`s, and the classes of this file.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchkeep.record import Record
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.data_file import Spec
from torchkeep.tensors.lazy import LazyTensor


@dataclass(eq=False)
class Saved:
    """The state of an object that is restored in place, such as a module or an optimizer."""

    kind: str
    """One of "module", "optimizer", "generator" and "object"."""
    class_name: str
    state: Any
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Instance:
    """A value of one of the user's classes."""

    kind: str
    class_name: str
    contents: Any


@dataclass(eq=False)
class Trainable:
    """A tensor outside any module that requires a gradient, or is a `Parameter`."""

    tensor: Any
    parameter: bool
    requires_grad: bool
    changed: bool = False
    """Whether training has changed `requires_grad`. If not, a live tensor keeps the flag that the script gave it."""


@dataclass(eq=False)
class Flattened:
    """A tensor of a subclass, as the parts and the context that torch's flatten protocol gives."""

    class_name: str
    dtype: torch.dtype
    shape: Shape
    stride: Shape
    parts: dict[str, Any]
    context: Any
    shard: Box | None = None
    """Where one rank's shard lies in `shape`, if the parts are those of that shard alone."""


PLAIN_SHARD = "torch:Tensor"
"""The class of a `Flattened` shard that is a plain tensor, though other ranks may have quantised theirs."""


class FlattenedRecord(Record):
    """What `read` gives for a tensor subclass that it cannot build: its parts, and its context under "context"."""

    def __init__(self, node: Flattened, fields: dict[str, Any]) -> None:
        super().__init__(node.class_name.replace(":", "."), fields)
        vars(self)["node"] = node


@dataclass(eq=False)
class Reference:
    """A second place that holds the same object as an earlier one. Both are paths from where `attributes()` began."""

    place: str
    target: str


@dataclass(eq=False)
class Array:
    """A NumPy array, stored as a tensor of the same bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: LazyTensor

    def load(self) -> np.ndarray[Any, Any]:
        data = self.data.load().contiguous().reshape(-1).view(torch.uint8)
        return np.ndarray(self.shape, self.dtype, data.numpy())


@dataclass(eq=False)
class Assembled:
    """A value that is built from tensors once they have been read, such as a sparse tensor."""

    build: Callable[..., Any]
    parts: list[Any]


@dataclass
class Captured:
    """One entry on its way to a file. `value` is a copy, as tagged JSON; the tensors are still the live ones."""

    value: Any = None
    specs: list[Spec] = field(default_factory=list)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    shards: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    """For each tensor that is part of a larger one, the shape of the whole and the part's offset in it."""
    pieces: dict[str, str] = field(default_factory=dict)
    """For each tensor that is one of this rank's several parts of a larger one, the name of that one."""
    holders: int = 1
    """How many ranks have to write for those larger tensors to be whole."""
    devices: set[torch.device] = field(default_factory=set)
    """Those that its tensors are on, other than the CPU."""
    per_rank: bool = False
    requires: set[str] = field(default_factory=set)
    """The features that a reader needs in order to decode `value`."""


@dataclass(eq=False)
class Live:
    """Marks a place whose value is not stored, because the script builds it again."""

    description: str = ""
    """What was there, if a restore is to check that the script has built the same."""


SEQUENCES = (list, tuple, set, frozenset, deque)
DICTS = (dict, OrderedDict, Counter, defaultdict)


def detail(saved: Saved, key: str, kind: type) -> Any:
    """Return a list or a dict from an object's details. It is empty if the checkpoint has none under that key."""
    value = saved.details.get(key)
    if isinstance(value, kind):
        return value
    return kind()


def contents_of(node: Any) -> Any:
    """Return what a node that stands for an object holds: its state or its fields. Any other node is returned as is."""
    if isinstance(node, Saved):
        return node.state
    if isinstance(node, Instance):
        return node.contents
    if isinstance(node, Record):
        return node.fields
    return node


def children(node: Any) -> Mapping[Any, Any]:
    """Return what a node holds, by key or by position. A tensor or a plain value holds nothing.

    The children of a node that stands for an object are those of its state or fields.
    """
    contents = contents_of(node)
    if isinstance(contents, Mapping):
        return contents
    if isinstance(contents, SEQUENCES):
        return dict(enumerate(contents))
    return {}


def nodes(tree: Any) -> Iterator[Any]:
    """Yield everything in a tree that is not a plain container. An object is yielded whole, and not entered."""
    if type(tree) in DICTS or type(tree) in SEQUENCES:
        for node in children(tree).values():
            yield from nodes(node)
    else:
        yield tree


def key_text(key: object) -> str:
    """Spell a key as a segment of a dotted name. Python 2 wrote its keys as bytes."""
    if isinstance(key, bytes):
        return key.decode(errors="replace")
    return str(key)


def dotted(path: str, name: str) -> str:
    """Add a segment to a dotted path. The path of the whole tree is empty."""
    if not path:
        return name
    return f"{path}.{name}"


def child(path: str, key: object) -> str:
    """Return the path of what `path` holds under `key`, as in `model.bias` or `layers[0]`."""
    if isinstance(key, str):
        return f"{path}.{key}"
    return f"{path}[{key!r}]"


def as_tensor(value: Any) -> Any:
    """Return a NumPy array as a tensor, if torch has its dtype and nothing has to be read. Return all else as is."""
    if isinstance(value, Array):
        data = value.data
        if data.shape == value.shape and str(data.dtype) == f"torch.{value.dtype}":
            return data
    if isinstance(value, np.ndarray):
        with suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
    return value


def same_kind(container: Any, items: Any) -> Any:
    """Return a container of the same kind with other items. For a dict, the items are pairs."""
    if isinstance(container, deque):
        return deque(items, container.maxlen)
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, items)
    if isinstance(container, dict):
        return type(container)(dict(items))  # a Counter would count the pairs
    return type(container)(items)
