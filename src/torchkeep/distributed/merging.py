"""Merges what the ranks wrote of one entry into one index, on rank 0.

Shards become the chunks of one tensor. The ranks' values become one tagged JSON value, in which whatever differs
between the ranks is stored for each of them, under the tag "per_rank". See docs/format.md.
"""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from torchkeep.distributed.communicator import Variants
from torchkeep.errors import UnsupportedError
from torchkeep.manifest.index import Chunk, Header, Index, TensorRecord
from torchkeep.tensors.boxes import Shape

# For each tag, the paths of the dicts in which the ranks may have different keys. Pipeline stages and ZeRO ranks each
# have only some of the names there, and the checkpoint is to have them all.
_DICTS_TO_UNITE: dict[str, set[tuple[str, ...]]] = {
    "module": {("state",), ("details", "versions")},
    "optimizer": {("state", "state"), ("details", "shapes"), ("details", "parameters")},
}

_Renamed = dict[str, dict[int, str]]
"""For each tensor that differs between the ranks, the name under which each rank's own is stored."""


class Written(NamedTuple):
    """What a rank reports of one data file that it wrote. It may reach rank 0 as JSON, and so as plain lists."""

    header: Header
    size: int
    tensors: list[tuple[str, str, Shape, int, Shape, Shape, str]]
    """For each tensor: its name, dtype and whole shape; then the first byte, offset, shape and hashes of the chunk."""


class _RankChunk(NamedTuple):
    """What one rank wrote under a tensor's name: all of the tensor, or a shard of it."""

    rank: int
    dtype: str
    whole_shape: Shape
    chunk: Chunk


def merge_entry(entry: str, values: Variants, files: Mapping[int, list[Written]], size: int, per_rank: bool) -> Index:
    """Return the index of an entry, given its distinct values and each rank's files.

    `size` is the number of ranks. With `per_rank`, every rank's value is kept whole, and no rank gets another's.
    """
    headers, chunks_by_name = _collect_chunks(files)
    tensors, renamed = _merge_tensors(entry, chunks_by_name)
    merger = _ValueMerger(renamed, size)
    if size == 1:
        _, value = values[0]
    elif per_rank:
        value = merger.keep_per_rank(values, fill_gaps=False)
    else:
        value = merger.merge(values)
    return Index(value, headers, tensors)


def _collect_chunks(files: Mapping[int, list[Written]]) -> tuple[list[Header], dict[str, list[_RankChunk]]]:
    """Return the headers of all the files, and for each tensor's name what the ranks wrote under it."""
    headers: list[Header] = []
    chunks_by_name: dict[str, list[_RankChunk]] = {}
    for rank, files_of_rank in files.items():
        for header, _, tensors in files_of_rank:
            file_number = len(headers)
            headers.append(header)
            for name, dtype, whole_shape, start, offset, shape, hashes in tensors:
                chunk = Chunk(file_number, start, offset, shape, hashes)
                chunks_by_name.setdefault(name, []).append(_RankChunk(rank, dtype, whole_shape, chunk))
    return headers, chunks_by_name


def _merge_tensors(entry: str, chunks_by_name: dict[str, list[_RankChunk]]) -> tuple[dict[str, TensorRecord], _Renamed]:
    tensors: dict[str, TensorRecord] = {}
    renamed: _Renamed = {}
    for name, parts in chunks_by_name.items():
        first = parts[0]
        if len(parts) == 1 and first.chunk.shape == first.whole_shape:  # the usual case: one rank wrote all of it
            tensors[name] = TensorRecord(first.dtype, first.whole_shape, [first.chunk])
        elif _make_up_one_tensor(parts):
            chunks = [part.chunk for part in parts if prod(part.chunk.shape)]
            # Empty shards are left out, but an empty tensor still needs one chunk.
            tensors[name] = TensorRecord(first.dtype, first.whole_shape, chunks or [first.chunk])
        elif all(part.chunk.shape == part.whole_shape for part in parts):  # each rank has a tensor of its own
            renamed[name] = {part.rank: f"{name}@{part.rank}" for part in parts}
            for part in parts:
                tensors[renamed[name][part.rank]] = TensorRecord(part.dtype, part.whole_shape, [part.chunk])
        else:
            raise UnsupportedError(
                f"Cannot save {entry}.{name}: the ranks' shards do not make up one tensor. All ranks that hold a shard "
                "must save together, replicas must be equal, and different models need different entry names."
            )
    return tensors, renamed


def _make_up_one_tensor(parts: list[_RankChunk]) -> bool:
    """Return whether the parts agree on dtype and shape, start at different places, and add up to the whole."""
    first = parts[0]
    offsets = set()
    elements = 0
    for _, dtype, whole_shape, chunk in parts:
        if dtype != first.dtype or whole_shape != first.whole_shape:
            return False
        count = prod(chunk.shape)
        if count == 0:
            continue
        offset = tuple(chunk.offset)
        if offset in offsets:
            return False
        offsets.add(offset)
        elements += count
    return elements == prod(first.whole_shape)


def _without_unless_common(key: str, dicts: Variants) -> Variants:
    if len({each.get(key) for _, each in dicts}) == 1:
        return dicts
    return [(ranks, {name: item for name, item in each.items() if name != key}) for ranks, each in dicts]


class _ValueMerger:
    """Makes one tagged JSON value out of the ranks' values, from which each rank can read its own back."""

    def __init__(self, renamed: _Renamed, rank_count: int) -> None:
        self._renamed = renamed
        self._rank_count = rank_count

    def merge(self, values: Variants, outer_tag: str = "", path: tuple[str, ...] = ()) -> Any:
        """Store once what the ranks have in common, going as deep as their values have the same structure.

        The values lie at `path` inside the nearest tagged object, whose tag is `outer_tag`.
        """
        if (outer_tag, path) == ("module", ("details",)):
            values = _without_unless_common("unchanged", values)  # it is only a hint, and must not tie state to ranks
        _, first = values[0]
        # Compared by repr, because 1 equals 1.0 and True.
        are_equal = all(repr(value) == repr(first) for _, value in values[1:])
        # Even equal values may refer to a tensor that differs between the ranks.
        if are_equal and not self._may_hold_renamed_tensor(first):
            return first

        if all(isinstance(value, dict) for _, value in values):
            tag = first.get("$")
            if tag == "tensor" and are_equal and first["name"] not in self._renamed:
                return first
            if tag == "tensor" or any(value.get("$") != tag for _, value in values):
                return self.keep_per_rank(values)
            if tag:
                outer_tag, path = tag, ()
            if path in _DICTS_TO_UNITE.get(outer_tag, ()) or all(list(value) == list(first) for _, value in values):
                return self._merge_dicts(values, outer_tag, path)

        if not are_equal and outer_tag == "optimizer" and path == ("state", "param_groups"):
            return self._merge_param_groups(values)

        if all(isinstance(value, list) and len(value) == len(first) for _, value in values):
            # A list of plain values that differs, such as a generator's state, is smaller if it is kept whole.
            has_containers = any(isinstance(item, dict | list) for item in first)
            if are_equal or has_containers:
                return self._merge_lists(values, len(first))

        return self.keep_per_rank(values)

    def keep_per_rank(self, values: Variants, *, fill_gaps: bool = True) -> Any:
        """Store a value for each rank. A rank that has none gets the lowest rank's if `fill_gaps`, and else null."""
        by_rank = {}
        for ranks, value in values:
            for rank in ranks:
                by_rank[rank] = self._with_tensor_names_of(rank, value)
        filler = None
        if fill_gaps:
            filler = by_rank[min(by_rank)]
        return {"$": "per_rank", "values": [by_rank.get(rank, filler) for rank in range(self._rank_count)]}

    def _merge_dicts(self, values: Variants, outer_tag: str, path: tuple[str, ...]) -> dict[str, Any]:
        values_by_key: dict[str, Variants] = {}
        for ranks, value in values:
            for key, item in value.items():
                values_by_key.setdefault(key, []).append((ranks, item))
        return {key: self.merge(items, outer_tag, (*path, key)) for key, items in values_by_key.items()}

    def _merge_lists(self, values: Variants, length: int) -> list[Any]:
        merged = []
        for position in range(length):
            items = [(ranks, value[position]) for ranks, value in values]
            merged.append(self.merge(items))
        return merged

    def _merge_param_groups(self, values: Variants) -> Any:
        """Make one group of an optimizer's groups that have the same position and settings, with all their names."""
        settings_by_group: dict[tuple[int, str], Variants] = {}
        names_by_group: dict[tuple[int, str], dict[str, None]] = {}  # the inner dict is an ordered set
        for ranks, groups in values:
            for position, group in enumerate(groups):
                settings = {**group, "params": []}
                key = position, repr(settings)
                settings_by_group.setdefault(key, []).append((ranks, settings))
                names_by_group.setdefault(key, {}).update(dict.fromkeys(group["params"]))

        all_names = [name for names in names_by_group.values() for name in names]
        if len(set(all_names)) != len(all_names):  # the ranks have one parameter in different groups
            return self.keep_per_rank(values)
        return [{**self.merge(settings_by_group[key]), "params": list(names)} for key, names in names_by_group.items()]

    def _may_hold_renamed_tensor(self, value: Any) -> bool:
        return bool(self._renamed) and isinstance(value, dict | list)

    def _with_tensor_names_of(self, rank: int, value: Any) -> Any:
        """Return the value with each renamed tensor under the name that it has for this rank."""
        if not self._may_hold_renamed_tensor(value):
            return value
        if isinstance(value, list):
            return [self._with_tensor_names_of(rank, item) for item in value]
        if value.get("$") == "tensor":
            name = value["name"]
            return {**value, "name": self._renamed.get(name, {}).get(rank, name)}
        return {key: self._with_tensor_names_of(rank, item) for key, item in value.items()}
