"""Tensors that are still in a file, and filling other tensors from them once all is verified."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from math import prod

import torch

from torchkeep.tensors import devices, late_copy, raw, shards
from torchkeep.tensors.boxes import Box, Shape
from torchkeep.tensors.read_steps import Read, run_reads


class LazyTensor:
    """A tensor that has not been read yet. One object stands for all the names of a tied tensor.

    It is no `ABC`, since that would slow `isinstance`, which a load calls several times for each tensor.
    """

    dtype: torch.dtype
    shape: Shape
    device: str = "cpu"
    """The device that it was saved from, as `devices.name_to_store` spells it."""
    order: Shape | None = None
    """Its dimensions from the slowest to the fastest in memory, if not row-major."""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterable[Read]:
        """Return the steps that verify this part of the tensor, and copy it to `into` if that is given."""
        raise NotImplementedError

    def stored_hashes(self) -> Hashable | None:
        """Return a value that only tensors with the same bytes have in common, if that is known without reading."""
        return None

    def empty(self, device: torch.device = raw.CPU) -> torch.Tensor:
        """Allocate a tensor of the same shape, dtype and memory order, without filling it."""
        if self.order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def load(self) -> torch.Tensor:
        """Read and verify the whole tensor, into new memory on the CPU."""
        with raw.untracked():
            tensor = self.empty()
        raw.prefer_huge_pages([tensor])
        run_reads(self.reads(Box.whole(self.shape), tensor))
        return tensor


_SourceAndTarget = tuple[LazyTensor, torch.Tensor]


class Transfer:
    """Collects the tensors that a load is to fill, then fills them with `verify` and `apply`.

    New tensors are read once, during `verify`. Live ones are read in both phases, so they need no second copy in
    memory.
    """

    def __init__(self) -> None:
        late_copy.settle_those_of_this_thread()
        self._new: dict[Hashable, _SourceAndTarget] = {}
        self._live: dict[Hashable, _SourceAndTarget] = {}
        self._reused: dict[LazyTensor, torch.Tensor] = {}
        self._claimed: set[int] = set()

    def new(
        self, source: LazyTensor, device: torch.device = raw.CPU, *, like: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return a new tensor that `verify` will fill. It is laid out as `like`, if given. Tied tensors stay tied."""
        if like is not None:
            device = like.device
        key = source, device, shards.is_sharded(like)
        if key in self._new:
            _, tensor = self._new[key]
            return tensor
        with raw.untracked():
            tensor = source.empty(device) if like is None else torch.empty_like(like, dtype=source.dtype)
        self._new[key] = source, tensor
        return tensor

    def add(self, source: LazyTensor, tensor: torch.Tensor) -> None:
        """Have `verify` fill a tensor that the caller has just made."""
        self._new[id(tensor)] = source, tensor

    def into(self, source: LazyTensor, live: torch.Tensor) -> None:
        """Have `apply` overwrite a live tensor of the same shape. Of two sources for it, the later wins."""
        self._live[raw.identity(live)] = source, live
        self.claim(live)

    def claim(self, live: torch.Tensor) -> None:
        """Keep `into_or_new` from reusing this tensor's memory."""
        self._claimed.add(shards.local(live).untyped_storage().data_ptr())

    def into_or_new(
        self, source: LazyTensor, live: object, device: torch.device, *, like: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return the live tensor, which `apply` will overwrite, if it fits and owns its memory; else return a new one.

        A view is not reused, because it may look into anything, such as the dataset.
        """
        if source in self._reused:
            return self._reused[source]
        if raw.can_fill(live, source.shape) and live.dtype == source.dtype and live.grad_fn is None:
            storage = shards.local(live).untyped_storage()
            owns_its_memory = storage.nbytes() == live.nbytes or shards.is_sharded(live)
            if owns_its_memory and storage.data_ptr() not in self._claimed:
                self.into(source, live)
                self._reused[source] = live
                return live
        return self.new(source, device, like=like)

    def verify(self) -> None:
        """Fill the new tensors, and check the stored bytes for the live ones without changing them."""
        raw.prefer_huge_pages(shards.local(tensor) for _, tensor in self._new.values())
        _read(to_fill=self._new.values(), to_check=self._live.values())

    def apply(self) -> None:
        """Overwrite the live tensors."""
        _read(to_fill=self._live.values(), to_check=())
        # Autograd did not see the bytes go in, and caches such as autocast's go by a tensor's version.
        torch.autograd.graph.increment_version([shards.local(live) for _, live in self._live.values()])


def _read(to_fill: Collection[_SourceAndTarget], to_check: Collection[_SourceAndTarget]) -> None:
    """Read and verify the sources. Of a sharded tensor, only this rank's part is read."""

    def reads() -> Iterator[Read]:
        for source, target in to_fill:
            for box, part in shards.boxes_of(target):
                yield from source.reads(box, part)
        for source, target in to_check:
            for box, _ in shards.boxes_of(target):
                yield from source.reads(box, None)

    target_devices = {target.device for _, target in to_fill}
    devices.synchronize(target_devices)
    run_reads(reads(), target_devices)
    devices.synchronize(target_devices)
