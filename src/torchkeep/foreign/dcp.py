"""A torch.distributed.checkpoint folder: pickled metadata, and data files of `torch.save` containers end to end."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch

from torchkeep.errors import DamagedError, TorchkeepError, UnsupportedError
from torchkeep.foreign import files, pickles, torch_files
from torchkeep.foreign.documents import MAX_DEPTH, inner_path
from torchkeep.foreign.parsed import Parsed
from torchkeep.foreign.strided import Span
from torchkeep.record import Record
from torchkeep.storage.store import Location, Store, join
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.lazy import LazyTensor, Read
from torchkeep.tree import Trainable

_METADATA = ".metadata"
_MOST_OPEN = 64
_MOST_CUT_DIMENSIONS = 8
_MOST_GAPS = 100_000
_LARGE = 16 << 20


class _Place(NamedTuple):
    file: str
    location: Location
    start: int
    size: int


def recognises(names: Collection[str]) -> bool:
    return _METADATA in names or any(name.endswith(".distcp") for name in names)


def parse(store: Store, folder: str = "") -> Parsed:
    sizes = store.sizes(folder)
    if _METADATA not in sizes:
        raise DamagedError(
            f"{store.location(folder)} is damaged: it has no {_METADATA}. Its save did not finish, "
            "or a copy left that hidden file behind."
        )
    reader = store.open(join(folder, _METADATA))
    metadata = pickles.parse(reader)
    data = _DataFiles(store, folder, sizes)
    try:
        fields = metadata.tree.fields
        places = {
            (index.fqn, _sizes(index.fields.get("offset") or ())): data.place(stored)
            for index, stored in fields["storage_data"].items()
        }
        if len(set(places.values())) != len(places):
            raise ValueError("two entries share their bytes")
        classes, flat = set(metadata.classes), {}
        for name, entry in fields["state_dict_metadata"].items():
            if "chunks" in entry.fields:
                flat[name] = _JoinedTensor(name, entry, places, data.parse)
            else:
                value = data.parse(places[name, ()])
                flat[name] = value.tree
                classes |= value.classes
        tree = _nest(flat, fields.get("planner_data"))
    except TorchkeepError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise DamagedError(
            f"{reader.location} is damaged: it does not describe a checkpoint ({error!s:.200}). Copy it again."
        ) from None
    if "common.pt" in sizes:  # Megatron keeps here what is the same on every rank.
        rest = files.parse(store.open(join(folder, "common.pt")))
        if isinstance(rest.tree, dict):
            tree |= {key: value for key, value in rest.tree.items() if key not in tree}
            classes |= rest.classes
    return Parsed("torch.distributed.checkpoint", tree, checksums=True, classes=frozenset(classes))


class _DataFiles:
    def __init__(self, store: Store, folder: str, sizes: dict[str, int]) -> None:
        self._store, self._folder, self._sizes = store, folder, sizes
        # A large job writes more files than a process may hold open.
        self._open = lru_cache(_MOST_OPEN)(store.open)

    def place(self, stored: Record) -> _Place:
        name = inner_path(stored.relative_path, self._store.location(join(self._folder, _METADATA)))
        start, size = _sizes((stored.offset, stored.length))
        path = join(self._folder, name)
        location = self._store.location(path)
        if name not in self._sizes:
            if not self._store.is_file(path):
                raise DamagedError(f"{location} is missing. Copy the files of every rank into one folder.")
            self._sizes[name] = self._open(path).size
        if stored.fields.get("transform_descriptors") or not size:
            raise UnsupportedError(
                f"{location} was written with a stream transform or in another serialization format. "
                "Load it with torch.distributed.checkpoint, and save it again with the default writer."
            )
        if start + size > self._sizes[name]:
            raise DamagedError(f"{location} is damaged: it is cut short, and has no byte {start + size:,}.")
        return _Place(path, location, start, size)

    def parse(self, place: _Place) -> Parsed:
        return torch_files.parse(Span(self._open(place.file), place.start, place.size))


class _JoinedTensor(LazyTensor):
    def __init__(
        self, name: str, entry: Record, places: dict[tuple[Any, Shape], _Place], parse: Callable[[_Place], Parsed]
    ) -> None:
        """Raises `ValueError`, `TypeError`, `LookupError` or `AttributeError` if the entry does not add up."""
        self._name, self._parse = name, parse
        self.dtype, self.shape = _dtype(entry.properties), _sizes(entry.size)
        boxes = [Box(_sizes(chunk.offsets), _sizes(chunk.sizes)) for chunk in entry.chunks]
        self._chunks = {box: places[name, box.offset] for box in boxes if all(box.shape)}
        if prod(size or 1 for size in self.shape) >= 1 << 59 or not _tile(self._chunks, self.shape):
            raise ValueError(f"the chunks of {name} do not cover it")
        if any(prod(box.shape) * self.dtype.itemsize > place.size for box, place in self._chunks.items()):
            raise ValueError(f"a chunk of {name} is larger than its bytes")

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterator[Read]:
        for held, place in self._chunks.items():
            if shared := held.overlap(box):
                steps = partial(self._chunk_reads, held, shared, None if into is None else shared.of(into, box.offset))
                if place.size >= _LARGE:  # worth sharing between threads
                    yield from steps()
                else:
                    yield place.size, partial(_take, steps)

    def _chunk_reads(self, held: Box, shared: Box, into: torch.Tensor | None) -> Iterator[Read]:
        place = self._chunks[held]
        chunk = self._parse(place).tree
        chunk = chunk.tensor if isinstance(chunk, Trainable) else chunk
        if not isinstance(chunk, LazyTensor) or (chunk.dtype, tuple(chunk.shape)) != (self.dtype, held.shape):
            raise DamagedError(f"{place.location} is damaged: its part of {self._name} is not what {_METADATA} says.")
        yield from chunk.reads(shared.moved(tuple(-first for first in held.offset)), into)


def _take(steps: Callable[[], Iterator[Read]]) -> None:
    for _, step in steps():
        step()


def _sizes(numbers: Any) -> Shape:
    if len(numbers) > 64 or not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a size is not a whole number")
    return tuple(numbers)


def _dtype(properties: Record) -> torch.dtype:
    # Older releases pickled these as fields, and newer ones as a tuple.
    for value in (*properties.fields.values(), *properties.args):
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, torch.dtype):
                return item
    raise ValueError("a tensor has no dtype that this torch knows")


def _tile(boxes: Collection[Box], shape: Shape) -> bool:
    """Whether each element lies in exactly one box: just then do their signed corners cancel those of the whole."""
    if not all(shape) or not boxes:
        return not all(shape) and not boxes
    cut = sorted(
        {axis for box in boxes for axis, (at, n, size) in enumerate(zip(*box, shape, strict=True)) if at or n != size}
    )
    if len(cut) > _MOST_CUT_DIMENSIONS:
        return False
    corners: Counter[Shape] = Counter()
    for box, weight in [(Box.whole(shape), -1), *((box, 1) for box in boxes)]:
        for far in product((0, 1), repeat=len(cut)):
            corner = tuple(box.offset[axis] + end * box.shape[axis] for axis, end in zip(cut, far, strict=True))
            corners[corner] += -weight if sum(far) % 2 else weight
    return not any(corners.values())


class _Branch(dict[Any, Any]):
    """A level that `_nest` made, as opposed to a dict that was saved whole."""


def _nest(flat: dict[str, Any], paths: Any) -> dict[Any, Any]:
    """The planner flattened the state, and kept each entry's path. A number in a path is a place in a list."""
    root = _Branch()
    for name, value in flat.items():
        path = paths.get(name) if isinstance(paths, dict) else None
        *steps, last = path if isinstance(path, tuple | list) else (name,)
        if len(steps) >= MAX_DEPTH or not all(type(step) in (str, int) for step in (*steps, last)):
            raise ValueError(f"the path of {name} is not valid")
        branch = root
        for step in steps:
            branch = branch.setdefault(step, _Branch())
            if type(branch) is not _Branch:
                raise ValueError(f"{name} lies inside another entry")
        if last in branch:
            raise ValueError(f"{name} has the path of another entry")
        branch[last] = value

    gaps = 0

    def plain(node: Any) -> Any:
        nonlocal gaps
        if type(node) is not _Branch:
            return node
        if not all(type(key) is int and key >= 0 for key in node):
            return {key: plain(item) for key, item in node.items()}
        gaps += max(node) + 1 - len(node)  # The planner drops a list's empty dicts.
        if gaps > _MOST_GAPS:
            raise ValueError("a list lacks most of its items")
        return [plain(node.get(index)) for index in range(max(node) + 1)]

    return {key: plain(item) for key, item in root.items()}
