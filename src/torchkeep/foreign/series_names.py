"""What the names in another tool's folder of checkpoints say. Only a file without a suffix is looked into.

A name has two things to tell. Its *mark* is the point in the run: the 8 of "text_encoder_step_8.pth", or a word such
as "latest". Its *subject* is what the file is of, which is "text encoder" there, and nothing in "step_8.pth".
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torchkeep.errors import StorageError, TorchkeepError
from torchkeep.foreign import hugging_face, single_file
from torchkeep.storage.store import Store, join

_STEP = re.compile(
    r"(?:(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?|checkpoint-)(?P<number>\d{1,15})(?P<thousands>k(?![a-z]))?",
    re.IGNORECASE,
)
_STEPS_AT_END = re.compile(r".*[-_](?P<number>\d{1,15})(?P<thousands>k)?[-_]steps\.[a-z.]+", re.IGNORECASE)
# With fewer than four digits, the number may be an epoch's, or tell one of several models.
_NUMBERED_FILE = re.compile(
    r"(?:model|checkpoint|ckpt|snapshot)[-_]?(?P<number>\d{4,15}|\d+(?=k))(?P<thousands>k)?\.[a-z.]+", re.IGNORECASE
)
_EPOCH = re.compile(r"(?:(?<![a-z])ep(?:och)?[-_=]?|_(?:last|best)_[-\d.]+_)(?P<number>\d{1,9})", re.IGNORECASE)
_NUMBERED_FOLDER = re.compile(r"checkpoint_(?P<number>\d{1,15})")
_FRACTION = re.compile(r"\d+\.\d+")
_WORD = re.compile(r"[a-z]+(?:\d{1,2}(?!\d))?")
_METRIC = re.compile(r"(?<![a-z])((val|valid|eval|test|train)[-_]?)?(?!ema)[a-z]+(\d?=|[-_]?(?=\d+\.\d))")
"""The name of a number in a file's name, as in "val_loss=0.31" or "acc_0.9". It is not what the file is of."""
_DECAY = re.compile(r"(?<![a-z])ema[-_]?0\.(\d+)")
"""What tells one average from another, as in "ema_0.9999_001000.pt"."""
_POINT_WORDS = {"last": "last", "latest": "last", "best": "best", "final": "final"}
_FILLER = re.compile(
    r"((global|train)?steps?|iter(ations?)?|ep(och)?|ba|rank|v|global)\d*|"
    r"(checkpoints?|ckpts?|snapshot|saved?|model|net|weights|state|dict|k)\d*|last|latest|best|final"
)

_SUFFIX = re.compile(r"\.((pth?|ckpt)\.tar|pth?|ckpt|pkl|th|bin|safetensors)$", re.IGNORECASE)
_ARCHIVE_SUFFIX = re.compile(r"\.(tar|zip|nemo)$", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint[-_]|global_step|iter_|step[-_]?|epoch[-_]?)\d+")
_NUMBERED_WITHOUT_SUFFIX = re.compile(r"[A-Za-z][\w-]*[-_]\d+")
_MOST_PATTERNS_OPENED = 20
_SERIES_FOLDERS = ("ckpt", "checkpoints", "trainstep_checkpoints")
_SIBLING_FOLDER = re.compile(r"\w+[-_](ckpt|checkpoints)|(ckpt|checkpoints)[-_]ema|ema")


class Mark(NamedTuple):
    numbers: tuple[int, ...]
    words: frozenset[str]
    """Which of "last", "best" and "final" the name has."""

    @property
    def is_blank(self) -> bool:
        return not self.numbers and not self.words


def step_in(name: str) -> int | None:
    match = _STEP.search(name) or _STEPS_AT_END.fullmatch(name) or _NUMBERED_FILE.fullmatch(name)
    if not match:
        return None
    if match["thousands"]:
        return int(match["number"]) * 1000
    return int(match["number"])


def epoch_in(name: str) -> int | None:
    match = _EPOCH.search(name)
    return int(match["number"]) if match else None


def save_number_in(name: str) -> int | None:
    """Return the number of a folder that counts saves and not steps, as Accelerate's "checkpoint_3" does."""
    match = _NUMBERED_FOLDER.fullmatch(name)
    return int(match["number"]) if match else None


def is_of_a_series(path: str) -> bool:
    """Tell whether the name alone shows that this is one checkpoint among several, and no part of one."""
    name = last_name(path)
    is_numbered = (step_in(name), epoch_in(name), save_number_in(name)) != (None, None, None)
    return is_numbered or "last" in mark_of(name).words


def mark_of(path: str) -> Mark:
    name = last_name(path)
    stem = _stem(name)
    numbers = [number for number in (epoch_in(name), step_in(name)) if number is not None]
    if not numbers:
        numbers = [int(digits) for digits in re.findall(r"\d{1,15}", _FRACTION.sub("", stem))[-1:]]
    words = {_POINT_WORDS[word] for word in re.findall("[a-z]+", stem) if word in _POINT_WORDS}
    return Mark(tuple(numbers), frozenset(words))


def subject_of(path: str) -> tuple[str, ...]:
    """Return the words of a path, or of an entry's name, that say what it is of."""
    stem = _stem(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path))  # "netG" is two words
    words = [word for word in _WORD.findall(_METRIC.sub("", stem)) if not _FILLER.fullmatch(word)]
    return (*words, *_DECAY.findall(stem))


def pattern_of(path: str) -> str:
    """Return what the names that one line of code wrote have in common."""
    return re.sub(r"\d+", "#", path)


def last_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def checkpoints_in(store: Store, most_alike: int | None = None) -> list[str]:
    """List the paths that look like another tool's checkpoints, in a folder and its usual subfolders for them.

    Of the names that differ only in their numbers, the `most_alike` highest are listed.
    """
    paths = _checkpoint_names(store, "")
    folders = [""]
    for _ in range(2):  # as deep as checkpoints/trainstep_checkpoints
        folders = [
            join(folder, name) for folder in folders for name in _subfolders(store, folder) if name in _SERIES_FOLDERS
        ]
        paths += [path for folder in folders for path in _checkpoint_names(store, folder)]
    alike = defaultdict(list)
    for path in sorted(paths, key=lambda path: (mark_of(path).numbers, path), reverse=True):
        alike[pattern_of(path)].append(path)
    return sorted(path for group in alike.values() for path in group[:most_alike])


def checkpoints_beside(folder: Store) -> list[str]:
    """List those of the folder itself, without its subfolders."""
    return _checkpoint_names(folder, "")


def in_sibling_folders(store: Store) -> list[str]:
    """List the paths in folders such as "ema_ckpt", inside a series' folder or beside one that is called "ckpt"."""
    paths = []
    homes = [""]
    if last_name(str(store.location()).rstrip("/")) in _SERIES_FOLDERS:
        homes.append("..")
    for home in homes:
        with suppress(StorageError):  # the folder above may not be ours to list
            around = at(store, home)
            for folder in _subfolders(around, ""):
                if _SIBLING_FOLDER.fullmatch(folder) and folder not in _SERIES_FOLDERS:
                    paths += [join(home, path) for path in _checkpoint_names(around, folder)]
    return paths


def at(store: Store, path: str) -> Store:
    """Follow one of the paths that are listed here. It may be empty, or begin with ".."."""
    for name in filter(None, path.split("/")):
        store = store.at(name)
    return store


def _stem(path: str) -> str:
    return _ARCHIVE_SUFFIX.sub("", _SUFFIX.sub("", path)).lower()


def _subfolders(store: Store, folder: str) -> list[str]:
    return sorted(set(store.names(folder)) - store.sizes(folder).keys())


def _checkpoint_names(store: Store, folder: str) -> list[str]:
    names = store.names(folder)
    found = set(filter(_looks_like_a_checkpoint, names))
    found.update(_checkpoints_without_suffix(store, folder, [name for name in names if name not in found]))
    return [join(folder, name) for name in names if name in found]


def _checkpoints_without_suffix(store: Store, folder: str, names: list[str]) -> Iterator[str]:
    """Yield names such as "g_00012000". Any file may be called so, so the first and last of each pattern are opened."""
    alike = defaultdict(list)
    for name in sorted(filter(_NUMBERED_WITHOUT_SUFFIX.fullmatch, names)):
        alike[pattern_of(name)].append(name)
    for group in list(alike.values())[:_MOST_PATTERNS_OPENED]:
        if any(_starts_as_a_checkpoint(store, join(folder, name)) for name in {group[0], group[-1]}):
            yield from group


def _starts_as_a_checkpoint(store: Store, path: str) -> bool:
    try:
        return store.is_file(path) and single_file.recognises(store.open(path))
    except TorchkeepError:
        return False


def _looks_like_a_checkpoint(name: str) -> bool:
    if name.startswith(".") or len(hugging_face.all_shards(name)) > 1:
        return False
    if _ARCHIVE_SUFFIX.search(name) and is_of_a_series(name):
        return True
    return bool(_SUFFIX.search(name) or _CHECKPOINT_FOLDER.fullmatch(name))
