"""Weights as Hugging Face's libraries lay them out: one file, or shards and an index."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from torchkeep.errors import DamagedError
from torchkeep.foreign import files
from torchkeep.foreign.documents import inner_path, parse_json
from torchkeep.foreign.parsed import Parsed
from torchkeep.storage.store import Reader, Store, read_bytes

_STEMS = (
    "model",
    "pytorch_model",
    "diffusion_pytorch_model",
    "open_clip_model",
    "open_clip_pytorch_model",
    "pytorch_model_fsdp",
    "adapter_model",
)
_WEIGHTS = re.compile(
    rf"(?P<stem>{'|'.join(_STEMS)})(?P<number>_[1-9]\d*)?(?P<variant>\.[a-z]\w*)?(?P<shard>-\d+-of-\d+)?"
    r"(?P<late>\.[a-z]\w*)?\.(?P<format>safetensors|bin)(?P<index>\.index(?P<last>\.\w+)?\.json)?"
)
_SHARD = re.compile(r"-(\d+)-of-(\d{1,5})(?=\.)")
_PEEK = 64 << 10


def is_weights(name: str) -> bool:
    return _WEIGHTS.fullmatch(name) is not None


def choose(names: Collection[str]) -> dict[str, str]:
    """The file to start from for each model in a folder: "model", and "model_1" and so on if there are more."""
    best: dict[str, tuple[Any, ...]] = {}
    for found in filter(None, map(_WEIGHTS.fullmatch, names)):
        rank = (
            found["stem"] == "adapter_model",
            found["variant"] or found["late"] or found["last"] or "",
            found["format"] != "safetensors",
            _STEMS.index(found["stem"]),
            bool(found["shard"]),
            bool(found["index"]),
            found.string,
        )
        key = "model" + (found["number"] or "")
        best[key] = min(rank, best.get(key, rank))
    if "model" in best:
        return {key: best[key][-1] for key in sorted(best)}
    indexes = sorted(name for name in names if name.endswith(".safetensors.index.json"))
    return {"model": indexes[0]} if len(indexes) == 1 else {}


def siblings(name: str) -> list[str]:
    """All the shards that a shard's name tells of. Any other file stands alone."""
    found = _SHARD.search(name)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        return [name]
    before, after = name[: found.start(1)], name[found.end(1) :]
    return [f"{before}{number:0{len(found[1])}}{after}" for number in range(1, int(found[2]) + 1)]


def is_index(reader: Reader) -> bool:
    head = read_bytes(reader, 0, min(reader.size, _PEEK))
    return head.lstrip().startswith(b"{") and b"\0" not in head and b'"weight_map"' in head


def weight_map(index: Reader) -> dict[str, str]:
    match parse_json(index):
        case {"weight_map": dict(places)} if places:
            for file in {file if isinstance(file, str) else None for file in places.values()}:
                inner_path(file, index.location)
            return places
    raise DamagedError(f"{index.location} is damaged: it has no weight_map. Download or copy it again.")


def parse(store: Store, name: str) -> Parsed:
    """The weights that start from this file."""
    if name.endswith(".json"):
        return parse_index(store, store.open(name))
    names = siblings(name)
    return files.parse(store.open(name)) if len(names) == 1 else _join(store, names, {})


def parse_index(store: Store, index: Reader) -> Parsed:
    places = weight_map(index)
    return _join(store, sorted(set(places.values())), places)


def _join(store: Store, names: list[str], places: Mapping[str, str]) -> Parsed:
    shards = {}
    for name in names:
        if not store.is_file(name):
            raise DamagedError(
                f"{store.location()} is damaged: its shard {name} is missing. Download or copy the whole folder."
            )
        shards[name] = files.parse(store.open(name))
        if not isinstance(shards[name].tree, dict):
            raise DamagedError(f"{store.location(name)} is damaged: it should be a shard, and holds no named weights.")
    tree = {}
    for key, name in places.items():
        if key not in shards[name].tree:
            raise DamagedError(
                f"{store.location(name)} is damaged: it lacks {key:.200}, which the index puts there. "
                "Download or copy the whole folder again."
            )
        tree[key] = shards[name].tree[key]
    for shard in shards.values():
        for key, value in shard.tree.items():
            tree.setdefault(key, value)
    return combined(f"sharded {shards[names[0]].format}", tree, shards.values())


def combined(format: str, tree: Any, parts: Collection[Parsed]) -> Parsed:
    classes = frozenset(name for part in parts for name in part.classes)
    return Parsed(format, tree, all(part.checksums for part in parts), classes)
