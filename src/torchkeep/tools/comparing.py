"""What differs between two checkpoints, bit for bit. One pair of tensors is in memory at a time."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from torchkeep.catalog.listing import CheckpointInfo
from torchkeep.progress import Advance, bar, unseen
from torchkeep.storage.locate import PathLike
from torchkeep.tensors import special
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.elements import as_bytes, as_numbers, dtype_name, pieces
from torchkeep.tools.leaves import Contents, Leaves, contents, described, leaves, loaded, stored_in
from torchkeep.tree import Live

CONFIG = "(config)"


@dataclass(frozen=True)
class Difference:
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
    """Those for which it holds, if not all."""


class _Finding(NamedTuple):
    kind: str
    detail: str
    change: float | None = None


def differences(a: PathLike | CheckpointInfo, b: PathLike | CheckpointInfo) -> list[Difference]:
    """In the state, on every rank. A NaN equals a NaN."""
    return state_differences(contents(a), contents(b))


def config_differences(a: Contents, b: Contents) -> list[Difference]:
    """A format with no place for a config is not held to have lost one."""
    if any(side.config is None and side.committed is None for side in (a, b)):
        return []
    first, second = (leaves(side.config, CONFIG) if side.config not in (None, {}) else {} for side in (a, b))
    return _Comparison(unseen).between(first, second)


def state_differences(a: Contents, b: Contents) -> list[Difference]:
    both_ours = a.committed is not None and b.committed is not None
    first, second = (
        [{name: leaf for name, leaf in rank.items() if both_ours or not leaf.detail} for rank in side.ranks]
        for side in (a, b)
    )
    pairs = [(first[rank % len(first)], second[rank % len(second)]) for rank in range(max(len(first), len(second)))]
    sizes = {
        (id(leaf.value), id(other[name].value)): _size(leaf.value)
        for one, other in pairs
        for name, leaf in one.items()
        if name in other
    }
    found: dict[Difference, list[int]] = {}
    with bar("Comparing", sum(sizes.values())) as advance:
        comparison = _Comparison(advance)
        for rank, pair in enumerate(pairs):
            for difference in comparison.between(*pair):
                found.setdefault(difference, []).append(rank)
    return [one if len(ranks) == len(pairs) else _on_ranks(one, ranks) for one, ranks in found.items()]


def _on_ranks(difference: Difference, ranks: list[int]) -> Difference:
    where = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    return replace(difference, detail=f"{where}: {difference.detail}", ranks=tuple(ranks))


class _Comparison:
    """Remembers its findings, since tied names and ranks share tensors."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._known: dict[tuple[int, int], _Finding | None] = {}

    def between(self, a: Leaves, b: Leaves) -> list[Difference]:
        found = []
        for name, leaf in a.items():
            if name not in b:
                found.append(Difference(leaf.entry, name, "removed", f"only in A: {described(leaf.value)}"))
                continue
            key = id(leaf.value), id(b[name].value)
            if key not in self._known:
                self._known[key] = _compare(leaf.value, b[name].value)
                self._advance(_size(leaf.value))
            if finding := self._known[key]:
                found.append(Difference(leaf.entry, name, *finding))
        for name, leaf in b.items():
            if name not in a:
                found.append(Difference(leaf.entry, name, "added", f"only in B: {described(leaf.value)}"))
        return found


def _size(value: Any) -> int:
    return sum(tensor.nbytes for tensor in stored_in(value))


def _compare(a: Any, b: Any) -> _Finding | None:
    a, b = (value if isinstance(value, LazyTensor) else loaded(value) for value in (a, b))
    if not (isinstance(a, LazyTensor | torch.Tensor) and isinstance(b, LazyTensor | torch.Tensor)):
        return None if _same(a, b) else _Finding("value", _change_of(a, b))
    if tuple(a.shape) != tuple(b.shape):
        return _Finding("shape", f"{described(a)} -> {described(b)}")
    if a.dtype != b.dtype:
        return _Finding("dtype", f"{dtype_name(a.dtype)} -> {dtype_name(b.dtype)}")
    a, b = loaded(a), loaded(b)
    if a.is_meta or b.is_meta:
        return None if a.is_meta == b.is_meta else _Finding("values", "only one has data")
    if any(tensor.layout != torch.strided or tensor.is_quantized for tensor in (a, b)):
        same = a.layout == b.layout and _same(special.take_apart(a), special.take_apart(b))
        return None if same else _Finding("values", "its sparse or quantised parts differ")
    return _compare_elements(a, b)


def _compare_elements(a: torch.Tensor, b: torch.Tensor) -> _Finding | None:
    count, not_finite, largest = 0, 0, 0.0
    norms = [0.0, 0.0, 0.0]
    if all(torch.equal(as_bytes(x), as_bytes(y)) for x, y in zip(pieces(a), pieces(b), strict=True)):
        return None
    for x, y in zip(pieces(a), pieces(b), strict=True):
        differs = (as_bytes(x) != as_bytes(y)).any(dim=1)
        old, new = as_numbers(x), as_numbers(y)
        if old is not None and new is not None:
            differs &= ~(old.isnan() & new.isnan())
            finite = old.isfinite() & new.isfinite()
            not_finite += int((differs & ~finite).sum())
            old, new = old.where(finite, 0), new.where(finite, 0)
            gap = (new - old).abs()
            largest = max(largest, float(gap.max()))
            norms = [math.hypot(norm, float(part.norm())) for norm, part in zip(norms, (gap, old, new), strict=True)]
        count += int(differs.sum())
    if not count:
        return None
    change = norms[0] / max(norms[1:]) if 0 < max(norms) < math.inf else None
    if a.numel() == 1 and as_numbers(a) is not None:
        return _Finding("values", f"{a.item()} -> {b.item()}", change)
    detail = f"{count:,} of {a.numel():,} differ" + (f", by up to {largest:.3g}" if largest else "")
    return _Finding("values", detail + (f"; {not_finite:,} NaN or infinite" if not_finite else ""), change)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, LazyTensor | torch.Tensor) or isinstance(b, LazyTensor | torch.Tensor):
        return all(isinstance(one, LazyTensor | torch.Tensor) for one in (a, b)) and _compare(a, b) is None
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return not _Comparison(unseen).between(*(leaves(side) if side else {} for side in (a, b)))
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, np.ndarray | np.generic):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if a.dtype.hasobject:
            return not _Comparison(unseen).between(leaves(a.ravel().tolist()), leaves(b.ravel().tolist()))
        return a.tobytes() == b.tobytes() or (isinstance(a, np.floating) and bool(np.isnan(a) and np.isnan(b)))
    if isinstance(a, set | frozenset):
        return sorted(map(repr, a)) == sorted(map(repr, b))
    if isinstance(a, float | complex):  # tells -0.0 from 0.0, and no NaN from another
        return repr(a) == repr(b)
    return isinstance(a, Live) or bool(a == b) or (not isinstance(a, int | str | bytes) and repr(a) == repr(b))


def _change_of(a: Any, b: Any) -> str:
    if type(a) is type(b) and isinstance(a, list | tuple | deque) and len(a) == len(b) > 4:
        places = [(at, x, y) for at, (x, y) in enumerate(zip(a, b, strict=True)) if not _same(x, y)]
        at, x, y = places[0]
        return f"{len(places):,} of {len(a):,} differ, first [{at}]: {described(x)} -> {described(y)}"
    return f"{described(a)} -> {described(b)}"
