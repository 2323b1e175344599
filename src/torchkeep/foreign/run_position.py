"""Works out how far another tool's run had got, from what its checkpoints hold or are called."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from torchkeep.foreign import formats
from torchkeep.storage.store import Store
from torchkeep.tensors.lazy import LazyTensor

STEP_KEYS = (
    "global_step",
    "global_steps",
    "step",
    "iteration",
    "iter",
    "iter_num",
    "num_updates",
    "steps",
    "n_iter",
    "train_step",
    "current_step",
)
"""The keys that hold a run's step. `max_iter`, `max_steps` and their like are its length, not its position."""
_COMPLETED_EPOCHS_KEYS = ("epochs_completed", "completed_epochs", "next_epoch", "start_epoch")
_LAST_EPOCH_KEYS = ("epoch", "current_epoch", "cur_epoch", "last_epoch")
EPOCH_KEYS = (*_COMPLETED_EPOCHS_KEYS, *_LAST_EPOCH_KEYS)
_NESTING_KEYS = ("trainer_state", "train", "meta", "state", "extra_state")
"""The keys under which tools keep a dict with their counters."""
_COUNT_LIMIT = 1 << 62
_UNKNOWN = -1

_STEP_IN_NAME = re.compile(
    r"(?:(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?|checkpoint-)(?P<number>\d{1,15})(?P<thousands>k(?![a-z]))?",
    re.IGNORECASE,
)
# With fewer than four digits, the number may be an epoch's, or tell one of several models.
_NUMBERED_FILE = re.compile(
    r"(?:model|checkpoint|ckpt|snapshot)[-_](?P<number>\d{4,15}|\d+(?=k))(?P<thousands>k)?\.[a-z.]+", re.IGNORECASE
)
_EPOCH_IN_NAME = re.compile(r"(?:(?<![a-z])ep(?:och)?[-_=]?|_(?:last|best)_[-\d.]+_)(?P<number>\d{1,9})", re.IGNORECASE)
_NUMBERED_FOLDER = re.compile(r"checkpoint_(?P<number>\d{1,15})")
_CALLED_LAST = re.compile(r"(?<![a-z])(last|latest)(?![a-z])", re.IGNORECASE)
COMPANION = re.compile(r"(?<![a-z])(ema|swa|optim(izer)?|sched(uler)?)(?![a-z])", re.IGNORECASE)
"""Finds the word that marks a file as saved beside a checkpoint, such as its optimizer or its averaged weights."""
_CHECKPOINT_FILE = re.compile(r".+\.(pt|pth|ckpt|pkl|th|bin|safetensors|pth\.tar)", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint[-_]|global_step|iter_|step[-_]?|epoch[-_]?)\d+")
_SERIES_FOLDERS = ("ckpt", "checkpoints")


class Count(NamedTuple):
    """A number of steps or of epochs."""

    value: int
    origin: str
    """Where it was found, in words for a message."""


def step_of(tree: Any, name: str) -> Count | None:
    """Find a checkpoint's step in its contents or, failing that, in its name."""
    for prefix, counters in _dicts_with_counters(tree).items():
        for key in STEP_KEYS:
            step = _as_counter(counters.get(key))
            if step is not None:
                return Count(int(step), f'"{prefix}{key}"')
    step = _step_in_name(name)
    if step is None:
        return None
    return Count(step, "the name")


def epoch_of(tree: Any, name: str) -> Count | None:
    """Find how many epochs a checkpoint had completed, in its contents or, failing that, in its name."""
    for prefix, counters in _dicts_with_counters(tree).items():
        completed = _completed_epochs(counters, prefix)
        if completed is not None:
            return completed
    match = _EPOCH_IN_NAME.search(name)
    if not match:
        return None
    return _completed_after(int(match["number"]), "the name")


def find_series(store: Store) -> Store | None:
    """Return the folder that holds another tool's checkpoints: this one, or its `ckpt` or `checkpoints` subfolder."""
    if others_checkpoints(store):
        return store
    for name in store.names():
        if name in _SERIES_FOLDERS and not store.is_file(name) and others_checkpoints(store.at(name)):
            return store.at(name)
    return None


def others_checkpoints(store: Store) -> list[str]:
    """List the names in a folder that look like another tool's checkpoints. The one to continue from comes last."""
    names = [name for name in store.names() if _CHECKPOINT_FILE.fullmatch(name) or _CHECKPOINT_FOLDER.fullmatch(name)]

    def suitability(name: str) -> tuple[Any, ...]:
        is_whole_checkpoint = not COMPANION.search(name)
        is_regular_save = "best" not in name
        return is_whole_checkpoint, is_regular_save, _position_in_name(name), name

    return sorted(names, key=suitability)


def latest_of_series(store: Store) -> str | None:
    """Return the name of a folder's furthest checkpoint, or `None` if it holds no series, as with the parts of one."""
    numbered = []
    called_last = []
    for name in others_checkpoints(store):
        if _position_in_name(name) != (_UNKNOWN, _UNKNOWN):
            numbered.append(name)
        elif _CALLED_LAST.search(name) and not COMPANION.search(name):
            called_last.append(name)
    candidates = numbered[-1:] + called_last
    if not candidates:
        return None
    if len(candidates) == 1:
        return candidates[0]
    # `last.ckpt` has no number in its name. It may be ahead of the numbered ones or stale, so the contents decide.
    return max(candidates, key=lambda name: _position_in_contents(store, name))


def _position_in_name(name: str) -> tuple[int, int]:
    """Return the epoch and the step that a name gives, as a sort key."""
    epoch = _UNKNOWN
    match = _EPOCH_IN_NAME.search(name) or _NUMBERED_FOLDER.fullmatch(name)
    if match:
        epoch = int(match["number"])
    step = _step_in_name(name)
    if step is None:
        step = _UNKNOWN
    return epoch, step


def _position_in_contents(store: Store, name: str) -> tuple[int, int]:
    """Read a checkpoint, and return its step and its epoch as a sort key."""
    tree = formats.parse(store.at(name)).tree
    unknown = Count(_UNKNOWN, origin="")
    step = step_of(tree, name) or unknown
    epoch = epoch_of(tree, name) or unknown
    return step.value, epoch.value


def _step_in_name(name: str) -> int | None:
    match = _STEP_IN_NAME.search(name) or _NUMBERED_FILE.fullmatch(name)
    if not match:
        return None
    if match["thousands"]:
        return int(match["number"]) * 1000
    return int(match["number"])


def _dicts_with_counters(tree: Any) -> dict[str, Mapping[Any, Any]]:
    """Return the dicts in which a step or an epoch may be kept, by the prefix that their keys get in a message."""
    if not isinstance(tree, Mapping):
        return {}
    is_weights = any("." in str(key) and isinstance(value, LazyTensor) for key, value in tree.items())
    if is_weights:  # A tensor called "step" among weights is a buffer, not the run's step.
        tree = {key: value for key, value in tree.items() if not isinstance(value, LazyTensor)}
    dicts = {"": tree}
    for key in _NESTING_KEYS:
        if isinstance(tree.get(key), Mapping):
            dicts[f"{key}."] = tree[key]
    return dicts


def _completed_epochs(counters: Mapping[Any, Any], prefix: str) -> Count | None:
    epoch = _as_counter(counters.get("epoch"))
    if epoch is not None and prefix in ("trainer_state.", "meta."):
        # Trainer and OpenMMLab count the epochs that are done. Trainer's is a float, which may fall just short.
        return Count(int(epoch + 1e-9), f'"{prefix}epoch"')
    if epoch is not None and "loops" in counters:
        completed = _lightning_completed_epochs(counters["loops"])
        if completed is not None:
            return Count(completed, "Lightning's progress")
    for key in EPOCH_KEYS:
        epoch = _as_counter(counters.get(key))
        if epoch is None:
            continue
        if key in _LAST_EPOCH_KEYS:
            return _completed_after(int(epoch), f'"{prefix}{key}"')
        return Count(int(epoch), f'"{prefix}{key}"')
    return None


def _completed_after(last_epoch: int, origin: str) -> Count:
    return Count(last_epoch + 1, f"{origin}, taking {last_epoch} as the last one finished, counted from 0")


def _lightning_completed_epochs(loops: Any) -> int | None:
    try:
        fit_loop = loops["fit_loop"]
        epochs = fit_loop["epoch_progress"]["current"]
        # Lightning saves after an epoch's last batch, but before it counts that epoch as done.
        if fit_loop["epoch_loop.batch_progress"]["is_last_batch"]:
            return int(epochs["started"])
        return int(min(epochs["processed"], epochs["started"]))
    except (LookupError, TypeError, ValueError):
        return None


def _as_counter(value: Any) -> float | None:
    """Return a number, or the one in a tensor of one element, if it can count steps or epochs."""
    if isinstance(value, LazyTensor) and value.shape in ((), (1,)):
        value = value.load().item()
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and 0 <= value < _COUNT_LIMIT:
        return value
    return None
