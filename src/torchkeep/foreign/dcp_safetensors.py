"""Reads the safetensors files that torch.distributed.checkpoint writes.

Each tensor in one is a chunk of a larger tensor, and the header says at which offset. `HuggingFaceStorageWriter` leaves
a folder of them with nothing else: neither the number of ranks nor a tensor's whole shape is recorded.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torchkeep.errors import DamagedError, UnsupportedError, warn
from torchkeep.foreign import safetensors
from torchkeep.foreign.joined_tensors import JoinedBoxes, cover_exactly
from torchkeep.foreign.parsing import Parsed, damaged, first_bytes
from torchkeep.foreign.spans import are_counts, is_shape
from torchkeep.storage.store import Reader, Store
from torchkeep.tensors.boxes import Box
from torchkeep.tensors.lazy import LazyTensor

FORMAT = "torch.distributed.checkpoint"

_SHARD_NAME = re.compile(r"shard-(?P<rank>\d{1,9})-model-\d+-of-\d+\.safetensors")
"""The ranks are counted from 1."""
_OFFSETS_KEY = "DCP_SHARDING_INFO"
_HEAD_BYTES = 4096
_COPY_ALL = "Copy the files of every rank into one folder."


class StoredChunk(NamedTuple):
    name: str
    box: Box
    tensor: LazyTensor


def is_shard_name(name: str) -> bool:
    return _SHARD_NAME.fullmatch(name) is not None


def holds_inner_chunks(reader: Reader) -> bool:
    """Whether a safetensors file says that one of its tensors begins somewhere inside a larger one."""
    if _OFFSETS_KEY.encode() not in first_bytes(reader, _HEAD_BYTES):
        return False
    return any(any(chunk.box.offset) for chunk in chunks_in(reader))


def chunks_in(reader: Reader) -> Iterator[StoredChunk]:
    """Yield the tensors of a safetensors file, each with its place in the whole."""
    if not safetensors.recognises(reader):
        raise damaged(reader.location, "it does not start as a safetensors file does")
    tensors = safetensors.parse(reader).tree
    header, _ = safetensors.read_header(reader)
    try:
        places = json.loads(header["__metadata__"].get(_OFFSETS_KEY, "{}"))
        # A file that was converted since may have kept this metadata, with other names.
        offsets = {name: places[name]["saved_offsets"] for name in tensors if name in places}
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise damaged(reader.location, "its header does not say where its tensors lie") from None
    for name, tensor in tensors.items():
        offset = offsets.get(name, [0] * len(tensor.shape))
        if not are_counts(offset, len(tensor.shape)):
            raise damaged(reader.location, f"{name:.200} has an impossible offset")
        yield StoredChunk(name, Box(tuple(offset), tensor.shape), tensor)


def parse(store: Store) -> Parsed:
    """Join the shards in a folder."""
    matches = [match for match in map(_SHARD_NAME.fullmatch, sorted(store.sizes())) if match]
    ranks = {int(match["rank"]) for match in matches}
    for rank in range(1, max(ranks)):
        if rank not in ranks:
            raise DamagedError(f"{store.location()} is damaged: it has no shard-{rank:05}-* file. {_COPY_ALL}")
    if len(ranks) == 1:
        raise UnsupportedError(
            f"{store.location()} holds the shards of one rank, and nothing says that there were no others. {_COPY_ALL} "
            "If there were none, save it again without save_distributed=True."
        )
    chunks: dict[str, list[StoredChunk]] = defaultdict(list)
    for match in matches:
        for chunk in chunks_in(store.open(match.string)):
            chunks[chunk.name].append(chunk)
    tree = {name: _joined(store, its_chunks) for name, its_chunks in chunks.items()}
    warn(
        f"{store.location()} has the shards of {len(ranks)} ranks, and does not record how many there were. "
        "If a file of the last ranks is missing, tensors lack their ends. Check that number."
    )
    return Parsed(FORMAT, tree)


def _joined(store: Store, chunks: list[StoredChunk]) -> JoinedBoxes:
    name, first_box, first = chunks[0]
    if any(chunk.tensor.dtype != first.dtype or len(chunk.box.shape) != len(first_box.shape) for chunk in chunks):
        raise damaged(store.location(), f"its shards of {name:.200} are not of one tensor")
    filled = [chunk for chunk in chunks if all(chunk.box.shape)]
    shape = tuple(
        max(chunk.box.offset[axis] + chunk.box.shape[axis] for chunk in filled or chunks)
        for axis in range(len(first_box.shape))
    )
    if not is_shape(shape) or not cover_exactly([chunk.box for chunk in filled], shape):
        raise DamagedError(f"{store.location()} is damaged: its shards of {name:.200} do not cover it. {_COPY_ALL}")
    return JoinedBoxes(first.dtype, shape, {chunk.box: partial(_tensor_of, chunk) for chunk in filled})


def _tensor_of(chunk: StoredChunk) -> LazyTensor:
    return chunk.tensor
