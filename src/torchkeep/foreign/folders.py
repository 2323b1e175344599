"""What a folder holds: weights, the parts of one checkpoint, or several checkpoints."""

import re
from collections.abc import Collection
from dataclasses import replace

from torchkeep.errors import DamagedError, NotFoundError, StorageError, UnsupportedError, UsageError, warn
from torchkeep.foreign import dcp, files, hugging_face
from torchkeep.foreign.documents import inner_path, parse_json
from torchkeep.foreign.parsed import Parsed
from torchkeep.storage.store import Store, join, read_bytes

_CHECKPOINT = re.compile(r"[^.].*?(\.(pth?|ckpt)\.tar|\.(pth?|th|ckpt|bin|safetensors|pkl|pickle|np[yz]|tar))")
_NOT_WORTH_A_LOOK = re.compile(r"\..*|events\.out\..*|.*\.(json|jsonl|txt|md|py|sh|ya?ml|csv|log|png|jpg|zip|tmp)")
_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload")
_OTHER_FORMATS = (".onnx", ".gguf", ".h5", ".nemo", ".tflite", ".gz", ".tgz", ".zip", ".msgpack")
_MOST_LOOKS = 200

_TRAINING = re.compile(
    r"(optimizer|optim|opt|(lr_)?scheduler|(grad_)?scaler|trainer_state|rng_state|random_states)(_\d+)?"
)
_PART = re.compile(
    r"model|optimizer|optim|opt|(lr_)?scheduler|(grad_)?scaler|(model_)?ema|ema_model|train|trainer|"
    r"train(er|ing)?_state|(training_)?args|config|meta|metadata|extra_state|rng|(rng_state|random_states)(_\d+)?"
)
_ACCELERATE = re.compile(r"(sampler|dl_state_dict|custom_checkpoint)(_\d+)?")
_SHARDED_PARTS = {"pytorch_model_fsdp_0": "model", "optimizer_0": "optimizer"}
_STATES = "model_states.pt"


def parse(store: Store) -> Parsed:
    names = store.sizes()
    if dcp.recognises(names):
        return dcp.parse(store)
    folders = sorted(set(store.names()) - set(names))
    weights = hugging_face.choose(names)
    sharded = {key: name for name, key in _SHARDED_PARTS.items() if name in folders}
    if weights or "model" in sharded:
        parts = training_parts(names)
        if parts or sharded:
            return _parts(store, {**sharded, **weights, **parts}, weights.values(), sharded.values())
        if len(weights) == 1:
            return hugging_face.parse(store, weights["model"])
        raise _several(store, list(weights.values()))
    if "latest" in names and names["latest"] < 256 and not files.recognises(store.open("latest")):
        tag = read_bytes(store.open("latest")).decode(errors="replace").strip()
        if tag not in names:
            return _deepspeed(store, inner_path(tag, store.location("latest")))
    if any(name.endswith(_STATES) for name in names):
        return _deepspeed(store, "")
    return _loose_files(store, names, folders)


def is_checkpoint_name(name: str) -> bool:
    return _CHECKPOINT.fullmatch(name) is not None


def training_parts(names: Collection[str]) -> dict[str, str]:
    """The files beside a model's weights that make them a training checkpoint, by their keys in the tree."""
    parts = {
        _stem(name): name
        for name in sorted(names)
        if (is_checkpoint_name(name) or name == "trainer_state.json")
        and not hugging_face.is_weights(name)
        and _stem(name) != "model"
        and any(pattern.fullmatch(_stem(name)) for pattern in (_TRAINING, _PART, _ACCELERATE))
    }
    # Published weights often come with their training_args.bin, and are still only weights.
    return parts if any(map(_TRAINING.fullmatch, parts)) else {}


def _stem(name: str) -> str:
    found = _CHECKPOINT.fullmatch(name)
    return name[: found.start(1)] if found else name.removesuffix(".json")


def _parts(store: Store, names: dict[str, str], weights: Collection[str] = (), sharded: Collection[str] = ()) -> Parsed:
    parts = {}
    for key, name in names.items():
        if name in weights:
            parts[key] = hugging_face.parse(store, name)
        elif name in sharded:
            part = dcp.parse(store, name)
            parts[key] = replace(part, tree=part.tree[key]) if list(part.tree) == [key] else part
        elif name.endswith(".json"):
            parts[key] = Parsed("JSON", parse_json(store.open(name)), checksums=True)
        else:
            try:
                parts[key] = files.parse(store.open(name))
            except (DamagedError, UnsupportedError) as error:
                if key != "training_args":  # Nothing is restored from it.
                    raise
                warn(f"Reading {store.location()} without {name}: {error}")
    kind = "Trainer" if "trainer_state" in parts else "Accelerate" if "random_states_0" in parts else "checkpoint"
    return hugging_face.combined(f"{kind} folder", {key: part.tree for key, part in parts.items()}, parts.values())


def _deepspeed(store: Store, tag: str) -> Parsed:
    names = sorted(name for name in store.sizes(tag) if name.endswith(_STATES))
    if not names:
        raise DamagedError(
            f"{store.location()} is damaged: its file `latest` names {tag}, which holds no *{_STATES}. "
            "Give the folder of another step."
        )
    # ZeRO's ranks each write such a file. Any other set of them is a model that has been cut up.
    if len({re.sub(r"zero_pp_rank_\d+_", "", name) for name in names}) > 1:
        raise UnsupportedError(
            f"{store.location(tag)} holds a DeepSpeed model that is split over {len(names)} files by tensor, pipeline "
            "or expert parallelism. Merge it with the code that trained it, or give one of the files."
        )
    return replace(files.parse(store.open(join(tag, names[0]))), format="DeepSpeed folder")


def _loose_files(store: Store, names: Collection[str], folders: list[str]) -> Parsed:
    found = [name for name in names if is_checkpoint_name(name)]
    unknown = sorted(name for name in names if not is_checkpoint_name(name) and not _NOT_WORTH_A_LOOK.fullmatch(name))
    found += [
        name for name in unknown[:_MOST_LOOKS] if not name.endswith(_UNFINISHED) and files.recognises(store.open(name))
    ]
    stems = {_stem(name): name for name in sorted(found)}
    if len(stems) == len(found) > 1 and _belong_together(stems):
        return _parts(store, stems | training_parts(names))
    inner = [f"{name}/" for name in folders[:_MOST_LOOKS] if _may_hold_checkpoint(store, name)]
    if found and not inner and set(found) <= set(hugging_face.siblings(found[0])):
        return hugging_face.parse(store, found[0])
    if found or inner:
        raise _several(store, found + inner)
    if unfinished := [name for name in unknown if name.endswith(_UNFINISHED)]:
        raise DamagedError(f"{store.location(unfinished[0])} is a download that has not finished. Get it again.")
    if others := sorted(name for name in names if name.endswith(_OTHER_FORMATS)):
        return files.parse(store.open(others[0]))
    if names or folders:
        raise NotFoundError(
            f"{store.location()} holds no checkpoint, only {_some([*names, *folders])}. Check the path."
        )
    raise NotFoundError(f"There is no checkpoint at {store.location()}. Check the path.")


def _belong_together(stems: Collection[str]) -> bool:
    others = [stem for stem in stems if not _PART.fullmatch(stem)]
    if not others:
        return True
    # With an optimizer in a file of its own, the others are its networks, unless they are named like moments of a run.
    moments = re.compile(r"\d|best|last|final")
    return bool({"optimizer", "optim", "opt"} & set(stems)) and not any(map(moments.search, others))


def _may_hold_checkpoint(store: Store, folder: str) -> bool:
    try:
        names = () if folder.startswith(".") else store.sizes(folder)
    except StorageError:  # such as lost+found
        return False
    return dcp.recognises(names) or any(map(is_checkpoint_name, names))


def _several(store: Store, names: list[str]) -> UsageError:
    example = store.location(_in_order(names)[-1].rstrip("/"))
    if len(names) == 1:
        return UsageError(f"{store.location()} is not itself a checkpoint, but holds one. Pick it: {example}.")
    return UsageError(
        f"{store.location()} holds {len(names)} separate checkpoints: {_some(names)}. Pick one, such as {example}."
    )


def _in_order(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits.group().zfill(20), name))


def _some(names: list[str]) -> str:
    names = _in_order(names)
    return ", ".join(names if len(names) <= 6 else [*names[:3], "...", *names[-2:]])
