"""Lightning is two packages with the same contents and different classes, and users have both."""

import inspect
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any


def _installed() -> list[ModuleType]:
    found, failure = [], None
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(name))
        except ImportError as error:
            failure = failure or error
    if not found:
        raise ImportError('torchkeep.lightning needs Lightning: pip install "torchkeep[lightning]"') from failure
    return found


INSTALLED = _installed()

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback, Checkpoint
else:

    class Callback(*(package.Callback for package in INSTALLED)):
        pass

    class Checkpoint(*(package.callbacks.Checkpoint for package in INSTALLED)):
        pass


__all__ = ["INSTALLED", "Callback", "Checkpoint", "accepts", "is_lightnings", "package_of"]


def package_of(thing: object) -> ModuleType:
    """The package from which an object or a class descends; if from neither, the first that is installed."""
    kind = thing if isinstance(thing, type) else type(thing)
    for base in kind.__mro__:
        for package in INSTALLED:
            if base.__module__.startswith(f"{package.__name__}."):
                return package
    return INSTALLED[0]


def is_lightnings(kind: type) -> bool:
    """Whether Lightning itself defines this class."""
    return any(kind.__module__.startswith(f"{package.__name__}.") for package in INSTALLED)


def accepts(function: Callable[..., Any], name: str) -> bool:
    """Whether a hook or a class of the user's takes this keyword argument."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
