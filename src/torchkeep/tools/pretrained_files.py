"""The files of a Hugging Face folder other than its weights: config, tokenizer, chat template and so on.

They come from a folder, a repository, or the entry "pretrained" of a torchkeep checkpoint. They are only copied.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from torchkeep.checkpoint.opening import OpenedCheckpoint
from torchkeep.errors import DamagedError, NotFoundError, warn
from torchkeep.foreign import documents, downloads, formats, hugging_face
from torchkeep.manifest import filenames
from torchkeep.masking import masked_paths
from torchkeep.names import listed
from torchkeep.state.restore import plain_values
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store, join, read_bytes
from torchkeep.weights.architecture import Config
from torchkeep.weights.selecting import PRETRAINED_ENTRY, has_pretrained_entry

MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"

Files = dict[str, Callable[[], bytes | bytearray]]
"""A function that reads each file, by its path inside the folder."""

_TOKENIZER = re.compile(
    r".*(tokenizer|vocab|merges|spiece|sentencepiece|tekken).*|(added_tokens|special_tokens_map)\.json|"
    r".*\.(spm|tiktoken|codes)|(additional_)?chat_template.*"
)
_SERVED = re.compile(r".*\.(json|jinja|txt|model|py|md|ya?ml)|(LICEN[CS]E|NOTICE|COPYING)[^.]*", re.IGNORECASE)
_SERVED_FOLDER = re.compile(r"additional_chat_templates|\w*(tokenizer|processor)\w*|\d+_[A-Z]\w+")
"""The last kind are the later modules of a sentence-transformers model, such as 1_Pooling."""
_OTHER_WEIGHTS = re.compile(r".*\.(index(\.\w+)?\.json|h5|msgpack|ot|onnx|gguf|tflite)")
_OF_TRAINING = re.compile(
    r"\..*|trainer_state\.json|training_args\.bin|runs|(checkpoint-|global_step)\d+|events\.out\..*|latest|"
    r"zero_to_fp32\.py|pytorch_model_fsdp_\d+|optimizer_\d+|\w+_results\.json|__pycache__"
)


@dataclass
class Pretrained:
    """All that one place has to go with a model's weights."""

    label: str = ""
    model_config: Config | None = None
    adapter_config: Config | None = None
    files: Files = field(default_factory=dict)
    """All but the two configs."""
    passed_over: list[str] = field(default_factory=list)
    """Other things in the folder, which are neither copied nor known to be of no use."""

    @property
    def config(self) -> Config | None:
        return self.adapter_config if self.model_config is None else self.model_config

    @property
    def tokenizer_files(self) -> Files:
        return {name: read for name, read in self.files.items() if _TOKENIZER.fullmatch(name)}

    def add_config(self, config: Any) -> None:
        """Take a config of either kind, unless there is one of that kind already."""
        if not isinstance(config, Mapping):
            raise DamagedError(f"The config in {self.label} is no JSON object. Check the file.")
        if is_adapter_config(config):
            self.adapter_config = self.adapter_config or config
        elif self.model_config is None:
            self.model_config = config


def is_adapter_config(config: Config | None) -> bool:
    return config is not None and "peft_type" in config


def files_of(preferred: Pretrained, other: Pretrained) -> Files:
    """Return the files of both. A tokenizer is taken whole from one of them, since a mixture would be neither."""
    files = dict(other.files)
    if any("chat_template" not in name for name in preferred.tokenizer_files):
        files = {name: read for name, read in files.items() if name not in other.tokenizer_files}
    return files | preferred.files


def read_like(like: PathLike, storage_options: Mapping[str, Any] | None, *, needs_config: bool = True) -> Pretrained:
    """Read the folder or repository that `like=` names. No weights are downloaded."""
    folder = store_at(downloads.localise_folder(like, _is_copied) or like, storage_options)
    found = Pretrained(str(folder.location())) if folder.is_file() else _in_folder(folder)
    if found.config is None and (needs_config or not (folder.is_file() or folder.names())):
        raise NotFoundError(
            f"There is no {MODEL_CONFIG} in {folder.location()}. --like takes a Hugging Face folder, or a repository "
            "as hf://owner/name."
        )
    found.passed_over = []  # only its model's files were asked for
    return found


def read_beside(checkpoint: OpenedCheckpoint, given_as: object) -> Pretrained:
    """Read what a checkpoint has with its weights. `given_as` is how the user named it, which may be a repository."""
    if checkpoint.stored is not None:
        return _in_our_checkpoint(checkpoint)
    with suppress(NotFoundError):  # they arrive beside the weights, in the cache
        downloads.localise_folder(given_as, _is_copied)
    if not checkpoint.store.is_file():
        return _in_folder(checkpoint.store)
    folder = checkpoint.store.at("..")
    if hugging_face.is_weights(PurePosixPath(checkpoint.label).name):
        return _in_folder(folder)
    return configs_in(folder)  # it may lie in any folder, among anything


def config_beside(checkpoint: OpenedCheckpoint) -> Config | None:
    """Return a checkpoint's Hugging Face config of either kind. One that cannot be read counts as none."""
    with suppress(DamagedError):
        return read_beside(checkpoint, None).config
    return None


def configs_in(folder: Store) -> Pretrained:
    found = Pretrained(str(folder.location()))
    for name in (MODEL_CONFIG, ADAPTER_CONFIG):
        if folder.is_file(name):
            found.add_config(documents.parse_json(folder.open(name)))
    return found


def _is_copied(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    if not documents.stays_inside(path) or _OF_TRAINING.fullmatch(name):
        return False
    if folder:
        return _SERVED_FOLDER.fullmatch(folder) is not None
    return not _is_weights(name) and bool(_SERVED.fullmatch(name) or _TOKENIZER.fullmatch(name))


def _is_weights(name: str) -> bool:
    return formats.is_checkpoint_name(name) or _OTHER_WEIGHTS.fullmatch(name) is not None


def _in_folder(folder: Store) -> Pretrained:
    found = configs_in(folder)
    if found.config is None and not folder.is_file("tokenizer_config.json"):
        return found
    sizes = folder.sizes()
    for name in sorted(set(folder.names()) - sizes.keys()):
        if _SERVED_FOLDER.fullmatch(name):
            sizes |= {join(name, inner): size for inner, size in folder.sizes(name).items()}
        elif not _OF_TRAINING.fullmatch(name) and not folder.is_file(join(name, filenames.MANIFEST)):
            found.passed_over.append(f"{name}/")
    accounted_for = {MODEL_CONFIG, ADAPTER_CONFIG, *formats.training_parts(sizes).values()}
    for path, size in sorted(sizes.items()):
        if path in accounted_for:
            continue
        if _is_copied(path) and size <= documents.MAX_BYTES:
            found.files[path] = partial(_read, folder, path)
        elif not (hugging_face.is_weights(path) or _OTHER_WEIGHTS.fullmatch(path) or _OF_TRAINING.fullmatch(path)):
            found.passed_over.append(path)
    return found


def _read(folder: Store, path: str) -> bytearray:
    return read_bytes(folder.open(path))


def _in_our_checkpoint(checkpoint: OpenedCheckpoint) -> Pretrained:
    found = Pretrained(checkpoint.label)
    if has_pretrained_entry(checkpoint.tree):
        contents = plain_values(checkpoint.tree[PRETRAINED_ENTRY], checkpoint.label)
        _check_paths(contents, checkpoint.label)
        for path, data in contents.items():
            if path in (MODEL_CONFIG, ADAPTER_CONFIG):
                found.add_config(_parse_config(data, f"{path} in {checkpoint.label}"))
            else:
                found.files[path] = partial(bytes, data)

    config = checkpoint.config  # a script may save any config of its own
    if isinstance(config, dict) and not config.keys().isdisjoint({"model_type", "peft_type", "_class_name"}):
        found.add_config(config)
    return found


def warn_if_masked(config: Config, source: OpenedCheckpoint) -> None:
    if source.stored is not None and config is source.config and (hidden := list(masked_paths(config))):
        warn(
            f"The config in {source.label} has {listed(hidden)} masked as secret, and so will the export's. "
            "If the model needs that, give its config with --config, or config=."
        )


def _check_paths(contents: Mapping[str, Any], label: str) -> None:
    paths: Collection[str] = contents.keys()
    for path, data in contents.items():
        documents.inner_path(path, label)
        is_inside_a_file = any(str(folder) in paths for folder in PurePosixPath(path).parents)
        if not isinstance(data, bytes | bytearray) or is_inside_a_file or hugging_face.is_weights(path):
            raise DamagedError(f"{label} is damaged: {path!r:.120} of its entry {PRETRAINED_ENTRY} cannot be a file.")


def _parse_config(data: bytes, label: str) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{label} is damaged: its JSON is not valid ({error}). Give one with --config.") from None
