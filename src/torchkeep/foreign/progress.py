"""How far another tool's run had got, from what its checkpoint holds or is called."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

from torchkeep.storage.store import Store
from torchkeep.tensors.lazy import LazyTensor

# `max_iter`, `max_steps` and their like are a run's length, not its position.
_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter", "iter_num", "num_updates", "steps")
_EPOCH_KEYS = {"epochs_completed": 0, "completed_epochs": 0, "next_epoch": 0, "start_epoch": 0, "epoch": 1}
_NESTED_IN = ("trainer_state", "train", "meta", "state", "extra_state")

_STEP = re.compile(r"(?:(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?|checkpoint-)(\d{1,15})", re.IGNORECASE)
_EPOCH = re.compile(r"(?:(?<![a-z])ep(?:och)?[-_=]?|_(?:last|best)_[-\d.]+_)(\d{1,9})", re.IGNORECASE)
_CHECKPOINT_FILE = re.compile(r".+\.(pt|pth|ckpt|pkl|th|bin|safetensors|pth\.tar)", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint[-_]|global_step|iter_|step[-_]?|epoch[-_]?)\d+")


class Count(NamedTuple):
    value: int
    origin: str


def step_of(tree: Any, name: str) -> Count | None:
    for prefix, place in _places(tree):
        for key in _STEP_KEYS:
            if (step := _number(place.get(key))) is not None:
                return Count(int(step), f'"{prefix}{key}"')
    found = _STEP.search(name)
    return Count(int(found[1]), "the name") if found else None


def epoch_of(tree: Any, name: str) -> Count | None:
    """How many epochs are completed."""
    for prefix, place in _places(tree):
        epoch = _number(place.get("epoch"))
        if epoch is not None and prefix == "trainer_state.":  # it counts fractions of epochs done
            return Count(int(epoch + 1e-9), '"trainer_state.epoch"')
        if epoch is not None and "loops" in place and (done := _lightning_epochs(place["loops"])) is not None:
            return Count(done, "Lightning's progress")
        for key, extra in _EPOCH_KEYS.items():
            if (epoch := _number(place.get(key))) is not None:
                return Count(int(epoch) + extra, f'"{prefix}{key}"' + _as_last_finished(int(epoch), extra))
    found = _EPOCH.search(name)
    return Count(int(found[1]) + 1, "the name" + _as_last_finished(int(found[1]), 1)) if found else None


def others_checkpoints(store: Store) -> list[str]:
    """What in a directory looks like another tool's checkpoints, going by names; the furthest last."""
    names = [name for name in store.names() if _CHECKPOINT_FILE.fullmatch(name) or _CHECKPOINT_FOLDER.fullmatch(name)]
    return sorted(names, key=lambda name: (_position(name), "last" in name, name))


def latest_of_series(store: Store) -> str | None:
    """If a directory is a series of checkpoints and not the parts of one, the name of the furthest."""
    names = others_checkpoints(store)
    return names[-1] if names and _position(names[-1]) >= 0 else None


def _position(name: str) -> int:
    found = _STEP.search(name) or _EPOCH.search(name) or re.fullmatch(r"checkpoint_(\d{1,15})", name)
    return int(found[1]) if found else -1


def _as_last_finished(epoch: int, extra: int) -> str:
    return f", taking {epoch} as the last one finished, counted from 0" if extra else ""


def _places(tree: Any) -> list[tuple[str, Mapping[Any, Any]]]:
    if not isinstance(tree, Mapping):
        return []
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
