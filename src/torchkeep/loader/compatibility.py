"""Check a saved state, and adapt it to a loader that differs from the one that it was saved from."""

from collections.abc import Mapping
from typing import Any

from torchkeep.errors import MismatchError, UnsupportedError, warn_inexact
from torchkeep.loader.changed_attributes import only_counters
from torchkeep.loader.datasets_private import has_shuffle_buffer, is_hub_stream
from torchkeep.loader.loader_iterator import DatasetKind
from torchkeep.loader.pipeline import Pipeline
from torchkeep.loader.sampling import RestOfEpoch, cut_recording, order_begins_with, plain_recording

FIRST_VERSION = 1
NEWEST_VERSION = 2
"""Readers ignore keys that they do not know, so a state has this version only if an older reader would go wrong."""

BEFORE_IGNITES_EPOCH_END = "before_epoch_completed"
"""A state has this key if it was saved at an epoch's last batch under Ignite."""

# The keys of `Pipeline.shape`, and what a warning calls them.
_SHAPE_WORDS = {
    "kind": "the kind of dataset",
    "samples": "the dataset's length",
    "batch_size": "the batch size",
    "batches": "the number of batches",
    "workers": "the number of workers",
    "persistent": "`persistent_workers`",
    "ranks": "the number of ranks that share the data",
    "seed": "the checksum of the stream's seeds",
}


def check_state(state: Any) -> None:
    """Raise unless `state` is a resumable loader's, in a version that this release reads."""
    if not isinstance(state, Mapping) or not {"version", "epoch", "position"} <= state.keys():
        raise MismatchError(
            "The saved entry is not the state of a `resumable` loader. Name it in `without=` to start the data afresh."
        )
    if state["version"] not in (FIRST_VERSION, NEWEST_VERSION):
        raise UnsupportedError(
            f"The loader's state has version {state['version']}, and this release reads up to {NEWEST_VERSION}. "
            "Upgrade torchkeep."
        )


def version_of(state: Mapping[str, Any], pipeline: Pipeline) -> int:
    """Return the oldest version whose readers understand this state."""
    feed = (state["pass"] or {}).get("feed") or {}
    has_stream_state = pipeline.seeks_in_hub_stream() and (feed or state["persistent"])
    has_other_kind = feed.get("kind", pipeline.kind.value) != pipeline.kind.value
    if state.get("skip") or feed.get("rest") or has_stream_state or has_other_kind:
        return NEWEST_VERSION
    return FIRST_VERSION


def warn_of_unsaved(state: Mapping[str, Any], pipeline: Pipeline) -> None:
    loader = pipeline.data_loader
    if state.get(BEFORE_IGNITES_EPOCH_END):
        warn_inexact(
            "The checkpoint was saved at an epoch's last batch, before Ignite's handlers of EPOCH_COMPLETED had run. "
            "Ignite goes on in the next epoch without them, so the resume is not exact. For an exact run, leave "
            "maybe_save out at an epoch's last batch, and save in the last of those handlers."
        )
    if loader is not None and loader.num_workers and not loader.in_order:
        warn_inexact(
            "The data loader has `in_order=False`, so the resume is not exact and may repeat or miss a few "
            "batches. Leave `in_order` on for an exact run."
        )
    if state["epoch"] > 0 and any(inner.persistent_workers for inner in pipeline.replayed_stateful_loaders()):
        warn_inexact(
            f"The persistent workers of the StatefulDataLoader in {pipeline.name()} start anew, so the resume is not "
            "exact: they and training get other random numbers. Put a plain DataLoader in its place for an exact run."
        )
    for path, name in state.get("caches", ()):
        if state["epoch"] > 0 and name not in state["attributes"].get(path, {}):
            warn_inexact(
                f"{pipeline.full_name()} keeps the first epoch's batches in `{name}`, and they cannot be saved. It "
                "reads new ones now, so the resume is not exact. Train without that wrapper for an exact run."
            )
    is_in_first_pass = state["epoch"] == 0 and state["pass"] is not None
    if is_in_first_pass and pipeline.kind is DatasetKind.INDEXED and not pipeline.has_wrapper:
        return  # The sampler is replayed from its very start, and the replay checks the order itself.
    for name in state.get("unsaved", ()):
        warn_inexact(
            f"{name} is an iterator that lasts from one epoch to the next and cannot be saved, so the resume is not "
            "exact and may repeat or miss samples. Give a sampler or dataset a `state_dict`. In place of a wrapper, "
            "take the batches from `resumable(loader).forever()`."
        )


def adapt_state(saved: Mapping[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    """Return the state from which this loader goes on, and warn if the loader is not the one that was saved."""
    old, new = saved["shape"], pipeline.shape()
    state = {**saved, "shape": new}
    if _has_streams_own_state(saved, pipeline):
        state["persistent"] = _without_stream_state(saved["persistent"])
        if saved["pass"] is not None and "feed" in saved["pass"]:
            state["pass"] = {**saved["pass"], "feed": {**saved["pass"]["feed"], "kind": old["kind"]}}
            if has_shuffle_buffer(pipeline.dataset()):
                state |= {"pass": {"replay": plain_recording({}, saved["position"])}, "own": {}}
        old = {**old, "kind": new["kind"]}
    changed = _differences(old, new, state["pass"])
    if not changed:
        return state

    if {"kind", "workers", "persistent", "ranks"}.intersection(changed):
        state["persistent"] = None
    if {"samples", "ranks"}.intersection(changed) and "attributes" in state:
        state["attributes"] = only_counters(state["attributes"])
    if "ranks" in changed and new["kind"] != DatasetKind.INDEXED.value:
        state["own"] = {}
    outcome = ""
    if state["pass"] is not None:
        outcome = _adapt_pass(state, old, changed, pipeline)
    facts = "; ".join(f"{_SHAPE_WORDS[name]} was {old[name]} and is {new[name]}" for name in changed)
    warn_inexact(
        f"The data loader over {pipeline.name()} has changed since it was saved ({facts}), so the resume is not exact. "
        f"It goes on in epoch {state['epoch']} after {state['position']} batches. {outcome}{_advice_for(changed)}"
    )
    return state


def _advice_for(changed: list[str]) -> str:
    if "ranks" in changed:
        return "Resume with the same loader and number of ranks for an exact run."
    if "seed" in changed:
        return "A stream's `shuffle` has a new seed at each start unless it is given one, so give it a `seed`."
    return "Resume with the same loader for an exact run."


def _has_streams_own_state(saved: Mapping[str, Any], pipeline: Pipeline) -> bool:
    """Return whether the first release saved this from a Hugging Face stream, whose `state_dict` it trusted."""
    was_trusted = saved["shape"]["kind"] == DatasetKind.STREAM_WITH_STATE.value and "attributes" not in saved
    return was_trusted and pipeline.data_loader is not None and is_hub_stream(pipeline.dataset())


def _without_stream_state(persistent: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return the state of persistent workers without each one's place in an epoch that is over."""
    if persistent is None:
        return None
    workers = []
    for worker in persistent["workers"]:
        if worker is not None:
            sources = {path: value for path, value in worker["sources"].items() if path != "dataset"}
            worker = {**worker, "sources": sources}
        workers.append(worker)
    return {**persistent, "workers": workers}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any], saved_pass: Mapping[str, Any] | None) -> list[str]:
    """Return the settings that differ. One that either side does not know, such as a late length, is not among them."""
    known = [name for name in _SHAPE_WORDS if old.get(name) is not None and new[name] is not None]
    if saved_pass is None or "replay" in saved_pass:
        known.remove("kind")  # Every kind can be replayed.
    elif (old["batch_size"] is None) != (new["batch_size"] is None) and old["kind"] == new["kind"]:
        known.append("batch_size")
    return [name for name in known if old[name] != new[name]]


def _adapt_pass(state: dict[str, Any], old: Mapping[str, Any], changed: list[str], pipeline: Pipeline) -> str:
    """Change the state of a pass under way to suit the loader, and return a sentence on what that does to the data."""
    new = state["shape"]
    if _divide_again(state, changed, pipeline):
        return "The rest of the epoch is the samples that had not been seen. "
    if _has_other_stream_order(old, new, changed):
        seen = f"{state['position']} batches of each rank"
        if old["batch_size"]:
            seen = f"{state['position'] * old['batch_size'] * (old.get('ranks') or 1)} samples"
        state.update({"pass": None, "position": 0, "own": {}})
        return f"The stream has another order now, so the epoch starts anew and about {seen} are repeated. "

    position = state["position"] = _adapt_position(state["position"], old, new)
    saved_pass = state["pass"]
    if saved_pass.get("feed") is None:
        state["pass"] = {"replay": cut_recording(saved_pass["replay"], position)}
    elif "kind" in changed:
        state.update({"pass": {"replay": plain_recording({}, position)}, "own": {}})
    else:
        iterator = dict(saved_pass["feed"])
        if "workers" in changed:
            iterator |= {"workers": [], "seed": None, "ahead": [None] * len(iterator["ahead"])}
        if iterator["tape"] is not None and {"samples", "batch_size", "batches"}.intersection(changed):
            recording = cut_recording(iterator["tape"], position)
            iterator |= {"tape": recording, "consumed": position, "ahead": [], "ended": False, "rest": None}
        state["pass"] = {"feed": iterator}
    has_other_share = {"samples", "ranks"}.intersection(changed)
    if has_other_share or ("batches" in changed and "batch_size" not in changed):
        return "The rest of the epoch may repeat or miss samples. "
    return ""


def _divide_again(state: dict[str, Any], changed: list[str], pipeline: Pipeline) -> bool:
    """Make the pass go on with this rank's share of the unseen samples, if that is called for and can be done."""
    feed, shape = state["pass"].get("feed"), state["shape"]
    division = pipeline.division()
    if feed is None or feed.get("progress") is None or division is None or {"kind", "samples"}.intersection(changed):
        return False
    progress = feed["progress"]
    if (progress["ranks"], progress["batch_size"]) == (division.ranks, division.batch_size):
        return False
    if not order_begins_with(progress["order"], shape["samples"], progress.get("first_step")):
        return False  # Another version of the sampler's library may shuffle in another way.
    rest = {"order": progress["order"], "seen": progress["seen"]}
    batches_left = len(RestOfEpoch(rest["order"], rest["seen"], shape["samples"], division))
    assert pipeline.data_loader is not None
    state["position"] = max(len(pipeline.data_loader) - batches_left, 0)
    feed = {**feed, "rest": rest, "tape": plain_recording({}, 0), "consumed": 0, "ahead": [], "ended": not batches_left}
    progress = {**progress, "ranks": division.ranks, "batch_size": division.batch_size}
    state["pass"] = {"feed": feed | {"progress": progress, "workers": [], "seed": None}}
    return True


def _has_other_stream_order(old: Mapping[str, Any], new: Mapping[str, Any], changed: list[str]) -> bool:
    """Return whether the first batches of a stream are now made of other samples, so that none may be left out."""
    if DatasetKind.INDEXED.value in (old["kind"], new["kind"]):
        return False
    # Workers take turns by the batch, so reading several of them again depends on the batch size.
    takes_turns = new["kind"] == DatasetKind.STREAM.value and new["workers"] > 1
    return bool({"ranks", "workers", "seed"}.intersection(changed)) or ("batch_size" in changed and takes_turns)


def _adapt_position(position: int, old: Mapping[str, Any], new: Mapping[str, Any]) -> int:
    """Return the position in the new loader's batches, rounded down: better to see a few samples twice than never."""
    if not old["batch_size"] or not new["batch_size"]:
        return position
    if _has_other_share(old, new):
        return position * new["batches"] // old["batches"]
    return position * old["batch_size"] // new["batch_size"]


def _has_other_share(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return whether an epoch covers another share of the same dataset, as it does on another number of ranks."""
    if old["samples"] != new["samples"] or not old["batches"] or not new["batches"]:
        return False
    old_share = old["batches"] * old["batch_size"]
    new_share = new["batches"] * new["batch_size"]
    return abs(old_share - new_share) >= max(old["batch_size"], new["batch_size"])
