"""Names without what wrappers add. A wrapper is known by its class, so a real child called "module" stays."""

from collections.abc import Callable
from functools import lru_cache

from torch import nn

WRAPPERS = frozenset({"module", "_orig_mod", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""The segments that wrappers add to names, for files, in which a wrapper's class cannot be seen."""

# Named rather than imported: some belong to other packages, and the rest are slow to import.
_CHILD_OF = {
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "DataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
    ("torch", "ActivationWrapper"): "_checkpoint_wrapped_module",
    ("lightning", "_FabricModule"): "_forward_module",
    ("lightning_fabric", "_FabricModule"): "_forward_module",
    ("deepspeed", "DeepSpeedEngine"): "module",
}


def _wrapped_child(module: object) -> str | None:
    kind: type = type(module)
    return wrapped_child_of(kind)


@lru_cache(maxsize=64)  # a parametrised module has a class of its own, which keeps it alive
def wrapped_child_of(kind: type) -> str | None:
    found = (_CHILD_OF.get((base.__module__.partition(".")[0], base.__name__)) for base in kind.__mro__)
    return next(filter(None, found), None)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any wrappers at the top."""
    while (child := _wrapped_child(module)) and (inner := module._modules.get(child)) is not None:
        module = inner
    return module


def name_cleaner(root: nn.Module) -> Callable[[str], str]:
    """A function from the name of anything under `root` to that name without wrappers."""
    if not any(_wrapped_child(module) for module in root.modules()):
        return lambda name: name

    def clean(name: str) -> str:
        kept = []
        module: nn.Module | None = root
        for segment in name.split("."):
            # Some wrappers leave their segment out of `state_dict` themselves.
            while module is not None and (child := _wrapped_child(module)) and child != segment:
                module = module._modules.get(child)
            if module is None or not _wrapped_child(module):
                kept.append(segment)
            module = None if module is None else module._modules.get(segment)
        return ".".join(kept)

    return clean


def name_restorer(root: nn.Module) -> Callable[[str], str]:
    """The reverse: from a name without wrappers to the one that `root.load_state_dict` expects."""

    def restore(name: str) -> str:
        segments = []
        module: nn.Module | None = root
        for segment in name.split("."):
            while module is not None and (child := _wrapped_child(module)):
                if not module._load_state_dict_pre_hooks:  # with a hook, the wrapper puts its segment back itself
                    segments.append(child)
                module = module._modules.get(child)
            segments.append(segment)
            module = None if module is None else module._modules.get(segment)
        return ".".join(segments)

    return restore
