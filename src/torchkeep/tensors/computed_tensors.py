"""Lazy tensors that are computed from others when they are loaded, so that only one result is in memory at a time."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch

from torchkeep.tensors import raw
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.read_steps import Read

Tensors = dict[str, torch.Tensor]


class ComputedTensor(LazyTensor):
    """A lazy tensor that a function computes each time that it is loaded.

    If the `sources` that the function reads are given, the tensor is verified through them and need not be computed.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        shape: Shape,
        compute: Callable[[], torch.Tensor],
        sources: Iterable[LazyTensor] = (),
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.sources = tuple(sources)
        self._compute = compute

    def load(self) -> torch.Tensor:
        with raw.untracked():
            return self._compute()

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterable[Read]:
        if into is None and self.sources:
            return [step for source in self.sources for step in source.reads(Box.whole(source.shape), None)]

        def read() -> None:
            tensor = self.load()
            if into is not None:
                into.copy_(box.of(tensor))

        return [(self.nbytes, read)]


class JointResults:
    """Makes lazy tensors of the results of functions that give several at once, as splitting a tensor does.

    Only the results of the latest call are kept, each until it is loaded. So a function runs once if its results are
    loaded one after another, and memory does not grow in any order.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # one function may read the results of another
        self._latest_call: object = None
        self._waiting: Tensors = {}

    def of(
        self, function: Callable[[Tensors], Tensors], inputs: Mapping[str, LazyTensor], outline: Tensors
    ) -> dict[str, LazyTensor]:
        """Return what the function gives for these inputs. `outline` has the results' names, shapes and dtypes."""

        def call() -> Tensors:
            return function({name: tensor.load() for name, tensor in inputs.items()})

        return {
            name: ComputedTensor(like.dtype, tuple(like.shape), partial(self._take, call, name), inputs.values())
            for name, like in outline.items()
        }

    def _take(self, call: Callable[[], Tensors], name: str) -> torch.Tensor:
        with self._lock:
            if self._latest_call is not call or name not in self._waiting:
                self._waiting = {}  # freed before the next results take their memory
                self._waiting = call()
                self._latest_call = call
            return self._waiting.pop(name)


def as_lazy(tensor: torch.Tensor) -> LazyTensor:
    """Let a tensor that is in memory already pass for a lazy one."""
    return ComputedTensor(tensor.dtype, tuple(tensor.shape), tensor.detach)


def cast(tensor: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    if tensor.dtype == dtype:
        return tensor
    return ComputedTensor(dtype, tensor.shape, lambda: tensor.load().to(dtype), [tensor])


def outline_of(tensor: LazyTensor) -> torch.Tensor:
    """Return a tensor of the same shape and dtype that takes no memory."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def have_equal_values(one: LazyTensor, other: LazyTensor) -> bool:
    """Compare two tensors bit for bit, reading them only if nothing else settles it."""
    if one is other:
        return True
    if (one.dtype, tuple(one.shape)) != (other.dtype, tuple(other.shape)):
        return False
    if not one.nbytes or (one.stored_hashes() is not None and one.stored_hashes() == other.stored_hashes()):
        return True
    return torch.equal(_as_bytes(one.load()), _as_bytes(other.load()))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
