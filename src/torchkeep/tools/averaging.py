"""The mean of several checkpoints' weights."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import CheckpointInfo, checkpoints, is_path, scan, store_of
from torchkeep.catalog.retention import Best, whole_number
from torchkeep.checkpoint.opening import locate, open_source
from torchkeep.errors import MismatchError, NotFoundError, UsageError
from torchkeep.names import as_names, listed
from torchkeep.storage.locate import PathLike
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import computed, destinations
from torchkeep.weights.matching import Rename
from torchkeep.weights.selecting import Patterns, select

Source = PathLike | CheckpointInfo

_CHUNK = 1 << 20


def average(
    sources: Source | Iterable[Source],
    destination: PathLike,
    *,
    last: int | None = None,
    best: int | Best | None = None,
    part: str | None = None,
    rename: Rename | None = None,
    only: Patterns = None,
    skip: Patterns = None,
    dtype: torch.dtype | str | None = None,
    to: str | None = None,
    config: destinations.Config = None,
    shard_size: int | str | None = None,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Write the mean of checkpoints' weights, summed in float64, and return the path.

    What is not a float, such as a count of batches, is taken from the last source; of a run, from the newest.
    The other arguments are those of `convert`.

    Args:
        sources: Checkpoints in any formats; or one run, with `last` or `best`.
        last: How many of the run's newest to take.
        best: How many of its best, by the run's own rule; or a rule, as in `Best("acc", mode="max", k=3)`.
    """
    wanted, chosen = computed.float_dtype(dtype), choose(sources, last, best, storage_options)
    stores = [locate(source, storage_options) for source in chosen]
    target = destinations.plan(destination, stores, to, config, shard_size, force, storage_options)
    only, skip = None if only is None else as_names("only=", only), as_names("skip=", skip)
    labels, sets = [], []
    for source in chosen:
        opened = open_source(source, storage_options)
        values = select(opened.tree, opened.label, part, rename, only, skip)
        labels.append(opened.label)
        sets.append({name: computed.settled(value, opened.label) for name, value in values.items()})
        _refuse_unlike(sets[0], sets[-1], f"Cannot average {labels[0]} and {opened.label}")

    means, tied = dict(sets[-1]), dict[tuple[LazyTensor, ...], LazyTensor]()
    for name, value in means.items():
        if _is_averaged(value):
            tensors = tuple(values[name] for values in sets)
            kind = wanted if wanted and computed.is_float(value) else value.dtype
            means[name] = tied.setdefault(tensors, computed.Computed(kind, value.shape, partial(_mean, tensors, kind)))
        elif isinstance(value, torch.Tensor):
            raise UsageError(f"Cannot average {name} of {labels[-1]}, which is sparse or quantised. Skip it.")
    target.write_weights(means, wanted)
    return target.path


def choose(
    sources: Source | Iterable[Source], last: int | None, best: int | Best | None, options: Mapping[str, Any] | None
) -> list[Source]:
    """Of a run, oldest first."""
    given: list[Any] = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    if last is None and best is None:
        if len(given) < 2:
            raise UsageError("Give two or more checkpoints to average, or a run with --last K or --best K.")
        return given
    if len(given) != 1 or not is_path(given[0]) or (last is not None and best is not None):
        raise UsageError("Give one run, and either its last or its best checkpoints to average.")
    store = identify(store_of(given[0], options)).store
    place = store.location()
    there = [] if store.is_file() else checkpoints(place, storage_options=options)
    if not there:
        raise NotFoundError(f"{place} is not a run. If it holds another tool's checkpoints, `torchkeep import` it.")
    if best is None:
        count, ranked = whole_number("last", last, least=1), there[::-1]
    else:
        count = whole_number("best", best.k if isinstance(best, Best) else best, least=1)
        order = scan(store).candidates("best", [best] if isinstance(best, Best) else None)
        by_path = {info.path: info for info in there}
        ranked = [by_path[found.path] for found in order if found.path in by_path]
    if len(ranked) < count:
        which = "" if best is None else " with that metric"
        raise UsageError(f"{place} has {len(ranked)} checkpoints{which}, and not {count}. See `torchkeep ls`.")
    return [*sorted(ranked[:count], key=lambda info: info.step)]


def _is_averaged(value: Any) -> bool:
    return isinstance(value, LazyTensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _refuse_unlike(first: dict[str, Any], other: dict[str, Any], opening: str) -> None:
    def form(value: Any) -> str:
        if not isinstance(value, LazyTensor):
            return "no tensor"
        return f"{'float' if value.dtype.is_floating_point else value.dtype} {tuple(value.shape)}"

    if odd := sorted(first.keys() ^ other.keys()):
        raise MismatchError(f"{opening}: only one has {listed(odd)}. Choose the names to average with --only.")
    for name, value in first.items():
        if form(value) != form(other[name]):
            raise MismatchError(f"{opening}: {name} is {form(value)} and {form(other[name])}. Skip it with --skip.")


def _mean(tensors: tuple[LazyTensor, ...], dtype: torch.dtype) -> torch.Tensor:
    wide = torch.complex128 if dtype.is_complex else torch.float64
    total = torch.zeros(tensors[0].shape, dtype=wide)
    for tensor in tensors:
        _add(total.view(-1), computed.load_next(tensor).reshape(-1))
    return total.div_(len(tensors)).to(dtype)


def _add(total: torch.Tensor, values: torch.Tensor) -> None:
    """In pieces, since widening a whole tensor would take as much memory again as the sum."""
    wide = torch.empty(min(_CHUNK, len(values)), dtype=total.dtype)
    for sums, piece in zip(total.split(_CHUNK), values.split(_CHUNK), strict=True):
        sums.add_(wide[: len(piece)].copy_(piece))
