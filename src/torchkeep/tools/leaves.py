"""A checkpoint of any format as a flat list of named tensors and values, with no tensor read."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from torchkeep.catalog.listing import CheckpointInfo, StoredCheckpoint
from torchkeep.checkpoint.opening import is_ours, locate, newest_at, saved_entry
from torchkeep.foreign import formats
from torchkeep.foreign.documents import parse_json
from torchkeep.manifest.index import read_index
from torchkeep.record import Record
from torchkeep.state.decode import decode
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Store
from torchkeep.tensors.chunked import ChunkedTensor, ChunkFile
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.elements import dtype_name
from torchkeep.tree import Array, Assembled, Instance, Live, Saved, Trainable, nodes

_MODULE_GROUPS = ("_parameters", "_buffers", "_modules")
_SCALARS = (bool, int, float, str, type(None))


class Leaf(NamedTuple):
    entry: str
    value: Any
    detail: bool = False
    """It is something that only torchkeep records, such as a module's class."""


Leaves = dict[str, Leaf]
"""By full dotted name."""


@dataclass(frozen=True)
class Contents:
    label: str
    format: str
    checksums: bool
    ranks: list[Leaves]
    """One for each rank where they saved different things; otherwise just one."""
    config: Any = None
    classes: frozenset[str] = field(default_factory=frozenset)
    committed: StoredCheckpoint | None = None


def contents(source: PathLike | CheckpointInfo, options: Mapping[str, Any] | None = None) -> Contents:
    store = locate(source, options)
    if not is_ours(store):
        parsed = formats.parse(store)
        label, ranks = str(store.location()), [leaves(parsed.tree)]
        return Contents(label, parsed.format, parsed.checksums, ranks, _config_in(store), parsed.classes)
    found = newest_at(store)
    entries = {name: _by_rank(found, name) for name in found.manifest.entries}
    trees = [
        {name: held[rank % len(held)] for name, held in entries.items()}
        for rank in range(max(map(len, entries.values()), default=1))
    ]
    ranks = [leaves(tree["model"] if found.manifest.bare else tree) for tree in trees]
    return Contents(str(found.path), "torchkeep", True, ranks, found.manifest.config, committed=found)


def leaves(tree: Any, name: str = "") -> Leaves:
    """A list of plain numbers or strings is one leaf."""
    found: Leaves = {}
    pending: list[tuple[str, str, Any, bool]] = [(name, name, tree, False)]
    while pending:
        entry, path, node, detail = pending.pop()
        while isinstance(node, Trainable):
            node = node.tensor
        if inside := list(_inside(node)):
            for key, item, own in reversed(inside):
                inner = path if key is None else f"{path}.{key}" if path else key
                pending.append((entry or inner, inner, item, detail or own))
            continue
        # Keys such as 1 and "1" are spelled alike.
        unique, count = path, 1
        while unique in found:
            count += 1
            unique = f"{path}#{count}"
        found[unique] = Leaf(entry, _as_tensor(node), detail)
    return found


def stored_in(value: Any) -> Iterator[LazyTensor]:
    """The tensors that loading a leaf would read."""
    for node in nodes(value):
        if isinstance(node, LazyTensor):
            yield node
        elif isinstance(node, Array):
            yield node.data
        elif isinstance(node, Assembled):
            for leaf in leaves(node.parts).values():
                yield from stored_in(leaf.value)


def loaded(value: Any) -> Any:
    """A leaf's value, in memory."""
    if isinstance(value, LazyTensor):
        return value.load()
    if isinstance(value, Array):
        data = value.data.load().contiguous().reshape(-1).view(torch.uint8).numpy()
        return np.ndarray(value.shape, value.dtype, data)
    if isinstance(value, Assembled):
        return _as_tensor(value.build(*map(_loaded_part, value.parts)))
    return value


def described(value: Any) -> str:
    """A leaf's value in a few words, with nothing read."""
    if isinstance(value, LazyTensor | torch.Tensor | Array):
        return f"{dtype_name(value.dtype)} {tuple(value.shape)}"
    if isinstance(value, Assembled | Live):
        return "a value made of tensors" if isinstance(value, Assembled) else "not stored"
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length():,} bits"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _loaded_part(part: Any) -> Any:
    return type(part)(map(_loaded_part, part)) if type(part) in (list, tuple) else loaded(part)


def _inside(node: Any) -> Iterator[tuple[str | None, Any, bool]]:
    """The key of each child (`None` if it adds nothing to the name), the child, and whether it is a detail."""
    if isinstance(node, Saved | Instance):
        yield None, node.state if isinstance(node, Saved) else node.contents, False
        yield "(class)", node.class_name, True
        if isinstance(node, Saved) and node.details:
            yield "(details)", node.details, True
    elif isinstance(node, Record):
        yield "(class)", node.class_name, False
        if node.args:
            yield "(args)", node.args, False
        for at, (key, item) in enumerate(node.fields.items()):
            # A pickled module's tensors get the names that its state dict would give them.
            if key not in _MODULE_GROUPS or not isinstance(item, dict):
                yield _spelled(key, at), item, False
            elif item:
                yield None, item, False
    elif isinstance(node, Mapping):
        yield from ((_spelled(key, at), item, False) for at, (key, item) in enumerate(node.items()))
    elif isinstance(node, list | tuple | deque) and not all(isinstance(item, _SCALARS) for item in node):
        yield from ((str(index), item, False) for index, item in enumerate(node))


def _spelled(key: object, position: int) -> str:
    """A key with no spelling of its own, such as a parameter in a pickled optimizer, goes by its position."""
    if any(isinstance(part, LazyTensor | torch.Tensor | Trainable | Record | Instance) for part in nodes(key)):
        return f"({position})"
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Array) and value.data.shape == value.shape and str(value.data.dtype) == f"torch.{value.dtype}":
        return value.data
    if isinstance(value, np.ndarray):
        with suppress(TypeError, ValueError):
            return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))
    return value


def _by_rank(found: StoredCheckpoint, name: str) -> list[Any]:
    """The trees share their tensors, so that what the ranks have in common is read once."""
    first = saved_entry(found, name)
    if found.manifest.world_size == 1:
        return [first]
    entry = found.manifest.entries[name]
    index = read_index(found.store, found.folder, entry)
    if '"$": "per_rank"' not in json.dumps(index.value):
        return [first]
    files = [ChunkFile(found.store, found.folder, header, entry.files[header.file]) for header in index.headers]
    tensors = {key: ChunkedTensor(key, record, files, index.block) for key, record in index.tensors.items()}
    return [decode(index.value, tensors, rank) for rank in range(found.manifest.world_size)]


def _config_in(store: Store) -> Any:
    """That of a Hugging Face folder."""
    return parse_json(store.open("config.json")) if not store.is_file() and store.is_file("config.json") else None
