"""Lightning is two packages with the same contents and different classes, and users have both."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING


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


__all__ = ["INSTALLED", "Callback", "Checkpoint", "package_of"]


def package_of(thing: object) -> ModuleType:
    homes = [base.__module__ for base in (thing if isinstance(thing, type) else type(thing)).__mro__]
    return next((p for home in homes for p in INSTALLED if home.startswith(f"{p.__name__}.")), INSTALLED[0])
