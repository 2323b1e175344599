"""A checkpoint of any format as a flat list of named tensors and values, with no tensor read.

These are the leaves of its saved tree. `inspect` lists them, `diff` compares them, and `verify` reads them.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchkeep import tree
from torchkeep.catalog.listing import CheckpointInfo
from torchkeep.checkpoint.opening import OpenedCheckpoint, open_checkpoint
from torchkeep.manifest.manifest import Manifest
from torchkeep.record import Record
from torchkeep.storage.locate import PathLike
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.computed import dtype_name
from torchkeep.tree import Array, Assembled, Flattened, Instance, Live, Reference, Saved, Trainable

_MODULE_GROUPS = ("_parameters", "_buffers", "_modules")
_SCALARS = (bool, int, float, str, type(None))
_MAX_INTEGER_BITS_SHOWN = 256
_MAX_DESCRIPTION_LENGTH = 80


class Leaf(NamedTuple):
    entry: str
    """The key at the top of the checkpoint under which it lies."""
    value: Any
    is_metadata: bool
    """Whether it is something that only torchkeep records, such as a module's class."""


Leaves = dict[str, Leaf]
"""By full dotted name."""


@dataclass(frozen=True)
class FlatCheckpoint:
    """An opened checkpoint whose trees have been flattened."""

    label: str
    format: str
    checksums: bool
    classes: frozenset[str]
    config: Any
    manifest: Manifest | None
    """`None` for another tool's checkpoint."""
    ranks: list[Leaves]
    """The leaves of each rank if the ranks saved different values, and otherwise one set of leaves."""
    opened: OpenedCheckpoint


def open_flat(source: PathLike | CheckpointInfo) -> FlatCheckpoint:
    checkpoint = open_checkpoint(source)
    return FlatCheckpoint(
        label=checkpoint.label,
        format=checkpoint.format,
        checksums=checkpoint.checksums,
        classes=checkpoint.classes,
        config=checkpoint.config,
        manifest=checkpoint.stored.manifest if checkpoint.stored else None,
        ranks=[flatten(tree_of_rank) for tree_of_rank in checkpoint.trees_by_rank],
        opened=checkpoint,
    )


class _NamedChild(NamedTuple):
    """A child of a node, and how it is named."""

    segment: str | None
    """What it adds to the dotted name, if anything."""
    node: Any
    is_metadata: bool = False


def flatten(root: Any, root_name: str = "") -> Leaves:
    """Return the leaves of a saved tree, in order. A set, or a list of plain numbers or strings, is one leaf."""
    leaves: Leaves = {}
    # A stack is used, since another tool's file may be nested more deeply than Python can recurse.
    stack = [(root_name, Leaf(root_name, root, is_metadata=False))]
    while stack:
        name, (entry, node, is_metadata) = stack.pop()
        while isinstance(node, Trainable):
            node = node.tensor
        if isinstance(node, Reference):
            node = f"the same object as {node.target or 'the one that holds it'}"
        children = list(_named_children(node))
        if not children:
            leaves[_unused_name(name, leaves)] = Leaf(entry, tree.as_tensor(node), is_metadata)
        for child in reversed(children):
            child_name = _join(name, child.segment)
            stack.append((child_name, Leaf(entry or child_name, child.node, is_metadata or child.is_metadata)))
    return leaves


def _named_children(node: Any) -> Iterator[_NamedChild]:
    """A node's children, and for an object also what is recorded about it, under names in brackets."""
    if isinstance(node, Saved | Instance):
        yield _NamedChild(None, tree.contents_of(node))
        yield _NamedChild("(class)", node.class_name, is_metadata=True)
        if isinstance(node, Saved) and node.details:
            yield _NamedChild("(details)", node.details, is_metadata=True)
        return
    if isinstance(node, Flattened):
        yield from (_NamedChild(name, part) for name, part in node.parts.items())
        yield _NamedChild("(class)", node.class_name, is_metadata=True)
        yield _NamedChild("(context)", node.context, is_metadata=True)
        return
    if isinstance(node, Record):
        yield _NamedChild("(class)", node.class_name)
        if node.args:
            yield _NamedChild("(args)", node.args)
    elif not _is_shown_item_by_item(node):
        return
    for position, (key, child) in enumerate(tree.children(node).items()):
        # A pickled module's tensors get the names that its state dict would give them.
        is_module_group = isinstance(node, Record) and key in _MODULE_GROUPS and isinstance(child, dict)
        if not is_module_group:
            yield _NamedChild(_segment_for(key, position), child)
        elif child:
            yield _NamedChild(None, child)


def _is_shown_item_by_item(node: Any) -> bool:
    if isinstance(node, list | tuple | deque):
        return not all(isinstance(item, _SCALARS) for item in node)
    return isinstance(node, Mapping)


def _segment_for(key: object, position: int) -> str:
    """Spell a key. One that has no spelling, such as a parameter in a pickled optimizer, goes by its position."""
    if any(isinstance(part, LazyTensor | torch.Tensor | Trainable | Record | Instance) for part in tree.nodes(key)):
        return f"({position})"
    return tree.key_text(key)


def _join(name: str, segment: str | None) -> str:
    if segment is None:
        return name
    if not name:
        return segment
    return f"{name}.{segment}"


def _unused_name(name: str, leaves: Leaves) -> str:
    """Number a name that is taken, as happens since keys such as 1 and "1" are spelled alike."""
    candidate, count = name, 1
    while candidate in leaves:
        count += 1
        candidate = f"{name}#{count}"
    return candidate


def has_shape(value: Any) -> bool:
    """Whether a leaf's value is a tensor or a stored array, whose `shape` and `dtype` are known without reading it."""
    return isinstance(value, LazyTensor | torch.Tensor | Array)


def stored_size(value: Any) -> int:
    """The bytes of the tensors that loading a leaf's value would read."""
    size = 0
    for node in tree.nodes(value):
        if isinstance(node, LazyTensor):
            size += node.nbytes
        elif isinstance(node, Array):
            size += node.data.nbytes
        elif isinstance(node, Assembled):
            size += sum(stored_size(leaf.value) for leaf in flatten(node.parts).values())
    return size


def load(value: Any) -> Any:
    """Read a leaf's value into memory."""
    if isinstance(value, LazyTensor | Array):
        return value.load()
    if isinstance(value, Assembled):
        return tree.as_tensor(value.build(*map(_load_part, value.parts)))
    return value


def _load_part(part: Any) -> Any:
    if type(part) in (list, tuple):
        return tree.same_kind(part, map(_load_part, part))
    return load(part)


def describe(value: Any) -> str:
    """Describe a leaf's value in a few words, without reading it."""
    if has_shape(value):
        return f"{dtype_name(value.dtype)} {tuple(value.shape)}"
    if isinstance(value, Assembled):
        return "a value made of tensors"
    if isinstance(value, Live):
        return "not stored"
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS_SHOWN:  # `repr` refuses a huge one
        return f"an integer of {value.bit_length():,} bits"
    if isinstance(value, bytes | bytearray) and len(value) > _MAX_DESCRIPTION_LENGTH:
        return f"{len(value):,} bytes"
    text = repr(value)
    if len(text) > _MAX_DESCRIPTION_LENGTH:
        return f"{text[: _MAX_DESCRIPTION_LENGTH - 3]}..."
    return text
