"""How torch's pickles refer to the bytes outside them."""

from typing import Any, NamedTuple

import torch

from torchkeep.errors import UnsupportedError
from torchkeep.foreign.pickles.machine import Name
from torchkeep.foreign.pickles.tensors import ELEMENTS
from torchkeep.foreign.pickles.values import expect
from torchkeep.foreign.strided import Span, StridedTensor, are_counts
from torchkeep.storage.store import Reader


class Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    device: str
    length: int

    @staticmethod
    def described(reader: Reader, kind: Any, key: Any, device: Any, length: Any) -> "Storage":
        """From the nodes of a pickle. Raises `TypeError` or `ValueError` if they are something else."""
        name = expect(kind, Name).text
        word = name.rpartition(".")[2].lstrip("_").removesuffix("Storage")
        if word not in ELEMENTS:
            raise UnsupportedError(
                f"{reader.location} keeps a tensor in a {name}, which cannot be read. Save it in another dtype."
            )
        if not are_counts([length]):
            raise ValueError
        return Storage(key_of(key), ELEMENTS[word], expect(device, str)[:32].partition(":")[0], length)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def flat(self, span: Span, offset: int = 0, *, swap_bytes: bool = False) -> StridedTensor:
        tensor = StridedTensor(span, self.dtype, (self.length,), None, offset, swap_bytes=swap_bytes)
        tensor.device = self.device
        return tensor


def key_of(node: Any) -> str:
    if type(node) not in (str, int) or len(key := str(node)) > 200:
        raise ValueError
    return key
