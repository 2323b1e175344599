"""What differs between two checkpoints, bit for bit. One pair of tensors is in memory at a time."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchkeep.catalog.listing import CheckpointInfo
from torchkeep.progress import Advance, bar, no_progress
from torchkeep.storage.locate import PathLike
from torchkeep.tensors import special
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import leaves, pairing
from torchkeep.tools.computed import as_doubles, dtype_name, element_bytes, flat_slices
from torchkeep.tools.leaves import FlatCheckpoint, Leaves, describe
from torchkeep.tree import Live

_CONFIG_ENTRY = "(config)"
_MAX_ITEMS_SHOWN_WHOLE = 4


@dataclass(frozen=True)
class Difference:
    """One name at which checkpoints A and B differ. The fields are those of the command's JSON."""

    entry: str
    """The key at the top of the checkpoint."""
    name: str
    """The full dotted path, the entry included."""
    kind: str
    """One of: removed (only in A), added (only in B), shape, dtype, values (of a tensor), value (of anything else)."""
    detail: str
    change: float | None = None
    """For a tensor's values: the norm of B - A over the larger of their norms, among the elements that are finite."""
    ranks: tuple[int, ...] | None = None
    """The ranks that have this difference, or `None` if all have it."""


class _ValueDifference(NamedTuple):
    """The part of a `Difference` that depends only on the two values, whatever their name."""

    kind: str
    detail: str
    change: float | None = None


def differences(a: PathLike | CheckpointInfo, b: PathLike | CheckpointInfo) -> list[Difference]:
    """Open two checkpoints of any formats, and compare their state."""
    first, second, _ = pairing.pair(leaves.open_flat(a), leaves.open_flat(b))
    return state_differences(first, second)


def config_differences(a: FlatCheckpoint, b: FlatCheckpoint) -> list[Difference]:
    """Compare the configs. Another tool's checkpoint may have no place for one, so its lack is no difference."""
    for checkpoint in (a, b):
        if checkpoint.manifest is None and checkpoint.config is None:
            return []
    return _LeafComparer().compare(_config_leaves(a.config), _config_leaves(b.config))


def _config_leaves(config: Any) -> Leaves:
    if config in (None, {}):
        return {}
    return leaves.flatten(config, _CONFIG_ENTRY)


def state_differences(a: FlatCheckpoint, b: FlatCheckpoint) -> list[Difference]:
    """Compare what each rank saved. A NaN equals a NaN."""
    pairs = _pair_ranks(a, b)
    ranks_with: dict[Difference, list[int]] = {}
    with bar("Comparing", _bytes_to_compare(pairs)) as advance:
        comparer = _LeafComparer(advance)
        for rank, (leaves_a, leaves_b) in enumerate(pairs):
            for difference in comparer.compare(leaves_a, leaves_b):
                ranks_with.setdefault(difference, []).append(rank)

    result = []
    for difference, ranks in ranks_with.items():
        if len(ranks) < len(pairs):
            noun = "rank" if len(ranks) == 1 else "ranks"
            detail = f"{noun} {', '.join(map(str, ranks))}: {difference.detail}"
            difference = replace(difference, detail=detail, ranks=tuple(ranks))
        result.append(difference)
    return result


def _pair_ranks(a: FlatCheckpoint, b: FlatCheckpoint) -> list[tuple[Leaves, Leaves]]:
    """The leaves of A and of B for each rank. If one has fewer ranks, they are repeated."""
    ranks_a, ranks_b = a.ranks, b.ranks
    if a.manifest is None or b.manifest is None:
        # Only torchkeep records metadata, so all of it would count as a difference.
        ranks_a = [_without_metadata(rank) for rank in ranks_a]
        ranks_b = [_without_metadata(rank) for rank in ranks_b]
    count = max(len(ranks_a), len(ranks_b))
    return [(ranks_a[rank % len(ranks_a)], ranks_b[rank % len(ranks_b)]) for rank in range(count)]


def _without_metadata(all_leaves: Leaves) -> Leaves:
    return {name: leaf for name, leaf in all_leaves.items() if not leaf.is_metadata}


def _bytes_to_compare(pairs: list[tuple[Leaves, Leaves]]) -> int:
    """The total for the progress bar, in which each pair of values counts once."""
    sizes = {}
    for a, b in pairs:
        for name in a.keys() & b.keys():
            sizes[id(a[name].value), id(b[name].value)] = leaves.stored_size(a[name].value)
    return sum(sizes.values())


class _LeafComparer:
    """Compares leaves by name. It remembers each result, since tied names and ranks share their tensors."""

    def __init__(self, advance: Advance = no_progress) -> None:
        self._advance = advance
        self._results: dict[tuple[int, int], _ValueDifference | None] = {}

    def compare(self, a: Leaves, b: Leaves) -> list[Difference]:
        differences = []
        for name, leaf in a.items():
            if name not in b:
                differences.append(Difference(leaf.entry, name, "removed", f"only in A: {describe(leaf.value)}"))
                continue
            result = self._compare_once(leaf.value, b[name].value)
            if result is not None:
                differences.append(Difference(leaf.entry, name, result.kind, result.detail, result.change))
        for name, leaf in b.items():
            if name not in a:
                differences.append(Difference(leaf.entry, name, "added", f"only in B: {describe(leaf.value)}"))
        return differences

    def _compare_once(self, a: Any, b: Any) -> _ValueDifference | None:
        key = id(a), id(b)
        if key not in self._results:
            self._results[key] = _compare_values(a, b)
            self._advance(leaves.stored_size(a))
        return self._results[key]


def _compare_values(a: Any, b: Any) -> _ValueDifference | None:
    # A lazy tensor is not loaded yet, since its shape or its dtype may settle the matter.
    if not isinstance(a, LazyTensor):
        a = leaves.load(a)
    if not isinstance(b, LazyTensor):
        b = leaves.load(b)
    if _is_tensor(a) and _is_tensor(b):
        return _compare_tensors(a, b)
    if _are_equal(a, b):
        return None
    return _ValueDifference("value", _describe_change(a, b))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, LazyTensor | torch.Tensor)


def _compare_tensors(a: LazyTensor | torch.Tensor, b: LazyTensor | torch.Tensor) -> _ValueDifference | None:
    if tuple(a.shape) != tuple(b.shape):
        return _ValueDifference("shape", f"{describe(a)} -> {describe(b)}")
    if a.dtype != b.dtype:
        return _ValueDifference("dtype", f"{dtype_name(a.dtype)} -> {dtype_name(b.dtype)}")
    old, new = leaves.load(a), leaves.load(b)
    if old.is_meta and new.is_meta:
        return None
    if old.is_meta or new.is_meta:
        return _ValueDifference("values", "only one has data")
    if any(tensor.layout != torch.strided or tensor.is_quantized for tensor in (old, new)):
        if old.layout == new.layout and _are_equal(special.take_apart(old), special.take_apart(new)):
            return None
        return _ValueDifference("values", "its sparse or quantised parts differ")
    return _compare_dense_tensors(old, new)


def _compare_dense_tensors(a: torch.Tensor, b: torch.Tensor) -> _ValueDifference | None:
    # Comparing bytes is much cheaper than measuring a change, and most tensors that are compared are equal.
    if all(torch.equal(element_bytes(old), element_bytes(new)) for old, new in _slice_pairs(a, b)):
        return None
    tally = _ChangeTally()
    for old, new in _slice_pairs(a, b):
        tally.add(old, new)
    if tally.differing == 0:
        return None  # only the bits of NaNs differ
    if a.numel() == 1 and as_doubles(a) is not None:
        return _ValueDifference("values", f"{a.item()} -> {b.item()}", tally.relative_change())
    detail = f"{tally.differing:,} of {a.numel():,} differ"
    if tally.largest_gap:
        detail += f", by up to {tally.largest_gap:.3g}"
    if tally.not_finite:
        detail += f"; {tally.not_finite:,} NaN or infinite"
    return _ValueDifference("values", detail, tally.relative_change())


def _slice_pairs(a: torch.Tensor, b: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return zip(flat_slices(a), flat_slices(b), strict=True)


@dataclass
class _ChangeTally:
    """Adds up how two tensors differ, one slice at a time. Gaps and norms are of the elements finite in both."""

    differing: int = 0
    not_finite: int = 0
    """How many of the differing elements are NaN or infinite in either tensor."""
    largest_gap: float = 0.0
    gap_norm: float = 0.0
    old_norm: float = 0.0
    new_norm: float = 0.0

    def add(self, old_slice: torch.Tensor, new_slice: torch.Tensor) -> None:
        differs = (element_bytes(old_slice) != element_bytes(new_slice)).any(dim=1)
        old, new = as_doubles(old_slice), as_doubles(new_slice)
        if old is not None and new is not None:
            differs &= ~(old.isnan() & new.isnan())
            is_finite = old.isfinite() & new.isfinite()
            self.not_finite += int((differs & ~is_finite).sum())
            old, new = old.where(is_finite, 0), new.where(is_finite, 0)
            gap = (new - old).abs()
            self.largest_gap = max(self.largest_gap, float(gap.max()))
            self.gap_norm = math.hypot(self.gap_norm, float(gap.norm()))
            self.old_norm = math.hypot(self.old_norm, float(old.norm()))
            self.new_norm = math.hypot(self.new_norm, float(new.norm()))
        self.differing += int(differs.sum())

    def relative_change(self) -> float | None:
        """The norm of the gap over the larger norm of the two tensors, or `None` if that is no number."""
        if not 0 < max(self.gap_norm, self.old_norm, self.new_norm) < math.inf:
            return None
        return self.gap_norm / max(self.old_norm, self.new_norm)


def _are_equal(a: Any, b: Any) -> bool:
    """Whether two values of any types are the same, bit for bit, except that all NaNs are equal."""
    if _is_tensor(a) or _is_tensor(b):
        return _is_tensor(a) and _is_tensor(b) and _compare_tensors(a, b) is None
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        if not a or not b:
            return len(a) == len(b)
        return _have_equal_leaves(a, b)
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    if isinstance(a, np.ndarray | np.generic):
        return _are_equal_arrays(a, b)
    if isinstance(a, set | frozenset):
        return sorted(map(repr, a)) == sorted(map(repr, b))
    if isinstance(a, float | complex):
        return repr(a) == repr(b)  # unlike ==, this tells -0.0 from 0.0 and takes a NaN for a NaN
    if isinstance(a, Live):
        return True  # neither value was stored
    if isinstance(a, int | str | bytes):
        return bool(a == b)
    return bool(a == b) or repr(a) == repr(b)  # some classes compare by identity


def _are_equal_arrays(a: Any, b: Any) -> bool:
    """Compare two NumPy arrays, or two NumPy scalars."""
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.dtype.hasobject:
        return _have_equal_leaves(a.ravel().tolist(), b.ravel().tolist())
    if isinstance(a, np.floating) and np.isnan(a) and np.isnan(b):
        return True
    return bool(a.tobytes() == b.tobytes())


def _have_equal_leaves(a: Any, b: Any) -> bool:
    return not _LeafComparer().compare(leaves.flatten(a), leaves.flatten(b))


def _describe_change(a: Any, b: Any) -> str:
    """Show both values. For two long sequences of one length, show only the first item that differs."""
    if describe(a) == describe(b) and not isinstance(a, list | tuple | deque):  # the difference is not in what is shown
        return f"{describe(a)}, with other contents"
    are_like_sequences = type(a) is type(b) and isinstance(a, list | tuple | deque) and len(a) == len(b)
    if not are_like_sequences or len(a) <= _MAX_ITEMS_SHOWN_WHOLE:
        return f"{describe(a)} -> {describe(b)}"
    positions = [position for position, (old, new) in enumerate(zip(a, b, strict=True)) if not _are_equal(old, new)]
    first = positions[0]
    return f"{len(positions):,} of {len(a):,} differ, first [{first}]: {describe(a[first])} -> {describe(b[first])}"
