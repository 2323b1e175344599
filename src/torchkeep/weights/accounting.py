"""Makes sure that a tool which takes a model's weights with no live model leaves none out, and takes no stand-in."""

import glob
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torchkeep.errors import UnsupportedError
from torchkeep.names import listed, matches
from torchkeep.record import Record
from torchkeep.state.unread_tensors import is_unread_tensor, why_no_tensor
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import Array, Assembled, Flattened, Live, Trainable, children
from torchkeep.weights.finding import AVERAGE_COUNTER, Weights, is_extra_state
from torchkeep.weights.matching import last_segment, parent

BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_MOST_PATTERNS = 8
_TENSORS = (LazyTensor, torch.Tensor, Flattened, Trainable, Array, Assembled)
_BITSANDBYTES_STATISTIC = re.compile(r"(?P<module>(.*\.)?)(weight\.quant_state\.\w+|SCB)")
_PACKED_NAMES = ("weight", "qweight", "weight_packed")
_STATISTIC = re.compile(r"weight\..+|SCB|weight_format|.*(scale|zero).*|g_idx")
"""What a module has beside a quantised weight to say what its bytes mean."""


def holds_tensors(value: Any) -> bool:
    """Tell whether a value is a tensor, or has one anywhere inside it."""
    pending, seen = [value], set()
    while pending:
        node = pending.pop()
        if isinstance(node, _TENSORS):
            return True
        if id(node) not in seen:
            seen.add(id(node))
            pending += children(node).values()
            if isinstance(node, Record):
                pending += node.args
    return False


def bystanders(weights: Weights) -> set[str]:
    """Return the names of what only lies beside the weights, such as an epoch, and is no part of a model's state.

    A plain value is state if it shares a module's prefix with a tensor, as the dtype of packed parameters does.
    """
    with_tensors = {name for name, value in weights.values.items() if holds_tensors(value)}
    modules = {parent(name) for name in with_tensors} - {""}
    plain = [name for name in weights.extras - with_tensors if not is_extra_state(name)]
    return {name for name in plain if parent(name) not in modules and last_segment(name) not in ("weight", "bias")}


def counter_of_average(weights: Weights) -> set[str]:
    """Return the name of an `AveragedModel`'s counter, which belongs to the wrapper and not to the model in it."""
    return weights.extras & {AVERAGE_COUNTER}


def skip_options(names: list[str], everything: Collection[str]) -> str:
    """Return the command's options that leave out all of these names, as few as can be found."""
    patterns = list(dict.fromkeys(map(_pattern_like, names)))
    others = [name for name in set(everything).difference(names) if not is_extra_state(name)]
    if len(names) == 1 or any(matches(name, patterns) for name in others):
        patterns = names
    if len(patterns) > _MOST_PATTERNS:
        return "--skip, which takes prefixes and globs"
    return " ".join(f"--skip {shlex.quote(pattern)}" for pattern in patterns)


def _pattern_like(name: str) -> str:
    if is_extra_state(name):
        return "*_extra_state*"
    return f"*.{glob.escape(last_segment(name))}" if parent(name) else name


def refuse_empty_placeholders(values: Mapping[str, Any], label: str) -> None:
    empty = [name for name, value in values.items() if _is_empty_vector(value)]
    # A module may keep an empty buffer, but no layer has a weight of that shape.
    if any(last_segment(name) == "weight" for name in empty) or 2 * len(empty) > len(values):
        raise placeholders_error(empty, label)


def placeholders_error(names: list[str], label: str) -> UnsupportedError:
    return UnsupportedError(
        f"{label} has only empty placeholders for {listed(names, 3)}, as a DeepSpeed ZeRO-3 model file does. "
        "Give the whole folder of that checkpoint."
    )


def refuse_stand_ins(values: Mapping[str, Any], label: str) -> None:
    """Raise if any of these only stands where a weight should be: a placeholder, or one rank's shard."""
    refuse_empty_placeholders(values, label)
    without_data = [name for name, value in values.items() if _has_no_data(value)]
    if without_data:
        raise UnsupportedError(
            f"{label} has no values for {listed(without_data, 3)}, which were on the meta device or not initialised "
            "when it was saved. Take them from another checkpoint, or leave them out with --skip."
        )
    for name, value in values.items():
        if is_unread_tensor(value) and not _is_shard(name, value):
            raise UnsupportedError(
                f"Cannot take {name} of {label}: {why_no_tensor(value)}. Or leave it out with --skip."
            )
    partial = [name for name, value in values.items() if _is_shard(name, value)]
    if partial:
        raise UnsupportedError(
            f"{label} has only one rank's shard of {listed(partial, 3)}. Give a checkpoint with the whole tensors, "
            "such as the folder that all the ranks wrote, or leave these out with --skip."
        )


def _is_empty_vector(value: Any) -> bool:
    return isinstance(value, LazyTensor | torch.Tensor) and tuple(value.shape) == (0,)


def _has_no_data(value: Any) -> bool:
    if isinstance(value, Record):
        return "Uninitialized" in value.class_name
    return isinstance(value, Live) or (isinstance(value, torch.Tensor) and value.is_meta)


def _is_shard(name: str, value: Any) -> bool:
    if isinstance(value, Flattened):
        return value.shard is not None
    if isinstance(value, Record):
        return value.class_name.endswith((".DTensor", ".ShardedTensor"))
    return last_segment(name) in ("_flat_param", "flat_param")  # FSDP1's local state dict


def packed_names(values: Mapping[str, Any]) -> list[str]:
    """Return the quantised weights that are stored as plain tensors, and their statistics, such as scales.

    Arithmetic on their elements means nothing, and a cast would spoil them.
    """
    packed = {name for name, value in values.items() if _holds_codes(name, value)}
    packed |= {f"{match['module']}weight" for match in map(_BITSANDBYTES_STATISTIC.fullmatch, values) if match}
    scaled_modules = {parent(name) for name in values if "scale" in last_segment(name)}
    packed |= {name for name, value in values.items() if _is_byte_wide_float(value) and parent(name) in scaled_modules}
    modules = {parent(name) for name in packed}
    return [name for name in values if name in packed or _is_statistic(name, modules)]


def _holds_codes(name: str, value: Any) -> bool:
    if not isinstance(value, LazyTensor):
        return False
    if value.dtype.is_floating_point or value.dtype.is_complex:
        return str(value.dtype).endswith("_x2")  # two values in each byte
    return last_segment(name) in _PACKED_NAMES


def _is_byte_wide_float(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.dtype.is_floating_point and value.dtype.itemsize == 1


def _is_statistic(name: str, modules: Collection[str]) -> bool:
    start, separator, _ = f".{name}".rpartition(".weight.")
    module = start.removeprefix(".") if separator else parent(name)
    return module in modules and _STATISTIC.fullmatch(name.removeprefix(f"{module}.")) is not None
