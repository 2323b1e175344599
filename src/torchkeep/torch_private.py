"""Every use of torch's private parts. It is tested with torch 2.6 to 2.14."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, get_worker_info


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return module._parameters


def own_buffers(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def parameters_and_buffers(root: nn.Module) -> list[torch.Tensor]:
    """Return those of a whole model, several times faster than its own methods, which also work out their names."""
    modules, seen = [root], {root}
    for module in modules:  # the list grows on the way
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
    tables = [table for module in modules for table in (module._parameters, module._buffers)]
    return [tensor for table in tables for tensor in table.values() if tensor is not None]


def attributes_of_module(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that a module's own code has given it, without the tables that every module has."""
    bookkeeping = {*vars(nn.Module()), "_compiled_call_impl"}
    plain = {name: value for name, value in vars(module).items() if name not in bookkeeping}
    return {**module._parameters, **module._buffers, **module._modules, **plain}


def non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def replace_own_tensors(module: nn.Module, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    """Give the module other parameters and buffers, without running its `__setattr__` or any registration hook."""
    vars(module).update(_parameters=parameters, _buffers=buffers)


def module_version(module: nn.Module) -> int:
    return module._version


def versions_of(state_dict: object) -> Any:
    """Return the versions of the modules that a `state_dict` came from, or `None` if it has none."""
    return getattr(state_dict, "_metadata", None)


def set_versions(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def saves_in_its_own_way(module: nn.Module) -> bool:
    """Tell whether this one module has hooks for `state_dict`, or has had a method for it replaced."""
    attributes = module.__dict__
    if attributes["_state_dict_hooks"] or attributes.get("_state_dict_pre_hooks"):
        return True
    return "state_dict" in attributes or "_save_to_state_dict" in attributes


def overrides_saving(module_class: type) -> bool:
    return _overrides(module_class, ("state_dict", "_save_to_state_dict", "get_extra_state"))


def have_load_code(modules: Iterable[nn.Module]) -> bool:
    """Tell whether loading any of these modules, without its children, is more than a copy into each of its tensors."""
    classes = set()
    for module in modules:
        if module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks or module._state_dict_hooks:
            return True
        classes.add(type(module))
    methods = ("load_state_dict", "_load_from_state_dict", "state_dict", "_save_to_state_dict", "set_extra_state")
    return any(_overrides(module_class, methods) for module_class in classes)


def _overrides(module_class: type, methods: tuple[str, ...]) -> bool:
    return any(getattr(module_class, name) is not getattr(nn.Module, name) for name in methods)


def load_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks as they were registered, without the wrapper that torch puts around them."""
    return [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]


def load_post_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the module's own table of hooks, so that a change to it takes effect."""
    return module._load_state_dict_post_hooks


def change_count(tensor: torch.Tensor) -> int:
    """Return how many times the tensor has been changed in place."""
    return tensor._version


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Tell whether a hook can be registered. It cannot on a subclass that skips `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def ddp_has_communication_hooks(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)


def ddp_communication_states(ddp: Any) -> dict[str, object]:
    """Return the state that each communication hook was registered with, by the code that leads to it from `ddp`."""
    return {f"_comm_hooks[{position}][1]": state for position, (_, state) in enumerate(ddp._comm_hooks)}


HOOKS_OF_A_STEP = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
)
"""The attributes in which a module or an optimizer keeps tables of the hooks that a training step calls."""


def ddp_has_rebuilt_buckets(ddp: Any) -> bool:
    return ddp._has_rebuilt_buckets


def ddp_rebuild_buckets(ddp: Any) -> None:
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()


class _WithoutMemory(TorchDispatchMode):
    """Makes `zeros_like` return a tensor on the meta device, also when C++ calls it."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.ops.aten.zeros_like.default:
            kwargs["device"] = torch.device("meta")
        return function(*args, **kwargs)


def ddp_parameters_in_bucket_order(ddp: Any) -> list[torch.Tensor]:
    with _WithoutMemory():  # the buckets come with zeros as large as all the gradients
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [parameter for bucket in buckets for parameter in bucket.parameters()]


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor], *, non_blocking: bool = False) -> None:
    """Copy each source into its target in one call, which is far cheaper than a call for each."""
    torch._foreach_copy_(targets, sources, non_blocking=non_blocking)


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """Return a clone that shares the tensor's memory. Whichever of the two is written to first moves to a copy."""
    return torch._lazy_clone(tensor)


def has_cuda_context(index: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined]


def has_compiled_code() -> bool:
    """Tell whether `torch.compile` has compiled anything in this process."""
    dynamo_utils = sys.modules.get("torch._dynamo.utils")
    return dynamo_utils is not None and dynamo_utils.counters["stats"]["unique_graphs"] > 0


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that identifies the tensor's storage, even an empty one, which has no address."""
    return tensor.untyped_storage()._cdata


def local_shard(dtensor: Any) -> torch.Tensor:
    """Return this rank's shard itself. The public `to_local()` goes through autograd."""
    return dtensor._local_tensor


def sharding_of(dtensor: Any) -> Hashable:
    """Return a value that is equal for `DTensor`s of the same mesh, placements and shape."""
    return dtensor._spec


def shard_offset_and_shape(dtensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return where this rank's shard lies in the whole tensor, as torch.distributed.checkpoint finds it."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def coo_indices_and_values(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the two parts of a sparse COO tensor. The public methods refuse one that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def per_tensor_quantised(*parts: Any) -> torch.Tensor:
    """Build a quantised tensor from its integers, scale and zero point."""
    return torch._make_per_tensor_quantized_tensor(*parts)


def per_channel_quantised(*parts: Any) -> torch.Tensor:
    """Build a quantised tensor from its integers, scales, zero points and axis."""
    return torch._make_per_channel_quantized_tensor(*parts)


def stored_values(sparse: torch.Tensor) -> torch.Tensor:
    """The elements that a sparse tensor stores. `values()` alone refuses a COO tensor that is not coalesced."""
    if sparse.is_sparse:
        return sparse._values()
    return sparse.values()


def reduce_tensor(storage: object, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    """The function and arguments that `torch.save` pickles for a contiguous tensor that fills its storage.

    `dtype` is given only for an untyped storage, whose class does not name it.
    """
    strides = torch.empty(shape, device="meta").stride()
    offset, requires_grad = 0, False
    backward_hooks: OrderedDict[str, Any] = OrderedDict()
    arguments = (storage, offset, shape, strides, requires_grad, backward_hooks)
    if dtype is None:
        return torch._utils._rebuild_tensor_v2, arguments
    return torch._utils._rebuild_tensor_v3, (*arguments, dtype)


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    """Return whether the loader's class replaces torch's iterator with one of its own."""
    return type(loader)._get_iterator is not DataLoader._get_iterator


def attributes_for_iterator(make_iterator: Callable[[], Iterator[Any]]) -> dict[str, Any]:
    """Return the instance attributes with which `DataLoader.__iter__` returns `make_iterator()`."""
    # A persistent loader would keep that iterator for later epochs.
    return {"_get_iterator": make_iterator, "persistent_workers": False}


def batches_given(iterator: Iterator[Any]) -> int | None:
    """Return how many batches an iterator of a `DataLoader` has given, or None for any other iterator."""
    return getattr(iterator, "_num_yielded", None)


def set_worker_dataset(dataset: Any) -> None:
    """Make `get_worker_info().dataset` return `dataset` in this worker, for which torch has no public way."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def default_store() -> Any:
    """Return the key-value store through which the ranks of the default process group found each other."""
    return dist.distributed_c10d._get_default_store()


def prefixed_store(prefix: str, store: Any) -> Any:
    """Return a view of a key-value store in which every key has this prefix."""
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def gather_options(root: int) -> Any:
    """Return the options with which a process group's own `gather` delivers to the rank `root`."""
    options = torch._C._distributed_c10d.GatherOptions()
    options.rootRank = root
    return options


def wrapper_tensor(tensor_class: Any, shape: Any, stride: Any, dtype: torch.dtype, device: Any = "cpu") -> Any:
    """Return a tensor of a subclass that has no data and no attributes, as unpickling one begins by doing."""
    return torch.Tensor._make_wrapper_subclass(
        tensor_class, shape, strides=stride, dtype=dtype, device=torch.device(device)
    )
