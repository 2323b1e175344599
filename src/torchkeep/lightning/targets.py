"""Reading a config, and building the objects that it names by `target` or by Hydra's `_target_`."""

import os
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchkeep.errors import NotFoundError, UsageError, warn
from torchkeep.lightning.packages import accepts

_EDITABLE = {"allow_objects": True, "struct": False, "readonly": False}


def read_config(config: Any, overrides: Iterable[str]) -> dict[str, Any]:
    """Plain values, with the overrides applied and then the interpolations."""
    is_file = isinstance(config, str | os.PathLike)
    name = str(config) if is_file else "The config"
    try:
        if is_file:
            with open(config, "rb") as file:
                config = OmegaConf.load(file)
        if not isinstance(config, Mapping) or (is_file and not config):
            raise UsageError(f"{name} must be a mapping with sections such as model, data and lightning.")
        config = OmegaConf.create(config if isinstance(config, DictConfig) else dict(config), flags=_EDITABLE)
        for override in [overrides] if isinstance(overrides, str) else overrides:
            if not re.match(r"\w[^=\s]*=", override):
                raise UsageError(f"An override is written as lightning.trainer.max_epochs=3; got {override!r}.")
            config.merge_with_dotlist([override])
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except FileNotFoundError as error:
        raise NotFoundError(f"There is no config at {name}. Give the path of a YAML file.") from error
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UsageError(f"{name} cannot be read: {' '.join(str(error).split())}") from error


def section(value: Any, place: str) -> dict[str, Any]:
    """A copy of a part of the config that must be a mapping. `place` is its dotted path, for errors."""
    if not isinstance(value, Mapping | None):
        raise UsageError(f"{place} in the config must be a mapping, not {value!r:.60}.")
    return dict(value or {})


@contextmanager
def blamed_on(place: str) -> Iterator[None]:
    """Report any error in the block as a mistake at this place in the config."""
    try:
        yield
    except Exception as error:
        raise UsageError(f"{place} in the config: {error}") from error


@dataclass
class Target:
    """A class or function that the config names, and its arguments.

    It is written as `target` and `params`, or in Hydra's way, as `_target_` beside the arguments. `path` is `None`
    where the config only changes the arguments of a default.
    """

    place: str
    path: Any = None
    params: dict[str, Any] = field(default_factory=dict)
    is_hydra: bool = False

    @classmethod
    def at(cls, place: str, value: Any) -> "Target":
        node = section(value, place)
        if "_target_" in node:
            return cls(place, node.pop("_target_"), node, is_hydra=True)
        if "target" not in node and "params" not in node:
            return cls(place, None, node)
        target = cls(place, node.pop("target", None), section(node.pop("params", None), f"{place}.params"))
        if node:
            warn(f"{place} in the config has {', '.join(map(str, node))}, which is ignored. Arguments go in params.")
        return target

    @property
    def name(self) -> str | None:
        return None if self.path is None else str(self.path).rpartition(".")[2]

    def locate(self, package: ModuleType | None = None) -> Any:
        """Lightning's own classes come from `package`, under whichever of its names the config has them."""
        path = self.path
        if not isinstance(path, str):
            raise UsageError(f"{self.place} in the config needs a target, such as my_project.models.Net.")
        if package is not None:
            path = re.sub(r"^(pytorch_lightning|lightning\.pytorch)(?=\.)", package.__name__, path)
        with blamed_on(f"{self.place}.{'_target_' if self.is_hydra else 'target'} ({self.path})"):
            return pkgutil.resolve_name(path)

    def arguments(self, package: ModuleType | None) -> dict[str, Any]:
        """The arguments, with any inner targets built if this is written in Hydra's way."""
        params = {key: value for key, value in self.params.items() if key not in ("_recursive_", "_convert_")}
        builds = self.is_hydra and self.params.get("_recursive_", True)
        wraps = self.params.get("_convert_", "none") == "none"

        def inner(value: Any, place: str) -> Any:
            if isinstance(value, list):
                return [inner(item, f"{place}.{index}") for index, item in enumerate(value)]
            if not isinstance(value, dict):
                return value
            if builds and "_target_" in value:
                return Target.at(place, value).build(package)
            items = {key: inner(item, f"{place}.{key}") for key, item in value.items()}
            # Classes written for either spelling read nested settings as attributes.
            return OmegaConf.create(items, flags={"allow_objects": True}) if wraps else items

        return {key: inner(value, f"{self.place}.{key}") for key, value in params.items()}

    def build(self, package: ModuleType | None, default: Any = None, **defaults: Any) -> Any:
        """Call the target or, if the config names none, `default`.

        Each of `defaults` is an argument that applies if the class takes it, unless the config has `null` for it.
        """
        function = default if self.path is None and default is not None else self.locate(package)
        given = self.arguments(package)
        positional, is_partial = given.pop("_args_", ()), given.pop("_partial_", False)
        with blamed_on(self.place):
            merged = {**{key: value for key, value in defaults.items() if accepts(function, key)}, **given}
            params = {key: value for key, value in merged.items() if value is not None or key not in defaults}
            return partial(function, *positional, **params) if is_partial else function(*positional, **params)
