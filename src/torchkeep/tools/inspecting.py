"""What a checkpoint holds, name by name."""

from dataclasses import replace
from math import prod
from typing import Any

import torch

from torchkeep.progress import bar
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.elements import as_numbers, dtype_name, pieces
from torchkeep.tools.leaves import Contents, described, loaded, stored_in
from torchkeep.tools.outline import Item, Stats
from torchkeep.tree import Array


def items(held: Contents, *, stats: bool = False) -> list[Item]:
    """Tensor data is read only for `stats`. What only a later rank saved is listed with its rank."""
    values: list[tuple[Item, Any]] = []
    first_names: dict[int, str] = {}
    for rank, found in enumerate(held.ranks):
        for name, (entry, value, detail) in found.items():
            size = sum(tensor.nbytes for tensor in stored_in(value))
            is_tensor = isinstance(value, LazyTensor | torch.Tensor | Array)
            if detail or (rank and name in held.ranks[0] and (not is_tensor or id(value) in first_names)):
                continue
            item = Item(f"{name} (rank {rank})" if rank else name, entry, size=size)
            if is_tensor:
                shape, tied_to = tuple(value.shape), first_names.get(id(value))
                first_names.setdefault(id(value), item.name)
                size = prod(shape) * value.dtype.itemsize
                item = replace(item, dtype=dtype_name(value.dtype), shape=shape, size=size, tied_to=tied_to)
            else:
                item = replace(item, value=described(value))
            values.append((item, value))
    if not stats:
        return [item for item, _ in values]
    known: dict[int, Stats | None] = {}
    with bar("Reading", sum(item.own_size for item, _ in values)) as advance:
        for item, value in values:
            if id(value) not in known:
                known[id(value)] = _stats_of(loaded(value))
                advance(item.size)
    return [replace(item, stats=known[id(value)]) for item, value in values]


def _stats_of(tensor: Any) -> Stats | None:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        return None
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    found = []
    for piece in pieces(tensor):
        if (numbers := as_numbers(piece)) is None:
            return None
        numbers = numbers.abs() if numbers.is_complex() else numbers
        finite = numbers.isfinite()
        kept = numbers if finite.all() else numbers[finite]
        low, high = (float(bound) for bound in kept.aminmax()) if len(kept) else (None, None)
        nan = int(numbers.isnan().sum())
        found.append(Stats(low, high, nan, len(numbers) - len(kept) - nan))
    return Stats.joined(found)
