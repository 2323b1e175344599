"""Computes fingerprints: short hashes that tell whether tensors are equal."""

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
    """Return one fingerprint of every element of the tensors in `value`.

    A sharded tensor is gathered first, so that its fingerprint is the same however it is sharded.
    """
    hasher = xxhash.xxh3_64()
    with raw.untracked():
        for tensor in dense_parts(value):
            if shards.is_sharded(tensor):
                tensor = tensor.full_tensor()
            hasher.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
            if raw.is_plain_memory(tensor):
                hasher.update(raw.bytes_of(tensor))
            elif not tensor.is_meta:
                scratch = pages.allocate(min(BLOCK, pages.round_up(tensor.nbytes)))
                for block in blocks_of(tensor, scratch):
                    hasher.update(block)
    return hasher.hexdigest()


def of_samples(tensors: Sequence[torch.Tensor]) -> list[str]:
    """Return a fingerprint for each tensor, made from a few elements that are spread over it.

    The samples of one device and dtype come to the host in a single transfer.
    """
    groups: dict[tuple[torch.device, torch.dtype], dict[int, torch.Tensor]] = {}
    fingerprints = [""] * len(tensors)
    with raw.untracked():
        for position, tensor in enumerate(tensors):
            stride = (tensor.numel() // _SAMPLES) | 1  # odd, so that the sample does not stay in one column
            sample = tensor.reshape(-1)[::stride]
            if not tensor.is_contiguous():
                sample = sample.clone()  # frees the copy that `reshape` had to make
            groups.setdefault((tensor.device, tensor.dtype), {})[position] = sample
        for samples in groups.values():
            joined = torch.cat(list(samples.values())).cpu()
            data, start = raw.bytes_of(joined), 0
            for position, sample in samples.items():
                fingerprints[position] = digest(data[start : start + sample.nbytes])
                start += sample.nbytes
    return fingerprints


def dense_parts(value: object) -> list[Any]:
    """Return the dense tensors that hold the data of a tensor of any kind, or of a list of them."""
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in dense_parts(item)]
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return []
    if hasattr(value, "__tensor_flatten__") and not shards.is_sharded(value):
        inner_names, _ = value.__tensor_flatten__()
        return dense_parts([getattr(value, name) for name in inner_names])
    if value.layout != torch.strided or value.is_quantized:
        return dense_parts(special.take_apart(value))
    return [value]
