"""Reads the folder that DeepSpeed's `save_checkpoint` writes for one tag.

It has a file of model states, or at stage 3 one for each rank, and with ZeRO a file of optimizer states for each rank.
The tree is that of the first file of model states, made whole: "module" has all the weights in fp32, and "optimizer" is
a `state_dict` with the parameters' names in place of positions, and the engine's counters under "deepspeed".
"""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import torch

from torchkeep.errors import DamagedError, UnsupportedError, warn
from torchkeep.foreign import lone_shards, single_file, zero_partitions, zero_stage_0
from torchkeep.foreign.parsing import Parsed, reporting_damage
from torchkeep.foreign.spans import StridedTensor
from torchkeep.foreign.zero_partitions import Interleaved, NamedState
from torchkeep.names import listed
from torchkeep.record import Record
from torchkeep.storage.store import Store
from torchkeep.tensors.boxes import Box
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tensors.read_steps import Read

FORMAT = "DeepSpeed folder"
ENGINE_PROGRESS = "deepspeed"
"""The key of the engine's counters and loss scale in the optimizer's `state_dict`."""

_MODEL_STATES = "model_states.pt"
_OPTIMIZER_STATES = "optim_states.pt"
_RANK_FILE = re.compile(
    r"(?P<prefix>(bf16_)?zero_pp_rank_)(?P<rank>\d{1,9})(?P<suffix>_?mp_rank_\d+_(model|optim)_states\.pt)"
)
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_NVME_FOLDER = "offloaded_tensors"
_CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."
"""Activation checkpointing adds this to a parameter's name, but leaves it out of the `state_dict`."""
_COPY_ALL = "Copy the files of every rank into one folder, or give the folder of another step."
_VIA_THE_ENGINE = "To get everything, have DeepSpeed load it, and save the engine and its optimizer with torchkeep."


def recognises(names: Collection[str]) -> bool:
    """Whether a folder with these files is that of one tag, complete or not."""
    return any(map(is_part, names))


def is_part(name: str) -> bool:
    return name.endswith(_MODEL_STATES) or _RANK_FILE.fullmatch(name) is not None


def parse(store: Store) -> Parsed:
    folder = _TagFolder(store)
    with reporting_damage(store.location(), _COPY_ALL):
        tree = folder.read()
    return Parsed(FORMAT, tree, folder.checksums, frozenset(folder.classes))


class _TagFolder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._location = store.location()
        names = sorted(filter(is_part, store.sizes()))
        self._model_files = [name for name in names if name.endswith(_MODEL_STATES)]
        self._optimizer_files = [name for name in names if name.endswith(_OPTIMIZER_STATES)]
        self.checksums = True
        self.classes: set[str] = set()

    def read(self) -> Any:
        if not self._model_files:
            raise DamagedError(f"{self._location} is damaged: it has no *{_MODEL_STATES}. {_COPY_ALL}")
        # ZeRO's ranks each write such a file. If the names differ in anything else, the model has been cut up.
        if len({re.sub(r"zero_pp_rank_\d+_", "", name) for name in self._model_files}) > 1:
            raise self._model_parallel_error()
        states = self._parse(self._model_files[0])
        if not isinstance(states, dict) or "buffer_names" not in states:  # Another program's file has such a name.
            return states
        if lone_shards.is_model_parallel(states):
            raise self._model_parallel_error()
        if _NVME_FOLDER in self._store.names():
            raise UnsupportedError(
                f"{self._location} was saved with NVMe offload, which keeps the masters in files of its own. "
                "Have DeepSpeed load it, and save the weights with save_16bit_model."
            )

        if _RANK_FILE.fullmatch(self._model_files[0]):
            return self._read_stage_3(states)
        if states.get("param_shapes") is not None or self._optimizer_files:
            return self._read_stage_1_or_2(states)
        return self._read_stage_0(states)

    def _read_stage_0(self, states: dict[str, Any]) -> dict[str, Any]:
        optimizer: Any = states.get("optimizer")
        if not zero_stage_0.has_masters(optimizer):
            return states | {"optimizer": _with_progress(optimizer, states, {})}
        named = zero_stage_0.named_state(optimizer, _distinct_parameters(states))
        if named is not None:
            return self._whole(states, named, optimizer)
        by_position, fate = None, "is left out"
        if "fp32_groups" in optimizer:  # The optimizer inside has one position for each parameter, as usual.
            by_position, fate = optimizer["optimizer_state_dict"], "goes by position"
        warn(
            f"{self._location} does not say which of the optimizer's fp32 copies belongs to which weight, and some "
            f"weights look alike. The weights are taken in 16 bits, and the optimizer's state {fate}. {_VIA_THE_ENGINE}"
        )
        return states | {"optimizer": _with_progress(by_position, states, optimizer)}

    def _read_stage_1_or_2(self, states: dict[str, Any]) -> dict[str, Any]:
        """The model states have all the weights, if only in 16 bits."""
        if not self._optimizer_files or states.get("param_shapes") is None:
            warn(
                f"{self._location} has no *{_OPTIMIZER_STATES} that can be read, so it gives the weights as the model "
                "had them, without the fp32 masters or the optimizer's state. If you have those files, copy them there."
            )
            return _without_fragments(states)
        ranks = self._read_optimizers()
        return self._whole(states, self._join(ranks, states), ranks[0])

    def _read_stage_3(self, states: dict[str, Any]) -> dict[str, Any]:
        """The model states have placeholders for the parameters, and each rank's range of the frozen ones."""
        if not self._optimizer_files:
            raise DamagedError(
                f"{self._location} is damaged: it has no *{_OPTIMIZER_STATES}, where ZeRO-3 keeps the weights. "
                f"{_COPY_ALL}"
            )
        ranks = self._read_optimizers()
        _, *other_files = self._by_rank(self._model_files, len(ranks))
        all_states = [states, *map(self._parse, other_files)]
        if any(other["global_steps"] != states["global_steps"] for other in all_states):
            raise ValueError("its ranks' files were saved at different steps")
        masters, optimizer = self._join(ranks, states)
        for name, shape in (states.get("frozen_param_shapes") or {}).items():
            fragments = [its_states["frozen_param_fragments"][name] for its_states in all_states]
            frozen = zero_partitions.by_parameter(Interleaved({name: shape}, len(ranks)), fragments)
            if frozen is None:
                raise ValueError(f"the ranks' parts of {name} are not of its size")
            masters |= frozen
        tree = self._whole(states, NamedState(masters, optimizer), ranks[0])
        self._drop_placeholders(tree["module"], states)
        return tree

    def _join(self, ranks: list[dict[str, Any]], states: dict[str, Any]) -> NamedState:
        """DeepSpeed writes the model states first, so a kill leaves them beside what an earlier save had there."""
        named = zero_partitions.join_ranks(ranks, states["param_shapes"])
        counters = _numbers_in(states, _COUNTERS)
        engine_steps = counters.get("global_steps", 0) - counters.get("skipped_steps", 0)
        optimizer_steps = zero_partitions.steps_taken(named.optimizer)
        if optimizer_steps is not None and optimizer_steps < engine_steps:
            warn(
                f"The model states in {self._location} count {engine_steps} updates, but its optimizer counts "
                f"{optimizer_steps}. Unless the run once began its optimizer afresh, a save over an earlier one was "
                "cut short, and the weights and the optimizer's state are the earlier one's. Give the folder of "
                "another step, if there is one."
            )
        return named

    def _whole(self, states: dict[str, Any], named: NamedState, wrapper: Mapping[str, Any]) -> dict[str, Any]:
        """Return the model states with the masters and the optimizer. `wrapper` is DeepSpeed's own optimizer's."""
        if named.optimizer is None:
            warn(
                f"The optimizer's state in {self._location} is missing, or is not one value for each element of the "
                "weights, so it is left out. A resume starts the optimizer afresh."
            )
        module = _with_masters(states["module"], named.masters, _ties_in(states))
        optimizer = _with_progress(named.optimizer, states, wrapper)
        return _without_fragments(states) | {"module": module, "optimizer": optimizer}

    def _drop_placeholders(self, module: dict[str, Any], states: dict[str, Any]) -> None:
        """Take out the parameters that no rank has saved. Those that `exclude_frozen_parameters` removed are gone."""
        may_be_empty = {*states["buffer_names"], *(states.get("frozen_param_shapes") or ())}
        placeholders = [name for name, value in module.items() if _shape_of(value) == (0,) and name not in may_be_empty]
        for name in placeholders:
            del module[name]
        # The second name of a tied weight stays behind when its first is excluded.
        lost = [name for name in placeholders if name not in _ties_in(states)]
        if lost:
            warn(
                f"{self._location} has only placeholders for {listed(lost)}, so they are left out. "
                "ZeRO-3 does not save a parameter that is neither frozen nor in the optimizer. Take those from the "
                "weights that training began with."
            )

    def _read_optimizers(self) -> list[dict[str, Any]]:
        """Return the `state_dict` of each rank's ZeRO optimizer, after checking that all ranks are there."""
        by_name = {name: self._parse(name)["optimizer_state_dict"] for name in self._optimizer_files}
        counts = set()
        for state_dict in by_name.values():
            count = state_dict["partition_count"]
            counts.update(count if isinstance(count, list) else [count])
        if len(counts) > 1:
            raise DamagedError(
                f"{self._location} is damaged: it has files of jobs with {listed(sorted(counts))} ranks, as when one "
                "save is written over another. Remove those that are left over from the earlier one."
            )
        return [by_name[name] for name in self._by_rank(self._optimizer_files, counts.pop())]

    def _by_rank(self, names: list[str], rank_count: int) -> list[str]:
        """Put files of one kind in the order of their ranks. There must be exactly one for each."""
        first = _RANK_FILE.fullmatch(names[0])
        assert first is not None
        present, ordered = set(names), []
        for rank in range(rank_count):
            name = f"{first['prefix']}{rank}{first['suffix']}"
            if name not in present:
                raise DamagedError(
                    f"{self._location} is damaged: {rank_count} ranks saved it, and {name} is missing. {_COPY_ALL}"
                )
            ordered.append(name)
        if len(ordered) != len(names):
            raise DamagedError(
                f"{self._location} is damaged: {rank_count} ranks saved it, and it also has "
                f"{listed(sorted(present - set(ordered)))}. Remove what is left over from another save."
            )
        return ordered

    def _parse(self, name: str) -> Any:
        parsed = single_file.parse(self._store.open(name))
        self.checksums &= parsed.checksums
        self.classes |= parsed.classes
        return parsed.tree

    def _model_parallel_error(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self._location} holds a DeepSpeed model that is split over {max(len(self._model_files), 2)} files by "
            f"tensor, pipeline or expert parallelism. {lone_shards.MERGE_IT}"
        )


def _without_fragments(states: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in states.items() if key != "frozen_param_fragments"}


def _with_progress(optimizer: Any, states: Mapping[str, Any], wrapper: Mapping[str, Any]) -> Any:
    """Add the engine's counters and its loss scale to a `state_dict`, so that a live engine can go on from them."""
    if optimizer is None:
        return None
    progress: dict[str, Any] = _numbers_in(states, _COUNTERS)
    scaler = wrapper.get("loss_scaler")  # Without ZeRO, its fields are the wrapper's own.
    progress["loss_scale"] = _numbers_in(scaler.fields if isinstance(scaler, Record) else wrapper, _LOSS_SCALE)
    return optimizer | {ENGINE_PROGRESS: progress}


def _numbers_in(values: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: values[key] for key in keys if type(values.get(key)) in (int, float)}


def _ties_in(states: Mapping[str, Any]) -> dict[str, str]:
    """Return the first name for each later name of a tied weight. Some releases saved pairs in place of a dict."""
    return dict(states.get("shared_params") or ())


def _with_masters(
    module: dict[str, Any], masters: Mapping[str, LazyTensor], shared: Mapping[str, str]
) -> dict[str, Any]:
    """Return the model's `state_dict` with the masters in it, and with all else of 16 bits in fp32 too.

    A tied weight has its master under its first name only. DeepSpeed's list of ties, `shared`, lacks those of a module
    that is used twice, so ties are also told by where the model's own tensors lie.
    """
    masters = {_name_in(module, name): master for name, master in masters.items()}
    masters_at = defaultdict(list)
    for name, master in masters.items():
        masters_at[_place_of(module.get(name))].append(master)

    whole = copy.copy(module)  # with the modules' versions, which are an attribute of it
    whole.update(masters)
    widened: dict[Hashable, Any] = {}
    for name, value in whole.items():
        place = _place_of(module.get(name))
        if name not in masters and place is not None:
            first_name = _name_in(module, shared.get(name, name))
            if len(masters_at[place]) == 1:
                value = masters_at[place][0]
            elif first_name in masters and _shape_of(module.get(first_name)) == value.shape:
                value = masters[first_name]
        whole[name] = widened.setdefault(id(value), _Widened.if_narrow(value))
    return whole


def _name_in(module: Mapping[str, Any], parameter_name: str) -> str:
    plain_name = parameter_name.replace(_CHECKPOINT_WRAPPER, "")
    if parameter_name not in module and plain_name in module:
        return plain_name
    return parameter_name


def _distinct_parameters(states: Mapping[str, Any]) -> dict[str, StridedTensor]:
    """Return the model's tensors other than its buffers, and of tied ones the first."""
    buffers = set(states["buffer_names"])
    first_at: dict[Hashable, tuple[str, StridedTensor]] = {}
    for name, value in states["module"].items():
        if name not in buffers and _place_of(value) is not None:
            first_at.setdefault(_place_of(value), (name, value))
    return dict(first_at.values())


def _place_of(value: Any) -> Hashable | None:
    if not isinstance(value, StridedTensor):
        return None
    return value.span, value.offset, value.shape, value.strides


def _shape_of(value: Any) -> Any:
    return getattr(value, "shape", None)


class _Widened(LazyTensor):
    """A tensor of 16-bit floats, read as fp32."""

    dtype = torch.float32

    def __init__(self, narrow: LazyTensor) -> None:
        self._narrow = narrow
        self.shape = narrow.shape

    @staticmethod
    def if_narrow(value: Any) -> Any:
        if isinstance(value, LazyTensor) and value.dtype in (torch.float16, torch.bfloat16):
            return _Widened(value)
        return value

    def reads(self, box: Box, into: torch.Tensor | None) -> Iterable[Read]:
        return self._narrow.reads(box, into)
