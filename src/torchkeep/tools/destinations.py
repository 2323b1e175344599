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
from torchkeep.catalog.identify import identify
from torchkeep.catalog.lineage import Lineage
from torchkeep.checkpoint.opening import OpenedCheckpoint, open_checkpoint
from torchkeep.errors import NotFoundError, UsageError, warn
from torchkeep.foreign.documents import parse_json
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools import computed, exporting, pretrained_files, weight_files
from torchkeep.tools.export_contents import Export, ExportOptions
from torchkeep.tools.pretrained_files import Pretrained, is_adapter_config
from torchkeep.tools.replacing import check_other_files, checked_path, replacing
from torchkeep.tools.rewriting import rewrite
from torchkeep.tree import Saved
from torchkeep.weights.selecting import Selection

ConfigSource = PathLike | Mapping[str, Any] | None

_FORMATS = ("safetensors", "pt", "hf", "torchkeep")
_FORMAT_BY_SUFFIX = {".safetensors": "safetensors", ".pt": "pt", ".pth": "pt", ".bin": "pt"}
_UNSUPPORTED_SUFFIXES = (".npz", ".npy", ".onnx", ".gguf", ".h5", ".pkl", ".tar", ".zip", ".json")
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
    options: ExportOptions

    def write_weights(
        self, selection: Selection, dtype: torch.dtype | None, source: OpenedCheckpoint, given_as: object
    ) -> None:
        """Write a model's weights, with floats cast to `dtype`.

        A Hugging Face folder also gets the files that are beside them in `source`, which the user has `given_as` that.
        """
        weights = selection.values
        if self.format == "hf" or self.options.merge:
            own = pretrained_files.read_beside(source, given_as)
            export = exporting.assemble(selection, dtype, source, own, self.options)
            if self.format == "hf":
                self._write_hugging_face_folder(export)
                return
            weights = export.weights
        weights = computed.cast_floats(weights, dtype)
        if self.format == "torchkeep":
            self.write_checkpoint({"model": Saved("module", "", weights)}, _size_of(weights), step=0, bare=True)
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

    def _write_hugging_face_folder(self, export: Export) -> None:
        weights, config = export.weights, export.config
        check_other_files(self.path, self.force, export.files)
        with replacing(self.path, self.force) as draft, progress.bar(self.path.name, _size_of(weights)) as advance:
            draft.mkdir()
            for name, read in export.files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(read())
            if config is None:
                warn(f"{self.path} gets no config.json, which transformers needs. Give one with --like or --config.")
            else:
                _write_config(draft, config)
            if is_adapter_config(config):
                weight_files.write_safetensors(draft / "adapter_model.safetensors", weights, advance)
            else:
                weight_files.write_hugging_face(draft, _stem_for(config), weights, self.shard_size, advance)


def plan_destination(
    destination: PathLike,
    sources: list[Store],
    *,
    to: str | None,
    config: ConfigSource,
    like: PathLike | None,
    merge: bool,
    shard_size: int | str | None,
    force: bool,
    storage_options: Mapping[str, Any] | None,
) -> Destination:
    """Check those arguments of `convert` and `average` that are about the destination. Nothing is written yet."""
    if merge and like is None:
        raise UsageError("--merge needs the model to merge into. Give its folder, or hf://owner/name, with --like.")
    like_files = Pretrained()
    if like is not None:
        like_files = pretrained_files.read_like(like, storage_options, needs_config=not merge)
        sources = [*sources, store_at(like_files.label, storage_options)]
    path = checked_path(destination, sources, force)
    # A merge needs an adapter's config and a base, whatever it is written as.
    needs_folder = shard_size is not None or (not merge and (config is not None or like is not None))
    format_name = _choose_format(path, to, needs_folder=needs_folder, prefers_folder=needs_folder or merge)
    options = ExportOptions(_read_given_config(config, storage_options), like_files, like, merge, storage_options)
    if shard_size is None:
        shard_size = _DEFAULT_SHARD_SIZE
    return Destination(path, format_name, force, _parse_shard_size(shard_size), options)


def _choose_format(path: Path, to: str | None, *, needs_folder: bool, prefers_folder: bool) -> str:
    suffix = path.suffix.lower()
    if to is None and suffix == ".ckpt":
        raise UsageError(
            "Cannot write .ckpt files. For the weights, name it .safetensors or .pt. For a file that Lightning resumes "
            "from, use torchkeep.lightning.export."
        )
    if to is None and suffix in _UNSUPPORTED_SUFFIXES:
        raise UsageError(f"Cannot write {path.suffix} files. Name it .safetensors or .pt, or give a folder's name.")
    if not to:
        folder_format = "hf" if prefers_folder else "torchkeep"
        to = _FORMAT_BY_SUFFIX.get(suffix, folder_format)
    if to not in _FORMATS:
        raise UsageError(f"The format is one of {', '.join(_FORMATS)}, not {to!r:.40}.")
    if needs_folder and to != "hf":
        raise UsageError(f"--config, --like and --shard-size are for a Hugging Face folder, and {path} is to be {to}.")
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
    if store.is_file():
        return parse_json(store.open(""))
    config = pretrained_files.configs_in(store).config
    if config is None and identify(store).is_ours:
        checkpoint = open_checkpoint(store)
        config = pretrained_files.read_beside(checkpoint, None).config
        if config is not None:
            pretrained_files.warn_if_masked(config, checkpoint)
    if config is None:
        raise NotFoundError(f"There is no config.json at {store.location()}. Check the path.")
    return config


def _stem_for(config: Mapping[str, Any] | None) -> str:
    """Return how the library that the config is for begins the names of its weight files."""
    if config is not None and "_class_name" in config and "model_type" not in config:
        return "diffusion_pytorch_model"
    return "model"


def _write_config(folder: Path, config: Mapping[str, Any]) -> None:
    config = dict(config)
    filename = pretrained_files.MODEL_CONFIG
    if is_adapter_config(config):
        filename = pretrained_files.ADAPTER_CONFIG
        config.pop("runtime_config", None)  # it is a field of PEFT's dataclass, but PEFT warns of it in a file
    text = json.dumps(config, indent=2, default=sorted)  # PEFT's configs hold sets
    (folder / filename).write_text(text + "\n")
