"""Joining what the ranks wrote of one entry into one index."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from torchkeep.distributed.communicator import Variants
from torchkeep.errors import UnsupportedError
from torchkeep.manifest.index import Chunk, Header, Index, TensorRecord

# Where pipeline stages and ZeRO ranks each have some of the names, and the checkpoint is to have them all.
_JOINED: dict[str, set[tuple[str, ...]]] = {
    "module": {("state",), ("details", "versions")},
    "optimizer": {("state", "state"), ("details", "shapes"), ("details", "parameters")},
}


class Written(NamedTuple):
    """One data file of one rank."""

    header: Header
    size: int
    tensors: list[tuple[str, str, tuple[int, ...], int, tuple[int, ...], tuple[int, ...], str]]
    """Name, dtype and whole shape; then the first byte, offset, shape and hashes of the chunk."""


def merge_entry(entry: str, values: Variants, files: Mapping[int, list[Written]], size: int, per_rank: bool) -> Index:
    """`files` is by rank, and `size` is the number of ranks. With `per_rank`, no rank takes another's value."""
    headers: list[Header] = []
    found: dict[str, list[tuple[int, str, tuple[int, ...], Chunk]]] = {}
    for rank, written in files.items():
        for header, _, held in written:
            for name, dtype, shape, start, offset, extent, hashes in held:
                found.setdefault(name, []).append(
                    (rank, dtype, shape, Chunk(len(headers), start, offset, extent, hashes))
                )
            headers.append(header)

    tensors: dict[str, TensorRecord] = {}
    aliases: dict[str, dict[int, str]] = {}
    for name, parts in found.items():
        _, dtype, shape, chunk = parts[0]
        if len(parts) == 1 and chunk.shape == shape:
            tensors[name] = TensorRecord(dtype, shape, [chunk])
        elif all(chunk.shape == shape for _, _, shape, chunk in parts) and not _is_one_tensor(parts):
            aliases[name] = {rank: f"{name}@{rank}" for rank, _, _, _ in parts}
            tensors |= {f"{name}@{rank}": TensorRecord(dtype, shape, [chunk]) for rank, dtype, shape, chunk in parts}
        elif _is_one_tensor(parts):
            tensors[name] = TensorRecord(dtype, shape, [part[3] for part in parts if prod(part[3].shape)] or [chunk])
        else:
            raise UnsupportedError(
                f"Cannot save {entry}.{name}: the ranks' shards do not make up one tensor. All ranks that hold a shard "
                "must save together, replicas must be equal, and different models need different entry names."
            )
    joiner = _Joiner(aliases, size)
    if size == 1:
        return Index(values[0][1], headers, tensors)
    return Index(joiner.apart(values, absent=True) if per_rank else joiner.join(values), headers, tensors)


def _is_one_tensor(parts: list[tuple[int, str, tuple[int, ...], Chunk]]) -> bool:
    filled = [tuple(chunk.offset) for _, _, _, chunk in parts if prod(chunk.shape)]
    return (
        all(part[1:3] == parts[0][1:3] for part in parts)
        and len(set(filled)) == len(filled)
        and sum(prod(chunk.shape) for _, _, _, chunk in parts) == prod(parts[0][2])
    )


class _Joiner:
    """Makes one tagged JSON value, from which each rank reads its own back."""

    def __init__(self, aliases: Mapping[str, Mapping[int, str]], size: int) -> None:
        self._aliases, self._size = aliases, size

    def join(self, values: Variants, kind: str = "", path: tuple[str, ...] = ()) -> Any:
        first = values[0][1]
        same = all(repr(value) == repr(first) for _, value in values[1:])  # 1 equals 1.0 and True
        if same and not (self._aliases and isinstance(first, dict | list)):
            return first
        if all(isinstance(value, dict) for _, value in values):
            tag = first.get("$")
            if tag == "tensor" or any(value.get("$") != tag for _, value in values):
                return first if same and first["name"] not in self._aliases else self.apart(values)
            kind, path = (tag, ()) if tag else (kind, path)
            if path in _JOINED.get(kind, ()) or all(list(value) == list(first) for _, value in values):
                inside: dict[str, Variants] = {}
                for ranks, value in values:
                    for key, item in value.items():
                        inside.setdefault(key, []).append((ranks, item))
                return {key: self.join(items, kind, (*path, key)) for key, items in inside.items()}
        if not same and (kind, path) == ("optimizer", ("state", "param_groups")):
            return self._groups(values)
        if all(isinstance(value, list) and len(value) == len(first) for _, value in values) and (
            same or any(isinstance(item, dict | list) for item in first)
        ):
            return [self.join([(ranks, value[at]) for ranks, value in values]) for at in range(len(first))]
        return self.apart(values)

    def apart(self, values: Variants, *, absent: bool = False) -> Any:
        """A rank with no value of its own gets null if `absent`, and otherwise the first."""
        own = {rank: self._as_of(rank, value) for ranks, value in values for rank in ranks}
        fallback = None if absent else own[min(own)]
        return {"$": "per_rank", "values": [own.get(rank, fallback) for rank in range(self._size)]}

    def _groups(self, values: Variants) -> list[Any]:
        """Parameter groups at the same position are one group if their settings agree."""
        groups: dict[tuple[int, str], tuple[Variants, dict[str, None]]] = {}
        for ranks, held in values:
            for position, group in enumerate(held):
                settings = {**group, "params": []}
                variants, names = groups.setdefault((position, repr(settings)), ([], {}))
                variants.append((ranks, settings))
                names |= dict.fromkeys(group["params"])
        if sum(len(names) for _, names in groups.values()) != len({n for _, names in groups.values() for n in names}):
            return self.apart(values)  # the ranks treat one parameter differently
        return [{**self.join(variants), "params": list(names)} for variants, names in groups.values()]

    def _as_of(self, rank: int, value: Any) -> Any:
        if not self._aliases or not isinstance(value, dict | list):
            return value
        if isinstance(value, list):
            return [self._as_of(rank, item) for item in value]
        if value.get("$") == "tensor":
            return {**value, "name": self._aliases.get(value["name"], {}).get(rank, value["name"])}
        return {key: self._as_of(rank, item) for key, item in value.items()}
