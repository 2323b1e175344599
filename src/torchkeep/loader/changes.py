"""Fit a saved place to a loader that is not the one it was saved from."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchkeep.errors import warn
from torchkeep.loader.feed import must_reread
from torchkeep.loader.prefetchers import length
from torchkeep.loader.tape import plain_replay

_WORDS = {
    "kind": "the kind of dataset",
    "samples": "the dataset's length",
    "batch_size": "the batch size",
    "batches": "the number of batches",
    "workers": "the number of workers",
    "persistent": "`persistent_workers`",
}


def shape_of(source: Any, loader: DataLoader[Any] | None) -> dict[str, Any]:
    if loader is None:
        return dict.fromkeys(_WORDS) | {"kind": "unknown", "batches": length(source)}
    streams = isinstance(loader.dataset, IterableDataset)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return {
        "kind": "iterable" if must_reread(loader) else "iterable with state" if streams else "indexed",
        "samples": length(loader.dataset),
        "batch_size": size if type(size) is int else None,
        # Not asked of a custom batch sampler, which may have to draw its batches to count them.
        "batches": length(loader) if loader.batch_size and not streams else None,
        "workers": loader.num_workers,
        "persistent": bool(loader.persistent_workers),
    }


def fit(saved: Mapping[str, Any], shape: Mapping[str, Any]) -> dict[str, Any]:
    """The state to go on from, with a warning if it cannot be exact."""
    state, was = dict(saved), saved["shape"]
    changed = [name for name in _WORDS if was[name] != shape[name]]
    if not changed:
        return state
    state["shape"] = dict(shape)
    if {"kind", "workers", "persistent"} & set(changed):
        state["persistent"] = None
    if saved["pass"] is not None:
        _fit_pass(state, was, changed)
    facts = "; ".join(f"{_WORDS[name]} was {was[name]} and is {shape[name]}" for name in changed)
    warn(
        f"The data loader has changed since it was saved ({facts}), so the resume is not exact. It goes on in epoch "
        f"{state['epoch']} after {state['position']} batches. Resume with the same loader for an exact run."
    )
    return state


def _fit_pass(state: dict[str, Any], was: Mapping[str, Any], changed: list[str]) -> None:
    shape = state["shape"]
    if _is_shared_anew(was, shape):
        state["position"] = state["position"] * shape["batches"] // was["batches"]
    elif was["batch_size"] and shape["batch_size"]:
        # Rounded down: better to see a few samples twice than never.
        state["position"] = state["position"] * was["batch_size"] // shape["batch_size"]
    position, feed = state["position"], state["pass"].get("feed")
    if feed is None:
        state["pass"] = {"replay": _cut(state["pass"]["replay"], position)}
        return
    if "kind" in changed or (shape["kind"] != "indexed" and "workers" in changed):
        # Each worker had a place in its own share of the stream, and the shares are gone.
        state["pass"], state["own"] = {"replay": plain_replay({}, position)}, {}
        return
    feed = dict(feed)
    if "workers" in changed:
        feed |= {"workers": [], "seed": None, "ahead": [None] * len(feed["ahead"])}
    if feed["tape"] is not None and {"samples", "batch_size", "batches"} & set(changed):
        feed |= {"tape": _cut(feed["tape"], position), "consumed": position, "ahead": [], "ended": False}
    state["pass"] = {"feed": feed}


def _is_shared_anew(was: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether an epoch has another share of the same dataset, as it does on another number of ranks."""
    if was["samples"] != now["samples"] or not (was["batches"] and now["batches"]):
        return False
    shares = [shape["batches"] * shape["batch_size"] for shape in (was, now)]
    return abs(shares[0] - shares[1]) >= max(was["batch_size"], now["batch_size"])


def _cut(tape: Mapping[str, Any], count: int) -> dict[str, Any]:
    return {**tape, "count": count, "ended": False, "check": None}
