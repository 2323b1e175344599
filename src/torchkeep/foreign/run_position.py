"""How far another tool's run had got, from what its checkpoint holds or is called."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from torchkeep.foreign import formats
from torchkeep.storage.store import Store
from torchkeep.tensors.lazy import LazyTensor

# `max_iter`, `max_steps` and their like are a run's length, not its position.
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
EPOCH_KEYS = {
    **dict.fromkeys(("epochs_completed", "completed_epochs", "next_epoch", "start_epoch"), 0),
    **dict.fromkeys(("epoch", "current_epoch", "cur_epoch", "last_epoch"), 1),
}
_NESTED_IN = ("trainer_state", "train", "meta", "state", "extra_state")
_SERIES_FOLDERS = ("ckpt", "checkpoints")

_STEP = re.compile(r"(?:(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?|checkpoint-)(\d{1,15})(k(?![a-z]))?", re.IGNORECASE)
# With fewer digits, the number may be an epoch's, or tell one of several models.
_NUMBERED = re.compile(r"(?:model|checkpoint|ckpt|snapshot)[-_](\d{4,15}|\d+(?=k))(k)?\.[a-z.]+", re.IGNORECASE)
_ROLLING = re.compile(r"(?<![a-z])(last|latest)(?![a-z])", re.IGNORECASE)
COMPANION = re.compile(r"(?<![a-z])(ema|swa|optim(izer)?|sched(uler)?)(?![a-z])", re.IGNORECASE)
_EPOCH = re.compile(r"(?:(?<![a-z])ep(?:och)?[-_=]?|_(?:last|best)_[-\d.]+_)(\d{1,9})", re.IGNORECASE)
_CHECKPOINT_FILE = re.compile(r".+\.(pt|pth|ckpt|pkl|th|bin|safetensors|pth\.tar)", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint[-_]|global_step|iter_|step[-_]?|epoch[-_]?)\d+")


class Count(NamedTuple):
    value: int
    origin: str


def step_of(tree: Any, name: str) -> Count | None:
    for prefix, place in _places(tree):
        for key in STEP_KEYS:
            if (step := _number(place.get(key))) is not None:
                return Count(int(step), f'"{prefix}{key}"')
    named = _step_in(name)
    return None if named is None else Count(named, "the name")


def epoch_of(tree: Any, name: str) -> Count | None:
    """How many epochs are completed."""
    for prefix, place in _places(tree):
        epoch = _number(place.get("epoch"))
        if epoch is not None and prefix in ("trainer_state.", "meta."):  # Trainer and OpenMMLab count what is done
            return Count(int(epoch + 1e-9), f'"{prefix}epoch"')
        if epoch is not None and "loops" in place and (done := _lightning_epochs(place["loops"])) is not None:
            return Count(done, "Lightning's progress")
        for key, extra in EPOCH_KEYS.items():
            if (epoch := _number(place.get(key))) is not None:
                return Count(int(epoch) + extra, f'"{prefix}{key}"' + _as_last_finished(int(epoch), extra))
    found = _EPOCH.search(name)
    return Count(int(found[1]) + 1, "the name" + _as_last_finished(int(found[1]), 1)) if found else None


def find_series(store: Store) -> Store | None:
    """Return the folder that holds another tool's checkpoints: this one, or its `ckpt` or `checkpoints` subfolder."""
    if others_checkpoints(store):
        return store
    for name in store.names():
        if name in _SERIES_FOLDERS and not store.is_file(name) and others_checkpoints(store.at(name)):
            return store.at(name)
    return None


def others_checkpoints(store: Store) -> list[str]:
    """What in a directory looks like another tool's checkpoints, going by names; the one to continue from last."""
    names = [name for name in store.names() if _CHECKPOINT_FILE.fullmatch(name) or _CHECKPOINT_FOLDER.fullmatch(name)]
    return sorted(names, key=lambda name: (not COMPANION.search(name), "best" not in name, _position(name), name))


def latest_of_series(store: Store) -> str | None:
    """If a directory is a series of checkpoints and not the parts of one, the name of the furthest."""
    names = others_checkpoints(store)
    numbered = [name for name in names if max(_position(name)) >= 0]
    # `last.ckpt` has no number in its name, and may be ahead of the numbered ones or stale.
    rolling = [name for name in names if name not in numbered and _ROLLING.search(name) and not COMPANION.search(name)]
    contenders = [*numbered[-1:], *rolling]
    if len(contenders) < 2:
        return next(iter(contenders), None)

    def reached(name: str) -> tuple[int, ...]:
        tree = formats.parse(store.at(name)).tree
        return tuple(count.value if count else -1 for count in (step_of(tree, name), epoch_of(tree, name)))

    return max(contenders, key=reached)


def _position(name: str) -> tuple[int, int]:
    epoch = _EPOCH.search(name) or re.fullmatch(r"checkpoint_(\d{1,15})", name)
    step = _step_in(name)
    return int(epoch[1]) if epoch else -1, -1 if step is None else step


def _step_in(name: str) -> int | None:
    found = _STEP.search(name) or _NUMBERED.fullmatch(name)
    return int(found[1]) * (1000 if found[2] else 1) if found else None


def _as_last_finished(epoch: int, extra: int) -> str:
    return f", taking {epoch} as the last one finished, counted from 0" if extra else ""


def _places(tree: Any) -> list[tuple[str, Mapping[Any, Any]]]:
    if not isinstance(tree, Mapping):
        return []
    is_weights = any("." in str(key) and isinstance(value, LazyTensor) for key, value in tree.items())
    if is_weights:  # a tensor called "step" among them is a buffer
        tree = {key: value for key, value in tree.items() if not isinstance(value, LazyTensor)}
    return [("", tree), *((f"{key}.", tree[key]) for key in _NESTED_IN if isinstance(tree.get(key), Mapping))]


def _lightning_epochs(loops: Any) -> int | None:
    """Lightning saves after an epoch's last batch, but before it counts that epoch as done."""
    try:
        fit = loops["fit_loop"]
        epochs, batches = fit["epoch_progress"]["current"], fit["epoch_loop.batch_progress"]
        return int(epochs["started"] if batches["is_last_batch"] else min(epochs["processed"], epochs["started"]))
    except (LookupError, TypeError, ValueError):
        return None


def _number(value: Any) -> float | None:
    if isinstance(value, LazyTensor) and value.shape in ((), (1,)):
        value = value.load().item()
    fits = isinstance(value, Real) and not isinstance(value, bool) and not value < 0 and value < 1 << 62
    return value if fits else None
