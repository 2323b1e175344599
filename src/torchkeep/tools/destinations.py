"""Where converted or averaged weights go, and in which format."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchkeep import progress
from torchkeep.catalog import commit, metrics_log
from torchkeep.catalog.identify import identify
from torchkeep.catalog.lineage import Lineage
from torchkeep.checkpoint.opening import is_ours, newest_at
from torchkeep.errors import NotFoundError, UsageError, warn
from torchkeep.foreign import hugging_face
from torchkeep.foreign.documents import parse_json
from torchkeep.manifest import filenames
from torchkeep.names import listed
from torchkeep.storage.atomic import written_whole
from torchkeep.storage.locate import PathLike, local_destination, store_at
from torchkeep.storage.store import Store
from torchkeep.tensors import dtypes
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import adapters, weight_files
from torchkeep.tools.rewriting import rewrite
from torchkeep.tree import Saved

Config = PathLike | Mapping[str, Any] | None

_FORMATS = ("safetensors", "pt", "hf", "torchkeep")
_SUFFIXES = {".safetensors": "safetensors", ".pt": "pt", ".pth": "pt", ".bin": "pt"}
_UNWRITTEN = (".ckpt", ".npz", ".npy", ".onnx", ".gguf", ".h5", ".pkl", ".tar", ".zip", ".json")
_CONFIGS = ("config.json", adapters.CONFIG)
_BESIDE_CHECKPOINTS = (".lock", metrics_log.NAME)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


@dataclass(frozen=True)
class Destination:
    path: Path
    format: str
    force: bool
    shard_size: int
    config: Mapping[str, Any] | None

    def write_weights(self, values: dict[str, Any], dtype: torch.dtype | None) -> None:
        if self.format == "torchkeep":
            self.write_checkpoint({"model": Saved("module", "", values)}, _size(values), step=0, bare=True)
            return
        if self.format == "hf":
            values = adapters.for_folder(values, self.config)
        with (
            written_whole(self.path, replace=self.force) as draft,
            progress.bar(self.path.name, _size(values)) as advance,
        ):
            if self.format == "hf":
                draft.mkdir()
            if self.format == "pt":
                weight_files.write_pt(draft, values, advance)
            elif self.format == "safetensors":
                weight_files.write_safetensors(draft, values, advance)
            elif adapters.is_adapter(self.config):
                weight_files.write_safetensors(draft / "adapter_model.safetensors", values, advance)
                self._write_config(draft, dtype)
            else:
                weight_files.write_hugging_face(draft, values, self.shard_size, advance)
                self._write_config(draft, dtype)

    def write_checkpoint(self, entries: Mapping[str, Any], size: int | None, **fields: Any) -> None:
        with written_whole(self.path, replace=self.force) as draft, progress.bar(self.path.name, size) as advance:
            draft.mkdir()
            store = store_at(draft)
            commit.commit(store, "", rewrite(entries, store, "", Lineage().next_manifest(**fields), advance))

    def _write_config(self, folder: Path, dtype: torch.dtype | None) -> None:
        if self.config is None:
            warn(f"{self.path} gets no config.json, which transformers needs. Give one with --config, or config=.")
            return
        # transformers loads weights in the dtype that the config names.
        changed = {key: dtypes.NAMES[dtype] for key in ("dtype", "torch_dtype") if dtype and key in self.config}
        config, name = {**self.config, **changed}, "config.json"
        if adapters.is_adapter(config):
            name = adapters.CONFIG
            config.pop("runtime_config", None)  # a field of the dataclass, which PEFT warns of in a file
        (folder / name).write_text(json.dumps(config, indent=2, default=sorted) + "\n")  # PEFT's configs hold sets


def plan(
    destination: PathLike,
    sources: list[Store],
    to: str | None,
    config: Config,
    shard_size: int | str | None,
    force: bool,
    options: Mapping[str, Any] | None,
) -> Destination:
    path = checked_path(destination, sources, force)
    for_hf = config is not None or shard_size is not None
    if to is None and path.suffix.lower() in _UNWRITTEN:
        raise UsageError(f"Cannot write {path.suffix} files. Name it .safetensors or .pt, or give a folder's name.")
    to = to or _SUFFIXES.get(path.suffix.lower()) or ("hf" if for_hf else "torchkeep")
    if to not in _FORMATS:
        raise UsageError(f"The format is one of {', '.join(_FORMATS)}, not {to!r:.40}.")
    if for_hf and to != "hf":
        raise UsageError(f"A config and a shard size are for a Hugging Face folder, and {path} is to be {to}.")
    found = _config(config, sources[-1], options) if to == "hf" else None
    return Destination(path, to, force, _bytes("5GB" if shard_size is None else shard_size), found)


def checked_path(destination: PathLike, sources: Iterable[Store], force: bool, *, for_run: bool = False) -> Path:
    """Even by force, no source, no part of a run and no unrelated file is lost. Only a run replaces a run."""
    path = local_destination(destination)
    store = store_at(path)
    if not path.exists():
        return path
    if not force:
        raise UsageError(f"{path} already exists. Choose a new path, or replace it with --force (force=True).")
    real = path.resolve()
    for source in sources:
        place = source.local_path
        if place is None:
            continue
        if place.resolve().is_relative_to(real):
            raise UsageError(f"Replacing {path} would delete the source, {place}. Choose another path.")
        if real.is_relative_to(place.resolve()) and not _is_run(source) and not is_ours(store):
            raise UsageError(f"{path} is inside the source, {place}, so it is not replaced. Choose another path.")
    if any(filenames.step_of_folder(name) is not None for name in (real.name, real.parent.name)):
        raise UsageError(f"{path} is part of a run, so it is not replaced. Choose another path.")
    if not path.is_dir() or not store.names():
        return path
    if _is_run(store) and not for_run:
        raise UsageError(f"{path} is a run, and all its checkpoints would be lost. Choose another path.")
    if not is_ours(store) and not hugging_face.choose(store.sizes()):
        raise UsageError(f"{path} is a folder that is no checkpoint, so it is not replaced. Choose another path.")
    if others := _unrelated(store):
        raise UsageError(f"Replacing {path} would also delete {listed(others)}. Move that, or choose another path.")
    return path


def _is_run(store: Store) -> bool:
    return identify(store).is_run


def _unrelated(folder: Store) -> list[str]:
    """What a folder holds beside its checkpoints, such as a tokenizer or a script."""
    names = sorted(folder.names())
    if _is_run(folder):
        return [name for name in names if filenames.step_of_folder(name) is None and name not in _BESIDE_CHECKPOINTS]
    if is_ours(folder):
        return [name for name in names if not name.endswith((".safetensors", filenames.INDEX, filenames.MANIFEST))]
    return [name for name in names if name not in _CONFIGS and not hugging_face.choose([name])]


def _config(given: Config, source: Store, options: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if isinstance(given, Mapping):
        return given
    if given is None and is_ours(source):
        saved = newest_at(source).manifest.config
        return saved if isinstance(saved, dict) and ("model_type" in saved or adapters.is_adapter(saved)) else None
    if given is None:
        return _config_in(source.at("..") if source.is_file() else source)
    store = store_at(given, options)
    found = parse_json(store.open("")) if store.is_file() else _config_in(store)
    if found is None:
        raise NotFoundError(f"There is no config.json at {store.location()}. Check the path.")
    return found


def _config_in(folder: Store) -> Mapping[str, Any] | None:
    return next((parse_json(folder.open(name)) for name in _CONFIGS if folder.is_file(name)), None)


def _bytes(size: int | str) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?((?:[kmg]i?)?)b?", str(size).lower())
    if not found or not (count := int(float(found[1]) * _UNITS[found[2]])):
        raise UsageError(f"A shard size is a number of bytes, or such as 500MB or 2GB, not {size!r:.40}.")
    return count


def _size(values: Mapping[str, Any]) -> int:
    return sum(value.nbytes for value in values.values() if isinstance(value, LazyTensor))
