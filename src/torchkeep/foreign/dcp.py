"""Reads a torch.distributed.checkpoint folder that has metadata. `dcp_safetensors` reads one that has none.

The pickled metadata lists the entries, the chunks that each tensor is cut into, and where each is stored. It is one
file, `.metadata`, or one for each rank if the ranks saved without talking to each other. The data files are
`torch.save` containers laid end to end, one for each chunk or other value. With the other serialization format, all the
chunks in a file are one safetensors container.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch

from torchkeep.errors import DamagedError, UnsupportedError, warn
from torchkeep.foreign import dcp_safetensors, hugging_face, safetensors, single_file, torch_files
from torchkeep.foreign.documents import MAX_DEPTH, inner_path
from torchkeep.foreign.joined_tensors import JoinedBoxes, cover_exactly
from torchkeep.foreign.parsing import Parsed, damaged, reporting_damage
from torchkeep.foreign.pickle_tree import parse_pickle
from torchkeep.foreign.spans import MAX_DIMENSIONS, Span, StridedTensor, is_shape
from torchkeep.names import listed
from torchkeep.record import Record
from torchkeep.storage.store import Location, Store, join
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Trainable

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__(?P<rank>\d{1,9})\.metadata")
_RANK_DATA = re.compile(r"__(?P<rank>\d{1,9})_\d+\.distcp")
_DATA_SUFFIX = ".distcp"
_MEGATRON_COMMON = "common.pt"
"""Where Megatron keeps what is the same on every rank."""
_MAX_OPEN_FILES = 64
_MAX_MISSING_ITEMS = 100_000


class _Container(NamedTuple):
    """Where in a data file one chunk or other value is stored."""

    path: str
    location: Location
    start: int
    size: int


@dataclass
class _TensorEntry:
    """What the metadata says of a tensor."""

    dtype: torch.dtype
    shape: Shape
    chunks: dict[Box, list[_Container]]
    """Ranks that did not talk to each other have each stored their copy of a chunk."""


def recognises(names: Collection[str]) -> bool:
    """Whether a folder with these files is such a checkpoint, complete or not."""
    if _has_metadata_or_data(names):
        return True
    is_consolidated = bool(hugging_face.choose(names))
    return any(map(dcp_safetensors.is_shard_name, names)) and not is_consolidated


def is_part(name: str) -> bool:
    """Whether reading such a checkpoint may need the file of this name."""
    return name.endswith((_METADATA, _DATA_SUFFIX)) or name == _MEGATRON_COMMON or dcp_safetensors.is_shard_name(name)


def parse(store: Store, folder: str = "") -> Parsed:
    sizes = store.sizes(folder)
    if recognises(sizes) and not _has_metadata_or_data(sizes):
        return dcp_safetensors.parse(store.at(folder) if folder else store)
    contents = _Contents(store, folder, sizes)
    metadata_names = _metadata_names(store, folder, sizes)
    for name in metadata_names:
        reader = store.open(join(folder, name))
        with reporting_damage(reader.location, "Copy it again."):
            contents.add(parse_pickle(reader), reader.location)
    with reporting_damage(store.location(folder), "Copy the files of every rank into one folder."):
        tree = contents.tree()

    classes = contents.classes
    if _MEGATRON_COMMON in sizes:
        common = single_file.parse(store.open(join(folder, _MEGATRON_COMMON)))
        if isinstance(common.tree, dict):
            for key, value in common.tree.items():
                tree.setdefault(key, value)
            classes |= common.classes
    return Parsed(dcp_safetensors.FORMAT, tree, checksums=not contents.is_safetensors, classes=frozenset(classes))


def _has_metadata_or_data(names: Collection[str]) -> bool:
    return any(name == _METADATA or name.endswith(_DATA_SUFFIX) or _RANK_METADATA.fullmatch(name) for name in names)


def _metadata_names(store: Store, folder: str, names: Collection[str]) -> list[str]:
    if _METADATA in names:
        return [_METADATA]
    ranks = _ranks_in(names, _RANK_METADATA)
    if not ranks:
        raise DamagedError(
            f"{store.location(folder)} is damaged: it has no {_METADATA}. Its save did not finish, "
            "or a copy left that hidden file behind. Copy that file too, or give the folder of another step."
        )
    rank_count = max(ranks | _ranks_in(names, _RANK_DATA)) + 1
    for rank in range(rank_count):
        if rank not in ranks:
            raise DamagedError(
                f"{store.location(folder)} is damaged: it has no __{rank}{_METADATA}. That rank's save did not finish, "
                "or its files were not copied into this folder. Copy them there, or give the folder of another step."
            )
    return [f"__{rank}{_METADATA}" for rank in range(rank_count)]


def _ranks_in(names: Collection[str], pattern: re.Pattern[str]) -> set[int]:
    return {int(match["rank"]) for match in map(pattern.fullmatch, names) if match}


class _Contents:
    """Collects what the metadata files of one checkpoint describe. Its data files are opened as they are needed."""

    def __init__(self, store: Store, folder: str, sizes: dict[str, int]) -> None:
        self._store = store
        self._folder = folder
        self._sizes = sizes
        # A large job writes more files than a process may hold open.
        self._open = lru_cache(_MAX_OPEN_FILES)(store.open)
        self._safetensors_at = lru_cache(_MAX_OPEN_FILES)(self._parse_safetensors)
        self._entries: dict[str, _TensorEntry | _Container] = {}
        self._paths: dict[str, Any] = {}
        self.classes: set[str] = set()
        self.is_safetensors = False

    def add(self, metadata: Parsed, location: Location) -> None:
        """Add one metadata file. Of a value that is no tensor, the first rank's is kept."""
        fields = metadata.tree.fields
        self.classes |= metadata.classes
        if isinstance(fields.get("planner_data"), dict):
            self._paths |= fields["planner_data"]
        containers = {}
        for index, storage_info in fields["storage_data"].items():
            offset = _whole_numbers(index.fields.get("offset") or ())
            containers[index.fqn, offset] = self._locate(storage_info, location)
        for name, entry in fields["state_dict_metadata"].items():
            if "chunks" in entry.fields:
                self._add_tensor(name, entry, containers)
            else:
                self._entries.setdefault(name, containers[name, ()])

    def tree(self) -> dict[Any, Any]:
        self._check_containers()
        flat: dict[str, Any] = {}
        differing = []
        for name, entry in self._entries.items():
            if isinstance(entry, _TensorEntry):
                flat[name] = self._joined(name, entry)
                if self._copies_differ(name, entry):
                    differing.append(name)
            else:
                value = self._parse_container(entry)
                flat[name] = value.tree
                self.classes |= value.classes
        if differing:
            warn(
                f"The ranks that saved {self._store.location(self._folder)} each had values of their own for "
                f"{listed(differing)}. The first rank's are taken. For the others, load it with the code that saved it."
            )
        return _unflatten(flat, self._paths)

    def _locate(self, storage_info: Record, given_by: Location) -> _Container:
        """Check that the bytes which the metadata points to exist and can be read, and return where they are."""
        name = inner_path(storage_info.relative_path, given_by)
        start, size = _whole_numbers((storage_info.offset, storage_info.length))
        path = join(self._folder, name)
        location = self._store.location(path)
        if name not in self._sizes:  # It may be in a subfolder, which was not listed.
            if not self._store.is_file(path):
                raise DamagedError(f"{location} is missing. Copy the files of every rank into one folder.")
            self._sizes[name] = self._open(path).size
        if storage_info.fields.get("transform_descriptors"):
            raise UnsupportedError(
                f"{location} was written with a stream transform, such as compression. "
                "Load it with torch.distributed.checkpoint, and save it again with the default writer."
            )
        if start + size > self._sizes[name]:
            raise damaged(location, f"it is cut short, and has no byte {start + size:,}")
        return _Container(path, location, start, size)

    def _add_tensor(self, name: str, entry: Record, containers: Mapping[tuple[Any, Shape], _Container]) -> None:
        dtype, shape = _dtype_in(entry.properties), _whole_numbers(entry.size)
        tensor = self._entries.setdefault(name, _TensorEntry(dtype, shape, defaultdict(list)))
        if not isinstance(tensor, _TensorEntry) or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise UnsupportedError(
                f"The ranks that saved {self._store.location(self._folder)} each had a {name:.200} of another shape or "
                "dtype, and nothing says how those fit together. Load it with the code that saved it."
            )
        for chunk in entry.chunks:
            box = Box(_whole_numbers(chunk.offsets), _whole_numbers(chunk.sizes))
            if all(box.shape):
                tensor.chunks[box].append(containers[name, box.offset])

    def _check_containers(self) -> None:
        """Find out how the chunks are stored, and see that no bytes are claimed twice."""
        values = [entry for entry in self._entries.values() if isinstance(entry, _Container)]
        tensors = [entry for entry in self._entries.values() if isinstance(entry, _TensorEntry)]
        chunks = [copies[0] for tensor in tensors for copies in tensor.chunks.values()]
        if chunks:
            self.is_safetensors = safetensors.recognises(self._rest_of_file(chunks[0].path, chunks[0].start))
        separate = values if self.is_safetensors else values + chunks
        if len(set(separate)) != len(separate):
            raise ValueError("two entries share their bytes")
        if sum(container.size for container in values + chunks) > sum(self._sizes.values()):
            raise ValueError("its entries are larger than its files")

    def _joined(self, name: str, entry: _TensorEntry) -> JoinedBoxes:
        if not is_shape(entry.shape) or not cover_exactly(entry.chunks, entry.shape):
            raise ValueError(f"the chunks of {name} do not cover it")
        openers = {}
        for box, (container, *_) in entry.chunks.items():
            if prod(box.shape) * entry.dtype.itemsize > container.size:
                raise ValueError(f"a chunk of {name} is larger than its bytes")
            openers[box] = partial(self._open_chunk, name, entry.dtype, box, container)
        return JoinedBoxes(entry.dtype, entry.shape, openers)

    def _copies_differ(self, name: str, entry: _TensorEntry) -> bool:
        """Whether the first and the last rank stored different values as the same part of a tensor."""
        for box, copies in entry.chunks.items():
            if len(copies) > 1:
                first, last = (self._open_chunk(name, entry.dtype, box, copies[end]) for end in (0, -1))
                if not _have_same_bytes(first, last):
                    return True
        return False

    def _open_chunk(self, name: str, dtype: torch.dtype, box: Box, container: _Container) -> LazyTensor:
        if self.is_safetensors:
            chunk = self._safetensors_at(container.path, container.start).get((name, box.offset))
        else:
            chunk = self._parse_container(container).tree
        if isinstance(chunk, Trainable):
            chunk = chunk.tensor
        if not isinstance(chunk, LazyTensor) or chunk.dtype != dtype or tuple(chunk.shape) != box.shape:
            raise damaged(container.location, f"its part of {name} is not what the metadata says")
        return chunk

    def _parse_container(self, container: _Container) -> Parsed:
        return torch_files.parse(Span(self._open(container.path), container.start, container.size))

    def _parse_safetensors(self, path: str, start: int) -> dict[tuple[str, Shape], Any]:
        chunks = dcp_safetensors.chunks_in(self._rest_of_file(path, start))
        return {(name, box.offset): tensor for name, box, tensor in chunks}

    def _rest_of_file(self, path: str, start: int) -> Span:
        reader = self._open(path)
        return Span(reader, start, reader.size - start)


def _have_same_bytes(one: LazyTensor, other: LazyTensor) -> bool:
    if isinstance(one, StridedTensor) and isinstance(other, StridedTensor) and one.span.crc is not None:
        return one.span.crc == other.span.crc
    return torch.equal(one.load().flatten().view(torch.uint8), other.load().flatten().view(torch.uint8))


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


class _Branch(dict[Any, Any]):
    """A level of the tree that `_unflatten` made, as opposed to a dict that was saved whole."""


def _unflatten(flat: dict[str, Any], paths: Mapping[str, Any]) -> dict[Any, Any]:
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


def _path_of(name: str, paths: Mapping[str, Any]) -> tuple[Any, ...]:
    if isinstance(paths.get(name), tuple | list):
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
