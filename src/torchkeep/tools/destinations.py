"""Where converted or averaged weights go: the path, the format and the config."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchkeep import progress
from torchkeep.catalog import commit
from torchkeep.catalog.lineage import Lineage
from torchkeep.checkpoint.opening import OpenedCheckpoint
from torchkeep.errors import NotFoundError, UsageError, warn
from torchkeep.foreign.documents import parse_json
from torchkeep.masking import masked_paths
from torchkeep.names import listed
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store
from torchkeep.tensors import dtypes
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import weight_files
from torchkeep.tools.replacing import CONFIG_FILES, checked_path, replacing
from torchkeep.tools.rewriting import rewrite
from torchkeep.tree import Saved

ConfigSource = PathLike | Mapping[str, Any] | None

_FORMATS = ("safetensors", "pt", "hf", "torchkeep")
_FORMAT_BY_SUFFIX = {".safetensors": "safetensors", ".pt": "pt", ".pth": "pt", ".bin": "pt"}
_UNSUPPORTED_SUFFIXES = (".ckpt", ".npz", ".npy", ".onnx", ".gguf", ".h5", ".pkl", ".tar", ".zip", ".json")
_DEFAULT_SHARD_SIZE = "5GB"
_SIZE = re.compile(r"(?P<number>\d{1,18}(?:\.\d+)?) ?(?P<unit>(?:[kmg]i?)?)b?")
_BYTES_IN = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


@dataclass(frozen=True)
class Destination:
    """A path that may be written, and in which format. What is written there appears whole or not at all."""

    path: Path
    format: str
    force: bool
    shard_size: int
    config: Mapping[str, Any] | None
    """The Hugging Face config that the user gave, if any."""

    def write_weights(self, weights: dict[str, Any], dtype: torch.dtype | None, source: OpenedCheckpoint) -> None:
        """Write a state dict whose floats were cast to `dtype`. A Hugging Face folder may take `source`'s config."""
        if self.format == "torchkeep":
            self.write_checkpoint({"model": Saved("module", "", weights)}, _size_of(weights), step=0, bare=True)
        elif self.format == "hf":
            config = self.config
            if config is None:
                config = _config_of(source)
            self._write_hugging_face_folder(weights, dtype, config)
        else:
            self._write_file(weights)

    def write_checkpoint(self, entries: Mapping[str, Any], size: int | None, **manifest_fields: Any) -> None:
        """Write saved trees as a torchkeep checkpoint. `size` is the total for the progress bar, if it is known."""
        with replacing(self.path, self.force) as draft, progress.bar(self.path.name, size) as advance:
            draft.mkdir()
            store = store_at(draft)
            manifest = Lineage().next_manifest(**manifest_fields)
            manifest = rewrite(entries, store, "", manifest, advance)
            commit.commit(store, "", manifest)

    def _write_file(self, weights: dict[str, Any]) -> None:
        size = _size_of(weights)
        with replacing(self.path, self.force) as draft, progress.bar(self.path.name, size) as advance:
            if self.format == "pt":
                weight_files.write_pt(draft, weights, advance)
            else:
                weight_files.write_safetensors(draft, weights, advance)

    def _write_hugging_face_folder(
        self, weights: dict[str, Any], dtype: torch.dtype | None, config: Mapping[str, Any] | None
    ) -> None:
        weights = weight_files.name_for_hugging_face(weights, config)
        size = _size_of(weights)
        with replacing(self.path, self.force) as draft, progress.bar(self.path.name, size) as advance:
            draft.mkdir()
            if weight_files.is_adapter_config(config):
                weight_files.write_safetensors(draft / "adapter_model.safetensors", weights, advance)
            else:
                weight_files.write_hugging_face(draft, weights, self.shard_size, advance)
            if config is None:
                warn(f"{self.path} gets no config.json, which transformers needs. Give one with --config, or config=.")
            else:
                _write_config(draft, config, dtype)


def plan_destination(
    destination: PathLike,
    sources: list[Store],
    *,
    to: str | None,
    config: ConfigSource,
    shard_size: int | str | None,
    force: bool,
    storage_options: Mapping[str, Any] | None,
) -> Destination:
    """Check those arguments of `convert` and `average` that are about the destination. Nothing is written yet."""
    path = checked_path(destination, sources, force)
    format_name = _choose_format(path, to, has_hugging_face_options=config is not None or shard_size is not None)
    given_config = _read_given_config(config, storage_options)
    if shard_size is None:
        shard_size = _DEFAULT_SHARD_SIZE
    return Destination(path, format_name, force, _parse_shard_size(shard_size), given_config)


def _choose_format(path: Path, to: str | None, *, has_hugging_face_options: bool) -> str:
    suffix = path.suffix.lower()
    if to is None and suffix in _UNSUPPORTED_SUFFIXES:
        raise UsageError(f"Cannot write {path.suffix} files. Name it .safetensors or .pt, or give a folder's name.")
    if not to:
        folder_format = "hf" if has_hugging_face_options else "torchkeep"
        to = _FORMAT_BY_SUFFIX.get(suffix, folder_format)
    if to not in _FORMATS:
        raise UsageError(f"The format is one of {', '.join(_FORMATS)}, not {to!r:.40}.")
    if has_hugging_face_options and to != "hf":
        raise UsageError(f"A config and a shard size are for a Hugging Face folder, and {path} is to be {to}.")
    return to


def _parse_shard_size(given: int | str) -> int:
    match = _SIZE.fullmatch(str(given).lower())
    size = 0
    if match:
        size = int(float(match["number"]) * _BYTES_IN[match["unit"]])
    if size == 0:
        raise UsageError(f"A shard size is a number of bytes, or such as 500MB or 2GB, not {given!r:.40}.")
    return size


def _size_of(weights: Mapping[str, Any]) -> int:
    return sum(value.nbytes for value in weights.values() if isinstance(value, LazyTensor))


def _read_given_config(given: ConfigSource, storage_options: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if given is None or isinstance(given, Mapping):
        return given
    store = store_at(given, storage_options)
    config = parse_json(store.open("")) if store.is_file() else _read_config_in(store)
    if config is None:
        raise NotFoundError(f"There is no config.json at {store.location()}. Check the path.")
    return config


def _config_of(source: OpenedCheckpoint) -> Mapping[str, Any] | None:
    """The source's config, if it has one that transformers or PEFT would take."""
    if source.stored is not None:
        config = source.config  # a script may save any config of its own
        if isinstance(config, dict) and ("model_type" in config or weight_files.is_adapter_config(config)):
            if hidden := list(masked_paths(config)):
                warn(
                    f"The config in {source.stored.path} has {listed(hidden)} masked as secret, and so will the "
                    "export's. If the model needs that, give its config with --config, or config=."
                )
            return config
        return None
    if source.store.is_file():
        return _read_config_in(source.store.at(".."))
    return _read_config_in(source.store)


def _read_config_in(folder: Store) -> Mapping[str, Any] | None:
    for name in CONFIG_FILES:
        if folder.is_file(name):
            return parse_json(folder.open(name))
    return None


def _write_config(folder: Path, config: Mapping[str, Any], dtype: torch.dtype | None) -> None:
    config = dict(config)
    # transformers loads weights in the dtype that the config names.
    for key in ("dtype", "torch_dtype"):
        if dtype is not None and key in config:
            config[key] = dtypes.NAMES[dtype]
    filename = weight_files.MODEL_CONFIG
    if weight_files.is_adapter_config(config):
        filename = weight_files.ADAPTER_CONFIG
        config.pop("runtime_config", None)  # it is a field of PEFT's dataclass, but PEFT warns of it in a file
    text = json.dumps(config, indent=2, default=sorted)  # PEFT's configs hold sets
    (folder / filename).write_text(text + "\n")
