"""Every use of DeepSpeed's private parts. It is tested with DeepSpeed 0.20, and never imports it.

An engine's optimizer does not update the model's parameters but *masters*: copies of them, usually in float32, from
which it overwrites the parameters after each step. Most masters are flat, and hold one range of each of several
parameters. With ZeRO, no two ranks have the same ranges.
"""

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from torchkeep.errors import UnsupportedError
from torchkeep.state.libraries import class_if_imported
from torchkeep.tensors.shards import FlatShard

_ENGINE_MODULE = "deepspeed.runtime.engine"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")

# The classes in which an engine wraps the script's optimizer. In float32 at stage 0 it wraps it in none.
_UNFUSED, _FUSED = "FP16_UnfusedOptimizer", "FP16_Optimizer"
_STAGES_1_AND_2, _STAGE_1_BF16 = "DeepSpeedZeroOptimizer", "BF16_Optimizer"
_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"

_known_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
"""The models on which an engine has been found. A part of one, or its optimizer, does not lead back to the engine."""


class MasterRange(NamedTuple):
    """Consecutive elements of a parameter that lie in a flat master. There may be none."""

    parameter: torch.Tensor
    start: int
    """Where they begin in the flattened parameter."""
    position: int
    """Where they begin in the master."""
    length: int


class Master(NamedTuple):
    """A tensor that the optimizer updates in place of some of the model's parameters."""

    tensor: torch.Tensor
    group_index: int
    spans: list[MasterRange]
    ranks: Any
    """The process group that has the rest of those parameters, or `None` if this rank has all of them."""

    def shards(self) -> dict[torch.Tensor, FlatShard]:
        """Return each parameter's part of the master."""
        shards = {span.parameter: shard for span, shard in zip(self.spans, self.cut(self.tensor), strict=True)}
        for parameter, shard in shards.items():
            shard.owner = parameter
        return shards

    def cut(self, flat: torch.Tensor) -> list[FlatShard]:
        """Return each span's part of a tensor that is laid out as the master is, such as a moment."""
        flat = flat.detach()
        return [
            FlatShard(flat[position : position + length], start, whole_shape(parameter), self.ranks)
            for parameter, start, position, length in self.spans
        ]


def is_imported() -> bool:
    return _ENGINE_MODULE in sys.modules


def is_engine(value: object) -> bool:
    return isinstance(value, class_if_imported(_ENGINE_MODULE, "DeepSpeedEngine"))


def is_wrapper(value: object) -> bool:
    """Tell whether it is one of DeepSpeed's wrappers of an optimizer, which are no `Optimizer`s themselves."""
    return isinstance(value, class_if_imported("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"))


def find_engines(modules: Iterable[nn.Module] = ()) -> list[Any]:
    """Return the engines that are on any of these modules, those found earlier, and the one that was built last."""
    for module in (*modules, *_last_model()):
        if is_engine(module):
            if _engine_on(module.module) is None and not vars(module).get("_destroyed"):  # type: ignore[arg-type]
                raise _untested_version("the engine has no hook on its model")
            module = module.module  # type: ignore[assignment]
        if _engine_on(module) is not None:
            _known_models.add(module)
    engines = [engine for engine in map(_engine_on, list(_known_models)) if engine is not None]
    # All ranks are to go through them in the same order.
    return sorted(engines, key=lambda engine: engine.module_forward_pre_hook.id)


def _engine_on(model: nn.Module) -> Any:
    """Return the newest engine that was built on this very module. Its forward hook is the only way back to it."""
    for hook in reversed(model._forward_pre_hooks.values()):
        if getattr(hook, "__module__", None) == _ENGINE_MODULE:
            for cell in getattr(hook, "__closure__", None) or ():
                engine = cell.cell_contents
                if is_engine(engine) and engine.module is model:  # a copy of the model has the hook too
                    return engine
    return None


def _last_model() -> list[nn.Module]:
    """DeepSpeed lists the modules of the last engine's model for its messages, beginning with the model itself."""
    names = getattr(sys.modules.get("deepspeed.utils.debug"), "module_names", None)
    for finalizer in getattr(names, "_finalizers", {}).values():
        model, *_ = finalizer.peek() or (None,)
        return [model] if isinstance(model, nn.Module) else []
    return []


def _untested_version(fact: str) -> UnsupportedError:
    version = sys.modules["deepspeed"].__version__
    return UnsupportedError(
        f"torchkeep cannot work with DeepSpeed {version}: {fact}. Install 0.20, with which it is tested."
    )


def unsupported_feature(engine: Any) -> str | None:
    """Name what the engine does that torchkeep cannot save, if there is anything."""
    config, optimizer = engine._config, engine.optimizer
    zero = config.zero_config
    offloads = [offload for offload in (zero.offload_optimizer, zero.offload_param) if offload is not None]
    quantisers = getattr(config, "quantization_config", ())
    classes = {base.__name__ for each in (engine, engine.basic_optimizer) for base in type(each).__mro__}
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "sequence parallelism": engine.sequence_parallel_size > 1,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "expert parallelism": engine.has_moe_layers,
        "NVMe offload": any(offload.device == "nvme" for offload in offloads),
        "partial offload (offload_optimizer.ratio)": hasattr(optimizer, "backup_optimizer"),
        "quantised weights": zero.zero_quantized_nontrainable_weights
        or any(getattr(settings, "enabled", False) for _, settings in quantisers),
        "ZenFlow": getattr(zero, "zenflow", None) is not None,
        "DeepCompile": config.compile_config.deepcompile,
        "the hybrid engine": "DeepSpeedHybridEngine" in classes,
        "DeepSpeed's Muon": "MuonWithAuxAdam" in classes,
        "random layerwise token dropping": engine.random_ltd_enabled(),
        "curriculum learning": engine.training_dataloader is not None and engine.curriculum_learning_enabled(),
        "offload_states(), until reload_states() is called": getattr(optimizer, "offloaded_states", None),
    }
    for feature, is_used in features.items():
        if is_used:
            return feature
    if is_wrapper(optimizer) and _kind(engine) not in (_UNFUSED, _FUSED, _STAGES_1_AND_2, _STAGE_1_BF16, _STAGE_3):
        return _kind(engine)
    return None


def _kind(engine: Any) -> str:
    return type(engine.optimizer).__name__


def inner_optimizer(engine: Any) -> Optimizer | None:
    """Return the optimizer that does the work, or `None` if the engine does not train."""
    if engine.basic_optimizer is None:
        return None
    if is_wrapper(engine.optimizer):
        return engine.optimizer.optimizer
    return engine.optimizer


def is_partitioned(parameter: object) -> bool:
    """Tell whether ZeRO-3 has taken the parameter's values away. It may have lent them back for the moment."""
    return getattr(parameter, "ds_tensor", None) is not None


def is_whole(parameter: object) -> bool:
    """Tell whether this rank has all its values: ZeRO-3 has not taken them, or `GatheredParameters` holds them."""
    return not is_partitioned(parameter) or getattr(parameter, "_ds_z3_gathered_param_context_depth", 0) > 0


def is_linked_to_a_master(parameter: object) -> bool:
    """Tell whether some engine of stage 1 to 3 has a master of it. Only some ranks may know."""
    optimizer = getattr(parameter, "_z3_optimizer", None)
    return getattr(parameter, "_hp_mapping", None) is not None or optimizer is not None


def whole_shape(parameter: Any) -> tuple[int, ...]:
    if is_partitioned(parameter):
        return tuple(parameter.ds_shape)
    return tuple(parameter.shape)


def partition_of(parameter: Any) -> FlatShard:
    """Return this rank's part of a partitioned parameter, in the parameter's own dtype."""
    partition = parameter.ds_tensor
    if partition.dtype != parameter.dtype or partition.numel() != partition.ds_numel or partition.final_location:
        raise UnsupportedError(
            "The model has parameters that DeepSpeed has quantised or put on NVMe, which torchkeep does not support. "
            "Train without that, or use the engine's own save_checkpoint and load_checkpoint."
        )
    span = _partition_span(parameter, position=0)
    ranks = _group_or_world(parameter.ds_process_group)
    return FlatShard(partition.detach()[: span.length], span.start, whole_shape(parameter), ranks, parameter)


def _partition_span(parameter: Any, position: int) -> MasterRange:
    """Each rank has equally many elements of each parameter, of which the last ranks' may be padding."""
    size = parameter.ds_tensor.ds_numel
    start = min(dist.get_rank(parameter.ds_process_group) * size, parameter.ds_numel)
    return MasterRange(parameter, start, position, min(size, parameter.ds_numel - start))


def _group_or_world(group: Any) -> Any:
    return dist.group.WORLD if group is None else group


def whole_masters(engine: Any) -> dict[torch.Tensor, torch.Tensor]:
    """Return the master of each parameter, if they are not flat. That is at stage 0, unless `FusedAdam` is used."""
    if _kind(engine) != _UNFUSED:
        return {}
    groups = zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True)
    return {parameter: master for group in groups for parameter, master in zip(*group, strict=True)}


def has_flat_masters(engine: Any) -> bool:
    return inner_optimizer(engine) is not None and _kind(engine) in (_FUSED, _STAGES_1_AND_2, _STAGE_1_BF16, _STAGE_3)


def flat_masters(engine: Any) -> list[Master]:
    """Return the flat masters, in the order of the optimizer's groups."""
    wrapper, kind = engine.optimizer, _kind(engine)
    if not has_flat_masters(engine):
        return []
    if kind == _STAGE_3:
        return [_stage_3_master(wrapper, index) for index in range(len(wrapper.fp16_groups))]
    if kind == _STAGES_1_AND_2:
        parts = wrapper.single_partition_of_fp32_groups, wrapper.bit16_groups, wrapper.bit16_groups_flat
    elif kind == _STAGE_1_BF16:
        parts = wrapper.fp32_groups_flat_partition, wrapper.bf16_groups, wrapper.bf16_groups_flat
    else:
        parts = wrapper.fp32_groups_flat, wrapper.fp16_groups, wrapper.fp16_groups_flat

    masters = []
    for index, (tensor, parameters, buffer) in enumerate(zip(*parts, strict=True)):
        ranks, first = None, 0
        if kind != _FUSED:
            ranks = _group_or_world(wrapper.real_dp_process_group[index])
            first = dist.get_rank(ranks) * tensor.numel()
        spans = [_span_in_buffer(parameter, buffer, first, first + tensor.numel()) for parameter in parameters]
        masters.append(Master(tensor, index, spans, ranks))
    return masters


def _stage_3_master(wrapper: Any, index: int) -> Master:
    spans, position = [], 0
    for parameter in wrapper.fp16_groups[index]:
        spans.append(_partition_span(parameter, position))
        position += parameter.ds_tensor.ds_numel
    ranks = _group_or_world(wrapper.fp16_groups[index][0].ds_process_group)
    return Master(wrapper.fp32_partitioned_groups_flat[index], wrapper.sub_group_to_group_id[index], spans, ranks)


def _span_in_buffer(parameter: torch.Tensor, buffer: torch.Tensor, first: int, stop: int) -> MasterRange:
    """A group's parameters are views of one buffer, of which the master has the elements from `first` to `stop`.

    The view's own offset is right whatever `parameter_alignment` and `round_robin_gradients` have done to the buffer.
    """
    if parameter.untyped_storage()._cdata != buffer.untyped_storage()._cdata:
        raise UnsupportedError(
            "The model's parameters have been moved or replaced since deepspeed.initialize(), so the engine no longer "
            "trains them. If training is over, call engine.destroy() first."
        )
    offset = int(parameter.storage_offset() - buffer.storage_offset())
    begin, end = max(offset, first), min(offset + parameter.numel(), stop)
    if end <= begin:
        return MasterRange(parameter, 0, 0, 0)
    return MasterRange(parameter, begin - offset, begin - first, end - begin)


def working_values(parameter: Any, master: FlatShard, stride: int = 1) -> torch.Tensor:
    """Return the elements that this rank has a master of, as the forward pass sees them."""
    length = master.part.numel()
    if is_partitioned(parameter):
        return parameter.ds_tensor.detach()[:length:stride]
    return parameter.detach().view(-1)[master.start : master.start + length : stride]


def publish_masters(engine: Any) -> None:
    """Overwrite the model's parameters from the masters, as a step does. All ranks call this together."""
    wrapper = engine.optimizer
    if inner_optimizer(engine) is not None and _kind(engine) in (_STAGES_1_AND_2, _STAGE_1_BF16):
        wrapper.update_lp_params()
        return
    for parameter, whole in whole_masters(engine).items():
        parameter.detach().copy_(whole)
    for master in flat_masters(engine):
        for parameter, shard in master.shards().items():
            working_values(parameter, shard).copy_(shard.part)
    if engine.zero_optimization_partition_weights():
        offload = getattr(wrapper, "parameter_offload", wrapper)
        offload.partition_all_parameters()
        drop_gathered_copies(engine.module.parameters())
        if _kind(engine) == _STAGE_3:
            wrapper.checkpoint_event_epilogue()  # it gathers the small parameters, which are always kept whole


def update_partition(parameter: Any, values: torch.Tensor) -> None:
    """Overwrite this rank's partition of a parameter that is gathered for the moment, and leave it gathered."""
    partition_of(parameter).part.copy_(values)
    parameter.ds_secondary_tensor = None


def drop_gathered_copies(parameters: Iterable[Any]) -> None:
    """Have ZeRO-3 gather these parameters anew when it next needs them."""
    for parameter in filter(is_partitioned, parameters):
        parameter.partition()
        parameter.ds_secondary_tensor = None


@contextmanager
def masters_in_groups(engine: Any) -> Iterator[None]:
    """At stage 3 the optimizer's groups are empty between steps, and its `state_dict` would know no parameter."""
    if _kind(engine) != _STAGE_3:
        yield
        return
    engine.optimizer._set_fp32_optimizer_param_groups()
    try:
        yield
    finally:
        engine.optimizer._clear_fp32_optimizer_param_groups()


def relink_optimizer_state(engine: Any) -> None:
    """Each parameter keeps views of its moments, for `safe_get_full_optimizer_state`."""
    wrapper = engine.optimizer
    if _kind(engine) in (_STAGES_1_AND_2, _STAGE_1_BF16):
        wrapper._hp_optimizer_states_linked = False
        if any(wrapper.optimizer.state.values()):
            wrapper._lazy_init_hp_params_optimizer_state()


def is_own_adam(optimizer: object) -> bool:
    """Tell whether it is one of DeepSpeed's compiled Adams, which a config's "Adam" and "AdamW" stand for."""
    kind = type(optimizer)
    return kind.__module__.startswith("deepspeed.") and kind.__name__ in ("FusedAdam", "DeepSpeedCPUAdam")


def torch_equivalent(adam: Any) -> str | None:
    """Name the optimizer of torch's that has the same algorithm and state as one of those."""
    if not all(group["bias_correction"] and not group.get("amsgrad") for group in adam.param_groups):
        return None
    return "AdamW" if adam.adam_w_mode else "Adam"


def finish_loading_own_adam(adam: Any) -> bool:
    """Bring the compiled side of one of those to the loaded step, and tell whether that is sure to be exact.

    On a CPU it multiplies its powers of the betas up from step to step. It works them out afresh, with other last
    bits, after a jump or a change of the betas. They cannot be read or set, so all steps are taken again on nothing.
    """
    for state in adam.state.values():
        if "step" in state:
            state["step"] = int(state["step"])  # torch's optimizers count in tensors
    if not hasattr(adam, "ds_opt_adam") and adam._dummy_overflow_buf.device.type != "cpu":
        return True
    all_betas = [tuple(group["betas"]) for group in adam.param_groups]
    if len(set(all_betas)) == 1:
        all_betas = all_betas[:1]
        # When a schedule last changed them is not known. Most do so at every step, and then the jump is right.
        if all_betas[0] != tuple(adam.defaults["betas"]) or "max_momentum" in adam.param_groups[0]:
            return False
    steps = max((state.get("step", 0) for state in adam.state.values()), default=0)
    nothing = [torch.empty(0, dtype=torch.float32, device="cpu")] * 4
    for step in range(steps + 1):
        for betas in all_betas:
            _take_step(adam, step, betas, nothing)
    return True


def _take_step(adam: Any, step: int, betas: tuple[float, ...], tensors: list[torch.Tensor]) -> None:
    rate, epsilon, decay, corrects_bias = 0.0, 1.0, 0.0, True
    if hasattr(adam, "ds_opt_adam"):
        adam.ds_opt_adam.adam_update(adam.opt_id, step, rate, *betas, epsilon, decay, corrects_bias, *tensors)
    else:
        lists, flag, mode = [[tensor] for tensor in tensors], adam._dummy_overflow_buf, adam.adam_w_mode
        adam.multi_tensor_adam(1, flag, lists, rate, *betas, epsilon, step, mode, corrects_bias, decay)


def is_accumulating(engine: Any) -> bool:
    """Tell whether a wrapper of the optimizer holds the gradients of some batches, and has yet to step with them."""
    if not is_wrapper(engine.optimizer):
        return False
    if getattr(engine, "_unmanaged_backward_count", 0):
        return True
    is_boundary = engine._is_gradient_accumulation_boundary
    if is_boundary is None:
        is_managed = getattr(engine, "managed_gradient_accumulation", lambda: True)()
        return is_managed and engine.micro_steps % engine.gradient_accumulation_steps() != 0
    # The script or Accelerate says before each batch whether it is the last. That may be said of the next one already.
    return not is_boundary and _has_gradients(engine)


def _has_gradients(engine: Any) -> bool:
    """Tell whether there has been a backward pass since the last step. All ranks give the same answer."""
    wrapper, kind = engine.optimizer, _kind(engine)
    if kind == _STAGE_1_BF16:
        return any(map(any, wrapper.fp32_groups_has_gradients))
    if kind == _STAGE_3:
        return wrapper.micro_step_id > 0 or wrapper._epilogue_ran_this_backward
    if kind == _STAGES_1_AND_2 and wrapper.micro_step_id >= 0:
        return True
    return any(parameter.grad is not None for parameter in engine.module.parameters())


def progress_of(engine: Any) -> dict[str, Any]:
    """Return the engine's counters and the state of its loss scaling, as plain values."""
    progress = {name: getattr(engine, name) for name in _COUNTERS}
    progress["accumulation"] = engine.gradient_accumulation_steps()
    scaler, autocast_scaler = _dynamic_scaler(engine), _autocast_scaler(engine)
    if scaler is not None:
        progress["loss_scale"] = {name: getattr(scaler, name) for name in _LOSS_SCALE if hasattr(scaler, name)}
    if autocast_scaler is not None:
        progress["autocast_scale"] = autocast_scaler.state_dict()
    return progress


def restore_progress(engine: Any, progress: dict[str, Any]) -> None:
    for name in _COUNTERS:
        if name in progress:
            setattr(engine, name, progress[name])
    accumulation = engine.gradient_accumulation_steps()
    if progress.get("accumulation") != accumulation:  # the engine steps when this count is a multiple of that
        engine.micro_steps = engine.global_steps * accumulation
    scaler, autocast_scaler = _dynamic_scaler(engine), _autocast_scaler(engine)
    if scaler is not None:
        for name in progress.get("loss_scale", {}).keys() & _LOSS_SCALE:
            setattr(scaler, name, progress["loss_scale"][name])
    if autocast_scaler is not None and progress.get("autocast_scale"):
        autocast_scaler.load_state_dict(progress["autocast_scale"])


def _dynamic_scaler(engine: Any) -> Any:
    """Return what holds the loss scale, if training changes that. A fixed scale is set-up."""
    wrapper = engine.optimizer
    if getattr(getattr(wrapper, "loss_scaler", None), "dynamic", False):
        return wrapper.loss_scaler
    if getattr(getattr(wrapper, "loss_scale_config", None), "dynamic_loss_scale", False):
        return wrapper.loss_scale_config
    return None


def _autocast_scaler(engine: Any) -> Any:
    of_stage_0 = getattr(engine, "torch_autocast_z0_gradscaler", None)
    return of_stage_0 or getattr(engine.optimizer, "torch_autocast_gradscaler", None)
