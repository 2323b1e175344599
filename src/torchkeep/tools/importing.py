"""Turning another tool's folder of checkpoints into a run."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from torchkeep.catalog.identify import identify
from torchkeep.catalog.lineage import Lineage
from torchkeep.catalog.locations import RunLocations
from torchkeep.catalog.metrics_log import MetricsLog
from torchkeep.checkpoint import recognising
from torchkeep.checkpoint.opening import locate, open_checkpoint
from torchkeep.errors import DamagedError, NotFoundError, TorchkeepError, UsageError
from torchkeep.foreign import run_position
from torchkeep.progress import bar
from torchkeep.storage.locate import PathLike, store_at
from torchkeep.storage.store import Store
from torchkeep.tensors.lazy import LazyTensor
from torchkeep.tools.replacing import checked_path, replacing
from torchkeep.tools.rewriting import rewrite
from torchkeep.training.metrics import extremes_with
from torchkeep.weights.finding import members

_METRIC = re.compile(r"loss|acc|score|metric|err|prec|recall|ppl|perplexity|bleu|psnr|iou|auc|f1|wer|fid|reward", re.I)
_NUMBER_AT_END = re.compile(r"(?<![\d.])(\d{1,15})(\.[a-z.]+)?$")
_METRIC_IN_NAME = re.compile(r"([a-z]\w*)=(-?\d+\.\d+(?:e-?\d+)?)", re.IGNORECASE)


@dataclass
class Original:
    """One of the folder's checkpoints, and what became of it."""

    name: str
    step: int | None = None
    epoch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    entries: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Keys that are neither state to restore nor a step, an epoch or a metric."""
    counts_epochs: bool = False
    """Whether it has no step, so that the epochs completed stand for one."""
    skipped: str | None = None
    """Why it was not imported, if it was not."""
    unreadable: bool = False


class FileProgress(NamedTuple):
    """What another tool's checkpoint says about how far its run had got."""

    step: int | None
    epoch: int | None
    """How many epochs are completed."""
    metrics: dict[str, float]


def import_run(directory: PathLike, run: PathLike, *, force: bool = False) -> list[Original]:
    """Write a new run with a checkpoint for each of the folder's, and return what became of each.

    The originals are only read. One that cannot be read is skipped, and the rest are imported.
    """
    source = _series_in(locate(directory))
    path = checked_path(run, [source], force, for_run=True)
    originals = [_survey(source, name) for name in run_position.others_checkpoints(source)]
    _assign_steps([original for original in originals if not original.skipped])
    with replacing(path, force, for_run=True) as draft:
        draft.mkdir()
        _write_run(store_at(draft), source, [original for original in originals if not original.skipped])
        if all(original.skipped for original in originals):
            last = originals[-1]
            message = f"Nothing in {source.location()} can be imported. {last.name}: {last.skipped}"
            if any(original.unreadable for original in originals):
                raise DamagedError(message)
            raise UsageError(message)
    return sorted(originals, key=lambda original: (bool(original.skipped), original.step or 0))


def is_bare(tree: Any) -> bool:
    """Tell whether the tree is a state dict and nothing else."""
    return all(
        isinstance(value, LazyTensor) or str(key).endswith("_extra_state") for key, value in members(tree).items()
    )


def position_of(tree: Any, name: str) -> FileProgress:
    """Find the step, the epochs completed and the metrics in a file's contents, or else in its name."""
    step = _value_of(run_position.step_of(tree, name))
    epoch = _value_of(run_position.epoch_of(tree, name))
    metrics = {key: float(value) for key, value in _METRIC_IN_NAME.findall(name)}
    if not is_bare(tree):
        for key, value in _possible_metrics(members(tree), step):
            if isinstance(value, LazyTensor) and value.shape in ((), (1,)):
                value = value.load().item()
            if isinstance(value, Real) and not isinstance(value, bool) and key not in ("step", "epoch"):
                metrics[str(key)] = float(value)
    return FileProgress(step, epoch, metrics)


def _value_of(count: run_position.Count | None) -> int | None:
    if count is None:
        return None
    return count.value


def _possible_metrics(top: Mapping[Any, Any], step: int | None) -> Iterator[tuple[Any, Any]]:
    """Yield the names and values in the places where tools keep metrics. Not all of the values are numbers."""
    for key, value in top.items():
        if _METRIC.search(str(key)) and "." not in str(key):
            yield key, value
    yield from members(top.get("metrics")).items()
    lightning_callbacks = members(top.get("callbacks")).values()
    for callback in map(members, lightning_callbacks):
        if callback.get("monitor"):
            yield callback["monitor"], callback.get("current_score")
    trainer_log = members(top.get("trainer_state")).get("log_history")
    for line in map(members, members(trainer_log).values()):
        if line.get("step") == step:
            yield from line.items()


def _series_in(store: Store) -> Store:
    """Return the folder that holds the checkpoints to import, or say why there is none."""
    if identify(store).is_ours:
        raise UsageError(f"{store.location()} is torchkeep's already. Copy it with `torchkeep sync`.")
    if store.is_file():
        raise UsageError(f"{store.location()} is a file. Give its folder, or use `torchkeep convert`.")
    series = run_position.find_series(store)
    if series is None:
        raise NotFoundError(f"There are no checkpoints in {store.location()}. Give the folder that holds them.")
    return series


def _survey(source: Store, name: str) -> Original:
    """Look at what one original holds, without reading its weights."""
    try:
        tree = open_checkpoint(source.at(name)).tree
        step, epoch, metrics = position_of(tree, name)
    except TorchkeepError as error:
        return Original(name, skipped=str(error), unreadable=True)
    parts = recognising.restorable_parts(tree)
    original = Original(name, step, epoch, metrics, entries=list(parts))
    used_keys = {part.path.partition(".")[0] for part in parts.values()}
    if "" not in used_keys:  # or else the whole file is one entry
        used_keys |= {*metrics, "metrics", *run_position.STEP_KEYS, *run_position.EPOCH_KEYS}
        original.left_out = [str(key) for key in members(tree) if str(key) not in used_keys]
    if not any(part.role == "model" for part in parts.values()):
        original.skipped = "It holds no weights."
    elif run_position.COMPANION.search(name) and len(parts) == 1:
        original.skipped = "Going by its name, it accompanies another file."
    return original


def _assign_steps(originals: list[Original]) -> None:
    """Give each original a step, or skip it.

    Steps, epochs and bare numbers in names are different scales, so the whole run is counted in one of them.
    """
    if all(original.step is None for original in originals):
        counts_epochs = any(original.epoch is not None for original in originals)
        for original in originals:
            original.counts_epochs = counts_epochs
            if counts_epochs:
                original.step = original.epoch
            elif number := _NUMBER_AT_END.search(original.name):
                original.step = int(number[1])
    for original in originals:
        if original.step is None:
            original.step = 0
            if len(originals) > 1:
                original.skipped = "Neither its contents nor its name give a step."


def _write_run(run: Store, source: Store, originals: list[Original]) -> None:
    """Import the originals in the order of their steps. Of several at one step, the fullest that can be read wins."""
    locations, lineage = RunLocations(run), Lineage()
    log = MetricsLog(locations.directory)
    in_order = sorted(originals, key=lambda original: (original.step, -len(original.entries)))
    imported_at: dict[int | None, str] = {}
    for original in in_order:
        if original.step in imported_at:
            original.skipped = f"{imported_at[original.step]} is at the same step."
            continue
        original.metrics = _metrics_at(original.step, in_order)
        try:
            _write_checkpoint(locations, lineage, source, original)
        except DamagedError as error:
            original.skipped = str(error)
            original.unreadable = True
            continue
        imported_at[original.step] = original.name
        if original.metrics:
            log.add(original.step or 0, original.epoch, original.metrics)
    log.flush()


def _metrics_at(step: int | None, originals: list[Original]) -> dict[str, float]:
    """Join the metrics of all originals at a step. Where they disagree, the earliest in the list is right."""
    metrics: dict[str, float] = {}
    for original in reversed(originals):
        if original.step == step:
            metrics |= original.metrics
    return metrics


def _write_checkpoint(locations: RunLocations, lineage: Lineage, source: Store, original: Original) -> None:
    step, store = original.step or 0, locations.directory
    earlier_extremes = {}
    if lineage.parent is not None:
        earlier_extremes = dict(lineage.parent.extremes)
    extremes = extremes_with(earlier_extremes, original.metrics, step, original.epoch)
    tree = open_checkpoint(source.at(original.name)).tree
    entries = {name: part.state for name, part in recognising.restorable_parts(tree).items()}
    manifest = lineage.next_manifest(step=step, epoch=original.epoch, metrics=original.metrics, extremes=extremes)
    with locations.adding(store, manifest) as folder, bar(original.name, None) as advance:
        manifest = rewrite(entries, store, folder, manifest, advance)
        locations.commit(store, folder, manifest)
    lineage.note_committed(manifest)
