"""Computes fingerprints: short hashes that tell whether tensors are equal."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from torchkeep.manifest.hashing import digest
from torchkeep.manifest.index import BLOCK
from torchkeep.storage import pages
from torchkeep.tensors import raw, shards, special
from torchkeep.tensors.data_file import blocks_of

_SAMPLES = 64
_WORDS_AT_ONCE = 1 << 19
_INTEGERS = {1: torch.int8, 2: torch.int16}


def of_whole(value: object) -> str:
    """Return one fingerprint of every element of the tensors in `value`.

    A sharded tensor is gathered first, so that its fingerprint is the same however it is sharded.
    """
    with raw.untracked():
        return _of_dense(map(shards.gathered, dense_parts(value)))


def _of_dense(tensors: Iterable[torch.Tensor]) -> str:
    hasher = xxhash.xxh3_64()
    for tensor in tensors:
        hasher.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        if raw.is_plain_memory(tensor):
            hasher.update(raw.bytes_of(tensor))
        elif not tensor.is_meta:
            scratch = pages.allocate(min(BLOCK, pages.round_up(tensor.nbytes)))
            for block in blocks_of(tensor, scratch):
                hasher.update(block)
    return hasher.hexdigest()


def of_whole_in_place(tensors: Sequence[torch.Tensor]) -> list[str]:
    """Return a fingerprint of every element of each dense tensor, without bringing a GPU's tensors to the host.

    They are for comparing between the ranks of one job, and not for storing: they depend on the kind of device.
    """
    multipliers: dict[torch.device, torch.Tensor] = {}
    sums: dict[int, torch.Tensor] = {}
    with raw.untracked():
        for position, tensor in enumerate(tensors):
            if tensor.is_cuda and tensor.numel():
                if tensor.device not in multipliers:
                    multipliers[tensor.device] = _odd_multipliers().to(tensor.device)
                sums[position] = _weighted_sums(tensor, multipliers[tensor.device])
        return [_of_dense([sums.get(position, tensor)]) for position, tensor in enumerate(tensors)]


@cache
def _odd_multipliers() -> torch.Tensor:
    return torch.from_numpy(np.random.PCG64(0).random_raw(_WORDS_AT_ONCE).view(np.int64) | 1)


def _weighted_sums(tensor: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
    """Return a 64-bit sum for each block of the tensor's bits. Two that differ agree less than once in 2**32."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    words = flat.view(_INTEGERS.get(tensor.itemsize, torch.int32))
    return torch.stack([(block * multipliers[: len(block)]).sum() for block in words.split(_WORDS_AT_ONCE)])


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
