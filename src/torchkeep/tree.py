"""A saved tree is plain values and containers, `LazyTensor`s, and these."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchkeep.tensors.boxes import Shape
from torchkeep.tensors.layout import Spec
from torchkeep.tensors.lazy import LazyTensor


@dataclass(eq=False)
class Saved:
    """The state of something that is restored in place."""

    kind: str
    """"module", "optimizer", "generator" or "object"."""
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


@dataclass(eq=False)
class Array:
    """A NumPy array, stored as a tensor of the same bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: LazyTensor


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
    """For a tensor that is part of a larger one, the shape of that and its offset in it."""
    per_rank: bool = False


class Live:
    """Marks a place whose value is not stored, because the script builds it again."""


SEQUENCES = (list, tuple, set, frozenset, deque)
DICTS = (dict, OrderedDict, Counter, defaultdict)


def same_kind(container: Any, items: Any) -> Any:
    """A container like this one, with other items (pairs, for a dict)."""
    if isinstance(container, deque):
        return deque(items, container.maxlen)
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory, items)
    return type(container)(dict(items) if isinstance(container, dict) else items)


def nodes(saved: Any) -> Iterator[Any]:
    """Everything in a tree that is not a container, without looking inside it."""
    if type(saved) in DICTS or type(saved) in SEQUENCES:
        for item in saved.values() if isinstance(saved, dict) else saved:
            yield from nodes(item)
    else:
        yield saved


def child(path: str, key: object) -> str:
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"
