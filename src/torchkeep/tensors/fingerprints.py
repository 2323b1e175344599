"""Short marks that tell whether tensors are equal."""

from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import nn

from torchkeep.manifest.hashing import digest
from torchkeep.manifest.index import BLOCK
from torchkeep.storage import pages
from torchkeep.tensors import raw, shards, special
from torchkeep.tensors.data_file import blocks_of

_SAMPLES = 64


def of_whole(value: object) -> str:
    """A sharded tensor is gathered, so that its mark is the same in any layout."""
    hasher = xxhash.xxh3_64()
    with raw.untracked():
        for tensor in dense_parts(value):
            tensor = tensor.full_tensor() if shards.is_sharded(tensor) else tensor
            hasher.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
            if raw.is_plain_memory(tensor):
                hasher.update(raw.bytes_of(tensor))
            elif not tensor.is_meta:
                for block in blocks_of(tensor, pages.allocate(min(BLOCK, pages.round_up(tensor.nbytes)))):
                    hasher.update(block)
    return hasher.hexdigest()


def of_samples(tensors: Sequence[torch.Tensor]) -> list[str]:
    """From a few elements spread over each, with one transfer for each device."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
    marks = [""] * len(tensors)
    with raw.untracked():
        for position, tensor in enumerate(tensors):
            # An odd stride, so as not to stay in one column.
            sample = tensor.reshape(-1)[:: tensor.numel() // _SAMPLES | 1]
            sample = sample if tensor.is_contiguous() else sample.clone()  # lets go of the flat copy
            groups.setdefault((tensor.device, tensor.dtype), {})[position] = sample
        for samples in groups.values():
            joined = torch.cat(list(samples.values())).cpu()
            data, start = raw.bytes_of(joined), 0
            for position, sample in samples.items():
                marks[position] = digest(data[start : start + sample.nbytes])
                start += sample.nbytes
    return marks


def dense_parts(value: object) -> list[Any]:
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in dense_parts(item)]
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return []
    if hasattr(value, "__tensor_flatten__") and not shards.is_sharded(value):
        return dense_parts([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    if value.layout != torch.strided or value.is_quantized:
        return dense_parts(special.take_apart(value))
    return [value]
