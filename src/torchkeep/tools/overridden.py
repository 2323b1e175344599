"""Says what a source had of its own that an export takes from `like` instead.

Training may change a setting, a chat template or the special tokens. The weights fit the base's all the same, so
nothing else would show that the export is not the model that was trained.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torchkeep.errors import warn
from torchkeep.names import listed
from torchkeep.tools.pretrained_files import Files, Pretrained
from torchkeep.tree import dotted
from torchkeep.weights.architecture import Config, common_settings, in_current_spelling, with_both_label_maps

_LABEL_SETTINGS = ("id2label", "label2id", "problem_type")
_OF_TRAINING_ALONE = (
    "use_cache",
    "dropout",
    "pdrop",
    "gradient_checkpointing",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "_from_model_config",
)
"""Parts of the names of settings that do not change what a served model answers."""


def with_labels_of(own: Config | None, config: Config) -> Config:
    """Return the config with the names that the source gives to its classes. They belong to the trained head."""
    own = with_both_label_maps(own or {})
    labels = own.get("id2label")
    if not isinstance(labels, dict) or all(name == f"LABEL_{key}" for key, name in labels.items()):
        return config
    return {**config, **{key: own[key] for key in _LABEL_SETTINGS if own.get(key) is not None}}


def warn_of_settings(own: Pretrained, exported: Config, like: Pretrained) -> None:
    if own.model_config is None:
        return
    if changes := _changes(in_current_spelling(own.model_config), in_current_spelling(exported)):
        warn(
            f"The export has the config of {like.label}, and the source's own differs: {listed(changes)}. To keep the "
            f"source's, add --config {own.label}, or config= in Python."
        )


def warn_of_files(own: Pretrained, exported: Files, like: Pretrained) -> None:
    lost = []
    template = _chat_template(own.files)
    if template and template != _chat_template(exported):
        lost.append("chat template")
    if _added_tokens(own.files) - _added_tokens(exported):
        lost.append("added tokens")
    if _changes(_json_in(own.files, "generation_config.json"), _json_in(exported, "generation_config.json")):
        lost.append("generation config")
    if lost:
        warn(
            f"The export has the files of {like.label}, in place of the source's own {listed(lost)}. To keep those, "
            "leave out --like, or save them into the export with their save_pretrained."
        )


def _changes(own: Config, exported: Config) -> list[str]:
    return list(_changes_at("", *common_settings(own, exported)))


def _changes_at(path: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            if not any(part in str(key) for part in _OF_TRAINING_ALONE):
                yield from _changes_at(dotted(path, str(key)), before.get(key), after.get(key))
    elif before != after:
        yield f"{path} was {before!r:.40} and is {after!r:.40}"


def _chat_template(files: Files) -> Any:
    if "chat_template.jinja" in files:
        return files["chat_template.jinja"]().decode(errors="replace")
    in_its_own_file = _json_in(files, "chat_template.json").get("chat_template")
    return in_its_own_file or _json_in(files, "tokenizer_config.json").get("chat_template")


def _added_tokens(files: Files) -> set[str]:
    tokens = set(_json_in(files, "added_tokens.json"))
    with suppress(TypeError, LookupError):
        tokens |= {token["content"] for token in _json_in(files, "tokenizer.json")["added_tokens"]}
    return tokens


def _json_in(files: Files, name: str) -> dict[str, Any]:
    """The files are only copied, so one that is no JSON object is not an error here."""
    with suppress(KeyError, ValueError, RecursionError):
        contents = json.loads(files[name]())
        if isinstance(contents, dict):
            return contents
    return {}
