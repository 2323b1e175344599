"""Reads the folder that DeepSpeed's tags are saved in, with what Trainer or Accelerate have put beside them.

Each save is a subfolder, named by its tag, and the file `latest` holds the tag of the last one.
"""

import re
from collections.abc import Mapping
from typing import Any

from torchkeep.errors import DamagedError
from torchkeep.foreign import deepspeed_folders, hugging_face, single_file
from torchkeep.foreign.documents import inner_path, stays_inside
from torchkeep.foreign.parsing import Parsed, combined
from torchkeep.storage.store import Store, read_bytes

_LATEST = "latest"
_MAX_TAG_BYTES = 255
_RECOVERY_SCRIPT = "zero_to_fp32.py"
_DEFAULT_TAG = re.compile(r"global_step\d+")
_ACCELERATE_TAG = re.compile(r"pytorch_model(_[1-9]\d*)?")
_TRAINER_KEYS = {"module": "model", "optimizer": "optimizer", "lr_scheduler": "scheduler"}
"""The key in a Trainer's folder for each of DeepSpeed's."""
_PEFT_ADAPTER_SEGMENT = re.compile(r"(?<=magnitude_vector)\.default\.weight|(\.modules_to_save)?\.default(?=\.|$)")


def latest_tag(store: Store) -> str | None:
    """Return the subfolder that the file `latest` names, if there is one and it holds DeepSpeed's files."""
    tag = _text_of_latest(store)
    if tag is not None and stays_inside(tag) and deepspeed_folders.recognises(store.sizes(tag)):
        return tag
    return None


def latest_is_sound_choice(store: Store, others: list[str]) -> bool:
    """Whether `latest` names a checkpoint with all its files, and the `others` in the folder are all tags too.

    A Trainer's output folder may have a `latest` from one `save_model`, and later checkpoints in folders of their own.
    """
    tag = latest_tag(store)
    if tag is None or not all(deepspeed_folders.recognises(store.sizes(path)) for path in others):
        return False
    try:
        deepspeed_folders.parse(store.at(tag))
    except DamagedError:
        return False
    return True


def refuse_broken_latest(store: Store) -> None:
    """For a folder that has no `latest_tag`, raise if DeepSpeed has left a file `latest` in it all the same."""
    tag = _text_of_latest(store)
    if tag is not None and _was_written_by_deepspeed(store, tag):
        raise DamagedError(
            f"{store.location()} is damaged: its file `latest` names {inner_path(tag, store.location(_LATEST))}, "
            "which holds no *model_states.pt. Give the folder of another step."
        )


def parse(store: Store, tag: str, beside: Parsed, weights_file: str | None) -> Parsed:
    """`beside` has the folder's own parts of a training checkpoint, and `weights_file` its copy of the weights."""
    tags = [tag]
    if _ACCELERATE_TAG.fullmatch(tag):  # There is one for each model, and `latest` names the last.
        tags = sorted(filter(_ACCELERATE_TAG.fullmatch, store.names()), key=lambda name: (len(name), name))
    first, *others = [deepspeed_folders.parse(store.at(name)) for name in tags]
    if not all(isinstance(part.tree, dict) and "module" in part.tree for part in (first, *others)):
        return first

    tree = dict(first.tree)
    if "trainer_state" in beside.tree or weights_file:  # It gets the keys that such a folder has without DeepSpeed.
        tree = {key: tree[own_key] for own_key, key in _TRAINER_KEYS.items() if tree.get(own_key) is not None}
    if weights_file is not None and weights_file.startswith("adapter_model"):
        tree["model"] = _adapter_of_masters(hugging_face.parse(store, weights_file).tree, tree["model"])
    for name, other in zip(tags[1:], others, strict=True):
        number = name.rpartition("_")[2]
        for key in ("module", "optimizer", "lr_scheduler"):
            tree[f"{key}_{number}"] = other.tree.get(key)
    return combined(first.format, tree | beside.tree, [first, *others, beside])


def _was_written_by_deepspeed(store: Store, tag: str) -> bool:
    """A script of any kind may note its last step in a file of that name."""
    files = store.sizes()
    if _RECOVERY_SCRIPT in files or _DEFAULT_TAG.fullmatch(tag):
        return True
    return any(deepspeed_folders.recognises(store.sizes(name)) for name in store.names() if name not in files)


def _text_of_latest(store: Store) -> str | None:
    """Other tools give that name to a checkpoint, or to a file with the name of another file in it."""
    if not store.is_file(_LATEST):
        return None
    reader = store.open(_LATEST)
    if reader.size > _MAX_TAG_BYTES or single_file.recognises(reader):
        return None
    text = read_bytes(reader).decode(errors="replace").strip()
    if stays_inside(text) and store.is_file(text):
        return None
    return text


def _adapter_of_masters(adapter: Mapping[str, Any], masters: Mapping[str, Any]) -> dict[str, Any]:
    """Return what PEFT has saved, under its names, but with the masters in place of the values that it has rounded."""
    by_saved_name = {_PEFT_ADAPTER_SEGMENT.sub("", name): master for name, master in masters.items()}
    return {name: by_saved_name.get(name, value) for name, value in adapter.items()}
