"""What the watch for unsaved state knows about other libraries: which objects and attributes are not training's state.

Classes are named rather than imported. A name here that a library has dropped does no harm.
"""

import sys
from functools import cached_property, lru_cache

from torch import Tensor, nn

from torchkeep.state.libraries import package_name

_NOT_WATCHED = (
    # The data pipeline, on which `resumable` reports itself, and torchkeep's own objects.
    "torchkeep",
    "torch.utils.data",
    "torchdata",
    "datasets",
    "webdataset",
    # Whatever runs the loop, talks to other processes or compiles.
    "accelerate.accelerator",
    "accelerate.data_loader",
    "accelerate.hooks",
    "accelerate.state",
    "deepspeed",
    "lightning.fabric.fabric",
    "lightning.fabric.strategies",
    "lightning.pytorch.strategies",
    "lightning.pytorch.trainer",
    "lightning_fabric.fabric",
    "lightning_fabric.strategies",
    "pytorch_lightning.strategies",
    "pytorch_lightning.trainer",
    "transformers.trainer",
    "torch._C",
    "torch._dynamo",
    "torch._inductor",
    "torch.cuda",
    "torch.distributed",
    "torch.fx",
    "torch.jit",
    "torch.profiler",
    "torch.utils.hooks",
    "bitsandbytes.autograd",
    # Logging and display.
    "aim",
    "clearml",
    "comet_ml",
    "lightning.fabric.loggers",
    "lightning.pytorch.loggers",
    "lightning_fabric.loggers",
    "pytorch_lightning.loggers",
    "loguru",
    "matplotlib",
    "mlflow",
    "mmengine.logging",
    "mmengine.visualization",
    "neptune",
    "rich",
    "sentence_transformers.base.model_card",
    "tensorboard",
    "tensorboardX",
    "torch.utils.tensorboard",
    "tqdm",
    "wandb",
    # Objects whose insides are caches, or that only serve generation.
    "omegaconf",
    "pandas",
    "tokenizers",
    "transformers.cache_utils",
    "transformers.generation.configuration_utils",
    "transformers.tokenization_utils_base",
)
"""An object is not looked into if its class, or a base of it, is from one of these modules."""

_WATCHED_ALL_THE_SAME = ("torch.distributed.algorithms.ddp_comm_hooks",)

_DATA_OF_THE_STANDARD_LIBRARY = frozenset({"SimpleNamespace", "Namespace", "UserDict", "UserList"})
_NEUTRAL_BASES = frozenset({"builtins", "abc", "typing", "collections", "collections.abc", "contextlib"})

_LIGHTNING_MODULE = """
    _current_fx_name _device _dtype _example_input_array _fabric _fabric_optimizers _compiler_ctx _hparams_initial
    _metric_attributes _param_requires_grad_state _trainer _jit_is_scripting
"""
_TRANSFORMERS_CONFIG = """
    _attn_implementation_internal _attn_implementation_autoset _attn_was_changed _commit_hash _name_or_path
    _experts_implementation_internal architectures auto_map dtype problem_type torch_dtype transformers_version
    use_cache
"""
_HARMLESS = {
    ("torch", "Module"): " ".join(vars(nn.Module())) + " _compiled_call_impl _is_hf_initialized _is_torch_compile",
    ("torch", "LazyModuleMixin"): "in_channels in_features num_features",
    ("torch", "RNNBase"): "_flat_weights _flat_weight_refs",
    ("torch", "ParameterList"): "_size",
    ("torch", "ParameterDict"): "_keys",
    ("torch", "Optimizer"): """
        found_inf grad_scale _need_device_dtype_check_for_fused _opt_called _optimizer_step_pre_hooks
        _optimizer_step_post_hooks _optimizer_state_dict_pre_hooks _optimizer_state_dict_post_hooks
        _optimizer_load_state_dict_pre_hooks _optimizer_load_state_dict_post_hooks _zero_grad_profile_name
    """,
    ("torch", "ReduceLROnPlateau"): "_last_lr",
    ("torch", "GradScaler"): "_per_optimizer_states",
    ("torch", "Sampler"): "epoch",
    ("accelerate", "AcceleratedOptimizer"): "_accelerate_step_called _is_overflow",
    ("bitsandbytes", "Optimizer8bit"): "initialized mng page_mng",
    ("bitsandbytes", "Linear4bit"): "compute_dtype compute_type_is_set quant_state support_avx512bf16_for_cpu",
    ("diffusers", "EMAModel"): "cur_decay_value temp_stored_params",
    ("diffusers", "ConfigMixin"): "_internal_dict",
    ("ignite", "Engine"): "last_event_name _dataloader_iter _init_iter _internal_run_generator",
    ("ignite", "State"): "batch dataloader metrics output times",
    ("lightning", "LightningModule"): _LIGHTNING_MODULE,
    ("pytorch_lightning", "LightningModule"): _LIGHTNING_MODULE,
    ("peft", "PeftConfigMixin"): "auto_mapping base_model_name_or_path inference_mode",
    ("timm", "Kron"): "_param_exprs",
    ("torchmetrics", "Metric"): "_computed _device _dtype _enable_grad _forward_cache _is_synced _to_sync",
    ("torchmetrics", "MetricCollection"): "_groups _groups_checked _state_is_copy",
    ("transformers", "PreTrainedConfig"): _TRANSFORMERS_CONFIG,
    ("transformers", "PretrainedConfig"): _TRANSFORMERS_CONFIG,
    ("transformers", "PreTrainedModel"): """
        _cache _kernels_mode _last_compile_config _output_capturing_hooks_installed _previous_max_cache_length
        warnings_issued
    """,
}
"""For a package's class and its subclasses, the attributes that change and have no bearing on the steps to come."""

_HARMLESS_IN_PACKAGE = {
    "diffusers": "_conv_idx _conv_num _enc_conv_idx _enc_conv_num _enc_feat_map _feat_map freqs last_z_shape",
    "peft": "last_shadow_loss",
    "transformers": "attention_seed feed_forward_seed input_dtype pe pos_enc pos_encoding rope_deltas",
}
"""The same for any class of a package. These are tables of positions, and what each forward pass sets anew."""

_SET_BY_ZERO_3 = """
    _external_params _original_parameters applied_pre_backward_ref_cnt ds_grads_remaining ds_recompute_parameters
    all_parameters ds_external_parameters post_bwd_fn pre_bwd_fn
"""
_HARMLESS_ANYWHERE = frozenset({"gradient_checkpointing", "_gradient_checkpointing_func", *_SET_BY_ZERO_3.split()})


@lru_cache(maxsize=256)  # bounded, as a parametrised module has a class of its own, which keeps the module alive
def is_watched(value_class: type, *, is_entry: bool = False) -> bool:
    """Tell whether the attributes of such an object may be training's state."""
    if issubclass(value_class, nn.Module):  # FSDP gives a model a base class of its own
        return not _is_from(value_class.__mro__[0].__module__, ("deepspeed", "torch.jit"))
    if value_class.__name__ in _DATA_OF_THE_STANDARD_LIBRARY or _is_from(value_class.__module__, _WATCHED_ALL_THE_SAME):
        return True
    if _is_standard(value_class.__module__):
        return False
    modules = [base.__module__ for base in value_class.__mro__ if base.__module__ not in _NEUTRAL_BASES]
    if is_entry:  # the script's own dataset or sampler, which no loader may be there to report on
        modules = modules[:1]
    return not any(_is_standard(module) or _is_from(module, _NOT_WATCHED) for module in modules)


@lru_cache(maxsize=256)
def harmless_names(value_class: type) -> frozenset[str]:
    """Return the attributes of such an object that may change without being saved."""
    names = set(_HARMLESS_ANYWHERE)
    for base in value_class.__mro__:
        package = package_name(base.__module__)
        names.update(_HARMLESS.get((package, base.__name__), "").split())
        names.update(_HARMLESS_IN_PACKAGE.get(package, "").split())
        names.update(name for name, member in vars(base).items() if isinstance(member, cached_property))
    return frozenset(names)


def names_known_to_be_saved(value_class: type) -> frozenset[str]:
    """Return the counters of a scheduler that torch's code saves, which spares a run's first save reading that code."""
    methods = [getattr(value_class, name, None) for name in ("state_dict", "load_state_dict")]
    if all(getattr(method, "__module__", None) == "torch.optim.lr_scheduler" for method in methods):
        return frozenset({"last_epoch", "_last_lr", "_step_count"})
    return frozenset()


def may_be_state_of_a_parameter(name: str, value: object) -> bool:
    """Libraries hang flags on parameters, and the gradients of one step. DeepSpeed notes where their shards are."""
    return (
        (type(value) in (int, float) or isinstance(value, Tensor)) and "grad" not in name and not name.startswith("ds_")
    )


def is_a_noise_schedule(value: object) -> bool:
    """Tell whether it is one of diffusers' schedulers, which serve both training and sampling."""
    return any(base.__name__ == "SchedulerMixin" for base in type(value).__mro__)


def is_named_as_a_cache(owner: object, name: str) -> bool:
    # The dynamic RoPE of transformers keeps the longest length so far under this name, and scales later batches by it.
    if name.endswith("max_seq_len_cached") and hasattr(owner, "original_max_seq_len"):
        return False
    return "cache" in name.lower()


def _is_standard(module: str) -> bool:
    return package_name(module) in sys.stdlib_module_names


def _is_from(module: str, prefixes: tuple[str, ...]) -> bool:
    return any(module == prefix or module.startswith(f"{prefix}.") for prefix in prefixes)
