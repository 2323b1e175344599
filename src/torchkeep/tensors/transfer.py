"""Filling tensors from files in two phases, so that nothing live changes until everything is verified."""

from collections.abc import Hashable

import torch

from torchkeep.tensors import raw, shards
from torchkeep.tensors.lazy import LazyTensor, run_reads


class Transfer:
    """New tensors are read once, during `verify`. Live ones are read twice, which needs no second copy of them."""

    def __init__(self) -> None:
        self._new: dict[Hashable, tuple[LazyTensor, torch.Tensor]] = {}
        self._live: dict[Hashable, tuple[LazyTensor, torch.Tensor]] = {}
        self._reused: dict[LazyTensor, torch.Tensor] = {}
        self._claimed: set[int] = set()

    def new(
        self, source: LazyTensor, device: torch.device = raw.CPU, *, like: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A tensor that `verify` will fill, laid out as `like` is. Tied tensors stay tied."""
        key = source, device if like is None else like.device, shards.is_sharded(like)
        if key not in self._new:
            with raw.untracked():
                tensor = source.empty(device) if like is None else torch.empty_like(like, dtype=source.dtype)
            raw.prefer_huge_pages(shards.local(tensor))
            self._new[key] = source, tensor
        return self._new[key][1]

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
        """Reuse the live tensor if it fits and owns its memory: a view may look into anything, such as the dataset."""
        if source in self._reused:
            return self._reused[source]
        if raw.can_fill(live, source.shape) and live.dtype == source.dtype and live.grad_fn is None:
            storage = shards.local(live).untyped_storage()
            owned = storage.nbytes() == live.nbytes or shards.is_sharded(live)
            if owned and storage.data_ptr() not in self._claimed:
                self.into(source, live)
                self._reused[source] = live
                return live
        return self.new(source, device, like=like)

    def verify(self) -> None:
        self._run([*((*pair, True) for pair in self._new.values()), *((*pair, False) for pair in self._live.values())])

    def apply(self) -> None:
        self._run([(*pair, True) for pair in self._live.values()])
        # Bytes went in behind autograd's back; caches such as autocast's go by the version.
        torch.autograd.graph.increment_version([shards.local(live) for _, live in self._live.values()])

    @staticmethod
    def _run(jobs: list[tuple[LazyTensor, torch.Tensor, bool]]) -> None:
        """Of a sharded tensor, only this rank's part is read."""
        devices = {tensor.device for _, tensor, fill in jobs if fill}
        raw.synchronize(devices)
        run_reads(
            read
            for source, tensor, fill in jobs
            for read in source.reads(shards.box_of(tensor), shards.local(tensor) if fill else None)
        )
        raw.synchronize(devices)
