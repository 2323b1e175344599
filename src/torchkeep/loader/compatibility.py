"""Check a saved state, and adapt it to a loader that differs from the one that it was saved from."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from torchkeep.errors import MismatchError, UnsupportedError, warn_inexact
from torchkeep.loader.loader_iterator import DatasetKind
from torchkeep.loader.sampler_recording import cut_recording, plain_recording

STATE_VERSION = 1
"""Readers ignore keys that they do not know, so this changes only when an older reader would go wrong."""

# The keys of `Pipeline.shape`, and what a warning calls them.
_SHAPE_WORDS = {
    "kind": "the kind of dataset",
    "samples": "the dataset's length",
    "batch_size": "the batch size",
    "batches": "the number of batches",
    "workers": "the number of workers",
    "persistent": "`persistent_workers`",
}


def check_state(state: Any) -> None:
    """Raise unless `state` is a resumable loader's, in a version that this release reads."""
    if not isinstance(state, Mapping) or not {"version", "epoch", "position"} <= state.keys():
        raise MismatchError(
            "The saved entry is not the state of a `resumable` loader. Name it in `without=` to start the data afresh."
        )
    if state["version"] != STATE_VERSION:
        raise UnsupportedError(
            f"The loader's state has version {state['version']}, and this release reads {STATE_VERSION}. "
            "Upgrade torchkeep."
        )


def warn_if_out_of_order(loader: DataLoader[Any] | None) -> None:
    if loader is not None and loader.num_workers and not loader.in_order:
        warn_inexact(
            "The data loader has `in_order=False`, so the resume is not exact and may repeat or miss a few "
            "batches. Leave `in_order` on for an exact run."
        )


def adapt_state(saved: Mapping[str, Any], shape: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state from which a loader of this shape goes on, and warn if the shape is not the saved one."""
    state = dict(saved)
    old_shape = saved["shape"]
    changed = [name for name in _SHAPE_WORDS if old_shape[name] != shape[name]]
    if not changed:
        return state
    state["shape"] = dict(shape)
    if {"kind", "workers", "persistent"}.intersection(changed):
        state["persistent"] = None
    if saved["pass"] is not None:
        state["position"] = _adapt_position(saved["position"], old_shape, shape)
        state.update(_adapt_pass(saved["pass"], state["position"], shape["kind"], changed))
    facts = "; ".join(f"{_SHAPE_WORDS[name]} was {old_shape[name]} and is {shape[name]}" for name in changed)
    warn_inexact(
        f"The data loader has changed since it was saved ({facts}), so the resume is not exact. It goes on in epoch "
        f"{state['epoch']} after {state['position']} batches. Resume with the same loader for an exact run."
    )
    return state


def _adapt_position(position: int, old: Mapping[str, Any], new: Mapping[str, Any]) -> int:
    """Return the position in the new loader's batches, rounded down: better to see a few samples twice than never."""
    if _has_other_share(old, new):
        return position * new["batches"] // old["batches"]
    if old["batch_size"] and new["batch_size"]:
        return position * old["batch_size"] // new["batch_size"]
    return position


def _has_other_share(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return whether an epoch covers another share of the same dataset, as it does on another number of ranks."""
    if old["samples"] != new["samples"] or not old["batches"] or not new["batches"]:
        return False
    old_share = old["batches"] * old["batch_size"]
    new_share = new["batches"] * new["batch_size"]
    return abs(old_share - new_share) >= max(old["batch_size"], new["batch_size"])


def _adapt_pass(saved_pass: Mapping[str, Any], position: int, kind: str, changed: list[str]) -> dict[str, Any]:
    """Return the entries of the state that change for the saved pass to go on at `position`."""
    if saved_pass.get("feed") is None:
        return {"pass": {"replay": cut_recording(saved_pass["replay"], position)}}
    if "kind" in changed or (kind != DatasetKind.INDEXED.value and "workers" in changed):
        # Each worker had a place in its own share of the stream, and the shares are gone.
        return {"pass": {"replay": plain_recording({}, position)}, "own": {}}
    iterator = dict(saved_pass["feed"])
    if "workers" in changed:
        iterator |= {"workers": [], "seed": None, "ahead": [None] * len(iterator["ahead"])}
    if iterator["tape"] is not None and {"samples", "batch_size", "batches"}.intersection(changed):
        recording = cut_recording(iterator["tape"], position)
        iterator |= {"tape": recording, "consumed": position, "ahead": [], "ended": False}
    return {"pass": {"feed": iterator}}
