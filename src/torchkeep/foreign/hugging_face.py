"""Reads weights as Hugging Face's libraries lay them out: one file, or shards and an index."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torchkeep.errors import DamagedError
from torchkeep.foreign import single_file
from torchkeep.foreign.documents import inner_path, parse_json
from torchkeep.foreign.parsing import Parsed, combined, damaged, first_bytes
from torchkeep.storage.store import Reader, Store

_STEMS = (
    "model",
    "pytorch_model",
    "diffusion_pytorch_model",
    "open_clip_model",
    "open_clip_pytorch_model",
    "pytorch_model_fsdp",
    "adapter_model",
)
"""How the names of weight files start, in order of preference."""
_WEIGHTS_NAME = re.compile(
    rf"""
    (?P<stem>{"|".join(_STEMS)})
    (?P<number>_[1-9]\d*)?                  # Accelerate numbers the models after the first
    (?P<variant>\.[a-z]\w*)?                # such as .fp16, which releases have put in three different places
    (?P<shard>-\d+-of-\d+)?
    (?P<variant_after_shard>\.[a-z]\w*)?
    \.(?P<format>safetensors|bin)
    (?P<index>\.index(?P<variant_in_index>\.\w+)?\.json)?
    """,
    re.VERBOSE,
)
_SHARD_NUMBERS = re.compile(r"-(?P<number>\d+)-of-(?P<total>\d{1,5})(?=\.)")
_INDEX_HEAD_BYTES = 64 << 10


def is_weights(name: str) -> bool:
    """Whether this is one of the names that the libraries give to weights, their shards or their index."""
    return _WEIGHTS_NAME.fullmatch(name) is not None


def choose(names: Collection[str]) -> dict[str, str]:
    """Choose the file to start from for each model in a folder.

    The keys are "model", and "model_1" and so on if there are more. The result is empty if there are no such weights.
    """
    candidates = defaultdict(list)
    for name in names:
        match = _WEIGHTS_NAME.fullmatch(name)
        if match:
            candidates["model" + (match["number"] or "")].append(match)
    if "model" in candidates:
        return {key: min(candidates[key], key=_preference).string for key in sorted(candidates)}
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    if len(indexes) == 1:
        return {"model": indexes[0]}
    return {}


def _preference(match: re.Match[str]) -> tuple[Any, ...]:
    """Return a sort key that is least for the best file: a whole model, of no variant, in safetensors, unsharded."""
    is_adapter = match["stem"] == "adapter_model"
    variant = match["variant"] or match["variant_after_shard"] or match["variant_in_index"] or ""
    is_pickled = match["format"] != "safetensors"
    is_shard = match["shard"] is not None
    is_an_index = match["index"] is not None
    return is_adapter, variant, is_pickled, _STEMS.index(match["stem"]), is_shard, is_an_index, match.string


def all_shards(name: str) -> list[str]:
    """Given a name such as "model-00001-of-00003.bin", return those of all its shards. Any other name stands alone."""
    match = _SHARD_NUMBERS.search(name)
    if not match:
        return [name]
    total = int(match["total"])
    if not 1 <= int(match["number"]) <= total:
        return [name]
    before, after = name[: match.start("number")], name[match.end("number") :]
    width = len(match["number"])
    return [f"{before}{number:0{width}}{after}" for number in range(1, total + 1)]


def is_index(reader: Reader) -> bool:
    """Whether a file is an index of shards. Its content decides, since other files are called `*.index.json` too."""
    head = first_bytes(reader, _INDEX_HEAD_BYTES)
    return head.lstrip().startswith(b"{") and b"\0" not in head and b'"weight_map"' in head


def weight_map(index: Reader) -> dict[str, str]:
    """Return the shard of each weight, as an index gives it. No shard's name leads out of the index's folder."""
    match parse_json(index):
        case {"weight_map": dict(shard_of)} if shard_of:
            checked = set()  # Very many weights share a few shards.
            for shard in shard_of.values():
                if not isinstance(shard, str) or shard not in checked:
                    checked.add(inner_path(shard, index.location))
            return shard_of
    raise damaged(index.location, "it has no weight_map")


def parse(store: Store, name: str) -> Parsed:
    """Read the weights that start from this file, which may be an index, a shard, or the only file."""
    if name.endswith(".json"):
        return parse_index(store, store.open(name))
    shard_names = all_shards(name)
    if len(shard_names) == 1:
        return single_file.parse(store.open(name))
    return _join_shards(store, shard_names, shard_of={})


def parse_index(store: Store, index: Reader) -> Parsed:
    """Read the weights that an index lists. `store` is the folder of the index."""
    shard_of = weight_map(index)
    return _join_shards(store, sorted(set(shard_of.values())), shard_of)


def _join_shards(store: Store, shard_names: list[str], shard_of: Mapping[str, str]) -> Parsed:
    """Join the shards' weights. Those in `shard_of` must be where it says; any others follow them."""
    shards = {name: _parse_shard(store, name) for name in shard_names}
    tree = {}
    for key, name in shard_of.items():
        if key not in shards[name].tree:
            raise DamagedError(
                f"{store.location(name)} is damaged: it lacks {key:.200}, which the index puts there. "
                "Download or copy the whole folder again."
            )
        tree[key] = shards[name].tree[key]
    for shard in shards.values():
        for key, value in shard.tree.items():
            tree.setdefault(key, value)
    first_shard = shards[shard_names[0]]
    return combined(f"sharded {first_shard.format}", tree, shards.values())


def _parse_shard(store: Store, name: str) -> Parsed:
    if not store.is_file(name):
        raise DamagedError(
            f"{store.location()} is damaged: its shard {name} is missing. Download or copy the whole folder."
        )
    shard = single_file.parse(store.open(name))
    if not isinstance(shard.tree, dict):
        raise damaged(store.location(name), "it should be a shard, and holds no named weights")
    return shard
