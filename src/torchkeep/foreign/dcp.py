"""Reads a torch.distributed.checkpoint folder.

Its pickled `.metadata` lists the entries, the chunks that each tensor is cut into, and where each is stored. Its data
files are `torch.save` containers laid end to end, one for each chunk or other value.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch

from torchkeep.errors import DamagedError, TorchkeepError, UnsupportedError
from torchkeep.foreign import single_file, torch_files
from torchkeep.foreign.documents import MAX_DEPTH, inner_path
from torchkeep.foreign.parsing import Parsed
from torchkeep.foreign.pickle_tree import parse_pickle
from torchkeep.foreign.spans import MAX_DIMENSIONS, Span, nonzero_product
from torchkeep.record import Record
from torchkeep.storage.store import Location, Store, join
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.lazy import LazyTensor, Read
from torchkeep.tree import Trainable

_METADATA = ".metadata"
_DATA_SUFFIX = ".distcp"
_MEGATRON_COMMON = "common.pt"
"""Where Megatron keeps what is the same on every rank."""
_MAX_OPEN_FILES = 64
_MAX_CUT_AXES = 8
_MAX_MISSING_ITEMS = 100_000
_ELEMENT_LIMIT = 1 << 59
_WORTH_SEVERAL_THREADS = 16 << 20


class _Container(NamedTuple):
    """Where in a data file one chunk or other value is stored."""

    path: str
    location: Location
    start: int
    size: int


_Containers = Mapping[tuple[Any, Shape], _Container]
"""By an entry's name and a chunk's offset. The offset of a value that is no tensor is `()`."""


def recognises(names: Collection[str]) -> bool:
    """Whether a folder with these files is such a checkpoint, complete or not."""
    return _METADATA in names or any(name.endswith(_DATA_SUFFIX) for name in names)


def is_part(name: str) -> bool:
    """Whether reading such a checkpoint may need the file of this name."""
    return name.endswith((_METADATA, _DATA_SUFFIX)) or name == _MEGATRON_COMMON


def parse(store: Store, folder: str = "") -> Parsed:
    sizes = store.sizes(folder)
    if _METADATA not in sizes:
        raise DamagedError(
            f"{store.location(folder)} is damaged: it has no {_METADATA}. Its save did not finish, "
            "or a copy left that hidden file behind."
        )
    reader = store.open(join(folder, _METADATA))
    metadata = parse_pickle(reader)
    try:
        tree, classes = _read_entries(metadata.tree.fields, _DataFiles(store, folder, sizes))
    except TorchkeepError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DamagedError(
            f"{reader.location} is damaged: it does not describe a checkpoint ({error!s:.200}). Copy it again."
        ) from None
    classes |= metadata.classes
    if _MEGATRON_COMMON in sizes:
        common = single_file.parse(store.open(join(folder, _MEGATRON_COMMON)))
        if isinstance(common.tree, dict):
            for key, value in common.tree.items():
                tree.setdefault(key, value)
            classes |= common.classes
    return Parsed("torch.distributed.checkpoint", tree, checksums=True, classes=frozenset(classes))


class _DataFiles:
    """The data files of one checkpoint, opened as they are needed."""

    def __init__(self, store: Store, folder: str, sizes: dict[str, int]) -> None:
        self._store = store
        self._folder = folder
        self._sizes = sizes
        # A large job writes more files than a process may hold open.
        self._open = lru_cache(_MAX_OPEN_FILES)(store.open)

    def locate(self, storage_info: Record) -> _Container:
        """Check that the bytes which the metadata points to exist and can be read, and return where they are."""
        name = inner_path(storage_info.relative_path, self._store.location(join(self._folder, _METADATA)))
        start, size = _whole_numbers((storage_info.offset, storage_info.length))
        path = join(self._folder, name)
        location = self._store.location(path)
        if name not in self._sizes:  # It may be in a subfolder, which was not listed.
            if not self._store.is_file(path):
                raise DamagedError(f"{location} is missing. Copy the files of every rank into one folder.")
            self._sizes[name] = self._open(path).size
        if storage_info.fields.get("transform_descriptors") or not size:
            raise UnsupportedError(
                f"{location} was written with a stream transform or in another serialization format. "
                "Load it with torch.distributed.checkpoint, and save it again with the default writer."
            )
        if start + size > self._sizes[name]:
            raise DamagedError(f"{location} is damaged: it is cut short, and has no byte {start + size:,}.")
        return _Container(path, location, start, size)

    def parse(self, container: _Container) -> Parsed:
        return torch_files.parse(Span(self._open(container.path), container.start, container.size))


def _read_entries(metadata: Mapping[str, Any], data_files: _DataFiles) -> tuple[dict[Any, Any], set[str]]:
    """Return the tree that the metadata describes, and the classes that its values name.

    If the metadata does not add up, this raises `ValueError`, `TypeError`, `LookupError` or `AttributeError`.
    """
    containers = {}
    for index, storage_info in metadata["storage_data"].items():
        name = index.fqn
        offset = _whole_numbers(index.fields.get("offset") or ())
        containers[name, offset] = data_files.locate(storage_info)
    if len(set(containers.values())) != len(containers):
        raise ValueError("two entries share their bytes")

    flat: dict[str, Any] = {}
    classes: set[str] = set()
    for name, entry in metadata["state_dict_metadata"].items():
        if "chunks" in entry.fields:
            flat[name] = _JoinedTensor(name, entry, containers, data_files)
        else:
            value = data_files.parse(containers[name, ()])
            flat[name] = value.tree
            classes |= value.classes
    return _unflatten(flat, metadata.get("planner_data")), classes


class _JoinedTensor(LazyTensor):
    """A tensor that is joined from its chunks. A chunk's container is not parsed until the chunk is read."""

    def __init__(self, name: str, entry: Record, containers: _Containers, data_files: _DataFiles) -> None:
        self._name = name
        self._data_files = data_files
        self.dtype = _dtype_in(entry.properties)
        self.shape = _whole_numbers(entry.size)
        boxes = [Box(_whole_numbers(chunk.offsets), _whole_numbers(chunk.sizes)) for chunk in entry.chunks]
        self._chunks = {box: containers[name, box.offset] for box in boxes if all(box.shape)}
        if nonzero_product(self.shape) >= _ELEMENT_LIMIT or not _cover_exactly(self._chunks, self.shape):
            raise ValueError(f"the chunks of {name} do not cover it")
        for box, container in self._chunks.items():
            if prod(box.shape) * self.dtype.itemsize > container.size:
                raise ValueError(f"a chunk of {name} is larger than its bytes")

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterator[Read]:
        for chunk_box, container in self._chunks.items():
            wanted = chunk_box.overlap(box)
            if wanted is None:
                continue
            target = None
            if into is not None:
                target = wanted.of(into, box.offset)
            chunk_reads = partial(self._chunk_reads, chunk_box, wanted, target)
            if container.size >= _WORTH_SEVERAL_THREADS:
                yield from chunk_reads()
            else:
                yield container.size, partial(_run_as_one_step, chunk_reads)

    def _chunk_reads(self, chunk_box: Box, wanted: Box, into: torch.Tensor | None) -> Iterator[Read]:
        container = self._chunks[chunk_box]
        chunk = self._data_files.parse(container).tree
        if isinstance(chunk, Trainable):
            chunk = chunk.tensor
        if not isinstance(chunk, LazyTensor) or chunk.dtype != self.dtype or tuple(chunk.shape) != chunk_box.shape:
            raise DamagedError(
                f"{container.location} is damaged: its part of {self._name} is not what {_METADATA} says."
            )
        within_chunk = wanted.moved(tuple(-start for start in chunk_box.offset))
        yield from chunk.reads(within_chunk, into)


def _run_as_one_step(reads: Callable[[], Iterator[Read]]) -> None:
    for _, step in reads():
        step()


def _whole_numbers(numbers: Any) -> Shape:
    if len(numbers) > MAX_DIMENSIONS or not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a size is not a whole number")
    return tuple(numbers)


def _dtype_in(properties: Record) -> torch.dtype:
    # Older releases pickled a tensor's properties as fields, and newer ones as a tuple.
    candidates: list[Any] = []
    for value in (*properties.fields.values(), *properties.args):
        if isinstance(value, tuple):
            candidates.extend(value)
        else:
            candidates.append(value)
    for candidate in candidates:
        if isinstance(candidate, torch.dtype):
            return candidate
    raise ValueError("a tensor has no dtype that this torch knows")


def _cover_exactly(boxes: Collection[Box], shape: Shape) -> bool:
    """Whether each element of a tensor lies in exactly one of the boxes.

    Comparing every pair of boxes would be too slow. Instead, the corners of each box are counted as +1 and -1 in turn.
    Corners that neighbours share cancel out, and the boxes fit exactly when only the whole tensor's corners are left.
    """
    if not all(shape):
        return not boxes
    if not boxes:
        return False
    cut_axes = _cut_axes(boxes, shape)
    if len(cut_axes) > _MAX_CUT_AXES:  # Each axis doubles the number of corners.
        return False
    counts: Counter[Shape] = Counter()
    for box in boxes:
        for corner, sign in _signed_corners(box, cut_axes):
            counts[corner] += sign
    for corner, sign in _signed_corners(Box.whole(shape), cut_axes):
        counts[corner] -= sign
    return not any(counts.values())


def _cut_axes(boxes: Collection[Box], shape: Shape) -> list[int]:
    """Return the axes along which some box does not span the whole tensor."""
    axes = set()
    for box in boxes:
        for axis, (start, length, full_length) in enumerate(zip(box.offset, box.shape, shape, strict=True)):
            if start != 0 or length != full_length:
                axes.add(axis)
    return sorted(axes)


def _signed_corners(box: Box, axes: list[int]) -> Iterator[tuple[Shape, int]]:
    """Yield a box's corners along these axes. The sign changes with each axis at whose far end the corner lies."""
    for ends in product((0, 1), repeat=len(axes)):
        corner = tuple(box.offset[axis] + end * box.shape[axis] for axis, end in zip(axes, ends, strict=True))
        yield corner, (-1) ** sum(ends)


class _Branch(dict[Any, Any]):
    """A level of the tree that `_unflatten` made, as opposed to a dict that was saved whole."""


def _unflatten(flat: dict[str, Any], paths: Any) -> dict[Any, Any]:
    """Nest the entries again. The planner flattened the state, and kept each entry's path in `paths`."""
    root = _Branch()
    for name, value in flat.items():
        *parents, last = _path_of(name, paths)
        if len(parents) >= MAX_DEPTH or not all(type(key) in (str, int) for key in (*parents, last)):
            raise ValueError(f"the path of {name} is not valid")
        branch = root
        for key in parents:
            branch = branch.setdefault(key, _Branch())
            if type(branch) is not _Branch:
                raise ValueError(f"{name} lies inside another entry")
        if last in branch:
            raise ValueError(f"{name} has the path of another entry")
        branch[last] = value
    return _with_plain_containers(root)


def _path_of(name: str, paths: Any) -> tuple[Any, ...]:
    if isinstance(paths, dict) and isinstance(paths.get(name), tuple | list):
        return tuple(paths[name])
    return (name,)


def _with_plain_containers(root: _Branch) -> dict[Any, Any]:
    """Turn each branch below the root into a list if its keys are positions, and otherwise into a dict."""
    missing_items = 0

    def convert(node: Any) -> Any:
        nonlocal missing_items
        if type(node) is not _Branch:
            return node
        if not all(type(key) is int and key >= 0 for key in node):
            return {key: convert(item) for key, item in node.items()}
        length = max(node) + 1
        missing_items += length - len(node)  # The planner drops a list's empty dicts.
        if missing_items > _MAX_MISSING_ITEMS:
            raise ValueError("a list lacks most of its items")
        return [convert(node.get(index)) for index in range(length)]

    return {key: convert(item) for key, item in root.items()}
