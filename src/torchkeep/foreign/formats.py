"""The way in to every format that other tools write.

A file is told by its content, in `single_file`. A folder is told here, by the names in it: it may hold a model's
weights, the parts of one training checkpoint, or several checkpoints of which the user has to pick one. An ordinary
zip or tar is read as the folder that it would unpack to.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from torchkeep.errors import DamagedError, NotFoundError, StorageError, UnsupportedError, UsageError, warn
from torchkeep.foreign import dcp, deepspeed_folders, deepspeed_layouts, hugging_face, single_file
from torchkeep.foreign.archive_store import ArchiveStore, open_archive
from torchkeep.foreign.documents import parse_json
from torchkeep.foreign.parsing import Parsed, combined
from torchkeep.names import in_natural_order
from torchkeep.storage.store import Store

_CHECKPOINT_NAME = re.compile(
    r"(?P<stem>[^.].*?)(\.(pth?|ckpt)\.tar|\.(pth?|th|ckpt|bin|safetensors|pkl|pickle|np[yz]|tar))"
)
_NOT_WORTH_OPENING = re.compile(r"\..*|events\.out\..*|.*\.(json|jsonl|txt|md|py|sh|ya?ml|csv|log|png|jpg|zip|tmp)")
_UNFINISHED_SUFFIXES = (".part", ".partial", ".incomplete", ".crdownload")
_ARCHIVE_SUFFIXES = (".zip", ".nemo", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_UNREADABLE_SUFFIXES = (".onnx", ".gguf", ".h5", ".tflite", ".gz", ".msgpack")
_MAX_OPENED = 200
"""How many files of unknown kind, and how many subfolders, are looked into."""

_TRAINING_STEM = re.compile(
    r"(optimizer|optim|opt|(lr_)?scheduler|(grad_)?scaler|trainer_state|rng_state|random_states)(_\d+)?"
)
"""The files that only a training checkpoint has."""
_PART_STEM = re.compile(
    r"model|optimizer|optim|opt|(lr_)?scheduler|(grad_)?scaler|(model_)?ema|ema_model|train|trainer|"
    r"train(er|ing)?_state|(training_)?args|config|meta|metadata|extra_state|rng|(rng_state|random_states)(_\d+)?"
)
"""The files that are named for a part of a checkpoint."""
_ACCELERATE_STEM = re.compile(r"(sampler|dl_state_dict|custom_checkpoint)(_\d+)?")
_OPTIMIZER_STEMS = {"optimizer", "optim", "opt"}
_POINT_IN_A_RUN = re.compile(r"\d|best|last|final")
_FSDP_FOLDERS = {"model": "pytorch_model_fsdp_0", "optimizer": "optimizer_0"}
"""The parts that Accelerate saves with torch.distributed.checkpoint, by their keys in the tree."""

_STABLE_BASELINES_MARK = "_stable_baselines3_version"
_NEMO_CONFIG = "model_config.yaml"
_NEMO_MODEL_PARALLEL_FOLDER = re.compile(r"mp_rank_\d+|tp_rank_\d+_pp_rank_\d+")


def parse(store: Store) -> Parsed:
    """Read the structure of the file or folder at the store's root. Its tensors stay where they are."""
    store = entered(store)
    parsed = _parse_file(store) if store.is_file() else _parse_folder(store)
    if isinstance(store, ArchiveStore) and not parsed.checksums:
        # Unzipping would have noticed damage, so reading in place has to notice it too.
        return replace(parsed, checksums=store.archive.check_opened_members())
    return parsed


def entered(store: Store) -> Store:
    """Return the contents of an archive that may hold a checkpoint, or the place that a path inside an archive names.

    Any other store is returned as it is, and so is an archive inside an archive.
    """
    if isinstance(store, ArchiveStore):
        return store
    if store.is_file():
        contents = open_archive(store)
        if contents is not None and _has_any_checkpoint_file(contents):
            return contents
        return store
    segments = re.split(r"[/\\]", str(store.location()))
    above = store
    for count in range(1, _levels_below_an_archive_name(segments) + 1):
        above = above.at("..")
        if segments[-count - 1].endswith(_ARCHIVE_SUFFIXES) and above.is_file():
            contents = open_archive(above)
            if contents is not None:
                return ArchiveStore(contents.archive, "/".join(segments[-count:]))
    return store


def is_readable_file(file: Store) -> bool:
    """Whether a file starts as a checkpoint does, or is a sound archive that may hold one."""
    try:
        return single_file.recognises(file.open("")) or not entered(file).is_file()
    except (DamagedError, UnsupportedError):
        return False


def _levels_below_an_archive_name(segments: list[str]) -> int:
    for position, segment in enumerate(segments, 1):
        if segment.endswith(_ARCHIVE_SUFFIXES):
            return len(segments) - position
    return 0


def _has_any_checkpoint_file(contents: ArchiveStore) -> bool:
    paths = list(contents.archive.members)
    names = [path.rpartition("/")[2] for path in paths]
    if dcp.recognises(names) or any(map(is_checkpoint_name, names)):
        return True
    return any(single_file.recognises(contents.archive.open(path)) for path in paths[:_MAX_OPENED])


def _parse_file(store: Store) -> Parsed:
    reader = store.open("")
    if hugging_face.is_index(reader):
        return hugging_face.parse_index(store.at(".."), reader)
    return single_file.parse(reader)


def is_checkpoint_name(name: str) -> bool:
    """Whether a file's name has one of the suffixes that checkpoints have."""
    return _CHECKPOINT_NAME.fullmatch(name) is not None


def training_parts(names: Collection[str]) -> dict[str, str]:
    """Return the files beside a model's weights that make them a training checkpoint, by their keys in the tree."""
    parts = {_stem(name): name for name in sorted(names) if _is_part_beside_weights(name)}
    # Published weights often come with their training_args.bin, and are still only weights.
    if not any(_TRAINING_STEM.fullmatch(stem) for stem in parts):
        return {}
    return parts


def _is_part_beside_weights(name: str) -> bool:
    if not is_checkpoint_name(name) and name != "trainer_state.json":
        return False
    stem = _stem(name)
    if hugging_face.is_weights(name) or stem == "model":
        return False
    return any(pattern.fullmatch(stem) for pattern in (_TRAINING_STEM, _PART_STEM, _ACCELERATE_STEM))


def _stem(name: str) -> str:
    match = _CHECKPOINT_NAME.fullmatch(name)
    if match:
        return match["stem"]
    return name.removesuffix(".json")


def _parse_folder(store: Store) -> Parsed:
    files = store.sizes()
    if dcp.recognises(files):
        return dcp.parse(store)
    folders = sorted(set(store.names()) - set(files))
    if _STABLE_BASELINES_MARK in files:
        return _parse_stable_baselines(store, files)
    if _NEMO_CONFIG in files:
        nemo = _parse_nemo(store, folders)
        if nemo is not None:
            return nemo

    weights = hugging_face.choose(files)
    tag = deepspeed_layouts.latest_tag(store)
    if tag is not None:
        return deepspeed_layouts.parse(store, tag, _parse_parts(store, training_parts(files)), weights.get("model"))
    fsdp_parts = {key: name for key, name in _FSDP_FOLDERS.items() if name in folders}
    if weights or "model" in fsdp_parts:
        other_parts = training_parts(files)
        if other_parts or fsdp_parts:
            return _parse_parts(store, fsdp_parts | weights | other_parts, weights.values(), fsdp_parts.values())
        if len(weights) == 1:
            return hugging_face.parse(store, weights["model"])
        raise _pick_one_error(store, list(weights.values()))

    # Only now, since published weights often come with a `latest` whose folder was left behind.
    deepspeed_layouts.refuse_broken_latest(store)
    if deepspeed_folders.recognises(files):
        return deepspeed_folders.parse(store)
    return _parse_loose_files(store, files, folders)


def _parse_parts(
    store: Store, name_of: Mapping[str, str], weight_files: Collection[str] = (), fsdp_folders: Collection[str] = ()
) -> Parsed:
    """Read a checkpoint whose parts are files or folders of their own. `name_of` has the name for each key."""
    parts = {}
    for key, name in name_of.items():
        if name in weight_files:
            parts[key] = hugging_face.parse(store, name)
        elif name in fsdp_folders:
            part = dcp.parse(store, name)
            if list(part.tree) == [key]:  # Accelerate saves {"model": weights}, and the key should not come twice.
                part = replace(part, tree=part.tree[key])
            parts[key] = part
        elif name.endswith(".json"):
            parts[key] = Parsed("JSON", parse_json(store.open(name)), checksums=True)
        else:
            try:
                parts[key] = single_file.parse(store.open(name))
            except (DamagedError, UnsupportedError) as error:
                if key != "training_args":  # Nothing is restored from that one, so it may be left out.
                    raise
                warn(f"Reading {store.location()} without {name}, from which nothing is restored: {error}")

    if "trainer_state" in parts:
        format = "Trainer folder"
    elif "random_states_0" in parts:
        format = "Accelerate folder"
    else:
        format = "checkpoint folder"
    return combined(format, {key: part.tree for key, part in parts.items()}, parts.values())


def _parse_stable_baselines(store: Store, files: Collection[str]) -> Parsed:
    """Read each state dict under its own name, such as "policy", and the algorithm's attributes under "data"."""
    parts = {_stem(name): single_file.parse(store.open(name)) for name in files if name.endswith(".pth")}
    if "data" in files:  # The objects in it are pickles in base64, which stay text.
        parts["data"] = Parsed("JSON", parse_json(store.open("data")), checksums=True)
    return combined("Stable-Baselines3", {key: part.tree for key, part in parts.items()}, parts.values())


def _parse_nemo(store: Store, folders: Collection[str]) -> Parsed | None:
    """Read the weights of a NeMo model. Without any, the folder is another tool's whose config has the same name."""
    if store.is_file("model_weights.ckpt"):
        return single_file.parse(store.open("model_weights.ckpt"))
    if "model_weights" in folders and dcp.recognises(store.sizes("model_weights")):
        return dcp.parse(store, "model_weights")
    if "model_weights" in folders or any(map(_NEMO_MODEL_PARALLEL_FOLDER.fullmatch, folders)):
        raise UnsupportedError(
            f"{store.location()} holds a NeMo model that is split over ranks, or stored with zarr. "
            "Have NeMo save it again, on one GPU or in its torch_dist format."
        )
    return None


def _parse_loose_files(store: Store, files: Collection[str], folders: list[str]) -> Parsed:
    """Read a folder that follows no library's layout, if it holds just one checkpoint. Otherwise say what it holds."""
    checkpoint_files = [name for name in files if is_checkpoint_name(name)]
    unknown_files = sorted(
        name for name in files if not is_checkpoint_name(name) and not _NOT_WORTH_OPENING.fullmatch(name)
    )
    for name in unknown_files[:_MAX_OPENED]:
        if not name.endswith(_UNFINISHED_SUFFIXES) and single_file.recognises(store.open(name)):
            checkpoint_files.append(name)

    by_stem = {_stem(name): name for name in sorted(checkpoint_files)}
    stems_are_distinct = len(by_stem) == len(checkpoint_files)
    if len(checkpoint_files) > 1 and stems_are_distinct and _are_parts_of_one_checkpoint(by_stem):
        return _parse_parts(store, by_stem | training_parts(files))

    checkpoint_folders = [f"{name}/" for name in folders[:_MAX_OPENED] if _may_hold_checkpoint(store, name)]
    if checkpoint_files and not checkpoint_folders:
        first = checkpoint_files[0]
        if checkpoint_files == [first] and first.endswith(_ARCHIVE_SUFFIXES):
            return parse(store.at(first))
        if set(checkpoint_files) <= set(hugging_face.all_shards(first)):  # one file, or the shards of one model
            return hugging_face.parse(store, first)
    if checkpoint_files or checkpoint_folders:
        raise _pick_one_error(store, checkpoint_files + checkpoint_folders)

    for name in unknown_files:
        if name.endswith(_UNFINISHED_SUFFIXES):
            raise DamagedError(f"{store.location(name)} is a download that has not finished. Get it again.")
    archive_names = [name for name in files if name.endswith(_ARCHIVE_SUFFIXES)]
    if len(archive_names) > 1:
        raise _pick_one_error(store, archive_names)
    if archive_names:
        return parse(store.at(archive_names[0]))
    for name in sorted(files):
        if name.endswith(_UNREADABLE_SUFFIXES):  # Unless the suffix misleads, the error says what the file is.
            return single_file.parse(store.open(name))
    if files or folders:
        raise NotFoundError(
            f"{store.location()} holds no checkpoint, only {_abridged([*files, *folders])}. Check the path."
        )
    raise NotFoundError(f"There is no checkpoint at {store.location()}. Check the path.")


def _are_parts_of_one_checkpoint(stems: Collection[str]) -> bool:
    unknown_stems = [stem for stem in stems if not _PART_STEM.fullmatch(stem)]
    if not unknown_stems:
        return True
    # With an optimizer in a file of its own, the others are its networks, unless they are named for points in a run.
    has_optimizer = not _OPTIMIZER_STEMS.isdisjoint(stems)
    return has_optimizer and not any(_POINT_IN_A_RUN.search(stem) for stem in unknown_stems)


def _may_hold_checkpoint(store: Store, folder: str) -> bool:
    if folder.startswith("."):
        return False
    try:
        names = store.sizes(folder)
    except StorageError:  # Some folders, such as lost+found, may not be listed.
        return False
    return dcp.recognises(names) or any(map(is_checkpoint_name, names))


def _pick_one_error(store: Store, names: list[str]) -> UsageError:
    example = store.location(max(names, key=in_natural_order).rstrip("/"))
    if len(names) == 1:
        return UsageError(f"{store.location()} is not itself a checkpoint, but holds one. Pick it: {example}.")
    return UsageError(
        f"{store.location()} holds {len(names)} separate checkpoints: {_abridged(names)}. Pick one, such as {example}."
    )


def _abridged(names: list[str]) -> str:
    names = sorted(names, key=in_natural_order)
    if len(names) > 6:
        names = [*names[:3], "...", *names[-2:]]
    return ", ".join(names)
