"""`average`, which writes the mean of several checkpoints' weights."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from torchkeep.catalog.identify import identify
from torchkeep.catalog.listing import CheckpointInfo, checkpoints, is_path, scan, store_of
from torchkeep.catalog.retention import Best, whole_number
from torchkeep.checkpoint.opening import locate, open_checkpoint
from torchkeep.errors import MismatchError, NotFoundError, UsageError, warn
from torchkeep.names import as_names, listed
from torchkeep.storage.locate import PathLike
from torchkeep.storage.store import Store
from torchkeep.tensors.computed_tensors import ComputedTensor, have_equal_values
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import computed, pretrained_files
from torchkeep.tools.destinations import ConfigSource, plan_destination
from torchkeep.tools.taking import take_weights, warn_of_other_models
from torchkeep.weights import accounting
from torchkeep.weights.finding import is_extra_state
from torchkeep.weights.lining_up import line_up
from torchkeep.weights.matching import Rename
from torchkeep.weights.selecting import Patterns

PathOrInfo = PathLike | CheckpointInfo

_ELEMENTS_WIDENED_AT_ONCE = 1 << 20


def average(
    sources: PathOrInfo | Iterable[PathOrInfo],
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
    config: ConfigSource = None,
    like: PathLike | None = None,
    merge: bool = False,
    shard_size: int | str | None = None,
    force: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Write the mean of checkpoints' weights, summed in float64, and return the path.

    What is not a float, such as a count of batches, is taken from the last source. For a run, that is the newest.
    Quantised weights are refused, unless they are the same in all sources.
    The other arguments are those of `convert`.

    Args:
        sources: Checkpoints in any formats; or one run, with `last` or `best`.
        last: How many of the run's newest checkpoints to take.
        best: How many of its best, by the run's own rule; or a rule, as in `Best("acc", mode="max", k=3)`.

    Example:
        >>> torch.save({"weight": torch.tensor([1.0, 2.0])}, "a.pt")
        >>> torch.save({"weight": torch.tensor([3.0, 6.0])}, "b.pt")
        >>> path = tk.average(["a.pt", "b.pt"], "mean.safetensors")
        >>> tk.read(path)["weight"]
        tensor([2., 4.])
    """
    float_dtype = computed.parse_float_dtype(dtype)
    chosen = choose_sources(sources, last, best, storage_options)
    stores = [locate(source, storage_options) for source in chosen]
    target = plan_destination(
        destination,
        stores,
        to=to,
        config=config,
        like=like,
        merge=merge,
        shard_size=shard_size,
        force=force,
        storage_options=storage_options,
    )
    # They are used once for each source, and may have been given as generators.
    if only is not None:
        only = as_names("only=", only)
    skip = as_names("skip=", skip)

    opened = [open_checkpoint(store) for store in stores]
    selections = [take_weights(checkpoint, part, rename, only, skip) for checkpoint in opened]
    if not part:
        warn_of_other_models(opened[-1], selections[-1])
    configs = [pretrained_files.config_beside(checkpoint) for checkpoint in opened]
    # The config and the tokenizer are those of the last source that has any.
    described = max((index for index, config in enumerate(configs) if config is not None), default=-1)
    class_names = [name for selection in selections for name in selection.class_names]
    weight_sets = line_up([selection.values for selection in selections], configs[described], class_names)
    for checkpoint, weights in zip(opened[1:], weight_sets[1:], strict=True):
        _check_alike(weight_sets[0], weights, f"Cannot average {opened[0].label} and {checkpoint.label}")

    mean = _mean_weights(weight_sets, float_dtype, opened[-1].label)
    is_changed = selections[described].is_changed or mean.keys() != selections[described].values.keys()
    selection = replace(selections[-1], values=mean, class_names=class_names, is_changed=is_changed)
    target.write_weights(selection, float_dtype, opened[described], chosen[described])
    return target.path


def choose_sources(
    sources: PathOrInfo | Iterable[PathOrInfo],
    last: int | None,
    best: int | Best | None,
    storage_options: Mapping[str, Any] | None,
) -> list[PathOrInfo]:
    """Return the checkpoints that these arguments of `average` mean. Those of a run come oldest first."""
    given: list[Any] = [sources]
    if isinstance(sources, Iterable) and not isinstance(sources, str):
        given = list(sources)
    if last is None and best is None:
        if len(given) < 2:
            raise UsageError("Give two or more checkpoints to average, or a run with --last K or --best K.")
        return given
    if len(given) != 1 or not is_path(given[0]) or (last is not None and best is not None):
        raise UsageError("Give one run, and either its last or its best checkpoints to average.")

    place = identify(store_of(given[0], storage_options))
    location = place.store.location()
    available = []
    if place.is_run:
        available = checkpoints(location, storage_options=storage_options)
    if not available:
        raise NotFoundError(f"{location} is not a run. If it holds another tool's checkpoints, `torchkeep import` it.")
    if best is None:
        count = whole_number("last", last, least=1)
        ranked, noun = available[::-1], "checkpoints"
    else:
        count = whole_number("best", best.k if isinstance(best, Best) else best, least=1)
        ranked, noun = _best_first(place.store, available, best), "checkpoints with that metric"
    if len(ranked) < count:
        raise UsageError(f"{location} has {len(ranked)} {noun}, and not {count}. See `torchkeep ls`.")
    return [*sorted(ranked[:count], key=lambda info: info.step)]


def _best_first(run: Store, available: list[CheckpointInfo], best: int | Best) -> list[CheckpointInfo]:
    """Rank the checkpoints by the rule given or, if only a count was given, by the run's own rule."""
    rules = [best] if isinstance(best, Best) else None
    by_path = {info.path: info for info in available}
    return [by_path[stored.path] for stored in scan(run).candidates("best", rules) if stored.path in by_path]


def _check_alike(first: dict[str, Any], other: dict[str, Any], prefix: str) -> None:
    """Raise unless both have the same names and shapes. Floats may differ in their precision."""
    unshared = sorted(first.keys() ^ other.keys())
    if unshared:
        raise MismatchError(f"{prefix}: only one has {listed(unshared)}. Choose the names to average with --only.")
    for name in first:
        expected, actual = _kind_and_shape(first[name]), _kind_and_shape(other[name])
        if expected != actual:
            raise MismatchError(f"{prefix}: {name} is {expected} and {actual}. Skip it with --skip.")


def _kind_and_shape(value: Any) -> str:
    if not isinstance(value, LazyTensor):
        return "no tensor"
    if value.dtype.is_floating_point:
        return f"float {tuple(value.shape)}"
    return f"{value.dtype} {tuple(value.shape)}"


def _mean_weights(
    weight_sets: list[dict[str, Any]], float_dtype: torch.dtype | None, last_label: str
) -> dict[str, Any]:
    """The last set of weights, with each float or complex tensor replaced by a mean that is computed when loaded."""
    last = weight_sets[-1]
    packed = set(accounting.packed_names(last))
    _check_what_is_copied(
        weight_sets, [name for name in last if name in packed or not _is_averaged(last[name])], packed, last_label
    )
    weights = {}
    mean_of: dict[tuple[LazyTensor, ...], LazyTensor] = {}  # names that are tied in every source stay tied
    for name, value in last.items():
        if name in packed or not _is_averaged(value):
            weights[name] = value
            continue
        dtype = value.dtype
        if float_dtype is not None and dtype.is_floating_point:
            dtype = float_dtype
        tensors = tuple(weight_set[name] for weight_set in weight_sets)
        if tensors not in mean_of:
            mean_of[tensors] = ComputedTensor(dtype, value.shape, partial(_compute_mean, name, tensors, dtype))
        weights[name] = mean_of[tensors]
    return weights


def _check_what_is_copied(weight_sets: list[dict[str, Any]], names: list[str], packed: set[str], label: str) -> None:
    """Refuse to take these from the last source alone if they are weights, and warn if they may be."""
    differing, unfit = [], []
    for name in names:
        *others, value = [weights[name] for weights in weight_sets]
        if not isinstance(value, LazyTensor):  # every dense tensor is lazy here
            if accounting.holds_tensors(value) and not is_extra_state(name):
                unfit.append(name)
            continue
        is_a_count = name not in packed and math.prod(value.shape) <= 1
        if not is_a_count and not all(have_equal_values(other, value) for other in others):
            differing.append(name)
    if unfit:
        raise UsageError(
            f"Cannot average {listed(unfit, 3)} of {label}, which is sparse, quantised or no tensor. "
            f"To leave that out, add {accounting.skip_options(unfit, weight_sets[-1])}."
        )
    if quantised := [name for name in differing if name in packed]:
        raise UsageError(
            f"Cannot average {listed(quantised, 3)} of {label}, which is quantised and differs between the sources. "
            "Average checkpoints from before the model was quantised, or leave that out with --skip."
        )
    if differing:
        warn(
            f"{listed(differing)} differs between the sources and is no float, so it is taken from {label} alone. "
            "If that does not suit the mean, leave it out with --skip or skip=."
        )


def _is_averaged(value: Any) -> bool:
    return isinstance(value, LazyTensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _compute_mean(name: str, tensors: tuple[LazyTensor, ...], dtype: torch.dtype) -> torch.Tensor:
    total = torch.zeros(tensors[0].shape, dtype=computed.double_dtype(dtype))
    for tensor in tensors:
        _add_widened(total.view(-1), computed.load_next(tensor).reshape(-1))
    return computed.narrowed(name, total.div_(len(tensors)), dtype)


def _add_widened(total: torch.Tensor, values: torch.Tensor) -> None:
    """Add a slice at a time, since widening a whole tensor would take as much memory again as the total."""
    length = _ELEMENTS_WIDENED_AT_ONCE
    buffer = torch.empty(min(length, len(values)), dtype=total.dtype)
    for total_slice, values_slice in zip(total.split(length), values.split(length), strict=True):
        widened = buffer[: len(values_slice)].copy_(values_slice)
        total_slice.add_(widened)
