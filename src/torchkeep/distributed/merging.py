"""Merges what the ranks wrote of one entry into one index, on rank 0.

Of shards, the index says only which rank has which box; the ranks describe them in indexes of their own. The ranks'
values become one tagged JSON value, in which whatever differs between the ranks is stored for each of them, under the
tag "per_rank". See docs/format.md.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torchkeep.distributed.communicator import Variants
from torchkeep.distributed.holdings import Holdings
from torchkeep.errors import UnsupportedError
from torchkeep.manifest.index import Header, Index, ShardedRecord, Split, TensorRow
from torchkeep.tensors.boxes import Shape
from torchkeep.tensors.chunked import check_cover

# For each tag, the paths of the dicts in which the ranks may have different keys. Pipeline stages and ZeRO ranks each
# have only some of the names there, and the checkpoint is to have them all.
_DICTS_TO_UNITE: dict[str, set[tuple[str, ...]]] = {
    "module": {("state",), ("details", "versions")},
    "optimizer": {("state", "state"), ("details", "shapes"), ("details", "parameters")},
}

_Renamed = dict[str, dict[int, str]]
"""For each tensor that differs between the ranks, the name under which each rank's own is stored."""


class Written(NamedTuple):
    """Describes a data file, and some or all of its chunks. It may reach rank 0 as JSON, and so as plain lists."""

    header: Header
    tensors: list[tuple[str, str, Shape, int, Shape, Shape, str]]
    """For each tensor: its name, dtype and whole shape; then the first byte, offset, shape and hashes of the chunk."""


def index_of_rank(value: Any, files: list[Written]) -> Index:
    """Return the index in which one rank describes these chunks."""
    tensors: dict[str, TensorRow] = {}
    for file_number, (_, chunks) in enumerate(files):
        for name, dtype, whole_shape, start, offset, shape, hashes in chunks:
            earlier_chunks: Sequence[Any] = ()
            if name in tensors:  # a flat shard is stored as a few boxes
                _, _, earlier_chunks = tensors[name]
            tensors[name] = dtype, whole_shape, (*earlier_chunks, (file_number, start, offset, shape, hashes))
    return Index(value, [file.header for file in files], tensors)


def merge_entry(entry: str, values: Variants, files: Mapping[int, list[Written]], shards: Holdings, size: int) -> Index:
    """Return the index of an entry, given its distinct values, each rank's whole tensors, and who has which shard.

    `size` is the number of ranks.
    """
    headers, rows_by_rank = _collect_rows(files)
    tensors, renamed = _merge_tensors(rows_by_rank)
    if size == 1:
        _, value = values[0]
    else:
        value = _ValueMerger(renamed, size).merge(values)
    return _with_shards(Index(value, headers, tensors), entry, shards, renamed)


def _with_shards(index: Index, entry: str, shards: Holdings, renamed: _Renamed) -> Index:
    """Add the entry's sharded tensors to the index, and refuse one whose shards do not cover it exactly once."""
    splits: list[Split] = []
    positions: dict[int, int | None] = {}  # of each of `shards.splits` in `splits`; `None` if all its shards are empty
    sharded: dict[str, ShardedRecord] = {}
    for (its_entry, name, dtype, shape), number in shards.tensors.items():
        if its_entry != entry:
            continue
        if number not in positions:
            filled = [shard for shard in shards.splits[number].shards if all(shard.shape)]
            positions[number] = None
            if filled:
                try:
                    check_cover(name, shape, filled)
                except ValueError:
                    raise shards_do_not_fit(entry, name) from None
                positions[number] = len(splits)
                splits.append(Split(shape, filled))
        position = positions[number]
        whole = index.record(name) if name in index.tensors else None
        if position is None:  # right only if another rank's shard is all of the tensor
            if whole is None or (whole.dtype, whole.shape) != (dtype, shape):
                raise shards_do_not_fit(entry, name)
        elif whole is not None or name in renamed or name in sharded:
            raise shards_do_not_fit(entry, name)
        else:
            sharded[name] = ShardedRecord(dtype, position)
    return replace(index, splits=splits, sharded=sharded)


def shards_do_not_fit(entry: str, name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot save {entry}.{name}: the ranks' shards do not make up one tensor. All ranks that hold a shard "
        "must save together, replicas must be equal, and different models need different entry names."
    )


def _collect_rows(files: Mapping[int, list[Written]]) -> tuple[list[Header], dict[int, dict[str, TensorRow]]]:
    """Return the headers of all the files, and the whole tensors that each rank wrote."""
    headers: list[Header] = []
    rows_by_rank: dict[int, dict[str, TensorRow]] = {}
    for rank, files_of_rank in files.items():
        rows = rows_by_rank[rank] = {}
        for header, tensors in files_of_rank:
            file_number = len(headers)
            headers.append(header)
            for name, dtype, whole_shape, start, offset, shape, hashes in tensors:
                rows[name] = dtype, whole_shape, ((file_number, start, offset, shape, hashes),)
    return headers, rows_by_rank


def _merge_tensors(rows_by_rank: dict[int, dict[str, TensorRow]]) -> tuple[dict[str, TensorRow], _Renamed]:
    writers = Counter(name for rows in rows_by_rank.values() for name in rows)
    tensors: dict[str, TensorRow] = {}
    repeated: dict[str, dict[int, TensorRow]] = {}
    for rank, rows in rows_by_rank.items():
        for name, row in rows.items():
            if writers[name] == 1:
                tensors[name] = row
            else:
                repeated.setdefault(name, {})[rank] = row
    renamed: _Renamed = {}
    for name, by_rank in repeated.items():
        if _are_one_empty_tensor(by_rank.values()):
            tensors[name] = by_rank[min(by_rank)]
        else:  # each rank has a tensor of its own
            renamed[name] = {rank: f"{name}@{rank}" for rank in by_rank}
            tensors |= {renamed[name][rank]: row for rank, row in by_rank.items()}
    return tensors, renamed


def _are_one_empty_tensor(rows: Iterable[TensorRow]) -> bool:
    kinds = {(dtype, tuple(shape)) for dtype, shape, _ in rows}
    return len(kinds) == 1 and all(0 in shape for _, shape in kinds)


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

    def keep_per_rank(self, values: Variants) -> Any:
        """Store a value for each rank. A rank that has none gets the lowest rank's."""
        by_rank = {}
        for ranks, value in values:
            for rank in ranks:
                by_rank[rank] = self._with_tensor_names_of(rank, value)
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
