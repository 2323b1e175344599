"""Works out how far another tool's run had got, from what a checkpoint holds or is called.

A counter in a file is read by a convention: a step counts what is done, and a plain "epoch" is the last one finished,
from 0. Scripts differ on both. So where a scheduler's or an optimizer's own count shows otherwise, that is believed.
"""

from collections.abc import Iterable, Mapping
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

from torchkeep.foreign import nesting, series_names
from torchkeep.foreign.deepspeed_folders import ENGINE_PROGRESS
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tree import children, dotted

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
_COUNTER_KEYS = ("meta", "progress", "counters", "timestamp", "Timestamp")
"""The keys under which tools keep a dict with their counters, at the top or in a group."""
_SCHEDULER_KEYS = frozenset({"base_lrs", "_last_lr", "_step_count", "num_bad_epochs", "_schedulers"})
"""A dict that has one of these beside "last_epoch" is a scheduler's state, and not the script's own counters."""
_STATES_READ = 16
_SHARE_SKIPPED = 0.01
"""How many of the steps a scaler may have made the optimizer skip."""
_COUNT_LIMIT = 1 << 62


class Count(NamedTuple):
    """A number of steps or of epochs."""

    value: int
    origin: str
    """Where it was found, in words for a message."""
    as_written: "Count | None" = None
    """The count that the file gives, if evidence has corrected that."""


class Position(NamedTuple):
    """What a checkpoint had completed."""

    step: Count | None
    epoch: Count | None
    updates: int | None = None
    """How many steps its optimizer has counted."""
    written: tuple[int | None, int | None] = (None, None)
    """The step and the epoch as its contents have them. The files of one save agree on these."""


class _Epoch(NamedTuple):
    number: int
    origin: str
    counts_completed: bool
    """Whether the number is known to be that of the completed epochs."""


class _Evidence(NamedTuple):
    """The counts that torch keeps by itself, whatever the script's convention."""

    schedulers: list[int]
    updates: int | None


def value_of(count: Count | None) -> int | None:
    if count is None:
        return None
    return count.value


def position_in(tree: Any, name: str, beside: Iterable[Any] = (), batches_per_epoch: int | None = None) -> Position:
    """Find a checkpoint's position in its contents or, failing that, in its name.

    Args:
        beside: The trees of other files of the same save, which may hold its scheduler or its optimizer.
        batches_per_epoch: The length of the live loader, if that is known.
    """
    places = nesting.places(tree)
    evidence = _evidence_in([places, *map(nesting.places, beside)])
    counters = _dicts_with_counters(places)
    step, epoch = _written_step(counters), _written_epoch(counters)
    written = (value_of(step), epoch.number if epoch else None)

    step_in_name, epoch_in_name = series_names.step_in(name), series_names.epoch_in(name)
    if step is None and step_in_name is not None and not _is_the_epoch(step_in_name, epoch, evidence):
        step = Count(step_in_name, "the name")
    step = _step_by_name_and_optimizer(name, step, evidence) or step
    if epoch is None and epoch_in_name is not None:
        epoch = _Epoch(epoch_in_name, "the name", counts_completed=False)

    step = _corrected_step(step, evidence) if step else _step_by_scheduler(evidence, epoch)
    if epoch is None:
        return Position(step, None, evidence.updates, written)
    epochs = _completed_epochs(epoch, evidence, step, batches_per_epoch)
    return Position(step, epochs, evidence.updates, written)


def _evidence_in(files: Iterable[Mapping[str, Any]]) -> _Evidence:
    schedulers, updates = [], []
    for path, node in chain.from_iterable(places.items() for places in files):
        inside = children(node)
        if "param_groups" in inside:
            updates.append(_updates_of(inside))
        elif "last_epoch" in inside and ("sched" in path.lower() or not _SCHEDULER_KEYS.isdisjoint(inside)):
            schedulers.append(_times_stepped(inside))
    return _Evidence(
        schedulers=[int(count) for count in schedulers if count is not None],
        updates=max((int(count) for count in updates if count is not None), default=None),
    )


def _updates_of(optimizer: Mapping[Any, Any]) -> float | None:
    """Return how many of the run's steps an optimizer's `state_dict` has been through."""
    # A parameter that had no gradient at some steps has a lower count, but one of the first few will not be.
    states = list(children(optimizer.get("state")).values())[:_STATES_READ]
    counts = [_as_counter(children(state).get("step")) for state in states]
    count = max((count for count in counts if count is not None), default=None)

    engine = children(optimizer.get(ENGINE_PROGRESS))
    engine_steps = _as_counter(engine.get("global_steps"))
    if count is None or engine_steps is None:
        return count
    # DeepSpeed may step the optimizer once before training, to make its state, and skips a step that overflows.
    taken = engine_steps - (_as_counter(engine.get("skipped_steps")) or 0)
    if count in (taken, taken + 1):
        return engine_steps
    return count


def _times_stepped(scheduler: Mapping[Any, Any]) -> float | None:
    count = _as_counter(scheduler["last_epoch"])
    is_torchs = "base_lrs" in scheduler or "num_bad_epochs" in scheduler
    if count is None or (is_torchs and "_last_lr" not in scheduler):  # early releases counted from -1
        return None
    if _as_counter(scheduler.get("_step_count")) == count + 2:  # it was told the epoch, as in `step(epoch)`
        return count + 1
    return count


def _is_the_epoch(number: int, epoch: _Epoch | None, evidence: _Evidence) -> bool:
    """Tell whether a name such as "checkpoint-20.pth" has the epoch, as MAE's and timm's do, and not the step."""
    if epoch is None or evidence.updates is None:
        return False
    return number in (epoch.number, epoch.number + 1) and evidence.updates > number + 1


def _step_by_name_and_optimizer(name: str, step: Count | None, evidence: _Evidence) -> Count | None:
    """Take the bare number of a name such as "G_8000.pth" for the step, if the optimizer has counted as far.

    That also corrects a far lower number in the file, as when an "iteration" is an epoch.
    """
    numbers = series_names.mark_of(name).numbers
    if not numbers or not evidence.updates or series_names.epoch_in(name) is not None:
        return None
    number = numbers[-1]
    if step is not None and 2 * step.value >= number:
        return None
    if not number * (1 - _SHARE_SKIPPED) <= evidence.updates <= number:
        return None
    return Count(number, "the name, which the optimizer's count agrees with")


def _corrected_step(step: Count, evidence: _Evidence) -> Count:
    """Add one to a step that is the index of the last one taken."""
    counts = {evidence.updates, *evidence.schedulers}
    if step.value in counts or step.value + 1 not in counts:
        return step
    witness = "optimizer" if evidence.updates == step.value + 1 else "scheduler"
    origin = f"the {witness}'s count, which shows that the {step.value} in {step.origin} is counted from 0"
    return Count(step.value + 1, origin, as_written=step)


def _step_by_scheduler(evidence: _Evidence, epoch: _Epoch | None) -> Count | None:
    """Take a scheduler's count for the step, unless the rest of the file shows that it counts something else."""
    count = max(evidence.schedulers, default=0)
    if not count or (epoch is not None and count <= epoch.number + 1):
        return None
    # A scaler makes the optimizer skip a few steps. A scheduler that each of several ranks advances runs far ahead.
    if evidence.updates is not None and not count / 2 < evidence.updates <= count:
        return None
    return Count(count, "the scheduler's count")


def _completed_epochs(epoch: _Epoch, evidence: _Evidence, step: Count | None, batches_per_epoch: int | None) -> Count:
    number, origin, counts_completed = epoch
    if counts_completed:
        return Count(number, origin)
    if number + 1 in evidence.schedulers:
        return Count(number + 1, f"the scheduler's count, by which the {number} in {origin} is counted from 0")
    if number in evidence.schedulers:
        return Count(number, f"{origin}, which the scheduler's count shows to be the number finished")
    if number and batches_per_epoch:
        steps = step.value if step else evidence.updates
        if steps == number * batches_per_epoch:
            return Count(number, f"{origin}, which {steps} steps of this loader show to be the number finished")
        # The optimizer's count would not do: a scaler makes it fall short. The old loader may have dropped a batch.
        if step and number * batches_per_epoch < step.value < (number + 1) * (batches_per_epoch - 1):
            return Count(number, f"{origin}, which {steps} steps of this loader show to be unfinished")
    return Count(number + 1, f"{origin}, taking {number} as the last one finished, counted from 0")


def _dicts_with_counters(places: Mapping[str, Any]) -> dict[str, Mapping[Any, Any]]:
    """Return the dicts in which a step or an epoch may be kept, by their paths."""
    dicts = {}
    for path, node in places.items():
        groups = [key for key in path.split(".") if key not in _COUNTER_KEYS]
        if not isinstance(node, Mapping) or not nesting.is_group(".".join(groups)):
            continue
        is_weights = any("." in str(key) and isinstance(value, LazyTensor) for key, value in node.items())
        if is_weights:  # A tensor called "step" among weights is a buffer, not the run's step.
            node = {key: value for key, value in node.items() if not isinstance(value, LazyTensor)}
        dicts[path] = node
    return dicts


def _is_composers(path: str) -> bool:
    return path.lower().endswith("timestamp")


def _written_step(dicts: Mapping[str, Mapping[Any, Any]]) -> Count | None:
    for path, counters in dicts.items():
        # Composer's "iteration" is a group of epochs.
        for key in ("batch",) if _is_composers(path) else STEP_KEYS:
            step = _as_counter(counters.get(key))
            if step is not None:
                return Count(int(step), f'"{dotted(path, key)}"')
    return None


def _written_epoch(dicts: Mapping[str, Mapping[Any, Any]]) -> _Epoch | None:
    for path, counters in dicts.items():
        epoch = _as_counter(counters.get("epoch"))
        if epoch is not None and (path in ("trainer_state", "meta") or _is_composers(path)):
            # Trainer, OpenMMLab and Composer count the epochs that are done. Trainer's float may fall just short.
            return _Epoch(int(epoch + 1e-9), f'"{path}.epoch"', counts_completed=True)
        if epoch is not None and "loops" in counters:
            completed = _lightning_completed_epochs(counters["loops"])
            if completed is not None:
                return _Epoch(completed, "Lightning's progress", counts_completed=True)
        if not _SCHEDULER_KEYS.isdisjoint(counters):  # its "last_epoch" may count steps
            continue
        for key in EPOCH_KEYS:
            epoch = _as_counter(counters.get(key))
            if epoch is not None:
                return _Epoch(int(epoch), f'"{dotted(path, key)}"', key in _COMPLETED_EPOCHS_KEYS)
    return None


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
